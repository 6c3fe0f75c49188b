"""Encode a message as server-sent events, and decode events into a message (A34-A47)."""

import json
import re
from collections.abc import Callable

from msgspec import Struct

from thinkcheck.wire.codec import JSON, encode_json

PING: JSON = {"type": "ping"}
_CALL_TYPES = ("tool_use", "server_tool_use", "mcp_tool_use")
# The fields of `usage` that both `message_start` and `message_delta` have, and those that only the latter has.
_TOKEN_FIELDS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
_FINAL_USAGE_FIELDS = ("output_tokens_details", "server_tool_use", "iterations")
_encode_input = json.JSONEncoder(ensure_ascii=False).encode


def split_in_half(text: str) -> list[str]:
    middle = len(text) // 2
    return [text[:middle], text[middle:]] if middle else [text]


class StreamStyle(Struct, frozen=True):
    """The aspects of a stream that the API may vary for the same message."""

    split: Callable[[str], list[str]] = split_in_half
    # Thinking without text has one empty delta, or none at all (A41).
    empty_delta: bool = True
    pings_inside_blocks: bool = False
    estimated_tokens: bool = False


def build_message_events(message: JSON, style: StreamStyle) -> list[JSON]:
    """Return the events with which the API streams `message` in `style`."""
    usage = message["usage"]
    start_usage = {key: usage[key] for key in usage if key not in _FINAL_USAGE_FIELDS}
    start_message: JSON = message | {
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "stop_details": None,
        "usage": start_usage | {"output_tokens": min(1, usage["output_tokens"])},
    }
    delta_event: JSON = {
        "type": "message_delta",
        "delta": {key: message[key] for key in ("stop_reason", "stop_sequence", "stop_details", "container")},
        "usage": {key: usage[key] for key in _TOKEN_FIELDS + _FINAL_USAGE_FIELDS if key in usage},
    }
    if "context_management" in start_message:
        delta_event["context_management"] = start_message.pop("context_management")
    if fallback := _find_mid_stream_fallback(message["content"]):
        start_message["model"] = fallback["from"]["model"]
        if "input_transformations" in message:
            delta_event["input_transformations"] = message["input_transformations"]
    blocks = [_split_block(block, style) for block in message["content"]]
    if (incomplete_content := message.get("incomplete_content")) is not None:
        start_message["incomplete_content"] = []
        blocks += [_split_incomplete_block(item, style) for item in incomplete_content]
    events: list[JSON] = [{"type": "message_start", "message": start_message}]
    for index, (start, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        if index == 0:
            events.append(PING)
        for delta in deltas:
            if style.pings_inside_blocks:
                events.append(PING)
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
        if incomplete_content is not None:
            events[-1]["incomplete"] = index >= len(message["content"])
    return [*events, delta_event, {"type": "message_stop"}]


def _find_mid_stream_fallback(content: list[JSON]) -> JSON | None:
    """Return the first `fallback` block, if the model that declined had already produced output (A85)."""
    has_output = False
    for block in content:
        if block["type"] == "fallback":
            return block if has_output else None
        has_output = has_output or block["type"] not in ("compaction", "mcp_tool_listing")
    return None


def _split_block(block: JSON, style: StreamStyle) -> tuple[JSON, list[JSON]]:
    """Return the `content_block` of the start event for `block`, and its deltas."""
    if block["type"] == "text":
        deltas = [{"type": "citations_delta", "citation": citation} for citation in block.get("citations") or ()]
        deltas += [{"type": "text_delta", "text": chunk} for chunk in style.split(block["text"])]
        return {"type": "text", "text": ""}, deltas
    if block["type"] == "thinking":
        text = block["thinking"]
        chunks = style.split(text) if text else [""] if style.empty_delta else []
        estimate = {"estimated_tokens": None if text else 8} if style.estimated_tokens else {}
        deltas = [{"type": "thinking_delta", "thinking": chunk, **estimate} for chunk in chunks]
        deltas.append({"type": "signature_delta", "signature": block["signature"]})
        return {"type": "thinking", "thinking": "", "signature": ""}, deltas
    if block["type"] in _CALL_TYPES:
        chunks = style.split(_encode_input(block["input"])) if block["input"] else []
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": chunk} for chunk in ["", *chunks]]
    if block["type"] == "compaction" and not block.get("signature"):
        fields: JSON = {key: block[key] for key in ("content", "encrypted_content") if key in block}
        return block | dict.fromkeys(fields), [{"type": "compaction_delta", **fields}]
    return block, []


def _split_incomplete_block(item: JSON, style: StreamStyle) -> tuple[JSON, list[JSON]]:
    """Like `_split_block`, for an item of `incomplete_content`. Its thinking has no signature (R8, R12)."""
    block = item | {"type": item["type"].removeprefix("incomplete_"), "signature": ""}
    if block["type"] in _CALL_TYPES:
        fields = {key: value for key, value in block.items() if key not in ("tool_use_id", "partial_json", "signature")}
        chunks = ["", *filter(None, style.split(item["partial_json"]))]
        deltas = [{"type": "input_json_delta", "partial_json": chunk} for chunk in chunks]
        return fields | {"id": item["tool_use_id"], "input": {}}, deltas
    start, deltas = _split_block(block, style)
    return start, [delta for delta in deltas if delta["type"] != "signature_delta"]


def mark_replayed_deltas(events: list[JSON], character_count: int) -> list[JSON]:
    """Return `events` with `replayed` on each delta. It is true for the first `character_count` of block 0 (R8)."""
    marked = []
    for event in events:
        if event["type"] != "content_block_delta":
            marked.append(event)
            continue
        delta = event["delta"]
        field = "partial_json" if "partial_json" in delta else _TEXT_DELTA_FIELDS.get(delta["type"])
        if field is None or event["index"] or character_count <= 0:
            marked.append(event | {"replayed": False})
            continue
        replayed, new = delta[field][:character_count], delta[field][character_count:]
        marked.append(event | {"delta": delta | {field: replayed}, "replayed": True})
        if new:
            marked.append(event | {"delta": delta | {field: new}, "replayed": False})
        character_count -= len(replayed)
    return marked


def encode_event(event: JSON, padding: int = 0) -> bytes:
    """Encode `event` as the API does, with `padding` spaces before its last brace (A38)."""
    if event["type"] == "ping":
        return b'event: ping\ndata: {"type": "ping"}\n\n'
    data = encode_json(event)
    if not data.isascii():
        # No recording has these characters unescaped, and some clients treat them as line ends.
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return b"event: %b\ndata: %b%b}\n\n" % (event["type"].encode(), data[:-1], b" " * padding)


_LINE_END = re.compile(r"\r\n|\r|\n")
_TEXT_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking"}


def decode_events(data: bytes) -> list[JSON]:
    """Return the events in `data`. Raise ValueError for one that is no JSON object, unless it is truncated."""
    events = []
    data_lines: list[str] = []
    lines = _LINE_END.split(data.decode("utf-8-sig", errors="replace"))
    for line_number, line in enumerate(lines, 1):
        if line.startswith("data:"):
            data_lines.append(line[5:])
        is_last = line_number == len(lines)
        if data_lines and (not line or is_last):
            text, data_lines = "\n".join(data_lines), []
            try:
                event = json.loads(text)
            except ValueError:
                if is_last or text.strip() == "[DONE]":
                    continue
                raise
            if not isinstance(event, dict):
                raise ValueError("an event is not a JSON object")
            events.append(event)
    return events


def is_complete(events: list[JSON]) -> bool:
    return any(event.get("type") == "message_stop" for event in events)


def accumulate_events(events: list[JSON]) -> JSON:
    """Return the message of `events`, with only its completed blocks. Raise ValueError for an invalid stream."""
    message: JSON = {}
    blocks: dict[int, JSON] = {}
    inputs: dict[int, list[str]] = {}
    try:
        for event in events:
            match event.get("type"):
                case "message_start":
                    message = event["message"] | {"content": list(event["message"].get("content") or ())}
                case "content_block_start":
                    blocks[event["index"]] = dict(event["content_block"])
                    if message.get("incomplete_content"):
                        message["incomplete_content"] = []
                case "content_block_delta":
                    _apply_delta(blocks[event["index"]], event["delta"], inputs.setdefault(event["index"], []))
                case "content_block_stop" if event.get("incomplete"):
                    # A `fallback` block may follow at the same index, and then the response goes on (R18).
                    item = _abandon_block(blocks.pop(event["index"]), inputs.pop(event["index"], []))
                    message["incomplete_content"] = [item] if item else []
                case "content_block_stop":
                    message["content"].append(_finish_block(blocks.pop(event["index"]), inputs.pop(event["index"], [])))
                case "message_delta":
                    usage = {key: value for key, value in (event.get("usage") or {}).items() if value is not None}
                    extra = {key: value for key, value in event.items() if key not in ("type", "delta", "usage")}
                    message |= event["delta"] | extra | {"usage": (message.get("usage") or {}) | usage}
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"the stream's events are out of order or malformed ({error!r})") from None
    if "content" not in message:
        raise ValueError("the stream has no `message_start`")
    return message


