"""`[tool.thinkcheck]` in pyproject.toml, for the plugin and the command line. Its keys are those of `Settings`."""

import dataclasses
import json
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from thinkcheck.common.config_validation import ConfigError, check_keys, convert_config
from thinkcheck.common.text import escape_text
from thinkcheck.replies.options import Settings, list_history_sources
from thinkcheck.replies.scenarios import DEFAULT_SCENARIOS, FAULT_SCENARIOS, find_scenario


class _ServeConfiguration(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """These settings apply only to the dev server, since they would otherwise override the replies of every test."""

    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] | None = None
    scenario: str | None = None
    script_file: str | None = None


class Configuration(msgspec.Struct):
    settings: dict[str, Any] = {}
    scenarios: Annotated[list[str], msgspec.Meta(min_length=1)] | None = None
    faults: bool | None = None
    serve: _ServeConfiguration = msgspec.field(default_factory=_ServeConfiguration)

    def select_scenarios(self, names: Sequence[str], faults: bool | None) -> list[str]:
        """Return `names`, or else the configured or default scenarios.

        If `faults` is True, all fault scenarios are added. If it is False, the defaults exclude them.
        """
        faults = self.faults if faults is None and not names else faults
        defaults = [name for name in DEFAULT_SCENARIOS if faults is not False or name not in FAULT_SCENARIOS]
        return list(dict.fromkeys([*(names or self.scenarios or defaults), *(FAULT_SCENARIOS if faults else ())]))


_TOP_LEVEL_KEYS = Configuration.__struct_fields__[1:]
_SERVE_KEYS = _ServeConfiguration.__struct_fields__
SETTING_KEYS = tuple(field.name for field in dataclasses.fields(Settings) if field.name not in _SERVE_KEYS)


def find_configuration(directory: Path) -> Configuration:
    """Read the nearest pyproject.toml that has the table, searching from `directory` upwards."""
    for path in (parent / "pyproject.toml" for parent in (directory, *directory.parents)):
        if path.is_file() and (table := _read_table(path)) is not None:
            return _convert_table(table, path)
    return Configuration()


def read_configuration(path: Path) -> Configuration:
    table = _read_table(path)
    if table is None:
        raise ValueError(escape_text(f"{path} has no [tool.thinkcheck] table."))
    return _convert_table(table, path)


def read_assignment(assignment: str) -> dict[str, Any]:
    """Parse `KEY=VALUE` as one setting. The value is TOML, or else an unquoted string."""
    key, separator, value = (part.strip() for part in assignment.partition("="))
    if not separator:
        raise ValueError("a setting is written KEY=VALUE, such as trigger_tokens=500.")
    check_keys([key], SETTING_KEYS)
    try:
        return _validate_settings({key: tomllib.loads(f"value = {value}")["value"]})
    except tomllib.TOMLDecodeError, RecursionError:
        if value.startswith(("[", "{", '"', "'")):
            raise ValueError(f"the value of `{key}` is not TOML.") from None
        return _validate_settings({key: value})


def _read_table(path: Path) -> Any:
    """Return `[tool.thinkcheck]` from the TOML file at `path`, or None if it has no such table."""
    try:
        data = path.read_bytes()
        # A file that does not mention thinkcheck is not parsed, so its syntax errors are ignored.
        if b"thinkcheck" not in data.replace(b"\0", b""):
            return None
        tool = tomllib.loads(data.decode(json.detect_encoding(data))).get("tool")
        return tool.get("thinkcheck") if isinstance(tool, dict) else None
    except OSError as error:
        reason = f"it cannot be read: {error.strerror}"
    except UnicodeDecodeError:
        reason = "this is not UTF-8; save the file as UTF-8"
    except (ValueError, RecursionError) as error:
        reason = f"this is not TOML: {error}"
    raise ValueError(escape_text(f"{path}: {reason}."))


def _convert_table(table: Any, path: Path) -> Configuration:
    """Validate `table`, and resolve its file paths relative to the directory of `path`."""
    try:
        table = convert_config(table, dict[str, Any])
        if serve_keys := sorted(table.keys() & set(_SERVE_KEYS)):
            hint = " For `run` and pytest, the key is `scenarios`." if serve_keys[0] == "scenario" else ""
            raise ValueError(f"`{serve_keys[0]}` belongs in [tool.thinkcheck.serve].{hint}")
        check_keys(table, (*SETTING_KEYS, *_TOP_LEVEL_KEYS))
        configuration = convert_config({key: table[key] for key in _TOP_LEVEL_KEYS if key in table}, Configuration)
        configuration.settings = _validate_settings({key: table[key] for key in SETTING_KEYS if key in table})
        configuration.scenarios = configuration.scenarios and [
            _resolve_scenario(name, path.parent) for name in configuration.scenarios
        ]
        if "history" in configuration.settings:
            sources = list_history_sources(configuration.settings["history"])
            configuration.settings["history"] = [
                path.parent / item if isinstance(item, str) else item for item in sources
            ]
        serve = configuration.serve
        serve.scenario = serve.scenario and _resolve_scenario(serve.scenario, path.parent)
        serve.script_file = serve.script_file and str(path.parent / serve.script_file)
    except ValueError as error:
        raise ValueError(escape_text(f"{path}, [tool.thinkcheck]: {error}")) from None
    return configuration


def _validate_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(values)
    if isinstance(urls := settings.get("urls"), dict):  # TOML has no null.
        settings["urls"] = {url: None if data is False else data for url, data in urls.items()}
    for key, value in settings.items():
        try:
            Settings(**{key: value})
        except (TypeError, ValueError) as error:
            raise ConfigError(str(error) if f"`{key}`" in str(error) else f"`{key}`: {error}", [key]) from None
    return settings


def _resolve_scenario(name: str, directory: Path) -> str:
    """Validate the scenario `name`, and return it, joined to `directory` if it is a file."""
    name = str(directory / name) if name.endswith(".json") else name
    find_scenario(name)
    return name
