"""The latest requests of a workspace, with their results, and without their credentials."""

import time
from collections import deque
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from thinkcheck.binding.check import BlockMismatch
from thinkcheck.binding.history import Snapshot
from thinkcheck.common.secrets import DISPLAY_PLACEHOLDER, SecretFilter, redact_request_fields, redact_value
from thinkcheck.findings.records import Exchange
from thinkcheck.pipeline.analysis import RequestAnalysis
from thinkcheck.pipeline.interfaces import Headers, HttpResponse
from thinkcheck.wire.request import Request

MAX_BODIES = 1000
MAX_RECORDS = 5000
# In bytes, for the bodies and again for the records.
MEMORY_BUDGET = 16 << 20

# Estimates of the memory that Python needs besides the text itself.
_BYTES_PER_RECORD, _BYTES_PER_MISMATCH = 2048, 200


class RecordBodies(Struct):
    headers: Headers
    body: bytes
    # None if the body could not be parsed.
    request: Request | None
    response: HttpResponse | None


class JournalRecord(Struct, eq=False):
    """One request. Records share their messages, so 500 turns need little more memory than the last one."""

    exchange: Exchange
    time: float
    platform: str
    route: str
    model: str | None
    status: int | None
    snapshot: Snapshot | None
    # None if the request never reached the prefix check.
    mismatches: Sequence[BlockMismatch] | None
    # None once the journal has dropped them.
    bodies: RecordBodies | None
    # Redacts the keys that this server has received.
    secret_filter: SecretFilter
    bodies_size: int
    record_size: int


class Journal:
    """Evicts the oldest bodies first, and their records later. The workspace's lock guards it."""

    def __init__(self) -> None:
        self.records: deque[JournalRecord] = deque()
        self.request_count = 0
        # The number of most recent records that still have their bodies.
        self._bodies_count = 0
        self._bodies_size = self._records_size = 0

    @property
    def evicted_count(self) -> int:
        return self.request_count - len(self.records)

    @property
    def size_bytes(self) -> int:
        return self._bodies_size + self._records_size

    def add_record(
        self, analysis: RequestAnalysis, response: HttpResponse | None, secret_filter: SecretFilter, *, is_stored: bool
    ) -> JournalRecord:
        """Return the redacted record of `analysis` and its `response`, which is kept only if `is_stored`."""
        source, request, history = analysis.source, analysis.request, analysis.history
        headers = secret_filter.redact_headers(source.headers)
        body = source.original_body or (source.body if isinstance(source.body, bytes) else b"")
        # Searching 2 MB takes time, so only a body that has a secret field, or could not be parsed, is searched.
        if request is None or request.body.mcp_servers or request.body.fallback_credit_token:
            body, request = redact_request_fields(body), request and _redact_request(request)
        mismatches = analysis.prefix_result.mismatches if analysis.prefix_result else None
        record = JournalRecord(
            analysis.exchange,
            time.time(),
            source.adapter.name,
            source.route.partition("?")[0],
            request.body.model if request else None,
            response.status if response else None,
            history.snapshot if history else None,
            mismatches,
            RecordBodies(headers, body, request, response),
            secret_filter,
            _BYTES_PER_RECORD + len(body) + (sum([len(chunk) for _, chunk in response.chunks]) if response else 0),
            _BYTES_PER_RECORD + analysis.new_byte_count // 2 + _BYTES_PER_MISMATCH * len(mismatches or ()),
        )
        self.request_count += 1
        if is_stored:
            self.records.append(record)
            self._bodies_count += 1
            self._bodies_size += record.bodies_size
            self._records_size += record.record_size
            self._trim_records()
        return record

    def clear(self, *, bodies_only: bool) -> None:
        while self._bodies_count:
            self._drop_oldest_bodies()
        if not bodies_only:
            self.records.clear()
            self._records_size = 0

    def _trim_records(self) -> None:
        """Evict bodies and records beyond the limits. The newest request is retained, whatever its size."""
        records = self.records
        while self._bodies_count > 1 and (self._bodies_count > MAX_BODIES or self._bodies_size > MEMORY_BUDGET):
            self._drop_oldest_bodies()
        while len(records) > 1 and (len(records) > MAX_RECORDS or self._records_size > MEMORY_BUDGET):
            if self._bodies_count == len(records):
                self._drop_oldest_bodies()
            self._records_size -= records.popleft().record_size

    def _drop_oldest_bodies(self) -> None:
        record = self.records[-self._bodies_count]
        self._bodies_count -= 1
        self._bodies_size -= record.bodies_size
        record.bodies = None


def _redact_request(request: Request) -> Request:
    body = request.body
    # A raw part refers to the whole buffer that it came from, tokens included, until it is copied.
    redacted = replace(
        body,
        messages=[message.copy() for message in body.messages],
        system=body.system.copy(),
        tools=body.tools.copy(),
        mcp_servers=redact_value(body.mcp_servers),
        fallback_credit_token=body.fallback_credit_token and DISPLAY_PLACEHOLDER,
    )
    return replace(request, body=redacted)
