"""`thinkcheck run` and `scenarios`."""

import sys
from pathlib import Path
from typing import Any

import click

from thinkcheck.cli import options
from thinkcheck.cli.context import InputError, get_command_context


@click.command(context_settings=options.TAKES_COMMAND)
@click.option("--scenario", "scenario_names", multiple=True, metavar="NAME", help="Run this instead of the defaults.")
@options.faults_option
@options.define_rerun_option(
    "--prompts",
    type=click.IntRange(min=1),
    metavar="N",
    help="Start COMMAND N times per scenario, with THINKCHECK_PROMPT and one THINKCHECK_STATE_DIRECTORY.",
)
@options.define_rerun_option("--port", type=click.IntRange(1, 65535), help="Listen on this port, not on a free one.")
@options.define_rerun_option("--script-file", metavar="FILE", help="Scripted replies, which precede the scenario's.")
@options.history_option
@options.mock_options
@options.report_options
@options.baseline_options
@options.command_options
def run(
    scenario_names: tuple[str, ...],
    faults: bool | None,
    prompts: int | None,
    timeout: float,
    jobs: int,
    stdin: Path | None,
    command: tuple[str, ...],
    **mock_options: Any,
) -> None:
    """Run COMMAND against the mock in each scenario, and print the results.

    COMMAND gets the mock's URL in ANTHROPIC_BASE_URL, and a dummy key. It should send
    THINKCHECK_PROMPT_COUNT prompts, or at least three, in one conversation, and exit.
    """
    from thinkcheck.cli.output import summary
    from thinkcheck.cli.output.baselines import apply_baseline
    from thinkcheck.cli.output.results import Result, build_json_report, write_reports
    from thinkcheck.cli.rerun import format_rerun_command
    from thinkcheck.cli.scenario_runner import ScenarioRunner
    from thinkcheck.cli.scheduler import Scheduler
    from thinkcheck.mockserver import MockServer
    from thinkcheck.replies.scenarios import find_scenario

    context = get_command_context()
    settings = context.build_settings(**mock_options)
    if settings.get("port") and jobs > 1:
        raise click.UsageError("--port and --jobs are mutually exclusive, since each run has its own mock.")
    names = context.configuration.select_scenarios(scenario_names, faults)
    try:
        selected_scenarios = {name: find_scenario(name) for name in names}
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="'--scenario'") from None
    try:
        MockServer(**settings)
    except ValueError as error:
        raise InputError(str(error)) from None
    results: list[Result] = []
    is_release_check = bool(mock_options["history"]) and not (scenario_names or faults)
    context.runs_default_scenarios = not (scenario_names or is_release_check)
    with ScenarioRunner(command, timeout, stdin, jobs, settings, prompts) as runner:
        scheduler = Scheduler(runner.run_scenarios, selected_scenarios, summary.print_progress)
        names = ["history"] if is_release_check else names
        for result in [runner.run_history()] if is_release_check else scheduler.iter_results():
            result = apply_baseline(result, result.name)
            rerun = format_rerun_command(None if is_release_check else result.name, command, settings)
            results.append(result._replace(rerun=rerun))
            summary.print_row(result, max(map(len, names)))
    if len(results) < len(names):
        summary.print_line("The command never reached the mock, so the other scenarios were not run.")
    summary.print_details(results)
    summary.print_verdict(results)
    sys.exit(write_reports(results, build_json_report(results, "scenarios")))


@click.command()
def scenarios() -> None:
    """List the scenarios."""
    from thinkcheck.mockserver import DEFAULT_SCENARIOS, SCENARIOS

    width = max(map(len, SCENARIOS))
    for name, scenario in SCENARIOS.items():
        click.echo(f"{name:<{width}}  {scenario.summary}{'' if name in DEFAULT_SCENARIOS else ' (opt-in)'}")
