"""The `thinkcheck` section at the end of a test run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import msgspec
import pytest

from thinkcheck.common.text import escape_text
from thinkcheck.findings.coverage import Gaps, format_gaps, merge_gaps

_MAX_CAUSE_LINES = 20


class Summary(TypedDict):
    """One test's result, as plain data that an xdist worker can send."""

    status: str
    blocks_checked: int
    causes: list[str]
    gaps: dict[str, Any]
    # The outcome of the test's recording, or "" if it recorded nothing.
    recording: str


def print_summary(
    reporter: pytest.TerminalReporter,
    summaries: Mapping[str, Summary],
    unused_cassettes: Sequence[str],
    messages: Sequence[str],
) -> None:
    """Print the section. The keys of `summaries` are node ids, and `messages` are about the baseline and reports."""
    reporter.section("thinkcheck")
    if summaries:
        _print_results(reporter, summaries)
    if unused_cassettes:
        reporter.line("No test uses these cassettes:", yellow=True)
    for line in [*(f"  {escape_text(path)}" for path in unused_cassettes), *messages]:
        reporter.line(line)


def _print_results(reporter: pytest.TerminalReporter, summaries: Mapping[str, Summary]) -> None:
    """Print the totals, the recordings, each distinct cause, and what was not exercised."""
    status_counts = Counter(summary["status"] for summary in summaries.values())
    block_count = sum(summary["blocks_checked"] for summary in summaries.values())
    totals = ", ".join(f"{test_count} {status}" for status, test_count in sorted(status_counts.items()))
    reporter.line(f"{totals}; thinking blocks checked: {block_count}")
    tests_by_cause: dict[str, list[str]] = {}
    for node_id in sorted(summaries):
        if recording := summaries[node_id]["recording"]:
            reporter.line(recording)
        for cause in summaries[node_id]["causes"]:
            tests_by_cause.setdefault(cause, []).append(node_id)
    for cause, (first, *others) in list(tests_by_cause.items())[:_MAX_CAUSE_LINES]:
        reporter.line(f"{cause}  in {first}" + (f" and {len(others)} more" if others else ""), red=True)
    gaps = merge_gaps([msgspec.convert(summary["gaps"], Gaps) for summary in summaries.values()])
    for line in format_gaps(gaps).splitlines():
        reporter.line(line)
