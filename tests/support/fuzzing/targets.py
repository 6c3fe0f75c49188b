"""One fuzz target for each parser. A target takes a fuzzer's bytes, and raises only for a bug in thinkcheck."""

import base64
import contextlib
import json
from functools import cache

import msgspec
import yaml

from support.client import MODEL, user_message
from support.fuzzing.corruption import FuzzInput, corrupt_bytes, corrupt_json, iter_locations
from support.pipeline import decode_post, handle_request
from support.platforms import CACHE_POINT, ENVELOPES, SPEC, build_platform_request
from thinkcheck.binding.signature import decode_thinking_signature, encode_signature
from thinkcheck.cassettes import CassetteError
from thinkcheck.cassettes._audit import check_recording
from thinkcheck.cassettes.formats import files, native
from thinkcheck.cassettes.formats.conversion import redact_interactions
from thinkcheck.cassettes.interaction import Interaction
from thinkcheck.cassettes.redaction.redactor import Redactor
from thinkcheck.inspector.page import PageSection, render_saved_page
from thinkcheck.mockserver import MockServer
from thinkcheck.platforms import eventstream
from thinkcheck.replies.options import Settings
from thinkcheck.strategies import FEATURES
from thinkcheck.strategies.generators.examples import get_explicit_conversations
from thinkcheck.wire import betas
from thinkcheck.wire.sse import decode_events

URL = "https://api.anthropic.com/v1/messages"
ALL_BETAS = {"anthropic-beta": ",".join(sorted(betas.KNOWN))}
OPTIONAL_FIELDS = {
    "stream": True,
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "thinking": {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}},
    "tool_choice": {"type": "any"},
    "thread": {"type": "create"},
    "compaction": {"type": "summarize"},
    "context_management": {"edits": [{"type": "compact_20260112"}, {"type": "clear_tool_uses_20250919"}]},
    "fallbacks": [{"model": "claude-opus-4-8"}],
    "output_config": {"format": {"type": "json_schema", "schema": {"type": "array", "items": {"$ref": "#"}}}},
    "stop_sequences": ["the"],
    "model": "claude-sonnet-4-5",
}


@cache
def get_conversations():
    return list(get_explicit_conversations(frozenset(FEATURES) - {"long_text"}, MODEL))


@cache
def get_donor_locations():
    """Return the locations of valid values that `corrupt_json` can copy into another document."""
    return list(iter_locations([OPTIONAL_FIELDS, *(conversation.request for conversation in get_conversations())]))


def encode_json(value):
    return json.dumps(value).encode()


def assert_api_status(response):
    assert response.status in (200, 400, 401, 403, 404, 413), response.body


def assert_report_renders(report, workspace):
    assert ("skipped" if report.skipped else report.verdict) in str(report).lower()
    assert render_saved_page(report.verdict, [PageSection("fuzz", report.verdict, "", report, workspace)])


def check_request(conversation, body, fuzz_input):
    """Send `body` to a mock that issued `conversation`, and assert that it responds and reports."""
    mock = MockServer(tools=["*"], trigger_tokens=fuzz_input.draw_element([None, 0]))
    conversation.issue_on(mock)
    headers = conversation.headers | fuzz_input.draw_element([{}, ALL_BETAS])
    endpoint = fuzz_input.draw_element(["messages"] * 3 + ["count"])
    assert_api_status(handle_request(mock.workspace, headers.items(), body, endpoint))
    assert_report_renders(mock.report(), mock.workspace)
    assert mock.journal()


def fuzz_request(data):
    fuzz_input = FuzzInput(data)
    conversation = fuzz_input.draw_element(get_conversations())
    options = {name: value for name, value in OPTIONAL_FIELDS.items() if fuzz_input.draw_integer(8) == 7}
    body = encode_json(corrupt_json(conversation.request | options, fuzz_input, get_donor_locations()))
    check_request(
        conversation, body if fuzz_input.draw_integer(10) < 9 else corrupt_bytes(body, fuzz_input), fuzz_input
    )


