"""Classify each change to a reply as a loss, an alteration, or the documented remedy for an edit."""

from itertools import islice, takewhile, zip_longest

from thinkcheck.binding.check import MODEL_MISMATCH, get_unreadable_reason
from thinkcheck.findings import causes
from thinkcheck.findings.causes import Kind
from thinkcheck.findings.diagnosis.context import DiagnosisContext
from thinkcheck.findings.diagnosis.long_turns import describe_missing_parts, find_missing_parts
from thinkcheck.findings.diagnosis.mismatch import find_first_change
from thinkcheck.findings.diagnosis.reply import MatchedReply
from thinkcheck.findings.records import (
    Diagnosis,
    Evidence,
    Exchange,
    IssuedReply,
    Observation,
    Suspicion,
)
from thinkcheck.wire.sse import split_in_half

LOSS_CONSEQUENCE = "The API accepts a turn without its thinking, and the model continues without that reasoning."
_ALTERED = "The API accepts this here. The same change before a thinking block is a 400."
_STOPPED = " If a user stopped each of these streams, throttle them (`tokens_per_second`) so that the mock detects it."
_TEXT_ALTERED = "Anthropic documents a 400 for this, though probes of the API got 200."


def classify_reply_changes(context: DiagnosisContext, diagnosis: Diagnosis) -> None:
    """Add the observations and notes for the modified replies in `context` to the exchange of `diagnosis`."""
    exchange = diagnosis.exchange
    if context.request.resumption_token:
        diagnosis.resumed_replies = _list_resumed_replies(context)
    if not (exchange.observations or context.reply_diffs) and context.request.body.resumption:
        _classify_missing_parts(context, diagnosis)
    if not context.reply_diffs:
        _classify_stripped_turns(context, exchange, [])
        return
    observations: dict[tuple[str, ...], Observation] = {}

    def add_observation(kind: Kind, turn: MatchedReply, evidence: list[Evidence], consequence: str) -> None:
        key = (kind, *(change.cause.name for change in evidence))
        observations.setdefault(key, Observation(kind, evidence, consequence, [])).affected_replies.append(turn.reply)

    turns, request = context.turns, context.request
    stripped_turns: list[MatchedReply] = []
    stopped_turns, is_repeated_truncation = _classify_partial_texts(context, diagnosis)
    for turn, next_turn in zip_longest(turns, turns[1:]):
        diff = context.reply_diffs.get(turn)
        if diff is None or turn.reply.is_interrupted or (turn in stopped_turns and not is_repeated_truncation):
            continue
        if diff.thinking_text and f"{diff.thinking_text.path}.thinking.thinking" not in context.repaired_paths:
            add_observation("altered", turn, [diff.thinking_text], _TEXT_ALTERED)
        if turn in context.explained_turns:
            continue
        if turn.has_changed_prefix and not turn.has_thinking:
            stripped_turns += [turn] if diff.loss else []
            continue
        if diff.loss and not diff.loss_follows_edit:
            assert turn.reply.first_payload
            if reason := get_unreadable_reason(turn.reply.first_payload, request.model, context.account):
                cause = causes.MODEL_SWITCH if reason == MODEL_MISMATCH else causes.ACCOUNT_SWITCH
                reader = request.body.model if reason == MODEL_MISMATCH else "this account"
                summary = f"thinking that {reader} cannot read was omitted from {diff.loss.path}"
                exchange.notes.append(Evidence(cause, diff.loss.path, summary))
            else:
                add_observation("lost", turn, [diff.loss], LOSS_CONSEQUENCE)
        # If the prefix of the next turn has changed, this is an edit of the history, and is diagnosed at that turn.
        if diff.content and not (next_turn and next_turn.has_changed_prefix):
            add_observation("altered", turn, diff.content, _ALTERED + _STOPPED if turn in stopped_turns else _ALTERED)
    exchange.observations += observations.values()
    _classify_stripped_turns(context, exchange, stripped_turns)


def _list_resumed_replies(context: DiagnosisContext) -> list[IssuedReply]:
    """Return the unmodified responses of the turn with which the request ends."""
    messages = context.request.messages
    start = next((index for index in reversed(range(len(messages))) if messages[index].role != "assistant"), 0)
    turns = takewhile(lambda turn: turn.message > start, context.iter_turns_reversed())
    return [turn.reply for turn in turns if turn.returned is None]


def _classify_missing_parts(context: DiagnosisContext, diagnosis: Diagnosis) -> None:
    """Add a loss if a newly resent turn lacks the thinking of the responses that were paused before the resent one."""
    for turn in islice(context.iter_turns_reversed(), len(diagnosis.resent_replies)):
        if missing_parts := find_missing_parts(context, turn):
            evidence = describe_missing_parts(missing_parts, turn)
            diagnosis.exchange.observations.append(Observation("lost", [evidence], LOSS_CONSEQUENCE, missing_parts))
            return


