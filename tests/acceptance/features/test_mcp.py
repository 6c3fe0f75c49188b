"""MCP toolsets, and the servers' tool lists that `mcp_tools` configures."""

import pytest

from support.api import HELLO, get_bad_request_message, get_rejection, get_types
from support.binding import BOUND, TOOLS_DIFFER, block_path
from support.client import BINDING_BETA, THINK, post_messages, system_message, text_block, without_thinking
from support.features import (
    FIND,
    INLINE,
    MCP,
    OWLS,
    PINNING,
    TOOLSET,
    assert_clean,
    create_chat,
    get_called_tools,
    get_dropped_paths,
    tool_definition,
)
from support.verdicts import get_findings, get_note_causes
from thinkcheck.mockserver import MockServer

CHANGED_TOOLS = [FIND | {"description": "Find any bird."}]


@pytest.fixture
def mock():
    with MockServer(mcp_tools={"owls": [FIND]}) as server:
        yield server


def create_mcp_chat(mock, beta, toolset=TOOLSET, model="claude-fable-5-2"):
    return create_chat(mock, beta, model=model, mcp_servers=[OWLS], tools=[toolset])


@pytest.mark.rule("A61")
@pytest.mark.parametrize(
    ("servers", "tools", "beta", "is_accepted"),
    [
        ([OWLS], [TOOLSET | {"configs": {"unknown": {"enabled": False}}}], MCP, True),
        ([OWLS], [], MCP, False),
        ([OWLS], [], "mcp-client-2025-04-04", True),
        ([], [TOOLSET], MCP, False),
        ([OWLS], [TOOLSET, TOOLSET], MCP, False),
        ([OWLS], [TOOLSET | {"configs": {"find": 1}}], MCP, False),
        ([OWLS], [TOOLSET], BINDING_BETA, False),
    ],
)
def test_each_server_requires_one_toolset(mock, servers, tools, beta, is_accepted):
    assert (
        get_rejection(post_messages(mock, HELLO, betas=[beta], mcp_servers=servers, tools=tools)) is None
    ) == is_accepted


@pytest.mark.rule("A62", "B29")
@pytest.mark.parametrize("name", ["fable-5-2", "mythos-5-2", "opus-5-6", "sonnet-5-6"])
def test_changed_list_fails_unchanged_request(mock, name):
    chat = create_mcp_chat(mock, MCP, model=f"claude-{name}").add_turns(1)
    assert get_dropped_paths(chat) == []
    mock.mcp_tools["owls"] = CHANGED_TOOLS
    assert get_bad_request_message(chat.send()).endswith(TOOLS_DIFFER)
    assert get_findings(mock) == [("rejected", "mcp-tools-changed")]


@pytest.mark.rule("A62", "B29")
@pytest.mark.parametrize("reader", [None, "claude-fable-5-2"])
@pytest.mark.parametrize(
    ("name", "expected_notes"),
    [
        ("fable-5-1", []),
        ("opus-5-5", []),
        ("mythos-5-1", ["uncertain-change"]),
        ("sonnet-5-5", ["uncertain-change"]),
        ("haiku-5-5", ["uncertain-change"]),
    ],
)
def test_changed_list_does_not_fail_blocks_of_earlier_producers(mock, name, reader, expected_notes):
    chat = create_mcp_chat(mock, MCP, model=f"claude-{name}").add_turns(1)
    chat.send()
    assert get_note_causes(mock) == []
    mock.mcp_tools["owls"] = CHANGED_TOOLS
    assert get_dropped_paths(chat, model=reader or f"claude-{name}") == []
    assert (get_findings(mock), get_note_causes(mock)) == ([], expected_notes)


@pytest.mark.rule("B29")
def test_changed_list_in_the_request_is_a_note_for_an_exempt_producer(mock):
    chat = create_mcp_chat(mock, PINNING, TOOLSET | {"tools": [FIND]}, "claude-opus-5-5").add_turns(1)
    assert get_dropped_paths(chat, tools=[TOOLSET | {"tools": CHANGED_TOOLS}]) == []
    assert get_note_causes(mock) == ["uncertain-change"]


@pytest.mark.rule("B29")
def test_changed_list_does_not_excuse_a_loss_for_an_exempt_producer(mock):
    chat = create_mcp_chat(mock, MCP, model="claude-opus-5-5").add_turns(2)
    mock.mcp_tools["owls"] = CHANGED_TOOLS
    chat.send(list(map(without_thinking, chat.messages)))
    assert get_findings(mock) == [("lost", "thinking-dropped")]


