"""A workspace's queue of scripted replies, and the script file that it reloads."""

import inspect
import json
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from thinkcheck.common.config_validation import ConfigError, convert_config
from thinkcheck.common.documents import DocumentError, decode_text, find_line, load_json, load_yaml
from thinkcheck.common.text import escape_text, truncate_text
from thinkcheck.replies.script import Prompt, ReplyFunction, ReplySpec, ScriptedReply, ScriptEntry, parse_script_reply
from thinkcheck.wire import errors
from thinkcheck.wire.codec import encode_json
from thinkcheck.wire.request import Request

FORMAT_VERSION = 1
MAX_REPLIES = 10_000
MAX_BYTES = 64 << 20
MAX_FILE_BYTES = 8 << 20
_MAX_ALIASED_VALUES = 1_000_000


@dataclass(slots=True, eq=False)
class _QueueItem:
    entry: ScriptEntry
    size_bytes: int = 0
    use_count: int = 0


class ScriptQueue:
    """The first entry that matches a request answers it. Queued entries precede those from a file."""

    def __init__(self, seed: int) -> None:
        # These dictionaries are ordered sets.
        self._queued_items: dict[_QueueItem, None] = {}
        self._file_items: dict[_QueueItem, None] = {}
        self._file_entries: Sequence[ScriptEntry] = ()
        self._size_bytes = 0
        self._rng = random.Random(seed)

    def add(self, entries: Sequence[ScriptEntry]) -> None:
        """Queue all of `entries`, or raise `ValueError` and queue none."""
        items = [_QueueItem(entry, 0 if callable(entry) else len(encode_json(entry))) for entry in entries]
        size_bytes = self._size_bytes + sum(item.size_bytes for item in items)
        if len(self._queued_items) + len(items) > MAX_REPLIES or size_bytes > MAX_BYTES:
            raise ValueError(
                f"A workspace is limited to {MAX_REPLIES} scripted replies and {MAX_BYTES >> 20} MB, so none of "
                f"these {len(items)} was queued. Repeat a reply with `times`, or reset the workspace."
            )
        self._queued_items |= dict.fromkeys(items)
        self._size_bytes = size_bytes

    def set_file_entries(self, entries: Sequence[ScriptEntry]) -> None:
        """Replace the script file's entries and reset their use counts, unless `entries` is the current object."""
        if entries is not self._file_entries:
            self._file_entries, self._file_items = entries, dict.fromkeys(map(_QueueItem, entries))

    def take_reply(self, request: Request, *, faults_only: bool = False) -> ReplySpec | None:
        """Consume and return the first matching reply. An entry with only delays is merged into the next match."""
        delays = None
        for item, reply in self._iter_matches(Prompt(request)):
            if (
                (delays and reply.is_only_delay)
                or (faults_only and reply.content is not None)
                or not _can_answer(reply, request)
            ):
                continue
            self._record_use(item)
            if reply.is_only_delay:
                delays = reply
            elif delays:
                tokens_per_second = reply.tokens_per_second or delays.tokens_per_second
                return replace(reply, delay=reply.delay or delays.delay, tokens_per_second=tokens_per_second)
            else:
                return reply
        return delays

    def _iter_matches(self, prompt: Prompt) -> Iterator[tuple[_QueueItem, ReplySpec]]:
        for item in [*self._queued_items, *self._file_items]:
            entry = item.entry
            if not isinstance(entry, ScriptedReply):
                if reply := _call_reply_function(entry, prompt):
                    yield item, reply
            elif entry.when and not entry.when.matches_prompt(prompt):
                continue
            elif entry.rate is None or self._rng.random() < entry.rate:
                yield item, entry.sequence[item.use_count % len(entry.sequence)] if entry.sequence else entry

    def _record_use(self, item: _QueueItem) -> None:
        """Count one use of `item`, and remove it if that was its last."""
        item.use_count += 1
        if isinstance(item.entry, ScriptedReply) and item.use_count == item.entry.max_uses:
            self._size_bytes -= item.size_bytes
            self._queued_items.pop(item, None)
            self._file_items.pop(item, None)


