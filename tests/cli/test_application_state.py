"""`run` with conditions, combined starts, and programs that take one prompt."""

import glob
import json
import os
import re
import shlex
import shutil
import socket
import sys

import pytest

from support import stateful_agent
from support.cli import run_thinkcheck
from thinkcheck.mockserver import DEFAULT_SCENARIOS

AGENT = [sys.executable, stateful_agent.__file__]
NODE_AGENT = """
const messages = [];
const start = performance.now();
for (const content of ["One", "Two"]) {
  messages.push({ role: "user", content });
  const response = await fetch(`${process.env.ANTHROPIC_BASE_URL}/v1/messages`, {
    method: "POST",
    headers: { "content-type": "application/json", "anthropic-version": "2023-06-01", "x-api-key": "dummy" },
    body: JSON.stringify({ model: "claude-opus-5-5", max_tokens: 999, system: `Today is ${DATE}`, messages }),
  });
  messages.push({ role: "assistant", content: (await response.json()).content });
}
"""


@pytest.fixture
def run_command(tmp_path):
    """Return a function that returns the exit status, the output, the JSON report and one log line per start."""

    def run(*arguments):
        log_path, report_path = tmp_path / "starts.log", tmp_path / "report.json"
        log_path.write_text("")
        environment = os.environ | {"START_LOG": str(log_path)}
        result = run_thinkcheck("run", "--json", report_path, *arguments, env=environment, cwd=tmp_path)
        assert report_path.exists(), result.stderr
        return result.returncode, result.stdout, json.loads(report_path.read_text()), log_path.read_text().splitlines()

    return run


def get_statuses(report):
    return {scenario["name"]: scenario["status"] for scenario in report["scenarios"]}


@pytest.mark.parametrize(
    "arguments",
    [
        ("--tool", "lookup", "--", *AGENT, "Agent"),
        ("--tool", "lookup", "--", *AGENT, "FallbackTools", "fixed", "counted"),
        ("--no-tools", "--", *AGENT, "RetryingAgent"),
    ],
)
def test_correct_agent_needs_at_most_twelve_starts(run_command, arguments):
    exit_status, output, report, starts = run_command(*arguments)
    assert (exit_status, list(get_statuses(report))) == (0, list(DEFAULT_SCENARIOS)), output
    assert len(starts) <= 12
    skipped = {name for name, status in get_statuses(report).items() if status == "skipped"}
    assert {gap["name"] for gap in report["not_exercised"]} >= {*skipped, "delete", "streaming", "display"}
    assert len(output.partition("Not exercised\n")[2].splitlines()) <= 12


def test_combined_starts_give_the_statuses_of_single_runs(run_command):
    command = ("--tool", "lookup", "--jobs", 2, "--", *AGENT, "OverflowCut")
    combined = get_statuses(run_command(*command)[2])
    # Scenarios are combined only if `plain` is the first.
    options = [argument for name in reversed(DEFAULT_SCENARIOS) for argument in ("--scenario", name)]
    assert combined == get_statuses(run_command(*options, *command)[2])
    assert [name for name, status in combined.items() if status == "broken"] == ["context-overflow"]


def test_date_defect_is_attributed_to_the_clock_and_its_rerun_repeats_it(run_command):
    exit_status, output, report, starts = run_command("--tool", "lookup", "--", *AGENT, "DateInSystem")
    assert (exit_status, [finding["scenario"] for finding in report["findings"]]) == (1, ["clock"])
    assert len(starts) <= 14
    assert run_thinkcheck(*shlex.split(re.search("Rerun: (.*)", output)[1])[1:]).returncode == 1


def test_defect_that_needs_a_combination_is_reported_with_a_rerun(run_command):
    exit_status, output, report, _ = run_command("--tool", "lookup", "--", *AGENT, "RedactedBeforeCall")
    (name,) = [name for name, status in get_statuses(report).items() if status == "broken"]
    assert (exit_status, "redacted-thinking+text-blocks" in name) == (1, True)
    assert run_thinkcheck(*shlex.split(re.search("Rerun: (.*)", output)[1])[1:]).returncode == 1


