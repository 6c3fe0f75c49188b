"""Run the command under test, and kill every process that it started."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

_MAX_OUTPUT_BYTES = 16_000
_TERMINATION_TIMEOUT_SECONDS = 2
# The watchdog kills the running process groups if this process dies without cleanup, as on SIGKILL.
# Each input line adds or removes a group. At the end of its input, it kills the groups that remain.
_WATCHDOG_SOURCE = """
import os, sys
groups = set()
for line in sys.stdin:
    groups ^= {int(line)}
for group in groups:
    try:
        os.killpg(group, 9)
    except OSError:
        pass
"""


class ProcessResult(NamedTuple):
    # Why the command failed, as a clause that other messages can include.
    failure_reason: str | None
    # The end of its captured output.
    output: str = ""


class ProcessRunner:
    """Runs `command` any number of times, from any thread. Call `close` once no run is in progress.

    An interactive command inherits the standard streams, and gets SIGTERM before SIGKILL. Any other command reads
    `stdin`, and its output is captured.
    """

    def __init__(
        self, command: Sequence[str], timeout: float | None, stdin: Path | None = None, *, is_interactive: bool = False
    ) -> None:
        self._command, self._timeout, self._stdin, self._is_interactive = command, timeout, stdin, is_interactive
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._lock = threading.Lock()
        self._is_cancelled = False
        # A command in a new session would lose the terminal.
        self._uses_new_session = hasattr(os, "killpg") and not (is_interactive and os.isatty(0))
        self._watchdog = _start_watchdog() if self._uses_new_session else None

    def run_command(self, environment: Mapping[str, str]) -> ProcessResult:
        if self._is_interactive:
            return ProcessResult(self._run_process(env=environment))
        # A pipe would stay open until every descendant exits.
        with tempfile.TemporaryFile() as output, open(self._stdin or os.devnull, "rb") as stdin:
            failure_reason = self._run_process(env=environment, stdin=stdin, stdout=output, stderr=output)
            start = output.seek(max(0, output.seek(0, os.SEEK_END) - _MAX_OUTPUT_BYTES))
            text = output.read().decode(errors="replace")
            # The first word may be the end of a credential, which no pattern would match.
            return ProcessResult(failure_reason, re.sub(r"\A\S{0,2000}", "…", text) if start else text)

    def cancel_runs(self) -> None:
        """Kill the runs in progress, and make later calls of `run_command` raise."""
        with self._lock:
            self._is_cancelled = True
            for process in self._processes:
                _kill_process_tree(process)

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.communicate()

    def _run_process(self, **popen_options: Any) -> str | None:
        """Run the command until it exits or times out. Return the failure reason, or None if its status is 0."""
        with self._lock:
            if self._is_cancelled:
                raise click.Abort
            try:
                process = subprocess.Popen(self._command, start_new_session=self._uses_new_session, **popen_options)
            except OSError as error:
                raise click.UsageError(f"Cannot start {self._command[0]!r}: {error.strerror}.") from None
            self._toggle_registration(process)
        try:
            status = process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            return f"the command was stopped after {self._timeout:g} seconds (--timeout)"
        finally:
            _kill_process_tree(process, _TERMINATION_TIMEOUT_SECONDS if self._is_interactive else 0)
            with self._lock:
                self._toggle_registration(process)
            process.wait()
        return f"the command exited with status {status}" if status else None

    def _toggle_registration(self, process: subprocess.Popen[bytes]) -> None:
        """Register `process` here and with the watchdog, or unregister it if it is registered."""
        self._processes ^= {process}
        if self._watchdog and self._watchdog.stdin:
            # After a signal, the watchdog may have been killed with the other descendants.
            with contextlib.suppress(BrokenPipeError):
                self._watchdog.stdin.write(b"%d\n" % process.pid)


def _start_watchdog() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _WATCHDOG_SOURCE],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _kill_process_tree(process: subprocess.Popen[bytes], grace_seconds: float = 0) -> None:
    """Kill `process`, its group and its descendants. With `grace_seconds`, first send SIGTERM and wait that long."""
    # They are listed first, since a process leaves the tree as soon as its parent exits.
    descendants = list_descendants(process.pid) if process.returncode is None else set()
    try:
        if grace_seconds:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(grace_seconds)
    finally:
        kill_processes(descendants | (list_descendants(process.pid) if process.returncode is None else set()))
        if hasattr(os, "killpg"):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()


def list_descendants(pid: int, excluded: Collection[int] = ()) -> set[int]:
    """Return the descendants of `pid` in any process group, except the subtrees of `excluded`. Only Linux lists any."""
    descendants: set[int] = set()
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in set(map(int, path.read_text().split())).difference(excluded):
                descendants |= {child, *list_descendants(child, excluded)}
    return descendants


def kill_processes(pids: Iterable[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)