def _classify_partial_texts(context: DiagnosisContext, diagnosis: Diagnosis) -> tuple[list[MatchedReply], bool]:
    """Return the turns that a user may have stopped, and whether there are too many of them for that."""
    stopped_turns, unconfirmed_turns = [], []
    for turn in context.reply_diffs:
        if not turn.reply.is_interrupted and (length_limit := _find_partial_text(turn)) is not None:
            stopped_turns.append(turn)
            if not (turn.reply.was_stopped or _keeps_streamed_text(context.turns, length_limit)):
                unconfirmed_turns.append(turn)
    diagnosis.stopped_replies = [turn.reply for turn in stopped_turns if turn not in unconfirmed_turns]
    if len(unconfirmed_turns) == 1:
        path = f"messages.{unconfirmed_turns[0].message}"
        evidence = Evidence(causes.TEXT_EDITED, path, f"{path} came back only up to the middle of a streamed text")
        diagnosis.exchange.suspicion = Suspicion("stop", evidence, [unconfirmed_turns[0].reply])
    return stopped_turns, len(unconfirmed_turns) > 1


def _classify_stripped_turns(context: DiagnosisContext, exchange: Exchange, stripped_turns: list[MatchedReply]) -> None:
    """Add a note for the `stripped_turns`, whose thinking was removed after an edit, or a loss if that repeats."""
    last_turn = context.last_turn
    if last_turn is None:
        return
    parent = last_turn.reply.exchange
    request = context.request
    opens_turn = exchange.opens_turn = not request.state.tool_loop.round_count and not request.resumption_token
    # An edit that was made before the newest reply was issued has already been diagnosed.
    is_new_edit = exchange.stripped_after_edit = bool(stripped_turns) and last_turn.has_changed_prefix
    exchange.opener_stripped_after_edit = is_new_edit if opens_turn else parent.opener_stripped_after_edit
    if not is_new_edit:
        return
    edit = find_first_change(context.history, last_turn)
    is_repeated = parent.stripped_after_edit or (opens_turn and parent.opener_stripped_after_edit)
    # Agents that share a transcript strip one another's thinking on every turn, and keep their own.
    keeps_own_thinking = parent.parent_reply in set(exchange.iter_ancestor_replies(unmodified_only=True))
    if is_repeated and not keeps_own_thinking:
        summary = f"thinking was removed after an edit, as on the turn before: {edit.summary}"
        evidence = edit._replace(cause=causes.REPEATED_EDIT, summary=summary, locations=edit.get_locations())
        exchange.observations.append(Observation("lost", [evidence], LOSS_CONSEQUENCE, [stripped_turns[-1].reply]))
    else:
        summary = f"thinking from messages.{stripped_turns[0].message} on was removed after an edit: {edit.summary}"
        exchange.notes.append(edit._replace(cause=causes.EDIT_REMEDIED, summary=summary))
        if opens_turn:
            evidence = edit._replace(cause=causes.REPEATED_EDIT, summary=summary, locations=edit.get_locations())
            exchange.suspicion = Suspicion("rewrite", evidence, [turn.reply for turn in stripped_turns])


def _find_partial_text(turn: MatchedReply) -> int | None:
    """Return None unless `turn` is a streamed reply up to the middle of a text.

    Otherwise return the length at which the client may truncate texts, which is 0 if the text ends with a delta.
    """
    reply, returned = turn.reply, turn.returned_blocks
    if not (reply.exchange.streamed and 0 < len(returned) <= len(reply.blocks)) or reply.was_resent_unmodified:
        return None
    *complete_blocks, last_block = returned
    original = reply.blocks[len(complete_blocks)]
    if not last_block.kind == original.kind == "text" or any(block.kind == "tool_use" for block in complete_blocks):
        return None
    if any(block.digest != expected.digest for block, expected in zip(complete_blocks, reply.blocks, strict=False)):
        return None
    kept_text, full_text = last_block.data["text"].strip(), original.data["text"]
    if kept_text == full_text.strip() or not full_text.strip().startswith(kept_text):
        return None
    return 0 if kept_text == split_in_half(full_text)[0].strip() else len(kept_text)


def _keeps_streamed_text(turns: list[MatchedReply], length_limit: int) -> bool:
    """Return True if one of `turns` is an unmodified streamed reply whose last text exceeds `length_limit`."""
    return any(
        turn.returned is None
        and turn.reply.exchange.streamed
        and turn.reply.blocks[-1].kind == "text"
        and len(turn.reply.blocks[-1].data["text"].strip()) > length_limit
        for turn in turns
    )
