"""The baseline, the HTML report and the Markdown summary of a test run.

The process that runs a test filters its findings, and attaches plain data to its teardown report. Only the controlling
process, which under xdist runs no test, writes files.
"""

import shlex
from pathlib import Path
from typing import Protocol, TypedDict

import msgspec
import pytest

from thinkcheck.common.text import escape_text
from thinkcheck.findings import Report
from thinkcheck.findings.coverage import Gaps, merge_gaps
from thinkcheck.pipeline.reports import WorkspaceReport
from thinkcheck.pytest_plugin.collection import Leftovers, find_deleted_scopes, get_test_id
from thinkcheck.pytest_plugin.options import get_scenario_parameter
from thinkcheck.reporting import files, markdown
from thinkcheck.reporting.baseline import (
    Baseline,
    BaselineOutcome,
    Change,
    Completeness,
    get_completeness,
    list_observed_changes,
)
from thinkcheck.reporting.results import get_reason, get_status

_REPORT_FORMATS = ("html", "markdown")
# The number of characters of raw requests and responses that one test adds to the HTML report.
_RAW_BUDGET, _PASSED_RAW_BUDGET = 1_000_000, 20_000


class _TestData(TypedDict):
    scope: str
    changes: list[list[str]]
    completeness: Completeness
    has_failed: bool
    # A `ResultSummary` and its `Gaps`, as JSON.
    summary: str
    blocks_checked: int
    html_part: str


class CheckedTest(Protocol):
    has_finished: bool
    has_failed: bool
    failure: str
    failure_output: str

    def get_workspace_reports(self) -> list[WorkspaceReport]: ...


