"""`--baseline`, `--update-baseline` and `--markdown` in the commands."""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from click.testing import CliRunner

from support.client import Chat, without_thinking
from support.faulty.proxies import drop_input_transformations
from support.gateways import find_free_port
from thinkcheck.cli import main
from thinkcheck.findings import Finding
from thinkcheck.findings.coverage import NotExercised
from thinkcheck.reporting.baseline import Baseline, Change
from thinkcheck.reporting.markdown import ResultSummary, render_markdown

DATED_PROMPT = Path(__file__).parents[2] / "examples" / "recordings" / "dated-prompt.jsonl"
# Each argument is a defect. It raises for an HTTP error, as a client that does not recover does.
AGENT = """
import json, os, sys, urllib.request
messages = []
for turn in range(3):
    system = f"Today is day {turn * ('date' in sys.argv)}.\\nMode: {'ab'[turn > 0 and 'mode' in sys.argv]}"
    messages.append({"role": "user", "content": f"Prompt {turn}"})
    body = {"model": "claude-opus-5-5", "max_tokens": 999, "system": system, "messages": messages}
    headers = {"x-api-key": "dummy", "anthropic-version": "2023-06-01"}
    url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    content = json.load(urllib.request.urlopen(request))["content"]
    kept = [block for block in content if block["type"] == "text" or "drop" not in sys.argv]
    messages.append({"role": "assistant", "content": kept})
sys.exit("crash" in sys.argv)
"""
UPDATE = "--update-baseline"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "agent.py").write_text(AGENT)
    with patch("thinkcheck.cli.scenario_runner.interrupt_on_termination"):
        yield


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def run_agent(defects, *options, scenario="plain"):
    command = [sys.executable, "-S", "agent.py", *defects.split()]
    return invoke("run", "--scenario", scenario, "--baseline", "known.json", *options, "--", *command)


def read_entries():
    return json.loads(Path("known.json").read_text())["findings"]


def test_known_rejection_passes_with_any_seed_although_the_command_fails():
    assert run_agent("date", UPDATE).exit_code == 0
    entry = {"kind": "rejected", "cause": "system-changed", "location": "system: Today is day", "scopes": ["run plain"]}
    assert json.loads(Path("known.json").read_text()) == {
        "format": "thinkcheck-baseline",
        "version": 1,
        "findings": [entry],
    }
    result = run_agent("date", "--seed", 5, "--json", "report.json")
    assert result.exit_code == 0
    assert "1 known finding, 0 new" in result.stdout
    assert json.loads(Path("report.json").read_text())["allowed"][0]["in_baseline"]


def test_new_instance_of_a_known_cause_fails():
    run_agent("date", UPDATE)
    result = run_agent("date mode")
    assert result.exit_code == 1
    assert "Not in the baseline: system: Mode:\n" in result.stdout
    assert run_agent("date", scenario="interleaved").exit_code == 1


def test_fixed_finding_is_reported_and_removed_only_in_the_scopes_that_ran():
    run_agent("date", UPDATE)
    run_agent("date", UPDATE, scenario="interleaved")
    Path("known.json").write_text(Path("known.json").read_text().replace('"scopes"', '"comment": "Bug 12", "scopes"'))
    result = run_agent("")
    assert result.exit_code == 0
    assert "rejected  system-changed  system: Today is day  in run plain\n" in result.stdout
    run_agent("", UPDATE)
    assert [(entry["scopes"], entry["comment"]) for entry in read_entries()] == [(["run interleaved"], "Bug 12")]


def test_failure_that_no_known_finding_explains_counts_and_removes_no_entry():
    run_agent("drop", UPDATE)
    assert run_agent("drop crash").exit_code == 3
    entries = read_entries()
    assert run_agent("crash", UPDATE).exit_code == 3
    assert read_entries() == entries


def write_entry(scope):
    entry = {"kind": "rejected", "cause": "tools-changed", "location": "tools: plot", "scopes": [scope]}
    Path("known.json").write_text(json.dumps({"format": "thinkcheck-baseline", "version": 1, "findings": [entry]}))
    return entry


@pytest.mark.parametrize(
    ("defects", "scenario"),
    [("drop crash", "plain"), ("date", "plain"), ("", "server-tool"), ("", "model-outage")],
    ids=["crash after another finding", "new rejection", "skipped", "gave up"],
)
def test_update_keeps_an_entry_that_the_run_may_not_have_reached(defects, scenario):
    entry = write_entry(f"run {scenario}")
    run_agent(defects, UPDATE, scenario=scenario)
    assert entry in read_entries()


