"""Find the cause of a rejection other than a prefix mismatch."""

import re
from itertools import pairwise, takewhile

from thinkcheck.binding.prefix import ThinkingBlockRef
from thinkcheck.binding.signature import is_mock_signature
from thinkcheck.common.linked_list import iter_reversed
from thinkcheck.common.text import truncate_text
from thinkcheck.findings import causes
from thinkcheck.findings.causes import Cause
from thinkcheck.findings.diagnosis.context import DiagnosisContext
from thinkcheck.findings.diagnosis.fixes import Fix, replace_fix, with_fix
from thinkcheck.findings.diagnosis.long_turns import (
    RESUMED_TURN_FIX,
    describe_missing_parts,
    explain_changed_request,
    find_missing_parts,
)
from thinkcheck.findings.diagnosis.reply import find_fallback_violation
from thinkcheck.findings.records import ISSUED_AND_RETURNED, Evidence
from thinkcheck.wire import errors
from thinkcheck.wire.blocks import SERVER_CALL_TYPES
from thinkcheck.wire.errors import ApiError

_MESSAGE_INDEX = re.compile(r"messages\.(\d+)")
_THINKING_FIELD = re.compile(r"messages\.\d+\.content\.\d+\.(?:redacted_)?thinking\.(.*)", re.DOTALL)
_SIGNATURE_ERRORS = (errors.BAD_SIGNATURE, errors.BAD_DATA, errors.EMPTY_THINKING)
_TURN_ERRORS = (errors.RUN_MODIFIED, errors.ENDS_IN_THINKING)
_UNFINISHED_TURN_ERRORS = (errors.PREFILL, errors.ENDS_IN_THINKING, errors.UNANSWERED_CALL)
_PAIR_ERRORS = (errors.UNANSWERED_CALL, errors.ORPHAN_RESULT, errors.REPEATED_CALL, errors.REPEATED_RESULT)
_ASYNC_COMPACTION_FIX = (
    "compact a conversation with async calls at a threshold, not on demand.",
    causes.RUNNING_CALL_PRUNED.recipe,
)
_LATE_RESULT_FIX = (
    "keep an async call and its running result in the history, and append its later results.",
    causes.RUNNING_RESULT_REPLACED.recipe,
)
_SINGLE_RESULT_FIX = (
    "send one result of a call per user turn. If no reply followed a running result, replace it with the later one.",
    causes.RUNNING_RESULT_REPLACED.recipe,
)
_MISSING_TOKEN_FIX = (
    "resume a paused turn with its token. Without one, discard the turn, or answer its calls and add a user message.",
    causes.RESUMPTION_CHANGED.recipe,
)
_TEMPLATES_BY_CAUSE = {
    causes.FIELD_UNKNOWN: (errors.EXTRA_FIELD,),
    causes.THINKING_MERGED: (errors.RUN_MODIFIED,),
    causes.TOOL_PAIR_BROKEN: _PAIR_ERRORS,
    with_fix(causes.INVALID_REQUEST, Fix.PREFILL): (errors.PREFILL,),
    causes.SYSTEM_MESSAGE_MISPLACED: (
        errors.SYSTEM_FIRST,
        errors.SYSTEM_AFTER_ASSISTANT,
        errors.SYSTEM_BEFORE_USER,
        errors.CHANGE_IN_PAUSE,
    ),
    causes.SYSTEM_MESSAGE_UNSUPPORTED: (errors.NO_SYSTEM_ROLE,),
    causes.REMINDER_INVALID: (errors.SCOPED_TEXT_ONLY, errors.SCOPED_FIELD),
    causes.TOOL_CHANGE_INVALID: (errors.UNRESOLVED_CHANGE, errors.UNRESOLVED_REFERENCE, errors.NAME_CONFLICT),
    causes.DEFERRAL_INVALID: (errors.ALL_DEFERRED, errors.DEFERRED_MARKER, errors.SEARCH_DEFERRED),
    causes.SERVER_CALL_INTERRUPTED: (
        errors.SERVER_RESULT_MISSING,
        errors.SERVER_TOOL_MISSING,
        errors.PROGRAMMATIC_ANSWER,
        errors.NO_CONTAINER,
    ),
    causes.COMPACTION_ALTERED: (
        errors.COMPACTION_CONTENT,
        errors.COMPACTION_SIGNATURE,
        errors.COMPACTION_TOOL_CHANGES,
        errors.EMPTY_SUMMARY,
    ),
    causes.COMPACTION_MISPLACED: (errors.COMPACTION_MISPLACED, errors.COMPACTION_AMBIGUOUS),
    causes.COMPACTION_INVALID: (errors.COMPACTION_CONFLICT, errors.COMPACTION_MID_TURN, errors.NO_STRATEGY),
    causes.WAIT_TOOL_MISSING: (errors.WAIT_TOOL_MISSING, errors.WAIT_TOOL_REMOVED, errors.WAIT_TOOL_INLINE),
    causes.ASYNC_RESULT_INVALID: (
        errors.ASYNC_NOT_CUSTOM,
        errors.ASYNC_PROGRAMMATIC,
        errors.ASYNC_TOOL_REFERENCE,
        errors.STATUS_WITH_IS_ERROR,
        errors.RESULT_AFTER_END,
        errors.LATE_RESULT_MISPLACED,
    ),
    with_fix(causes.COMPACTION_INVALID, _ASYNC_COMPACTION_FIX): (errors.ASYNC_COMPACTION,),
    causes.RESUMPTION_CHANGED: (errors.RESUMPTION_MAX_TOKENS,),
    causes.RESUMPTION_TOKEN_INVALID: (errors.TOKEN_INVALID, errors.TOKEN_UNUSABLE, errors.TOKEN_REQUIRED),
    causes.FILE_UNKNOWN: (errors.FILE_NOT_FOUND, errors.BAD_FILE_ID),
}
_UNPAIRING_CAUSES = (causes.BLOCK_DROPPED, causes.BLOCK_RETYPED, causes.TOOL_ID_REWRITTEN, causes.THINKING_DUPLICATED)
# A common substring of this length shows that one signature derives from another.
_SAMPLE_LENGTH = 24
_MAX_INVALID_SIGNATURES = 20


