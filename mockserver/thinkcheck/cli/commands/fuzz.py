"""`thinkcheck fuzz`."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

import click

from thinkcheck.cli import options
from thinkcheck.cli.context import get_command_context

max_examples_option = click.option(
    "--max-examples", type=click.IntRange(min=1), metavar="N", help="The number of examples. [default: 100]"
)
large_integers_option = click.option(
    "--large-integers", is_flag=True, help="Also pass integers above 2^53, which JavaScript rounds."
)


@click.command(context_settings=options.TAKES_COMMAND)
@max_examples_option
@click.option(
    "--max-time",
    type=click.FloatRange(min=0, min_open=True),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="The time limit for the search, and again for shrinking.",
)
@large_integers_option
@click.option(
    "--save",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    default="thinkcheck-failures",
    show_default=True,
    help="The output directory for the scenario files of failures.",
)
@click.option(
    "--faults/--no-faults", default=None, help="Inject a fault into every generated scenario, or into no scenario."
)
@click.option("--without", multiple=True, metavar="NAME", help="Omit this condition or fault, such as `clock`.")
@options.mock_options
@options.report_options
@options.baseline_options
@options.command_options
def fuzz(
    max_examples: int | None,
    max_time: float,
    large_integers: bool,
    faults: bool | None,
    without: tuple[str, ...],
    save: Path,
    timeout: float,
    jobs: int,
    stdin: Path | None,
    command: tuple[str, ...],
    **mock_options: Any,
) -> None:
    """Run COMMAND against generated scenarios, and shrink those that fail.

    COMMAND is as for `thinkcheck run`. With --seed, the same scenarios are generated every time.
    """
    from thinkcheck.cli.output import results, summary
    from thinkcheck.cli.output.baselines import apply_baseline
    from thinkcheck.cli.output.fuzz_results import FuzzStatistics, filter_by_cause, save_scenario
    from thinkcheck.cli.rerun import format_rerun_command
    from thinkcheck.cli.scenario_runner import ScenarioRunner
    from thinkcheck.strategies.checks.agent import AgentFuzzer
    from thinkcheck.strategies.checks.runner import SearchOptions
    from thinkcheck.strategies.generators.scenarios import select_conditions

    settings = get_command_context().build_settings(**mock_options)
    faults = get_command_context().configuration.faults if faults is None else faults
    try:
        conditions = select_conditions(faults, without)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="'--without'") from None
    search_options = SearchOptions(None, max_examples, settings.get("seed"))
    statistics, database_key = (
        FuzzStatistics(search_options.settings.max_examples + len(conditions)),
        os.fsencode(shlex.join(command)),
    )
    with ScenarioRunner(command, timeout, stdin, jobs, settings) as runner:
        fuzzer = AgentFuzzer(
            lambda scenarios: map(apply_baseline, runner.run_scenarios(scenarios)),
            statistics.add_result,
            search_options,
            database_key,
            jobs,
            max_time,
        )
        fuzzer.search_failures(
            stop_at_first=False, large_integers=large_integers, conditions=conditions, always_faults=bool(faults)
        )
        get_command_context().has_search_timed_out = fuzzer.has_timed_out
        summary.print_line(statistics.format_summary())
        if fuzzer.failures:
            summary.print_progress(f"Shrinking {', '.join(fuzzer.failures)}")
            fuzzer.shrink_failures()
    paths = {cause: str(save_scenario(save, cause, scenario)) for cause, (scenario, _) in fuzzer.failures.items()}
    failures = [
        filter_by_cause(result, cause)._replace(rerun=format_rerun_command(paths[cause], command, settings))
        for cause, (_, result) in fuzzer.failures.items()
    ]
    rows = list(failures)
    if statistics.failure_count < statistics.run_count or not failures:
        rows.append(statistics.build_passed_result(fuzzer.inconclusive_reason, fuzzer.get_gaps()))
    for result in rows:
        summary.print_row(result, max(len(row.name) for row in rows))
    summary.print_details(rows)
    for result in failures:
        if not result.report.findings:
            summary.print_line(f"  Rerun: {result.rerun}")
    summary.print_verdict(rows)
    totals = results.build_json_report(rows, "results")
    sys.exit(results.write_reports(rows, totals | {"examples": statistics.run_count, "scenario_files": paths}))
