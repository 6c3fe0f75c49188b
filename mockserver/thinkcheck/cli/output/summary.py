"""Print results to the terminal."""

import errno
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TextIO

import click

from thinkcheck.cli.context import get_command_context
from thinkcheck.cli.output.results import Result, count_checked_blocks, get_overall_verdict
from thinkcheck.common.text import escape_text, format_count
from thinkcheck.findings import Finding
from thinkcheck.findings.causes import INJECTED_ERROR
from thinkcheck.findings.coverage import format_gaps, merge_gaps
from thinkcheck.reporting.lists import truncate_list

_STATUS_COLORS = {"intact": "green", "broken": "red", "inconclusive": "yellow", "failed": "yellow", "skipped": None}
STATUS_WIDTH = max(map(len, _STATUS_COLORS))


def print_line(text: str = "") -> None:
    """Print `text`, with a backslash escape for each character that the output encoding lacks."""
    print_progress("")
    encoding = sys.stdout.encoding or "utf-8"
    _write_text(text.encode(encoding, "backslashreplace").decode(encoding) + "\n", sys.stdout)


def print_progress(text: str) -> None:
    """Replace the progress line with `text`, if standard error is a terminal."""
    if sys.stderr.isatty():
        _write_text(f"\r\x1b[K{text}", sys.stderr)


def _write_text(text: str, stream: TextIO) -> None:
    """Discard output to a closed pipe or terminal, which must change neither the reports nor the exit status."""
    try:
        click.echo(text, stream, nl=False)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        with open(os.devnull, "wb") as devnull:
            os.dup2(devnull.fileno(), stream.fileno())


def style_status(status: str, width: int = 0) -> str:
    return style_text(status.ljust(width), fg=_STATUS_COLORS[status], bold=status != "skipped")


def style_text(text: str, **styles: Any) -> str:
    """Apply `styles` unless color is disabled. They are removed again when the text is printed to a pipe."""
    return text if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" else click.style(text, **styles)


def print_row(result: Result, name_width: int) -> None:
    report = result.report
    detail = report.coverage
    if report.findings:
        detail = ", ".join(dict.fromkeys(f"{finding.kind} {finding.cause}" for finding in report.findings))
    elif result.status in ("skipped", "failed"):
        detail = result.reason
    elif report.recoveries and all(recovery.history == "intact" for recovery in report.recoveries):
        detail += "; recovered with a valid history"
    if known := [f"{finding.kind} {finding.cause}" for finding in report.allowed if finding.in_baseline]:
        detail += f"; known: {', '.join(dict.fromkeys(known))}"
    print_line(f"{escape_text(result.name):<{name_width}}  {style_status(result.status, STATUS_WIDTH)}  {detail}")


def print_details(results: Sequence[Result]) -> None:
    """Print each distinct finding, note and failure once, with the names of the other results that have it."""
    for finding, group in _group_by_cause(results, lambda result: result.report.findings):
        recoveries = [recovery for recovery in group[0].report.recoveries if recovery.cause == finding.cause]
        fault = f"\n  After a fault: {recoveries[0]}" if recoveries else ""
        print_line(f"\n{finding}{fault}{_format_other_names(group)}\n  Rerun: {group[0].rerun}")
    for finding, group in _group_by_cause(results, _get_printed_allowed):
        print_line(f"\n{finding.format_allowed()}{_format_other_names(group)}")
    for note, group in _group_by_cause(results, _get_printed_notes):
        print_line(f"\n{note}{_format_other_names(group)}")
    results_by_reason: dict[str, list[Result]] = {}
    for result in results:
        if result.status in ("inconclusive", "failed"):
            results_by_reason.setdefault(result.reason, []).append(result)
    for reason, group in results_by_reason.items():
        first = group[0]
        print_line(f"\n{style_status(first.status)}  {escape_text(first.name)}\n  {reason}{_format_other_names(group)}")
        if first.failure and first.report.recoveries:
            print_line(f"  After a fault: {first.report.recoveries[-1]}")
        if first.failure and not first.report.requests:
            print_line(f"  {first.report.reason}")
        if first.failure and first.output_lines:
            print_line("\n    ".join(["  Its output ended with:", *first.output_lines]))


def print_verdict(results: Sequence[Result]) -> None:
    if gaps := format_gaps(merge_gaps([result.report.gaps for result in results])):
        print_line(f"\n{gaps}")
    print_baseline_outcome()
    print_line(f"\n{format_verdict(results)}")


def print_baseline_outcome(print_text: Callable[[str], None] = print_line) -> None:
    if outcome := get_command_context().finish_baseline():
        print_text(f"\n{outcome}")


def format_verdict(results: Sequence[Result]) -> str:
    totals = ", ".join(f"{count} {status}" for status, count in Counter(result.status for result in results).items())
    blocks = format_count(count_checked_blocks(results), "thinking block")
    return f"Verdict: {style_status(get_overall_verdict(results))} ({totals}; {blocks} checked)"


def format_workspace_reports(results: Sequence[Result]) -> str:
    return "\n".join(f"\n{escape_text(result.name)}\n{result.report}" for result in results)


def _get_printed_allowed(result: Result) -> list[Finding]:
    """Omit the findings in the baseline, which each result's row lists."""
    return [finding for finding in result.report.allowed if not finding.in_baseline]


def _get_printed_notes(result: Result) -> list[Finding]:
    """Omit the notes on injected faults that have a recovery, since grouping would merge different faults."""
    report = result.report
    return [note for note in report.notes if not (report.recoveries and note.cause == INJECTED_ERROR.name)]


def _group_by_cause(
    results: Sequence[Result], get_findings: Callable[[Result], list[Finding]]
) -> list[tuple[Finding, list[Result]]]:
    """Return the first finding of each kind and cause, with the results that have one."""
    groups: dict[tuple[str, str], tuple[Finding, list[Result]]] = {}
    for result in results:
        for finding in get_findings(result):
            _, group = groups.setdefault((finding.kind, finding.cause), (finding, []))
            if not group or group[-1] is not result:
                group.append(result)
    return list(groups.values())


def _format_other_names(group: list[Result]) -> str:
    names = truncate_list([escape_text(result.name) for result in group[1:]], 3)
    return f"\n  Also in: {', '.join(names)}" if names else ""
