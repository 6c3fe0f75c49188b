"""The prompt as the prompt cache sees it: a key for the prefix at each block, and the breakpoints (C1-C4, C11-C19).

`tools`, `system` and `messages` are each a linked list of blocks with a rolling digest. The lists do not depend on the
request's options, so they are memoized, and a request builds nodes only for its new messages. Blocks that the API may
remove for one request (thinking and turn-scoped messages) are summed instead of hashed, so a key can subtract them.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace

from thinkcheck.binding.canonical import canonicalize_block, canonicalize_tool
from thinkcheck.binding.digests import MessageDigests, compute_digest
from thinkcheck.binding.prefix import IndexedBlock, PrefixState
from thinkcheck.common.linked_list import LinkedList, to_list
from thinkcheck.wire import schema
from thinkcheck.wire.blocks import DATA_FIELDS, find_tool_references
from thinkcheck.wire.codec import JSON, encode_json, encode_sorted_json
from thinkcheck.wire.message import Message, is_blank
from thinkcheck.wire.request import Request
from thinkcheck.wire.system_and_tools import System, Tools
from thinkcheck.wire.tool_definitions import get_tool_family
from thinkcheck.wire.validation.tool_set import iter_tool_changes

Section = Literal["tools", "system", "messages"]
SECTIONS: tuple[Section, ...] = ("tools", "system", "messages")
RemovalReason = Literal["dropped", "cleared", "reminder", "model"]
type CacheKey = tuple[bytes, bytes, int]

# The options that depend on the content of `messages`.
CONTENT_OPTIONS = ("has_only_inline_tools", "has_citations", "has_image")
# These tools are part of the key from `system` on (C12).
_WEB_FAMILIES = ("web_search", "web_fetch")
_EXACT_TEXT_FIELDS = ("text", "content", "url")
_IMAGE, _CITATIONS = 1, 2


class PromptBlock(Struct, frozen=True, eq=False):
    """A tool, a system block or a content block, with totals from the start of its section."""

    parent: PromptBlock | None
    section: Section
    message: int
    index: int
    data: JSON
    is_removable: bool
    depth: int
    digest: bytes
    removable_sum: int
    token_count: int

    @property
    def path(self) -> str:
        parent_path = f"messages.{self.message}.content" if self.section == "messages" else self.section
        return f"{parent_path}.{self.index}"


class Marker(Struct, frozen=True):
    block: PromptBlock
    ttl: str


class Removal(NamedTuple):
    """A block that the API removes, or for a tool result clears, before the model reads the request."""

    target: IndexedBlock
    token_count: int
    reason: RemovalReason


class Prefix(Struct, frozen=True):
    """The prompt up to and including `block`. `depth` counts the blocks of its section that the model reads."""

    key: CacheKey
    token_count: int
    depth: int
    block: PromptBlock

    @property
    def section_key(self) -> tuple[bytes, int]:
        """The part of `key` that describes the blocks of this section."""
        return self.key[1:]


class Breakpoint(Struct, frozen=True):
    prefix: Prefix
    ttl: str


class _BlockSummary(Struct, frozen=True, gc=False):
    index: int
    data: JSON
    digest: bytes
    token_count: int
    is_removable: bool = False
    ttl: str | None = None
    flags: int = 0


class _BlockList(Struct, frozen=True):
    last: PromptBlock | None = None
    markers: LinkedList[Marker] = None
    flags: int = 0

    def append_blocks(self, section: Section, message: int, summaries: Iterable[_BlockSummary]) -> _BlockList:
        last, markers, flags = self.last, self.markers, self.flags
        depth, digest, total, tokens = (
            (last.depth, last.digest, last.removable_sum, last.token_count) if last else (0, b"", 0, 0)
        )
        for summary in summaries:
            if is_removable := summary.is_removable:
                total += int.from_bytes(summary.digest)
            else:
                digest = compute_digest(digest + summary.digest)
            depth, tokens, flags = depth + 1, tokens + summary.token_count, flags | summary.flags
            last = PromptBlock(
                last, section, message, summary.index, summary.data, is_removable, depth, digest, total, tokens
            )
            if summary.ttl:
                markers = (markers, Marker(last, summary.ttl))
        return _BlockList(last, markers, flags)


class _ToolList(NamedTuple):
    blocks: _BlockList
    web_tools: dict[str, JSON]
    web_token_count: int


class CachePrompt:
    """The prompt of one request. `options` has, for each section, the values that invalidate it and all later ones."""

    __slots__ = ("_bases", "_locations", "_totals", "breakpoints", "ends", "epoch", "options", "removals")

    def __init__(
        self,
        ends: dict[Section, PromptBlock | None],
        options: dict[Section, JSON],
        removals: Sequence[Removal],
        web_token_count: int,
        epoch: bytes,
    ) -> None:
        self.ends, self.options, self.epoch = ends, options, epoch
        self.breakpoints: list[Breakpoint] = []
        self.removals = {(removal.target.message, removal.target.block.index): removal for removal in removals}
        self._locations = sorted(self.removals)
        # The digests, tokens and number of the removed blocks, up to each of `_locations`.
        self._totals = [(0, 0, 0)]
        for location in self._locations:
            self._totals.append(_add_removal(self._totals[-1], self.removals[location]))
        # The digest and the token count of everything before each section.
        self._bases: dict[Section, tuple[bytes, int]] = {}
        digest, token_count = b"", 0
        for section, end in ends.items():
            digest = compute_digest(digest + encode_sorted_json(options[section]))
            token_count += web_token_count if section == "system" else 0
            self._bases[section] = (digest, token_count)
            if end:
                digest, token_count = digest + end.digest, token_count + end.token_count

    def get_prefix(self, block: PromptBlock) -> Prefix:
        base_digest, base_tokens = self._bases[block.section]
        has_removals = self._locations and block.section == "messages"
        index = bisect_right(self._locations, (block.message, block.index)) if has_removals else 0
        removed_sum, removed_tokens, removed_count = self._totals[index]
        key = (base_digest, block.digest, block.removable_sum - removed_sum)
        return Prefix(key, base_tokens + block.token_count - removed_tokens, block.depth - removed_count, block)

    def iter_section(self, block: PromptBlock | None) -> Iterator[Prefix]:
        """Yield the prefix at each block that the model reads, from `block` back to the start of its section."""
        while block:
            if not (block.is_removable and (block.message, block.index) in self.removals):
                yield self.get_prefix(block)
            block = block.parent

    def iter_prefixes(self, block: PromptBlock | None, section: Section) -> Iterator[Prefix]:
        """Like `iter_section` for a `block` in `section`, but continue through the earlier sections."""
        yield from self.iter_section(block)
        for earlier in reversed(SECTIONS[: SECTIONS.index(section)]):
            yield from self.iter_section(self.ends[earlier])


def _add_removal(totals: tuple[int, int, int], removal: Removal) -> tuple[int, int, int]:
    """A cleared tool result keeps its position. Subtracting its digest changes the key all the same."""
    block = removal.target.block
    is_removed = block.kind != "tool_result"
    return totals[0] + int.from_bytes(block.digest), totals[1] + removal.token_count, totals[2] + is_removed


class CachePromptBuilder:
    """Memoizes the block lists for as long as the parsed parts that they describe exist."""

    def __init__(self) -> None:
        self._tools: WeakKeyDictionary[Tools, _ToolList] = WeakKeyDictionary()
        self._systems: WeakKeyDictionary[System, _BlockList] = WeakKeyDictionary()
        self._states: WeakKeyDictionary[PrefixState, _BlockList] = WeakKeyDictionary()
        self._summaries: WeakKeyDictionary[Message, list[_BlockSummary]] = WeakKeyDictionary()

    def build_prompt(
        self, request: Request, state: PrefixState, removals: Sequence[Removal], scope: JSON
    ) -> CachePrompt:
        """Return the prompt of `request`, whose messages `state` describes. `scope` names its cache (C9)."""
        tools = self._tools.get(request.tools) or self._tools.setdefault(request.tools, _list_tools(request.tools))
        system = self._systems.get(request.system) or self._systems.setdefault(
            request.system, _list_system(request.system)
        )
        messages = self._list_messages(state)
        ends = dict(zip(SECTIONS, (tools.blocks.last, system.last, messages.last), strict=True))
        options = _get_options(request, scope, tools.web_tools, messages.flags)
        prompt = CachePrompt(ends, options, removals, tools.web_token_count, state.prefix.epoch)
        markers = to_list(tools.blocks.markers) + to_list(system.markers)
        markers += [marker for marker in to_list(messages.markers) if _is_marker_active(marker.block, request)]
        prompt.breakpoints = [Breakpoint(prompt.get_prefix(marker.block), marker.ttl) for marker in markers]
        if automatic := request.body.cache_control:
            prefixes = prompt.iter_prefixes(messages.last, "messages")
            last = next((prefix for prefix in prefixes if _is_eligible(prefix.block)), None)
            if last and not (markers and markers[-1].block is last.block):
                prompt.breakpoints.append(Breakpoint(last, automatic.ttl or "5m"))
        return prompt

    def get_last_block(self, state: PrefixState) -> PromptBlock | None:
        return self._list_messages(state).last

    def _list_messages(self, state: PrefixState) -> _BlockList:
        blocks, new_states = _BlockList(), []
        for ancestor, digests in state.iter_ancestors(state.start):
            if memoized := self._states.get(ancestor):
                blocks = memoized
                break
            new_states.append((ancestor, digests))
        for ancestor, digests in reversed(new_states):
            if (summaries := self._summaries.get(digests.message)) is None:
                summaries = self._summaries[digests.message] = _summarize_message(digests)
            if digests.tool_references:
                summaries = [_add_definitions(summary, state.root.deferred_tools) for summary in summaries]
            blocks = self._states[ancestor] = blocks.append_blocks("messages", ancestor.message_count - 1, summaries)
        return blocks


def _add_definitions(summary: _BlockSummary, deferred_tools: dict[str, bytes]) -> _BlockSummary:
    """Return `summary` with the digest of each deferred tool that it refers to, since the model reads those."""
    definitions = [deferred_tools.get(name, b"") for name in find_tool_references(summary.data)]
    return replace(summary, digest=b"".join([summary.digest, *definitions]))


def _get_options(request: Request, scope: JSON, web_tools: dict[str, JSON], flags: int) -> dict[Section, JSON]:
    body, choice = request.body, request.body.tool_choice or schema.AutoChoice()
    changes = iter_tool_changes(request) if request.tools.all_deferred else ()
    has_definition = any(change["tool"]["type"] == "tool_definition" for _, _, change in changes)
    return {
        "tools": {"model": request.model.name, **scope, "has_only_inline_tools": has_definition},
        "system": {
            "speed": body.speed or "standard",
            "web_tools": web_tools,
            "has_citations": bool(flags & _CITATIONS),
        },
        "messages": {
            "tool_choice": getattr(choice, "name", None) or choice.__struct_config__.tag,
            "tool_choice.disable_parallel_tool_use": bool(getattr(choice, "disable_parallel_tool_use", None)),
            "thinking.type": request.thinking_type,
            "thinking.budget_tokens": request.thinking.budget,
            "output_config.effort": request.effort or request.model.default_effort,
            "has_image": bool(flags & _IMAGE),
        },
    }


def _is_eligible(block: PromptBlock) -> bool:
    return not block.is_removable and block.data.get("text") != "" and block.data.get("type") != "output_config"


def _is_marker_active(block: PromptBlock, request: Request) -> bool:
    """Of a thread's stored markers, only those of the create request apply, except one on its last block (C18)."""
    if block.message >= request.thread_message_count:
        return True
    last_index = request.thread_create_count - 1
    return (block.message, block.index) < (last_index, len(request.messages[last_index].blocks) - 1)


