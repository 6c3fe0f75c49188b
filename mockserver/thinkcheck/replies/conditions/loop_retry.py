"""Fit the tool loops of `long-conversation` to a client's step limit and its number of prompts."""

from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from thinkcheck.findings import Report
from thinkcheck.replies.scenarios import SCENARIOS, THREE_TURN_LONG_CONVERSATION, Scenario


class _RunResult(Protocol):
    @property
    def report(self) -> Report: ...
    @property
    def has_given_up(self) -> bool: ...


def run_with_loop_retries[R: _RunResult](run_once: Callable[[Scenario], R], scenario: Scenario) -> R:
    """Return the result of `scenario`. For a long conversation, retry with other values of `rounds` as needed."""
    if scenario.condition != "long-conversation":
        return run_once(scenario)
    is_built_in = scenario is SCENARIOS["long-conversation"]
    first_attempt = THREE_TURN_LONG_CONVERSATION if is_built_in else scenario
    result = run_once(first_attempt)
    if is_built_in and not result.has_given_up and result.report.skipped and result.report.tools_called:
        return run_once(scenario)  # The client sends too few prompts for shorter loops.
    for rounds in (THREE_TURN_LONG_CONVERSATION.rounds, 1):
        # The client may have failed at its step limit.
        if result.has_given_up and rounds < first_attempt.rounds:
            result = run_once(replace(scenario, rounds=rounds))
    return result