def fuzz_signature(data):
    """Send a mock signature that is corrupted, or that encodes an invalid payload."""
    fuzz_input = FuzzInput(data)
    conversation = fuzz_input.draw_element([candidate for candidate in get_conversations() if candidate.thinking])
    block = fuzz_input.draw_element(conversation.thinking)
    original = block.get("signature") or block["data"]
    if fuzz_input.draw_integer(2):
        corrupted = corrupt_bytes(original.encode(), fuzz_input).decode(errors="replace")
        assert corrupted == original or decode_thinking_signature(corrupted) is None
    else:
        payload = decode_thinking_signature(original)
        field = fuzz_input.draw_element(payload.__struct_fields__)
        invalid_values = [
            None,
            b"",
            fuzz_input.draw_bytes(),
            -1,
            2**63,
            True,
            False,
            "",
            "\x1b",
            (1, 2),
            (("a", 1),),
            payload.id,
        ]
        corrupted = encode_signature(
            msgspec.structs.replace(payload, **{field: fuzz_input.draw_element(invalid_values)})
        )
    check_request(
        conversation,
        encode_json(conversation.request).replace(encode_json(original), encode_json(corrupted)),
        fuzz_input,
    )


def call_platform(mock, path, headers, body):
    request = decode_post(path, headers.items(), encode_json(body))
    return mock.workspace.handle_request(request)


def build_converse_history(mock):
    """Return the fields of a Converse request whose history has one tool call that `mock` issued."""
    question = user_message([{"text": "Hi"}, CACHE_POINT, {"image": {"format": "png", "source": {"bytes": "AAAA"}}}])
    fields = {"system": [{"text": "Be brief."}], "toolConfig": {"tools": [SPEC]}, "inferenceConfig": {"maxTokens": 999}}
    response = call_platform(mock, *build_platform_request("converse", [question], **fields))
    reply = json.loads(response.body)["output"]["message"]
    result = {"toolUseId": reply["content"][-1]["toolUse"]["toolUseId"], "content": [{"json": {"found": 1}}]}
    return fields | {"messages": [question, reply, user_message([{"toolResult": result}])]}


def fuzz_platform_request(data):
    fuzz_input, mock = FuzzInput(data), MockServer(tools=["*"])
    platform = fuzz_input.draw_element(["converse"] * 4 + ENVELOPES)
    fields = (
        build_converse_history(mock)
        if platform == "converse"
        else {"messages": fuzz_input.draw_element(get_conversations()).messages}
    )
    path, headers, body = build_platform_request(platform, stream=bool(fuzz_input.draw_integer(2)), **fields)
    assert_api_status(call_platform(mock, path, headers, corrupt_json(body, fuzz_input, get_donor_locations())))
    assert_report_renders(mock.report(), mock.workspace)


def build_interaction(url, headers, body, response_body):
    return Interaction(
        "POST", url, {name: [value] for name, value in headers.items()}, encode_json(body), 200, {}, [response_body]
    )


