"""Compare two texts word by word, in time that depends on the size of the changes and not on their distance.

The scan skips equal text, and after each difference searches for the nearest point at which the texts agree again.
Only the short span in between goes to `SequenceMatcher`, which is quadratic.
"""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import accumulate, islice
from typing import Literal, NamedTuple

from thinkcheck.common.secrets import redact_text

# The limit splits base64, and scripts that have no spaces.
_MAX_WORD_LENGTH = 30
_TOKEN = re.compile(rf"\w{{1,{_MAX_WORD_LENGTH}}}|.", re.DOTALL)
_WORD_END = re.compile(rf"\w{{1,{_MAX_WORD_LENGTH}}}\Z")
_WORD_START = re.compile(rf"\w{{1,{_MAX_WORD_LENGTH}}}")
# The texts agree again after this many equal tokens or, beyond the largest window, this many equal characters.
_ANCHOR_TOKEN_COUNT, _ANCHOR_LENGTH = 10, 64
_WINDOW_LENGTHS = (256, 4096)
_MAX_ALIGNED_TOKENS = 200
_MIN_SIMILARITY = 0.6
_MIN_GAP_LENGTH = 20


class Segment(NamedTuple):
    kind: Literal["same", "removed", "added"]
    text: str
    # If not 0, `text` is empty, and this many characters of the same `kind` were omitted.
    omitted_length: int = 0


class _Change(NamedTuple):
    old_start: int
    old_end: int
    new_start: int
    new_end: int


def diff_words(
    old: str, new: str, *, context_length: int = 30, change_length: int = 200, max_changes: int = 50
) -> list[Segment]:
    """Return the segments of the redacted `old` and `new` in order, or an empty list if those are equal.

    Each change has `context_length` characters on either side. Removed or added text beyond `change_length`
    characters loses its middle. Whatever follows the first `max_changes` changes is returned as one more change.
    """
    old, new = redact_text(old), redact_text(new)
    changes = _iter_changes(old, new)
    listed = list(islice(changes, max_changes))
    if remainder := next(changes, None):
        listed.append(_trim_suffix(old, new, remainder._replace(old_end=len(old), new_end=len(new))))
    segments: list[Segment] = []
    position, half_length = 0, change_length // 2
    for index, change in enumerate(listed):
        same_text = old[position : change.old_start]
        segments += _shorten(Segment("same", same_text), context_length if index else 0, context_length)
        segments += _shorten(Segment("removed", old[change.old_start : change.old_end]), half_length, half_length)
        segments += _shorten(Segment("added", new[change.new_start : change.new_end]), half_length, half_length)
        position = change.old_end
    return segments and segments + _shorten(Segment("same", old[position:]), context_length, 0)


def _shorten(segment: Segment, head_length: int, tail_length: int) -> list[Segment]:
    kind, text, _ = segment
    omitted_length = len(text) - head_length - tail_length
    parts = [segment]
    if omitted_length > _MIN_GAP_LENGTH:
        tail = text[len(text) - tail_length :]
        parts = [Segment(kind, text[:head_length]), Segment(kind, "", omitted_length), Segment(kind, tail)]
    return [part for part in parts if part.text or part.omitted_length]


def _iter_changes(old: str, new: str) -> Iterator[_Change]:
    old_index = new_index = 0
    while True:
        length = _count_equal_characters(old, old_index, new, new_index)
        if old_index + length == len(old) and new_index + length == len(new):
            return
        if _WORD_START.match(old, old_index + length) or _WORD_START.match(new, new_index + length):
            word = _WORD_END.search(old, old_index + max(0, length - _MAX_WORD_LENGTH), old_index + length)
            length -= len(word[0]) if word else 0
        old_start, new_start = old_index + length, new_index + length
        old_index, new_index = _find_anchor(old, old_start, new, new_start)
        yield from _split_change(old, new, _trim_suffix(old, new, _Change(old_start, old_index, new_start, new_index)))


