"""The state that the shared options build up while a command line is parsed."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

if TYPE_CHECKING:
    import re

    from thinkcheck.mockserver.configuration import Configuration
    from thinkcheck.reporting.baseline import Baseline, BaselineOutcome


# The scope of every combination of scenarios, since the scheduler's groups depend on the scenarios that apply.
COMBINED_SUBJECT = "combined"
# The parameters of `fuzz` and `proxy` with which a search can miss what a default search finds.
_SEARCH_LIMITS = ("max_examples", "without", "faults", "stream")


class InputError(click.ClickException):
    """Invalid input, reported without the usage text."""

    exit_code = 2


@dataclass(repr=False)
class CommandContext:
    config_path: Path | None = None
    # The settings from `--set`.
    assigned_settings: dict[str, Any] = field(default_factory=dict)
    # The files of `--json`, `--junit`, `--html` and `--markdown`, by format.
    report_paths: dict[str, Path] = field(default_factory=dict)
    # The arguments that a `Rerun:` line repeats, by option.
    rerun_arguments: dict[click.Parameter, list[str]] = field(default_factory=dict)
    # The values of `--redact`, `--redact-pattern` and `--redact-env`.
    secrets: list[str | re.Pattern[str] | dict[str, str]] = field(default_factory=list)
    updates_baseline: bool = False
    baseline: Baseline | None = None
    _baseline_outcome: BaselineOutcome | None = None
    # Whether `run` has its default scenarios, and so every combination of them.
    runs_default_scenarios: bool = False
    has_search_timed_out: bool = False

    @property
    def command_name(self) -> str:
        return str(click.get_current_context().command.name)

    def load_baseline(self, path: Path) -> None:
        from thinkcheck.reporting.baseline import Baseline

        try:
            self.baseline = Baseline(path, is_update=self.updates_baseline)
        except ValueError as error:
            raise InputError(str(error)) from None

    def finish_baseline(self) -> BaselineOutcome | None:
        """Return how the results differ from the baseline, if there is one. The first call updates it, if requested."""
        try:
            if self.baseline and not self._baseline_outcome:
                self._baseline_outcome = self.baseline.finish_run(self._is_scope_deleted, self._find_limit_option())
        except ValueError as error:
            raise InputError(str(error)) from None
        return self._baseline_outcome

    def _find_limit_option(self) -> str:
        """Return an option that limited a search, or an empty string."""
        from thinkcheck.reporting.baseline import SEARCH_COMMANDS

        context = click.get_current_context()
        for option in context.command.params if self.command_name in SEARCH_COMMANDS else ():
            if (
                option.name in _SEARCH_LIMITS
                and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE
            ):
                return (option.secondary_opts if context.params[option.name] is False else option.opts)[0]
        return "--max-time" if self.has_search_timed_out else ""

    def _is_scope_deleted(self, scope: str) -> bool:
        """Return True if `scope` is one of this command's, and its file is gone or no combination showed it."""
        assert self.baseline
        command_name, _, subject = scope.partition(" ")
        if command_name != self.command_name or not subject:
            return False
        if command_name == "run":
            is_full_run = self.runs_default_scenarios and not self.baseline.has_incomplete_scope
            return subject == COMBINED_SUBJECT and is_full_run
        return command_name in ("audit", "replay") and not (self.baseline.directory / subject).exists()

    @cached_property
    def configuration(self) -> Configuration:
        from thinkcheck.mockserver.configuration import find_configuration, read_configuration

        try:
            return read_configuration(self.config_path) if self.config_path else find_configuration(Path.cwd())
        except ValueError as error:
            raise InputError(str(error)) from None

    def build_settings(self, tools: tuple[str, ...] = (), no_tools: bool = False, **options: Any) -> dict[str, Any]:
        """Return `MockServer`'s keyword arguments. An option overrides `--set`, which overrides the configuration."""
        if tools and no_tools:
            raise click.UsageError("--tool and --no-tools are mutually exclusive.")
        options["tools"] = () if no_tools else tools or None
        options["history"] = options.get("history") or None
        overrides = {name: value for name, value in options.items() if value is not None}
        return self.configuration.settings | self.assigned_settings | overrides


def get_command_context() -> CommandContext:
    return click.get_current_context().ensure_object(CommandContext)
