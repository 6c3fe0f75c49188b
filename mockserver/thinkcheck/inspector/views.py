"""The page's data: the conversations of a workspace, the grid of a conversation, and the text of a request."""

from collections import defaultdict
from collections.abc import Callable
from typing import Literal, NamedTuple

from msgspec import Raw, Struct
from msgspec.structs import replace

from thinkcheck.common.text import truncate_text
from thinkcheck.findings import Finding, Report
from thinkcheck.findings.coverage import Gaps, NotExercised, find_called_tools, find_gaps, merge_gaps
from thinkcheck.findings.verdict import explain_conversation
from thinkcheck.inspector.excerpts import format_json, format_label
from thinkcheck.inspector.grid import Column, Grid
from thinkcheck.pipeline.journal import JournalRecord
from thinkcheck.pipeline.journal_entries import Payload, build_journal_entry, get_journal_records
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.wire.codec import encode_json

_MAX_CONVERSATIONS, _MAX_FINDINGS, _MAX_COLUMNS = 100, 50, 2000
_MAX_RAW_LENGTH = 200_000

Category = Literal["failing", "allowed", "note"]


class FindingEntry(NamedTuple):
    category: Category
    finding: Finding
    # The conversation whose grid shows it, and the time of its request; 0 if the journal has no such request.
    conversation: int | None
    time: float
    explain_command: str


class ConversationSummary(Struct):
    conversation: int
    title: str
    verdict: str
    # Why the verdict is `inconclusive`.
    reason: str | None
    causes: list[str]
    request_count: int
    blocks_checked: int
    # The times of its first request, its latest, and its latest failing one; 0 if the journal has no such request.
    start_time: float
    time: float
    failure_time: float


class CommandRun(Struct, frozen=True):
    """The run of the command under test that produced a result. No field may contain a credential."""

    command: str = ""
    # The command line that repeats this result alone.
    rerun: str = ""
    # Why the command failed, and the end of its output.
    failure: str = ""
    output: str = ""


class Section(Struct):
    """A workspace, or one result of a command."""

    name: str
    status: str
    coverage: str
    reason: str | None
    conversations: list[ConversationSummary]
    findings: list[FindingEntry]
    omitted_conversation_count: int
    omitted_finding_count: int
    evicted_request_count: int
    not_exercised: list[NotExercised]
    run: CommandRun | None = None
    # In a saved page, the name of the section that has the same requests, and stores their grids and raw text.
    owner: str | None = None


class ConversationDetail(Struct):
    # None if there is no such conversation.
    summary: ConversationSummary | None
    rows: list[Raw | None]
    order: list[int]
    columns: list[Column]
    findings: list[FindingEntry]
    # For each request number, the indexes in `findings` that apply to it.
    finding_indexes: dict[int, list[int]]
    evicted_request_count: int
    not_exercised: list[NotExercised]


class RawExchange(Struct):
    time: float
    route: str
    request: str
    response: str


