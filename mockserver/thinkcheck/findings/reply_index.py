"""Find the issued replies in a request's history, even if they were modified.

A reply is recognized by, in order of certainty: its exact content, a signature, the tag in its generated texts and
ids, or equal content after the prefix at which it was issued. The search has one transition per message, and
resumes from the cursor of an earlier request with the same first messages.
"""

import re
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import msgspec

from thinkcheck.binding.canonical import canonicalize_block
from thinkcheck.binding.digests import DIGEST_SIZE, Block, MessageDigests, compute_digest
from thinkcheck.binding.history import Snapshot
from thinkcheck.binding.prefix import IndexedBlock, PrefixState, update_digest
from thinkcheck.common.linked_list import LinkedList, iter_reversed, to_list
from thinkcheck.findings.records import Exchange, IssuedReply, ReplyMatch
from thinkcheck.wire.codec import encode_sorted_json

_TAG = re.compile(r"tc[0-9a-f]{10}")
_MAX_EVICTED_HASHES = 100_000
# A reply without a tag is searched for by its text, if it is recent and too long to occur by chance.
_MAX_UNTAGGED_REPLIES, _MIN_QUOTE_LENGTH = 8, 16
# A client forks a few messages before the end when it moves a cache marker.
_CURSORS_PER_REQUEST = 8


def create_tag(source: bytes) -> str:
    return f"tc{compute_digest(source).hex()[:10]}"


def find_tags(text: str) -> list[str]:
    return _TAG.findall(text)


class LedgerCursor(msgspec.Struct, frozen=True):
    """The result of the search up to some message."""

    last_match: ReplyMatch | None = None
    # The adjacent assistant messages at the end that equal no reply. They are matched together.
    pending: LinkedList[tuple[PrefixState, MessageDigests]] = None
    # Assistant messages that belong to no reply.
    unmatched: LinkedList[MessageDigests] = None
    # The indexes of messages without thinking that only resemble a reply which had some.
    ambiguous: LinkedList[int] = None


type _PendingMessages = list[tuple[PrefixState, MessageDigests]]


class _LocatedBlock(NamedTuple):
    offset: int
    indexed: IndexedBlock


