"""Shrink a failing `ProxyCase` by editing it.

Hypothesis cannot shrink an explicit example, and needs thousands of attempts for a generated one, each with several
requests through the proxy. Removing parts of the case itself needs a few dozen.
"""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import combinations, pairwise
from typing import Any

from msgspec.structs import replace

from thinkcheck.strategies.checks.proxy.case import ProxyCase
from thinkcheck.strategies.conversation import Conversation, get_blocks, list_thinking, omit_keys
from thinkcheck.strategies.mutation.strategy import FAULTS, Mutation
from thinkcheck.wire.blocks import is_server_result
from thinkcheck.wire.codec import JSON, encode_json
from thinkcheck.wire.schema import Behavior

MAX_SHRINK_SECONDS = 60
_PLAIN_TEXT = "Text"
# A generated text such as "Answer 1" is already plain.
_PLAIN_PATTERN = re.compile(r"[A-Za-z]{1,12}(?: \d+)?", re.ASCII)
_PLAIN_INPUT = {"word": "value"}
_TEXT_KEYS = ("text", "thinking", "content", "system")
_OPTIONAL_KEYS = ("citations", "cache_control", "is_error", "clear_at")


def shrink_case(case: ProxyCase, is_failing: Callable[[ProxyCase], bool]) -> ProxyCase:
    """Return a failing case of which no simplification fails, or the smallest one after `MAX_SHRINK_SECONDS`."""
    deadline = time.monotonic() + MAX_SHRINK_SECONDS
    tried_keys = {case.encode_key()}
    while True:
        for candidate in _simplify_case(case):
            if time.monotonic() > deadline:
                return case
            if (key := candidate.encode_key()) not in tried_keys:
                tried_keys.add(key)
                if is_failing(candidate):
                    case = candidate
                    break
        else:
            return case


def _simplify_case(case: ProxyCase) -> Iterator[ProxyCase]:
    """Yield the valid cases that are one step simpler than `case`, the largest steps first."""
    yield replace(case, subject=case.conversation)
    yield from (replace(case, thread=False), replace(case, behavior=None), replace(case, stream=False))
    mutation = case.subject if isinstance(case.subject, Mutation) else None
    if mutation:
        if mutation.behavior:
            yield from _mutate_case(case, case.conversation, list(mutation.steps), None)
        for steps in filter(None, _omit_each(list(mutation.steps))):
            yield from _mutate_case(case, case.conversation, steps, mutation.behavior)
    for conversation in _simplify_conversation(case.conversation):
        if mutation is None:
            yield replace(case, subject=conversation)
        else:
            yield from _mutate_case(case, conversation, list(mutation.steps), mutation.behavior)


def _mutate_case(
    case: ProxyCase, conversation: Conversation, steps: list[tuple[str, int]], behavior: Behavior | None
) -> Iterator[ProxyCase]:
    """Yield `case` with this mutation. An index denotes another edit in a shorter conversation, so also try others."""
    for shift in range(max((index for _, index in steps), default=0) + 1):
        with suppress(ValueError):
            mutation = Mutation(conversation, [(name, max(0, index - shift)) for name, index in steps], behavior)
            # One breaking mutation can be the remedy for another, which makes `expected` unreliable.
            if mutation.expected.kind in ("rejected", "stale") or sum(name in FAULTS for name, _ in steps) < 2:
                yield replace(case, subject=mutation)


def _simplify_conversation(conversation: Conversation) -> Iterator[Conversation]:
    body = conversation.fields | {"betas": list(conversation.betas), "messages": conversation.messages}
    for candidate in _simplify_body(body):
        if _is_realistic(candidate):
            with suppress(ValueError):
                yield Conversation(model=conversation.model, **candidate)


def _simplify_body(body: JSON) -> Iterator[JSON]:
    """Yield simpler keyword arguments of `Conversation` than `body`. They need not be valid."""
    for messages in _simplify_messages(body["messages"]):
        yield body | {"messages": messages}
    for key in sorted(body.keys() - {"messages", "betas", "mcp_servers"}):
        yield omit_keys(body, key)
    for tool in body.get("tools", ()):
        remaining = omit_keys(body, "mcp_servers") if "mcp_server_name" in tool else body
        tools = [other for other in body["tools"] if other is not tool]
        yield remaining | {"tools": tools} if tools else omit_keys(remaining, "tools")
    yield from (body | {"betas": betas} for betas in _omit_each(body["betas"]))
    yield from (body | fields for fields in _simplify_object(omit_keys(body, "tools", "mcp_servers", "betas")))


def _simplify_messages(messages: list[JSON]) -> Iterator[list[JSON]]:
    """Yield `messages` without some turns or one system message, and then without a block and its result."""
    boundaries = [index for index, message in enumerate(messages) if message["role"] == "assistant"] + [len(messages)]
    for start, end in sorted(combinations(boundaries, 2), key=lambda pair: pair[0] - pair[1]):
        yield _keep_thinking(messages[:start] + messages[end:], messages[start:end])
        # Before the first reply, a system message would no longer affect any thinking.
        if messages[end - 1]["role"] == "system" and start > boundaries[0]:
            yield _keep_thinking(messages[:start] + messages[end - 1 :], messages[start:end])
    yield from (
        messages[:index] + messages[index + 1 :] for index, item in enumerate(messages) if item["role"] == "system"
    )
    for message in messages:
        for block in message["content"] if message["role"] == "assistant" else ():
            if block["type"] != "text" or len(message["content"]) > 1:
                yield _replace_block(messages, block, [])
            if block["type"] == "tool_use":
                yield _replace_block(messages, block, get_blocks(_PLAIN_TEXT))


