"""The `Rerun:` line, run by a shell."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.cli import AGENT, run_thinkcheck
from support.upstream import KEY, record_chat

BIN_DIRECTORY = Path(sys.executable).parent
# Saves its arguments, and then runs the agent with the fault that its first argument names.
WRAPPER = f"""
import json, os, sys
json.dump(sys.argv[1:], open("arguments.json", "w"))
os.execv(sys.executable, [*{AGENT!r}, sys.argv[1]])
"""
AWKWARD_ARGUMENTS = [
    "",
    "two words",
    "line\nbreak\n",
    "tab\tand\\n 'quotes' \"$HOME\" `id` !history",
    "\x1b[2J7\x07\x9b",
    "\u202e é 🦉 \ufe0f",
    os.fsdecode(b"not utf-8 \xff"),
    "[credential]",
    "Anthropic(api_key=os.environ['KEY'], max_tokens=100000000)",
    "--tokenizer=cl100k_base --key created_at --api-key thinkcheck-dummy-key API_KEY=$OTHER_VARIABLE",
]


def find_rerun_line(output):
    return re.search(r"Rerun: (.*)", output)[1]


def run_shell(line, directory, **variables):
    (directory / "arguments.json").unlink(missing_ok=True)
    environment = os.environ | {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"} | variables
    return subprocess.run(["bash", "-c", line], cwd=directory, env=environment, capture_output=True, text=True)


def read_arguments(directory):
    return json.loads((directory / "arguments.json").read_text())


@pytest.mark.parametrize(
    ("command", "fault", "encoding"),
    [
        (["run", "--scenario", "plain"], "drops-thinking", "utf-8"),
        (["run", "--scenario", "plain"], "drops-thinking", "ascii"),
        (["fuzz", "--seed", 0], "drops-thinking", "utf-8"),
        (["fuzz", "--seed", 0], "crashes", "utf-8"),
    ],
)
def test_the_line_passes_the_same_arguments(tmp_path, command, fault, encoding):
    arguments = [fault, *AWKWARD_ARGUMENTS]
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    first = run_thinkcheck(
        *command, "--no-tools", sys.executable, "-c", WRAPPER, *arguments, cwd=tmp_path, env=environment
    )
    line = find_rerun_line(first.stdout)
    assert line.isprintable()
    assert run_shell(line, tmp_path).returncode == first.returncode
    assert read_arguments(tmp_path) == arguments


def test_the_line_repeats_each_option_that_affects_the_result(tmp_path):
    (tmp_path / "settings.toml").write_text("[tool.thinkcheck]")
    (tmp_path / "prompts.txt").touch()
    options = "--tool lookup --tool other --account drop --seed 0 --max-tool-calls 0 --set trigger_tokens=500"
    options += " --config settings.toml --allow altered --timeout 90.0 --stdin prompts.txt"
    result = run_thinkcheck("run", "--scenario", "plain", *options.split(), *AGENT, "drops-thinking", cwd=tmp_path)
    assert find_rerun_line(result.stdout).startswith(f"thinkcheck run --scenario plain {options} -- ")


def test_the_line_reads_credentials_from_the_environment(tmp_path):
    arguments = ["drops-thinking", f"--key={KEY} --verbose", "--api-key", "hunter2-key", "DB_PASSWORD=tiger-42"]
    arguments += ["--max-tokens", "100000"]
    options = ["--scenario", "plain", "--set", 'api_keys=["dummy", "gateway-key"]']
    environment = os.environ | {"MY_KEY": KEY}
    first = run_thinkcheck("run", *options, sys.executable, "-c", WRAPPER, *arguments, cwd=tmp_path, env=environment)
    assert [secret for secret in (KEY, "hunter2", "tiger", "gateway-key") if secret in first.stdout] == []
    line = find_rerun_line(first.stdout)
    assert "THINKCHECK_SECRET_1" in run_shell(line, tmp_path).stderr
    secrets = ["gateway-key", "hunter2-key", "tiger-42"]
    variables = {f"THINKCHECK_SECRET_{number}": secret for number, secret in enumerate(secrets, 1)}
    assert run_shell(line, tmp_path, MY_KEY=KEY, **variables).returncode == 1
    assert read_arguments(tmp_path) == arguments


def test_the_line_names_an_executable_that_is_not_on_the_path(tmp_path):
    line = f"{BIN_DIRECTORY / 'thinkcheck'} run --scenario plain -- {' '.join(AGENT)} drops-thinking"
    assert find_rerun_line(run_shell(line, tmp_path, PATH=os.defpath).stdout) == line


def test_html_report_of_a_replay_shows_the_command_without_redacted_values(tmp_path):
    record_chat(tmp_path / "chat.json")
    options = ["--redact", "Ann Lee", "--redact-pattern", r"case-\d+", "--html", tmp_path / "replay.html"]
    run_thinkcheck("replay", *options, tmp_path / "chat.json", "--", "true", "--user=Ann Lee", "case-1234")
    page = (tmp_path / "replay.html").read_text()
    assert '"command":"true --user=' in page
    assert "Ann Lee" not in page
    assert "case-1234" not in page
