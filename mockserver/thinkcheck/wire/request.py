"""Parse a request body, validate its schema and look up its model (A15-A17, B63-B69)."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Literal, NamedTuple, Protocol

import msgspec

from thinkcheck.common.linked_list import to_list
from thinkcheck.wire import betas, errors, schema
from thinkcheck.wire.codec import JSON, check_depth, check_size, decode_json, encode_json
from thinkcheck.wire.headers import NEW_VERSION, RequestHeaders
from thinkcheck.wire.message import Message
from thinkcheck.wire.message_order import IndexedMessage, ValidationState
from thinkcheck.wire.models import Model, ModelRegistry
from thinkcheck.wire.schema_errors import convert_validation_error, validate_value
from thinkcheck.wire.system_and_tools import System, Tools, parse_system

MAX_BODY_BYTES = 128 << 20
# On Claude Platform on AWS and Anthropic-managed Google Cloud (A13).
MAX_CLOUD_BODY_BYTES = 32 << 20
SAMPLING_FIELDS = ("temperature", "top_p", "top_k")
# The stop reasons at which a response can have a resumption token (R5).
PAUSE_REASONS = ("max_tokens", "server_timeout", "pause_turn")

Endpoint = Literal["messages", "count", "batch"]

_get_untyped_values = attrgetter(
    *("output_config", "output_format", "context_management", "mcp_servers", "container", "billing_policy"),
    *("compaction", "fallbacks", "fallback_credit_token"),
)
_UNSUPPORTED_FIELDS = {
    "count": ("max_tokens", "stream", "metadata", "stop_sequences", "service_tier", "inference_geo", "temperature"),
    "batch": ("speed", "fallbacks"),
}
_FIELD_BETAS = {
    "thread": (betas.THREADS,),
    "resumption": (betas.RESUMPTION,),
    "context_management": (betas.CONTEXT_MANAGEMENT, betas.COMPACT_THRESHOLD),
    "fallbacks": (betas.FALLBACK, betas.FALLBACK_LIST_ONLY),
}
_DISPLAY_BETAS = {"updates": betas.DISPLAY_UPDATES, "titles": betas.DISPLAY_TITLES}


class ThinkingOptions(NamedTuple):
    """The `thinking` field as sent. None selects the default of the model or the account."""

    type: str | None = None
    display: str | None = None
    budget: int | None = None
    behavior: schema.Behavior | None = None


class PartParser(Protocol):
    """Parses the parts of a body that a client resends on every turn, so that an implementation can cache them."""

    def decode_body(self, data: bytes) -> schema.Body:
        """Raise what `check_size` would, and then return or raise what `msgspec.json.decode` would."""

    def parse_message(self, raw: bytes, index: int) -> Message: ...

    def parse_parts(self, body: schema.Body) -> tuple[System, Tools, list[Message]]:
        """Parse `system`, `tools` and `messages` of a result of `decode_body`, in that order."""


class Request(msgspec.Struct, frozen=True):
    headers: RequestHeaders
    body: schema.Body
    models: ModelRegistry
    model: Model
    thinking: ThinkingOptions
    system: System
    tools: Tools
    messages: list[Message]
    endpoint: Endpoint = "messages"
    # The number of leading messages that a thread supplied.
    thread_message_count: int = 0
    # The number of those that the thread's create request had.
    thread_create_count: int = 0
    # `with_state` sets these two, after a thread's messages have been added.
    state: ValidationState = ValidationState()
    feature_messages: Sequence[IndexedMessage] = ()

    def with_state(self, state: ValidationState) -> Request:
        return msgspec.structs.replace(self, state=state, feature_messages=to_list(state.feature_messages))

    def find_blocks(self, *block_types: str) -> list[tuple[int, int, JSON]]:
        """Return the message index, block index and block of each of `block_types` in `feature_messages`."""
        return [
            (index, block_index, block)
            for index, message in self.feature_messages
            if not message.block_types.isdisjoint(block_types)
            for block_index, block in enumerate(message.blocks)
            if block["type"] in block_types
        ]

    @property
    def uses_prompt_cache(self) -> bool:
        has_markers = self.tools.cache_markers or self.system.cache_markers or self.state.cache_marker_messages
        return bool(has_markers or self.body.cache_control or self.body.diagnostics)

    @property
    def enables_resumption(self) -> bool:
        """A batch item runs without resumption (R9)."""
        return isinstance(self.body.resumption, schema.ResumptionEnabled) and self.endpoint != "batch"

    @property
    def resumption_token(self) -> str | None:
        resumption = self.body.resumption
        return resumption.token if isinstance(resumption, schema.ResumptionEnabled) else None

    @property
    def thinking_type(self) -> str:
        return self.thinking.type or self.model.default_thinking

    @property
    def forces_tool(self) -> bool:
        """A forced `tool_choice` applies once to a turn that is resumed (R7)."""
        is_forced = isinstance(self.body.tool_choice, (schema.AnyChoice, schema.NamedChoice))
        return is_forced and not (self.resumption_token and self.messages and self.messages[-1].calls)

    @property
    def effort(self) -> str | None:
        return self.body.output_config.effort if self.body.output_config else None

    @property
    def output_format(self) -> schema.OutputFormat | None:
        return (self.body.output_config and self.body.output_config.format) or self.body.output_format

    @property
    def mcp_servers_without_tokens(self) -> list[JSON]:
        """A thread or a paused turn can continue with other authorization tokens (T4, R3)."""
        return [server | {"authorization_token": None} for server in self.body.mcp_servers or ()]

    @property
    def skills(self) -> object:
        return (self.body.container.get("skills") or None) if isinstance(self.body.container, dict) else None

    @property
    def edits(self) -> list[JSON]:
        return self.body.context_management.edits if self.body.context_management else []


def parse_body(data: bytes, parser: PartParser) -> schema.Body:
    """Decode the body `data` with `parser`, or raise the API's error."""
    try:
        body = parser.decode_body(data)
    except msgspec.MsgspecError, UnicodeDecodeError:
        # Invalid JSON takes precedence over an invalid field, and of duplicate keys only the last counts (A15, A18).
        value = decode_json(data, as_written=True)
        try:
            body = parser.decode_body(encode_json(value))
        except msgspec.ValidationError as error:
            raise convert_validation_error(error, value, schema.Body, "") from None
    if any(untyped_values := _get_untyped_values(body)):
        check_depth(untyped_values)
    return body


