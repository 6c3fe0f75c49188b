"""Find and read the logs under some paths, and merge the files that share conversations."""

import contextlib
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from thinkcheck.cassettes.formats import claude_code, files, native
from thinkcheck.cassettes.formats.bedrock import StoredBodies
from thinkcheck.cassettes.formats.detection import YAML_CASSETTE_KEY, IgnoredPath, find_recordings, get_unrotated_path
from thinkcheck.cassettes.formats.lines import LineReader, iter_lines
from thinkcheck.cassettes.formats.ordering import sort_by_timestamp
from thinkcheck.cassettes.formats.readers import EntryReader
from thinkcheck.cassettes.interaction import MAX_FILE_BYTES, CassetteError, Interaction
from thinkcheck.cassettes.logs.linking import ReplyLinker
from thinkcheck.cassettes.logs.log import Log, LogIndex, group_by_shared_keys
from thinkcheck.cassettes.logs.records import Record, iter_used_keys
from thinkcheck.cassettes.normalization import RecorderNormalizations

_HEAD_LENGTH = 1 << 16
# A larger file in which no line is a request is not loaded as a whole.
_MAX_SECOND_ATTEMPT_BYTES = 32 << 20
_DOCUMENT_START = re.compile(r"\s*(?:\{|\[\s*[{\]])")

# Takes a phase, a file, and the fraction of that phase that is complete.
type ProgressCallback = Callable[[str, Path, float], None]


class UnreadableFile(NamedTuple):
    path: Path
    error: CassetteError
    # Whether the user named it, and not its directory.
    is_named: bool


def iter_logs(
    paths: Iterable[str | os.PathLike[str]], index: LogIndex, on_progress: ProgressCallback
) -> Iterator[Log | UnreadableFile | IgnoredPath]:
    """Yield each cassette as it is read, and then the logs, any of which may continue another."""
    named_paths = list(map(Path, paths))
    named_real_paths = set(map(os.path.realpath, named_paths))
    logs: list[Log] = []
    body_files: defaultdict[Path, list[Path]] = defaultdict(list)
    stored_body_paths: set[Path] = set()
    for item in _iter_files(named_paths, named_real_paths):
        if not isinstance(item, Path):
            yield item
        elif claude_code.is_body_file(item):
            body_files[item.parent].append(item)
        elif item not in stored_body_paths:
            try:
                with files.naming_file(item), item.open("rb") as file:
                    stored_bodies = StoredBodies(item.parent)
                    seekable_file = file if file.seekable() else io.BytesIO(file.read())
                    log = _FileReader(item, seekable_file, index, stored_bodies, on_progress).read_log()
                    stored_body_paths |= stored_bodies.used_paths
            except CassetteError as error:
                yield UnreadableFile(item, error, os.path.realpath(item) in named_real_paths)
                continue
            if log.is_cassette:
                yield log
            else:
                logs.append(log)
    yield from _merge_logs([log for log in logs if log.path not in stored_body_paths], index, named_paths)
    for directory, body_paths in body_files.items():
        yield _read_body_files(directory, body_paths, index, on_progress)


def _iter_files(named_paths: list[Path], named_real_paths: set[str]) -> Iterator[Path | UnreadableFile | IgnoredPath]:
    visited = set()
    for named_path in named_paths:
        for item in find_recordings(named_path) if named_path.is_dir() else [named_path]:
            if isinstance(item, OSError):
                error = CassetteError(f"Cannot read {item.filename}: {item.strerror}.")
                yield UnreadableFile(Path(item.filename), error, is_named=False)
            elif isinstance(item, IgnoredPath):
                if os.path.realpath(item.path) not in named_real_paths:
                    yield item
            elif (real_path := os.path.realpath(item)) not in visited:
                visited.add(real_path)
                yield item


class _FileReader(NamedTuple):
    path: Path
    file: BinaryIO
    log_index: LogIndex
    stored_bodies: StoredBodies
    on_progress: ProgressCallback

    def read_log(self) -> Log:
        """Read the file by line or as one document, whichever its start suggests, and otherwise the other way."""
        head = self._read_head()
        is_yaml = self.path.suffix in (".yaml", ".yml") or bool(YAML_CASSETTE_KEY.search(head))
        is_read_by_line = not is_yaml and (not _DOCUMENT_START.match(head) or _starts_with_json_line(head))
        if is_read_by_line and (log := self._read_lines()):
            return log
        try:
            return self._read_document(head, _MAX_SECOND_ATTEMPT_BYTES if is_read_by_line else MAX_FILE_BYTES)
        except CassetteError:
            if not (is_yaml or is_read_by_line or native.VERSION_KEY in head) and (log := self._read_lines()):
                return log
            raise

    def _read_head(self) -> str:
        """Return the first lines. If the data is damaged, reading the rest reports that."""
        head = ""
        with contextlib.suppress(EOFError, CassetteError), contextlib.closing(iter_lines(self.file)) as lines:
            while len(head) < _HEAD_LENGTH and (line := next(lines, "")):
                head += line
        return head

    def _read_lines(self) -> Log | None:
        reader, size = LineReader(EntryReader(self.stored_bodies)), self.file.seek(0, os.SEEK_END)

        def iter_interactions() -> Iterator[tuple[Path, int, Interaction]]:
            for line, interaction in reader.read_file(self.file):
                self.on_progress("reading", self.path, self.file.tell() / size)
                yield self.path, line, interaction

        log = self.log_index.build_log(self.path, iter_interactions())
        log.skipped_records, log.is_truncated = reader.entries.errors, reader.is_truncated
        log.is_cassette = reader.entries.is_cassette
        return log if log.records or reader.entries.is_recording else None

    def _read_document(self, head: str, max_bytes: int) -> Log:
        if self.file.seek(0, os.SEEK_END) > max_bytes:
            if max_bytes == MAX_FILE_BYTES:
                raise CassetteError(f"it is one document of more than {max_bytes >> 20} MB; use JSON Lines")
            raise files.classify_unreadable(head.encode(errors="replace"), ValueError(files.NO_REQUESTS))
        self.file.seek(0)
        data, entries = self.file.read(), EntryReader(self.stored_bodies)
        recording = files.parse_recording(native.repair_tail(data) if ".partial" in self.path.name else data, entries)
        log = self.log_index.build_log(self.path, ((self.path, 0, item) for item in recording.interactions))
        log.skipped_records, log.is_cassette = entries.errors, entries.is_cassette
        return log


