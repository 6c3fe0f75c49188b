"""Files that release 0.1.0 wrote or accepted still open and work. Never regenerate them.

These tests use only the public API of that release, so they also pass against it.
"""

import importlib
import json
import shutil
from pathlib import Path

import anthropic
import pytest

from thinkcheck import cassettes
from thinkcheck.mockserver import MockServer

FILES_DIRECTORY = Path(__file__).parent / "v0_1" / "files"
# `Agent().run("go")`, recorded from the mock's `server-tool` scenario.
CASSETTE = FILES_DIRECTORY / "agent-cassette.json"
REQUEST = {"model": "claude-opus-5-5", "max_tokens": 1024}


def create_agent(server, **options):
    return importlib.import_module("agent").Agent(base_url=server.url, **options)


def list_findings(server):
    return [(finding.kind, finding.cause) for finding in server.report().findings]


def get_messages_api(server):
    return anthropic.Anthropic(base_url=server.url, api_key="dummy", max_retries=0).beta.messages


def send_prompt(server, prompt, **fields):
    return get_messages_api(server).create(**REQUEST, messages=[{"role": "user", "content": prompt}], **fields)


def stream_prompt(server, prompt):
    return list(send_prompt(server, prompt, stream=True))


def send_tool_result(server, prompt, reply):
    result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "No entry"}
    messages = [{"role": "user", "content": prompt}, reply.to_param(), {"role": "user", "content": [result]}]
    return get_messages_api(server).create(**REQUEST, messages=messages, stream=True)


def join_text_deltas(events):
    return "".join(
        event.delta.text for event in events if event.type == "content_block_delta" and event.delta.type == "text_delta"
    )


def test_cassette_replays():
    with cassettes.replay(CASSETTE) as server:
        assert create_agent(server).run("go") == "The page states tc536d691aba.That is the answer to tc536d691aba."
    server.assert_intact()


def test_cassette_rejects_reordered_blocks():
    with cassettes.replay(CASSETTE) as server, pytest.raises(anthropic.BadRequestError):
        create_agent(server, tidy=True).run("go")
    assert list_findings(server) == [("rejected", "blocks-regrouped")]


@pytest.mark.parametrize("converted_name", [None, "converted.yaml", "converted.json"])
def test_cassette_passes_audit(converted_name, tmp_path):
    path = tmp_path / converted_name if converted_name else CASSETTE
    if converted_name:
        cassettes.convert(CASSETTE, path)
    [result] = cassettes.audit(path)
    assert (result.report.verdict, result.report.requests) == ("intact", 3)


def test_cassette_marker_finds_cassette(pytester):
    pytester.makepyfile(
        test_chat="""
        import pytest
        from agent import Agent

        @pytest.mark.thinkcheck(cassette=True)
        def test_agent(messages_api):
            Agent(base_url=messages_api.url).run("go")
        """
    )
    directory = pytester.path / "cassettes" / "test_chat"
    directory.mkdir(parents=True)
    shutil.copy(CASSETTE, directory / "test_agent.json")
    pytester.runpytest_inprocess("-p", "no:asyncio").assert_outcomes(passed=1)


def load_conversation():
    """Return the messages of `Agent().run("go")` in the `redacted-thinking` scenario."""
    return json.loads((FILES_DIRECTORY / "agent-conversation.json").read_text("utf-8"))


def resume_conversation(server, messages):
    agent = create_agent(server)
    agent.store = [json.dumps(message) for message in messages]
    agent.run("again")
    agent.run("once more")


def test_signed_conversation_continues():
    with MockServer() as server:
        resume_conversation(server, load_conversation())
    server.assert_intact()
    # Five stored blocks, and the one in the reply to "again".
    assert server.report().blocks_checked == 6


def test_edited_signed_conversation_is_rejected():
    messages = load_conversation()
    messages[0]["content"][0]["text"] = "edited"
    with MockServer() as server, pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
        resume_conversation(server, messages)


def test_scenario_saved_by_fuzz_reproduces_its_finding():
    scenario = str(FILES_DIRECTORY / "fuzz-scenario.json")
    with MockServer(scenario=scenario, tools=["lookup"]) as server:
        agent = create_agent(server, tidy=True)
        agent.run("go")
        with pytest.raises(anthropic.BadRequestError):
            agent.run("again")
    assert list_findings(server) == [("rejected", "blocks-regrouped")]


def test_documented_scenario_runs():
    with MockServer(scenario=str(FILES_DIRECTORY / "documented-scenario.json"), tools=["lookup"]) as server:
        agent = create_agent(server)
        agent.run("go")
    server.assert_intact()
    content = json.loads(agent.store[1])["content"]
    assert [block["type"] for block in content] == ["thinking", "text", "redacted_thinking", "tool_use"]


def test_documented_script_answers_in_sequence():
    with MockServer(script_file=FILES_DIRECTORY / "documented-script.yaml") as server:
        reply = send_prompt(server, "weather")
        assert reply.content[-1].input == {"word": "rain"}
        # The exception's class depends on the SDK's HTTP library.
        with pytest.raises(Exception, match=r"(?i)connection"):
            list(send_tool_result(server, "weather", reply))
        assert join_text_deltas(send_tool_result(server, "weather", reply)) == "Take an umbrella."


@pytest.fixture
def scripted_server():
    with MockServer(script_file=FILES_DIRECTORY / "every-key-script.json") as server:
        yield server


def test_script_error_keys(scripted_server):
    with pytest.raises(anthropic.RateLimitError, match="Slow down") as error:
        send_prompt(scripted_server, "error")
    assert error.value.response.headers["retry-after"] == "7"
    assert error.value.body["error"]["details"]["error_code"] == "busy"
    with pytest.raises(anthropic.APIStatusError, match="Overloaded"):
        stream_prompt(scripted_server, "event")
    with pytest.raises(anthropic.APIConnectionError):
        send_prompt(scripted_server, "disconnect")


def test_script_reply_keys(scripted_server):
    assert send_prompt(scripted_server, "truncate").stop_reason == "max_tokens"
    refusal = send_prompt(scripted_server, "refuse")
    assert (refusal.stop_reason, refusal.stop_details.category) == ("refusal", "cyber")
    fallback = send_prompt(scripted_server, "fallback", fallbacks="default", betas=["server-side-fallback-2026-07-01"])
    assert fallback.model == "claude-opus-5"


def test_script_matching_keys(scripted_server):
    first, second, third = (send_prompt(scripted_server, "count 1") for _ in range(3))
    assert (first.content[-1].text, first.usage.input_tokens) == ("First", 123456)
    assert second.content[-1].text == "Second"
    assert third.content[-1].input == {"word": "default"}
    assert join_text_deltas(send_tool_result(scripted_server, "count 1", third)) == "Not found"
