"""Hold a response at an exact event while an interrupt runs.

That the mock has written an event does not mean that the client has processed it. A client reads from its socket again
only after it has processed what it read before. The mock therefore sends `ping` events, one at a time, and waits until
each has left the client's socket. The same handshake later shows whether the client read the rest of the reply.
"""

import asyncio
import selectors
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

from aiohttp import web

from thinkcheck.findings.records import IssuedReply
from thinkcheck.mockserver.http.transport import Handler
from thinkcheck.pipeline.journal import JournalRecord
from thinkcheck.strategies.generators.lifecycles import InterruptStep
from thinkcheck.wire.sse import encode_event

_PING = encode_event({"type": "ping"}, 0)
# An asyncio transport can read twice before the task that waits for it resumes.
_PING_COUNT = 3
_POLL_SECONDS = 0.001
# The time that a client gets for each read if its socket is not a Python object of this process.
_UNOBSERVED_READ_SECONDS = 0.01
# The interval of `ping` events during an interrupt that has not returned.
_KEEPALIVE_SECONDS = 0.02


@dataclass
class Turn:
    """The replies to one prompt."""

    # The interrupts that have not started.
    pending: list[InterruptStep]
    # Starts an interrupt in another thread, and returns an awaitable for its end.
    start_interrupt: Callable[[InterruptStep], Awaitable[None]]
    # The number of events in each reply so far.
    event_counts: list[int] = field(default_factory=list)
    has_been_interrupted: bool = False
    is_over: bool = False


class ResponseInterrupter:
    """A middleware and request listener that runs the interrupts of `turn` at their positions."""

    def __init__(self) -> None:
        self.turn: Turn | None = None
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._record: JournalRecord | None = None

    @contextmanager
    def track_sockets(self) -> Iterator[None]:
        """Collect the sockets that this process creates, among which is the client's end of each connection."""
        initialize = socket.socket.__init__

        def initialize_and_track(instance: socket.socket, *arguments: Any, **keywords: Any) -> None:
            initialize(instance, *arguments, **keywords)
            self._sockets.add(instance)

        with patch.object(socket.socket, "__init__", initialize_and_track):
            yield

    def on_request(self, name: str, record: JournalRecord) -> None:
        self._record = record

    def on_reset(self, name: str) -> None:
        self._record = None

    def wrap_handler(self, handler: Handler) -> Handler:
        return partial(self._handle_request, handler)

    async def _handle_request(self, handler: Handler, request: web.Request) -> web.StreamResponse:
        turn, response = self.turn, await handler(request)
        record, self._record = self._record, None
        # A response that is not a `web.Response` has a fault, and was already sent.
        if not (turn and record and (reply := record.exchange.reply) and isinstance(response, web.Response)):
            return response
        assert isinstance(response.body, bytes)
        is_event_stream = response.content_type == "text/event-stream"
        events = [event + b"\n\n" for event in response.body.split(b"\n\n")[:-1]] if is_event_stream else []
        index = len(turn.event_counts)
        turn.event_counts.append(len(events))
        # An interrupt that an earlier reply could not run precedes this one.
        positions = [
            (min(step.after_events, len(events)) if step.reply == index else 0, step)
            for step in turn.pending
            if step.reply <= index
        ]
        # A client may act on an interrupt only in a later reply, so the delivery of those is tracked too.
        if not positions and not turn.has_been_interrupted:
            return response
        reply.was_stopped = reply.is_interrupted = record.exchange.streamed
        if not is_event_stream:
            for _, step in positions:
                await _run_interrupt(turn, step)
            return response
        stream = _HeldStream(request, response, turn, self._find_client_socket(request))
        with suppress(ConnectionError):
            await stream.send_events(events, sorted(positions, key=lambda pair: pair[0]), reply)
            return stream.response
        if request.transport:
            request.transport.close()
        return stream.response

    def _find_client_socket(self, request: web.Request) -> socket.socket | None:
        addresses = request.get_extra_info("peername"), request.get_extra_info("sockname")
        for candidate in self._sockets.copy():
            with suppress(OSError):
                if (candidate.getsockname(), candidate.getpeername()) == addresses:
                    return candidate
        return None


async def _run_interrupt(turn: Turn, step: InterruptStep) -> None:
    if step in turn.pending and not turn.is_over:
        turn.pending.remove(step)
        turn.has_been_interrupted = True
        await turn.start_interrupt(step)


class _HeldStream:
    """One streamed response. Its methods raise `ConnectionError` once the client has disconnected or ended its turn."""

    def __init__(self, request: web.Request, original: web.Response, turn: Turn, client: socket.socket | None) -> None:
        self.response = web.StreamResponse(status=original.status, headers=original.headers)
        self._request, self._turn, self._client = request, turn, client

    async def send_events(
        self, events: list[bytes], positions: Sequence[tuple[int, InterruptStep]], reply: IssuedReply
    ) -> None:
        """Send `events`, run each interrupt at its position, and record in `reply` if the client read all of it."""
        sent_count = 0
        for position, step in positions:
            if position > sent_count:
                await self._deliver_events(events[sent_count:position])
                sent_count = position
            if sent_count:
                await self._run_with_pings(step)
            else:
                await _run_interrupt(self._turn, step)
        # A client may disconnect as soon as it has `message_stop`.
        end = max(len(events) - 1, sent_count + 1)
        await self._deliver_events(events[sent_count:end])
        reply.is_interrupted = False
        await self.response.write_eof(b"".join(events[end:]))

    async def _run_with_pings(self, step: InterruptStep) -> None:
        """Run an interrupt, which may wait for the client's current read, as closing a buffered response does."""
        task = asyncio.create_task(_run_interrupt(self._turn, step))
        while not task.done():
            await asyncio.wait([task], timeout=_KEEPALIVE_SECONDS)
            # The last ping follows the interrupt, for a client that polls a flag at every event.
            with suppress(ConnectionError):
                await self._write_data(_PING)
        task.result()

    async def _deliver_events(self, events: list[bytes]) -> None:
        """Send `events`, and return when the client has processed them."""
        for data in (b"".join(events), *[_PING] * _PING_COUNT):
            await self._write_data(data)
            await asyncio.sleep(_POLL_SECONDS if self._client else _UNOBSERVED_READ_SECONDS)
            while self._has_unread_data():
                await asyncio.sleep(_POLL_SECONDS)

    async def _write_data(self, data: bytes) -> None:
        self._get_transport()
        await self.response.prepare(self._request)
        await self.response.write(data)

    def _get_transport(self) -> asyncio.Transport:
        transport = self._request.transport
        if transport is None or self._turn.is_over or (self._client and self._client.fileno() < 0):
            raise ConnectionResetError
        return transport

    def _has_unread_data(self) -> bool:
        if self._get_transport().get_write_buffer_size():
            return True
        if self._client is None:
            return False
        try:
            with selectors.DefaultSelector() as selector:
                selector.register(self._client, selectors.EVENT_READ)
                has_data = bool(selector.select(0))
        except OSError, ValueError:  # The client's thread has closed the socket.
            raise ConnectionResetError from None
        return has_data or self._client.fileno() < 0
