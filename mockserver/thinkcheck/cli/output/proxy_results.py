"""Save and print the failing cases of `thinkcheck proxy`."""

import hashlib
import shlex
from pathlib import Path
from typing import NamedTuple

import click

from thinkcheck.cli.context import get_command_context
from thinkcheck.cli.output import results, summary
from thinkcheck.cli.rerun import format_command, get_program
from thinkcheck.common.text import escape_text, format_value
from thinkcheck.strategies import CheckFailed, Mutation, ProxyCase
from thinkcheck.strategies.checks.proxy.case_files import FILE_PREFIX, SavedCase, dump_case
from thinkcheck.strategies.checks.proxy.check import hide_header_value
from thinkcheck.strategies.checks.regression import EnvironmentVariable
from thinkcheck.strategies.conversation import get_blocks
from thinkcheck.wire.codec import JSON

# The options that a `Rerun:` line repeats with their values, by parameter name.
_RERUN_FLAGS = {"port": "--port", "model": "--model"}


class CaseFailure(NamedTuple):
    # The cause, with a suffix if an earlier failure has the same one.
    name: str
    error: CheckFailed
    case: ProxyCase
    path: Path


def save_case(directory: Path, cause: str, saved: SavedCase) -> Path:
    """Write `saved`, and return its path. The name contains a hash, so that no earlier failure is overwritten."""
    data = dump_case(saved)
    path = directory / f"{FILE_PREFIX}{cause}-{hashlib.sha256(data).hexdigest()[:8]}.json"
    results.write_file(path, data)
    return path


def print_failure(failure: CaseFailure) -> None:
    lines = [str(failure.error.findings[0]), "Case:", *(f"  {line}" for line in _outline_case(failure.case))]
    if flags := " ".join(f"--without {feature}" for feature in failure.error.optional_features):
        lines.append(failure.error.format_exclusion_hint(flags))
    summary.print_line("\n" + "\n  ".join([*lines, f"Rerun: {format_rerun_command(failure.path)}"]))


def _outline_case(case: ProxyCase) -> list[str]:
    """Return one line for each message of `case`, and for each of its other parts."""
    conversation = case.conversation
    rows = [(name, format_value(value)) for name, value in conversation.fields.items()]
    rows += [("betas", escape_text(", ".join(conversation.betas)))] if conversation.betas else []
    rows += [("behavior", case.behavior)] if case.behavior else []
    rows += [("thread", "each turn continues one")] if case.thread else []
    for message in conversation.messages:
        rows.append((message["role"], "  ".join(map(_outline_block, get_blocks(message["content"])))))
    if isinstance(mutation := case.subject, Mutation):
        behavior = f", with {mutation.behavior}" if mutation.behavior else ""
        rows.append(("then", escape_text(f"the same request after {mutation.name} at {mutation.place}{behavior}")))
    width = max(len(name) for name, _ in rows)
    return [f"{escape_text(name):<{width}}  {text}" for name, text in rows]


def _outline_block(block: JSON) -> str:
    values = [format_value(block[key], 40) for key in ("text", "thinking", "input") if key in block]
    return " ".join([escape_text(block["type"]), *values[:1]])


def format_rerun_command(path: Path) -> str:
    """Return the command that runs the case file at `path`. It reads credentials from environment variables."""
    context = click.get_current_context()
    values = context.params
    given_names = [name for name in values if context.get_parameter_source(name) is click.ParameterSource.COMMANDLINE]
    # The check ignores a query, which may contain a key.
    arguments = [get_program(), "proxy", values["url"].partition("?")[0], "--case", str(path)]
    arguments += [
        item for name, flag in _RERUN_FLAGS.items() if name in given_names for item in (flag, str(values[name]))
    ]
    arguments += ["--stream"] if values["stream"] else []
    arguments += [argument for stored in get_command_context().rerun_arguments.values() for argument in stored]
    words = [format_command(arguments, {})]
    words += ["--api-key", '"${THINKCHECK_PROXY_KEY:?}"'] if "api_key" in given_names else []
    for name, value in values["headers"].items():
        variable = hide_header_value(name, value)
        word = f'"${{{variable.name}:?}}"' if isinstance(variable, EnvironmentVariable) else shlex.quote(value)
        words += ["--header", shlex.quote(f"{name}: ") + word]
    return " ".join(words)
