"""The mock and the environment in which `check_agent` and `check_lifecycle` run an agent."""

import os
from typing import Any, Self
from unittest.mock import patch

from thinkcheck.findings import Report
from thinkcheck.mockserver import MockServer
from thinkcheck.mockserver.environment import DUMMY_KEY, build_safe_environment
from thinkcheck.pipeline.reports import find_main_workspace, merge_reports
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.replies.scenarios import Scenario
from thinkcheck.strategies.checks.regression import EnvironmentVariable
from thinkcheck.strategies.checks.runner import AsyncRunner


class AgentSession(AsyncRunner):
    """Inside its block, the mock listens, and the environment contains its URL and dummy credentials."""

    def __init__(self, mock_options: dict[str, Any]) -> None:
        super().__init__()
        self.mock, self._mock_options = MockServer(**mock_options), mock_options

    def __enter__(self) -> Self:
        self.enter_context(self.mock)
        self._environment = build_safe_environment(self.mock.url)
        self.enter_context(patch.dict(os.environ, self._environment, clear=True))
        return self

    def reset_mock(self, scenario: Scenario) -> None:
        """Clear every workspace, so that the next request starts `scenario`."""
        self.mock.scenario = scenario
        for name in filter(None, list(self.mock.registry.workspaces)):
            self.mock.in_workspace(name).reset()
        self.mock.reset()
        os.environ.update(self.mock.build_scenario_variables(self._environment))

    def build_report(self) -> tuple[Report, Workspace | None]:
        """Return one report on all workspaces, and the workspace with the agent's main conversation."""
        reports = self.mock.registry.get_reports()
        return merge_reports(reports), find_main_workspace(reports)

    def get_printable_options(self) -> dict[str, Any]:
        """Return the mock's options with a placeholder for each key in `api_keys` and `accounts`, except the dummy."""
        mock = self.mock
        keys = [key for key in dict.fromkeys([*(mock.api_keys or ()), *mock.accounts]) if key != DUMMY_KEY]
        placeholders = {key: EnvironmentVariable(f"THINKCHECK_SECRET_{number}") for number, key in enumerate(keys, 1)}
        replaced: dict[str, Any] = {
            "api_keys": None if mock.api_keys is None else [placeholders.get(key, key) for key in mock.api_keys],
            "accounts": {placeholders.get(key, key): account for key, account in mock.accounts.items()},
        }
        # The case replaces `scenario`.
        return {name: replaced.get(name, value) for name, value in self._mock_options.items() if name != "scenario"}
