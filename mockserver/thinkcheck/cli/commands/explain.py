"""`thinkcheck explain`."""

import click

from thinkcheck.cli.context import InputError


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
def explain(names: tuple[str, ...]) -> None:
    """Print a cause, note, kind, scenario, rule or recipe from the manual, offline.

    A cause is printed with its fix, its rule, the rule's sources and its recipe. Without NAME, this lists
    every name.
    """
    from thinkcheck.cli.output.summary import print_line
    from thinkcheck.common.text import escape_text
    from thinkcheck.manual.topics import Manual

    manual = Manual()
    try:
        print_line(manual.format_topics(names) if names else manual.format_index())
    except ValueError as error:
        raise InputError(escape_text(str(error))) from None
