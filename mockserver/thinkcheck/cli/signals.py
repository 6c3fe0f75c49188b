"""Turn each signal that ends a command into a prompt `KeyboardInterrupt` in the main thread."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Self

import click

from thinkcheck.cli.process import kill_processes, list_descendants

# These ask a server to finish and print its report. Any other signal aborts it.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ABORT_SIGNALS = tuple(getattr(signal, name) for name in ("SIGHUP", "SIGQUIT", "SIGBREAK") if hasattr(signal, name))
# A terminal and a wrapper such as `uv run` may both deliver one signal. The duplicate must not interrupt the cleanup.
_DUPLICATE_WINDOW_SECONDS = 1.0
_RESEND_INTERVAL_SECONDS = 0.05


class AbortSignal(KeyboardInterrupt):
    """Raised for a signal other than SIGINT and SIGTERM, such as the SIGHUP of a closed terminal."""


def interrupt_on_termination() -> None:
    """Handle the signals until the current command ends. After a signal, kill the processes that it left running."""
    click.get_current_context().with_resource(_SignalHandler())


@contextlib.contextmanager
def suppress_stop_signal() -> Iterator[None]:
    """Let `AbortSignal` propagate, so that closing the terminal does not save an unfinished recording."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if isinstance(interrupt, AbortSignal):
            raise


class _SignalHandler:
    def __init__(self) -> None:
        self._last_signal_number = 0
        self._last_signal_time = -_DUPLICATE_WINDOW_SECONDS
        # Not an `Event`: a handler that interrupts another handler would deadlock on its lock.
        self._is_handled = False
        # This process may inherit children from a shell, such as the `tee` of `> >(tee log)`.
        self._inherited_pids = list_descendants(os.getpid())
        self._started_pids: set[int] = set()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        reader, self._writer = socket.socketpair()
        self._cleanup.enter_context(self._writer).setblocking(False)
        self._cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._writer.fileno()))
        threading.Thread(target=self._wake_main_thread, args=(reader,), name="thinkcheck-signals", daemon=True).start()
        self._previous_hook, sys.unraisablehook = sys.unraisablehook, self._retry_discarded_interrupt
        self._cleanup.callback(setattr, sys, "unraisablehook", self._previous_hook)
        # `nohup` ignores SIGHUP on purpose. A shell ignores SIGINT in every background job, so that is overridden.
        abort_signals = [number for number in _ABORT_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        self._previous_handlers = {
            number: signal.signal(number, self._handle_signal) for number in (*_STOP_SIGNALS, *abort_signals)
        }
        return self

    def __exit__(self, *exception: object) -> None:
        kill_processes(self._started_pids)
        self._is_handled = True
        for number, handler in self._previous_handlers.items():
            # After a signal the process is exiting, and a duplicate must not change its exit status.
            signal.signal(number, signal.SIG_IGN if self._last_signal_number else handler)
        self._cleanup.close()

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        self._is_handled = True
        if time.monotonic() - self._last_signal_time < _DUPLICATE_WINDOW_SECONDS:
            return
        self._last_signal_number, self._last_signal_time = number, time.monotonic()
        # They are listed now, since a process leaves the tree as soon as its parent exits.
        self._started_pids |= list_descendants(os.getpid(), excluded=self._inherited_pids)
        raise KeyboardInterrupt if number in _STOP_SIGNALS else AbortSignal

    def _wake_main_thread(self, reader: socket.socket) -> None:
        """Resend a signal until it is handled.

        Python runs a handler only when the main thread executes code. That thread sleeps on if the signal went to
        another thread, or arrived just before a blocking call.
        """
        with reader:
            while (data := reader.recv(1)) and hasattr(signal, "pthread_kill"):
                while data[0] in (*_STOP_SIGNALS, *_ABORT_SIGNALS) and not self._wait_until_handled():
                    signal.pthread_kill(threading.main_thread().ident or 0, data[0])

    def _wait_until_handled(self) -> bool:
        time.sleep(_RESEND_INTERVAL_SECONDS)
        return self._is_handled

    def _retry_discarded_interrupt(self, unraisable: sys.UnraisableHookArgs) -> None:
        """Python discards an exception that a handler raises inside a finalizer or a garbage collector callback."""
        if not (isinstance(unraisable.exc_value, KeyboardInterrupt) and self._last_signal_number):
            self._previous_hook(unraisable)
            return
        self._last_signal_time = -_DUPLICATE_WINDOW_SECONDS
        self._is_handled = False
        self._writer.send(bytes([self._last_signal_number]))
