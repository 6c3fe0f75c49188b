"""Check the records of a log, a few conversations at a time, and combine the results into one report."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from thinkcheck.cassettes import matching
from thinkcheck.cassettes.decoding import decode_request
from thinkcheck.cassettes.formats.detection import has_signed_request
from thinkcheck.cassettes.interaction import Interaction
from thinkcheck.cassettes.logs.linking import Link
from thinkcheck.cassettes.logs.log import Log, LogIndex, group_conversations, order_records
from thinkcheck.cassettes.logs.records import Record
from thinkcheck.cassettes.logs.sources import ProgressCallback
from thinkcheck.cassettes.reconciliation import InteractionResult, RecordingChecker
from thinkcheck.cassettes.redaction.credentials import CredentialScanner, add_located_credentials
from thinkcheck.cassettes.signatures import SignatureTable
from thinkcheck.common.text import escape_text, format_count, truncate_text
from thinkcheck.findings import Finding, Report, causes
from thinkcheck.findings.eviction import evict_exchanges
from thinkcheck.findings.ledger import MAX_NOTES
from thinkcheck.findings.report import promote_notes
from thinkcheck.pipeline.analysis import RequestAnalysis
from thinkcheck.pipeline.options import PipelineOptions
from thinkcheck.pipeline.reports import WorkspaceReport, merge_reports
from thinkcheck.pipeline.workspace import SharedState, Workspace

# A log within both limits is checked in one workspace, which the inspector can show.
MAX_BATCH_BYTES, MAX_BATCH_RECORDS = 32 << 20, 2000
# Only a single conversation can exceed this. Its oldest requests are then evicted.
_LEDGER_BUDGET = 128 << 20
_MAX_LISTED_RECORDS = 3
_NOTHING_TO_CHECK = ("no-requests", "not-exercised")


class LogChecker(NamedTuple):
    log_index: LogIndex
    options: PipelineOptions
    as_model: str | None = None
    on_progress: ProgressCallback = lambda *_: None

    def check_log(self, log: Log) -> tuple[Report, Workspace | None]:
        """Return the report on `log`, and its workspace unless it needed several."""
        links = self.log_index.link_replies(log).links
        records = order_records(log.records, links, as_model=self.log_index.as_model)
        messages = [record for record in records if record.is_message]
        reports, workspace, scanner = [], None, CredentialScanner()
        checked_count, was_thinking_resent = 0, False
        batches = list(_split_batches(messages, links))
        for batch in batches:
            checker = self._create_checker(log, keeps_journal=len(batches) == 1)
            workspace = checker.workspace
            for index in batch:
                workspace.ledger.next_number = index + 1
                interaction, result = self._check_record(checker, messages[index], links)
                was_thinking_resent |= _resends_thinking(result.analysis)
                scanner.scan_interaction(interaction, index + 1)
                if workspace.ledger.size_bytes > _LEDGER_BUDGET:
                    evict_exchanges(workspace.ledger, _LEDGER_BUDGET // 2)
                checked_count += 1
                self.on_progress("checking", log.path, checked_count / len(messages))
            reports.append(WorkspaceReport("", workspace.build_report()))
            if len(batches) > 1:  # Its records form cycles, which the garbage collector would free much later.
                workspace.ledger.retain_exchanges(set())
                workspace.threads.clear()
        report = _merge_batch_reports(reports)
        routes = self._find_unchecked_routes(records)
        notes = [
            f"requests to {truncate_text(route)} contain thinking, but that is not a Messages route" for route in routes
        ]
        report = replace(
            report,
            not_exercised=[],  # Its hints are about running tests against the mock.
            findings=[_add_source(finding, log, messages) for finding in report.findings],
            notes=[*scanner.build_notes(), *report.notes, *map(_create_note, notes[:_MAX_LISTED_RECORDS])],
        )
        if report.reason_code in _NOTHING_TO_CHECK:
            report = _explain_missing_coverage(report, was_thinking_resent or bool(routes), self.as_model)
        # The notes that the log itself causes are not in a workspace's report.
        report = promote_notes(_report_skipped_records(report, log), self.options.fail_on)
        return report, workspace if len(reports) == 1 else None

    def _create_checker(self, log: Log, *, keeps_journal: bool) -> RecordingChecker:
        workspace = Workspace(self.options, shared=SharedState(self.log_index.cache), keeps_journal=keeps_journal)
        return RecordingChecker(
            workspace, SignatureTable(), log.normalizations, adopts_turns=True, as_model=self.as_model
        )

    def _check_record(
        self, checker: RecordingChecker, record: Record, links: dict[Record, Link]
    ) -> tuple[Interaction, InteractionResult]:
        interaction, link = self.log_index.store.get_interaction(record.key), links.get(record)
        add_located_credentials(interaction, checker.workspace.secret_filter)
        result = checker.check_interaction(interaction, self.log_index.load_reply(link) if link else None)
        assert result
        return interaction, result

    def _find_unchecked_routes(self, records: list[Record]) -> list[str]:
        interactions = (self.log_index.store.get_interaction(record.key) for record in records if not record.is_message)
        routes = (
            matching.get_route(interaction)
            for interaction in interactions
            if interaction.method == "POST" and has_signed_request(interaction.request_bytes)
            if not decode_request(interaction)
        )
        return list(dict.fromkeys(routes))


def _resends_thinking(analysis: RequestAnalysis) -> bool:
    """Return True if the client itself sent a thinking block, and not only its thread."""
    ref = analysis.history.last_thinking_block if analysis.history else None
    return ref is not None and ref.message >= (analysis.request.thread_message_count if analysis.request else 0)


def _split_batches(records: list[Record], links: dict[Record, Link]) -> Iterator[list[int]]:
    """Yield the indexes of whole conversations, in order. There is at least one batch."""
    is_small = len(records) <= MAX_BATCH_RECORDS and sum(record.size for record in records) <= MAX_BATCH_BYTES
    batch: list[int] = []
    size = 0
    for group in [list(range(len(records)))] if is_small else group_conversations(records, links):
        group_size = sum(records[index].size for index in group)
        if batch and (size + group_size > MAX_BATCH_BYTES or len(batch) + len(group) > MAX_BATCH_RECORDS):
            yield sorted(batch)
            batch, size = [], 0
        batch += group
        size += group_size
    yield sorted(batch)


def _merge_batch_reports(reports: list[WorkspaceReport]) -> Report:
    report = merge_reports(reports)
    if len(reports) == 1:
        return report
    notes: dict[tuple[str, str], Finding] = {}
    for note in report.notes:
        key = (note.cause, note.message)
        if key not in notes and len(notes) >= MAX_NOTES:
            key = (note.cause, "")
        first = notes.get(key)
        notes[key] = replace(first, occurrences=first.occurrences + note.occurrences) if first else note
    return replace(report, findings=sorted(report.findings, key=lambda item: item.request), notes=list(notes.values()))


def _add_source(finding: Finding, log: Log, records: list[Record]) -> Finding:
    """Name the file and line of the request of `finding`, unless its number says as much."""
    record = records[finding.request - 1]
    parts = [os.path.relpath(record.path, log.path)] if record.path != log.path else []
    parts += [f"line {record.line}"] if record.line and (parts or record.line != finding.request) else []
    source = escape_text(", ".join(parts))
    return replace(finding, message=f"{finding.message}\nSource: {source}") if parts else finding


def _explain_missing_coverage(report: Report, was_thinking_resent: bool, as_model: str | None) -> Report:
    if was_thinking_resent:
        reason = "Thinking was sent back, and none of it could be checked. Include the preceding request."
        return mark_inconclusive(report, reason)
    reason = f"No request sends {'a recorded reply' if as_model else 'thinking'} back."
    return replace(report, reason=reason if report.requests else "It contains no Messages request.", skipped=True)


def _report_skipped_records(report: Report, log: Log) -> Report:
    """A truncated last record is normal in a log that is still open. Any other skipped record prevents a pass."""
    skipped = log.skipped_records
    notes = [f"a record was skipped: {problem}" for problem in skipped[:_MAX_LISTED_RECORDS]]
    if len(skipped) > _MAX_LISTED_RECORDS:
        notes.append(f"{len(skipped)} records were skipped in all")
    if log.is_truncated:
        notes.append("the file is truncated, so its last record was skipped")
    report = replace(report, notes=[*report.notes, *map(_create_note, notes)])
    if skipped and not report.findings:
        return mark_inconclusive(report, f"{format_count(len(skipped), 'record')} could not be read: {skipped[0]}.")
    return report


def mark_inconclusive(report: Report, reason: str) -> Report:
    return replace(
        report, verdict="inconclusive", skipped=False, reason=escape_text(reason), reason_code="unsupported-request"
    )


def _create_note(message: str) -> Finding:
    return Finding(kind="note", cause=causes.NOT_JUDGED.name, request=0, path="", message=escape_text(message), fix="")
