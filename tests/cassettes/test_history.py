"""`history=`: a new release resumes saved conversations that have real signatures."""

import json
import sys

import anthropic  # noqa: F401 - pytester would unload it, and it is slow to import again
import pytest

from support.cli import run_thinkcheck
from support.client import LOOKUP, Chat, post_messages, user_message, without_thinking
from support.logs import build_exchanges, build_requests, build_thinking, list_causes, list_pairs, write_lines
from thinkcheck.mockserver import MockServer
from thinkcheck.mockserver.configuration import find_configuration

RESUMED = build_requests()[-1]
SAVED = RESUMED | {"messages": RESUMED["messages"][:-1]}
FIELDS = {"system": SAVED["system"], "tools": SAVED["tools"]}


def resume_conversation(history, messages=RESUMED["messages"], **changes):
    with MockServer(history=history, tools=[]) as mock:
        status = post_messages(mock, messages, **FIELDS | changes).status
    return status, mock.report()


def test_unchanged_conversation_continues(tmp_path):
    with MockServer(history=SAVED, tools=[]) as mock:
        chat = Chat(mock, **FIELDS)
        chat.messages = list(RESUMED["messages"])
        chat.add_turns(2).send()
    assert (mock.report().verdict, mock.report().blocks_checked) == ("intact", 5)


def test_history_is_a_file_a_directory_a_log_or_json_text(tmp_path):
    (tmp_path / "rows").mkdir()
    for name, row in (("a", SAVED), ("b", build_requests("b", system="Other")[-1])):
        (tmp_path / "rows" / f"{name}.json").write_text(json.dumps(row))
    log = write_lines(tmp_path / "log.jsonl", list_pairs(build_exchanges(count=3)))
    for history in (tmp_path / "rows" / "a.json", str(tmp_path / "rows"), [log], [json.dumps(SAVED)]):
        status, report = resume_conversation(history)
        assert (status, report.verdict, report.blocks_checked) == (200, "intact", 3)


@pytest.mark.parametrize(
    ("changes", "cause", "old_value"),
    [
        ({"system": "New release"}, "system-changed", "Today is Monday."),
        ({"tools": [LOOKUP | {"description": "New"}]}, "tools-changed", LOOKUP["description"]),
        ({"messages": [user_message("New"), *RESUMED["messages"][1:]]}, "message-edited", "Question 0 of a"),
        ({"messages": list(map(without_thinking, RESUMED["messages"]))}, "thinking-dropped", "thinking#1"),
    ],
)
def test_changed_release_gets_the_old_value_and_the_recipe(changes, cause, old_value):
    (finding,) = resume_conversation(SAVED, **changes)[1].findings
    assert (finding.cause, finding.recipe) == (cause, "docs/cookbook.md#ship-a-new-system-prompt")
    assert old_value in finding.message


def test_signature_outside_the_history_is_rejected():
    status, report = resume_conversation(SAVED, build_requests("other")[1]["messages"])
    assert (status, list_causes(report)) == (400, ["signature-unknown"])


def test_report_says_if_no_saved_conversation_was_resumed():
    def list_gaps(messages):
        return [gap.name for gap in resume_conversation(SAVED, messages)[1].not_exercised]

    assert "history" in list_gaps([user_message("A new conversation")])
    assert "history" not in list_gaps(RESUMED["messages"])


def test_each_workspace_and_reset_has_the_history():
    with MockServer(history=SAVED, tools=[]) as mock:
        for _ in range(2):
            for workspace in (mock, mock.in_workspace("other")):
                workspace.reset()
                assert post_messages(workspace, RESUMED["messages"], **FIELDS).status == 200
                assert workspace.report().blocks_checked == 3


@pytest.mark.parametrize(
    ("history", "problem"),
    [
        ("missing.json", "missing.json"),
        (build_requests(thinks=False)[-1], "no signed thinking"),
        ({"messages": [{"role": "robot", "content": [build_thinking("a")]}]}, "entry 1.*messages.0.role"),
        ({"rows": SAVED["messages"]}, "It takes request bodies"),
        ([7], "a path or a request body"),
    ],
)
def test_unusable_history_is_an_error(history, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        MockServer(history=history)


def test_configured_path_is_relative_to_its_file(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.thinkcheck]\nhistory = "saved.json"\n')
    (tmp_path / "saved.json").write_text(json.dumps(SAVED))
    assert resume_conversation(find_configuration(tmp_path).settings["history"])[0] == 200


SEND_REQUEST = """
import os, sys, urllib.request
headers = {"x-api-key": "dummy", "anthropic-version": "2023-06-01"}
url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
urllib.request.urlopen(urllib.request.Request(url, sys.argv[1].encode(), headers))
"""


def test_run_takes_the_history(tmp_path):
    (tmp_path / "saved.json").write_text(json.dumps(SAVED))
    command = [sys.executable, "-c", SEND_REQUEST, json.dumps(RESUMED | {"system": "New release"})]
    result = run_thinkcheck("run", "--scenario", "interleaved", "--history", "saved.json", *command, cwd=tmp_path)
    assert result.returncode == 1
    assert "Today is Monday." in result.stdout
    assert "--history saved.json" in result.stdout


@pytest.mark.parametrize(
    ("request_body", "status"), [(RESUMED, 0), (RESUMED | {"system": "New release"}, 1), (build_requests()[0], 3)]
)
def test_default_run_needs_only_one_resumed_request(tmp_path, request_body, status):
    (tmp_path / "saved.json").write_text(json.dumps(SAVED))
    command = [sys.executable, "-c", SEND_REQUEST, json.dumps(request_body)]
    result = run_thinkcheck("run", "--history", "saved.json", "--", *command, cwd=tmp_path)
    assert result.returncode == status
    assert "--scenario" not in result.stdout


def test_marker_path_is_relative_to_the_module(pytester):
    directory = pytester.mkdir("release")
    (directory / "saved.json").write_text(json.dumps(SAVED))
    (directory / "test_release.py").write_text(
        "import anthropic, pytest\n"
        '@pytest.mark.thinkcheck(history="saved.json", tools=[])\n'
        f"def test_resume(messages_api):\n    anthropic.Anthropic().messages.create(**{RESUMED!r})\n"
    )
    pytester.runpytest_inprocess("-p", "no:asyncio").assert_outcomes(passed=1)
