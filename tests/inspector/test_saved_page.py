"""The page that `--html` writes."""

import shlex
import sys

from support.cli import AGENT, run_thinkcheck
from support.client import Chat
from support.inspector_page import open_saved_page, resend_edited_text, wait_for_selected_cell
from thinkcheck.cli.output.results import Result, render_html
from thinkcheck.findings import Report


def test_saved_page_needs_no_server(page, tmp_path):
    scenarios = ["--scenario", "plain", "--scenario", "redacted-thinking", "--scenario", "server-tool"]
    result = run_thinkcheck("run", *scenarios, "--html", tmp_path / "run.html", *AGENT, "drops-redacted")
    assert result.returncode == 1
    fetched_urls = []
    page.on("request", lambda request: fetched_urls.append(request.url))
    page.goto((tmp_path / "run.html").as_uri())
    assert "redacted-thinking-dropped" in page.inner_text(".card")
    assert page.locator("nav .section .badge").all_inner_texts() == ["✕ broken", "✓ intact", "− skipped"]
    rerun, command, output = page.locator(".run pre").all_text_contents()
    assert shlex.split(command) == [*AGENT, "drops-redacted"]
    assert f"  Rerun: {rerun}\n" in result.stdout
    assert "AssertionError" in output
    page.click("text=Raw request")
    page.wait_for_selector("details >> text=x-api-key: [credential]")
    page.click(".card >> text=Send each turn back whole")
    assert "messages.append(reply.to_param())" in page.inner_text("dialog")
    page.click("#dialog-close")
    page.click("header >> text=not exercised")
    assert "server-tool" in page.inner_text("dialog")
    page.keyboard.press("Escape")
    page.click("nav >> text=server-tool")
    page.wait_for_selector("text=declares no server tool")
    assert fetched_urls == [(tmp_path / "run.html").as_uri()]


def test_result_without_a_workspace_shows_its_findings(page, mock, tmp_path):
    resend_edited_text(mock, "One", "Two")
    open_saved_page(page, tmp_path, [Result("proxy", mock.report())])
    assert '"Two"' in page.inner_text(".card pre")


def test_failed_command_shows_its_output_without_credentials(page, tmp_path):
    # The output is longer than the part that is captured, and that part starts inside a credential.
    script = "print('sk-ant-api03-' + 'Zq7' * 40, 'x ' * 7960); raise SystemExit('Boom sk-ant-api03-' + 'Zq7' * 9)"
    command = [sys.executable, "-u", "-c", script, "--api-key=Zq7Zq7Zq7Zq7Zq7Zq7"]
    run_thinkcheck("run", "--scenario", "plain", "--html", tmp_path / "run.html", "--", *command)
    page.goto((tmp_path / "run.html").as_uri())
    assert "The command exited with status 1." in page.inner_text("#run")
    assert page.inner_text(".output").endswith("Boom [credential]")
    assert "Zq7Zq7" not in (tmp_path / "run.html").read_text()


def test_results_are_listed_worst_first_and_have_distinct_addresses(page, mock, tmp_path):
    workspaces = [mock.in_workspace(name) for name in "abc"]
    Chat(workspaces[0]).add_turns(2)
    Chat(workspaces[1]).add_turns(1)
    resend_edited_text(workspaces[2], "One", "Two")
    results = [Result("test", entry.report, workspace=entry.workspace) for entry in mock.registry.get_reports()]
    open_saved_page(page, tmp_path, [*results, results[0]._replace(failure="It crashed.")])
    assert page.locator("nav .section .badge").all_inner_texts() == [
        "✕ broken",
        "? failed",
        "? inconclusive",
        "✓ intact",
    ]
    wait_for_selected_cell(page, "text in request 3: edited, first change")
    assert not page.is_visible("#clear")
    page.locator("nav .conversation").last.click()
    wait_for_selected_cell(page, "Request 2, status 200")
    page.reload()
    assert page.inner_text("#heading .badge") == "✓ intact"


def test_scenario_that_was_skipped_after_a_crash_shows_the_output(page, tmp_path):
    report = Report(verdict="inconclusive", skipped=True, reason="The command exited with status 1.")
    open_saved_page(page, tmp_path, [Result("overloaded", report, output="Boom", command="agent", has_given_up=True)])
    assert page.inner_text(".output") == "Boom"


def test_results_that_share_a_workspace_store_its_requests_once(page, mock, tmp_path):
    Chat(mock, system="Shared prompt").add_turns(2)
    first = Result("first", mock.report(), workspace=mock.workspace)
    results = [first, first._replace(name="second", is_shared=True)]
    assert render_html(results).count(b"Shared prompt") == render_html([first]).count(b"Shared prompt")
    open_saved_page(page, tmp_path, results)
    page.locator("nav .conversation").last.click()
    page.wait_for_url("**/*#in=second*")
    wait_for_selected_cell(page, "Request 2, status 200")
    assert page.inner_text(".shared") == "These requests also tested first."
    page.click("text=Raw request")
    page.wait_for_selector("details >> text=Shared prompt")
