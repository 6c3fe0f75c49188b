"""The Markdown summary, for a CI job page or a pull request. Users' text appears only in code spans and blocks."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from thinkcheck.common.text import escape_text, format_count, truncate_text
from thinkcheck.findings import Finding, Report
from thinkcheck.findings.coverage import NotExercised
from thinkcheck.reporting.baseline import BaselineOutcome
from thinkcheck.reporting.files import MARKDOWN_END, MARKDOWN_START
from thinkcheck.reporting.lists import truncate_list

_STATUS_ORDER = ("broken", "failed", "inconclusive", "intact", "skipped")
_MAX_NAMES, _MAX_NAME_LENGTH, _MAX_TEXT_LENGTH = 8, 200, 2000
# A GitHub comment has at most 65,536 characters. There are six sections.
_MAX_SECTION_LENGTH = 10_000


class ResultSummary(NamedTuple):
    """One scenario, test or file."""

    name: str
    status: str
    # Why it failed, or is inconclusive.
    reason: str
    findings: list[Finding]
    allowed: list[Finding]
    notes: list[Finding]
    rerun: str = ""


def summarize_report(name: str, status: str, reason: str, report: Report, rerun: str) -> ResultSummary:
    return ResultSummary(name, status, reason, report.findings, report.allowed, report.notes, rerun)


def render_markdown(
    verdict: str,
    checked_block_count: int,
    results: Sequence[ResultSummary],
    gaps: Sequence[NotExercised],
    baseline: BaselineOutcome | None = None,
    unused_cassettes: Sequence[str] = (),
) -> bytes:
    counts = Counter(result.status for result in results)
    totals = ", ".join(f"{counts[status]} {status}" for status in _STATUS_ORDER if counts[status]) or "No results"
    parts = [
        f"## thinkcheck: {verdict}",
        f"{totals}; {format_count(checked_block_count, 'thinking block')} checked.",
        *_format_section("Findings", _format_findings(results)),
        *_format_section("No verdict", _format_reasons(results)),
        *_format_section("Baseline", [_format_block(_truncate_lines(str(baseline)))] if baseline else []),
        *_format_section("Allowed findings and notes", _list_remarks(results), is_list=True),
        *_format_section("Not exercised", _list_gaps(gaps), is_list=True),
        *_format_section("Unused cassettes", list(map(_format_code, unused_cassettes)), is_list=True),
    ]
    return "\n\n".join([MARKDOWN_START, *parts, MARKDOWN_END]).encode(errors="backslashreplace")


def _format_section(title: str, items: Sequence[str], *, is_list: bool = False) -> list[str]:
    """Return the first of `items`, and as many of the others as fit in `_MAX_SECTION_LENGTH`."""
    if not items:
        return []
    shown_count = max(1, sum(end <= _MAX_SECTION_LENGTH for end in accumulate(len(item) + 3 for item in items)))
    shown = ["\n".join(f"- {item}" for item in items[:shown_count])] if is_list else items[:shown_count]
    omitted = [f"And {len(items) - shown_count} more."] if shown_count < len(items) else []
    return [f"### {title}", *shown, *omitted]


def _group_findings(
    results: Sequence[ResultSummary], get_findings: Callable[[ResultSummary], list[Finding]]
) -> list[tuple[Finding, list[ResultSummary]]]:
    """Return the first finding of each kind, cause and set of locations, with the results that have one."""
    groups: dict[object, tuple[Finding, dict[str, ResultSummary]]] = {}
    for result in results:
        for finding in get_findings(result):
            key = (finding.kind, finding.cause, finding.in_baseline, *finding.locations)
            groups.setdefault(key, (finding, {}))[1][result.name] = result
    return [(finding, list(group.values())) for finding, group in groups.values()]


def _format_findings(results: Sequence[ResultSummary]) -> list[str]:
    return [
        f"**{finding.kind} {finding.cause}** in {_format_names([result.name for result in group])}\n\n"
        + _format_block(_format_finding(finding, group[0].rerun))
        for finding, group in _group_findings(results, lambda result: result.findings)
    ]


def _format_finding(finding: Finding, rerun: str) -> str:
    """Truncate only the message, so that the fix and the rerun line remain."""
    text = str(replace(finding, message=_truncate_lines(finding.message)))
    return f"{text}\n  Rerun: {_truncate_lines(rerun)}" if rerun else text


def _format_reasons(results: Sequence[ResultSummary]) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for result in results:
        if result.status in ("failed", "inconclusive"):
            groups.setdefault((result.status, result.reason), []).append(result.name)
    return [
        f"**{status}** in {_format_names(names)}\n\n{_format_block(_truncate_lines(reason))}"
        for (status, reason), names in groups.items()
    ]


def _list_remarks(results: Sequence[ResultSummary]) -> list[str]:
    lines = []
    for finding, group in _group_findings(results, lambda result: result.allowed + result.notes):
        label = "note" if finding.kind == "note" else f"{'known' if finding.in_baseline else 'allowed'}: {finding.kind}"
        locations = f" at {_format_names(finding.locations)}" if finding.locations else ""
        lines.append(f"{label} {finding.cause}{locations} in {_format_names([result.name for result in group])}")
    return sorted(lines)


def _list_gaps(gaps: Sequence[NotExercised]) -> list[str]:
    names_by_hint: dict[str, list[str]] = {}
    for gap in gaps:
        names_by_hint.setdefault(gap.hint, []).append(f"tool {gap.name}" if gap.kind == "tool" else gap.name)
    return [f"{_format_names(names)}: {_escape_prose(hint)}" for hint, names in names_by_hint.items()]


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(truncate_list(list(map(_format_code, names)), _MAX_NAMES))


def _create_fence(text: str, min_length: int) -> str:
    """Return a run of backticks that is longer than any in `text`."""
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])


def _format_code(text: str) -> str:
    text = truncate_text(escape_text(text), _MAX_NAME_LENGTH)
    fence = _create_fence(text, 1)
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text or ' '}`"


def _truncate_lines(text: str) -> str:
    """Return `text` with each line escaped, and then limited to `_MAX_TEXT_LENGTH`."""
    return truncate_text("\n".join(map(escape_text, text.split("\n"))), _MAX_TEXT_LENGTH)


def _format_block(text: str) -> str:
    fence = _create_fence(text, 3)
    return f"{fence}text\n{text}\n{fence}"


def _escape_prose(text: str) -> str:
    """Return a hint with its code spans, and with no other markup. It can quote a name that the client chose."""
    parts = re.split(r"`([^`]+)`", escape_text(text))
    return "".join(
        _format_code(part) if index % 2 else re.sub(r"[\\`*_\[\]<>&~|$]", r"\\\g<0>", part)
        for index, part in enumerate(parts)
    )
