"""Format test cases as Python source."""

import json
import re
from collections.abc import Mapping, Sequence
from textwrap import indent
from typing import Any

import msgspec

from thinkcheck.common.text import escape_text

LINE_WIDTH = 100
_REPETITION = re.compile(r"(.{1,8}?)\1{100,}")


def format_literal(value: Any, width: int = LINE_WIDTH) -> str:
    """Return an expression for `value`, wrapped at `width`. Invisible characters are escaped for printing."""
    if isinstance(value, str) and len(value) > 1000 and (match := _REPETITION.search(value)):
        repetition = f"{format_literal(match[1])} * {len(match[0]) // len(match[1])}"
        return f"{format_literal(value[: match.start()])} + {repetition} + {format_literal(value[match.end() :])}"
    if isinstance(value, str):
        return escape_text(json.dumps(value, ensure_ascii=False))
    if isinstance(value, dict):
        items = [f"{format_literal(key)}: {format_literal(item, width - 4)}" for key, item in value.items()]
        return wrap_items("{", items, "}", width)
    if isinstance(value, list | tuple):
        opening, closing = ("[", "]") if isinstance(value, list) else ("(", ",)" if len(value) == 1 else ")")
        return wrap_items(opening, [format_literal(item, width - 4) for item in value], closing, width)
    if isinstance(value, msgspec.Struct):
        names = [field.name for field in msgspec.structs.fields(value) if getattr(value, field.name) != field.default]
        return format_call(type(value).__name__, [], {name: getattr(value, name) for name in names}, width)
    return repr(value)


def format_call(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any], width: int = LINE_WIDTH) -> str:
    items = [format_literal(argument, width - 4) for argument in arguments]
    items += [f"{key}={format_literal(value, width - 4)}" for key, value in keywords.items()]
    return wrap_items(f"{name}(", items, ")", width)


def wrap_items(opening: str, items: list[str], closing: str, width: int) -> str:
    line = f"{opening}{', '.join(items)}{closing}"
    if len(line) <= width and "\n" not in line:
        return line
    return "\n".join([opening, *(indent(f"{item},", "    ") for item in items), closing[-1]])
