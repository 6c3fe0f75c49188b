"""Parse one message, and compute the facts about it that are independent of its request."""

from collections.abc import Iterator
from typing import NamedTuple

from thinkcheck.wire import betas, errors, schema
from thinkcheck.wire.blocks import SERVER_CALL_TYPES, THINKING_TYPES, find_sources, find_tool_references
from thinkcheck.wire.codec import JSON, check_depth, decode_json
from thinkcheck.wire.errors import ApiError, ErrorTemplate
from thinkcheck.wire.headers import OLD_VERSION
from thinkcheck.wire.schema_errors import validate_value
from thinkcheck.wire.tool_definitions import validate_tool

TOOL_CHANGE_TYPES = ("tool_addition", "tool_removal")

_SIMPLE_TYPES = frozenset({"text", "tool_use", "tool_result", *THINKING_TYPES})
_FEATURE_TYPES = frozenset({"compaction", "fallback", "mcp_tool_listing", *SERVER_CALL_TYPES})
_REQUIRED_ROLES = {
    **dict.fromkeys((*THINKING_TYPES, "tool_use"), "assistant"),
    **dict.fromkeys(TOOL_CHANGE_TYPES, "system"),
    "tool_result": "user",
}
_BLOCK_BETAS = {
    "tool_addition": (betas.TOOL_CHANGES, betas.INLINE_TOOLS),
    "tool_removal": (betas.TOOL_CHANGES, betas.INLINE_TOOLS),
    "compaction": (betas.COMPACT_THRESHOLD, betas.COMPACT_ON_DEMAND),
    "fallback": (betas.FALLBACK, betas.FALLBACK_LIST_ONLY),
}
_TAGS_WITHOUT_BETA = ", ".join(repr(tag) for tag in schema.BLOCK_TYPES if tag not in _BLOCK_BETAS)


class DeferredError(NamedTuple):
    """An error without its message index. Any beta or API version in `permitted_by` makes the message valid."""

    template: ErrorTemplate
    suffix: str
    values: dict[str, object] = {}  # noqa: RUF012
    permitted_by: tuple[str, ...] = ()

    def build_error(self, index: int) -> ApiError:
        error = self.template(f"messages.{index}{self.suffix}", **self.values)
        return error if OLD_VERSION in self.permitted_by else error.with_required_betas(*self.permitted_by)


