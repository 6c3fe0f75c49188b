"""Generate sequences of prompts, actions and interrupts for `check_lifecycle`, and simplify a failing one."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain

from hypothesis import strategies as st
from msgspec import Struct
from msgspec.structs import replace

from thinkcheck.replies.scenarios import CALL, THINK, Shape
from thinkcheck.strategies.generators import scenarios
from thinkcheck.strategies.generators.scenarios import ClientCapabilities
from thinkcheck.strategies.generators.values import optional_values

_PLAIN_SHAPE = Shape((THINK,))
_MAX_EXPLICIT_REPLIES = 4
_FAST_CONDITION_WEIGHT = 4
_POSITION_COUNT = 32


class PromptStep(Struct, frozen=True):
    """A call of `send_prompt`. Each reply follows the template `shape`, and the first `rounds` replies call a tool."""

    shape: Shape = _PLAIN_SHAPE
    rounds: int = 0


class InterruptStep(Struct, frozen=True):
    """A call of the interrupt `name` during the turn of the preceding `PromptStep`."""

    name: str
    # The index of the reply in that turn.
    reply: int = 0
    # How many of the reply's events the client has read. A reply that is not streamed has none.
    after_events: int = 0


class ActionStep(Struct, frozen=True):
    """A call of the action `name` between two prompts."""

    name: str


class ConditionStep(Struct, frozen=True):
    """The start of the condition or fault of the default scenario `name`, such as `clock`, between two prompts."""

    name: str
    # For a failure: how many requests that resend thinking precede it.
    after_requests: int = 0
    # For `disconnect` and `stream-error`: how many events precede it. By default it precedes the first signature.
    after_events: int | None = None


type LifecycleStep = PromptStep | InterruptStep | ActionStep | ConditionStep


class Lifecycle(Struct, frozen=True):
    """The steps that one agent runs, in order."""

    steps: tuple[LifecycleStep, ...]

    def list_names(self, step_type: type[ActionStep | InterruptStep | ConditionStep]) -> list[str]:
        return [step.name for step in self.steps if isinstance(step, step_type)]

    def group_steps(self) -> list[tuple[PromptStep | ActionStep | ConditionStep, list[InterruptStep]]]:
        """Return each other step with its interrupts. Raise `ValueError` for an interrupt without a prompt."""
        groups: list[tuple[PromptStep | ActionStep | ConditionStep, list[InterruptStep]]] = []
        for step in self.steps:
            if not isinstance(step, InterruptStep):
                groups.append((step, []))
            elif groups and isinstance(groups[-1][0], PromptStep):
                groups[-1][1].append(step)
            else:
                raise ValueError(f"{step} must follow a PromptStep or another InterruptStep.")
        return groups


#: The first case to run. Its requests determine the agent's capabilities.
PROBE_LIFECYCLE = Lifecycle((PromptStep(rounds=1), PromptStep()))
# If a step adds something to only the next request or turn, the second prompt shows that it is gone.
_FINAL_PROMPTS = (PromptStep(), PromptStep())


def build_explicit_prompt(capabilities: ClientCapabilities) -> PromptStep:
    """Return a prompt whose first reply has thinking, text and two parallel calls, as far as `capabilities` permit."""
    steps = [THINK, *[scenarios.TEXT_STEP] * ("texts" in capabilities), *[CALL, CALL] * ("calls" in capabilities)]
    return PromptStep(scenarios.build_shape(steps, capabilities), rounds=1)


def get_explicit_lifecycles(
    prompt: PromptStep, event_counts: Sequence[int], actions: Collection[str], interrupts: Collection[str]
) -> Iterator[Lifecycle]:
    """Yield each action after `prompt`, each interrupt at every position of it, and each pair of the two.

    `event_counts` has the number of events in each reply to `prompt`.
    """
    counts = list(enumerate(event_counts[:_MAX_EXPLICIT_REPLIES]))
    for action in actions:
        yield Lifecycle((prompt, ActionStep(action), *_FINAL_PROMPTS))
    for name in interrupts:
        for reply, count in counts:
            for position in range(count + 1):
                yield Lifecycle((prompt, InterruptStep(name, reply, position), *_FINAL_PROMPTS))
        for action in actions:
            for reply, count in counts:
                for position in sorted({0, count // 4, count // 2, count}):
                    yield Lifecycle((prompt, InterruptStep(name, reply, position), ActionStep(action), PromptStep()))


def get_condition_lifecycles(
    prompt: PromptStep, event_count: int, name: str, actions: Collection[str]
) -> Iterator[Lifecycle]:
    """Yield the condition `name` in the middle of a conversation, alone and then followed by each of `actions`.

    A fault in a stream also occurs after each number of events below `event_count`.
    """
    plain = PromptStep()
    yield Lifecycle((prompt, plain, ConditionStep(name), prompt, plain, plain))
    for action in actions:
        yield Lifecycle((prompt, ConditionStep(name), prompt, ActionStep(action), plain))
    if name in scenarios.MID_STREAM_FAULTS:
        for position in range(event_count):
            yield Lifecycle((plain, ConditionStep(name, after_events=position), prompt, plain))


def lifecycles(
    capabilities: ClientCapabilities, actions: Sequence[str], interrupts: Sequence[str], conditions: Sequence[str]
) -> st.SearchStrategy[Lifecycle]:
    def build_turn(prompt: PromptStep, interrupt_steps: list[InterruptStep]) -> list[LifecycleStep]:
        steps = [replace(step, reply=step.reply % (prompt.rounds + 1)) for step in interrupt_steps]
        return [prompt, *sorted(steps, key=lambda step: (step.reply, step.after_events))]

    prompts = st.builds(
        PromptStep,
        scenarios.shapes(capabilities, large_integers=False),
        st.sampled_from([1, 2, 0] if "calls" in capabilities else [0]),
    )
    positions = st.sampled_from(range(_POSITION_COUNT) if "streams" in capabilities else [0])
    interrupt_lists: st.SearchStrategy[list[InterruptStep]] = st.just([])
    if interrupts:
        interrupt_steps = st.builds(InterruptStep, st.sampled_from(interrupts), st.integers(0, 2), positions)
        interrupt_lists = st.lists(interrupt_steps, max_size=2)
    action_lists = st.lists(st.sampled_from(actions).map(ActionStep), max_size=2) if actions else st.just([])
    fault_positions = dict.fromkeys(scenarios.MID_STREAM_FAULTS, st.none() | positions)
    condition_steps = [
        st.builds(ConditionStep, st.just(name), st.integers(0, 2), fault_positions.get(name, st.none()))
        for name in conditions
        for _ in range(1 if name in scenarios.SLOW_CONDITIONS else _FAST_CONDITION_WEIGHT)
    ]
    condition_lists = optional_values(condition_steps, one_in=4).map(lambda step: [step] if step else [])
    turns = st.builds(build_turn, prompts, interrupt_lists)
    groups = st.tuples(condition_lists, turns, action_lists).map(lambda lists: chain(*lists))
    # Only a later prompt shows what a step did to the history.
    return st.lists(groups, min_size=1, max_size=4).map(lambda lists: Lifecycle((*chain(*lists), PromptStep())))


def simplify_lifecycle(lifecycle: Lifecycle) -> Iterator[Lifecycle]:
    """Yield simpler variants of `lifecycle`, the largest reductions first."""
    steps = lifecycle.steps
    for length in range(len(steps) - 1, 0, -1):
        for start in reversed(range(len(steps) - length + 1)):
            remaining = steps[:start] + steps[start + length :]
            follows_prompt = start > 0 and isinstance(steps[start - 1], PromptStep | InterruptStep)
            has_orphan = start < len(remaining) and isinstance(remaining[start], InterruptStep) and not follows_prompt
            # Longer ranges are tried only at either end, which keeps the number of variants linear.
            if not has_orphan and (length <= 3 or start in (0, len(remaining))):
                yield Lifecycle(remaining)
    for index, step in enumerate(steps):
        for variant in _simplify_step(step):
            yield Lifecycle((*steps[:index], variant, *steps[index + 1 :]))


def _simplify_step(step: LifecycleStep) -> Iterator[LifecycleStep]:
    if isinstance(step, PromptStep):
        yield PromptStep()
        yield replace(step, shape=_PLAIN_SHAPE)
        yield from (replace(step, rounds=rounds) for rounds in range(step.rounds))
        variants = filter(scenarios.has_thinking, scenarios.simplify_steps(step.shape.steps))
        yield from (replace(step, shape=Shape(steps)) for steps in variants)
    elif isinstance(step, ConditionStep):
        yield from (replace(step, after_requests=count) for count in range(step.after_requests))
        yield replace(step, after_events=None)
        yield from (replace(step, after_events=position) for position in range(step.after_events or 0))
    elif isinstance(step, InterruptStep):
        yield from (replace(step, reply=reply) for reply in range(step.reply))
        yield from (replace(step, after_events=position) for position in range(step.after_events))
