"""Decode a body without scanning the messages that it shares with a recent one. Those cost one comparison of bytes.

A placeholder replaces the shared messages. If the decoder finds it as the first message, the replaced bytes were
exactly a run of messages. Once that has located the list in a body, a later body with the same bytes before and after
the list has the same other fields, so only its new messages are decoded.
"""

import os
import re
from bisect import bisect_left

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from thinkcheck.wire import schema
from thinkcheck.wire.codec import check_size

MIN_CACHED_BODY_BYTES = 16 << 10
_MAX_BODIES = 64
# Clients move cache markers over the last few messages, so a body may differ from a cached one in this many.
_VOLATILE_MESSAGE_COUNT = 8

_BODY_DECODER = msgspec.json.Decoder(schema.Body)
_LIST_DECODER = msgspec.json.Decoder(list[Raw])
_PLACEHOLDER = Raw(b'"%b"' % os.urandom(16).hex().encode())
_LIST_START = re.compile(rb'"messages"[ \t\r\n]*:[ \t\r\n]*\[[ \t\r\n]*')
_SEPARATOR = re.compile(rb"[ \t\r\n]*,[ \t\r\n]*")


class CachedBody[T](msgspec.Struct, eq=False):
    """A body with the `value` that was derived from it."""

    body: schema.Body
    # The bytes before the first message, and the rest.
    head: memoryview
    rest: memoryview
    # The offsets in `rest` of the start of the first message, and then of the end of each message.
    offsets: list[int]
    # Whether a placeholder has shown that those are in the list `messages`, and not in a field that resembles it.
    is_verified: bool
    # The number of messages that a body must share with this one, and the last of them, which is compared first.
    stable_count: int
    probe: memoryview
    probe_offset: int
    # The result of `check_size`.
    max_value_count: int
    value: T


class SharedMessages[T](msgspec.Struct):
    """The first `count` messages of `cached`, which another body has at the offset `start`."""

    cached: CachedBody[T]
    start: int
    count: int
    # Whether that body also has the other fields of `cached`.
    has_same_fields: bool


class RawMessages[T](list[Raw]):
    """The messages of the body `data`."""

    __slots__ = ("data", "max_value_count", "shared")
    data: bytes
    max_value_count: int
    shared: SharedMessages[T] | None


class BodyCache[T]:
    """The latest body of each recent conversation, within `budget` bytes."""

    def __init__(self, budget: int) -> None:
        self._budget, self._size = budget, 0
        # The size of each body, oldest first.
        self._sizes: dict[CachedBody[T], int] = {}

    def decode_body(self, data: bytes) -> schema.Body:
        """Implements `PartParser.decode_body`. If `data` can be cached, `messages` is a `RawMessages`."""
        is_cacheable = MIN_CACHED_BODY_BYTES <= len(data) <= self._budget
        if is_cacheable and (shared := self._find_shared_messages(data)) and (body := _decode_rest(data, shared)):
            return body
        max_value_count = check_size(data)
        body = _BODY_DECODER.decode(data)
        if is_cacheable:
            body.messages = _build_raw_messages(data, max_value_count, None, body.messages)
        return body

    def _find_shared_messages(self, data: bytes) -> SharedMessages[T] | None:
        """Look for each body's messages at their earlier offset, and then where the list seems to start in `data`."""
        shared = self._find_at_offset(data, None)
        if not shared and (list_start := _LIST_START.search(data)):
            return self._find_at_offset(data, list_start.end())
        return shared

    def _find_at_offset(self, data: bytes, offset: int | None) -> SharedMessages[T] | None:
        for cached in reversed(self._sizes):
            start = offset or len(cached.head)
            has_probe = data.startswith(cached.probe, start + cached.probe_offset)
            if has_probe and (shared := _compare_messages(data, start, cached)):
                return shared
        return None

    def add_body(self, body: schema.Body, messages: RawMessages[T], value: T) -> None:
        """Cache `body` in place of the one that it continues. Its new `messages` must no longer refer to its buffer."""
        data, shared, messages.shared = messages.data, messages.shared, None
        if not messages:
            return
        start = shared.start if shared else data.find(messages[0])
        offsets = shared.cached.offsets[: shared.count + 1] if shared else [0, len(messages[0])]
        for message in messages[len(offsets) - 1 :]:
            separator = _SEPARATOR.match(data, start + offsets[-1])
            if not (separator and data.startswith(message, separator.end())):
                return
            offsets.append(separator.end() - start + len(message))
        head, rest = memoryview(data)[:start], memoryview(data)[start:]
        count = max(len(messages) - _VOLATILE_MESSAGE_COUNT, (len(messages) + 1) // 2)
        probe_offset, is_verified = offsets[count - 1], shared is not None
        probe = rest[probe_offset : offsets[count]]
        cached = CachedBody(
            body, head, rest, offsets, is_verified, count, probe, probe_offset, messages.max_value_count, value
        )
        self._sizes[cached] = len(data)
        self._size += len(data) - (self._sizes.pop(shared.cached, 0) if shared else 0)
        while self._size > self._budget or len(self._sizes) > _MAX_BODIES:
            self._size -= self._sizes.pop(next(iter(self._sizes)))


def _compare_messages[T](data: bytes, start: int, cached: CachedBody[T]) -> SharedMessages[T] | None:
    """Return the messages of `cached` that `data` has at the offset `start`, unless they are too few."""
    rest, offsets, count = cached.rest, cached.offsets, len(cached.offsets) - 1
    stable_end = offsets[cached.stable_count]
    if not data.startswith(rest[:stable_end], start):
        return None

    def differs_before(end: int) -> bool:
        return not data.startswith(rest[stable_end:end], start + stable_end)

    if differs_before(offsets[-1]):
        count = bisect_left(offsets, True, cached.stable_count + 1, key=differs_before) - 1
    has_same_head = start == len(cached.head) and data.startswith(cached.head)
    has_same_tail = data.endswith(rest[offsets[-1] :], start + offsets[count])
    return SharedMessages(cached, start, count, cached.is_verified and has_same_head and has_same_tail)


def _decode_rest[T](data: bytes, shared: SharedMessages[T]) -> schema.Body | None:
    """Return the body `data`, or None if it is invalid or its list does not start with the `shared` messages."""
    cached, view = shared.cached, memoryview(data)
    end = shared.start + cached.offsets[shared.count]
    max_value_count = check_size(data, range(shared.start, end), cached.max_value_count)
    try:
        if shared.has_same_fields:
            new_data = view[end : cached.offsets[-1] - len(cached.rest)]
            body = replace(cached.body, messages=_LIST_DECODER.decode(b"".join([b"[", _PLACEHOLDER, new_data, b"]"])))
        else:
            body = _BODY_DECODER.decode(b"".join([view[: shared.start], _PLACEHOLDER, view[end:]]))
    except msgspec.MsgspecError, UnicodeDecodeError:
        return None
    if body.messages[:1] != [_PLACEHOLDER] or shared.count + len(body.messages) - 1 > schema.MAX_MESSAGES:
        return None
    body.messages = _build_raw_messages(data, max_value_count, shared, body.messages[1:])
    return body


def _build_raw_messages[T](
    data: bytes, max_value_count: int, shared: SharedMessages[T] | None, new_messages: list[Raw]
) -> RawMessages[T]:
    messages: RawMessages[T] = RawMessages(shared.cached.body.messages if shared else ())
    messages[shared.count if shared else 0 :] = new_messages
    messages.data, messages.max_value_count, messages.shared = data, max_value_count, shared
    return messages
