"""Decide whether the API could answer a request with a scenario's reply template, and why not."""

from enum import IntEnum
from typing import NamedTuple

from thinkcheck.common.text import format_value
from thinkcheck.findings import coverage
from thinkcheck.replies import server_blocks
from thinkcheck.replies.scenarios import THINKING_KINDS, Scenario, Shape
from thinkcheck.replies.tool_selection import ToolSelection
from thinkcheck.wire import betas
from thinkcheck.wire.request import Request
from thinkcheck.wire.validation.features import get_compact_edit, get_fallback_chain, get_fallback_thinking_type
from thinkcheck.wire.validation.options import is_prefilled, is_thinking_suspended
from thinkcheck.wire.validation.resumption import get_pause_restriction


class SkipPriority(IntEnum):
    """A report gives the reason with the highest priority, so that an auxiliary request hides no other reason."""

    REQUEST_NOT_ELIGIBLE = 0
    # The scenario's status is `skipped`. With any other priority it is `inconclusive`.
    SCENARIO_NOT_APPLICABLE = 1
    USER_ACTION_REQUIRED = 2


class Skip(NamedTuple):
    """Why one request did not get the scenario's reply."""

    message: str
    priority: SkipPriority = SkipPriority.SCENARIO_NOT_APPLICABLE
    # The next step for the user. Reports group skipped scenarios by it.
    hint: str = coverage.FEATURE_HINT


NOT_STREAMING = Skip("The client does not stream.", hint=coverage.STREAMING_HINT)
_CALLS_DISABLED = Skip("Tool calls are disabled.", hint=coverage.TOOL_HINT)
NOT_RESUMED = Skip("The client did not resume a paused turn with its token.")
_NOT_ELIGIBLE = Skip("No request was eligible for the scenario's reply.", SkipPriority.REQUEST_NOT_ELIGIBLE)


class ReplyContext:
    """The constraints that a request puts on its reply."""

    def __init__(self, request: Request, tools: ToolSelection) -> None:
        self.request, self.tools = request, tools
        # The number of replies in the current tool loop.
        self.round_count = request.state.tool_loop.round_count
        self.display = request.thinking.display or request.model.default_display
        self.is_between_tools = request.thinking_type == "between_tools"
        # Without the beta, a thinking budget applies only at the start of a user turn.
        self.is_interleaved = request.thinking_type == "adaptive" or betas.INTERLEAVED in request.headers.betas
        is_suspended = is_prefilled(request) or is_thinking_suspended(request)
        self.is_thinking = request.thinking_type in ("adaptive", "enabled") and not is_suspended


def check_applicability(context: ReplyContext, scenario: Scenario, shape: Shape, may_call: bool) -> Skip | None:
    """Return why the request cannot be answered with `shape`, or None. `may_call` permits tool calls in the reply."""
    request, tools, kinds = context.request, context.tools, shape.kinds
    if request.forces_tool:
        return _NOT_ELIGIBLE._replace(message="`tool_choice` forces a call, and such a reply has no thinking.")
    if not (context.is_thinking or context.is_between_tools):
        return _NOT_ELIGIBLE._replace(message="The client has thinking off, so there is nothing to check.")
    if skip := _check_options(context, scenario, kinds):
        return skip
    for kind in kinds:
        if skip := _check_required_feature(context, kind) or _check_step_eligibility(context, kind, may_call):
            return skip
    is_loop_required = scenario.min_messages and tools.client_tools
    needs_call = not {"call", "pending", "wait"}.isdisjoint(kinds) or context.is_between_tools or is_loop_required
    if needs_call and (skip := check_callable_tools(context)):
        return skip
    is_call_blocked = needs_call and not may_call and not scenario.min_messages
    if is_call_blocked or (context.round_count and not context.is_interleaved):
        return _NOT_ELIGIBLE
    if len(request.messages) < scenario.min_messages:
        hint = "" if tools.callable_tools else " Name a tool, or send more turns."
        return _NOT_ELIGIBLE._replace(message=f"The conversation never reached {scenario.min_messages} messages.{hint}")
    return None


def check_callable_tools(context: ReplyContext) -> Skip | None:
    """Return why the reply cannot call a client tool, or None."""
    tools = context.tools
    if tools.callable_tools:
        return None
    if tools.advice:
        return Skip(tools.advice, SkipPriority.USER_ACTION_REQUIRED, coverage.TOOL_HINT)
    return _CALLS_DISABLED if tools.client_tools else Skip("The client offers no tool.")


