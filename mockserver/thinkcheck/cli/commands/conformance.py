"""`thinkcheck conformance`."""

import sys
from pathlib import Path

import click

from thinkcheck.cli import options


@click.command()
@click.option("--upstream", required=True, metavar="URL", help="Probe this base URL, and pass the key only to it.")
@click.option("--model", default="claude-opus-5-5", show_default=True, metavar="ID", help="A model with the check.")
@click.option("--other-model", default="claude-opus-5", show_default=True, metavar="ID", help="The model to switch to.")
@click.option("--rule", "rules", multiple=True, metavar="ID", help="Probe only this rule, such as B23.")
@click.option("--dry-run", is_flag=True, help="List the probes and the number of billable requests. Send nothing.")
@click.option("--cassette", type=click.Path(path_type=Path), metavar="FILE", help="Save the exchanges in a new file.")
@options.redaction_options
def conformance(
    upstream: str, model: str, other_model: str, rules: tuple[str, ...], dry_run: bool, cassette: Path | None
) -> None:
    """Send the same probes to the upstream and to the mock, and list the rules on which they differ.

    The key is read from ANTHROPIC_API_KEY or ANTHROPIC_AUTH_TOKEN. Some requests are billable, and their
    number is printed before any is sent. The exit status is 0 for no difference, 1 for a difference, and 3
    if the upstream did not answer.
    """
    from thinkcheck.cli.commands.conformance_session import run_session

    sys.exit(run_session(upstream, model, other_model, rules, dry_run, cassette))
