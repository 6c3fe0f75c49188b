"""One session of `thinkcheck record` or `replay`, with a command or until Ctrl-C."""

import contextlib
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import click
from yarl import URL

from thinkcheck.cassettes import CassetteError, CassetteServer
from thinkcheck.cli.commands.serving import get_workspace_results, run_server, serve_until_interrupted
from thinkcheck.cli.context import InputError, get_command_context
from thinkcheck.cli.options import DEFAULT_PORT
from thinkcheck.cli.output import summary
from thinkcheck.cli.output.baselines import apply_baseline
from thinkcheck.cli.output.results import build_json_report, format_failure, write_reports
from thinkcheck.cli.process import ProcessRunner
from thinkcheck.cli.rerun import format_command
from thinkcheck.cli.signals import interrupt_on_termination
from thinkcheck.common.text import escape_text
from thinkcheck.pipeline.workspace import Workspace


def run_session(name: str, command: Sequence[str], port: int | None, timeout: float | None, **options: Any) -> int:
    """Serve a cassette while `command` runs, or until Ctrl-C if it is empty. Return the exit status."""
    context = get_command_context()
    if port is None:
        port = 0 if command else DEFAULT_PORT
    settings = context.build_settings(redact=context.secrets, **options)
    try:
        server = CassetteServer(port=port, interface="cli", **settings)
    except ValueError as error:
        raise InputError(escape_text(str(error))) from None
    upstream = URL(server.upstream or "") if server.records else URL()
    if upstream.explicit_port == port and upstream.host in ("127.0.0.1", "localhost"):
        raise click.UsageError(f"The upstream is on port {port}, where the relay would listen. Try --port 0.")
    try:
        if command:
            return _run_command(name, server, command, timeout, format_command(command, settings))
        server.drain_timeout = 0.5  # Ctrl-C should exit promptly.
        status = serve_until_interrupted(server, name, lambda: server.failure, server.path)
    except CassetteError as error:
        raise InputError(escape_text(str(error))) from None
    _print_recording_outcome(server)
    return status


def _run_command(
    name: str, server: CassetteServer, command: Sequence[str], timeout: float | None, command_line: str
) -> int:
    interrupt_on_termination()
    server.on_recorded = partial(_print_new_findings, set())
    start_time = time.monotonic()
    try:
        with run_server(server), contextlib.closing(ProcessRunner(command, timeout, is_interactive=True)) as runner:
            server.failure = runner.run_command(server.environment()).failure_reason
    except KeyboardInterrupt:
        _print_recording_outcome(server)
        raise
    failure, seconds = format_failure(server.failure), time.monotonic() - start_time
    results = [
        result._replace(failure=failure, seconds=seconds, command=command_line)
        for result in get_workspace_results(server, name)
    ]
    results = [apply_baseline(result, server.path) for result in results]
    summary.print_line(summary.format_workspace_reports(results) if len(results) > 1 else f"\n{results[0].report}")
    if failure and not server.records:
        summary.print_line(f"\n{failure}")
    summary.print_baseline_outcome()
    _print_recording_outcome(server)
    return write_reports(results, build_json_report(results, "workspaces") if len(results) > 1 else results[0].report)


def _print_recording_outcome(server: CassetteServer) -> None:
    if server.records:
        failure = f"The recording failed: {server.failure}. " if server.failure else ""
        summary.print_line("\n" + escape_text(failure + server.outcome))


def _print_new_findings(printed_keys: set[tuple[int, str, int]], workspace: Workspace) -> None:
    """Print the findings of `workspace` that are not in `printed_keys`, and add them to it."""
    if not any(exchange.observations for exchange in workspace.ledger.exchanges[-1:]):
        return
    for finding in workspace.build_report().findings:
        if (key := (id(workspace), finding.cause, finding.request)) not in printed_keys:
            printed_keys.add(key)
            with contextlib.suppress(OSError):
                click.echo(f"thinkcheck: {finding}", err=True)
