"""What a run did not exercise, with the next step for each item."""

import textwrap
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

import msgspec

from thinkcheck.common.secrets import redact_text
from thinkcheck.common.text import escape_text, truncate_text
from thinkcheck.findings.records import Exchange

FEATURE_HINT = "If your application uses this feature, enable it in the test."
STREAMING_HINT = "If your application streams, run the test with streaming too."
DISPLAY_HINT = 'If your application uses the thinking display "{}", run the test with that too.'
TOOL_HINT = "Name each tool that is safe to run, with --tool or tools=."
RECOVERY_HINT = "If your application handles this, run that code in the test."
_PROMPT_HINT = "Send a second prompt in the same conversation, or use `run --prompts 3`."
_MAX_NAMES_SHOWN = 8


class NotExercised(msgspec.Struct, frozen=True):
    """Something that the verdict does not cover."""

    # The name of a scenario or a tool, or `second-prompt`, `streaming`, `display` or `history`.
    name: str
    hint: str
    kind: Literal["scenario", "tool", "client"]


def find_called_tools(exchanges: Iterable[Exchange]) -> list[str]:
    blocks = (block for exchange in exchanges if exchange.reply for block in exchange.reply.blocks)
    return sorted({redact_text(str(block.data.get("name"))) for block in blocks if block.kind == "tool_use"})


def find_gaps(exchanges: Sequence[Exchange], called_tools: Collection[str]) -> list[NotExercised]:
    """Return the client tools and the client behavior that the answered requests among `exchanges` did not show."""
    replies = [exchange.reply for exchange in exchanges if exchange.reply]
    if not replies:
        return []
    tool_lists = {id(reply.snapshot.tools): reply.snapshot.tools.definitions for reply in replies}
    names = (redact_text(tool["name"]) for tools in tool_lists.values() for tool in tools if "input_schema" in tool)
    gaps = [NotExercised(name, TOOL_HINT, "tool") for name in dict.fromkeys(names) if name not in called_tools]
    if not any(exchange.opens_turn for exchange in exchanges):
        gaps.append(NotExercised("second-prompt", _PROMPT_HINT, "client"))
    if not any(exchange.streamed for exchange in exchanges):
        gaps.append(NotExercised("streaming", STREAMING_HINT, "client"))
    has_text = {bool(block.data["thinking"]) for reply in replies for block in reply.blocks if block.kind == "thinking"}
    if len(has_text) == 1:
        hint = DISPLAY_HINT.format("omitted" if True in has_text else "summarized")
        gaps.append(NotExercised("display", hint, "client"))
    return gaps


class Gaps(msgspec.Struct, frozen=True):
    """The part of a report that `merge_gaps` needs, in a form that can be sent between processes."""

    not_exercised: list[NotExercised]
    tools_called: list[str]
    scenario: str | None
    # False if no reply shows what the client does.
    has_traffic: bool


def merge_gaps(runs: Sequence[Gaps]) -> list[NotExercised]:
    """Return what none of `runs` exercised."""
    exercised = {("tool", name) for run in runs for name in run.tools_called}
    for run in runs:
        missing = {(gap.kind, gap.name) for gap in run.not_exercised}
        shown = [("client", name) for name in ("second-prompt", "streaming", "display", "history") if run.has_traffic]
        exercised |= {("scenario", run.scenario or ""), *shown} - missing
    # Each run names the display that it lacks, so two different hints mean that both displays were used.
    display_hints = {
        gap.hint for run in runs for gap in run.not_exercised if (gap.kind, gap.name) == ("client", "display")
    }
    if len(display_hints) > 1:
        exercised.add(("client", "display"))
    gaps = {(gap.kind, gap.name): gap for run in reversed(runs) for gap in run.not_exercised}
    keys = dict.fromkeys((gap.kind, gap.name) for run in runs for gap in run.not_exercised)
    return [gaps[key] for key in keys if key not in exercised]


def format_gaps(gaps: Sequence[NotExercised]) -> str:
    """Return the section on `gaps`, with one entry for each hint, or "" if there are none."""
    names_by_hint: dict[str, list[str]] = {}
    for gap in sorted(gaps, key=lambda gap: ("client", "tool", "scenario").index(gap.kind)):
        name = escape_text(truncate_text(gap.name))
        names_by_hint.setdefault(gap.hint, []).append(f"tool {name}" if gap.kind == "tool" else name)
    lines = []
    for hint, names in names_by_hint.items():
        if len(names) > _MAX_NAMES_SHOWN + 1:
            names[_MAX_NAMES_SHOWN:] = [f"and {len(names) - _MAX_NAMES_SHOWN} more"]
        entry = f"{', '.join(names)}: {hint}"
        lines += textwrap.wrap(entry, 118, subsequent_indent="  ", break_on_hyphens=False)
    return "\n  ".join(["Not exercised", *lines]) if lines else ""