@pytest.mark.rule("A62")
def test_listing_starts_first_reply_and_pins_list(mock):
    chat = create_mcp_chat(mock, PINNING)
    assert chat.add_turn()[0] == {"type": "mcp_tool_listing", "mcp_server_name": "owls", "tools": [FIND]}
    mock.mcp_tools["owls"] = CHANGED_TOOLS
    assert get_types(chat.add_turn()) == ["thinking", "text"]
    chat.add_turn()
    assert_clean(mock)
    assert "'mcp_tool_listing'" in get_bad_request_message(chat.send(betas=[MCP]))


@pytest.mark.rule("A62")
def test_dropped_listing_is_reported(mock):
    chat = create_mcp_chat(mock, PINNING)
    del chat.add_turn()[0]
    assert BOUND in get_bad_request_message(chat.send())
    assert get_findings(mock) == [("rejected", "block-dropped")]


@pytest.mark.rule("A62", "B29")
def test_toolset_can_pin_list_at_any_turn(mock):
    assert get_types(create_mcp_chat(mock, PINNING, TOOLSET | {"tools": [FIND]}).add_turn()) == ["thinking", "text"]
    chat = create_mcp_chat(mock, PINNING).add_turns(2)
    assert get_dropped_paths(chat, tools=[TOOLSET | {"tools": [FIND]}]) == []
    assert get_dropped_paths(chat, tools=[TOOLSET | {"tools": CHANGED_TOOLS}]) == [block_path(1, 1), block_path(3)]


@pytest.mark.rule("B29")
@pytest.mark.parametrize("config", [{"enabled": False}, {"defer_loading": True}])
def test_disabled_or_deferred_tool_may_change(mock, config):
    chat = create_mcp_chat(mock, MCP, TOOLSET | {"configs": {"other": config}}).add_turns(1)
    mock.mcp_tools["owls"] = [FIND | {"name": "other"}, FIND]
    assert get_dropped_paths(chat) == []


@pytest.mark.parametrize("beta", [MCP, PINNING])
def test_unconfigured_server_is_not_treated_as_changed(beta):
    with MockServer() as mock:
        chat = create_mcp_chat(mock, beta).add_turns(2)
        mock.mcp_tools["owls"] = [FIND]
        chat.add_turns(1)
        del mock.mcp_tools["owls"]
        chat.add_turns(1)
    assert_clean(mock)


def test_scripted_listing_overrides_configured_list(mock):
    chat = create_mcp_chat(mock, PINNING)
    chat.add_turn(
        {"type": "mcp_tool_listing", "mcp_server_name": "owls", "tools": CHANGED_TOOLS}, THINK, text_block("Hi")
    )
    chat.add_turns(2)
    assert_clean(mock)


def test_server_added_later_keeps_earlier_thinking(mock):
    chat = create_chat(mock, INLINE, PINNING).add_turns(1)
    chat.fields["mcp_servers"] = [OWLS]
    chat.messages.append(system_message([tool_definition(TOOLSET)]))
    assert get_types(chat.add_turn()) == ["mcp_tool_listing", "thinking", "text"]
    chat.add_turns(1)
    assert_clean(mock)


def test_removing_thinking_after_list_change_is_note(mock):
    chat = create_mcp_chat(mock, MCP).add_turns(2)
    mock.mcp_tools["owls"] = CHANGED_TOOLS
    chat.send(list(map(without_thinking, chat.messages)))
    assert (get_findings(mock), get_note_causes(mock)) == ([], ["thinking-removed-after-edit"])


@pytest.mark.parametrize(
    ("removed_reference", "expected_calls"),
    [
        (None, ["find"]),
        ({"type": "mcp_tool_reference", "server_name": "owls", "name": "find"}, []),
        ({"type": "mcp_toolset_reference", "server_name": "owls"}, []),
    ],
)
def test_mock_calls_mcp_tool_unless_removed(removed_reference, expected_calls):
    with MockServer(mcp_tools={"owls": [FIND]}, scenario="server-tool") as mock:
        change = [system_message([{"type": "tool_removal", "tool": removed_reference}])] if removed_reference else []
        assert (
            get_called_tools(create_mcp_chat(mock, MCP).send([*HELLO, *change], betas=[MCP, INLINE]).content)
            == expected_calls
        )


def test_invalid_mcp_tools_option_raises():
    with pytest.raises(ValueError, match=r"mcp_tools.*input_schema"):
        MockServer(mcp_tools={"owls": [{"name": "find"}]})
