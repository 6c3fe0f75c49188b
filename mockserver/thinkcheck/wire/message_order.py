"""The rules on the order of messages (A20-A23, A32, A50, Y11), as a state with one transition per message.

The state stores facts, never a verdict: the first error of each category, and what later checks need to look up.
Rules that depend on a message being the last one are evaluated per request, by `validate_final_state`.
"""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from thinkcheck.common.linked_list import LinkedList, iter_reversed, to_list
from thinkcheck.wire import errors
from thinkcheck.wire.blocks import THINKING_TYPES, find_last_fallback
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.errors import ErrorTemplate
from thinkcheck.wire.message import DeferredError, Message

type IndexedMessage = tuple[int, Message]
type IndexedError = tuple[int, DeferredError]

_LEADING_TYPES = ("compaction", "fallback", "mcp_tool_listing")


class AsyncResult(NamedTuple):
    """A running or late `tool_result` block. `call` is None if it answers no call."""

    message: int
    block_index: int
    block: JSON
    call: JSON | None
    is_late: bool

    @property
    def path(self) -> str:
        return f"messages.{self.message}.content.{self.block_index}"


class AsyncCalls(Struct, frozen=True):
    # The `tool_use` block of each call that is running, by its id.
    running: Mapping[str, JSON] = {}
    results: LinkedList[AsyncResult] = None


class ToolLoop(Struct, frozen=True, gc=False):
    """The last assistant message and those before it, back to a prompt.

    Tool results are no prompt, but other content is one if it follows late results after the end of a turn.
    """

    reply_count: int = 0
    # Whether one of them starts with thinking, or has a block that the API puts before thinking or in its place (B51).
    has_thinking: bool = False
    # Whether the last of them has a tool call.
    has_calls: bool = False
    # Whether the user messages after them are a prompt. None if there is no such message.
    has_prompt: bool | None = None

    @property
    def round_count(self) -> int:
        """The number of replies in the loop if the request continues it, or else 0."""
        return self.reply_count if self.has_prompt is False else 0

    def append_message(self, message: Message) -> ToolLoop:
        if message.role == "user":
            if self.has_calls:
                has_prompt = self.has_prompt is not False and not message.results
            else:
                has_prompt = self.has_prompt or not (message.results and message.has_only_results)
            return ToolLoop(self.reply_count, self.has_thinking, self.has_calls, has_prompt)
        if message.role != "assistant" or not message.blocks:
            return self
        has_thinking = message.blocks[0]["type"] in THINKING_TYPES or not message.block_types.isdisjoint(_LEADING_TYPES)
        has_calls = bool(message.calls) or (self.has_calls and self.has_prompt is None)
        if self.has_prompt:
            return ToolLoop(1, has_thinking, has_calls)
        return ToolLoop(self.reply_count + 1, self.has_thinking or has_thinking, has_calls)


class ValidationState(Struct, frozen=True):
    """Facts about the first `message_count` messages of a request."""

    message_count: int = 0
    # The last message whose role is not `system`.
    last_message: Message | None = None
    # The index of a system message after `last_message` that an assistant message must follow.
    open_system_index: int | None = None
    # The last assistant messages and the user messages after them, whose calls and results are not yet paired.
    open_round: LinkedList[IndexedMessage] = None
    structure_error: IndexedError | None = None
    pairing_error: IndexedError | None = None
    # The first use of each feature that needs a beta or an API version.
    beta_requirements: tuple[IndexedError, ...] = ()
    feature_messages: LinkedList[IndexedMessage] = None
    cache_marker_messages: LinkedList[IndexedMessage] = None
    # It replaces `pairing_error` in a request with the resumption beta.
    resumption_pairing_error: IndexedError | None = None
    async_calls: AsyncCalls = AsyncCalls()
    # The value of `async_calls` before `open_round`.
    round_async_calls: AsyncCalls = AsyncCalls()
    tool_loop: ToolLoop = ToolLoop()
    call_count: int = 0

    def append_message(self, message: Message) -> ValidationState:
        """Return the state after `message`."""
        index, last_message = self.message_count, self.last_message
        entry = (index, message)
        structure_error, open_system_index = self.structure_error, self.open_system_index
        open_round, pairing_error = self.open_round, self.pairing_error
        resumption_pairing_error, round_async_calls = self.resumption_pairing_error, self.round_async_calls
        is_async = message.has_running_result or (message.results and self.async_calls.running)
        if message.role != "system":
            if open_system_index is not None and message.role != "assistant":
                # It precedes any error in the later system messages of its group.
                structure_error = (open_system_index, DeferredError(errors.SYSTEM_BEFORE_USER, ""))
            if message.role == "assistant" and last_message and last_message.role == "user":
                pairing_error, resumption_pairing_error = _find_round_errors(self)
                open_round, round_async_calls = None, self.async_calls
            elif is_async and not open_round and last_message and last_message.role == "user":
                open_round = (None, (index - 1, last_message))  # Its content precedes a late result.
            if open_round or message.calls or message.results:
                open_round = (open_round, entry)
            last_message, open_system_index = message, None
        if message.error and not structure_error:
            structure_error = (index, message.error)
        if message.role == "system" and message.blocks and not structure_error and open_system_index is None:
            structure_error = _find_system_placement_error(last_message, index)
            # After a `compaction` block, a client restates what was summarized (A73).
            if not structure_error and _get_last_block_type(last_message) != "compaction":
                open_system_index = index
        return ValidationState(
            index + 1,
            last_message,
            open_system_index,
            open_round,
            structure_error,
            pairing_error,
            self._add_beta_requirements(message) if message.beta_requirements else self.beta_requirements,
            (self.feature_messages, entry) if message.uses_features else self.feature_messages,
            (self.cache_marker_messages, entry) if message.cache_markers else self.cache_marker_messages,
            resumption_pairing_error,
            _track_async_calls(self, message) if is_async else self.async_calls,
            round_async_calls,
            self.tool_loop.append_message(message),
            self.call_count + len(message.calls),
        )

    def _add_beta_requirements(self, message: Message) -> tuple[IndexedError, ...]:
        by_betas = {entry[1].permitted_by: entry for entry in self.beta_requirements}
        for requirement in message.beta_requirements:
            by_betas.setdefault(requirement.permitted_by, (self.message_count, requirement))
        return tuple(by_betas.values())


