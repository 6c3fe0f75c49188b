"""Find the changes that caused the prefix mismatches of a request."""

from itertools import groupby

from thinkcheck.binding import diff
from thinkcheck.binding.check import PREFIX_MISMATCH, BlockMismatch, PrefixCheckResult, get_unreadable_reason
from thinkcheck.binding.diff import ContentChange
from thinkcheck.binding.history import History
from thinkcheck.binding.prefix import IndexedBlock, has_changed_running_calls
from thinkcheck.findings import causes
from thinkcheck.findings.diagnosis import prefix
from thinkcheck.findings.diagnosis.context import DiagnosisContext
from thinkcheck.findings.diagnosis.fixes import Fix, replace_fix
from thinkcheck.findings.diagnosis.reply import MatchedReply, find_interruption, get_content_digests
from thinkcheck.findings.records import Evidence

# These move content between messages, which an alignment would report again as removed and inserted content.
_RESTRUCTURING = (causes.TURNS_MERGED, causes.TURN_SPLIT, causes.THINKING_DUPLICATED, causes.FALLBACK_ECHO_BROKEN)
_REMOVALS = (causes.HISTORY_TRUNCATED, causes.HISTORY_SUMMARIZED, causes.MESSAGES_REMOVED, causes.REMINDER_REMOVED)
_IMPLIED_CAUSES = {
    causes.SYSTEM_MESSAGE_HOISTED.name: (causes.SYSTEM_MESSAGE_CHANGED,),
    causes.COMPACTION_DROPPED.name: (causes.CONTENT_INSERTED,),
    causes.KEPT_TURNS_BROKEN.name: _REMOVALS,
    causes.SERVER_CALL_INTERRUPTED.name: (causes.TOOLS_CHANGED,),
}


def explain_mismatches(context: DiagnosisContext, result: PrefixCheckResult) -> list[Evidence]:
    """Return the changes that caused the prefix mismatches in `result`, in the order of the request.

    A change before any block also precedes the last one, so the first and the last mismatch show every cause.
    """
    mismatches = [mismatch for mismatch in result.mismatches if mismatch.reason == PREFIX_MISMATCH]
    changes = _explain_mismatch(context, mismatches[0], result) if mismatches else []
    if len(mismatches) > 1 and not _is_chain_mismatch(context.history, mismatches[-1]):
        changes += _explain_mismatch(context, mismatches[-1], result)
    return remove_implied_changes(changes)


def remove_implied_changes(changes: list[Evidence]) -> list[Evidence]:
    """Return `changes` without those that are a side effect of another one."""
    implied_names = {cause.name for change in changes for cause in _IMPLIED_CAUSES.get(change.cause.name, ())}
    return [change for change in changes if change.cause.name not in implied_names]


def find_remaining_changes(context: DiagnosisContext, reported: list[Evidence]) -> list[Evidence]:
    """Return the changes before the last turn with thinking that are not among those `reported`.

    The API stops at its first error, so the check may not have reached that turn.
    """
    turn = next((turn for turn in context.iter_turns_reversed() if turn.has_thinking), None)
    if turn is None or not turn.has_changed_prefix or context.history.compaction or context.history.state.start:
        return []
    payload = turn.reply.first_payload
    if payload is None or get_unreadable_reason(payload, context.request.model, context.account):
        return []
    changes = prefix.describe_system_and_tools_changes(turn.reply.snapshot, turn.snapshot)
    if any(evidence.cause.name == cause.name for evidence in reported for cause in _RESTRUCTURING):
        return changes
    changes += _explain_content_changes(context, _align_content_before(turn), turn.message)
    reported_summaries = {evidence.summary for evidence in reported}
    return [change for change in changes if change.summary not in reported_summaries]


def find_first_change(history: History, turn: MatchedReply) -> Evidence:
    """Return the first change in the prefix of `turn`, which must have changed."""
    previous, current = turn.reply.snapshot, history.snapshot
    if changes := prefix.describe_system_and_tools_changes(previous, current):
        return changes[0]
    for _, evidence in prefix.classify_changes(_align_content_before(turn)):
        return evidence
    external = previous.external_content
    changes = prefix.describe_external_changes(history, external.urls, external.listings, turn.offset)
    return (changes or prefix.describe_tool_changes(previous, current))[0]


