"""Format the differences between two JSON values, or two lists of blocks."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any
from unicodedata import normalize

from thinkcheck.binding.digests import Block
from thinkcheck.common.secrets import DISPLAY_PLACEHOLDER, is_secret_field
from thinkcheck.common.text import (
    DEFAULT_WIDTH,
    escape_text,
    format_count,
    format_value,
    format_value_pair,
    truncate_text,
)
from thinkcheck.findings.word_diff import Segment, diff_words

_ABSENT = "(absent)"
_MAX_DIFFERENCES = 3
_MAX_BLOCKS = 12
_MAX_HUNKS = 5


class _TextOperator:
    """Reports a changed string to DeepDiff, whose own line diff of it is quadratic."""

    def match(self, level: Any) -> bool:
        return isinstance(level.t1, str) and isinstance(level.t2, str)

    def give_up_diffing(self, level: Any, diff_instance: Any) -> bool:
        if level.t1 != level.t2:
            diff_instance.custom_report_result("values_changed", level)
        return True


def format_differences(old: Any, new: Any, labels: tuple[str, str], *, is_complete: bool = False) -> list[str]:
    """Return lines that show the differences between the JSON values `old` and `new`: the first few, or all."""
    differences = _iter_differences(old, new, labels, None if is_complete else _MAX_HUNKS)
    try:
        return [line for lines in islice(differences, None if is_complete else _MAX_DIFFERENCES) for line in lines]
    except RecursionError:
        return ["(nested too deeply to compare)"]


def find_differences(old: Any, new: Any) -> list[Any]:
    """Return a `DiffLevel` of DeepDiff for each difference, ordered by path. Its own order varies by process."""
    from deepdiff import DeepDiff  # Slow to import, and needed only for a finding.

    tree = DeepDiff(
        old,
        new,
        view="tree",
        ignore_private_variables=False,
        zip_ordered_iterables=True,
        threshold_to_diff_deeper=0,
        custom_operators=[_TextOperator()],
    )
    levels = [level for levels in tree.values() for level in levels]
    return sorted(levels, key=lambda level: level.path(output_format="list"))


def _iter_differences(old: Any, new: Any, labels: tuple[str, str], max_hunks: int | None) -> Iterator[list[str]]:
    from deepdiff.helper import notpresent

    for level in find_differences(old, new):
        steps = list(map(str, level.path(output_format="list")))
        path, values = ".".join(steps), (level.t1, level.t2)
        location = f"{escape_text(truncate_text(path))}: " if path else ""
        if steps and any(is_secret_field(steps[-1], value) for value in values):
            texts = [_ABSENT if value is notpresent else DISPLAY_PLACEHOLDER for value in values]
        elif any(value is notpresent for value in values):
            texts = [_ABSENT if value is notpresent else format_value(value) for value in values]
        elif lines := _format_long_texts(*values, labels, location, max_hunks):
            yield lines
            continue
        else:
            texts = list(format_value_pair(*values))
        yield format_labeled_values(labels, (location + texts[0], location + texts[1]))


def _format_long_texts(old: Any, new: Any, labels: tuple[str, str], location: str, max_hunks: int | None) -> list[str]:
    """Return a word diff with carets under the changes, or no lines unless both values are texts and one is long."""
    if not (isinstance(old, str) and isinstance(new, str)) or max(len(old), len(new)) <= DEFAULT_WIDTH:
        return []
    hunks: list[list[Segment]] = [[]]
    for segment in diff_words(old, new, change_length=DEFAULT_WIDTH):
        hunks[-1].append(segment)
        if segment.kind == "same" and segment.omitted_length:
            hunks.append([segment])
    hunks = [hunk for hunk in hunks if any(segment.kind != "same" for segment in hunk)]
    lines = []
    for hunk in hunks[:max_hunks]:
        sides = [_format_hunk(hunk, kind, str) for kind in ("removed", "added")]
        if normalize("NFKC", sides[0][0]) == normalize("NFKC", sides[1][0]):
            sides = [_format_hunk(hunk, kind, _escape_non_ascii) for kind in ("removed", "added")]
        labeled = format_labeled_values(labels, (location + sides[0][0], location + sides[1][0]))
        for line, (text, carets) in zip(labeled, sides, strict=True):
            lines += [line, " " * (len(line) - len(text)) + carets] if carets else [line]
    if hidden_count := len(hunks) - len(hunks[:max_hunks]):
        lines.append(f"and {format_count(hidden_count, 'more change')} in this text")
    return lines


def _format_hunk(hunk: list[Segment], kind: str, escape: Callable[[str], str]) -> tuple[str, str]:
    """Return the quoted side of `hunk` that has the segments of `kind`, and a line with carets under those."""
    text, carets = '"', " "
    for segment in hunk:
        if segment.kind in ("same", kind):
            part = "…" if segment.omitted_length else escape(format_value(segment.text, len(segment.text))[1:-1])
            text, carets = text + part, carets + ("^" if segment.kind == kind else " ") * len(part)
    return text + '"', carets.rstrip()


def _escape_non_ascii(text: str) -> str:
    return text.encode("ascii", "backslashreplace").decode()


def format_labeled_values(labels: tuple[str, str], values: tuple[str, str]) -> list[str]:
    width = max(map(len, labels))
    return [f"{label:<{width}}  {value}" for label, value in zip(labels, values, strict=True)]


def format_blocks(blocks: list[Block], issued_blocks: list[Block]) -> str:
    """Return `blocks` as one line. Thinking blocks are numbered by their order in `issued_blocks`."""
    signatures = [block.signature for block in issued_blocks if block.is_thinking]
    numbers = {signature: number for number, signature in enumerate(signatures, 1)}
    parts = []
    for block in blocks[:_MAX_BLOCKS]:
        if block.is_thinking:
            parts.append(f"{block.kind}#{numbers.get(block.signature, '?')}")
        elif block.kind == "text":
            parts.append(f"text {format_value(block.data['text'], 24 if len(blocks) > 1 else DEFAULT_WIDTH)}")
        else:
            parts.append(block.kind)
    if len(blocks) > _MAX_BLOCKS:
        parts.append(f"and {len(blocks) - _MAX_BLOCKS} more")
    return "  ".join(parts) or "(nothing)"
