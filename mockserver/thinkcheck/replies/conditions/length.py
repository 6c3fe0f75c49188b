"""Conditions of length: a long tool loop, a long conversation, and a nearly full context window."""

from collections.abc import Sequence

from thinkcheck.binding.history import History
from thinkcheck.replies.applicability import ReplyContext, Skip, check_callable_tools
from thinkcheck.replies.conditions.base import (
    MORE_PROMPTS_HINT,
    AcceptedRequest,
    Condition,
    list_message_digests,
    starts_with,
)
from thinkcheck.replies.message import CHARACTERS_PER_TOKEN, UnsignedReply
from thinkcheck.replies.options import Settings
from thinkcheck.replies.scenarios import Scenario

_MIN_LOOP_ROUNDS = 3
_MIN_MESSAGE_COUNT = 41
# Fractions of the context window: the usage that is reported, and the real size of a padded history.
_REPORTED_FRACTION, _PADDED_FRACTION = 0.99, 0.96
_PADDING_SENTENCE = " The mock made this answer long, so that the conversation fills the context window."


class LongToolLoop(Condition):
    """Calls a tool in every reply of the first tool loop, until the client ends it or `max_tool_calls` is reached."""

    permits_rewrite = False
    _has_ended = False
    _round_count = 0

    def check_applicability(self, context: ReplyContext) -> Skip | None:
        return check_callable_tools(context)

    def observe_request(self, accepted: AcceptedRequest) -> None:
        self._round_count = max(self._round_count, accepted.context.round_count)
        self.is_exercised |= self.is_triggered and self._round_count >= _MIN_LOOP_ROUNDS

    def get_round_limit(self, accepted: AcceptedRequest) -> int:
        return 0 if self._has_ended else self.settings.max_tool_calls

    def edit_reply(self, accepted: AcceptedRequest, reply: UnsignedReply) -> None:
        if reply.stop_reason == "tool_use":
            self.is_triggered = True
        elif self.is_triggered and accepted.context.round_count:
            self._has_ended = self.is_exercised = True

    def describe_extent(self) -> str:
        is_at_limit = self._round_count >= self.settings.max_tool_calls
        return f"the mock ended the loop at max_tool_calls, {self._round_count}" if is_at_limit else ""

    def get_skip(self) -> Skip:
        return Skip(f"No tool loop reached {_MIN_LOOP_ROUNDS} rounds.", hint="Run your own tool loop in the test.")


class LongConversation(Condition):
    """Calls tools until the conversation has over 40 messages."""

    permits_rewrite = False

    def __init__(self, scenario: Scenario, settings: Settings) -> None:
        super().__init__(scenario, settings)
        self._continued_digests: set[bytes] = set()
        self._message_count = 0

    def observe_request(self, accepted: AcceptedRequest) -> None:
        self.is_triggered = True
        if accepted.exchange.last_match:
            self._continued_digests.add(accepted.history.prefix_digest)
        # A client that summarizes correctly may never send that many messages in one request.
        self._message_count = max(
            self._message_count, len(accepted.request.messages), 2 * len(self._continued_digests) + 1
        )
        self.is_exercised = self._message_count >= _MIN_MESSAGE_COUNT

    def get_round_limit(self, accepted: AcceptedRequest) -> int | None:
        # A driver that sends `prompt_count` prompts needs no long loop, which could exceed its step limit.
        if self.settings.was_prompt_count_read:
            return 1
        return 0 if self.is_exercised else None

    def describe_extent(self) -> str:
        return f"{self._message_count} messages"

    def get_skip(self) -> Skip:
        return Skip(f"The conversation never reached {_MIN_MESSAGE_COUNT} messages.", hint=MORE_PROMPTS_HINT)