def _align_content_before(turn: MatchedReply) -> list[ContentChange]:
    first_block = turn.returned[0].block if turn.returned else turn.reply.blocks[0]
    return diff.align_content(
        turn.reply.snapshot, [], turn.snapshot, turn.offset, IndexedBlock(turn.message, first_block)
    )


def _explain_mismatch(context: DiagnosisContext, mismatch: BlockMismatch, result: PrefixCheckResult) -> list[Evidence]:
    """Return each change in the prefix or the chain of the block of `mismatch`."""
    history, ref, payload = context.history, mismatch.ref, mismatch.payload
    if any(other.block.payload == payload for other in history.thinking_blocks if other.offset < ref.offset):
        context.explain_changes_at(ref.message)
        return [Evidence(causes.THINKING_DUPLICATED, ref.path, f"{ref.path} repeats an earlier thinking block")]
    if has_changed_running_calls(payload, ref.prefix) and payload.epoch == ref.prefix.epoch:
        summary = "a call that was running at the `compaction` block, or its latest result, was removed or changed"
        return [Evidence(causes.RUNNING_CALL_PRUNED, f"messages.{history.state.start}", summary)]
    if _is_chain_mismatch(history, mismatch):
        return _explain_chain_mismatch(context, mismatch, result)
    content_differs = payload.messages != ref.prefix.messages
    system_differs, tools_differ = diff.compare_root(history, mismatch)
    reply, changes = context.reply_index.find_by_id(payload.reply), []
    if reply:
        changes += [prefix.describe_system_change(reply.snapshot, history.snapshot)] if system_differs else []
        changes += prefix.describe_tool_changes(reply.snapshot, history.snapshot) if tools_differ else []
    elif system_differs:
        changes.append(_describe_unknown_change(causes.SYSTEM_CHANGED, "`system`", ref.path))
    elif tools_differ:
        changes.append(_describe_unknown_change(causes.TOOLS_CHANGED, "`tools`", ref.path))
    if diff.predates_compaction(history, mismatch):
        compaction = context.reply_index.by_epoch.get(history.state.prefix.epoch)
        changes.append(prefix.describe_kept_turn_failure(history, ref, reply, compaction))
    elif content_differs and reply:
        content_changes = diff.find_content_changes(history, mismatch, diff.ReplyOrigin(reply.snapshot, reply.blocks))
        changes += _explain_content_changes(context, content_changes, ref.message)
    elif content_differs:
        changes.append(_describe_unknown_change(causes.HISTORY_EDITED, "content", ref.path))
    urls = () if content_differs else payload.urls
    return changes + prefix.describe_external_changes(history, urls, payload.listings, ref.offset)


def _describe_unknown_change(cause: causes.Cause, part: str, path: str) -> Evidence:
    summary = f"the {part} before {path} changed; the block predates this server or its reset, so there is no diff"
    return Evidence(cause, path, summary)


def _is_chain_mismatch(history: History, mismatch: BlockMismatch) -> bool:
    """Return True if the prefix of `mismatch` is unchanged, so that only its predecessor can differ."""
    if mismatch.payload.messages != mismatch.ref.prefix.messages or diff.find_changed_download(history, mismatch):
        return False
    return not any(diff.compare_system_and_tools(history, mismatch))


