"""Apply `--baseline` to the results of a command."""

from pathlib import Path

from msgspec.structs import replace

from thinkcheck.cli.context import COMBINED_SUBJECT, get_command_context
from thinkcheck.cli.output.results import Result
from thinkcheck.findings.locations import normalize_path
from thinkcheck.findings.report import map_findings
from thinkcheck.pipeline.reports import skip_after_failure
from thinkcheck.reporting.baseline import get_completeness, has_known_rejection, list_observed_changes


def apply_baseline(result: Result, subject: str | Path = "") -> Result:
    """Return `result` without its known findings, and record it. `subject` is its scenario or file, if it has one."""
    context = get_command_context()
    if (baseline := context.baseline) is None:
        return result
    is_run = context.command_name == "run"
    if isinstance(subject, Path) or (is_run and subject.lower().endswith(".json")):
        subject = baseline.format_path(Path(subject))
    elif is_run and "+" in subject:
        subject = COMBINED_SUBJECT
    scope = baseline.format_scope(context.command_name, subject)
    entries = [entry._replace(report=baseline.filter_report(scope, entry.report)) for entry in result.workspace_reports]
    result = result._replace(report=baseline.filter_report(scope, result.report), workspace_reports=entries)
    changes = list_observed_changes(result.report)
    if (failure := result.failure) and changes and not result.report.findings:
        if has_known_rejection(result.report):
            result = result._replace(failure=None)
        elif entries and (skipped_report := skip_after_failure(entries, failure)):
            result = result._replace(report=skipped_report, failure=None, has_given_up=True)
    completeness = get_completeness(result.report, has_failed=bool(result.failure))
    # One combination shows nothing about the others.
    baseline.record_scope(scope, changes, "unexercised" if subject == COMBINED_SUBJECT else completeness)
    return result


def apply_proxy_baseline(result: Result, subject: str) -> Result:
    """As `apply_baseline`. A proxy's cases have generated texts and tools, so only a path locates a finding."""
    report = map_findings(result.report, lambda finding: replace(finding, locations=[normalize_path(finding.path)]))
    return apply_baseline(result._replace(report=report), subject)
