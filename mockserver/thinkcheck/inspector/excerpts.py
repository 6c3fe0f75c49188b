"""Format users' values for the page: redacted, truncated, and with their differences marked."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from thinkcheck.common.secrets import redact_text, redact_value
from thinkcheck.common.text import truncate_text
from thinkcheck.findings.diff import find_differences
from thinkcheck.findings.word_diff import Segment, diff_words
from thinkcheck.wire.codec import JSON, encode_json

# Lengths in characters.
_LABEL_LENGTH, _STRING_LENGTH, _SIGNATURE_LENGTH, _EXCERPT_LENGTH = 90, 600, 40, 2000
_CONTEXT_LENGTH, _CHANGE_LENGTH = 60, 1600
_MAX_FIELDS = 20


class FieldChange(Struct):
    name: str
    # Empty if only a credential differs.
    segments: list[Segment]
    # The side that does not have the field.
    absent: Literal["before", "after"] | None


def format_label(block: JSON) -> str:
    """Return one short line that identifies `block`."""
    if "input" in block:
        arguments = encode_json(_truncate_value(block["input"])).decode()
        return truncate_text(f"{block.get('name', '')} {arguments}", _LABEL_LENGTH)
    content = block.get("text") or block.get("thinking") or block.get("content") or block.get("title") or ""
    if isinstance(content, list):
        return format_label(content[0]) if isinstance(content[0], dict) else ""
    return " ".join(_truncate_string(content, _LABEL_LENGTH).split()) if isinstance(content, str) else ""


def format_excerpt(value: Any) -> str:
    return format_json(_truncate_value(value), _EXCERPT_LENGTH)


def format_json(value: Any, max_length: int) -> str:
    """Return the redacted `value` as indented JSON, or a string as it is. Beyond `max_length`, omit the middle."""
    text = value if isinstance(value, str) else msgspec.json.format(encode_json(value), indent=2).decode()
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}\n… {len(text) - max_length:,} characters omitted …\n{text[-max_length // 2 :]}"


def _truncate_string(text: str, length: int) -> str:
    # The margin lets `truncate_text` redact a credential that starts before `length` and ends after it.
    return truncate_text(text[: length + 600], length)


def _truncate_value(value: Any, name: str = "", depth: int = 0) -> Any:
    """Return a redacted copy of `value`, the field `name`, with long strings and deep nesting truncated."""
    if isinstance(value, str):
        length = _SIGNATURE_LENGTH if name in ("signature", "data") else _STRING_LENGTH
        if len(value) <= length:
            return redact_text(value)
        return f"{_truncate_string(value, length)} ({len(value):,} characters)"
    if isinstance(value, dict | list) and depth > 12:
        return "…"
    if isinstance(value, dict):
        return redact_value({key: _truncate_value(item, key, depth + 1) for key, item in value.items()})
    return [_truncate_value(item, "", depth + 1) for item in value] if isinstance(value, list) else value


def diff_fields(before: Any, after: Any) -> tuple[list[FieldChange], int]:
    """Return the first few fields that differ between two JSON values, and the number of the others."""
    try:
        differences = find_differences(before, after)
        changes = list(map(_build_field_change, differences[:_MAX_FIELDS]))
    except RecursionError:
        return [], 0
    return changes, len(differences) - len(changes)


def _build_field_change(difference: Any) -> FieldChange:
    from deepdiff.helper import notpresent

    name, values = (
        truncate_text(".".join(map(str, difference.path(output_format="list")))),
        (difference.t1, difference.t2),
    )
    absent: Literal["before", "after"] | None = None
    if not all(isinstance(value, str) for value in values):
        absent = "before" if difference.t1 is notpresent else "after" if difference.t2 is notpresent else None
        before, after = ("" if value is notpresent else encode_json(redact_value(value)).decode() for value in values)
        values = before, after
    return FieldChange(name, diff_words(*values, context_length=_CONTEXT_LENGTH, change_length=_CHANGE_LENGTH), absent)
