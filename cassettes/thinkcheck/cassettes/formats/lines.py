"""Read a log line by line, so that its size does not matter and a damaged line loses nothing else."""

import gzip
import io
import json
import zlib
from collections.abc import Generator, Iterator
from compression import zstd
from typing import Any, BinaryIO

from thinkcheck.cassettes.formats.detection import has_signed_thinking
from thinkcheck.cassettes.formats.readers import EntryReader
from thinkcheck.cassettes.formats.sdk_log import OPTIONS_MARKER, SdkLogReader
from thinkcheck.cassettes.interaction import GZIP_MAGIC, ZSTD_MAGIC, CassetteError, Interaction
from thinkcheck.wire.request import MAX_BODY_BYTES

_MAX_LINE_LENGTH = 2 * MAX_BODY_BYTES


def iter_lines(file: BinaryIO) -> Generator[str]:
    """Yield the lines of `file` from its start, decompressed and decoded. Raise `EOFError` if it ends early."""
    file.seek(0)
    magic, stream = file.read(4), file
    file.seek(0)
    try:
        if magic.startswith((GZIP_MAGIC, ZSTD_MAGIC)):
            stream = (gzip.open if magic.startswith(GZIP_MAGIC) else zstd.open)(file)  # type: ignore[assignment]
        encoding = json.detect_encoding(stream.read(4))
        stream.seek(0)
        text = io.TextIOWrapper(stream, encoding, "surrogateescape")
        try:
            while line := text.readline(_MAX_LINE_LENGTH):
                if len(line) == _MAX_LINE_LENGTH:
                    raise CassetteError(f"it has a line of more than {_MAX_LINE_LENGTH >> 20} MB")
                yield line
        finally:
            text.detach()
    except UnicodeDecodeError:
        raise EOFError from None
    except (OSError, zlib.error, zstd.ZstdError) as error:
        raise CassetteError(f"its data is damaged ({error})") from None


class LineReader:
    """Reads JSON Lines and the Python SDK's debug log. `entries.errors` describes each record that was skipped."""

    def __init__(self, entries: EntryReader) -> None:
        self.entries = entries
        self.is_truncated = False
        self._sdk_log = SdkLogReader()

    def read_file(self, file: BinaryIO) -> Iterator[tuple[int, Interaction]]:
        """Yield each interaction with its line number."""
        is_unfinished = False
        try:
            for number, line in enumerate(iter_lines(file), 1):
                if line.isspace():
                    continue
                is_unfinished = False
                try:
                    yield from self._read_line(line, number)
                except CassetteError as error:
                    self.entries.errors.append(f"line {number} is {error}")
                    # An invalid last line that is complete has a syntax error, and is not a write in progress.
                    is_unfinished = not line.rstrip(" \t").endswith("}\n")
        except EOFError:
            self.is_truncated = True
        if is_unfinished:
            self.entries.errors.pop()
            self.is_truncated = True
        yield from self._sdk_log.flush_requests()

    def _read_line(self, line: str, number: int) -> Iterator[tuple[int, Interaction]]:
        # A logger may write a timestamp first, and a JSON array with one entry per line has a comma after each.
        start = line.find("{")
        if start >= 0 and '"' not in line[:start]:
            try:
                document = json.loads(line[start:].rstrip().rstrip(",]"))
            except ValueError, RecursionError:
                pass
            else:
                _check_encoding(line)
                if not isinstance(message := _get_sdk_message(document), str):
                    yield from ((number, item) for item in self.entries.read_document(document, f"line {number}"))
                    return
                line = message
        try:
            yield from self._sdk_log.read_line(line, number)
        except CassetteError as error:
            raise CassetteError(f"malformed: {error}") from None
        is_record = line.lstrip().startswith("{") or has_signed_thinking(line.encode(errors="replace"))
        if is_record and OPTIONS_MARKER not in line:
            raise CassetteError("not valid JSON")


def _check_encoding(line: str) -> None:
    try:
        line.isascii() or line.encode()
    except UnicodeEncodeError:
        raise CassetteError("not UTF-8 text; save the file as UTF-8") from None


def _get_sdk_message(document: Any) -> str | None:
    """Return the SDK's message in a record of a structured logger."""
    message = document.get("message") or document.get("msg") or document.get("event")
    is_sdk_message = isinstance(message, str) and message.startswith((OPTIONS_MARKER, "HTTP Response: ", "Encountered"))
    return message if is_sdk_message else None
