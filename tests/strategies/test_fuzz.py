"""`thinkcheck fuzz`, and the scenario files that it saves."""

import json
import re
import shlex
from pathlib import Path

import pytest

from support.cli import AGENT, run_thinkcheck
from support.client import LOOKUP, Chat
from thinkcheck.mockserver import MockServer
from thinkcheck.strategies.generators.scenarios import select_conditions

SCENARIO_PATH = Path(__file__).with_name("saved") / "scenario-v1.json"


def run_fuzz(directory, *arguments):
    """Of the conditions, run only `model-outage`, since each one starts a process."""
    arguments = [*(f"--without={scenario.name}" for scenario in select_conditions(None, ["model-outage"])), *arguments]
    return run_thinkcheck(
        "fuzz", "--seed", 1, "--max-examples", 8, "--jobs", 2, "--json", "r.json", *arguments, cwd=directory
    )


def read_report(directory):
    return json.loads((directory / "r.json").read_text())


def test_fuzz_passes_correct_agent(tmp_path):
    assert run_fuzz(tmp_path, "--tool", "lookup", "--", *AGENT).returncode == 0
    assert (read_report(tmp_path)["verdict"], read_report(tmp_path)["examples"]) == ("intact", 8 + 1)
    assert "model-outage" in [gap["name"] for gap in read_report(tmp_path)["not_exercised"]]
    assert not (tmp_path / "thinkcheck-failures").exists()


def test_fuzz_saves_shrunk_scenario_that_run_reproduces(tmp_path):
    result = run_fuzz(tmp_path, "--tool", "lookup", "--", *AGENT, "drops-redacted")
    saved = json.loads((tmp_path / read_report(tmp_path)["scenario_files"]["redacted-thinking-dropped"]).read_text())
    assert result.returncode == 1
    assert saved["scenario"]["shapes"] == [{"steps": [{"kind": "redacted"}]}]
    rerun = shlex.split(re.search(r"Rerun: thinkcheck (.*)", result.stdout)[1])
    assert run_thinkcheck(*rerun, cwd=tmp_path).returncode == 1
    assert run_thinkcheck(*rerun[:-1], cwd=tmp_path).returncode == 0


def test_fuzz_continues_after_allowed_cause(tmp_path):
    result = run_fuzz(
        tmp_path, "--tool", "lookup", "--allow", "redacted-thinking-dropped", "--", *AGENT, "drops-redacted"
    )
    assert result.returncode == 0
    assert [finding["cause"] for finding in read_report(tmp_path)["allowed"]] == ["redacted-thinking-dropped"]


def test_fuzz_saves_one_scenario_per_cause(tmp_path):
    agent_path = tmp_path / "agent.py"
    agent_path.write_text(
        f"""
import os, sys, types
sys.path.insert(0, {str(Path(AGENT[1]).parent)!r})
from client import Chat
chat = Chat(types.SimpleNamespace(url=os.environ["ANTHROPIC_BASE_URL"]))
content = chat.add_turn()
content[:] = sorted((b for b in content if b["type"] != "redacted_thinking"), key=lambda b: b["type"] == "text")
chat.add_turn()
"""
    )
    run_fuzz(tmp_path, "--max-examples", 30, "--", AGENT[0], agent_path)
    assert read_report(tmp_path)["scenario_files"].keys() >= {"blocks-regrouped", "redacted-thinking-dropped"}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--", *AGENT], "--tool lookup"),
        (["--no-tools", "--", *AGENT, "no-history"], "No thinking"),
        (["--no-tools", "--", *AGENT, "crashes"], "exited with status 1"),
    ],
    ids=["no-tool-named", "no-history", "crashes"],
)
def test_fuzz_is_inconclusive_without_coverage(tmp_path, arguments, expected_message):
    result = run_fuzz(tmp_path, "--max-examples", 2, *arguments)
    assert (result.returncode, read_report(tmp_path)["verdict"]) == (3, "inconclusive")
    assert expected_message in result.stdout


def test_fuzz_stops_at_max_time(tmp_path):
    assert run_fuzz(tmp_path, "--max-examples", 100_000, "--max-time", 0.5, "--no-tools", "--", *AGENT).returncode == 0
    assert read_report(tmp_path)["examples"] < 100_000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_mock_loads_version_1_scenario_file(tmp_path, encoding):
    path = tmp_path / "scenario.json"
    path.write_text(SCENARIO_PATH.read_text("utf-8"), encoding, newline="\r\n")
    with MockServer(scenario=str(path), tools=["lookup"]) as mock:
        content = Chat(mock, tools=[LOOKUP]).add_turn()
    assert [block["type"] for block in content] == ["thinking", "text", "redacted_thinking", "tool_use"]
    assert content[3]["input"] == {"word": "é\n"}


@pytest.mark.parametrize(
    ("corrupt_text", "expected_message"),
    [
        (lambda text: text[:40], "not a valid scenario file: .*line 3"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "format version 99, which needs a newer"),
        (lambda text: text.replace('"say"', '"sing"'), r"'sing' - at `\$.scenario.shapes\[0\].steps\[1\].kind`"),
    ],
)
def test_invalid_scenario_file_error_states_cause(tmp_path, corrupt_text, expected_message):
    (tmp_path / "bad.json").write_text(corrupt_text(SCENARIO_PATH.read_text("utf-8")), "utf-8")
    with pytest.raises(ValueError, match=expected_message):
        MockServer(scenario=str(tmp_path / "bad.json"))
