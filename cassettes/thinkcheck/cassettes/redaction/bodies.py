"""Edit the text in a body, and preserve its structure and all other bytes."""

import json
import re
from base64 import b64decode, b64encode
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from thinkcheck.cassettes.interaction import split_chunks
from thinkcheck.platforms import eventstream
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.sse import encode_event

# Keys whose values the API reads as structure or as opaque bytes. A pattern that matches one must not change it.
_STRUCTURAL_KEYS = frozenset(
    {"type", "role", "model", "id", "tool_use_id", "signature", "media_type", "ttl", "stop_reason", "bytes"}
    | {"encrypted_content", "encrypted_index", "toolUseId", "redactedContent", "service_tier"}
)
_USER_DATA_KEYS = ("input", "json", "input_examples", "examples", "default", "const", "enum")
_DELTA_TEXT_KEYS = ("text", "thinking", "partial_json", "input", "content")
_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\r\n\r\n)")
_DATA_LINE = re.compile(rb"^data:(.*)", re.MULTILINE)


class BodyEditor(NamedTuple):
    """Applies `edit_text` to each text of a body, and `edit_base64` to each document and image."""

    edit_text: Callable[[str], str]
    edit_base64: Callable[[str], str]

    def edit_value(self, value: Any, *, is_user_data: bool = False) -> Any:
        """Edit the JSON value `value`. In user data, such as a tool's input, keys and integers are edited too."""
        if isinstance(value, str):
            return self.edit_text(value)
        if isinstance(value, list):
            return [self.edit_value(item, is_user_data=is_user_data) for item in value]
        if is_user_data and type(value) is int and (text := self.edit_text(str(value))) != str(value):
            return text
        if not isinstance(value, dict):
            return value
        if is_user_data:
            return {self.edit_text(key): self.edit_value(item, is_user_data=True) for key, item in value.items()}
        edited = {
            key: item if _is_structural(value, key) else self.edit_value(item, is_user_data=key in _USER_DATA_KEYS)
            for key, item in value.items()
        }
        # A source in Converse has the single key `bytes`.
        content_key = "data" if value.get("type") == "base64" else "bytes" if len(value) == 1 else None
        if isinstance(value.get(content_key), str):
            edited[content_key] = self.edit_base64(value[content_key])
        if isinstance(properties := edited.get("properties"), dict):  # These name the keys of a tool's input.
            edited["properties"] = {self.edit_text(name): schema for name, schema in properties.items()}
        return edited

    def edit_bytes(self, data: bytes) -> bytes:
        """Edit `data` as one text, which need not be valid UTF-8."""
        return self.edit_text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def edit_chunks(self, chunks: list[bytes]) -> list[bytes]:
        """Edit a response body: JSON, JSON Lines, a stream or plain text."""
        data = b"".join(chunks)
        try:
            if eventstream.is_event_stream(data):
                edited = _edit_binary_stream(data, self._edit_events)
            elif data.lstrip().startswith((b"event:", b"data:", b":")):
                edited = self._edit_sse_stream(data)
            else:
                lines = data.split(b"\n") if b"}\n{" in data else [data]  # A batch's results are JSON Lines.
                edited = b"\n".join(line and edit_json(line, self.edit_value) for line in lines)
        except ValueError, LookupError, TypeError, AttributeError, RecursionError:
            edited = self.edit_bytes(data)
        return rechunk_body(chunks, edited)

    def _edit_sse_stream(self, data: bytes) -> bytes:
        frames = _EVENT_END.split(data)
        events = list(map(_parse_event, frames))
        for index, (frame, event, edited) in enumerate(zip(frames, events, self._edit_events(events), strict=True)):
            if event is None:
                frames[index] = self.edit_bytes(frame)
            elif edited != event:
                is_named = frame.startswith(b"event:") and "type" in edited
                frames[index] = encode_event(edited) if is_named else b"data: %b\n\n" % _encode_json(edited)
        return b"".join(frames)

    def _edit_events(self, original_events: list[Any]) -> list[Any]:
        """Edit the deltas of each block as one text, since a secret can span several deltas."""
        events: list[Any] = json.loads(json.dumps(original_events))
        deltas_by_block: dict[tuple[object, str], list[JSON]] = {}
        for index, event in enumerate(events):
            delta = event.get("delta") if event else None
            delta = (delta.get("reasoningContent") or delta.get("toolUse") or delta) if isinstance(delta, dict) else {}
            key = next((key for key in _DELTA_TEXT_KEYS if type(delta) is dict and type(delta.get(key)) is str), None)
            if key:
                deltas_by_block.setdefault((event.get("index", event.get("contentBlockIndex")), key), []).append(delta)
            else:
                events[index] = self.edit_value(event)
        for (_, key), deltas in deltas_by_block.items():
            fragments = [delta[key] for delta in deltas]
            text = "".join(fragments)
            edited = self._edit_tool_input(text) if key in ("partial_json", "input") else self.edit_text(text)
            if edited != text:
                for delta, fragment in zip(deltas, _distribute_text(edited, fragments), strict=True):
                    delta[key] = fragment
        return events

    def _edit_tool_input(self, text: str) -> str:
        try:
            return edit_json(text.encode(), lambda value: self.edit_value(value, is_user_data=True)).decode()
        except ValueError:  # `max_tokens` truncated it.
            return self.edit_text(text)


