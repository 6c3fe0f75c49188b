"""Run the steps of one `Lifecycle` on a new agent."""

import asyncio
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack, suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any, Self

from msgspec.structs import replace

from thinkcheck.findings import Report, causes
from thinkcheck.findings.coverage import Gaps
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.replies.scenarios import SCENARIOS, UNSCRIPTED
from thinkcheck.strategies.checks.interruption import ResponseInterrupter, Turn
from thinkcheck.strategies.checks.lifecycle_replies import LifecycleReplies
from thinkcheck.strategies.checks.results import Inconclusive
from thinkcheck.strategies.checks.session import AgentSession
from thinkcheck.strategies.generators.lifecycles import ActionStep, ConditionStep, InterruptStep, Lifecycle, PromptStep

type AgentFunctions = Mapping[str, Callable[[Any], Any]]

# Changes that are valid once, and a finding at consecutive prompts.
_REPETITION_CAUSES = {cause.name for cause in (causes.REPEATED_EDIT, causes.REPLY_DROPPED, causes.HISTORY_FLATTENED)}


@dataclass
class LifecycleResult:
    report: Report = field(default_factory=lambda: Report(verdict="inconclusive"))
    workspace: Workspace | None = None
    # The exception that the code under test raised.
    failure: Exception | None = None
    turns: list[Turn] = field(default_factory=list)
    # The names of the interrupts that ran.
    interrupt_names: set[str] = field(default_factory=set)
    gaps: list[Gaps] = field(default_factory=list)


