"""What the ledger stores about each request, each reply and each difference between them."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

from thinkcheck.binding.cache_keys import CachePrompt
from thinkcheck.binding.digests import Block
from thinkcheck.binding.history import History, Snapshot
from thinkcheck.binding.prefix import IndexedBlock
from thinkcheck.binding.signature import SignaturePayload
from thinkcheck.common.text import escape_text, truncate_text
from thinkcheck.findings import causes
from thinkcheck.findings.causes import Cause, Kind
from thinkcheck.findings.diff import format_blocks, format_differences, format_labeled_values
from thinkcheck.findings.locations import (
    locate_block_changes,
    locate_marked_text,
    locate_text_changes,
    normalize_path,
    remove_volatile_words,
)

ISSUED_AND_RETURNED = ("issued", "returned")
BEFORE_AND_NOW = ("before", "now")
_GENERIC_CAUSES = (causes.INVALID_REQUEST.name, causes.FIELD_UNKNOWN.name)
_CLIENT_TEXT_CAUSES = (causes.SYSTEM_CHANGED.name, causes.SYSTEM_MESSAGE_CHANGED.name, causes.MESSAGE_EDITED.name)
_BLOCK_EDIT_CAUSES = (
    causes.TEXT_EDITED.name,
    causes.BLOCK_EDITED.name,
    causes.TOOL_INPUT_REWRITTEN.name,
    causes.TOOL_RESULT_REWRITTEN.name,
)


class Evidence(NamedTuple):
    """One change with its `cause`, at `path` in the request."""

    cause: Cause
    path: str
    summary: str
    # Either two JSON values to compare, or two lists of blocks to list.
    values: tuple[Any, Any] | None = None
    blocks: tuple[list[Block], list[Block]] | None = None
    labels: tuple[str, str] = BEFORE_AND_NOW
    # The formatted `values` and `blocks`, after `format_details` has released them.
    details: tuple[str, ...] = ()
    # Replaces the locations that `get_locations` derives from the other fields.
    locations: tuple[str, ...] = ()

    def get_locations(self) -> tuple[str, ...]:
        """Return where the change is, in terms that are the same in every run."""
        if self.locations:
            return self.locations
        field = normalize_path(self.path)
        if self.cause.name in _GENERIC_CAUSES:
            return (f"{field}: {remove_volatile_words(self.summary)}",)
        if self.cause.name in _CLIENT_TEXT_CAUSES and self.values:
            previous, current = (value.get("text") if isinstance(value, dict) else value for value in self.values)
            if isinstance(previous, str) and isinstance(current, str):
                return locate_text_changes(field, previous, current)
        is_client_addition = self.cause.name in (causes.REMINDER_REMOVED.name, causes.CONTENT_INSERTED.name)
        match self.values:
            case ({"type": _} as old, {"type": _} as new) if self.cause.name in _BLOCK_EDIT_CAUSES:
                return locate_block_changes(old, new)
            case ({"text": str(old_text)}, {"text": str(new_text)}) if is_client_addition:
                return (locate_marked_text(field, old_text.replace(new_text, "", 1)),)
        if is_client_addition and self.blocks:
            texts = (str(block.data.get("text", "")) for side in self.blocks for block in side)
            return tuple(sorted({locate_marked_text(field, text) for text in texts} or {field}))
        return (field,)

    @property
    def group_key(self) -> str:
        """Equal for evidence of one finding. Generic errors are distinguished by their message, without digits."""
        name = self.cause.name
        return name + re.sub(r"\d", "", self.summary) if name in _GENERIC_CAUSES else name

    @property
    def escaped_path(self) -> str:
        """`path` is escaped, since it can end in a field name that the client chose."""
        return escape_text(truncate_text(self.path, 200))

    def format_lines(self, map_paths: Callable[[str], str] = str) -> list[str]:
        return [escape_text(map_paths(self.summary)), *(f"  {line}" for line in self.format_details().details)]

    def format_details(self) -> Evidence:
        """Return a copy with `values` and `blocks`, which can be large, replaced by formatted `details`."""
        details = list(self.details)
        if self.blocks:
            old, new = self.blocks
            details += format_labeled_values(self.labels, (format_blocks(old, old), format_blocks(new, old)))
        if self.values:
            details += format_differences(*self.values, self.labels)
        return self._replace(values=None, blocks=None, details=tuple(details), locations=self.get_locations())


@dataclass(slots=True, eq=False)
class IssuedReply:
    """A reply that the mock sent. Conversations that get the same reply each have their own copy."""

    id: bytes
    exchange: Exchange
    # The prefix that `blocks` follow. It is emptied on eviction.
    snapshot: Snapshot
    blocks: list[Block]
    model: str
    tag: str
    thinking_count: int
    fallback_count: int
    # It has the shape that the current scenario tests.
    is_target_case: bool = False
    # Its stream did not finish or it was a refusal, so the client need not keep all of it.
    is_interrupted: bool = False
    # It stopped at `max_tokens`.
    is_truncated: bool = False
    # It is one of several responses that resumption joins into a turn.
    is_turn_part: bool = False
    # Whether the client, and not a thread, resent some of its thinking; and the ids of those blocks.
    was_resent: bool = False
    checked_ids: tuple[bytes, ...] = ()
    was_resent_unmodified: bool = False
    # A later request contained it after its own prefix; and such a request, with it as the last reply, was answered.
    was_continued: bool = False
    has_successor: bool = False
    # Its text became part of another history, as that of a summary does.
    was_quoted: bool = False
    # It was resent in part, and the rest of its conversation shows that a user stopped it.
    was_stopped: bool = False
    # It is from a conversation in the option `history`.
    is_saved: bool = False
    # All copies by conversation, if there are several.
    copies: dict[int, IssuedReply] | None = None

    @property
    def ends_turn(self) -> bool:
        return all(block.kind != "tool_use" for block in self.blocks)

    @property
    def is_incomplete(self) -> bool:
        return self.is_interrupted or self.is_truncated

    @property
    def first_payload(self) -> SignaturePayload | None:
        return next((block.payload for block in self.blocks if block.payload), None)

    def get_copy(self, conversation: int) -> IssuedReply:
        """Return the copy that `conversation` got, or else the latest. A cached match can refer to any copy."""
        return self.copies.get(conversation) or next(reversed(self.copies.values())) if self.copies else self


class ReplyMatch(Struct, frozen=True, eq=False):
    """An issued reply in a history, linked to the replies before it. Longer histories share these nodes."""

    previous: ReplyMatch | None
    # The nearest earlier match whose `returned` is not None.
    previous_modified: ReplyMatch | None
    count: int
    # Any copy of the reply.
    reply: IssuedReply
    # Where it starts: a message index, a content offset, and the rolling digest at that offset.
    message: int
    offset: int
    prefix_digest: bytes
    # Its blocks as they were resent, or None if they are unmodified.
    returned: list[IndexedBlock] | None

    @property
    def end_message(self) -> int:
        return self.returned[-1].message if self.returned else self.message

    @property
    def last_modified(self) -> ReplyMatch | None:
        return self if self.returned is not None else self.previous_modified

    def iter_reversed(self) -> Iterator[ReplyMatch]:
        match: ReplyMatch | None = self
        while match:
            yield match
            match = match.previous


class Omission(NamedTuple):
    """A complete reply that the next prompt's history lacks."""

    reply: IssuedReply
    evidence: Evidence
    # The number of consecutive prompts, up to this one, that omitted a reply.
    streak: int


