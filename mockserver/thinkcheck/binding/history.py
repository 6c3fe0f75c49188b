"""The conversation of one request: its `PrefixState`, and the parts of its prefix that depend on the request."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import attrgetter

import msgspec

from thinkcheck.binding.compaction import RecordedCompactions, SignedCompaction, verify_compaction
from thinkcheck.binding.digests import (
    DIGEST_SIZE,
    Block,
    SystemAndToolsDigests,
    digest_message,
    digest_system_and_tools,
    digest_tools,
)
from thinkcheck.binding.external_content import ExternalContent
from thinkcheck.binding.prefix import IndexedBlock, PrefixState, RollingPrefix, ThinkingBlockRef, update_digest
from thinkcheck.common.linked_list import to_list
from thinkcheck.wire.codec import encode_json
from thinkcheck.wire.message import Message
from thinkcheck.wire.models import checks_prefix
from thinkcheck.wire.system_and_tools import System, Tools


@dataclass(slots=True, eq=False)
class Snapshot:
    """The part of a history that the ledger stores, for comparison with later ones. Lists are built on first use."""

    system: System
    tools: Tools
    state: PrefixState
    external_content: ExternalContent
    # The digests of the content that a signed `compaction` block replaces, one for each earlier epoch.
    compacted_digests: tuple[bytes, ...] = ()
    _messages: list[Message] | None = field(default=None, init=False)
    _states: list[PrefixState] | None = field(default=None, init=False)

    @property
    def root(self) -> SystemAndToolsDigests:
        return self.state.root

    @property
    def messages(self) -> list[Message]:
        if self._messages is None:
            self._messages = [state.message.message for state in self._get_states() if state.message]
        return self._messages

    @property
    def content_digests(self) -> bytes:
        return self.get_content_digests(self.state.offset)

    def get_content_digests(self, end: int) -> bytes:
        """Return the concatenated digests of the content before the offset `end`."""
        return b"".join([state.message.content_digests for state in self.find_states(0, end) if state.message])[:end]

    def find_states(self, start: int, end: int) -> list[PrefixState]:
        """Return the state after each message that has content between the offsets `start` and `end`."""
        states, get_offset = self._get_states(), attrgetter("offset")
        first = bisect_right(states, start, self.state.start, key=get_offset)
        return states[first : bisect_left(states, end, first, key=get_offset) + 1]

    def _get_states(self) -> list[PrefixState]:
        """Return the state after each message."""
        if self._states is None:
            states, state = [], self.state
            while state.parent:
                states.append(state)
                state = state.parent
            self._states = states[::-1]
        return self._states

    def iter_blocks(self, start: int = 0) -> Iterator[IndexedBlock]:
        """Yield the blocks, thinking included, from the message at index `start` on."""
        for state, digests in reversed(list(self.state.iter_ancestors(max(start, self.state.start)))):
            for block in digests.blocks:
                yield IndexedBlock(state.message_count - 1, block)

    def has_same_system_and_tools(self, other: Snapshot) -> bool:
        root, other_root = self.state.root, other.state.root
        return root.system_digest == other_root.system_digest and root.tools_digest == other_root.tools_digest

    def has_prefix_of(self, earlier: Snapshot, offset: int, digest: bytes) -> bool:
        """Return True if the content before `offset`, whose digest is `digest`, is the whole prefix of `earlier`."""
        expected = earlier.state.prefix
        if digest != expected.messages:
            kept_digests = self.content_digests[DIGEST_SIZE:offset] if self.compacted_digests else b""
            if all(update_digest(kept_digests, start) != expected.messages for start in self.compacted_digests):
                return False
        deferred_tools, earlier_tools = self.root.deferred_tools, earlier.root.deferred_tools
        if any(deferred_tools.get(name) != earlier_tools[name] for name in expected.referenced_tool_names):
            return False
        urls, listings = earlier.external_content.urls, earlier.external_content.listings
        return self.has_same_system_and_tools(earlier) and not self.external_content.has_changed(urls, listings, offset)


def build_snapshot(system: System, tools: Tools, messages: list[Message]) -> Snapshot:
    """Digest a conversation without a cache."""
    state = PrefixState(digest_system_and_tools(system, digest_tools(tools)))
    state = reduce(PrefixState.append_message, map(digest_message, messages), state)
    return Snapshot(system, tools, state, ExternalContent())


class History:
    """A snapshot with its thinking blocks. Only a signed `compaction` block costs a pass over the messages."""

    __slots__ = ("_thinking_blocks", "compaction", "epoch_prefixes", "prefix_digest", "snapshot", "state")

    def __init__(self, snapshot: Snapshot, recorded_compactions: RecordedCompactions = None) -> None:
        self.snapshot, self.state = snapshot, snapshot.state
        root, prefix, external = self.state.root, self.state.prefix, snapshot.external_content
        checksums = encode_json((external.urls, external.listings)) if external.downloads or external.listings else b""
        # The digests of everything that the next reply is bound to.
        self.prefix_digest = b"".join(
            [root.system_digest, root.tools_digest, prefix.referenced_tools_digest, prefix.messages, checksums]
        )
        # The prefix at the end of the request for each epoch whose thinking is still valid, the current one last.
        self.epoch_prefixes = [prefix]
        self.compaction: SignedCompaction | None = None
        self._thinking_blocks: list[ThinkingBlockRef] | None = None
        if self.state.compaction and self.state.compaction.data.get("signature") is not None:
            self._rebase_kept_turns(self.state.compaction, recorded_compactions)

    @property
    def thinking_blocks(self) -> list[ThinkingBlockRef]:
        if self._thinking_blocks is None:
            self._thinking_blocks = to_list(self.state.thinking_blocks)
        return self._thinking_blocks

    @property
    def last_thinking_block(self) -> ThinkingBlockRef | None:
        if self._thinking_blocks:
            return self._thinking_blocks[-1]
        return self.state.thinking_blocks[1] if self.state.thinking_blocks else None

    @property
    def messages(self) -> list[Message]:
        return self.snapshot.messages

    @property
    def token_count(self) -> int:
        return self.state.root.token_count + self.state.token_count

    def _rebase_kept_turns(self, block: Block, recorded_compactions: RecordedCompactions) -> None:
        """Give the thinking from before the signed `block` the prefix that `block` replaces (B34)."""
        first_kept = next((other for _, other in self.snapshot.iter_blocks() if other is not block), None)
        compaction = self.compaction = verify_compaction(block, first_kept, self.state.root, recorded_compactions)
        refs = self.thinking_blocks
        for start in compaction.start_prefixes:
            *prefixes, end = self._iter_prefixes(start)
            self.epoch_prefixes.insert(-1, end)
            for index, (ref, prefix) in enumerate(zip(refs, prefixes, strict=True)):
                payload = ref.block.payload
                is_kept = payload and payload.epoch == start.epoch != block.digest
                # An incompatible model invalidates only the thinking of models that check their prefix.
                if payload and is_kept and not (start.incompatible_model and checks_prefix(payload.model)):
                    refs[index] = msgspec.structs.replace(ref, prefix=prefix)
        for index, ref in enumerate(refs if compaction.has_unknown_origin else ()):
            if (payload := ref.block.payload) and payload.epoch != block.digest:
                prefix = RollingPrefix(payload.messages, referenced_tools_digest=payload.referenced_tools_digest)
                refs[index] = msgspec.structs.replace(ref, prefix=prefix)
        digests = tuple(start.messages for start in compaction.start_prefixes if not start.incompatible_model)
        self.snapshot = replace(self.snapshot, compacted_digests=digests)

    def _iter_prefixes(self, prefix: RollingPrefix) -> Iterator[RollingPrefix]:
        """Yield `prefix` extended to each thinking block after the `compaction` block, and then to the end."""
        deferred_tools, start_offset = self.state.root.deferred_tools, DIGEST_SIZE
        for _, message in reversed(list(self.state.iter_ancestors(self.state.start))):
            for offset, _ in message.thinking:
                prefix, start_offset = prefix.append_range(message, start_offset, offset, deferred_tools), offset
                yield prefix
            prefix = prefix.append_range(message, start_offset, len(message.content_digests), deferred_tools)
            start_offset = 0
        yield prefix

    def get_merged_path(self, message_index: int, block_index: int) -> str:
        """Return the path that a block has after adjacent messages of one role are merged (B84)."""
        turn_index, preceding_count, role = -1, 0, None
        for index, message in enumerate(self.messages[: message_index + 1]):
            if turn_index < 0 or message.role not in (role, "system"):
                if role != "system":
                    turn_index, preceding_count = turn_index + 1, 0
                role = message.role
            if index < message_index:
                preceding_count += len(message.blocks)
        return f"messages.{turn_index}.content.{preceding_count + block_index}"
