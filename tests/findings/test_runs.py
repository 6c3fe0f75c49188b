"""Runs with the same prompts get the same replies, and are separate conversations."""

import pytest

from support.client import LOOKUP, Chat, post_messages, user_message, without_thinking
from support.verdicts import get_findings


def get_coverage(mock):
    return [
        (coverage.conversation, coverage.requests, coverage.blocks_checked) for coverage in mock.report().conversations
    ]


def run_lossy_client(mock):
    chat = Chat(mock).add_turns(1)
    chat.send(list(map(without_thinking, chat.messages)))


def test_rerun_gets_same_replies_in_new_conversation(mock):
    first, second = (Chat(mock, tools=[LOOKUP]).add_turns(3) for _ in range(2))
    assert first.messages == second.messages
    assert get_coverage(mock) == [(1, 3, 2), (4, 3, 2)]


@pytest.mark.parametrize("is_correct_run_first", [True, False])
def test_correct_run_does_not_suppress_loss_in_another(mock, is_correct_run_first):
    runs = [lambda mock: Chat(mock).add_turns(2), run_lossy_client]
    for run in runs if is_correct_run_first else reversed(runs):
        run(mock)
    assert [(finding.cause, finding.conversation) for finding in mock.report().findings] == [
        ("thinking-dropped", 3 if is_correct_run_first else 1)
    ]


def test_concurrent_runs_are_separate(mock):
    correct, lossy = Chat(mock).add_turns(1), Chat(mock).add_turns(1)
    lossy.send(list(map(without_thinking, lossy.messages)))
    correct.add_turns(2)
    assert get_findings(mock) == [("lost", "thinking-dropped")]
    assert sorted(requests for _, requests, _ in get_coverage(mock)) == [2, 3]


def test_fixed_rerun_is_not_a_retry_of_rejected_request(mock):
    Chat(mock, system="Monday").add_turns(1).send(system="Tuesday")
    chat = Chat(mock, system="Monday").add_turns(1)
    chat.send(list(map(without_thinking, chat.messages)), system="Tuesday")
    (finding,) = mock.report().findings
    assert (finding.conversation, finding.recovered) == (1, False)


def test_fixed_first_request_is_not_a_retry(mock):
    assert post_messages(mock, [user_message("Question 1")], seed=1).status == 400
    Chat(mock).add_turns(2)
    (finding,) = mock.report().findings
    assert (finding.recovered, finding.conversation) == (False, None)


def test_rerun_is_not_a_recovery_from_injected_error(mock):
    chat = Chat(mock).add_turns(1)
    mock.script({"error": {"status": 529}})
    assert chat.send().status == 529
    Chat(mock).add_turns(2)
    assert [recovery.history for recovery in mock.report().recoveries] == ["none"]


def test_correct_conversation_does_not_resolve_suspected_loss_in_another(mock):
    Chat(mock).add_turns(3)
    chat = Chat(mock, system="Monday").add_turns(1)
    chat.send(list(map(without_thinking, chat.messages)), system="Tuesday")
    assert (mock.report().verdict, mock.report().reason_code) == ("inconclusive", "suspected-loss")


def test_title_request_after_single_tool_loop_is_intact(mock):
    chat = Chat(mock, tools=[LOOKUP]).add_turns(2)
    post_messages(
        mock, [*map(without_thinking, chat.messages[:-1]), user_message("Give this a title.")], system="Write titles."
    )
    assert mock.report().verdict == "intact"
