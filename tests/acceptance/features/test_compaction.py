"""On-demand compaction: the signed block, and the thinking that is retained after it."""

import json

import pytest

from support.api import (
    CONTEXT_BETA,
    HELLO,
    WEB_SEARCH,
    get_bad_request_message,
    get_types,
    tool_use_block,
    with_cache_marker,
)
from support.binding import BOUND, SYSTEM_DIFFERS, block_path
from support.client import (
    HEADERS,
    LOOKUP,
    MODEL,
    THINK,
    assistant_message,
    post_messages,
    system_message,
    text_block,
    user_message,
    without_thinking,
)
from support.features import (
    COMPACT,
    INLINE,
    ON_DEMAND,
    PLOT,
    SUMMARIZE,
    THRESHOLD,
    TOOL_CHANGES,
    assert_clean,
    build_context_edits,
    build_drop_fields,
    create_chat,
    get_called_tools,
    get_dropped_paths,
    get_error_code,
    tool_addition,
    tool_definition,
    tool_removal,
    with_defer_loading,
)
from support.pipeline import handle_request
from support.verdicts import get_findings
from thinkcheck.cassettes.signatures import RecordedSignatureResolver, SignatureTable
from thinkcheck.mockserver import MockServer
from thinkcheck.pipeline.interfaces import Reply
from thinkcheck.pipeline.responses import build_json_response
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.replies.options import Settings


def create_compaction_chat(mock, *betas, turn_count=3, **fields):
    """Return a chat with the compaction beta and `turn_count` replies, each followed by a user message."""
    return create_chat(mock, ON_DEMAND, *betas, system="Be brief.", **fields).add_turns(turn_count)


def request_summary(chat, messages, **fields):
    """Return the `compaction` block that summarizes `messages`."""
    [block] = chat.send(messages, compaction=SUMMARIZE, **fields).content
    return block


def compact_history(chat, message_count, **fields):
    """Replace the first `message_count` messages of `chat` with their `compaction` block, and return the block."""
    block = request_summary(chat, chat.messages[:message_count], **fields)
    chat.messages[:message_count] = [assistant_message([block])]
    return block


@pytest.mark.rule("A66")
@pytest.mark.parametrize("message_count", [1, 2, 7])
def test_reply_is_one_signed_block(mock, message_count):
    chat = create_compaction_chat(mock)
    message = chat.send(chat.messages[:message_count], compaction=SUMMARIZE | {"instructions": "Keep names."}).json
    [block], usage = message["content"], message["usage"]
    assert (block.keys(), message["stop_reason"]) == ({"type", "content", "signature"}, "compaction")
    assert (usage["input_tokens"], usage["output_tokens"], get_types(usage["iterations"])) == (0, 0, ["compaction"])
    assert usage["iterations"][0]["input_tokens"] > 0


@pytest.mark.rule("A66")
def test_compaction_block_streams_without_deltas(mock):
    chat = create_compaction_chat(mock)
    events = [event for event in chat.send(compaction=SUMMARIZE, stream=True).events if "index" in event]
    assert get_types(events) == ["content_block_start", "content_block_stop"]
    assert events[0]["content_block"] == request_summary(chat, chat.messages)


@pytest.mark.rule("A66", "B35")
def test_compaction_request_runs_prefix_check(mock):
    assert get_bad_request_message(
        create_compaction_chat(mock).send(compaction=SUMMARIZE, system="Summarize.")
    ).endswith(SYSTEM_DIFFERS)


@pytest.mark.rule("A67")
@pytest.mark.parametrize("reason", ["max_tokens", "model_context_window_exceeded", "tool_use", "refusal", "end_turn"])
def test_missing_summary_returns_200(mock, reason):
    mock.script({"content": [], "stop_reason": reason})
    message = post_messages(mock, HELLO, betas=[ON_DEMAND], compaction=SUMMARIZE).json
    assert (message["content"], message["stop_reason"]) == ([], reason)


def test_compaction_request_consumes_only_compaction_script(mock):
    chat = create_compaction_chat(mock)
    mock.script({"content": [{"type": "compaction", "content": "Owls."}]}, {"content": [text_block("Next.")]})
    assert request_summary(chat, HELLO)["content"] == "Owls."
    assert request_summary(chat, HELLO)["content"] != "Owls."
    assert chat.send().content == [text_block("Next.")]


