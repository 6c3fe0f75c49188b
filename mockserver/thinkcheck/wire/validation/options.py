"""The validation that precedes the prefix check, in the API's order (A18, B91)."""

from thinkcheck.common.linked_list import to_list
from thinkcheck.wire import betas, errors, schema
from thinkcheck.wire.blocks import SERVER_CALL_TYPES, is_server_result
from thinkcheck.wire.errors import ErrorTemplate
from thinkcheck.wire.message import TOOL_CHANGE_TYPES
from thinkcheck.wire.message_order import validate_final_state
from thinkcheck.wire.request import Request
from thinkcheck.wire.validation import features
from thinkcheck.wire.validation.async_tools import validate_async_tools, validate_batch_item
from thinkcheck.wire.validation.resumption import validate_resumption
from thinkcheck.wire.validation.server_calls import validate_server_calls
from thinkcheck.wire.validation.tool_set import has_many_tools, iter_tool_changes, validate_mcp, validate_tool_changes

_THINKING_OFF = ("disabled", "between_tools")
_DEFAULT_SAMPLING = {"temperature": 1, "top_p": 0.99, "top_k": None}
_THINKING_ON = ("enabled", "adaptive")
_MIN_TOP_P_WITH_THINKING = 0.95
_LONG_WINDOW = 1_000_000
_EXTENDED_BATCH_OUTPUT_CAP = 300_000


def validate_request(request: Request) -> None:
    """Raise the first error that the API would return for `request` before it checks prefixes."""
    body = request.body
    # The restrictions of an unlisted model are unknown, and a false positive costs more than a false negative.
    is_listed_model = request.model.guessed_from is None
    is_resuming = body.resumption is not None and request.resumption_token is not None
    if body.resumption and request.enables_resumption and not is_resuming:
        validate_resumption(request)
    request.tools.strict.check_limits(request.model)
    if is_listed_model:
        _validate_model_options(request)
    _validate_options(request)
    if is_listed_model:
        _validate_sampling(request)
    if body.compaction is not None:
        features.validate_compaction_request(request)
    if request.edits:
        features.validate_edits(request)
    if body.fallbacks:
        features.validate_fallbacks(request)
    if request.feature_messages:
        features.validate_compaction_blocks(request)
    if request.endpoint == "batch":
        validate_batch_item(request)
    if request.tools.wait_tool or request.state.async_calls.results:
        validate_async_tools(request)
    has_resumption_beta = betas.RESUMPTION in request.headers.betas
    validate_final_state(request.state, has_resumption_beta=has_resumption_beta, is_resuming=is_resuming)
    _validate_cache_markers(request)
    if is_listed_model:
        _validate_message_support(request)
    if request.feature_messages or has_many_tools(request):
        validate_tool_changes(request)
        validate_server_calls(request)
    if request.feature_messages or body.mcp_servers or request.tools.has_mcp:
        validate_mcp(request)


def validate_beta_requirements(request: Request) -> None:
    """Raise for the first message that needs a beta or an API version which the request lacks (A3, A7)."""
    permitted = request.headers.betas | {request.headers.version}
    if betas.TURN_EFFORT_ALIAS in permitted:
        permitted |= {betas.TURN_EFFORT}
    for index, requirement in request.state.beta_requirements:
        if permitted.isdisjoint(requirement.permitted_by):
            raise requirement.build_error(index)


def validate_context_window(request: Request, token_count: int) -> None:
    model = request.model
    may_have_long_window = betas.LONG_CONTEXT in request.headers.betas or model.guessed_from is not None
    if request.endpoint != "count" and token_count > max(model.window, _LONG_WINDOW if may_have_long_window else 0):
        raise errors.PROMPT_TOO_LONG("messages", tokens=token_count, window=model.window)


