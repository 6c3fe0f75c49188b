"""The files of `--json`, `--junit`, `--html` and `--markdown`.

A command deletes its earlier reports before it does anything else, and writes new ones last. However it ends, a report
at one of these paths is therefore the result of that run. No other file is ever deleted or overwritten.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import click

from thinkcheck.reporting.files import delete_file, is_report

_REPORT_FORMATS = ("json", "junit", "html", "markdown")


def delete_stale_reports(command: click.Command | None, arguments: Sequence[str]) -> None:
    """Delete the reports that `arguments` name. This precedes validation, so that a usage error leaves none either."""
    for report_format, name in _find_report_paths(command, arguments).items():
        if is_report(path := Path(name), report_format):
            delete_file(path)


def _find_report_paths(command: click.Command | None, arguments: Sequence[str]) -> dict[str, str]:
    if command:
        context = click.Context(command, parent=click.get_current_context(), **command.context_settings)
        with contextlib.suppress(click.UsageError):
            values, _, options = command.make_parser(context).parse_args(list(arguments))
            if command.get_help_option(context) in options:
                return {}
            return {name: values[name] for name in _REPORT_FORMATS if isinstance(values.get(name), str)}
    # The command line is malformed, so only `--` shows where its options end.
    paths = {}
    for argument, next_argument in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument == "--":
            break
        flag, separator, value = argument.partition("=")
        if flag.startswith("--") and flag[2:] in _REPORT_FORMATS:
            paths[flag[2:]] = value if separator else next_argument
    return paths