@pytest.mark.rule("A68")
@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"betas": []}, "requires anthropic-beta: compact-2026-09-04"),
        (build_context_edits({"type": "clear_tool_uses_20250919"}), "context_management"),
        ({"stop_sequences": ["END"]}, "stop_sequences"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {}}}}, "output_config.format"),
        ({"output_config": {"task_budget": {"type": "tokens", "total": 50_000, "remaining": 9}}}, "remaining"),
        ({"model": "claude-haiku-5-5", "tools": [LOOKUP], "tool_choice": {"type": "any"}}, "tool_choice"),
        ({"model": "claude-haiku-4-5"}, "not supported on this model"),
        ({"compaction": SUMMARIZE | {"instructions": "x" * 16_385}}, "at most 16384 characters"),
    ],
)
def test_incompatible_compaction_option_is_rejected(mock, fields, expected_text):
    response = post_messages(mock, HELLO, **{"betas": [ON_DEMAND, CONTEXT_BETA], "compaction": SUMMARIZE} | fields)
    assert get_error_code(response) is None
    assert expected_text in response.error


@pytest.mark.rule("A68")
def test_signed_block_with_threshold_edit_is_rejected(mock):
    chat = create_compaction_chat(mock, THRESHOLD)
    compact_history(chat, 2)
    assert "signed `compaction` block" in get_bad_request_message(chat.send(**build_context_edits(COMPACT)))


@pytest.mark.rule("A69")
def test_block_may_start_first_message_of_either_role(mock):
    chat = create_compaction_chat(mock)
    block, (question, *later_messages) = request_summary(chat, chat.messages[:2]), chat.messages[2:]
    assert get_dropped_paths(chat, [assistant_message([with_cache_marker(block)]), question, *later_messages]) == []
    assert get_dropped_paths(chat, [user_message([block, text_block(question["content"])]), *later_messages]) == []
    block, (reply, *later_messages) = request_summary(chat, chat.messages[:3]), chat.messages[3:]
    assert get_dropped_paths(chat, [assistant_message([block, *reply["content"]]), *later_messages]) == []
    assert get_dropped_paths(chat, [assistant_message([block])]) == []
    assert_clean(mock)


@pytest.mark.rule("A69")
def test_block_requires_beta_and_rejects_extra_keys(mock):
    chat = create_compaction_chat(mock)
    block = compact_history(chat, 2)
    assert "Input tag 'compaction'" in get_bad_request_message(chat.send(betas=[]))
    block["citations"] = []
    assert (
        get_bad_request_message(chat.send())
        == "messages.0.content.0.compaction.citations: Extra inputs are not permitted"
    )


@pytest.mark.rule("A69")
def test_omitting_block_fails_thinking_bound_to_it(mock):
    chat = create_compaction_chat(mock)
    compact_history(chat, 6)
    chat.add_turns(1)
    assert get_dropped_paths(chat, chat.messages[1:]) == [block_path(1)]
    assert get_findings(mock) == [("stale", "compaction-dropped")]


@pytest.mark.rule("A69", "B35")
def test_summarized_messages_after_block_fail_without_diagnosis(mock):
    chat = create_compaction_chat(mock)
    summary = assistant_message([request_summary(chat, chat.messages[:4])])
    assert get_bad_request_message(chat.send([summary, *chat.messages])) == f"{block_path(2)}: {BOUND}"
    assert get_findings(mock) == [("rejected", "kept-turns-broken")]
    assert "one of those summarized" in mock.report().findings[0].message


@pytest.mark.rule("A70")
@pytest.mark.parametrize(
    ("build_messages", "error_code", "cause"),
    [
        (lambda block: [*HELLO, assistant_message([block]), *HELLO], "block_misplaced", "misplaced"),
        (lambda block: [user_message([text_block("Hi"), block])], "block_misplaced", "misplaced"),
        (lambda block: [system_message([block]), *HELLO], "block_misplaced", "misplaced"),
        (lambda block: [assistant_message([block, block]), *HELLO], "block_ambiguous", "misplaced"),
        (lambda block: [user_message([block | {"content": "Other."}])], "content_mismatch", "altered"),
        (
            lambda block: [user_message([block | {"signature": block["signature"][:-9]}])],
            "signature_invalid",
            "altered",
        ),
        (lambda block: [user_message([block | {"signature": "c29tZW9uZSBlbHNl"}])], "signature_invalid", "altered"),
        (
            lambda block: [user_message([block | {"tool_changes": [tool_removal("lookup")]}])],
            "tool_changes_mismatch",
            "altered",
        ),
    ],
)
def test_modified_or_misplaced_block_is_rejected(mock, build_messages, error_code, cause):
    chat = create_compaction_chat(mock, turn_count=0)
    assert get_error_code(chat.send(build_messages(request_summary(chat, HELLO)))) == f"compaction_{error_code}"
    assert get_findings(mock) == [("rejected", f"compaction-{cause}")]


