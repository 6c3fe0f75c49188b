"""Classify changes to the prefix: `system`, `tools`, the content other than thinking, and external content."""

from collections.abc import Iterator
from typing import Any

from thinkcheck.binding.canonical import canonicalize_block, canonicalize_system, canonicalize_tool
from thinkcheck.binding.diff import ContentChange, align_blocks, get_content_blocks
from thinkcheck.binding.digests import DIGEST_SIZE, Block
from thinkcheck.binding.external_content import Listings
from thinkcheck.binding.history import History, Snapshot
from thinkcheck.binding.prefix import IndexedBlock, ThinkingBlockRef
from thinkcheck.common.text import format_count, format_value
from thinkcheck.findings import causes
from thinkcheck.findings.causes import Cause
from thinkcheck.findings.diagnosis.fixes import Fix, is_redaction, with_fix
from thinkcheck.findings.records import Evidence, IssuedReply
from thinkcheck.wire.codec import encode_json, encode_sorted_json
from thinkcheck.wire.models import checks_prefix

_MEDIA_TYPES = ("image", "document")
_MAX_REPORTED = 20
_MIN_SENTENCE_WORDS = 3


def describe_system_and_tools_changes(previous: Snapshot, current: Snapshot) -> list[Evidence]:
    changes = []
    if previous.root.system_digest != current.root.system_digest:
        changes.append(describe_system_change(previous, current))
    if previous.root.tools_digest != current.root.tools_digest:
        changes += describe_tool_changes(previous, current)
    return changes


def describe_system_change(previous: Snapshot, current: Snapshot) -> Evidence:
    """Return how `system` changed from `previous` to `current`, with the fix for that kind of change."""
    old_blocks, new_blocks = canonicalize_system(previous.system), canonicalize_system(current.system)
    old_text, new_text = ("\n".join(block["text"] for block in blocks) for blocks in (old_blocks, new_blocks))
    current_digests = {block.digest for _, block in current.iter_blocks()}
    for _, block in previous.iter_blocks():
        if block.role == "system" and block.kind == "text" and block.digest not in current_digests:
            text = block.data["text"].strip()
            if new_text.count(text) > old_text.count(text):
                summary = f"the system message {format_value(text)} was moved into `system`"
                return Evidence(causes.SYSTEM_MESSAGE_HOISTED, "system", summary)
    if old_text == new_text:
        return Evidence(causes.SYSTEM_CHANGED, "system", "the blocks of `system` changed", (old_blocks, new_blocks))
    cause = causes.SYSTEM_CHANGED
    if is_redaction(old_text, new_text):
        cause = with_fix(cause, Fix.REDACTED_SECRET)
    elif _is_unrelated_text(old_text, new_text):
        cause = with_fix(cause, Fix.POSSIBLE_AUXILIARY_REQUEST)
    return Evidence(cause, "system", "`system` changed", (old_text, new_text))


def _is_unrelated_text(previous: str, current: str) -> bool:
    """Return True if both are sentences, and they share under a third of the shorter one's words."""
    previous_words, current_words = set(previous.lower().split()), set(current.lower().split())
    min_count = min(len(previous_words), len(current_words))
    return min_count >= _MIN_SENTENCE_WORDS and len(previous_words & current_words) * 3 < min_count


def describe_tool_changes(previous: Snapshot, current: Snapshot) -> list[Evidence]:
    """Return the changes to the tools in the prefix: those that are not deferred, or that `current` refers to."""
    old_tools, new_tools = previous.tools.by_name, current.tools.by_name
    referenced_names = current.state.prefix.referenced_tool_names
    old_names, new_names = (
        {name for name, tool in tools.items() if not tool.get("defer_loading") or name in referenced_names}
        for tools in (old_tools, new_tools)
    )
    changes = []
    locations: tuple[str, ...]
    for index, (name, tool) in enumerate(new_tools.items()):
        path, locations = f"tools.{index}", (f"tools: {name}",)
        if name in old_tools and (name in old_names or name in new_names):
            pair = canonicalize_tool(old_tools[name]), canonicalize_tool(tool)
            if encode_sorted_json(pair[0]) != encode_sorted_json(pair[1]):
                summary = f"{path}, the tool {format_value(name)}, changed"
                changes.append(Evidence(causes.TOOLS_CHANGED, path, summary, pair, locations=locations))
        elif name in new_names:
            summary = f"{path}, the tool {format_value(name)}, was added"
            changes.append(Evidence(causes.TOOLS_CHANGED, path, summary, locations=locations))
    removed_names = [name for name in old_tools if name in old_names and name not in new_tools]
    removed, locations = list(map(format_value, removed_names)), tuple(f"tools: {name}" for name in removed_names)
    if len(removed) > 1:
        names = ", ".join([*removed[:_MAX_REPORTED], "…"] if len(removed) > _MAX_REPORTED else removed)
        scope = "from `tools`" if new_tools else "and the request has no `tools`"
        summary = f"the {len(removed)} tools {names} were removed {scope}"
    elif removed or not changes:
        summary = f"{f'the tool {removed[0]}' if removed else 'a deferred tool'} was removed from `tools`"
    else:
        return changes
    return [*changes, Evidence(causes.TOOLS_CHANGED, "tools", summary, locations=locations)]


