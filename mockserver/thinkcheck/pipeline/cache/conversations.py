"""The parsed parts of recent requests, and the state after each of their messages."""

from collections.abc import Hashable
from itertools import count

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from thinkcheck.binding import digests
from thinkcheck.binding.digests import Block, MessageDigests, ToolsDigests
from thinkcheck.binding.prefix import PrefixState
from thinkcheck.common.text import count_common_prefix
from thinkcheck.pipeline.cache.bodies import BodyCache, RawMessages
from thinkcheck.pipeline.cache.generations import ENTRY_BYTES, GenerationCache
from thinkcheck.wire import schema
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.message import Message, parse_message
from thinkcheck.wire.message_order import ValidationState
from thinkcheck.wire.system_and_tools import System, Tools, parse_system, parse_tools

DEFAULT_BUDGET = 16 << 20
# Estimates of the memory that a parsed part needs per byte of JSON, and that a state needs.
_PARSED_BYTES_PER_BYTE, _STATE_BYTES = 2, 600


class ConversationState(msgspec.Struct, frozen=True, eq=False):
    """Facts about the first messages of a request. Each layer defines its own part, with one transition."""

    validation: ValidationState
    prefix: PrefixState

    def append_message(self, message: MessageDigests) -> ConversationState:
        return ConversationState(self.validation.append_message(message.message), self.prefix.append_message(message))


class _ParsedMessages(list[Message]):
    """The messages of a cached body. `states` has the root state, and then the state after each of the first ones."""

    __slots__ = ("states",)
    states: list[ConversationState]


type _ParsedParts = tuple[System, Tools, _ParsedMessages]


