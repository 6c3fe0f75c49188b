"""Edits of a request body, from which probes are built. No edit reads or changes a signature.

A path is dotted, as in the API's errors. A negative index counts from the end of its array.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from thinkcheck.wire.blocks import THINKING_TYPES
from thinkcheck.wire.codec import JSON

type Edit = Callable[[JSON], None]


class NotApplicable(Exception):
    """The model's reply lacks the content that an edit needs. The message names that content."""


def is_thinking(block: JSON) -> bool:
    return block["type"] in THINKING_TYPES


def apply_edits(body: JSON, edits: Iterable[Edit]) -> JSON:
    """Return a copy of `body` with `edits` applied in order."""
    body = copy.deepcopy(body)
    for edit in edits:
        edit(body)
    return body


def _resolve_path(body: JSON, path: str) -> tuple[Any, Any]:
    """Return the container of the value at `path`, and the value's key or index in it."""
    *steps, key = (int(step) if step.lstrip("-").isdigit() else step for step in path.split("."))
    container: Any = body
    for step in steps:
        container = container[step]
    return container, key


def set_value(path: str, value: object) -> Edit:
    def edit(body: JSON) -> None:
        container, key = _resolve_path(body, path)
        container[key] = copy.deepcopy(value) if isinstance(value, dict | list) else value

    return edit


def map_value(path: str, transform: Callable[[Any], object]) -> Edit:
    def edit(body: JSON) -> None:
        container, key = _resolve_path(body, path)
        container[key] = transform(container[key])

    return edit


def insert_value(path: str, value: JSON) -> Edit:
    def edit(body: JSON) -> None:
        container, index = _resolve_path(body, path)
        container.insert(index, copy.deepcopy(value))

    return edit


def append_value(path: str, value: JSON) -> Edit:
    return map_value(path, lambda items: [*items, copy.deepcopy(value)])


def delete_value(path: str) -> Edit:
    def edit(body: JSON) -> None:
        container, key = _resolve_path(body, path)
        del container[key]

    return edit


def split_message(index: int) -> Edit:
    """Move the first block of the message at `index` into a message of its own."""

    def edit(body: JSON) -> None:
        message = body["messages"][index]
        body["messages"].insert(index, {"role": message["role"], "content": [message["content"].pop(0)]})

    return edit


def _pop_thinking(body: JSON, index: int) -> list[JSON]:
    content = body["messages"][index]["content"]
    blocks = list(filter(is_thinking, content))
    content[:] = [block for block in content if not is_thinking(block)]
    return blocks


def omit_thinking(*indexes: int) -> Edit:
    """Remove all thinking from the messages at `indexes`."""

    def edit(body: JSON) -> None:
        for index in indexes:
            _pop_thinking(body, index)

    return edit


def swap_thinking(first_index: int, second_index: int) -> Edit:
    def edit(body: JSON) -> None:
        first_blocks, second_blocks = _pop_thinking(body, first_index), _pop_thinking(body, second_index)
        body["messages"][first_index]["content"][:0] = second_blocks
        body["messages"][second_index]["content"][:0] = first_blocks

    return edit


def join_thinking(first_index: int, second_index: int) -> Edit:
    """Move the thinking of the second message to directly after that of the first."""

    def edit(body: JSON) -> None:
        blocks = _pop_thinking(body, first_index) + _pop_thinking(body, second_index)
        body["messages"][first_index]["content"][:0] = blocks

    return edit


def append_thinking_text(index: int, *, has_text: bool) -> Edit:
    """Append to the text of the first thinking block at `index` that was issued with text, or without."""

    def edit(body: JSON) -> None:
        for block in body["messages"][index]["content"]:
            if block["type"] == "thinking" and bool(block.get("thinking")) == has_text:
                block["thinking"] = f"{block.get('thinking') or ''}Done."
                return
        raise NotApplicable(f"the reply has no thinking block {'with' if has_text else 'without'} text")

    return edit


def map_run(index: int, transform: Callable[[list[JSON]], list[JSON]]) -> Edit:
    """Replace the first two adjacent thinking blocks in the message at `index` with the result of `transform`."""

    def edit(body: JSON) -> None:
        content = body["messages"][index]["content"]
        for start in range(len(content) - 1):
            if all(map(is_thinking, pair := content[start : start + 2])):
                content[start : start + 2] = transform(pair)
                return
        raise NotApplicable("the reply has no adjacent thinking blocks")

    return edit
