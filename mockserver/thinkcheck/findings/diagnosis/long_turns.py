"""Diagnoses for the features that spread a call or a turn over several requests: async tools and resumption."""

from thinkcheck.binding.canonical import canonicalize_block
from thinkcheck.binding.check import get_unreadable_reason
from thinkcheck.binding.diff import align_blocks
from thinkcheck.binding.prefix import IndexedBlock
from thinkcheck.findings import causes
from thinkcheck.findings.diagnosis.context import DiagnosisContext
from thinkcheck.findings.diagnosis.fixes import replace_fix, with_fix
from thinkcheck.findings.diagnosis.prefix import describe_system_and_tools_changes
from thinkcheck.findings.diagnosis.reply import MatchedReply
from thinkcheck.findings.records import ISSUED_AND_RETURNED, Evidence, IssuedReply
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.errors import ApiError

RESUMED_TURN_FIX = (
    "store a resumed turn as the complete blocks of all its responses, in order. Discard an incomplete block; the "
    "next response repeats it from its start.",
    causes.RESUMPTION_CHANGED.recipe,
)
_WAIT_TOOL_FIX = (causes.WAIT_TOOL_MISSING.fix, causes.WAIT_TOOL_MISSING.recipe)
# The ways in which a client that joins the responses of a turn wrongly is diagnosed.
_JOINING_CAUSES = {
    cause.name
    for cause in (
        causes.TEXT_EDITED,
        causes.TEXT_REGROUPED,
        causes.BLOCK_INSERTED,
        causes.BLOCK_DROPPED,
        causes.SIGNATURE_MISSING,
        causes.THINKING_SPLIT,
        causes.THINKING_GAP,
        causes.THINKING_DUPLICATED,
        causes.THINKING_TEXT_EDITED,
    )
}
# These remove whole turns, whatever results those have.
_REMOVAL_CAUSES = (causes.MESSAGES_REMOVED.name, causes.HISTORY_TRUNCATED.name, causes.HISTORY_SUMMARIZED.name)


def refine_evidence(context: DiagnosisContext, evidence: Evidence) -> Evidence:
    """Return `evidence` with the cause or the fix for async tools or resumption, if its change concerns one of them."""
    name = evidence.cause.name
    if name == causes.TOOLS_CHANGED.name:
        return replace_fix(evidence, _WAIT_TOOL_FIX) if _concerns_wait_tool(context, evidence.path) else evidence
    if name in _JOINING_CAUSES:
        is_resumed = any(
            turn.reply.is_turn_part and turn.includes_message(_get_message_index(evidence)) for turn in context.turns
        )
        return replace_fix(evidence, RESUMED_TURN_FIX) if is_resumed else evidence
    old_blocks = [block.data for block in evidence.blocks[0]] if evidence.blocks else []
    if name == causes.TOOL_RESULT_REWRITTEN.name and evidence.values:
        # Only the content of a result that is still running was edited, as any result's could be.
        old_blocks = [] if _is_running(evidence.values[1]) else [evidence.values[0]]
    if any(map(_is_running, old_blocks)) and name not in _REMOVAL_CAUSES:
        return evidence._replace(cause=causes.RUNNING_RESULT_REPLACED)
    return evidence


def _is_running(block: JSON) -> bool:
    return block.get("status") == "running"


def _get_message_index(evidence: Evidence) -> int:
    field, _, rest = evidence.path.partition(".")
    return int(rest.partition(".")[0]) if field == "messages" and rest else -1


def _concerns_wait_tool(context: DiagnosisContext, path: str) -> bool:
    tools = context.request.tools
    if tools.wait_tool:
        return path == f"tools.{tools.definitions.index(tools.wait_tool)}"
    return path == "tools" and any(turn.reply.snapshot.tools.wait_tool for turn in context.turns)


def find_missing_parts(context: DiagnosisContext, turn: MatchedReply) -> list[IssuedReply]:
    """Return the paused responses that `turn` continued, if the request omits them and they have readable thinking."""
    parts, reply = [], turn.reply
    while _is_resumed_part(reply) and (parent := reply.exchange.parent_reply) and parent.is_turn_part:
        if any(other.reply.id == parent.id for other in context.iter_turns_reversed()):
            break
        parts.append(reply := parent)
    # `turn` directly follows the prefix of the first part only if nothing else was changed.
    if not parts or not turn.snapshot.has_prefix_of(reply.snapshot, turn.offset, turn.prefix_digest):
        return []
    payloads = filter(None, (part.first_payload for part in parts))
    is_readable = any(not get_unreadable_reason(item, context.request.model, context.account) for item in payloads)
    return parts[::-1] if is_readable else []


def describe_missing_parts(parts: list[IssuedReply], turn: MatchedReply) -> Evidence:
    path = f"messages.{turn.message}"
    summary = f"{path} came back without the paused response to request {parts[0].exchange.number}"
    blocks = ([block for reply in (*parts, turn.reply) for block in reply.blocks], turn.reply.blocks)
    return Evidence(
        with_fix(causes.THINKING_DROPPED, RESUMED_TURN_FIX), path, summary, None, blocks, ISSUED_AND_RETURNED
    )


def _is_resumed_part(reply: IssuedReply) -> bool:
    last_message = reply.snapshot.state.message
    return reply.is_turn_part and last_message is not None and last_message.message.role == "assistant"


def explain_changed_request(error: ApiError, context: DiagnosisContext) -> list[Evidence]:
    """Return how a resuming request differs from the paused one. `error` names the first field that does."""
    reply, snapshot = context.reply_index.find_by_id(error.values["reply_id"]), context.history.snapshot
    changes = []
    if reply and error.path == "messages":
        changes = _describe_changed_messages(reply, context)
    elif reply and error.path in ("system", "tools"):
        # The summaries stay, so that these changes are not reported a second time.
        found = describe_system_and_tools_changes(reply.snapshot, snapshot)
        changes = [change._replace(cause=causes.RESUMPTION_CHANGED) for change in found]
    detail = ", if only in order or whitespace" if reply and error.path in ("system", "tools") else ""
    summary = f"`{error.path}` differs from that of the paused request{detail}"
    return changes or [Evidence(causes.RESUMPTION_CHANGED, error.path, summary, error.values["old_and_new"])]


def _describe_changed_messages(reply: IssuedReply, context: DiagnosisContext) -> list[Evidence]:
    """Return the first difference between the request and the paused one with the complete blocks of `reply`."""
    index = reply.snapshot.state.message_count
    old = [*reply.snapshot.iter_blocks(), *(IndexedBlock(index, block) for block in reply.blocks)]
    new = list(context.history.snapshot.iter_blocks())
    for change in align_blocks(old, new, new[-1])[:1] if new else ():
        old_blocks, new_blocks = ([block for _, block in side] for side in (change.old, change.new))
        path = change.anchor.path
        if all(block.role == "assistant" for block in old_blocks + new_blocks) and change.anchor.message >= index - 1:
            summary = f"at {path}, the resuming request does not end in exactly the complete blocks of its turn"
            cause = causes.RESUMPTION_CHANGED._replace(fix=RESUMED_TURN_FIX[0])
            return [Evidence(cause, path, summary, blocks=(old_blocks, new_blocks), labels=ISSUED_AND_RETURNED)]
        evidence = Evidence(causes.RESUMPTION_CHANGED, path, f"{path} differs from that of the paused request")
        if change.kind == "edited":
            return [
                evidence._replace(
                    values=(canonicalize_block(old_blocks[0].data), canonicalize_block(new_blocks[0].data))
                )
            ]
        return [evidence._replace(blocks=(old_blocks, new_blocks))]
    return []