def record_conversation(conversation, stream):
    """Yield an interaction for each request of `conversation`, with the mock's response."""
    mock, messages = MockServer(), conversation.messages
    conversation.issue_on(mock)
    for bodies in [record.bodies for record in mock.workspace.journal.records][: len(messages) // 2]:
        body = json.loads(bodies.body) | {"stream": stream}
        mock.script({"content": json.loads(bodies.response.body)["content"]})
        yield build_interaction(URL, conversation.headers, body, get_response_body(mock, conversation, body))
    yield build_interaction(
        URL, conversation.headers, conversation.request, get_response_body(mock, conversation, conversation.request)
    )


def get_response_body(mock, conversation, body):
    return handle_request(mock.workspace, conversation.headers.items(), encode_json(body)).body


def check_interactions(interactions):
    """Assert that `interactions` can be audited, redacted, written as a cassette and read back."""
    assert_report_renders(*check_recording(interactions, Settings()))
    stored = native.Writer(redact_interactions(interactions, Redactor(()))).dump()
    assert len(files.parse_recording(stored).interactions) == len(interactions)


def fuzz_stream(data):
    fuzz_input = FuzzInput(data)
    interactions = list(record_conversation(fuzz_input.draw_element(get_conversations()), stream=True))
    interaction = fuzz_input.draw_element(interactions[:-1])
    if fuzz_input.draw_integer(4):
        events = corrupt_json(decode_events(interaction.chunks[0]), fuzz_input, get_donor_locations())
        interaction.chunks = [
            b"data: %b\n\n" % encode_json(event) for event in (events if isinstance(events, list) else [])
        ]
    else:
        interaction.chunks = [corrupt_bytes(interaction.chunks[0], fuzz_input)]
    check_interactions(interactions)


def fuzz_event_stream(data):
    fuzz_input, mock = FuzzInput(data), MockServer(tools=["*"])
    platform = fuzz_input.draw_element(["converse", "bedrock"])
    path, headers, body = build_platform_request(
        platform, stream=True, **build_converse_history(mock) if platform == "converse" else {}
    )
    response = call_platform(mock, path, headers, body).body
    frames = [
        [frame_headers[":event-type"], json.loads(payload)]
        for frame_headers, payload in eventstream.read_frames(response)
    ]
    frame = fuzz_input.draw_element(frames)
    if "bytes" in frame[1] and fuzz_input.draw_integer(2):
        event = corrupt_json(json.loads(base64.b64decode(frame[1]["bytes"])), fuzz_input, get_donor_locations())
        frame[1]["bytes"] = base64.b64encode(encode_json(event)).decode()
    else:
        frame[:] = (
            fuzz_input.draw_element(frames)[0] if fuzz_input.draw_integer(4) == 3 else frame[0],
            corrupt_json(frame[1], fuzz_input),
        )
    response = b"".join(eventstream.encode_event_frame(name, encode_json(payload)) for name, payload in frames)
    if fuzz_input.draw_integer(4) == 3:
        response = fuzz_input.draw_element(
            [corrupt_bytes(response, fuzz_input), eventstream.encode_frame(fuzz_input.draw_bytes(), b"{}")]
        )
    check_interactions(
        [build_interaction(f"https://bedrock-runtime.us-east-1.amazonaws.com{path}", headers, body, response)]
    )


def encode_in_each_format(interactions):
    """Yield `interactions` as a native cassette, a vcrpy cassette, a HAR file and request-response pairs."""
    yield json.loads(native.Writer(interactions).dump())
    exchanges = [
        (interaction.request_headers, interaction.request_body.decode(), interaction.chunks[0].decode())
        for interaction in interactions
    ]
    yield {
        "interactions": [
            {
                "request": {"method": "POST", "uri": URL, "headers": headers, "body": request_text},
                "response": {
                    "status": {"code": 200, "message": "OK"},
                    "headers": {},
                    "body": {"string": response_text},
                },
            }
            for headers, request_text, response_text in exchanges
        ]
    }
    entries = [
        {
            "request": {"url": URL, "postData": {"mimeType": "application/json", "text": request_text}},
            "response": {"status": 200, "content": {"size": 1, "text": response_text}},
        }
        for _, request_text, response_text in exchanges
    ]
    yield {"log": {"entries": entries}}
    yield [
        {
            "request": json.loads(request_text),
            "response": response_text if response_text[0] != "{" else json.loads(response_text),
        }
        for _, request_text, response_text in exchanges
    ]


def fuzz_cassette(data):
    fuzz_input = FuzzInput(data)
    interactions = list(
        record_conversation(fuzz_input.draw_element(get_conversations()), stream=fuzz_input.draw_integer(4) == 3)
    )
    document = corrupt_json(
        fuzz_input.draw_element(list(encode_in_each_format(interactions))), fuzz_input, get_donor_locations()
    )
    text = yaml.safe_dump(document).encode() if fuzz_input.draw_integer(8) == 7 else encode_json(document)
    with contextlib.suppress(CassetteError):
        content = text if fuzz_input.draw_integer(8) < 7 else corrupt_bytes(text, fuzz_input)
        check_interactions(files.parse_recording(content).interactions)


TARGETS = {
    "request": fuzz_request,
    "platform_request": fuzz_platform_request,
    "signature": fuzz_signature,
    "stream": fuzz_stream,
    "event_stream": fuzz_event_stream,
    "cassette": fuzz_cassette,
}
