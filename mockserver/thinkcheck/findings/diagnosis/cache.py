"""Find the first difference between two prompts that changes a cache key, and describe it (C11-C19)."""

from collections.abc import Container
from typing import Any, Literal, NamedTuple

from thinkcheck.binding.cache_keys import (
    CONTENT_OPTIONS,
    SECTIONS,
    CachePrompt,
    Prefix,
    PromptBlock,
    RemovalReason,
    Section,
)
from thinkcheck.binding.canonical import canonicalize_block, canonicalize_tool
from thinkcheck.common.text import truncate_text
from thinkcheck.findings import causes
from thinkcheck.findings.records import CacheMiss, Evidence
from thinkcheck.wire.blocks import THINKING_TYPES
from thinkcheck.wire.codec import JSON, encode_json, encode_sorted_json
from thinkcheck.wire.tool_definitions import get_tool_name

_Category = Literal["model", "scope", "tools", "system", "option", "messages"]

_KEEP_OPTION = "keep this option the same in every request of a conversation."
# For an option that is no request field: its category, path, description and fix.
_DERIVED_OPTIONS: dict[str, tuple[_Category, str, str, str]] = {
    "model": ("model", "model", "the model changed", "keep a conversation on one model; each has its own cache."),
    "platform": ("scope", "", "the platform changed", "keep a conversation on one platform."),
    "account": ("scope", "", "the account changed", "keep a conversation in one workspace."),
    "has_only_inline_tools": (
        "tools",
        "tools",
        "a tool was defined inline while every tool in `tools` is deferred",
        "keep at least one tool in `tools` without `defer_loading`.",
    ),
    "speed": ("system", "speed", "`speed` changed", _KEEP_OPTION),
    "web_tools": ("system", "tools", "web search or web fetch changed", "declare them in the first request."),
    "has_citations": ("system", "messages", "citations were turned on or off", "enable them in the first request."),
    "has_image": ("messages", "messages", "the last image was removed", "keep the images that were sent."),
}
_REMOVALS: dict[RemovalReason, tuple[str, str]] = {
    "dropped": ("the API dropped a thinking block", "keep the prefix, the model and the account unchanged."),
    "cleared": ("a context edit cleared a block", 'clear rarely: set `clear_at_least`, or `keep: "all"` for thinking.'),
    "reminder": ("a turn-scoped system message was cleared", "put the breakpoint before the turn-scoped message."),
    "model": ("the model removes the thinking of finished turns", ""),
}
_BLOCK_NAMES = {"tools": "tool definition", "system": "`system` block", "messages": "message block"}
_BLOCK_FIXES = {
    "tools": "send the same `tools` in every request; add one with `defer_loading` or `tool_addition`.",
    "system": "move text that changes after the last breakpoint, or append it as a system message.",
    "messages": "only append to `messages`, and put the last breakpoint before any content that will change.",
}


class PromptChange(NamedTuple):
    category: _Category
    path: str
    # It contains no index or count, so that the report groups equal changes.
    summary: str
    # Empty if the client cannot prevent the change, which then gets no note.
    fix: str
    # The number of tokens before the change.
    token_offset: int
    values: tuple[Any, Any] | None = None


def find_prompt_change(
    old: CachePrompt, old_end: Prefix, new: CachePrompt, new_end: Prefix, ignored_options: Container[str] = ()
) -> PromptChange | None:
    """Return the first difference between `old` and `new` that precedes both `old_end` and `new_end`, if any."""
    token_offset = 0
    for section in SECTIONS:
        options = {name: value for name, value in new.options[section].items() if name not in ignored_options}
        if change := _find_option_change(old.options[section], options, token_offset):
            return change
        is_old_end, is_new_end = old_end.block.section == section, new_end.block.section == section
        old_last = old_end.block if is_old_end else old.ends[section]
        new_last = new_end.block if is_new_end else new.ends[section]
        common, old_block, new_block = _find_divergence(old, old_last, new, new_last)
        token_offset = common.token_count if common else token_offset
        # Blocks after the end of one prompt are no difference, but those after the end of only a section are.
        if (old_block or new_block) and (old_block or not is_old_end) and (new_block or not is_new_end):
            return _describe_block_change(section, old, old_block, new, new_block, token_offset)
        if is_old_end or is_new_end:
            break
    return None


def _find_option_change(old: JSON, new: JSON, token_offset: int) -> PromptChange | None:
    for name, value in new.items():
        if value != old[name]:
            category, path, summary, fix = _DERIVED_OPTIONS.get(
                name, ("option", name, f"`{name}` changed", _KEEP_OPTION)
            )
            values = None if name in CONTENT_OPTIONS else (old[name], value)
            # A client cannot avoid the miss at its first image.
            return PromptChange(
                category, path, summary, "" if name == "has_image" and value else fix, token_offset, values
            )
    return None


