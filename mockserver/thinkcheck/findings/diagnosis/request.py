"""Diagnose one request against the ledger. The ledger is only read: `Ledger.append` applies the result."""

from collections.abc import Collection, Sequence

from thinkcheck.binding import check
from thinkcheck.binding.check import PREFIX_MISMATCH, PrefixCheckResult
from thinkcheck.binding.digests import DIGEST_SIZE
from thinkcheck.common.linked_list import iter_reversed, to_list
from thinkcheck.findings import causes
from thinkcheck.findings.diagnosis.context import DiagnosisContext
from thinkcheck.findings.diagnosis.long_turns import refine_evidence
from thinkcheck.findings.diagnosis.losses import LOSS_CONSEQUENCE, classify_reply_changes
from thinkcheck.findings.diagnosis.mismatch import explain_mismatches, find_remaining_changes, remove_implied_changes
from thinkcheck.findings.diagnosis.omissions import find_omission, find_resumed_loss
from thinkcheck.findings.diagnosis.rejection import explain_rejection, find_block_defects
from thinkcheck.findings.diagnosis.reply import find_fallback_violation
from thinkcheck.findings.ledger import Ledger
from thinkcheck.findings.records import Diagnosis, Evidence, Exchange, Observation, ReplyUse, Suspicion
from thinkcheck.wire.errors import ApiError

_STALE_CONSEQUENCES = {
    "dropped": "The API answers 200 and drops the thinking after the change, so the model never sees it.",
    "allowed": "The API accepts this for this account; on a newer account or model the API answers 400.",
    "unchecked": "This model does not check; a model that does answers 400.",
}


def build_rejection(error: ApiError, evidence: list[Evidence]) -> Observation:
    return Observation("rejected", evidence, f"The API answers {error.status}")


def diagnose_request(
    context: DiagnosisContext,
    ledger: Ledger,
    exchange: Exchange,
    result: PrefixCheckResult | None,
    error: ApiError | None,
    repaired_errors: Sequence[ApiError],
    unknown_ids: Collection[bytes],
) -> Diagnosis:
    """Fill in `exchange`. `result` is None if the request was rejected before the prefix check.

    `repaired_errors` are the schema violations that were repaired so that the request could be read. `unknown_ids`
    identify blocks whose origin a recording does not show, which are not counted as checked.
    """
    request, history = context.request, context.history
    diagnosis = Diagnosis(exchange, history, requests_drop_block=request.thinking.behavior == "drop_block")
    exchange.prefix_digest, exchange.model = history.prefix_digest, request.model.name
    exchange.last_block_digest = history.state.message.content_digests[-DIGEST_SIZE:] if history.state.message else b""
    if context.cursor.last_match:
        exchange.last_match = context.cursor.last_match
        exchange.conversation = context.conversation or exchange.number
        _collect_resent_replies(context, diagnosis)
    if error:
        exchange.observations += _explain_error(context, result, error, repaired_errors)
    elif result and result.mismatches and (evidence := explain_mismatches(context, result)):
        action = next(mismatch.action for mismatch in result.mismatches if mismatch.reason == PREFIX_MISMATCH)
        exchange.observations.append(Observation("stale", evidence, _STALE_CONSEQUENCES[action]))
    if context.cursor.last_match:
        classify_reply_changes(context, diagnosis)
    for observation in exchange.observations:
        observation.evidence[:] = [refine_evidence(context, evidence) for evidence in observation.evidence]
    if not error:
        _diagnose_omission(context, diagnosis, ledger)
    for index in to_list(context.cursor.ambiguous):
        summary = f"messages.{index} has no thinking, and resembles a reply that had some"
        exchange.notes.append(Evidence(causes.DOUBTFUL_MATCH, f"messages.{index}", summary))
    if context.cursor.unmatched and not ledger.first_unverifiable_exchange:
        diagnosis.may_contain_evicted_reply = ledger.reply_index.may_contain_evicted_reply(context.cursor)
    if result:
        diagnosis.uses_thread = request.thread_message_count > 0
        if history.state.thinking_count or ledger.reply_index.has_fallbacks:
            _add_check_notes(context, result, exchange.notes)
            _collect_checked_blocks(context, result, diagnosis, ledger, unknown_ids)
    return diagnosis


def _explain_error(
    context: DiagnosisContext, result: PrefixCheckResult | None, error: ApiError, repaired_errors: Sequence[ApiError]
) -> list[Observation]:
    """Return the cause of `error`, and the request's other changes, which the API did not reach."""
    is_mismatch = result and result.rejected_mismatch
    evidence = explain_mismatches(context, result) if result and is_mismatch else explain_rejection(error, context)
    for repaired in repaired_errors:
        context.repaired_paths.append(repaired.path)
        evidence += explain_rejection(repaired, None) if repaired.path != error.path else []
    evidence += find_block_defects(context, evidence)
    changes = find_remaining_changes(context, evidence)
    action = check.get_mismatch_action(context.request.model, context.request.thinking.behavior, context.account)
    if action == "refused" or not changes:
        return [build_rejection(error, remove_implied_changes(evidence + changes))]
    return [build_rejection(error, evidence), Observation("stale", changes, _STALE_CONSEQUENCES[action])]


