"""Validate context edits (A74, A79, A80), compaction (A66-A75) and fallbacks (A83)."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from thinkcheck.wire import betas, errors
from thinkcheck.wire.blocks import SERVER_CALL_TYPES, THINKING_TYPES, is_compaction
from thinkcheck.wire.models import MODELS, Model
from thinkcheck.wire.request import Request
from thinkcheck.wire.schema import Closed, Object
from thinkcheck.wire.schema_errors import validate_value

Count = Annotated[int, Meta(ge=0)]
_MIN_TRIGGER_TOKENS = 50_000


class Tokens(Closed, tag="input_tokens"):
    value: Count


class ToolUses(Closed, tag="tool_uses"):
    value: Count


class Turns(Closed, tag="thinking_turns"):
    value: Annotated[int, Meta(ge=1)]


class AllTurns(Closed, tag="all"):
    pass


class ClearToolUses(Closed, tag="clear_tool_uses_20250919"):
    trigger: Tokens | ToolUses | None = None
    keep: ToolUses | None = None
    clear_at_least: Tokens | None = None
    clear_tool_inputs: bool | list[str] | None = None
    exclude_tools: list[str] | None = None


class ClearThinking(Closed, tag="clear_thinking_20251015"):
    keep: Turns | AllTurns | Literal["all"] | None = None


class Compact(Closed, tag="compact_20260112"):
    trigger: Tokens | None = None
    instructions: str | None = None
    pause_after_compaction: bool | None = None


Edit = ClearToolUses | ClearThinking | Compact


def parse_edits(request: Request) -> list[Edit]:
    return list(validate_value(request.edits, list[Edit], "context_management.edits")) if request.edits else []


def get_compact_edit(request: Request) -> Compact | None:
    return next((edit for edit in parse_edits(request) if isinstance(edit, Compact)), None)


def validate_edits(request: Request) -> None:
    for index, edit in enumerate(parse_edits(request)):
        path = f"context_management.edits.{index}"
        if isinstance(edit, ClearThinking):
            if index:
                raise errors.CLEAR_THINKING_LATE(path)
            if request.thinking_type == "disabled" and request.model.guessed_from is None:
                raise errors.NO_THINKING_TO_CLEAR(path)
        elif isinstance(edit, Compact):
            if betas.COMPACT_THRESHOLD not in request.headers.betas:
                tags = "'clear_thinking_20251015', 'clear_tool_uses_20250919'"
                error = errors.UNKNOWN_TAG(path, tag="compact_20260112", tags=tags)
                raise error.with_required_betas(betas.COMPACT_THRESHOLD)
            if edit.trigger and edit.trigger.value < _MIN_TRIGGER_TOKENS:
                raise errors.TRIGGER_TOO_LOW(f"{path}.compact_20260112")
            if not request.model.compaction:
                raise errors.NO_COMPACTION(path)


class Summarize(Closed):
    type: Literal["summarize"]
    instructions: Annotated[str, Meta(max_length=16_384)] | None = None


def validate_compaction_request(request: Request) -> None:
    """Raise if `request`, which has a `compaction` field, cannot be compacted on demand."""
    body = request.body
    if betas.COMPACT_ON_DEMAND not in request.headers.betas:
        raise errors.COMPACTION_NEEDS_BETA("compaction").with_required_betas(betas.COMPACT_ON_DEMAND)
    validate_value(body.compaction, Summarize, "compaction")
    if not request.model.compaction:
        raise errors.NO_COMPACTION("compaction")
    conflicts = {
        "context_management": request.edits,
        "stop_sequences": body.stop_sequences,
        "output_config.format": request.output_format,
        "tool_choice": request.forces_tool,
    }
    for field, is_present in conflicts.items():
        if is_present:
            raise errors.COMPACTION_CONFLICT(field, other="`compaction`")
    _validate_task_budget(request)
    indexes = [index for index, message in enumerate(request.messages) if message.role != "system" and message.blocks]
    if not indexes:
        raise errors.NOTHING_TO_SUMMARIZE("messages")
    last = request.messages[indexes[-1]]
    if last.role == "assistant" and (last.calls or last.blocks[-1]["type"] in SERVER_CALL_TYPES + THINKING_TYPES):
        raise errors.COMPACTION_MID_TURN(f"messages.{indexes[-1]}")


def validate_compaction_blocks(request: Request) -> None:
    """Raise for a `compaction` block that is empty, misplaced or in conflict with the request's options."""
    blocks = [ref for ref in request.find_blocks("compaction") if is_compaction(ref[2]) or ref[2].get("signature")]
    for index, block_index, block in blocks:
        path = f"messages.{index}.content.{block_index}"
        if block.get("signature") is None:
            if block["content"] == "":
                raise errors.EMPTY_SUMMARY(path)
            if betas.COMPACT_ON_DEMAND not in request.headers.betas and not get_compact_edit(request):
                raise errors.NO_STRATEGY(path)
        elif len(blocks) > 1:
            raise errors.COMPACTION_AMBIGUOUS(path)
        elif index or block_index:
            raise errors.COMPACTION_MISPLACED(path)
        elif not is_compaction(block):
            raise errors.COMPACTION_CONTENT(path)
        elif get_compact_edit(request):
            raise errors.COMPACTION_CONFLICT("context_management", other="a signed `compaction` block")
        else:
            _validate_task_budget(request)