class Suspicion(NamedTuple):
    """A possible loss that one request cannot prove. Unless later traffic resolves it, there is no pass."""

    category: Literal["rewrite", "resume", "stop"]
    evidence: Evidence
    replies: list[IssuedReply]


class Observation(NamedTuple):
    """A finding, unless the user allows it or the rest of the conversation suppresses it."""

    kind: Kind
    # One entry for each independent change, in the order of the request.
    evidence: list[Evidence]
    consequence: str
    # For a loss or an alteration, the replies concerned.
    affected_replies: list[IssuedReply] = []  # noqa: RUF012


class CacheMiss(NamedTuple):
    """A change at `path` that kept a request from reading `token_count` tokens which `previous_request` cached."""

    summary: str
    path: str
    token_count: int
    previous_request: int


class CacheUsage(NamedTuple):
    """What a request read from the prompt cache and wrote to it. `write_tokens` includes `write_1h_tokens`."""

    read_tokens: int
    write_tokens: int
    write_1h_tokens: int
    uncached_tokens: int
    breakpoint_paths: tuple[str, ...]
    # The last block that was read.
    hit_path: str | None
    miss: CacheMiss | None = None


class Exchange(Struct, eq=False):
    """One request and its result. It is complete before `Ledger.append` receives it."""

    number: int
    # The number of the conversation's first request.
    conversation: int = 0
    streamed: bool = False
    model: str = ""
    # Empty if the request could not be read as a conversation.
    prefix_digest: bytes = b""
    last_block_digest: bytes = b""
    # The last issued reply in its history.
    last_match: ReplyMatch | None = None
    reply: IssuedReply | None = None
    observations: list[Observation] = field(default_factory=list)
    notes: list[Evidence] = field(default_factory=list)
    suspicion: Suspicion | None = None
    # A new prompt, and not tool results, follows its last reply.
    opens_turn: bool = False
    # Whether it edited its history and removed the later thinking; and whether the request that opened its turn did.
    stripped_after_edit: bool = False
    opener_stripped_after_edit: bool = False
    # The reply that the request which opened its turn omitted.
    turn_omission: Omission | None = None
    # A description of the fault that the mock injected into its response.
    injected_fault: str = ""
    # The scenario has created a condition that may force the client to change its history or its model.
    permits_rewrite: bool = False
    # How the client retried it after a rejection.
    recovery: str = ""
    # Why the mock could not check it.
    unsupported_reason: str = ""
    # Rewrites the paths in a text to index the request as it was sent to a cloud platform.
    map_paths: Callable[[str], str] | None = None
    # An estimate of the memory that is retained for it.
    size_bytes: int = 0
    # Both are None unless the request got a reply, and has `cache_control` or `diagnostics`.
    cache: CacheUsage | None = None
    cache_prompt: CachePrompt | None = None

    @property
    def known_conversation(self) -> int:
        """Its conversation, or 0 for a request that could not be read and so belongs to none."""
        return self.conversation if self.prefix_digest or self.recovery else 0

    @property
    def parent_reply(self) -> IssuedReply | None:
        return self.last_match.reply.get_copy(self.conversation) if self.last_match else None

    def iter_ancestor_replies(self, *, unmodified_only: bool = False) -> Iterator[IssuedReply]:
        """Yield the replies in its history, last first. A reply without thinking counts as unmodified."""
        for match in self.last_match.iter_reversed() if self.last_match else ():
            if not (unmodified_only and match.returned is not None and match.reply.thinking_count):
                yield match.reply.get_copy(self.conversation)

    def release_references(self) -> None:
        """Remove what keeps its conversation in memory."""
        self.reply = self.last_match = self.suspicion = self.turn_omission = self.cache_prompt = None
        self.observations = []


