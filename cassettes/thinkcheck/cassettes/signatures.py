"""Make real signatures checkable. They are opaque, so each gets a substitute: a mock signature for the same prefix."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from thinkcheck.binding.check import Account, EnforcementMode
from thinkcheck.binding.compaction import CompactionPayload, RecordedCompactions
from thinkcheck.binding.digests import compute_digest
from thinkcheck.binding.history import History
from thinkcheck.binding.prefix import ThinkingBlockRef
from thinkcheck.binding.signature import (
    CANONICAL_VERSION,
    SignaturePayload,
    decode_thinking_signature,
    encode_signature,
)
from thinkcheck.binding.signing import SignedReply
from thinkcheck.common.text import count_common_prefix
from thinkcheck.pipeline.analysis import RequestAnalyzer
from thinkcheck.wire.blocks import THINKING_TYPES
from thinkcheck.wire.codec import JSON, encode_json
from thinkcheck.wire.message import Message
from thinkcheck.wire.request import Request

type MessageParser = Callable[[bytes, int], Message]

_MAX_RESOLVED_MESSAGES = 10_000
# A payload without a prefix. A signature that contains it passes the check only through a substitute.
_UNBOUND_PAYLOAD = SignaturePayload(b"", b"", b"", b"", b"", b"", None, 0, 1, False, True, False, "", "", 0)


def get_signatures(content: list[JSON]) -> dict[int, str]:
    """Return the signature of each thinking block in `content`, by index. A missing one is the empty string."""
    blocks = ((index, block) for index, block in enumerate(content) if block["type"] in THINKING_TYPES)
    return {index: str(block.get(_get_signature_key(block)) or "") for index, block in blocks}


def redact_signature(signature: str) -> str:
    """Return the mock signature that a cassette stores in place of `signature`, which may encode redacted text."""
    if _is_redacted(signature):
        return signature
    return encode_signature(replace(_UNBOUND_PAYLOAD, id=compute_digest(signature.encode(errors="replace"))))


class SignatureTable:
    """The substitutes for the signatures of one recording."""

    def __init__(self) -> None:
        # None for a signature that was issued at several prefixes, and so is a recorder's placeholder.
        self._substitutes: dict[str, str | None] = {}
        self._originals: dict[str, str] = {}
        # Signatures that the API accepted or checked, but that no recorded response issued.
        self._unknown_origins: set[str] = set()
        self._mock_signatures: set[str] = set()
        # The payload for each real `compaction` signature, from the request for which it was issued.
        self.compaction_payloads: dict[str, CompactionPayload] = {}
        # True once no more signatures are added, so that an unknown one stays unknown.
        self.is_complete = False
        self._resolved_messages: dict[Message, Message] = {}
        # The cacheable first messages of the previous request, and their results. Void without `_resolved_messages`.
        self._previous_messages: tuple[list[Message], list[Message]] = [], []
        self._passing_signatures: dict[tuple[str, SignaturePayload], str] = {}

    def add_compaction(self, reply: SignedReply) -> None:
        if reply.compaction_payload:
            self.compaction_payloads[reply.content[0]["signature"]] = reply.compaction_payload

    def add_mock_signatures(self, reply: SignedReply) -> None:
        self._mock_signatures.update(get_signatures(reply.content).values())

    def add_substitutes(self, recorded_content: list[JSON], reply: SignedReply) -> None:
        """Map each signature in `recorded_content` to that of the same block in `reply`, its signed copy."""
        self.add_compaction(reply)
        self.add_mock_signatures(reply)
        substitutes = get_signatures(reply.content)
        for index, signature in get_signatures(recorded_content).items():
            self._originals[substitutes[index]] = signature
            if self._substitutes.setdefault(signature, substitutes[index]) != substitutes[index] or not signature:
                self._substitutes[signature] = None
                self._resolved_messages.clear()

    def get_original(self, substitute: str) -> str:
        """Return the recorded signature for which `substitute` stands, or the empty string."""
        return self._originals.get(substitute, "")

    def has_same_binding(self, recorded_content: list[JSON], reply: SignedReply) -> bool:
        """Return True if the signatures in `reply` are the substitutes for those in `recorded_content`."""
        signatures, substitutes = get_signatures(recorded_content), get_signatures(reply.content)
        return all(self._substitutes.get(signature) == substitutes[index] for index, signature in signatures.items())

    def is_bound(self, signature: str) -> bool:
        """Return True if `signature` was issued by a known reply, or is the substitute for such a signature."""
        return signature in self._substitutes or signature in self._mock_signatures

    def is_mock_signature(self, signature: str) -> bool:
        """Return True if redaction or a replay created `signature`, so that the real API would reject it."""
        return _is_redacted(signature) or (signature in self._mock_signatures and signature not in self._substitutes)

    def substitute_known(
        self, request: Request, parse_message: MessageParser, *, accept_unknown: bool
    ) -> tuple[Request, set[tuple[int, int]]]:
        """Return `request` with substitutes, and the message and block index of each signature of unknown origin.

        Unless `accept_unknown`, a signature that the table has never seen is left for the check to reject.
        """
        unknown_indexes: set[tuple[int, int]] = set()
        uncacheable_indexes: list[int] = []

        def resolve_message(message_index: int, message: Message) -> Message:
            substitutes, is_cacheable = {}, True
            for index, signature in get_signatures(message.blocks if message.role == "assistant" else []).items():
                if not self._is_known(signature) and self._is_known(redacted := redact_signature(signature)):
                    signature = redacted
                if substitute := self._substitutes.get(signature):
                    substitutes[index] = substitute
                elif signature not in self._mock_signatures:
                    is_cacheable &= self.is_complete
                    if accept_unknown or self._is_known(signature):
                        is_cacheable = False
                        self._unknown_origins.add(signature)
                        unknown_indexes.add((message_index, index))
            resolved = _replace_signatures(message, substitutes, parse_message)
            if is_cacheable:
                self._resolved_messages[message] = resolved
            else:
                uncacheable_indexes.append(message_index)
            return resolved

        if len(self._resolved_messages) > _MAX_RESOLVED_MESSAGES + len(request.messages):
            self._resolved_messages.clear()
        previous, messages = self._previous_messages if self._resolved_messages else ([], [])
        messages = messages[: count_common_prefix(previous, request.messages)]
        for index, message in enumerate(request.messages[len(messages) :], len(messages)):
            messages.append(self._resolved_messages.get(message) or resolve_message(index, message))
        self._previous_messages = request.messages[: min(uncacheable_indexes, default=None)], messages[:]
        return replace(request, messages=messages), unknown_indexes

    def substitute_unknown(
        self, request: Request, history: History, indexes: set[tuple[int, int]], parse_message: MessageParser
    ) -> list[ThinkingBlockRef]:
        """Give each block at `indexes` a signature that passes at its position in `request`. Return those blocks."""
        runs: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for ref in history.thinking_blocks:
            if (ref.message, ref.block.index) in indexes:
                runs[ref.offset].append((ref.message, ref.block.index))
        substitutes: defaultdict[int, dict[int, str]] = defaultdict(dict)
        previous_id, unknown_blocks = None, []
        for ref in history.thinking_blocks:
            payload = ref.block.payload
            if (ref.message, ref.block.index) in indexes:
                payload = _build_passing_payload(request, history, ref, runs[ref.offset], previous_id)
                key = (ref.block.signature, payload)
                signature = self._passing_signatures.get(key) or encode_signature(payload)
                substitutes[ref.message][ref.block.index] = self._passing_signatures[key] = signature
                self._mock_signatures.add(signature)
                unknown_blocks.append(replace(ref, block=replace(ref.block, payload=payload)))
            previous_id = payload.id if payload else previous_id
        for index, signatures in substitutes.items():
            request.messages[index] = _replace_signatures(request.messages[index], signatures, parse_message)
        return unknown_blocks

    def _is_known(self, signature: str) -> bool:
        return any(signature in known for known in (self._substitutes, self._mock_signatures, self._unknown_origins))


class RecordedSignatureResolver(NamedTuple):
    """Resolves signatures by `table`, for a request with or without a recorded response."""

    table: SignatureTable
    # Whether a signature that `table` does not know is assumed to predate the recording, instead of being invalid.
    accepts_unknown: Callable[[Request], bool] = lambda _: False
    get_enforcement_mode: Callable[[Request], EnforcementMode | None] = lambda _: None
    # Adds turns of unknown origin to `table`. Their blocks still count as unknown in that request.
    adopt_turns: Callable[[Request, History, RequestAnalyzer], None] | None = None
    # Whether a signature that was not adopted is accepted, instead of being invalid.
    accepts_unadopted: Callable[[str], bool] = lambda _: True
    # Returns the unknown signatures that are invalid in any case.
    find_altered_signatures: Callable[[History, RequestAnalyzer], set[str]] | None = None
    # Rewrites a request before its signatures are resolved.
    convert_request: Callable[[Request, History, RequestAnalyzer], Request] | None = None

    @property
    def compaction_payloads(self) -> RecordedCompactions:
        return self.table.compaction_payloads

    def resolve_signatures(self, request: Request, analyzer: RequestAnalyzer) -> tuple[Request, list[ThinkingBlockRef]]:
        table, parse_message = self.table, analyzer.cache.parse_message
        accept_unknown = self.accepts_unknown(request)
        if self.convert_request:
            request = self.convert_request(request, analyzer.build_history(request, self)[1], analyzer)
        resolved, indexes = table.substitute_known(request, parse_message, accept_unknown=accept_unknown)
        if not indexes:
            return resolved, []
        history, adopted_blocks = analyzer.build_history(resolved, self)[1], []
        altered = self.find_altered_signatures(history, analyzer) if self.find_altered_signatures else set()
        if self.adopt_turns and not altered:
            self.adopt_turns(resolved, history, analyzer)
            resolved, remaining = table.substitute_known(request, parse_message, accept_unknown=accept_unknown)
            history, adopted, indexes = analyzer.build_history(resolved, self)[1], indexes - remaining, remaining
            adopted_blocks = [ref for ref in history.thinking_blocks if (ref.message, ref.block.index) in adopted]
        indexes -= {
            (ref.message, ref.block.index)
            for ref in history.thinking_blocks
            if ref.block.signature in altered or not self.accepts_unadopted(ref.block.signature)
        }
        return resolved, adopted_blocks + table.substitute_unknown(resolved, history, indexes, parse_message)


def _get_signature_key(block: JSON) -> str:
    return "data" if block["type"] == "redacted_thinking" else "signature"


def _is_redacted(signature: str) -> bool:
    payload = decode_thinking_signature(signature)
    return payload is not None and not payload.model


def _build_passing_payload(
    request: Request, history: History, ref: ThinkingBlockRef, run: list[tuple[int, int]], previous_id: bytes | None
) -> SignaturePayload:
    """Return a payload that binds `ref` to its own prefix. `run` has the indexes of the adjacent unknown blocks."""
    return replace(
        _UNBOUND_PAYLOAD,
        id=compute_digest(ref.block.signature.encode(errors="replace")),
        system=history.state.root.system_digest,
        tools=history.state.root.tools_digest,
        referenced_tools_digest=ref.prefix.referenced_tools_digest,
        messages=ref.prefix.messages,
        predecessor=previous_id,
        run_index=run.index((ref.message, ref.block.index)),
        run_length=len(run),
        redacted=ref.block.kind == "redacted_thinking",
        model=request.model.name,
        account=Account().name,
        epoch=history.state.prefix.epoch,
        version=CANONICAL_VERSION,
        urls=history.snapshot.external_content.urls,
        listings=history.snapshot.external_content.listings,
    )


def _replace_signatures(message: Message, signatures: dict[int, str], parse_message: MessageParser) -> Message:
    if not signatures:
        return message
    content = list(message.blocks)
    for index, signature in signatures.items():
        content[index] = content[index] | {_get_signature_key(content[index]): signature}
    return parse_message(encode_json({"role": message.role, "content": content}), 0)
