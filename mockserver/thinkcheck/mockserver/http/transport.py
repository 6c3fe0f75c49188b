"""Read requests and write responses with aiohttp, and reject cross-origin requests."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from thinkcheck.pipeline.interfaces import HttpResponse
from thinkcheck.pipeline.responses import JSON_TYPE, MOCK_HEADER, NO_STATUS, build_error_response
from thinkcheck.wire import errors
from thinkcheck.wire.codec import encode_json
from thinkcheck.wire.errors import ApiError, ErrorTemplate
from thinkcheck.wire.request import MAX_BODY_BYTES

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_LOOPBACK = r"(?:localhost|127\.0\.0\.1|\[::1\])(?::\d+)?"
_LOOPBACK_HOST = re.compile(_LOOPBACK, re.IGNORECASE)
_LOOPBACK_ORIGIN = re.compile(f"https?://{_LOOPBACK}", re.IGNORECASE)
_FORBIDDEN = ErrorTemplate("", "thinkcheck rejects cross-origin requests, and hosts other than loopback.", 403)
_DISCONNECT_POLL_SECONDS = 0.25
_PRIVATE_HEADERS = {
    "cache-control": "no-store",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    MOCK_HEADER: "mock",
}


def _add_guard(handler: Handler, is_allowed: Callable[[web.Request], bool]) -> Handler:
    """Return a handler that answers 403 unless `is_allowed(request)`."""

    def handle_if_allowed(request: web.Request) -> Awaitable[web.StreamResponse]:
        if is_allowed(request):
            return handler(request)
        return send_response(request, build_error_response(_FORBIDDEN(), authenticated=False))

    return handle_if_allowed


def reject_foreign_origin(handler: Handler) -> Handler:
    """Reject an `Origin` other than loopback. Any `Host` is accepted, since a proxy may forward its own."""
    return _add_guard(handler, _has_loopback_origin)


def require_local_origin(handler: Handler) -> Handler:
    """Reject cross-origin requests, embedding, and a `Host` other than loopback, which indicates DNS rebinding."""
    return _add_guard(handler, lambda request: _has_loopback_host(request) and _is_same_origin(request))


def require_same_origin(handler: Handler) -> Handler:
    return _add_guard(handler, _is_same_origin)


def _has_loopback_host(request: web.Request) -> bool:
    return bool(_LOOPBACK_HOST.fullmatch(request.headers.get("host", "")))


def _has_loopback_origin(request: web.Request) -> bool:
    origin = request.headers.get("origin")
    return origin is None or bool(_LOOPBACK_ORIGIN.fullmatch(origin))


def _is_same_origin(request: web.Request) -> bool:
    headers, host = request.headers, request.headers.get("host", "")
    # A browser sends no `Origin` for an embedded resource. Navigation from another site is harmless.
    is_navigation = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
    if headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_navigation:
        return False
    return headers.get("origin", f"http://{host}") == f"http://{host}"


async def read_body(request: web.Request) -> bytes | ApiError:
    """Return the body, or the API's error if it is too large or its encoding is invalid."""
    content = request.content
    if (request.content_length or 0) > MAX_BODY_BYTES:
        return errors.TOO_LARGE()
    # `request.read` and `readany` would each copy the body once more.
    chunks, size = [], 0
    try:
        while not content.at_eof():
            chunk, _ = await content.readchunk()
            chunks.append(chunk)
            size += len(chunk)
            if size > MAX_BODY_BYTES:
                return errors.TOO_LARGE()
        return b"".join(chunks)
    except web.RequestPayloadError, HttpProcessingError:
        return errors.NOT_JSON(detail="its transfer or content encoding is broken")
    except ConnectionError:
        raise web.HTTPBadRequest from None  # The client has disconnected, so the partial request is not recorded.


def build_private_json(value: object) -> web.Response:
    return build_private_response(encode_json(value), {"content-type": JSON_TYPE})


def build_private_response(body: bytes, headers: dict[str, str]) -> web.Response:
    """Return a response that a browser may neither cache nor expose to another site."""
    return web.Response(body=body, headers=_PRIVATE_HEADERS | headers)


def build_http_error(reason: str, error_class: type[web.HTTPError] = web.HTTPBadRequest) -> web.HTTPError:
    """Return an exception that aiohttp sends as an error in the API's format, with `reason` as its message."""
    response = build_error_response(ErrorTemplate("", "{reason}", error_class.status_code)(reason=reason))
    headers = {name: value for name, value in response.headers.items() if name != "content-type"}
    return error_class(headers=_PRIVATE_HEADERS | headers, text=response.body.decode(), content_type=JSON_TYPE)


async def send_response(request: web.Request, response: HttpResponse) -> web.StreamResponse:
    """Write the chunks of `response` with their delays, apply its disconnect, and call its `on_sent`."""
    chunks = response.chunks
    is_complete = False
    try:
        if len(chunks) == 1 and not chunks[0][0] and response.disconnect_delay is None:
            is_complete = True
            return web.Response(status=response.status, headers=response.headers, body=chunks[0][1])
        stream = web.StreamResponse(status=response.status or 200, headers=response.headers)
        if len(chunks) == 1 and response.disconnect_delay is None:
            stream.content_length = len(chunks[0][1])
        with contextlib.suppress(ConnectionError):
            for delay, chunk in chunks if response.status != NO_STATUS else ():
                await _sleep_while_connected(request, delay)
                await stream.prepare(request)
                await stream.write(chunk)
            if response.disconnect_delay is None:
                is_complete = True
            else:
                await _sleep_while_connected(request, response.disconnect_delay)
                if request.transport:
                    request.transport.close()
        return stream
    finally:
        # The journal keeps the response, and must not keep what the callback refers to.
        on_sent, response.on_sent = response.on_sent, None
        if on_sent:
            on_sent(is_complete)


async def _sleep_while_connected(request: web.Request, seconds: float) -> None:
    """Sleep for `seconds`, but raise if the client disconnects, since aiohttp does not cancel the handler."""
    while seconds > 0:
        await asyncio.sleep(min(seconds, _DISCONNECT_POLL_SECONDS))
        seconds -= _DISCONNECT_POLL_SECONDS
        if request.transport is None:
            raise ConnectionResetError
