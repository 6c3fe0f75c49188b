"""`thinkcheck record`, `replay`, `audit` and `convert`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from support.cli import THINKCHECK, run_thinkcheck
from support.client import Chat
from support.upstream import KEY, record_chat
from thinkcheck import cassettes
from thinkcheck.cli import main

# Runs a conversation with one system prompt for each argument.
AGENT = f"""
import os, sys, types
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from support.client import Chat
server = types.SimpleNamespace(url=os.environ["ANTHROPIC_BASE_URL"])
chat = Chat(server, headers={{"x-api-key": os.environ["ANTHROPIC_API_KEY"]}})
print("key:", os.environ["ANTHROPIC_API_KEY"][:10])
for system in sys.argv[1:]:
    chat.add_turn(system=system)
"""


def build_agent_command(*systems):
    return ["--", sys.executable, "-c", AGENT, *systems]


def restore_hangup():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def invoke_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_record_then_replay_with_a_command(path, upstream, tmp_path):
    options = {"env": os.environ | {"ANTHROPIC_API_KEY": KEY, "DAY": "Monday"}}
    redact, report = ["--redact-env", "DAY"], tmp_path / "report.json"
    recorded = run_thinkcheck(
        "record", path, "--upstream", upstream.url, *redact, *build_agent_command("Monday", "Monday"), **options
    )
    assert (recorded.returncode, upstream.requests[0][1]["x-api-key"]) == (0, KEY)
    assert f"Recorded 2 exchanges in {path}" in recorded.stdout
    assert "Monday" not in path.read_text()
    replayed = run_thinkcheck("replay", path, *redact, *build_agent_command("Monday", "Monday"), **options)
    assert (replayed.returncode, replayed.stdout.splitlines()[0]) == (0, "key: thinkcheck")
    edited = run_thinkcheck(
        "replay", path, *redact, "--json", report, *build_agent_command("Monday", "Tuesday"), **options
    )
    assert (edited.returncode, json.loads(report.read_bytes())["findings"][0]["cause"]) == (1, "system-changed")
    missed = run_thinkcheck("replay", path, *build_agent_command("Friday"))
    assert missed.returncode == 3
    assert "`thinkcheck record CASSETTE --upstream URL --record-mode all`" in missed.stdout
    assert len(upstream.requests) == 2


def test_failed_command_preserves_the_cassette_and_prints_its_finding(path, upstream):
    record_chat(path)
    before = path.read_bytes()
    result = run_thinkcheck("record", path, "--upstream", upstream.url, *build_agent_command("Monday", "Tuesday"))
    assert (result.returncode, path.read_bytes()) == (1, before)
    assert result.stderr.index("rejected  system-changed") < result.stderr.index("Traceback")
    assert "cassette.partial.json" in result.stdout


def test_record_without_a_command_runs_until_sigterm(path, upstream):
    record_chat(path, 1)
    command = [*THINKCHECK, "record", path, "--upstream", upstream.url, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(word for word in process.stdout.readline().split() if word.startswith("http"))
            Chat(SimpleNamespace(url=url)).add_turns(3)
        finally:
            process.send_signal(signal.SIGTERM)
        assert "Recorded 3 exchanges" in process.communicate(timeout=30)[0]
    assert (process.returncode, cassettes.audit(path)[0].report.requests) == (0, 3)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGHUP")
def test_hangup_does_not_replace_a_cassette(path, upstream):
    record_chat(path, 3)
    original = path.read_bytes()
    command = [*THINKCHECK, "record", path, "--upstream", upstream.url, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=restore_hangup) as process:
        try:
            Chat(SimpleNamespace(url=process.stdout.readline().split()[-1])).add_turns(1)
        finally:
            process.send_signal(signal.SIGHUP)
        process.communicate(timeout=30)
    assert (path.read_bytes(), path.with_name("cassette.partial.json").exists()) == (original, True)


@pytest.mark.skipif(sys.platform != "linux", reason="descendants are listed only on Linux")
@pytest.mark.parametrize("is_killed", [False, True])
def test_replay_leaves_no_process_running(path, is_killed):
    record_chat(path, 1)
    # The watchdog learns of the command just after it starts. A timeout also kills a descendant in another session.
    script = "sleep 600 & sleep 1; echo started; wait" if is_killed else "setsid sleep 600 & echo started; wait"
    command = [*THINKCHECK, "replay", path, "--timeout", "600" if is_killed else "2", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "started\n"
        if is_killed:
            process.kill()
        # The pipe stays open for as long as any descendant runs.
        process.communicate(timeout=30)


def test_audit_exit_status_follows_the_worst_result(tmp_path, upstream):
    record_chat(tmp_path / "short.json", 1)
    assert invoke_cli("audit", tmp_path).exit_code == 3
    record_chat(tmp_path / "good.json")
    assert invoke_cli("audit", tmp_path).exit_code == 0
    with cassettes.record(tmp_path / "edited.json", upstream.url) as recorder:
        Chat(recorder).add_turns(1).send(system="New")
    assert invoke_cli("audit", tmp_path).exit_code == 1
    assert invoke_cli("audit", tmp_path, "--allow", "system-changed").exit_code == 0
    (tmp_path / "cut.json").write_text('{"interactions": [')
    result = invoke_cli("audit", tmp_path, "--json", tmp_path / "out" / "r", "--junit", tmp_path / "out" / "j")
    assert (result.exit_code, "cut.json" in result.stderr, "system-changed" in result.stdout) == (2, True, True)
    report = json.loads((tmp_path / "out" / "r").read_bytes())
    assert [Path(finding["file"]).name for finding in report["findings"]] == ["edited.json"]
    assert [Path(item["path"]).name for item in report["unreadable"]] == ["cut.json"]


def test_bad_usage_is_status_2_with_a_reason(path, tmp_path):
    for arguments, reason in [
        (["replay", path], "No such file"),
        (["audit", tmp_path], "no recording"),
        (["convert", path, tmp_path / "b.yaml"], "No such file"),
        (["record", path, "--upstream", "nowhere"], "base URL"),
        (["record", tmp_path, "--upstream", "http://127.0.0.1:9"], "it is a directory"),
        (["record", path, "--upstream", "http://127.0.0.1:9", "--port", "9"], "where the relay would listen"),
        (["replay", path, "--redact-pattern", "("], "invalid regular expression"),
        (["replay", path, "--redact-env", "THINKCHECK_UNSET"], "not set"),
    ]:
        result = invoke_cli(*arguments)
        assert (result.exit_code, reason in result.stderr) == (2, True), arguments


@pytest.mark.parametrize("option", ["--json", "--junit", "--html"])
def test_report_replaces_a_report_and_never_a_cassette(path, tmp_path, option):
    record_chat(path)
    before = path.read_bytes()
    rejected = invoke_cli("audit", option, path, path)
    assert (rejected.exit_code, path.read_bytes()) == (2, before)
    assert "not overwritten" in rejected.output
    assert [invoke_cli("audit", option, tmp_path / "report", path).exit_code for _ in range(2)] == [0, 0]


def test_report_does_not_replace_the_cassette_just_recorded(path, upstream):
    assert (
        run_thinkcheck(
            "record", path, "--upstream", upstream.url, "--json", path, *build_agent_command("a", "a")
        ).returncode
        == 2
    )
    assert len(json.loads(path.read_bytes())["exchanges"]) == 2


@pytest.mark.parametrize("is_reset", [False, True])
def test_swallowed_400_does_not_replace_a_cassette(path, upstream, is_reset):
    record_chat(path)
    before = path.read_bytes()
    with cassettes.record(path, upstream.url) as recorder:
        assert Chat(recorder, system="Monday").add_turns(1).send(system="Tuesday").status == 400
        if is_reset:
            recorder.registry.reset_workspace("")
    assert path.read_bytes() == before
    assert recorder.failure == "a request was rejected (system-changed)"


def test_convert_rejects_an_unsupported_target_format(path, tmp_path):
    record_chat(path)
    assert "writes no .har" in invoke_cli("convert", path, tmp_path / "out.har").output
    assert not (tmp_path / "out.har").exists()


def test_first_recording_that_fails_is_not_replayed_by_once(path, upstream):
    with pytest.raises(ZeroDivisionError), cassettes.record(path, upstream.url) as recorder:
        Chat(recorder).add_turns(1) and 1 / 0
    assert [item.name for item in path.parent.iterdir()] == ["cassette.partial.json"]
    record_chat(path, options={"record_mode": "once"})
    assert [item.name for item in path.parent.iterdir()] == ["cassette.json"]
    assert len(json.loads(path.read_bytes())["exchanges"]) == 3


def test_sigkill_while_recording_preserves_completed_exchanges(path, upstream):
    command = [*THINKCHECK, "record", path, "--upstream", upstream.url, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as recorder:
        Chat(SimpleNamespace(url=recorder.stdout.readline().split()[-1])).add_turns(3)
        recorder.kill()
    assert not path.exists()
    with cassettes.replay(path.with_name("cassette.partial.json")) as replay_server:
        Chat(replay_server).add_turns(3)
    replay_server.assert_intact()
