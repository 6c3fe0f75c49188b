"""Track and validate tool changes in system messages (A56-A60), and MCP toolsets (A61, A62)."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from thinkcheck.wire import betas, errors
from thinkcheck.wire.codec import JSON, encode_json
from thinkcheck.wire.message import TOOL_CHANGE_TYPES
from thinkcheck.wire.request import Request
from thinkcheck.wire.schema import McpServer
from thinkcheck.wire.schema_errors import validate_value
from thinkcheck.wire.tool_definitions import get_tool_family, get_tool_name

_MAX_ADDED_TOOLS = 10_000
_MAX_INLINE_BYTES = 4 << 20
_NON_INLINE_FAMILIES = ("computer", "computer_toolset", "browser_toolset")


def iter_tool_changes(request: Request) -> Iterator[tuple[int, int, JSON]]:
    """Yield each `tool_addition` and `tool_removal` with its indexes, even inside a `compaction` block (A73)."""
    for index, block_index, block in request.find_blocks(*TOOL_CHANGE_TYPES, "compaction"):
        if block["type"] != "compaction":
            yield index, block_index, block
        elif betas.INLINE_TOOLS in request.headers.betas:
            for change in block.get("tool_changes") or ():
                yield index, block_index, change


def _get_target_name(change: JSON) -> str:
    """Return the name of the tool or MCP toolset that `change` adds or removes."""
    tool = change["tool"]
    if tool["type"] == "tool_definition":
        return get_tool_name(tool["definition"])
    return str(tool["name"]) if tool["type"] == "tool_reference" else f"mcp_toolset:{tool['server_name']}"


class ToolSet:
    """The tools at the end of `request`, including the deferred tools in `referenced_names`."""

    def __init__(self, request: Request, referenced_names: Collection[str] = (), start: int = 0) -> None:
        self._declared = request.tools.by_name
        self.definitions = dict(self._declared)
        self.offered = dict(self._declared)
        for name in request.tools.deferred_names.difference(referenced_names):
            del self.offered[name]
        # Single MCP tools that were added (True) or removed, by toolset and name.
        self.switched: dict[tuple[str, str], bool] = {}
        self._last_changes: dict[object, JSON] = {}
        for index, _, change in iter_tool_changes(request):
            # Whether a change before a threshold compaction at `start` persists is unknown, so only removals do.
            if index >= start or change["type"] == "tool_removal":
                self._apply_change(change)

    def _apply_change(self, change: JSON) -> None:
        name, tool, is_addition = _get_target_name(change), change["tool"], change["type"] == "tool_addition"
        if tool["type"] == "mcp_tool_reference":
            self.switched[name, tool["name"]] = is_addition
            self._last_changes[name, tool["name"]] = change
            return
        if tool["type"] == "tool_definition":
            self.definitions[name] = tool["definition"]
        self._last_changes[name] = change
        self.switched = {key: is_added for key, is_added in self.switched.items() if key[0] != name}
        if not is_addition:
            self.offered.pop(name, None)
        elif name in self.definitions:
            self.offered[name] = self.definitions[name]

    @property
    def findable(self) -> dict[str, JSON]:
        """The deferred tools that a tool search can still load."""
        excluded_names = self.offered.keys() | self._last_changes.keys()
        return {name: tool for name, tool in self._declared.items() if name not in excluded_names}

    def net_changes(self) -> list[JSON]:
        """Return the minimal changes that transform the request's `tools` into this set (A73)."""
        changes = []
        for name, change in self._last_changes.items():
            change_type, tool = change["type"], change["tool"]
            if isinstance(name, str):
                declared = self._declared.get(name)
                initial_tool = declared if declared and not declared.get("defer_loading") else None
                if self.offered.get(name) == initial_tool:
                    continue
                if change_type == "tool_addition" and self.definitions[name] is not declared:
                    tool = {"type": "tool_definition", "definition": self.definitions[name]}
            changes.append({"type": change_type, "tool": tool})
        return changes


def validate_tool_changes(request: Request) -> None:
    """Raise for an invalid tool change or tool reference, or for too many added tools."""
    definitions = dict(request.tools.by_name)
    removed_names: set[str] = set()
    inline_sizes: dict[str, int] = {}
    # The members of a toolset have names that the mock does not know.
    toolset_families = {get_tool_family(tool) for tool in definitions.values() if not tool.get("name")}
    for index, block_index, change in iter_tool_changes(request):
        path, name = f"messages.{index}.content.{block_index}", _get_target_name(change)
        if change["tool"]["type"] == "tool_definition":
            definition = change["tool"]["definition"]
            _validate_definition(request, definition, None if name in removed_names else definitions.get(name), path)
            definitions[name], inline_sizes[name] = definition, len(encode_json(definition))
        elif name not in definitions and (name.startswith("mcp_toolset:") or toolset_families <= {"mcp_toolset"}):
            raise errors.UNRESOLVED_CHANGE(path, name=name.removeprefix("mcp_toolset:"))
        removed_names = removed_names | {name} if change["type"] == "tool_removal" else removed_names - {name}
    if (
        sum(name in inline_sizes or bool(tool.get("defer_loading")) for name, tool in definitions.items())
        > _MAX_ADDED_TOOLS
    ):
        raise errors.TOO_MANY_TOOLS("tools", limit=f"{_MAX_ADDED_TOOLS} deferred or late-defined tools")
    if sum(inline_sizes.values()) > _MAX_INLINE_BYTES:
        raise errors.TOO_MANY_TOOLS("tools", limit=f"{_MAX_INLINE_BYTES} bytes of late definitions")
    for index, message in () if request.body.mcp_servers or toolset_families else request.feature_messages:
        for block_index, name in message.tool_references:
            if name not in definitions:
                raise errors.UNRESOLVED_REFERENCE(f"messages.{index}.content.{block_index}", name=name)


