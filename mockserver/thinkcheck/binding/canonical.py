"""The canonical form: a value without everything that the API's comparison ignores (B10-B27, B31).

Two values are the same to the prefix check exactly when their canonical forms encode to equal bytes. Signatures
store digests of this form, so a change to it needs a new `signature.CANONICAL_VERSION`.
"""

from typing import Any

from thinkcheck.wire.blocks import DATA_FIELDS
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.message import is_blank
from thinkcheck.wire.system_and_tools import System

_BLOCK_DEFAULTS: JSON = {"citations": [], "is_error": False, "status": "completed", "tool_changes": []}
_TOOL_DEFAULTS: JSON = {
    "type": "custom",
    "description": "",
    "strict": False,
    "eager_input_streaming": False,
    "allowed_callers": ["direct"],
    "defer_loading": False,
    "input_examples": [],
}
_IGNORED_FIELDS = frozenset({"cache_control", "caller"})
# At the top level of `input_schema`, null equals an absent key for these (B25).
_OPTIONAL_SCHEMA_KEYS = ("properties", "required")
_RESULT_TYPES = ("tool_result", "mcp_tool_result")


def canonicalize_block(block: JSON) -> JSON:
    """Return `block` without nulls, defaults, ignored fields and the whitespace around a text."""
    canonical = {}
    for key, value in block.items():
        if value is None or key in _IGNORED_FIELDS or (key in _BLOCK_DEFAULTS and value == _BLOCK_DEFAULTS[key]):
            continue
        canonical[key] = value if key in DATA_FIELDS or type(value) is str else _canonicalize_value(value)
    block_type = canonical.get("type")
    if block_type == "text" and isinstance(canonical.get("text"), str):
        canonical["text"] = canonical["text"].strip()
    elif block_type in _RESULT_TYPES:
        content = canonical.pop("content", None)
        if isinstance(content, str):
            content = [{"type": "text", "text": text}] if (text := content.strip()) else None
        if content:
            canonical["content"] = content
        if canonical.get("status") == "failed":
            del canonical["status"]
            canonical["is_error"] = True
    elif block_type == "url":
        # The content of a URL counts instead, and `ExternalContent` compares it (B30).
        canonical.pop("url", None)
    elif block_type == "tool_definition" and isinstance(canonical.get("definition"), dict):
        canonical["definition"] = canonicalize_tool(canonical["definition"])
    return canonical


def _canonicalize_value(value: Any) -> Any:
    if isinstance(value, dict):
        return canonicalize_block(value)
    if isinstance(value, list):
        return [_canonicalize_value(item) for item in value if not (isinstance(item, dict) and is_blank(item))]
    return value


def canonicalize_tool(tool: JSON) -> JSON:
    if tool.get("type") == "mcp_toolset":
        # Pinning a server's list has no effect. The list counts, and `ExternalContent` compares it (B29).
        tool = tool | {"tools": None}
    if isinstance(schema := tool.get("input_schema"), dict):
        null_keys = [key for key in _OPTIONAL_SCHEMA_KEYS if schema.get(key) is None]
        tool = tool | {"input_schema": {key: value for key, value in schema.items() if key not in null_keys}}
    fields = canonicalize_block(tool).items()
    return {key: value for key, value in fields if key not in _TOOL_DEFAULTS or value != _TOOL_DEFAULTS[key]}


def canonicalize_system(system: System) -> list[JSON]:
    return [canonicalize_block(block) for block in system.prompt_blocks if not is_blank(block)]
