"""Predicates on content blocks, and searches for the tools and sources that blocks refer to."""

from collections.abc import Iterator
from typing import Any

from thinkcheck.wire.codec import JSON

THINKING_TYPES = ("thinking", "redacted_thinking")
SERVER_CALL_TYPES = ("server_tool_use", "mcp_tool_use")
# The user's own JSON, in which null and `cache_control` are data like any other (B12, B17).
DATA_FIELDS = frozenset({"input", "input_schema", "input_examples"})


def is_server_result(block: JSON) -> bool:
    return str(block.get("type")).endswith("_tool_result")


def is_compaction(block: JSON) -> bool:
    """A `compaction` block without content marks a failed compaction, and has no effect (A75)."""
    return block["type"] == "compaction" and block.get("content") is not None


def is_programmatic(block: JSON) -> bool:
    """Return True for a `tool_use` block that the code execution tool issued."""
    caller = block.get("caller") if block.get("type") == "tool_use" else None
    return isinstance(caller, dict) and str(caller.get("type")).startswith("code_execution")


def find_last_fallback(blocks: list[JSON]) -> int:
    """Return the index of the last `fallback` block, or -1."""
    last_index = -1
    for index, block in enumerate(blocks):
        if block["type"] == "fallback":
            last_index = index
    return last_index


def find_declined_blocks(blocks: list[JSON]) -> set[int]:
    """Return the indexes of the `blocks` that a client must omit when it resends a reply with a fallback (A86)."""
    answered_ids = {block["tool_use_id"] for block in blocks if is_server_result(block)}
    return {
        index
        for index, block in enumerate(blocks[: find_last_fallback(blocks) + 1])
        if block["type"] in (*THINKING_TYPES, "tool_use")
        or (block["type"] in SERVER_CALL_TYPES and block["id"] not in answered_ids)
    }


def find_excluded_blocks(blocks: list[JSON]) -> tuple[int, set[int]]:
    """Return the index of the last `compaction` block (B33), and those of blocks that are in no prefix (A75, B53)."""
    markers = {index for index, block in enumerate(blocks) if block["type"] in ("fallback", "compaction")}
    compactions = {index for index in markers if is_compaction(blocks[index])}
    return max(compactions, default=0), (markers - compactions) | find_declined_blocks(blocks)


def find_tool_references(value: Any) -> list[str]:
    """Return the tool names that `value` refers to at any depth, which adds deferred tools to the prefix (B26)."""
    if isinstance(value, list):
        return [name for child in value for name in find_tool_references(child)]
    if not isinstance(value, dict):
        return []
    if value.get("type") == "tool_reference":
        return [str(value.get("tool_name") or value.get("name"))]
    return find_tool_references([child for key, child in value.items() if key not in DATA_FIELDS])


def find_sources(block: Any) -> Iterator[tuple[str, str]]:
    """Yield `("url", url)` or `("file", file_id)` for each external source in `block`."""
    if not isinstance(block, dict):
        return
    block_type, children = block.get("type"), block.get("content")
    if block_type == "container_upload":
        yield "file", str(block.get("file_id"))
    elif block_type in ("image", "document") and isinstance(source := block.get("source"), dict):
        if source.get("type") in ("url", "file"):
            yield source["type"], str(source.get("url" if source["type"] == "url" else "file_id"))
        children = source.get("content")
    elif block_type != "tool_result":
        return
    for child in children if isinstance(children, list) else ():
        yield from find_sources(child)