class Message:
    """A parsed message of `size` bytes. Requests share it, so it must not be mutated."""

    def __init__(self, data: JSON, size: int) -> None:
        self.size = size
        content = data.get("content") or []
        self.role: str = data["role"]
        self.blocks: list[JSON] = [{"type": "text", "text": content}] if isinstance(content, str) else content
        self.clear_at: str | None = data.get("clear_at")
        self.output_config: JSON | None = data.get("output_config")
        calls, results, block_types = [], [], []
        self.has_running_result = False
        # The tool names and the sources that its blocks refer to, each after the block's index.
        self.tool_references: tuple[tuple[int, str], ...] = ()
        self.sources: tuple[tuple[int, str, str], ...] = ()
        # Most messages are simple, and skip the slower scans.
        complex_blocks = []
        is_simple = self.role != "system" and self.clear_at is None and self.output_config is None
        for index, block in enumerate(self.blocks):
            block_types.append(block_type := block["type"])
            if block_type == "tool_use":
                calls.append((index, block["id"]))
                check_depth(block)
            elif block_type == "tool_result":
                results.append((index, block["tool_use_id"]))
                self.has_running_result = self.has_running_result or block.get("status") == "running"
            if block_type not in _SIMPLE_TYPES or type(block.get("content")) is list or block.get("citations"):
                complex_blocks.append((index, block))
            elif block.get("cache_control"):
                is_simple = False
        if complex_blocks:
            is_simple = False
            self._scan_blocks(complex_blocks)
        # Tuples, since the ledger stores many messages and the garbage collector can skip tuples of scalars.
        self.calls: tuple[tuple[int, str], ...] = tuple(calls)
        self.results: tuple[tuple[int, str], ...] = tuple(results)
        self.block_types = frozenset(block_types)
        self.has_only_results = len(results) == len(self.blocks)
        has_feature_blocks = self.tool_references or self.sources or self.block_types & _FEATURE_TYPES
        self.uses_features = self.role == "system" or bool(has_feature_blocks)
        # It has only text, calls, string results and thinking, without citations or cache markers.
        self.is_simple = is_simple
        self.cache_markers = () if is_simple else tuple(find_cache_markers(self.blocks, ".content"))
        self.beta_requirements = () if is_simple else tuple(self._find_beta_requirements())
        self.error = next(self._find_errors(), None)

    def _scan_blocks(self, blocks: list[tuple[int, JSON]]) -> None:
        """Check the depth of `blocks`, and store their sources and tool references."""
        for _, block in blocks:
            check_depth(block)
        self.sources = tuple((index, *source) for index, block in blocks for source in find_sources(block))
        results = [pair for pair in blocks if pair[1]["type"] in ("tool_result", "tool_search_tool_result")]
        self.tool_references = tuple((index, name) for index, block in results for name in find_tool_references(block))

    def _find_beta_requirements(self) -> Iterator[DeferredError]:
        """Yield an error for each part that only a beta (A7) or the old API version (A3) permits."""
        for field, beta in (("clear_at", betas.CLEAR_AT), ("output_config", betas.TURN_EFFORT)):
            if getattr(self, field) is not None:
                yield DeferredError(errors.EXTRA_FIELD, f".{field}", permitted_by=(beta,))
        for index, block in enumerate(self.blocks):
            block_type, path = block["type"], f".content.{index}"
            if block_type in _BLOCK_BETAS:
                values: dict[str, object] = {"tag": block_type, "tags": _TAGS_WITHOUT_BETA}
                yield DeferredError(errors.UNKNOWN_TAG, path, values, _BLOCK_BETAS[block_type])
                if block_type == "tool_addition" and block["tool"]["type"] == "tool_definition":
                    values = {"tag": "tool_definition", "tags": "'tool_reference'"}
                    yield DeferredError(errors.UNKNOWN_TAG, f"{path}.tool_addition.tool", values, (betas.INLINE_TOOLS,))
                elif block_type == "compaction" and block.get("signature") is not None:
                    path += ".compaction.signature"
                    yield DeferredError(errors.EXTRA_FIELD, path, permitted_by=(betas.COMPACT_ON_DEMAND,))
            elif block_type == "document" and self.role == "assistant":
                values = {"subject": "a `document` block in an assistant message is"}
                yield DeferredError(errors.NOT_IN_VERSION, path, values, (OLD_VERSION,))
            elif self.role == "user" and _has_citations(block):
                values = {"subject": "`citations` on text in a user message are"}
                yield DeferredError(errors.NOT_IN_VERSION, path, values, (OLD_VERSION,))

    def _find_errors(self) -> Iterator[DeferredError]:
        """Yield the errors that make the message invalid at any index, in the API's order."""
        if self.role == "system":
            yield from self._find_system_errors()
        else:
            for field in ("clear_at", "output_config"):
                if getattr(self, field) is not None:
                    yield DeferredError(errors.SYSTEM_ONLY_FIELD, f".{field}", {"field": field})
        if self.role == "user" and not self.blocks:
            yield DeferredError(errors.EMPTY_USER_MESSAGE, "")
        for index, block in enumerate(self.blocks):
            block_type = block["type"]
            if _REQUIRED_ROLES.get(block_type, self.role) != self.role:
                name = "thinking" if block_type in THINKING_TYPES else f"`{block_type}`"
                yield DeferredError(errors.WRONG_ROLE, ".content", {"kind": name, "role": _REQUIRED_ROLES[block_type]})
            elif block_type == "text" and not block["text"]:
                template = errors.MARKER_ON_EMPTY_TEXT if block.get("cache_control") else errors.EMPTY_TEXT
                yield DeferredError(template, f".content.{index}")
            elif block_type == "thinking" and not block["thinking"] and not block["signature"]:
                yield DeferredError(errors.EMPTY_THINKING, f".content.{index}")
            elif block_type == "tool_result" and (result_error := _find_result_error(block)):
                yield DeferredError(result_error, f".content.{index}")
        if self.role != "system" and self.blocks and all(map(is_blank, self.blocks)):
            yield DeferredError(errors.BLANK_TEXT, ".content.0")

    def _find_system_errors(self) -> Iterator[DeferredError]:
        for index, block in enumerate(self.blocks):
            if block["type"] == "compaction":
                yield DeferredError(errors.COMPACTION_MISPLACED, f".content.{index}")
            elif block["type"] != "text" and block["type"] not in TOOL_CHANGE_TYPES:
                yield DeferredError(errors.SYSTEM_BLOCK_TYPE, f".content.{index}")
        if self.clear_at == "next_user_message":
            if any(block["type"] != "text" for block in self.blocks):
                yield DeferredError(errors.SCOPED_TEXT_ONLY, "")
            if self.output_config is not None:
                yield DeferredError(errors.SCOPED_FIELD, "", {"field": "output_config"})
            for suffix, _ in self.cache_markers:
                yield DeferredError(errors.SCOPED_FIELD, suffix, {"field": "cache_control"})
        if not self.blocks and self.output_config is None:
            yield DeferredError(errors.EMPTY_SYSTEM_MESSAGE, "")


