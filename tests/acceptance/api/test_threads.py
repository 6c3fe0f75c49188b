"""Message threads."""

import http.client
import json
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from support.api import (
    CONTEXT_BETA,
    HELLO,
    SEARCH_CALL,
    THREADS_BETA,
    WEB_SEARCH,
    encode_body,
    get_bad_request_message,
    get_types,
    tool_result_block,
    with_cache_marker,
)
from support.client import (
    BINDING_BETA,
    HEADERS,
    LOOKUP,
    THINK,
    assistant_message,
    build_binding_fields,
    build_tool_results,
    post_messages,
    text_block,
    tool_call,
    user_message,
)
from support.features import COMPACT, ON_DEMAND, SUMMARIZE, THRESHOLD, build_context_edits
from thinkcheck.mockserver import MockServer
from thinkcheck.pipeline import threads

MORE = [user_message("And then?")]
CREATE = {"type": "create"}
NOT_FOUND = (404, "thread_not_found")
KEEP_ALL = {"type": "clear_thinking_20251015", "keep": "all"}
MCP_BETA = "mcp-client-2025-04-04"
ATTRIBUTION = text_block("x-anthropic-billing-header: cc_version=2.1.302; cch=1;")
PAUSING_COMPACTION = COMPACT | {"pause_after_compaction": True}
MCP_SERVER = {"type": "url", "name": "owls", "url": "https://example.invalid/mcp"}


def build_continuation(message_id):
    return {"type": "continue", "previous_message_id": message_id}


def create_thread(mock, messages=HELLO, betas=(), **fields):
    return post_messages(mock, messages, thread=CREATE, betas=[THREADS_BETA, *betas], **fields)


def continue_thread(mock, message_id, messages=MORE, betas=(), **fields):
    return post_messages(mock, messages, thread=build_continuation(message_id), betas=[THREADS_BETA, *betas], **fields)


def get_status_and_code(response):
    return response.status, response.json.get("error", {}).get("details", {}).get("error_code")


@contextmanager
def open_stalled_stream(mock, thread):
    """Yield the message id of a streamed reply in `thread` that stalls after its first event."""
    mock.script({"content": [text_block("Hi")], "delay": 3600})
    with closing(http.client.HTTPConnection(mock.url.removeprefix("http://"), timeout=30)) as connection:
        headers = HEADERS | {"anthropic-beta": THREADS_BETA}
        connection.request("POST", "/v1/messages", encode_body(stream=True, thread=thread), headers)
        with connection.getresponse() as response:
            response.readline()
            yield json.loads(response.readline().removeprefix(b"data: "))["message"]["id"]


@pytest.mark.rule("T1")
def test_every_thread_request_requires_beta(mock):
    first = create_thread(mock).json["id"]
    for thread in (CREATE, build_continuation(first)):
        assert (
            get_bad_request_message(post_messages(mock, MORE, thread=thread))
            == "thread: Extra inputs are not permitted"
        )
    assert continue_thread(mock, first).status == 200


@pytest.mark.rule("T2")
def test_create_returns_ordinary_reply_and_stores_it(mock):
    plain_message, stored_message = post_messages(mock, HELLO).json, create_thread(mock).json
    assert stored_message | {"id": plain_message["id"]} == plain_message
    assert get_status_and_code(continue_thread(mock, plain_message["id"])) == NOT_FOUND
    assert continue_thread(mock, stored_message["id"]).status == 200
    edited = create_thread(mock, [user_message("Edited"), assistant_message(stored_message["content"]), *MORE])
    assert "The block is bound to a different conversation." in get_bad_request_message(edited)


@pytest.mark.rule("T2", "T3")
def test_streamed_reply_is_stored(mock):
    first = create_thread(mock, stream=True).events[0]["message"]["id"]
    second = continue_thread(mock, first, stream=True).events[0]["message"]["id"]
    assert continue_thread(mock, second).status == 200


@pytest.mark.rule("T3")
def test_new_messages_are_validated_after_stored_messages(mock):
    first = create_thread(mock, tools=[LOOKUP]).json
    assert "`tool_use` ids were found without `tool_result`" in get_bad_request_message(
        continue_thread(mock, first["id"])
    )
    assert "unexpected `tool_use_id`" in get_bad_request_message(
        continue_thread(mock, first["id"], [user_message([tool_result_block("other")])])
    )
    second = continue_thread(mock, first["id"], [build_tool_results(first["content"])]).json
    assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]
    assert get_types(continue_thread(mock, second["id"]).content) == ["thinking", "tool_use"]