def _find_divergence(
    old: CachePrompt, old_last: PromptBlock | None, new: CachePrompt, new_last: PromptBlock | None
) -> tuple[Prefix | None, PromptBlock | None, PromptBlock | None]:
    """Return the longest common prefix of one section, and the block after it in each prompt.

    The search runs from the ends, so it visits only the blocks after that prefix.
    """
    old_prefixes, new_prefixes = old.iter_section(old_last), new.iter_section(new_last)
    old_prefix, new_prefix = next(old_prefixes, None), next(new_prefixes, None)
    old_block = new_block = None
    while (old_prefix and old_prefix.section_key) != (new_prefix and new_prefix.section_key):
        old_depth, new_depth = old_prefix.depth if old_prefix else 0, new_prefix.depth if new_prefix else 0
        if old_prefix and old_depth >= new_depth:
            old_block, old_prefix = old_prefix.block, next(old_prefixes, None)
        if new_prefix and new_depth >= old_depth:
            new_block, new_prefix = new_prefix.block, next(new_prefixes, None)
    return new_prefix, old_block, new_block


def _describe_block_change(
    section: Section,
    old: CachePrompt,
    old_block: PromptBlock | None,
    new: CachePrompt,
    new_block: PromptBlock | None,
    token_offset: int,
) -> PromptChange:
    """Describe how `new_block` differs from `old_block`, which have equal prefixes. One of them may be None."""
    path, name, fix = new_block.path if new_block else section, _BLOCK_NAMES[section], _BLOCK_FIXES[section]
    if old_block and section == "messages":
        location = (old_block.message, old_block.index)
        removal = new.removals.get(location)
        if removal and location not in old.removals and removal.target.block.data == old_block.data:
            return PromptChange(section, old_block.path, *_REMOVALS[removal.reason], token_offset)
        if old_block.data["type"] in THINKING_TYPES:
            return PromptChange(section, path, "a thinking block was removed or changed", fix, token_offset)
    if section == "tools" and (names := _get_reordered_names(old, new)):
        return PromptChange(section, path, "the order of `tools` changed", "sort `tools`.", token_offset, names)
    if old_block is None or new_block is None:
        values = (old_block and _omit_marker(old_block.data), new_block and _omit_marker(new_block.data))
        summary = f"a {name} was {'removed' if old_block else 'added'}"
        return PromptChange(section, path, summary, fix, token_offset, values)
    old_data, new_data = _omit_marker(old_block.data), _omit_marker(new_block.data)
    canonicalize = canonicalize_tool if section == "tools" else canonicalize_block
    if encode_sorted_json(canonicalize(old_data)) != encode_sorted_json(canonicalize(new_data)):
        return PromptChange(section, path, f"a {name} changed", fix, token_offset, (old_data, new_data))
    if key_orders := _find_key_orders(old_data, new_data):
        fix = "serialize JSON with a stable key order, and store it in a format that keeps the order."
        return PromptChange(section, path, f"the key order in a {name} changed", fix, token_offset, key_orders)
    if old_data == new_data:
        summary = f"the role of a {name}, or a deferred tool that it refers to, changed"
        return PromptChange(section, path, summary, fix, token_offset)
    summary = f"whitespace or a URL in a {name} changed"
    return PromptChange(section, path, summary, "resend it byte for byte.", token_offset, (old_data, new_data))


def _omit_marker(block: JSON) -> JSON:
    return {key: value for key, value in block.items() if key != "cache_control"}


def _get_reordered_names(old: CachePrompt, new: CachePrompt) -> tuple[str, str] | None:
    """Return the tool names of each prompt, if they differ only in their order."""
    old_names, new_names = (
        [get_tool_name(prefix.block.data) for prefix in prompt.iter_section(prompt.ends["tools"])][::-1]
        for prompt in (old, new)
    )
    is_reordered = old_names != new_names and sorted(old_names) == sorted(new_names)
    return (", ".join(old_names), ", ".join(new_names)) if is_reordered else None


def _find_key_orders(old: JSON, new: JSON) -> tuple[JSON, JSON] | None:
    """Return, as JSON text, the first schema or input of two equivalent blocks whose encodings differ."""
    for field in ("input", "input_schema", "input_examples"):
        old_text, new_text = encode_json(old.get(field) or None), encode_json(new.get(field) or None)
        if old_text != new_text:
            return {field: old_text.decode()}, {field: new_text.decode()}
    return None


def build_miss_note(miss: CacheMiss, change: PromptChange, path: str) -> Evidence:
    """Return the note for `miss`. `path` locates `change` in the request as it was sent."""
    location = f"at {truncate_text(path)}: " if path else ""
    detail = f"{location}{miss.token_count:,} tokens that request {miss.previous_request} cached were not read"
    summary = f"the prompt cache missed because {change.summary}"
    return Evidence(causes.CACHE_MISS._replace(fix=change.fix), change.path, summary, change.values, details=(detail,))
