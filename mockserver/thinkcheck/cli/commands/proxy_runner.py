"""Run the checks of `thinkcheck proxy`. A check stops at its first cause, so it is repeated with that cause allowed."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from thinkcheck.cli.output import summary
from thinkcheck.cli.output.fuzz_results import build_aggregate_report
from thinkcheck.cli.output.proxy_results import CaseFailure, format_rerun_command, save_case
from thinkcheck.cli.output.results import Result
from thinkcheck.findings import Report
from thinkcheck.findings.coverage import NotExercised
from thinkcheck.strategies import CheckFailed, Inconclusive, ProxyCase
from thinkcheck.strategies.checks.proxy.case import ApiFormat
from thinkcheck.strategies.checks.proxy.case_files import SavedCase
from thinkcheck.strategies.checks.proxy.check import ProxyCheck
from thinkcheck.strategies.checks.proxy.openai_client import STREAM_IGNORED_NOTE
from thinkcheck.strategies.checks.proxy.upstream import UpstreamServer
from thinkcheck.strategies.checks.runner import SearchOptions

_STREAMING_GAP = NotExercised("streaming", "If the gateway can stream, check it with --stream.", "client")


class ProxyRunner:
    """`check_options` are the remaining arguments of `ProxyCheck`."""

    def __init__(
        self,
        url: str,
        mock: UpstreamServer,
        features: frozenset[str],
        search_options: SearchOptions,
        check_options: Mapping[str, Any],
    ) -> None:
        self._url, self._mock, self._features = url, mock, features
        self._search_options, self._check_options, self._allow = search_options, check_options, tuple(mock.allow)
        self.failures: list[CaseFailure] = []

    def search_failures(self, api_format: ApiFormat, output_directory: Path) -> list[Result]:
        """Save the smallest case of each cause. Return a result for each, and one for the cases that passed."""
        rows: list[Result] = []
        summary.print_progress("Searching")
        for error, report in self._run_checks(api_format, None):
            if error is None:
                if self._check_options["stream"] is False or STREAM_IGNORED_NOTE in report.notes:
                    report = replace(report, not_exercised=[_STREAMING_GAP])
                rows.append(Result("the rest" if rows else "proxy", report))
                continue
            cause, case = error.findings[0].cause, error.case
            assert isinstance(case, ProxyCase)
            path = save_case(output_directory, cause, SavedCase(api_format, case))
            rows.append(Result(self._add_failure(error, case, path), report, rerun=format_rerun_command(path)))
            summary.print_progress("Searching for another cause")
        return rows

    def rerun_cases(self, saved_cases: Mapping[Path, SavedCase]) -> list[Result]:
        """Return one result for each of `saved_cases`, with every cause that the case shows."""
        rows = []
        for path, (api_format, case) in saved_cases.items():
            outcomes = list(self._run_checks(api_format, case))
            # Wait for the proxy to start only once.
            self._check_options = {**self._check_options, "startup_timeout": 0}
            errors, report = [error for error, _ in outcomes if error], outcomes[-1][1]
            for error in errors:
                self._add_failure(error, case, path)
            if errors:
                findings = [error.findings[0] for error in errors]
                report = build_aggregate_report(report.requests, report.blocks_checked, findings=findings)
            rows.append(Result(path.name, report, rerun=format_rerun_command(path)))
        return rows

    def _add_failure(self, error: CheckFailed, case: ProxyCase, path: Path) -> str:
        """Append to `failures`, and return the unique name of the new entry."""
        cause = error.findings[0].cause
        previous_count = sum(failure.error.findings[0].cause == cause for failure in self.failures)
        name = f"{cause}-{previous_count + 1}" if previous_count else cause
        self.failures.append(CaseFailure(name, error, case, path))
        return name

    def _run_checks(self, api_format: ApiFormat, case: ProxyCase | None) -> Iterator[tuple[CheckFailed | None, Report]]:
        """Yield the error and the report for each cause, and finally None and the report without those causes."""
        mock = self._mock
        mock.allow = self._allow
        try:
            check = ProxyCheck(self._url, mock, api_format, **self._check_options)
            while True:
                try:
                    passed = check.search_failure(self._url, mock.port, self._features, self._search_options, case)
                    break
                except CheckFailed as error:
                    check.allow_finding(error.findings[0])
                    yield (
                        error,
                        build_aggregate_report(check.connection.build_report().requests, findings=error.findings),
                    )
        except Inconclusive as error:
            yield None, build_aggregate_report(inconclusive_reason=str(error))
        else:
            yield (
                None,
                build_aggregate_report(check.connection.request_count, passed.blocks_checked, notes=passed.notes),
            )
