"""The adapters without a server, as record, replay and audit use them, and with invalid input."""

import json
import subprocess
import sys
from base64 import b64encode

import pytest
import yaml
from botocore.eventstream import EventStreamBuffer
from hypothesis import given, settings
from hypothesis import strategies as st

from support.client import BINDING_BETA, HEADERS, LOOKUP, REDACTED, text_block, thinking_block, tool_call, user_message
from support.corpus import CORPUS, needs_corpus
from support.pipeline import decode_post
from support.platforms import CACHE_POINT, ENVELOPES, PROFILE, SPEC, build_platform_request
from thinkcheck.mockserver import MockServer
from thinkcheck.platforms.recordings import decode_recorded_response
from thinkcheck.wire import sse

parametrize_platforms = pytest.mark.parametrize("platform", [*ENVELOPES, "converse"])


def handle_post(mock, url, headers, data):
    decoded = decode_post(url, headers.items(), data)
    return mock.workspace.handle_request(decoded)


def get_scripted_response(platform, reply, **options):
    mock = MockServer()
    mock.script(reply)
    tools = {"toolConfig": {"tools": [SPEC]}} if platform == "converse" else {"tools": [LOOKUP]}
    path, headers, body = build_platform_request(platform, **tools, **options)
    return handle_post(mock, path, headers, json.dumps(body).encode())


@pytest.mark.parametrize(
    ("url", "platform"),
    [
        ("https://api.anthropic.com/v1/messages", None),
        ("https://gateway.invalid/team/anthropic/v1/messages", None),
        ("https://bedrock-runtime.us-east-1.amazonaws.com/model/us.amazon.nova-pro-v1:0/converse", None),
        (f"https://gateway.invalid/bedrock/model/{PROFILE}/converse-stream", "converse"),
        ("https://bedrock-mantle.us-east-1.api.aws/anthropic/v1/messages?beta=true", "mantle"),
        (f"https://[REDACTED]/model/{PROFILE}/invoke", "bedrock"),
        ("https://mine.services.ai.azure.com/anthropic/v1/messages/count_tokens", "foundry"),
    ],
)
def test_url_selects_the_platform(url, platform):
    decoded = decode_post(url, [], b"{}")
    assert ((decoded and decoded.adapter.name.replace("anthropic", "")) or None) == platform


@pytest.mark.parametrize(
    ("header", "value", "platform"),
    [
        ("authorization", "AWS4-HMAC-SHA256 Credential=id/2027/us-east-1/bedrock-mantle/aws4_request", "mantle"),
        ("authorization", "AWS4-HMAC-SHA256 Credential=id/2027/us-east-1/aws-external-anthropic/aws4_request", "aws"),
        ("user-agent", "AsyncAnthropicBedrockMantle/Python 2.25.0", "mantle"),
        ("api-key", "dummy", "foundry"),
    ],
)
def test_header_selects_the_platform_on_the_anthropic_path(header, value, platform):
    assert decode_post("/v1/messages", [(header, value)], b"{}").adapter.name == platform


def test_only_the_access_key_id_is_passed_on():
    signed = "AWS4-HMAC-SHA256 Credential=id/20270101/us-east-1/bedrock/aws4_request, Signature=secret"
    headers = {"Authorization": signed, "X-Amz-Security-Token": "secret"}
    decoded = decode_post(f"/model/{PROFILE}/converse?key=secret", headers.items(), b"{}")
    assert dict(decoded.headers)["x-api-key"] == "id"
    assert "secret" not in repr([decoded.headers, decoded.route])


def test_adapters_do_not_import_aiohttp():
    modules = "thinkcheck.platforms.converse.adapter, thinkcheck.platforms.recordings"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'aiohttp' not in sys.modules"], check=True)


