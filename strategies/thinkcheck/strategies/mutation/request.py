"""An editable request that tracks the origin of each block, and the operators that edit it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from thinkcheck.strategies.conversation import Conversation, get_blocks, is_thinking, omit_keys, set_mismatch_behavior
from thinkcheck.wire import betas
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.message import is_blank
from thinkcheck.wire.schema import Behavior

# The message index and block index in the unmodified conversation.
type Origin = tuple[int, int]


@dataclass(eq=False)
class MutableBlock:
    data: JSON
    # None if the block is new, or no longer equivalent to the original.
    origin: Origin | None = None
    # A substring of the 400 error that this block causes by itself.
    expected_error: str = ""

    @staticmethod
    def from_text(text: str) -> MutableBlock:
        return MutableBlock({"type": "text", "text": text})

    @property
    def type(self) -> str:
        return str(self.data["type"])

    @property
    def is_thinking(self) -> bool:
        return is_thinking(self.data)

    @property
    def is_ignored(self) -> bool:
        """Whether the prefix check skips this block."""
        return is_blank(self.data) or self.type == "fallback"

    def change_fields(self, **fields: object) -> None:
        """Set `fields`, and mark the block as no longer equivalent to the original."""
        self.data, self.origin = self.data | fields, None


@dataclass(eq=False)
class MutableMessage:
    role: str
    blocks: list[MutableBlock]
    fields: JSON = field(default_factory=dict)
    # Whether to encode a single plain text block as a string.
    prefers_string: bool = False

    @property
    def has_thinking(self) -> bool:
        return any(block.is_thinking for block in self.blocks)

    def replace_block(self, block: MutableBlock, *replacements: MutableBlock) -> None:
        index = self.blocks.index(block)
        self.blocks[index : index + 1] = replacements

    def build_json(self) -> JSON:
        blocks = [block.data for block in self.blocks]
        is_string = self.prefers_string and len(blocks) == 1 and blocks[0].keys() == {"type", "text"}
        return {"role": self.role, "content": blocks[0]["text"] if is_string else blocks, **self.fields}


class BlockLocation(NamedTuple):
    path: str
    message: MutableMessage
    block: MutableBlock


class MutableRequest:
    """A copy of the request of `conversation`, with `behavior` as its `prefix_mismatch_behavior`."""

    def __init__(self, conversation: Conversation, behavior: Behavior | None = None) -> None:
        self.fields, self.betas = conversation.request, list(conversation.betas)
        self.messages = [
            MutableMessage(
                message["role"],
                [MutableBlock(block, (i, j)) for j, block in enumerate(get_blocks(message["content"]))],
                omit_keys(message, "role", "content"),
                isinstance(message["content"], str),
            )
            for i, message in enumerate(self.fields.pop("messages"))
        ]
        if behavior:
            set_mismatch_behavior(self.fields, behavior)
            self.betas = list(dict.fromkeys([*self.betas, betas.BINDING_CONTROLS]))
        self.has_changed_system_or_tools = False
        # A substring of the 400 error that a top-level field causes.
        self.expected_error = ""

    def find_blocks(self, *types: str, role: str | None = None) -> list[BlockLocation]:
        """Return the blocks that have one of `types` and `role`. An omitted argument matches every block."""
        return [
            BlockLocation(f"messages.{i}.content.{j}", message, block)
            for i, message in enumerate(self.messages)
            for j, block in enumerate(message.blocks)
            if (not types or block.type in types) and role in (None, message.role)
        ]

    def find_thinking(self) -> list[BlockLocation]:
        return [location for location in self.find_blocks() if location.block.is_thinking]

    def find_running_results(self) -> list[BlockLocation]:
        return [item for item in self.find_blocks("tool_result") if item.block.data.get("status") == "running"]

    def find_messages(self, role: str) -> list[tuple[str, MutableMessage]]:
        return [(f"messages.{index}", message) for index, message in enumerate(self.messages) if message.role == role]

    def iterate_prefixes(self) -> Iterator[tuple[BlockLocation, list[MutableBlock]]]:
        """Yield each thinking block with the non-thinking blocks that it is bound to."""
        prefix: list[MutableBlock] = []
        for location in self.find_blocks():
            if location.block.is_thinking:
                yield location, list(prefix)
            elif location.block.type == "compaction":
                prefix = [location.block]
            elif not location.block.is_ignored:
                prefix.append(location.block)

    def find_bound_blocks(self, *types: str, role: str | None = None) -> list[BlockLocation]:
        """Like `find_blocks`, but only in the prefix of the last thinking block."""
        prefixes = [[], *(prefix for _, prefix in self.iterate_prefixes())]
        return [location for location in self.find_blocks(*types, role=role) if location.block in prefixes[-1]]

    def find_checked_reply_blocks(self, *types: str) -> list[BlockLocation]:
        """Return the assistant blocks whose modification is reported: bound ones, and a last reply with thinking."""
        bound = self.find_bound_blocks()
        last_reply = [message for _, message in self.find_messages("assistant")[-1:] if message.has_thinking]
        return [
            location
            for location in self.find_blocks(*types, role="assistant")
            if not location.block.is_ignored and (location in bound or location.message in last_reply)
        ]

    def remove_blocks(self, *blocks: MutableBlock) -> None:
        for message in self.messages:
            message.blocks = [block for block in message.blocks if block not in blocks]
        # The API rejects an empty user message before it checks any prefix.
        self.messages[:] = [message for message in self.messages if message.blocks or message.role != "user"]


class Edit(NamedTuple):
    """One possible application of a mutation. The request is unchanged until `apply` is called."""

    path: str
    apply: Callable[[], object]

    @staticmethod
    def from_rewrite(targets: list[BlockLocation], rewrite: Callable[[JSON], JSON], error: str = "") -> Iterator[Edit]:
        """Yield an edit for each of `targets` that rewrites the block, keeps its origin, and causes `error`."""

        def rewrite_block(block: MutableBlock) -> None:
            block.data, block.expected_error = rewrite(block.data), error or block.expected_error

        return (Edit(path, partial(rewrite_block, block)) for path, _, block in targets)


class MutationOperator(NamedTuple):
    name: str
    # The causes that the report may give; some defects are indistinguishable. An equivalent mutation has none.
    causes: tuple[str, ...]
    generate_edits: Callable[[MutableRequest], Iterator[Edit]]


def define_mutation(name: str, *causes: str) -> Callable[[Callable[..., Iterator[Edit]]], MutationOperator]:
    """Return a decorator for a function that yields every possible edit of the mutation `name` in a request."""
    return partial(MutationOperator, name, causes)