def _can_answer(reply: ReplySpec, request: Request) -> bool:
    """Return False for a connection fault in a batch, and for ordinary content in reply to a compaction request."""
    if request.endpoint == "batch" and (reply.disconnect or reply.stall):
        return False
    return request.body.compaction is None or not reply.content or reply.is_only_compaction


def _call_reply_function(function: ReplyFunction, prompt: Prompt) -> ReplySpec | None:
    """Return the validated result of `function(prompt)`. Any exception becomes an `ApiError`."""
    try:
        result = function(prompt)
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError("it must not be `async`")
        return None if result is None else parse_script_reply(result)
    except BaseException as error:  # Even `pytest.fail` must not end the server's thread.
        name = getattr(function, "__name__", type(function).__name__)
        reason = f"the script's function `{name}` failed: {type(error).__name__}: {truncate_text(str(error), 400)}"
        raise errors.NO_SAFE_REPLY("", reason=reason) from None


class _ScriptDocument(msgspec.Struct, forbid_unknown_fields=True):
    format: Literal["thinkcheck-script"]
    version: Literal[1]
    replies: Annotated[list[ScriptedReply], msgspec.Meta(max_length=MAX_REPLIES)]


class ScriptFile:
    """A script file, which must be valid initially. After an invalid edit, `replies` keeps the last valid version."""

    def __init__(self, path: Path) -> None:
        self._display_path, self._path = escape_text(str(path)), path.absolute()
        self._lock = threading.Lock()
        self._data: bytes | None = self._read_file()
        self.replies = self._parse_file(self._data)
        self.error_message = ""
        # Called with a message for each reload and each new error.
        self.listener: Callable[[str], None] = lambda message: None

    def refresh(self) -> None:
        """Reload the file if its bytes changed (two saves can share a size and timestamp), or set `error_message`."""
        with self._lock:
            previous_data, self._data = self._data, None
            try:
                self._data = self._read_file()
                if self._data != previous_data:
                    self.replies, self.error_message = self._parse_file(self._data), ""
                    self.listener(f"Reloaded {self._display_path}.")
            except ValueError as error:
                error_message = f"{str(error).removesuffix('.')}\n  The last valid version is still in use."
                if error_message != self.error_message:
                    self.error_message = error_message
                    self.listener(error_message)

    def _read_file(self) -> bytes:
        try:
            if self._path.stat().st_size > MAX_FILE_BYTES or not self._path.is_file():
                raise ValueError(f"{self._display_path}: a script must be a file of at most {MAX_FILE_BYTES >> 20} MB.")
            return self._path.read_bytes()
        except OSError as error:
            raise ValueError(f"Cannot read the script {self._display_path}: {error.strerror}.") from None

    def _parse_file(self, data: bytes) -> list[ScriptedReply]:
        """Return the replies in `data`, or raise `ValueError` with the path and line number."""
        line: int | None = None
        try:
            text = decode_text(data)
            return _convert_document(load_json(text) if self._path.suffix.lower() == ".json" else _load_yaml(text))
        except DocumentError as error:
            line, error_message = error.line, error.problem
        except ConfigError as error:
            line, error_message = find_line(text, error.steps), str(error)
        except RecursionError:
            error_message = "it is nested too deeply"
        except (ValueError, TypeError, msgspec.MsgspecError) as error:
            error_message = str(error).partition("\n")[0]
        raise ValueError(f"{self._display_path}{f':{line}' if line else ''}: {escape_text(error_message)}")


def _convert_document(document: Any) -> list[ScriptedReply]:
    if not isinstance(document, dict):
        raise ValueError(f"a script has the keys `format` (thinkcheck-script), `version` ({FORMAT_VERSION}), `replies`")
    version = document.get("version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ConfigError(f"it has format version {version}, which needs a newer thinkcheck", ["version"])
    return convert_config(document, _ScriptDocument).replies


def _load_yaml(text: str) -> Any:
    # Version 1 of the script format is YAML 1.1, in which `yes` and `no` are booleans.
    documents = load_yaml(text, "1.1", _MAX_ALIASED_VALUES)
    if len(documents) > 1:
        raise DocumentError(f"a script is one YAML document, and this file has {len(documents)}")
    return json.loads(encode_json(documents[0])) if documents else None
