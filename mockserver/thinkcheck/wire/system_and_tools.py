"""Parse `system` and `tools`, which precede every message in a prefix."""

from functools import cached_property

from thinkcheck.wire import errors, schema
from thinkcheck.wire.codec import JSON, check_depth, decode_json
from thinkcheck.wire.message import find_cache_markers
from thinkcheck.wire.schema_errors import validate_value
from thinkcheck.wire.tool_definitions import StrictTools, get_tool_family, get_tool_name, validate_tool

_ATTRIBUTION_PREFIX = "x-anthropic-billing-header:"
# Rounded from the usage in recordings: the instructions for tool use, and the definitions of large built-in tools.
_TOOL_PROMPT_TOKENS = 350
_BUILT_IN_TOKENS = {"computer": 1500, "computer_toolset": 4100, "web_search": 1800}


class System:
    """A parsed `system` of `size` bytes. Requests share it, so it must not be mutated."""

    def __init__(self, value: str | list[JSON], size: int = 0) -> None:
        self.size = size
        self.blocks: list[JSON] = [{"type": "text", "text": value}] if isinstance(value, str) else value
        self.cache_markers = list(find_cache_markers(self.blocks, "system"))
        is_attribution = isinstance(value, list) and bool(value) and value[0]["text"].startswith(_ATTRIBUTION_PREFIX)
        # The text of the attribution block (B31), or "" if there is none.
        self.attribution: str = self.blocks[0]["text"] if is_attribution else ""
        # The blocks that the model reads. `api.anthropic.com` discards the attribution block.
        self.prompt_blocks = self.blocks[1:] if is_attribution else self.blocks

    @cached_property
    def on_cloud_platform(self) -> System:
        """This `system` with its attribution block as ordinary prompt text (B31)."""
        system = System(self.blocks, self.size)
        system.prompt_blocks = self.blocks
        return system


class Tools:
    """A parsed `tools` list of `size` bytes. Requests share it, so it must not be mutated."""

    def __init__(self, definitions: list[JSON], size: int = 0) -> None:
        self.size = size
        self.definitions = definitions
        self.by_name = {get_tool_name(tool): tool for tool in definitions}
        self.deferred_names = frozenset([name for name, tool in self.by_name.items() if tool.get("defer_loading")])
        self.all_deferred = bool(definitions) and all(tool.get("defer_loading") for tool in definitions)
        self.has_mcp = any(name.startswith("mcp_toolset:") for name in self.by_name)
        self.wait_tool = next((tool for tool in definitions if get_tool_family(tool) == "wait"), None)
        self.cache_markers = list(find_cache_markers(definitions, "tools"))
        self.strict = StrictTools(definitions)

    @cached_property
    def implicit_token_count(self) -> int:
        """An estimate of the tokens that the API adds for these tools, which no request contains."""
        families = [get_tool_family(tool) for tool in self.definitions if not tool.get("defer_loading")]
        return _TOOL_PROMPT_TOKENS + sum(_BUILT_IN_TOKENS.get(family, 0) for family in families) if families else 0


def parse_system(raw: bytes) -> System:
    value = decode_json(raw or b"[]")
    validate_value(value, str | list[schema.PlainText], "system")
    check_depth([value])
    return System(value, len(raw))


def parse_tools(raw: bytes) -> Tools:
    definitions = decode_json(raw or b"[]")
    validate_value(definitions, list[schema.Object], "tools")
    check_depth(definitions)
    for index, tool in enumerate(definitions):
        validate_tool(tool, f"tools.{index}")
    tools = Tools(definitions, len(raw))
    if len(tools.by_name) < len(definitions):
        raise errors.REPEATED_TOOL("tools")
    return tools
