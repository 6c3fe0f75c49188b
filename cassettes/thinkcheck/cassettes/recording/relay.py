"""Forward each request to the upstream, stream its response back, and record both."""

import contextlib
import re
import threading
from collections.abc import Callable
from dataclasses import replace
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp import web
from yarl import URL

from thinkcheck.cassettes.interaction import CassetteError, Interaction, get_header, group_headers
from thinkcheck.cassettes.playback import HOP_BY_HOP_HEADERS
from thinkcheck.cassettes.reconciliation import RecordingChecker
from thinkcheck.cassettes.recording.recorder import Recorder
from thinkcheck.common.text import escape_text
from thinkcheck.mockserver.http.transport import send_response
from thinkcheck.pipeline.responses import MOCK_HEADER, build_error_response
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.wire.errors import ErrorTemplate

NOT_RECORDED = ErrorTemplate("", "thinkcheck cannot record this request: {reason}.")

# aiohttp has already decompressed both bodies.
_DROPPED_HEADERS = (*HOP_BY_HOP_HEADERS, "content-encoding", "accept-encoding", "host", "expect", "proxy-authorization")
_MOCK_SIGNATURE = re.compile(rb'"(?:signature|data)"\s*:\s*"(dGhpbmtjaGVjazo[^"]*)"')
_LAST_EVENT = re.compile(rb'"type": ?"message_stop"[^\n]*\r?\n\r?\n\Z')
# Without streaming, the API sends nothing until the reply is complete, which can take many minutes.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30)


class _RelayError(Exception):
    """A request could not be forwarded. `stream` is the response, if the client has received a part of it."""

    def __init__(self, reason: str, *, can_retry: bool = False, stream: web.StreamResponse | None = None) -> None:
        super().__init__(reason)
        self.can_retry, self.stream = can_retry, stream


def validate_upstream(upstream: str | None) -> str:
    """Return `upstream` if it is a base URL. The error does not quote it, since it may contain a password."""
    if not upstream:
        raise ValueError("Recording needs an upstream, such as https://api.anthropic.com.")
    with contextlib.suppress(ValueError):
        url = URL(upstream)
        is_http = url.scheme in ("http", "https") and url.host and url.port
        if is_http and upstream.isascii() and set(upstream).isdisjoint("@?# "):
            return upstream
    raise ValueError("The upstream must be a base URL like https://api.anthropic.com, with no password or query.")


