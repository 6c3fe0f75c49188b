"""The terminal output and the report files of `thinkcheck audit`."""

import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from thinkcheck.cassettes._audit import AuditResult, iter_audit_results
from thinkcheck.cassettes.formats.detection import IgnoredPath
from thinkcheck.cli.context import InputError, get_command_context
from thinkcheck.cli.output.baselines import apply_baseline
from thinkcheck.cli.output.results import Result, build_json_report, write_reports
from thinkcheck.cli.output.summary import STATUS_WIDTH, print_line, print_progress, print_verdict, style_status
from thinkcheck.common.text import escape_text, format_count
from thinkcheck.findings import Finding, Report, causes

_MAX_LISTED_PATHS = 3
_MAX_LISTED_FINDINGS = 10
_BAR_WIDTH = 24
_PROGRESS_INTERVAL_SECONDS = 0.1


def run_audit(paths: Sequence[Path], allow: Sequence[str], as_model: str | None, verbose: bool) -> int:
    """Audit `paths`, print each result as it arrives, and return the exit status."""
    results: list[Result] = []
    ignored_paths: list[IgnoredPath] = []
    unlisted_count, named_paths = 0, set(paths)
    fail_on = get_command_context().build_settings().get("fail_on", ())
    try:
        items = iter_audit_results(paths, allow, as_model, _ProgressBar().update_progress, fail_on=fail_on)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="'--as-model'") from None
    for item in items:
        if isinstance(item, IgnoredPath):
            ignored_paths.append(item)
            continue
        name = escape_text(_format_name(item))
        report = item.report or Report(verdict="inconclusive", reason=item.error)
        # A workspace stores its whole conversation, and there may be thousands of files.
        workspace = item.workspace if report.findings or len(paths) > len(results) else None
        results.append(apply_baseline(Result(name, report, item.error, workspace=workspace), item.path))
        if item.error:
            print_progress("")
            click.echo(f"Error: {item.error}", err=True)
        elif verbose or not report.skipped or not named_paths.isdisjoint([item.path, *item.merged_paths]):
            _print_file_result(results[-1], verbose)
        else:
            unlisted_count += 1
    if ignored_paths:
        _print_ignored_paths(ignored_paths, verbose)
    if not results:
        raise InputError(escape_text(f"There is no recording in {shlex.join(map(str, paths))}."))
    _print_notes(results)
    if unlisted_count:
        files = format_count(unlisted_count, "file")
        print_line(f"\nSkipped {files} in which no {'reply' if as_model else 'thinking'} is sent back (-v lists them).")
    ranking = _rank_causes(results)
    if sum(entry.conversations for entry in ranking) > 1:
        _print_ranking(ranking)
    print_verdict(results)
    document = build_json_report(results, "files")
    document["causes"] = ranking
    document["unreadable"] = [{"path": result.name, "error": result.failure} for result in results if result.failure]
    document["ignored"] = [{"path": escape_text(str(path)), "reason": reason} for path, reason in ignored_paths]
    for key in ("findings", "notes", "allowed"):
        document[key] = [
            {"file": result.name, **msgspec.to_builtins(finding)}
            for result in results
            for finding in getattr(result.report, key)
        ]
    status = write_reports(results, document)
    return InputError.exit_code if document["unreadable"] else status


def _format_name(result: AuditResult) -> str:
    paths = result.merged_paths
    if len(paths) > _MAX_LISTED_PATHS:
        return f"{len(paths)} files in {result.path}"
    return " + ".join(map(str, paths or [result.path]))


class _ProgressBar:
    def __init__(self) -> None:
        self._next_time = 0.0

    def update_progress(self, phase: str, path: Path, fraction: float) -> None:
        if (now := time.monotonic()) >= self._next_time:
            self._next_time = now + _PROGRESS_INTERVAL_SECONDS
            bar = "#" * round(fraction * _BAR_WIDTH)
            print_progress(f"{phase:<8} [{bar:-<{_BAR_WIDTH}}] {fraction:4.0%}  {escape_text(str(path))[-36:]}")


class _RankedCause(msgspec.Struct):
    cause: str
    conversations: int
    requests: int


def _rank_causes(results: Sequence[Result]) -> list[_RankedCause]:
    """Return the causes of all findings, first the one that affects the most conversations."""
    conversations: defaultdict[str, set[tuple[int, int]]] = defaultdict(set)
    request_counts: Counter[str] = Counter()
    for index, result in enumerate(results):
        for finding in result.report.findings:
            conversations[finding.cause].add((index, finding.conversation or finding.request))
            request_counts[finding.cause] += finding.occurrences
    ranking = [_RankedCause(cause, len(conversations[cause]), count) for cause, count in request_counts.most_common()]
    return sorted(ranking, key=lambda entry: -entry.conversations)


def _print_ranking(ranking: Sequence[_RankedCause]) -> None:
    print_line("\nConversations  Requests  Cause")
    for entry in ranking:
        print_line(f"{entry.conversations:>13}  {entry.requests:>8}  {entry.cause}")


def _print_file_result(result: Result, verbose: bool) -> None:
    report = result.report
    print_line(f"{style_status(result.status, STATUS_WIDTH)}  {result.name}  ({report.reason or report.coverage})")
    for format_finding, findings in ((str, report.findings), (Finding.format_allowed, report.allowed)):
        listed = findings
        if len(findings) > _MAX_LISTED_FINDINGS and not verbose:
            first_by_cause = {finding.cause: finding for finding in reversed(findings)}
            listed = [first_by_cause[cause] for cause, _ in Counter(item.cause for item in findings).most_common()]
        for finding in listed:
            print_line("  " + format_finding(finding).replace("\n", "\n  "))
        if omitted_count := len(findings) - len(listed):
            print_line(f"  and {format_count(omitted_count, 'more finding')} with these causes (-v lists them)")


def _print_ignored_paths(ignored_paths: Sequence[IgnoredPath], verbose: bool) -> None:
    # Files first: a hidden directory is rarely what the user meant to audit.
    listed_paths = sorted(ignored_paths, key=lambda item: item.path.is_dir())[: None if verbose else _MAX_LISTED_PATHS]
    lines = [escape_text(f"{path}: {reason}") for path, reason in listed_paths]
    if omitted_count := len(ignored_paths) - len(listed_paths):
        lines.append(f"and {omitted_count} more (-v lists them)")
    print_line("\n  ".join([f"\nIgnored {format_count(len(ignored_paths), 'path')}:", *lines]))


def _print_notes(results: Sequence[Result]) -> None:
    """Print each note once, with its files. Of a skipped file, print only credentials and unchecked requests."""
    groups: dict[tuple[str, str], tuple[Finding, list[str]]] = {}
    for result in results:
        for note in result.report.notes:
            if not result.report.skipped or note.cause in (causes.CREDENTIAL_FOUND.name, causes.NOT_JUDGED.name):
                groups.setdefault((note.cause, note.message), (note, []))[1].append(result.name)
    for note, names in groups.values():
        # The user must remove a credential from every file, so that list is not truncated.
        if note.cause != causes.CREDENTIAL_FOUND.name and len(names) > _MAX_LISTED_PATHS:
            names[_MAX_LISTED_PATHS:] = [f"and {len(names) - _MAX_LISTED_PATHS} more"]
        print_line(f"\n{note}\n  In: " + "\n      ".join(names))
