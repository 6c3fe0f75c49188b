"""The `Rerun:` line: one line of shell that passes the same arguments, with no credential or control character."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from thinkcheck.cli.context import get_command_context
from thinkcheck.common.secrets import DISPLAY_PLACEHOLDER, is_dummy_value, is_secret_parameter, redact_text
from thinkcheck.common.text import escape_text
from thinkcheck.mockserver.environment import DUMMY_KEY

# An option or an environment variable with a literal value, as an argument or inside a shell script.
_ASSIGNMENT = re.compile(r"""(?<![^\s"'])(?=(--[\w-]+[=\s]|[A-Z][A-Z0-9_]*=)["']?([^\s"'$`;-][^\s"'`;]*))""")
# In a URL these names denote a credential. On a command line they seldom do.
_AMBIGUOUS_NAMES = ("key", "auth", "sig", "signature")
_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t", "\\": r"\\", "'": r"\'", "!": r"\041"}


def format_rerun_command(scenario: str | None, command: Sequence[str], settings: Mapping[str, Any]) -> str:
    """Return the `thinkcheck run` command that runs `scenario` with the current options."""
    stored_arguments, options = get_command_context().rerun_arguments, click.get_current_context().command.params
    option_arguments = [argument for option in options for argument in stored_arguments.get(option, ())]
    scenario_arguments = ["--scenario", scenario] if scenario else []
    return format_command([get_program(), "run", *scenario_arguments, *option_arguments, "--", *command], settings)


def format_command(arguments: Sequence[str], settings: Mapping[str, Any]) -> str:
    """Return `arguments` as a line of shell.

    A credential becomes a reference to an environment variable that has its value, or else to THINKCHECK_SECRET_N.
    """
    secrets = _find_secrets(arguments, settings)
    if not secrets:
        return " ".join(map(_quote_argument, arguments))
    variables = {value: name for name, value in os.environ.items() if re.fullmatch(r"(?a)[A-Z_]\w*", name)}
    references = {
        secret: f'"${{{variables.get(secret, f"THINKCHECK_SECRET_{number}")}:?}}"'
        for number, secret in enumerate(secrets, 1)
    }
    pattern = re.compile(f"({'|'.join(map(re.escape, sorted(secrets, key=len, reverse=True)))})")
    return " ".join(
        "".join(references.get(part) or _quote_argument(part) for part in pattern.split(argument) if part) or "''"
        for argument in arguments
    )


def get_program() -> str:
    """Return the path by which this executable was started, if the name `thinkcheck` would find another or none."""
    program, path_program = Path(sys.argv[0]), shutil.which("thinkcheck")
    if program.stem != "thinkcheck" or (path_program and Path(path_program).resolve() == program.resolve()):
        return "thinkcheck"
    return sys.argv[0]


def _find_secrets(arguments: Sequence[str], settings: Mapping[str, Any]) -> list[str]:
    api_keys = settings.get("api_keys") or ()
    values = [*([api_keys] if isinstance(api_keys, str) else api_keys), *settings.get("accounts", ())]
    values += [value for name, value in _ASSIGNMENT.findall(" ".join(arguments)) if _is_secret_name(name)]
    secrets = [value for value in values if not is_dummy_value(value)]
    for rule in settings.get("redact", ()):
        if isinstance(rule, re.Pattern):
            secrets += [match[0] for argument in arguments for match in rule.finditer(argument) if match[0]]
        else:
            secrets += [rule] if isinstance(rule, str) else rule.values()
    for argument in arguments:
        public_parts = redact_text(argument).split(DISPLAY_PLACEHOLDER)
        if match := re.fullmatch("(.+)".join(map(re.escape, public_parts)), argument, re.DOTALL):
            secrets += match.groups()
    return [
        secret
        for secret in dict.fromkeys(secrets)
        if secret not in (DUMMY_KEY, DISPLAY_PLACEHOLDER) and any(secret in argument for argument in arguments)
    ]


def _is_secret_name(name: str) -> bool:
    suffix = "_".join(re.findall(r"[a-z0-9]+", name.lower())[-2:])
    return suffix not in _AMBIGUOUS_NAMES and is_secret_parameter(suffix, "")


def _quote_argument(text: str) -> str:
    """Quote `text` for a POSIX shell. `$'...'` is the only syntax that represents any byte without printing it."""
    if all(map(_is_displayable, text)):
        return shlex.quote(text)
    return f"$'{''.join(map(_escape_character, text))}'"


def _escape_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    return character if _is_displayable(character) else "".join(f"\\{byte:03o}" for byte in os.fsencode(character))


def _is_displayable(character: str) -> bool:
    return escape_text(character) == character and bool(character.encode(sys.stdout.encoding or "utf-8", "ignore"))
