"""Translate a message and its events to Converse's format, and recorded ones back (A104-A106)."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem

from thinkcheck.platforms.converse import schema
from thinkcheck.platforms.converse.blocks import translate_block
from thinkcheck.wire import errors
from thinkcheck.wire.codec import JSON, encode_json

MODEL_ERROR_PREFIX = "The model returned the following errors: "
_CONVERSE_STOP_REASONS = {"refusal": "content_filtered", "pause_turn": "end_turn"}
_MESSAGES_STOP_REASONS = {"content_filtered": "refusal", "guardrail_intervened": "refusal"}
_USAGE_FIELDS = {
    "inputTokens": "input_tokens",
    "outputTokens": "output_tokens",
    "cacheReadInputTokens": "cache_read_input_tokens",
    "cacheWriteInputTokens": "cache_creation_input_tokens",
}
# A Converse response contains neither an id nor the model.
_MESSAGE_DEFAULTS = {"id": "", "type": "message", "role": "assistant", "model": "", "stop_sequence": None}


def encode_converse_response(message: JSON, pointers: Sequence[str]) -> JSON:
    """Return `message` as a Converse response. `pointers` is the request's `additionalModelResponseFieldPaths`."""
    output = {"message": {"role": "assistant", "content": [_encode_block(block) for block in message["content"]]}}
    return {"output": output, **_encode_stop_fields(message, pointers), **_encode_metadata(message)}


def encode_converse_events(event: JSON, message: JSON, pointers: Sequence[str]) -> list[tuple[str, JSON]]:
    """Return the name and payload of each Converse event for `event`. `message` has the fields streamed so far."""
    block_index, block = {"contentBlockIndex": event.get("index")}, event.get("content_block", {})
    match event["type"]:
        case "message_start":
            return [("messageStart", {"role": "assistant"})]
        case "content_block_start" if block["type"] == "tool_use":
            start = {"toolUse": {"toolUseId": block["id"], "name": block["name"]}}
            return [("contentBlockStart", block_index | {"start": start})]
        case "content_block_start" if block["type"] not in ("text", "thinking"):
            return [("contentBlockDelta", block_index | {"delta": _encode_block(block)})]
        case "content_block_delta" if delta := _encode_delta(event["delta"]):
            return [("contentBlockDelta", block_index | {"delta": delta})]
        case "content_block_stop":
            return [("contentBlockStop", block_index)]
        case "message_stop":
            return [("messageStop", _encode_stop_fields(message, pointers)), ("metadata", _encode_metadata(message))]
    return []


def _encode_block(block: JSON) -> JSON:
    match block["type"]:
        case "thinking":
            return {"reasoningContent": {"reasoningText": {"text": block["thinking"], "signature": block["signature"]}}}
        case "redacted_thinking":
            return {"reasoningContent": {"redactedContent": b64encode(block["data"].encode()).decode()}}
        case "tool_use":
            return {"toolUse": {"toolUseId": block["id"], "name": block["name"], "input": block["input"]}}
        case "text" if block.get("citations"):
            return {"citationsContent": {"content": [{"text": block["text"]}], "citations": block["citations"]}}
        case "text":
            return {"text": block["text"]}
    # If the block were omitted, the client would appear to have dropped it.
    raise errors.UNMODELLED(feature=f"`{block['type']}` blocks in a Converse reply")


def _encode_delta(delta: JSON) -> JSON | None:
    match delta["type"]:
        case "text_delta":
            return {"text": delta["text"]}
        case "thinking_delta" if delta["thinking"]:
            return {"reasoningContent": {"text": delta["thinking"]}}
        case "signature_delta":
            return {"reasoningContent": {"signature": delta["signature"]}}
        case "input_json_delta":
            return {"toolUse": {"input": delta["partial_json"]}}
        case "citations_delta":
            return {"citation": delta["citation"]}
    return None


def _encode_stop_fields(message: JSON, pointers: Sequence[str]) -> JSON:
    """Return `stopReason`, and the fields of `message` that the JSON `pointers` select."""
    selected_fields: JSON = {}
    for pointer in pointers:
        keys = [key.replace("~1", "/").replace("~0", "~") for key in pointer.split("/")[1:]]
        with suppress(LookupError, TypeError):  # A pointer that selects nothing is ignored.
            value, last_key = reduce(getitem, keys, message), keys[-1]
            reduce(lambda parent, key: parent.setdefault(key, {}), keys[:-1], selected_fields)[last_key] = value
    fields = {"stopReason": _CONVERSE_STOP_REASONS.get(message["stop_reason"], message["stop_reason"])}
    return fields | ({"additionalModelResponseFields": selected_fields} if selected_fields else {})