def _collect_resent_replies(context: DiagnosisContext, diagnosis: Diagnosis) -> None:
    """Add the replies in `context` to `diagnosis`, back to one that an earlier request resent unmodified."""
    for turn in context.iter_turns_reversed():
        if turn.reply.was_continued and turn.reply.was_resent_unmodified:
            break
        use = ReplyUse(turn.returned is None, not turn.has_changed_prefix, turn.has_thinking)
        diagnosis.resent_replies.append((turn.reply, use))


def _collect_checked_blocks(
    context: DiagnosisContext,
    result: PrefixCheckResult,
    diagnosis: Diagnosis,
    ledger: Ledger,
    unknown_ids: Collection[bytes],
) -> None:
    """Collect the blocks that the client itself sent and the model can read, back to one that is already counted."""
    unreadable_ids = {mismatch.payload.id for mismatch in result.mismatches if mismatch.reason != PREFIX_MISMATCH}
    collected_ids = set()
    for ref in iter_reversed(context.history.state.thinking_blocks):
        if ref.message < context.request.thread_message_count:
            break
        payload = ref.block.payload
        if not payload or payload.id in unreadable_ids or payload.id in unknown_ids or payload.id in collected_ids:
            continue
        reply = ledger.reply_index.find_by_id(payload.reply)
        # A recorded reply that this workspace did not issue has no exchange number.
        reply = reply.get_copy(context.conversation) if reply and reply.exchange.number else None
        if payload.id in (reply.checked_ids if reply else ledger.external_checked_blocks):
            break
        collected_ids.add(payload.id)
        diagnosis.checked_blocks.append((reply, payload))


def _add_check_notes(context: DiagnosisContext, result: PrefixCheckResult, notes: list[Evidence]) -> None:
    """Append to `notes` the unreadable blocks and blank text changes in `result`, and fallback violations."""
    for mismatch in result.mismatches:
        if mismatch.reason == check.MODEL_MISMATCH:
            summary = f"the API drops the thinking of {mismatch.payload.model} for {context.request.body.model}"
            notes.append(Evidence(causes.MODEL_SWITCH, mismatch.ref.path, summary))
        elif mismatch.reason != PREFIX_MISMATCH:
            owner = "account" if mismatch.reason == check.ACCOUNT_MISMATCH else "end user"
            summary = f"the API drops the thinking of another {owner}"
            notes.append(Evidence(causes.ACCOUNT_SWITCH, mismatch.ref.path, summary))
    for ref in result.blank_changes:
        summary = f"blank text before {ref.path} was added or removed; whether the API rejects that is unknown"
        notes.append(Evidence(causes.BLANK_TEXT_CHANGED, ref.path, summary))
    for turn in context.turns if context.reply_index.has_fallbacks and not result.rejected_mismatch else ():
        if violation := find_fallback_violation(context.request, context.history, turn):
            notes.append(violation._replace(summary=violation.summary.replace(violation.path, "a turn")))


def _diagnose_omission(context: DiagnosisContext, diagnosis: Diagnosis, ledger: Ledger) -> None:
    """Report a reply that the request omits, or else record that its conversation keeps finished turns."""
    exchange, parent = diagnosis.exchange, diagnosis.exchange.parent_reply
    may_be_resumed = not parent and context.cursor.unmatched and not ledger.evicted.request_count
    if may_be_resumed and (evidence := find_resumed_loss(context.request, context.history)):
        exchange.suspicion = Suspicion("resume", evidence, [])
    omission, diagnosis.quoted_replies = find_omission(context) if ledger.reply_index.replies else (None, ())
    if omission is None:
        if parent and not exchange.opens_turn:
            exchange.turn_omission = parent.exchange.turn_omission
        elif parent:
            diagnosis.keeps_turn = not exchange.stripped_after_edit or any(
                reply.ends_turn and reply.thinking_count
                for reply in exchange.iter_ancestor_replies(unmodified_only=True)
            )
        return
    exchange.turn_omission = omission
    # A first message that extends the first message of a conversation that continued is more likely a new run.
    is_rerun = omission.reply.was_resent and len(context.history.messages) == 1
    if not parent and not (is_rerun and omission.evidence.cause is causes.REPLY_DROPPED):
        exchange.conversation = omission.reply.exchange.conversation
    # A summary is a transcript twice: in the request for it, and in the history that it then starts.
    is_flattened = omission.evidence.cause is causes.HISTORY_FLATTENED
    may_be_summary = is_flattened and exchange.conversation in ledger.conversations_with_kept_turn
    if omission.streak >= (3 if may_be_summary else 2):
        evidence = omission.evidence._replace(summary=f"{omission.evidence.summary}, as at the prompt before")
        exchange.observations.append(Observation("lost", [evidence], LOSS_CONSEQUENCE, [omission.reply]))
    else:
        exchange.suspicion = exchange.suspicion or Suspicion("rewrite", omission.evidence, [omission.reply])
