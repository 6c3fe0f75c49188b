import http.client
import json
import sys
from pathlib import Path

import anthropic
import pytest

from support.cli import run_thinkcheck
from support.client import (
    LOOKUP,
    MODEL,
    THINK,
    Chat,
    assistant_message,
    text_block,
    thinking_block,
    tool_call,
    user_message,
)
from support.sdk import create_client
from thinkcheck.mockserver import FAULT_SCENARIOS, MockServer
from thinkcheck.pipeline.journal_entries import get_journal_records
from thinkcheck.wire.sse import accumulate_events

AGENT_COMMAND = [sys.executable, Path(__file__).parents[1] / "support" / "recovering_agent.py"]
SUMMARIZED = {"type": "adaptive", "display": "summarized"}
CONTENT = [thinking_block("Let me think it over."), text_block("Here is the whole answer."), tool_call(word="seal")]
HTTP_FAULTS = {
    "429": {"error": {"status": 429, "retry_after": 2}},
    "500": {"error": {"status": 500}},
    "529": {"error": {"status": 529}},
    "disconnect": {"disconnect": {}},
    "stall": {"stall": {"after_events": 0}},
}


@pytest.fixture
def backoffs(monkeypatch):
    """The SDK's retry delays, which are recorded instead of slept."""
    delays = []
    monkeypatch.setattr("anthropic._base_client.time.sleep", delays.append)
    return delays


def read_interrupted_stream(chat):
    """Send the history of `chat`, and return the events that arrive before the disconnect."""
    with pytest.raises(http.client.IncompleteRead) as exc_info:
        chat.send(stream=True)
    lines = exc_info.value.partial.decode().splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: ")]


def get_recoveries(mock):
    return [
        (recovery.request, recovery.history, recovery.next_request, recovery.cause)
        for recovery in mock.report().recoveries
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", HTTP_FAULTS)
def test_sdk_retries_each_http_fault_and_stays_intact(mock, backoffs, fault, stream):
    client = create_client(mock).with_options(max_retries=2, timeout=1 if fault == "stall" else 30)
    mock.script({"when": {"turn": 2}, "times": 1, **HTTP_FAULTS[fault]})
    fields = {"model": MODEL, "max_tokens": 1024, "messages": (messages := [user_message("Hi")])}
    for _ in range(3):
        if stream:
            with client.messages.stream(**fields) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**fields)
        messages += [assistant_message(reply.content), user_message("More")]
    mock.assert_intact()
    assert get_recoveries(mock) == [(2, "intact", 3, None)]
    assert mock.journal()[2].request.headers["x-stainless-retry-count"] == "1"
    assert fault != "429" or backoffs == [2]


def test_disconnect_sends_after_events_events_and_never_the_last(mock):
    chat = Chat(mock, tools=[LOOKUP], thinking=SUMMARIZED).add_turns(1)
    mock.script({"content": CONTENT})
    event_types = [event["type"] for event in chat.send(stream=True).events]
    for count in range(1, len(event_types) + 2):
        mock.script({"content": CONTENT, "disconnect": {"after_events": count}})
        assert [event["type"] for event in read_interrupted_stream(chat)] == event_types[:-1][:count]


@pytest.mark.parametrize("inside", ["thinking", "text", "tool_use"])
def test_disconnect_inside_a_block_leaves_it_open(mock, inside):
    chat = Chat(mock, tools=[LOOKUP], thinking=SUMMARIZED).add_turns(1)
    mock.script({"content": CONTENT, "disconnect": {"inside": inside}})
    events = read_interrupted_stream(chat)
    assert [event["content_block"]["type"] for event in events if "content_block" in event][-1] == inside
    assert events[-1]["delta"]["type"] == {"tool_use": "input_json_delta"}.get(inside, f"{inside}_delta")


@pytest.mark.parametrize("turn_count", [0, 1])
@pytest.mark.parametrize("signature", [{"signature": ""}, {}])
def test_resending_partial_thinking_is_a_broken_recovery(mock, signature, turn_count):
    chat = Chat(mock, thinking=SUMMARIZED).add_turns(turn_count)
    chat.messages = chat.messages or [user_message("Hi")]
    mock.script({"disconnect": {"inside": "thinking"}})
    partial_thinking = thinking_block(
        "".join(event["delta"]["thinking"] for event in read_interrupted_stream(chat) if "delta" in event)
    )
    chat.messages += [assistant_message([partial_thinking | signature, text_block("…")]), user_message("Go on")]
    assert chat.send().status == 400
    assert get_recoveries(mock) == [(turn_count + 1, "broken", turn_count + 2, "signature-missing")]
    assert f"inside a thinking block; request {turn_count + 2} then showed signature-missing" in str(mock.report())


def test_merging_a_retry_with_the_interrupted_reply_is_a_broken_recovery(mock):
    chat = Chat(mock, thinking=SUMMARIZED).add_turns(1)
    mock.script({"disconnect": {"inside": "thinking"}})
    read_interrupted_stream(chat)
    chat.add_turn().insert(0, thinking_block("Half") | {"signature": ""})
    assert chat.send().status == 400
    assert [recovery[:3] for recovery in get_recoveries(mock)] == [(2, "broken", 4)]


