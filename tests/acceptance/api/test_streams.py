"""Server-sent events."""

import http.client
import json
import re
from itertools import groupby

import anthropic
import pytest
from anthropic.types.beta import BetaRawMessageStreamEvent
from pydantic import TypeAdapter

from support.api import (
    CITATION,
    CONTEXT_BETA,
    HELLO,
    SEARCH_CALL,
    SEARCH_RESULT,
    encode_body,
    get_types,
)
from support.client import (
    BINDING_BETA,
    HEADERS,
    LOOKUP,
    MODEL,
    REDACTED,
    THINK,
    Chat,
    build_binding_fields,
    post_messages,
    text_block,
    thinking_block,
    tool_call,
)
from thinkcheck.mockserver import MockServer

MCP_CALL = {"type": "mcp_tool_use", "name": "find", "server_name": "owls", "input": {"word": "owl"}}
LISTING = {"type": "mcp_tool_listing", "mcp_server_name": "owls", "tools": []}
CITED = text_block("Owls hoot.") | {"citations": [CITATION, CITATION | {"document_index": 1}]}
ALL_BLOCK_TYPES = [
    thinking_block("Hm, 🦉."),
    REDACTED,
    CITED,
    SEARCH_CALL,
    SEARCH_RESULT,
    THINK,
    tool_call(word="é\u2028\n"),
]
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


def stream_reply(mock, *blocks, **fields):
    """Return a streamed 200 response, whose content is scripted as `blocks` if there are any."""
    if blocks:
        mock.script({"content": list(blocks)})
    response = post_messages(mock, HELLO, stream=True, **fields)
    assert response.status == 200, response.body
    return response


def get_streamed_block(response, index):
    """Return the initial value and the deltas of the block at `index` in `response`."""
    start, *deltas, _ = [event for event in response.events if event.get("index") == index]
    return start["content_block"], [event["delta"] for event in deltas]


def read_http_chunks(scenario):
    """Return the HTTP chunks of a stream in `scenario`, one for each write of the server."""
    with MockServer(scenario=scenario) as mock:
        connection = http.client.HTTPConnection(mock.url.removeprefix("http://"), timeout=30)
        connection.request("POST", "/v1/messages", encode_body(stream=True), HEADERS)
        with connection.getresponse() as response:
            chunks = []
            while size := int(response.fp.readline(), 16):
                chunks.append(response.fp.read(size + 2)[:-2])
        connection.close()
    return chunks


@pytest.mark.rule("A34")
def test_each_frame_has_event_name_and_data(mock):
    response = stream_reply(mock, *ALL_BLOCK_TYPES)
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    *frames, remainder = response.body.decode().split("\n\n")
    assert remainder == ""
    for frame in frames:
        name, data = frame.splitlines()
        assert name == "event: " + json.loads(data.removeprefix("data: "))["type"]
    assert b"[DONE]" not in response.body


@pytest.mark.rule("A34")
def test_rejected_streaming_request_gets_json_error(mock):
    for response in (post_messages(mock, [], stream=True), Chat(mock).add_turns(1).send(system="New", stream=True)):
        assert (response.status, response.headers["content-type"], response.json["type"]) == (
            400,
            "application/json",
            "error",
        )


@pytest.mark.rule("A35")
def test_events_are_in_documented_order(mock):
    events = [event for event in stream_reply(mock, *ALL_BLOCK_TYPES).events if event["type"] != "ping"]
    assert re.fullmatch(
        "message_start( content_block_start( content_block_delta)* content_block_stop){7} message_delta message_stop",
        " ".join(get_types(events)),
    )
    assert [index for index, _ in groupby(event["index"] for event in events[1:-2])] == list(range(7))


@pytest.mark.rule("A35", "A14")
def test_empty_reply_streams_only_message_events(mock):
    mock.script({"content": []})
    assert get_types(stream_reply(mock).events) == ["message_start", "message_delta", "message_stop"]


@pytest.mark.rule("A35", "A46")
def test_sdk_builds_the_same_message_as_the_json_reply(mock):
    mock.script([{"content": ALL_BLOCK_TYPES}] * 2)
    json_message = post_messages(mock, HELLO).json
    with (
        anthropic.Anthropic(base_url=mock.url) as client,
        client.messages.stream(model=MODEL, max_tokens=4096, messages=HELLO) as events,
    ):
        streamed_message = events.get_final_message().to_dict()
    for key in ("content", "stop_reason", "usage"):
        assert streamed_message[key] == json_message[key]


