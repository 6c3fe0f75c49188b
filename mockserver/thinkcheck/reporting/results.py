"""What the command line and the pytest plugin both derive from a report and the failure of the code under test."""

from collections.abc import Iterable

from thinkcheck.common.secrets import redact_text
from thinkcheck.common.text import escape_text
from thinkcheck.findings import Report
from thinkcheck.pipeline.workspace import Workspace


def get_status(report: Report, failure: str | None) -> str:
    """Return the status of `report`, or `failed` if the code under test has a `failure` and no finding."""
    return "failed" if failure and not report.findings else report.status


def get_reason(report: Report, failure: str | None) -> str:
    return failure or report.reason or ""


def format_output(output: str, workspaces: Iterable[Workspace | None], line_count: int) -> list[str]:
    """Return the last `line_count` lines of `output`, escaped and without the credentials that `workspaces` saw."""
    for workspace in filter(None, workspaces):
        output = workspace.secret_filter.redact_text(output)
    return [escape_text(line.expandtabs()) for line in redact_text(output).splitlines()[-line_count:]]
