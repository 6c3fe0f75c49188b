"""The condition in which the wall clock of the code under test advances between requests."""

import re
from datetime import UTC, datetime

from thinkcheck.common.text import format_count, format_value
from thinkcheck.replies.applicability import Skip
from thinkcheck.replies.conditions.base import AcceptedRequest, Condition
from thinkcheck.replies.message import UnsignedReply
from thinkcheck.wire.codec import encode_json

# Every field of a timestamp changes. Larger or more jumps could make an application delete data as expired.
_DAY_JUMP_SECONDS, _MAX_DAY_JUMPS = 25 * 3600 + 61, 3
_MINUTE_JUMP_SECONDS, _MAX_MINUTE_JUMPS = 61, 12
_CLOCK_HINT = "Install libfaketime, or check by hand that no date or time is rendered again."


class AdvancingClock(Condition):
    """Advances the clock by over a day at the first reply and after every other turn, and otherwise by a minute.

    Removing thinking after a change of the date is the documented remedy. Doing so every minute is a loss.
    """

    _minute_jump_count = _day_jump_count = 0
    _date_description = ""

    def observe_request(self, accepted: AcceptedRequest) -> None:
        is_continuation = self.is_triggered and accepted.exchange.last_match is not None
        self.is_exercised |= is_continuation and self.settings.clock.has_moved
        self.permits_rewrite &= not is_continuation
        if not (self.is_exercised or self._date_description):
            self._date_description = _describe_current_date(accepted)

    def edit_reply(self, accepted: AcceptedRequest, reply: UnsignedReply) -> None:
        if not accepted.context.is_thinking and not accepted.context.is_between_tools:
            return
        is_day_due = not self.is_triggered or (reply.stop_reason != "tool_use" and accepted.prompt_number % 2 == 1)
        self.is_triggered = True
        if is_day_due and self._day_jump_count < _MAX_DAY_JUMPS:
            self._day_jump_count, self.permits_rewrite = self._day_jump_count + 1, True
            self.settings.clock.advance(_DAY_JUMP_SECONDS)
        elif self._minute_jump_count < _MAX_MINUTE_JUMPS:
            self._minute_jump_count += 1
            self.settings.clock.advance(_MINUTE_JUMP_SECONDS)

    def describe_extent(self) -> str:
        return f"the clock advanced by {format_count(self._day_jump_count, 'day')}"

    def get_skip(self) -> Skip:
        if self.settings.clock.has_moved or not self.is_triggered:
            return super().get_skip()
        message = f"The clock of the code under test could not be moved. {self._date_description}"
        return Skip(message.strip(), hint=f"{self._date_description} {_CLOCK_HINT}".strip())


def _describe_current_date(accepted: AcceptedRequest) -> str:
    """Return a sentence that locates the current date or time in the request, or "" if it has none."""
    request, pattern = accepted.request, _build_date_pattern()
    parts = {"system": request.system.blocks, "tools": request.tools.definitions} | {
        f"messages.{index}": message.blocks for index, message in enumerate(request.messages) if message.role == "user"
    }
    for path, value in parts.items():
        if match := pattern.search(encode_json(value).decode()):
            return f"The current date or time, {format_value(match[0])}, is in {path}."
    return ""


def _build_date_pattern() -> re.Pattern[str]:
    """Return a pattern for the common formats of the current date and time, local and in UTC."""
    alternatives = []
    for now in (datetime.now(), datetime.now(UTC)):
        year, month, day, name = now.year, f"0?{now.month}", f"0?{now.day}", rf"{now:%b}[a-z]*\.?"
        ordinal = f"{day}(?:st|nd|rd|th)?"
        alternatives += [
            f"{year}[-/.]?{month}[-/.]?{day}",
            f"(?:{month}[-/.]{day}|{day}[-/.]{month})[-/.]{year}",
            f"(?:{name} +{ordinal}|{ordinal} {name})(?:,? {year})?",
            f"{name},? {year}",
            f"{now:%H:%M}",
            rf"{int(now.timestamp()) // 1000}\d{{3}}(?:\d{{3}})?",
        ]
    return re.compile(rf"(?<!\d)(?:{'|'.join(alternatives)})(?!\d)", re.IGNORECASE)