class Diagnosis(Struct):
    """An exchange, and what its request shows about earlier ones. `Ledger.append` applies it."""

    exchange: Exchange
    history: History | None = None
    # Equal for a request and its retry, whatever happens to their thinking.
    retry_key: bytes = b""
    requests_drop_block: bool = False
    uses_thread: bool = False
    # Replies that it resent and that were not yet known to be both continued and resent unmodified.
    resent_replies: list[tuple[IssuedReply, ReplyUse]] = field(default_factory=list)
    # Blocks that were resent for the first time, each with its reply if that was issued here.
    checked_blocks: list[tuple[IssuedReply | None, SignaturePayload]] = field(default_factory=list)
    stopped_replies: Sequence[IssuedReply] = ()
    quoted_replies: Sequence[IssuedReply] = ()
    # The paused responses of the turn that it resumes, which the client must keep from now on.
    resumed_replies: Sequence[IssuedReply] = ()
    # Its new prompt follows a finished turn that was resent with its thinking.
    keeps_turn: bool = False
    may_contain_evicted_reply: bool = False


class ReplyUse(Struct, frozen=True, gc=False):
    """How a request contains a reply."""

    is_unmodified: bool
    has_same_prefix: bool
    has_thinking: bool


class AggregatedObservation(Struct):
    """Equal observations, represented by the first."""

    first: Exchange
    observation: Observation
    is_suppressed: bool
    occurrences: int = 0


class EvictedTotals(Struct):
    """What remains of the evicted exchanges."""

    request_count: int = 0
    checked_block_count: int = 0
    observations: dict[tuple[object, ...], AggregatedObservation] = field(default_factory=dict)
    first_unsupported: Exchange | None = None
    # For each cause, the first request whose suspicion was still undecided.
    suspects: dict[str, Exchange] = field(default_factory=dict)
    had_thinking: bool = False
    was_target_case_resent: bool = False