class Relay:
    def __init__(self, upstream: str, recorder: Recorder, on_recorded: Callable[[Workspace], None]) -> None:
        """`on_recorded` is called on the server's thread after each recorded request."""
        self._base_url, self.recorder, self._on_recorded = upstream.rstrip("/"), recorder, on_recorded
        self._session: aiohttp.ClientSession | None = None
        self._active_request_count = 0
        self.idle = threading.Event()
        self.idle.set()
        url = URL(upstream)
        is_direct = url.host in ("127.0.0.1", "localhost", "::1") or proxy_bypass(url.host_port_subcomponent or "")
        # A proxy tunnels HTTPS, so it does not see the key.
        self._proxy = None if is_direct or url.scheme != "https" else getproxies().get("https")

    def build_url(self, path: str) -> str:
        """Return the upstream's URL for `path`. The client and the base URL may each include /v1, or omit it."""
        path = f"/v1{path}" if re.match(r"/messages\b", path) else path
        return (self._base_url.removesuffix("/v1") if path.startswith("/v1/") else self._base_url) + path

    async def close_session(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def relay_request(
        self, request: web.Request, live: Interaction, checker: RecordingChecker
    ) -> web.StreamResponse:
        """Forward `request`, whose upstream URL and body are in `live`, and check the exchange with `checker`."""
        self._active_request_count += 1
        self.idle.clear()
        try:
            return await self._forward_request(request, live, checker)
        except _RelayError as error:
            redacted = self.recorder.redact_interaction(live)
            self.recorder.add_failure(redacted, str(error))
            checker.check_interaction(redacted)
            if error.stream is not None:
                if request.transport:  # The client must see a disconnect, not a clean end.
                    request.transport.close()
                return error.stream
            response = build_error_response(NOT_RECORDED(reason=escape_text(str(error))))
            if error.can_retry:
                response.status, response.headers["x-should-retry"] = 502, "true"
            return await send_response(request, response)
        finally:
            self._active_request_count -= 1
            if not self._active_request_count:
                self.idle.set()

    async def _forward_request(
        self, request: web.Request, live: Interaction, checker: RecordingChecker
    ) -> web.StreamResponse:
        signatures = _MOCK_SIGNATURE.findall(live.request_bytes) if self.recorder.appends else ()
        if any(checker.signatures.is_mock_signature(signature.decode(errors="replace")) for signature in signatures):
            raise _RelayError("it contains mock signatures from the cassette. Record all of it again, in mode `all`")
        if get_header(live.request_headers, "authorization").startswith("AWS4-"):
            raise _RelayError("a SigV4 signature is valid for one host only. Use a Bedrock API key, a bearer token")
        self._session = self._session or aiohttp.ClientSession(
            timeout=_TIMEOUT, cookie_jar=aiohttp.DummyCookieJar(), connector=aiohttp.TCPConnector(limit=0)
        )
        headers = [(name, value) for name, value in request.headers.items() if name.lower() not in _DROPPED_HEADERS]
        try:
            async with self._session.request(
                live.method,
                URL(live.url, encoded=True),
                headers=[*headers, ("accept-encoding", "identity")],
                skip_auto_headers=("content-type", "user-agent", "accept"),
                data=live.request_body or None,
                allow_redirects=False,
                proxy=self._proxy,
            ) as source:
                return await self._forward_response(request, source, live, checker)
        except (aiohttp.ClientError, OSError) as error:
            # The error's message can quote the request's headers.
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise _RelayError(f"the upstream did not respond ({cause})", can_retry=True) from None

    async def _forward_response(
        self, request: web.Request, source: aiohttp.ClientResponse, live: Interaction, checker: RecordingChecker
    ) -> web.StreamResponse:
        """Record the exchange before the client has all of `source`, and so before the client's next request."""
        if 300 <= source.status < 400 and "location" in source.headers:
            # The client would follow the redirect, and send its key there.
            raise _RelayError(f"the upstream redirects ({source.status}). Use the redirect's target as the upstream")
        exchange = replace(live, status=source.status, reason=source.reason, chunks=[])
        exchange.response_headers = group_headers(source.headers.items(), _DROPPED_HEADERS)
        headers = [pair for pair in source.headers.items() if pair[0].lower() not in (*_DROPPED_HEADERS, MOCK_HEADER)]
        headers.append((MOCK_HEADER, "record"))
        if "stream" not in source.content_type:
            exchange.chunks.append(await source.read())
            self._record_exchange(exchange, checker)
            return web.Response(status=source.status, headers=headers, body=exchange.chunks[0])
        stream, tail, is_recorded = web.StreamResponse(status=source.status, headers=headers), b"", False
        is_connected = await _write_chunk(request, stream, b"")
        try:
            # The stream is read to its end even if the client disconnects, since a replay needs all of it.
            async for chunk, _ in source.content.iter_chunks():
                if chunk and not is_recorded:
                    exchange.chunks.append(chunk)
                    tail = (tail + chunk)[-400:]
                    if is_recorded := bool(_LAST_EVENT.search(tail)):
                        self._record_exchange(exchange, checker)
                is_connected = is_connected and await _write_chunk(request, stream, chunk)
        except aiohttp.ClientError, OSError:
            if not is_recorded:
                raise _RelayError("the upstream's stream was truncated", stream=stream) from None
        if not is_recorded:
            self._record_exchange(exchange, checker)
        return stream

    def _record_exchange(self, exchange: Interaction, checker: RecordingChecker) -> None:
        try:
            redacted = self.recorder.redact_interaction(exchange)
            checker.check_interaction(redacted)
            self.recorder.add_interaction(redacted)
        except CassetteError as error:
            # The reply has been paid for, so the client still gets it.
            self.recorder.add_failure(replace(exchange, method="", request_body=None), str(error).rstrip("."))
        self._on_recorded(checker.workspace)


async def _write_chunk(request: web.Request, stream: web.StreamResponse, chunk: bytes) -> bool:
    """Send the headers if necessary, and then `chunk`. Return False if the client has disconnected."""
    try:
        await stream.prepare(request)
        if chunk:
            await stream.write(chunk)
    except ConnectionError:
        return False
    return True