def classify_changes(changes: list[ContentChange]) -> Iterator[tuple[ContentChange, Evidence]]:
    """Yield each of the first `changes` with its evidence, once for each edited block."""
    removed_digests = {block.digest for change in changes for _, block in change.old}
    moved_digests = removed_digests & {block.digest for change in changes for _, block in change.new}
    for change in changes[:_MAX_REPORTED]:
        blocks, path = [block for _, block in change.old + change.new], change.anchor.path
        if all(block.digest in moved_digests for block in blocks):
            is_in_reply = all(block.role == "assistant" for block in blocks)
            cause = causes.BLOCKS_REGROUPED if is_in_reply else causes.MESSAGES_REORDERED
            yield change, Evidence(cause, path, f"content was reordered, first at {path}")
        elif change.kind == "edited" and not _is_summary(change):
            for old, new in list(zip(change.old, change.new, strict=True))[:_MAX_REPORTED]:
                if old.block.digest != new.block.digest:
                    yield change, _describe_edit(old, new)
        else:
            yield change, _describe_replacement(change)


def _is_summary(change: ContentChange) -> bool:
    """Return True if `change` replaces the first user and assistant texts with the same number of blocks."""
    roles = {block.role for _, block in change.old if block.kind == "text"}
    return change.position == 0 and {"user", "assistant"} <= roles


def _describe_edit(old: IndexedBlock, new: IndexedBlock) -> Evidence:
    previous, current = canonicalize_block(old.block.data), canonicalize_block(new.block.data)
    keys = previous.keys() | current.keys()
    fields = {key for key in keys if encode_sorted_json(previous.get(key)) != encode_sorted_json(current.get(key))}
    if not fields:
        return Evidence(causes.SYSTEM_MESSAGE_CHANGED, new.path, f"`clear_at` of messages.{new.message} changed")
    cause = _classify_edit(old.block, previous, current, fields)
    previous_text, current_text = _join_texts(previous), _join_texts(current)
    if cause is not causes.ENCODING_DAMAGED and is_redaction(previous_text, current_text):
        cause = with_fix(cause, Fix.REDACTED_SECRET)
    elif cause is causes.TOOL_RESULT_REWRITTEN and current_text and previous_text.startswith(current_text):
        cause = with_fix(cause, Fix.APPENDED_TO_RESULT)
    return Evidence(cause, new.path, f"{new.path} ({new.block.kind}) changed", (previous, current))


def _join_texts(block: Any) -> str:
    if block["type"] == "tool_result":
        return "\n".join(str(part.get("text", "")) for part in block.get("content", ()))
    return str(block["text"]) if block["type"] == "text" else encode_sorted_json(block.get("input")).decode()


def _classify_edit(block: Block, previous: Any, current: Any, fields: set[str]) -> Cause:
    """Return the cause of an edit of `block`, whose canonical forms `previous` and `current` differ in `fields`."""
    block_type, role = block.kind, block.role
    if has_encoding_error(encode_json(previous).decode(), encode_json(current).decode()):
        return causes.ENCODING_DAMAGED
    if fields <= {"id", "tool_use_id"}:
        return causes.TOOL_ID_REWRITTEN
    if role == "system":
        return causes.SYSTEM_MESSAGE_CHANGED
    if block_type == "compaction":
        return causes.COMPACTION_ALTERED
    if role == "assistant":
        if "input" in fields:
            return causes.TOOL_INPUT_REWRITTEN
        if fields == {"citations"} and "citations" not in current:
            return causes.CITATIONS_DROPPED
        return causes.TEXT_EDITED if "text" in fields else causes.BLOCK_EDITED
    if block_type == "tool_result":
        return causes.TOOL_RESULT_REWRITTEN
    if block_type in _MEDIA_TYPES:
        return causes.MEDIA_REWRITTEN
    if fields == {"text"} and (
        previous["text"].startswith(current["text"]) or previous["text"].endswith(current["text"])
    ):
        return causes.REMINDER_REMOVED
    return causes.MESSAGE_EDITED


def has_encoding_error(old: str, new: str) -> bool:
    """Return True if `new` looks like the UTF-8 of `old` decoded chunk by chunk, or as Latin-1."""
    missing_characters = (char for char in set(old) if not char.isascii() and char not in new)
    is_latin_1 = any(char.encode().decode("latin-1") in new for char in missing_characters)
    return is_latin_1 or new.count("\ufffd") > old.count("\ufffd")


def _describe_replacement(change: ContentChange) -> Evidence:
    """Return the evidence for a `change` that removes, inserts or replaces blocks."""
    old, new, path = [block for _, block in change.old], [block for _, block in change.new], change.anchor.path
    cause = _classify_replacement(change, old, new)
    if cause is causes.COMPACTION_DROPPED:
        return Evidence(cause, path, "the `compaction` block from which the conversation continued is missing")
    subject = f"{format_count(len(old), 'block')} {'was' if len(old) == 1 else 'were'}"
    if change.kind == "removed":
        summary = f"{subject} removed before {path}"
    elif change.kind == "inserted":
        summary = f"new content was inserted at {path}"
    else:
        summary = f"{subject} replaced by {len(new)} at {path}"
    return Evidence(cause, path, summary, blocks=(old, new))