def explain_rejection(error: ApiError, context: DiagnosisContext | None) -> list[Evidence]:
    """Return the changes that caused `error`, or else its message. An unreadable request has no `context`."""
    if context and error.template is errors.RESUMPTION_CHANGED:
        return explain_changed_request(error, context)
    match = _MESSAGE_INDEX.match(error.path)
    if context and match and (changes := _explain_message_error(error, int(match[1]), context)):
        return changes
    if error.betas:
        fix = f"send {' or '.join(f'`{beta}`' for beta in error.betas)} in the `anthropic-beta` header."
        cause = causes.BETA_MISSING._replace(fix=fix, rule="B64" if error.path.endswith("block_binding") else "A7")
        return [Evidence(cause, error.path, truncate_text(error.message, 200))]
    cause = _classify_error(error)._replace(rule=error.template.rule)
    if context and (long_turn_fix := _find_long_turn_fix(error, context)):
        cause = with_fix(cause, long_turn_fix)
    return [Evidence(cause, error.path, truncate_text(error.message, 400))]


def _find_long_turn_fix(error: ApiError, context: DiagnosisContext) -> tuple[str, str] | None:
    """Return the fix for a general `error` that async tools or a paused turn caused, if they did."""
    request, template = context.request, error.template
    if template is errors.ORPHAN_RESULT and request.tools.wait_tool:
        return _LATE_RESULT_FIX
    if template is errors.REPEATED_RESULT:
        async_ids = (result.block["tool_use_id"] for result in iter_reversed(request.state.async_calls.results))
        return _SINGLE_RESULT_FIX if error.values["id"] in async_ids else None
    turn = context.last_turn
    is_paused = turn and turn.reply.is_turn_part and turn.reply.is_incomplete
    ends_in_pause = is_paused and context.get_turns_at(len(request.messages) - 1) and not request.resumption_token
    return _MISSING_TOKEN_FIX if ends_in_pause and template in _UNFINISHED_TURN_ERRORS else None


