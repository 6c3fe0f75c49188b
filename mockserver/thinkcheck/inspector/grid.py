"""A conversation as a grid: a row for each block, a column for each request, and a state in each cell.

A request is compared with the one whose reply it continues, so a retry or a fork shows no change. Columns are
only appended, and the cost of each is about proportional to its new content.
"""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Struct

from thinkcheck.binding.canonical import canonicalize_block, canonicalize_system, canonicalize_tool
from thinkcheck.binding.check import PREFIX_MISMATCH
from thinkcheck.binding.history import Snapshot
from thinkcheck.binding.prefix import IndexedBlock, PrefixState
from thinkcheck.common.secrets import SecretFilter
from thinkcheck.common.text import truncate_text
from thinkcheck.findings.records import CacheUsage
from thinkcheck.inspector.excerpts import FieldChange, diff_fields, format_label
from thinkcheck.inspector.rows import FIELD_NAMES, SYSTEM_ROW, TOOLS_ROW, BlockRows, RowMatch, RowTable, match_rows
from thinkcheck.pipeline.journal import JournalRecord

# The state of a cell. states.js uses the same letters.
ABSENT, KEPT, NEW, ISSUED, UNCHECKED = b"_kniu"
EDITED, MOVED, INSERTED, REMOVED = b"emar"
STALE, DROPPED, LOST = b"sdl"

_REPEATED_LETTER = re.compile(r"(.)\1{3,}")
_MAX_CHANGES_PER_COLUMN = 12


class CellChange(Struct, omit_defaults=True):
    path: str
    fields: list[FieldChange] = []
    omitted_field_count: int = 0
    # The rows of the block's turn, in their previous and current order.
    before: list[int] = []
    after: list[int] = []


class CacheResult(Struct):
    """A `CacheUsage`, with the paths of the request as it was sent."""

    read_tokens: int
    write_tokens: int
    uncached_tokens: int
    hit_path: str | None
    miss: dict[str, Any] | None


class Column(Struct):
    request: int
    status: int | None
    model: str | None
    streamed: bool
    time: float
    # The number of thinking blocks in the request; None if it could not be read.
    thinking_count: int | None
    cache: CacheResult | None
    # The state of each row, by id, run-length encoded: a letter may be followed by a count.
    cells: str = ""
    changes: dict[int, CellChange] = {}
    # The request number and row of the first change that affects this request.
    first_change: tuple[int, int] | None = None
    # The API drops thinking that this model or account cannot read.
    has_unreadable_thinking: bool = False


class _Baseline(NamedTuple):
    """A request and its reply, which the next request is expected to repeat."""

    snapshot: Snapshot
    sequence: BlockRows
    # By row, the thinking that is missing from turns that are still present, and which of it counts as lost.
    omitted_thinking: dict[int, IndexedBlock]
    lost_rows: set[int]
    first_change: tuple[int, int] | None = None


class Grid:
    def __init__(self) -> None:
        self.table = RowTable()
        self.columns: list[Column] = []
        self._baselines_by_reply: dict[bytes, _Baseline] = {}

    def add_column(self, record: JournalRecord) -> None:
        exchange, self.table.secret_filter = record.exchange, record.secret_filter
        model = record.model and truncate_text(record.model)
        thinking_count = record.snapshot.state.thinking_count if record.snapshot else None
        cache = exchange.cache and _build_cache_result(exchange.cache, exchange.map_paths or str)
        column = Column(exchange.number, record.status, model, exchange.streamed, record.time, thinking_count, cache)
        self.columns.append(column)
        if record.snapshot and exchange.known_conversation:
            builder = _ColumnBuilder(self.table, record, record.snapshot, self._get_baseline(record), column)
            next_baseline = builder.fill_column()
            if exchange.reply:
                self._baselines_by_reply[exchange.reply.id] = next_baseline

    def _get_baseline(self, record: JournalRecord) -> _Baseline | None:
        """Return the baseline for the reply that `record` continues, or None if it starts the conversation."""
        parent = record.exchange.parent_reply
        if parent is None:
            return None
        if parent.id not in self._baselines_by_reply:  # Its request was evicted from the journal.
            reply_index, sequence = len(parent.snapshot.messages), BlockRows([], [])
            for indexed in [
                *parent.snapshot.iter_blocks(),
                *(IndexedBlock(reply_index, block) for block in parent.blocks),
            ]:
                self.table.append_block(sequence, indexed, 0)
            self._baselines_by_reply[parent.id] = _Baseline(parent.snapshot, sequence, {}, set())
        return self._baselines_by_reply[parent.id]