def _count_equal_characters(old: str, old_start: int, new: str, new_start: int) -> int:
    """Compare slices of decreasing size, since a text can have millions of characters."""
    length, limit = 0, min(len(old) - old_start, len(new) - new_start)
    for size in (4096, 64, 1):
        while length + size <= limit and new.startswith(
            old[old_start + length : old_start + length + size], new_start + length
        ):
            length += size
    return length


def _trim_suffix(old: str, new: str, change: _Change) -> _Change:
    """Return `change` without the whole words with which both of its sides end."""
    removed, added = old[change.old_start : change.old_end], new[change.new_start : change.new_end]
    length = _count_equal_characters(removed[::-1], 0, added[::-1], 0)
    if any(length < len(text) and _WORD_START.match(text, len(text) - length - 1) for text in (removed, added)):
        word = _WORD_START.match(removed, len(removed) - length)
        length -= len(word[0]) if word else 0
    return change._replace(old_end=change.old_end - length, new_end=change.new_end - length)


def _find_anchor(old: str, old_start: int, new: str, new_start: int) -> tuple[int, int]:
    """Return the nearest indexes after a difference at which `old` and `new` agree again, or else their lengths."""
    for window in _WINDOW_LENGTHS:
        old_offsets = _index_token_runs(old[old_start : old_start + window])
        new_offsets = _index_token_runs(new[new_start : new_start + window])
        if pairs := [(old_offsets[run], new_offsets[run]) for run in old_offsets.keys() & new_offsets.keys()]:
            old_offset, new_offset = min(pairs, key=lambda pair: (sum(pair), pair))
            if old_offset or new_offset:
                return old_start + old_offset, new_start + new_offset
    anchors, offset = [(len(old), len(new))], _ANCHOR_LENGTH
    while old_start + offset + _ANCHOR_LENGTH <= len(old):
        if (index := new.find(old[old_start + offset : old_start + offset + _ANCHOR_LENGTH], new_start)) >= 0:
            anchors.append((old_start + offset, index))
        offset += offset // 2
    return min(anchors, key=sum)


def _index_token_runs(text: str) -> dict[str, int]:
    """Return the first offset of each run of `_ANCHOR_TOKEN_COUNT` tokens in `text`."""
    offsets = [0, *accumulate(map(len, _TOKEN.findall(text)))]
    spans = zip(offsets, offsets[_ANCHOR_TOKEN_COUNT:], strict=False)
    return {text[start:end]: start for start, end in reversed(list(spans))}


def _split_change(old: str, new: str, change: _Change) -> list[_Change]:
    """Return the word-level changes within `change`, or `change` itself if it is long or mostly different."""
    old_tokens, new_tokens = (
        [match[0] for match in islice(_TOKEN.finditer(text, start, end), _MAX_ALIGNED_TOKENS + 1)]
        for text, start, end in ((old, *change[:2]), (new, *change[2:]))
    )
    if max(len(old_tokens), len(new_tokens)) > _MAX_ALIGNED_TOKENS:
        return [change]
    old_offsets = list(accumulate(map(len, old_tokens), initial=change.old_start))
    new_offsets = list(accumulate(map(len, new_tokens), initial=change.new_start))
    matcher = SequenceMatcher(None, old_tokens, new_tokens, autojunk=False)
    if matcher.ratio() < _MIN_SIMILARITY and len(old_tokens) + len(new_tokens) > 4 * _ANCHOR_TOKEN_COUNT:
        return [change]
    changes: list[_Change] = []
    for opcode, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if opcode == "equal":
            continue
        part = _Change(old_offsets[old_start], old_offsets[old_end], new_offsets[new_start], new_offsets[new_end])
        # Adjacent changed words are one change.
        if changes and old[changes[-1].old_end : part.old_start].isspace():
            part = changes.pop()._replace(old_end=part.old_end, new_end=part.new_end)
        changes.append(part)
    return changes
