"""Detect replies that a client omitted from its history, quoted as text, or resumed without their thinking.

The API accepts all three, and doing one of the first two once is valid: a guardrail replaces an answer, or one
conversation's answer is passed to another. A finding needs the same omission at consecutive prompts.
"""

from thinkcheck.binding.digests import DIGEST_SIZE, Block
from thinkcheck.binding.history import History, Snapshot
from thinkcheck.binding.prefix import IndexedBlock
from thinkcheck.common.text import format_count, format_value
from thinkcheck.findings import causes
from thinkcheck.findings.diagnosis.context import DiagnosisContext
from thinkcheck.findings.records import ISSUED_AND_RETURNED, Evidence, IssuedReply, Omission
from thinkcheck.findings.reply_index import ReplyIndex, find_tags
from thinkcheck.wire.request import Request

# A skipped reply was issued at most this many blocks before the end of the next request.
_MAX_SKIPPED_BLOCKS = 32


def find_omission(context: DiagnosisContext) -> tuple[Omission | None, list[IssuedReply]]:
    """Return the latest reply that the content after the last matched reply skips or quotes, and all that it quotes."""
    snapshot, last_turn = context.history.snapshot, context.last_turn
    last_thinking = context.history.last_thinking_block
    start = max(last_turn.end_message + 1 if last_turn else 0, last_thinking.message + 1 if last_thinking else 0)
    blocks = list(snapshot.iter_blocks(start))
    texts = [indexed.block.data["text"] for indexed in blocks if _is_user_text(indexed.block)]
    if not texts:
        return None, []

    def is_candidate(reply: IssuedReply) -> bool:
        is_absent = all(turn.reply.id != reply.id for turn in context.iter_turns_reversed())
        return is_absent and not reply.is_incomplete and reply.model == context.request.model.name

    skipped = _find_skipped_reply(snapshot, blocks[-_MAX_SKIPPED_BLOCKS:], context.reply_index)
    if skipped and is_candidate(skipped[0]) and skipped[0].thinking_count:
        return _describe_skipped_reply(*skipped), []
    text = "\n".join(texts if last_turn else [_get_system_text(snapshot), *texts])
    quoted = [reply for reply in context.reply_index.find_quoted_replies(text) if is_candidate(reply)]
    return _describe_transcript(snapshot, text, quoted, start) if quoted else None, quoted


def _is_user_text(block: Block) -> bool:
    return block.role == "user" and block.kind == "text"


def _get_system_text(snapshot: Snapshot) -> str:
    return "\n".join([block["text"].strip() for block in snapshot.system.prompt_blocks])


def _find_skipped_reply(
    snapshot: Snapshot, blocks: list[IndexedBlock], reply_index: ReplyIndex
) -> tuple[IssuedReply, IndexedBlock] | None:
    """Return the last reply that was issued before one of `blocks` and a new prompt, with the block at its offset."""
    offset, has_prompt = snapshot.state.offset, False
    for indexed in reversed(blocks):
        offset -= DIGEST_SIZE
        has_prompt = has_prompt or _is_user_text(indexed.block)
        if has_prompt and offset and (reply := reply_index.find_by_prefix(snapshot, offset)):
            return reply, indexed
    return None


def _describe_skipped_reply(reply: IssuedReply, successor: IndexedBlock) -> Omission:
    path = f"messages.{successor.message}"
    summary, returned = f"the reply to request {reply.exchange.number} is missing before {successor.path}", []
    if successor.block.role == "assistant":
        summary, returned = f"{path} replaces the reply to request {reply.exchange.number}", [successor.block]
    evidence = Evidence(causes.REPLY_DROPPED, path, summary, None, (reply.blocks, returned), ISSUED_AND_RETURNED)
    return Omission(reply, evidence, _count_streak(reply))


def _count_streak(omitted_reply: IssuedReply) -> int:
    previous = omitted_reply.exchange.turn_omission
    return previous.streak + 1 if previous else 1


def _describe_transcript(
    snapshot: Snapshot, text: str, quoted: list[IssuedReply], message_index: int
) -> Omission | None:
    """Return an omission if `text` quotes the last of `quoted` with its prompt, or with an answer in that prompt."""
    reply = max(quoted, key=lambda reply: reply.exchange.number)
    if not (reply.ends_turn and _had_thinking(reply) and _has_same_role(reply.snapshot, snapshot)):
        return None
    prompt, streak = _get_last_prompt(reply.snapshot), _count_streak(reply)
    if not {other.tag for other in quoted}.isdisjoint(find_tags(prompt + _get_system_text(reply.snapshot))):
        streak = max(streak, 2)
    elif not prompt or prompt not in text:
        return None
    summary = (
        f"the reply to request {reply.exchange.number} came back only as text, in a transcript with its prompt "
        f"{format_value(prompt, 40)}"
    )
    return Omission(reply, Evidence(causes.HISTORY_FLATTENED, f"messages.{message_index}", summary), streak)


def _had_thinking(reply: IssuedReply) -> bool:
    return any(ancestor.thinking_count for ancestor in (reply, *reply.exchange.iter_ancestor_replies()))


def _has_same_role(previous: Snapshot, current: Snapshot) -> bool:
    """Return True if both have the same tools and `system`, apart from a transcript appended to `system`."""
    if previous.root.tools_digest != current.root.tools_digest:
        return False
    previous_text, current_text = _get_system_text(previous), _get_system_text(current)
    has_transcript = bool(find_tags(current_text)) and current_text.startswith(previous_text.partition("\n")[0])
    return previous_text == current_text or has_transcript


def _get_last_prompt(snapshot: Snapshot) -> str:
    blocks = (block for _, message in snapshot.state.iter_ancestors() for block in reversed(message.blocks))
    return next((block.data["text"].strip() for block in blocks if _is_user_text(block)), "")


def find_resumed_loss(request: Request, history: History) -> Evidence | None:
    """Return evidence that replies of another server lack their thinking, in a history with no reply of this one."""
    if request.thinking_type not in ("adaptive", "enabled"):
        return None
    messages, refs = history.messages, history.thinking_blocks
    payload = refs[0].block.payload if refs else None
    if payload and payload.predecessor and not history.state.start and not history.compaction:
        summary = f"the thinking block that preceded {refs[0].path} when another server issued it is missing"
        return Evidence(causes.THINKING_DROPPED, refs[0].path, summary)
    indexes = [
        index
        for index in range(refs[-1].message + 1 if refs else max(1, history.state.start), len(messages))
        if messages[index].role == "assistant"
        and messages[index - 1].role != "assistant"
        # With a thinking budget, only the first reply of a turn is sure to have thinking.
        and (request.thinking_type == "adaptive" or not messages[index - 1].results)
        and any(find_tags(block.get("text") or block.get("id") or "") for block in messages[index].blocks)
    ]
    if not indexes:
        return None
    path, turns = f"messages.{indexes[0]}", format_count(len(indexes), "turn")
    summary = f"{turns} that another thinkcheck server wrote, from {path} on, had no thinking"
    return Evidence(causes.THINKING_DROPPED, path, summary)