class ConversationCache:
    """Implements `PartParser`. With a `budget` of 0 it caches nothing. The caller serializes access."""

    def __init__(self, budget: int = DEFAULT_BUDGET) -> None:
        # The estimated memory of everything that was ever built, from which a caller derives the new part of a request.
        self.built_byte_count = 0
        self._bodies: BodyCache[_ParsedParts] = BodyCache(budget * 2)
        self._messages: GenerationCache[bytes, Message] = GenerationCache(budget)
        self._digests: GenerationCache[Message, MessageDigests] = GenerationCache(budget)
        self._states: GenerationCache[tuple[ConversationState, Message], ConversationState] = GenerationCache(budget)
        self._systems: GenerationCache[bytes, System] = GenerationCache(budget // 4)
        self._tools: GenerationCache[bytes, Tools] = GenerationCache(budget // 4)
        self._tool_digests: GenerationCache[Tools, ToolsDigests] = GenerationCache(budget // 4)
        self._roots: GenerationCache[Hashable, ConversationState] = GenerationCache(budget // 2)
        self._issued_thinking: GenerationCache[str, Block] = GenerationCache(budget // 16)
        # The latest list of messages that was not parsed from a cached body, and its states.
        self._resolved_messages: list[Message] = []
        self._resolved_states: list[ConversationState] = []

    def decode_body(self, data: bytes) -> schema.Body:
        return self._bodies.decode_body(data)

    def parse_parts(self, body: schema.Body) -> tuple[System, Tools, list[Message]]:
        raw_messages = body.messages
        if isinstance(raw_messages, RawMessages):
            return self._parse_cacheable_body(body, raw_messages)
        system, tools = self.parse_system(bytes(body.system)), self.parse_tools(bytes(body.tools))
        return system, tools, [self.parse_message(bytes(raw), index) for index, raw in enumerate(raw_messages)]

    def _parse_cacheable_body(self, body: schema.Body, raw_messages: RawMessages[_ParsedParts]) -> _ParsedParts:
        """Parse only what `body` does not share with a cached body, and cache it."""
        shared = raw_messages.shared
        if shared and shared.has_same_fields:
            system, tools, _ = shared.cached.value
        else:
            system, tools = self.parse_system(bytes(body.system)), self.parse_tools(bytes(body.tools))
        earlier, shared_count = (shared.cached.value[2], shared.count) if shared else (None, 0)
        messages = _ParsedMessages(earlier or ())
        messages.states = earlier.states[: shared_count + 1] if earlier else []
        # Copies, since a raw message keeps its whole body in memory, and later bodies inherit it.
        new_messages = list(map(bytes, raw_messages[shared_count:]))
        raw_messages[shared_count:] = map(Raw, new_messages)
        messages[shared_count:] = map(self.parse_message, new_messages, count(shared_count))
        self._bodies.add_body(body, raw_messages, (system, tools, messages))
        return system, tools, messages

    def parse_system(self, raw: bytes) -> System:
        return self._systems.get(raw, len(raw)) or self._systems.put(raw, parse_system(raw), self._count_new_bytes(raw))

    def parse_tools(self, raw: bytes) -> Tools:
        return self._tools.get(raw, len(raw)) or self._tools.put(raw, parse_tools(raw), self._count_new_bytes(raw))

    def parse_message(self, raw: bytes, index: int) -> Message:
        cache = self._messages
        return cache.get(raw, len(raw)) or cache.put(raw, parse_message(raw, index), self._count_new_bytes(raw))

    def _count_new_bytes(self, raw: bytes) -> int:
        self.built_byte_count += _PARSED_BYTES_PER_BYTE * (len(raw) + ENTRY_BYTES)
        return len(raw)

    def get_state(self, system: System, tools: Tools, messages: list[Message]) -> ConversationState:
        """Return the state after `messages`. One that follows the known states is looked up, or else computed."""
        root = self._get_root_state(system, tools)
        if isinstance(messages, _ParsedMessages):
            states = messages.states
        else:  # A resolver built the list, most likely by extending its previous one.
            states = self._resolved_states
            del states[count_common_prefix(self._resolved_messages, messages) + 1 :]
            self._resolved_messages = messages[:]
        if not states or states[0] is not root:
            states[:] = [root]
        state, get_recent = states[-1], self._states.recent.get
        for message in messages[len(states) - 1 :]:
            state = get_recent((state, message)) or self._get_next_state(state, message)
            states.append(state)
        return state

    def _get_next_state(self, state: ConversationState, message: Message) -> ConversationState:
        key, size = (state, message), message.size
        if cached := self._states.get(key, size):
            return cached
        digested = self._digests.get(message, size) or self._digests.put(
            message, digests.digest_message(message, get_thinking=self._get_thinking), size
        )
        self.built_byte_count += _STATE_BYTES
        return self._states.put(key, state.append_message(digested), size)

    def add_issued_thinking(self, blocks: list[Block]) -> None:
        """Cache the thinking among the `blocks` of a reply, which the client is about to resend."""
        for block in blocks:
            if block.is_thinking:
                self._issued_thinking.put(block.signature, block, len(block.data.get("thinking", "")))

    def _get_thinking(self, index: int, data: JSON, follows_blank: bool) -> Block:
        """Return what `digest_thinking` would, without verifying or digesting a block that is resent as issued."""
        issued = self._issued_thinking.get(digests.get_signature(data), len(data.get("thinking", "")))
        if issued and issued.data == data:
            return replace(issued, index=index, data=data, follows_blank=follows_blank)
        return digests.digest_thinking(index, data, follows_blank)

    def _get_root_state(self, system: System, tools: Tools) -> ConversationState:
        """Requests whose `system` and `tools` differ only in what the API ignores share a root."""
        size = system.size + tools.size
        if cached := self._roots.get((system, tools), size):
            return cached
        cache = self._tool_digests
        tools_digests = cache.get(tools, tools.size) or cache.put(tools, digests.digest_tools(tools), tools.size)
        root = digests.digest_system_and_tools(system, tools_digests)
        key = (root.system_digest, root.tools_digest, *root.deferred_tools.items())
        state = self._roots.get(key, 0) or ConversationState(ValidationState(), PrefixState(root))
        return self._roots.put((system, tools), self._roots.put(key, state, 0), size)
