"""Select the tools that a reply may use. The code under test really runs the client tools that the mock calls."""

import time
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

from thinkcheck.binding.history import History
from thinkcheck.replies.server_blocks import SERVER_TOOL_INPUTS
from thinkcheck.replies.tool_inputs import UnsatisfiableSchemaError, generate_value
from thinkcheck.wire import schema
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.request import Request
from thinkcheck.wire.tool_definitions import get_tool_family, get_tool_name
from thinkcheck.wire.validation.tool_set import McpToolLists, ToolSet, get_mcp_connections

# Anthropic's client tools have no schema. These inputs have no side effects.
_BUILT_IN_INPUTS: dict[str, JSON] = {
    "bash": {"command": "echo thinkcheck"},
    "computer": {"action": "screenshot"},
    "memory": {"command": "view", "path": "/memories"},
    "text_editor": {"command": "view", "path": "."},
}
# A dev server outlives the runs that use it, so a run ends after this many seconds without a request.
_RUN_IDLE_TIMEOUT = 30
_MAX_LISTED_TOOLS = 10


class ToolSelection:
    """The tools that are available at the end of a request (A57). `allowed_names` is the `tools` setting."""

    def __init__(
        self, request: Request, history: History, allowed_names: Collection[str] | None, mcp_lists: McpToolLists
    ) -> None:
        self._request, self._allowed_names, self._mcp_lists = request, allowed_names, mcp_lists
        self._tool_set = ToolSet(request, history.state.prefix.referenced_tool_names, history.state.start)
        if isinstance(request.body.tool_choice, schema.NoChoice):
            self._tool_set.offered, self._tool_set.switched = {}, {}
        self.are_calls_disabled = allowed_names is not None and not allowed_names
        allowed_tools = self.filter_allowed(self._tool_set.offered.values()) if allowed_names else []
        self.callable_tools = list(filter(_is_client_tool, _filter_direct(allowed_tools))) if allowed_tools else []
        # A call to a deferred tool must follow a tool search (A60).
        self.requires_search = not self.callable_tools and bool(allowed_names) and not request.forces_tool
        if self.requires_search:
            self.callable_tools = self.filter_allowed(self.deferred_tools)

    def filter_allowed(self, tools: Iterable[JSON]) -> list[JSON]:
        """Return those of `tools` that the user allows the mock to call."""
        names = self._allowed_names or ()
        return [tool for tool in tools if "*" in names or tool.get("name") in names]

    @property
    def advice(self) -> str:
        """How to allow a tool, if the client declares some and the mock may call none. Otherwise empty."""
        if self.callable_tools or self.are_calls_disabled or not (self._tool_set.offered and self.client_tools):
            return ""
        names = [str(tool.get("name")) for tool in self.client_tools]
        listing = ", ".join(names if len(names) <= _MAX_LISTED_TOOLS else [*names[:_MAX_LISTED_TOOLS], "…"])
        return (
            f"The mock calls only tools that you name, and the client declares {listing}. Name one that is safe "
            f'to run (--tool {names[0]}, or tools=["{names[0]}"]), or disable tool calls (--no-tools, or tools=[]).'
        )

    @cached_property
    def direct_tools(self) -> list[JSON]:
        return _filter_direct(self._tool_set.offered.values())

    @cached_property
    def client_tools(self) -> list[JSON]:
        return list(filter(_is_client_tool, self.direct_tools))

    @cached_property
    def server_tools(self) -> list[JSON]:
        tools = self.direct_tools
        return [tool for tool in tools if "input_schema" not in tool and get_tool_family(tool) in SERVER_TOOL_INPUTS]

    @cached_property
    def search_tool(self) -> JSON | None:
        return next((tool for tool in self.server_tools if get_tool_family(tool).startswith("tool_search")), None)

    @cached_property
    def deferred_tools(self) -> list[JSON]:
        """The client tools that a tool search would return, with the allowed ones first."""
        tools = _filter_direct(self._tool_set.findable.values()) if self.search_tool else []
        return sorted(filter(_is_client_tool, tools), key=lambda tool: not self.filter_allowed([tool]))

    @cached_property
    def mcp_tools(self) -> list[tuple[str, JSON]]:
        """The server name and the definition of each enabled MCP tool."""
        enabled_tools = []
        for connection in get_mcp_connections(self._request, self._mcp_lists) if self._request.body.mcp_servers else ():
            toolset, loaded_tools = get_tool_name(connection.toolset), connection.loaded
            for tool in connection.tools:
                is_offered = toolset in self._tool_set.offered and tool in loaded_tools
                is_offered = self._tool_set.switched.get((toolset, tool["name"]), is_offered)
                if is_offered and connection.setting(tool, "enabled", True):
                    enabled_tools.append((connection.server, tool))
        return enabled_tools

    @cached_property
    def programmatic_tools(self) -> list[JSON]:
        """The client tools that the code execution tool can call."""
        if not any(get_tool_family(tool) == "code_execution" for tool in self.server_tools):
            return []
        return [tool for tool in self._tool_set.offered.values() if _is_client_tool(tool) and get_code_caller(tool)]


def get_code_caller(tool: JSON) -> str | None:
    """Return the first code execution version in the `allowed_callers` of `tool`."""
    return next((caller for caller in tool.get("allowed_callers") or () if caller.startswith("code_execution")), None)


def _filter_direct(tools: Iterable[JSON]) -> list[JSON]:
    """Return those of `tools` that the model can call without code execution."""
    return [tool for tool in tools if "direct" in (tool.get("allowed_callers") or ["direct"])]


def _is_client_tool(tool: JSON) -> bool:
    return "input_schema" in tool or get_tool_family(tool) in _BUILT_IN_INPUTS


def generate_arguments(tool: JSON, variant: int, text: str, number: float | None) -> Any:
    """Return a valid input object for the client tool `tool`. See `generate_value` for the other parameters."""
    if get_tool_family(tool) in _BUILT_IN_INPUTS:
        return _BUILT_IN_INPUTS[get_tool_family(tool)]
    if (examples := tool.get("input_examples")) and not text:
        return examples[variant % len(examples)]
    arguments = generate_value(tool["input_schema"], variant, text, number)
    if not isinstance(arguments, dict):
        raise UnsatisfiableSchemaError
    return arguments


class CallBudget:
    """Limits the tool calls of one run. A retry has the same `prefix_digest`, and its calls are not counted again."""

    def __init__(self, limit: int) -> None:
        self._limit, self._call_count = limit, 0
        self._counted_digests: set[bytes] = set()
        self._last_request_time = time.monotonic()

    def check_limit(self, prefix_digest: bytes) -> bool:
        """Start a new run if the idle timeout has passed. Return True if the reply may contain calls."""
        now = time.monotonic()
        if now - self._last_request_time > _RUN_IDLE_TIMEOUT:
            self._counted_digests, self._call_count = set(), 0
        self._last_request_time = now
        return self._call_count < self._limit or prefix_digest in self._counted_digests

    def record_calls(self, prefix_digest: bytes, call_count: int) -> None:
        if call_count and prefix_digest not in self._counted_digests:
            self._counted_digests.add(prefix_digest)
            self._call_count += call_count
