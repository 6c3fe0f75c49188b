"""The public form of the journal, for Python and HTTP. Entries are built on demand."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct

from thinkcheck.common.secrets import redact_text, redact_value
from thinkcheck.pipeline.interfaces import HttpResponse
from thinkcheck.pipeline.journal import JournalRecord
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.wire import sse

type _Redactor = Callable[[str], str]

JOURNAL_LIMIT = 100
_MAX_PAGE_BYTES = 16 << 20


class Payload(Struct, frozen=True):
    """A request or a response. Header names are in lower case, and credentials read `[credential]`."""

    headers: dict[str, str]
    # The JSON value, or the text if it is not JSON. For a stream, the message accumulated from its events.
    body: Any
    # The events of a stream. They are omitted if a credential spans several of them.
    events: list[Any] | None = None


class JournalEntry(Struct, frozen=True, kw_only=True):
    """One request. `request` and `response` are null once the journal has evicted them."""

    # As in a finding's `request`.
    number: int
    time: datetime
    conversation: int | None
    platform: str
    route: str
    model: str | None
    streamed: bool
    status: int | None
    request: Payload | None
    response: Payload | None


class JournalPage(Struct, frozen=True):
    """Consecutive requests, oldest first. `forgotten` counts the requests that the journal has evicted."""

    requests: int
    forgotten: int
    entries: list[JournalEntry]
    # Whether more entries follow the last of these.
    has_more: bool


def get_journal_records(workspace: Workspace) -> list[JournalRecord]:
    with workspace.lock:
        return list(workspace.journal.records)


def read_journal_page(workspace: Workspace, after: int, limit: int) -> JournalPage:
    """Return at most `limit` entries, for the requests whose number exceeds `after`."""
    with workspace.lock:
        journal, records = workspace.journal, get_journal_records(workspace)
        request_count, evicted_count = journal.request_count, journal.evicted_count
    later_records = [record for record in records if record.exchange.number > after]
    entries: list[JournalEntry] = []
    size = 0
    for record in later_records[:limit]:
        if size > _MAX_PAGE_BYTES:
            break
        size += record.bodies_size if record.bodies else 0
        entries.append(build_journal_entry(record))
    return JournalPage(request_count, evicted_count, entries, len(entries) < len(later_records))


def build_journal_entry(record: JournalRecord) -> JournalEntry:
    """Return the public form of `record`, with every credential redacted."""

    def redact_string(text: str) -> str:
        # aiohttp decodes bytes that are not UTF-8 as lone surrogates, which JSON cannot represent.
        return redact_text(record.secret_filter.redact_text(text.encode(errors="replace").decode()))

    bodies, request, response = record.bodies, None, None
    if bodies:
        request = Payload(_merge_headers(bodies.headers, redact_string), _decode_body(bodies.body, redact_string))
    if bodies and bodies.response:
        headers = _merge_headers(record.secret_filter.redact_headers(bodies.response.headers.items()), redact_string)
        response = _build_response_payload(bodies.response, headers, redact_string)
    return JournalEntry(
        number=record.exchange.number,
        time=datetime.fromtimestamp(record.time, UTC),
        conversation=record.exchange.known_conversation or None,
        platform=record.platform,
        route=redact_string(record.route),
        model=record.model and redact_string(record.model),
        streamed=record.exchange.streamed,
        status=record.status,
        request=request,
        response=response,
    )


def _build_response_payload(response: HttpResponse, headers: dict[str, str], redact_string: _Redactor) -> Payload:
    if "event" not in headers.get("content-type", ""):
        return Payload(headers, _decode_body(response.body, redact_string))
    if isinstance(response.source, dict) and "text/" not in headers["content-type"]:
        return Payload(headers, redact_value(response.source, redact_string))  # Recorded AWS event stream frames.
    try:
        events = response.source if isinstance(response.source, list) else sse.decode_events(response.body)
        message = sse.accumulate_events(events)
        redacted = redact_value(message, redact_string)
    except ValueError, RecursionError:
        return Payload(headers, _decode_body(response.body, redact_string))
    return Payload(headers, redacted, redact_value(events, redact_string) if redacted == message else None)


def _merge_headers(pairs: Iterable[tuple[str, str]], redact_string: _Redactor) -> dict[str, str]:
    merged: dict[str, str] = {}
    for name, value in pairs:
        name, value = redact_string(name).lower(), redact_string(value)
        merged[name] = f"{merged[name]}, {value}" if name in merged else value
    return merged


def _decode_body(data: bytes, redact_string: _Redactor) -> Any:
    try:
        return redact_value(msgspec.json.decode(data), redact_string)
    except msgspec.MsgspecError, ValueError, RecursionError:
        return redact_string(data.decode(errors="replace"))
