import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.cli import AGENT, run_thinkcheck
from support.client import MODEL, Chat, post_messages, user_message
from support.platforms import post_to_platform
from thinkcheck import cassettes
from thinkcheck.mockserver import FAULT_SCENARIOS, MockServer
from thinkcheck.mockserver.configuration import find_configuration, read_assignment

DOCUMENTED_EXAMPLE = re.search(
    r"```toml\n(.*?)```", (Path(__file__).parents[2] / "docs/configuration.md").read_text(), re.S
)[1]


def write_configuration(directory, text):
    (directory / "pyproject.toml").write_text(f"[tool.thinkcheck]\n{text}\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_documented_example_loads_in_each_encoding(tmp_path, encoding):
    (tmp_path / "pyproject.toml").write_text(DOCUMENTED_EXAMPLE, encoding, newline="\r\n")
    configuration = find_configuration(tmp_path)
    assert configuration.serve.port == 9000
    with MockServer(**configuration.settings) as mock:
        Chat(mock, model="house-model", betas=["house-beta-2027-01-01"]).add_turns(2)
    assert (mock.report().verdict, mock.report().notes) == ("intact", [])


def test_nearest_table_is_used_and_paths_are_relative_to_it(tmp_path):
    inner = tmp_path / "middle" / "inner"
    inner.mkdir(parents=True)
    write_configuration(tmp_path, "seed = 1\naccount = 'drop'")
    write_configuration(inner.parent, "seed = 2\nserve.script_file = 'script.yaml'")
    (inner / "pyproject.toml").write_text("not even [ TOML")
    configuration = find_configuration(inner)
    assert (configuration.settings, configuration.serve.script_file) == ({"seed": 2}, str(inner.parent / "script.yaml"))


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("tool = ['a']", "There is no setting `tool`. Did you mean `tools`?"),
        ("max-tool-calls = 1", "Did you mean `max_tool_calls`?"),
        ("zzz = 1", "Choose from: account, "),
        ("serve.prot = 1", "Did you mean `port`?"),
        ("port = 1", "`port` belongs in [tool.thinkcheck.serve]"),
        ("allow = ['system-change']", "`allow`: 'system-change' is neither a kind nor a cause"),
        ("models = {a = 'claude-opus-55'}", "Did you mean `claude-opus-5-5`?"),
        (f"models = {{{MODEL} = 'claude-opus-5'}}", "cannot redefine"),
        ("scenarios = ['plane']", "There is no scenario 'plane'"),
        ("faults = 'yes'", "at `$.faults`"),
        ("tools = [", "this is not TOML"),
    ],
)
def test_invalid_table_error_names_the_file_and_suggests_a_fix(tmp_path, text, expected_error):
    write_configuration(tmp_path, text)
    with pytest.raises(ValueError, match=re.escape(expected_error)) as exc_info:
        find_configuration(tmp_path)
    assert str(exc_info.value).startswith(str(tmp_path / "pyproject.toml"))


@pytest.mark.parametrize("key", [field.name for field in dataclasses.fields(MockServer)])
@pytest.mark.parametrize("value", ["1.5", "[[1]]", "2027-01-01"])
def test_setting_rejects_a_value_of_the_wrong_type(tmp_path, key, value):
    write_configuration(tmp_path, f"{key} = {value}")
    with pytest.raises(ValueError, match=f"`{key}`"):
        find_configuration(tmp_path)


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("trigger_tokens=500", {"trigger_tokens": 500}),
        ("files=*", {"files": "*"}),
        ('betas = ["a", "b"]', {"betas": ["a", "b"]}),
        ('urls={"https://a/b?c=d"=false}', {"urls": {"https://a/b?c=d": None}}),
    ],
)
def test_assignment_accepts_toml_or_an_unquoted_string(assignment, expected):
    assert read_assignment(assignment) == expected


def test_model_alias_applies_only_to_its_server(mock):
    with MockServer(models={"house": MODEL, "old": "claude-opus-4-5"}) as aliased_mock:
        chat = Chat(aliased_mock, model="house").add_turns(2)
        assert chat.send().json["model"] == "house"
        assert chat.send(model=MODEL).status == 200
        assert chat.send(system="Changed.").status == 400
        assert [block["type"] for block in post_to_platform(aliased_mock, "foundry", model="old").content] == ["text"]
        assert aliased_mock.report().notes == []
        assert post_messages(mock, [user_message("Hi")], model="house").status == 404


