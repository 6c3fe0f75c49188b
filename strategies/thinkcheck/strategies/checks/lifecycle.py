"""`check_lifecycle`: search the orderings of an agent's prompts, actions and interrupts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import hypothesis
from hypothesis import Phase, errors

from thinkcheck.findings import causes
from thinkcheck.findings.coverage import Gaps, merge_gaps
from thinkcheck.pipeline.reports import blocks_pass
from thinkcheck.strategies.checks.agent import list_failure_causes
from thinkcheck.strategies.checks.lifecycle_runner import AgentFunctions, LifecycleResult, LifecycleRunner
from thinkcheck.strategies.checks.regression import CheckCall
from thinkcheck.strategies.checks.results import CheckFailed, ExampleResult, Inconclusive, Passed
from thinkcheck.strategies.checks.runner import SearchOptions, get_database_key, shrink_case
from thinkcheck.strategies.features import select_names
from thinkcheck.strategies.generators import lifecycles
from thinkcheck.strategies.generators.lifecycles import ActionStep, ConditionStep, InterruptStep, Lifecycle, PromptStep
from thinkcheck.strategies.generators.scenarios import detect_capabilities, select_conditions
from thinkcheck.strategies.source import format_literal

_DEFAULT_INTERRUPT_TIMEOUT = 10


class _LifecycleSearch:
    def __init__(self, runner: LifecycleRunner, options: SearchOptions) -> None:
        self._runner, self._options = runner, options
        self.passed = Passed()
        # The smallest failing case so far.
        self.failure: tuple[Lifecycle, LifecycleResult] | None = None
        self.inconclusive_reason = ""
        # The smallest case so far with a suspected loss or an unsupported request.
        self.undecided: tuple[Lifecycle, LifecycleResult] | None = None
        # The names of the interrupts that ran in any example.
        self.interrupt_names: set[str] = set()
        self.gaps: list[Gaps] = []

    def run_example(self, lifecycle: Lifecycle) -> LifecycleResult:
        result = self._runner.run_lifecycle(lifecycle)
        report = result.report
        self.interrupt_names |= result.interrupt_names
        self.gaps += result.gaps
        if list_failure_causes(result):
            self.failure = self.failure or (lifecycle, result)
            return result
        # A long tool loop is meant to reach `max_tool_calls`.
        ignored_cause = causes.TOOL_NOT_CALLED.name if "long-tool-loop" in lifecycle.list_names(ConditionStep) else ""
        self.passed.add_example(report.blocks_checked, [note for note in report.notes if note.cause != ignored_cause])
        if blocks_pass(report) or not report.requests:
            self.undecided = self.undecided or (lifecycle, result)
        return result

    def _is_failing(self, lifecycle: Lifecycle) -> bool:
        return bool(list_failure_causes(self.run_example(lifecycle)))

    def search_failure(
        self, actions: list[str], interrupts: list[str], conditions: list[str], database_key: bytes
    ) -> None:
        """Run the probe, the explicit examples and then generated ones, until one fails."""
        phases, probe = self._options.settings.phases, self.run_example(lifecycles.PROBE_LIFECYCLE)
        if self.failure or not (probe.report.blocks_checked and probe.workspace):
            self.inconclusive_reason = probe.report.reason or "No thinking block was resent."
            return
        capabilities, tool_advice = detect_capabilities(probe.workspace)
        self.inconclusive_reason = tool_advice or self.inconclusive_reason
        if Phase.explicit in phases:
            prompt = lifecycles.build_explicit_prompt(capabilities)
            result = self.run_example(Lifecycle((prompt, PromptStep())))
            if self.failure:
                return
            event_counts = result.turns[0].event_counts
            any(map(self._is_failing, lifecycles.get_explicit_lifecycles(prompt, event_counts, actions, interrupts)))
            event_count = max(event_counts, default=0)
            conditions = [name for name in conditions if self._run_condition(prompt, event_count, name, actions)]
        if not self.failure and (Phase.generate in phases or Phase.reuse in phases):
            settings = hypothesis.settings(self._options.settings, phases=set(phases) - {Phase.shrink})
            strategy = lifecycles.lifecycles(capabilities, actions, interrupts, conditions)
            with suppress(errors.Flaky):  # `self.failure` is set, and `is_failure_flaky` tests it.
                SearchOptions(settings, None, self._options.seed).search_strategy(
                    strategy, self._is_failing, database_key
                )

    def _run_condition(self, prompt: PromptStep, event_count: int, name: str, actions: list[str]) -> bool:
        """Run the explicit examples of the condition `name`. Return False if the agent does not continue after it."""
        for lifecycle in lifecycles.get_condition_lifecycles(prompt, event_count, name, actions):
            if self.failure or any(gap.name == name for gap in merge_gaps(self.run_example(lifecycle).gaps)):
                return False
        return True

    def shrink_cases(self) -> None:
        """Replace `failure`, or else `undecided`, with the smallest case that has the same outcome."""
        if Phase.shrink not in self._options.settings.phases:
            return
        if self.failure:
            self.failure = self._shrink_case(*self.failure)
        elif self.undecided:
            self.undecided = self._shrink_case(*self.undecided)

    def _shrink_case(self, lifecycle: Lifecycle, result: LifecycleResult) -> tuple[Lifecycle, LifecycleResult]:
        smallest = lifecycle, result

        def find_failure(candidates: Iterator[Lifecycle]) -> Lifecycle | None:
            nonlocal smallest
            for candidate in candidates:
                candidate_result = self._runner.run_lifecycle(candidate)
                if _classify_result(candidate_result) == _classify_result(result):
                    smallest = candidate, candidate_result
                    return candidate
            return None

        shrink_case(lifecycle, lifecycles.simplify_lifecycle, find_failure)
        return smallest

    def is_failure_flaky(self) -> bool:
        return self.failure is not None and not list_failure_causes(self._runner.run_lifecycle(self.failure[0]))


def _classify_result(result: LifecycleResult) -> object:
    """Return the first cause, or else the type of the exception, or else the reason code."""
    report = result.report
    return (
        report.findings[0].cause if report.findings else type(result.failure) if result.failure else report.reason_code
    )


def _validate_functions(option: str, functions: AgentFunctions | None) -> AgentFunctions:
    if functions is not None and not isinstance(functions, Mapping):
        raise TypeError(f"`{option}` must be a dict of names and functions; got a {type(functions).__name__}.")
    for name, function in (functions or {}).items():
        if not (isinstance(name, str) and callable(function)):
            raise TypeError(f"`{option}` must map names to functions; got {name!r}: {type(function).__name__}.")
    return dict(functions or {})


def check_lifecycle(
    create_agent: Callable[[str], Any],
    send_prompt: Callable[[Any, str], Any],
    *,
    actions: AgentFunctions | None = None,
    interrupts: AgentFunctions | None = None,
    faults: bool = True,
    without: Iterable[str] = (),
    interrupt_timeout: float = _DEFAULT_INTERRUPT_TIMEOUT,
    case: Lifecycle | None = None,
    max_examples: int | None = None,
    seed: int | None = None,
    settings: hypothesis.settings | None = None,
    **options: Any,
) -> Passed:
    """Check that an agent keeps thinking intact under any ordering of prompts, `actions` and `interrupts`.

    `create_agent(base_url)` returns a new agent, and `send_prompt(agent, text)` returns when that turn is over. An
    action takes the agent between prompts, and may return a new one. An interrupt takes it during a turn, while the
    mock holds its reply. The steps include the default conditions and faults, except for those in `without`, and for
    all faults unless `faults`. `options` are those of `MockServer`, such as `tools` and `allow`.
    """
    __tracebackhide__ = True
    for name, function in (("create_agent", create_agent), ("send_prompt", send_prompt)):
        if not callable(function):
            raise TypeError(f"`{name}` must be callable; got {type(function).__name__}.")
    actions, interrupts = _validate_functions("actions", actions), _validate_functions("interrupts", interrupts)
    if not interrupt_timeout > 0:
        raise ValueError(f"`interrupt_timeout` must be a positive number of seconds; got {interrupt_timeout!r}.")
    expected_interrupts = frozenset(interrupts)
    conditions = [scenario.name for scenario in select_conditions(faults, without)]
    if case is not None:
        select_conditions(True, case.list_names(ConditionStep))  # Raises for an unknown name.
        select_names(actions, "action", case.list_names(ActionStep))
        expected_interrupts = select_names(interrupts, "interrupt", case.list_names(InterruptStep))
    with LifecycleRunner(create_agent, send_prompt, actions, interrupts, interrupt_timeout, options) as runner:
        search = _LifecycleSearch(runner, SearchOptions(settings, max_examples, seed))
        if case is None:
            key = get_database_key(create_agent) + repr([*actions, *interrupts]).encode()
            search.search_failure(list(actions), list(interrupts), conditions, key)
            search.shrink_cases()
        else:
            search.run_example(case)
        is_flaky = search.is_failure_flaky()
    if search.failure:
        lifecycle, result = search.failure
        arguments: dict[str, Any] = {
            "send_prompt": send_prompt,
            "actions": {name: actions[name] for name in lifecycle.list_names(ActionStep)},
            "interrupts": {name: interrupts[name] for name in lifecycle.list_names(InterruptStep)},
        }
        arguments = {name: value for name, value in arguments.items() if value}
        if interrupt_timeout != _DEFAULT_INTERRUPT_TIMEOUT:
            arguments["interrupt_timeout"] = interrupt_timeout
        call = CheckCall("check_lifecycle", create_agent, arguments | runner.get_printable_options())
        example = ExampleResult(result.report.findings, error=result.failure)
        raise CheckFailed(call, lifecycle, example, is_flaky=is_flaky) from result.failure
    if search.undecided:
        lifecycle, result = search.undecided
        raise Inconclusive(f"{result.report.reason}\n\ncase = {format_literal(lifecycle)}")
    if search.inconclusive_reason:
        raise Inconclusive(search.inconclusive_reason)
    if unused := sorted(expected_interrupts - search.interrupt_names):
        raise Inconclusive(f"The interrupt {unused[0]!r} never ran, because no turn reached its position.")
    return search.passed.publish_coverage(merge_gaps(search.gaps))