class LifecycleRunner(AgentSession):
    """If `send_prompt` is async, all the user's functions run on one event loop, since they share the agent.

    Otherwise they run in the calling thread, except for interrupts, because `send_prompt` blocks that thread.
    """

    def __init__(
        self,
        create_agent: Callable[[str], Any],
        send_prompt: Callable[[Any, str], Any],
        actions: AgentFunctions,
        interrupts: AgentFunctions,
        interrupt_timeout: float,
        mock_options: dict[str, Any],
    ) -> None:
        super().__init__(mock_options)
        self._create_agent, self._send_prompt = create_agent, send_prompt
        self._actions, self._interrupts, self._interrupt_timeout = actions, interrupts, interrupt_timeout
        self._is_async = inspect.iscoroutinefunction(send_prompt)
        self._context = copy_context()
        self._interrupter = self.mock.registry.listener = ResponseInterrupter()
        self.mock.middlewares.append(self._interrupter.wrap_handler)

    def __enter__(self) -> Self:
        super().__enter__()
        self.enter_context(self._interrupter.track_sockets())
        return self

    def run_lifecycle(self, lifecycle: Lifecycle) -> LifecycleResult:
        groups, result, was_async = lifecycle.group_steps(), LifecycleResult(), self._is_async
        # A subprocess needs the variables of `clock` from its start.
        self.reset_mock(SCENARIOS["clock"] if "clock" in lifecycle.list_names(ConditionStep) else UNSCRIPTED)
        self._replies = LifecycleReplies(self.mock)
        self._replies.start_turn(PromptStep())
        repetitions: Counter[str] | None = None
        try:
            with ExitStack() as stack:
                agent = self._enter_agent(stack, self._call_agent_function(self._create_agent, self.mock.url))
                for step, interrupt_steps in groups:
                    if isinstance(step, ActionStep):
                        agent = self._run_action(stack, agent, step)
                    elif isinstance(step, ConditionStep):
                        self._start_condition(agent, step, result)
                    else:
                        self._run_turn(agent, step, interrupt_steps, result)
                if not all(isinstance(step, PromptStep) for step in lifecycle.steps):
                    repetitions = self._send_confirming_prompts(agent, result)
        except _InterruptTimeout as timeout:
            raise Inconclusive(*timeout.args) from None
        except Exception as error:
            result.failure = error
        if self._is_async != was_async:
            return self.run_lifecycle(lifecycle)  # This agent was created outside the event loop.
        result.report, result.workspace = self.build_report()
        if repetitions is not None:
            continued = _count_repetitions(result.report) - repetitions
            findings = [f for f in result.report.findings if f.cause not in _REPETITION_CAUSES - continued.keys()]
            result.report = replace(result.report, findings=findings)
        has_given_up = bool(result.failure and self._replies.has_triggered_condition and not result.report.findings)
        result.gaps = [result.report.gaps, *self._replies.list_gaps(has_given_up=has_given_up)]
        if has_given_up:
            # No confirming prompt could follow, so a suspected loss says nothing either.
            result.failure, result.report = None, replace(result.report, reason=None, reason_code=None)
        return result

    def _start_condition(self, agent: Any, step: ConditionStep, result: LifecycleResult) -> None:
        condition = self._replies.add_condition(step)
        if step.name == "long-conversation":
            # Many prompts do not exceed an agent's step limit, as one long tool loop could.
            for _ in range(condition.scenario.prompt_count):
                if not condition.is_exercised:
                    self._run_turn(agent, PromptStep(rounds=1), [], result)

    def _send_confirming_prompts(self, agent: Any, result: LifecycleResult) -> Counter[str] | None:
        """Send plain prompts if the report depends on whether a change recurs. Return its counts before the last one.

        An action or interrupt may make such a change. If it ran at consecutive prompts, the check itself caused that.
        """
        report, _ = self.build_report()
        if report.reason_code != "suspected-loss" and not _count_repetitions(report):
            return None
        # An action may have ended the conversation in which a single rewrite is suspected. The prompts below decide.
        for exchange in self.mock.workspace.ledger.exchanges:
            if exchange.suspicion and exchange.suspicion.category == "rewrite":
                exchange.suspicion = None
        self._run_turn(agent, PromptStep(), [], result)
        repetitions = _count_repetitions(self.build_report()[0])
        self._run_turn(agent, PromptStep(), [], result)
        return repetitions

    def _call_agent_function(self, function: Callable[..., Any], *arguments: object) -> Any:
        return (self.call_on_loop if self._is_async else self.call_function)(function, *arguments)

    def _enter_agent(self, stack: ExitStack, agent: Any) -> Any:
        """If `agent` is a context manager, enter it until `stack` closes, and return what it yields."""
        entered = None
        if isinstance(agent, AbstractAsyncContextManager) and (
            self._is_async or not isinstance(agent, AbstractContextManager)
        ):
            entered = stack.enter_context(self.portal.wrap_async_context_manager(agent))
        elif isinstance(agent, AbstractContextManager):
            entered = self._call_agent_function(agent.__enter__)
            stack.callback(self._call_agent_function, agent.__exit__, None, None, None)
        return agent if entered is None else entered

    def _run_action(self, stack: ExitStack, agent: Any, step: ActionStep) -> Any:
        """Run an action, and return the agent that continues the conversation."""
        value = self._call_agent_function(self._actions[step.name], agent)
        return self._enter_agent(stack, value) if value is not agent and _is_agent(value, agent) else agent

    def _run_turn(
        self, agent: Any, prompt: PromptStep, interrupt_steps: Sequence[InterruptStep], result: LifecycleResult
    ) -> None:
        outcomes: list[Future[BaseException | None]] = []

        async def run_interrupt(step: InterruptStep) -> None:
            result.interrupt_names.add(step.name)
            outcome: Future[BaseException | None] = Future()
            outcomes.append(outcome)
            try:
                error = await asyncio.wait_for(self._start_interrupt(step.name, agent), self._interrupt_timeout)
            except TimeoutError:
                error = _InterruptTimeout(_format_timeout(step.name, self._interrupt_timeout))
            outcome.set_result(error)

        def send_prompt(text: str) -> Any:
            value = self._send_prompt(agent, text)
            self._is_async = self._is_async or inspect.isawaitable(value)
            return value

        self._replies.start_turn(prompt)
        turn = self._interrupter.turn = Turn(list(interrupt_steps), run_interrupt)
        result.turns.append(turn)
        fault_count = self._replies.count_stream_faults()
        try:
            self._call_agent_function(send_prompt, f"Question {len(result.turns)}")
        # An agent may report an interrupted turn with any exception. After a condition, one may mean that it gave up.
        except asyncio.CancelledError as error:
            if not outcomes:
                raise RuntimeError("`send_prompt` was cancelled, although no interrupt ran in its turn.") from error
        except Exception:
            # The next prompt shows what the agent stored of a reply that failed in its stream.
            has_stream_failed = self._replies.count_stream_faults() > fault_count
            if not has_stream_failed and (not outcomes or self._replies.has_triggered_condition):
                raise
        finally:
            turn.is_over, self._interrupter.turn = True, None
        for outcome in outcomes:
            if interrupt_error := outcome.result():
                raise interrupt_error

    def _start_interrupt(self, name: str, agent: Any) -> asyncio.Future[BaseException | None]:
        """Call an interrupt in a daemon thread, since it may never return. The future's result is what it raised."""
        future: Future[BaseException | None] = Future()
        future.set_running_or_notify_cancel()

        def call_interrupt() -> None:
            error = None
            try:
                # An interrupt may await the task that it has cancelled.
                with suppress(asyncio.CancelledError):
                    self._call_agent_function(self._interrupts[name], agent)
            except BaseException as exception:
                error = exception
            future.set_result(error)

        threading.Thread(target=call_interrupt, daemon=True, context=self._context.copy()).start()
        return asyncio.wrap_future(future)


class _InterruptTimeout(Exception):
    pass


def _is_agent(value: object, agent: object) -> bool:
    """Return True if `value` can replace `agent`. A lambda also returns the result of a method such as `save`."""
    module_name = type(value).__module__.partition(".")[0]
    if type(value) is type(agent) or module_name == "contextlib":
        return True
    if module_name in sys.stdlib_module_names:
        return False
    if isinstance(value, (type(agent), AbstractContextManager, AbstractAsyncContextManager)):
        return True
    methods = [name for name, _ in inspect.getmembers(type(agent), inspect.isroutine) if not name.startswith("_")]
    return any(hasattr(value, name) for name in methods)


def _format_timeout(name: str, seconds: float) -> str:
    return (
        f"The interrupt {name!r} did not return within interrupt_timeout={seconds} seconds. The mock holds the reply "
        "while an interrupt runs, so signal the agent and return, without waiting for more of its turn."
    )


def _count_repetitions(report: Report) -> Counter[str]:
    """Return the number of requests that showed each of `_REPETITION_CAUSES`."""
    findings = [finding for finding in report.findings if finding.cause in _REPETITION_CAUSES]
    return Counter(finding.cause for finding in findings for _ in range(finding.occurrences))
