"""The failing cases of `check_proxy`: shrinking, case files and reruns."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, settings

from support.cli import run_thinkcheck
from support.client import assistant_message, text_block, thinking_block, user_message
from support.faulty import proxies
from support.faulty.proxies import create_proxy
from support.gateways import build_json_response, create_chat_gateway, create_responses_gateway, find_free_port
from thinkcheck.strategies import CheckFailed, Conversation, ProxyCase, check_proxy, conversations
from thinkcheck.strategies.checks.proxy.case import proxy_cases
from thinkcheck.strategies.checks.proxy.case_files import SavedCase, dump_case, load_case
from thinkcheck.strategies.checks.proxy.shrinking import shrink_case

SAVED_CASE_PATH = Path(__file__).parent / "saved" / "proxy-case-v1.json"
GENERATED_CASES = proxy_cases(conversations(), "anthropic", (False, True), has_threads=True)
SEEDED = settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def list_block_types(case):
    contents = [message["content"] for message in case.conversation.messages]
    return ["string" if isinstance(content, str) else [block["type"] for block in content] for content in contents]


@SEEDED
@given(GENERATED_CASES)
def test_any_case_shrinks_to_one_plain_turn_if_all_fail(case):
    smallest = shrink_case(case, lambda candidate: True)
    assert smallest == ProxyCase(smallest.conversation)
    question, (thinking, text), next_question = list_block_types(smallest)
    assert (question, text, next_question) == ("string", "text", "string")
    assert thinking in ("thinking", "redacted_thinking")
    assert (smallest.conversation.fields, smallest.conversation.betas) == ({}, ())


def test_text_shrinks_to_character_that_fails():
    reply = assistant_message([thinking_block("Hm"), text_block("word " * 5000 + "\N{SNOWMAN}" + " word" * 100)])
    attempts = []

    def is_failing(case):
        attempts.append(case)
        return "\N{SNOWMAN}" in case.conversation.messages[1]["content"][1]["text"]

    smallest = shrink_case(ProxyCase(Conversation([user_message("Hi"), reply, user_message("More")])), is_failing)
    assert smallest.conversation.messages[1]["content"][1]["text"] == "\N{SNOWMAN}"
    assert len(attempts) < 60


@pytest.mark.parametrize("system_index", [3, 5])
@pytest.mark.parametrize("thinking_index", [1, 3])
def test_turn_is_removed_wherever_thinking_and_system_message_are(thinking_index, system_index):
    messages = [(assistant_message if index % 2 else user_message)([text_block(f"Text {index}")]) for index in range(5)]
    messages[thinking_index]["content"].insert(0, thinking_block("Hm"))
    messages.insert(system_index, {"role": "system", "content": "Rule"})
    smallest = shrink_case(ProxyCase(Conversation(messages)), lambda case: b"Rule" in case.encode_key())
    assert list_block_types(smallest) == ["string", ["thinking", "text"], "string", "string"]


def catch_failure(start_proxy, **options):
    with pytest.raises(CheckFailed) as raised:
        check_proxy(start_proxy, seed=0, **options)
    return raised.value


def test_explicit_case_loses_mutation_that_it_does_not_need():
    case = catch_failure(proxies.strip_beta_header).case
    assert (type(case.subject), case.stream, case.thread) == (Conversation, False, False)
    assert case.behavior


@pytest.mark.parametrize("phases", [[Phase.explicit, Phase.shrink], [Phase.generate, Phase.shrink]])
def test_hoisted_system_message_shrinks_to_one_turn(phases):
    case = catch_failure(proxies.hoist_system_messages, settings=settings(phases=phases)).case
    assert [message["role"] for message in case.conversation.messages] == ["user", "assistant", "user", "system"]
    assert case == ProxyCase(case.conversation)


def test_failure_that_does_not_repeat_is_reported_as_flaky():
    requests = []

    @create_proxy
    def fail_once(forward, headers, data):
        requests.append(data)
        response = forward(headers, data)
        return build_json_response(500, {}) if len(requests) == 2 else response

    assert "did not fail every time" in str(catch_failure(fail_once))


@SEEDED
@given(case=GENERATED_CASES)
def test_case_file_round_trip(case, tmp_path_factory):
    path = tmp_path_factory.mktemp("case") / "case.json"
    path.write_bytes(dump_case(SavedCase("anthropic", case)))
    assert load_case(path).case.encode_key() == case.encode_key()


def test_version_1_case_file_fails_only_defective_proxy():
    assert catch_failure(proxies.retry_without_thinking, case=SAVED_CASE_PATH).findings[0].cause == "error-hidden"
    assert check_proxy(proxies.byte_for_byte, case=str(SAVED_CASE_PATH)).examples == 1
    with pytest.raises(ValueError, match="for the front `anthropic`, not `openai`"):
        check_proxy(proxies.byte_for_byte, case=SAVED_CASE_PATH, front="openai")


def build_request(content):
    return {"model": "claude-opus-5-5", "messages": [user_message("Hi"), assistant_message(content), user_message("?")]}


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"format": "thinkcheck-scenario"}, "`format` must be"),
        ({"version": 2}, "needs a newer thinkcheck"),
        ({"streamed": True}, "Did you mean `stream`"),
        ({"front": "responses"}, "only with the front `anthropic`"),
        ({"request": {"messages": []}}, "`model`"),
        ({"request": build_request([{"text": "Hello"}])}, "`type`"),
        ({"request": build_request([{"type": "text", "text": 1}])}, "text"),
        ({"request": build_request("Hello") | {"stream": True}}, "top level"),
        ({"mutation": {"steps": [["sliding-windows", 0]]}}, "Did you mean `sliding-window`"),
        ({"mutation": {"steps": [["system-prompt-rerendered", 9]]}}, "at index 9"),
    ],
)
def test_invalid_case_file_is_rejected(fields, expected_message, tmp_path):
    path = tmp_path / "case.json"
    path.write_text(json.dumps(json.loads(SAVED_CASE_PATH.read_bytes()) | fields))
    with pytest.raises(ValueError, match=f"case.json is not a valid case file: .*{expected_message}"):
        load_case(path)


def test_rerun_line_reproduces_failure_until_gateway_is_fixed(tmp_path):
    port, proxy_port, directory = find_free_port(), find_free_port(), tmp_path / "saved cases"
    options = ["--port", port, "--front", "responses", "--no-stream", "--max-examples", 1, "--save", directory]
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "THINKCHECK_PROXY_KEY": "proxy-key",
        "THINKCHECK_HEADER_X_TEAM": "owls",
    }

    def drop_redacted_thinking(block):
        return json.dumps(block) if block["type"] == "thinking" else ""

    with create_responses_gateway(drop_redacted_thinking)(f"http://127.0.0.1:{port}", proxy_port) as url:
        output = run_thinkcheck("proxy", url, *options, "--api-key", "proxy-key", "--header", "X-Team: owls").stdout
        assert not re.search("proxy-key|owls", output + "".join(path.read_text() for path in directory.iterdir()))
        command = re.search("Rerun: (.*)", output)[1]
        rerun = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert rerun.returncode == 1
    assert "lost  redacted-thinking-dropped" in rerun.stdout
    with create_responses_gateway()(f"http://127.0.0.1:{port}", proxy_port) as url:
        assert run_thinkcheck("proxy", url, "--port", port, "--case", directory).returncode == 0


def test_command_reports_each_withheld_field(tmp_path):
    @create_proxy
    def drop_fields(forward, headers, data):
        request = json.loads(data)
        return forward(headers, {key: request[key] for key in request.keys() - {"thread", "context_management"}})

    port, report_path = find_free_port(), tmp_path / "report.json"
    with drop_fields(f"http://127.0.0.1:{port}") as url:
        options = ["--no-stream", "--max-examples", 1, "--save", tmp_path, "--json", report_path]
        run_thinkcheck("proxy", url, "--port", port, *options)
    report = json.loads(report_path.read_text())
    assert [finding["path"] for finding in report["findings"]] == ["thread", "context_management"]
    assert sorted(report["case_files"].values()) == sorted(map(str, tmp_path.glob("proxy-field-withheld-*.json")))
    assert len(report["case_files"]) == 2
    assert [gap["name"] for gap in report["not_exercised"]] == ["streaming"]


def test_documented_case_file_runs(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "gateways.md").read_text("utf-8")
    (tmp_path / "case.json").write_text(re.search(r"```jsonc\n(.*?)```", page, re.DOTALL)[1])
    assert check_proxy(create_chat_gateway(list), case=tmp_path / "case.json").blocks_checked == 1


def test_thread_that_the_api_cannot_continue_is_not_blamed_on_the_proxy():
    result = {"type": "tool_result", "tool_use_id": "toolu_01Job", "content": "Text"}
    messages = [
        {"role": "user", "content": "Start"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "toolu_01Job", "name": "start_job", "input": {}}]},
        {"role": "user", "content": [result | {"status": "running"}]},
        {"role": "assistant", "content": [{"type": "redacted_thinking"}, {"type": "text", "text": "Started"}]},
        {"role": "user", "content": [result | {"status": "failed"}]},
    ]
    # With a server tool, a late result after the end of a turn gets `thread_not_found` (Y20).
    tools = [
        {"type": "web_search_20250305", "name": "web_search"},
        {"type": "wait_20261101", "name": "wait"},
        {"name": "start_job", "input_schema": {"type": "object"}},
    ]
    case = ProxyCase(Conversation(messages, tools=tools), thread=True)
    assert check_proxy(proxies.byte_for_byte, case=case).blocks_checked
