"""The record of one workspace's traffic: the issued replies, and the observations on each request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from thinkcheck.binding.diff import ReplyOrigin
from thinkcheck.binding.history import build_snapshot
from thinkcheck.binding.signing import SignedReply
from thinkcheck.findings.records import Diagnosis, EvictedTotals, Evidence, Exchange, IssuedReply
from thinkcheck.findings.recoveries import RecoveryTracker
from thinkcheck.findings.reply_index import ReplyIndex
from thinkcheck.wire.system_and_tools import System, Tools

# Beyond this number, all notes of one cause are counted as one.
MAX_NOTES = 500
# Estimates of the memory that Python needs for a request, and for a checked block that was issued elsewhere.
_BYTES_PER_REQUEST, _BYTES_PER_BLOCK = 3000, 150


@dataclass(slots=True)
class Note:
    evidence: Evidence
    first: Exchange
    last: Exchange
    occurrences: int = 1


class _Rejection(NamedTuple):
    exchange: Exchange
    # None if the request could not be read.
    thinking_count: int | None
    requests_drop_block: bool


class Ledger:
    def __init__(self, recorded_replies: Mapping[bytes, IssuedReply] | None = None) -> None:
        self.exchanges: list[Exchange] = []
        self.reply_index = ReplyIndex(recorded_replies)
        self.recoveries = RecoveryTracker()
        self.notes: dict[tuple[str, str], Note] = {}
        # For each resent block that was not issued here, the conversation that first resent it.
        self.external_checked_blocks: dict[bytes, int] = {}
        # The conversations in which a new prompt followed a turn that was resent with its thinking.
        self.conversations_with_kept_turn: set[int] = set()
        self.has_thread_requests = False
        self.evicted = EvictedTotals()
        # The first request with a turn that may be a modified version of an evicted reply.
        self.first_unverifiable_exchange: Exchange | None = None
        self.size_bytes = 0
        # If set, the number of the next request. An audit divides the requests of a large log among several ledgers.
        self.next_number: int | None = None
        self._rejections: dict[bytes, _Rejection] = {}

    @property
    def request_count(self) -> int:
        return self.evicted.request_count + len(self.exchanges)

    @property
    def has_rejections(self) -> bool:
        """Whether a rejected request has not been retried yet."""
        return bool(self._rejections)

    def create_exchange(self) -> Exchange:
        """Return an exchange with the next number, which is not in the ledger until it is appended."""
        number = self.next_number or self.request_count + 1
        return Exchange(number, conversation=number)

    def count_checked_blocks(self) -> int:
        issued_count = sum([len(reply.checked_ids) for reply in self.reply_index.replies])
        return self.evicted.checked_block_count + len(self.external_checked_blocks) + issued_count

    def find_origin(self, reply_id: bytes) -> ReplyOrigin | None:
        reply = self.reply_index.find_by_id(reply_id)
        return ReplyOrigin(reply.snapshot, reply.blocks) if reply else None

    def add_note(self, exchange: Exchange, evidence: Evidence) -> None:
        key = (evidence.cause.name, evidence.summary)
        if key not in self.notes and len(self.notes) >= MAX_NOTES:
            key = (evidence.cause.name, "")
        note = self.notes.setdefault(key, Note(evidence, exchange, exchange))
        if note.last is not exchange:
            note.last = exchange
            note.occurrences += 1

    def append(self, diagnosis: Diagnosis, reply: IssuedReply | None, new_byte_count: int) -> None:
        """Store the exchange of `diagnosis` with its `reply`. `new_byte_count` is the memory of its new messages."""
        exchange = diagnosis.exchange
        self.exchanges.append(exchange)
        for note in exchange.notes:
            self.add_note(exchange, note)
        exchange.notes.clear()
        exchange.size_bytes = _BYTES_PER_REQUEST + new_byte_count + _BYTES_PER_BLOCK * len(diagnosis.checked_blocks)
        self.size_bytes += exchange.size_bytes
        self._update_earlier_replies(diagnosis)
        if diagnosis.keeps_turn:
            self.conversations_with_kept_turn.add(exchange.conversation)
        if diagnosis.may_contain_evicted_reply and not self.first_unverifiable_exchange:
            self.first_unverifiable_exchange = exchange
        self.has_thread_requests = self.has_thread_requests or diagnosis.uses_thread
        if diagnosis.retry_key and (exchange.observations or self._rejections):
            self._track_rejection(diagnosis)
        self.recoveries.track_request(exchange, diagnosis.history)
        if reply:
            self._add_reply(exchange, reply)

    def _update_earlier_replies(self, diagnosis: Diagnosis) -> None:
        """Record on the issued replies how the request of `diagnosis` resent, stopped or quoted them."""
        exchange = diagnosis.exchange
        for reply, use in diagnosis.resent_replies:
            reply.was_resent_unmodified = reply.was_resent_unmodified or use.is_unmodified
            reply.was_continued = reply.was_continued or use.has_same_prefix
            reply.was_quoted = reply.was_quoted or not (reply.was_continued or use.has_thinking)
        for issuing_reply, payload in diagnosis.checked_blocks:
            if issuing_reply:
                issuing_reply.checked_ids += (payload.id,)
                issuing_reply.was_resent = True
            else:
                self.external_checked_blocks[payload.id] = exchange.conversation
            # A reply of only a `compaction` block is tested by the thinking that is bound to it.
            if compaction := self.reply_index.by_epoch.get(payload.epoch):
                compaction.was_resent = True
        for reply in diagnosis.resumed_replies:
            reply.is_interrupted = False
        for reply in diagnosis.stopped_replies:
            reply.was_stopped = True
        for reply in diagnosis.quoted_replies:
            reply.was_quoted = True

    def _add_reply(self, exchange: Exchange, reply: IssuedReply) -> None:
        """Store `reply`. If its conversation already has an equal reply, as after a retry, update that one."""
        earlier = self.reply_index.find_by_id(reply.id)
        earlier = earlier and earlier.get_copy(exchange.conversation)
        if earlier and earlier.exchange.number and earlier.exchange.conversation == exchange.conversation:
            earlier.is_interrupted = reply.is_interrupted
            earlier.is_target_case = earlier.is_target_case or reply.is_target_case
            reply = earlier
        else:
            self.reply_index.add_reply(reply)
        exchange.reply = reply
        if (parent := exchange.parent_reply) and parent.was_continued:
            parent.has_successor = True

    def _track_rejection(self, diagnosis: Diagnosis) -> None:
        """Store a rejected request, or record on a stored one how the request of `diagnosis` retried it."""
        exchange, history = diagnosis.exchange, diagnosis.history
        thinking_count = history.state.thinking_count if history else None
        if any(observation.kind == "rejected" for observation in exchange.observations):
            self._rejections[diagnosis.retry_key] = _Rejection(exchange, thinking_count, diagnosis.requests_drop_block)
            return
        rejection = self._rejections.pop(diagnosis.retry_key, None) if history else None
        # Without a history, a retry cannot be distinguished from a new run.
        if rejection is None or not (rejection.exchange.last_match or rejection.thinking_count):
            return
        rejected = rejection.exchange
        if exchange.last_match and exchange.conversation != rejected.conversation:
            return
        if diagnosis.requests_drop_block and not rejection.requests_drop_block:
            rejected.recovery = "with drop_block"
        elif (thinking_count or 0) < (rejection.thinking_count or 0):
            rejected.recovery = "without the thinking"
        elif exchange.number == rejected.number + 1:
            rejected.recovery = "with a changed request"
        if rejected.recovery and not rejected.last_match:
            rejected.conversation = exchange.conversation

    def retain_exchanges(self, retained: set[Exchange]) -> None:
        """Remove every exchange that is not in `retained`, with its reply."""
        evicted_exchanges = [exchange for exchange in self.exchanges if exchange not in retained]
        replies = {reply for reply in self.reply_index.replies if reply.exchange not in retained}
        totals = self.evicted
        totals.request_count += len(evicted_exchanges)
        totals.checked_block_count += len(self.external_checked_blocks)
        totals.checked_block_count += sum(len(reply.checked_ids) for reply in replies)
        totals.had_thinking = totals.had_thinking or any(reply.thinking_count for reply in replies)
        totals.was_target_case_resent |= any(reply.is_target_case and reply.was_resent for reply in replies)
        self.exchanges = [exchange for exchange in self.exchanges if exchange in retained]
        self.size_bytes = sum([exchange.size_bytes for exchange in retained])
        self.reply_index.remove_replies(replies)
        self.external_checked_blocks = {}
        self.conversations_with_kept_turn &= {exchange.conversation for exchange in retained}
        self._rejections = {key: value for key, value in self._rejections.items() if value.exchange in retained}
        for note in self.notes.values():
            note.evidence = note.evidence.format_details()
        # Retained histories and the journal may still refer to these objects.
        empty_snapshot = build_snapshot(System([]), Tools([]), [])
        for reply in replies:
            reply.snapshot = empty_snapshot
        for exchange in evicted_exchanges:
            exchange.release_references()


def build_issued_reply(exchange: Exchange, signed: SignedReply, model: str, tag: str) -> IssuedReply:
    thinking_count = sum([block.is_thinking for block in signed.blocks])
    fallback_count = sum([block["type"] == "fallback" for block in signed.content])
    return IssuedReply(signed.id, exchange, signed.snapshot, signed.blocks, model, tag, thinking_count, fallback_count)
