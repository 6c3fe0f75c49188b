"""Compare the prefix that a block was issued with to its current prefix, and format the API's mismatch error."""

from bisect import bisect_left
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

from thinkcheck.binding.check import BlockMismatch
from thinkcheck.binding.digests import DIGEST_SIZE, Block
from thinkcheck.binding.external_content import Download
from thinkcheck.binding.history import History, Snapshot
from thinkcheck.binding.prefix import IndexedBlock, has_changed_running_calls, update_digest
from thinkcheck.common.text import count_common_prefix
from thinkcheck.wire import errors
from thinkcheck.wire.errors import ApiError

# The maximum number of differing blocks to align. A longer range is reported as one change.
_MAX_ALIGNED_BLOCKS = 2000


ChangeKind = Literal["edited", "removed", "inserted", "replaced"]


class ReplyOrigin(NamedTuple):
    """The `snapshot` of the request that a reply answered, and the reply's `blocks`."""

    snapshot: Snapshot
    blocks: list[Block]


class ContentChange(NamedTuple):
    kind: ChangeKind
    old: list[IndexedBlock]
    new: list[IndexedBlock]
    # The first block of the request at or after the change.
    anchor: IndexedBlock
    # The number of blocks other than thinking before the change.
    position: int


def compare_system_and_tools(history: History, mismatch: BlockMismatch) -> tuple[bool, bool]:
    """Return whether `system` has changed, and whether `tools` or an MCP tool list has, for the block of `mismatch`."""
    system_differs, tools_differ = compare_root(history, mismatch)
    changed_server = history.snapshot.external_content.find_changed_server(mismatch.payload.listings)
    return system_differs, tools_differ or changed_server is not None


def compare_root(history: History, mismatch: BlockMismatch) -> tuple[bool, bool]:
    """Return whether `system` has changed, and whether `tools` has, including the referenced deferred tools."""
    payload, prefix, root = mismatch.payload, mismatch.ref.prefix, history.state.root
    has_same_content = payload.messages == prefix.messages
    references_differ = has_same_content and payload.referenced_tools_digest != prefix.referenced_tools_digest
    return payload.system != root.system_digest, payload.tools != root.tools_digest or references_differ


def find_changed_download(history: History, mismatch: BlockMismatch) -> Download | None:
    """Return the URL source whose content has changed, if the messages before the block of `mismatch` have not."""
    if mismatch.payload.messages != mismatch.ref.prefix.messages:
        return None
    return history.snapshot.external_content.find_changed_download(mismatch.payload.urls, mismatch.ref.offset)


def predates_compaction(history: History, mismatch: BlockMismatch) -> bool:
    """Return True if the block of `mismatch` was kept from before the signed `compaction` block of `history`."""
    is_from_earlier_epoch = history.compaction is not None and mismatch.payload.epoch != history.state.prefix.epoch
    return is_from_earlier_epoch and mismatch.payload.messages != mismatch.ref.prefix.messages


def find_content_changes(history: History, mismatch: BlockMismatch, origin: ReplyOrigin) -> list[ContentChange]:
    """Return the changes to the content before the block of `mismatch` since `origin` issued it."""
    payload, ref, state = mismatch.payload, mismatch.ref, origin.snapshot.state
    appended: list[IndexedBlock] = []
    for block in origin.blocks:
        if block.payload == payload:
            break
        # A declined block is not in `origin.blocks`, so its prefix digest locates it.
        if (
            payload.declined
            and update_digest(b"".join(get_digests(appended)), state.prefix.messages) == payload.messages
        ):
            break
        if not block.is_thinking:
            appended.append(IndexedBlock(state.message_count, block))
    return align_content(origin.snapshot, appended, history.snapshot, ref.offset, IndexedBlock(ref.message, ref.block))


def get_digests(blocks: list[IndexedBlock]) -> list[bytes]:
    return [indexed.block.digest for indexed in blocks]


