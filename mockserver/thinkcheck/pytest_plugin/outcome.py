"""Decide from a test's traffic whether the test fails or is skipped."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import msgspec
import pytest

from thinkcheck.findings import Report, causes
from thinkcheck.mockserver import MockServer, NotIntact
from thinkcheck.pipeline.reports import WorkspaceReport, blocks_pass, merge_reports, skip_after_failure
from thinkcheck.pytest_plugin.options import get_scenario_parameter, has_reply_source, marker_expects_requests
from thinkcheck.pytest_plugin.servers import is_cassette_server
from thinkcheck.pytest_plugin.summary import Summary

if TYPE_CHECKING:
    from thinkcheck.cassettes.vcrpy.integration import CheckedCassette
    from thinkcheck.pytest_plugin.reports import ReportPlugin

_NO_REQUESTS_ADVICE = (
    "A client that was created before the test started, or with another base URL, does not reach the mock.\n"
    f'If this test should send no request, mark it with `thinkcheck(allow=["{causes.NO_REQUESTS}"])`.'
)


class TrafficCheck(ABC):
    """Checks one test's traffic after its call phase, and again after its fixtures' teardown."""

    def __init__(self, item: pytest.Item, reporter: ReportPlugin | None) -> None:
        self._item, self._reporter = item, reporter
        # The report of the latest phase that was checked.
        self._report: Report | None = None
        # Whether the test's function returned or raised `NotIntact`, whether it passed, and whether any phase failed.
        self.has_finished = self.has_passed = self.has_failed = self._has_raised = False
        # A sentence that names the test's own exception, and its traceback.
        self.failure = self.failure_output = ""

    @abstractmethod
    def get_unfiltered_reports(self) -> list[WorkspaceReport]: ...

    def get_workspace_reports(self) -> list[WorkspaceReport]:
        """Return the report of each workspace, without the findings that are in the baseline."""
        entries = self.get_unfiltered_reports()
        if not (self._reporter and (baseline := self._reporter.baseline)):
            return entries
        scope = self._reporter.get_scope(self._item)
        return [entry._replace(report=baseline.filter_report(scope, entry.report)) for entry in entries]

    def build_report(self) -> Report:
        return merge_reports(self.get_workspace_reports())

    @abstractmethod
    def is_failure(self, report: Report) -> bool:
        """Return True if `report` fails any test, regardless of the coverage that the test requires."""

    def check_call(self) -> None:
        """Fail or skip a test whose function has returned."""
        self._report, self.has_finished = self.build_report(), True
        if self.is_failure(self._report):
            pytest.fail(str(self._report), pytrace=False)

    def explain_error(self, error: BaseException) -> None:
        """Add the report to the exception that the test raised. If a known finding explains it, expect it instead."""
        self._report, self._has_raised = self.build_report(), True
        self.has_finished = isinstance(error, NotIntact)
        known = [finding for finding in self._report.allowed if finding.in_baseline]
        if known and not self.is_failure(self._report):
            from thinkcheck.reporting.baseline import has_known_rejection

            if isinstance(error, NotIntact) or has_known_rejection(self._report):
                pytest.xfail(f"in the thinkcheck baseline: {', '.join(sorted({finding.cause for finding in known}))}")
        if not isinstance(error, NotIntact) and (self.is_failure(self._report) or self._report.notes):
            error.add_note(f"\n{self._report}")

    def check_teardown(self) -> None:
        """Fail for a problem that the call phase did not report."""
        previous, self._report = self._report, self.build_report()
        if self.is_failure(self._report) and (
            previous is None or not self.is_failure(previous) or _list_causes(self._report) != _list_causes(previous)
        ):
            pytest.fail(str(self._report), pytrace=False)

    def update_test_report(self, test_report: pytest.TestReport, error: BaseException | None) -> None:
        """Record the outcome of one phase, which raised `error`, and add this check's results to `test_report`."""
        report = self._report
        self.has_passed = test_report.passed if test_report.when == "call" else self.has_passed
        self.has_failed = self.has_failed or test_report.failed
        # This check also fails tests through `pytest.fail`, but never from inside the test's function.
        is_own_error = not isinstance(error, NotIntact) and (
            self._has_raised or not isinstance(error, pytest.fail.Exception)
        )
        if self._reporter and test_report.failed and error and is_own_error and not self.failure:
            self.failure, self.failure_output = f"The test raised {type(error).__name__}.", test_report.longreprtext
        if report and test_report.when == "call" and test_report.passed and (report.notes or report.allowed):
            test_report.sections.append(("thinkcheck", str(report)))
        if report and test_report.when == "teardown" and (report.requests or self._expects_requests()):
            test_report.__dict__["thinkcheck"] = Summary(
                status=report.status,
                blocks_checked=report.blocks_checked,
                causes=_list_causes(report),
                gaps=msgspec.to_builtins(report.gaps),
                recording=self._describe_recording(),
            )
            if self._reporter:
                self._reporter.attach_data(self._item, self, report, test_report)

    def _expects_requests(self) -> bool:
        return False

    def _describe_recording(self) -> str:
        return ""


