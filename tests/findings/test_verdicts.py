"""Which traffic causes a finding, a note, or neither."""

import itertools
from functools import reduce

import pytest

from support.client import (
    LOOKUP,
    THINK,
    Chat,
    assistant_message,
    build_binding_fields,
    build_tool_results,
    post_messages,
    text_block,
    tool_call,
    user_message,
    without_thinking,
)
from support.verdicts import get_findings, get_note_causes
from thinkcheck.mockserver import MockServer, NotIntact


def strip_thinking(messages):
    return list(map(without_thinking, messages))


def test_correct_client_is_intact(mock):
    Chat(mock, tools=[LOOKUP]).add_turns(4)
    report = mock.report()
    assert (report.verdict, report.requests, report.blocks_checked, report.notes) == ("intact", 4, 3, [])
    mock.assert_intact()


def test_client_without_history_is_inconclusive(mock):
    post_messages(mock, [user_message("One")])
    post_messages(mock, [user_message("Two")])
    assert mock.report().verdict == "inconclusive"
    with pytest.raises(NotIntact, match="No thinking came back"):
        mock.assert_intact()


def test_no_request_and_no_thinking_are_inconclusive(mock):
    assert "no request" in mock.report().reason
    Chat(mock, model="claude-sonnet-4-6").add_turns(3)
    assert mock.report().verdict == "inconclusive"
    assert "No reply had thinking" in mock.report().reason


def test_unsupported_request_is_inconclusive(mock):
    chat = Chat(mock).add_turns(2)
    nested = reduce(lambda value, _: {"a": value}, range(201), {})
    assert "does not model" in chat.send(billing_policy=nested).error
    assert (mock.report().verdict, get_note_causes(mock)) == ("inconclusive", ["unmodelled"])


@pytest.mark.parametrize(
    ("retry", "description"),
    [
        (lambda chat: chat.send(**build_binding_fields("drop_block")), "with drop_block"),
        (lambda chat: chat.send(strip_thinking(chat.messages)), "without the thinking"),
    ],
)
def test_retried_400_is_one_recovered_finding(mock, retry, description):
    chat = Chat(mock, system="Monday").add_turns(2)
    chat.fields["system"] = "Tuesday"
    assert chat.send().status == 400
    assert retry(chat).status == 200
    (finding,) = mock.report().findings
    assert (finding.kind, finding.cause, finding.request, finding.recovered) == ("rejected", "system-changed", 3, True)
    assert f"the client hid that by retrying {description}" in finding.message


def test_unretried_400_is_not_recovered(mock):
    Chat(mock).add_turns(1).send(system="New")
    assert not mock.report().findings[0].recovered


@pytest.mark.parametrize(
    ("account", "model"), [("allow", "claude-opus-5-5"), ("drop", "claude-opus-5-5"), ("enforce", "claude-opus-5")]
)
def test_accepted_edit_is_stale(account, model):
    with MockServer(account=account) as mock:
        assert Chat(mock, model=model).add_turns(2).send(system="New").status == 200
    assert get_findings(mock) == [("stale", "system-changed")]


def test_repeated_cause_is_one_finding(mock):
    chat = Chat(mock)
    for _ in range(6):
        chat.add_turn()
        chat.messages = strip_thinking(chat.messages)
    (finding,) = mock.report().findings
    assert (finding.kind, finding.request, finding.occurrences, finding.path) == ("lost", 2, 5, "messages.1")


@pytest.mark.parametrize("allow", ["stale", "history-summarized"])
def test_drop_block_passes_if_kind_or_cause_is_allowed(allow):
    with MockServer(allow=[allow]) as mock:
        chat = Chat(mock, **build_binding_fields("drop_block")).add_turns(3)
        chat.messages[:2] = [user_message("Summary")]
        chat.add_turns(2)
    report = mock.report()
    assert (report.verdict, [finding.cause for finding in report.allowed]) == ("intact", ["history-summarized"])


def test_allowed_cause_hides_no_later_cause():
    with MockServer(allow=["history-summarized"]) as mock:
        chat = Chat(mock, **build_binding_fields("drop_block")).add_turns(3)
        chat.messages[:2] = [user_message("Summary")]
        chat.add_turns(2)
        chat.messages[-3] = user_message("Something else")
        chat.send()
    assert get_findings(mock) == [("stale", "message-edited")]


