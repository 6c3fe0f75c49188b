"""Run the command under test once per scenario, each time against a new mock."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

from thinkcheck.cli.context import InputError
from thinkcheck.cli.output.results import Result, format_failure
from thinkcheck.cli.process import ProcessResult, ProcessRunner
from thinkcheck.cli.rerun import format_command
from thinkcheck.cli.signals import interrupt_on_termination
from thinkcheck.mockserver import MockServer
from thinkcheck.mockserver.environment import build_safe_environment
from thinkcheck.pipeline.reports import find_main_workspace, merge_reports, skip_after_failure
from thinkcheck.replies.conditions.loop_retry import run_with_loop_retries
from thinkcheck.replies.scenarios import Scenario

_PROMPT_TEMPLATE = "This is prompt {number} of a test. Answer it briefly."


class ScenarioRunner:
    """A context manager. No run of `command` outlives its block.

    With `prompt_count`, each scenario starts the command that many times, with one prompt each.
    """

    def __init__(
        self,
        command: Sequence[str],
        timeout: float,
        stdin: Path | None,
        jobs: int,
        settings: dict[str, Any],
        prompt_count: int | None = None,
    ) -> None:
        interrupt_on_termination()
        self._process_runner, self._program = ProcessRunner(command, timeout, stdin), command[0]
        self._pool, self._settings, self._prompt_count = ThreadPoolExecutor(jobs), settings, prompt_count
        self._command_line = format_command(command, settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process_runner.cancel_runs()
        self._pool.shutdown(cancel_futures=True)
        self._process_runner.close()

    def run_scenarios(self, scenarios: Sequence[Scenario]) -> Iterator[Result]:
        """Run up to `jobs` scenarios at a time, and yield their results in the order of `scenarios`."""
        return self._pool.map(partial(run_with_loop_retries, self._run_once), scenarios)

    def run_history(self) -> Result:
        """Run the command without a scenario, so that resuming a saved conversation is enough for a pass."""
        return self._run_once(None)

    def _run_once(self, scenario: Scenario | None) -> Result:
        start_time = time.monotonic()
        mock = MockServer(**self._settings, scenario=scenario)
        mock.clock.includes_own_process = False
        with ExitStack() as stack:
            try:
                stack.enter_context(mock)
            except OSError as error:
                raise InputError(f"Cannot listen on port {mock.port}: {error.strerror}.") from None
            environment = build_safe_environment(mock.url)
            environment |= mock.build_scenario_variables(environment, self._program)
            process = self._run_prompts(environment, continues_after_failure=mock.get_scenario().is_conditional)
        seconds, reports = time.monotonic() - start_time, mock.registry.get_reports()
        report, workspace = merge_reports(reports), find_main_workspace(reports)
        failure = format_failure(process.failure_reason)
        name = scenario.name if scenario else "history"
        result = Result(name, report, failure, process.output, seconds, workspace, reports, self._command_line)
        if failure and (skipped_report := skip_after_failure(reports, failure)):
            return result._replace(report=skipped_report, failure=None, has_given_up=True)
        return result

    def _run_prompts(self, environment: dict[str, str], *, continues_after_failure: bool) -> ProcessResult:
        """Start the command once for each prompt, or only once. Return the first failure, or else the last result."""
        if self._prompt_count is None:
            return self._process_runner.run_command(environment)
        results = []
        with tempfile.TemporaryDirectory(prefix="thinkcheck-", ignore_cleanup_errors=True) as state_directory:
            for number in range(1, self._prompt_count + 1):
                prompt = _PROMPT_TEMPLATE.format(number=number)
                variables = {"THINKCHECK_PROMPT": prompt, "THINKCHECK_STATE_DIRECTORY": state_directory}
                results.append(self._process_runner.run_command(environment | variables))
                # What a program saved when it gave up is tested by resuming it.
                if results[-1].failure_reason and not continues_after_failure:
                    break
        return next((result for result in results if result.failure_reason), results[-1])