class VcrCheck(TrafficCheck):
    def __init__(self, item: pytest.Item, reporter: ReportPlugin | None, cassette: CheckedCassette) -> None:
        super().__init__(item, reporter)
        self._cassette = cassette
        cassette.on_exit = self.check_teardown

    def get_unfiltered_reports(self) -> list[WorkspaceReport]:
        return [WorkspaceReport("", self._cassette.report(), self._cassette.workspace)]

    def is_failure(self, report: Report) -> bool:
        return self._cassette.is_failure(report)


class MockCheck(TrafficCheck):
    def __init__(
        self, item: pytest.Item, reporter: ReportPlugin | None, server: MockServer, requests_fixture: bool
    ) -> None:
        super().__init__(item, reporter)
        self._server, self._requests_fixture = server, requests_fixture
        self._skipped_report: Report | None = None

    def get_unfiltered_reports(self) -> list[WorkspaceReport]:
        return self._server.registry.get_reports()

    def build_report(self) -> Report:
        report = super().build_report()
        return report if blocks_pass(report) else self._skipped_report or report

    def is_failure(self, report: Report) -> bool:
        return blocks_pass(report)

    def check_call(self) -> None:
        super().check_call()
        report = self._report
        assert report
        if not report.requests:
            if self._expects_requests() and causes.NO_REQUESTS not in self._server.allow:
                self._check_other_routes(report)
        elif report.verdict != "intact" and has_reply_source(self._item) and not self._is_error_test(report):
            self._skip_inapplicable_scenario(report)
            pytest.fail(str(report), pytrace=False)

    def _is_error_test(self, report: Report) -> bool:
        """Return True if the test provoked a 400 that it allows, which ends its conversation before any coverage."""
        has_allowed_error = any(finding.kind == "rejected" for finding in report.allowed)
        return has_allowed_error and not get_scenario_parameter(self._item)

    def _check_other_routes(self, report: Report) -> None:
        """Fail a test that sent no Messages request, unless it only tests another route, such as the Files API."""
        has_unknown_route = any(note.cause == causes.UNMODELLED.name for note in report.notes)
        if has_reply_source(self._item) or has_unknown_route or not self._server.has_api_requests:
            pytest.fail(f"{report}\n\n{_NO_REQUESTS_ADVICE}", pytrace=False)

    def explain_error(self, error: BaseException) -> None:
        super().explain_error(error)
        if isinstance(error, NotIntact) and self._report and not self.is_failure(self._report):
            self._skip_inapplicable_scenario(error.report)
        failure = f"The test raised {type(error).__name__}."
        if report := skip_after_failure(self.get_workspace_reports(), failure):
            self._skip_inapplicable_scenario(report)

    def _skip_inapplicable_scenario(self, report: Report) -> None:
        """Skip only under `thinkcheck_scenario`. A test with one fixed scenario would be skipped in every run."""
        if report.skipped and get_scenario_parameter(self._item):
            self._skipped_report = report
            pytest.skip(str(report.reason))

    def discard_failed_recording(self) -> None:
        """Call this before the server closes, so that it does not save the cassette of a test that did not pass."""
        if is_cassette_server(self._server) and not (self.has_passed and not self.is_failure(self.build_report())):
            self._server.failure = "the test did not pass"

    def _expects_requests(self) -> bool:
        return self._requests_fixture or marker_expects_requests(self._item)

    def _describe_recording(self) -> str:
        server = self._server
        if not (is_cassette_server(server) and server.records):
            return ""
        return server.outcome + (f" The recording failed: {server.failure}." if server.failure else "")


def _list_causes(report: Report) -> list[str]:
    return sorted({f"{finding.kind}  {finding.cause}" for finding in report.findings})