def has_many_tools(request: Request) -> bool:
    return len(request.tools.definitions) > _MAX_ADDED_TOOLS


def _validate_definition(request: Request, definition: JSON, existing_tool: JSON | None, path: str) -> None:
    """Validate the inline `definition` at `path`. `existing_tool` is the available tool with the same name, if any."""
    family = get_tool_family(definition)
    if family in _NON_INLINE_FAMILIES:
        raise errors.NOT_INLINE(path)
    if family == "wait":
        raise errors.WAIT_TOOL_INLINE(path)
    if family == "mcp_toolset" and not betas.has_mcp(request.headers.betas, betas.MCP_PINNING):
        definition_path = f"{path}.tool_addition.tool.tool_definition.definition"
        raise errors.UNKNOWN_TAG(definition_path, tag=family, tags="'custom'").with_required_betas(betas.MCP_PINNING)
    if existing_tool and get_tool_family(existing_tool) != family:
        raise errors.NAME_CONFLICT(path, name=get_tool_name(definition))


# The tools of each MCP server, by server name.
McpToolLists = Mapping[str, Sequence[JSON]]


class McpConnection(NamedTuple):
    server: str
    toolset: JSON
    # Empty if `mcp_tools` has no list for the server.
    tools: Sequence[JSON]
    # The API would fetch the list from the server, since the request does not pin it.
    fetched: bool

    def setting(self, tool: JSON, key: str, default: bool) -> bool:
        """Return the option `key` of `tool` from the toolset's `configs`, its `default_config`, or `default`."""
        configs = ((self.toolset.get("configs") or {}).get(tool["name"]), self.toolset.get("default_config"))
        return next((bool(config[key]) for config in configs if config and config.get(key) is not None), default)

    @property
    def loaded(self) -> list[JSON]:
        """The tools that are enabled and not deferred."""
        enabled_tools = [tool for tool in self.tools if self.setting(tool, "enabled", True)]
        return [tool for tool in enabled_tools if not self.setting(tool, "defer_loading", False)]


def _get_mcp_toolsets(request: Request) -> dict[str, JSON]:
    tools = ToolSet(request).definitions.values()
    return {tool["mcp_server_name"]: tool for tool in tools if get_tool_family(tool) == "mcp_toolset"}


def get_mcp_connections(request: Request, tool_lists: McpToolLists) -> list[McpConnection]:
    """Return each MCP server of `request` with its tools: those that the request pins, or else from `tool_lists`."""
    listings = {block["mcp_server_name"]: block["tools"] for _, _, block in request.find_blocks("mcp_tool_listing")}
    connections = []
    for server, toolset in _get_mcp_toolsets(request).items():
        pinned_tools = listings.get(server) if toolset.get("tools") is None else toolset["tools"]
        tools = tool_lists.get(server, ()) if pinned_tools is None else pinned_tools
        connections.append(McpConnection(server, toolset, tools, pinned_tools is None))
    return connections


def validate_mcp(request: Request) -> None:
    """Raise for a listing without its beta, or for MCP servers and toolsets that are not paired."""
    sent_betas = request.headers.betas
    if not betas.has_mcp(sent_betas, betas.MCP_PINNING):
        for index, block_index, block in request.find_blocks("mcp_tool_listing"):
            error = errors.UNKNOWN_TAG(f"messages.{index}.content.{block_index}", tag=block["type"], tags="'text', ...")
            raise error.with_required_betas(betas.MCP_PINNING)
    names = [server.name for server in validate_value(request.body.mcp_servers or [], list[McpServer], "mcp_servers")]
    toolsets = _get_mcp_toolsets(request)
    for name in toolsets:
        if names.count(name) != 1:
            raise errors.MCP_UNPAIRED("tools", name=name)
    # The first beta has no toolsets, and with inline tools a server's toolset may be added later.
    if betas.has_mcp(sent_betas, betas.MCP_TOOLSETS) and sent_betas.isdisjoint({betas.MCP[0], betas.INLINE_TOOLS}):
        for index, name in enumerate(names):
            if name not in toolsets:
                raise errors.MCP_UNPAIRED(f"mcp_servers.{index}", name=name)
