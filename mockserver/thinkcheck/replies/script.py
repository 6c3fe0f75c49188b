"""Scripted replies and their match conditions. Field names are the keys of scripts."""

import copy
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from thinkcheck.common.config_validation import convert_config
from thinkcheck.replies.faults import Count, Fault
from thinkcheck.replies.message import CALL_ID_PREFIXES, UnsignedReply, create_call
from thinkcheck.replies.server_blocks import create_compaction_block
from thinkcheck.wire.blocks import is_programmatic
from thinkcheck.wire.codec import JSON, encode_json
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.message import parse_message
from thinkcheck.wire.models import find_model
from thinkcheck.wire.request import Request

StopReason = Literal[
    "end_turn",
    "max_tokens",
    "tool_use",
    "pause_turn",
    "server_timeout",
    "refusal",
    "compaction",
    "model_context_window_exceeded",
    "schema_enforcement_failed",
]


class ReplySpec(Fault, frozen=True, kw_only=True):
    """Content, a fault, or both. A fault without content applies to the scenario's reply."""

    content: list[JSON] | None = None
    stop_reason: StopReason | None = None
    category: str | None = None
    served_by: str | None = None
    input_tokens: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.content is None and not (self.truncates_response or self.delays_response):
            raise ValueError("A reply needs `content` or `error`, or another fault")
        if self.content is None and (self.stop_reason or self.category or self.served_by or self.input_tokens):
            raise ValueError("`stop_reason`, `category`, `served_by` and `input_tokens` need `content`")
        if self.served_by is not None and find_model(self.served_by) is None:
            raise ValueError(f"`served_by` must be the id of a model, not {self.served_by!r}")
        if self.content is not None:
            self._validate_content()

    def _validate_content(self) -> None:
        """Raise `ValueError` if the API would reject the content in an assistant message."""
        models = {"from": {"model": ""}, "to": {"model": ""}}
        blocks = self._complete_blocks("tc0", [])
        content = [models | block if block.get("type") == "fallback" else block for block in blocks]
        try:
            message = parse_message(encode_json({"role": "assistant", "content": content}), 0)
            if message.error:
                raise message.error.build_error(0)
        except ApiError as error:
            raise ValueError(error.message.removeprefix("messages.0.").removeprefix("messages: ")) from None

    @property
    def is_only_delay(self) -> bool:
        return self.content is None and not (self.truncates_response or self.stall)

    @property
    def is_only_compaction(self) -> bool:
        return [block["type"] for block in self.content or ()] == ["compaction"]

    def build_reply(self, tag: str, pending_call_ids: list[str]) -> UnsignedReply:
        """Return the reply with `tag` in its ids. Its first results answer the server calls in `pending_call_ids`."""
        reply = UnsignedReply(self._complete_blocks(tag, pending_call_ids), tag, self.stop_reason or "")
        reply.refusal_category, reply.served_by, reply.input_tokens = self.category, self.served_by, self.input_tokens
        return reply

    def _complete_blocks(self, tag: str, pending_call_ids: list[str]) -> list[JSON]:
        """Return a copy of `content` with ids, callers and placeholder signatures."""
        blocks, pending_ids = [], iter(pending_call_ids)
        server_call_id = next(pending_ids, "")
        for index, block in enumerate(self.content or ()):
            block_type = str(block.get("type"))
            if block_type == "thinking":
                block = {"type": block_type, "thinking": ""} | block | {"signature": "unsigned"}
            elif block_type == "redacted_thinking":
                block = block | {"data": "unsigned"}
            elif block_type == "compaction":
                defaults = {} if "content" in block else create_compaction_block(tag)
                block = defaults | {key: value for key, value in block.items() if key != "signature"}
            elif block_type in CALL_ID_PREFIXES:
                block = create_call(block_type, tag, index, input={}) | block
                if is_programmatic(block):
                    block["caller"] = {"tool_id": server_call_id} | block["caller"]
                elif block_type == "tool_use":
                    block.setdefault("caller", {"type": "direct"})
                else:
                    server_call_id = block["id"]
            elif block_type.endswith("_tool_result"):
                block = {"type": block_type, "tool_use_id": server_call_id} | block
                server_call_id = next(pending_ids, server_call_id)
            blocks.append(block)
        return blocks