def _starts_with_json_line(head: str) -> bool:
    first_line, _, rest = head.lstrip().partition("\n")
    try:
        return bool(rest.strip() or len(first_line) >= _HEAD_LENGTH) and isinstance(json.loads(first_line), dict)
    except ValueError, RecursionError:
        return False


def _read_body_files(directory: Path, paths: list[Path], index: LogIndex, on_progress: ProgressCallback) -> Log:
    pairs, errors = claude_code.pair_body_files(paths), []

    def iter_interactions() -> Iterator[tuple[Path, int, Interaction]]:
        for count, (request_path, response_path) in enumerate(pairs):
            on_progress("reading", directory, count / len(pairs))
            try:
                yield request_path, 0, claude_code.read_exchange(request_path, response_path)
            except CassetteError as error:
                errors.append(str(error).rstrip("."))

    log = index.build_log(directory, iter_interactions())
    log.skipped_records = errors
    return log


def _merge_logs(logs: list[Log], index: LogIndex, named_paths: list[Path]) -> Iterator[Log]:
    """Merge body files, rotated files, and a file with those that have the start of its history."""
    if len(logs) < 2:
        yield from logs
        return
    named, required, provided = set(named_paths), {}, {}
    for log in logs:
        linker = index.link_replies(log)
        required[log] = _find_required_keys(log, set(linker.iter_unknown_keys()))
        provided[log] = {key for record in log.records for key in _list_provided_keys(record, linker, index.as_model)}
    # A request without a reply may be answered in any other single request of its directory, or that is named.
    single_request_keys = {
        log: {log.path.parent, "named" if log.path in named else log.path}
        for log in logs
        if len(log.records) == 1 and log.records[0].is_message
    }
    for log, keys in single_request_keys.items():
        required[log] |= keys
        provided[log] |= keys if log.records[0].lacks_reply else set()
    shared_keys = set().union(*required.values()) & set().union(*provided.values())

    def list_keys(log: Log) -> list[object]:
        return [get_unrotated_path(log.path), *shared_keys & (required[log] | provided[log])]

    for indexes in group_by_shared_keys(map(list_keys, logs)):
        group = [logs[position] for position in indexes]
        yield _combine_logs(group) if len(group) > 1 else group[0]


def _list_provided_keys(record: Record, linker: ReplyLinker, as_model: bool) -> list[object]:
    """Return the hashes by which a request in another file may continue `record`."""
    if link := linker.links.get(record):
        return [link.turn.signature] if link.turn.signature else []
    if record.lacks_reply:
        return [record.prefix, *iter_used_keys(record)]
    reply_keys = [record.prefix ^ record.reply] if record.issued or as_model else []
    # A reply without thinking is recognized by the signatures before it.
    return [*reply_keys, *(record.issued or iter_used_keys(record))] if record.reply else []


def _find_required_keys(log: Log, unknown_signatures: set[int]) -> set[object]:
    """Return the keys of `_list_provided_keys` for the turns whose request is not in `log`."""
    known_prefixes = {record.prefix for record in log.records}
    turns = [turn for record in log.records for turn in record.get_last_turns(1) if turn.prefix not in known_prefixes]
    # A turn without a signature may have lost it, which only its recorded reply can show.
    keys = {turn.prefix ^ turn.content for turn in turns if not turn.signature}
    return {*keys, *unknown_signatures, *(turn.prefix for turn in turns if turn.signature in unknown_signatures)}


def _combine_logs(logs: list[Log]) -> Log:
    records = [record for log in logs for record in log.records]
    try:
        directory = Path(os.path.commonpath([log.path.parent for log in logs]))
    except ValueError:  # Some paths are relative, and some absolute.
        directory = Path()
    flags = zip(*(log.normalizations for log in logs), strict=True)
    return Log(
        directory,
        sort_by_timestamp(records),
        RecorderNormalizations(*map(all, flags)),
        [f"{log.path}: {description}" for log in logs for description in log.skipped_records],
        any(log.is_truncated for log in logs),
        is_ordered=all(record.timestamp is not None for record in records),
    )
