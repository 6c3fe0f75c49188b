"""The command line of the compatibility suite."""

import sys

import click
from clients import AGENTS, PROXIES, RELEASE_PAIRS, Client
from environments import CACHE_DIRECTORY, COMPAT_DIRECTORY, SetupError
from page import render_page
from results import find_unexpected_results, get_worst_status, group_findings, read_origins
from runner import load_saved_runs, run_client

PAGE_PATH = COMPAT_DIRECTORY.parent / "docs" / "clients.md"
CLIENTS_BY_NAME: dict[str, tuple[Client, ...]] = {
    **{client.name: (client,) for client in (*AGENTS, *PROXIES)},
    **{pair.name: (pair.before, pair.after) for pair in RELEASE_PAIRS},
}


@click.command(epilog=f"NAME is one of: {', '.join(CLIENTS_BY_NAME)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(CLIENTS_BY_NAME)), metavar="[NAME]...")
@click.option("--resume", is_flag=True, help="Run only the clients that have no saved results.")
@click.option("--cold", is_flag=True, help="Start a new interpreter per scenario, instead of forking after imports.")
@click.option("--relock", is_flag=True, help="Resolve the pins in clients.py again, and rewrite the lock files.")
def run_suite(names: tuple[str, ...], resume: bool, cold: bool, relock: bool) -> None:
    """Run released clients against the mock, each in a pinned environment, and write docs/clients.md.

    The exit status is 1 if a result is not the expected one, and 2 if a client could not be run.
    """
    clients = [client for name in dict.fromkeys(names or CLIENTS_BY_NAME) for client in CLIENTS_BY_NAME[name]]
    results = {}
    try:
        for environment in {client.environment for client in clients} if relock else ():
            environment.write_lock()
        for client in clients:
            click.echo(f"{client.name:22}{client.environment.name:36}", nl=False)
            runs = results[client.name] = (resume and load_saved_runs(client)) or run_client(client, cold)
            click.echo(", ".join(group_findings(runs)) or get_worst_status(runs))
    except SetupError as error:
        click.echo(f"\n{error}", err=True)
        sys.exit(2)
    click.echo(f"\nThe full reports are in {CACHE_DIRECTORY / 'results'}.")
    origins = read_origins()
    saved_results = {client.name: load_saved_runs(client) for group in CLIENTS_BY_NAME.values() for client in group}
    if all(saved_results.values()):
        PAGE_PATH.write_text(render_page(saved_results, origins), encoding="utf-8")
        click.echo(f"Wrote {PAGE_PATH}.")
    else:
        click.echo(f"{PAGE_PATH.name} is written once every client has results. --resume runs the others.")
    problems = list(find_unexpected_results(clients, results, origins))
    for problem in problems:
        click.echo(problem, err=True)
    sys.exit(bool(problems))


if __name__ == "__main__":
    run_suite()
