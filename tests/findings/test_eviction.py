"""Evicting old exchanges changes no response, finding or verdict."""

import pytest

from support.client import LOOKUP, Chat, post_messages, user_message, without_thinking
from support.verdicts import get_findings, get_note_causes


@pytest.fixture(autouse=True)
def small_ledger_budget(monkeypatch):
    monkeypatch.setattr("thinkcheck.pipeline.workspace.LEDGER_BUDGET", 200_000)


def send_unrelated_requests(mock, label="", request_count=80):
    for number in range(request_count):
        assert post_messages(mock, [user_message(f"Other question {label}{number}")]).status == 200


def test_report_counts_evicted_requests_and_adds_note(mock):
    Chat(mock).add_turns(3)
    send_unrelated_requests(mock)
    report = mock.report()
    assert (report.verdict, report.requests, report.blocks_checked) == ("intact", 83, 2)
    assert get_note_causes(mock) == ["not-judged"]
    assert "evicted" in report.notes[0].message


def test_finding_survives_eviction(mock):
    chat = Chat(mock, system="Monday").add_turns(1)
    chat.send(system="Tuesday")
    expected = mock.report().findings
    send_unrelated_requests(mock)
    assert mock.report().findings == expected
    assert "Tuesday" in expected[0].message


def test_evicted_conversation_gets_same_responses(mock):
    chat = Chat(mock, system="Monday").add_turns(2)
    send_unrelated_requests(mock)
    chat.add_turns(2)
    assert mock.report().verdict == "intact"
    assert chat.send(system="Tuesday").status == 400
    assert get_findings(mock) == [("rejected", "system-changed")]


def test_loss_in_evicted_reply_is_inconclusive(mock):
    Chat(mock, system="Correct").add_turns(2)
    chat = Chat(mock).add_turns(1)
    send_unrelated_requests(mock)
    assert chat.send(list(map(without_thinking, chat.messages))).status == 200
    report = mock.report()
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "an evicted reply" in report.reason


def test_active_conversation_is_not_evicted(mock):
    chat = Chat(mock, tools=[LOOKUP])
    for turn in range(8):
        chat.add_turn()
        send_unrelated_requests(mock, f"{turn}.", 5)
    assert get_note_causes(mock) == ["not-judged"]
    chat.send([chat.messages[0], *map(without_thinking, chat.messages[1:])])
    assert [kind for kind, _ in get_findings(mock)] == ["lost"]


def test_auxiliary_request_stays_suppressed_after_eviction(mock):
    chat = Chat(mock).add_turns(2)
    chat.send([*map(without_thinking, chat.messages[:2]), user_message("Give this a title")])
    chat.add_turn()
    assert (mock.report().verdict, get_note_causes(mock)) == ("intact", ["side-branch"])
    send_unrelated_requests(mock)
    assert (mock.report().verdict, sorted(get_note_causes(mock))) == ("intact", ["not-judged", "side-branch"])


def test_client_written_turn_is_not_mistaken_for_evicted_reply(mock):
    Chat(mock).add_turns(2)
    send_unrelated_requests(mock)
    post_messages(
        mock, [user_message("For example"), {"role": "assistant", "content": "Like this"}, user_message("Now you")]
    )
    assert mock.report().verdict == "intact"
