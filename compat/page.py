"""Write docs/clients.md from the results of the compatibility suite."""

from collections.abc import Iterable, Mapping, Sequence
from string import Template

from clients import AGENTS, PROXIES, RELEASE_PAIRS, Agent, Client, ReleasePair
from environments import COMPAT_DIRECTORY
from results import (
    Origins,
    get_unverified_scenarios,
    get_worst_status,
    group_findings,
    is_fix_detected,
    summarize_scenarios,
)
from runner import MAX_EXAMPLES, SEED, Run

Results = Mapping[str, list[Run]]


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _format_link(title: str, file: str) -> str:
    return f"[{title}](../compat/agents/{file})"


def _format_overview_row(client: Client, runs: list[Run]) -> list[str]:
    links = _format_link(client.title, client.file)
    if isinstance(client, Agent) and client.features_file:
        links += f", {_format_link('with more features', client.features_file)}"
    statuses = [
        result.status
        for name, result in summarize_scenarios(runs).items()
        if name != "fuzz" and result.status != "skipped"
    ]
    verdict = get_worst_status(runs)
    if isinstance(client, Agent):
        verdict += f" in {statuses.count(verdict)} of {len(statuses)} scenarios"
    return [links, f"`{client.name}`", f"{client.environment.package} {client.environment.version}", verdict]


def _format_scenarios(names: Sequence[str], all_names: Iterable[str]) -> str:
    """List `names`, or the other scenarios if that list is shorter."""
    other_names = [name for name in all_names if name not in names]
    if len(names) <= len(other_names):
        return ", ".join(f"`{name}`" for name in names)
    return "all scenarios" + (f" except {_format_scenarios(other_names, names)}" if other_names else "")


def _format_details(client: Client, runs: list[Run], origins: Mapping[str, str]) -> str:
    """Return the client's causes and its scenarios without a verdict, or "" if every scenario is intact."""
    scenarios = summarize_scenarios(runs) if isinstance(client, Agent) else {}
    lines = []
    for cause, cause_findings in group_findings(runs).items():
        labels = [" or ".join(sorted({finding[key] for finding in cause_findings})) for key in ("kind", "basis")]
        if names := [name for name, result in scenarios.items() if cause in result.causes]:
            labels.append(f"in {_format_scenarios(names, scenarios)}")
        lines.append(f"- `{cause}` ({'; '.join(labels)}). {origins.get(cause, 'Not traced yet.')}")
    for name, description in get_unverified_scenarios(runs).items():
        lines.append(f"- `{name}` {description}. {origins.get(name, 'Not traced yet.')}")
    if skipped := [name for name, result in scenarios.items() if result.status == "skipped"]:
        lines.append(f"- Skipped: {_format_scenarios(skipped, scenarios)}.")
    return "\n".join([f"### {client.title}\n", *lines]) if lines else ""


def _list_fuzzed_clients(results: Results) -> str:
    statuses = ((agent.title, summarize_scenarios(results[agent.name]).get("fuzz")) for agent in AGENTS)
    return ", ".join(f"{title} ({result.status})" for title, result in statuses if result)


def _format_fix_row(pair: ReleasePair, results: Results, origins: Mapping[str, str]) -> list[str]:
    def format_result(client: Client) -> str:
        runs = results[client.name]
        labels = {"broken": "found" if pair.cause in group_findings(runs) else "only other causes", "failed": "crash"}
        return f"{client.environment.version}: {labels.get(get_worst_status(runs), get_worst_status(runs))}"

    return [
        f"{_format_link(pair.before.environment.package, pair.before.file)} (`{pair.name}`)",
        f"`{pair.cause}` ({pair.defect_id})",
        format_result(pair.before),
        format_result(pair.after),
        f"{'Yes' if is_fix_detected(pair, results) else '**No**'}. {' '.join(origins.values())}",
    ]


def render_page(results: Results, origins: Origins) -> str:
    """Return the text of docs/clients.md."""
    clients = (*AGENTS, *PROXIES)
    overview = (_format_overview_row(client, results[client.name]) for client in clients)
    causes = (_format_details(client, results[client.name], origins.get(client.name, {})) for client in clients)
    fixes = (_format_fix_row(pair, results, origins.get(pair.name, {})) for pair in RELEASE_PAIRS)
    return Template((COMPAT_DIRECTORY / "page.md").read_text(encoding="utf-8")).substitute(
        overview=_format_table(["Client", "Name", "Version", "Verdict"], overview),
        fuzzed=_list_fuzzed_clients(results),
        causes="\n\n".join(filter(None, causes)),
        fixes=_format_table(["Client", "Cause", "Before", "After", "Fix detected?"], fixes),
        seed=SEED,
        examples=MAX_EXAMPLES,
    )
