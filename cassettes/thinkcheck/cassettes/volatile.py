"""Values such as dates, which differ between a recording and its replay without changing the request's meaning.

They are masked only to select a recorded reply. The prefix check sees the real values.
"""

import re
from collections.abc import Iterable
from typing import Any

from thinkcheck.binding.canonical import canonicalize_block, canonicalize_system, canonicalize_tool
from thinkcheck.binding.digests import compute_digest
from thinkcheck.binding.history import Snapshot
from thinkcheck.common.text import escape_text
from thinkcheck.wire.codec import encode_sorted_json

type VolatilePatterns = Iterable[str | re.Pattern[str]] | str | re.Pattern[str]

_WEEKDAY = r"(?:(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day|(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?=,? +\w))"
_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?"
    r"|(?:Oct|Nov|Dec)(?:ober|ember)?)"
)
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_TIME = (
    r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s?[AaPp][Mm]\b)?(?:Z|[+-]\d\d:?\d\d| (?:UTC|GMT|[A-Z]{1,2}[SD]T|[CEW]ET)\b)?"
)
_PRESETS = {
    "date": re.compile(
        rf"\b(?:\d{{4}}([-/])\d\d\1\d\d(?:[T ]{_TIME})?|\d\d?([./])\d\d?\2\d{{4}}"
        rf"|{_MONTH}\.? +{_DAY}(?:,? \d{{4}})?|{_DAY} {_MONTH}(?:,? \d{{4}})?|{_MONTH} \d{{4}}|{_WEEKDAY})(?![^\W_])"
    ),
    "time": re.compile(rf"(?<![\d:]){_TIME}"),
    "uuid": re.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"),
}
PRESET_NAMES = tuple(_PRESETS)


def find_volatile_value(text: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.search(text) for pattern in _PRESETS.values())), None)


class VolatileMask:
    def __init__(self, patterns: VolatilePatterns) -> None:
        """Each of `patterns` is a regular expression, or one of `PRESET_NAMES`."""
        values = [patterns] if isinstance(patterns, str | re.Pattern) else patterns
        try:
            self.patterns = [_PRESETS.get(str(value)) or re.compile(value) for value in values]
        except (re.error, TypeError) as error:
            names = ", ".join(PRESET_NAMES)
            raise ValueError(escape_text(f"`volatile` takes regular expressions, or {names}: {error}.")) from None
        self._digests: dict[bytes, bytes] = {}

    def mask_value(self, value: Any) -> Any:
        """Return a copy of the JSON `value` with a fixed character in place of each match."""
        if isinstance(value, dict):
            is_media = value.get("type") == "base64"
            return value if is_media else {key: self.mask_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.mask_value, value))
        for pattern in self.patterns if isinstance(value, str) else ():
            value = pattern.sub("\0", value)
        return value

    def compute_key(self, snapshot: Snapshot) -> bytes:
        """Return a digest of the masked `system`, `tools` and content of `snapshot`."""
        root = snapshot.root
        root_key = root.system_digest + root.tools_digest + b"".join(root.deferred_tools.values())
        if root_key not in self._digests:
            tools = {name: canonicalize_tool(tool) for name, tool in snapshot.tools.by_name.items()}
            self._digests[root_key] = self._compute_digest([canonicalize_system(snapshot.system), tools])
        blocks = [block for _, block in snapshot.iter_blocks() if not block.is_thinking]
        for block in blocks:
            if block.digest not in self._digests:
                self._digests[block.digest] = self._compute_digest([block.role, canonicalize_block(block.data)])
        return compute_digest(b"".join([self._digests[root_key], *[self._digests[block.digest] for block in blocks]]))

    def _compute_digest(self, value: Any) -> bytes:
        return compute_digest(encode_sorted_json(self.mask_value(value)))
