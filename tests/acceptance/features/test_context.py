"""Compaction at a threshold, and context editing."""

import pytest

from support.api import CONTEXT_BETA, HELLO, get_bad_request_message, get_types
from support.binding import block_path, get_transformations
from support.client import (
    LOOKUP,
    THINK,
    assistant_message,
    build_tool_results,
    post_messages,
    text_block,
    tool_call,
    user_message,
)
from support.features import (
    COMPACT,
    PLOT,
    THRESHOLD,
    assert_clean,
    build_context_edits,
    create_chat,
    get_dropped_paths,
    get_input_tokens,
)
from support.verdicts import get_findings
from thinkcheck.mockserver import MockServer

SUMMARY = {"type": "compaction"}
CLEAR_TOOLS = {"type": "clear_tool_uses_20250919"}
CLEAR_THINKING = {"type": "clear_thinking_20251015"}


def build_token_trigger(value):
    return {"trigger": {"type": "input_tokens", "value": value}}


def build_tool_use_count(value):
    return {"type": "tool_uses", "value": value}


def create_compacted_chat(mock):
    """Return a chat of three turns, whose second reply starts with a `compaction` block."""
    chat = create_chat(mock, THRESHOLD, system="Be brief.", **build_context_edits(COMPACT)).add_turns(1)
    assert get_types(chat.add_turn(SUMMARY)) == ["compaction", "thinking", "text"]
    return chat.add_turns(1)


@pytest.mark.rule("A74", "A77")
def test_compaction_runs_at_token_trigger(mock):
    chat = create_chat(mock, THRESHOLD, **build_context_edits(COMPACT | build_token_trigger(50_000)))
    assert get_types(chat.send([user_message("word " * 30_000)]).json["usage"]["iterations"]) == ["message"]
    message = chat.send([user_message("word " * 50_000)]).json
    assert get_types(message["content"]) == ["compaction", "thinking", "text"]
    assert "signature" not in message["content"][0]
    assert message["context_management"] == {"applied_edits": []}
    compaction_usage, message_usage = message["usage"]["iterations"]
    assert (compaction_usage["type"], message_usage["type"]) == ("compaction", "message")
    assert (
        compaction_usage["input_tokens"] >= 50_000 > message_usage["input_tokens"] == message["usage"]["input_tokens"]
    )
    assert "compaction" not in get_types(
        chat.send([user_message("word " * 50_000)], **build_context_edits(COMPACT)).content
    )


@pytest.mark.rule("A74")
def test_compaction_edit_requires_minimum_trigger_and_beta(mock):
    response = post_messages(
        mock, HELLO, betas=[THRESHOLD], **build_context_edits(COMPACT | build_token_trigger(49_999))
    )
    assert (
        get_bad_request_message(response)
        == "context_management.edits.0.compact_20260112: trigger.value must be at least 50000"
    )
    assert "Input tag 'compact_20260112'" in get_bad_request_message(
        post_messages(mock, HELLO, betas=[CONTEXT_BETA], **build_context_edits(COMPACT))
    )


@pytest.mark.parametrize("prunes_history", [False, True])
@pytest.mark.parametrize("pauses", [False, True])
def test_tool_loop_ends_with_low_trigger(prunes_history, pauses):
    with MockServer(tools=["lookup"], trigger_tokens=0, scenario="plain") as mock:
        chat = create_chat(
            mock, THRESHOLD, tools=[LOOKUP], **build_context_edits(COMPACT | {"pause_after_compaction": pauses})
        )
        chat.messages, stop_reasons = list(HELLO), []
        while "end_turn" not in stop_reasons:
            response = chat.send()
            stop_reasons.append(response.json["stop_reason"])
            retained_messages = [] if prunes_history and "compaction" in get_types(response.content) else chat.messages
            chat.messages = [*retained_messages, assistant_message(response.content)]
            if stop_reasons[-1] == "tool_use":
                chat.messages.append(build_tool_results(response.content))
        assert stop_reasons == (["compaction", "end_turn"] if pauses else ["tool_use", "end_turn"])
        assert get_dropped_paths(chat, [*chat.messages, *HELLO]) == []
    assert get_findings(mock) == []


