"""Each scenario and platform has the same verdict live, while recording, in replay and in an audit."""

import json

import anthropic
import pytest

from support.client import HEADERS, LOOKUP, MODEL, assistant_message, build_tool_results, send_request, user_message
from support.upstream import get_causes
from thinkcheck import cassettes
from thinkcheck.cassettes.decoding import decode_response
from thinkcheck.cassettes.formats import files
from thinkcheck.mockserver import FAULT_SCENARIOS, SCENARIOS, MockServer

TOKEN = "ya29.a0AfB_byC9d8e7f6g5h4i3j2k1"
ALL_FEATURE_FIELDS = {
    "tools": [LOOKUP, {"type": "web_search_20250305", "name": "web_search"}],
    "thinking": {"type": "adaptive", "display": "summarized"},
}


def run_chat(client, stream, model=MODEL, edit=False, **fields):
    messages = [user_message("Mail alice")]
    for turn in range(4):
        request = {"model": model, "max_tokens": 4096, "messages": messages, "system": f"Day {edit * turn}", **fields}
        if stream:
            with client.messages.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**request)
        content = [block.to_dict() for block in reply.content]
        messages = [*messages, assistant_message(content)]
        if reply.stop_reason != "pause_turn":
            messages.append(
                build_tool_results(content) if build_tool_results(content)["content"] else user_message("Go on")
            )
    return messages


@pytest.fixture(scope="module")
def sdk_client():
    """Creating a client takes longer than a conversation does."""
    client = anthropic.Anthropic(max_retries=0)
    return lambda server: client.with_options(base_url=server.url)


# The client does not retry, so it cannot finish a scenario with an error.
EXCLUDED_SCENARIOS = {*FAULT_SCENARIOS, "long-conversation", "model-outage", "stall"}


@pytest.mark.parametrize("scenario", [name for name in SCENARIOS if name not in EXCLUDED_SCENARIOS])
def test_scenario_has_the_same_verdict_in_record_replay_and_audit(path, sdk_client, scenario):
    with MockServer(scenario=scenario, tools=["lookup"]) as mock, cassettes.record(path, mock.url) as recorder:
        live = run_chat(sdk_client(recorder), True, **ALL_FEATURE_FIELDS)
    expected = (mock.report().findings, mock.report().blocks_checked)
    with cassettes.replay(path) as replay_server:
        assert run_chat(sdk_client(replay_server), True, **ALL_FEATURE_FIELDS) == live
    for report in (recorder.report(), replay_server.report(), cassettes.audit(path)[0].report):
        assert (report.findings, report.blocks_checked) == expected


def test_sdk_tool_runner_with_a_thread_replays(path, sdk_client, upstream):
    @anthropic.beta_tool
    def lookup(word: str) -> str:
        """Look a word up."""
        return "found"

    def run_tools(server):
        request = {"model": MODEL, "max_tokens": 4096, "tools": [lookup], "messages": [user_message("Go")]}
        return [message.to_dict() for message in sdk_client(server).beta.messages.tool_runner(**request)]

    with cassettes.record(path, upstream.url, redact="found") as recorder:
        live = run_tools(recorder)
    assert b"previous_message_id" in upstream.requests[-1][2]
    with cassettes.replay(path, redact="found") as replay_server:
        assert [message["id"] for message in run_tools(replay_server)] == [message["id"] for message in live]
    assert not any(signature.decode() in path.read_text() for signature in list(upstream.signatures)[1:])


def test_compacted_conversation_replays(path, sdk_client):
    beta = {"extra_headers": {"anthropic-beta": "compact-2026-01-12"}}
    fields = beta | {"extra_body": {"context_management": {"edits": [{"type": "compact_20260112"}]}}}
    with MockServer(trigger_tokens=60) as mock, cassettes.record(path, mock.url) as recorder:
        live = run_chat(sdk_client(recorder), False, **fields)
    assert '"compaction"' in json.dumps(live)
    with cassettes.replay(path) as replay_server:
        assert run_chat(sdk_client(replay_server), False, **fields) == live
    assert replay_server.report().verdict == cassettes.audit(path)[0].report.verdict == "intact"


PLATFORMS = {
    "vertex": (
        lambda url: anthropic.AnthropicVertex(
            base_url=f"{url}/v1", region="global", project_id="p", access_token=TOKEN
        ),
        MODEL,
    ),
    "bedrock": (
        lambda url: anthropic.AnthropicBedrock(base_url=url, aws_region="us-east-1", api_key=TOKEN),
        f"us.anthropic.{MODEL}",
    ),
    "foundry": (lambda url: anthropic.AnthropicFoundry(base_url=f"{url}/anthropic", api_key=TOKEN), MODEL),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("platform", PLATFORMS)
def test_cloud_platforms(path, platform, stream, monkeypatch):
    if platform == "bedrock":
        pytest.importorskip("botocore")
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    connect, model = PLATFORMS[platform]
    with MockServer() as mock, cassettes.record(path, mock.url, redact="alice") as recorder:
        live = run_chat(connect(recorder.url), stream, model)
    # Bedrock's streams are binary, so the replies are decoded too.
    stored = path.read_text() + str([decode_response(item).message for item in files.read_recording(path).interactions])
    assert [item for item in (TOKEN, "alice", live[1]["content"][0]["signature"]) if item in stored] == []
    assert cassettes.audit(path)[0].report.blocks_checked == 3
    with cassettes.replay(path, redact="alice") as replay_server:
        client = connect(replay_server.url)
        for streamed in (stream, not stream):
            assert run_chat(client, streamed, model)[-2]["content"][-1]["text"] == live[-2]["content"][-1]["text"]
        assert replay_server.report().verdict == "intact"
        with pytest.raises(anthropic.BadRequestError, match="different conversation"):
            run_chat(client, stream, model, edit=True)
    assert get_causes(replay_server.report()) == [("rejected", "system-changed")]


def test_converse_route(path):
    def send_converse_request(server, messages, system="Monday"):
        body = json.dumps({"system": [{"text": system}], "messages": messages}).encode()
        headers = {"authorization": f"Bearer {TOKEN}", "content-type": HEADERS["content-type"]}
        return send_request(f"{server.url}/model/us.anthropic.{MODEL}/converse", "POST", body, headers)

    def build_history(server):
        first = [user_message([{"text": "Mail alice"}])]
        return [
            *first,
            send_converse_request(server, first).json["output"]["message"],
            user_message([{"text": "And?"}]),
        ]

    with MockServer() as mock, cassettes.record(path, mock.url, redact="alice") as recorder:
        live = build_history(recorder)
        send_converse_request(recorder, live)
    assert live[1]["content"][0]["reasoningContent"]["reasoningText"]["signature"] not in path.read_text()
    with cassettes.replay(path, redact="alice") as replay_server:
        messages = build_history(replay_server)
        assert send_converse_request(replay_server, messages).status == 200
        assert "different conversation" in send_converse_request(replay_server, messages, "Tuesday").json["message"]
