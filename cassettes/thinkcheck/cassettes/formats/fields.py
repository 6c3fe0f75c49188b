"""Build an `Interaction` from a request and a response, under the field names and body encodings of any recorder."""

import json
from base64 import b64decode
from collections.abc import Iterator
from itertools import product
from typing import Any

from thinkcheck.cassettes.interaction import Headers, Interaction, get_header, split_chunks
from thinkcheck.wire.codec import JSON

_DEFAULT_URL = "https://api.anthropic.com/v1/messages"
_BODY_KEYS = ("parsed_body", "json", "json_body", "body", "postData", "content")
_VCRPY_RESPONSE_KEYS = ("status", "headers", "body", "parsed_body", "status_code", "content", "chunks")


def build_interaction(request: JSON, response: JSON) -> Interaction:
    headers, body, response_body = _read_headers(request), _read_body(request), _read_body(response)
    status = response.get("code") or response.get("status_code") or response.get("status")
    reason, extra = None, {}
    if isinstance(status, dict):  # vcrpy and Ruby VCR
        status, reason = status["code"], status.get("message")
        extra = {key: value for key, value in response.items() if key not in _VCRPY_RESPONSE_KEYS}
    sizes = response.get("chunks")
    if not isinstance(sizes, list) or sum(sizes) != len(response_body or b""):
        sizes = []
    length = get_header(headers, "content-length") or request.get("content_length") or request.get("bodySize")
    return Interaction(
        str(request.get("method") or "POST").upper(),
        str(request.get("uri") or request.get("url") or request.get("path") or _DEFAULT_URL),
        headers,
        body,
        int(status or (200 if response_body else 0)),
        _read_headers(response),
        [] if response_body is None else split_chunks(response_body, sizes),
        reason,
        extra,
        is_verbatim=_has_length(request, body, str(length)),
    )


def encode_events(events: list[JSON]) -> str:
    """Return the body of a stream whose `events` a log has stored as a list."""
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def _has_length(request: JSON, body: bytes | None, length: str) -> bool:
    """Return True if `body` has the recorded `length`. A body stored as parsed JSON may have had any usual format."""
    if length == str(len(body or b"")):
        return True
    value = next((request[key] for key in _BODY_KEYS[:4] if request.get(key)), None)
    if not (body and length.isdigit() and isinstance(value, dict)) or "string" in value:
        return False
    value = value.get("content") if value.get("type") == "json" else value  # cassetter
    formats = product(((",", ":"), (", ", ": ")), (True, False))
    texts = (json.dumps(value, separators=pair, ensure_ascii=is_ascii, default=str) for pair, is_ascii in formats)
    return any(length == str(len(text.encode(errors="replace"))) for text in texts)


def _read_headers(message: JSON) -> Headers:
    source = message.get("headers") or message.get("header") or {}
    headers: Headers = {}
    for name, values in source.items() if isinstance(source, dict) else [(h["name"], h["value"]) for h in source]:
        headers.setdefault(str(name), []).extend(
            value.decode("latin-1") if type(value) is bytes else str(value)
            for value in (values if isinstance(values, list | tuple) else [values])
        )
    return headers


def _read_body(message: JSON) -> bytes | None:
    body = next((message[key] for key in _BODY_KEYS if message.get(key) is not None), None)
    if isinstance(body, dict) and not ("parsed_body" in message or "json" in message):
        body = _unwrap_body(body)
    elif body is not None and hasattr(body, "read"):  # A live vcrpy request may have a file or an iterator.
        body = body.read()
    elif isinstance(body, Iterator):
        body = b"".join(chunk if isinstance(chunk, bytes) else chunk.encode() for chunk in body)
    if isinstance(body, list) and body and all(isinstance(chunk, bytes) for chunk in body):
        return b"".join(body)
    if body is None or isinstance(body, bytes):
        return body
    text = body if isinstance(body, str) else json.dumps(body, ensure_ascii=False, separators=(",", ":"), default=str)
    return text.encode(errors="backslashreplace")


def _unwrap_body(body: JSON) -> Any:
    """Return the content of a recorder's wrapper object, or `body` if it is not one."""
    match body:
        case {"base64_string": encoded}:  # Ruby VCR
            return b64decode(encoded)
        case {"string": content}:  # vcrpy and Ruby VCR
            return content
        case {"mimeType": _} | {"size": _}:  # HAR
            text = body.get("text")
            if not text or not (body.get("encoding") == "base64" or body.get("_isBinary")):
                return text
            # Polly.JS lists the chunks of a compressed body, in hexadecimal before it had `encoding`.
            decode_chunk = bytes.fromhex if body.get("_isBinary") else b64decode
            return b"".join(map(decode_chunk, json.loads(text) if text.startswith("[") else [text]))
        case {"type": "binary"} if isinstance(body["content"], str):  # cassetter
            return bytes.fromhex(body["content"])
        case {"type": "json" | "text" | "binary" | "none"}:
            return body.get("content")
    return body