class ReplyIndex:
    """The issued replies, by everything that identifies one. Each index contains the latest copy of a reply."""

    def __init__(self, recorded_replies: Mapping[bytes, IssuedReply] | None = None) -> None:
        """`recorded_replies` are recognized by their signatures although they were not issued here."""
        self._recorded_replies = recorded_replies or {}
        # This ledger's copies of those, whose exchange has the number 0.
        self._imported_replies: dict[bytes, IssuedReply] = {}
        # The content hashes of evicted replies that had thinking, and whether any of those had no tag.
        self._evicted_hashes: set[int] = set()
        self._has_evicted_untagged = False
        self._clear_indexes()

    def _clear_indexes(self) -> None:
        self.replies: list[IssuedReply] = []
        self.has_fallbacks = self._has_turn_parts = False
        self._by_id: dict[bytes, IssuedReply] = {}
        # Replies that start with a `compaction` block, by its digest.
        self.by_epoch: dict[bytes, IssuedReply] = {}
        self._by_content: dict[bytes, IssuedReply] = {}
        self._by_tag: dict[str, IssuedReply] = {}
        self._by_prefix: dict[tuple[bytes, bytes, bytes], IssuedReply] = {}
        # Only a modified reply needs this index, so it contains only the first `_similarity_count` of `replies`.
        self._similarity_count = 0
        self._by_similarity: defaultdict[bytes, dict[bytes, IssuedReply]] = defaultdict(dict)
        self._untagged_answers: deque[tuple[str, IssuedReply]] = deque(maxlen=_MAX_UNTAGGED_REPLIES)
        # For a reply that several conversations got, the copies that may still be continued.
        self._pending_copies: dict[bytes, list[IssuedReply]] = {}
        self._clear_cursors()

    def _clear_cursors(self) -> None:
        self._cursors: dict[PrefixState, LedgerCursor] = {}
        # A reply to one of these prefixes, or with thinking and one of these similarity keys, could change a cursor.
        self._unmatched_prefixes: set[bytes] = set()
        self._unmatched_keys: set[bytes] = set()

    def add_reply(self, reply: IssuedReply) -> None:
        """Add `reply` to every index, and link it to the copies that other conversations got."""
        self.replies.append(reply)
        if earlier := self._by_id.get(reply.id):
            reply.copies = earlier.copies = earlier.copies or {earlier.exchange.conversation: earlier}
            reply.copies[reply.exchange.conversation] = reply
            self._pending_copies.setdefault(reply.id, [earlier]).append(reply)
        self._by_id[reply.id] = self._by_tag[reply.tag] = reply
        state = reply.snapshot.state
        self._by_prefix[state.root.system_digest, state.root.tools_digest, state.prefix.messages] = reply
        may_resemble = reply.thinking_count and self._unmatched_keys
        is_similar = may_resemble and not self._unmatched_keys.isdisjoint(_list_similarity_keys(reply))
        if is_similar or (not earlier and state.prefix.messages in self._unmatched_prefixes):
            self._clear_cursors()
        self.has_fallbacks = self.has_fallbacks or reply.fallback_count > 0
        self._has_turn_parts = self._has_turn_parts or _is_part_of_turn(reply)
        content = [block for block in reply.blocks if not block.is_thinking]
        if content and content[0].kind == "compaction":
            self.by_epoch[content[0].digest] = reply
        has_tag = any(map(_get_tag, content))
        if reply.thinking_count or has_tag:
            self._by_content[b"".join(_list_digests(reply))] = reply
        if content and content[-1].kind == "text" and not has_tag:
            text = content[-1].data["text"].strip()
            # If its prompt dictates the answer, a rerun of that prompt is no quotation.
            prompts = (
                [block.data["text"] for block in state.message.blocks if block.kind == "text"] if state.message else []
            )
            if len(text) >= _MIN_QUOTE_LENGTH and not any(text in prompt for prompt in prompts):
                self._untagged_answers.append((text, reply))

    def remove_replies(self, replies: set[IssuedReply]) -> None:
        if len(self._evicted_hashes) > _MAX_EVICTED_HASHES:
            self._evicted_hashes.clear()
        for reply in replies:
            if reply.thinking_count:
                self._evicted_hashes.add(hash(b"".join(_list_digests(reply))))
                self._has_evicted_untagged = self._has_evicted_untagged or not any(map(_get_tag, reply.blocks))
        retained = [reply for reply in self.replies if reply not in replies]
        self._clear_indexes()
        for reply in retained:
            reply.copies = None
            self.add_reply(reply)

    def find_by_id(self, reply_id: bytes) -> IssuedReply | None:
        reply = self._by_id.get(reply_id) or self._imported_replies.get(reply_id)
        if reply is None and (recorded := self._recorded_replies.get(reply_id)):
            reply = self._imported_replies[reply_id] = replace(recorded, exchange=Exchange(0), copies=None)
        return reply

    def find_by_prefix(self, snapshot: Snapshot, offset: int) -> IssuedReply | None:
        """Return the latest reply to a request that consisted of the content of `snapshot` before `offset`."""
        root, digest = snapshot.state.root, snapshot.state.get_digest_at(offset)
        reply = self._by_prefix.get((root.system_digest, root.tools_digest, digest))
        return reply if reply and snapshot.has_prefix_of(reply.snapshot, offset, digest) else None

    def _find_similar_replies(self, key: bytes) -> dict[bytes, IssuedReply]:
        """Return by id the replies that have a block with the similarity key `key`."""
        for reply in self.replies[self._similarity_count :]:
            for reply_key in _list_similarity_keys(reply):
                self._by_similarity[reply_key][reply.id] = reply
        self._similarity_count = len(self.replies)
        return self._by_similarity.get(key, {})

    def find_quoted_replies(self, text: str) -> list[IssuedReply]:
        tagged = [reply for tag in find_tags(text) if (reply := self._by_tag.get(tag))]
        return tagged + [reply for answer, reply in self._untagged_answers if answer in text]

    def select_conversation(self, last_reply: IssuedReply) -> int:
        """Return the latest conversation that got `last_reply`, or a concurrent one that has not continued it."""
        conversation = self._by_id.get(last_reply.id, last_reply).exchange.conversation
        pending = self._pending_copies.get(last_reply.id)
        while pending and pending[-1].has_successor:
            pending.pop()
        if pending:
            exchange = pending[-1].exchange
            if exchange.number > conversation or exchange.number == exchange.conversation:
                return exchange.conversation
        return conversation

    def may_contain_evicted_reply(self, cursor: LedgerCursor) -> bool:
        """Return True if an unmatched message could be a modified version of an evicted reply."""
        return bool(self._evicted_hashes) and any(
            self._has_evicted_untagged or message.thinking or any(map(_get_tag, message.blocks))
            for message in iter_reversed(cursor.unmatched)
            if message.blocks and hash(message.all_digests) not in self._evicted_hashes
        )

    def match_replies(self, snapshot: Snapshot) -> LedgerCursor:
        """Return the cursor at the end of `snapshot`, with no message pending."""
        cursor, remaining = LedgerCursor(), []
        for entry in snapshot.state.iter_ancestors(snapshot.state.start):
            if (stored := self._cursors.get(entry[0])) is not None:
                cursor = stored
                break
            remaining.append(entry)
        while remaining:
            state, message = remaining.pop()
            cursor = self._append_message(cursor, snapshot, state, message)
            if len(remaining) < _CURSORS_PER_REQUEST and state.message_count > 1:
                self._cursors[state] = cursor
        return self._match_pending(cursor, snapshot) if cursor.pending else cursor

    def _append_message(
        self, cursor: LedgerCursor, snapshot: Snapshot, state: PrefixState, message: MessageDigests
    ) -> LedgerCursor:
        is_assistant = message.message.role == "assistant"
        reply = self._by_content.get(message.all_digests) if is_assistant else None
        if is_assistant and reply is None:
            return LedgerCursor(
                cursor.last_match, (cursor.pending, (state, message)), cursor.unmatched, cursor.ambiguous
            )
        if cursor.pending:
            cursor = self._match_pending(cursor, snapshot)
        if reply is None:
            return cursor
        offset, digest = state.offset - len(message.content_digests), _get_digest_before(state, message)
        match = _link_match(cursor.last_match, reply, state.message_count - 1, offset, digest, None)
        return LedgerCursor(match, None, cursor.unmatched, cursor.ambiguous)

    def _match_pending(self, cursor: LedgerCursor, snapshot: Snapshot) -> LedgerCursor:
        """Assign the blocks of the pending messages to the replies that contained them."""
        pending = to_list(cursor.pending)
        last_state, last_match, ambiguous = pending[-1][0], cursor.last_match, cursor.ambiguous
        owners = [self._find_owner(block) for _, message in pending for block in message.blocks]
        if not all(owners):
            state, message = next(entry for entry in pending if entry[1].blocks)
            digest = _get_digest_before(state, message)
            self._unmatched_prefixes.add(digest)
            if not any(owners):
                owners, is_ambiguous = self._find_owners_by_prefix(snapshot, pending, digest)
                ambiguous = (ambiguous, state.message_count - 1) if is_ambiguous else ambiguous
            if self._has_turn_parts:
                owners = self._add_turn_parts(pending, owners)
        matched_messages = set()
        for reply, reply_blocks in _group_by_owner(pending, owners).items():
            offset, returned = reply_blocks[0].offset, [located.indexed for located in reply_blocks]
            matched_messages.update([indexed.message for indexed in returned])
            last_match = _add_part(last_match, reply, offset, last_state.get_digest_at(offset), returned)
        unmatched = cursor.unmatched
        for state, message in pending:
            if state.message_count - 1 not in matched_messages:
                unmatched = (unmatched, message)
        return LedgerCursor(last_match, None, unmatched, ambiguous)

    def _find_owner(self, block: Block) -> IssuedReply | None:
        return self.find_by_id(block.payload.reply) if block.payload else self._by_tag.get(_get_tag(block))

    def _add_turn_parts(self, pending: _PendingMessages, owners: list[IssuedReply | None]) -> list[IssuedReply | None]:
        """Return `owners` with the responses of a resumed turn that were resent with neither a tag nor thinking."""
        blocks, state = _locate_blocks(pending), pending[-1][0]
        owners = owners or [None] * len(blocks)
        for index, located in enumerate(blocks):
            candidates = {} if owners[index] else self._find_similar_replies(_get_similarity_key(located.indexed.block))
            for reply in candidates.values():
                offset, digest = reply.snapshot.state.offset, reply.snapshot.state.prefix.messages
                is_in_turn = _is_part_of_turn(reply) and blocks[0].offset <= offset <= located.offset
                if is_in_turn and state.get_digest_at(offset) == digest:
                    owners[index] = reply
        return owners

    def _find_owners_by_prefix(
        self, snapshot: Snapshot, pending: _PendingMessages, digest: bytes
    ) -> tuple[list[IssuedReply | None], bool]:
        """Return the owner of each block of `pending`, if any, and whether they only resemble a reply with thinking."""
        has_thinking = any(block.is_thinking for _, message in pending for block in message.blocks)
        root = snapshot.state.root
        is_known_prefix = (root.system_digest, root.tools_digest, digest) in self._by_prefix
        if has_thinking and not is_known_prefix and not snapshot.compacted_digests:
            return [], False
        blocks = _locate_blocks(pending)
        keys = [_get_similarity_key(located.indexed.block) for located in blocks]
        similar = list(map(self._find_similar_replies, keys))
        candidates = [reply for replies in similar for reply in replies.values()]
        offset = blocks[0].offset
        at_prefix = [
            reply
            for reply in candidates
            if reply.snapshot.state.offset == offset and snapshot.has_prefix_of(reply.snapshot, offset, digest)
        ]
        if not at_prefix:
            is_ambiguous = not has_thinking and any(reply.thinking_count for reply in candidates)
            if not (has_thinking or is_ambiguous):
                self._unmatched_keys.update(keys)
            return [], is_ambiguous
        # If the blocks also match a reply that had no thinking, no thinking was lost.
        owner = min(reversed(at_prefix), key=lambda reply: bool(reply.thinking_count))
        return [owner if owner.id in replies else None for replies in similar], False


