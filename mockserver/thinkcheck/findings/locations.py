"""Name where a change is, in terms that are the same in every run. A baseline stores these names.

They omit what the seed, the clock or the length of a conversation decides: indexes, ids, dates and the changed values.
"""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from thinkcheck.common.text import count_common_prefix
from thinkcheck.wire.codec import JSON, encode_sorted_json

_LABEL_WORD_COUNT = 3
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])\s")
_DATE_NAME = (
    r"(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?|Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?"
    r"|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?"
)
_VOLATILE_WORD = re.compile(rf"\d|\b(?:{_DATE_NAME})\b")
# A word ends at whitespace, and after the punctuation of `key=value`, `key:value` and `<tag>value`.
_WORD = re.compile(r"\s*(?:[^\s=:>]+[=:>]*|[=:>]+)")
_POSITION = re.compile(r"\.(?:content\.)?\d+\b")
# The mock generates the keys inside a call's input.
_INPUT_KEYS = re.compile(r"(?<=\.input)\..*", re.DOTALL)
# The start of a tag or a bracketed remark, such as `<system-reminder>` or `[truncated]`, which a client's source has.
_MARKER = re.compile(r"[\s.…]*(?P<marker><[A-Za-z_-]+|\[[\s.…]*[A-Za-z]+)")


def normalize_path(path: str) -> str:
    """Return `path` without array indexes: `messages.3.content.0.citations` is `messages.citations`."""
    return _INPUT_KEYS.sub("", _POSITION.sub("", path)) or "request"


def remove_volatile_words(text: str) -> str:
    return " ".join(word for word in text.split() if not _VOLATILE_WORD.search(word))


def locate_text_changes(field: str, previous: str, current: str) -> tuple[str, ...]:
    """Return a location in `field` for each sentence that changed, named by its unchanged first words.

    A sentence that has no such words, or was added or removed, has the location `field`.
    """
    previous_sentences, current_sentences = (
        set(map(str.strip, _SENTENCE_END.split(text))) for text in (previous, current)
    )
    sides = [
        [list(_iter_labels(sentence)) for sentence in sentences]
        for sentences in (previous_sentences - current_sentences, current_sentences - previous_sentences)
    ]
    previous_labels, current_labels = ({label for labels in side for label in labels} for side in sides)
    shared_labels = previous_labels & current_labels
    longest = {next(filter(shared_labels.__contains__, reversed(labels)), "") for side in sides for labels in side}
    return tuple(sorted(f"{field}: {label}" if label else field for label in longest or {""}))


def locate_block_changes(previous: JSON, current: JSON) -> tuple[str, ...]:
    """Return a location for each field that differs between two forms of a block, with the type of its edit.

    The mock generates the text of a reply, and a tool's result can quote it, so no location contains that text.
    """
    block_type = previous["type"]
    return tuple(
        f"{block_type}.{key}: {_classify_edit(previous.get(key), current.get(key))}"
        for key in sorted(previous.keys() | current.keys())
        if encode_sorted_json(previous.get(key)) != encode_sorted_json(current.get(key))
    )


def locate_marked_text(field: str, text: str) -> str:
    """Return the location of `text`, which the client inserted into `field` or removed from it."""
    marker = _find_marker(text)
    return f"{field}: {marker}" if marker else field


def _find_marker(text: str) -> str:
    match = _MARKER.match(text)
    return match["marker"] + (">" if match["marker"][0] == "<" else "]") if match else ""


def _classify_edit(previous: Any, current: Any) -> str:
    if previous is None or current is None:
        return "added" if previous is None else "removed"
    if isinstance(previous, dict) and isinstance(current, dict):
        added_keys = sorted(current.keys() - previous.keys())
        # A key that replaces another may be derived from a generated one.
        return f"added {', '.join(added_keys)}" if added_keys and previous.keys() <= current.keys() else "edited"
    previous_text, current_text = _get_text(previous), _get_text(current)
    if previous_text == current_text:
        return "edited"
    if "".join(previous_text.split()) == "".join(current_text.split()):
        return "whitespace"
    if previous_text.startswith(current_text):
        return "truncated"
    start = count_common_prefix(previous_text, current_text)
    edit_type = "extended" if previous_text in current_text else "edited"
    # An inserted marker can start with the character that it replaces.
    markers = (_find_marker(current_text[index:]) for index in (start, max(0, start - 1)))
    marker = next((marker for marker in markers if marker and marker[:-1] not in previous_text), "")
    return f"{edit_type} {marker}".rstrip()


def _get_text(value: Any) -> str:
    """Return the text of a string or of a list of blocks."""
    if isinstance(value, list):
        return "\n".join(str(block.get("text", "")) for block in value if isinstance(block, dict))
    return value if isinstance(value, str) else ""


def _iter_labels(sentence: str) -> Iterator[str]:
    """Yield the first word of `sentence`, the first two, and so on, up to a word with a number or a date."""
    label = ""
    words = takewhile(lambda word: not _VOLATILE_WORD.search(word), _WORD.findall(sentence[:200]))
    for _, word in zip(range(_LABEL_WORD_COUNT), words, strict=False):
        label += word
        yield label
        # The rest is the value of this key.
        if word.endswith(("=", ":")):
            return