def parse_endpoint_body(endpoint: Endpoint, data: bytes, parser: PartParser) -> schema.Body:
    """Like `parse_body`, but reject the fields that token counting or a batch does not accept (A90, A94, T7)."""
    if endpoint == "messages":
        return parse_body(data, parser)
    check_size(data)
    value = decode_json(data, as_written=True)
    if not isinstance(value, dict):
        return parse_body(data, parser)
    for field in (*_UNSUPPORTED_FIELDS[endpoint], "thread"):
        if value.get(field) is not None:
            raise errors.EXTRA_FIELD(field)
    if endpoint == "count":
        return parse_body(encode_json(value | {"max_tokens": 1, "compaction": None}), parser)
    body = parse_body(data, parser)
    if body.stream or not body.max_tokens:
        raise errors.NOT_IN_BATCH("stream" if body.stream else "max_tokens")
    return body


def parse_request(
    headers: RequestHeaders, body: schema.Body, endpoint: Endpoint, models: ModelRegistry, parser: PartParser
) -> Request:
    """Parse the thinking options, `system`, `tools` and messages of `body`, or raise the API's error."""
    for field, required_betas in _FIELD_BETAS.items():
        if getattr(body, field) not in (None, []) and headers.betas.isdisjoint(required_betas):
            raise errors.EXTRA_FIELD(field).with_required_betas(*required_betas)
    if body.mcp_servers and not betas.has_mcp(headers.betas):
        raise errors.EXTRA_FIELD("mcp_servers").with_required_betas(betas.MCP_PINNING)
    for field in SAMPLING_FIELDS if headers.version == NEW_VERSION else ():
        if getattr(body, field) is not None:
            raise errors.EXTRA_FIELD(field)
    thinking = ThinkingOptions() if body.thinking is None else _parse_thinking(body.thinking, headers)
    if isinstance(body.thread, schema.ContinueThread):
        _validate_continuation(body)
    system, tools, messages = parser.parse_parts(body)
    if (model := models.find_model(body.model)) is None:
        raise errors.UNKNOWN_MODEL("model", model=body.model)
    return Request(headers, body, models, model, thinking, system, tools, messages, endpoint)


def _validate_continuation(body: schema.Body) -> None:
    """Raise for `tools`, or for a `system` that has anything but the attribution block (T3)."""
    if body.system:
        system = None if bytes(body.system) == b"null" else parse_system(bytes(body.system))
        if system is None or system.prompt_blocks or not system.attribution:
            raise errors.THREAD_RESENT_FIELD("system")
    if body.tools:
        raise errors.THREAD_RESENT_FIELD("tools")


def _parse_thinking(value: JSON, headers: RequestHeaders) -> ThinkingOptions:
    """Parse the `thinking` field `value`. Raise for an option whose beta is not in `headers`."""
    thinking_type = value.get("type")
    if thinking_type is None and "block_binding" in value:
        value = {**value, "type": "adaptive"}  # B67
    config = validate_value(value, schema.ThinkingConfig, "thinking")
    if not isinstance(config, (schema.Adaptive, schema.Enabled)):
        return ThinkingOptions(thinking_type)
    path = f"thinking.{value['type']}"
    if config.block_binding is not None and betas.BINDING_CONTROLS not in headers.betas:
        raise errors.EXTRA_FIELD(f"{path}.block_binding").with_required_betas(betas.BINDING_CONTROLS)
    display = config.display
    if display not in (None, "summarized", "omitted") and _DISPLAY_BETAS.get(display) not in headers.betas:
        raise errors.BAD_VALUE(f"{path}.display", reason="Input should be 'summarized', 'omitted'")
    binding = config.block_binding or schema.BlockBinding()
    if binding.prefix_mismatch_behavior and binding.mismatch_behavior:
        raise errors.BOTH_SETTINGS(f"{path}.block_binding")
    behavior = binding.prefix_mismatch_behavior or binding.mismatch_behavior
    return ThinkingOptions(thinking_type, display, value.get("budget_tokens"), behavior)
