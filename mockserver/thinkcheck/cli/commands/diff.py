"""`thinkcheck diff`."""

import sys
from pathlib import Path

import click

from thinkcheck.cli import options


@click.command()
@options.json_option
@click.argument("before", type=click.Path(path_type=Path))
@click.argument("after", type=click.Path(path_type=Path))
def diff(before: Path, after: Path) -> None:
    """Compare two request bodies as the prefix check would.

    BEFORE is the last request that succeeded, and AFTER the one that failed, each a JSON file in the format
    of any platform. The exit status is 0 if AFTER only extends BEFORE, and 1 if not.
    """
    from thinkcheck.cli.output.diff_results import run_diff

    sys.exit(run_diff(before, after))