def edit_json(data: bytes, edit_value: Callable[[Any], Any]) -> bytes:
    """Return `data` itself if `edit_value` changes nothing. Raise `ValueError` if it is not JSON."""
    value = json.loads(data)
    edited = edit_value(value)
    return data if edited == value else _encode_json(edited)


def replace_strings(data: bytes, replacements: dict[str, str]) -> bytes:
    """Replace entire JSON strings that no stream splits across events, such as signatures."""

    def replace_in_json(text: bytes) -> bytes:
        for old, new in replacements.items():
            # Some encoders escape slashes, and Converse encodes redacted thinking in base64 again.
            old_bytes, new_bytes = old.encode(errors="replace"), new.encode()
            for variant in (old_bytes, old_bytes.replace(b"/", b"\\/")):
                text = text.replace(b'"%b"' % variant, b'"%b"' % new_bytes)
            text = text.replace(b'"%b"' % b64encode(old_bytes), b'"%b"' % b64encode(new_bytes))
        return text

    if not eventstream.is_event_stream(data):
        return replace_in_json(data)
    return _edit_binary_stream(data, lambda events: [json.loads(replace_in_json(_encode_json(e))) for e in events])


def rechunk_body(chunks: list[bytes], data: bytes) -> list[bytes]:
    """Split `data`, an edited copy of `chunks`, at the same event boundaries, or else at the same offsets."""
    if data == b"".join(chunks):
        return chunks
    if not all(chunk.endswith(b"\n\n") for chunk in chunks):
        return split_chunks(data, list(map(len, chunks)))
    events = _EVENT_END.split(data)
    indexes = [0, *accumulate(chunk.count(b"\n\n") for chunk in chunks[:-1]), len(events)]
    return [chunk for start, end in pairwise(indexes) if (chunk := b"".join(events[start:end]))]


def _is_structural(parent: JSON, key: str) -> bool:
    if key == "data":
        return parent.get("type") in ("base64", "redacted_thinking")
    return key in _STRUCTURAL_KEYS and isinstance(parent[key], str)


def _encode_json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def _parse_event(frame: bytes) -> JSON | None:
    try:
        event = json.loads(b"\n".join(_DATA_LINE.findall(frame)))
    except ValueError:
        return None
    return event if isinstance(event, dict) else None


def _edit_binary_stream(data: bytes, edit_events: Callable[[list[Any]], list[Any]]) -> bytes:
    """Edit Bedrock's frames, each of which contains a Messages event in base64, or a Converse event."""
    frames = list(eventstream.read_frames(data))
    payloads = [json.loads(payload) for _, payload in frames]
    events = [json.loads(b64decode(payload["bytes"])) if "bytes" in payload else payload for payload in payloads]
    edited_events = edit_events(events)
    if edited_events == events:
        return data
    output = []
    for (headers, _), payload, event in zip(frames, payloads, edited_events, strict=True):
        body = _encode_json({"bytes": b64encode(_encode_json(event)).decode()} if "bytes" in payload else event)
        if ":event-type" in headers:
            output.append(eventstream.encode_event_frame(headers[":event-type"], body))
        else:
            output.append(eventstream.encode_exception_frame(headers.get(":exception-type", ""), body))
    return b"".join(output)


def _distribute_text(text: str, fragments: list[str]) -> list[str]:
    """Split `text` into `len(fragments)` parts. Unchanged fragments at both ends stay, and one part has the rest."""
    head, start = 0, 0
    while head < len(fragments) - 1 and text.startswith(fragments[head], start):
        head, start = head + 1, start + len(fragments[head])
    tail, end = len(fragments), len(text)
    while tail > head + 1 and text.endswith(fragments[tail - 1], start, end):
        tail, end = tail - 1, end - len(fragments[tail - 1])
    return [*fragments[:head], text[start:end], *[""] * (tail - head - 1), *fragments[tail:]]