@pytest.mark.rule("A45", "A74")
def test_summary_streams_in_one_delta(mock):
    mock.script({"content": [SUMMARY | {"content": "Owls.", "encrypted_content": "abc"}]})
    events = post_messages(mock, HELLO, betas=[THRESHOLD], stream=True, **build_context_edits(COMPACT)).events
    start, delta, _ = (event for event in events if event.get("index") == 0)
    assert start["content_block"] == SUMMARY | {"content": None, "encrypted_content": None}
    assert delta["delta"] == {"type": "compaction_delta", "content": "Owls.", "encrypted_content": "abc"}
    assert get_types(events[-2]["usage"]["iterations"]) == ["compaction", "message"]


@pytest.mark.rule("A75", "B32", "B33")
def test_messages_before_compaction_block_are_ignored(mock):
    chat = create_compacted_chat(mock)
    assert get_dropped_paths(chat, chat.messages[3:]) == []
    assert get_dropped_paths(chat, [user_message("Anything " * 999), *chat.messages[1:]]) == []
    assert get_input_tokens(chat.send()) == get_input_tokens(chat.send(chat.messages[3:]))
    chat.add_turn(SUMMARY)
    assert get_dropped_paths(chat) == get_dropped_paths(chat, chat.messages[7:]) == []
    assert_clean(mock)


@pytest.mark.rule("A75", "B33")
def test_compaction_block_and_system_are_in_prefix(mock):
    chat = create_compacted_chat(mock)
    assert get_dropped_paths(chat, system="Other.") == [block_path(3, 1), block_path(5)]
    chat.messages[3]["content"][0]["content"] = "Other."
    assert get_dropped_paths(chat) == [block_path(3, 1), block_path(5)]
    del chat.messages[3]["content"][0]
    assert get_dropped_paths(chat) == [block_path(3), block_path(5)]
    assert [cause for _, cause in get_findings(mock)] == ["system-changed", "compaction-altered", "compaction-dropped"]


@pytest.mark.rule("A75")
def test_older_turns_after_compaction_block_fail_prefix_check(mock):
    chat = create_compacted_chat(mock)
    assert get_dropped_paths(chat, [assistant_message(chat.messages[3]["content"][:1]), *chat.messages[:3]]) == [
        block_path(2)
    ]
    assert get_findings(mock) == [("stale", "history-summarized")]


@pytest.mark.rule("A75", "B33")
def test_null_summary_does_not_affect_prefix(mock):
    chat = create_chat(mock, THRESHOLD, **build_context_edits(COMPACT)).add_turns(1)
    content = chat.add_turn(SUMMARY | {"content": None}, THINK, text_block("Hi"))
    assert get_dropped_paths(chat) == []
    del content[0]
    assert get_dropped_paths(chat) == []
    assert_clean(mock)
    assert get_dropped_paths(chat, chat.messages[2:]) == [block_path(1)]


@pytest.mark.rule("A75")
def test_compaction_block_requires_content_and_edit(mock):
    chat = create_compacted_chat(mock)
    error = "`compaction` blocks require a `compact_20260112` strategy in `context_management.edits`."
    assert get_bad_request_message(chat.send(**build_context_edits())).endswith(error)
    assert "empty" in get_bad_request_message(chat.send([assistant_message([SUMMARY | {"content": ""}]), *HELLO]))


@pytest.mark.rule("A76")
def test_pause_after_compaction_returns_only_block(mock):
    chat = create_chat(mock, THRESHOLD, **build_context_edits(COMPACT | {"pause_after_compaction": True})).add_turns(1)
    mock.script({"content": [SUMMARY]})
    paused = chat.send()
    assert (get_types(paused.content), paused.json["stop_reason"]) == (["compaction"], "compaction")
    chat.messages.append(assistant_message(paused.content))
    chat.add_turns(2)
    assert_clean(mock)


