"""`check_agent`, and the search for failing scenarios that it shares with `thinkcheck fuzz`."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, zip_longest
from random import Random
from typing import Any, NamedTuple, Protocol

import hypothesis
import msgspec
from hypothesis import Phase
from hypothesis import strategies as st

from thinkcheck.findings import Report
from thinkcheck.findings.coverage import Gaps, NotExercised, merge_gaps
from thinkcheck.pipeline.reports import blocks_pass, skip_after_failure
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.replies.conditions.loop_retry import run_with_loop_retries
from thinkcheck.replies.scenarios import Scenario, Shape
from thinkcheck.strategies.checks.regression import CheckCall
from thinkcheck.strategies.checks.results import CheckFailed, ExampleResult, Inconclusive, Passed
from thinkcheck.strategies.checks.runner import SearchOptions, get_database_key, shrink_case
from thinkcheck.strategies.checks.session import AgentSession
from thinkcheck.strategies.generators.scenarios import (
    PROBE_SCENARIO,
    detect_capabilities,
    generate_scenarios,
    select_conditions,
    shapes,
    simplify_scenario,
)

_BATCH_SIZE = 50
_TIME_HINT = "The search ended first. Raise --max-time."


class RunResult(Protocol):
    @property
    def report(self) -> Report: ...
    @property
    def failure(self) -> object: ...
    @property
    def workspace(self) -> Workspace | None: ...


class _FunctionResult(NamedTuple):
    report: Report
    workspace: Workspace | None
    failure: Exception | None
    has_given_up: bool = False


def list_failure_causes(result: RunResult) -> list[str]:
    """Return the causes of the findings, or "failed" if the agent failed with no finding, not even an allowed one."""
    causes = [finding.cause for finding in result.report.findings]
    return causes or (["failed"] if result.failure and not result.report.allowed else [])


@dataclass
class AgentFuzzer[R: RunResult]:
    # Runs up to `job_count` scenarios, concurrently if it can.
    run_batch: Callable[[list[Scenario]], Iterable[R]]
    # Called with each result of the search, excluding those of shrinking.
    on_result: Callable[[R], None]
    options: SearchOptions
    database_key: bytes
    job_count: int = 1
    # In seconds, for the search and again for shrinking.
    timeout: float = math.inf
    # The smallest failing scenario of each cause, with its result.
    failures: dict[str, tuple[Scenario, R]] = field(default_factory=dict)
    inconclusive_reason: str = ""
    has_timed_out: bool = False
    _gaps: list[Gaps] = field(default_factory=list)

    def get_gaps(self) -> list[NotExercised]:
        """Return what no run of the search exercised."""
        return merge_gaps(self._gaps)

    def run_scenario(self, scenario: Scenario) -> R:
        """Run and record `scenario`, and use the reason in its report as `inconclusive_reason`."""
        (result,) = self.run_batch([scenario])
        self._record_result(scenario, result)
        self.inconclusive_reason = (
            "" if result.report.skipped and scenario.is_conditional else result.report.reason or ""
        )
        return result

    def search_failures(
        self, *, stop_at_first: bool, large_integers: bool, conditions: list[Scenario], always_faults: bool
    ) -> None:
        """Run the probe, the saved scenarios, and then default and generated ones, and fill in `failures`.

        `conditions` are the default scenarios. With `always_faults`, each generated one gets the fault of one of them.
        """
        settings, deadline = self.options.settings, time.monotonic() + self.timeout
        probe = self.run_scenario(PROBE_SCENARIO)
        # An agent that fails or resends no thinking on the simplest replies would do the same on all others.
        if self.failures or not probe.report.blocks_checked:
            self.inconclusive_reason = self.inconclusive_reason or "No thinking block was resent."
            return
        if probe.workspace is None:
            self.inconclusive_reason = "The agent reset its workspace, so no scenario can be derived from its requests."
            return
        capabilities, tool_advice = detect_capabilities(probe.workspace)
        self.inconclusive_reason = tool_advice or self.inconclusive_reason
        database = settings.database if Phase.reuse in settings.phases else None
        saved_values = list(database.fetch(self.database_key)) if database else []
        rng = self.options.create_random(self.database_key)
        shape_batches = self._draw_shapes(shapes(capabilities, large_integers=large_integers), rng)
        added = [scenario for scenario in conditions if scenario.fault or not always_faults]
        generated = generate_scenarios(shape_batches, capabilities, rng, added, is_always_conditional=always_faults)
        generated = islice(generated, settings.max_examples - 1 if Phase.generate in settings.phases else 0)
        explicit = conditions if Phase.explicit in settings.phases else []
        # The two kinds alternate, so that a timeout leaves neither of them out.
        alternating = filter(None, chain.from_iterable(zip_longest(explicit, generated)))
        remaining_names = dict.fromkeys(scenario.name for scenario in explicit)
        for scenario, result in self._run_until(deadline, chain(_decode_scenarios(saved_values), alternating)):
            self._record_result(scenario, result)
            remaining_names.pop(scenario.name, None)
            if self.failures and stop_at_first:
                break
        self.has_timed_out = time.monotonic() >= deadline
        self._gaps.append(
            Gaps([NotExercised(name, _TIME_HINT, "scenario") for name in remaining_names], [], None, False)
        )
        if database:
            # `shrink_failures` saves the scenarios that still fail.
            for value in saved_values:
                database.delete(self.database_key, value)

    def shrink_failures(self) -> None:
        """Shrink each scenario in `failures`, and save it in the example database."""
        settings, deadline = self.options.settings, time.monotonic() + self.timeout
        for cause in list(self.failures):

            def find_failure(candidates: Iterator[Scenario], cause: str = cause) -> Scenario | None:
                for scenario, result in self._run_until(deadline, candidates):
                    if cause in list_failure_causes(result):
                        self.failures[cause] = scenario, result
                        return scenario
                return None

            if Phase.shrink in settings.phases:
                shrink_case(self.failures[cause][0], simplify_scenario, find_failure)
            if settings.database:
                settings.database.save(self.database_key, msgspec.json.encode(self.failures[cause][0]))

    def _draw_shapes(self, strategy: st.SearchStrategy[Shape], rng: Random) -> Iterator[list[Shape]]:
        """Yield batches of examples of `strategy`, so that few are wasted when the search ends early."""
        settings = hypothesis.settings(self.options.settings, phases=[Phase.generate], database=None)
        while True:
            batch: list[Shape] = []
            options = SearchOptions(settings, _BATCH_SIZE, rng.getrandbits(64))
            options.search_strategy(strategy, batch.append, self.database_key)
            yield batch

    def _run_until(self, deadline: float, candidates: Iterator[Scenario]) -> Iterator[tuple[Scenario, R]]:
        while time.monotonic() < deadline and (batch := list(islice(candidates, self.job_count))):
            yield from zip(batch, list(self.run_batch(batch)), strict=True)

    def _record_result(self, scenario: Scenario, result: R) -> None:
        self.on_result(result)
        self._gaps.append(result.report.gaps)
        if blocks_pass(result.report) and not self.inconclusive_reason:
            self.inconclusive_reason = result.report.reason or ""
        # The first finding of a run often causes the later ones.
        for cause in list_failure_causes(result)[:1]:
            self.failures.setdefault(cause, (scenario, result))


def _decode_scenarios(values: list[bytes]) -> Iterator[Scenario]:
    for value in values:
        with suppress(msgspec.MsgspecError):  # The example database is only a cache.
            yield msgspec.json.decode(value, type=Scenario)


def check_agent(
    run: Callable[[str], Any],
    *,
    large_integers: bool = False,
    faults: bool | None = None,
    without: Iterable[str] = (),
    case: Scenario | None = None,
    max_examples: int | None = None,
    seed: int | None = None,
    settings: hypothesis.settings | None = None,
    **options: Any,
) -> Passed:
    """Check that `run`, which takes a base URL and conducts one conversation, keeps thinking intact.

    `options` are those of `MockServer`, such as `tools` and `allow`. `without` names conditions and faults to omit. If
    `faults` is True, each generated scenario injects a fault, and if it is False, no scenario does.
    """
    __tracebackhide__ = True
    session, passed, conditions = AgentSession(options), Passed(), select_conditions(faults, without)

    def run_once(scenario: Scenario) -> _FunctionResult:
        session.reset_mock(scenario)
        try:
            session.call_function(run, session.mock.url)
        except Exception as error:
            reason = f"The code under test raised {type(error).__name__}."
            report, workspace = session.build_report()
            if not (skipped_report := skip_after_failure(session.mock.registry.get_reports(), reason)):
                return _FunctionResult(report, workspace, error)
            return _FunctionResult(skipped_report, workspace, None, has_given_up=True)
        return _FunctionResult(*session.build_report(), None)

    def count_example(result: _FunctionResult) -> None:
        passed.add_example(result.report.blocks_checked, result.report.notes)

    run_batch = partial(map, partial(run_with_loop_retries, run_once))
    fuzzer = AgentFuzzer(run_batch, count_example, SearchOptions(settings, max_examples, seed), get_database_key(run))
    with session:
        if case is None:
            fuzzer.search_failures(
                stop_at_first=True, large_integers=large_integers, conditions=conditions, always_faults=bool(faults)
            )
            fuzzer.shrink_failures()
        else:
            fuzzer.run_scenario(case)
    for scenario, (report, _, error, _) in fuzzer.failures.values():
        call = CheckCall("check_agent", run, session.get_printable_options())
        raise CheckFailed(call, scenario, ExampleResult(report.findings, error=error)) from error
    if fuzzer.inconclusive_reason:
        raise Inconclusive(fuzzer.inconclusive_reason)
    return passed.publish_coverage(fuzzer.get_gaps())