@pytest.mark.rule("A70")
def test_failed_compaction_returns_error_code(mock):
    chat = create_chat(mock, ON_DEMAND, compaction=SUMMARIZE)
    assert get_error_code(chat.send([*HELLO, assistant_message([tool_use_block("a")])])) == "compaction_incomplete_turn"
    assert get_error_code(chat.send([assistant_message([])])) == "compaction_nothing_to_summarize"
    mock.script({"error": {"status": 529, "code": "compaction_unavailable"}})
    assert chat.send(HELLO).json["error"]["details"] == {"error_code": "compaction_unavailable"}


@pytest.mark.rule("A71", "A72", "B34")
@pytest.mark.parametrize("message_count", range(1, 8))
def test_retained_thinking_survives_repeated_compaction(mock, message_count):
    chat = create_compaction_chat(mock, turn_count=6, tools=[LOOKUP, with_defer_loading(PLOT)])
    for requested_count in (message_count, 3, 3):
        last_message = chat.messages[requested_count - 1]
        has_pending_call = last_message["role"] == "assistant" and get_called_tools(last_message["content"])
        compact_history(chat, requested_count + 1 if has_pending_call else requested_count)
        chat.add_turns(1)
    assert get_dropped_paths(chat, tools=[LOOKUP]) == []
    assert_clean(mock)


@pytest.mark.rule("A71", "A72", "B34")
@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"model": "claude-opus-5"}, "claude-opus-5, which does not preserve thinking"),
        ({"system": "Summarize."}, "another `system`"),
        ({"tools": [LOOKUP]}, "another `tools`"),
    ],
)
def test_compaction_with_other_model_system_or_tools_fails_retained_thinking(mock, fields, reason):
    chat = create_compaction_chat(mock)
    compact_history(chat, 1, **fields)
    assert get_dropped_paths(chat) == [block_path(1), block_path(3), block_path(5)]
    assert get_findings(mock) == [("stale", "kept-turns-broken")]
    assert reason in mock.report().findings[0].message
    chat.add_turn(**build_drop_fields(chat))
    assert get_dropped_paths(chat) == [block_path(1), block_path(3), block_path(5)]


@pytest.mark.rule("A71", "B34")
def test_compaction_on_incompatible_model_permanently_invalidates_thinking(mock):
    chat = create_compaction_chat(mock, turn_count=4)
    compact_history(chat, 1, model="claude-opus-5")
    compact_history(chat, 3, **build_drop_fields(chat))
    assert get_dropped_paths(chat) == [block_path(1), block_path(3), block_path(5)]


@pytest.mark.rule("A71", "B34")
@pytest.mark.parametrize(
    ("modify", "cause"),
    [
        (lambda retained_messages: retained_messages[2:], "kept-turns-broken"),
        (lambda retained_messages: [user_message("Go on."), *retained_messages], "kept-turns-broken"),
        (lambda retained_messages: [user_message("Edited"), *retained_messages[1:]], "message-edited"),
    ],
)
def test_modified_retained_messages_are_rejected(mock, modify, cause):
    chat = create_compaction_chat(mock)
    compact_history(chat, 2)
    assert BOUND in get_bad_request_message(chat.send(chat.messages[:1] + modify(chat.messages[1:])))
    assert get_findings(mock) == [("rejected", cause)]


@pytest.mark.rule("A71", "B34")
@pytest.mark.parametrize(
    ("second_message", "reason"),
    [(user_message("And this."), "has the role of"), (system_message("Be kind."), "is a system message")],
)
def test_compaction_boundary_must_be_at_role_change(mock, second_message, reason):
    chat = create_compaction_chat(mock, turn_count=0)
    chat.messages = [*HELLO, second_message]
    chat.add_turns(1)
    compact_history(chat, 1)
    assert get_dropped_paths(chat) == [block_path(2)]
    assert reason in mock.report().findings[0].message


@pytest.mark.rule("A71")
def test_deferred_tool_added_in_summarized_messages_stays_in_prefix(mock):
    chat = create_compaction_chat(mock, INLINE, turn_count=0, tools=[WEB_SEARCH, with_defer_loading(PLOT)])
    chat.messages = [*HELLO, system_message([tool_addition("plot")])]
    chat.add_turns(2)
    compact_history(chat, 3)
    assert get_dropped_paths(chat) == []
    assert get_dropped_paths(chat, tools=[WEB_SEARCH, with_defer_loading(PLOT | {"description": "New."})]) == [
        block_path(2)
    ]