class ScriptedReply(ReplySpec, frozen=True, kw_only=True):
    """A reply, or a `sequence` of them, with the conditions under which it is sent."""

    when: When | None = None
    # The probability that a matching request gets it. The `seed` setting determines the outcome.
    rate: Annotated[float, Meta(ge=0, le=1)] | None = None
    # By default once, or always if it has `when` or `rate`.
    times: Annotated[int, Meta(ge=1)] | Literal["always"] | None = None
    sequence: Annotated[list[ReplySpec], Meta(min_length=1)] | None = None

    def __post_init__(self) -> None:
        if self.sequence is None:
            super().__post_init__()
        elif misplaced_keys := [name for name in ReplySpec.__struct_fields__ if getattr(self, name) not in (None, 0)]:
            raise ValueError(f"`{misplaced_keys[0]}` belongs in a reply of the `sequence`, not next to it")

    @property
    def max_uses(self) -> int | None:
        """The number of requests that it answers, or None if unlimited."""
        times = self.times or (1 if self.when is None and self.rate is None else "always")
        return None if times == "always" else times * len(self.sequence or [self])


#: Returns the reply to a request, or None to try the next script entry.
type ReplyFunction = Callable[[Prompt], Mapping[str, Any] | None]
type ScriptEntry = ScriptedReply | ReplyFunction


def decode_script_entries(data: bytes) -> list[ScriptedReply]:
    """Parse a JSON list of replies. Raise `ValueError` if any is invalid."""
    try:
        return convert_config(json.loads(data), list[ScriptedReply])
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(f"Bad scripted replies: {error}") from None


def parse_script_entries(entries: Sequence[Mapping[str, Any] | ReplyFunction]) -> list[ScriptEntry]:
    """Validate the dictionaries among `entries`. Functions are returned unchanged."""
    try:
        # A placeholder for each function keeps the indexes in error messages correct.
        data = encode_json([{"content": []} if callable(entry) else entry for entry in entries])
    except TypeError as error:
        raise TypeError(f"A scripted reply must be either JSON data or a function: {error}") from None
    replies = decode_script_entries(data)
    return [entry if callable(entry) else reply for entry, reply in zip(entries, replies, strict=True)]


def parse_script_reply(value: Mapping[str, Any]) -> ReplySpec:
    return convert_config(json.loads(encode_json(value)), ReplySpec)


class Prompt:
    """The view of a request that a script gets, in the format of the Messages API on every platform."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.model: str = request.body.model
        self.streamed: bool = bool(request.body.stream)

    @cached_property
    def turn(self) -> int:
        """The number of assistant messages in the history, plus one."""
        return 1 + sum(message.role == "assistant" for message in self._request.messages)

    @cached_property
    def text(self) -> str:
        """The user text since the last reply."""
        return _join_text(self._latest_user_blocks)

    @cached_property
    def tool_results(self) -> list[tuple[str, str]]:
        """The tool name and the text of each tool result since the last reply."""
        blocks = (block for message in self._request.messages for block in message.blocks)
        names = {block["id"]: block["name"] for block in blocks if block["type"] == "tool_use"}
        results = [block for block in self._latest_user_blocks if block["type"] == "tool_result"]
        return [(names.get(block["tool_use_id"], ""), _join_text(block.get("content") or "")) for block in results]

    @cached_property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the history. Each `content` is a list of blocks."""
        return [{"role": message.role, "content": copy.deepcopy(message.blocks)} for message in self._request.messages]

    @cached_property
    def _latest_user_blocks(self) -> list[JSON]:
        blocks: list[JSON] = []
        for message in reversed(self._request.messages):
            if message.role == "user":
                blocks = message.blocks + blocks
            elif message.role == "assistant" and blocks:
                break
        return blocks


def _join_text(content: str | list[JSON]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block["text"] for block in content if block.get("type") == "text")


class Regex(Struct, frozen=True, forbid_unknown_fields=True):
    """A regular expression in Python's syntax, which may match anywhere in the text."""

    regex: str

    def __post_init__(self) -> None:
        try:
            re.compile(self.regex)
        except (re.error, OverflowError) as error:
            raise ValueError(f"`regex` is not a valid regular expression: {error}") from None


class When(Struct, frozen=True, forbid_unknown_fields=True):
    """Every key that is given must match. A string matches a text that contains it, and a name that equals it."""

    text: str | Regex | None = None
    tool: str | Regex | None = None
    tool_result: str | Regex | None = None
    model: str | Regex | None = None
    turn: Annotated[int, Meta(ge=1)] | None = None

    def matches_prompt(self, prompt: Prompt) -> bool:
        if not _matches_name(self.model, prompt.model) or (self.turn and self.turn != prompt.turn):
            return False
        if self.text is not None and not (prompt.text and _matches_text(self.text, prompt.text)):
            return False
        if self.tool is None and self.tool_result is None:
            return True
        results = prompt.tool_results
        return any(_matches_name(self.tool, name) and _matches_text(self.tool_result, text) for name, text in results)


def _matches_text(pattern: str | Regex | None, text: str) -> bool:
    return bool(re.search(pattern.regex, text)) if isinstance(pattern, Regex) else (pattern or "") in text


def _matches_name(pattern: str | Regex | None, name: str) -> bool:
    return pattern == name if isinstance(pattern, str) else _matches_text(pattern, name)