@pytest.mark.rule("T3")
@pytest.mark.parametrize(
    "fields",
    [
        {"system": "Be brief."},
        {"system": None},
        {"system": []},
        {"system": ATTRIBUTION["text"]},
        {"system": [ATTRIBUTION, text_block("Be brief.")]},
        {"system": [ATTRIBUTION], "path": "/anthropic/v1/messages"},
        {"tools": [LOOKUP]},
        {"tools": []},
        {"tools": None},
    ],
)
def test_continuation_with_system_or_tools_is_rejected(mock, fields):
    first = create_thread(mock, system="Be brief.", tools=[LOOKUP]).json
    response = continue_thread(mock, first["id"], [build_tool_results(first["content"])], **fields)
    assert get_status_and_code(response) == (400, None)
    assert response.error.startswith(next(iter(fields)))


@pytest.mark.rule("T3")
def test_continuation_may_send_the_attribution_block_and_keeps_the_stored_system(mock):
    first = create_thread(mock, system=[ATTRIBUTION, text_block("Be brief.")]).json
    second = continue_thread(mock, first["id"], system=[text_block(f"{ATTRIBUTION['text']} cc_prev_req=req_1;")])
    history = [*HELLO, assistant_message(first["content"]), *MORE, assistant_message(second.content), *MORE]
    assert post_messages(mock, history, system="Be brief.").status == 200


@pytest.mark.rule("T3")
def test_only_paused_turn_continues_without_messages(mock):
    mock.script({"content": [THINK, SEARCH_CALL], "stop_reason": "pause_turn"})
    finished = continue_thread(mock, create_thread(mock, tools=[WEB_SEARCH]).json["id"], [])
    assert finished.json["stop_reason"] == "end_turn"
    assert continue_thread(mock, finished.json["id"], []).status == 400


@pytest.mark.rule("T4")
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("model", {"model": "claude-opus-5"}),
        ("tool_choice", {"tool_choice": {"type": "none"}}),
        ("mcp_servers", {"mcp_servers": [MCP_SERVER]}),
        ("context_management", {"context_management": {"edits": [KEEP_ALL]}}),
        ("output_config", {"output_config": {"effort": "low"}}),
        ("container.skills", {"container": {"skills": [{"type": "anthropic", "skill_id": "pdf"}]}}),
        ("cache_control", {"cache_control": {"type": "ephemeral"}}),
        ("betas", {"betas": [CONTEXT_BETA, MCP_BETA, BINDING_BETA]}),
    ],
)
def test_changing_fixed_field_is_fingerprint_mismatch(mock, name, fields):
    base_fields = {"betas": [CONTEXT_BETA, MCP_BETA]}
    for before, after in ((base_fields, base_fields | fields), (base_fields | fields, base_fields)):
        first = create_thread(mock, **before).json["id"]
        response = continue_thread(mock, first, **after)
        assert get_status_and_code(response) == (400, "thread_fingerprint_mismatch")
        assert response.error.endswith(f": {name}")
        assert continue_thread(mock, first, **before).status == 200


@pytest.mark.rule("T4")
@pytest.mark.parametrize("thinking", [{"type": "adaptive"}, {"type": "enabled", "budget_tokens": 2048}])
def test_thinking_type_and_budget_are_fixed(mock, thinking):
    first = create_thread(mock, model="claude-opus-4-6", thinking={"type": "enabled", "budget_tokens": 1024}).json["id"]
    response = continue_thread(mock, first, model="claude-opus-4-6", thinking=thinking)
    assert (get_status_and_code(response), response.error.rpartition(": ")[2]) == (
        (400, "thread_fingerprint_mismatch"),
        "thinking",
    )


@pytest.mark.rule("T4")
def test_mismatch_names_every_field(mock):
    response = continue_thread(
        mock, create_thread(mock).json["id"], model="claude-opus-5", output_config={"effort": "low"}
    )
    assert response.error.endswith("model, output_config")