def _validate_task_budget(request: Request) -> None:
    config = request.body.output_config
    if config and config.task_budget and config.task_budget.get("remaining") is not None:
        raise errors.COMPACTION_CONFLICT("output_config.task_budget.remaining", other="compaction")


_MODEL_WITHOUT_FALLBACKS = "claude-haiku-5-5"


class FallbackEntry(Closed):
    model: str
    max_tokens: int | None = None
    thinking: Object | None = None
    output_config: Object | None = None
    speed: Any = None


def get_default_fallback(model: Model) -> str:
    """Return a model that thinks by default and whose blocks `model` reads. The API's choice is unpublished."""
    choices = [name for name in ("claude-opus-5", "claude-sonnet-5", "claude-opus-4-8") if name != model.name]
    return next(name for name in choices if model.reads(MODELS[name]))


def get_fallback_chain(request: Request) -> list[FallbackEntry]:
    """Return the entries of `fallbacks`, with "default" resolved to a model."""
    fallbacks = request.body.fallbacks
    if fallbacks == "default":
        has_default = request.model.name != _MODEL_WITHOUT_FALLBACKS
        return [FallbackEntry(model=get_default_fallback(request.model))] if has_default else []
    return list(validate_value(fallbacks or [], Annotated[list[FallbackEntry], Meta(max_length=3)], "fallbacks"))


def get_fallback_thinking_type(request: Request, entry: FallbackEntry, model: Model) -> str:
    """Return the thinking type with which `model`, the fallback of `entry`, answers `request`."""
    requested_type = (entry.thinking or {}).get("type") or request.thinking.type
    if requested_type == "between_tools" and requested_type not in model.thinking_types:
        requested_type = "disabled"
    return str(requested_type) if requested_type in model.thinking_types else model.default_thinking


def validate_fallbacks(request: Request) -> None:
    if request.body.fallback_credit_token is not None:
        raise errors.BAD_FALLBACKS("fallback_credit_token", reason="not permitted together with `fallbacks`")
    if request.body.fallbacks == "default":
        if betas.FALLBACK not in request.headers.betas:
            error = errors.BAD_VALUE("fallbacks", reason="Input should be a valid array")
            raise error.with_required_betas(betas.FALLBACK)
        return
    if request.model.name == _MODEL_WITHOUT_FALLBACKS:
        raise errors.BAD_FALLBACKS("fallbacks", reason="this model takes no list of fallback models")
    chain_names = {request.model.name}
    for index, entry in enumerate(get_fallback_chain(request)):
        model = request.models.find_model(entry.model)
        if reason := _get_fallback_error(request, entry, model, chain_names):
            raise errors.BAD_FALLBACKS(f"fallbacks.{index}", reason=f"{entry.model} {reason}")
        chain_names.add(model.name if model else "")


def _get_fallback_error(request: Request, entry: FallbackEntry, model: Model | None, chain_names: set[str]) -> str:
    """Return why `model`, the fallback of `entry`, cannot follow the models in `chain_names`, or "" if it can."""
    if model is None:
        return "is not an allowed fallback model"
    if model.name in chain_names:
        return "is already in the chain"
    if model.guessed_from:
        return ""
    if (entry.max_tokens or request.body.max_tokens) > model.output_cap:
        return f"takes a `max_tokens` of at most {model.output_cap}"
    if entry.thinking and entry.thinking.get("type", model.default_thinking) not in model.thinking_types:
        return "does not support this `thinking.type`"
    if request.forces_tool and not model.forced_tools:
        return "does not support a forced `tool_choice`"
    if not model.system_messages and any(message.role == "system" for _, message in request.feature_messages):
        return "does not support role 'system'"
    return ""
