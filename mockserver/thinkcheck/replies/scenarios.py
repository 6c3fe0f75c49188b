"""Scenarios: sequences of reply templates with valid edge cases. Field names are the keys of scenario files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from thinkcheck.common.documents import decode_text, load_json
from thinkcheck.replies.faults import Count, FaultName

# Replaced by the reply's tag, which makes a text unique to its position in a conversation.
TAG_PLACEHOLDER = "{mark}"
THINKING_KINDS = ("think", "redacted")
# Version 2 added `condition` and `fault_prompt`.
FORMAT_VERSION = 2

StreamMode = Literal["cut-characters", "cut-lines", "signature-only"]
ConditionName = Literal[
    "clock",
    "context-pressure",
    "context-overflow",
    "long-tool-loop",
    "long-conversation",
    "model-outage",
    "tool-error",
    "control-characters",
]
# Three prompts expose a history that is rewritten at every prompt.
DEFAULT_PROMPT_COUNT = 3
_PROMPT_COUNTS: dict[ConditionName | None, int] = {
    "clock": 4,
    "context-pressure": 12,
    "context-overflow": 8,
    "long-conversation": 22,
}


class Step(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A block template. The kinds from "server" to "interrupt" each require a feature of the request."""

    kind: Literal[
        "think",
        "redacted",
        "say",
        "call",
        "server",
        "search",
        "pending",
        "program",
        "pause",
        "compact",
        "fallback",
        "wait",
        "interrupt",
        "refusal",
    ]
    # The thinking or text. For a call, the value of its string arguments, including optional ones.
    text: str = ""
    # For a call with `text`, the value of its numeric arguments, where their schemas permit.
    number: int | float | None = None