@pytest.mark.rule("T4")
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"max_tokens": 999, "stream": True, "stop_sequences": ["END"], "metadata": {"user_id": "u"}}),
        ({"betas": [CONTEXT_BETA, MCP_BETA]}, {"betas": [MCP_BETA, CONTEXT_BETA, MCP_BETA]}),
        (
            {"betas": [MCP_BETA], "mcp_servers": [MCP_SERVER | {"authorization_token": "old"}]},
            {"betas": [MCP_BETA], "mcp_servers": [MCP_SERVER | {"authorization_token": "new"}]},
        ),
        ({"thinking": {"type": "adaptive"}}, {"thinking": {"type": "adaptive", "display": "summarized"}}),
        ({}, {"thinking": {"type": "adaptive", "display": "summarized"}}),
        (build_binding_fields("error"), build_binding_fields("drop_block")),
        ({}, {"container": {"id": "container_1", "skills": []}}),
        ({}, {"tool_choice": {"type": "auto"}, "output_config": {}}),
        ({"cache_control": {"type": "ephemeral"}}, {"cache_control": {"type": "ephemeral", "ttl": "5m"}}),
    ],
)
def test_continuation_may_change_other_fields(mock, before, after):
    assert continue_thread(mock, create_thread(mock, **before).json["id"], **after).status == 200


@pytest.mark.rule("T5")
def test_message_id_can_be_continued_only_once(mock):
    first = create_thread(mock).json["id"]
    second = continue_thread(mock, first).json["id"]
    assert get_status_and_code(continue_thread(mock, first)) == (400, "thread_already_continued")
    assert continue_thread(mock, second).status == 200
    assert mock.report().to_dict()["findings"] == []


@pytest.mark.rule("T5")
def test_rejected_or_failed_continuation_leaves_thread_unchanged(mock):
    first = create_thread(mock).json["id"]
    mock.script({"error": {"status": 529}}, {"error": {"status": 529, "after_events": 1}})
    assert continue_thread(mock, first, [user_message("")]).status == 400
    assert continue_thread(mock, first).status == 529
    start, error = continue_thread(mock, first, stream=True).events
    assert error["type"] == "error"
    assert get_status_and_code(continue_thread(mock, start["message"]["id"])) == NOT_FOUND
    assert continue_thread(mock, first).status == 200


@pytest.mark.rule("T5", "T6")
def test_thread_cannot_be_continued_while_streaming(mock):
    first = create_thread(mock).json["id"]
    with open_stalled_stream(mock, build_continuation(first)) as second:
        assert get_status_and_code(continue_thread(mock, first)) == (400, "thread_continue_in_flight")
        assert get_status_and_code(continue_thread(mock, second)) == NOT_FOUND


@pytest.mark.rule("T6")
def test_thread_belongs_to_its_key_and_workspace(mock):
    first = create_thread(mock).json["id"]
    assert get_status_and_code(continue_thread(mock, "msg_unknown")) == NOT_FOUND
    assert get_status_and_code(continue_thread(mock, first, headers={"x-api-key": "another"})) == NOT_FOUND
    assert get_status_and_code(continue_thread(mock, first, path="/w/another/v1/messages")) == NOT_FOUND
    assert continue_thread(mock, first, headers={"x-api-key": None, "authorization": "Bearer dummy"}).status == 200