def test_allowing_every_loss_is_inconclusive():
    with MockServer(allow=["lost"]) as mock:
        chat = Chat(mock).add_turns(1)
        chat.send(strip_thinking(chat.messages))
    assert mock.report().verdict == "inconclusive"


class TestRemedy:
    def test_thinking_removed_after_edit_is_a_note(self, mock):
        chat = Chat(mock).add_turns(3)
        chat.messages[2:] = strip_thinking([user_message("[secret removed]"), *chat.messages[3:]])
        chat.add_turns(3)
        assert (mock.report().verdict, get_note_causes(mock)) == ("intact", ["thinking-removed-after-edit"])

    def test_thinking_removed_after_reply_text_edit_is_a_note(self, mock):
        chat = Chat(mock).add_turns(3)
        chat.messages[1]["content"][1] = text_block("[secret removed]")
        chat.messages[2:] = strip_thinking(chat.messages[2:])
        chat.add_turns(2)
        assert (mock.report().verdict, get_note_causes(mock)) == ("intact", ["thinking-removed-after-edit"])

    def test_thinking_removed_before_edit_is_lost(self, mock):
        chat = Chat(mock).add_turns(3)
        chat.messages[2] = user_message("Edited")
        chat.send(strip_thinking(chat.messages))
        assert [(finding.kind, finding.path) for finding in mock.report().findings] == [("lost", "messages.1")]

    def test_removing_thinking_issued_after_edit_is_lost(self, mock):
        chat = Chat(mock).add_turns(1)
        chat.messages = strip_thinking([user_message("Edited"), *chat.messages[1:]])
        chat.add_turn()
        chat.send(strip_thinking(chat.messages))
        assert [(finding.kind, finding.path) for finding in mock.report().findings] == [("lost", "messages.3")]

    def test_removing_only_some_later_thinking_is_rejected(self, mock):
        chat = Chat(mock).add_turns(3)
        chat.messages[:2] = strip_thinking([user_message("Edited"), chat.messages[1]])
        chat.send()
        assert get_findings(mock) == [("rejected", "message-edited")]

    def test_edit_and_removal_on_consecutive_turns_is_lost(self, mock):
        chat = Chat(mock)
        for minute in range(3):
            chat.messages = strip_thinking(chat.messages)
            chat.add_turn(system=f"It is 12:0{minute}.")
        assert get_findings(mock) == [("lost", "repeated-edit")]
        assert "12:02" in mock.report().findings[0].message

    def test_edit_and_removal_at_consecutive_prompts_is_lost(self, mock):
        chat = Chat(mock, tools=[LOOKUP])
        for day in range(3):
            chat.messages = strip_thinking(chat.messages)
            chat.fields["system"] = f"Day {day}"
            chat.add_turns(2)
        assert get_findings(mock) == [("lost", "repeated-edit")]

    def test_infrequent_edits_are_intact(self, mock):
        chat = Chat(mock)
        for release in range(3):
            chat.messages = strip_thinking(chat.messages)
            chat.fields["system"] = f"Release {release}"
            chat.add_turns(3)
        assert mock.report().verdict == "intact"

    def test_agents_that_keep_their_own_thinking_in_shared_transcript_are_intact(self, mock):
        transcript = []
        for name in itertools.islice(itertools.cycle("AB"), 6):
            messages = [user_message("Debate")]
            for author, message in transcript:
                messages += [message if author == name else without_thinking(message), user_message("Go on")]
            transcript.append(
                (name, assistant_message(post_messages(mock, messages, system=f"You are {name}.").content))
            )
        assert (mock.report().verdict, get_findings(mock)) == ("intact", [])


