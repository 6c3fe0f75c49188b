"""The result of comparing two requests, and its text format."""

from collections.abc import Iterable
from typing import Any

import msgspec

from thinkcheck.common.text import format_count
from thinkcheck.findings import Finding

_MAX_LISTED_BLOCKS = 6


class Difference(msgspec.Struct, frozen=True, kw_only=True):
    """One change between two requests. Paths index the second request, and credentials are redacted."""

    path: str
    cause: str
    message: str
    # The JSON values, without what the check ignores. None if one is absent.
    old: Any
    new: Any
    fix: str
    recipe: str | None
    # The paths of the thinking blocks that fail the check because of it.
    invalidates: list[str]

    def __str__(self) -> str:
        paths = self.invalidates
        listed = paths if len(paths) <= _MAX_LISTED_BLOCKS else [*paths[: _MAX_LISTED_BLOCKS - 1], "…", paths[-1]]
        effect = f"Invalidates {format_count(len(paths), 'thinking block')}: {', '.join(listed)}"
        lines = [*self.message.split("\n"), effect if paths else "Invalidates no thinking block of this request."]
        finding = Finding(kind="", cause=self.cause, request=0, path="", message="", fix="", recipe=self.recipe)
        lines += [f"Fix: {self.fix}", f"Details: {finding.explain_command}"]
        return "\n  ".join([f"{self.cause}  at {self.path}", *lines])


class RequestDiff(list[Difference]):
    """The differences, in the order of the request. It is empty if the second request only extends the first."""

    def __init__(self, differences: Iterable[Difference], notes: Iterable[str]) -> None:
        super().__init__(differences)
        # What is known to be harmless, or is outside the prefix check.
        self.notes = list(notes)

    @property
    def invalidated_blocks(self) -> list[str]:
        return list(dict.fromkeys(path for difference in self for path in difference.invalidates))

    def to_dict(self) -> dict[str, Any]:
        differences = msgspec.to_builtins(list(self))
        return {"verdict": "broken" if self else "intact", "differences": differences, "notes": self.notes}

    def __str__(self) -> str:
        summary = "No differences: the second request only extends the first."
        if self:
            blocks = format_count(len(self.invalidated_blocks), "thinking block")
            summary = f"{format_count(len(self), 'difference')}; {blocks} invalidated."
        return "\n\n".join([*map(str, self), *(f"note  {note}" for note in self.notes), summary])