@pytest.mark.rule("T6")
def test_thread_expires_after_five_idle_minutes(mock, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(threads, "time", clock)
    latest_id = create_thread(mock).json["id"]
    for _ in range(2):
        clock.now += 299
        latest_id = continue_thread(mock, latest_id).json["id"]
    clock.now += 301
    assert get_status_and_code(continue_thread(mock, latest_id)) == NOT_FOUND


@pytest.mark.rule("T6")
def test_reply_ending_in_truncated_call_is_not_stored(mock):
    mock.script({"content": [THINK, tool_call()], "stop_reason": "max_tokens"})
    first = create_thread(mock, tools=[LOOKUP]).json
    assert get_status_and_code(continue_thread(mock, first["id"], [build_tool_results(first["content"])])) == NOT_FOUND


@pytest.mark.rule("T6")
def test_reply_truncated_outside_call_is_stored(mock):
    first = create_thread(mock, max_tokens=2).json
    assert first["stop_reason"] == "max_tokens"
    assert continue_thread(mock, first["id"]).status == 200


@pytest.mark.rule("T7")
@pytest.mark.parametrize(
    "edit",
    [
        {"type": "clear_tool_uses_20250919"},
        {"type": "clear_thinking_20251015"},
        KEEP_ALL | {"keep": {"type": "thinking_turns", "value": 1}},
        COMPACT,
        COMPACT | {"pause_after_compaction": False},
        PAUSING_COMPACTION | {"instructions": "Keep names."},
    ],
)
def test_context_edits_are_unsupported(mock, edit):
    betas = [CONTEXT_BETA, "compact-2026-01-12"]
    assert create_thread(mock, betas=betas, context_management={"edits": [KEEP_ALL]}).status == 200
    response = create_thread(mock, betas=betas, context_management={"edits": [KEEP_ALL, edit]})
    assert get_status_and_code(response) == (400, "thread_unsupported_request")
    assert response.json["error"]["details"]["unsupported"] == ["context_management"]


@pytest.mark.rule("T6", "T7")
def test_pausing_compaction_is_accepted_and_its_summary_is_not_stored(mock):
    fields = {"betas": [THRESHOLD], **build_context_edits(PAUSING_COMPACTION)}
    first = create_thread(mock, **fields).json["id"]
    mock.script({"content": [{"type": "compaction"}]})
    paused = continue_thread(mock, first, **fields).json
    assert (paused["stop_reason"], get_types(paused["content"])) == ("compaction", ["compaction"])
    assert get_status_and_code(continue_thread(mock, paused["id"], [], **fields)) == NOT_FOUND
    restarted = create_thread(mock, [assistant_message(paused["content"])], **fields).json["id"]
    assert (
        get_status_and_code(continue_thread(mock, restarted, [assistant_message(paused["content"]), *MORE], **fields))
        == NOT_FOUND
    )
    assert continue_thread(mock, restarted, **fields).status == 200


@pytest.mark.rule("T7")
def test_signed_compaction_block_is_unsupported(mock):
    messages = [assistant_message(post_messages(mock, HELLO, betas=[ON_DEMAND], compaction=SUMMARIZE).content), *MORE]
    first = create_thread(mock, betas=[ON_DEMAND]).json["id"]
    for response in (create_thread(mock, messages, [ON_DEMAND]), continue_thread(mock, first, messages, [ON_DEMAND])):
        assert get_status_and_code(response) == (400, "thread_unsupported_request")
        assert response.json["error"]["details"]["unsupported"] == ["context_management"]


@pytest.mark.rule("T7")
def test_breakpoints_count_on_system_and_tools_but_not_on_stored_messages(mock):
    fields = {
        "system": [with_cache_marker(text_block("Be brief."), "1h")],
        "tools": [with_cache_marker(LOOKUP | {"name": "plot"}, "1h")],
    }
    first = create_thread(mock, [user_message([with_cache_marker(text_block("Hi"))] * 2)], **fields).json["id"]
    response = continue_thread(mock, first, [user_message([with_cache_marker(text_block("More"))] * 3)])
    assert get_status_and_code(response) == (400, "thread_unsupported_request")
    assert response.json["error"]["details"]["unsupported"] == ["cache_control"]
    assert continue_thread(mock, first, [user_message([with_cache_marker(text_block("More"), "1h")] * 2)]).status == 200


@pytest.mark.rule("T8")
def test_continuation_thinking_is_bound_to_full_conversation(mock):
    fields = {"system": "Be brief.", "tools": [LOOKUP]}
    first = create_thread(mock, **fields).json
    results = build_tool_results(first["content"])
    tail = [results, assistant_message(continue_thread(mock, first["id"], [results]).content), *MORE]
    assert post_messages(mock, [*HELLO, assistant_message(first["content"]), *tail], **fields).status == 200
    edited = post_messages(mock, [user_message("Edited"), assistant_message(first["content"][1:]), *tail], **fields)
    assert get_bad_request_message(edited).startswith(
        "messages.3.content.0: Invalid `signature` in `thinking` block. The block is"
    )


@pytest.mark.rule("T9")
def test_history_stored_in_thread_is_inconclusive(mock):
    assert continue_thread(mock, create_thread(mock).json["id"]).status == 200
    assert mock.report().verdict == "inconclusive"


@pytest.mark.rule("T9")
def test_scenario_discards_threads_to_force_full_history():
    with MockServer(scenario="interleaved") as mock:
        first = create_thread(mock).json
        assert get_status_and_code(continue_thread(mock, first["id"])) == NOT_FOUND
        history = [*HELLO, assistant_message(first["content"]), *MORE]
        assert (
            create_thread(mock, [*history, assistant_message(create_thread(mock, history).content), *MORE]).status
            == 200
        )
        assert mock.report().verdict == "intact"