def _keep_thinking(kept: list[JSON], removed: list[JSON]) -> list[JSON]:
    """Return `kept`. If it has no thinking, move one block from `removed` to its first reply that can take one."""
    for index, message in enumerate([] if list_thinking(kept) else kept):
        if message["role"] == "assistant" and message["content"][0]["type"] in ("text", "tool_use"):
            reply = message | {"content": list_thinking(removed)[:1] + message["content"]}
            return [*kept[:index], reply, *kept[index + 1 :]]
    return kept


def _replace_block(messages: list[JSON], target: JSON, replacement: list[JSON]) -> list[JSON]:
    """Return `messages` with `replacement` for `target`, and without the result of `target` if it is a call."""

    def replace_content(content: list[JSON]) -> list[JSON] | str:
        kept = [block for block in content if "id" not in target or block.get("tool_use_id") != target["id"]]
        blocks = [item for block in kept for item in (replacement if block is target else [block])]
        return _PLAIN_TEXT if content and not kept else blocks

    return [
        message | {"content": replace_content(message["content"])} if isinstance(message["content"], list) else message
        for message in messages
    ]


def _simplify_object(value: JSON) -> Iterator[JSON]:
    """Yield a body, message or block with one optional key removed, or with one simpler value."""
    for key, item in value.items():
        if key in _OPTIONAL_KEYS:
            yield omit_keys(value, key)
        elif key == "input" and value.get("type") == "tool_use" and item != _PLAIN_INPUT:
            yield from (value | {key: simpler} for simpler in (_PLAIN_INPUT, *_simplify_input(item)) if simpler)
        elif key in _TEXT_KEYS and isinstance(item, str):
            yield from (value | {key: text} for text in _simplify_text(item))
        elif key in (*_TEXT_KEYS, "messages") and isinstance(item, list):
            # A string can replace the content that a client writes, but not that of a reply or a server tool.
            if key == "system" or value.get("role") in ("user", "system") or value.get("type") == "tool_result":
                yield value | {key: _PLAIN_TEXT}
                yield from (value | {key: blocks} for blocks in _omit_each(item) if blocks)
            yield from (value | {key: items} for items in _replace_each(item, _simplify_object))


def _simplify_input(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from map(dict, _omit_each(list(value.items())))
        yield from (value | {key: simpler} for key, item in value.items() for simpler in _simplify_input(item))
    elif isinstance(value, list):
        yield from (*_omit_each(value), *_replace_each(value, _simplify_input))
    elif isinstance(value, str):
        yield from _simplify_text(value)


def _simplify_text(text: str) -> Iterator[str]:
    """Yield a plain text, and then `text` without each half, quarter, eighth and sixteenth. None of them is blank."""
    if not text.strip() or _PLAIN_PATTERN.fullmatch(text):
        return
    yield _PLAIN_TEXT
    for size in dict.fromkeys(max(1, len(text) // divisor) for divisor in (2, 4, 8, 16)):
        shorter_texts = (text[:start] + text[start + size :] for start in range(0, len(text), size))
        yield from filter(str.strip, shorter_texts)


def _is_realistic(body: JSON) -> bool:
    """Return whether `body` has thinking, only replies that a model could end, and a definition for each call."""
    replies = [message["content"] for message in body["messages"] if message["role"] == "assistant"]
    # A paused reply, which another one continues, ends in a server call or its result.
    pairs = pairwise(body["messages"])
    paused = [first["content"] for first, second in pairs if first["role"] == second["role"] == "assistant"]
    tools = encode_json(body.get("tools", [])).decode()
    calls = [block for content in replies for block in content if block["type"].endswith("tool_use")]
    return (
        bool(list_thinking(body["messages"]))
        and all(content and _can_end_reply(content[-1], content in paused) for content in replies)
        and all(_get_tool_name(call) in tools for call in calls)
    )


def _can_end_reply(block: JSON, is_paused: bool) -> bool:
    if is_paused:
        return block["type"] == "server_tool_use" or is_server_result(block)
    return block["type"] == "tool_use" or bool(block.get("text", "").strip())


def _get_tool_name(call: JSON) -> str:
    """Return the name of the tool or MCP server that defines `call`. Code execution has several kinds of call."""
    return "code_execution" if call["name"].endswith("code_execution") else str(call.get("server_name", call["name"]))


def _omit_each[T](items: list[T]) -> Iterator[list[T]]:
    return (items[:index] + items[index + 1 :] for index in range(len(items)))


def _replace_each[T](items: list[T], simplify: Callable[[T], Iterator[T]]) -> Iterator[list[T]]:
    for index, item in enumerate(items):
        yield from ([*items[:index], simpler, *items[index + 1 :]] for simpler in simplify(item))