def _append_exact_values(value: JSON | list[Any], values: list[Any]) -> list[Any]:
    """Append what the canonical form ignores in `value`: URLs, whitespace around texts, and the key order of data.

    None stands for a text that the canonical form has in full.
    """
    for key, child in sorted(value.items()) if isinstance(value, dict) else enumerate(value):
        if type(child) is str and key not in DATA_FIELDS:
            if key in _EXACT_TEXT_FIELDS and child:
                values.append(None if key != "url" and child == child.strip() else child)
        elif child and key in DATA_FIELDS:
            values.append(child)
        elif isinstance(child, (list, dict)) and key != "cache_control":
            _append_exact_values(child, values)
    return values


def _compute_exact_digest(canonical: bytes, data: JSON) -> bytes:
    return compute_digest(canonical + encode_json(_append_exact_values(data, [])))


def _list_nested_blocks(block: JSON) -> list[JSON]:
    """Return the blocks inside a tool result, and then `block`."""
    has_blocks = block.get("type") == "tool_result" and isinstance(block.get("content"), list)
    return [*block["content"], block] if has_blocks else [block]


def _get_ttl(block: JSON) -> str | None:
    """Return the TTL of the first marker on `block`. A marker inside a tool result counts as one on that result."""
    for nested in _list_nested_blocks(block):
        if isinstance(marker := nested.get("cache_control"), dict):
            return "1h" if marker.get("ttl") == "1h" else "5m"
    return None