def _explain_message_error(error: ApiError, message_index: int, context: DiagnosisContext) -> list[Evidence]:
    """Return the changes to issued replies that caused `error` in the message at `message_index`, if any."""
    template, turns = error.template, context.get_turns_at(message_index)
    if template in _SIGNATURE_ERRORS:
        refs = context.history.thinking_blocks  # These exclude the blocks before a `compaction` block.
        return [_explain_invalid_signature(ref, context) for ref in refs if ref.path == error.path]
    if template in _TURN_ERRORS and (changes := _find_invalid_signatures(context, message_index)):
        return changes  # The API cannot determine where the reply of such a block ended.
    if template is errors.EMPTY_TEXT and any(block.follows_blank for turn in turns for block in turn.reply.blocks):
        cause = with_fix(causes.INVALID_REQUEST, Fix.TRIMMED_BLANK_TEXT)._replace(rule="A20")
        return [Evidence(cause, error.path, f"{error.path} was whitespace when it was issued, and came back empty")]
    if template in (errors.RUN_MODIFIED, errors.UNANSWERED_CALL):
        for turn in turns or context.get_turns_at(message_index - 1):
            violation = find_fallback_violation(context.request, context.history, turn)
            call_ids = [block.data["id"] for block in turn.reply.blocks if block.kind == "tool_use"]
            if violation and not any(call_id in error.message for call_id in call_ids):
                context.explained_turns.add(turn)
                return [violation._replace(cause=causes.FALLBACK_ECHO_BROKEN)]
    if template in _TURN_ERRORS:
        return _explain_turn_error(error, message_index, context)
    if template in (*_PAIR_ERRORS, errors.SERVER_RESULT_MISSING, errors.PREFILL):
        # The result of a server call may start the next reply.
        later_indexes = [turn.message for turn in context.turns if turn.message > message_index]
        is_continued = later_indexes and template is errors.SERVER_RESULT_MISSING
        other_index = later_indexes[0] if is_continued else message_index - 1
        changes = context.explain_changes_at(message_index) or context.explain_changes_at(other_index)
        if any(change.cause.name == cause.name for change in changes for cause in _UNPAIRING_CAUSES):
            return changes
        # The unanswered call may be the client's own. Any other change to the turn is independent.
        if all(change.cause is not causes.BLOCK_INSERTED for change in changes):
            context.explained_turns.clear()
    return []


def find_block_defects(context: DiagnosisContext, reported: list[Evidence]) -> list[Evidence]:
    """Return the invalid signatures that are not among those `reported`. The API names only the first."""
    paths, defects = [f"{evidence.path}." for evidence in reported], _find_invalid_signatures(context)
    return [defect for defect in defects if not any(path.startswith(f"{defect.path}.") for path in paths)]


def _find_invalid_signatures(context: DiagnosisContext, message_index: int | None = None) -> list[Evidence]:
    refs = context.history.thinking_blocks
    invalid_refs = [ref for ref in refs if ref.block.payload is None and message_index in (None, ref.message)]
    return [_explain_invalid_signature(ref, context) for ref in invalid_refs[:_MAX_INVALID_SIGNATURES]]


def _classify_error(error: ApiError) -> Cause:
    if field := _THINKING_FIELD.fullmatch(error.path):
        if error.template is errors.EXTRA_FIELD:
            return causes.THINKING_FIELD_ADDED
        return causes.THINKING_KEY_MISSING if field[1] == "thinking" else causes.SIGNATURE_MISSING
    if error.template is errors.UNKNOWN_TAG and str(error.values["tag"]).startswith("incomplete_"):
        return with_fix(causes.INVALID_REQUEST, RESUMED_TURN_FIX)
    matches = (cause for cause, templates in _TEMPLATES_BY_CAUSE.items() if error.template in templates)
    return next(matches, causes.INVALID_REQUEST)


