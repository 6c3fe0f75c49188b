"""Every interface takes its verdict from all workspaces, and a reset by the code under test hides no finding."""

import json
import signal
import subprocess
from types import SimpleNamespace

import pytest

from support.cli import AGENT, THINKCHECK, run_thinkcheck
from support.client import Chat, post_messages, send_request, user_message, without_thinking
from support.faulty import agents
from thinkcheck.mockserver import NotIntact
from thinkcheck.strategies import CheckFailed, check_agent


def lose_thinking(api):
    chat = Chat(api).add_turns(1)
    chat.send(list(map(without_thinking, chat.messages)))


def reset_by_http(api):
    send_request(f"{api.url}/_thinkcheck/reset", "POST")


def test_assert_intact_covers_named_workspaces(mock):
    billing = mock.in_workspace("billing")
    Chat(billing).add_turns(2)
    mock.assert_intact()
    post_messages(mock, [user_message("Write a title")])
    mock.assert_intact()
    lose_thinking(mock.in_workspace("search"))
    billing.assert_intact()
    with pytest.raises(NotIntact, match=r"(?s)thinking-dropped.*Workspace: /w/search"):
        mock.assert_intact()


def test_only_the_servers_own_reset_clears_the_findings_of_earlier_resets(mock):
    billing = mock.in_workspace("billing")
    lose_thinking(billing)
    billing.reset()
    Chat(billing).add_turns(2)
    billing.assert_intact()
    with pytest.raises(NotIntact, match="/w/billing before a reset"):
        mock.assert_intact()
    mock.reset()
    mock.assert_intact()


def test_an_intact_run_before_a_reset_does_not_excuse_an_inconclusive_one(mock):
    Chat(mock).add_turns(2)
    reset_by_http(mock)
    post_messages(mock, [user_message("Hi")])
    with pytest.raises(NotIntact, match="inconclusive"):
        mock.assert_intact()


def test_resets_store_one_report_per_outcome(mock):
    for index in range(20):
        lose_thinking(workspace := mock.in_workspace(f"test-{index}"))
        workspace.reset()
    assert [each.report.requests for each in mock.registry.get_reports()] == [40]


@pytest.mark.parametrize("command", [["run", "--scenario", "plain"], ["fuzz", "--max-examples", 2, "--seed", 0]])
@pytest.mark.parametrize(("fault", "status"), [("none", 0), ("drops-thinking", 1)])
def test_a_command_is_judged_in_a_named_workspace(tmp_path, command, fault, status):
    script = f'"$@" none 2 && ANTHROPIC_BASE_URL=$ANTHROPIC_BASE_URL/w/billing "$@" {fault}'
    options = ["--no-tools", "--html", "report.html"]
    result = run_thinkcheck(*command, *options, "sh", "-c", script, "sh", *AGENT, cwd=tmp_path)
    assert result.returncode == status, result.stdout
    if status:
        assert "Workspace: /w/billing" in result.stdout
        assert " /w/billing" in (tmp_path / "report.html").read_text()


def test_fuzz_generates_scenarios_for_a_command_that_uses_only_a_named_workspace(tmp_path):
    script = 'ANTHROPIC_BASE_URL=$ANTHROPIC_BASE_URL/w/billing "$@" drops-redacted'
    options = ["--seed", 1, "--max-examples", 8, "--tool", "lookup"]
    result = run_thinkcheck("fuzz", *options, "sh", "-c", script, "sh", *AGENT, cwd=tmp_path)
    assert (result.returncode, "redacted-thinking-dropped" in result.stdout) == (1, True)


def test_check_agent_judges_named_workspaces_separately_in_each_example():
    assert check_agent(lambda url: agents.correct(f"{url}/w/agent"), tools=["lookup"], max_examples=3).examples > 3

    def run_agent(url):
        agents.correct(url)
        lose_thinking(api := SimpleNamespace(url=f"{url}/w/helper"))
        reset_by_http(api)

    with pytest.raises(CheckFailed, match="thinking-dropped") as raised:
        check_agent(run_agent, tools=["lookup"], max_examples=3)
    assert len(raised.value.findings) == 1


@pytest.mark.parametrize(
    ("converse", "verdict"), [(lose_thinking, "broken"), (lambda api: Chat(api).add_turn(), "intact")]
)
def test_serve_reports_a_finding_that_was_reset(tmp_path, converse, verdict):
    command = [*THINKCHECK, "serve", "--port", "0", "--json", tmp_path / "report.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            api = SimpleNamespace(url=process.stdout.readline().split()[-1])
            converse(api)
            reset_by_http(api)
            Chat(api).add_turns(2)
        finally:
            process.send_signal(signal.SIGTERM)
        output = process.stdout.read()
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["verdict"] == verdict
    assert ("/ before a reset\nthinkcheck: broken" in output) == ("workspaces" in report) == (verdict == "broken")