class _ColumnBuilder:
    """Fills `column` by comparing the request of `record` with `baseline`, and adds its new blocks to `table`."""

    def __init__(
        self, table: RowTable, record: JournalRecord, snapshot: Snapshot, baseline: _Baseline | None, column: Column
    ) -> None:
        self._table, self._record, self._snapshot, self._column = table, record, snapshot, column
        self._is_first_request = baseline is None
        self._baseline = baseline or _Baseline(
            replace(snapshot, state=PrefixState(snapshot.root)), BlockRows([], []), {}, set()
        )
        self._states: dict[int, int] = {}

    def fill_column(self) -> _Baseline:
        """Set the column's cells and changes, and return the baseline for the next request."""
        column = self._column
        self._compare_system_and_tools()
        sequence, match = self._compare_messages()
        omitted_thinking, lost_rows = self._mark_missing_blocks(match)
        self._describe_changes(sequence, match)
        first_change = column.first_change or self._baseline.first_change
        if self._mark_mismatches(sequence) or lost_rows:
            column.first_change = first_change
        reply = self._record.exchange.reply
        for block in reply.blocks if reply else ():
            indexed = IndexedBlock(self._snapshot.state.message_count, block)
            self._states[self._table.append_block(sequence, indexed, column.request, is_issued=True)] = ISSUED
        cells = bytearray([ABSENT]) * len(self._table.encoded)
        for row, state in self._states.items():
            cells[row] = state
        column.cells = _REPEATED_LETTER.sub(lambda run: f"{run[1]}{len(run[0])}", cells.decode())
        return _Baseline(self._snapshot, sequence, omitted_thinking, lost_rows, first_change)

    def _compare_system_and_tools(self) -> None:
        old, new, secret_filter = self._baseline.snapshot, self._snapshot, self._record.secret_filter
        for row, is_present, is_changed in (
            (SYSTEM_ROW, new.system.blocks, old.root.system_digest != new.root.system_digest),
            (TOOLS_ROW, new.tools.definitions, old.root.tools_digest != new.root.tools_digest),
        ):
            if not (is_present or is_changed):
                continue
            self._states[row] = EDITED if is_changed else NEW if self._is_first_request else KEPT
            if is_changed or self._table.encoded[row] is None:
                old_label, old_value = _get_field(row, old, secret_filter)
                new_label, new_value = _get_field(row, new, secret_filter)
                self._table.define_field_row(row, old_label or new_label, old_value or new_value, self._column.request)
                if is_changed:
                    self._add_change(row, CellChange(FIELD_NAMES[row], *diff_fields(old_value, new_value)))

    def _compare_messages(self) -> tuple[BlockRows, RowMatch]:
        """Set the state of each block in the request. Return the blocks with their rows, and the match."""
        old, messages, old_messages = self._baseline.sequence, self._snapshot.messages, self._baseline.snapshot.messages
        common_count = len(old_messages)
        if messages[:common_count] != old_messages:
            pairs = enumerate(zip(messages, old_messages, strict=False))
            common_count = next((index for index, pair in pairs if pair[0] is not pair[1]), len(messages))
        start = bisect_left(old.blocks, common_count, key=lambda indexed: indexed.message)
        new_blocks = list(self._snapshot.iter_blocks(common_count))
        match = match_rows(BlockRows(old.blocks[start:], old.rows[start:]), new_blocks, self._baseline.omitted_thinking)
        sequence = BlockRows(old.blocks[:start], old.rows[:start])
        self._states |= dict.fromkeys(sequence.rows, KEPT)
        block_rows = list(zip(new_blocks, match.rows, strict=True))
        last_matched_message = max((indexed.message for indexed, row in block_rows if row is not None), default=-1)
        for indexed, row in block_rows:
            if row is None:
                is_last = indexed.message > last_matched_message
                row = self._table.append_block(sequence, indexed, self._column.request, is_last=is_last)
                # After the first request, thinking that the mock did not issue is always an insertion.
                is_appended = is_last and (self._is_first_request or not indexed.block.is_thinking)
                self._states[row] = NEW if is_appended else INSERTED
            else:
                sequence.blocks.append(indexed)
                sequence.rows.append(row)
                self._states[row] = EDITED if row in match.edited else MOVED if row in match.moved else KEPT
        return sequence, match

    def _mark_missing_blocks(self, match: RowMatch) -> tuple[dict[int, IndexedBlock], set[int]]:
        """Mark blocks as removed or lost. Return the next baseline's `omitted_thinking` and `lost_rows`."""
        states, observations = self._states, self._record.exchange.observations
        losses = [observation for observation in observations if observation.kind == "lost"]
        reply_ids = {reply.id for loss in losses for reply in loss.affected_replies}
        # A rejection lists no affected replies. If nothing was edited, the omitted thinking caused it.
        is_rejected = any(observation.kind == "rejected" for observation in observations)
        is_all_lost = is_rejected and EDITED not in states.values()
        omitted_thinking, lost_rows = {}, set()
        for row, indexed in (self._baseline.omitted_thinking | match.removed).items():
            if indexed.block.is_thinking and row not in states and not states.keys().isdisjoint(self._table.turns[row]):
                omitted_thinking[row], payload = indexed, indexed.block.payload
                if is_all_lost or row in self._baseline.lost_rows or (payload and payload.reply in reply_ids):
                    lost_rows.add(row)
        states |= dict.fromkeys([*match.removed, *omitted_thinking], REMOVED) | dict.fromkeys(lost_rows, LOST)
        return omitted_thinking, lost_rows

    def _describe_changes(self, sequence: BlockRows, match: RowMatch) -> None:
        """Add a field diff for each edited block, and the order of its turn for any other changed block."""
        changed_rows = {*match.edited, *match.moved, *match.removed}
        if INSERTED in self._states.values():
            changed_rows |= {row for row, state in self._states.items() if state == INSERTED}
        if not changed_rows:
            return
        old, new = (dict(zip(rows, blocks, strict=True)) for blocks, rows in (self._baseline.sequence, sequence))
        for row in islice(filter(changed_rows.__contains__, self._table.order), _MAX_CHANGES_PER_COLUMN):
            change = CellChange((new.get(row) or old[row]).path)
            if row in match.edited:
                blocks = (match.edited[row], new[row].block)
                values = [block.data if block.is_thinking else canonicalize_block(block.data) for block in blocks]
                values = self._record.secret_filter.redact_value(values)
                change.fields, change.omitted_field_count = diff_fields(*values)
            elif len(turn := set(self._table.turns[row])) > 1:
                change.before, change.after = (list(filter(turn.__contains__, rows)) for rows in (old, new))
            self._add_change(row, change)

    def _add_change(self, row: int, change: CellChange) -> None:
        change.path = (self._record.exchange.map_paths or str)(change.path)
        self._column.changes[row] = change
        self._column.first_change = self._column.first_change or (self._column.request, row)

    def _mark_mismatches(self, sequence: BlockRows) -> bool:
        """Mark thinking as stale, dropped or unchecked. Return True if a block has a prefix mismatch."""
        mismatches, states = self._record.mismatches, self._states
        if mismatches is not None and not mismatches:
            return False
        by_index = {(mismatch.ref.message, mismatch.ref.block.index): mismatch for mismatch in mismatches or ()}
        is_rejected = False
        for (message_index, block), row in zip(*sequence, strict=True):
            if not block.is_thinking:
                continue
            if mismatch := by_index.get((message_index, block.index)):
                states[row] = DROPPED if mismatch.action == "dropped" else STALE
                is_rejected = mismatch.action == "refused"
            elif is_rejected:  # The check stops at the first rejection, but the same change precedes this block.
                states[row] = STALE
            elif mismatches is None and states[row] in (KEPT, NEW):
                states[row] = UNCHECKED
        reasons = {mismatch.reason for mismatch in by_index.values()}
        self._column.has_unreadable_thinking = bool(reasons - {PREFIX_MISMATCH})
        return PREFIX_MISMATCH in reasons


def _build_cache_result(usage: CacheUsage, map_paths: Callable[[str], str]) -> CacheResult:
    miss = usage.miss._replace(path=map_paths(usage.miss.path))._asdict() if usage.miss else None
    hit_path = usage.hit_path and map_paths(usage.hit_path)
    return CacheResult(usage.read_tokens, usage.write_tokens, usage.uncached_tokens, hit_path, miss)


def _get_field(row: int, snapshot: Snapshot, secret_filter: SecretFilter) -> tuple[str, Any]:
    """Return the label and the redacted canonical value of `SYSTEM_ROW` or `TOOLS_ROW`."""
    if row == TOOLS_ROW:
        tools = {name: canonicalize_tool(tool) for name, tool in snapshot.tools.by_name.items()}
        tools = secret_filter.redact_value(tools)
        return truncate_text(", ".join(tools)), tools
    blocks = secret_filter.redact_value(canonicalize_system(snapshot.system))
    return format_label(blocks[0]) if blocks else "", blocks
