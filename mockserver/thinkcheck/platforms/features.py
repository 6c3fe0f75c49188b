"""Find the features of a request that some platform does not support (A98, B100)."""

from collections.abc import Iterator
from enum import StrEnum

from thinkcheck.wire.codec import JSON
from thinkcheck.wire.request import Request

_PLAIN_BLOCK_TYPES = frozenset({"text", "thinking", "redacted_thinking", "tool_use"})


class Feature(StrEnum):
    """Each value is the feature's name in error messages."""

    MESSAGE_EFFORT = "per-message effort on this model"
    FALLBACKS = "`fallbacks`"
    FILE_SOURCES = "file sources"
    INLINE_TOOLS = "inline tool definitions"
    MCP_CONNECTOR = "the MCP connector"
    MCP_PINNING = "pinned MCP tool lists"
    PROGRAMMATIC_CALLS = "programmatic tool calls"
    URL_SOURCES = "URL sources"
    THREADS = "message threads"
    ASYNC_TOOLS = "async tools"
    RESUMPTION = "`resumption`"


UNSUPPORTED_ON_CONVERSE = frozenset({Feature.ASYNC_TOOLS, Feature.RESUMPTION})
UNSUPPORTED_ON_BEDROCK_AND_VERTEX = frozenset(Feature) - {Feature.MESSAGE_EFFORT} - UNSUPPORTED_ON_CONVERSE


def iter_used_features(request: Request) -> Iterator[tuple[str, Feature]]:
    """Yield the path and the feature of each use in `request`, except for threads."""
    if request.body.mcp_servers:
        yield "mcp_servers", Feature.MCP_CONNECTOR
    if request.body.fallbacks:
        yield "fallbacks", Feature.FALLBACKS
    if request.enables_resumption:
        yield "resumption", Feature.RESUMPTION
    for index, tool in enumerate(request.tools.definitions):
        if tool is request.tools.wait_tool:
            yield f"tools.{index}", Feature.ASYNC_TOOLS
        if "input_schema" in tool and any(caller != "direct" for caller in tool.get("allowed_callers") or ()):
            yield f"tools.{index}", Feature.PROGRAMMATIC_CALLS
    for index, message in enumerate(request.messages):
        if message.output_config is not None:
            yield f"messages.{index}", Feature.MESSAGE_EFFORT
        for block_index, block in enumerate(message.blocks):
            if block["type"] not in _PLAIN_BLOCK_TYPES and (feature := _get_block_feature(block)):
                yield f"messages.{index}.content.{block_index}", feature


def _get_block_feature(block: JSON) -> Feature | None:
    match block["type"]:
        case "tool_result" if isinstance(block.get("content"), list):
            return next(filter(None, map(_get_block_feature, block["content"])), None)
        case "image" | "document":
            return {"url": Feature.URL_SOURCES, "file": Feature.FILE_SOURCES}.get(block["source"]["type"])
        case "container_upload":
            return Feature.FILE_SOURCES
        case "mcp_tool_listing":
            return Feature.MCP_PINNING
        case "tool_addition" if block["tool"]["type"] == "tool_definition":
            return Feature.INLINE_TOOLS
    return None
