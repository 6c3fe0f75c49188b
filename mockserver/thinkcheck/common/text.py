"""Format user data as text that is safe to print, free of credentials and limited in length."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import takewhile
from operator import eq
from typing import Any

from msgspec.json import encode as encode_json

from thinkcheck.common.secrets import DISPLAY_PLACEHOLDER, redact_text, redact_value

_SHORT_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t"}
# Unicode classifies these as printable, but they are invisible.
_INVISIBLE = re.compile("[\u034f\u115f\u1160\u2800\u3164\ufe00-\ufe0f\uffa0]")
# The number of characters shown before a difference.
_CONTEXT_LENGTH = 30
DEFAULT_WIDTH = 80


def escape_text(text: str) -> str:
    """Return `text` as one line, with credentials redacted and invisible or control characters escaped."""
    text = redact_text(text)
    if text.isprintable() and not _INVISIBLE.search(text):
        return text
    escaped = (char if char.isprintable() and not _INVISIBLE.match(char) else _escape_character(char) for char in text)
    return "".join(escaped)


def _escape_character(character: str) -> str:
    code = ord(character)
    return _SHORT_ESCAPES.get(character) or (f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}")


def truncate_text(text: str, width: int = DEFAULT_WIDTH, start: int = 0) -> str:
    """Return `width` characters of the redacted `text` from index `start`, with an ellipsis for each omitted end."""
    text = redact_text(text)
    return ("…" if start > 0 else "") + text[start : start + width] + ("…" if len(text) > start + width else "")


def format_value(value: Any, width: int = DEFAULT_WIDTH, start: int = 0) -> str:
    """Return the JSON value `value`, escaped and truncated to `width`. A string is shown from index `start`."""
    if isinstance(value, str):
        return escape_text('"' + truncate_text(value, width, start).replace("\\", "\\\\").replace('"', '\\"') + '"')
    return escape_text(truncate_text(encode_json(redact_value(value)).decode(), width))


def format_value_pair(old: Any, new: Any) -> tuple[str, str]:
    """Format `old` and `new`, each truncated around the first index at which they differ."""
    if not (isinstance(old, str) and isinstance(new, str)):
        return format_value(old), format_value(new)
    is_changed, old, new = old != new, redact_text(old), redact_text(new)
    if is_changed and old == new:
        start = max(0, old.find(DISPLAY_PLACEHOLDER) - _CONTEXT_LENGTH)
        return format_value(old, start=start), f"{format_value(new, start=start)} (a credential differs)"
    start = max(0, count_common_prefix(old, new) - _CONTEXT_LENGTH)
    old_text, new_text = format_value(old, start=start), format_value(new, start=start)
    if unicodedata.normalize("NFKC", old_text) == unicodedata.normalize("NFKC", new_text):
        return _escape_non_ascii(old_text), _escape_non_ascii(new_text)
    return old_text, new_text


def count_common_prefix[T](first: Iterable[T], second: Iterable[T]) -> int:
    """Return the number of leading items that are equal in `first` and `second`."""
    return sum(takewhile(bool, map(eq, first, second, strict=False)))


def _escape_non_ascii(text: str) -> str:
    return "".join(char if char.isascii() or char == "…" else _escape_character(char) for char in text)


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
