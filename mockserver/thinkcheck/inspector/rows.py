"""The rows of a grid: one for each block of a conversation, tracked across requests."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Raw, Struct

from thinkcheck.binding.diff import align_blocks
from thinkcheck.binding.digests import Block
from thinkcheck.binding.prefix import IndexedBlock
from thinkcheck.common.secrets import SecretFilter
from thinkcheck.inspector.excerpts import format_excerpt, format_label
from thinkcheck.wire.codec import encode_json

SYSTEM_ROW, TOOLS_ROW = 0, 1
FIELD_NAMES = ("system", "tools")
# The number of removed blocks that are searched for the original of an edited block.
_MAX_LOOKAHEAD = 50


class Row(Struct):
    """A block as it first appeared, in request number `request` or in its reply."""

    role: str
    kind: str
    path: str
    label: str
    excerpt: str
    # The first row of its message.
    turn: int
    request: int
    is_issued: bool


class BlockRows(NamedTuple):
    """A sequence of blocks, and the row of each."""

    blocks: list[IndexedBlock]
    rows: list[int]


class RowTable:
    def __init__(self) -> None:
        # Each item is a `Row`, encoded once. A row's id is its index here.
        self.encoded: list[Raw | None] = [None, None]
        self.order = [SYSTEM_ROW, TOOLS_ROW]
        # For each row, all the rows of the message in which it first appeared.
        self.turns: list[list[int]] = [[SYSTEM_ROW], [TOOLS_ROW]]
        self.secret_filter = SecretFilter()
        self._rows_by_predecessor: dict[tuple[int, bytes], int] = {}

    def define_field_row(self, row: int, label: str, value: Any, request: int) -> None:
        """Define `SYSTEM_ROW` or `TOOLS_ROW`, unless it is already defined."""
        if self.encoded[row] is None:
            name = FIELD_NAMES[row]
            self.encoded[row] = Raw(
                encode_json(Row(name, name, name, label, format_excerpt(value), row, request, False))
            )

    def append_block(
        self, sequence: BlockRows, indexed: IndexedBlock, request: int, *, is_issued: bool = False, is_last: bool = True
    ) -> int:
        """Append a new block to `sequence`, and return its row, which is displayed last if `is_last`.

        A retry has the same block after the same row, so it reuses the row.
        """
        block, previous_row = indexed.block, sequence.rows[-1] if sequence.rows else TOOLS_ROW
        row = self._rows_by_predecessor.setdefault((previous_row, block.digest), len(self.encoded))
        if row == len(self.encoded):
            turn = self.turns[previous_row] if sequence.rows and sequence.blocks[-1].message == indexed.message else []
            turn.append(row)
            self.turns.append(turn)
            data = self.secret_filter.redact_value(block.data)
            label, excerpt = format_label(data), format_excerpt(data)
            definition = Row(block.role, block.kind, indexed.path, label, excerpt, turn[0], request, is_issued)
            self.encoded.append(Raw(encode_json(definition)))
            self.order.insert(len(self.order) if is_last else self.order.index(previous_row) + 1, row)
        sequence.blocks.append(indexed)
        sequence.rows.append(row)
        return row


@dataclass(slots=True)
class RowMatch:
    """The correspondence between the blocks of an earlier request and those of a later one."""

    # The row of each later block, or None for a new block.
    rows: list[int | None]
    # The earlier blocks, by row.
    edited: dict[int, Block] = field(default_factory=dict)
    removed: dict[int, IndexedBlock] = field(default_factory=dict)
    moved: set[int] = field(default_factory=set)


def match_rows(old: BlockRows, new: list[IndexedBlock], omitted_thinking: dict[int, IndexedBlock]) -> RowMatch:
    """Find the row of each block in `new`, among `old` and the `omitted_thinking` of earlier requests."""
    if not new:
        return RowMatch([], removed=dict(zip(old.rows, old.blocks, strict=True)))
    match = RowMatch([])
    # The indexes in `old` and in `new` of each region that differs.
    spans: list[tuple[range, range]] = []
    old_end = 0
    for change in align_blocks(old.blocks, new, new[-1]):
        old_start = old_end + change.position - len(match.rows)
        match.rows += [*old.rows[old_end:old_start], *[None] * len(change.new)]
        old_end = old_start + len(change.old)
        spans.append((range(old_start, old_end), range(change.position, len(match.rows))))
    match.rows += old.rows[old_end:]
    match.removed = {old.rows[index]: old.blocks[index] for old_span, _ in spans for index in old_span}
    rows_by_digest = defaultdict(list)
    for row, indexed in reversed((match.removed | omitted_thinking).items()):
        rows_by_digest[indexed.block.digest].append(row)
    for index in (index for _, new_span in spans for index in new_span):
        if rows := rows_by_digest.get(new[index].block.digest):
            row = match.rows[index] = rows.pop()
            if match.removed.pop(row, None):
                match.moved.add(row)
    for old_span, new_span in spans:
        _pair_edits(match, [old.rows[index] for index in old_span if old.rows[index] in match.removed], new, new_span)
    return match


def _pair_edits(match: RowMatch, removed_rows: list[int], new: list[IndexedBlock], span: range) -> None:
    """Pair each unmatched block of `new` in `span` with the next of `removed_rows` that has its role and type."""
    start = 0
    for index in (index for index in span if match.rows[index] is None):
        block = new[index].block
        for row_index, row in enumerate(removed_rows[start : start + _MAX_LOOKAHEAD], start):
            original = match.removed[row].block
            if (original.role, original.kind) == (block.role, block.kind):
                match.rows[index], start = row, row_index + 1
                del match.removed[row]
                # The API ignores text that a client puts into an empty thinking block (B36).
                if original.kind != "thinking" or original.signature != block.signature or original.data["thinking"]:
                    match.edited[row] = original
                break