def test_resending_complete_thinking_with_partial_text_is_intact(mock):
    chat = Chat(mock).add_turns(1)
    mock.script({"disconnect": {"inside": "text"}})
    events = read_interrupted_stream(chat)
    content = [*accumulate_events(events)["content"], text_block(events[-1]["delta"]["text"])]
    chat.messages += [assistant_message(content), user_message("Go on")]
    chat.add_turns(2)
    mock.assert_intact()
    assert get_recoveries(mock) == [(2, "intact", 3, None)]


def test_request_in_another_conversation_is_not_a_recovery(mock):
    chat = Chat(mock).add_turns(1)
    mock.script({"error": {"status": 500}})
    assert chat.send().status == 500
    assert chat.send([user_message("Write a title")]).status == 200
    assert get_recoveries(mock) == [(2, "none", None, None)]


def test_loss_after_a_retry_is_reported(mock):
    chat = Chat(mock).add_turns(1)
    mock.script({"disconnect": {"inside": "text"}}, {"tokens_per_second": 1e6})
    read_interrupted_stream(chat)
    del chat.add_turn()[0]
    chat.add_turn()
    assert [(finding.kind, finding.request) for finding in mock.report().findings] == [("lost", 4)]


@pytest.mark.parametrize(
    ("inside", "expected_types"),
    [("thinking", ["thinking"]), ("text", ["thinking", "text"]), ("tool_use", ["thinking", "text"])],
)
def test_cut_off_truncates_the_reply_inside_the_block(mock, inside, expected_types):
    chat = Chat(mock, tools=[LOOKUP], thinking=SUMMARIZED).add_turns(1)
    mock.script({"content": CONTENT, "cut_off": inside})
    reply = chat.send(max_tokens=777).json
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("max_tokens", 777)
    assert [block["type"] for block in reply["content"]] == expected_types
    assert reply["content"][0]["signature"]
    if inside == "text":
        assert CONTENT[1]["text"].removeprefix(reply["content"][1]["text"]) not in ("", CONTENT[1]["text"])


@pytest.mark.parametrize("stream", [False, True])
def test_delay_entry_applies_to_the_next_matching_reply(mock, stream):
    mock.script({"tokens_per_second": 1000, "delay": 0.01, "times": "always"}, {"content": [text_block("four" * 50)]})
    reply = Chat(mock).send([user_message("Hi")], stream=stream)
    if stream:
        assert [event["delta"]["text"] for event in reply.events if "text" in event.get("delta", ())] == ["four"] * 50
    else:
        assert reply.content == [text_block("four" * 50)]
    (record,) = get_journal_records(mock.workspace)
    assert sum(delay for delay, _ in record.bodies.response.chunks) == pytest.approx(0.01 + 50 / 1000, rel=0.05)
    assert mock.report().recoveries == []


def test_stream_completes_after_a_finite_stall(mock):
    mock.script({"content": [THINK, text_block("Whole")], "stall": {"inside": "text", "seconds": 0.01}})
    assert accumulate_events(Chat(mock).send([user_message("Hi")], stream=True).events)["content"][1] == text_block(
        "Whole"
    )


def run_retrying_agent(mock, stops_on_failure=False):
    """Send four requests, discarding each failed or truncated reply."""
    client, messages = create_client(mock), [user_message("Hi")]
    for _ in range(4):
        try:
            with client.messages.stream(model=MODEL, max_tokens=1024, messages=messages, timeout=1) as events:
                reply = events.get_final_message()
        except Exception:
            reply = None
        if reply and reply.stop_reason != "max_tokens":
            messages += [assistant_message(reply.content), user_message("More")]
        elif stops_on_failure:
            return


@pytest.mark.parametrize("scenario", FAULT_SCENARIOS)
def test_fault_scenario_is_intact_only_if_the_client_retries(scenario):
    with MockServer(scenario=scenario) as mock:
        run_retrying_agent(mock)
        mock.assert_intact()
        assert get_recoveries(mock) == [(2, "intact", 3, None)]
        mock.reset()
        run_retrying_agent(mock, stops_on_failure=True)
    assert mock.report().status == "skipped"
    assert "did not continue" in mock.report().reason


def test_stream_error_is_skipped_for_a_non_streaming_client():
    with MockServer(scenario="stream-error") as mock:
        Chat(mock).add_turns(3)
    assert mock.report().skipped


def test_sdk_raises_for_an_error_event(mock):
    mock.script({"error": {"status": 529, "inside": "thinking"}})
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        list(
            create_client(mock).messages.create(model=MODEL, max_tokens=99, messages=[user_message("Hi")], stream=True)
        )


def test_run_with_faults_reports_broken_recoveries(tmp_path):
    report = tmp_path / "report.json"
    result = run_thinkcheck(
        "run", "--scenario", "plain", "--faults", "--jobs", 2, "--json", report, "--", *AGENT_COMMAND, "--keep-partial"
    )
    statuses = {scenario["name"]: scenario["status"] for scenario in json.loads(report.read_text())["scenarios"]}
    expected = dict.fromkeys(["plain", *FAULT_SCENARIOS], "intact") | {"stream-error": "broken", "disconnect": "broken"}
    assert (result.returncode, statuses) == (1, expected)
    assert "After a fault: in request 2 the mock sent a 529 error inside a thinking block" in result.stdout
    assert "Also in: server-error" not in result.stdout