def _find_result_error(result: JSON) -> ErrorTemplate | None:
    """Return the error in the `status` of a `tool_result` block, or in the content of a failed one (Y10)."""
    status, is_error, content = result.get("status"), result.get("is_error"), result.get("content")
    if status is not None and is_error is not None:
        return errors.STATUS_WITH_IS_ERROR
    if not (is_error or status == "failed"):
        return None
    if not content:
        return errors.EMPTY_FAILURE
    has_other_type = isinstance(content, list) and any(block["type"] != "text" for block in content)
    return errors.NON_TEXT_FAILURE if has_other_type else None


def is_blank(block: JSON) -> bool:
    return block.get("type") == "text" and isinstance(text := block.get("text"), str) and (not text or text.isspace())


def _has_citations(block: JSON) -> bool:
    if block["type"] == "search_result":
        return any(text.get("citations") for text in block["content"])
    return block["type"] == "text" and bool(block.get("citations"))


def find_cache_markers(blocks: list[JSON], path: str) -> Iterator[tuple[str, str]]:
    """Yield the path and TTL of each `cache_control` in `blocks`, in the order in which the API reads them."""
    for index, block in enumerate(blocks):
        if block.get("type") == "tool_result" and isinstance(block.get("content"), list):
            yield from find_cache_markers(block["content"], f"{path}.{index}.content")
        if isinstance(marker := block.get("cache_control"), dict):
            yield f"{path}.{index}", marker.get("ttl") or "5m"


def parse_message(raw: bytes, index: int) -> Message:
    """Parse the JSON `raw` of `messages[index]`, or raise the API's error for a schema violation."""
    data = decode_json(raw)
    path = f"messages.{index}"
    validate_value(data, schema.Message, path)
    if "content" not in data and data["role"] != "system":
        raise errors.MISSING_FIELD(f"{path}.content")
    message = Message(data, len(raw))
    for block_index, block in enumerate(message.blocks if message.uses_features else ()):
        for change in block.get("tool_changes") or [block]:
            if change["type"] == "tool_addition" and change["tool"]["type"] == "tool_definition":
                definition_path = f"{path}.content.{block_index}.tool_addition.tool.tool_definition.definition"
                validate_tool(change["tool"]["definition"], definition_path)
    return message