def test_update_keeps_a_combination_if_the_command_never_reached_the_mock():
    entry = write_entry("run combined")
    assert invoke("run", "--baseline", "known.json", UPDATE, "--", "false").exit_code == 3
    assert read_entries() == [entry]


def test_known_cause_does_not_hide_an_instance_that_only_a_combination_shows():
    # The mode changes after redacted thinking, and with "date" the day does after a reply that also has other shapes.
    system = """
    first = json.dumps(messages[1:2], ensure_ascii=False)
    is_redacted = "redacted_thinking" in first
    system = f"Today is day {is_redacted and not first.isascii() and 'date' in sys.argv}.\\nMode: {is_redacted}"
    messages.append({"role": "user","""
    Path("agent.py").write_text(AGENT.replace('\n    messages.append({"role": "user",', system))
    options = [f"--scenario={name}" for name in ("clock", "redacted-thinking", "non-ascii")]
    assert run_agent("", UPDATE, *options).exit_code == 0
    result = run_agent("date", *options)
    assert result.exit_code == 1
    pytest.LineMatcher(result.stdout.splitlines()).fnmatch_lines(["  Not in the baseline: *system: Today is day"])


def test_finding_of_one_combination_is_known_in_another():
    run_agent("date", UPDATE, scenario="interleaved+non-ascii")
    assert run_agent("date", scenario="interleaved+text-blocks").exit_code == 0
    run_agent("", UPDATE, scenario="interleaved+text-blocks")
    assert [entry["scopes"] for entry in read_entries()] == [["run combined"]]


@pytest.mark.parametrize(("option", "value"), [("--max-examples", 1), ("--max-time", 1e-6)])
def test_limited_search_lists_an_entry_that_it_did_not_find_and_keeps_it(option, value):
    entry = write_entry("fuzz")
    options = [option, value, *(["--no-faults"] if value == 1 else []), "--seed", 1, "--baseline", "known.json", UPDATE]
    result = invoke("fuzz", *options, "--", sys.executable, "-S", "agent.py")
    assert f"kept because {option} limited the search:\n  rejected  tools-changed" in result.stdout
    assert read_entries() == [entry]


@pytest.mark.parametrize(
    ("scope", "expected"), [("fuzz", "1 known finding, 0 new"), ("run plain", "0 known findings, 1 new")]
)
def test_entry_covers_other_kinds_only_in_a_search(scope, expected):
    write_entry(scope)
    baseline = Baseline(Path("known.json"), is_update=False)
    baseline.record_scope(scope, [Change("altered", "tools-changed", "tools: plot")], "complete")
    assert expected in baseline.finish_run(lambda scope: False).summary


def test_update_keeps_what_was_saved_during_the_run():
    baseline = Baseline(Path("known.json"), is_update=True)
    entry = write_entry("pytest test_a.py::test_a")
    baseline.record_scope("run plain", [Change("lost", "thinking-dropped", "messages")], "complete")
    baseline.finish_run(lambda scope: False)
    assert read_entries()[1:] == [entry]


def test_client_with_a_known_loss_may_give_up_at_a_fault():
    options = ["--scenario", "model-outage"]
    assert run_agent("drop", UPDATE, *options).exit_code == 0
    assert run_agent("drop", *options).exit_code == 0


def test_fuzz_searches_past_known_findings():
    arguments = ["fuzz", "--max-examples", 4, "--no-faults", "--baseline", "known.json"]
    command = ["--", sys.executable, "-S", "agent.py", "date"]
    assert invoke(*arguments, "--seed", 1, UPDATE, *command).exit_code == 0
    assert invoke(*arguments, "--seed", 2, *command).exit_code == 0
    assert not Path("thinkcheck-failures").exists()


def test_known_finding_does_not_hide_an_unsupported_request(mock):
    chat = Chat(mock).add_turns(1)
    chat.send(list(map(without_thinking, chat.messages)))
    Chat(mock).send(
        tools=[{"name": "deep", "input_schema": {"type": "object", "default": json.loads("[" * 600 + "]" * 600)}}]
    )
    report = Baseline(Path("known.json"), is_update=True).filter_report("serve", mock.report())
    assert (report.verdict, report.reason_code) == ("inconclusive", "unsupported-request")


