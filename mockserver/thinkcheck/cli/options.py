"""Options that several commands share."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from thinkcheck.cli.context import get_command_context
from thinkcheck.reporting.files import check_writable, get_overwrite_error

DEFAULT_PORT = 8787
# Every argument after the program's name belongs to that program, with or without `--`.
TAKES_COMMAND = {"allow_interspersed_args": False}
POSITIVE_SECONDS = click.FloatRange(min=0, min_open=True)

_INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_OUTPUT_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)

type _Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def combine_options(*decorators: _Decorator) -> _Decorator:
    """Return a decorator that adds `decorators` to a command, in the order in which the help lists them."""

    def apply_decorators(command: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def _store_for_rerun(context: click.Context, option: click.Parameter, value: Any) -> Any:
    """Store the arguments that set `option`, if the command line has any, and return `value`."""
    if context.get_parameter_source(str(option.name)) is click.ParameterSource.COMMANDLINE:
        flag, values = option.opts[0], value if isinstance(value, tuple) else [value]
        arguments = [flag] if value is True else [argument for item in values for argument in (flag, str(item))]
        get_command_context().rerun_arguments[option] = arguments
    return value


def _store_config_path(context: click.Context, option: click.Parameter, path: Path | None) -> None:
    get_command_context().config_path = _store_for_rerun(context, option, path)


def _store_assignments(context: click.Context, option: click.Parameter, assignments: tuple[str, ...]) -> None:
    from thinkcheck.mockserver.configuration import read_assignment

    try:
        for assignment in _store_for_rerun(context, option, assignments):
            get_command_context().assigned_settings |= read_assignment(assignment)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _store_report_path(context: click.Context, option: click.Parameter, path: Path | None) -> None:
    """Validate `path` now, so that a long run does not end in a write error."""
    if path is None:
        return
    try:
        check_writable(path)
    except ValueError as problem:
        raise click.BadParameter(str(problem)) from None
    if error := get_overwrite_error(path, str(option.name)):
        raise click.BadParameter(error)
    report_paths = get_command_context().report_paths
    for other_format, other_path in report_paths.items():
        if other_path.resolve() == path.resolve() and (path.is_file() or not path.exists()):
            raise click.BadParameter(f"--{other_format} has the same path. Give each report its own file.")
    report_paths[str(option.name)] = path


def _store_baseline_update(context: click.Context, option: click.Parameter, is_update: bool) -> None:
    get_command_context().updates_baseline = is_update


def _store_baseline(context: click.Context, option: click.Parameter, path: Path | None) -> None:
    if context.resilient_parsing:
        return
    if path:
        get_command_context().load_baseline(path)
    elif get_command_context().updates_baseline:
        raise click.UsageError("--update-baseline requires --baseline FILE.")


def _store_secrets(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> None:
    """Store the values of one `--redact` option. No error message quotes a secret."""
    secrets = get_command_context().secrets
    for value in values:
        if option.name == "redact_pattern":
            try:
                secrets.append(re.compile(value))
            except re.error as error:
                raise click.BadParameter(f"invalid regular expression: {error.msg}") from None
        elif option.name == "redact_env":
            if not os.environ.get(value, "").strip():
                raise click.BadParameter(f"the environment variable {value} is not set")
            secrets.append({value: os.environ[value]})
        else:
            secrets.append(value)


def _resolve_allowed_causes(context: click.Context, option: click.Parameter, names: tuple[str, ...]) -> tuple[str, ...]:
    """Validate and return `names`, or return the `allow` setting if there are none."""
    from thinkcheck.findings.causes import check_allowed

    try:
        check_allowed(names)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    allowed = _store_for_rerun(context, option, names) or get_command_context().build_settings().get("allow", ())
    return (allowed,) if isinstance(allowed, str) else tuple(allowed)


def define_rerun_option(*names: str, **attributes: Any) -> _Decorator:
    """Return an option that a `Rerun:` line repeats."""
    return click.option(*names, callback=_store_for_rerun, **attributes)


def _define_context_option(flag: str, store: Callable[..., None], **attributes: Any) -> _Decorator:
    """Return an option that `store` writes to the `CommandContext`, and that the command does not receive."""
    return click.option(flag, expose_value=False, callback=store, **attributes)


json_option = _define_context_option("--json", _store_report_path, type=_OUTPUT_FILE, help="Write the report as JSON.")
report_options = combine_options(
    _define_context_option(
        "--config",
        _store_config_path,
        type=_INPUT_FILE,
        is_eager=True,
        help="Read [tool.thinkcheck] from this file, not from the nearest pyproject.toml.",
    ),
    click.option(
        "--allow", multiple=True, metavar="NAME", callback=_resolve_allowed_causes, help="Allow this kind or cause."
    ),
    json_option,
    _define_context_option("--junit", _store_report_path, type=_OUTPUT_FILE, help="Write the report as JUnit XML."),
    _define_context_option("--html", _store_report_path, type=_OUTPUT_FILE, help="Write the inspector as one page."),
    _define_context_option("--markdown", _store_report_path, type=_OUTPUT_FILE, help="Write a summary as Markdown."),
)
baseline_options = combine_options(
    _define_context_option(
        "--baseline",
        _store_baseline,
        type=click.Path(dir_okay=False, path_type=Path),
        help="Known findings, which do not fail.",
    ),
    _define_context_option(
        "--update-baseline",
        _store_baseline_update,
        is_flag=True,
        is_eager=True,
        help="Write this run's findings to the baseline.",
    ),
)
redaction_options = combine_options(
    *(
        _define_context_option(flag, _store_secrets, multiple=True, metavar=metavar, help=description)
        for flag, metavar, description in (
            ("--redact", "TEXT", "Redact this text in the cassette."),
            ("--redact-env", "NAME", "Redact this environment variable's value in the cassette."),
            ("--redact-pattern", "REGEX", "Redact every match in the cassette."),
        )
    )
)
account_option = define_rerun_option(
    "--account",
    type=click.Choice(["enforce", "allow", "drop"]),
    help="The action on a prefix mismatch, unless the request sets one.  [default: enforce]",
)
set_option = _define_context_option(
    "--set",
    _store_assignments,
    multiple=True,
    metavar="KEY=VALUE",
    is_eager=True,
    help='Any setting, as in [tool.thinkcheck]: trigger_tokens=500, \'betas=["a", "b"]\'.',
)
mock_options = combine_options(
    define_rerun_option(
        "--tool", "tools", multiple=True, metavar="NAME", help="A tool that the mock may call; '*' for all. It runs."
    ),
    define_rerun_option("--no-tools", is_flag=True, help="Call no tool, and skip the scenarios that need one."),
    account_option,
    define_rerun_option("--seed", type=int, help="The seed for generated content."),
    define_rerun_option("--max-tool-calls", type=click.IntRange(min=0), metavar="N", help="Limit tool calls per run."),
    set_option,
)
history_option = define_rerun_option(
    "--history", multiple=True, metavar="PATH", help="Saved conversations, whose signatures are valid where they stand."
)
faults_option = click.option(
    "--faults/--no-faults", default=None, help="Run all fault scenarios, or omit them from the defaults."
)
command_options = combine_options(
    define_rerun_option(
        "--timeout", type=POSITIVE_SECONDS, default=60, show_default=True, metavar="SECONDS", help="Limit each run."
    ),
    click.option(
        "--jobs", type=click.IntRange(min=1), default=1, metavar="N", help="Parallel runs. They must share no files."
    ),
    define_rerun_option("--stdin", type=_INPUT_FILE, help="Use this file as the command's standard input."),
    click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED),
)