class ReportView:
    """A report, with the records that the journal of its `workspace` has at construction."""

    def __init__(self, report: Report, workspace: Workspace | None) -> None:
        self.report, self._workspace = report, workspace
        self._evicted_count = workspace.journal.evicted_count if workspace else 0
        records = get_journal_records(workspace) if workspace else []
        self.records = {record.exchange.number: record for record in records}
        self._records_by_conversation: defaultdict[int, list[JournalRecord]] = defaultdict(list)
        for record in records:
            self._records_by_conversation[record.exchange.known_conversation].append(record)
        self._findings = [
            *(self._build_entry("failing", finding) for finding in report.findings),
            *(self._build_entry("allowed", finding) for finding in report.allowed),
            *(self._build_entry("note", finding) for finding in report.notes),
        ]
        self._findings_by_conversation: defaultdict[int | None, list[FindingEntry]] = defaultdict(list)
        for entry in self._findings:
            self._findings_by_conversation[entry.conversation].append(entry)
        self._coverage = {coverage.conversation: coverage for coverage in report.conversations}

    def _build_entry(self, category: Category, finding: Finding) -> FindingEntry:
        record = self.records.get(finding.request)
        conversation, time = (record.exchange.known_conversation, record.time) if record else (finding.conversation, 0)
        return FindingEntry(category, finding, conversation, time, finding.explain_command)

    def build_section(self, name: str, status: str | None = None, reason: str | None = None) -> Section:
        """List the broken conversations first, and then the most recent. `status` and `reason` override the report."""
        groups = self._findings_by_conversation.items()
        broken = {number for number, entries in groups if number is not None and entries[0].category == "failing"}
        numbers = list({*self._records_by_conversation, *broken})
        numbers.sort(key=lambda number: (number in broken, self._get_latest_time(number), number), reverse=True)
        listed_numbers = numbers[:_MAX_CONVERSATIONS]
        if numbers and (latest := max(numbers, key=self._get_latest_time)) not in listed_numbers:
            listed_numbers.append(latest)
        return Section(
            name,
            status or self.report.status,
            self.report.coverage,
            reason or self.report.reason,
            [self._summarize_conversation(number) for number in listed_numbers],
            self._findings[:_MAX_FINDINGS],
            len({*numbers, *self._coverage}) - len(listed_numbers),
            max(0, len(self._findings) - _MAX_FINDINGS),
            self._evicted_count,
            _redact_gaps(self.report.not_exercised),
        )

    def _get_latest_time(self, conversation: int) -> float:
        records = self._records_by_conversation.get(conversation)
        return records[-1].time if records else 0

    def _summarize_conversation(self, number: int) -> ConversationSummary:
        records, coverage = self._records_by_conversation.get(number, []), self._coverage.get(number)
        entries = self._findings_by_conversation.get(number, ())
        blocks_checked = coverage.blocks_checked if coverage else 0
        failures = [entry for entry in entries if entry.category == "failing"]
        failure_times = (record.time for record in reversed(records) if _get_finding_indexes(record, failures))
        reason = None if failures else self._explain_conversation(records, blocks_checked)
        return ConversationSummary(
            number,
            _get_title(records[0]) if records and number else "",
            "broken" if failures else "inconclusive" if reason else "intact",
            reason,
            list(dict.fromkeys(f"{entry.finding.kind} {entry.finding.cause}" for entry in failures)),
            max(len(records), coverage.requests if coverage else 0),
            blocks_checked,
            records[0].time if records else 0,
            self._get_latest_time(number),
            next(failure_times, 0) if failures else 0,
        )

    def _explain_conversation(self, records: list[JournalRecord], blocks_checked: int) -> str | None:
        """Return the reason why the conversation of `records`, which has no failing finding, is not intact."""
        assert self._workspace
        with self._workspace.lock:
            exchanges, allow = [record.exchange for record in records], self._workspace.options.allow
            reason = explain_conversation(self._workspace.ledger, exchanges, allow, blocks_checked)
        return reason and self._workspace.secret_filter.redact_text(reason)

    def build_conversation(self, number: int, grid: Grid | None = None) -> tuple[ConversationDetail, Grid]:
        """Return conversation `number` and its grid. An earlier `grid` is extended, unless much of it was evicted."""
        records = self._records_by_conversation.get(number, [])[-_MAX_COLUMNS:]
        requests = [record.exchange.number for record in records]
        retained = (
            [column.request for column in grid.columns if column.request >= requests[0]] if grid and records else []
        )
        if grid is None or retained != requests[: len(retained)] or len(grid.columns) > len(retained) * 1.25:
            grid, retained = Grid(), []
        for record in records[len(retained) :]:
            grid.add_column(record)
        findings = self._findings_by_conversation.get(number, [])[:_MAX_FINDINGS]
        indexes = {record.exchange.number: _get_finding_indexes(record, findings) for record in records}
        coverage, table = self._coverage.get(number), grid.table
        evicted_count = max(0, coverage.requests - len(grid.columns)) if coverage else 0
        summary = (
            self._summarize_conversation(number)
            if records or any(entry.category == "failing" for entry in findings)
            else None
        )
        # An evicted request may have exercised anything.
        gaps = [] if evicted_count else _find_conversation_gaps(records)
        rows, order = table.encoded, table.order
        return ConversationDetail(summary, rows, order, grid.columns, findings, indexes, evicted_count, gaps), grid

    def build_raw_exchange(self, number: int) -> RawExchange | None:
        """Return request `number` and its response as text, or None if the journal has evicted them."""
        entry = build_journal_entry(self.records[number]) if number in self.records else None
        if entry is None or entry.request is None:
            return None
        response = _format_payload(entry.response) if entry.response else ""
        return RawExchange(self.records[number].time, entry.route, _format_payload(entry.request), response)


def merge_report_gaps(gaps: list[Gaps]) -> list[NotExercised]:
    """Return what none of the reports with `gaps` exercised."""
    return _redact_gaps(merge_gaps(gaps))


def _find_conversation_gaps(records: list[JournalRecord]) -> list[NotExercised]:
    exchanges = [record.exchange for record in records]
    gaps = find_gaps(exchanges, find_called_tools(exchanges))
    return _redact_gaps(gaps, records[-1].secret_filter.redact_text) if gaps else []


def _redact_gaps(gaps: list[NotExercised], redact_text: Callable[[str], str] = str) -> list[NotExercised]:
    return [replace(gap, name=truncate_text(redact_text(gap.name))) for gap in gaps]


def _get_title(record: JournalRecord) -> str:
    """Return the last label in the first message, since agents put their reminders before the prompt."""
    blocks = record.snapshot.messages[0].blocks if record.snapshot and record.snapshot.messages else []
    return next(filter(None, map(format_label, reversed(record.secret_filter.redact_value(blocks)))), "")


def _get_finding_indexes(record: JournalRecord, findings: list[FindingEntry]) -> list[int]:
    """Return the indexes of the `findings` that first occur in `record`, or whose cause recurs in it."""
    exchange = record.exchange
    causes = {evidence.cause.name for observation in exchange.observations for evidence in observation.evidence}
    return [
        index
        for index, (_, finding, *_) in enumerate(findings)
        if finding.request == exchange.number or (finding.cause in causes and finding.request < exchange.number)
    ]


def _format_payload(payload: Payload) -> str:
    headers = "\n".join(f"{name}: {value}" for name, value in payload.headers.items())
    text = f"{headers}\n\n{format_json(payload.body, _MAX_RAW_LENGTH)}"
    if payload.events is None:
        return text
    events = "\n".join(f"data: {encode_json(event).decode()}" for event in payload.events)
    return f"{text}\n\nThat message was streamed as:\n{format_json(events, _MAX_RAW_LENGTH)}"
