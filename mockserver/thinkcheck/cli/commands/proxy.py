"""`thinkcheck proxy`."""

import re
import sys
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Any

import click

from thinkcheck.cli import options
from thinkcheck.cli.commands.fuzz import large_integers_option, max_examples_option
from thinkcheck.cli.context import get_command_context

if TYPE_CHECKING:
    from thinkcheck.strategies.checks.proxy.case import ApiFormat

_HEADER_LINE = re.compile(r"([\w!#$%&'*+.^`|~-]+):\s*([ -~]*)", re.ASCII)


def _parse_headers(context: click.Context, option: click.Parameter, lines: tuple[str, ...]) -> dict[str, str]:
    matches = [_HEADER_LINE.fullmatch(line) for line in lines]
    if not all(matches):
        raise click.BadParameter("expected 'Name: value', in ASCII")
    return {match[1]: match[2] for match in matches if match}


@click.command()
@click.argument("url")
@click.option("--port", type=click.IntRange(1, 65535), required=True, help="The proxy's upstream port.")
@click.option(
    "--front",
    "api_format",
    type=click.Choice(["anthropic", "openai", "responses"]),
    help="The API format of the proxy: Messages, or OpenAI's chat completions or Responses.  [default: anthropic]",
)
@click.option("--stream/--no-stream", default=None, help="Send only streamed requests, or none.  [default: both]")
@click.option("--model", default="claude-opus-5-5", show_default=True, help="The proxy's name for the model.")
@click.option("--api-key", envvar="THINKCHECK_PROXY_KEY", show_envvar=True, metavar="KEY", help="The proxy's API key.")
@click.option(
    "--header", "headers", multiple=True, callback=_parse_headers, metavar="'NAME: VALUE'", help="An extra header."
)
@click.option(
    "--wait",
    "startup_timeout",
    type=click.FloatRange(min=0),
    default=30,
    show_default=True,
    metavar="SECONDS",
    help="The timeout for the proxy to start.",
)
@click.option("--without", multiple=True, metavar="FEATURE", help="Exclude a feature that the proxy does not support.")
@large_integers_option
@max_examples_option
@click.option("--seed", type=int, help="Generate the same examples every time.")
@click.option(
    "--save",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    default="thinkcheck-failures",
    show_default=True,
    help="The output directory for the case files of failures.",
)
@click.option(
    "--case",
    "case_paths",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="Run only this case file, or those in this directory.",
)
@options.report_options
@options.baseline_options
def proxy(
    url: str,
    port: int,
    api_format: ApiFormat | None,
    without: tuple[str, ...],
    large_integers: bool,
    max_examples: int | None,
    seed: int | None,
    save: Path,
    case_paths: tuple[Path, ...],
    allow: tuple[str, ...],
    **check_options: Any,
) -> None:
    """Check the proxy at URL, acting as both its client and its upstream."""
    from thinkcheck.cli.commands.proxy_runner import ProxyRunner
    from thinkcheck.cli.commands.serving import run_server
    from thinkcheck.cli.output import proxy_results, results, summary
    from thinkcheck.cli.output.baselines import apply_proxy_baseline
    from thinkcheck.strategies.checks.proxy.case_files import load_cases
    from thinkcheck.strategies.checks.proxy.connection import parse_proxy_url
    from thinkcheck.strategies.checks.proxy.upstream import UpstreamServer
    from thinkcheck.strategies.checks.runner import SearchOptions
    from thinkcheck.strategies.features import select_features

    try:
        features = select_features(None, without, large_integers=large_integers)
        parse_proxy_url(url)
        saved_cases = load_cases(case_paths, api_format)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    mock = UpstreamServer(port=port, allow=allow, models=get_command_context().configuration.settings.get("models", {}))
    runner = ProxyRunner(url, mock, features, SearchOptions(None, max_examples, seed), check_options)
    with run_server(mock):
        summary.print_line(f"thinkcheck is listening on {mock.url} as the proxy's upstream")
        rows = (
            runner.rerun_cases(saved_cases) if saved_cases else runner.search_failures(api_format or "anthropic", save)
        )
    rows = [apply_proxy_baseline(row, row.name if saved_cases else api_format or "anthropic") for row in rows]
    for result in rows:
        summary.print_row(result, max(len(row.name) for row in rows))
    failing_causes = {finding.cause for row in rows for finding in row.report.findings}
    for failure in runner.failures:
        if failure.error.findings[0].cause in failing_causes:
            proxy_results.print_failure(failure)
    summary.print_details([row for row in rows if not row.report.findings])
    summary.print_verdict(rows)
    cases = {
        "cases": {failure.name: indent(failure.error.regression_test, "    ") for failure in runner.failures},
        "case_files": {failure.name: str(failure.path) for failure in runner.failures},
    }
    sys.exit(results.write_reports(rows, results.build_json_report(rows, "results") | cases))