def test_long_conversation_stays_within_a_step_limit(run_command):
    options = ("--scenario", "long-conversation", "--scenario", "long-tool-loop", "--tool", "lookup")
    report = run_command(*options, "--", *AGENT, "WindowAndStepLimit", "counted")[2]
    assert get_statuses(report) == {"long-conversation": "broken", "long-tool-loop": "skipped"}
    assert "exited with status 1" in report["scenarios"][1]["reason"]


def test_failure_before_the_condition_is_not_skipped(run_command):
    exit_status, _, report, _ = run_command("--scenario", "clock", "--", *AGENT, "Missing")
    assert (exit_status, get_statuses(report)) == (3, {"clock": "failed"})


@pytest.mark.parametrize(("flags", "expected_status"), [((), 1), (("fixed",), 0)])
def test_prompts_share_a_state_directory_and_a_clock(run_command, flags, expected_status):
    options = ("--scenario", "clock", "--scenario", "rate-limit", "--scenario", "plain", "--prompts", 2, "--no-tools")
    exit_status, output, report, starts = run_command(*options, "--", *AGENT, "DateInSystem", *flags)
    assert (exit_status, get_statuses(report)["plain"]) == (expected_status, "intact")
    assert (len(starts), len({start.partition(" ")[2] for start in starts})) == (6, 2)
    assert ("--prompts 2" in output.partition("Rerun:")[2]) == bool(expected_status)


def test_port_and_script_file_apply_to_every_start(run_command, tmp_path):
    script = "format: thinkcheck-script\nversion: 1\nreplies: [{error: {status: 500}}]"
    (tmp_path / "script.yaml").write_text(script)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        result = run_thinkcheck("run", "--port", port, "--", *AGENT, "Agent")
        assert (result.returncode, f"Cannot listen on port {port}" in result.stderr) == (2, True)
    options = ("--scenario", "plain", "--scenario", "interleaved", "--port", port, "--script-file", "script.yaml")
    exit_status, _, report, starts = run_command(*options, "--", *AGENT, "RetryingAgent")
    assert (exit_status, starts) == (0, [f"http://127.0.0.1:{port} None"] * 2)
    assert [recovery["fault"] for recovery in report["recoveries"]] == ["answered 500"] * 2


@pytest.mark.parametrize(
    "options", [("--port", 1234, "--jobs", 2), ("--script-file", "missing.yaml"), ("--prompts", 0)]
)
def test_invalid_option_is_a_usage_error(options):
    result = run_thinkcheck("run", *options, "--", *AGENT, "Agent")
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
@pytest.mark.parametrize(
    ("expression", "expected_status"),
    [
        ("new Date().toDateString()", "broken"),
        ("new Intl.DateTimeFormat().format()", "broken"),
        ("Math.floor((performance.now() - start) / 3.6e6)", "intact"),
    ],
)
def test_clock_moves_for_a_node_command(run_command, tmp_path, expression, expected_status):
    (tmp_path / "agent.mjs").write_text(NODE_AGENT.replace("DATE", expression))
    assert get_statuses(run_command("--scenario", "clock", "--", "node", "agent.mjs")[2]) == {"clock": expected_status}


@pytest.mark.skipif(
    not (os.environ.get("THINKCHECK_LIBFAKETIME") or glob.glob("/usr/lib/*/faketime")), reason="needs libfaketime"
)
def test_clock_moves_for_any_command_with_libfaketime(run_command):
    # With -I, Python ignores PYTHONPATH, so that only libfaketime can move its clock.
    script = shlex.join([sys.executable, "-I", stateful_agent.__file__, "DateInSystem"])
    assert get_statuses(run_command("--scenario", "clock", "--", "sh", "-c", script)[2]) == {"clock": "broken"}


def test_clock_that_cannot_move_is_skipped(run_command):
    command = (sys.executable, "-I", stateful_agent.__file__, "DateInSystem")
    _, output, report, _ = run_command("--scenario", "clock", "--", *command)
    assert get_statuses(report) == {"clock": "skipped"}
    assert re.search(r"clock: The current date or time, .*, is in system", output)
