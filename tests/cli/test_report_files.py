"""A report replaces only a report, and never outlasts a later run."""

import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from support.cli import AGENT, THINKCHECK, run_thinkcheck
from support.client import Chat
from support.upstream import Upstream, record_chat
from thinkcheck.cli import main
from thinkcheck.cli.output import results

FORMATS = ("json", "junit", "html")
REPORT_OPTIONS = [argument for name in FORMATS for argument in (f"--{name}", f"report.{name}")]
# Reports in the form that version 0.1.0 writes, abridged.
RELEASED_REPORTS = {
    "json": '{\n  "verdict": "intact",\n  "requests": 3,\n  "blocks_checked": 2,\n  "findings": [],\n  "notes": [],\n'
    '  "allowed": [],\n  "recoveries": [],\n  "files": []\n}\n',
    "junit": "<?xml version='1.0' encoding='utf-8'?>\n<testsuites>\n"
    '  <testsuite name="thinkcheck" tests="1" failures="0" errors="0" skipped="0">\n'
    '    <testcase classname="thinkcheck" name="plain" time="0.000" />\n  </testsuite>\n</testsuites>\n',
    "html": '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; script-src 'sha256-a'\">\n"
    '<meta name="color-scheme" content="light dark">\n<title>thinkcheck</title>\n</head></html>\n',
}


@pytest.fixture(autouse=True)
def cassette(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record_chat(tmp_path / "chat.json")


@pytest.fixture
def old_reports(tmp_path):
    for name, text in RELEASED_REPORTS.items():
        (tmp_path / f"report.{name}").write_text(text)
    return [tmp_path / f"report.{name}" for name in FORMATS]


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def list_existing(paths):
    return [path.name for path in paths if path.exists()]


@pytest.mark.parametrize(
    ("report_format", "text"),
    [
        ("json", '{"verdict": "guilty", "case": 12}'),
        ("json", RELEASED_REPORTS["json"] * 2),
        ("json", " " * 5000 + "[1]"),
        ("json", RELEASED_REPORTS["junit"]),
        ("junit", '<testsuites><testsuite name="pytest"/></testsuites>'),
        ("junit", '<testsuites><testsuite name="thinkcheck"><testcase classname="tests.a"/></testsuite></testsuites>'),
        ("junit", RELEASED_REPORTS["junit"].replace("</testsuites>", '<testsuite name="pytest"/></testsuites>')),
        ("html", "<!DOCTYPE html><title>My site</title>"),
        ("html", "<!doctype html><title>thinkcheck</title><p>Our notes on this tool"),
    ],
    ids=range(9),
)
def test_an_unrelated_file_is_kept(tmp_path, report_format, text):
    (tmp_path / "existing").write_text(text)
    result = invoke("audit", "chat.json", f"--{report_format}", "existing")
    assert (result.exit_code, (tmp_path / "existing").read_text()) == (2, text)
    assert f"not a thinkcheck --{report_format} report" in result.stderr


def test_released_and_current_reports_are_replaced(old_reports):
    for _ in range(2):
        assert invoke("audit", "chat.json", *REPORT_OPTIONS).exit_code == 0
    assert all("chat.json" in path.read_text() for path in old_reports)


def test_a_report_is_written_through_a_link(old_reports, tmp_path):
    (tmp_path / "latest").symlink_to("report.json")
    assert invoke("audit", "chat.json", "--json", "latest").exit_code == 0
    assert (tmp_path / "latest").is_symlink()
    assert "chat.json" in old_reports[0].read_text()


def test_two_formats_cannot_share_a_path(tmp_path):
    result = invoke("audit", "chat.json", "--json", "report", "--junit", tmp_path / "report")
    assert (result.exit_code, "same path" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "--no-such-option", "value", *REPORT_OPTIONS, "--", "true"],
        ["run", "--timeout", "soon", *REPORT_OPTIONS, "true"],
        ["run", "--set", "no_such_setting=1", *REPORT_OPTIONS, "true"],
        ["run", *REPORT_OPTIONS],
        ["run", *REPORT_OPTIONS, "no-such-program"],
        ["rnu", *REPORT_OPTIONS, "true"],
        ["fuzz", *(f"--{name}=report.{name}" for name in FORMATS), "--seed"],
        ["serve", "--scenario", "no-such-scenario", *REPORT_OPTIONS],
        ["proxy", "not-a-url", "--port", "1", *REPORT_OPTIONS],
        ["record", "new.json", *REPORT_OPTIONS],
        ["replay", "missing.json", *REPORT_OPTIONS],
        ["audit", "--config", "missing.toml", "chat.json", *REPORT_OPTIONS],
    ],
    ids=lambda arguments: " ".join(arguments[:2]),
)
def test_a_usage_error_leaves_no_old_report(old_reports, arguments):
    assert (invoke(*arguments).exit_code, list_existing(old_reports)) == (2, [])


@pytest.mark.parametrize(
    "arguments",
    [["run", *REPORT_OPTIONS, "--help"], ["run", "no-such-program", *REPORT_OPTIONS], ["run", "--", *REPORT_OPTIONS]],
)
def test_help_and_the_commands_own_options_delete_nothing(old_reports, arguments):
    invoke(*arguments)
    assert len(list_existing(old_reports)) == 3


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (RuntimeError, 1)])
def test_a_crash_leaves_no_report(old_reports, monkeypatch, error, status):
    def raise_error(*arguments):
        raise error

    monkeypatch.setattr(results, "render_html", raise_error)
    assert (invoke("audit", "chat.json", *REPORT_OPTIONS).exit_code, list_existing(old_reports)) == (status, [])


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGHUP])
def test_a_server_that_is_aborted_leaves_no_report(old_reports, signal_number):
    with subprocess.Popen([*THINKCHECK, "serve", "--port", "0", *REPORT_OPTIONS], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal_number)
    assert list_existing(old_reports) == []


def test_a_replayed_command_that_fails_is_not_reported_as_intact(old_reports, tmp_path, mock):
    assert run_thinkcheck("record", "agent.json", "--upstream", mock.url, "--", *AGENT).returncode == 0
    assert run_thinkcheck("replay", "agent.json", *REPORT_OPTIONS, "--", *AGENT, "crashes").returncode == 3
    assert json.loads(old_reports[0].read_text())["verdict"] == "inconclusive"


def test_a_recording_that_fails_is_not_reported_as_intact(old_reports):
    with Upstream() as upstream:
        command = [*THINKCHECK, "record", "new.json", "--upstream", upstream.url, "--port", "0", *REPORT_OPTIONS]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                chat = Chat(SimpleNamespace(url=process.stdout.readline().split()[-1])).add_turns(2)
                upstream.canned.append((500, {}, [b"{}"]))
                chat.send()
            finally:
                process.terminate()
            process.stdout.read()
    assert (process.returncode, json.loads(old_reports[0].read_text())["verdict"]) == (3, "inconclusive")


def test_a_closed_pipe_changes_neither_the_report_nor_the_exit_status(old_reports):
    command = [*THINKCHECK, "run", "--scenario", "plain", *REPORT_OPTIONS, sys.executable, "-c", "pass"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert (process.returncode, json.loads(old_reports[0].read_text())["verdict"]) == (3, "inconclusive")
