"""Makes a Python command's wall clock follow the offset file in THINKCHECK_CLOCK_FILE.

Python imports this module at start-up, through PYTHONPATH. It may run on any Python version, without thinkcheck.
"""

import importlib.machinery
import importlib.util
import os
import select
import sys
import time

_LIBFAKETIME = next((path for path in os.environ.get("LD_PRELOAD", "").split(":") if "libfaketime" in path), "")


def _load_module(name: str, directories: list[str]) -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, directories)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(name)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _follow_offset_file(path: str) -> None:
    if importlib.util.find_spec("time_machine") is None:
        # thinkcheck's own copy also loads in another environment with the same Python version.
        for name in ("_time_machine", "time_machine"):
            _load_module(name, [os.environ["THINKCHECK_CLOCK_LIBRARY"]])
    import time_machine

    if _LIBFAKETIME:
        # Start again without it, so that the offset applies once.
        os.environ["LD_PRELOAD"] = os.environ["LD_PRELOAD"].replace(_LIBFAKETIME, "")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])

    def get_time_ns() -> int:
        try:
            with open(path, "rb") as file:
                offset_seconds = int(file.read())
        except OSError:  # The process has outlived the mock.
            offset_seconds = 0
        return time_machine.escape_hatch.time.time_ns() + offset_seconds * 10**9

    traveller = time_machine.travel(0).start()
    # `shift` would need a signal from the mock before each response. Reading the file on each call needs none.
    traveller.time_ns = get_time_ns  # type: ignore[method-assign]
    # time-machine does not patch these two.
    ctime, asctime = time.ctime, time.asctime
    time.ctime = lambda *seconds: ctime(*seconds or [time.time()])
    time.asctime = lambda *fields: asctime(*fields or [time.localtime()])
    open(path + ".loaded", "wb").close()


def _sleep(seconds: float) -> None:
    select.select([], [], [], seconds)


def _start() -> None:
    try:
        _follow_offset_file(os.environ["THINKCHECK_CLOCK_FILE"])
    except ImportError, KeyError, OSError:
        if _LIBFAKETIME:
            # Under libfaketime 0.9.10, `time.sleep` raises EINVAL.
            time.sleep = _sleep  # type: ignore[assignment]
    other_directories = [directory for directory in sys.path if directory != os.path.dirname(__file__)]
    if importlib.machinery.PathFinder.find_spec("sitecustomize", other_directories):
        _load_module("sitecustomize", other_directories)


_start()
