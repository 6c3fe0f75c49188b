"""Write to standard output on a separate thread, so that a slow, full or closed stream blocks no request."""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

import click

from thinkcheck.common.text import escape_text, format_count

_MAX_QUEUED_LINES = 10_000
_LINES_PER_BATCH, _BYTES_PER_WRITE = 200, 4096
_BATCH_INTERVAL_SECONDS = 0.02
# At exit, output that makes no progress for this long is assumed to have no reader.
_STALL_TIMEOUT_SECONDS = 2


class BackgroundPrinter:
    def __init__(self) -> None:
        self._queue: deque[Callable[[], str]] = deque()
        self._dropped_count = self._reported_drop_count = self._written_byte_count = 0
        self._is_closing = False
        self._has_work = threading.Event()
        # Unbuffered: Python cannot exit while a thread is blocked in a buffered write.
        self._stream = sys.stdout and getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
        self._thread = threading.Thread(target=self._drain_queue, name="thinkcheck-output", daemon=True)
        self._thread.start()

    def print_line(self, text: str) -> None:
        self._queue.append(lambda: text)
        self._has_work.set()

    def offer_line(self, format_line: Callable[[], str]) -> None:
        """Queue `format_line`, which is called on the printer's thread. Drop it if the queue is full."""
        if len(self._queue) >= _MAX_QUEUED_LINES:
            self._dropped_count += 1
            return
        self._queue.append(format_line)
        if not self._has_work.is_set():
            self._has_work.set()

    def close(self) -> None:
        """Wait until the queue is written, or the stream stalls."""
        self._is_closing = True
        self._has_work.set()
        previous_byte_count = -1
        with contextlib.suppress(KeyboardInterrupt):  # A second Ctrl-C must not change the exit status.
            while self._thread.is_alive() and previous_byte_count != self._written_byte_count:
                previous_byte_count = self._written_byte_count
                self._thread.join(_STALL_TIMEOUT_SECONDS)

    def _drain_queue(self) -> None:
        while True:
            self._has_work.wait()
            self._has_work.clear()
            is_closing = self._is_closing
            while self._queue:
                lines = [_format_safely(self._queue.popleft()) for _ in range(min(_LINES_PER_BATCH, len(self._queue)))]
                if drop_count := self._dropped_count - self._reported_drop_count:
                    self._reported_drop_count += drop_count
                    lines.append(f"({format_count(drop_count, 'request')} not shown: the output was not read in time)")
                self._write_text("".join(f"{line}\n" for line in lines if line))
            if is_closing:
                return
            time.sleep(_BATCH_INTERVAL_SECONDS)

    def _write_text(self, text: str) -> None:
        if not self._stream:
            return
        data = (text if self._stream.isatty() else click.unstyle(text)).encode(sys.stdout.encoding, "backslashreplace")
        offset = 0
        while offset < len(data):
            try:
                size = self._stream.write(data[offset : offset + _BYTES_PER_WRITE]) or 0
            except OSError:  # The parent process may have read the first line and closed the pipe.
                self._stream = None
                return
            if not size:  # A non-blocking stream is full.
                time.sleep(_BATCH_INTERVAL_SECONDS)
            offset += size
            self._written_byte_count += size


def _format_safely(format_line: Callable[[], str]) -> str:
    try:
        return format_line()
    except Exception as error:  # It would end the thread, and lose all later lines and the report.
        return f"(a line could not be formatted: {escape_text(repr(error))})"