def test_anthropic_request_does_not_import_the_adapters():
    program = """
import sys
from thinkcheck.pipeline.interfaces import HttpRequest
from thinkcheck.platforms.routing import RequestDecoder
from thinkcheck.wire.models import ModelRegistry

assert RequestDecoder(ModelRegistry({})).decode_request(HttpRequest("POST", "/v1/messages", [], b"{}"))
assert "thinkcheck.platforms.base" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@parametrize_platforms
@pytest.mark.parametrize("stream", [False, True])
def test_recorded_reply_decodes_to_the_sent_message(platform, stream):
    blocks = [thinking_block("Hm é"), REDACTED, text_block("Well 🦉"), thinking_block(""), tool_call(word="owl")]
    response = get_scripted_response(platform, {"content": blocks}, stream=stream)
    decoded = decode_recorded_response(response.status, response.body)
    message, sent = map(sse.accumulate_events, (decoded, response.source)) if stream else (decoded, response.source)
    assert len(message["content"]) == len(blocks)
    for block, expected in zip(message["content"], sent["content"], strict=True):
        assert block | {"caller": None} == expected | {"caller": None}
    assert (message["stop_reason"], message["usage"]["output_tokens"]) == ("tool_use", sent["usage"]["output_tokens"])


@parametrize_platforms
@pytest.mark.parametrize("status", [400, 429, 529])
def test_recorded_error_decodes_to_the_sent_error(platform, status):
    response = get_scripted_response(platform, {"error": {"status": status, "message": "No {luck}."}}, stream=True)
    error = decode_recorded_response(response.status, response.body)
    assert (error.status, error.message) == (status, "No {luck}.")


@parametrize_platforms
def test_stream_keeps_its_delay_and_error(platform):
    response = get_scripted_response(platform, {"delay": 3, "error": {"status": 529, "after_events": 4}}, stream=True)
    assert [delay for delay, _ in response.chunks] == [0, 3]
    assert len(decode_recorded_response(200, response.chunks[0][1])) == 1
    assert decode_recorded_response(200, response.body)[-1]["error"]["type"] == "overloaded_error"


@pytest.mark.parametrize("platform", ["bedrock", "converse"])
def test_scenario_splits_a_binary_stream_inside_frames(platform):
    path, headers, body = build_platform_request(platform, stream=True)
    response = handle_post(MockServer(scenario="split-sse-line"), path, headers, json.dumps(body).encode())
    buffer, frame_counts = EventStreamBuffer(), []
    for _, chunk in response.chunks:
        buffer.add_data(chunk)
        frame_counts.append(len(list(buffer)))
    assert 0 in frame_counts
    assert frame_counts[-1]


def test_truncated_binary_stream_is_incomplete_and_corrupt_one_raises():
    body = get_scripted_response("converse", {"content": [text_block("Hello")]}, stream=True).body
    assert not sse.is_complete(decode_recorded_response(200, body[: len(body) // 2]))
    with pytest.raises(ValueError, match="checksum"):
        decode_recorded_response(200, body.replace(b"assistant", b"assistent"))


@pytest.mark.parametrize("body", [b"", b"<html>", b"{", b'{"output": 1}', b'{"output": {"message": {}}}'])
def test_malformed_success_raises_value_error(body):
    with pytest.raises(ValueError, match=r"."):
        decode_recorded_response(200, body)


def iter_locations(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from iter_locations(item)


FULL_CONVERSE_REQUEST = {
    "messages": [
        user_message([{"text": "Hi"}, CACHE_POINT, {"image": {"format": "png", "source": {"bytes": "AAAA"}}}]),
        {"role": "assistant", "content": [{"toolUse": {"toolUseId": "a", "name": "lookup", "input": {}}}]},
        user_message([{"toolResult": {"toolUseId": "a", "content": [{"json": {"a": 1}}], "status": "error"}}]),
        {"role": "system", "content": [{"toolRemoval": {"tool": {"name": "lookup"}}}]},
    ],
    "system": [{"text": "Be brief."}],
    "toolConfig": {"tools": [SPEC], "toolChoice": {"auto": {}}},
    "inferenceConfig": {"maxTokens": 999, "stopSequences": ["END"]},
    "outputConfig": {
        "textFormat": {"type": "json_schema", "structure": {"jsonSchema": {"schema": '{"type":"object"}'}}}
    },
    "additionalModelRequestFields": {"anthropic_beta": [BINDING_BETA], "tools": [], "context_management": None},
    "additionalModelResponseFieldPaths": ["/usage/input_tokens", "/usage"],
}
INVALID_VALUES = [None, True, -1, 1.5, "", "\ud800", "é\r\n", [], [None], {}, {"type": []}]


@pytest.mark.parametrize("route", [*ENVELOPES, "converse", "count"])
def test_invalid_value_at_any_path_never_returns_500(route):
    mock = MockServer()
    if route in ENVELOPES:
        path, headers, body = build_platform_request(route, tools=[LOOKUP], stream=True)
    else:
        path, headers, body = build_platform_request("converse", **FULL_CONVERSE_REQUEST)
    if route == "count":
        path, body = f"/model/{PROFILE}/count-tokens", {"input": {"converse": body}}
    body = json.loads(json.dumps(body))
    assert handle_post(mock, path, headers, json.dumps(body).encode()).status == 200
    for parent, key in list(iter_locations(body)):
        original = parent[key]
        for parent[key] in INVALID_VALUES:
            assert handle_post(mock, path, headers, json.dumps(body).encode()).status < 500
        parent[key] = original
    assert "broken" in str(mock.report())


@parametrize_platforms
@settings(max_examples=30)
@given(data=st.binary(max_size=20) | st.sampled_from([b"[]", b'{"\xff": 1}', b'{"messages":' + b"[" * 100_000]))
def test_malformed_body_returns_400(platform, data):
    path, headers, _ = build_platform_request(platform)
    count_body = json.dumps({"input": {"invokeModel": {"body": b64encode(data).decode()}}}).encode()
    mock = MockServer()
    assert handle_post(mock, path, headers, data).status == 400
    assert handle_post(mock, f"/model/{PROFILE}/count-tokens", headers, count_body).status == 400


@needs_corpus
def test_recorded_platform_requests_get_the_recorded_responses():
    exchanges = [
        exchange
        for path in CORPUS.glob("traffic/*/*bedrock*.json")
        for exchange in json.loads(path.read_bytes())["exchanges"]
    ]
    [vertex, *_] = yaml.safe_load((CORPUS / "dialects" / "go-vcr-sse.yaml").read_bytes())["interactions"]
    exchanges.append({"url": vertex["request"]["url"], "request": json.loads(vertex["request"]["body"]), "status": 200})
    assert len(exchanges) == 11
    # Recorders remove these, and only the API can verify a recorded signature.
    headers = HEADERS | {"authorization": "Bearer dummy", "anthropic-beta": BINDING_BETA}
    for exchange in exchanges:
        for message in exchange["request"]["messages"]:
            if message["role"] == "assistant":
                message["content"] = [block for block in message["content"] if block["type"] != "thinking"]
        response = handle_post(MockServer(), exchange["url"], headers, json.dumps(exchange["request"]).encode())
        assert response.status == exchange["status"], response.body
        for field in {"model", "error"} & exchange.get("response", {}).keys():
            assert json.loads(response.body)[field] == exchange["response"][field]
