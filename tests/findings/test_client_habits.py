"""The changes that released clients make to a turn get a cause, and a message that locates the defect."""

import pytest

from support.client import (
    LOOKUP,
    THINK,
    Chat,
    assistant_message,
    build_tool_results,
    text_block,
    tool_call,
    user_message,
)
from support.verdicts import get_findings

WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
SERVER_CALL = {"type": "server_tool_use", "name": "web_search", "input": {"query": "x"}}
SERVER_RESULT = {"type": "web_search_tool_result", "content": []}


@pytest.fixture
def chat(mock):
    return Chat(mock, tools=[LOOKUP, WEB_SEARCH])


def get_first_message(mock):
    return mock.report().findings[0].message


def test_server_call_resent_as_client_call_reports_block_retyped(mock, chat):
    thinking, server_call, client_call = chat.add_turn(THINK, SERVER_CALL, tool_call())
    chat.messages[1] = assistant_message([thinking, server_call | {"type": "tool_use"}, client_call])
    assert chat.send().status == 400
    assert get_findings(mock) == [("rejected", "block-retyped")]
    assert "its `server_tool_use` block as `tool_use`" in get_first_message(mock)


@pytest.mark.parametrize(
    ("kind", "reply"),
    [("rejected", [THINK, tool_call(), THINK, tool_call()]), ("altered", [THINK, tool_call(), tool_call()])],
)
def test_reply_split_per_call_reports_turn_split(mock, chat, kind, reply):
    issued = chat.add_turn(*reply)
    chat.messages[1:] = [
        message for part in (issued[:2], issued[2:]) for message in (assistant_message(part), build_tool_results(part))
    ]
    assert (chat.send().status == 400) == (kind == "rejected")
    assert get_findings(mock) == [(kind, "turn-split")]
    assert "in parts, with messages.2 between them" in get_first_message(mock)


@pytest.mark.parametrize(
    ("edit", "other_findings"), [({}, []), ({"input": {"n": 2}}, [("altered", "tool-input-rewritten")])]
)
def test_texts_joined_across_call_hide_no_other_cause(mock, chat, edit, other_findings):
    thinking, _, client_call, _ = chat.add_turn(THINK, text_block("A"), tool_call(n=1), text_block("B"))
    chat.messages[1] = assistant_message([thinking, text_block("AB"), client_call | edit])
    assert chat.send().status == 200
    assert get_findings(mock) == [("altered", "text-blocks-regrouped"), *other_findings]
    mock.allow = ["text-blocks-regrouped"]
    assert get_findings(mock) == other_findings


def test_reply_in_two_adjacent_messages_is_intact(mock, chat):
    issued = chat.add_turn(THINK, text_block("A"), THINK, text_block("B"))
    chat.messages[1:2] = [assistant_message(issued[:2]), assistant_message(issued[2:])]
    assert chat.send().status == 200
    mock.assert_intact()


@pytest.mark.parametrize(
    ("reply", "change", "expected_text"),
    [
        (
            [THINK, tool_call()],
            lambda blocks: [blocks[0], text_block("(empty)"), blocks[1]],
            'the model did not write: "(empty)"',
        ),
        ([THINK, text_block("A"), text_block("B")], lambda blocks: [blocks[0], text_block("AB")], "2 text blocks as 1"),
        (
            [THINK, SERVER_CALL, SERVER_RESULT, text_block("A")],
            lambda blocks: [blocks[0], blocks[3]],
            "without its `server_tool_use` and `web_search_tool_result` blocks",
        ),
        (
            [THINK, SERVER_CALL, SERVER_RESULT, text_block("A") | {"citations": [{"type": "char_location"}]}],
            lambda blocks: [blocks[0], text_block("A")],
            "without its `server_tool_use` and `web_search_tool_result` blocks",
        ),
        ([THINK, text_block("A")], lambda blocks: blocks[1:], "keep a thinking block that has a signature"),
    ],
)
def test_finding_contains_searchable_text(mock, chat, reply, change, expected_text):
    issued = chat.add_turn(*reply)
    chat.messages[1] = assistant_message(change(issued))
    chat.send()
    assert expected_text in str(mock.report().findings[0])


def test_paused_turn_without_server_call_reports_block_dropped(mock, chat):
    chat.messages = [user_message("Question")]
    mock.script({"content": [THINK, SERVER_CALL]})
    paused = chat.send().content
    mock.script({"content": [SERVER_RESULT | {"tool_use_id": paused[1]["id"]}, THINK, text_block("A")]})
    continuation = chat.send([*chat.messages, assistant_message(paused)]).content
    assert (
        chat.send([*chat.messages, assistant_message([paused[0], *continuation[1:]]), user_message("Next")]).status
        == 400
    )
    assert get_findings(mock) == [("rejected", "block-dropped")]
