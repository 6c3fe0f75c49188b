"""Encode and decode JSON, with one representation for each number and limits on size and depth."""

import json
import math
import re
from decimal import Decimal
from typing import Any

import msgspec

from thinkcheck.wire import errors
from thinkcheck.wire.errors import ApiError

JSON = dict[str, Any]

encode_json = msgspec.json.Encoder().encode
encode_sorted_json = msgspec.json.Encoder(order="sorted").encode


def _parse_number(literal: str) -> int | float:
    """Parse `1.0` and `1e0` as `1`, so that equal values encode to equal bytes (B11)."""
    value = float(literal)
    if math.isinf(value):
        raise ValueError("number out of range")
    return int(Decimal(repr(value))) if value.is_integer() else value


_NORMALIZING_DECODER = msgspec.json.Decoder(float_hook=_parse_number)
_PLAIN_DECODER = msgspec.json.Decoder()
_ESCAPE = re.compile(r"\\ud[89ab]..\\ud[c-f]..|(\\ud[89ab]..)|\\.", re.IGNORECASE)


def decode_json(data: bytes, *, as_written: bool = False) -> Any:
    """Decode `data`, or raise the API's error for invalid JSON (A15). Unless `as_written`, normalize numbers."""
    try:
        return (_PLAIN_DECODER if as_written else _NORMALIZING_DECODER).decode(data)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise errors.NOT_JSON(detail=_describe_lone_surrogate(data) or error) from None


def _describe_lone_surrogate(data: bytes) -> str | None:
    """Return the API's message for an unpaired surrogate in `data`. Clients match on it, and msgspec's differs."""
    text = data.decode(errors="replace")
    for escape in _ESCAPE.finditer(text):
        if escape[1]:
            return str(json.JSONDecodeError("no low surrogate in string", text, escape.end()))
    return None


MAX_DEPTH = 200
# Values are counted as the bytes `{`, `[` and `,`, even inside strings, since that needs no parsing.
MAX_VALUES = 1_000_000
# A body within the model's window is rarely larger than this, unless it is mostly base64.
_MIN_COUNTED_BYTES = 4 << 20
_CONTAINER_TYPES = (dict, list, msgspec.Struct)


def check_size(data: bytes, counted: range = range(0), counted_limit: int = 0) -> int:
    """Raise if `data` has too many values, or else return an upper bound for their number.

    The bytes in the range `counted` are known to have at most `counted_limit` values.
    """
    if len(data) <= _MIN_COUNTED_BYTES:
        return len(data)
    uncounted = ((0, counted.start), (counted.stop, len(data)))
    count = counted_limit + sum(data.count(byte, start, end) for byte in b",{[" for start, end in uncounted)
    if count > MAX_VALUES and not counted:
        raise errors.UNMODELLED(feature=f"a body of over 4 MB with more than {MAX_VALUES:,} commas and brackets")
    return count if count <= MAX_VALUES else check_size(data)


def check_depth(value: Any, max_depth: int = MAX_DEPTH) -> None:
    """Raise if the container `value` is nested more than `max_depth` levels deep."""
    if not max_depth:
        raise build_depth_error()
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.astuple(value)
    for child in value.values() if isinstance(value, dict) else value:
        if type(child) is not str and isinstance(child, _CONTAINER_TYPES):
            check_depth(child, max_depth - 1)


def build_depth_error() -> ApiError:
    return errors.UNMODELLED(feature=f"JSON that is nested this deeply (over {MAX_DEPTH} levels)")
