"""A user's Stop in the middle of a streamed text is not an edit, but truncation by the client is."""

import pytest

from support.client import THINK, assistant_message, post_messages, text_block, user_message
from support.verdicts import get_findings
from thinkcheck.mockserver import MockServer
from thinkcheck.wire.sse import accumulate_events


def run_client(mock, kept_lengths):
    """Stream one reply for each of `kept_lengths`, and keep that much of its last text: None, a length or "delta"."""
    messages = [user_message("Question 0")]
    for number, length in enumerate(kept_lengths, 1):
        events = post_messages(mock, messages, stream=True).events
        content = accumulate_events(events)["content"]
        if length == "delta":
            content[-1]["text"] = next(event["delta"]["text"] for event in events if "text" in event.get("delta", {}))
        else:
            content[-1]["text"] = content[-1]["text"][:length]
        messages += [assistant_message(content), user_message(f"Question {number}")]
    assert post_messages(mock, messages, stream=True).status == 200


@pytest.mark.parametrize("kept_lengths", [("delta", None), (None, "delta"), (7, None), ("delta", None, "delta")])
def test_stop_is_intact_if_another_reply_is_resent_unmodified(mock, kept_lengths):
    run_client(mock, kept_lengths)
    assert (mock.report().verdict, mock.report().notes) == ("intact", [])


def test_stop_in_long_reply_is_intact(mock):
    mock.script({"content": [THINK, text_block("Owls hunt at night. " * 50)]})
    run_client(mock, ["delta", None])
    assert mock.report().verdict == "intact"


def test_stop_in_only_reply_is_not_exercised(mock):
    run_client(mock, ["delta"])
    report = mock.report()
    assert (report.verdict, report.reason_code) == ("inconclusive", "not-exercised")
    assert "Stop" in report.reason


@pytest.mark.parametrize("length", ["delta", 30])
def test_truncating_every_reply_reports_text_edited(mock, length):
    run_client(mock, [length, length])
    assert get_findings(mock) == [("altered", "text-edited")]


def test_short_reply_does_not_confirm_stop_at_length_limit(mock):
    mock.script({"content": [THINK, text_block("Owls hunt at night. " * 50)]})
    run_client(mock, [255, 255])
    assert mock.report().verdict == "inconclusive"


def test_truncating_unstreamed_reply_reports_text_edited(mock):
    thinking, answer = post_messages(mock, [user_message("One")]).content
    post_messages(
        mock, [user_message("One"), assistant_message([thinking, text_block(answer["text"][:10])]), user_message("Two")]
    )
    assert get_findings(mock) == [("altered", "text-edited")]


def test_stopped_reply_does_not_exercise_scenario():
    with MockServer(scenario="plain") as mock:
        run_client(mock, ["delta", None])
    assert mock.report().verdict == "inconclusive"
