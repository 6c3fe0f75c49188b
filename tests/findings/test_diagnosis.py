"""Every independent change in a request is reported once, with the fix that fits it."""

from itertools import combinations

import pytest

from support.client import (
    LOOKUP,
    MODEL,
    REDACTED,
    THINK,
    Chat,
    assistant_message,
    build_tool_results,
    post_messages,
    text_block,
    thinking_block,
    tool_call,
    user_message,
)
from support.sdk import create_client
from support.verdicts import get_findings
from thinkcheck.mockserver import MockServer

PLOT = LOOKUP | {"name": "plot"}


def get_causes(mock):
    return sorted(cause for _, cause in get_findings(mock))


def get_only_finding(mock):
    (finding,) = mock.report().findings
    return finding


@pytest.fixture
def chat(mock):
    chat = Chat(mock, system="Monday", tools=[LOOKUP, PLOT])
    chat.add_turn(THINK, text_block("First."))
    chat.add_turn(THINK, tool_call(word="a"))
    chat.add_turn(thinking_block("Third thought"), text_block("Third."))
    chat.add_turn(THINK, text_block("Fourth."), REDACTED, text_block("Fifth."))
    return chat


def update_block(message_index, block_index, **fields):
    return lambda chat: chat.messages[message_index]["content"][block_index].update(fields)


DEFECTS = {
    "system-changed": lambda chat: chat.fields.update(system="Tuesday"),
    "tools-changed": lambda chat: chat.fields.update(tools=[LOOKUP]),
    "message-edited": lambda chat: chat.messages[0].update(content="Another question"),
    "thinking-field-added": update_block(1, 0, cache_control={"type": "ephemeral"}),
    "text-edited": update_block(1, 1, text="first!"),
    "signature-altered": update_block(3, 0, signature="[MASKED]"),
    "tool-input-rewritten": update_block(3, 1, input={"word": "b"}),
    "tool-result-rewritten": update_block(4, 0, content="other"),
    "thinking-text-edited": update_block(5, 0, thinking="Other thought"),
    "redacted-thinking-dropped": lambda chat: chat.messages[7]["content"].pop(2),
}


def test_all_defects_in_one_request_are_reported(mock, chat):
    for apply_defect in DEFECTS.values():
        apply_defect(chat)
    assert chat.send().status == 400
    assert get_causes(mock) == sorted(DEFECTS)


@pytest.mark.parametrize(("first", "second"), list(combinations(sorted(DEFECTS), 2)))
def test_neither_of_two_defects_hides_the_other(mock, chat, first, second):
    DEFECTS[first](chat)
    DEFECTS[second](chat)
    chat.send()
    assert get_causes(mock) == [first, second]


def test_all_changes_with_one_cause_are_listed(mock, chat):
    chat.send(tools=[LOOKUP | {"description": "Other."}, LOOKUP | {"name": "draw"}])
    message = get_only_finding(mock).message
    assert all(part in message for part in ('"lookup", changed', '"draw", was added', '"plot" was removed'))


def test_removing_all_tools_lists_each_name(mock, chat):
    chat.send(tools=[])
    assert 'the 2 tools "lookup", "plot" were removed' in get_only_finding(mock).message


def test_moved_and_edited_call_is_neither_dropped_nor_inserted(mock):
    chat = Chat(mock, tools=[LOOKUP])
    thinking, tool_use, answer = chat.add_turn(THINK, tool_call(word="a"), text_block("Answer"))
    chat.messages[1] = assistant_message([thinking, answer, tool_use | {"input": {"word": "b"}}])
    chat.send()
    assert get_causes(mock) == ["blocks-regrouped", "tool-input-rewritten"]


def test_masked_signatures_are_not_reported_as_lost(mock):
    chat = Chat(mock).add_turns(3)
    for message in chat.messages[1::2]:
        message["content"][0]["signature"] = "[REDACTED]"
    chat.send()
    assert get_findings(mock) == [("rejected", "signature-altered")]


@pytest.mark.parametrize("display", ["omitted", "summarized"])
@pytest.mark.parametrize("signature", [{"signature": ""}, {"signature": None}, {}])
@pytest.mark.parametrize("kept_block_count", [1, 2])
def test_unsigned_block_has_one_cause_in_its_conversation(mock, display, signature, kept_block_count):
    chat = Chat(mock, thinking={"type": "adaptive", "display": display}).add_turns(2)
    thinking, answer = chat.messages[3]["content"]
    unsigned = {"type": "thinking", "thinking": thinking["thinking"], **signature}
    chat.messages[3] = assistant_message([unsigned, answer][:kept_block_count])
    assert chat.send().status == 400
    finding = get_only_finding(mock)
    assert (finding.cause, finding.conversation) == ("signature-missing", 1)
    assert [(coverage.conversation, coverage.requests) for coverage in mock.report().conversations] == [(1, 3)]