class TestNotes:
    def test_model_switch_takes_precedence_over_stale(self, mock):
        chat = Chat(mock).add_turns(2)
        assert chat.send(model="claude-haiku-4-5", system="Write a title.").status == 200
        assert (mock.report().verdict, get_note_causes(mock)) == ("intact", ["model-switch"])

    def test_unreadable_blocks_do_not_count_as_coverage(self, mock):
        Chat(mock).add_turns(1).send(model="claude-haiku-4-5")
        assert mock.report().verdict == "inconclusive"

    def test_omitting_unreadable_thinking_is_a_note(self, mock):
        chat = Chat(mock).add_turns(2)
        chat.send(strip_thinking(chat.messages), model="claude-haiku-4-5")
        assert (get_findings(mock), set(get_note_causes(mock))) == ([], {"model-switch"})

    def test_injected_error_is_a_note(self, mock):
        chat = Chat(mock).add_turns(1)
        mock.script({"error": {"status": 529}})
        assert chat.send().status == 529
        chat.add_turn()
        assert (mock.report().verdict, get_note_causes(mock)) == ("intact", ["injected-error"])

    def test_unknown_beta_and_model_are_notes(self, mock):
        Chat(mock, model="claude-opus-6", betas=["new-2027-02-01"]).add_turns(2)
        assert (mock.report().verdict, get_note_causes(mock)) == ("intact", ["unknown-beta", "unknown-model"])

    def test_partial_reply_of_failed_stream_is_intact(self, mock):
        chat = Chat(mock).add_turns(1)
        mock.script(
            {"content": [THINK, text_block("A"), THINK, text_block("B")], "error": {"status": 529, "after_events": 9}}
        )
        events = chat.send(stream=True).events
        signature = next(event["delta"]["signature"] for event in events if "signature" in event.get("delta", {}))
        partial = assistant_message([{"type": "thinking", "thinking": "", "signature": signature}, text_block("A")])
        assert chat.send([*chat.messages, partial, user_message("Go on")]).status == 200
        assert mock.report().verdict == "intact"


class TestAuxiliaryRequests:
    @pytest.mark.parametrize("turns_before_title", [0, 1])
    def test_loss_on_abandoned_branch_is_a_note_if_sibling_continues(self, mock, turns_before_title):
        chat = Chat(mock).add_turns(1 + turns_before_title)
        chat.send([*strip_thinking(chat.messages[:2]), user_message("Write a title.")])
        chat.add_turn()
        assert (mock.report().verdict, get_note_causes(mock)) == ("intact", ["side-branch"])

    def test_earlier_sibling_does_not_suppress_loss(self, mock):
        chat = Chat(mock).add_turns(2)
        chat.send([*strip_thinking(chat.messages[:2]), user_message("Resumed from the store")])
        assert get_findings(mock) == [("lost", "thinking-dropped")]

    def test_earlier_sibling_suppresses_loss_in_request_to_another_model(self, mock):
        chat = Chat(mock).add_turns(2)
        chat.send([*strip_thinking(chat.messages[:2]), user_message("Write a title.")], model="claude-fable-5-2")
        assert (mock.report().verdict, get_note_causes(mock)) == ("intact", ["side-branch"])

    def test_loss_on_continued_branch_is_a_finding(self, mock):
        chat = Chat(mock).add_turns(1)
        branch = chat.fork()
        branch.messages = [*strip_thinking(chat.messages[:2]), user_message("Other")]
        chat.add_turn()
        branch.add_turns(2)
        assert get_findings(mock) == [("lost", "thinking-dropped")]

    def test_ancestor_request_does_not_suppress_loss(self, mock):
        """Many clients keep thinking inside a tool loop, and drop it at the next prompt."""
        chat = Chat(mock, tools=[LOOKUP]).add_turns(2)
        chat.messages[1] = without_thinking(chat.messages[1])
        chat.send()
        assert get_findings(mock) == [("lost", "thinking-dropped")]

    def test_quoting_a_summary_does_not_continue_its_branch(self, mock):
        chat = Chat(mock).add_turns(2)
        chat.fork().add_turn()
        summary = chat.send([*strip_thinking(chat.messages[:-1]), user_message("Summarize.")]).content
        chat.messages = [
            user_message("Where were we?"),
            without_thinking(assistant_message(summary)),
            user_message("Go on"),
        ]
        chat.add_turns(2)
        assert get_findings(mock) == []


