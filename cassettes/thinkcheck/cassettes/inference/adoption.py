"""Trust a turn whose request is not in the recording at the prefix where it first stands, and check later copies."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from thinkcheck.binding.digests import Block, compute_digest
from thinkcheck.binding.external_content import build_external_content
from thinkcheck.binding.history import History, Snapshot
from thinkcheck.binding.prefix import PrefixState
from thinkcheck.binding.signing import SignedReply, sign_reply
from thinkcheck.cassettes.normalization import is_placeholder_signature
from thinkcheck.cassettes.signatures import SignatureTable, get_signatures
from thinkcheck.findings.ledger import build_issued_reply
from thinkcheck.findings.records import Exchange, IssuedReply
from thinkcheck.findings.reply_index import create_tag, find_tags
from thinkcheck.pipeline.analysis import RequestAnalyzer
from thinkcheck.wire.codec import JSON, encode_json
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.request import Request

_PUNCTUATION = re.compile(r"%[0-9A-Fa-f]{2}|[\W_]")


class _Turn(NamedTuple):
    # The state before its first message.
    state: PrefixState
    content: list[JSON]
    blocks: list[Block]


def get_reply_tag(content: list[JSON]) -> str:
    """A reply that a mock generated has a tag. A real one is recognized by its signatures and its prefix."""
    identifiers = encode_json([block.get("text") or block.get("id") for block in content])
    return next(iter(find_tags(identifiers.decode())), None) or create_tag(identifiers)


class TurnAdopter(NamedTuple):
    table: SignatureTable
    # Whether a signature is trusted even where a reply with the same content had another.
    trusts_replaced_signatures: bool = False

    def adopt_turns(self, request: Request, history: History, analyzer: RequestAnalyzer) -> None:
        """Add each turn of `request` that has only unknown signatures to `table` and to the ledger's replies."""
        table, refs = self.table, history.thinking_blocks
        counts = Counter(ref.block.signature for ref in refs)
        predecessor_ids = {ref.block.payload.predecessor for ref in refs if ref.block.payload}
        # The number 0 marks a reply that no request of this ledger got.
        exchange = Exchange(0, conversation=analyzer.ledger.create_exchange().number)

        def can_adopt(signature: str) -> bool:
            # A later reply may already be chained to the id that the block had while its origin was unknown.
            is_chained = _get_unknown_id(signature) in predecessor_ids
            return not (
                table.is_bound(signature) or is_placeholder_signature(signature) or counts[signature] > 1 or is_chained
            )

        previous_id = None
        for turn in _iter_turns(history.state):
            signatures, blocks = get_signatures(turn.content).values(), turn.blocks
            signed = None
            if signatures and all(map(can_adopt, signatures)):
                signed = self._sign_turn(turn, previous_id, request, history.snapshot, analyzer)
            if signed:
                table.add_substitutes(turn.content, signed)
                reply = build_issued_reply(exchange, signed, request.model.name, get_reply_tag(turn.content))
                analyzer.ledger.reply_index.add_reply(reply)
                blocks = signed.blocks
            for block in blocks:
                if block.kind == "compaction":
                    previous_id = None
                elif block.is_thinking:
                    payload = block.payload if table.is_bound(block.signature) else None
                    previous_id = payload.id if payload else _get_unknown_id(block.signature)

    def find_altered_signatures(self, history: History, analyzer: RequestAnalyzer) -> set[str]:
        """Return the signatures that stand for damaged or removed ones of a known reply.

        A different signature is not enough, since a request that the log lacks may have got the same text.
        """
        altered = set()
        for turn in _iter_turns(history.state):
            signatures = list(get_signatures(turn.content).values())
            if all(map(self.table.is_bound, signatures)):
                continue
            issued = _find_equal_reply(turn, history.snapshot, analyzer)
            originals = [self.table.get_original(b.signature) for b in issued.blocks if b.is_thinking] if issued else []
            has_unique_id = any("id" in block for block in turn.content)
            altered |= {
                signature
                for signature, original in zip(signatures, originals, strict=False)
                if not (self.table.is_bound(signature) or is_placeholder_signature(original))
                if has_unique_id or _is_damaged_copy(signature, original)
            }
        return altered

    def _sign_turn(
        self, turn: _Turn, previous_id: bytes | None, request: Request, full: Snapshot, analyzer: RequestAnalyzer
    ) -> SignedReply | None:
        external = build_external_content(turn.state, analyzer.options.urls, full.external_content.listings)
        snapshot = Snapshot(full.system, full.tools, turn.state, external)
        if not self.trusts_replaced_signatures and _find_equal_reply(turn, snapshot, analyzer):
            return None
        with contextlib.suppress(ApiError, ValueError, LookupError, TypeError):
            history, account = History(snapshot, self.table.compaction_payloads), analyzer.options.default_account
            signed = sign_reply(turn.content, history, previous_id, request.model.name, account, request.models)
            # A signed `compaction` block is a reply of its own, and the thinking after it is from another.
            return signed if len(signed.content) == len(turn.content) else None
        return None


def _find_equal_reply(turn: _Turn, snapshot: Snapshot, analyzer: RequestAnalyzer) -> IssuedReply | None:
    """Return the reply with thinking that has the prefix and the other content of `turn`."""
    issued = analyzer.ledger.reply_index.find_by_prefix(snapshot, turn.state.offset)
    is_equal = issued and issued.thinking_count and _list_content(issued.blocks) == _list_content(turn.blocks)
    return issued if is_equal else None


def _is_damaged_copy(signature: str, original: str) -> bool:
    """Return True if `signature` is a placeholder, or is `original` truncated or with its punctuation re-encoded."""
    copy, source = (_PUNCTUATION.sub("", text) for text in (signature, original))
    return is_placeholder_signature(signature) or copy in source or source in copy


def _get_unknown_id(signature: str) -> bytes:
    return compute_digest(signature.encode(errors="replace"))


def _list_content(blocks: list[Block]) -> list[bytes]:
    return [block.digest for block in blocks if not block.is_thinking]


def _iter_turns(last_state: PrefixState) -> Iterator[_Turn]:
    """Yield each run of assistant messages before `last_state`. A signed `compaction` block ends a run."""

    def get_run_key(entry: tuple[PrefixState, object]) -> tuple[bool, bool]:
        message = entry[0].message
        assert message
        return message.message.role == "assistant", bool(
            message.compaction and message.compaction.data.get("signature")
        )

    for (is_assistant, _), group in groupby(reversed(list(last_state.iter_ancestors())), get_run_key):
        entries = list(group)
        if is_assistant and (state := entries[0][0].parent):
            content = [block for _, digests in entries for block in digests.message.blocks]
            yield _Turn(state, content, [block for _, digests in entries for block in digests.blocks])
