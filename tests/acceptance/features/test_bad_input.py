"""Any invalid value in a feature's fields gets an API response."""

import json

import pytest

from support.api import CONTEXT_BETA, HELLO
from support.client import (
    BINDING_BETA,
    HEADERS,
    LOOKUP,
    MODEL,
    THINK,
    assistant_message,
    build_tool_results,
    system_message,
    text_block,
    tool_call,
    user_message,
)
from support.features import (
    CODE,
    COMPACT,
    FALLBACK,
    FIND,
    INLINE,
    ON_DEMAND,
    OWLS,
    PINNING,
    PLOT,
    SUMMARIZE,
    THRESHOLD,
    TOOL_SEARCH,
    TOOLSET,
    build_context_edits,
    tool_definition,
    with_defer_loading,
)
from support.fuzzing.corruption import iter_locations
from support.pipeline import handle_request
from thinkcheck.replies.options import Settings
from thinkcheck.replies.responder import create_mock_workspace, get_script_queue
from thinkcheck.replies.script import decode_script_entries

BETAS = ",".join([BINDING_BETA, CONTEXT_BETA, FALLBACK, INLINE, ON_DEMAND, PINNING, THRESHOLD])
INVALID_VALUES = [None, True, -1, "", "{x}", [], [None], [{}], {}, {"type": "text"}, {"type": []}]
URL = "https://example.invalid/a"


def post_request(workspace, request):
    return handle_request(workspace, (HEADERS | {"anthropic-beta": BETAS}).items(), json.dumps(request).encode())


def build_full_request(workspace, on_demand):
    """Return a valid request that uses every feature, with compaction `on_demand` or at a threshold."""
    sources = [
        {"type": "url", "url": URL},
        {"type": "file", "file_id": "file_1"},
        {"type": "content", "content": [text_block("a")]},
    ]
    toolset = TOOLSET | {"default_config": {"enabled": True}, "configs": {"find": {"defer_loading": False}}}
    request = {
        "model": MODEL,
        "max_tokens": 4096,
        "stream": True,
        "tools": [
            LOOKUP | {"allowed_callers": ["direct", "code_execution_20260120"]},
            CODE,
            TOOL_SEARCH,
            with_defer_loading(PLOT),
            toolset,
        ],
        "mcp_servers": [OWLS],
        "container": "container_1",
        "fallbacks": [{"model": "claude-opus-5", "thinking": {"type": "adaptive"}}],
        "messages": [*HELLO, system_message([tool_definition(LOOKUP | {"name": "new"})]), assistant_message("Hi")],
    }
    if on_demand:
        summary = json.loads(post_request(workspace, request | {"compaction": SUMMARIZE, "stream": False}).body)[
            "content"
        ]
        request["messages"] = [assistant_message(summary)]
    clear_tool_uses = {
        "type": "clear_tool_uses_20250919",
        "trigger": {"type": "tool_uses", "value": 0},
        "clear_tool_inputs": True,
    }
    request |= build_context_edits(
        {"type": "clear_thinking_20251015"}, clear_tool_uses, *([] if on_demand else [COMPACT])
    )
    request["messages"].append(user_message([{"type": "document", "source": source} for source in sources]))
    code_call = {"type": "server_tool_use", "name": "code_execution"}
    script = [{"type": "fallback"}, THINK, code_call, tool_call() | {"caller": {"type": "code_execution_20260120"}}]
    if not on_demand:
        script.insert(0, {"type": "compaction"})
    get_script_queue(workspace).add(decode_script_entries(json.dumps([{"content": script}]).encode()))
    content = json.loads(post_request(workspace, request | {"stream": False}).body)["content"]
    request["messages"] += [assistant_message(content), build_tool_results(content)]
    return request


@pytest.mark.parametrize(("on_demand", "scenario"), [(True, "server-tool"), (False, "fallback")])
def test_invalid_value_at_any_path_gets_api_response(on_demand, scenario):
    workspace = create_mock_workspace(
        Settings(tools="*", urls={URL: b"owl"}, mcp_tools={"owls": [FIND]}, files="*", scenario=scenario)
    )
    request = json.loads(json.dumps(build_full_request(workspace, on_demand)))
    assert post_request(workspace, request).status == 200
    statuses = set()
    for parent, key in iter_locations(request):
        original_value = parent[key]
        for value in INVALID_VALUES:
            parent[key] = value
            statuses.add(post_request(workspace, request).status)
        if isinstance(parent, dict):
            del parent[key]
            statuses.add(post_request(workspace, request).status)
        parent[key] = original_value
    assert statuses == {200, 400, 404}
    assert str(workspace.build_report())


@pytest.mark.parametrize(
    "block",
    [
        {"type": "fallback", "to": 1},
        {"type": "compaction", "content": 1},
        {"type": "tool_use", "name": "a", "caller": 1},
    ],
)
def test_invalid_scripted_block_raises_when_queued(mock, block):
    with pytest.raises(ValueError, match="Bad scripted replies"):
        mock.script({"content": [block]})