def test_compaction_is_checked_on_model_without_prefix_check(mock):
    chat = create_compaction_chat(mock, model="claude-opus-5")
    compact_history(chat, 2)
    chat.add_turns(1)
    assert_clean(mock)
    chat.send([chat.messages[0], *chat.messages[3:]])
    assert get_findings(mock) == [("stale", "kept-turns-broken")]


def test_dropped_thinking_is_lost_only_if_it_was_retainable(mock):
    for fields, expected in (({"model": "claude-opus-5"}, []), ({}, [("lost", "thinking-dropped")])):
        mock.reset()
        chat = create_compaction_chat(mock)
        compact_history(chat, 2, **fields)
        chat.messages = list(map(without_thinking, chat.messages))
        chat.add_turns(2)
        assert get_findings(mock) == expected


@pytest.mark.rule("A72")
def test_retained_thinking_is_valid_after_server_restart(mock):
    chat = create_compaction_chat(mock)
    compact_history(chat, 2)
    with MockServer() as chat.mock:
        assert get_dropped_paths(chat) == []
        assert get_dropped_paths(chat, [chat.messages[0], *chat.messages[3:]]) == [block_path(2)]


@pytest.mark.rule("A73")
def test_block_records_net_tool_changes():
    new_tool = LOOKUP | {"name": "new"}
    changes = [
        tool_removal("lookup"),
        tool_addition("plot"),
        tool_removal("plot"),
        tool_definition(new_tool),
        tool_removal("new"),
        tool_addition("new"),
    ]
    with MockServer(tools="*") as mock:
        chat = create_compaction_chat(mock, INLINE, turn_count=0, tools=[LOOKUP, with_defer_loading(PLOT)])
        assert "tool_changes" not in request_summary(chat, HELLO)
        assert "tool_changes" not in request_summary(
            chat, [*HELLO, system_message([tool_removal("lookup")])], betas=[ON_DEMAND, TOOL_CHANGES]
        )
        block = request_summary(chat, [*HELLO, system_message(changes)])
        assert block["tool_changes"] == [tool_removal("lookup"), tool_definition(new_tool)]
        messages = [assistant_message([block]), *HELLO]
        assert get_called_tools(chat.send(messages).content) == ["new"]
        assert get_called_tools(chat.send(messages, betas=[ON_DEMAND]).content) == ["lookup"]
        for empty_changes in (None, []):
            messages = [assistant_message([block | {"tool_changes": empty_changes}]), *HELLO]
            assert get_called_tools(chat.send(messages).content) == ["lookup"]


@pytest.mark.rule("A73")
def test_system_message_between_retained_turns_fails_later_thinking(mock):
    chat = create_compaction_chat(mock)
    compact_history(chat, 2)
    assert get_dropped_paths(chat, [*chat.messages, system_message("Be kind.")]) == []
    assert get_dropped_paths(chat, [*chat.messages[:4], system_message("Be kind."), *chat.messages[4:]]) == [
        block_path(5)
    ]


class RecordingResponder:
    """A responder that, like a recording of real traffic, returns a signature that the mock did not issue."""

    def __init__(self):
        self.signatures = SignatureTable()
        self.workspace = Workspace(Settings(), self, RecordedSignatureResolver(self.signatures))

    def create_reply(self, analysis):
        summary = [{"type": "compaction", "content": "Owls.", "signature": "c29tZW9uZSBlbHNl"}]
        content = summary if analysis.request.body.compaction else [THINK | {"thinking": ""}, text_block("Hi")]
        return Reply(content, "", "msg_1", "end_turn", self.build_response)

    def build_response(self, signed):
        self.signatures.add_compaction(signed)
        return build_json_response({"content": signed.content})

    def post_messages(self, messages, **fields):
        body = json.dumps({"model": MODEL, "max_tokens": 99, "messages": messages, **fields}).encode()
        return json.loads(handle_request(self.workspace, (HEADERS | {"anthropic-beta": ON_DEMAND}).items(), body).body)


def test_recorded_signature_is_checked_if_origin_is_known_and_accepted_otherwise():
    responder = RecordingResponder()
    retained_messages = [assistant_message(responder.post_messages(HELLO)["content"]), user_message("More")]
    block = {"type": "compaction", "content": "Owls.", "signature": "c29tZW9uZSBlbHNl"}
    assert "content" in responder.post_messages([user_message([block]), *HELLO, *retained_messages])
    assert responder.post_messages(HELLO, compaction=SUMMARIZE)["content"] == [block]
    assert "content" in responder.post_messages([user_message([block]), *retained_messages])
    assert BOUND in responder.post_messages([user_message([block]), *HELLO, *retained_messages])["error"]["message"]