def create_tool_loop_chat(mock, round_count=5):
    """Return a chat with `round_count` large tool calls and results. The first calls `plot`, the others `lookup`."""
    chat = create_chat(mock, CONTEXT_BETA, tools=[LOOKUP, PLOT])
    for number in range(round_count):
        chat.add_turn(THINK, tool_call(word="owl " * 50) | {"name": "lookup" if number else "plot"})
        chat.messages[-1]["content"][0]["content"] = "found " * 200
    return chat


def get_applied_edits(chat, *edits):
    return chat.send(**build_context_edits(*edits)).json["context_management"]["applied_edits"]


@pytest.mark.rule("A78", "A81", "B32")
def test_context_edit_reduces_tokens_and_keeps_prefix(mock):
    chat = create_tool_loop_chat(mock)
    fields = build_context_edits(CLEAR_TOOLS | {"trigger": build_tool_use_count(1)})
    response = chat.send(**fields)
    [edit] = response.json["context_management"]["applied_edits"]
    assert get_input_tokens(chat.send()) - get_input_tokens(response) == edit["cleared_input_tokens"] > 0
    assert get_transformations(response) == []
    chat.add_turn(**fields)
    chat.add_turn()
    assert_clean(mock)


@pytest.mark.rule("A79", "A81")
@pytest.mark.parametrize(
    ("options", "expected_counts"),
    [
        ({}, []),
        ({"trigger": build_tool_use_count(5)}, []),
        ({"trigger": build_tool_use_count(4)}, [2]),
        (build_token_trigger(100), [2]),
        (build_token_trigger(100) | {"keep": build_tool_use_count(1)}, [4]),
        (build_token_trigger(100) | {"exclude_tools": ["plot"]}, [1]),
        (build_token_trigger(100) | {"clear_at_least": {"type": "input_tokens", "value": 5000}}, []),
    ],
)
def test_cleared_tool_use_count_follows_options(mock, options, expected_counts):
    assert [
        edit["cleared_tool_uses"] for edit in get_applied_edits(create_tool_loop_chat(mock), CLEAR_TOOLS | options)
    ] == expected_counts


@pytest.mark.rule("A79")
def test_clear_tool_inputs_clears_more_tokens():
    with MockServer(trigger_tokens=10) as mock:
        chat = create_tool_loop_chat(mock)
        cleared_token_counts = [
            get_applied_edits(chat, CLEAR_TOOLS | {"clear_tool_inputs": clear_inputs})[0]["cleared_input_tokens"]
            for clear_inputs in (False, ["plot"], True)
        ]
    assert cleared_token_counts[0] < cleared_token_counts[1] < cleared_token_counts[2]


@pytest.mark.rule("A80")
@pytest.mark.parametrize(("keep", "expected_counts"), [(None, [3]), (2, [2]), (4, []), ("all", [])])
def test_thinking_is_cleared_by_user_turns(mock, keep, expected_counts):
    chat = create_chat(mock, CONTEXT_BETA, tools=[LOOKUP]).add_turns(7)
    option = {"type": "thinking_turns", "value": keep} if isinstance(keep, int) else keep
    assert [
        edit["cleared_thinking_turns"] for edit in get_applied_edits(chat, CLEAR_THINKING | {"keep": option})
    ] == expected_counts


@pytest.mark.rule("A80")
def test_invalid_clear_thinking_edit_is_rejected(mock):
    chat = create_chat(mock, CONTEXT_BETA)
    assert "must be the first" in get_bad_request_message(
        chat.send(HELLO, **build_context_edits(CLEAR_TOOLS, CLEAR_THINKING))
    )
    assert "or equal to 1" in get_bad_request_message(
        chat.send(HELLO, **build_context_edits(CLEAR_THINKING | {"keep": {"type": "thinking_turns", "value": 0}}))
    )
    error = get_bad_request_message(chat.send(HELLO, model="claude-opus-4-8", **build_context_edits(CLEAR_THINKING)))
    assert error == "`clear_thinking_20251015` strategy requires `thinking` to be enabled or adaptive"


def test_script_can_set_input_tokens(mock):
    mock.script({"content": [text_block("Hi")], "input_tokens": 190_000})
    assert get_input_tokens(post_messages(mock, HELLO)) == 190_000