class ContextPressure(Condition):
    """From the second prompt on, reports a nearly full window, and pads the first reply of that turn to match.

    A cut of the history ends the pressure, as it would with the API. If the cut kept no reply, it shows nothing, so
    the pressure returns with shorter padding in every turn.
    """

    def __init__(self, scenario: Scenario, settings: Settings) -> None:
        super().__init__(scenario, settings)
        # The message digests of the request at which the pressure began. It is empty while there is no pressure.
        self._message_digests: Sequence[bytes] = ()
        self._padding_fraction = _PADDED_FRACTION
        self._prompt_number = self._message_count = 0
        self._has_seen_cut = self._has_ended = False
        # Whether any reply was padded, and whether the latest one was.
        self._has_padded = self._has_just_padded = False

    def observe_request(self, accepted: AcceptedRequest) -> None:
        # A request with no reply in it may be one for a title or a summary, so only a continuation shows a cut.
        is_continuation = accepted.exchange.last_match is not None
        if self._is_under_pressure(accepted.history):
            self.is_exercised |= accepted.prompt_number > self._prompt_number
            self._message_count = max(self._message_count, len(accepted.request.messages))
        elif self._message_digests:
            if is_continuation:
                self.is_exercised = self._has_seen_cut = True
                self._has_ended = accepted.exchange.stripped_after_edit or accepted.prompt_number > 1
                self._message_digests, self._padding_fraction = (), self._padding_fraction / 4
        elif self._has_just_padded and not is_continuation:
            self._padding_fraction /= 4
        elif is_continuation and accepted.prompt_number > 1 and not self._has_ended:
            self._message_digests = list_message_digests(accepted.history)
            self.is_triggered, self._prompt_number = True, accepted.prompt_number
        self._has_just_padded = False

    def _is_under_pressure(self, history: History) -> bool:
        return bool(self._message_digests) and starts_with(history, self._message_digests)

    def get_round_limit(self, accepted: AcceptedRequest) -> int | None:
        # Each further request has megabytes of padding.
        return 0 if len(accepted.request.messages) >= _MIN_MESSAGE_COUNT else None

    def edit_reply(self, accepted: AcceptedRequest, reply: UnsignedReply) -> None:
        request, history = accepted.request, accepted.history
        if self._has_seen_cut:
            is_due = not self._has_ended and accepted.exchange.last_match and reply.stop_reason == "end_turn"
        else:
            is_due = not self._has_padded and self._is_under_pressure(history)
        if (
            not is_due
            or reply.stop_reason not in ("end_turn", "tool_use")
            or request.output_format
            or request.forces_tool
        ):
            return
        if reply.stop_reason == "tool_use":
            reply.content.insert(-1, {"type": "text", "text": f"Checking {reply.tag}."})
        window = request.model.window
        token_count = min(self._padding_fraction * window, _PADDED_FRACTION * window - history.token_count)
        text_block = [block for block in reply.content if block["type"] == "text"][-1]
        text_block["text"] += _PADDING_SENTENCE * int(token_count * CHARACTERS_PER_TOKEN / len(_PADDING_SENTENCE))
        self._has_padded = self._has_just_padded = reply.is_padded = True

    def adjust_token_count(self, history: History, window: int, token_count: int) -> int:
        # The padding never counts: it must not overflow the window, and a client that removes turns until the rest
        # fits then keeps the padded turn.
        blocks = (block for message in history.messages for block in message.blocks if block["type"] == "text")
        sentence_count = sum(block["text"].count(_PADDING_SENTENCE) for block in blocks)
        token_count = max(1, token_count - sentence_count * len(_PADDING_SENTENCE) // CHARACTERS_PER_TOKEN)
        return max(token_count, int(window * _REPORTED_FRACTION)) if self._is_under_pressure(history) else token_count

    def describe_extent(self) -> str:
        return "" if self._has_seen_cut else f"the client cut nothing in {self._message_count} messages"

    def get_skip(self) -> Skip:
        return Skip("The conversation ended before a cut could show.", hint=MORE_PROMPTS_HINT)
