"""Detect recordings by file name and content, so that an audit reports a damaged one and ignores other data."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from thinkcheck.cassettes.interaction import CassetteError, TruncatedDataError, decompress_body

_EXTENSION = r"\.(?:ya?ml|json|jsonl|ndjson|har|thinkcheck)"
# With the optional number or date of a rotated log, and a compression suffix.
_RECORDING_NAME = re.compile(rf"{_EXTENSION}(?:[.-]\d[\d_.-]*)?(?:\.(?:gz|zstd?))?\Z", re.IGNORECASE)
_LOG_NAME = re.compile(r"\A[^.]*\Z|\.(?:log|txt|out|err|gz|zstd?)\b", re.IGNORECASE)
_ROTATION_SUFFIX = re.compile(r"(?<=[a-z])[.-]\d[\d_.-]*?(?:\.(?:gz|zstd?))?\Z")
# A backup or an archive of such a file.
_DERIVED_NAME = re.compile(rf"{_EXTENSION}(?:~|\.(?:bak|old|orig|rej|swp|tmp|7z|br|bz2|lz4|xz|zip))\Z", re.IGNORECASE)
# Source code and prose can quote a recording, but do not start like one.
_DOCUMENT_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*)?\{\s*"|(?:---\s*)?(?:http_)?interactions:')
_EXCLUDED_DIRECTORIES = ("node_modules", "site-packages", "__pycache__")
_SNIFFED_BYTES = 1 << 16
# These patterns allow for JSON, JSON inside a string, YAML and Python literals.
_KEY_END = rb"""[\\"']*\s*:\s*"""
_SIGNED_THINKING = re.compile(rb"""signature%b[\\"']*[\w+/=:-]{8}|redacted_thinking""" % _KEY_END)
_THINKING = re.compile(rb"thinking|reasoningContent")
_REQUEST_FIELDS = (re.compile(rb"messages" + _KEY_END), re.compile(rb"max_?[tT]okens" + _KEY_END))
_RECORDING_KEYS = re.compile(
    rb"""
    ^(?:http_)?interactions:\s*(?:\r?\n|\[)
    | ^when:\s*\n[ ]+(?:path|method):
    | ^requests:\s*\n-[ ]
    | "(?:(?:http_)?interactions|exchanges)"\s*:\s*\[
    | "(?:request|when)"\s*:\s*(?:\{|"\{)
    | "thinkcheck_cassette"\s*:
    | "messages"\s*:\s*\[\s*\{\s*"(?:role|content)"
    | "ModelInvocationLog
    | \A\W*"log"\s*:\s*\{\s*"(?:version|creator|entries|_recordingName|browser|pages)"
    """,
    re.MULTILINE | re.VERBOSE,
)
YAML_CASSETTE_KEY = re.compile(r"^(?:(?:http_)?interactions|when|requests):", re.MULTILINE)
_LOG_MARKERS = (b"Request options: {'", b'"ModelInvocationLog')
_LOG_EACH_BODY = "Log each request body as one line of JSON instead"
_LOG_RAW_BODIES = "Set OTEL_LOG_RAW_API_BODIES=file:DIRECTORY, and audit that directory instead"
# Logs from which no verdict is possible, or for which there is no reader.
_UNUSABLE_LOGS = {
    rb'"parentUuid"\s*:': f"it is a Claude Code transcript, which lacks the requests as sent. {_LOG_RAW_BODIES}",
    rb"claude_code\.api_request_body": f"it has Claude Code's log events, which truncate bodies. {_LOG_RAW_BODIES}",
    rb"gen_ai\.(?:input\.messages|system_instructions|prompt)": (
        f"it has OpenTelemetry GenAI spans, which omit signatures and rewrite messages. {_LOG_EACH_BODY}"
    ),
    rb'litellm_truncated|"proxy_server_request"': (
        "it is a LiteLLM spend log, which truncates requests and precedes the proxy's translation. Run "
        "`thinkcheck record` between the proxy and the API instead"
    ),
    rb'"signed_body_url"': "it is a Helicone export without bodies. Export it again with --include-body",
    rb"(?s)\ASQLite format 3.*sse_events": "it is claude-tap's database. Export its trace as JSON Lines instead",
}


class IgnoredPath(NamedTuple):
    """A file or directory that the audit of a directory does not read."""

    path: Path
    reason: str


def find_recordings(directory: Path) -> Iterator[Path | IgnoredPath | OSError]:
    """Yield each candidate file, each path that is excluded, and each error in listing a directory."""
    errors: list[OSError] = []
    visited = set()
    for root, subdirectories, names in directory.walk(on_error=errors.append, follow_symlinks=True):
        if (real_path := os.path.realpath(root)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        excluded = sorted(name for name in subdirectories if name.startswith(".") or name in _EXCLUDED_DIRECTORIES)
        subdirectories[:] = sorted(set(subdirectories).difference(excluded), key=get_sort_key)
        for path in map(root.joinpath, sorted(names, key=get_sort_key)):
            # Reading a FIFO would block. A dangling link is yielded, so that it is reported.
            if path.exists() and not path.is_file():
                continue
            if _DERIVED_NAME.search(path.name):
                yield IgnoredPath(path, "it is a backup, or an archive that must be extracted")
            elif _RECORDING_NAME.search(path.name) or _starts_like_recording(path):
                yield path
        for name in excluded:
            yield IgnoredPath(root / name, "hidden and dependency directories are searched only if named")
    yield from errors


def get_sort_key(name: str) -> list[str]:
    """Return a key by which `request-2` precedes `request-10`."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name]


def get_unrotated_path(path: Path) -> Path:
    """Return `log.jsonl` for `log.jsonl.1.gz`, and `path` itself if it is not a rotated log."""
    return path.with_name(_ROTATION_SUFFIX.sub("", path.name))


def _starts_like_recording(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            head = decompress_body(file.read(_SNIFFED_BYTES))
    except TruncatedDataError as error:
        head = error.data
    except OSError, CassetteError:
        return False
    head = head[:_SNIFFED_BYTES]
    if _LOG_NAME.search(path.name) and any(marker in head.replace(b"\0", b"") for marker in _LOG_MARKERS):
        return True
    return bool(_DOCUMENT_START.match(head)) and resembles_recording(head)


def describe_unusable_log(data: bytes) -> str | None:
    """Return why the kind of log in `data` cannot be checked, and which capture to take instead."""
    return next((description for marker, description in _UNUSABLE_LOGS.items() if re.search(marker, data)), None)


def resembles_recording(data: bytes) -> bool:
    """Return True if `data`, which may be damaged, has a key that identifies a supported format."""
    return bool(_RECORDING_KEYS.search(data.replace(b"\0", b"")))


def has_signed_thinking(data: bytes) -> bool:
    return bool(_THINKING.search(data) and _SIGNED_THINKING.search(data))


def has_signed_request(data: bytes) -> bool:
    """Return True if `data` appears to contain a Messages request and a thinking block."""
    data = data.replace(b"\0", b"")
    return all(field.search(data) for field in _REQUEST_FIELDS) and has_signed_thinking(data)
