"""The request schema (A16, A17). A field that cannot affect a verdict has the type `Any`."""

from functools import reduce
from operator import or_
from typing import Annotated, Any, Literal, get_args

from msgspec import UNSET, Meta, Raw, Struct, UnsetType, defstruct, field

Object = dict[str, Any]
Effort = Literal["low", "medium", "high", "xhigh", "max"]
Behavior = Literal["error", "drop_block"]
CallId = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_-]+\Z")]
ToolName = Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_-]{1,128}\Z")]


class Closed(Struct, forbid_unknown_fields=True, kw_only=True):
    """An object that rejects unknown fields."""


class CacheControl(Closed):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] | None = None
    scope: Any = None


class Cacheable(Closed, kw_only=True):
    cache_control: CacheControl | None = None


class Text(Cacheable, tag="text"):
    text: str
    citations: list[Object] | None = None


class PlainText(Cacheable):
    """A text block where no other type is valid. Outside a union, msgspec would treat a tag as optional."""

    type: Literal["text"]
    text: str
    citations: list[Object] | None = None


class Source(Struct):
    type: Literal["base64", "url", "file", "text", "content"]


class Image(Cacheable, tag="image"):
    source: Source
    transformations: Any = None


class Document(Cacheable, tag="document"):
    source: Source
    citations: Object | None = None
    context: str | None = None
    title: str | None = None


class SearchResult(Cacheable, tag="search_result"):
    content: list[PlainText]
    source: str
    title: str
    citations: Object | None = None


class Thinking(Closed, tag="thinking"):
    thinking: str
    signature: str


class RedactedThinking(Closed, tag="redacted_thinking"):
    data: str


class ToolUse(Cacheable, tag="tool_use"):
    id: CallId
    name: str
    input: Object
    caller: Object | None = None
    toolset_name: str | None = None


class ToolReference(Cacheable, tag="tool_reference"):
    tool_name: str


class BrowserState(Struct, tag="browser_state"):
    pass


ResultBlock = Text | Image | Document | SearchResult | ToolReference | BrowserState


class ToolResult(Cacheable, tag="tool_result"):
    tool_use_id: CallId
    content: str | list[ResultBlock] | None = None
    is_error: bool | None = None
    status: Literal["running", "completed", "failed"] | None = None
    toolset_name: str | None = None


class ServerToolUse(Cacheable, tag="server_tool_use"):
    id: Annotated[str, Meta(pattern=r"^srvtoolu_[a-zA-Z0-9_]+\Z")]
    name: str
    input: Object
    caller: Object | None = None


class ServerResult(Cacheable, kw_only=True):
    tool_use_id: str
    content: Any
    caller: Object | None = None


# The result blocks of server tools differ only in their tag.
_CODE_TOOLS = ("code_execution", "bash_code_execution", "text_editor_code_execution")
_SERVER_TOOLS = ("web_search", "web_fetch", "advisor", *_CODE_TOOLS, "tool_search")
AnyServerResult: Any = reduce(
    or_, [defstruct(name, [], bases=(ServerResult,), tag=f"{name}_tool_result") for name in _SERVER_TOOLS]
)


class McpToolUse(Cacheable, tag="mcp_tool_use"):
    id: str
    name: str
    server_name: str
    input: Object


class McpToolResult(Cacheable, tag="mcp_tool_result"):
    tool_use_id: str
    content: str | list[Object] | None = None
    is_error: bool | None = None


class McpToolListing(Closed, tag="mcp_tool_listing"):
    mcp_server_name: str
    tools: list[McpTool]


class ContainerUpload(Cacheable, tag="container_upload"):
    file_id: str


class Compaction(Cacheable, tag="compaction"):
    content: str | None = None
    encrypted_content: str | None = None
    signature: str | None = None
    tool_changes: list[ToolAddition | ToolRemoval] | None = None


class FallbackModel(Struct):
    model: str


class Fallback(Closed, tag="fallback"):
    source: FallbackModel = field(name="from")
    to: FallbackModel
    trigger: Any = None


class NamedTool(Closed, tag="tool_reference"):
    name: str


class NamedMcpTool(Struct, tag="mcp_tool_reference"):
    server_name: str
    name: str


class NamedMcpToolset(Struct, tag="mcp_toolset_reference"):
    server_name: str


class InlineTool(Closed, tag="tool_definition"):
    definition: Object


class ToolAddition(Cacheable, tag="tool_addition"):
    tool: NamedTool | NamedMcpTool | NamedMcpToolset | InlineTool


class ToolRemoval(Cacheable, tag="tool_removal"):
    tool: NamedTool | NamedMcpTool | NamedMcpToolset


