"""The journal's entries, its limits, and its redaction of credentials."""

import json

import pytest

from support.client import HEADERS, THINK, Chat, post_messages, send_request, text_block, user_message
from thinkcheck.cli.output.results import Result, render_html
from thinkcheck.pipeline import journal

KEY = "sk-ant-api03-" + "SECRET" * 8


def get_page(mock, query=""):
    return send_request(f"{mock.url}/_thinkcheck/journal{query}")


def test_python_and_http_return_each_request_with_response(mock):
    reply = post_messages(mock, [user_message("Hi")], system="Be brief.", headers={"X-Trace": "7"})
    post_messages(mock, [])
    first_entry, second_entry = mock.journal()
    assert (first_entry.number, first_entry.status, first_entry.conversation, first_entry.model) == (
        1,
        200,
        1,
        "claude-opus-5-5",
    )
    assert (first_entry.request.body["system"], first_entry.request.headers["x-trace"]) == ("Be brief.", "7")
    assert (first_entry.response.body, second_entry.status) == (reply.json, 400)
    assert [entry["request"]["body"] for entry in get_page(mock).json["entries"]] == [
        first_entry.request.body,
        second_entry.request.body,
    ]


def test_stream_entry_has_events_and_accumulated_message(mock):
    mock.script({"content": [text_block("Owls hoot.")]})
    reply = post_messages(mock, [user_message("Hi")], stream=True)
    (entry,) = mock.journal()
    assert (entry.streamed, entry.response.events) == (True, reply.events)
    assert entry.response.body["content"] == [text_block("Owls hoot.")]


def test_limit_and_after_select_page(mock):
    Chat(mock).add_turns(4)
    pages = [get_page(mock, query).json for query in ("?limit=3", "?after=3")]
    assert [([entry["number"] for entry in body["entries"]], body["has_more"]) for body in pages] == [
        ([1, 2, 3], True),
        ([4], False),
    ]
    assert "`after` must be a whole number" in get_page(mock, "?after=-1").error


@pytest.mark.parametrize("body", [b"\xff{", b"[" * 5000 + b"]" * 5000, b'"\\ud800"', b""], ids=range(4))
def test_invalid_json_body_is_returned_as_text(mock, body):
    send_request(f"{mock.url}/v1/messages", "POST", body, HEADERS | {"x-note": b"\xff"})
    assert get_page(mock).json["entries"][0]["request"]["body"] == body.decode(errors="replace")
    assert send_request(f"{mock.url}/_thinkcheck/inspector/raw?number=1").status == 200


def test_journal_evicts_by_count_and_reports_evictions(mock, monkeypatch):
    monkeypatch.setattr(journal, "MAX_BODIES", 2)
    monkeypatch.setattr(journal, "MAX_RECORDS", 3)
    Chat(mock).add_turns(5)
    body = get_page(mock).json
    assert (body["requests"], body["forgotten"]) == (5, 2)
    assert [(entry["number"], bool(entry["request"])) for entry in body["entries"]] == [
        (3, False),
        (4, True),
        (5, True),
    ]


def test_journal_evicts_by_size_and_shares_conversation_memory(mock, monkeypatch):
    monkeypatch.setattr(journal, "MEMORY_BUDGET", 500_000)
    chat = Chat(mock, system="a" * 200_000).add_turns(10)
    assert [entry.request is not None for entry in mock.journal()] == [False] * 8 + [True] * 2
    for letter in "bcdef":
        chat.send([user_message(letter * 200_000)], system="")
    assert [entry.number for entry in mock.journal()] == [14, 15]


def test_credentials_are_not_stored_or_displayed(mock):
    headers = dict.fromkeys(
        ["x-api-key", "Authorization", "Cookie", "X-Amz-Security-Token", "x-goog-api-key", "helicone-auth"], "SECRET"
    )
    url = "https://me:SECRET@example.invalid/a?b=1&X-Amz-Signature=SECRET"
    server = {"type": "url", "name": "a", "url": url, "authorization_token": 'a"SECRET'}
    post_messages(mock, [user_message("Hi")], headers=headers, mcp_servers=[server], betas=["mcp-client-2025-11-20"])
    post_messages(mock, [user_message("Hi")], mcp_servers=[server], surprise=1)
    send_request(f"{mock.url}/v1/messages?key=SECRET", "POST", json.dumps(server).encode()[:-2], HEADERS)
    entries = [record.bodies for record in mock.workspace.journal.records]
    assert "SECRET" not in repr(
        [(entry.headers, entry.body, entry.request and entry.request.body) for entry in entries]
    )

    chat = Chat(mock, system=f"Use {KEY}")
    chat.messages = [user_message(f"{'x' * 80} {KEY}")]
    chat.add_turn(THINK, text_block(f"It is\n{KEY} at {url}"))
    mock.script({"content": [text_block(KEY)]})
    chat.send(stream=True)
    chat.send(system=f"Use {KEY}SECRET")
    routes = ["journal", "inspector/overview", "inspector/conversation?number=4", "inspector/raw?number=5"]
    outputs = [send_request(f"{mock.url}/_thinkcheck/{route}").body for route in routes]
    for output in [*outputs, render_html([Result("all", mock.report(), workspace=mock.workspace)])]:
        assert b"[credential]" in output
        assert b"SECR" not in output
