"""Convert user configuration to a type, with an error message that names the invalid key."""

import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any

import msgspec

from thinkcheck.common.text import escape_text, truncate_text

_UNKNOWN_KEY = re.compile(r"Object contains unknown field `(.*)`", re.DOTALL)
_PATH_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")


class ConfigError(ValueError):
    """Invalid configuration. `steps` are the keys and indexes on the path to the invalid value."""

    def __init__(self, message: str, steps: list[str | int]) -> None:
        super().__init__(message)
        self.steps = steps


def suggest_name(name: str, valid_names: Collection[str], quote: str = "`") -> str:
    """Return a sentence that suggests the closest of `valid_names` to `name`, or else lists them all."""
    matches = get_close_matches(name.lower(), valid_names, n=1)
    return f"Did you mean {quote}{matches[0]}{quote}?" if matches else f"Choose from: {', '.join(valid_names)}."


def check_keys(keys: Iterable[str], valid_keys: Collection[str]) -> None:
    """Raise `ConfigError` for the first of `keys` that is not in `valid_keys`."""
    for key in keys:
        if key not in valid_keys:
            escaped_key = escape_text(truncate_text(key))
            raise ConfigError(f"There is no setting `{escaped_key}`. {suggest_name(key, valid_keys)}", [key])


def convert_config[T](value: object, target_type: type[T]) -> T:
    """Return `value` converted to `target_type`, or raise `ConfigError`."""
    try:
        return msgspec.convert(value, target_type)
    except msgspec.ValidationError as error:
        problem, separator, path = str(error).partition(" - at `$")
    steps: list[str | int] = [key or int(index) for key, index in _PATH_STEP.findall(path)]
    message = escape_text(truncate_text(problem, 400)) + separator + path
    if match := _UNKNOWN_KEY.fullmatch(problem):
        message += f". {suggest_name(match[1], _get_valid_keys(msgspec.inspect.type_info(target_type), steps))}"
        steps.append(match[1])
    raise ConfigError(message, steps)


def _get_valid_keys(type_info: Any, steps: list[str | int]) -> list[str]:
    """Return the field names of the struct that `steps` lead to within `type_info`."""
    if isinstance(type_info, msgspec.inspect.UnionType):
        return [key for member in type_info.types for key in _get_valid_keys(member, steps)]
    if isinstance(type_info, msgspec.inspect.CollectionType):
        return _get_valid_keys(type_info.item_type, steps[1:])
    if isinstance(type_info, msgspec.inspect.DictType):
        return _get_valid_keys(type_info.value_type, steps)
    fields = {field.encode_name: field.type for field in getattr(type_info, "fields", ())}
    return _get_valid_keys(fields.get(steps[0]), steps[1:]) if steps and fields else list(fields)