class ReportPlugin:
    """It is registered only if the run has a baseline or writes a report."""

    def __init__(self, config: pytest.Config) -> None:
        """Raise `pytest.UsageError` if a file cannot be read, or must not be overwritten."""
        self._is_controller = not hasattr(config, "workerinput")
        self._paths: dict[str, Path] = {
            name: config.invocation_params.dir / value
            for name in _REPORT_FORMATS
            if (value := config.getoption(f"thinkcheck_{name}"))
        }
        self._tests: dict[str, _TestData] = {}
        # The lines for the terminal summary.
        self.messages: list[str] = []
        try:
            if self._is_controller and not (config.getoption("help") or config.getoption("collectonly")):
                self._delete_stale_reports()
            self.baseline = _load_baseline(config)
        except ValueError as error:
            raise pytest.UsageError(escape_text(str(error))) from None

    def _delete_stale_reports(self) -> None:
        if len({path.resolve() for path in self._paths.values()}) < len(self._paths):
            raise ValueError("--thinkcheck-html and --thinkcheck-markdown have the same path.")
        for report_format, path in self._paths.items():
            files.check_writable(path)
            if error := files.get_overwrite_error(path, report_format):
                raise ValueError(error)
            if files.is_report(path, report_format):
                files.delete_file(path)

    def get_scope(self, item: pytest.Item) -> str:
        """The node id is not used as it is, since pytest's root directory can depend on its arguments."""
        path, separator, name = get_test_id(item).partition("::")
        path = self.baseline.format_path(item.path) if self.baseline else path
        return Baseline.format_scope("pytest", path + separator + name)

    def find_deleted_scopes(self, session: pytest.Session) -> list[str]:
        if not self.baseline:
            return []
        return find_deleted_scopes(self.baseline.directory, session.items, self.baseline.scopes, self.get_scope)

    def attach_data(self, item: pytest.Item, check: CheckedTest, report: Report, teardown: pytest.TestReport) -> None:
        """Add what the controlling process needs to know about `item` to its `teardown` report."""
        name, changes = escape_text(get_test_id(item)), list_observed_changes(report)
        status, reason = get_status(report, check.failure), get_reason(report, check.failure)
        summary = markdown.summarize_report(name, status, reason, report, _format_rerun_command(item, name))
        teardown.__dict__["thinkcheck_data"] = _TestData(
            scope=self.get_scope(item),
            changes=list(map(list, changes)),
            completeness=get_completeness(report, has_failed=not check.has_finished),
            has_failed=check.has_failed,
            summary=msgspec.json.encode((summary, report.gaps)).decode(),
            blocks_checked=report.blocks_checked,
            html_part=_encode_html_part(summary, report, check) if "html" in self._paths else "",
        )

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # pytest keeps every report until the end of the run. If a test is rerun, its last result counts.
        if self._is_controller and (data := report.__dict__.pop("thinkcheck_data", None)):
            self._tests[data["scope"]] = data

    def finish_run(self, session: pytest.Session, leftovers: Leftovers, *, is_finished: bool) -> None:
        """Update the baseline and write the reports. A failure to write one is a usage error."""
        if not self._is_controller or session.config.getoption("collectonly"):
            return
        try:
            outcome = self._finish_baseline(leftovers) if is_finished else None
            self.messages += str(outcome).splitlines() if outcome else []
            self._write_reports(outcome, leftovers, is_finished=is_finished)
        except ValueError as error:
            self.messages.append(escape_text(str(error)))
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _finish_baseline(self, leftovers: Leftovers) -> BaselineOutcome | None:
        if not self.baseline:
            return None
        for scope, data in self._tests.items():
            changes = [Change(*change) for change in data["changes"]]
            self.baseline.record_scope(scope, changes, data["completeness"])
        return self.baseline.finish_run(set(leftovers["scopes"]).__contains__)

    def _write_reports(self, outcome: BaselineOutcome | None, leftovers: Leftovers, *, is_finished: bool) -> None:
        tests = [self._tests[scope] for scope in sorted(self._tests)]
        decoder = msgspec.json.Decoder(tuple[markdown.ResultSummary, Gaps])
        pairs = [decoder.decode(data["summary"]) for data in tests]
        statuses = {summary.status for summary, _ in pairs}
        # A test that is inconclusive and passes needs no coverage.
        is_intact = is_finished and "intact" in statuses and not any(data["has_failed"] for data in tests)
        verdict = "broken" if "broken" in statuses else "intact" if is_intact else "inconclusive"
        for report_format, path in self._paths.items():
            if error := files.get_overwrite_error(path, report_format):
                raise ValueError(error)
            if report_format == "html":
                from thinkcheck.inspector.page import render_page_parts

                document = render_page_parts(verdict, [data["html_part"].encode() for data in tests])
            else:
                summaries, gaps = [summary for summary, _ in pairs], merge_gaps([gaps for _, gaps in pairs])
                block_count = sum(data["blocks_checked"] for data in tests)
                document = markdown.render_markdown(
                    verdict, block_count, summaries, gaps, outcome, leftovers["cassettes"]
                )
            files.write_report(path, document)
            self.messages.append(escape_text(f"Wrote {path}"))


def _format_rerun_command(item: pytest.Item, test_id: str) -> str:
    """A scenario that an option selected is collected only with such an option."""
    scenario = get_scenario_parameter(item)
    is_selected = isinstance(scenario, str) and any(
        map(item.config.getoption, ("thinkcheck_scenario", "thinkcheck_faults"))
    )
    return shlex.join(["pytest", test_id, *([escape_text(f"--thinkcheck-scenario={scenario}")] if is_selected else [])])


def _encode_html_part(summary: markdown.ResultSummary, report: Report, check: CheckedTest) -> str:
    from thinkcheck.inspector.page import encode_page_part
    from thinkcheck.inspector.views import CommandRun
    from thinkcheck.reporting.html import build_page_sections

    run = CommandRun(summary.rerun, "", check.failure, check.failure_output)
    sections = build_page_sections(summary.name, report, check.failure, check.get_workspace_reports(), run)
    return encode_page_part(sections, _RAW_BUDGET if check.has_failed else _PASSED_RAW_BUDGET).decode()


def _load_baseline(config: pytest.Config) -> Baseline | None:
    is_update = config.getoption("thinkcheck_update_baseline")
    if name := config.getoption("thinkcheck_baseline"):
        return Baseline(config.invocation_params.dir / name, is_update=is_update)
    if name := config.getini("thinkcheck_baseline"):
        return Baseline((config.inipath.parent if config.inipath else config.rootpath) / name, is_update=is_update)
    if is_update:
        raise ValueError("--thinkcheck-update-baseline requires --thinkcheck-baseline=FILE.")
    return None
