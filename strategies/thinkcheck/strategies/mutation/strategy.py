"""`Mutation` and `mutations()`."""

from collections.abc import Iterable, Sequence
from typing import get_args

from hypothesis import strategies as st

from thinkcheck.strategies.conversation import CheckResult, Conversation, build_headers, copy_json
from thinkcheck.strategies.features import select_names
from thinkcheck.strategies.generators.values import rename_strategy
from thinkcheck.strategies.mutation import equivalent, history, thinking
from thinkcheck.strategies.mutation.oracle import Expected, predict_result
from thinkcheck.strategies.mutation.request import MutableRequest
from thinkcheck.strategies.source import format_call
from thinkcheck.wire import betas
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.models import find_model
from thinkcheck.wire.schema import Behavior

_OPERATORS = {operator.name: operator for operator in (*equivalent.OPERATORS, *history.OPERATORS, *thinking.OPERATORS)}
FAULTS = tuple(name for name, operator in _OPERATORS.items() if operator.causes)
HARMLESS = tuple(name for name, operator in _OPERATORS.items() if not operator.causes)
_MAX_STEP_COUNT = 3


class Mutation:
    """`conversation` after `steps`, sent with `behavior` as its `prefix_mismatch_behavior`.

    Each step is a mutation name and the index of one of its possible edits. `expected` is the response and the first
    finding of a mock that has issued the replies of `conversation`.
    """

    def __init__(
        self, conversation: Conversation, steps: Sequence[tuple[str, int]], behavior: Behavior | None = None
    ) -> None:
        self.conversation, self.steps, self.behavior = conversation, tuple(steps), behavior
        select_names(_OPERATORS, "mutation", [name for name, _ in self.steps])
        request, paths = MutableRequest(conversation, behavior), []
        for name, index in self.steps:
            edits = list(_OPERATORS[name].generate_edits(request))
            if index >= len(edits):
                raise ValueError(f"Cannot apply {name} at index {index}: the conversation permits {len(edits)} edits.")
            edits[index].apply()
            paths.append(edits[index].path)
        self.name = " + ".join(name for name, _ in self.steps)
        # The path of each edit, in the request before that edit.
        self.place = " + ".join(paths)
        self.betas = tuple(request.betas)
        self._body = request.fields | {"messages": [message.build_json() for message in request.messages]}
        self.expected = self._predict_result(request)

    def _predict_result(self, request: MutableRequest) -> Expected:
        model = find_model(self.conversation.model)
        expected = predict_result(
            MutableRequest(self.conversation),
            request,
            checks_prefix=bool(model and model.checks_prefix),
            drops_blocks=self.behavior == "drop_block",
            has_beta=betas.BINDING_CONTROLS in request.betas,
        )
        breaking_names = [name for name, _ in self.steps if name in FAULTS]
        if len(breaking_names) != 1:
            return expected
        causes = _OPERATORS[breaking_names[0]].causes
        if request.fields["model"] != self.conversation.model:
            causes = tuple(dict.fromkeys([*causes, "thinking-stripped-on-model-switch"]))
        return expected._replace(causes=causes)

    @property
    def request(self) -> JSON:
        return copy_json(self._body)

    @property
    def headers(self) -> dict[str, str]:
        return build_headers(self.betas)

    def judge(self) -> CheckResult:
        """Return the mock's actual result, for comparison with `expected`."""
        return self.conversation.judge(self._body, betas=self.betas)

    def __repr__(self) -> str:
        options = {"behavior": self.behavior} if self.behavior else {}
        return format_call("Mutation", [self.conversation, list(self.steps)], options)


@st.composite
def _mutations(draw: st.DrawFn, conversations: st.SearchStrategy[Conversation], names: frozenset[str]) -> Mutation:
    conversation, behavior = draw(conversations), draw(st.sampled_from([None, *get_args(Behavior)]))
    request = MutableRequest(conversation, behavior)
    steps: list[tuple[str, int]] = []
    for _ in range(draw(st.integers(1, _MAX_STEP_COUNT))):
        unused_names = names.difference(["unchanged"], dict(steps))
        edits = {name: list(_OPERATORS[name].generate_edits(request)) for name in unused_names}
        # Draw the group first, so that both groups are equally likely.
        groups = [[name for name in group if edits.get(name)] for group in (FAULTS, HARMLESS)]
        if not any(groups):
            break
        name = draw(st.one_of([st.sampled_from(group) for group in groups if group]))
        index = draw(st.integers(0, len(edits[name]) - 1))
        steps.append((name, index))
        edits[name][index].apply()
    # One breaking mutation can be the documented remedy for another, so keep two only if the result is unambiguous.
    while True:
        mutation = Mutation(conversation, steps or [("unchanged", 0)], behavior)
        if mutation.expected.kind in ("rejected", "stale") or sum(name in FAULTS for name, _ in steps) < 2:
            return mutation
        steps.pop()


def mutations(
    conversation: Conversation | st.SearchStrategy[Conversation],
    *,
    only: Iterable[str] | None = None,
    without: Iterable[str] = (),
) -> st.SearchStrategy[Mutation]:
    """Up to three changes to `conversation`. `only` and `without` take names from `FAULTS` and `HARMLESS`.

    If no selected mutation applies to the conversation, the result has the name `unchanged`.
    """
    conversations = st.just(conversation) if isinstance(conversation, Conversation) else conversation
    return rename_strategy("mutations", _mutations(conversations, select_names(_OPERATORS, "mutation", only, without)))
