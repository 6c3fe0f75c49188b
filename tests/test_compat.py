"""The compatibility suite's logic and files. The clients themselves run only under `python compat/suite.py`."""

import importlib
import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

COMPAT_DIRECTORY = Path(__file__).parents[1] / "compat"
sys.path.append(str(COMPAT_DIRECTORY))
clients, suite_results, page = map(importlib.import_module, ("clients", "results", "page"))
sys.path.remove(str(COMPAT_DIRECTORY))

LISTED_CLIENTS = (*clients.AGENTS, *clients.PROXIES)
PAIRED_CLIENTS = [client for pair in clients.RELEASE_PAIRS for client in (pair.before, pair.after)]
REFERENCE_AGENT, ORDINARY_AGENT, PAIR = clients.AGENTS[0], clients.AGENTS[-1], clients.RELEASE_PAIRS[0]


def create_run(status, *causes):
    findings = [{"kind": "lost", "cause": cause, "basis": "documented"} for cause in causes]
    scenario = {"name": "plain", "status": status, "findings": findings}
    return {"command": "run", "report": {"findings": findings, "scenarios": [scenario]}}


@pytest.mark.parametrize(
    "environment",
    sorted({client.environment for client in (*LISTED_CLIENTS, *PAIRED_CLIENTS)}),
    ids=lambda environment: environment.name,
)
def test_lock_file_contains_pins_and_no_registry_url(environment):
    text = environment.lock_file.read_text("utf-8")
    if environment.is_node:
        packages = json.loads(text)["packages"]
        assert not any("resolved" in package for package in packages.values())
        locked = [
            f"{name.removeprefix('node_modules/')}=={package.get('version')}" for name, package in packages.items()
        ]
    else:
        assert "://" not in text
        locked = text.split()
    assert {re.sub(r"\[.*]", "", pin) for pin in environment.pins} <= set(locked)


@pytest.mark.parametrize(
    ("statuses", "expected_status"),
    [
        (["skipped", "intact"], "intact"),
        (["intact", "inconclusive"], "inconclusive"),
        (["intact", "failed"], "failed"),
        (["intact", "broken", "failed"], "broken"),
    ],
)
def test_scenario_has_worst_status_of_its_runs(statuses, expected_status):
    assert suite_results.summarize_scenarios(list(map(create_run, statuses)))["plain"].status == expected_status


@pytest.mark.parametrize(
    ("client", "result", "origins", "expected_text"),
    [
        (ORDINARY_AGENT, create_run("broken", "text-edited"), {"text-edited": "There."}, None),
        (ORDINARY_AGENT, create_run("broken", "text-edited"), {}, "has no entry"),
        (ORDINARY_AGENT, create_run("intact"), {"text-edited": "There."}, "was not found"),
        (ORDINARY_AGENT, create_run("inconclusive"), {}, "is inconclusive"),
        (ORDINARY_AGENT, create_run("failed"), {}, "plain crashes"),
        (ORDINARY_AGENT, create_run("inconclusive"), {"plain": "There."}, None),
        (ORDINARY_AGENT, create_run("intact"), {"plain": "There."}, "was not found"),
        (REFERENCE_AGENT, create_run("inconclusive"), {"plain": "There."}, "must be intact"),
        (REFERENCE_AGENT, create_run("broken", "text-edited"), {"text-edited": "There."}, "must be intact"),
    ],
)
def test_unexpected_result_fails_suite(client, result, origins, expected_text):
    problems = list(suite_results.find_unexpected_results([client], {client.name: [result]}, {client.name: origins}))
    assert [expected_text in line for line in problems] == ([True] if expected_text else [])


@pytest.mark.parametrize(
    ("before", "after", "is_detected"),
    [
        (create_run("broken", PAIR.cause), create_run("intact"), True),
        (create_run("broken", "text-edited"), create_run("intact"), False),
        (create_run("broken", PAIR.cause), create_run("broken", PAIR.cause), False),
        (create_run("broken", PAIR.cause), create_run("inconclusive"), False),
    ],
)
def test_fix_is_detected_only_if_its_cause_disappears(before, after, is_detected):
    assert suite_results.is_fix_detected(PAIR, {PAIR.before.name: [before], PAIR.after.name: [after]}) == is_detected


