"""`Record`: the hashes of one request by which it is linked to the others of its conversation."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, starmap
from pathlib import Path
from typing import NamedTuple

from thinkcheck.binding.digests import digest_message, digest_system_and_tools, digest_tools
from thinkcheck.cassettes import decoding
from thinkcheck.cassettes.interaction import Interaction, SplitBody, split_body
from thinkcheck.cassettes.normalization import is_placeholder_signature
from thinkcheck.cassettes.signatures import get_signatures
from thinkcheck.pipeline.cache import ConversationCache
from thinkcheck.platforms.routing import RequestDecoder
from thinkcheck.wire.codec import JSON, decode_json, encode_json
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.message import Message
from thinkcheck.wire.models import ModelRegistry

_MAX_CACHED_HASHES = 100_000
# Clients move a cache marker over the last few messages.
_VOLATILE_MESSAGE_COUNT = 4
# A request is linked through this many of its last turns. Earlier requests link the rest.
LINKED_TURN_COUNT = 16
# A shorter reply may occur in unrelated conversations.
_MIN_DISTINCTIVE_LENGTH = 40


class Turn(NamedTuple):
    """Adjacent assistant messages. The hashes ignore whatever the prefix check does."""

    message_index: int
    # The hash of the content before it, and of its own content. Both exclude thinking.
    prefix: int
    content: int
    # The hash of its first signature, or 0.
    signature: int
    # `signature`, or else `content` if that is unlikely to recur by chance, or else 0.
    identity: int


@dataclass(slots=True, eq=False)
class Record:
    # Its key in the `InteractionStore`.
    key: int
    path: Path
    # 0 unless the file is read by line.
    line: int
    timestamp: float | None
    conversation_id: int
    size: int = 0
    is_message: bool = False
    # The hash of `system` and `tools`, and of the content of all messages.
    root: int = 0
    prefix: int = 0
    packed_turns: bytes = b""
    # The hashes of the response's signatures and message id, and of the id that a thread continues.
    issued: tuple[int, ...] = ()
    previous_id: int = 0
    # The hash of the response's content, or 0.
    reply: int = 0
    has_distinctive_reply: bool = False
    # It may have had a reply, whose content or signatures are not in the log.
    lacks_reply: bool = False

    @property
    def turns(self) -> list[Turn]:
        return unpack_turns(self.packed_turns)

    def get_last_turns(self, count: int) -> list[Turn]:
        return unpack_turns(self.packed_turns[-count * len(Turn._fields) * array("q").itemsize :])

    @property
    def identities(self) -> array[int]:
        return array("q", self.packed_turns)[len(Turn._fields) - 1 :: len(Turn._fields)]


def unpack_turns(data: bytes) -> list[Turn]:
    return list(starmap(Turn, batched(array("q", data), len(Turn._fields), strict=True)))


class _MessageHashes(NamedTuple):
    is_assistant: bool
    blocks: tuple[int, ...]
    signatures: tuple[int, ...] = ()
    is_distinctive: bool = False


class _Checkpoint(NamedTuple):
    """The state of `hash_history` after `messages`, from which the next request of a long conversation resumes."""

    messages: list[bytes]
    prefix: int
    turns: array[int]
    is_in_turn: bool


class RecordBuilder:
    def __init__(self, cache: ConversationCache) -> None:
        self._cache, self.decoder = cache, RequestDecoder(ModelRegistry({}))
        self._messages: dict[int, _MessageHashes] = {}
        self._roots: dict[int, int] = {}
        self._checkpoint = _Checkpoint([], 0, array("q"), False)

    def decode_body(self, interaction: Interaction) -> SplitBody | None:
        """Return the body in the format of the Messages API, or None for other traffic. An invalid one is empty."""
        if isinstance(interaction.request_body, SplitBody) and decoding.is_direct_request(interaction):
            return interaction.request_body
        request = decoding.decode_message_request(interaction, self.decoder)
        if request is None:
            return None
        is_translated = request.original_body is not None or not isinstance(interaction.request_body, SplitBody)
        body = request.body if is_translated else interaction.request_body
        return (None if isinstance(body, ApiError) else split_body(body)) or SplitBody({})

    def build_record(self, interaction: Interaction, key: int, path: Path, line: int) -> Record:
        record = Record(key, path, line, interaction.timestamp, hash(interaction.conversation_id))
        if (body := self.decode_body(interaction)) is None:
            return record
        response = decoding.decode_response(interaction)
        if decoding.is_other_vendor(interaction, response):
            return record
        if len(self._messages) + len(self._roots) > _MAX_CACHED_HASHES:
            self._messages, self._roots = {}, {}
        record.is_message, record.root = True, self._hash_root(body.other_fields)
        record.size = sum(map(len, body.messages)) + sum(map(len, body.other_fields.values()))
        record.prefix, record.packed_turns = self.hash_history(body.messages)
        record.previous_id = _hash_previous_id(body.other_fields.get("thread"))
        # A saved conversation ends in a reply, and a prefilled reply is no turn of its own.
        ends_in_reply = bool(body.messages) and self._hash_message(body.messages[-1]).is_assistant
        record.lacks_reply = interaction.status in (0, 200) and not (record.previous_id or ends_in_reply)
        if message := response.message:
            reply = self._hash_message(encode_json({"role": "assistant", "content": message["content"]}))
            record.reply, record.issued = _extend_hash(0, reply.blocks), reply.signatures
            record.has_distinctive_reply = reply.is_distinctive
            if "thread" in body.fields:
                record.issued += (hash(str(message.get("id"))),)
            record.lacks_reply &= "" in get_signatures(message["content"]).values()
        return record

    def parse_message(self, raw: bytes) -> Message | None:
        try:
            return self._cache.parse_message(raw, 0)
        except ApiError, RecursionError:
            return None

    def load_turn(self, body: SplitBody, turn: Turn) -> list[JSON]:
        """Return the blocks of `turn` in `body`, up to the first invalid message."""
        content: list[JSON] = []
        for index in range(turn.message_index, len(body.messages)):
            message = self.parse_message(body.messages[index])
            if message is None or message.role != "assistant":
                break
            content += message.blocks
        return content

    def _hash_root(self, fields: dict[str, bytes]) -> int:
        system, tools = fields.get("system", b""), fields.get("tools", b"")
        if (key := hash((system, tools))) not in self._roots:
            try:
                root = digest_system_and_tools(
                    self._cache.parse_system(system), digest_tools(self._cache.parse_tools(tools))
                )
                self._roots[key] = hash((root.system_digest, root.tools_digest))
            except ApiError, RecursionError:
                return key
        return self._roots[key]

    def hash_history(self, messages: list[bytes]) -> tuple[int, bytes]:
        """Return the hash of `messages`, and the fields of each `Turn` as an array."""
        known_messages, prefix, turns, is_in_turn = self._checkpoint
        if messages[: len(known_messages)] != known_messages:
            known_messages, prefix, turns, is_in_turn = _Checkpoint([], 0, array("q"), False)
        turns, get_cached = turns[:], self._messages.get
        for index, raw in enumerate(messages[len(known_messages) :], len(known_messages)):
            if index == len(messages) - _VOLATILE_MESSAGE_COUNT:
                self._checkpoint = _Checkpoint(messages[:index], prefix, turns[:], is_in_turn)
            is_assistant, blocks, signatures, is_distinctive = get_cached(hash(raw)) or self._hash_message(raw)
            if is_assistant:
                if not is_in_turn:
                    turns.extend((index, prefix, 0, 0, 0))
                turns[-3] = _extend_hash(turns[-3], blocks)
                turns[-2] = turns[-2] or (signatures[0] if signatures else 0)
                turns[-1] = turns[-2] or (turns[-3] if is_distinctive else 0)
            is_in_turn = is_assistant
            for block in blocks:
                prefix = hash((prefix, block))
        return prefix, turns.tobytes()

    def _hash_message(self, raw: bytes) -> _MessageHashes:
        if cached := self._messages.get(hash(raw)):
            return cached
        try:
            digests = digest_message(self._cache.parse_message(raw, 0))
        except ApiError, RecursionError:
            return _MessageHashes(b'"assistant"' in raw, (hash(raw),))
        content = [block for block in digests.blocks if not block.is_thinking]
        signatures = [block.signature for _, block in digests.thinking]
        hashes = self._messages[hash(raw)] = _MessageHashes(
            digests.message.role == "assistant",
            tuple([hash(block.digest) for block in content]),
            tuple([hash(signature) for signature in signatures if not is_placeholder_signature(signature)]),
            any(block.kind != "text" or len(block.data["text"]) >= _MIN_DISTINCTIVE_LENGTH for block in content),
        )
        return hashes


def _extend_hash(value: int, blocks: Iterable[int]) -> int:
    for block in blocks:
        value = hash((value, block))
    return value


def _hash_previous_id(raw_thread: bytes | None) -> int:
    try:
        return hash(str(decode_json(raw_thread)["previous_message_id"])) if raw_thread else 0
    except ApiError, LookupError, TypeError, RecursionError:
        return 0


def iter_used_keys(record: Record) -> Iterator[int]:
    """Yield the hashes that an earlier response must have issued."""
    return filter(None, (record.previous_id, *record.identities[-LINKED_TURN_COUNT:]))
