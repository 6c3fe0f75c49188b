"""Summarize a client's runs, and compare them with the expected results."""

import tomllib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from clients import RELEASE_PAIRS, Agent, Client, ReleasePair
from environments import COMPAT_DIRECTORY
from runner import Run

#: For each client and cause, the code in the client that causes it.
Origins = Mapping[str, Mapping[str, str]]
_STATUSES_BY_SEVERITY = ("broken", "failed", "inconclusive", "intact", "skipped")


class ScenarioResult(NamedTuple):
    status: str
    causes: tuple[str, ...]


def read_origins() -> Origins:
    return tomllib.loads((COMPAT_DIRECTORY / "origins.toml").read_text(encoding="utf-8"))


def _get_scenario_reports(run: Run) -> list[dict[str, Any]]:
    return run["report"]["scenarios" if run["command"] == "run" else "results"]


def summarize_scenarios(runs: list[Run]) -> dict[str, ScenarioResult]:
    """Return the worst status and all causes of each scenario in `runs`. `fuzz` and `proxy` count as one each."""
    reports_by_scenario: dict[str, list[dict[str, Any]]] = {}
    for run in runs:
        for report in _get_scenario_reports(run):
            name = report["name"] if run["command"] == "run" else run["command"]
            reports_by_scenario.setdefault(name, []).append(report)
    return {
        name: ScenarioResult(
            min((report["status"] for report in reports), key=_STATUSES_BY_SEVERITY.index),
            tuple(dict.fromkeys(finding["cause"] for report in reports for finding in report["findings"])),
        )
        for name, reports in reports_by_scenario.items()
    }


def get_worst_status(runs: list[Run]) -> str:
    return min((result.status for result in summarize_scenarios(runs).values()), key=_STATUSES_BY_SEVERITY.index)


def group_findings(runs: list[Run]) -> dict[str, list[dict[str, Any]]]:
    """Return the findings of `runs` by cause."""
    by_cause: dict[str, list[dict[str, Any]]] = {}
    for run in runs:
        for finding in run["report"]["findings"]:
            by_cause.setdefault(finding["cause"], []).append(finding)
    return by_cause


def get_unverified_scenarios(runs: list[Run]) -> dict[str, str]:
    """Return a description of each scenario that crashed or was inconclusive, by name."""
    descriptions = {"failed": "crashes", "inconclusive": "is inconclusive"}
    return {
        name: descriptions[result.status]
        for name, result in summarize_scenarios(runs).items()
        if result.status in descriptions
    }


def is_fix_detected(pair: ReleasePair, results: Mapping[str, list[Run]]) -> bool:
    """Return whether `pair.cause` is reported before the fix and not after it."""
    before, after = results[pair.before.name], results[pair.after.name]
    # A run that checked nothing does not prove that the cause is fixed.
    has_verdicts = all(result.status in ("intact", "broken") for result in summarize_scenarios(after).values())
    return pair.cause in group_findings(before) and pair.cause not in group_findings(after) and has_verdicts


def _check_client(client: Client, runs: list[Run], origins: Mapping[str, str]) -> Iterator[str]:
    """Yield a message for each difference between `runs` and `origins`, and for each reference agent failure."""
    findings = group_findings(runs)
    yield from (f"`{cause}` has no entry in origins.toml" for cause in findings if cause not in origins)
    unverified = get_unverified_scenarios(runs)
    yield from (f"`{key}` is in origins.toml, but was not found" for key in origins if key not in findings | unverified)
    yield from (
        f"{name} {description}, and has no entry in origins.toml"
        for name, description in unverified.items()
        if name not in origins
    )
    if isinstance(client, Agent) and client.is_reference:
        for name, result in summarize_scenarios(runs).items():
            if result.status not in ("intact", "skipped") and name != "fuzz":
                yield f"{name} must be intact"


def _check_release_pair(pair: ReleasePair, results: Mapping[str, list[Run]], origins: Origins) -> Iterator[str]:
    """Yield a message if the fix is not detected, or if a crash listed in `origins` does not occur."""
    if "crash" not in origins.get(pair.name, {}):
        if not is_fix_detected(pair, results):
            yield f"`{pair.cause}` must be found before the fix, and not after it"
    elif [get_worst_status(results[client.name]) for client in (pair.before, pair.after)] != ["failed", "intact"]:
        yield "the agent must crash before the fix, and be intact after it"


def find_unexpected_results(clients: list[Client], results: Mapping[str, list[Run]], origins: Origins) -> Iterator[str]:
    """Yield a message for each result of `clients` that fails the suite."""
    paired_names = {client.name for pair in RELEASE_PAIRS for client in (pair.before, pair.after)}
    for client in clients:
        if client.name not in paired_names:
            for problem in _check_client(client, results[client.name], origins.get(client.name, {})):
                yield f"{client.name}: {problem}."
    for pair in RELEASE_PAIRS:
        if pair.before in clients:
            yield from (f"{pair.name}: {problem}." for problem in _check_release_pair(pair, results, origins))