def _classify_replacement(change: ContentChange, old: list[Block], new: list[Block]) -> Cause:
    """Return the cause of `change`, which replaces the blocks `old` with `new`. Either may be empty."""
    roles = {block.role for block in old + new}
    if any(block.kind == "compaction" for block in new):
        return causes.HISTORY_SUMMARIZED
    if any(block.kind == "compaction" for block in old):
        return causes.COMPACTION_DROPPED
    if len(roles) == 1 and has_same_words(change.old, change.new):
        return causes.TEXT_REGROUPED
    if old and all(block.role == "system" for block in old):
        return causes.SYSTEM_MESSAGE_CHANGED
    if roles == {"assistant"}:
        return causes.BLOCK_INSERTED if not old or len(new) > len(old) else causes.BLOCK_DROPPED
    if not old:
        return causes.CONTENT_INSERTED
    if any(block.role == "assistant" for block in old):
        if new:
            return causes.HISTORY_SUMMARIZED
        # A sliding window often retains the first message.
        is_leading = change.position == 0 or (change.old[0].message == 1 and old[0].role == "assistant")
        return causes.HISTORY_TRUNCATED if is_leading else causes.MESSAGES_REMOVED
    if any(block.kind in _MEDIA_TYPES for block in old):
        return causes.MEDIA_REWRITTEN
    if new:
        return causes.MESSAGE_EDITED
    is_first_prompt = change.position == 0 and change.anchor.block.role == "assistant"
    return causes.HISTORY_TRUNCATED if is_first_prompt else causes.REMINDER_REMOVED


def has_same_words(old: list[IndexedBlock], new: list[IndexedBlock]) -> bool:
    """Return True if `old` and `new` are only text, and equal except for whitespace and block boundaries."""
    if not (old and new) or any(block.kind != "text" for _, block in old + new):
        return False
    old_text, new_text = ("".join("".join(block.data["text"].split()) for _, block in blocks) for blocks in (old, new))
    return old_text == new_text


def describe_external_changes(
    history: History, urls: tuple[int, ...], listings: Listings, offset: int
) -> list[Evidence]:
    """Return the changes to URL content before `offset`, and to MCP tool lists, since `urls` and `listings`."""
    external_content, changes = history.snapshot.external_content, []
    if (server := external_content.find_changed_server(listings)) is not None:
        summary = f"the tool list of the MCP server {format_value(server)} changed"
        changes.append(Evidence(causes.MCP_TOOLS_CHANGED, "tools", summary))
    if download := external_content.find_changed_download(urls, offset):
        summary = f"the content of the URL in {download.source.path} changed"
        changes.append(Evidence(causes.URL_CONTENT_CHANGED, download.source.path, summary))
    return changes


def describe_kept_turn_failure(
    history: History, ref: ThinkingBlockRef, origin: IssuedReply | None, compaction: IssuedReply | None
) -> Evidence:
    """Return why the block `ref` of the reply `origin` is invalid after the signed reply `compaction` (A71)."""

    def build_evidence(reason: str) -> Evidence:
        return Evidence(causes.KEPT_TURNS_BROKEN, ref.path, f"{ref.path} was kept through a compaction, but {reason}")

    payload = ref.block.payload
    if history.compaction and history.compaction.invalid_reason:
        return build_evidence(history.compaction.invalid_reason)
    for start in history.compaction.start_prefixes if history.compaction else ():
        model = start.incompatible_model
        if model and payload and payload.epoch == start.epoch and checks_prefix(payload.model):
            return build_evidence(f"a summary was written by {model}, which does not preserve thinking")
    if origin and compaction:
        summarized = compaction.snapshot
        if any(block.is_thinking and block.signature == ref.block.signature for _, block in summarized.iter_blocks()):
            return build_evidence("its turn is one of those summarized, and must be removed")
        if origin.snapshot.content_digests.startswith(summarized.content_digests):
            end = next((index for index, block in enumerate(origin.blocks) if block.payload == payload), 0)
            old, reply_index = get_content_blocks(origin.snapshot), len(origin.snapshot.messages)
            old += [IndexedBlock(reply_index, block) for block in origin.blocks[:end] if not block.is_thinking]
            del old[: len(get_content_blocks(summarized))]
            new = get_content_blocks(history.snapshot)[1 : ref.offset // DIGEST_SIZE]
            for change, evidence in classify_changes(align_blocks(old, new, IndexedBlock(ref.message, ref.block))):
                if change.position or change.kind == "edited":
                    return evidence
                reason = f"the kept messages do not start where the summarized ones end: {evidence.summary}"
                return build_evidence(reason)._replace(blocks=evidence.blocks)
    return build_evidence("the messages before it are not those that were summarized and kept")