def _check_options(context: ReplyContext, scenario: Scenario, kinds: list[str]) -> Skip | None:
    """Return the first conflict between the request's options and `scenario` or its step `kinds`."""
    request = context.request
    kinds = [kind for kind in kinds if kind not in ("compact", "refusal", "interrupt")]
    leading_count = next((index for index, kind in enumerate(kinds) if kind not in THINKING_KINDS), len(kinds))
    has_later_thinking = any(kind in THINKING_KINDS for kind in kinds[leading_count:])
    if scenario.stream and not request.body.stream:
        return NOT_STREAMING
    if scenario.display and scenario.display != ("omitted" if context.display == "updates" else context.display):
        return Skip(
            f"The client's thinking display is {format_value(context.display)}.",
            hint=coverage.DISPLAY_HINT.format(scenario.display),
        )
    if context.is_between_tools and (has_later_thinking or kinds[:leading_count] != ["think"] or scenario.display):
        return Skip("With `between_tools` the model writes only progress updates.")
    if not context.is_between_tools and has_later_thinking and not context.is_interleaved:
        return Skip("A thinking budget without the interleaved beta gives thinking only at the start of a reply.")
    if request.thinking_type == "enabled" and not leading_count:
        return Skip("With a thinking budget, a reply starts with thinking.")
    if request.output_format and ("say" in kinds or "server" in kinds):
        return Skip("The client requests structured output, which excludes other text.")
    call_count = sum(kind in ("call", "program", "pending", "wait") for kind in kinds)
    if call_count > 1 and getattr(request.body.tool_choice, "disable_parallel_tool_use", False):
        return Skip("The client disables parallel calls.")
    return None


def _check_required_feature(context: ReplyContext, kind: str) -> Skip | None:
    """Return a skip if the request lacks the feature that a step of `kind` requires."""
    request, tools = context.request, context.tools
    match kind:
        case "server" | "pending" | "pause" if not (tools.server_tools or (kind == "server" and tools.mcp_tools)):
            return Skip("The client declares no server tool.")
        case "search" if not tools.deferred_tools:
            return Skip("The client has no tool search, or no deferred tool left to find.")
        case "program" if not tools.programmatic_tools:
            return Skip("The client lets code execution call none of its tools.")
        case "compact" if not get_compact_edit(request):
            return Skip("The client sends no `compact_20260112` edit.")
        case "wait" if all(tool is not request.tools.wait_tool for tool in tools.direct_tools):
            return Skip("The client does not declare the wait tool.")
        case "interrupt" if not request.enables_resumption:
            return Skip("The client does not enable `resumption`.")
        case "interrupt" if restriction := get_pause_restriction(request):
            return Skip(f"With {restriction}, a reply cannot pause inside a block.")
        case "fallback":
            chain = get_fallback_chain(request)
            if not chain or not (model := request.models.find_model(chain[0].model)):
                return Skip("The client sends no `fallbacks`.")
            if get_fallback_thinking_type(request, chain[0], model) != "adaptive" or not request.model.reads(model):
                return Skip(f"The fallback model {model.name} writes no adaptive thinking that the first model reads.")
    return None


def _check_step_eligibility(context: ReplyContext, kind: str, may_call: bool) -> Skip | None:
    """Return a skip if the request has the feature for a step of `kind`, but this reply cannot use it."""
    request, tools = context.request, context.tools
    if kind == "program" and not tools.filter_allowed(tools.programmatic_tools):
        name = tools.programmatic_tools[0].get("name")
        advice = f'The mock calls only tools that you name (--tool {name}, or tools=["{name}"]).'
        return _CALLS_DISABLED if tools.are_calls_disabled else Skip(advice, SkipPriority.USER_ACTION_REQUIRED)
    # A client may reset its round count after a pause or a compaction, so one in mid-turn could loop forever.
    if kind in ("pause", "compact") and (context.round_count or request.messages[-1].role == "assistant"):
        return _NOT_ELIGIBLE
    if kind == "fallback" and request.resumption_token:  # R18
        return _NOT_ELIGIBLE
    if (kind == "program" and not may_call) or (kind == "compact" and not server_blocks.can_compact(request)):
        return _NOT_ELIGIBLE
    return None