def _explain_chain_mismatch(
    context: DiagnosisContext, mismatch: BlockMismatch, result: PrefixCheckResult
) -> list[Evidence]:
    """Return the removal or restoration of a thinking block that broke the chain before `mismatch`."""
    path, predecessor_id = mismatch.ref.path, mismatch.payload.predecessor
    if not diff.is_predecessor_missing(context.history, mismatch):
        summary = f"{path} follows thinking that was omitted when it was issued"
        return [Evidence(causes.THINKING_RESTORED, path, summary)]
    for turn, reply_diff in context.reply_diffs.items():
        loss = reply_diff.loss
        if loss and any(block.payload and block.payload.id == predecessor_id for block in turn.reply.blocks):
            if not result.rejected_mismatch:
                return []  # The prefix is unchanged, so this is reported only as a loss.
            context.explained_turns.add(turn)
            cause = causes.THINKING_GAP if loss.cause.name == causes.THINKING_DROPPED.name else loss.cause
            return [loss._replace(cause=cause, summary=f"{loss.summary}, before {path}")]
    return [Evidence(causes.THINKING_GAP, path, f"the thinking block before {path} is missing")]


def _explain_content_changes(context: DiagnosisContext, changes: list[ContentChange], end_index: int) -> list[Evidence]:
    """Classify `changes`, which precede the message at `end_index`. A modified reply is diagnosed as a whole."""
    results: list[Evidence] = []
    # The digests of the blocks whose position changed when two replies were merged.
    displaced_digests: set[bytes] = set()
    for first, second in context.find_turns_sharing_message():
        if second.message <= end_index and second.has_thinking and _is_merged(first, second):
            results.append(_describe_merge(first, second))
            between = [block for _, block in second.reply.snapshot.iter_blocks(len(first.reply.snapshot.messages))]
            displaced_digests.update(block.digest for block in between + first.reply.blocks + second.reply.blocks)
    parts = [part for change in changes for part in _split_edit(context, change)]
    for change, evidence in prefix.classify_changes(parts):
        if displaced_digests and displaced_digests.issuperset(diff.get_digests(change.old + change.new)):
            continue
        turn = next((turn for turn in context.reply_diffs if _is_within_turn(change, turn)), None)
        if turn and evidence.cause is causes.HISTORY_SUMMARIZED:
            context.explained_turns.add(turn)  # Only its `compaction` block remains.
            turn = None
        if turn and turn.message < end_index and not turn.has_thinking and turn.has_changed_prefix:
            turn = None  # Its thinking was removed because of an earlier change.
        for candidate in (context.explain_changes_at(turn.message) if turn else []) or [evidence]:
            if all(candidate is not other for other in results):
                results.append(candidate)
    return results


def _is_merged(first: MatchedReply, second: MatchedReply) -> bool:
    """Return True unless `second` was issued directly after `first`, as the rest of a paused turn is."""
    digests, snapshot = b"".join(get_content_digests(first.reply.blocks)), second.reply.snapshot
    return not (digests and snapshot.content_digests.endswith(digests)) and snapshot.messages[-1].role != "assistant"


def _describe_merge(first: MatchedReply, second: MatchedReply) -> Evidence:
    path, numbers = f"messages.{second.message}", f"{first.reply.exchange.number} and {second.reply.exchange.number}"
    evidence = Evidence(causes.TURNS_MERGED, path, f"{path} contains the replies to requests {numbers}")
    return replace_fix(evidence, Fix.INCOMPLETE_REPLY) if first.reply.is_incomplete else evidence


def _split_edit(context: DiagnosisContext, change: ContentChange) -> list[ContentChange]:
    """Return one change for each message, if `change` edits adjacent messages and one of them is a reply."""
    if change.kind != "edited" or not any(context.get_turns_at(index) for index, _ in change.new):
        return [change]
    parts = []
    for _, pairs in groupby(zip(change.old, change.new, strict=True), lambda pair: pair[1].message):
        old, new = map(list, zip(*pairs, strict=True))
        parts.append(change._replace(old=old, new=new, anchor=new[0]))
    return parts


def _is_within_turn(change: ContentChange, turn: MatchedReply) -> bool:
    """Return True if `change` affects only the blocks of `turn`, or the messages between its parts."""
    if not change.new and not turn.message <= change.anchor.message <= turn.end_message + 1:
        return False
    is_split = find_interruption(turn) is not None
    return {block.digest for block in turn.reply.blocks}.issuperset(diff.get_digests(change.old)) and all(
        turn.includes_message(index) and (is_split or block.role == "assistant") for index, block in change.new
    )
