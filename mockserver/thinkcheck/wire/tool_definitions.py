"""Validate tool definitions, and the limits on strict tools (A24)."""

import re
from collections.abc import Iterator
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

from thinkcheck.wire import errors
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.models import Model
from thinkcheck.wire.schema import BuiltInTool, CustomTool, McpToolset, WaitTool
from thinkcheck.wire.schema_errors import validate_value

CLIENT_FAMILIES = ("custom", "bash", "text_editor", "computer", "memory", "computer_toolset", "browser_toolset", "wait")
_SEARCH_FAMILIES = ("tool_search_tool_bm25", "tool_search_tool_regex")
SERVER_FAMILIES = ("web_search", "web_fetch", "code_execution", *_SEARCH_FAMILIES, "advisor", "mcp_toolset")
_DATE_SUFFIX = re.compile(r"_[0-9]{8}\Z")


def get_tool_family(tool: JSON) -> str:
    """Return the type of `tool` without its date. Any date is accepted, since new ones appear often."""
    tool_type = tool.get("type")
    return "custom" if tool_type is None else _DATE_SUFFIX.sub("", str(tool_type))


def get_tool_name(tool: JSON) -> str:
    """Return the unique name of `tool`. A toolset has no `name`, and is identified by its family and server."""
    return str(tool.get("name") or f"{get_tool_family(tool)}:{tool.get('mcp_server_name', '')}")


def validate_tool(tool: JSON, path: str) -> None:
    """Raise the API's error if the definition `tool` at `path` is invalid."""
    family = get_tool_family(tool)
    if family == "custom":
        if not isinstance(tool.get("input_schema", {}), dict):
            raise errors.BAD_SHAPE(f"{path}.custom.input_schema")
        validate_value(tool, CustomTool, f"{path}.custom")
    elif family in CLIENT_FAMILIES or family in SERVER_FAMILIES:
        validate_value(tool, BuiltInTool, f"{path}.{tool['type']}")
        if family == "mcp_toolset":
            validate_value(tool, McpToolset, f"{path}.{family}")
        if family == "wait":
            validate_value(tool, WaitTool, f"{path}.{tool['type']}")
        if "input_schema" in tool:
            raise errors.EXTRA_FIELD(f"{path}.{tool['type']}.input_schema")
    else:
        tags = ", ".join(map(repr, CLIENT_FAMILIES + SERVER_FAMILIES))
        raise errors.UNKNOWN_TAG(path, tag=tool["type"], tags=tags)
    if tool.get("defer_loading"):
        if tool.get("cache_control"):
            raise errors.DEFERRED_MARKER(path, name=get_tool_name(tool))
        if family in _SEARCH_FAMILIES:
            raise errors.SEARCH_DEFERRED(path)


_MAX_TOOLS, _MAX_OPTIONAL, _MAX_UNIONS = 20, 24, 16
_MAX_TOOLS_AFTER_5_5 = 256
_DEFINITION_PREFIX = "#/$defs/"


class StrictTools:
    """The strict tools of one `tools` list. Their parameters are counted once, and the limits applied per request."""

    def __init__(self, definitions: list[JSON]) -> None:
        # Whether deferred tools count is unknown, so they do not.
        self._schemas = {
            index: tool["input_schema"]
            for index, tool in enumerate(definitions)
            if tool.get("strict") and "input_schema" in tool and not tool.get("defer_loading")
        }

    @cached_property
    def _parameter_counts(self) -> list[tuple[int, int]]:
        return [_count_parameters(schema, f"tools.{index}.custom") for index, schema in self._schemas.items()]

    def check_limits(self, model: Model) -> None:
        if not self._schemas:
            return
        has_lower_limits = model.limits_strict_schemas and model.guessed_from is None
        tool_limit = _MAX_TOOLS if has_lower_limits else _MAX_TOOLS_AFTER_5_5
        if len(self._schemas) > tool_limit:
            raise errors.TOO_MANY_STRICT("tools", count=len(self._schemas), limit=tool_limit)
        # Counting raises for a schema that no model supports.
        counts = self._parameter_counts
        if not has_lower_limits:
            return
        if (optional_count := sum(count[0] for count in counts)) > _MAX_OPTIONAL:
            raise errors.TOO_MANY_OPTIONAL("tools", count=optional_count)
        if (union_count := sum(count[1] for count in counts)) > _MAX_UNIONS:
            raise errors.TOO_MANY_UNIONS("tools", count=union_count)
        # The limit of the API's schema compiler is unpublished. It is known to fail if one schema reaches a limit.
        if any(optional_count == _MAX_OPTIONAL or union_count == _MAX_UNIONS for optional_count, union_count in counts):
            raise errors.SCHEMA_TOO_COMPLEX("tools")


def _get_object(schema: JSON, key: str) -> JSON:
    value = schema.get(key)
    return value if isinstance(value, dict) else {}


def _iter_subschemas(schema: Any) -> Iterator[JSON]:
    if isinstance(schema, dict):
        yield schema
        options = [option for key in ("anyOf", "allOf") if isinstance(schema.get(key), list) for option in schema[key]]
        for child in (*_get_object(schema, "properties").values(), schema.get("items"), *options):
            yield from _iter_subschemas(child)


def _count_parameters(root: JSON, path: str) -> tuple[int, int]:
    """Return the number of optional and of union-typed parameters. Each referenced `$defs` entry counts once."""
    definitions = _get_object(root, "$defs")
    subschemas: dict[str, list[JSON]] = {}
    references: dict[str, list[str]] = {}
    pending_names = [""]
    while pending_names:
        name = pending_names.pop()
        if name not in subschemas:
            subschemas[name] = list(_iter_subschemas(definitions.get(name) if name else root))
            refs = (str(schema.get("$ref")) for schema in subschemas[name])
            references[name] = [
                ref.removeprefix(_DEFINITION_PREFIX) for ref in refs if ref.startswith(_DEFINITION_PREFIX)
            ]
            pending_names += references[name]
    try:
        TopologicalSorter(references).prepare()
    except CycleError as error:
        raise errors.CIRCULAR_SCHEMA(path, cycle=" -> ".join(reversed(error.args[1]))) from None
    optional_count = union_count = 0
    for schema in (schema for part in subschemas.values() for schema in part):
        required = schema.get("required")
        for name, value in _get_object(schema, "properties").items():
            if value is True:
                raise errors.OPEN_PROPERTY(path)
            optional_count += not (isinstance(required, list) and name in required)
            union_count += isinstance(value, dict) and ("anyOf" in value or isinstance(value.get("type"), list))
    return optional_count, union_count