def test_missing_thinking_key_is_not_reported_as_text_edit(mock, chat):
    del chat.messages[5]["content"][0]["thinking"]
    chat.send()
    assert get_findings(mock) == [("rejected", "thinking-key-missing")]


def test_reply_appended_to_previous_reports_turns_merged(mock, chat):
    merged = assistant_message(chat.messages[3]["content"] + chat.messages[5]["content"])
    chat.send([*chat.messages[:3], merged, chat.messages[4], chat.messages[6]])
    assert get_findings(mock) == [("rejected", "turns-merged")]


def test_empty_thinking_before_compaction_block_is_rejected(mock):
    unsigned = assistant_message([{"type": "thinking", "thinking": "", "signature": ""}, text_block("A")])
    compacted = assistant_message([{"type": "compaction", "content": "Summary"}, text_block("B")])
    messages = [user_message("One"), unsigned, user_message("Two"), compacted, user_message("Three")]
    response = post_messages(mock, messages, betas=["compact-2026-09-04"])
    assert response.error == "messages.1.content.0.thinking: each thinking block must contain thinking"
    assert get_only_finding(mock).kind == "rejected"


class TestFixes:
    def test_redacted_secret_gets_redaction_recipe(self, mock, chat):
        chat.messages[4]["content"][0]["content"] = "[REDACTED]"
        chat.send()
        finding = get_only_finding(mock)
        assert finding.cause == "tool-result-rewritten"
        assert finding.recipe.endswith("#remove-a-secret-or-injected-text")

    def test_unstored_result_suffix_gets_storage_fix(self, mock, chat):
        chat.messages[4]["content"][0]["content"] = "fou"
        chat.send()
        assert "exactly as it was sent" in get_only_finding(mock).fix

    def test_auxiliary_request_gets_fix_once_conversation_continues(self, mock, chat):
        chat.send([*chat.messages[:-1], user_message("Title?")], system="Title")
        assert "render `system` once" in get_only_finding(mock).fix
        chat.add_turn()
        assert get_only_finding(mock).fix.startswith("remove the thinking blocks from the copy")

    def test_retry_with_original_system_keeps_general_fix(self, mock, chat):
        chat.send(system="Tuesday")
        chat.send()
        assert get_only_finding(mock).fix.startswith("render `system` once")

    def test_removed_call_gets_is_error_fix(self, mock):
        chat = Chat(mock, tools=[LOOKUP])
        thinking, first, _ = chat.add_turn(THINK, tool_call(word="a"), tool_call(word="b"))
        chat.send([chat.messages[0], assistant_message([thinking, first]), build_tool_results([first])])
        assert "is_error" in get_only_finding(mock).fix

    def test_truncated_reply_merged_with_retry_gets_truncation_fix(self, mock):
        chat = Chat(mock).add_turns(1)
        mock.script({"content": [THINK, text_block("A long answer.")], "cut_off": "text"})
        partial, retry = chat.send().content, chat.send().content
        chat.send([*chat.messages, assistant_message(partial + retry), user_message("Next")])
        finding = get_only_finding(mock)
        assert (finding.cause, "truncated reply" in finding.fix) == ("turns-merged", True)

    def test_truncated_reply_as_prefill_gets_truncation_fix(self, mock):
        partial = post_messages(mock, [user_message("One")], max_tokens=10).content
        post_messages(mock, [user_message("One"), assistant_message(partial)])
        assert "truncated reply" in get_only_finding(mock).fix

    def test_accumulated_signatures_get_buffer_fix(self, mock):
        chat = Chat(mock).add_turns(2)
        first, second = (chat.messages[index]["content"][0] for index in (1, 3))
        second["signature"] = first["signature"] + second["signature"]
        chat.send()
        assert "reset the signature buffer" in get_only_finding(mock).fix

    def test_trimmed_blank_text_gets_whitespace_fix(self, mock):
        chat = Chat(mock)
        chat.add_turn(THINK, text_block("\n\n"), THINK, text_block("Hi"))[1]["text"] = ""
        chat.send()
        assert "do not trim" in get_only_finding(mock).fix


def test_reason_counts_requests_without_history(mock):
    for number in range(4):
        post_messages(mock, [user_message(f"Question {number}")])
    assert "none of the 4 requests contained an earlier reply" in mock.report().reason


def test_cancelled_last_call_of_a_stream_gets_the_fix_for_a_cancelled_call():
    with MockServer(scenario="interleaved-calls", tools=["lookup"]) as mock:
        fields = {"model": MODEL, "max_tokens": 4096, "tools": [LOOKUP], "messages": [user_message("Go")]}
        with create_client(mock).messages.stream(**fields) as stream:
            content = [block.to_dict() for block in stream.get_final_message().content][:-1]
        messages = [user_message("Go"), assistant_message(content), build_tool_results(content)]
        post_messages(mock, messages, tools=[LOOKUP])
    (finding,) = mock.report().findings
    assert (finding.cause, "answer a cancelled call" in finding.fix) == ("block-dropped", True)
