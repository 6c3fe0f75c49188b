"""Report files. A report replaces only a report of its own format, and no other file is deleted or overwritten."""

import contextlib
import json
import os
import re
from pathlib import Path
from xml.etree import ElementTree

MARKDOWN_START, MARKDOWN_END = "<!-- thinkcheck summary -->", "<!-- end of thinkcheck summary -->"

_JSON_REPORT_KEYS = {"verdict", "requests", "blocks_checked", "findings", "notes", "allowed"}
_JSON_DIFF_KEYS = {"verdict", "differences", "notes"}
_HTML_REPORT_START = re.compile(
    rb"<!doctype html>.{0,200}<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none';"
    rb".{0,1000}<title>thinkcheck</title>",
    re.DOTALL,
)
_HEAD_SIZE = 2048


def is_report(path: Path, report_format: str) -> bool:
    """Return True if `path` is a regular file that contains a thinkcheck report in `report_format`."""
    if not path.is_file():
        return False
    with contextlib.suppress(OSError, ValueError, RecursionError, ElementTree.ParseError), path.open("rb") as file:
        head = file.read(_HEAD_SIZE)
        if report_format == "json":
            keys = json.loads(path.read_bytes()).keys() if head.startswith(b"{") else set()
            return keys >= _JSON_REPORT_KEYS or keys == _JSON_DIFF_KEYS
        if report_format == "markdown":
            # Anything after the end marker is another program's output.
            text = (head + file.read()).decode().strip() if head.startswith(MARKDOWN_START.encode()) else ""
            return text.endswith(MARKDOWN_END) and text.count(f"\n{MARKDOWN_END}") == 1
        if report_format == "html":
            return bool(_HTML_REPORT_START.match(head))
        if b'<testsuite name="thinkcheck"' in head:
            # Reject another tool's suite of the same name, and a file into which other suites were merged.
            root = ElementTree.parse(path).getroot()
            return len(root) == 1 and not root.attrib and {case.get("classname") for case in root[0]} == {"thinkcheck"}
    return False


def get_overwrite_error(path: Path, report_format: str) -> str | None:
    """Return an error message if `path` is a non-empty file that is not a `report_format` report."""
    if not path.is_file() or not path.stat().st_size or is_report(path, report_format):
        return None
    name = os.fsencode(path).decode(errors="replace")
    problem = f"{name} is not a thinkcheck --{report_format} report, so it is not overwritten"
    return f"{problem}. Delete it or choose another path."


def check_writable(path: Path) -> None:
    """Raise ValueError if no file can be written at `path`, so that a long run does not end in a write error."""
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise ValueError(f"cannot write into {directory}")
    if path.is_dir():
        raise ValueError(f"{path} is a directory")


def write_report(path: Path, data: bytes) -> None:
    """Write `data` and a newline, or raise ValueError. A failed or interrupted write leaves no partial file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data + b"\n")
    except BaseException as error:
        delete_file(path)
        if isinstance(error, OSError):
            raise ValueError(f"Cannot write {path}: {error.strerror}.") from None
        raise


def delete_file(path: Path) -> None:
    """Delete a regular file, or the target of a link to one. Truncate it if it cannot be deleted, as a mount cannot."""
    if path.is_file():
        try:
            path.resolve().unlink()
        except OSError:
            with contextlib.suppress(OSError):
                path.write_bytes(b"")
