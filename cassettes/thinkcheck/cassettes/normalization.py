"""Changes that recorders make to the text that they save, which must not be attributed to the client."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from thinkcheck.cassettes.interaction import Interaction, get_header, split_body

_TO_ASCII = str.maketrans({"‘": "'", "’": "'", "“": '"', "”": '"', "–": "-", "—": "--", "…": "..."})
_TRAILING_SPACES = re.compile(r"(?<![ \t])[ \t]++$", re.MULTILINE)
_SPACES_IN_JSON = (b" \\n", b"\\t\\n", b' "', b'\\t"')
_MAX_PLACEHOLDER_LENGTH = 64
_PLACEHOLDER = re.compile(
    r"<(?P<tag>[A-Z][A-Z_0-9]+)>|[<\[{]{1,2}(?i:redacted|scrubbed|filtered)[\w :-]{0,40}[>\]}]{1,2}"
    r"|\b[A-Z_]{0,40}(?:REDACTED|SCRUBBED|FILTERED)\w*|\A(?i:redacted|scrubbed|filtered)\Z|\*{4,}"
)


class RecorderNormalizations(NamedTuple):
    """The changes that the recorder may have made to requests."""

    # Dashes and curly quotes converted to ASCII. Such a recorder leaves streams unchanged.
    punctuation: bool = False
    # Line-final spaces removed, as is done to write YAML block scalars.
    trailing_spaces_in_streams: bool = False
    trailing_spaces_in_json: bool = False

    def normalize_reply(self, content: list[Any], streamed: bool) -> tuple[list[Any], list[str]]:
        """Return a reply's `content` as the recorder would save it in a request, and a note for each change."""
        strips_spaces, notes = self.trailing_spaces_in_streams if streamed else self.trailing_spaces_in_json, []
        for is_enabled, normalize, change in (
            (self.punctuation, _normalize_punctuation, "rewritten dashes and quotes"),
            (strips_spaces, _strip_trailing_spaces, "removed line-final spaces"),
        ):
            if is_enabled and (normalized := _map_strings(content, normalize)) != content:
                content = normalized
                notes.append(f"the recorder may have {change}, so they were left out of the comparison")
        return content, notes


class NormalizationDetector:
    """A recorder may apply a normalization unless it would change one of the saved requests."""

    def __init__(self) -> None:
        self._is_rewritten = self._has_wrong_length = False
        self._has_punctuation = self._has_trailing_spaces = False

    def add_interaction(self, interaction: Interaction, new_values: Iterable[bytes]) -> None:
        """`new_values` are the messages and fields of its request, except those that an earlier call had."""
        if not interaction.is_verbatim:
            self._is_rewritten = True
            self._has_wrong_length |= bool(get_header(interaction.request_headers, "content-length"))
        for value in new_values:
            if not self._has_punctuation and (not value.isascii() or b"\\u" in value):
                self._has_punctuation = not _is_normalized(value, _normalize_punctuation)
            if not self._has_trailing_spaces and any(space in value for space in _SPACES_IN_JSON):
                self._has_trailing_spaces = not _is_normalized(value, _strip_trailing_spaces)

    def get_normalizations(self) -> RecorderNormalizations:
        if not self._is_rewritten:
            return RecorderNormalizations()
        spaces = not self._has_trailing_spaces
        # A JSON reply is saved like a request. If it has line-final spaces, only a wrong length points to the recorder.
        return RecorderNormalizations(not self._has_punctuation, spaces, spaces and self._has_wrong_length)


def detect_normalizations(interactions: Iterable[Interaction]) -> RecorderNormalizations:
    detector = NormalizationDetector()
    for interaction in interactions:
        body = split_body(interaction.request_body)
        detector.add_interaction(interaction, [*body.messages, *body.other_fields.values()] if body else ())
    return detector.get_normalizations()


def _is_normalized(data: bytes, normalize: Callable[[str], str]) -> bool:
    try:
        value = json.loads(data)
        return bool(_map_strings(value, normalize) == value)
    except ValueError, RecursionError:
        return True


def _normalize_punctuation(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFKC", text.translate(_TO_ASCII))


def _strip_trailing_spaces(text: str) -> str:
    return _TRAILING_SPACES.sub("", text) if "\n" in text else text


def _map_strings(value: Any, function: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return function(value)
    if isinstance(value, list):
        return [_map_strings(item, function) for item in value]
    if isinstance(value, dict):
        return {key: _map_strings(item, function) for key, item in value.items()}
    return value


def is_placeholder_signature(signature: str) -> bool:
    return not signature or bool(len(signature) < _MAX_PLACEHOLDER_LENGTH and _PLACEHOLDER.search(signature))


def differs_only_by_placeholders(old: Any, new: Any) -> bool:
    """Return True if two JSON values are equal except where one has a placeholder in place of the other's content."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(differs_only_by_placeholders(old[key], new[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(differs_only_by_placeholders, old, new, strict=True))
    return (type(old) is type(new) and old == new) or _matches_template(old, new) or _matches_template(new, old)


def _matches_template(template: Any, value: Any) -> bool:
    """Return True if replacing each placeholder in `template` with some content yields `value`."""
    if not isinstance(template, str):
        return False
    if not isinstance(value, str):
        return value is not None and bool(_PLACEHOLDER.fullmatch(template))
    closing_tags = set(re.findall(r"</(\w+)>", template + value))
    # A token that is in both texts has not replaced anything, and an XML element is not a placeholder.
    spans = [
        match.span()
        for match in _PLACEHOLDER.finditer(template)
        if match["tag"] not in closing_tags and template.count(match[0]) > value.count(match[0])
    ]
    if not spans or not value.startswith(template[: spans[0][0]]):
        return False
    position = spans[0][0]
    for (_, literal_start), (literal_end, _) in pairwise(spans):
        position = value.find(template[literal_start:literal_end], position + 1)
        if position < 0:
            return False
        position += literal_end - literal_start
    suffix = template[spans[-1][1] :]
    return len(value) - len(suffix) > position and value.endswith(suffix)
