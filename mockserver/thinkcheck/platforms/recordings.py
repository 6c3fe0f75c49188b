"""Translate a recorded response of any platform to the format of the Messages API."""

import json
from base64 import b64decode
from collections.abc import Iterator

from thinkcheck.platforms import eventstream
from thinkcheck.platforms.bedrock import AWS_ERRORS
from thinkcheck.platforms.converse.response import MODEL_ERROR_PREFIX, decode_converse_events, decode_converse_response
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.errors import ERROR_TYPES, ApiError, ErrorTemplate
from thinkcheck.wire.sse import decode_events

_STATUSES_BY_AWS_STATUS = {408: 504, 424: 500, 503: 529}
_ERROR_TYPES_BY_EXCEPTION = {name.lower(): ERROR_TYPES[status] for status, (name, _) in AWS_ERRORS.items()}


def decode_recorded_response(status: int, body: bytes) -> JSON | list[JSON] | ApiError:
    """Return the message or token count, the events, or the error. Raise `ValueError` for a malformed success.

    The format is detected from `body` alone, since recorders often omit the headers.
    """
    if status != 200:
        return _decode_error(status, body)
    try:
        if eventstream.is_event_stream(body):
            return list(_decode_binary_stream(body))
        if body.lstrip().startswith(b"{"):
            value: JSON = json.loads(body)
            if "inputTokens" in value:
                return {"input_tokens": value["inputTokens"]}
            return decode_converse_response(value) if "output" in value else value
        if events := decode_events(body):
            return events
        reason = "it is neither JSON nor a stream"
    except (ApiError, LookupError, TypeError, AttributeError, RecursionError) as error:
        reason = repr(error)
    raise ValueError(f"the platform's response is malformed: {reason}")


def _decode_error(status: int, body: bytes) -> ApiError:
    try:
        value = json.loads(body)
    except ValueError, RecursionError:
        value = None
    code: str | None
    match value[0] if isinstance(value, list) and value else value:
        case {"error": {"message": str(message), "details": {"error_code": str(code)}}}:
            pass
        case {"error": {"message": str(message)}} | {"message": str(message)} | {"Message": str(message)}:
            code = None
        case _:
            message, code = body.decode(errors="replace"), None
    message = message.removeprefix(MODEL_ERROR_PREFIX)
    status = _STATUSES_BY_AWS_STATUS.get(status, status if status in ERROR_TYPES else 400 if status < 500 else 500)
    return ApiError(ErrorTemplate("", "", status, code), message)


def _decode_binary_stream(body: bytes) -> Iterator[JSON]:
    """Yield the Messages API events of an InvokeModel or Converse stream, up to its first exception."""
    converse_events: list[tuple[str, JSON]] = []
    error_event = None
    for headers, payload in eventstream.read_frames(body):
        if headers.get(":message-type") != "event":
            error_type = _ERROR_TYPES_BY_EXCEPTION.get(headers.get(":exception-type", "").lower(), "api_error")
            message = headers.get(":error-message") or _decode_error(500, payload).message
            error_event = {"type": "error", "error": {"type": error_type, "message": message}}
            break
        if headers[":event-type"] == "chunk":
            event = json.loads(b64decode(json.loads(payload)["bytes"]))
            yield {name: value for name, value in event.items() if not name.startswith("amazon-bedrock-")}
        else:
            converse_events.append((headers[":event-type"], json.loads(payload)))
    yield from decode_converse_events(converse_events)
    if error_event:
        yield error_event
