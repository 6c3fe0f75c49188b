"""The prefix of a conversation (B1, B6, B19, B26), as a state with one transition per message.

The content other than thinking is one flat sequence of digests. Each thinking block has an offset into that
sequence, and its prefix is everything before that offset. A state stores facts about its messages, never a verdict:
the model, the account and the betas are applied per request.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from thinkcheck.binding.digests import DIGEST_SIZE, Block, MessageDigests, SystemAndToolsDigests
from thinkcheck.binding.signature import CANONICAL_VERSION, SignaturePayload
from thinkcheck.common.linked_list import LinkedList

# A compaction signature stores the digest's state for the kept turns (B34), which hashlib cannot export. The blocks'
# digests, which are already uniformly distributed, are therefore read as one number, modulo this prime.
_PRIME = 2**128 - 159
_EMPTY_DIGEST = (1).to_bytes(DIGEST_SIZE)


def update_digest(digests: bytes, digest: bytes = _EMPTY_DIGEST) -> bytes:
    """Return the rolling `digest` extended by the concatenated block `digests`."""
    return (int.from_bytes(digest + digests) % _PRIME).to_bytes(DIGEST_SIZE) if digests else digest


class RollingPrefix(Struct, frozen=True, gc=False):
    """The digests of the content up to some offset, and of the deferred tools that it refers to."""

    messages: bytes = _EMPTY_DIGEST
    # The digest of the `compaction` block that starts the content, if any.
    epoch: bytes = b""
    referenced_tool_names: frozenset[str] = frozenset()
    referenced_tools_digest: bytes = b""
    # A model without preserved thinking that compacted part of the content (A71).
    incompatible_model: str = ""
    # The digest of the async calls that were running at the `compaction` block, which it does not replace (Y18).
    running_calls_digest: bytes = b""

    def append_digests(self, digests: bytes) -> RollingPrefix:
        return replace(self, messages=update_digest(digests, self.messages))

    def add_references(self, names: Iterable[str], deferred_tools: Mapping[str, bytes]) -> RollingPrefix:
        all_names = self.referenced_tool_names.union(filter(deferred_tools.__contains__, names))
        if len(all_names) == len(self.referenced_tool_names):
            return self
        digest = update_digest(b"".join([deferred_tools[name] for name in sorted(all_names)]))
        return replace(self, referenced_tool_names=all_names, referenced_tools_digest=digest)

    def append_range(
        self, message: MessageDigests, start: int, end: int, deferred_tools: Mapping[str, bytes]
    ) -> RollingPrefix:
        """Return the prefix after the content of `message` between the offsets `start` and `end`."""
        if start >= end:
            return self
        prefix = self.append_digests(message.content_digests[start:end])
        if message.tool_references:
            names = [name for offset, name in message.tool_references if start < offset <= end]
            return prefix.add_references(names, deferred_tools)
        return prefix


class IndexedBlock(NamedTuple):
    """A block with the index of its message."""

    message: int
    block: Block

    @property
    def path(self) -> str:
        return f"messages.{self.message}.content.{self.block.index}"


class ThinkingBlockRef(Struct, frozen=True, gc=False):
    """A thinking block in a request, with the prefix that it has there."""

    message: int
    block: Block
    offset: int
    prefix: RollingPrefix

    @property
    def path(self) -> str:
        return f"messages.{self.message}.content.{self.block.index}"


# One payload for each distinct model, account and end user.
type Signers = tuple[SignaturePayload, ...]


class PrefixState(Struct, frozen=True, eq=False, weakref=True):
    """Facts about the first `message_count` messages of a request. Forks share their ancestors."""

    root: SystemAndToolsDigests
    parent: PrefixState | None = None
    message: MessageDigests | None = None
    message_count: int = 0
    # The index of the message with the last `compaction` block. The fields below ignore earlier messages (B33).
    start: int = 0
    compaction: Block | None = None
    prefix: RollingPrefix = RollingPrefix()
    offset: int = 0
    token_count: int = 0
    thinking_blocks: LinkedList[ThinkingBlockRef] = None
    thinking_count: int = 0
    first_thinking_block: ThinkingBlockRef | None = None
    # The number of replies that those blocks came from.
    signed_reply_count: int = 0
    # None if `is_regular` is false for some block.
    signers: Signers | None = ()
    # Each block with a URL source, with the offset after it and the URL.
    urls: LinkedList[tuple[int, IndexedBlock, str]] = None
    # For each running call, even one before `start`: the digests of its `tool_use` block and its latest result.
    running_calls: Mapping[str, bytes] | None = None

    def append_message(self, message: MessageDigests) -> PrefixState:
        """Return the state after `message`."""
        index, root = self.message_count, self.root
        base = self.start_epoch(message.compaction) if message.compaction else self
        prefix, refs, signers, first_ref = base.prefix, base.thinking_blocks, base.signers, base.first_thinking_block
        start_offset, reply_count = 0, base.signed_reply_count
        for offset, block in message.thinking:
            prefix, start_offset = prefix.append_range(message, start_offset, offset, root.deferred_tools), offset
            ref = ThinkingBlockRef(index, block, base.offset + offset, prefix)
            if signers is not None:
                is_last = block.index == len(message.message.blocks) - 1
                signers = _add_signer(signers, ref, refs and refs[1], root, is_last)
            previous_payload = refs[1].block.payload if refs else None
            if block.payload and not (previous_payload and previous_payload.reply == block.payload.reply):
                reply_count += 1
            refs, first_ref = (refs, ref), first_ref or ref
        urls = base.urls
        for offset, block, url in message.urls:
            urls = (urls, (base.offset + offset, IndexedBlock(index, block), url))
        size = len(message.content_digests)
        return PrefixState(
            root,
            self,
            message,
            index + 1,
            base.start,
            base.compaction,
            prefix.append_range(message, start_offset, size, root.deferred_tools),
            base.offset + size,
            base.token_count + message.token_count,
            refs,
            base.thinking_count + len(message.thinking),
            first_ref,
            reply_count,
            signers,
            urls,
            self._track_running_calls(message) if self.running_calls or message.message.has_running_result else None,
        )

    def _track_running_calls(self, message: MessageDigests) -> Mapping[str, bytes] | None:
        if not message.message.results:
            return self.running_calls
        calls = dict(self.running_calls or {})
        for result in (block for block in message.blocks if block.kind == "tool_result"):
            call_id = result.data["tool_use_id"]
            call_digest = calls.pop(call_id, b"")[:DIGEST_SIZE]
            if result.data.get("status") == "running":
                blocks = (block for _, earlier in self.iter_ancestors() for block in earlier.blocks)
                matches = (block.digest for block in blocks if block.kind == "tool_use" and block.data["id"] == call_id)
                calls[call_id] = (call_digest or next(matches, b"")) + result.digest
        return calls

    def start_epoch(self, compaction: Block) -> PrefixState:
        """Return the state before `compaction`, which replaces all earlier content."""
        running_digest = update_digest(b"".join(sorted(self.running_calls.values()))) if self.running_calls else b""
        count, prefix = self.message_count, RollingPrefix(epoch=compaction.digest, running_calls_digest=running_digest)
        return PrefixState(self.root, self.parent, self.message, count, count, compaction, prefix)

    def iter_ancestors(self, start: int = 0) -> Iterator[tuple[PrefixState, MessageDigests]]:
        """Yield each state with its last message, from this one back to the message at index `start`."""
        state = self
        while state.message_count > start and state.parent and state.message:
            yield state, state.message
            state = state.parent

    def get_digest_at(self, offset: int) -> bytes:
        """Return the rolling digest of the content before `offset`."""
        for state, message in self.iter_ancestors(self.start):
            message_offset = state.offset - len(message.content_digests)
            if state.parent and message_offset <= offset:
                digest = state.parent.prefix.messages if message_offset else _EMPTY_DIGEST
                return update_digest(message.content_digests[: offset - message_offset], digest)
        return _EMPTY_DIGEST


def _add_signer(
    signers: Signers,
    ref: ThinkingBlockRef,
    previous: ThinkingBlockRef | None,
    root: SystemAndToolsDigests,
    is_last: bool,
) -> Signers | None:
    """Return `signers` with that of `ref`, or None if `ref` needs the full check. `is_last` refers to its message."""
    payload = ref.block.payload
    if payload is None or (is_last and not payload.ends_reply) or not is_regular(payload, ref, previous, root):
        return None
    for signer in signers:
        if signer.model == payload.model and signer.account == payload.account and signer.end_user == payload.end_user:
            return signers
    return (*signers, payload)


def matches_prefix(payload: SignaturePayload, prefix: RollingPrefix, root: SystemAndToolsDigests) -> bool:
    return (
        payload.messages == prefix.messages
        and payload.system == root.system_digest
        and payload.tools == root.tools_digest
        and payload.referenced_tools_digest == prefix.referenced_tools_digest
        and not has_changed_running_calls(payload, prefix)
    )


def has_changed_running_calls(payload: SignaturePayload, prefix: RollingPrefix) -> bool:
    return payload.running_calls_digest not in (b"", prefix.running_calls_digest)


def is_regular(
    payload: SignaturePayload, ref: ThinkingBlockRef, previous: ThinkingBlockRef | None, root: SystemAndToolsDigests
) -> bool:
    """Return True if the block passes the check for every model that can read it, whatever the request.

    This is a sufficient condition only. If any block fails it, `check_prefixes` examines every block.
    """
    if payload.version != CANONICAL_VERSION or payload.declined or payload.urls or payload.listings:
        return False
    if not matches_prefix(payload, ref.prefix, root):
        return False
    if previous is None or previous.block.payload is None:
        return payload.run_index == 0 and not payload.continues_run
    previous_payload = previous.block.payload
    if payload.predecessor != previous_payload.id:
        return False
    if previous_payload.run_index + 1 < previous_payload.run_length:
        is_adjacent = ref.message == previous.message and ref.block.index == previous.block.index + 1
        return is_adjacent and payload.run_index == previous_payload.run_index + 1
    if payload.continues_run:
        return ref.offset == previous.offset
    return payload.run_index == 0 and (ref.offset != previous.offset or ref.block.follows_blank)