Block: Any = (
    Text
    | Image
    | Document
    | SearchResult
    | Thinking
    | RedactedThinking
    | ToolUse
    | ToolResult
    | ServerToolUse
    | AnyServerResult
    | McpToolUse
    | McpToolResult
    | McpToolListing
    | ContainerUpload
    | Compaction
    | Fallback
    | ToolAddition
    | ToolRemoval
)
BLOCK_TYPES: tuple[str, ...] = tuple(member.__struct_config__.tag for member in get_args(Block))


class TurnOutputConfig(Closed):
    effort: Effort | None = None


class Message(Closed):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] | UnsetType = UNSET
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnOutputConfig | None = None


class InputSchema(Struct):
    type: Literal["object"]


class CustomTool(Cacheable):
    name: ToolName
    input_schema: InputSchema
    type: Literal["custom"] | None = None
    description: str | None = None
    allowed_callers: list[str] | None = None
    defer_loading: bool | None = None
    eager_input_streaming: bool | None = None
    input_examples: list[Object] | None = None
    strict: bool | None = None


class BuiltInTool(Struct):
    name: ToolName | None = None
    cache_control: CacheControl | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None


class WaitTool(Struct):
    name: Literal["wait"]
    max_wait_seconds: Annotated[int, Meta(ge=1, le=86_400)] | None = None


class BlockBinding(Closed):
    prefix_mismatch_behavior: Behavior | None = None
    mismatch_behavior: Behavior | None = None


class Adaptive(Closed, tag="adaptive"):
    display: str | None = None
    block_binding: BlockBinding | None = None


class Enabled(Closed, tag="enabled"):
    budget_tokens: Annotated[int, Meta(ge=1024)]
    display: str | None = None
    block_binding: BlockBinding | None = None


class Disabled(Closed, tag="disabled"):
    pass


class BetweenTools(Closed, tag="between_tools"):
    pass


ThinkingConfig = Adaptive | Enabled | Disabled | BetweenTools


class AutoChoice(Closed, tag="auto"):
    disable_parallel_tool_use: bool | None = None


class AnyChoice(Closed, tag="any"):
    disable_parallel_tool_use: bool | None = None


class NamedChoice(Closed, tag="tool"):
    name: str
    disable_parallel_tool_use: bool | None = None


class NoChoice(Closed, tag="none"):
    pass


class OutputFormat(Closed):
    type: Literal["json_schema"]
    schema: Object


class OutputConfig(Closed):
    effort: Effort | None = None
    format: OutputFormat | None = None
    task_budget: Object | None = None


class Metadata(Closed):
    user_id: str | None = None


class ContextManagement(Closed):
    edits: list[Object] = []


class CreateThread(Closed, tag="create"):
    pass


class ContinueThread(Closed, tag="continue"):
    previous_message_id: str


class ResumptionEnabled(Closed, tag="enabled"):
    token: str | None = None


class ResumptionDisabled(Closed, tag="disabled"):
    pass


class Diagnostics(Struct):
    previous_message_id: str | None = None


MAX_MESSAGES = 100_000


class Body(Closed):
    """The request body. Its large fields stay `Raw`, so that a cache can look them up by their bytes."""

    model: str
    max_tokens: Annotated[int, Meta(ge=0)]
    messages: Annotated[list[Raw], Meta(max_length=MAX_MESSAGES)]
    system: Raw = Raw()
    tools: Raw = Raw()
    thinking: Object | None = None
    tool_choice: AutoChoice | AnyChoice | NamedChoice | NoChoice | None = None
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    metadata: Metadata | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    cache_control: CacheControl | None = None
    thread: CreateThread | ContinueThread | None = None
    context_management: ContextManagement | None = None
    mcp_servers: list[Object] | None = None
    container: str | Object | None = None
    service_tier: Literal["auto", "standard_only"] | None = None
    speed: Literal["standard", "fast"] | None = None
    inference_geo: str | None = None
    server_timeout_minutes: Annotated[int, Meta(ge=15, le=60)] | None = None
    billing_policy: Any = None
    diagnostics: Diagnostics | None = None
    compaction: Object | None = None
    fallbacks: Literal["default"] | list[Object] | None = None
    fallback_credit_token: Any = None
    resumption: ResumptionEnabled | ResumptionDisabled | None = None


class McpServer(Struct):
    name: str


class McpTool(Struct):
    name: str
    input_schema: dict[str, Any]


class McpToolConfig(Struct):
    enabled: bool | None = None
    defer_loading: bool | None = None


class McpToolset(Struct):
    mcp_server_name: str
    default_config: McpToolConfig | None = None
    configs: dict[str, McpToolConfig | None] | None = None
    tools: list[McpTool] | None = None