def validate_final_state(state: ValidationState, *, has_resumption_beta: bool, is_resuming: bool) -> None:
    """Raise the first error in the order of the messages that `state` describes, which end the request.

    If the request `is_resuming`, the calls in its last turn have no results yet (R2).
    """
    if not state.message_count:
        raise errors.NO_MESSAGES("messages")
    pairing_errors = (state.pairing_error, state.resumption_pairing_error)
    if not (is_resuming and state.last_message and state.last_message.role == "assistant"):
        pairing_errors = _find_round_errors(state)
    if error := state.structure_error or pairing_errors[has_resumption_beta]:
        raise error[1].build_error(error[0])


def _get_last_block_type(message: Message | None) -> str:
    return str(message.blocks[-1]["type"]) if message and message.blocks else ""


def _find_system_placement_error(previous: Message | None, index: int) -> IndexedError | None:
    if previous is None:
        return 0, DeferredError(errors.SYSTEM_FIRST, "")
    block_type = _get_last_block_type(previous)
    if previous.role == "assistant" and block_type != "compaction" and not block_type.endswith("_tool_result"):
        return index, DeferredError(errors.SYSTEM_AFTER_ASSISTANT, "")
    return None


def _track_async_calls(state: ValidationState, message: Message) -> AsyncCalls:
    """Return the async calls after `message`, which follows `state`."""
    running, results = dict(state.async_calls.running), state.async_calls.results
    for block_index, call_id in message.results:
        block, call = message.blocks[block_index], _find_call(state.open_round, call_id)
        is_late = call is None and call_id in running
        call = running.pop(call_id, None) if is_late else call
        if block.get("status") == "running" and call:
            running[call_id] = call
        if is_late or block.get("status") == "running":
            results = (results, AsyncResult(state.message_count, block_index, block, call, is_late))
    return AsyncCalls(running, results)


def _find_call(tool_round: LinkedList[IndexedMessage], call_id: str) -> JSON | None:
    messages = (message for _, message in iter_reversed(tool_round))
    return next(
        (message.blocks[index] for message in messages for index, other in message.calls if other == call_id), None
    )


def _find_round_errors(state: ValidationState) -> tuple[IndexedError | None, IndexedError | None]:
    """Return `pairing_error` and `resumption_pairing_error` after the open round of `state`."""
    if state.resumption_pairing_error or not (error := _find_pairing_error(state, skips_declined=False)):
        return state.pairing_error, state.resumption_pairing_error
    return state.pairing_error or error, _find_pairing_error(state, skips_declined=True)


def _find_pairing_error(state: ValidationState, *, skips_declined: bool) -> IndexedError | None:
    """Return the error unless the results of the open round answer each of its calls once, or are late results.

    With `skips_declined`, a call before a `fallback` block in its message needs no result (R18).
    """
    is_answered: dict[str, bool] = {}
    unanswered_ids: dict[str, None] = {}
    reply_index, has_other_content = 0, False
    for index, message in to_list(state.open_round):
        if message.role == "assistant":
            reply_index = index
            first_required = find_last_fallback(message.blocks) if skips_declined else 0
            for block_index, call_id in message.calls:
                if call_id in is_answered:
                    return index, DeferredError(errors.REPEATED_CALL, f".content.{block_index}")
                is_answered[call_id] = False
                if block_index >= first_required:
                    unanswered_ids[call_id] = None
            continue
        for result_index, (block_index, call_id) in enumerate(message.results):
            is_misplaced = result_index != block_index
            if is_answered.get(call_id) is not False and (
                template := _classify_result(state, call_id, call_id in is_answered, is_misplaced or has_other_content)
            ):
                return index, DeferredError(template, f".content.{block_index}", {"id": call_id})
            if is_misplaced:
                break  # Results must precede any other block.
            is_answered[call_id] = True
            unanswered_ids.pop(call_id, None)
        has_other_content = has_other_content or not message.has_only_results
        if unanswered_ids and has_other_content:
            break
    if not unanswered_ids:
        return None
    error = DeferredError(errors.UNANSWERED_CALL, "", {"ids": ", ".join(unanswered_ids)})
    return min(reply_index + 1, state.message_count - 1), error


def _classify_result(
    state: ValidationState, call_id: str, is_repeated: bool, is_misplaced: bool
) -> ErrorTemplate | None:
    """Return the error for a result that answers no open call of its round, or None if it is a valid late result."""
    calls = state.round_async_calls
    if is_repeated:
        return errors.REPEATED_RESULT
    if call_id in calls.running:
        return errors.LATE_RESULT_MISPLACED if is_misplaced else None
    was_async = any(result.block["tool_use_id"] == call_id for result in iter_reversed(calls.results))
    return errors.RESULT_AFTER_END if was_async else errors.ORPHAN_RESULT
