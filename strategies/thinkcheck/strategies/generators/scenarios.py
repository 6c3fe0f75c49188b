"""Generate scenarios for an agent, and simplify a failing one.

Each example runs the agent, often in a new process. A scenario therefore has many reply templates, limited to those
that the agent's requests permit.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, combinations
from random import Random

from hypothesis import strategies as st
from msgspec.structs import replace

from thinkcheck.binding.history import History
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.replies.content import ContentBuilder
from thinkcheck.replies.options import Settings
from thinkcheck.replies.scenarios import (
    CALL,
    DEFAULT_SCENARIOS,
    REDACTED,
    SCENARIOS,
    SERVER,
    TAG_PLACEHOLDER,
    THINK,
    Scenario,
    Shape,
    Step,
    StreamMode,
)
from thinkcheck.strategies.features import FEATURES, select_names
from thinkcheck.strategies.generators.values import LARGE_INTEGERS, text_templates

# Keys of `_REQUIRED_STEPS` that an agent's requests permit, and "streams" if it streams.
type ClientCapabilities = set[str]

#: The first scenario to run. Its requests determine the agent's capabilities.
PROBE_SCENARIO = Scenario(name="fuzz", shapes=(Shape((THINK,)),))
TEXT_STEP = Step("say", f"Answer {TAG_PLACEHOLDER}")
_THINKING_KINDS = {"think", "redacted"}
MID_STREAM_FAULTS = ("disconnect", "stream-error")
# "cut-lines" pauses three times in each delta, and does the same for any content, so it is rare.
_STREAM_WEIGHTS: dict[StreamMode | None, int] = {None: 7, "cut-characters": 2, "signature-only": 2, "cut-lines": 1}
_MAX_POOL_SIZE = 200
_CONDITION_PROBABILITY = 0.25
# Each takes dozens of requests or megabytes, so they run as explicit examples and are rarely or never generated.
SLOW_CONDITIONS = ("context-pressure", "long-tool-loop", "long-conversation", "model-outage")
# The steps before and after the generated steps of a reply template that uses a feature.
_FEATURE_STEPS: dict[str, tuple[tuple[Step, ...], tuple[Step, ...]]] = {
    "search": ((THINK, Step("search"), THINK), ()),
    "compact": ((Step("compact"), THINK), ()),
    "fallback": ((THINK, TEXT_STEP, THINK, Step("fallback"), THINK), ()),
    "pending": ((THINK,), (Step("pending"), CALL)),
    "program": ((THINK,), (Step("program"),)),
    "pause": ((THINK,), (Step("pause"),)),
    "wait": ((THINK,), (Step("wait"),)),
    "interrupt": ((THINK, Step("interrupt")), ()),
}
_REQUIRED_STEPS = {
    "calls": (THINK, CALL),
    "parallel_calls": (THINK, CALL, CALL),
    "server_tools": (THINK, SERVER),
    "texts": (THINK, TEXT_STEP),
    "later_thinking": (THINK, TEXT_STEP, THINK),
    "redacted": (THINK, REDACTED),
    "no_thinking": (TEXT_STEP,),
} | {feature: before + after for feature, (before, after) in _FEATURE_STEPS.items()}


def detect_capabilities(workspace: Workspace) -> tuple[ClientCapabilities, str]:
    """Return what the requests in `workspace` permit, and advice if they declare tools but none may be called."""
    capabilities, tool_advice = set(), ""
    assert isinstance(workspace.options, Settings)
    for record in workspace.journal.records:
        if record.bodies and (request := record.bodies.request) and record.snapshot:
            builder = ContentBuilder(request, History(record.snapshot), workspace.options.tools, "")
            for name, steps in _REQUIRED_STEPS.items():
                if not builder.check_shape(PROBE_SCENARIO, Shape(steps), True):
                    capabilities.add(name)
            if request.body.stream:
                capabilities.add("streams")
            tool_advice = tool_advice or builder.tool_advice
    return capabilities, "" if "calls" in capabilities else tool_advice


def build_shape(steps: list[Step], capabilities: ClientCapabilities) -> Shape:
    """Return a reply template from `steps`, without those that `capabilities` does not permit at their position."""
    valid_steps: list[Step] = []
    for step in steps:
        preceding_kinds = {previous.kind for previous in valid_steps}
        if step.kind in _THINKING_KINDS:
            is_valid = "later_thinking" in capabilities or preceding_kinds <= _THINKING_KINDS
        else:
            is_valid = "call" not in preceding_kinds or ("parallel_calls" in capabilities and step.kind != "server")
        if is_valid:
            valid_steps.append(step)
    if "no_thinking" not in capabilities and not (valid_steps and valid_steps[0].kind in _THINKING_KINDS):
        valid_steps.insert(0, THINK)
    return Shape(tuple(valid_steps))


def _add_feature_steps(shape: Shape, feature: str | None, capabilities: ClientCapabilities) -> Shape:
    if feature is None:
        return shape
    before, after = _FEATURE_STEPS[feature]
    # A call would end the turn before the steps in `after`.
    steps = [step for step in shape.steps if not (after and step.kind == "call")]
    return Shape(before + build_shape(steps, capabilities).steps + after)


def shapes(capabilities: ClientCapabilities, *, large_integers: bool) -> st.SearchStrategy[Shape]:
    templates = text_templates(frozenset(FEATURES))
    # Real tools receive this input, and most fail on a control character even if the agent is correct.
    inputs = text_templates(frozenset(FEATURES) - {"control_characters"})
    numbers = st.sampled_from([None, 0, -1, 0.1, 1e-7, 2**31, *(LARGE_INTEGERS if large_integers else ())])
    calls = st.builds(lambda text, number: [Step("call", text.render_text("thinkcheck"), number)], inputs, numbers)
    step_groups = [
        ("", templates.map(lambda text: [Step("think", text.render_text(f"Thought {TAG_PLACEHOLDER}"))])),
        ("", st.just([THINK])),
        ("redacted", st.just([REDACTED])),
        ("texts", templates.map(lambda text: [Step("say", text.render_text(TEXT_STEP.text))])),
        ("calls", st.just([CALL]) | calls),
        ("server_tools", st.just([SERVER])),
        ("texts later_thinking", st.just([THINK, Step("say", "\n\n"), THINK])),
    ]
    choices = [strategy for required, strategy in step_groups if capabilities.issuperset(required.split())]
    group_lists = st.lists(st.one_of(choices), min_size=1, max_size=6)
    strategy = group_lists.map(lambda groups: build_shape(list(chain(*groups)), capabilities))
    if features := [feature for feature in _FEATURE_STEPS if feature in capabilities]:
        return st.builds(_add_feature_steps, strategy, st.none() | st.sampled_from(features), st.just(capabilities))
    return strategy


def select_conditions(faults: bool | None, without: Iterable[str]) -> list[Scenario]:
    """Return the default scenarios with a condition or a fault. Omit `without`, and all faults if `faults` is False."""
    defaults = [name for name in DEFAULT_SCENARIOS if SCENARIOS[name].is_conditional]
    names = select_names(defaults, "condition", None, without)
    return [SCENARIOS[name] for name in defaults if name in names and not (faults is False and SCENARIOS[name].fault)]


def generate_scenarios(
    shape_batches: Iterable[list[Shape]],
    capabilities: ClientCapabilities,
    rng: Random,
    conditions: Sequence[Scenario],
    *,
    is_always_conditional: bool,
) -> Iterator[Scenario]:
    """Yield a scenario that starts with each new template of `shape_batches`, and continues with any earlier ones.

    To draw a template costs about as much as a request, so each one is used in several scenarios. Some scenarios get
    the condition or fault of one of `conditions`, or all do if `is_always_conditional`.
    """
    is_streamed, pool = "streams" in capabilities, dict[Shape, None]()
    excluded_names = {*SLOW_CONDITIONS, *([] if is_streamed else ["stream-error"])}
    conditions = [scenario for scenario in conditions if scenario.name not in excluded_names]
    for batch in shape_batches:
        # Hypothesis starts with small examples. The most varied ones are likelier to fail.
        new_shapes = sorted(dict.fromkeys(batch), key=lambda shape: (shape in pool, -len(set(shape.steps))))
        pool |= dict.fromkeys(batch)
        candidates = list(pool)[-_MAX_POOL_SIZE:]
        weights = [len(set(shape.steps)) for shape in candidates]
        for first_shape in new_shapes:
            scenario = Scenario(
                name="fuzz",
                shapes=(first_shape, *rng.choices(candidates, weights, k=rng.randint(3, 7))),
                rounds=rng.randint(0, 4) if "calls" in capabilities else 2,
                stream=rng.choices(list(_STREAM_WEIGHTS), list(_STREAM_WEIGHTS.values()))[0] if is_streamed else None,
            )
            if conditions and (is_always_conditional or rng.random() < _CONDITION_PROBABILITY):
                scenario = _add_condition(scenario, rng.choice(conditions), is_streamed, rng)
            yield scenario


def _add_condition(scenario: Scenario, source: Scenario, is_streamed: bool, rng: Random) -> Scenario:
    """Return `scenario` with the condition or fault of `source`, at a random position."""
    position = rng.choice([None, rng.randint(0, 24)]) if is_streamed and source.fault in MID_STREAM_FAULTS else None
    fault_after = rng.randint(0, 2) if source.fault or source.condition == "context-overflow" else 0
    return replace(
        scenario, condition=source.condition, fault=source.fault, fault_after=fault_after, after_events=position
    )


def has_thinking(steps: Iterable[Step]) -> bool:
    return any(step.kind in _THINKING_KINDS for step in steps)


def simplify_scenario(scenario: Scenario) -> Iterator[Scenario]:
    """Yield simpler variants of `scenario`, the largest reductions first."""
    # A scenario without thinking could not show that the defect is fixed.
    return (variant for variant in _list_variants(scenario) if any(has_thinking(s.steps) for s in variant.shapes))


def _list_variants(scenario: Scenario) -> Iterator[Scenario]:
    shapes = scenario.shapes
    if scenario.is_conditional:
        yield Scenario(name=PROBE_SCENARIO.name, shapes=shapes, rounds=scenario.rounds, stream=scenario.stream)
        yield replace(scenario, fault_after=0)
        yield replace(scenario, after_events=None)
    if len(shapes) > 1:
        yield replace(scenario, shapes=PROBE_SCENARIO.shapes)
        yield from (replace(scenario, shapes=(shape,)) for shape in shapes)
        yield from (replace(scenario, shapes=subset) for subset in combinations(shapes, len(shapes) - 1))
    if scenario.stream:
        yield replace(scenario, stream=None)
    yield from (replace(scenario, rounds=rounds) for rounds in range(scenario.rounds))
    for index, shape in enumerate(shapes):
        for steps in simplify_steps(shape.steps):
            yield replace(scenario, shapes=(*shapes[:index], Shape(steps), *shapes[index + 1 :]))


def simplify_steps(steps: tuple[Step, ...]) -> Iterator[tuple[Step, ...]]:
    default_steps = tuple(Step(step.kind) if step.text.strip() else step for step in steps)
    yield default_steps
    yield from combinations(steps, max(0, len(steps) - 1))
    for index, step in enumerate(steps):
        before, tag, after = step.text.partition(TAG_PLACEHOLDER)
        middle = len(after) // 2
        texts = (before.lstrip() + tag + after, before + tag + after[:middle], before + tag + after[middle:])
        variants = [default_steps[index], replace(step, number=None), *(replace(step, text=text) for text in texts)]
        variants += [THINK] if step.kind == "redacted" else []
        yield from ((*steps[:index], variant, *steps[index + 1 :]) for variant in variants)