def _apply_delta(block: JSON, delta: JSON, input_chunks: list[str]) -> None:
    delta_type = delta["type"]
    if field := _TEXT_DELTA_FIELDS.get(delta_type):
        block[field] = (block.get(field) or "") + delta[field]
    elif delta_type == "input_json_delta":
        input_chunks.append(delta["partial_json"])
    elif delta_type == "citations_delta":
        block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
    elif delta_type in ("signature_delta", "compaction_delta"):
        block |= {key: value for key, value in delta.items() if key != "type"}


def _abandon_block(block: JSON, input_chunks: list[str]) -> JSON | None:
    """Return the item of `incomplete_content` for `block`, or None if its type has none (R6)."""
    item = {key: value for key, value in block.items() if key not in ("id", "input", "signature")}
    item["type"] = f"incomplete_{block['type']}"
    if block["type"] in _CALL_TYPES:
        return item | {"tool_use_id": block["id"], "partial_json": "".join(input_chunks)}
    return {"citations": None} | item if block["type"] == "text" else item if block["type"] == "thinking" else None


def _finish_block(block: JSON, input_chunks: list[str]) -> JSON:
    try:
        return block | {"input": json.loads("".join(input_chunks))}
    except ValueError:
        return block  # There was no input, or `max_tokens` truncated it.
