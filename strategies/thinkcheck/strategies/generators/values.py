"""Strategies for edge-case text and JSON. Each tuple starts with its simplest value, to which Hypothesis shrinks."""

import unicodedata
from typing import Any, NamedTuple

from hypothesis import strategies as st

from thinkcheck.wire.codec import JSON

_PADDINGS = ("", "\n", " ", "\n\n", "\t", "\r\n")
EDGE_CASE_TEXTS = (
    *("é", "🦉", "\n\n\n", "  ", "\r\n", "e\u0301", "“東京” —", '"\\n\\', "<b>&amp;</b>", "👩\u200d🔬 𝒳", "\u00a0ﬁ"),
    *("{{x}} %s ${y}", "\n\ndata: }\n\n", "<thinking>", "שלום\u200f", "long " * 300),
)
CONTROL_CHARACTERS = ("\x00", "\x1b[0m", "\u2028", "\x85", "\ufeff", "\x0c")
_PLAIN_KEYS = ("word", "z", "a")
EDGE_CASE_KEYS = ("__proto__", "cache_control", "signature", "type", "thinking", "10", "2", "", "a.b", "$ref", "é")
_AMBIGUOUS_STRINGS = ("1", "null", '{"z": 1, "a": 2}', "2026-01-02T03:04:05Z", "2026-01-02")
EDGE_CASE_VALUES: tuple[Any, ...] = (None, "", [], {}, False, 0, 1.0, 0.1, 1e-7, *_AMBIGUOUS_STRINGS)
LARGE_INTEGERS = (2**53 + 1, 2**64 + 1)


class TextTemplate(NamedTuple):
    """Text around a label such as "Answer 2". Labels make texts distinct, and a shrunk case readable."""

    prefix: str = ""
    body: str = ""
    suffix: str = ""

    def render_text(self, label: str) -> str:
        return f"{self.prefix}{label}{f' {self.body}.' if self.body else ''}{self.suffix}"


def optional_values[T](choices: list[st.SearchStrategy[T]], one_in: int = 3) -> st.SearchStrategy[T | None]:
    """A value from `choices` with probability `1 / one_in`, regardless of their number, and otherwise None."""
    pairs = st.tuples(st.integers(1, one_in), st.one_of(choices))
    return pairs.map(lambda pair: pair[1] if pair[0] == one_in else None) if choices else st.none()


def wide_integers() -> st.SearchStrategy[int]:
    """Integers below 2**18, drawn as base-64 digits.

    Hypothesis mixes the literals of all imported modules into `text()`, `characters()` and integer ranges that reach
    100. The strategies in this package avoid those, so that a seed gives the same examples in any process.
    """
    digit_lists = st.lists(st.integers(0, 63), min_size=1, max_size=3)
    return digit_lists.map(lambda digits: sum(digit << 6 * index for index, digit in enumerate(digits)))


def rename_strategy[T](name: str, strategy: st.SearchStrategy[T]) -> st.SearchStrategy[T]:
    """Return `strategy` with the repr `name()`. Hypothesis prints the repr, which is 200 KB for conversations."""

    def draw_value(draw: st.DrawFn) -> T:
        return draw(strategy)

    draw_value.__name__ = draw_value.__qualname__ = name
    return st.composite(draw_value)()


def text_templates(features: frozenset[str]) -> st.SearchStrategy[TextTemplate]:
    has_edge_cases, has_controls = "awkward_text" in features, "control_characters" in features
    if not has_edge_cases and not has_controls:
        return st.just(TextTemplate())
    excluded_categories = ("Cs",) if has_controls else ("Cs", "Cc", "Zl", "Zp")

    def build_text(numbers: list[int]) -> str:
        characters = (chr(number ^ ord("0")) for number in numbers)  # Shrinks to "0" instead of NUL.
        return "".join(char for char in characters if unicodedata.category(char) not in excluded_categories)

    paddings = st.sampled_from(_PADDINGS if has_edge_cases else ("",))
    texts = st.sampled_from((EDGE_CASE_TEXTS if has_edge_cases else ()) + (CONTROL_CHARACTERS if has_controls else ()))
    bodies = st.one_of(st.just(""), texts, st.tuples(texts, texts, texts).map("".join))
    if has_edge_cases:
        bodies |= st.lists(wide_integers(), max_size=8).map(build_text)
    return st.tuples(paddings, bodies, paddings).map(TextTemplate._make)


def tool_inputs(features: frozenset[str]) -> st.SearchStrategy[JSON]:
    has_edge_cases = "awkward_json" in features
    keys = st.sampled_from(_PLAIN_KEYS + (EDGE_CASE_KEYS if has_edge_cases else ()))
    leaves: st.SearchStrategy[Any] = st.sampled_from((1, True, -2.5, *(EDGE_CASE_VALUES if has_edge_cases else ())))
    leaves |= text_templates(features).map(lambda template: template.render_text("value"))
    if "large_integers" in features:
        leaves |= st.sampled_from(LARGE_INTEGERS)

    def json_objects(values: st.SearchStrategy[Any], min_size: int) -> st.SearchStrategy[JSON]:
        return st.lists(st.tuples(keys, values), min_size=min_size, max_size=3).map(dict)

    return json_objects(leaves | st.lists(leaves, max_size=2) | json_objects(leaves, 1), 0 if has_edge_cases else 1)
