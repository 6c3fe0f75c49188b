"""`Stream` and `streams()`: the valid encodings of one reply as server-sent events (A34-A47)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal, Self, get_args

from hypothesis import strategies as st

from thinkcheck.strategies.conversation import Conversation, strip_signatures
from thinkcheck.strategies.features import select_names
from thinkcheck.strategies.generators.blocks import create_tool_results, get_required_fields
from thinkcheck.strategies.generators.values import optional_values, wide_integers
from thinkcheck.strategies.source import format_call
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.sse import PING, StreamStyle, build_message_events, encode_event, split_in_half

Interruption = Literal["error", "disconnect", "eof", "pause"]
ExtraFrame = Literal["ping", "comment", "unknown"]

_EXTRA_FRAMES: dict[ExtraFrame, bytes] = {
    "ping": encode_event(PING),
    "comment": b": keep-alive\n\n",
    "unknown": encode_event({"type": "future_event", "index": 0}),
}
_OVERLOADED_EVENT = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
# More deltas of one text would cover no additional behavior.
_MAX_DELTA_COUNT = 12


class ChunkIterator:
    """A sync and async iterator over `chunks`. If `disconnects`, it raises `ConnectionError` after the last one."""

    def __init__(self, chunks: Iterable[bytes], disconnects: bool) -> None:
        self._chunks, self._disconnects = iter(chunks), disconnects

    def __iter__(self) -> Self:
        return self

    __aiter__ = __iter__

    def __next__(self) -> bytes:
        if chunk := next(self._chunks, b""):
            return chunk
        if self._disconnects:
            raise ConnectionError("The peer closed the connection before the response was complete.")
        raise StopIteration

    async def __anext__(self) -> bytes:
        if chunk := next(self, b""):
            return chunk
        raise StopAsyncIteration


@dataclass(repr=False)
class Stream:
    """A reply and the parameters of its encoding. Iteration yields its chunks."""

    #: The content of the reply. Thinking blocks need no signature.
    reply: Sequence[JSON]
    #: The number of characters per delta. With 0, each text is one delta.
    delta_size: int = 0
    #: Whether a thinking block without text has an empty delta before its signature.
    empty_delta: bool = True
    #: Pairs of an event index and a frame to insert after that event.
    extras: Sequence[tuple[int, ExtraFrame]] = ()
    #: The number of spaces before the last brace of each event.
    padding: int = 0
    newline: Literal["\n", "\r\n"] = "\n"
    #: The number of bytes per chunk, and the offsets of additional boundaries. With 0, each event is one chunk.
    chunk_size: int = 0
    cuts: Sequence[int] = ()
    #: How the stream ends prematurely, if it does, and after how many events. For a pause, that selects the block.
    interruption: Interruption | None = None
    after_events: int = 0

    @cached_property
    def conversation(self) -> Conversation:
        """A conversation whose only assistant message is the reply."""
        content = strip_signatures(list(self.reply))
        messages: list[JSON] = [
            {"role": "user", "content": "Question 1"},
            {"role": "assistant", "content": content},
            {"role": "user", "content": create_tool_results(content, lambda index: "Result") or "Question 2"},
        ]
        return Conversation(messages, **get_required_fields(content))

    @property
    def content(self) -> list[JSON]:
        """The expected result of parsing the complete stream."""
        return list(self.conversation.messages[1]["content"])

    @cached_property
    def events(self) -> list[JSON]:
        """The events that the client receives, excluding `extras`."""
        content = self.content
        message = {
            "model": self.conversation.model,
            "id": "msg_01AbCdEfGhJkMnPqRsTuVwXy",
            "type": "message",
            "role": "assistant",
            "content": content,
            "container": None,
            "stop_reason": "tool_use" if any(block["type"] == "tool_use" for block in content) else "end_turn",
            "stop_sequence": None,
            "stop_details": None,
            "usage": {"input_tokens": 12, "output_tokens": 34},
        }
        if self.interruption == "pause":
            message |= _pause_reply(content, self.after_events)
        events = build_message_events(message, StreamStyle(self._split_text, self.empty_delta))
        if self.interruption not in (None, "pause"):
            events = events[: 1 + self.after_events % (len(events) - 1)]
        return [*events, _OVERLOADED_EVENT] if self.interruption == "error" else events

    def _split_text(self, text: str) -> list[str]:
        offsets = range(0, len(text), self.delta_size or len(text) or 1)[:_MAX_DELTA_COUNT]
        return [text[start:end] for start, end in pairwise([*offsets, len(text)])]

    @cached_property
    def chunks(self) -> list[bytes]:
        frames = [encode_event(event, self.padding) for event in self.events]
        for index, name in self.extras if len(frames) > 1 else ():
            frames[index % (len(frames) - 1)] += _EXTRA_FRAMES[name]
        frames = [frame.replace(b"\n", self.newline.encode()) for frame in frames]
        body = b"".join(frames)
        offsets = {0, len(body), *(offset % len(body) for offset in self.cuts)}
        offsets.update(range(0, len(body), self.chunk_size) if self.chunk_size else accumulate(map(len, frames)))
        return [body[start:end] for start, end in pairwise(sorted(offsets))]

    def __iter__(self) -> ChunkIterator:
        return ChunkIterator(self.chunks, self.interruption == "disconnect")

    __aiter__ = __iter__

    def __repr__(self) -> str:
        names = [field.name for field in fields(self)[1:] if getattr(self, field.name) != field.default]
        options = {name: getattr(self, name) for name in names}
        return format_call("Stream", [strip_signatures(list(self.reply))], options)


def _pause_reply(content: list[JSON], position: int) -> JSON:
    """Return the fields of a message that `resumption` pauses inside one of its thinking or text blocks (R5, R6)."""
    indexes = [index for index, block in enumerate(content) if block["type"] in ("thinking", "text")] or [len(content)]
    index = indexes[position % len(indexes)]
    incomplete = [
        {"type": f"incomplete_{block['type']}", block["type"]: split_in_half(block[block["type"]])[0]}
        for block in content[index : index + 1]
    ]
    details = {"type": "max_tokens", "resumption": {"type": "available", "token": "EpQCCg=="}}
    return {
        "content": content[:index],
        "incomplete_content": incomplete,
        "stop_reason": "max_tokens",
        "stop_details": details,
    }


def select_interruptions(names: Iterable[str]) -> list[Interruption]:
    """Validate `names`, and return them in a fixed order."""
    names = select_names(get_args(Interruption), "interruption", names)
    return [interruption for interruption in get_args(Interruption) if interruption in names]


def streams(
    reply: Sequence[JSON] | JSON | st.SearchStrategy[list[JSON]], *, interruptions: Iterable[Interruption] = ()
) -> st.SearchStrategy[Stream]:
    """Valid streams of `reply`: a content list, a message, or a strategy such as `replies()`.

    With `interruptions`, some streams end prematurely: with an `error` event, with a `disconnect` that raises
    `ConnectionError`, silently with an `eof`, or with a `pause` of the resumption beta inside a block.
    """
    if not isinstance(reply, st.SearchStrategy):
        reply = st.just(list(reply["content"] if isinstance(reply, dict) else reply))
    event_counts = st.integers(0, 12) | st.integers(0, 99)
    return st.tuples(
        reply,
        st.sampled_from([0, 5, 1, 2, 9]),
        st.sampled_from([True, False]),
        st.lists(st.tuples(st.integers(0, 30), st.sampled_from(get_args(ExtraFrame))), max_size=3).map(tuple),
        st.integers(0, 15),
        st.sampled_from(["\n", "\r\n"]),
        st.sampled_from([0, 1, 0, 2, 7, 64, 1500, 8000]),
        st.lists(wide_integers(), max_size=2).map(tuple),
        optional_values([st.tuples(st.just(name), event_counts) for name in select_interruptions(interruptions)]),
    ).map(lambda arguments: Stream(*arguments[:-1], *arguments[-1] or (None, 0)))
