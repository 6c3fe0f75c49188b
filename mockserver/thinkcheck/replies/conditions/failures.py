"""Conditions in which a request fails: a single fault, a context overflow, and the outage of a model."""

import time
from collections.abc import Sequence

from thinkcheck.findings.coverage import RECOVERY_HINT
from thinkcheck.replies.applicability import NOT_STREAMING, ReplyContext, Skip
from thinkcheck.replies.conditions.base import (
    MORE_PROMPTS_HINT,
    AcceptedRequest,
    Condition,
    list_message_digests,
    starts_with,
)
from thinkcheck.replies.faults import Fault, ScriptedError, get_named_fault
from thinkcheck.replies.options import Settings
from thinkcheck.replies.scenarios import Scenario
from thinkcheck.wire import errors

# An outage ends at these limits, so that a client that retries forever still finishes.
_MAX_OUTAGE_ATTEMPTS, _MAX_OUTAGE_SECONDS = 50, 10
_OVERFLOW_INTERVAL_PROMPTS = 4


class SingleFault(Condition):
    """Injects the scenario's `fault` into one request that resends thinking."""

    def __init__(self, scenario: Scenario, settings: Settings) -> None:
        super().__init__(scenario, settings)
        self._eligible_count = 0
        self._conversation = self._prompt_number = 0
        self.description = ""
        # False while the fault was postponed and no later prompt has shown what the client stored.
        self.is_conclusive = True

    def _build_fault(self, accepted: AcceptedRequest) -> Fault:
        assert self.scenario.fault
        return get_named_fault(self.scenario.fault, self.scenario.after_events)

    def check_applicability(self, context: ReplyContext) -> Skip | None:
        return NOT_STREAMING if self.scenario.fault == "stream-error" and not context.request.body.stream else None

    def observe_request(self, accepted: AcceptedRequest) -> None:
        if self._conversation == accepted.exchange.conversation:
            self.is_exercised = True
            self.is_conclusive |= accepted.prompt_number > self._prompt_number

    def take_fault(self, accepted: AcceptedRequest) -> Fault | None:
        request = accepted.request
        is_eligible = accepted.history.state.thinking_count and request.body.compaction is None
        if self.is_triggered or not is_eligible or request.endpoint == "batch":
            return None
        if self.check_applicability(accepted.context) or not self._is_due(accepted):
            self.is_conclusive = False
            return None
        self._eligible_count += 1
        if self._eligible_count <= self.scenario.fault_after:
            return None
        fault = self._build_fault(accepted)
        self.is_triggered, self.description = True, fault.format_description(accepted.exchange.streamed)
        self._conversation, self._prompt_number = accepted.exchange.conversation, accepted.prompt_number
        return fault

    def _is_due(self, accepted: AcceptedRequest) -> bool:
        """Return True from `fault_prompt` on: inside its tool loop, or at the last request of a first prompt."""
        prompt_number, context = self.scenario.fault_prompt, accepted.context
        if prompt_number is None or accepted.prompt_number != prompt_number:
            return accepted.prompt_number > (prompt_number or 0)
        round_number = self.scenario.rounds if prompt_number == 1 else 1
        return context.round_count >= round_number or not context.tools.callable_tools

    def get_skip(self) -> Skip:
        if self.is_triggered:
            return Skip(f"The client did not continue after the mock {self.description}.", hint=RECOVERY_HINT)
        return Skip("The conversation ended before the mock injected the fault.", hint=MORE_PROMPTS_HINT)


class ContextOverflow(SingleFault):
    """Rejects one request as too long, once its history has turns to remove and turns to keep.

    If the client finds nothing to remove yet, it rejects another one several prompts later.
    """

    # The messages before the turn that was rejected.
    _message_digests: Sequence[bytes] = ()

    def _build_fault(self, accepted: AcceptedRequest) -> Fault:
        turn_length = 2 * accepted.context.round_count + 1
        self._message_digests = list_message_digests(accepted.history)[:-turn_length]
        window = accepted.request.model.window
        error = errors.PROMPT_TOO_LONG("messages", tokens=window + window // 100, window=window)
        return Fault(error=ScriptedError(status=400, message=error.message))

    def observe_request(self, accepted: AcceptedRequest) -> None:
        # A request with no reply in it may be one for a title or a summary.
        if self.is_triggered and accepted.exchange.last_match:
            self.is_exercised |= not starts_with(accepted.history, self._message_digests)
            self.is_conclusive = True

    def take_fault(self, accepted: AcceptedRequest) -> Fault | None:
        if not self.is_triggered:
            return super().take_fault(accepted)
        if self.is_exercised or accepted.prompt_number < self._prompt_number + _OVERFLOW_INTERVAL_PROMPTS:
            return None
        self._prompt_number = accepted.prompt_number
        return self._build_fault(accepted)

    def get_skip(self) -> Skip:
        if self.is_triggered:
            return Skip(
                'The client did not continue with a shorter history after "prompt is too long".', hint=RECOVERY_HINT
            )
        return super().get_skip()


class ModelOutage(SingleFault):
    """Answers 529 for one model, until the client continues its conversation with another."""

    def __init__(self, scenario: Scenario, settings: Settings) -> None:
        super().__init__(scenario, settings)
        self._model = ""
        self._attempt_count, self._start_time = 0, 0.0
        self._has_ended = False

    def _build_fault(self, accepted: AcceptedRequest) -> Fault:
        self._model = accepted.request.model.name
        self._attempt_count += 1
        self._start_time = self._start_time or time.monotonic()
        return get_named_fault("overloaded", None)

    def observe_request(self, accepted: AcceptedRequest) -> None:
        if self._conversation != accepted.exchange.conversation:
            return
        if self.is_exercised or accepted.request.model.name != self._model:
            super().observe_request(accepted)
        # After the outage the client may return to its first model. A new prompt means that it gave up on the turn.
        self._has_ended |= self.is_exercised or accepted.prompt_number > self._prompt_number

    def take_fault(self, accepted: AcceptedRequest) -> Fault | None:
        if not self.is_triggered:
            return super().take_fault(accepted)
        self._has_ended |= self._attempt_count >= _MAX_OUTAGE_ATTEMPTS
        self._has_ended |= time.monotonic() - self._start_time > _MAX_OUTAGE_SECONDS
        return None if self._has_ended or accepted.request.model.name != self._model else self._build_fault(accepted)

    def get_skip(self) -> Skip:
        if self.is_triggered:
            return Skip("The client did not switch to another model after repeated 529s.", hint=RECOVERY_HINT)
        return super().get_skip()
