"""Run a server in the foreground, for `serve`, `record`, `replay` and `proxy`."""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from thinkcheck.cli.context import InputError
from thinkcheck.cli.output import summary
from thinkcheck.cli.output.baselines import apply_baseline
from thinkcheck.cli.output.printer import BackgroundPrinter
from thinkcheck.cli.output.request_log import RequestLogger
from thinkcheck.cli.output.results import Result, build_json_report, write_reports
from thinkcheck.cli.signals import interrupt_on_termination, suppress_stop_signal
from thinkcheck.common.text import escape_text
from thinkcheck.mockserver import MockServer

# Each request also reloads the script. Polling reports an error in it as soon as it is saved.
_RELOAD_INTERVAL_SECONDS = 0.3
CONTROL_TOKEN_VARIABLE = "THINKCHECK_CONTROL_TOKEN"
_BANNER = """\
thinkcheck is listening on {url}
  export ANTHROPIC_BASE_URL={url}{key_assignment}
  Inspector: {url}/_thinkcheck/
  Ctrl-C prints the report."""


@contextlib.contextmanager
def run_server(mock: MockServer) -> Iterator[None]:
    """Enter `mock`, and raise `InputError` if it cannot listen on its port."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(mock)
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise InputError(f"Cannot listen on {mock.host}: {reason}.") from None
            raise InputError(f"Cannot listen on port {mock.port}: {reason}. Try --port 0.") from None
        yield


def serve_until_interrupted(
    mock: MockServer, name: str, get_failure: Callable[[], str | None] = lambda: None, subject: Path | str = ""
) -> int:
    """Log requests until Ctrl-C, then print and write the report. Return the exit status.

    `get_failure` returns why a recording failed. `subject` is the cassette, for the baseline.
    """
    interrupt_on_termination()
    with contextlib.closing(BackgroundPrinter()) as printer:
        logger = mock.registry.listener = RequestLogger(printer, mock.allow)
        mock.middlewares.append(logger.wrap_handler)
        with run_server(mock), suppress_stop_signal():
            logger.base_url, key = mock.url, mock.dummy_key
            printer.print_line(_BANNER.format(url=mock.url, key_assignment=f" ANTHROPIC_API_KEY={key}" if key else ""))
            if token := mock.control_token:
                # The user's own token may be a long-lived secret.
                is_generated = token != os.environ.get(CONTROL_TOKEN_VARIABLE, "").strip()
                shown_token = token if is_generated else f"the value of {CONTROL_TOKEN_VARIABLE}"
                printer.print_line(f"  Bound to {mock.host}. Control token (the inspector's password): {shown_token}")
            if script := mock.loaded_script:
                script.listener = printer.print_line
            while True:
                time.sleep(_RELOAD_INTERVAL_SECONDS if script else 3600)
                if script:
                    script.refresh()
        root_workspace, reason = mock.workspace, get_failure()
        failure = reason and escape_text(f"The recording failed: {reason}.")
        results = [
            apply_baseline(result._replace(failure=failure), subject) for result in get_workspace_results(mock, name)
        ]
        summary.print_baseline_outcome(printer.print_line)
        if [result.workspace for result in results] == [root_workspace]:
            printer.print_line(f"\n{results[0].report}")
            return write_reports(results, results[0].report)
        printer.print_line(f"{summary.format_workspace_reports(results)}\n\n{summary.format_verdict(results)}")
        return write_reports(results, build_json_report(results, "workspaces"))


def get_workspace_results(mock: MockServer, root_name: str) -> list[Result]:
    """Return a result for each workspace in use, and for each failure that a reset discarded."""
    return [
        Result(entry.label or entry.report.scenario or root_name, entry.report, workspace=entry.workspace)
        for entry in mock.registry.get_reports(all_resets=False)
    ]
