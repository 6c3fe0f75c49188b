"""Validate with msgspec, and convert its errors to the API's (A16, A17)."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import inspect

from thinkcheck.wire import errors
from thinkcheck.wire.errors import ApiError

_ERROR_MESSAGE = re.compile(r"(.*?)(?: - at `\$([^`]*)`)?", re.DOTALL)
_PATH_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")
_FIELD_ERROR = re.compile(r"Object (contains unknown|missing required) field `(.*)`", re.DOTALL)
# msgspec sorts a literal's values. The API lists these in another order.
_LITERAL_ORDERS = {
    tuple(sorted(values)): values
    for values in (("error", "drop_block"), ("next_user_message", "never"), ("running", "completed", "failed"))
}
_CONSTRAINT_MESSAGES = {
    r"matching regex '(.*)\\\\Z'": "String should match pattern '{}$'",
    r"^Expected `int` >= (\d+)$": "Input should be greater than or equal to {}",
    r"^Expected `int` <= (\d+)$": "Input should be less than or equal to {}",
    r"^Expected `str` of length <= (\d+)$": "String should have at most {} characters",
    r"^Expected `array` of length <= (\d+)$": "List should have at most {} items",
}
_TYPE_NAMES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "array": "array"}


def validate_value(value: Any, schema: Any, path: str) -> Any:
    """Return `value` converted to the type `schema`, or raise the API's error for the value at `path`."""
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        raise convert_validation_error(error, value, schema, path) from None


def convert_validation_error(error: msgspec.ValidationError, value: Any, schema: Any, root: str) -> ApiError:
    """Return the API's equivalent of `error`, which msgspec raised for the `value` at the path `root`."""
    parts, field = _ERROR_MESSAGE.fullmatch(str(error)), _FIELD_ERROR.fullmatch(str(error))
    assert parts
    # An unknown key at the root can itself look like a location.
    is_root_key = field and isinstance(value, dict) and field[2] in value
    description, location = (parts[0], "") if is_root_key else (parts[1], parts[2] or "")
    path = [root] if root else []
    types = _get_union_members(inspect.type_info(schema))
    # msgspec does not say under which key of a mapping it failed.
    location, mapping_marker, _ = location.partition("[...]")
    for name, index in _PATH_STEP.findall(location):
        if index:
            list_type = next(member for member in types if isinstance(member, inspect.ListType))
            types = _get_union_members(list_type.item_type)
            value = value[int(index)]
        elif (struct := _select_struct(types, value, path)) is None:
            tags = ", ".join(repr(member.tag) for member in types if isinstance(member, inspect.StructType))
            return errors.UNKNOWN_TAG(".".join(path), tag=value[name], tags=tags)
        else:
            types = _get_union_members(next(info.type for info in struct.fields if info.encode_name == name))
            value = value[name]
        path.append(name or index)
    if mapping_marker:
        return errors.BAD_SHAPE(".".join(path))
    if field := _FIELD_ERROR.fullmatch(description):
        _select_struct(types, value, path)
        template = errors.EXTRA_FIELD if field[1] == "contains unknown" else errors.MISSING_FIELD
        return template(".".join([*path, field[2]]))
    return errors.BAD_VALUE(".".join(path) or "body", reason=_format_reason(description, types))


def _get_union_members(type_info: inspect.Type) -> tuple[inspect.Type, ...]:
    return type_info.types if isinstance(type_info, inspect.UnionType) else (type_info,)


def _select_struct(types: Iterable[inspect.Type], value: Any, path: list[str]) -> inspect.StructType | None:
    """Return the struct among `types` that has the tag of `value`, and append that tag to `path`."""
    for member in types:
        if isinstance(member, inspect.StructType) and (member.tag is None or member.tag == value.get("type")):
            if member.tag is not None:
                path.append(str(member.tag))
            return member
    return None


def _format_reason(description: str, types: Iterable[inspect.Type]) -> str:
    """Return the API's wording of msgspec's `description` of a value that should have one of `types`."""
    for member in types:
        if isinstance(member, inspect.LiteralType):
            *others, last = map(repr, _LITERAL_ORDERS.get(tuple(map(str, member.values)), member.values))
            return f"Input should be {', '.join(others)} or {last}" if others else f"Input should be {last}"
    for pattern, template in _CONSTRAINT_MESSAGES.items():
        if match := re.search(pattern, description):
            return template.format(match[1])
    if expected := re.match(r"Expected `([^`]*)`, got", description):
        names = expected[1].split(" | ")
        name = "array" if "array" in names else names[0]
        return "Input should be an object" if name == "object" else f"Input should be a valid {_TYPE_NAMES[name]}"
    return description