@pytest.mark.parametrize(("status_before", "is_expected"), [("failed", True), ("intact", False)])
def test_known_crash_must_still_occur(status_before, is_expected):
    results = {PAIR.before.name: [create_run(status_before)], PAIR.after.name: [create_run("intact")]}
    assert list(suite_results.find_unexpected_results([PAIR.before, PAIR.after], results, {}))
    assert is_expected != any(
        suite_results.find_unexpected_results([PAIR.before, PAIR.after], results, {PAIR.name: {"crash": "There."}})
    )


def test_page_lists_causes_and_scenarios():
    results = {client.name: [create_run("intact")] for client in (*LISTED_CLIENTS, *PAIRED_CLIENTS)}
    results[ORDINARY_AGENT.name] = [create_run("broken", "text-edited")]
    text = page.render_page(results, {ORDINARY_AGENT.name: {"text-edited": "There."}})
    assert text.count("| intact in 1 of 1 scenarios |") == len(clients.AGENTS) - 1
    assert f"### {ORDINARY_AGENT.title}\n\n- `text-edited` (lost; documented; in all scenarios). There.\n" in text
    assert text.count("###") == 1
    assert text.count("**No**") == len(clients.RELEASE_PAIRS)


@pytest.mark.parametrize(
    ("statuses", "expected_line"),
    [
        (["broken", "intact", "intact"], "- `text-edited` (lost; documented; in `a`). There."),
        (["broken", "broken", "intact"], "- `text-edited` (lost; documented; in all scenarios except `c`). There."),
        (["intact", "skipped", "intact"], "- Skipped: `b`."),
        (["intact", "intact", "failed"], "- `c` crashes. Not traced yet."),
    ],
)
def test_page_names_scenarios_that_are_not_intact(statuses, expected_line):
    results = {client.name: [create_run("intact")] for client in (*LISTED_CLIENTS, *PAIRED_CLIENTS)}
    results[ORDINARY_AGENT.name] = [
        create_run(status, "text-edited") if status == "broken" else create_run(status) for status in statuses
    ]
    for name, result in zip("abc", results[ORDINARY_AGENT.name], strict=True):
        result["report"]["scenarios"][0]["name"] = name
    assert expected_line in page.render_page(results, {ORDINARY_AGENT.name: {"text-edited": "There."}}).splitlines()


def test_published_page_has_every_version_and_origin():
    text = (COMPAT_DIRECTORY.parent / "docs" / "clients.md").read_text("utf-8")
    for client in LISTED_CLIENTS:
        assert f"{client.environment.package} {client.environment.version} |" in text
    for origins in suite_results.read_origins().values():
        assert all(origin in text for origin in origins.values())
    assert "traced yet" not in text


def test_offline_hook_allows_only_loopback():
    # The hook is called as a plain function, so no socket is opened.
    hook = runpy.run_path(COMPAT_DIRECTORY / "offline" / "sitecustomize.py")["block_remote_hosts"]
    hook("socket.connect", (None, ("127.0.0.1", 80)))
    hook("socket.getaddrinfo", ("localhost", 80))
    with pytest.raises(PermissionError, match="blocks connections"):
        hook("socket.getaddrinfo", ("telemetry.invalid", 443))


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
@pytest.mark.parametrize(("host", "status"), [("127.0.0.1", 0), ("telemetry.invalid", 1)])
def test_node_offline_hook_allows_only_loopback(host, status):
    # The check is called as a plain function, so no socket is opened.
    script = "require(process.argv[1]).checkHost(process.argv[2])"
    command = ["node", "-e", script, COMPAT_DIRECTORY / "offline" / "loopback.cjs", host]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "blocks connections" in result.stderr) == (status, bool(status))