def _validate_model_options(request: Request) -> None:
    model, body, thinking_type = request.model, request.body, request.thinking.type
    is_extended = request.endpoint == "batch" and betas.EXTENDED_BATCH_OUTPUT in request.headers.betas
    cap = _EXTENDED_BATCH_OUTPUT_CAP if is_extended and model.extended_batch_output else model.output_cap
    if body.max_tokens > cap:
        raise errors.OUTPUT_TOO_LONG("max_tokens", tokens=body.max_tokens, cap=cap, model=body.model)
    if thinking_type is not None and thinking_type not in model.thinking_types:
        raise _select_thinking_type_error(thinking_type, model.thinking_types)("thinking.type", type=thinking_type)
    if request.effort == "xhigh" and not model.xhigh_effort:
        raise errors.NO_XHIGH("output_config.effort")
    if thinking_type in _THINKING_OFF and model.high_effort_needs_thinking and request.effort in ("xhigh", "max"):
        raise errors.EFFORT_NEEDS_THINKING("output_config.effort", effort=request.effort)
    if request.forces_tool and not model.forced_tools:
        raise errors.NO_FORCED_TOOL("tool_choice")


def _select_thinking_type_error(thinking_type: str, supported_types: tuple[str, ...]) -> ErrorTemplate:
    if thinking_type == "disabled" and "between_tools" in supported_types:
        return errors.USE_BETWEEN_TOOLS
    if thinking_type == "disabled" and "enabled" in supported_types:
        return errors.THINKING_ALWAYS_ON
    templates = {"adaptive": errors.NO_ADAPTIVE, "between_tools": errors.NO_BETWEEN_TOOLS}
    return templates.get(thinking_type, errors.THINKING_TYPE)


def _validate_options(request: Request) -> None:
    """Raise for a combination of options that no model accepts."""
    body, thinking, sent_betas = request.body, request.thinking, request.headers.betas
    # With interleaved thinking the budget spans a whole tool loop, so it may exceed one reply.
    is_over_budget = thinking.budget and thinking.budget >= body.max_tokens and request.endpoint != "count"
    if is_over_budget and betas.INTERLEAVED not in sent_betas:
        raise errors.BUDGET_TOO_HIGH("thinking.budget_tokens")
    if not body.max_tokens:
        _validate_zero_max_tokens(request)
    if thinking.type == "enabled" and request.forces_tool:
        raise errors.FORCED_TOOL_WITH_THINKING("tool_choice")
    if body.temperature is not None and not 0 <= body.temperature <= 1:
        raise errors.SAMPLING_RANGE("temperature")
    if thinking.type in _THINKING_ON and body.temperature not in (None, 1):
        raise errors.TEMPERATURE_WITH_THINKING("temperature")
    if request.tools.all_deferred and not (betas.INLINE_TOOLS in sent_betas and _adds_tools(request)):
        raise errors.ALL_DEFERRED("tools")
    if request.forces_tool:
        _validate_forced_tool(request)


def _validate_zero_max_tokens(request: Request) -> None:
    conflicts = {
        "`stream: true`": request.body.stream,
        "`enabled` thinking": request.thinking.type == "enabled",
        "`output_config.format`": request.output_format,
        "a forced `tool_choice`": request.forces_tool,
    }
    for description, is_present in conflicts.items():
        if is_present:
            raise errors.ZERO_TOKENS_CONFLICT("max_tokens", other=description)


def _validate_forced_tool(request: Request) -> None:
    tools, choice = request.tools, request.body.tool_choice
    # A toolset, an MCP server or a tool change can add tools whose names the mock does not know.
    if request.body.mcp_servers or _adds_tools(request) or not all(tool.get("name") for tool in tools.definitions):
        return
    if isinstance(choice, schema.NamedChoice) and choice.name not in tools.by_name:
        raise errors.FORCED_TOOL_MISSING("tool_choice", name=choice.name)
    if not tools.definitions:
        raise errors.NO_TOOL_TO_FORCE("tool_choice")


def _adds_tools(request: Request) -> bool:
    return any(change["type"] == "tool_addition" for _, _, change in iter_tool_changes(request))


def _validate_sampling(request: Request) -> None:
    body, has_thinking = request.body, request.thinking.type in _THINKING_ON
    has_both_options = body.temperature is not None and body.top_p is not None
    if request.model.sampling == "defaults":
        for field, default in _DEFAULT_SAMPLING.items():
            if getattr(body, field) not in (None, default):
                raise errors.SAMPLING_DEPRECATED(field)
        if has_both_options:
            raise errors.SAMPLING_DEPRECATED("top_p")
    elif request.model.sampling == "restricted":
        if has_both_options:
            raise errors.TEMPERATURE_WITH_TOP_P("top_p")
        if has_thinking and body.top_k is not None:
            raise errors.TOP_K_WITH_THINKING("top_k")
        if has_thinking and body.top_p is not None and not _MIN_TOP_P_WITH_THINKING <= body.top_p <= 1:
            raise errors.TOP_P_WITH_THINKING("top_p")