class TestRecognition:
    def test_client_written_turn_is_intact(self, mock):
        chat = Chat(mock, tools=[LOOKUP])
        chat.add_turn(THINK, text_block("Hello."))
        client_calls = [tool_call(word="AGENTS.md") | {"id": "toolu_own"}]
        chat.messages += [assistant_message(client_calls), build_tool_results(client_calls)]
        chat.add_turns(2)
        assert (mock.report().verdict, get_note_causes(mock)) == ("intact", [])

    def test_client_written_turn_after_or_instead_of_reply_is_intact(self, mock):
        chat = Chat(mock).add_turns(2)
        chat.send([*chat.messages[:-1], assistant_message("One more thing."), user_message("Yes?")])
        chat.send([chat.messages[0], assistant_message("A canned answer."), user_message("Thanks")])
        assert (mock.report().verdict, get_note_causes(mock)) == ("intact", [])

    def test_turn_split_over_messages_is_intact(self, mock):
        chat = Chat(mock, tools=[LOOKUP])
        content = chat.add_turn(THINK, text_block("Hello."), tool_call(word="a"))
        chat.messages[1:2] = [assistant_message([block]) for block in content]
        chat.add_turn()
        assert (mock.report().verdict, get_note_causes(mock)) == ("intact", [])

    def test_call_is_recognized_without_thinking_and_id(self, mock):
        chat = Chat(mock, tools=[LOOKUP])
        renamed = [chat.add_turn()[1] | {"id": "call_1"}]
        chat.send([chat.messages[0], assistant_message(renamed), build_tool_results(renamed)])
        assert ("lost", "thinking-dropped") in get_findings(mock)

    def test_ambiguous_match_is_a_note(self, mock):
        Chat(mock).add_turn(THINK, text_block("OK"))
        post_messages(mock, [user_message("Another chat"), assistant_message("OK"), user_message("Go on")])
        assert (get_findings(mock), get_note_causes(mock)) == ([], ["doubtful-match"])


class TestManyConversations:
    def test_retries_forks_and_rewinds_cause_no_finding_or_note(self, mock):
        chat = Chat(mock, tools=[LOOKUP]).add_turns(4)
        chat.send()
        fork = chat.fork()
        fork.messages[-1] = user_message("Another way")
        fork.add_turns(2)
        chat.messages[4:] = [user_message("Back to the start")]
        chat.add_turns(2)
        report = mock.report()
        assert (report.verdict, report.notes, len(report.conversations)) == ("intact", [], 1)

    def test_interleaved_conversations_have_separate_findings_and_coverage(self, mock):
        correct, lossy, single_turn = Chat(mock, system="A"), Chat(mock, system="B"), Chat(mock, system="C")
        single_turn.add_turn()
        for _ in range(3):
            correct.add_turn()
            lossy.add_turn()
            lossy.messages = strip_thinking(lossy.messages)
        report = mock.report()
        assert [(finding.kind, finding.request, finding.conversation) for finding in report.findings] == [
            ("lost", 5, 3)
        ]
        coverage = [
            (entry.conversation, entry.requests, entry.blocks_issued, entry.blocks_checked)
            for entry in report.conversations
        ]
        assert coverage == [(1, 1, 1, 0), (2, 3, 3, 2), (3, 3, 3, 0)]

    def test_same_prompts_with_different_replies_are_intact(self, mock):
        first, second = Chat(mock), Chat(mock)
        for turn in range(3):
            first.add_turn(THINK, text_block(f"First {turn}"))
            if turn == 0:
                second.add_turn(text_block(f"First {turn}"))
            else:
                second.add_turn(THINK, text_block(f"Second {turn}"))
        assert (mock.report().verdict, get_note_causes(mock)) == ("intact", [])

    def test_lossy_rerun_of_correct_conversation_is_lost(self, mock):
        Chat(mock).add_turns(3)
        rerun = Chat(mock)
        for _ in range(3):
            rerun.add_turn()
            rerun.messages = strip_thinking(rerun.messages)
        assert get_findings(mock) == [("lost", "thinking-dropped")]


@pytest.mark.parametrize(("prompts", "verdict"), [(2, "inconclusive"), (3, "broken")])
def test_keeping_only_text_between_prompts_never_passes(mock, prompts, verdict):
    history = []
    for number in range(prompts):
        chat = Chat(mock, tools=[LOOKUP])
        chat.messages = [*history, user_message(f"Prompt {number}")]
        while (answer := chat.add_turn())[-1]["type"] == "tool_use":
            pass
        history += [user_message(f"Prompt {number}"), assistant_message(answer[-1]["text"])]
    assert mock.report().verdict == verdict
