"""Fixtures and helpers for the tests of tool changes, MCP, compaction, context edits and fallback."""

from support.client import BINDING_BETA, LOOKUP, Chat, build_binding_fields

# Beta names.
CLEAR_AT = "mid-conversation-system-clear-at-2026-08-21"
TOOL_CHANGES = "mid-conversation-tool-changes-2026-07-01"
INLINE = "inline-tools-2026-09-15"
MCP = "mcp-client-2025-11-20"
PINNING = "mcp-client-2026-09-15"
ON_DEMAND = "compact-2026-09-04"
THRESHOLD = "compact-2026-01-12"
FALLBACK = "server-side-fallback-2026-07-01"

# Tool definitions, an MCP server, and compaction options.
PLOT = LOOKUP | {"name": "plot"}
CODE = {"type": "code_execution_20260120", "name": "code_execution"}
TOOL_SEARCH = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
OWLS = {"type": "url", "name": "owls", "url": "https://example.invalid/mcp"}
TOOLSET = {"type": "mcp_toolset", "mcp_server_name": "owls"}
FIND = {"name": "find", "description": "Find an owl.", "input_schema": {"type": "object"}}
COMPACT = {"type": "compact_20260112"}
SUMMARIZE = {"type": "summarize"}


def with_defer_loading(tool):
    return tool | {"defer_loading": True}


def tool_addition(name):
    return {"type": "tool_addition", "tool": {"type": "tool_reference", "name": name}}


def tool_removal(name):
    return {"type": "tool_removal", "tool": {"type": "tool_reference", "name": name}}


def tool_definition(tool):
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}


def build_context_edits(*edits):
    return {"context_management": {"edits": list(edits)}}


def create_chat(mock, *betas, **fields):
    return Chat(mock, betas=[BINDING_BETA, *betas], **fields)


def build_drop_fields(chat):
    """Return the request fields that select `drop_block` and keep the betas of `chat`."""
    return {
        "thinking": build_binding_fields("drop_block")["thinking"],
        "betas": [BINDING_BETA, *chat.fields.get("betas", ())],
    }


def get_dropped_paths(chat, messages=None, **fields):
    """Send `messages` with `drop_block`, and return the paths of the blocks that fail the prefix check."""
    response = chat.send(messages, **build_drop_fields(chat) | fields)
    assert response.status == 200, response.body
    return [entry["path"] for entry in response.json["input_transformations"] if entry["reason"].startswith("prefix")]


def get_error_code(response):
    assert response.status == 400, response.body
    return response.json["error"].get("details", {}).get("error_code")


def get_called_tools(content):
    return [block["name"] for block in content if block["type"] in ("tool_use", "mcp_tool_use")]


def get_input_tokens(response):
    assert response.status == 200, response.body
    return response.json["usage"]["input_tokens"]


def assert_clean(mock):
    """Assert that the verdict of `mock` is intact and that its report has no notes."""
    report = mock.report()
    assert (report.verdict, report.notes) == ("intact", []), report
