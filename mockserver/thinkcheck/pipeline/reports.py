"""One verdict over all workspaces of a server, including the traffic that a reset discarded."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from thinkcheck.findings.coverage import RECOVERY_HINT, NotExercised, merge_gaps
from thinkcheck.findings.report import Report, Undecided, map_findings
from thinkcheck.pipeline.workspace import Workspace


class WorkspaceReport(NamedTuple):
    # "/w/NAME", or "" for the root workspace.
    path: str
    report: Report
    # None if the requests are no longer stored.
    workspace: Workspace | None = None
    was_reset: bool = False

    @property
    def label(self) -> str:
        """The name in a report. It is empty for the current traffic of the root workspace."""
        return f"{self.path or '/'} before a reset" if self.was_reset else self.path


def blocks_pass(report: Report) -> bool:
    """Return True if `report` prevents a pass, whatever other traffic shows. Low coverage alone does not."""
    return bool(report.findings) or report.reason_code in ("suspected-loss", "unsupported-request")


def merge_reports(workspace_reports: Sequence[WorkspaceReport]) -> Report:
    """Return one report, with the verdict that the same conversations would get in one workspace."""
    reports = list(map(_label_report, workspace_reports))
    if len(reports) == 1:
        return reports[0]
    return replace(
        max(reports, key=_get_precedence),
        requests=sum(report.requests for report in reports),
        blocks_checked=sum(report.blocks_checked for report in reports),
        findings=[finding for report in reports for finding in report.findings],
        notes=[note for report in reports for note in report.notes],
        allowed=[finding for report in reports for finding in report.allowed],
        conversations=[coverage for report in reports for coverage in report.conversations],
        recoveries=[recovery for report in reports for recovery in report.recoveries],
        undecided=_merge_undecided(reports),
        not_exercised=merge_gaps([report.gaps for report in reports]),
        tools_called=sorted({name for report in reports for name in report.tools_called}),
    )


def _merge_undecided(reports: Sequence[Report]) -> Undecided | None:
    """Return the first reason, other than a finding, why one of `reports` prevents a pass, if another has a finding."""
    for report in reports if any(report.findings for report in reports) else ():
        if report.undecided:
            return report.undecided
        if report.reason and report.reason_code and blocks_pass(report):
            return Undecided(report.reason, report.reason_code)
    return None


def skip_after_failure(workspace_reports: Sequence[WorkspaceReport], failure: str) -> Report | None:
    """Return a `skipped` report if the code under test failed, with no finding, after the mock created a condition.

    `failure` is a sentence that describes how it failed. Return None if the failure counts.
    """
    report = merge_reports(workspace_reports)
    responders = [entry.workspace.responder for entry in workspace_reports if entry.workspace]
    if blocks_pass(report) or not any(responder and responder.get_status().is_triggered for responder in responders):
        return None
    if report.skipped:
        return replace(report, reason=f"{report.reason} {failure}")
    gaps = [*report.not_exercised, NotExercised(str(report.scenario), RECOVERY_HINT, "scenario")]
    return replace(
        report, verdict="inconclusive", skipped=True, reason=failure, reason_code="not-exercised", not_exercised=gaps
    )


def find_main_workspace(workspace_reports: Sequence[WorkspaceReport]) -> Workspace | None:
    """Return the workspace with the most thinking blocks checked, among those whose requests are still stored."""
    stored = (entry for entry in workspace_reports if entry.workspace)
    main = max(stored, key=lambda entry: (entry.report.blocks_checked, entry.report.requests), default=None)
    return main.workspace if main else None


def _get_precedence(report: Report) -> tuple[bool, ...]:
    return bool(report.findings), blocks_pass(report), report.verdict == "intact", not report.skipped


def _label_report(workspace_report: WorkspaceReport) -> Report:
    """Name the workspace in each finding and in the reason, since each workspace numbers its own requests."""
    report = workspace_report.report
    if not workspace_report.label:
        return report
    suffix = f"Workspace: {workspace_report.label}"
    report = replace(report, reason=report.reason and f"{report.reason} {suffix}")
    return map_findings(report, lambda finding: replace(finding, message=f"{finding.message}\n{suffix}"))


class ResetArchive:
    """The reports of workspaces at the time of their reset.

    To bound its memory, it stores the first report of each distinct outcome, and adds later counts to that report.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reports: dict[object, WorkspaceReport] = {}

    def add_report(self, path: str, report: Report) -> None:
        causes = frozenset((finding.kind, finding.cause, *finding.locations) for finding in report.findings)
        outcome = (report.status, report.reason_code, bool(report.undecided), causes)
        with self._lock:
            if first := self._reports.get(outcome):
                request_count = first.report.requests + report.requests
                checked_count = first.report.blocks_checked + report.blocks_checked
                path, report = first.path, replace(first.report, requests=request_count, blocks_checked=checked_count)
            self._reports[outcome] = WorkspaceReport(path, report, was_reset=True)

    def get_reports(self) -> list[WorkspaceReport]:
        with self._lock:
            return list(self._reports.values())

    def clear(self) -> None:
        with self._lock:
            self._reports.clear()