def _is_part_of_turn(reply: IssuedReply) -> bool:
    """Return True for a response of a turn with `resumption`, or one that continues a `pause_turn` reply."""
    last_message = reply.snapshot.state.message
    return reply.is_turn_part or (last_message is not None and last_message.message.role == "assistant")


def _get_digest_before(state: PrefixState, message: MessageDigests) -> bytes:
    """Return the rolling digest of the content before `message`, which is the last one of `state`."""
    has_earlier_content = state.offset > len(message.content_digests)
    return state.parent.prefix.messages if has_earlier_content and state.parent else update_digest(b"")


def _locate_blocks(pending: _PendingMessages) -> list[_LocatedBlock]:
    blocks = []
    for state, message in pending:
        offset = state.offset - len(message.content_digests)
        for block in message.blocks:
            blocks.append(_LocatedBlock(offset, IndexedBlock(state.message_count - 1, block)))
            offset += 0 if block.is_thinking else DIGEST_SIZE
    return blocks


def _group_by_owner(
    pending: _PendingMessages, owners: list[IssuedReply | None]
) -> dict[IssuedReply, list[_LocatedBlock]]:
    """Group the blocks by reply. A block without an owner joins a neighbor's reply; a client's own message, none."""
    groups: dict[IssuedReply, list[_LocatedBlock]] = {}
    if not any(owners):
        return groups
    known_owners = list(dict.fromkeys(filter(None, owners)))
    pairs = list(zip(_locate_blocks(pending), owners, strict=True))
    by_message = {located.indexed.message: owner for located, owner in reversed(pairs) if owner}
    for located, owner in pairs:
        message_index, block = located.indexed
        if not owner:
            neighbor = by_message.get(message_index)
            candidates = [neighbor, *known_owners] if neighbor else known_owners
            containing = (reply for reply in candidates if block.digest in _list_digests(reply))
            owner = next(containing, neighbor)
        if owner:
            by_message[message_index] = owner
            groups.setdefault(owner, []).append(located)
    return groups


