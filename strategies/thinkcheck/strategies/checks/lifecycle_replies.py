"""The source of a lifecycle's replies: a scenario for each prompt, and conditions that last across prompts."""

from msgspec.structs import replace

from thinkcheck.findings.coverage import RECOVERY_HINT, Gaps, NotExercised
from thinkcheck.mockserver import MockServer
from thinkcheck.replies.conditions.base import Condition
from thinkcheck.replies.conditions.factory import create_condition
from thinkcheck.replies.responder import GeneratingResponder, get_script_queue
from thinkcheck.replies.scenarios import SCENARIOS, Combination
from thinkcheck.strategies.generators.lifecycles import ConditionStep, PromptStep
from thinkcheck.strategies.generators.scenarios import MID_STREAM_FAULTS

# Once exercised, these would prevent every later tool call.
_LOOP_CONDITIONS = ("long-tool-loop", "long-conversation")


class LifecycleReplies:
    """Directs the root workspace of `mock` during one lifecycle."""

    def __init__(self, mock: MockServer) -> None:
        self._mock = mock
        self.conditions: dict[str, Condition] = {}

    @property
    def has_triggered_condition(self) -> bool:
        return any(condition.is_triggered for condition in self.conditions.values())

    def count_stream_faults(self) -> int:
        """Return the number of triggered conditions that fail a reply in the middle of its stream."""
        return sum(condition.is_triggered for name, condition in self.conditions.items() if name in MID_STREAM_FAULTS)

    def add_condition(self, step: ConditionStep) -> Condition:
        scenario = replace(
            SCENARIOS[step.name], fault_prompt=None, fault_after=step.after_requests, after_events=step.after_events
        )
        self.conditions[step.name] = create_condition(scenario, self._mock)
        return self.conditions[step.name]

    def start_turn(self, prompt: PromptStep) -> None:
        """Answer further requests as `prompt` specifies. The workspace keeps its ledger."""
        mock, workspace = self._mock, self._mock.workspace
        active = {
            name: condition
            for name, condition in self.conditions.items()
            if not (name in _LOOP_CONDITIONS and condition.is_exercised)
        }
        parts = tuple(condition.scenario for condition in active.values())
        with workspace.lock:
            mock.scenario = Combination(name="", shapes=(prompt.shape,), rounds=prompt.rounds, parts=parts)
            responder = GeneratingResponder(mock)
            responder.script_queue, responder.scenario_responder.conditions = get_script_queue(workspace), active
            workspace.responder = responder
            workspace.analyzer.adjust_token_count = responder.scenario_responder.adjust_token_count

    def list_gaps(self, *, has_given_up: bool) -> list[Gaps]:
        """Return the coverage of each condition."""
        responder, gaps = self._mock.workspace.responder, []
        for name, condition in self.conditions.items():
            assert isinstance(responder, GeneratingResponder)
            reason = responder.scenario_responder.get_part_status(condition.scenario).skip_reason
            hint = RECOVERY_HINT if has_given_up or reason is None else reason.hint
            is_exercised = condition.is_exercised and not has_given_up
            gaps.append(Gaps([] if is_exercised else [NotExercised(name, hint, "scenario")], [], name, False))
        return gaps
