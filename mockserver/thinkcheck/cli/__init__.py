"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import gc
from typing import Any

import click

from thinkcheck.cli.commands.conformance import conformance
from thinkcheck.cli.commands.diff import diff
from thinkcheck.cli.commands.explain import explain
from thinkcheck.cli.commands.fuzz import fuzz
from thinkcheck.cli.commands.proxy import proxy
from thinkcheck.cli.commands.recordings import audit, convert, record, replay
from thinkcheck.cli.commands.run import run, scenarios
from thinkcheck.cli.commands.serve import serve
from thinkcheck.cli.report_files import delete_stale_reports


class _CommandGroup(click.Group):
    def resolve_command(
        self, context: click.Context, arguments: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        # Shell completion parses resiliently, and must change nothing.
        if not context.resilient_parsing:
            delete_stale_reports(self.get_command(context, arguments[0]), arguments[1:])
        return super().resolve_command(context, arguments)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except KeyboardInterrupt:
            # click would exit with 1, which means findings.
            raise SystemExit(130) from None


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="thinkcheck")
def main() -> None:
    """Check offline that your code keeps Claude's thinking blocks intact.

    \b
    Exit status:
      0  intact
      1  findings
      2  bad usage or unreadable input
      3  inconclusive, or the command failed with no finding
    130  interrupted by a signal
    """
    # At the default thresholds, the garbage collector repeatedly scans long-lived modules and ledger records.
    gc.set_threshold(20_000, 20, 20)


for command in (run, scenarios, serve, fuzz, proxy, record, replay, audit, diff, convert, conformance, explain):
    main.add_command(command)
