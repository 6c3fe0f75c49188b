"""Read a recording in any format, and write a file atomically."""

import contextlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from thinkcheck.cassettes.formats import native
from thinkcheck.cassettes.formats.detection import describe_unusable_log, has_signed_request, resembles_recording
from thinkcheck.cassettes.formats.ordering import sort_interactions
from thinkcheck.cassettes.formats.readers import EntryReader
from thinkcheck.cassettes.interaction import (
    MAX_FILE_BYTES,
    CassetteError,
    Interaction,
    decompress_body,
)
from thinkcheck.common.documents import DocumentError, decode_text, load_json, load_yaml

NO_REQUESTS = "it contains no requests in a supported format"

_NON_WHITESPACE = re.compile(r"\S")
_CASSETTE_KEY = re.compile(rb'\s*\{.*?"%b"\s*:' % native.VERSION_KEY.encode(), re.DOTALL)


class NotARecordingError(CassetteError):
    """The file contains something other than HTTP traffic."""


class UnsupportedFormatError(CassetteError):
    """The file contains requests with thinking, in a format for which there is no reader."""


class UnusableLogError(UnsupportedFormatError):
    """The file is a known kind of log that lacks what the check needs."""


class Recording(NamedTuple):
    interactions: list[Interaction]
    # What vcrpy stores beside the interactions.
    metadata: dict[str, Any]


class FileVersion(NamedTuple):
    """Changes whenever the file is written, replaced or touched."""

    inode: int
    size: int
    modified_ns: int


def read_recording(path: Path) -> Recording:
    data = _read_file(path)
    with naming_file(path):
        return parse_recording(native.repair_tail(data) if ".partial" in path.name else data)


def read_json_object(path: Path) -> dict[str, Any]:
    data = _read_file(path)
    with naming_file(path):
        try:
            value = load_json(decode_text(decompress_body(data)))
        except DocumentError as error:
            raise CassetteError(str(error)) from None
        if not isinstance(value, dict):
            raise CassetteError("it is not a JSON object")
    return value


@contextlib.contextmanager
def naming_file(path: Path) -> Iterator[None]:
    """Turn an error in reading `path` into a `CassetteError` whose message names the file."""
    try:
        yield
    except CassetteError as error:
        error.args = (f"Cannot read {path}: {error}.",)
        raise
    except OSError as error:
        raise CassetteError(f"Cannot read {path}: {error.strerror}.") from None


def _read_file(path: Path) -> bytes:
    with naming_file(path):
        return path.read_bytes()


def parse_recording(data: bytes, entries: EntryReader | None = None) -> Recording:
    """With `entries`, a malformed entry is added to its `errors` instead of raising, and the order is the file's."""
    data = decompress_body(data, limit=MAX_FILE_BYTES)
    if data.startswith(b"version https://git-lfs"):
        raise CassetteError("it is a Git LFS pointer; run `git lfs pull`")
    try:
        return _parse_text(decode_text(data), entries)
    except (DocumentError, NotARecordingError) as error:
        raise classify_unreadable(data, error) from None


def classify_unreadable(data: bytes, error: ValueError) -> CassetteError:
    """Return the error for a file that starts with `data`, in which `error` prevented reading any request."""
    if description := describe_unusable_log(data):
        return UnusableLogError(description)
    if isinstance(error, DocumentError) and (resembles_recording(data) or has_signed_request(data)):
        return CassetteError(str(error))
    if has_signed_request(data):
        return UnsupportedFormatError(
            "it has requests with thinking, but in an unsupported format; log each request body as one line of JSON"
        )
    return NotARecordingError(str(error))


def _parse_text(text: str, entries: EntryReader | None) -> Recording:
    if not text.strip():
        raise NotARecordingError("it is empty")
    reader = entries or EntryReader()
    try:
        is_native = re.match(rf'\s*\{{\s*"{native.VERSION_KEY}"', text)
        is_json = text.lstrip().startswith(("{", "["))
        documents = [] if is_native else _load_json_values(text) if is_json else load_yaml(text, "1.2")
        first = documents[0] if documents and isinstance(documents[0], dict) else {}
        if is_native or native.VERSION_KEY in first:  # A formatter may have sorted its keys.
            reader.is_cassette = True
            return Recording(*native.load_cassette(text.encode()))
        interactions = [interaction for document in documents for interaction in reader.read_document(document)]
    except RecursionError:
        raise DocumentError("it is nested too deeply") from None
    if not reader.is_recording:
        raise NotARecordingError(NO_REQUESTS)
    if reader.errors and not (entries and interactions):
        raise CassetteError(reader.errors[0])
    metadata = first.get("metadata") if reader.is_cassette else None
    return Recording(
        interactions if entries else sort_interactions(interactions), metadata if isinstance(metadata, dict) else {}
    )


def _load_json_values(text: str) -> list[Any]:
    """Load one JSON value, or several separated by whitespace."""
    decoder, values, position = json.JSONDecoder(), [], 0
    try:
        while start := _NON_WHITESPACE.search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            values.append(value)
    except ValueError as error:
        raise DocumentError(f"it is not valid JSON ({error})") from None
    return values


def check_is_cassette(path: Path) -> None:
    """Raise `CassetteError` unless `path` is a thinkcheck cassette, intact or damaged."""
    # Without a byte order mark, and without the zero bytes of UTF-16.
    if not _CASSETTE_KEY.match(_read_file(path).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")):
        raise CassetteError(f"{path} is not a thinkcheck cassette. Convert it, or record to another path.")


def get_version(path: Path) -> FileVersion | None:
    """Return None if there is no file at `path`."""
    try:
        status = path.stat()
    except OSError:
        return None
    return FileVersion(status.st_ino, status.st_size, status.st_mtime_ns)


@contextlib.contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Exclude other writers of `path`. The lock is on its directory, since a write replaces the file's inode."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            # Some network file systems cannot lock a directory.
            with contextlib.suppress(OSError):
                descriptor = os.open(path.resolve().parent, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file atomically. A symbolic link keeps pointing to it, and it keeps its permissions."""
    target = path.resolve()
    temporary_path = target.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, temporary_path)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise CassetteError(f"Cannot write {path}: {error.strerror}.") from None


def check_writable(path: Path) -> None:
    """Raise `CassetteError` before any request is paid for if `path` cannot be written."""
    if path.is_dir():
        raise CassetteError(f"Cannot write {path}: it is a directory.")
    directory = next(parent for parent in path.resolve().parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise CassetteError(f"Cannot write {path}: {directory} is not a writable directory.")