def test_audited_file_is_identified_relative_to_the_baseline(tmp_path, monkeypatch):
    Path("logs").mkdir()
    for name in ("a.jsonl", "b.jsonl"):
        DATED_PROMPT.copy(Path("logs", name))
    assert invoke("audit", "--baseline", "known.json", UPDATE, "logs").exit_code == 0
    assert read_entries()[0]["scopes"] == ["audit logs/a.jsonl", "audit logs/b.jsonl"]
    monkeypatch.chdir("logs")
    Path("b.jsonl").unlink()
    result = invoke("audit", "--baseline", "../known.json", tmp_path / "logs")
    assert result.exit_code == 0
    assert "in audit logs/b.jsonl" in result.stdout


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"name": "package"}', "not a valid baseline"),
        ("<<<<<<< HEAD\n{}", "not JSON"),
        ('{"format": "thinkcheck-baseline", "version": 2, "findings": []}', "format version 2"),
        ('{"format": "thinkcheck-baseline", "version": 1, "findings": [{"kind": "lost"}]}', "cause"),
        ('{"format": "thinkcheck-baseline", "version": 1, "findings": [{"kind": "Lost"}]}', "'Lost'"),
    ],
)
def test_invalid_baseline_is_a_usage_error_and_is_not_overwritten(text, expected):
    Path("known.json").write_text(text)
    result = run_agent("date", UPDATE)
    assert (result.exit_code, Path("known.json").read_text()) == (2, text)
    assert expected in result.stderr


def test_missing_baseline_is_a_usage_error():
    assert "There is no baseline" in run_agent("date").stderr
    assert "requires --baseline" in invoke("audit", UPDATE, DATED_PROMPT).stderr


def test_markdown_has_the_finding_its_rerun_line_and_what_was_not_exercised():
    run_agent("date", UPDATE)
    assert run_agent("mode", "--markdown", "summary.md").exit_code == 1
    pytest.LineMatcher(Path("summary.md").read_text().splitlines()).fnmatch_lines(
        [
            "## thinkcheck: broken",
            "**rejected system-changed** in `plain`",
            "  Fix: *",
            "  Rerun: thinkcheck run --scenario plain -- *",
            "### Baseline",
            "*system: Today is day  in run plain",
            "### Not exercised",
            "- `streaming`: If your application streams*",
        ]
    )


def test_markdown_replaces_only_an_empty_file_or_its_own_summary():
    summary = Path("summary.md")
    summary.touch()
    for _ in range(2):
        assert invoke("audit", "--markdown", summary, DATED_PROMPT).exit_code == 1
    summary.write_text(text := summary.read_text() + "Coverage: 90%\n")
    assert invoke("audit", "--markdown", summary, DATED_PROMPT).exit_code == 2
    assert summary.read_text() == text


def test_markdown_keeps_user_text_in_code_and_fits_a_comment():
    def create_result(number):
        message = "```\n<img src=x>" + "x" * 9000
        finding = Finding(kind="lost", cause="a", request=1, path="", message=message, fix="", locations=[str(number)])
        return ResultSummary(f"`<b>\n{number}", "broken", "", [finding], [finding], [], "pytest -k one")

    gaps = [NotExercised("<i>", "Declare <b> as `<u>`.", "tool")]
    text = render_markdown("broken", 0, list(map(create_result, range(500))), gaps).decode()
    assert "in `` `<b>\\n0 ``\n\n````text\n" in text
    assert "- `tool <i>`: Declare \\<b\\> as `<u>`.\n" in text
    assert "\n  Rerun: pytest -k one\n" in text
    assert len(text) < 65_536


def test_markdown_with_long_names_and_escaped_text_fits_a_comment():
    results = []
    for number in range(400):
        locations = [f"{number // 10} {index}" + "\0" * 200 for index in range(9)]
        finding = Finding(kind="lost", cause="a", request=1, path="", message="\0" * 9000, fix="", locations=locations)
        results.append(ResultSummary(f"{number}" + "\0" * 200, "failed", "\0" * 9000, [finding], [finding], []))
    assert len(render_markdown("broken", 0, results, []).decode()) < 65_536


def test_proxy_passes_with_its_known_findings():
    port = find_free_port()
    with drop_input_transformations(f"http://127.0.0.1:{port}") as url:
        arguments = ["proxy", url, "--port", port, "--max-examples", 1, "--no-stream", "--baseline", "known.json"]
        assert invoke(*arguments, UPDATE, "--seed", 1).exit_code == 0
        assert [entry["cause"] for entry in read_entries()] == ["transformations-withheld"]
        assert invoke(*arguments, "--seed", 2).exit_code == 0
