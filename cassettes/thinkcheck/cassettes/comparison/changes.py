"""Align two histories directly. The pipeline lists only the first changes, and none after the last thinking."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import batched

from thinkcheck.binding.canonical import canonicalize_tool
from thinkcheck.binding.diff import ContentChange, align_blocks, get_content_blocks
from thinkcheck.binding.digests import Block
from thinkcheck.binding.history import Snapshot
from thinkcheck.binding.prefix import IndexedBlock
from thinkcheck.findings.diagnosis import prefix
from thinkcheck.findings.records import Evidence

# `classify_changes` ignores more changes than this, and more blocks in one change.
_BATCH_SIZE = 20
_END_BLOCK = Block("user", "text", 0, {}, b"")


def iter_root_changes(previous: Snapshot, current: Snapshot) -> Iterator[Evidence]:
    """Yield the changes to `system` and `tools`, with values also for a tool that was added or removed."""
    old_tools, new_tools = previous.tools.by_name, current.tools.by_name
    added = {f"tools.{index}": tool for index, (name, tool) in enumerate(new_tools.items()) if name not in old_tools}
    for evidence in prefix.describe_system_and_tools_changes(previous, current):
        if evidence.path in added:
            evidence = evidence._replace(values=(None, canonicalize_tool(added[evidence.path])))
        elif evidence.path == "tools":
            removed = [canonicalize_tool(tool) for name, tool in old_tools.items() if name not in new_tools]
            evidence = evidence._replace(values=(removed[0] if len(removed) == 1 else removed, None))
        yield evidence


def iter_content_changes(
    previous: Snapshot, current: Snapshot, end_index: int | None
) -> Iterator[tuple[ContentChange, Evidence]]:
    """Yield the changes to the content of `previous`. From the message `end_index` on, `current` only appends."""
    if end_index is not None:
        states = (state.parent for state, _ in current.state.iter_ancestors(end_index))
        current = replace(current, state=list(states)[-1] or current.state)
    old, new = get_content_blocks(previous), get_content_blocks(current)
    changes = align_blocks(old, new, IndexedBlock(current.state.message_count, _END_BLOCK))
    if changes and changes[-1].position + len(changes[-1].new) == len(new):
        changes[-1:] = _remove_appended_blocks(changes[-1])
    parts = [part for change in changes for part in _split_change(change)]
    for batch in batched(parts, _BATCH_SIZE, strict=False):
        for change, evidence in prefix.classify_changes(list(batch)):
            blocks = [block for _, block in change.old], [block for _, block in change.new]
            yield change, evidence if evidence.values or evidence.blocks else evidence._replace(blocks=blocks)


def _remove_appended_blocks(change: ContentChange) -> list[ContentChange]:
    """Return `change`, which extends to the end of the request, without the blocks that only follow the old ones."""
    if not change.old:
        return []
    new = change.new[: len(change.old)]
    is_edit = [(block.role, block.kind) for _, block in change.old] == [(block.role, block.kind) for _, block in new]
    return [change._replace(kind="edited", new=new) if is_edit else change]


def _split_change(change: ContentChange) -> list[ContentChange]:
    if change.kind != "edited" or len(change.old) <= _BATCH_SIZE:
        return [change]
    pairs = enumerate(zip(change.old, change.new, strict=True), change.position)
    return [ContentChange("edited", [old], [new], new, position) for position, (old, new) in pairs]
