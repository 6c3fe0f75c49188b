"""The live log of a server: one line per request, and each finding when it first occurs."""

import time
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from functools import lru_cache, partial
from urllib.parse import urlencode

from aiohttp import web
from cachetools import FIFOCache
from msgspec import Struct

from thinkcheck.cli.output.printer import BackgroundPrinter
from thinkcheck.cli.output.summary import style_text
from thinkcheck.common.text import escape_text, format_count, truncate_text
from thinkcheck.findings.records import Exchange
from thinkcheck.findings.suppression import SuppressionFilter
from thinkcheck.findings.verdict import group_findings
from thinkcheck.mockserver.http.context import get_workspace_name
from thinkcheck.mockserver.http.transport import Handler
from thinkcheck.pipeline.journal import JournalRecord
from thinkcheck.wire.errors import ApiError

_MAX_PRINTED_KEYS = 10_000
_PROVISIONAL_NOTICE = "  If this was an auxiliary request that is not continued, the report lists it as a note."


class _LogEntry(Struct):
    """The fields of one log line. It references no request body, since it may wait in the printer's queue."""

    workspace: str
    time: float
    number: int
    conversation: int
    status: int | None
    model: str | None
    is_streamed: bool
    route: str
    thinking_count: int
    error_message: str
    injected_fault: str
    # None unless it has observations.
    exchange: Exchange | None


class RequestLogger:
    """A `RequestListener` that copies fields on the server's thread, and formats them on the printer's thread."""

    def __init__(self, printer: BackgroundPrinter, allow: Collection[str]) -> None:
        self._printer, self._allow = printer, allow
        self.base_url = ""
        # Each request runs in its own context.
        self._is_request_logged = ContextVar("is_request_logged", default=False)
        # The workspace, kind, cause and conversation of each finding that has been printed in full.
        self._printed_keys: FIFOCache[tuple[str, str, str, int], None] = FIFOCache(_MAX_PRINTED_KEYS)
        # Successive lines repeat these parts, and escaping and styling them is slow.
        self._format_prefix, self._format_request = lru_cache(_format_prefix), lru_cache(_format_request)

    def on_request(self, name: str, record: JournalRecord) -> None:
        self._is_request_logged.set(True)
        exchange, response = record.exchange, record.bodies and record.bodies.response
        entry = _LogEntry(
            name,
            record.time,
            exchange.number,
            exchange.known_conversation,
            record.status,
            record.model,
            exchange.streamed,
            record.route,
            record.snapshot.state.thinking_count if record.snapshot else 0,
            response.source.message if response and isinstance(response.source, ApiError) else "",
            exchange.injected_fault,
            exchange if exchange.observations else None,
        )
        redact_text = record.secret_filter.redact_text
        self._printer.offer_line(lambda: redact_text(self._format_entry(entry)))

    def on_reset(self, name: str) -> None:
        self._printer.offer_line(partial(self._handle_reset, name, time.time()))

    def wrap_handler(self, handler: Handler) -> Handler:
        """Return a handler that logs the requests that reach no workspace, such as those to a wrong base URL."""

        async def log_other_request(request: web.Request) -> web.StreamResponse:
            try:
                response = await handler(request)
            except web.HTTPException as error:
                self._log_route(request, error)
                raise
            self._log_route(request, response)
            return response

        return log_other_request

    def _log_route(self, request: web.Request, response: web.StreamResponse) -> None:
        """Log the method and path of `request`, unless it is already logged. The query may contain a key."""
        if not self._is_request_logged.get() and "/_thinkcheck" not in request.path:
            route = escape_text(truncate_text(f"{request.method} {request.rel_url.raw_path}", 200))
            prefix = _format_prefix(get_workspace_name(request), time.time())
            line = f"{prefix}      {_format_status(response.status)}  {route}"
            self._printer.offer_line(lambda: line)

    def _handle_reset(self, workspace: str, timestamp: float) -> str:
        """Clear the printed findings of `workspace`, and return the log line of its reset."""
        for key in [key for key in self._printed_keys if key[0] == workspace]:
            del self._printed_keys[key]
        return f"{_format_prefix(workspace, timestamp)}reset"

    def _format_entry(self, entry: _LogEntry) -> str:
        outcomes: list[str] = []
        new_findings: set[tuple[str, str]] = set()
        for observation in entry.exchange.observations if entry.exchange else ():
            kind, causes = observation.kind, [evidence.cause.name for evidence in observation.evidence]
            cause = next((cause for cause in causes if cause not in self._allow), None)
            if cause is None or kind in self._allow:
                outcomes.append(f"allowed: {kind} {causes[0]}")
                continue
            outcomes.append(style_text(f"{kind} {cause}", fg="red", bold=True))
            if (key := (entry.workspace, kind, cause, entry.conversation)) not in self._printed_keys:
                self._printed_keys[key] = None
                new_findings.add((kind, cause))
        details = self._format_findings(entry, entry.exchange, new_findings) if entry.exchange and new_findings else ()
        if entry.injected_fault:
            outcomes.append(style_text(f"the mock {entry.injected_fault}", fg="yellow"))
        outcome = ", ".join(outcomes)
        if not outcome and entry.error_message:
            outcome = escape_text(truncate_text(entry.error_message, 200))
        if not outcome and entry.thinking_count:
            outcome = f"{format_count(entry.thinking_count, 'thinking block')} resent"
        prefix = self._format_prefix(entry.workspace, int(entry.time))
        request = self._format_request(entry.status, entry.model, entry.is_streamed, entry.route)
        return "\n".join([f"{prefix}#{entry.number:<4} {request}{outcome and '  '}{outcome}", *details])

    def _format_findings(self, entry: _LogEntry, exchange: Exchange, keys: set[tuple[str, str]]) -> Iterator[str]:
        """Yield the findings whose kind and cause are in `keys`. Only `exchange` is read, so the cost is constant."""
        provisional_kinds = {observation.kind for observation in exchange.observations if observation.affected_replies}
        # Request numbers restart after a reset, so the address also has the request's time, in milliseconds.
        address = {"in": entry.workspace, "conversation": entry.conversation, "request": entry.number}
        for finding in group_findings([exchange], self._allow, SuppressionFilter([exchange], ())).failing:
            if (finding.kind, finding.cause) in keys:
                heading, *lines = str(finding).split("\n")
                if finding.kind in provisional_kinds:
                    lines.append(_PROVISIONAL_NOTICE)
                fragment = urlencode(address | {"finding": finding.cause, "time": int(entry.time * 1000)})
                lines.append(f"  Inspect: {self.base_url}/_thinkcheck/#{fragment}")
                yield "\n".join(["", style_text(heading, fg="red", bold=True), *lines, ""])


def _format_prefix(workspace: str, timestamp: float) -> str:
    clock = style_text(time.strftime("%H:%M:%S", time.localtime(timestamp)), dim=True)
    return f"{clock}  /w/{escape_text(workspace)}  " if workspace else f"{clock}  "


def _format_request(status: int | None, model: str | None, is_streamed: bool, route: str) -> str:
    labels = [model] if model else []
    if is_streamed:
        labels.append("streamed")
    if route != "/v1/messages":
        labels.append(route)
    return "  ".join(filter(None, [_format_status(status), escape_text(" ".join(map(truncate_text, labels)))]))


def _format_status(status: int | None) -> str:
    return style_text(str(status or "---"), fg="green" if status == 200 else "yellow")