def get_content_blocks(snapshot: Snapshot, offset: int | None = None, start: int = 0) -> list[IndexedBlock]:
    """Return the blocks of `snapshot` other than thinking, from the offset `start` to `offset` or else to the end."""
    end = snapshot.state.offset if offset is None else offset
    states = snapshot.find_states(start, end)
    if not (states and states[0].message):
        return []
    first_offset = states[0].offset - len(states[0].message.content_digests)
    blocks = [
        IndexedBlock(state.message_count - 1, block)
        for state in states
        if state.message
        for block in state.message.blocks
        if not block.is_thinking
    ]
    return blocks[(start - first_offset) // DIGEST_SIZE : (end - first_offset) // DIGEST_SIZE]


def align_content(
    old: Snapshot, appended: list[IndexedBlock], new: Snapshot, offset: int, end: IndexedBlock
) -> list[ContentChange]:
    """Return the changes from the content of `old` plus `appended` to that of `new` before `offset`.

    The result is that of `align_blocks`, but only the blocks between the first and the last change are listed.
    """
    old_digests = old.content_digests + b"".join(get_digests(appended))
    new_digests = new.get_content_digests(offset)
    head = count_common_blocks(old_digests, new_digests) * DIGEST_SIZE
    tail = count_common_blocks(old_digests[head:][::-1], new_digests[head:][::-1]) * DIGEST_SIZE
    old_end, new_end = len(old_digests) - tail, offset - tail
    first, last = (max(0, position - old.state.offset) // DIGEST_SIZE for position in (head, old_end))
    old_blocks = get_content_blocks(old, old_end, head) + appended[first:last]
    new_blocks = get_content_blocks(new, min(offset, new_end + DIGEST_SIZE), head)
    following = new_blocks.pop() if tail else end
    changes = align_blocks(old_blocks, new_blocks, following)
    return [change._replace(position=head // DIGEST_SIZE + change.position) for change in changes]


def count_common_blocks(first: bytes, second: bytes) -> int:
    """Return how many leading digests `first` and `second` share."""
    counts = range(1, min(len(first), len(second)) // DIGEST_SIZE + 1)
    return bisect_left(counts, True, key=lambda count: not second.startswith(first[: count * DIGEST_SIZE]))


def align_blocks(old: list[IndexedBlock], new: list[IndexedBlock], end: IndexedBlock) -> list[ContentChange]:
    """Return the changes from `old` to `new`, in order. `end` is the block that follows `new`."""
    old_digests, new_digests = get_digests(old), get_digests(new)
    head = count_common_prefix(old_digests, new_digests)
    tail = count_common_prefix(reversed(old_digests[head:]), reversed(new_digests[head:]))
    old_digests, new_digests = old_digests[head : len(old) - tail], new_digests[head : len(new) - tail]
    spans = [(0, len(old_digests), 0, len(new_digests))] if old_digests or new_digests else []
    if max(len(old_digests), len(new_digests)) <= _MAX_ALIGNED_BLOCKS:
        opcodes = SequenceMatcher(None, old_digests, new_digests).get_opcodes()
        spans = [opcode[1:] for opcode in opcodes if opcode[0] != "equal"]
    changes = []
    for old_start, old_end, new_start, new_end in spans:
        position = head + new_start
        removed, added = old[head + old_start : head + old_end], new[position : head + new_end]
        anchor = new[position] if position < len(new) else end
        changes.append(ContentChange(_classify_change(removed, added), removed, added, anchor, position))
    return changes


def _classify_change(old: list[IndexedBlock], new: list[IndexedBlock]) -> ChangeKind:
    if not old or not new:
        return "removed" if old else "inserted"
    old_types, new_types = ([(block.role, block.kind) for _, block in blocks] for blocks in (old, new))
    return "edited" if old_types == new_types else "replaced"


def _removes_whole_messages(change: ContentChange, origin: ReplyOrigin) -> bool:
    first, last = change.old[0], change.old[-1]
    if last.message >= origin.snapshot.state.message_count:
        return False
    blocks = [block for index, block in get_content_blocks(origin.snapshot) if first.message <= index <= last.message]
    return blocks[0].digest == first.block.digest and blocks[-1].digest == last.block.digest


MISMATCH_HEADER = "anthropic-thinking-prefix-mismatch"

_CONTENT_DESCRIPTIONS = {
    "edited": (errors.CONTENT_EDITED, "blocks_modified"),
    "removed": (errors.CONTENT_MISSING, "blocks_removed"),
    "inserted": (errors.CONTENT_INSERTED, "blocks_inserted"),
    "replaced": (errors.CONTENT_REWRITTEN, "blocks_replaced"),
}


class MismatchDescription(NamedTuple):
    sentence: str
    kind: str
    pattern: str = "unknown"

    @property
    def header(self) -> str:
        return f"kind={self.kind}; pattern={self.pattern}"


def describe_mismatch(history: History, mismatch: BlockMismatch, origin: ReplyOrigin | None) -> MismatchDescription:
    """Return the API's diagnosis of `mismatch`. Without its `origin`, a content change has no sentence (B87)."""
    match compare_system_and_tools(history, mismatch):
        case True, True:
            return MismatchDescription(errors.BOTH_DIFFER, "multiple", "system_and_tools_changed")
        case True, False:
            return MismatchDescription(errors.SYSTEM_DIFFERS, "system_changed", "system_rerendered")
        case False, True:
            has_same_names = origin and origin.snapshot.tools.by_name.keys() == history.snapshot.tools.by_name.keys()
            pattern = "tool_schema_changed" if has_same_names else "tool_set_changed" if origin else "unknown"
            return MismatchDescription(errors.TOOLS_DIFFER, "tools_changed", pattern)
    if download := find_changed_download(history, mismatch):
        path = history.get_merged_path(download.source.message, download.source.block.index)
        return MismatchDescription(errors.CONTENT_EDITED.format(path=path), "media_content_changed")
    if predates_compaction(history, mismatch):
        return MismatchDescription("", "blocks_replaced", "compaction_summary")  # B35
    if has_changed_running_calls(mismatch.payload, mismatch.ref.prefix):
        return MismatchDescription("", "blocks_modified")
    later_payloads = (ref.block.payload for ref in history.thinking_blocks if ref.offset > mismatch.ref.offset)
    expected_id = mismatch.payload.predecessor
    precedes_predecessor = expected_id and any(payload and payload.id == expected_id for payload in later_payloads)
    if precedes_predecessor or mismatch.payload.messages == mismatch.ref.prefix.messages:
        if is_predecessor_missing(history, mismatch):
            return MismatchDescription(errors.PREDECESSOR_MISSING, "predecessor_missing", "not_applicable")
        return MismatchDescription("", "predecessor_reordered", "not_applicable")
    changes = find_content_changes(history, mismatch, origin) if origin else []
    if origin is None or not changes:
        return MismatchDescription("", "unrelated")
    kinds = {change.kind for change in changes}
    kind = kinds.pop() if len(kinds) == 1 else "replaced"
    first, (message_index, block) = changes[0], changes[0].anchor
    path = history.get_merged_path(message_index, block.index)
    if kind == "removed":
        if _removes_whole_messages(first, origin):
            path = path.partition(".content")[0]
        elif first.old[0].block.role != block.role and not path.startswith("messages.0."):
            # The content is missing from the end of the previous turn.
            path = history.get_merged_path(message_index - 1, len(history.messages[message_index - 1].blocks))
    sentence, header_kind = _CONTENT_DESCRIPTIONS[kind]
    return MismatchDescription(sentence.format(path=path), header_kind)


def is_predecessor_missing(history: History, mismatch: BlockMismatch) -> bool:
    expected_id, payloads = mismatch.payload.predecessor, (ref.block.payload for ref in history.thinking_blocks)
    return expected_id is not None and all(payload and payload.id != expected_id for payload in payloads)


def build_mismatch_error(history: History, mismatch: BlockMismatch, diagnosis: str, has_beta: bool) -> ApiError:
    """Return the 400 for `mismatch`, ending in `diagnosis`. `has_beta` refers to the binding controls beta (B85)."""
    position = history.get_merged_path(mismatch.ref.message, mismatch.ref.block.index)
    details = "".join(f" {sentence}" for sentence in ("" if has_beta else errors.NEEDS_BETA, diagnosis) if sentence)
    return errors.MISMATCH(mismatch.ref.path, position=position, details=details)
