"""Create the condition that a scenario names."""

from thinkcheck.replies.conditions.base import Condition
from thinkcheck.replies.conditions.clock import AdvancingClock
from thinkcheck.replies.conditions.failures import ContextOverflow, ModelOutage, SingleFault
from thinkcheck.replies.conditions.inputs import ControlCharacters, ToolError
from thinkcheck.replies.conditions.length import ContextPressure, LongConversation, LongToolLoop
from thinkcheck.replies.options import Settings
from thinkcheck.replies.scenarios import ConditionName, Scenario

_CONDITION_TYPES: dict[ConditionName, type[Condition]] = {
    "clock": AdvancingClock,
    "context-pressure": ContextPressure,
    "context-overflow": ContextOverflow,
    "long-tool-loop": LongToolLoop,
    "long-conversation": LongConversation,
    "model-outage": ModelOutage,
    "tool-error": ToolError,
    "control-characters": ControlCharacters,
}


def create_condition(scenario: Scenario, settings: Settings) -> Condition:
    """Return the state of the `condition` or `fault` of `scenario`, which must have one."""
    condition_type = _CONDITION_TYPES[scenario.condition] if scenario.condition else SingleFault
    return condition_type(scenario, settings)
