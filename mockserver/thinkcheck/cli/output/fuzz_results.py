"""Aggregate the many runs of a search into a few results."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from thinkcheck.cli.output import results, summary
from thinkcheck.cli.output.results import Result
from thinkcheck.common.text import format_count
from thinkcheck.findings import Finding, Report
from thinkcheck.findings.causes import INJECTED_ERROR
from thinkcheck.findings.coverage import NotExercised
from thinkcheck.replies.scenarios import Scenario, dump_scenario
from thinkcheck.strategies.checks.agent import list_failure_causes


def build_aggregate_report(
    request_count: int = 0,
    blocks_checked: int = 0,
    *,
    findings: list[Finding] | None = None,
    notes: Iterable[Finding] = (),
    allowed: Iterable[Finding] = (),
    inconclusive_reason: str = "",
) -> Report:
    return Report(
        verdict="broken" if findings else "inconclusive" if inconclusive_reason else "intact",
        requests=request_count,
        blocks_checked=blocks_checked,
        findings=findings or [],
        notes=list(notes),
        allowed=list(allowed),
        conversations=[],
        reason=inconclusive_reason or None,
    )


class FuzzStatistics:
    """Counts the runs of a search, and sums the reports of those that passed."""

    def __init__(self, max_examples: int) -> None:
        self.run_count = self.failure_count = self._fault_count = self._recovery_count = 0
        self._max_examples = max_examples
        self._request_count = self._blocks_checked = 0
        self._called_tools: set[str] = set()
        self._notes: dict[str, Finding] = {}
        self._allowed: dict[str, Finding] = {}

    def add_result(self, result: Result) -> None:
        report = result.report
        self.run_count += 1
        self._called_tools.update(report.tools_called)
        self._fault_count += len(report.recoveries)
        self._recovery_count += sum(recovery.history == "intact" for recovery in report.recoveries)
        if list_failure_causes(result):
            self.failure_count += 1
        else:
            self._request_count += report.requests
            self._blocks_checked += report.blocks_checked
            self._notes = {note.cause: note for note in report.notes if note.cause != INJECTED_ERROR.name} | self._notes
            self._allowed = {finding.cause: finding for finding in report.allowed} | self._allowed
        summary.print_progress(f"[{self.run_count}/{self._max_examples}] {self.failure_count} failed")

    def format_summary(self) -> str:
        text = f"Ran {format_count(self.run_count, 'scenario')}, of which {self.failure_count} failed."
        if self._fault_count:
            faults = format_count(self._fault_count, "fault")
            text += f" After {self._recovery_count} of {faults}, the command continued with a valid history."
        return text

    def build_passed_result(self, inconclusive_reason: str, gaps: list[NotExercised]) -> Result:
        """Return one result for all runs that did not fail. `gaps` are what no run exercised."""
        report = build_aggregate_report(
            self._request_count,
            self._blocks_checked,
            notes=self._notes.values(),
            allowed=self._allowed.values(),
            inconclusive_reason=inconclusive_reason,
        )
        report = replace(report, not_exercised=gaps, tools_called=sorted(self._called_tools))
        return Result("the others" if self.failure_count else "fuzz", report)


def filter_by_cause(result: Result, cause: str) -> Result:
    """Return `result` with the name `cause`, and with only the findings of that cause."""
    findings = [finding for finding in result.report.findings if finding.cause == cause]
    return result._replace(name=cause, report=replace(result.report, findings=findings))


def save_scenario(directory: Path, cause: str, scenario: Scenario) -> Path:
    """Write `scenario`, and return its path. The name contains a hash, so that no earlier failure is overwritten."""
    data = dump_scenario(scenario)
    path = directory / f"{cause}-{hashlib.sha256(data).hexdigest()[:8]}.json"
    results.write_file(path, data)
    return path
