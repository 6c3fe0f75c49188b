"""Count input tokens, after dropped thinking, cleared reminders and context edits (A52, A78-A81, B56, C15)."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from thinkcheck.binding.cache_keys import Removal, RemovalReason
from thinkcheck.binding.check import PrefixCheckResult
from thinkcheck.binding.history import History
from thinkcheck.binding.prefix import IndexedBlock
from thinkcheck.binding.resumption import decode_token
from thinkcheck.common.linked_list import iter_reversed
from thinkcheck.wire.codec import JSON, encode_json
from thinkcheck.wire.request import Request
from thinkcheck.wire.validation.features import ClearThinking, ClearToolUses, Tokens, ToolUses, Turns, parse_edits

_DEFAULT_TRIGGER = Tokens(value=100_000)
_DEFAULT_KEPT_USES = 3
# The size of the placeholder that replaces a cleared result.
_PLACEHOLDER_TOKENS = 16


class TokenUsage(NamedTuple):
    tokens: int
    tokens_before_edits: int
    applied_edits: list[JSON]
    # The blocks that the model does not read.
    removals: Sequence[Removal] = ()


def count_input_tokens(
    request: Request, history: History, result: PrefixCheckResult, trigger_tokens: int | None
) -> TokenUsage:
    """Return the token usage of `request`. `trigger_tokens` overrides the token trigger of each edit."""
    edits = parse_edits(request)
    removals = _find_dropped_thinking(result) if result.mismatches else []
    if request.feature_messages:
        removals += _find_cleared_reminders(request, history)
    if not request.model.keeps_thinking and not any(isinstance(edit, ClearThinking) for edit in edits):
        removals += _find_old_thinking(history, result, 1, "model")[0]
    # The model also reads what it wrote of the interrupted block (R9).
    payload = decode_token(request) if request.body.resumption else None
    resumed_count = payload.remainder.token_count if payload and payload.remainder else 0
    initial_count = token_count = max(1, history.token_count + resumed_count - _sum_tokens(removals))
    applied_edits = []
    for edit in edits:
        cleared: list[Removal] = []
        if isinstance(edit, ClearThinking) and isinstance(edit.keep, Turns | None):
            cleared, turn_count = _find_old_thinking(history, result, edit.keep.value if edit.keep else 1, "cleared")
            fields = {"type": "clear_thinking_20251015", "cleared_thinking_turns": turn_count}
        elif isinstance(edit, ClearToolUses):
            trigger = edit.trigger or _DEFAULT_TRIGGER
            if trigger_tokens is not None and isinstance(trigger, Tokens):
                trigger = Tokens(value=trigger_tokens)
            cleared = _find_cleared_results(edit, trigger, request, history, token_count)
            fields = {"type": "clear_tool_uses_20250919", "cleared_tool_uses": len(cleared)}
        if cleared:
            applied_edits.append(fields | {"cleared_input_tokens": _sum_tokens(cleared)})
            token_count -= _sum_tokens(cleared)
            removals += cleared
    return TokenUsage(max(1, token_count), initial_count, applied_edits, removals)


def _sum_tokens(removals: list[Removal]) -> int:
    return sum([removal.token_count for removal in removals]) if removals else 0


def _find_dropped_thinking(result: PrefixCheckResult) -> list[Removal]:
    return [
        Removal(IndexedBlock(ref.message, ref.block), payload.tokens, "dropped")
        for ref, payload, _, action in result.mismatches
        if action == "dropped"
    ]


def _find_cleared_reminders(request: Request, history: History) -> list[Removal]:
    reminders = [index for index, message in request.feature_messages if message.clear_at == "next_user_message"]
    if not reminders:
        return []
    messages = request.messages
    last_user = next((index for index in reversed(range(len(messages))) if messages[index].role == "user"), 0)
    cleared = {index for index in reminders if index < last_user}
    return [
        Removal(IndexedBlock(state.message_count - 1, block), block.tokens, "reminder")
        for state, message in history.state.iter_ancestors(max(history.state.start, min(cleared, default=last_user)))
        if state.message_count - 1 in cleared
        for block in message.blocks
    ]


def _find_old_thinking(
    history: History, result: PrefixCheckResult, keep_count: int, reason: RemovalReason
) -> tuple[list[Removal], int]:
    """Return the thinking before the last `keep_count` turns that is not dropped, and the number of its turns."""
    if not history.state.thinking_count:
        return [], 0
    messages = history.messages
    turn_starts = [
        index
        for index, message in enumerate(messages)
        if message.role == "user" and not message.results and (not index or messages[index - 1].role != "user")
    ]
    dropped_ids = {mismatch.payload.id for mismatch in result.mismatches if mismatch.action == "dropped"}
    cleared = [
        (turn, Removal(IndexedBlock(ref.message, ref.block), ref.block.tokens, reason))
        for ref in history.thinking_blocks
        if (turn := bisect_right(turn_starts, ref.message)) <= len(turn_starts) - keep_count
        and not (ref.block.payload and ref.block.payload.id in dropped_ids)
    ]
    return [removal for _, removal in cleared], len({turn for turn, _ in cleared})


def _find_cleared_results(
    edit: ClearToolUses, trigger: Tokens | ToolUses, request: Request, history: History, token_count: int
) -> list[Removal]:
    """Return the tool results that `edit` clears at `token_count` input tokens."""
    if isinstance(trigger, Tokens) and token_count <= trigger.value:
        return []
    blocks = list(history.snapshot.iter_blocks())
    results = {result.block.data["tool_use_id"]: result for result in blocks if result.block.kind == "tool_result"}
    calls = [block.data for _, block in blocks if block.kind == "tool_use" and block.data["id"] in results]
    if isinstance(trigger, ToolUses) and len(calls) <= trigger.value:
        return []
    cleared, names = [], edit.clear_tool_inputs
    async_ids = {result.block["tool_use_id"] for result in iter_reversed(request.state.async_calls.results)}  # Y14
    for call in calls[: max(0, len(calls) - (edit.keep.value if edit.keep else _DEFAULT_KEPT_USES))]:
        if call["name"] not in (edit.exclude_tools or ()) and call["id"] not in async_ids:
            freed_count = max(1, results[call["id"]].block.tokens - _PLACEHOLDER_TOKENS)
            if names is True or call["name"] in (names or ()):
                freed_count += len(encode_json(call["input"])) // 4
            cleared.append(Removal(results[call["id"]], freed_count, "cleared"))
    return [] if edit.clear_at_least and _sum_tokens(cleared) < edit.clear_at_least.value else cleared