@pytest.mark.rule("A35", "A46")
def test_events_match_sdk_types(mock):
    adapter = TypeAdapter(BetaRawMessageStreamEvent)
    for event in stream_reply(mock, *ALL_BLOCK_TYPES, betas=[BINDING_BETA]).events:
        if event["type"] != "ping":
            assert adapter.validate_json(json.dumps(event), strict=True).to_dict() == event


@pytest.mark.rule("A36")
def test_message_start_has_usage_and_transformations(mock):
    chat = Chat(mock, system="New", **build_binding_fields("drop_block"))
    chat.add_turn(system="Old")
    json_message, start = chat.send().json, chat.send(stream=True).events[0]["message"]
    assert start["content"] == []
    assert [start[key] for key in ("stop_reason", "stop_sequence", "stop_details")] == [None] * 3
    assert start["usage"]["input_tokens"] == json_message["usage"]["input_tokens"]
    assert 0 < start["usage"]["output_tokens"] < json_message["usage"]["output_tokens"]
    assert start["input_transformations"] == [
        {"type": "thinking_dropped", "path": "messages.1.content.0", "reason": "prefix_binding_mismatch"}
    ]


@pytest.mark.rule("A37")
def test_ping_follows_first_block_start(mock):
    response = stream_reply(mock)
    assert get_types(response.events[:3]) == ["message_start", "content_block_start", "ping"]
    assert response.body.count(b'event: ping\ndata: {"type": "ping"}\n\n') == 1
    assert b"".join(read_http_chunks("split-sse-line")).count(b"event: ping\n") > 2


@pytest.mark.rule("A38")
def test_padding_varies(mock):
    lines = re.findall(rb"data: .*?( *)\}\n", stream_reply(mock, *ALL_BLOCK_TYPES).body)
    widths = set(map(len, lines))
    assert len(widths) > 3
    assert max(widths) <= 15


@pytest.mark.rule("A38")
def test_chunks_can_split_characters():
    chunks = read_http_chunks("split-utf8")
    assert any(0x80 <= chunk[0] < 0xC0 for chunk in chunks)
    assert "東京" in b"".join(chunks).decode()


@pytest.mark.rule("A38")
def test_chunks_can_split_lines():
    chunks = read_http_chunks("split-sse-line")
    assert any(chunk.endswith(b"\neve") or chunk == b"eve" for chunk in chunks)
    assert any(chunk.endswith(b"}\n") for chunk in chunks)
    assert b"".join(chunks).endswith(b"}\n\n")


@pytest.mark.rule("A39")
def test_text_and_citations_stream_as_deltas(mock):
    start, deltas = get_streamed_block(stream_reply(mock, CITED), 0)
    assert start == {"type": "text", "text": ""}
    assert "".join(delta["text"] for delta in deltas if delta["type"] == "text_delta") == "Owls hoot."
    assert [delta["citation"] for delta in deltas if delta["type"] == "citations_delta"] == CITED["citations"]


@pytest.mark.rule("A40")
def test_thinking_ends_with_one_signature_delta(mock):
    mock.script({"content": [thinking_block("Let me see."), text_block("Hi")]})
    signature = post_messages(mock, HELLO).content[0]["signature"]
    start, (*deltas, last) = get_streamed_block(stream_reply(mock, thinking_block("Let me see."), text_block("Hi")), 0)
    assert start == {"type": "thinking", "thinking": "", "signature": ""}
    assert set(get_types(deltas)) == {"thinking_delta"}
    assert "".join(delta["thinking"] for delta in deltas) == "Let me see."
    assert last == {"type": "signature_delta", "signature": signature}


@pytest.mark.rule("A41")
def test_omitted_thinking_streams_with_or_without_empty_delta(mock):
    empty, signature = get_streamed_block(stream_reply(mock), 0)[1]
    assert (empty, signature["type"]) == ({"type": "thinking_delta", "thinking": ""}, "signature_delta")
    with MockServer(scenario="signature-only") as scenario_mock:
        assert get_types(get_streamed_block(stream_reply(scenario_mock), 0)[1]) == ["signature_delta"]


