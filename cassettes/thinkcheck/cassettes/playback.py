"""Build the HTTP response for a recorded reply: from its bytes, or from its message in the requested form."""

from thinkcheck.cassettes.interaction import Interaction
from thinkcheck.pipeline.interfaces import HttpResponse
from thinkcheck.pipeline.responses import JSON_TYPE, MOCK_HEADER, STREAM_TYPE, generate_id
from thinkcheck.wire.codec import JSON, encode_json
from thinkcheck.wire.sse import StreamStyle, build_message_events, encode_event

# These describe one connection, not the response.
HOP_BY_HOP_HEADERS = ("connection", "keep-alive", "transfer-encoding", "content-length", "te", "trailer", "upgrade")
# A stream repeats these fields at its end, but older replies lack some of them.
_DELTA_FIELDS = ("stop_reason", "stop_sequence", "stop_details", "container")


def build_recorded_response(interaction: Interaction) -> HttpResponse:
    headers = {
        name.lower(): ", ".join(values)
        for name, values in interaction.response_headers.items()
        if name.lower() not in (*HOP_BY_HOP_HEADERS, "content-encoding") and "".join([name, *values]).isprintable()
    }
    chunks = interaction.decompressed_chunks or [b""]
    if "/" not in headers.get("content-type", ""):  # A recorder has removed or overwritten it.
        headers["content-type"] = STREAM_TYPE if b"".join(chunks).startswith(b"event:") else JSON_TYPE
    return _build_response(interaction.status, headers, chunks)


def rebuild_response(message: JSON, *, streamed: bool) -> HttpResponse:
    """Encode `message` as JSON, or as a stream if `streamed`."""
    message = {key: value for key, value in message.items() if key != "input_transformations" or value is not None}
    if not streamed:
        return _build_response(200, {"content-type": JSON_TYPE}, [encode_json(message)], message)
    usage = {"output_tokens": 0} | (message.get("usage") or {})
    events = build_message_events(dict.fromkeys(_DELTA_FIELDS) | message | {"usage": usage}, StreamStyle())
    for key in set(_DELTA_FIELDS).difference(message):
        events[0]["message"].pop(key, None)
        events[-2]["delta"].pop(key, None)
    return _build_response(200, {"content-type": STREAM_TYPE}, list(map(encode_event, events)), events)


def _build_response(
    status: int, headers: dict[str, str], chunks: list[bytes], source: JSON | list[JSON] | None = None
) -> HttpResponse:
    headers = {"request-id": generate_id("req")} | headers | {MOCK_HEADER: "replay"}
    return HttpResponse(status, headers, [(0, chunk) for chunk in chunks], source)