def _get_flags(block: JSON) -> int:
    flags = 0
    for nested in _list_nested_blocks(block):
        citations = nested.get("citations")
        flags |= _IMAGE if nested["type"] == "image" else 0
        flags |= _CITATIONS if isinstance(citations, dict) and citations.get("enabled") else 0
    return flags


def _summarize_part(index: int, data: JSON, canonical: JSON) -> _BlockSummary:
    encoded = encode_sorted_json(canonical)
    return _BlockSummary(index, data, _compute_exact_digest(encoded, data), len(encoded) // 4, ttl=_get_ttl(data))


def _list_tools(tools: Tools) -> _ToolList:
    blocks, web_tools, web_token_count = _BlockList(), {}, 0
    for index, tool in enumerate(tools.definitions):
        if tool.get("defer_loading"):
            continue
        canonical = canonicalize_tool(tool)
        summary = _summarize_part(index, tool, canonical)
        if get_tool_family(tool) not in _WEB_FAMILIES:
            blocks = blocks.append_blocks("tools", 0, [summary])
            continue
        web_tools[get_tool_family(tool)] = canonical
        web_token_count += summary.token_count
        if summary.ttl and blocks.last:
            blocks = replace(blocks, markers=(blocks.markers, Marker(blocks.last, summary.ttl)))
    return _ToolList(blocks, web_tools, web_token_count)


def _list_system(system: System) -> _BlockList:
    blocks = _BlockList()
    for index, block in enumerate(system.prompt_blocks, len(system.blocks) - len(system.prompt_blocks)):
        if block["text"]:
            blocks = blocks.append_blocks("system", 0, [_summarize_part(index, block, canonicalize_block(block))])
    return blocks


def _summarize_message(digests: MessageDigests) -> list[_BlockSummary]:
    """Return the blocks of a message that the model can read, including the blank texts that `digests` omits."""
    message, start = digests.message, digests.compaction.index if digests.compaction else 0
    is_reminder = message.clear_at == "next_user_message"
    summaries = []
    for block in digests.blocks:
        if block.is_thinking or is_reminder:
            summaries.append(_BlockSummary(block.index, block.data, block.digest, block.tokens, is_removable=True))
        else:
            data, digest = block.data, _compute_exact_digest(block.digest, block.data)
            ttl, flags = (None, 0) if message.is_simple else (_get_ttl(data), _get_flags(data))
            summaries.append(_BlockSummary(block.index, data, digest, block.tokens, False, ttl, flags))
    if len(digests.blocks) - bool(message.output_config) < len(message.blocks) and not is_reminder:
        for index, data in enumerate(message.blocks[start:], start):
            if is_blank(data):
                summaries.append(_BlockSummary(index, data, _compute_exact_digest(b"", data), 0, ttl=_get_ttl(data)))
        summaries.sort(key=lambda summary: summary.index)
    return summaries