@pytest.mark.rule("A41")
def test_token_count_beta_adds_estimated_tokens(mock):
    assert (
        get_streamed_block(stream_reply(mock, betas=["thinking-token-count-2026-05-13"]), 0)[1][0]["estimated_tokens"]
        > 0
    )


@pytest.mark.rule("A42")
@pytest.mark.parametrize(
    ("thinking", "has_text"),
    [({"type": "adaptive", "display": "updates"}, [False, True]), ({"type": "between_tools"}, [True])],
)
def test_progress_update_precedes_its_tool_call(mock, thinking, has_text):
    betas = ["thinking-display-updates-2026-08-18"]
    chat = Chat(mock, model="claude-sonnet-5-5", tools=[LOOKUP], betas=betas)
    *thinking_blocks, last = chat.add_turn(thinking=thinking)
    assert last["type"] == "tool_use"
    assert [bool(block["thinking"]) for block in thinking_blocks] == has_text
    assert len({block["signature"] for block in thinking_blocks}) == len(thinking_blocks)
    assert chat.send(thinking={"type": "adaptive", "display": "summarized"}).status == 200


@pytest.mark.rule("A43")
def test_listing_result_and_redacted_blocks_have_no_deltas(mock):
    response = stream_reply(mock, LISTING, REDACTED, SEARCH_CALL, SEARCH_RESULT, text_block("Hi"))
    assert get_streamed_block(response, 0) == (LISTING, [])
    assert get_streamed_block(response, 3) == (SEARCH_RESULT, [])
    redacted, deltas = get_streamed_block(response, 1)
    assert (redacted["type"], bool(redacted["data"]), deltas) == ("redacted_thinking", True, [])


@pytest.mark.rule("A44")
@pytest.mark.parametrize("block", [tool_call(), SEARCH_CALL, MCP_CALL])
def test_tool_input_streams_as_partial_json(mock, block):
    start, deltas = get_streamed_block(stream_reply(mock, block | {"input": {"city": "Zürich", "days": [1, 2]}}), 0)
    chunks = [delta["partial_json"] for delta in deltas]
    assert (start["type"], start["input"], set(get_types(deltas))) == (block["type"], {}, {"input_json_delta"})
    assert chunks[0] == ""
    assert len(chunks) > 2
    assert "".join(chunks) == '{"city": "Zürich", "days": [1, 2]}'


@pytest.mark.rule("A44")
def test_empty_tool_input_streams_one_empty_delta(mock):
    assert get_streamed_block(stream_reply(mock, tool_call()), 0)[1] == [
        {"type": "input_json_delta", "partial_json": ""}
    ]


@pytest.mark.rule("A46")
def test_message_delta_has_stop_reason_and_usage(mock):
    fields = {"betas": [BINDING_BETA, CONTEXT_BETA], "context_management": {"edits": []}}
    json_usage, delta = post_messages(mock, HELLO, **fields).json["usage"], stream_reply(mock, **fields).events[-2]
    count_keys = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
    assert delta == {
        "type": "message_delta",
        "delta": {"stop_reason": "end_turn", "stop_sequence": None, "stop_details": None, "container": None},
        "usage": {key: json_usage[key] for key in (*count_keys, "output_tokens_details")},
        "context_management": {"applied_edits": []},
    }


@pytest.mark.rule("A47")
@pytest.mark.parametrize("delay", [0, 0.001])
@pytest.mark.parametrize("event_count", [0, 4])
def test_error_event_ends_stream(mock, event_count, delay):
    mock.script({"error": {"status": 529, "after_events": event_count}, "delay": delay})
    response = stream_reply(mock)
    assert response.events[event_count:] == [OVERLOADED]
    assert b"event: error\n" in response.body


@pytest.mark.rule("A47")
def test_sdk_raises_for_error_event(mock):
    mock.script({"error": {"status": 529, "after_events": 999}})
    with anthropic.Anthropic(base_url=mock.url) as client, pytest.raises(anthropic.APIStatusError) as raised:
        list(client.messages.create(model=MODEL, max_tokens=99, messages=HELLO, stream=True))
    assert (raised.value.status_code, raised.value.body) == (200, OVERLOADED)
