"""The results of a command: their verdict, the exit status, and the JSON, JUnit and HTML reports."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import msgspec

from thinkcheck.cli.context import InputError, get_command_context
from thinkcheck.common.text import escape_text
from thinkcheck.findings import Report
from thinkcheck.findings.coverage import merge_gaps
from thinkcheck.findings.report import Verdict
from thinkcheck.pipeline.reports import WorkspaceReport
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.reporting.files import get_overwrite_error, write_report
from thinkcheck.reporting.results import format_output, get_reason, get_status

_EXIT_STATUSES = {"intact": 0, "broken": 1, "inconclusive": 3}
_MAX_OUTPUT_LINES = 15


class Result(NamedTuple):
    name: str
    report: Report
    # How the command under test failed, and the end of its output.
    failure: str | None = None
    output: str = ""
    seconds: float = 0
    # The source of the conversations in an HTML report.
    workspace: Workspace | None = None
    # The reports that were merged into `report`.
    workspace_reports: Sequence[WorkspaceReport] = ()
    # The command under test, and the command that repeats this result, as lines of shell without credentials.
    command: str = ""
    rerun: str = ""
    # The command failed after the mock created a condition, so the scenario is skipped and has no `failure`.
    has_given_up: bool = False
    # An earlier result has the same requests, because both scenarios ran in one start of the command.
    is_shared: bool = False

    @property
    def status(self) -> str:
        return get_status(self.report, self.failure)

    @property
    def reason(self) -> str:
        return get_reason(self.report, self.failure)

    @property
    def output_lines(self) -> list[str]:
        """The last lines of `output`, redacted and escaped."""
        workspaces = [self.workspace, *(entry.workspace for entry in self.workspace_reports)]
        return format_output(self.output, workspaces, _MAX_OUTPUT_LINES)


def format_failure(reason: str | None) -> str | None:
    """Return the clause `reason` as a sentence, for `Result.failure`."""
    return reason and escape_text(f"{reason[0].upper()}{reason[1:]}.")


def get_overall_verdict(results: Sequence[Result]) -> Verdict:
    statuses = {result.status for result in results} - {"skipped"}
    if "broken" in statuses:
        return "broken"
    return "intact" if statuses == {"intact"} else "inconclusive"


def count_checked_blocks(results: Sequence[Result]) -> int:
    return sum(result.report.blocks_checked for result in results if not result.is_shared)


def build_json_report(results: Sequence[Result], results_key: str) -> dict[str, object]:
    """Return the totals and findings of all `results`, with each result's report listed under `results_key`."""
    reports = [result.report for result in results]
    return {
        "verdict": get_overall_verdict(results),
        "requests": sum(result.report.requests for result in results if not result.is_shared),
        "blocks_checked": count_checked_blocks(results),
        "findings": [finding for report in reports for finding in report.findings],
        "notes": [note for report in reports for note in report.notes],
        "allowed": [finding for report in reports for finding in report.allowed],
        "recoveries": [recovery for report in reports for recovery in report.recoveries],
        "not_exercised": merge_gaps([report.gaps for report in reports]),
        results_key: [
            {"name": result.name, "status": result.status, "failure": result.failure} | result.report.to_dict()
            for result in results
        ],
    }


def render_junit(results: Sequence[Result]) -> bytes:
    tags = {"broken": "failure", "inconclusive": "error", "failed": "error", "skipped": "skipped"}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="thinkcheck", tests=str(len(results)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(sum(tags.get(result.status) == tag for result in results)))
    for result in results:
        name, seconds = escape_text(result.name), f"{result.seconds:.3f}"
        case = ElementTree.SubElement(suite, "testcase", classname="thinkcheck", name=name, time=seconds)
        if result.status in tags:
            causes = ", ".join(f"{finding.kind} {finding.cause}" for finding in result.report.findings)
            ElementTree.SubElement(case, tags[result.status], message=causes or result.reason).text = str(result.report)
        if result.failure:
            ElementTree.SubElement(case, "system-out").text = "\n".join(result.output_lines)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document


def render_html(results: Sequence[Result]) -> bytes:
    from thinkcheck.inspector.page import render_saved_page
    from thinkcheck.inspector.views import CommandRun
    from thinkcheck.reporting.html import build_page_sections

    sections = []
    for result in results:
        failure = result.reason if result.failure or result.has_given_up else ""
        output = result.output if failure else ""
        run = CommandRun(result.command, result.rerun, failure, output) if result.command else None
        entries = result.workspace_reports or [WorkspaceReport("", result.report, result.workspace)]
        sections += build_page_sections(escape_text(result.name), result.report, result.failure, entries, run)
    return render_saved_page(get_overall_verdict(results), sections)


def render_markdown(results: Sequence[Result]) -> bytes:
    from thinkcheck.reporting import markdown

    summaries = [
        markdown.summarize_report(result.name, result.status, result.reason, result.report, result.rerun)
        for result in results
    ]
    gaps = merge_gaps([result.report.gaps for result in results])
    return markdown.render_markdown(
        get_overall_verdict(results),
        count_checked_blocks(results),
        summaries,
        gaps,
        get_command_context().finish_baseline(),
    )


def write_reports(results: Sequence[Result], json_report: object) -> int:
    """Write the requested report files, and return the exit status for the verdict of `results`."""
    verdict = get_overall_verdict(results)
    if isinstance(json_report, Report) and json_report.verdict != verdict:
        # The traffic was intact, but the command failed or timed out.
        json_report = msgspec.structs.replace(json_report, verdict=verdict, reason=results[0].reason)
    encoders: dict[str, Callable[[], bytes]] = {
        "json": lambda: msgspec.json.format(msgspec.json.encode(json_report)),
        "junit": lambda: render_junit(results),
        "html": lambda: render_html(results),
        "markdown": lambda: render_markdown(results),
    }
    paths = get_command_context().report_paths
    for report_format, path in paths.items():
        # The command may have created the file since the options were validated.
        if error := get_overwrite_error(path, report_format):
            raise InputError(escape_text(error))
    for path, data in [(path, encoders[report_format]()) for report_format, path in paths.items()]:
        write_file(path, data)
    return _EXIT_STATUSES[verdict]


def write_file(path: Path, data: bytes) -> None:
    try:
        write_report(path, data)
    except ValueError as error:
        raise InputError(escape_text(str(error))) from None
