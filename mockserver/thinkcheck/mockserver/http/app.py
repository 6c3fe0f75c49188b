"""The route table, and the server that listens on a thread.

It uses aiohttp's low-level server: building a `web.Application` would be most of the time that a test's server takes
to start.
"""

import asyncio
import logging
import re
import socket
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiohttp import HttpVersion11, web
from aiohttp.http_exceptions import HttpProcessingError

from thinkcheck.common.secrets import redact_text
from thinkcheck.mockserver.environment import TOKEN_PATH
from thinkcheck.mockserver.http import messages
from thinkcheck.mockserver.http.access import require_control_token, require_trusted_host
from thinkcheck.mockserver.http.context import ServerContext, get_target, set_target
from thinkcheck.mockserver.http.control import CONTROL_PATH, handle_control
from thinkcheck.mockserver.http.resources import RESOURCE_PATH, handle_resource
from thinkcheck.mockserver.http.transport import Handler, reject_foreign_origin
from thinkcheck.wire.request import MAX_BODY_BYTES

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

# A local client reaches a server on all interfaces through loopback.
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_MALFORMED_HTTP_HINT = "A common cause is a header value, such as a key from a CRLF file, that ends in a line break."


_handle_messages = reject_foreign_origin(messages.handle_messages)
_handle_unknown_route = require_trusted_host(messages.handle_unknown_route)
# The patterns match a path without its workspace's prefix.
_ROUTES = (
    (RESOURCE_PATH, reject_foreign_origin(handle_resource)),
    (messages.PLATFORM_PATH, _handle_messages),
    (re.compile(TOKEN_PATH), reject_foreign_origin(messages.handle_token)),
    (CONTROL_PATH, require_trusted_host(require_control_token(handle_control))),
)


def route_request(request: web.Request) -> Awaitable[web.StreamResponse]:
    path = get_target(request).path
    if path in messages.MESSAGES_PATHS and request.method == "POST":
        return _handle_messages(request)
    return next((handler for pattern, handler in _ROUTES if pattern.fullmatch(path)), _handle_unknown_route)(request)


class _RedactingLogger(logging.LoggerAdapter[logging.Logger]):
    """aiohttp's error log without credentials. Its parser errors quote the offending header, value included."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if not self.isEnabledFor(level):
            return
        message = str(msg) % args if args else str(msg)
        exc_info = kwargs.pop("exc_info", None)
        error = exc_info if isinstance(exc_info, BaseException) else sys.exception() if exc_info else None
        # The body reader wraps the parser's error.
        if isinstance(error, HttpProcessingError | web.RequestPayloadError):
            message = f"thinkcheck: {message}: malformed HTTP ({type(error).__name__}). {_MALFORMED_HTTP_HINT}"
        elif error:
            message += "\n" + "".join(traceback.format_exception(error))
        self.logger.log(level, "%s", redact_text(message), **kwargs)


class Listener:
    """Serves `handler` on a thread with its own event loop, so that both sync and async callers can use it."""

    def __init__(
        self, context: ServerContext, handler: Handler, on_close: Callable[[], Awaitable[None]], host: str, port: int
    ) -> None:
        self._context, self._handler, self._on_close = context, handler, on_close
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        is_dual_stack = host == "::" and socket.has_dualstack_ipv6()
        server_socket = socket.create_server((host, port), family=family, backlog=1024, dualstack_ipv6=is_dual_stack)
        url_host = _LOOPBACK_BY_WILDCARD.get(host, host)
        self.url = f"http://{f'[{url_host}]' if ':' in host else url_host}:{server_socket.getsockname()[1]}"
        self._loop = new_event_loop()
        self._closing = asyncio.Event()
        run_server = partial(asyncio.run, self._serve_until_closed(server_socket), loop_factory=lambda: self._loop)
        self._thread = threading.Thread(target=run_server, name="thinkcheck", daemon=True)
        # The socket already queues connections, so there is no need to wait for the thread.
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    async def _serve_until_closed(self, server_socket: socket.socket) -> None:
        server = web.Server(
            self._handle_request,
            request_factory=partial(web.Request, loop=self._loop, client_max_size=MAX_BODY_BYTES),
            logger=_RedactingLogger(logging.getLogger("aiohttp.server")),
            access_log=None,
        )
        runner = web.ServerRunner(server, shutdown_timeout=0.05)
        await runner.setup()
        try:
            await web.SockSite(runner, server_socket, backlog=1024).start()
            await self._closing.wait()
        finally:
            await runner.cleanup()
            await self._on_close()

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        assert isinstance(request, web.Request)
        set_target(request, self._context)
        # curl waits a second for this before it sends a large body.
        if request.headers.get("expect", "").lower() == "100-continue" and request.version == HttpVersion11:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        return await self._handler(request)