class Shape(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A reply template. Unless its last step is a call, a call is appended if a tool is callable, or else text."""

    steps: tuple[Step, ...]
    # A scenario is intact only after the client has resent a reply that is a target case.
    is_target_case: bool = msgspec.field(default=True, name="awkward")

    @property
    def kinds(self) -> list[str]:
        return [step.kind for step in self.steps]


class Scenario(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    summary: str = ""
    # Used in order, cyclically.
    shapes: Annotated[tuple[Shape, ...], Meta(min_length=1)]
    # The number of consecutive replies that call a tool.
    rounds: int = 2
    # If set, the scenario requires this thinking display, this many messages, or a streaming request.
    display: Literal["omitted", "summarized"] | None = None
    min_messages: int = 0
    stream: StreamMode | None = None
    # Injected once, into the first request that resends thinking after `fault_after` such requests.
    fault: FaultName | None = None
    fault_after: Count = 0
    # Overrides the stream position of `stream-error` and `disconnect`.
    after_events: Count | None = None
    # A state of the application that the mock creates.
    condition: ConditionName | None = None
    # If set, the fault or the failure of `condition` waits for this prompt, counted from 1.
    fault_prompt: Annotated[int, Meta(ge=1)] | None = None

    def __post_init__(self) -> None:
        if self.fault and self.condition:
            raise ValueError("`fault` and `condition` are mutually exclusive")

    @property
    def is_conditional(self) -> bool:
        """True if a client may give up or fail in this scenario, which is then skipped."""
        return bool(self.fault or self.condition)

    @property
    def prompt_count(self) -> int:
        """The number of prompts that the scenario needs."""
        return max(_PROMPT_COUNTS.get(part.condition, DEFAULT_PROMPT_COUNT) for part in self.get_parts())

    def get_parts(self) -> tuple[Scenario, ...]:
        return (self,)


class Combination(Scenario, frozen=True, kw_only=True):
    """Several scenarios in one conversation. It has the merged templates, and the conditions of all its `parts`."""

    parts: tuple[Scenario, ...]
    # Scenarios that are not run, but for which the responder determines whether they could apply.
    candidates: tuple[Scenario, ...] = ()

    def get_parts(self) -> tuple[Scenario, ...]:
        return self.parts


THINK, REDACTED, CALL, SERVER = Step("think"), Step("redacted"), Step("call"), Step("server")
PLAIN = Shape((THINK,), is_target_case=False)
UNSCRIPTED = Scenario(name="", shapes=(PLAIN,), rounds=1)

_SAY = Step("say", f"Checking {TAG_PLACEHOLDER}.")
_INTERRUPT = Step("interrupt")
_NON_ASCII_TEXT = f"café e\u0301 naïve “東京” — ≈ 🦉👩\u200d🔬 שלום {TAG_PLACEHOLDER}"
_NON_ASCII_STEPS = (Step("think", _NON_ASCII_TEXT), Step("say", _NON_ASCII_TEXT), THINK)


def _define_scenario(name: str, summary: str, steps: tuple[Step, ...], **options: Any) -> Scenario:
    """Return a scenario of three replies: `steps`, thinking that is bound to them, and `steps` to end the tool loop."""
    return Scenario(name=name, summary=summary, shapes=(Shape(steps), PLAIN, Shape(steps)), **options)


def _define_fault_scenario(fault: FaultName, summary: str, *steps: Step) -> Scenario:
    return Scenario(name=fault, summary=summary, shapes=(Shape((THINK, *steps)),), fault=fault)


def _define_condition_scenario(condition: ConditionName, summary: str, **options: Any) -> Scenario:
    return Scenario(name=condition, summary=summary, shapes=(Shape((THINK,)),), condition=condition, **options)


_REPLY_SCENARIOS = (
    _define_scenario("plain", "one thinking block, then a call or text", (THINK,)),
    _define_scenario(
        "empty-thinking", "thinking with no text, and a redacted block", (THINK, _SAY, REDACTED), display="omitted"
    ),
    _define_scenario(
        "thinking-text",
        "thinking text with surrounding whitespace, markup and astral characters",
        (Step("think", f"\n  <b>Plan</b> {TAG_PLACEHOLDER}:\r\n\n\n\t𝒳 🦉 \\n \n"),),
        display="summarized",
    ),
    _define_scenario("interleaved", "thinking, text, and more thinking", (THINK, _SAY, THINK)),
    _define_scenario("adjacent-thinking", "two adjacent thinking blocks", (THINK, THINK)),
    Scenario(
        name="redacted-thinking",
        summary="a redacted block, with and without other thinking",
        shapes=(Shape((THINK, REDACTED)), Shape((REDACTED,)), Shape((THINK, REDACTED))),
    ),
    _define_scenario(
        "text-blocks",
        "consecutive text blocks that contain line breaks",
        (THINK, Step("say", "First {mark},\n\n  indented. "), Step("say", "Second {mark}.\n"), THINK),
    ),
    _define_scenario("blank-text", "whitespace between two thinking blocks", (THINK, Step("say", "\n\n"), THINK)),
    _define_scenario("non-ascii", "accents, combining marks, CJK and emoji", _NON_ASCII_STEPS),
    _define_scenario("parallel-calls", "text and two parallel calls", (THINK, _SAY, CALL, CALL)),
    _define_scenario("interleaved-calls", "two calls, each preceded by thinking", (THINK, CALL, THINK, CALL)),
    _define_scenario("text-after-call", "text between two calls", (THINK, CALL, _SAY, CALL)),
    _define_scenario(
        "tool-input",
        "optional arguments, and strings with quotes, escapes and surrounding whitespace",
        (THINK, Step("call", ' "quoted" C:\\new <tag> & é🦉\n')),
    ),
    _define_scenario("server-tool", "a server tool call, its result, and more thinking", (THINK, SERVER, THINK)),
    _define_scenario("tool-search", "a search for deferred tools, and a call to one", (THINK, Step("search"), THINK)),
    _define_scenario(
        "pending-server-tool",
        "a client call, and a server call whose result starts the next reply",
        (THINK, Step("pending"), CALL),
    ),
    _define_scenario("programmatic-call", "a call from code that is still running", (THINK, Step("program"))),
    Scenario(
        name="pause-turn",
        summary="a turn that pauses at a server call, and is resumed",
        shapes=(Shape((THINK, Step("pause"))), PLAIN, PLAIN),
    ),
    _define_scenario("compaction", "a threshold compaction, and thinking bound to it", (Step("compact"), THINK)),
    _define_scenario(
        "fallback", "a fallback model answers, mid-reply if streaming", (THINK, _SAY, THINK, Step("fallback"), THINK)
    ),
    Scenario(
        name="async-tool",
        summary="a call, a wait for its result, and thinking bound to both",
        shapes=(PLAIN, Shape((THINK, Step("wait"))), PLAIN),
    ),
    Scenario(
        name="resumption",
        summary="turns that pause inside text, thinking or a call, and are resumed with a token",
        shapes=(Shape((THINK, _INTERRUPT, _SAY, THINK)), Shape((THINK, _INTERRUPT, THINK)), Shape((THINK, _INTERRUPT))),
    ),
    _define_scenario("split-utf8", "chunks that split UTF-8 characters", _NON_ASCII_STEPS, stream="cut-characters"),
    _define_scenario("split-sse-line", "chunks that split lines, and pings in blocks", (THINK,), stream="cut-lines"),
    _define_scenario(
        "signature-only", "thinking with only a signature delta", (THINK,), display="omitted", stream="signature-only"
    ),
)
_CONDITION_SCENARIOS = (
    _define_condition_scenario("clock", "the wall clock advances by more than a day between requests"),
    _define_condition_scenario("context-pressure", "usage, token counts and text nearly fill the context window"),
    _define_condition_scenario("context-overflow", 'one "prompt is too long" 400, at the third prompt', fault_prompt=3),
    _define_condition_scenario("long-tool-loop", "a tool loop until the client ends it, or to max_tool_calls"),
    _define_condition_scenario("long-conversation", "over 40 messages, which exposes sliding windows", rounds=22),
    _define_condition_scenario("model-outage", "529 for one model, until the client changes model or gives up"),
    _define_condition_scenario("tool-error", "a tool input that violates its schema"),
    _define_condition_scenario("control-characters", "NUL and line separators in text and tool input"),
)
_OPT_IN_SCENARIOS = (
    Scenario(
        name="refusal",
        summary="the second reply is a refusal, and the conversation continues",
        shapes=(PLAIN, *[Shape((Step("refusal"), THINK))] * 2),
    ),
)
_FAULT_SCENARIOS = (
    _define_fault_scenario("rate-limit", "a 429 with retry-after"),
    _define_fault_scenario("server-error", "a 500"),
    _define_fault_scenario("overloaded", "a 529"),
    _define_fault_scenario("stream-error", "an error event before a thinking block's signature"),
    _define_fault_scenario("disconnect", "a disconnect before a thinking block's signature"),
    _define_fault_scenario("stall", "a three-second stall in a call or text, then a disconnect"),
    _define_fault_scenario("cut-off-text", "max_tokens ends a reply in its text", _SAY),
    _define_fault_scenario("cut-off-thinking", "max_tokens ends a reply in its thinking"),
)

SCENARIOS = {
    scenario.name: scenario
    for scenario in _REPLY_SCENARIOS + _CONDITION_SCENARIOS + _FAULT_SCENARIOS + _OPT_IN_SCENARIOS
}
FAULT_SCENARIOS = {scenario.name: scenario for scenario in _FAULT_SCENARIOS}
# For drivers with three prompts: turns that a window can cut between, within the common limit of ten steps.
THREE_TURN_LONG_CONVERSATION = replace(SCENARIOS["long-conversation"], rounds=9)
# A stall is opt-in because it takes seconds.
DEFAULT_SCENARIOS = tuple(name for name in SCENARIOS if name not in ("refusal", "stall"))


def combine_scenarios(parts: Sequence[Scenario], candidates: Sequence[Scenario] = ()) -> Combination:
    """Return a scenario whose replies each have the steps of the corresponding reply of all `parts`.

    Conditions add no steps, unless all parts are conditions. `find_scenario` resolves the name of the result.
    """
    sources = [part for part in parts if not part.is_conditional] or parts[:1]
    shapes = []
    for index in range(max(len(part.shapes) for part in sources)):
        all_shapes = [part.shapes[index % len(part.shapes)] for part in sources]
        distinct_shapes = dict.fromkeys(shape for shape in all_shapes if shape.is_target_case)
        steps = tuple(step for shape in distinct_shapes for step in shape.steps)
        shapes.append(Shape(steps, all(shape.is_target_case for shape in all_shapes)) if steps else PLAIN)
    # Each fault that is not postponed takes its own request of the first tool loop.
    fault_count = sum(part.is_conditional and not part.fault_prompt for part in parts[1:])
    rounds = max(part.rounds for part in parts) + (fault_count if all(part.fault for part in parts[:-1]) else 0)
    name = "+".join(f"{part.name}@{part.fault_prompt}" if part.fault_prompt else part.name for part in parts)
    return Combination(name=name, shapes=tuple(shapes), rounds=rounds, parts=tuple(parts), candidates=tuple(candidates))


def find_scenario(scenario: str | Path | Scenario) -> Scenario:
    """Resolve a built-in name or the path of a `.json` file. Raise `ValueError` if it is unknown or invalid."""
    if isinstance(scenario, Scenario):
        return scenario
    if isinstance(scenario, Path) or str(scenario).lower().endswith(".json"):
        return load_scenario(Path(scenario))
    parts = []
    for part in str(scenario).split("+"):
        name, _, prompt_number = part.partition("@")
        if name not in SCENARIOS or not re.fullmatch(r"(@[1-9])?", part.removeprefix(name)):
            raise ValueError(f"There is no scenario {part!r}. Choose from: {', '.join(SCENARIOS)}, or a .json file.")
        parts.append(replace(SCENARIOS[name], fault_prompt=int(prompt_number)) if prompt_number else SCENARIOS[name])
    return combine_scenarios(parts) if len(parts) > 1 else parts[0]


class _ScenarioDocument(Struct, forbid_unknown_fields=True):
    format: Literal["thinkcheck-scenario"]
    version: int
    scenario: Scenario


def dump_scenario(scenario: Scenario) -> bytes:
    return msgspec.json.format(msgspec.json.encode(_ScenarioDocument("thinkcheck-scenario", FORMAT_VERSION, scenario)))


def load_scenario(path: Path) -> Scenario:
    try:
        document = load_json(decode_text(path.read_bytes()))
        version = document.get("version") if isinstance(document, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ValueError(f"it has format version {version}, which needs a newer thinkcheck")
        return msgspec.convert(document, _ScenarioDocument).scenario
    except OSError as error:
        raise ValueError(f"Cannot read the scenario file {path}: {error.strerror}.") from None
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(f"{path} is not a valid scenario file: {error}") from None
