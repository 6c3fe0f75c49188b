"""Compare one reply as it was issued with that reply as it was resent."""

from collections.abc import Container
from itertools import pairwise
from operator import eq
from typing import NamedTuple

from thinkcheck.binding.diff import align_blocks, get_digests
from thinkcheck.binding.digests import Block
from thinkcheck.binding.history import History, Snapshot
from thinkcheck.binding.prefix import IndexedBlock
from thinkcheck.common.text import format_count, format_value
from thinkcheck.findings import causes
from thinkcheck.findings.causes import Cause
from thinkcheck.findings.diagnosis.fixes import Fix, with_fix
from thinkcheck.findings.diagnosis.prefix import classify_changes, has_encoding_error, has_same_words
from thinkcheck.findings.records import ISSUED_AND_RETURNED, Evidence, ReplyMatch
from thinkcheck.wire import betas
from thinkcheck.wire.blocks import find_declined_blocks
from thinkcheck.wire.request import Request

# The signature of a thinking block, or else the id or digest of a block.
type _Key = str | bytes

# If every thinking block was empty and all are missing, either cause may apply.
_DROPPED_PERHAPS_AS_EMPTY = causes.THINKING_DROPPED._replace(
    fix=f"{causes.THINKING_DROPPED.fix.removesuffix('.')}, and {causes.EMPTY_THINKING_DROPPED.fix}"
)


class MatchedReply:
    """An issued reply as one request contains it."""

    def __init__(self, match: ReplyMatch, conversation: int, snapshot: Snapshot) -> None:
        self.reply, self.snapshot = match.reply.get_copy(conversation), snapshot
        self.message, self.offset, self.prefix_digest = match.message, match.offset, match.prefix_digest
        self.end_message = match.end_message
        # Its blocks in the request, or None if they are unmodified.
        self.returned = match.returned

    @property
    def returned_blocks(self) -> list[Block]:
        return [block for _, block in self.returned or ()]

    @property
    def has_changed_prefix(self) -> bool:
        return not self.snapshot.has_prefix_of(self.reply.snapshot, self.offset, self.prefix_digest)

    @property
    def has_thinking(self) -> bool:
        blocks = self.reply.blocks if self.returned is None else self.returned_blocks
        return any(block.is_thinking for block in blocks)

    def includes_message(self, index: int) -> bool:
        return self.message <= index <= self.end_message


class ReplyDiff(NamedTuple):
    # The missing thinking, and whether the turn's content before it was also changed.
    loss: Evidence | None
    loss_follows_edit: bool
    # Changes to the order or to the content other than thinking.
    content: list[Evidence]
    thinking_text: Evidence | None

    @property
    def evidence(self) -> list[Evidence]:
        """The changes that can explain a rejection. The API ignores thinking text (B37)."""
        loss = [self.loss] if self.loss else []
        return self.content + loss if self.loss_follows_edit else loss + self.content


def find_interruption(turn: MatchedReply) -> int | None:
    """Return the index of the first user message between the parts of `turn`, if it was split."""
    gaps = (range(first.message + 1, second.message) for first, second in pairwise(turn.returned or ()))
    return next((index for gap in gaps for index in gap if turn.snapshot.messages[index].role == "user"), None)


def is_cut_after_thinking(turn: MatchedReply) -> bool:
    """Return True if `turn` is a streamed reply up to the end of a thinking block, before any tool call."""
    digests = get_digests(turn.returned or [])
    issued = turn.reply.blocks[: len(digests)]
    is_prefix = bool(digests) and digests == [block.digest for block in issued]
    has_call = any(block.kind == "tool_use" for block in issued)
    return is_prefix and issued[-1].is_thinking and turn.reply.exchange.streamed and not has_call


def diff_reply(turn: MatchedReply, sent_categories: set[str], model: str) -> ReplyDiff:
    """Return the changes to `turn` in a request to `model`, whose thinking blocks have `sent_categories`."""
    issued, returned = turn.reply.blocks, turn.returned_blocks
    signatures = {block.signature for block in returned if block.is_thinking}
    missing = [block for block in issued if block.is_thinking and block.signature not in signatures]
    # A block with an invalid signature is not missing.
    del missing[: sum(block.is_thinking and block.payload is None for block in returned)]
    text_change = _find_thinking_text_change(turn)
    if not missing:
        return ReplyDiff(None, False, _find_content_changes(turn), text_change)
    if _is_demoted(turn, missing):
        loss = _describe_turn(turn, causes.THINKING_DEMOTED, "came back with its thinking turned into text")
        return ReplyDiff(loss, False, [], text_change)
    cause, description = _classify_loss(turn, missing, sent_categories, model), "came back without its thinking"
    if len(missing) < (total := turn.reply.thinking_count):
        description = f"came back without {len(missing)} of its {format_count(total, 'thinking block')}"
    elif cause is _DROPPED_PERHAPS_AS_EMPTY:
        description += " (which had no text, and may have been filtered out as empty)"
    preceding_digests = get_content_digests(issued[: issued.index(missing[0])])
    follows_edit = get_content_digests(returned)[: len(preceding_digests)] != preceding_digests
    return ReplyDiff(_describe_turn(turn, cause, description), follows_edit, _find_content_changes(turn), text_change)


