"""Build a response with a fault's errors, delays and chunk boundaries. The HTTP transport does the waiting."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from thinkcheck.pipeline import responses
from thinkcheck.pipeline.interfaces import HttpResponse
from thinkcheck.replies.faults import MAX_SECONDS, BlockType, Fault, StreamPosition
from thinkcheck.replies.message import CHARACTERS_PER_TOKEN, UnsignedReply, apply_output_limits, count_output_tokens
from thinkcheck.replies.scenarios import StreamMode
from thinkcheck.wire import betas
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.request import Request
from thinkcheck.wire.sse import StreamStyle, build_message_events, encode_event, split_in_half

_MAX_DELTAS = 2000
_MAX_DELTA_LENGTH = 8000
# Seconds between the chunks of one event: enough for a client to read each chunk separately.
_CHUNK_DELAY = 0.002
_SECOND_BYTE_OF_CHARACTER = re.compile(rb"(?<=[\xc2-\xf4])[\x80-\xbf]")


def build_failure_response(fault: Fault, is_streamed: bool) -> HttpResponse | None:
    """Return the error or disconnect of `fault` if it precedes the reply, or else None."""
    if fault.error and not (is_streamed and fault.error.is_in_stream):
        return responses.build_error_response(fault.error.build_api_error(), delay=_get_total_delay(fault))
    if fault.disconnect and not (is_streamed and (fault.disconnect.after_events or fault.disconnect.inside)):
        return HttpResponse(responses.NO_STATUS, {}, [(0, b"")], disconnect_delay=_get_total_delay(fault))
    return None


def _get_total_delay(fault: Fault) -> float:
    return fault.delay + (fault.stall.seconds if fault.stall else 0)


def truncate_reply(reply: UnsignedReply, block_type: BlockType) -> UnsignedReply:
    """Return `reply` up to the middle of its first block of `block_type`, or else of its last block.

    A truncated call is omitted, since the client would run a real tool with partial arguments.
    """
    block_types = [block["type"] for block in reply.content]
    content = reply.content[: block_types.index(block_type) + 1] if block_type in block_types else reply.content
    token_counts = list(map(count_output_tokens, content))
    max_tokens = sum(token_counts[:-1]) + sum(token_counts[-1:]) // 2
    content = apply_output_limits(replace(reply, content=content), max_tokens, []).content
    return replace(reply, content=content, stop_reason="max_tokens", stop_sequence=None, is_target_case=False)


def build_delayed_response(message: JSON, fault: Fault) -> HttpResponse:
    """Return `message` as a JSON response that is sent after all the delays of `fault`."""
    delay = _get_total_delay(fault)
    if fault.tokens_per_second:
        delay += sum(map(count_output_tokens, message["content"])) / fault.tokens_per_second
    return responses.build_json_response(message, min(delay, MAX_SECONDS))


def build_stream_events(
    request: Request, message: JSON, modes: Collection[StreamMode], fault: Fault | None
) -> list[JSON]:
    """Return the events of `message`, with one delta per token if `fault` sets `tokens_per_second`."""
    style = StreamStyle(
        split=_split_into_tokens if fault and fault.tokens_per_second else _split_text,
        empty_delta="signature-only" not in modes,
        pings_inside_blocks="cut-lines" in modes,
        estimated_tokens=betas.THINKING_TOKEN_COUNT in request.headers.betas,
    )
    return build_message_events(message, style)


def _split_text(text: str) -> list[str]:
    """The API sends short deltas, and some stream readers limit the length of a line."""
    if len(text) <= 2 * _MAX_DELTA_LENGTH:
        return split_in_half(text)
    return [text[start : start + _MAX_DELTA_LENGTH] for start in range(0, len(text), _MAX_DELTA_LENGTH)]


def _split_into_tokens(text: str) -> list[str]:
    size = max(CHARACTERS_PER_TOKEN, len(text) // _MAX_DELTAS)
    return [text[start : start + size] for start in range(0, len(text), size)] or [text]


def build_faulty_stream(
    events: list[JSON], modes: Collection[StreamMode], padding_seed: bytes, fault: Fault
) -> HttpResponse:
    """Return the stream of `events`, with the delays of `fault` and ending at its error or disconnect."""
    end_position = fault.error or fault.disconnect
    sent_count = _count_events_before(end_position, events) if end_position else len(events)
    # The seconds to wait before each event, and after the last one.
    delays = [_get_generation_time(event, fault.tokens_per_second) for event in events[:sent_count]] + [0.0]
    delays[min(1, sent_count)] += fault.delay
    if fault.stall:
        delays[min(_count_events_before(fault.stall, events), sent_count)] += fault.stall.seconds
    error_events = [fault.error.build_api_error().body(None)] if fault.error else []
    response = build_stream_response(events[:sent_count] + error_events, modes, padding_seed, delays)
    if fault.disconnect:
        response.disconnect_delay = delays[-1]
    return response


def _count_events_before(position: StreamPosition, events: list[JSON]) -> int:
    """Return the number of `events` that precede `position`. The last event never does."""
    if not position.inside:
        return min(position.after_events or 0, len(events) - 1)
    starts = [event for event in events if event["type"] == "content_block_start"]
    starts = [event for event in starts if event["content_block"]["type"] == position.inside] or starts[-1:]
    block_indexes = [index for index, event in enumerate(events) if starts and event.get("index") == starts[0]["index"]]
    delta_indexes = [index for index in block_indexes if events[index]["type"] == "content_block_delta"]
    return (delta_indexes or block_indexes or [1])[-1]


def _get_generation_time(event: JSON, tokens_per_second: float | None) -> float:
    """Return the seconds that a model at `tokens_per_second` takes to generate `event`."""
    if not tokens_per_second or event["type"] != "content_block_delta":
        return 0
    character_count = sum(len(event["delta"].get(key, "")) for key in ("text", "thinking", "partial_json"))
    return max(1, character_count / CHARACTERS_PER_TOKEN) / tokens_per_second


def build_stream_response(
    events: list[JSON], modes: Collection[StreamMode], padding_seed: bytes, delays: Sequence[float] = ()
) -> HttpResponse:
    """Encode `events`, padded according to `padding_seed`. `delays` are the seconds to wait before each event."""
    frames = [encode_event(event, padding_seed[index % len(padding_seed)] % 16) for index, event in enumerate(events)]
    body = b"".join(frames)
    headers = responses.build_message_headers(responses.STREAM_TYPE) | {"cache-control": "no-cache"}
    if not (modes or delays):
        return HttpResponse(200, headers, [(0, body)], source=events)
    delays_by_offset = {0: 0.0}
    starts = list(accumulate(map(len, frames[:-1]), initial=0))
    for start, frame in zip(starts, frames, strict=False):
        for mode in modes:
            delays_by_offset |= {start + offset: _CHUNK_DELAY for offset in _get_split_offsets(frame, mode)}
    delays_by_offset |= {start: delay for start, delay in zip(starts, delays, strict=False) if delay}
    offsets = [*sorted(delays_by_offset), len(body)]
    chunks = [(delays_by_offset[start], body[start:end]) for start, end in pairwise(offsets)]
    return HttpResponse(200, headers, chunks, source=events)


def _get_split_offsets(frame: bytes, mode: StreamMode) -> list[int]:
    """Return the offsets at which `mode` splits one encoded event into chunks."""
    if mode == "cut-characters":
        offsets = [match.start() for match in _SECOND_BYTE_OF_CHARACTER.finditer(frame)]
        return offsets[:1] + offsets[-1:]
    if mode == "cut-lines" and b"_delta" in frame:
        # Inside the `event:` line, inside the `data:` line, and between the two newlines.
        return [3, (frame.index(b"data:") + len(frame)) // 2, len(frame) - 1]
    return []
