"""Advance the wall clock of the code under test. Monotonic clocks, and therefore timeouts, are unaffected."""

import glob
import importlib.util
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from time_machine import Traveller

_STARTUP_DIRECTORY = Path(__file__).with_name("startup")
_LIBFAKETIME_PATTERNS = ("/usr/lib*/faketime", "/usr/lib/*/faketime", "/usr/local/lib/faketime")
_LIBFAKETIME_OPTIONS = {"FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1", "NO_FAKE_STAT": "1"}
_NODE_PROGRAMS = ("node", "npm", "npx", "pnpm", "yarn", "tsx")


class WallClock:
    """Controls subprocesses through an offset file, and with `includes_own_process`, this process too."""

    def __init__(self) -> None:
        self.includes_own_process = True
        # If True, a change of this process's clock is no evidence that the code under test follows it.
        self.expects_subprocess = False
        self._patches = ExitStack()
        self._offset_seconds = 0
        self._offset_path: Path | None = None
        self._traveller: Traveller | None = None
        self._has_moved = False

    @property
    def has_moved(self) -> bool:
        """True if the clock was advanced, and there is evidence that the code under test follows it."""
        if not self._has_moved and self._offset_seconds and (path := self._offset_path):
            # libfaketime gives no sign other than reading the file, whose access time `_write_offset` sets to 0.
            self._has_moved = path.with_suffix(".loaded").exists() or path.stat().st_atime > 0
        return self._has_moved

    def advance(self, seconds: int) -> None:
        self._has_moved = self.has_moved
        self._offset_seconds += seconds
        if self._offset_path:
            self._write_offset(self._offset_path)
        if self.includes_own_process:
            has_moved = self._advance_own_process(seconds)
            self._has_moved |= has_moved and not self.expects_subprocess

    def _advance_own_process(self, seconds: int) -> bool:
        """Return False if the test controls the clock itself, with freezegun or with a later time-machine call."""
        from unittest.mock import patch

        import time_machine

        start_time = time.time()
        if self._traveller is None:
            try:
                self._traveller = self._patches.enter_context(time_machine.travel(start_time))
            except RuntimeError:
                return False
            # time-machine does not patch these two.
            ctime, asctime = time.ctime, time.asctime
            self._patches.enter_context(patch("time.ctime", lambda *now: ctime(*now or [time.time()])))
            self._patches.enter_context(patch("time.asctime", lambda *now: asctime(*now or [time.localtime()])))
        self._traveller.shift(seconds)
        return time.time() - start_time > seconds / 2

    def _write_offset(self, path: Path) -> None:
        temporary_path = path.with_suffix(".new")
        temporary_path.write_text(f"+{self._offset_seconds}\n")
        os.utime(temporary_path, (0, temporary_path.stat().st_mtime))
        temporary_path.replace(path)

    def build_environment(self, environment: Mapping[str, str], program: str | None = None) -> dict[str, str]:
        """Return the variables to set in `environment` so that Python, Node.js and `program` follow this clock."""
        if self._offset_path is None:
            self._offset_path = Path(tempfile.mkdtemp(prefix="thinkcheck-"), "offset")
            self._write_offset(self._offset_path)

        def prepend_value(name: str, value: str, separator: str) -> dict[str, str]:
            current = environment.get(name, "")
            return {name: current if value in current else separator.join(filter(None, [value, current]))}

        spec = importlib.util.find_spec("time_machine")
        assert spec
        variables = {
            "THINKCHECK_CLOCK_FILE": str(self._offset_path),
            "THINKCHECK_CLOCK_LIBRARY": str(Path(str(spec.origin)).parents[1]),
        }
        variables |= prepend_value("PYTHONPATH", str(_STARTUP_DIRECTORY), os.pathsep)
        variables |= prepend_value("NODE_OPTIONS", f'--require "{_STARTUP_DIRECTORY.as_posix()}/preload.cjs"', " ")
        if program and _needs_libfaketime(program) and (library := _find_libfaketime()):
            variables |= prepend_value("LD_PRELOAD", library, ":") | _LIBFAKETIME_OPTIONS
            variables["FAKETIME_TIMESTAMP_FILE"] = str(self._offset_path)
        return variables

    def rewind(self) -> None:
        """Return to the real time. `has_moved` keeps its value, for the report."""
        if self._offset_seconds:
            self._has_moved = self.has_moved
            self._patches.close()
            self._offset_seconds, self._traveller = 0, None
            if self._offset_path:
                self._write_offset(self._offset_path)

    def close(self) -> None:
        """Return to the real time, and delete the offset file."""
        self.rewind()
        if self._offset_path:
            shutil.rmtree(self._offset_path.parent, ignore_errors=True)
            self._offset_path = None


def _needs_libfaketime(program: str) -> bool:
    """Return False for a Node.js program, and for a program of this Python environment."""
    path = Path(shutil.which(program) or program).absolute()
    return path.name not in _NODE_PROGRAMS and path.parent != Path(sys.executable).parent


def _find_libfaketime() -> str | None:
    paths = (path for pattern in _LIBFAKETIME_PATTERNS for path in glob.glob(f"{pattern}/libfaketimeMT.so.1"))
    return next(paths, None)