def _validate_message_support(request: Request) -> None:
    """Raise for a system message, an effort change or a prefill that the model does not support."""
    model = request.model
    effort = request.effort or model.default_effort
    for index, message in request.feature_messages:
        if message.role != "system":
            continue
        path = f"messages.{index}"
        if message.output_config is not None and not model.turn_effort:
            raise errors.NO_TURN_EFFORT(path)
        if not model.system_messages:
            has_tool_changes = not message.block_types.isdisjoint(TOOL_CHANGE_TYPES)
            raise errors.NO_TOOL_CHANGES(path) if has_tool_changes else errors.NO_SYSTEM_ROLE(path)
        new_effort = (message.output_config or {}).get("effort") or effort
        if new_effort != effort and request.thinking.type in _THINKING_OFF and model.account_bound:
            raise errors.EFFORT_CHANGE_NEEDS_THINKING(path, new=new_effort, old=effort)
    body = request.body
    is_exempt = request.endpoint == "count" or body.compaction is not None or body.fallback_credit_token is not None
    if not (model.prefill or is_exempt) and is_prefilled(request):
        raise errors.PREFILL(f"messages.{len(request.messages) - 1}")


def is_prefilled(request: Request) -> bool:
    """Return True if `request` ends in an assistant message for the model to continue, other than a paused turn."""
    last = next((message for message in reversed(request.messages) if message.blocks), None)
    if last is None or last.role != "assistant" or request.resumption_token is not None:
        return False
    block = last.blocks[-1]
    return not (is_server_result(block) or block["type"] in (*SERVER_CALL_TYPES, "compaction"))


def is_thinking_suspended(request: Request) -> bool:
    """Return True if `enabled` thinking is off because the open tool loop did not start with thinking (B51)."""
    tool_loop = request.state.tool_loop
    return request.thinking.type == "enabled" and tool_loop.round_count > 0 and not tool_loop.has_thinking


def count_cache_markers(request: Request) -> int:
    has_automatic_marker = request.body.cache_control is not None and _get_last_block_ttl(request) is None
    return len(_get_cache_markers(request)) + has_automatic_marker


def _get_cache_markers(request: Request) -> list[tuple[str, str]]:
    """Return the path and TTL of each explicit `cache_control`, in the API's order."""
    markers = request.tools.cache_markers + request.system.cache_markers
    for index, message in to_list(request.state.cache_marker_messages):
        # Breakpoints on a thread's stored messages do not count (T7).
        if index >= request.thread_message_count:
            markers += [(f"messages.{index}{suffix}", ttl) for suffix, ttl in message.cache_markers]
    return markers


def _get_last_block_ttl(request: Request) -> str | None:
    last = request.messages[-1] if request.messages else None
    return dict(last.cache_markers).get(f".content.{len(last.blocks) - 1}") if last else None


def _validate_cache_markers(request: Request) -> None:
    if not (markers := _get_cache_markers(request)):
        return
    for index, block in enumerate(request.system.blocks):
        if block.get("cache_control") and not block["text"]:
            raise errors.MARKER_ON_EMPTY_TEXT(f"system.{index}")
    if (count := count_cache_markers(request)) > 4:
        raise errors.TOO_MANY_MARKERS(markers[-1][0], count=count)
    has_short_ttl = False
    for path, ttl in markers:
        if ttl == "1h" and has_short_ttl:
            raise errors.MARKER_ORDER(path)
        has_short_ttl = has_short_ttl or ttl == "5m"
    if automatic_marker := request.body.cache_control:
        if _get_last_block_ttl(request) not in (None, automatic_marker.ttl or "5m"):
            raise errors.MARKER_CONFLICT("cache_control")
        # It is a breakpoint on the last block (C4), so it follows every other one (C7).
        if automatic_marker.ttl == "1h" and has_short_ttl:
            index = len(request.messages) - 1
            raise errors.MARKER_ORDER(f"messages.{index}.content.{max(0, len(request.messages[index].blocks) - 1)}")