def _encode_metadata(message: JSON) -> JSON:
    usage: JSON = {converse_name: message["usage"].get(name) or 0 for converse_name, name in _USAGE_FIELDS.items()}
    usage["totalTokens"], writes = sum(usage.values()), message["usage"].get("cache_creation") or {}
    counts = {ttl: writes.get(f"ephemeral_{ttl}_input_tokens") for ttl in ("1h", "5m")}
    if details := [{"inputTokens": count, "ttl": ttl} for ttl, count in counts.items() if count]:
        usage["cacheDetails"] = details
    return {"usage": usage, "metrics": {"latencyMs": 1}}


def decode_converse_response(response: JSON) -> JSON:
    """Return a recorded Converse `response` as a message."""
    message = schema.decode_struct(encode_json(response["output"]["message"]), schema.Message)
    content = [translate_block(block) for block in message.content]
    return _MESSAGE_DEFAULTS | _decode_stop_fields(response) | {"content": content, "usage": _decode_usage(response)}


def _decode_stop_fields(response: JSON) -> JSON:
    reason: str = response.get("stopReason", "")
    extra_fields: JSON = response.get("additionalModelResponseFields") or {}
    return extra_fields | {"stop_reason": _MESSAGES_STOP_REASONS.get(reason, reason)}


def _decode_usage(response: JSON) -> JSON:
    usage = response.get("usage") or {}
    return {_USAGE_FIELDS[name]: count for name, count in usage.items() if name in _USAGE_FIELDS}


def decode_converse_events(converse_events: Iterable[tuple[str, JSON]]) -> Iterator[JSON]:
    """Yield Messages API events. Converse has a start event only for calls; other blocks start at their first delta."""
    started: set[int] = set()
    redacted_data: dict[int, bytes] = {}
    stop_fields, usage = None, {}
    for name, event in converse_events:
        index = event.get("contentBlockIndex", 0)
        match name, event:
            case "messageStart", _:
                message: JSON = _MESSAGE_DEFAULTS | {"content": [], "stop_reason": None, "usage": {}}
                yield {"type": "message_start", "message": message}
            case "contentBlockStart", {"start": {"toolUse": tool_use}}:
                started.add(index)
                call = {"type": "tool_use", "id": tool_use["toolUseId"], "name": tool_use["name"], "input": {}}
                yield _build_block_start(index, call)
            case "contentBlockDelta", {"delta": {"reasoningContent": {"redactedContent": data}}}:
                redacted_data[index] = redacted_data.get(index, b"") + b64decode(data)
            case "contentBlockDelta", {"delta": delta}:
                if index not in started:
                    started.add(index)
                    thinking = {"type": "thinking", "thinking": "", "signature": ""}
                    block = thinking if "reasoningContent" in delta else {"type": "text", "text": ""}
                    yield _build_block_start(index, block)
                yield {"type": "content_block_delta", "index": index, "delta": _decode_delta(delta)}
            case "contentBlockStop", _ if index in started or index in redacted_data:
                if index in redacted_data:
                    data = redacted_data[index].decode(errors="replace")
                    yield _build_block_start(index, {"type": "redacted_thinking", "data": data})
                yield {"type": "content_block_stop", "index": index}
            case "messageStop", _:
                stop_fields = _decode_stop_fields(event)
            case "metadata", _:
                usage = _decode_usage(event)
    if stop_fields is not None:
        yield {"type": "message_delta", "delta": stop_fields, "usage": usage}
        yield {"type": "message_stop"}


def _build_block_start(index: int, block: JSON) -> JSON:
    return {"type": "content_block_start", "index": index, "content_block": block}


def _decode_delta(delta: JSON) -> JSON:
    match delta:
        case {"reasoningContent": {"signature": signature}}:
            return {"type": "signature_delta", "signature": signature}
        case {"reasoningContent": {"text": text}}:
            return {"type": "thinking_delta", "thinking": text}
        case {"toolUse": {"input": partial_json}}:
            return {"type": "input_json_delta", "partial_json": partial_json}
        case {"citation": citation}:
            return {"type": "citations_delta", "citation": citation}
    return {"type": "text_delta", "text": delta["text"]}