def get_thinking_category(block: Block) -> str:
    return "redacted" if block.kind == "redacted_thinking" else "text" if block.data["thinking"] else "empty"


def get_content_digests(blocks: list[Block]) -> list[bytes]:
    return [block.digest for block in blocks if not block.is_thinking]


def _is_demoted(turn: MatchedReply, missing: list[Block]) -> bool:
    """Return True if the text of one of the `missing` thinking blocks is now in a text block of `turn`."""
    old_texts = [block.data["text"] for block in turn.reply.blocks if block.kind == "text"]
    new_texts = [block.data["text"] for block in turn.returned_blocks if block.kind == "text"]
    return any(
        any(thought in text for text in new_texts) and not any(thought in text for text in old_texts)
        for block in missing
        if (thought := block.data.get("thinking", "").strip())
    )


def _classify_loss(turn: MatchedReply, missing: list[Block], sent_categories: set[str], model: str) -> Cause:
    categories = set(map(get_thinking_category, missing))
    if categories == {"redacted"} and "redacted" not in sent_categories:
        return causes.REDACTED_DROPPED
    if categories == {"empty"} and sent_categories and "empty" not in sent_categories:
        return causes.EMPTY_THINKING_DROPPED
    remaining_count = turn.reply.thinking_count - len(missing)
    if remaining_count == 1:
        return causes.THINKING_MERGED
    if not remaining_count and model != turn.reply.model:
        return causes.STRIPPED_ON_SWITCH
    is_all_empty = not remaining_count and categories == {"empty"}
    return _DROPPED_PERHAPS_AS_EMPTY if is_all_empty else causes.THINKING_DROPPED


def _describe_turn(turn: MatchedReply, cause: Cause, description: str) -> Evidence:
    """Return evidence that lists the blocks of `turn` as issued and as returned."""
    path, blocks = f"messages.{turn.message}", (turn.reply.blocks, turn.returned_blocks)
    return Evidence(cause, path, f"{path} {description}", blocks=blocks, labels=ISSUED_AND_RETURNED)


def _get_identity(block: Block, issued_call_ids: Container[str]) -> _Key:
    """Return the key that pairs `block` with an issued block. A call keeps its key when its input is edited."""
    if block.is_thinking:
        return block.signature
    call_id = _get_call_id(block)
    return call_id.encode() if call_id and call_id in issued_call_ids else block.digest


def _find_content_changes(turn: MatchedReply) -> list[Evidence]:
    """Return the changes to the order of the blocks of `turn`, and to its blocks other than thinking."""
    issued, returned, path = turn.reply.blocks, turn.returned or [], f"messages.{turn.message}"
    signatures = [block.signature for _, block in returned if block.payload]
    if len(set(signatures)) < len(signatures):
        return [_describe_turn(turn, causes.THINKING_DUPLICATED, "contains a thinking block twice")]
    call_types = {call_id: block.kind for block in issued if (call_id := _get_call_id(block))}
    old_keys = [_get_identity(block, call_types) for block in issued]
    new_keys = [_get_identity(block, call_types) for _, block in returned]
    common_keys = {key for key in old_keys if old_keys.count(key) == new_keys.count(key)}
    changes = []
    if [key for key in old_keys if key in common_keys] != [key for key in new_keys if key in common_keys]:
        changes.append(_describe_turn(turn, causes.BLOCKS_REGROUPED, "came back in another order"))
        returned = _restore_order(returned, old_keys, new_keys)
    old = [IndexedBlock(turn.message, block) for block in issued if not block.is_thinking]
    new = [indexed for indexed in returned if not indexed.block.is_thinking]
    for _, block in new:
        if (old_type := call_types.get(_get_call_id(block), block.kind)) != block.kind:
            description = f"came back with its `{old_type}` block as `{block.kind}`"
            changes.append(_describe_turn(turn, causes.BLOCK_RETYPED, description))
    if (user_index := find_interruption(turn)) is not None:
        summary = f"{path} came back in parts, with messages.{user_index} between them"
        changes.append(Evidence(causes.TURN_SPLIT, path, summary))
    # Texts that are joined across a call would otherwise look like one edited and one dropped.
    old_texts, new_texts = ([indexed for indexed in side if indexed.block.kind == "text"] for side in (old, new))
    if len(old_texts) != len(new_texts) and has_same_words(old_texts, new_texts):
        changes.append(_describe_replacement(turn, causes.TEXT_REGROUPED, old_texts, new_texts))
        old, new = ([indexed for indexed in side if indexed.block.kind != "text"] for side in (old, new))
    for change, evidence in classify_changes(align_blocks(old, new, returned[-1])):
        old_ids, new_ids = ([_get_call_id(block) for _, block in side] for side in (change.old, change.new))
        if evidence.values:
            changes.append(evidence._replace(labels=ISSUED_AND_RETURNED))
        elif not all(old_ids) or old_ids != new_ids:  # A call with a changed type is reported above.
            changes.append(_describe_replacement(turn, evidence.cause, change.old, change.new))
    return changes


