"""Convert the result of a command or a test to sections of the inspector's saved page."""

from collections.abc import Sequence

from msgspec.structs import replace

from thinkcheck.findings import Report
from thinkcheck.inspector.page import PageSection
from thinkcheck.inspector.views import CommandRun
from thinkcheck.pipeline.reports import WorkspaceReport
from thinkcheck.reporting.results import format_output, get_reason, get_status

_MAX_OUTPUT_LINES = 200


def build_page_sections(
    name: str, report: Report, failure: str | None, entries: Sequence[WorkspaceReport], run: CommandRun | None
) -> list[PageSection]:
    """Return a section for each of `entries`, whose merged report is `report`. This redacts the output of `run`.

    The sections are separate because the page finds a request by its number in one workspace.
    """
    if run:
        lines = format_output(run.output, (entry.workspace for entry in entries), _MAX_OUTPUT_LINES)
        run = replace(run, output="\n".join(lines))
    if not any(entry.label for entry in entries):
        entries = [entries[0]._replace(report=report)]
    return [
        PageSection(
            f"{name} {entry.label}".strip(),
            get_status(entry.report, failure),
            get_reason(entry.report, failure),
            entry.report,
            entry.workspace,
            run,
        )
        for entry in entries
    ]