def _explain_invalid_signature(ref: ThinkingBlockRef, context: DiagnosisContext) -> Evidence:
    """Return how the signature of `ref` differs from those that were issued for its turn."""
    signature, path = ref.block.signature, ref.path
    turns = context.get_turns_at(ref.message)
    issued = [block for turn in turns for block in turn.reply.blocks if block.is_thinking]
    if not signature:
        returned = [other.block for other in context.history.thinking_blocks if other.message == ref.message]
        if issued and len(returned) > len(issued) and any(block.payload for block in returned):
            context.explained_turns.update(turns)
            summary = f"{path} is an unsigned fragment of a thinking block"
            return Evidence(causes.THINKING_SPLIT, path, summary, blocks=(issued, returned), labels=ISSUED_AND_RETURNED)
        return Evidence(causes.SIGNATURE_MISSING, path, f"{path} came back with an empty signature")
    is_concatenated = sum(block.signature in signature for block in issued) > 1
    if _is_accumulated(ref, context):
        summary = f"the signature of {path} has the previous block's signature before its own"
        context.explained_turns.update(turns if is_concatenated else ())
        cause = causes.THINKING_MERGED if is_concatenated else causes.SIGNATURE_ALTERED
        return Evidence(with_fix(cause, Fix.SIGNATURE_BUFFER), path, summary)
    other_type = next((block.kind for block in issued if block.signature == signature), None)
    if is_concatenated or other_type:
        context.explained_turns.update(turns)
        subject = "signatures of several blocks" if is_concatenated else f"signature of a `{other_type}` block"
        return Evidence(causes.THINKING_MERGED, path, f"{path} contains the {subject}")
    for original in (block.signature for block in issued):
        starts = range(8, len(original) - _SAMPLE_LENGTH, _SAMPLE_LENGTH)
        if any(original[start : start + _SAMPLE_LENGTH] in signature for start in starts):
            summary = f"the signature of {path} changed ({len(original)} characters, now {len(signature)})"
            return Evidence(causes.SIGNATURE_ALTERED, path, summary, (original, signature), labels=ISSUED_AND_RETURNED)
    if issued or is_mock_signature(signature):
        return Evidence(causes.SIGNATURE_ALTERED, path, f"the signature of {path} is not the one issued")
    return Evidence(causes.SIGNATURE_UNKNOWN, path, f"{path} has a signature that this mock did not issue")


def _is_accumulated(ref: ThinkingBlockRef, context: DiagnosisContext) -> bool:
    """Return True if the signature of `ref` extends that of an earlier block in the request."""
    earlier_refs = takewhile(lambda other: other is not ref, context.history.thinking_blocks)
    signatures = {other.block.signature for other in earlier_refs if other.block.kind == ref.block.kind}
    return ref.block.signature.startswith(tuple(signatures - {"", ref.block.signature}))


def _explain_turn_error(error: ApiError, message_index: int, context: DiagnosisContext) -> list[Evidence]:
    """Return the changes that caused `error`, which rejects a run of thinking blocks or the end of a turn."""
    changes, turns = context.explain_changes_at(message_index), context.get_turns_at(message_index)
    if turns and (missing_parts := find_missing_parts(context, turns[0])):
        return [describe_missing_parts(missing_parts, turns[0]), *changes]
    is_merged = any(
        first.block.payload.reply != second.block.payload.reply
        for first, second in pairwise(context.history.thinking_blocks)
        if first.offset == second.offset and second.path == error.path and first.block.payload and second.block.payload
    )
    # A paused turn and its continuation do belong in one message. Only the server call between them is missing.
    if not is_merged or (changes and turns[0].reply.blocks[-1].kind in SERVER_CALL_TYPES):
        return changes
    summary = f"messages.{message_index} contains adjacent thinking blocks from two responses"
    evidence = Evidence(causes.TURNS_MERGED, error.path, summary)
    is_retry = any(turn.reply.is_incomplete for turn in turns)
    return [replace_fix(evidence, Fix.INCOMPLETE_REPLY) if is_retry else evidence]