def test_model_alias_is_recorded_and_replayed(tmp_path):
    path, models = tmp_path / "cassette.json", {"house": MODEL}
    with MockServer(models=models) as upstream, cassettes.record(path, upstream.url, models=models) as recorder:
        Chat(recorder, model="house").add_turns(2)
    with cassettes.replay(path, models=models) as replayer:
        Chat(replayer, model="house").add_turns(2)
    assert (recorder.report().verdict, replayer.report().verdict) == ("intact", "intact")


def test_command_line_options_override_the_file(tmp_path):
    def run_scenarios(*options):
        result = run_thinkcheck("run", "--json", "out.json", *options, "--", *AGENT, "drop-block", cwd=tmp_path)
        scenarios = json.loads((tmp_path / "out.json").read_text())["scenarios"]
        return result, [(scenario["name"], scenario["status"]) for scenario in scenarios]

    write_configuration(tmp_path, "tools = ['lookup']\nallow = ['system-changed']\nscenarios = ['parallel-calls']")
    assert run_scenarios()[1] == [("parallel-calls", "intact")]
    assert run_scenarios("--no-tools")[1] == [("parallel-calls", "skipped")]
    result, scenarios = run_scenarios("--set", "allow=lost", "--scenario", "plain", "--seed", 0)
    assert scenarios == [("plain", "broken")]
    assert "Rerun: thinkcheck run --scenario plain --seed 0 --set allow=lost -- " in result.stdout


@pytest.mark.parametrize("command", ["serve", "run true", "fuzz true", "audit .", "replay a", "proxy url --port 1"])
def test_every_command_rejects_an_invalid_file(tmp_path, command):
    (tmp_path / "other.toml").write_text("[tool.thinkcheck]\nalow = []")
    name, *arguments = command.split()
    result = run_thinkcheck(name, "--config", "other.toml", *arguments, cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr == "Error: other.toml, [tool.thinkcheck]: There is no setting `alow`. Did you mean `allow`?\n"


def test_help_reads_no_file_and_does_not_import_the_mock(tmp_path):
    write_configuration(tmp_path, "broken")
    command = [sys.executable, "-X", "importtime", "-m", "thinkcheck.cli", "run", "--help"]
    imported = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "thinkcheck.cli.options" in imported
    assert not re.search(r"thinkcheck\.(mockserver|wire|findings)|msgspec|aiohttp", imported)


TESTS = """
    import pytest

    def test_unrelated():
        pass

    def test_file(messages_api, request):
        assert (messages_api.tools, messages_api.seed) == (("lookup",), 7)

    @pytest.mark.thinkcheck(seed=8)
    def test_marker(messages_api):
        assert (messages_api.tools, messages_api.seed) == (("lookup",), 8)

    @pytest.mark.thinkcheck(tool=["a"])
    def test_misspelt(messages_api):
        pass
"""


def test_marker_overrides_the_file(pytester):
    pytester.makepyfile(TESTS)
    write_configuration(pytester.path, "tools = ['lookup']\nseed = 7\nallow = ['no-requests']")
    result = pytester.runpytest_inprocess("-p", "no:asyncio")
    result.assert_outcomes(passed=3, errors=1)
    result.stdout.fnmatch_lines(["*no setting `tool`. Did you mean `tools`?"])
    write_configuration(pytester.path, "sede = 7")
    result = pytester.runpytest_inprocess("-p", "no:asyncio")
    result.assert_outcomes(passed=1, errors=3)
    result.stdout.fnmatch_lines(["*pyproject.toml*Did you mean `seed`?"])


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("", [], ["plain"]),
        ("faults = true", [], ["plain", *FAULT_SCENARIOS]),
        ("", ["--thinkcheck-faults"], ["plain", *FAULT_SCENARIOS]),
        ("faults = true", ["--thinkcheck-scenario=stall"], ["stall"]),
    ],
)
def test_plugin_parametrizes_the_configured_scenarios(pytester, text, options, expected):
    pytester.makepyfile("def test_it(thinkcheck_scenario): pass")
    write_configuration(pytester.path, f"scenarios = ['plain']\n{text}")
    result = pytester.runpytest_inprocess("-p", "no:asyncio", "--collect-only", "-q", *options)
    assert re.findall(r"test_it\[(.*)\]", result.stdout.str()) == expected
