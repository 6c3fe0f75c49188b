"""The file in which a recording accumulates until it succeeds. It is a valid cassette after every exchange."""

import contextlib
import os
import re
from itertools import count
from pathlib import Path
from typing import Any

from thinkcheck.cassettes.formats import files, native
from thinkcheck.cassettes.interaction import CassetteError


def find_partial_files(cassette_path: Path) -> list[Path]:
    """Return the partial files that earlier or concurrent recordings of `cassette_path` have created."""
    pattern = re.compile(rf"{re.escape(cassette_path.stem)}\.partial(?:-\d+)?{re.escape(cassette_path.suffix)}")
    try:
        return sorted(path for path in cassette_path.parent.iterdir() if pattern.fullmatch(path.name))
    except OSError:
        return []


class PartialFile:
    def __init__(self, cassette_path: Path, metadata: dict[str, Any]) -> None:
        self._cassette_path, self._metadata = cassette_path, metadata
        # None until the first exchange is saved.
        self.path: Path | None = None
        self.exchange_count = 0
        self._writer: native.Writer | None = None
        self._version: files.FileVersion | None = None

    def save_exchanges(self, writer: native.Writer) -> None:
        """Append the exchanges of `writer` that the file lacks. A different `writer` replaces the content.

        After a write error the file keeps its previous content, and the next call tries again.
        """
        if self.path is None or files.get_version(self.path) != self._version:
            self.path, self.exchange_count, self._writer = None, 0, None
        with contextlib.suppress(OSError, CassetteError):
            self.path = self.path or self._create_file()
            if writer is self._writer and self.exchange_count:
                _replace_trailer(self.path, writer.dump_tail(self.exchange_count))
            else:
                files.write_atomically(self.path, writer.dump(self._metadata))
            self._writer, self.exchange_count = writer, len(writer)
        self._version = files.get_version(self.path) if self.path else None
        if not self.exchange_count:
            self.delete_file()

    def delete_file(self) -> None:
        if self.path and files.get_version(self.path) == self._version:
            with contextlib.suppress(OSError):
                self.path.unlink()
        self.path, self.exchange_count = None, 0

    def _create_file(self) -> Path:
        """Use the first free name, since an existing file may be another recording's only copy."""
        cassette = self._cassette_path
        cassette.parent.mkdir(parents=True, exist_ok=True)
        mode = cassette.stat().st_mode & 0o666 | 0o600 if cassette.exists() else 0o666
        for number in count(1):
            path = cassette.with_name(f"{cassette.stem}.partial{f'-{number}' if number > 1 else ''}{cassette.suffix}")
            with contextlib.suppress(FileExistsError):
                path.touch(mode, exist_ok=False)
                break
        return path


def _replace_trailer(path: Path, tail: bytes) -> None:
    with path.open("r+b", buffering=0) as file:
        offset = file.seek(-len(native.TRAILER), os.SEEK_END)
        try:
            remaining = memoryview(tail)
            while remaining:
                remaining = remaining[file.write(remaining) :]
        except OSError:
            file.seek(offset)
            file.write(native.TRAILER)
            file.truncate()
            raise
