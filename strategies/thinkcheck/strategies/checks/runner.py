"""Run the examples of a check: call sync or async code, and search with Hypothesis for a minimal failing case."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from random import Random
from typing import Any

import hypothesis
from anyio.from_thread import BlockingPortal, start_blocking_portal
from hypothesis import HealthCheck, Phase, Verbosity, errors
from hypothesis import strategies as st

from thinkcheck.strategies.checks.regression import CheckCall
from thinkcheck.strategies.checks.results import CheckFailed, ExampleResult, Inconclusive, Passed


class AsyncRunner(ExitStack):
    """Runs async code on one event loop in another thread, so that a check also works inside an async test."""

    @cached_property
    def portal(self) -> BlockingPortal:
        return self.enter_context(start_blocking_portal())

    def call_function(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call `function` in this thread. If its result is awaitable, await it on the event loop."""
        result = function(*arguments)
        return self.portal.call(_complete_task, result).result() if inspect.isawaitable(result) else result

    def call_on_loop(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call `function` on the event loop, even if it is synchronous, and await its result if that is awaitable."""

        async def call_and_await() -> Any:
            result = function(*arguments)
            return await result if inspect.isawaitable(result) else result

        return self.call_function(call_and_await)


async def _complete_task(awaitable: Awaitable[Any]) -> asyncio.Future[Any]:
    """Return a finished task. A `BaseException` such as that of `pytest.fail` would stop the portal if raised here."""
    task = asyncio.ensure_future(awaitable)
    await asyncio.wait([task])
    return task


class SearchOptions:
    """The Hypothesis settings and the seed of a check. Omitted values come from the current Hypothesis profile."""

    def __init__(self, settings: hypothesis.settings | None, max_examples: int | None, seed: int | None) -> None:
        parent = settings or hypothesis.settings()
        self.seed = seed
        self.settings = hypothesis.settings(
            parent,
            max_examples=max_examples or parent.max_examples,
            # A seed must give the same examples regardless of earlier failures.
            database=parent.database if seed is None else None,
            # These would measure our generators and the speed of the code under test.
            deadline=None,
            suppress_health_check=list(HealthCheck),
            phases=[phase for phase in parent.phases if phase is not Phase.explain],
            print_blob=False,
            verbosity=parent.verbosity if parent.verbosity > Verbosity.normal else Verbosity.quiet,
        )

    def create_random(self, key: bytes) -> Random:
        """Return a generator for `seed`. With `derandomize` and no seed, it depends on `key`, the database key."""
        return Random(key if self.seed is None and self.settings.derandomize else self.seed)

    def search_strategy[T](self, strategy: st.SearchStrategy[T], predicate: Callable[[T], Any], key: bytes) -> None:
        """Call `predicate` with examples until it returns true, then with smaller ones. `key` is the database key."""
        # `find` disables the example database if it gets a generator.
        random = self.create_random(key) if self.seed is not None or self.settings.derandomize else None
        with suppress(errors.NoSuchExample):
            hypothesis.find(strategy, predicate, settings=self.settings, random=random, database_key=key)


def shrink_case[Case: Hashable](
    case: Case, simplify: Callable[[Case], Iterable[Case]], find_failure: Callable[[Iterator[Case]], Case | None]
) -> None:
    """Pass ever simpler variants of `case` to `find_failure`, which returns the first that fails, or None.

    This takes a few dozen runs of an agent, where Hypothesis's shrinker takes hundreds.
    """
    visited = {case}

    def generate_candidates(case: Case) -> Iterator[Case]:
        for candidate in simplify(case):
            if candidate not in visited:
                visited.add(candidate)
                yield candidate

    while simpler_case := find_failure(generate_candidates(case)):
        case = simpler_case


def get_database_key(subject: object) -> bytes:
    """Return the key of the saved examples for `subject`, the function or URL under test."""
    code = getattr(subject, "__code__", None)
    name = f"{getattr(subject, '__module__', '')}.{getattr(subject, '__qualname__', type(subject).__name__)}"
    return (subject if isinstance(subject, str) else name + repr(code.co_names if code else "")).encode()


def run_check[Case](
    call: CheckCall,
    run_example: Callable[[Case], ExampleResult],
    options: SearchOptions,
    strategy: st.SearchStrategy[Case],
    explicit_cases: Iterable[Case],
    *,
    case: Case | None,
    list_features: Callable[[Case], Sequence[str]] | None,
    explicit_first: bool = False,
    requires_blocks: bool = True,
) -> Passed:
    """Raise `CheckFailed` for the smallest failing case of `strategy` and `explicit_cases`, or only for `case`.

    `list_features` returns the features that the check's `without` can exclude to make a failing case pass.
    If `requires_blocks`, raise `Inconclusive` when no thinking block was checked.
    """
    __tracebackhide__ = True
    passed, skip_reason, is_flaky = Passed(), None, False
    failure: tuple[Case, ExampleResult] | None = None

    def is_failing(example: Case) -> bool:
        nonlocal failure, skip_reason
        result = run_example(example)
        if result.has_failed:
            failure = example, result  # Hypothesis runs the smallest case last.
        else:
            passed.add_example(result.blocks_checked, result.notes)
            skip_reason = skip_reason or result.skip_reason
        return result.has_failed

    phases = options.settings.phases if case is None else ()
    remaining_cases = iter([case] if case is not None else explicit_cases if Phase.explicit in phases else [])
    if explicit_first:
        any(map(is_failing, remaining_cases))
    try:
        if not failure and (Phase.generate in phases or Phase.reuse in phases):
            options.search_strategy(strategy, is_failing, get_database_key(call.subject))
    except errors.Flaky:
        if not failure:
            raise
        is_flaky = True
    if not failure:
        any(map(is_failing, remaining_cases))
    if failure:
        features = list_features(failure[0]) if list_features and case is None else ()
        if list_features and features:
            # A failure that affects every client takes precedence.
            original = failure
            if any(is_failing(example) and not list_features(example) for example in remaining_cases):
                features = ()
            else:
                failure = original
        raise CheckFailed(call, *failure, features, is_flaky) from failure[1].error
    if requires_blocks and not passed.blocks_checked:
        raise Inconclusive(skip_reason or "No example had a thinking block to check.")
    return passed
