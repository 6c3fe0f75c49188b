import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from support.cli import AGENT, THINKCHECK, run_thinkcheck
from support.client import Chat, send_request
from thinkcheck.mockserver import DEFAULT_SCENARIOS

PLAIN = ["--scenario", "plain"]


def rows(output):
    return dict(re.findall(r"^([\w-]+) +(intact|broken|inconclusive|skipped|failed) ", output, re.MULTILINE))


def test_a_correct_agent_is_intact_in_every_scenario_that_applies():
    result = run_thinkcheck("run", "--tool", "lookup", "--jobs", 2, "--", *AGENT)
    assert result.returncode == 0, result.stdout
    assert list(rows(result.stdout)) == list(DEFAULT_SCENARIOS)
    assert set(rows(result.stdout).values()) == {"intact", "skipped"}
    assert "\x1b" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("swallows-400", 1, "rejected  system-changed.*hid that by retrying with drop_block"),
        ("drop-block", 1, "stale  system-changed"),
        ("drops-thinking", 1, "lost  thinking-dropped"),
        ("no-history", 3, "No thinking came back"),
        ("crashes", 3, r"exited with status 1.*Boom \\u001b\[31m \[credential\]"),
    ],
)
def test_a_faulty_agent(fault, status, words):
    result = run_thinkcheck("run", *PLAIN, "--tool", "lookup", "--", *AGENT, fault)
    assert result.returncode == status
    assert re.search(words, result.stdout, re.DOTALL)


def test_the_rerun_line_reproduces_the_finding():
    first = run_thinkcheck("run", *PLAIN, "--scenario", "redacted-thinking", "--no-tools", *AGENT, "drops-redacted")
    rerun = shlex.split(re.search("Rerun: (.*)", first.stdout)[1])
    second = run_thinkcheck(*rerun[1:])
    assert (second.returncode, rows(second.stdout)) == (1, {"redacted-thinking": "broken"})


def test_unnamed_tools_leave_the_tool_scenarios_inconclusive_unless_waived():
    scenarios = [*PLAIN, "--scenario", "parallel-calls"]
    unnamed, waived = run_thinkcheck("run", *scenarios, *AGENT), run_thinkcheck("run", *scenarios, "--no-tools", *AGENT)
    assert (unnamed.returncode, rows(unnamed.stdout)) == (3, {"plain": "intact", "parallel-calls": "inconclusive"})
    assert "--tool lookup" in unnamed.stdout
    assert (waived.returncode, rows(waived.stdout)["parallel-calls"]) == (0, "skipped")


def test_nothing_but_skips_is_no_pass():
    assert run_thinkcheck("run", "--scenario", "server-tool", *AGENT).returncode == 3


def test_allow():
    assert run_thinkcheck("run", *PLAIN, "--allow", "system-changed", *AGENT, "drop-block").returncode == 0


def test_json_and_junit(tmp_path):
    scenarios = [*PLAIN, "--scenario", "redacted-thinking", "--scenario", "server-tool", "--scenario", "tool-input"]
    files = ["--json", tmp_path / "new" / "report.json", "--junit", tmp_path / "report.xml"]
    assert run_thinkcheck("run", *scenarios, *files, *AGENT, "drops-redacted").returncode == 1
    report = json.loads((tmp_path / "new" / "report.json").read_text())
    assert {"verdict", "requests", "blocks_checked", "findings", "notes"} <= report.keys()
    assert (report["verdict"], report["findings"][0]["cause"]) == ("broken", "redacted-thinking-dropped")
    assert [each["status"] for each in report["scenarios"]] == ["intact", "broken", "skipped", "inconclusive"]
    cases = ElementTree.parse(tmp_path / "report.xml").iter("testcase")
    assert [case[0].tag if len(case) else None for case in cases] == [None, "failure", "skipped", "error"]


def test_a_hung_command_is_stopped_with_its_children():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        child = f"import socket; socket.create_connection({listener.getsockname()}).recv(1)"
        parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
        result = run_thinkcheck("run", "--timeout", 2, sys.executable, "-c", parent)
        listener.settimeout(10)
        with listener.accept()[0] as connection:
            connection.settimeout(10)
            assert connection.recv(1) == b""
    assert (result.returncode, rows(result.stdout)) == (3, {"plain": "failed"})
    assert "stopped after 2 seconds" in result.stdout
    assert "never reached the mock" in result.stdout


def test_the_command_gets_a_dummy_key_and_its_input(tmp_path):
    (tmp_path / "prompts.txt").write_text("hello")
    code = "import os, sys; sys.exit(f'{input()} {os.environ[\"ANTHROPIC_API_KEY\"]}')"
    environment = os.environ | {"ANTHROPIC_API_KEY": "mine"}
    result = run_thinkcheck("run", "--stdin", tmp_path / "prompts.txt", sys.executable, "-c", code, env=environment)
    assert "hello thinkcheck-dummy-key" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run"], "Missing argument"),
        (["run", "no-such-program"], "Cannot start 'no-such-program'"),
        (["run", "--scenario", "nope", "true"], "Choose from: plain"),
        (["run", "--allow", "stal", "true"], "Did you mean 'stale'"),
        (["run", "--tool", "a", "--no-tools", "true"], "mutually exclusive"),
        (["run", "--json", f"{__file__}/report.json", "true"], "cannot write"),
        (["serve", "--scenario", "nope"], "Choose from: plain"),
    ],
)
def test_bad_usage(arguments, words):
    result = run_thinkcheck(*arguments)
    assert result.returncode == 2
    assert words in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_serve_prints_its_url_first_and_its_report_last(stop, tmp_path):
    command = [*THINKCHECK, "serve", "--port", "0", "--account", "drop", "--json", tmp_path / "report.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            assert Chat(SimpleNamespace(url=url)).add_turns(1).send(system="New").status == 200
            assert send_request(f"{url}/_thinkcheck/report").json["verdict"] == "broken"
            busy = run_thinkcheck("serve", "--port", url.rpartition(":")[2])
        finally:
            server.send_signal(stop)
        assert "stale  system-changed" in server.stdout.read()
    assert server.returncode == 1
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "broken"
    assert (busy.returncode, len(busy.stderr.splitlines())) == (2, 1)
