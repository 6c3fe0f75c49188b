"""The results of the `check_agent` and `check_lifecycle` calls of a test, for the summary."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from thinkcheck.findings.coverage import Gaps, merge_gaps
from thinkcheck.pytest_plugin.summary import Summary
from thinkcheck.strategies.checks.results import PASSED_CHECKS, Passed


@contextmanager
def collect_checks(summaries: list[Summary]) -> Iterator[None]:
    """Append to `summaries` one entry for the checks that pass inside the block, if there are any."""
    results: list[Passed] = []
    with PASSED_CHECKS.set(results):
        yield
    if results:
        gaps = merge_gaps([Gaps(result.not_exercised, [], None, True) for result in results])
        summaries.append(
            Summary(
                status="intact",
                blocks_checked=sum(result.blocks_checked for result in results),
                causes=[],
                gaps=msgspec.to_builtins(Gaps(gaps, [], None, True)),
                recording="",
            )
        )