def _restore_order(blocks: list[IndexedBlock], old_keys: list[_Key], new_keys: list[_Key]) -> list[IndexedBlock]:
    """Sort `blocks`, which have `new_keys`, into the order of `old_keys`."""
    unused_keys, ranks = dict(enumerate(old_keys)), {}
    # A block with an unknown key then takes the index of an unused key of the same type.
    for is_match in (eq, lambda key, other: type(key) is type(other)):
        for index, key in enumerate(new_keys):
            rank = next((rank for rank, other in unused_keys.items() if is_match(key, other)), None)
            if index not in ranks and rank is not None:
                ranks[index] = rank
                del unused_keys[rank]
    return [blocks[index] for index in sorted(range(len(blocks)), key=lambda index: ranks.get(index, len(old_keys)))]


def _get_call_id(block: Block) -> str:
    return block.data.get("id", "") if block.kind.endswith("tool_use") else ""


def _describe_replacement(
    turn: MatchedReply, cause: Cause, old: list[IndexedBlock], new: list[IndexedBlock]
) -> Evidence:
    """Describe the change from `old` to `new` in terms to search the client's source for: a block type or a text."""
    old_types, new_types = [block.kind for _, block in old], [block.kind for _, block in new]
    description = "with other blocks"
    if cause is causes.TEXT_REGROUPED:
        description = f"with {format_count(len(old), 'text block')} as {len(new)}"
    elif cause is causes.BLOCK_INSERTED and new_types[0] == "text" and "text" not in old_types:
        description = f"with a text that the model did not write: {format_value(new[0].block.data['text'])}"
    elif cause is causes.BLOCK_DROPPED and (removed := [f"`{name}`" for name in old_types if name not in new_types]):
        description = f"without its {' and '.join(dict.fromkeys(removed))} {'blocks' if len(removed) > 1 else 'block'}"
    if not new and set(old_types) <= {"tool_use"}:
        cause = with_fix(cause, Fix.CANCELLED_CALL)
    return _describe_turn(turn, cause, f"came back {description}")


def _find_thinking_text_change(turn: MatchedReply) -> Evidence | None:
    texts = {block.signature: block.data["thinking"] for block in turn.reply.blocks if block.kind == "thinking"}
    for indexed in turn.returned or ():
        # Text that a client adds to an empty block is ignored (B36).
        old = texts.get(indexed.block.signature) if indexed.block.kind == "thinking" else None
        if old and old != (new := indexed.block.data["thinking"]):
            cause = causes.ENCODING_DAMAGED if has_encoding_error(old, new) else causes.THINKING_TEXT_EDITED
            summary = f"the thinking text of {indexed.path} changed"
            return Evidence(cause, indexed.path, summary, (old, new), labels=ISSUED_AND_RETURNED)
    return None


def find_fallback_violation(request: Request, history: History, turn: MatchedReply) -> Evidence | None:
    """Return how `turn` violates the rule for resending a reply with a `fallback` block, if it does (A86)."""
    if not turn.reply.fallback_count:
        return None
    messages, path = history.messages, f"messages.{turn.message}"
    start = end = turn.message
    while start and messages[start - 1].role == "assistant":
        start -= 1
    while end < len(messages) and messages[end].role == "assistant":
        end += 1
    blocks = [block for message in messages[start:end] for block in message.blocks]
    if sum(block["type"] == "fallback" for block in blocks) < turn.reply.fallback_count:
        return Evidence(causes.FALLBACK_ECHO, path, f"{path} came back without a `fallback` block")
    # With resumption, a client resends every complete block (R18).
    if betas.RESUMPTION not in request.headers.betas and (declined_indexes := find_declined_blocks(blocks)):
        summary = f"{path} has a `{blocks[min(declined_indexes)]['type']}` block before its last `fallback` block"
        return Evidence(causes.FALLBACK_ECHO, path, summary)
    return None