def _add_part(
    last: ReplyMatch | None, reply: IssuedReply, offset: int, digest: bytes, returned: list[IndexedBlock]
) -> ReplyMatch:
    """Return the match of `returned`. It extends `last` if both are parts of one reply that was split."""
    if [indexed.block.digest for indexed in returned] == _list_digests(reply):
        return _link_match(last, reply, returned[0].message, offset, digest, None)
    if last and last.returned and last.reply.id == reply.id:
        missing = set(_list_digests(reply)) - {indexed.block.digest for indexed in last.returned}
        if all(indexed.block.digest in missing for indexed in returned):
            return msgspec.structs.replace(last, reply=reply, returned=last.returned + returned)
    return _link_match(last, reply, returned[0].message, offset, digest, returned)


def _link_match(
    previous: ReplyMatch | None,
    reply: IssuedReply,
    message_index: int,
    offset: int,
    digest: bytes,
    returned: list[IndexedBlock] | None,
) -> ReplyMatch:
    last_modified, count = (previous.last_modified, previous.count) if previous else (None, 0)
    return ReplyMatch(previous, last_modified, count + 1, reply, message_index, offset, digest, returned)


def _list_digests(reply: IssuedReply) -> list[bytes]:
    return [block.digest for block in reply.blocks]


def _get_tag(block: Block) -> str:
    # A server tool's result is not searched, since it can start the reply after that of its call.
    data = block.data
    match = _TAG.search(data["content"] if block.kind == "compaction" else data.get("text") or data.get("id") or "")
    return match[0] if match else ""


def _list_similarity_keys(reply: IssuedReply) -> list[bytes]:
    """Return the keys of the calls in `reply`, and of its other content that has no tag."""
    content = [block for block in reply.blocks if not block.is_thinking]
    return [_get_similarity_key(block) for block in content if block.kind == "tool_use" or not _get_tag(block)]


def _get_similarity_key(block: Block) -> bytes:
    """Return the digest of `block`, ignoring the id of a call."""
    if block.kind == "tool_use":
        return compute_digest(encode_sorted_json(canonicalize_block(block.data) | {"id": ""}))
    return block.digest
