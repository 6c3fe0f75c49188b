"""Scripts, the control routes, workspaces and the server's origin checks."""

import json
import re
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from support.client import (
    HEADERS,
    LOOKUP,
    REDACTED,
    THINK,
    Chat,
    post_messages,
    send_request,
    text_block,
    thinking_block,
    tool_call,
    user_message,
)
from support.verdicts import get_note_causes
from thinkcheck.mockserver import MockServer
from thinkcheck.mockserver.environment import get_environment_changes


def send_control_request(mock, route, body=None, **headers):
    method = "GET" if route == "report" else "POST"
    return send_request(f"{mock.url}/_thinkcheck/{route}", method, body and json.dumps(body).encode(), headers)


def test_mock_fills_in_ids_signatures_and_the_stop_reason(mock):
    mock.script(
        [{"content": [thinking_block("Hmm"), REDACTED, tool_call(word="a")]}, {"content": [text_block("Done")]}]
    )
    first, second = (post_messages(mock, [user_message("Hi")], tools=[LOOKUP]).json for _ in range(2))
    thinking, redacted, call = first["content"]
    assert thinking["thinking"] == "Hmm"
    assert min(len(thinking["signature"]), len(redacted["data"])) >= 700
    assert (call["id"][:6], call["input"], first["stop_reason"]) == ("toolu_", {"word": "a"}, "tool_use")
    assert (second["content"], second["stop_reason"]) == ([text_block("Done")], "end_turn")


def test_rejected_request_consumes_no_scripted_reply(mock):
    mock.script({"content": [text_block("Kept")]})
    assert post_messages(mock, []).status == 400
    assert post_messages(mock, [user_message("Hi")]).content == [text_block("Kept")]


@pytest.mark.parametrize(
    ("reply", "expected_error"),
    [
        ({}, "needs `content` or `error`"),
        ({"contents": []}, "unknown field `contents`"),
        ({"error": {"status": 418}}, "must be one of"),
        ({"content": [{"type": "text"}]}, "content.0.text.text: Field required"),
        ({"content": [{"type": "txt"}]}, "Input tag 'txt'"),
        ({"content": [text_block("")]}, "non-empty"),
    ],
)
def test_invalid_script_is_rejected_entirely_with_its_path(mock, reply, expected_error):
    replies = [{"content": [text_block("Good")]}, reply]
    with pytest.raises(ValueError, match=rf"{expected_error}.*\$\[1\]"):
        mock.script(replies)
    assert expected_error in send_control_request(mock, "replies", replies).error
    assert post_messages(mock, [user_message("Hi")]).content != [text_block("Good")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_replies_route_accepts_bom_and_crlf(mock, encoding):
    data = (
        json.dumps([{"content": [text_block("é")]}], indent=2, ensure_ascii=False)
        .replace("\n", "\r\n")
        .encode(encoding)
    )
    assert send_request(f"{mock.url}/_thinkcheck/replies", "POST", data).status == 200
    assert post_messages(mock, [user_message("Hi")]).content == [text_block("é")]


def test_script_report_and_reset_work_over_http(mock):
    assert send_control_request(mock, "replies", [{"content": [THINK, text_block("Scripted")]}]).status == 200
    chat = Chat(mock)
    assert chat.add_turn()[1] == text_block("Scripted")
    chat.send(system="New")
    report = send_control_request(mock, "report").json
    assert (report["verdict"], report["requests"], report["blocks_checked"], report["notes"]) == ("broken", 2, 1, [])
    assert {"kind", "cause", "request", "path", "message", "fix", "basis"} <= report["findings"][0].keys()
    send_control_request(mock, "replies", [{"error": {"status": 529}}])
    assert send_control_request(mock, "reset").status == 200
    assert send_control_request(mock, "report").json["requests"] == 0
    assert post_messages(mock, [user_message("Hi")]).status == 200


def test_workspaces_have_their_own_ledger_script_and_routes(mock):
    intact, broken = (SimpleNamespace(url=f"{mock.url}/w/{name}") for name in ("good", "bad"))
    send_control_request(broken, "replies", [{"content": [THINK, text_block("Only for bad")]}])
    Chat(intact).add_turns(2)
    chat = Chat(broken)
    assert chat.add_turn()[1] == text_block("Only for bad")
    chat.send(system="New")
    verdicts = [send_control_request(workspace, "report").json["verdict"] for workspace in (intact, broken, mock)]
    assert verdicts == ["intact", "broken", "inconclusive"]


def test_cross_origin_request_is_not_recorded(mock):
    assert post_messages(mock, [user_message("Hi")], headers={"origin": "https://evil.example"}).status == 403
    assert mock.report().requests == 0


def test_server_listens_on_loopback_only_inside_its_block():
    mock = MockServer()
    with pytest.raises(RuntimeError, match="with MockServer"):
        _ = mock.url
    with mock:
        url = mock.url
        assert urlsplit(url).hostname == "127.0.0.1"
    with pytest.raises(ConnectionRefusedError):
        send_request(url)


def test_messages_route_works_without_v1(mock):
    assert post_messages(mock, [user_message("Hi")], path="/messages").status == 200


def test_unsupported_route_is_rejected_with_the_platform_name(mock):
    reply = send_request(f"{mock.url}/model/anthropic.claude-opus-5-5/something-else", "POST", b"{}", HEADERS)
    assert re.search("does not model .*Amazon Bedrock", reply.error)
    assert get_note_causes(mock) == ["unmodelled"]


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"allow": ["system-chnged"]}, "Did you mean 'system-changed'"),
        ({"scenario": "nope"}, "Choose from: plain"),
        ({"account": "strict"}, "enforce, allow, drop"),
    ],
)
def test_invalid_option_lists_the_valid_values(options, expected_error):
    with pytest.raises(ValueError, match=expected_error):
        MockServer(**options)


def test_environment_contains_no_real_credential():
    secrets = [
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_AUTH_TOKEN",
        "ANTHROPIC_CUSTOM_HEADERS",
        "ANTHROPIC_AWS_API_KEY",
        "CLAUDE_CODE_OAUTH_TOKEN",
        "MYAPP_ANTHROPIC_KEY",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AWS_PROFILE",
        "AWS_BEARER_TOKEN_BEDROCK",
        "GOOGLE_APPLICATION_CREDENTIALS",
        "AZURE_CLIENT_SECRET",
        "ANTHROPIC_API_BASE",
    ]
    current = dict.fromkeys(secrets, "real") | {"LLM": "sk-ant-real", "ANTHROPIC_MODEL": "kept", "no_proxy": "intranet"}
    merged = current | get_environment_changes("http://127.0.0.1:1", current)
    assert not [name for name, value in merged.items() if value and "real" in value]
    assert (merged["ANTHROPIC_MODEL"], merged["no_proxy"]) == ("kept", "intranet,127.0.0.1")
    assert {merged[f"ANTHROPIC_{name}"] for name in ("BASE_URL", "API_URL", "API_BASE")} == {"http://127.0.0.1:1"}
