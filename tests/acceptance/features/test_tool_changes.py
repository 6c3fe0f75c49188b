"""Tools that are added, removed, deferred and searched for."""

import pytest

from support.api import (
    HELLO,
    get_bad_request_message,
    get_rejection,
    get_types,
    tool_result_block,
    tool_use_block,
    with_cache_marker,
)
from support.binding import block_path
from support.client import (
    LOOKUP,
    Chat,
    assistant_message,
    post_messages,
    system_message,
    text_block,
    user_message,
    without_thinking,
)
from support.features import (
    INLINE,
    MCP,
    OWLS,
    PINNING,
    PLOT,
    TOOL_CHANGES,
    TOOL_SEARCH,
    TOOLSET,
    assert_clean,
    create_chat,
    get_called_tools,
    get_dropped_paths,
    get_error_code,
    tool_addition,
    tool_definition,
    tool_removal,
    with_defer_loading,
)
from support.verdicts import get_findings, get_note_causes
from thinkcheck.mockserver import MockServer

BASH = {"type": "bash_20241022", "name": "bash"}


@pytest.fixture
def mock():
    with MockServer(tools="*") as server:
        yield server


def post_tool_changes(mock, *blocks, betas=(INLINE,), tools=(LOOKUP,), **fields):
    """Send a request that ends with a system message of `blocks`."""
    return post_messages(mock, [*HELLO, system_message(list(blocks))], betas=betas, tools=list(tools), **fields)


@pytest.mark.rule("A56")
@pytest.mark.parametrize(
    ("block", "betas", "is_accepted"),
    [
        (tool_removal("lookup"), [], False),
        (tool_removal("lookup"), [TOOL_CHANGES], True),
        (tool_addition("lookup"), [INLINE], True),
        (tool_definition(PLOT), [TOOL_CHANGES], False),
        (tool_definition(PLOT), [INLINE], True),
        (tool_definition(TOOLSET), [INLINE, MCP], False),
        (tool_definition(TOOLSET), [INLINE, PINNING], True),
        (tool_definition(TOOLSET), [INLINE, "mcp-client-2026-11-21"], True),
    ],
)
def test_each_tool_change_requires_its_beta(mock, block, betas, is_accepted):
    servers = {"mcp_servers": [OWLS]} if block == tool_definition(TOOLSET) else {}
    assert (post_tool_changes(mock, block, betas=betas, **servers).status == 200) == is_accepted
    assert get_findings(mock) == ([] if is_accepted else [("rejected", "beta-missing")])


@pytest.mark.rule("A57")
@pytest.mark.parametrize(
    ("blocks", "expected_calls"),
    [
        ([text_block("Hi")], ["lookup"]),
        ([tool_removal("lookup")], []),
        ([tool_removal("lookup"), tool_addition("lookup")], ["lookup"]),
        ([tool_removal("lookup"), tool_addition("plot")], ["plot"]),
        ([tool_removal("lookup"), tool_addition("plot"), tool_removal("plot")], []),
        ([tool_removal("lookup"), tool_definition(LOOKUP | {"name": "new"})], ["new"]),
        (
            [
                tool_removal("lookup"),
                tool_definition(LOOKUP | {"name": "new"}),
                tool_removal("new"),
                tool_addition("new"),
            ],
            ["new"],
        ),
    ],
)
def test_mock_calls_only_available_tools(mock, blocks, expected_calls):
    assert (
        get_called_tools(post_tool_changes(mock, *blocks, tools=[LOOKUP, with_defer_loading(PLOT)]).content)
        == expected_calls
    )


@pytest.mark.rule("A57")
def test_new_definition_replaces_old_and_keeps_earlier_thinking(mock):
    chat = create_chat(mock, INLINE, tools=[LOOKUP]).add_turns(2)
    schema = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
    chat.messages.append(system_message([tool_definition(LOOKUP | {"input_schema": schema})]))
    assert chat.add_turn()[-1]["input"] == {"n": 7}
    chat.add_turns(1)
    assert_clean(mock)


@pytest.mark.rule("A57")
def test_inline_computer_tool_is_rejected(mock):
    assert "cannot be defined" in get_bad_request_message(
        post_tool_changes(mock, tool_definition({"type": "computer_20251124", "name": "computer"}))
    )


@pytest.mark.rule("A58")
@pytest.mark.parametrize(
    "blocks", [[tool_addition("plot")], [tool_removal("plot")], [tool_addition("plot"), tool_definition(PLOT)]]
)
def test_reference_to_undefined_tool_is_rejected(mock, blocks):
    response = post_tool_changes(mock, *blocks)
    assert get_error_code(response) == "tool_reference_unresolved"
    assert response.error == "messages.1.content.0: tool_addition/tool_removal references unknown tool 'plot'"
    assert get_findings(mock) == [("rejected", "tool-change-invalid")]


@pytest.mark.rule("A58")
def test_redefinition_may_change_tool_version_but_not_family(mock):
    assert (
        get_error_code(post_tool_changes(mock, tool_definition(LOOKUP | {"name": "bash"}), tools=[BASH]))
        == "tool_name_conflict"
    )
    assert (
        get_rejection(post_tool_changes(mock, tool_definition(BASH | {"type": "bash_20250124"}), tools=[BASH])) is None
    )


@pytest.mark.rule("A58")
def test_inline_tool_count_and_size_are_limited(mock):
    deferred_tools = [
        {"name": f"t{index}", "input_schema": {"type": "object"}, "defer_loading": True} for index in range(10_000)
    ]
    assert get_rejection(post_tool_changes(mock, tool_addition("t1"), tools=[LOOKUP, *deferred_tools])) is None
    assert (
        get_error_code(post_tool_changes(mock, tool_definition(PLOT), tools=[LOOKUP, *deferred_tools]))
        == "available_tools_limit_exceeded"
    )
    assert (
        get_error_code(post_tool_changes(mock, tool_definition(PLOT | {"description": "x" * 4_194_304})))
        == "available_tools_limit_exceeded"
    )


@pytest.mark.rule("A58")
def test_tool_change_is_rejected_on_unsupported_model(mock):
    error = get_bad_request_message(post_tool_changes(mock, tool_removal("lookup"), model="claude-sonnet-5"))
    assert error == "tool_addition/tool_removal is not supported on this model"


@pytest.mark.rule("A59")
def test_deferred_tool_enters_prefix_at_first_reference(mock):
    chat = create_chat(mock, TOOL_CHANGES, tools=[LOOKUP]).add_turns(2)
    chat.fields["tools"] = [LOOKUP, with_defer_loading(PLOT)]
    chat.messages.append(system_message([tool_addition("plot")]))
    chat.add_turns(2)
    assert_clean(mock)
    assert get_dropped_paths(chat, tools=[LOOKUP, with_defer_loading(PLOT | {"description": "New."})]) == [
        block_path(6),
        block_path(8),
    ]
    assert get_findings(mock) == [("stale", "tools-changed")]
    assert len(get_dropped_paths(chat, tools=[LOOKUP, PLOT])) == 4


def test_removing_thinking_after_deferred_tool_change_is_note(mock):
    chat = create_chat(mock, TOOL_CHANGES, tools=[LOOKUP, with_defer_loading(PLOT)])
    chat.messages = [*HELLO, system_message([tool_addition("plot")])]
    chat.add_turns(2)
    chat.send(
        list(map(without_thinking, chat.messages)), tools=[LOOKUP, with_defer_loading(PLOT | {"description": "New."})]
    )
    assert (get_findings(mock), get_note_causes(mock)) == ([], ["thinking-removed-after-edit"])


@pytest.mark.rule("A59")
def test_invalid_deferral_is_rejected(mock):
    all_deferred_error = "At least one tool must have defer_loading=false. All tools cannot be deferred."
    assert (
        get_bad_request_message(
            post_tool_changes(mock, tool_addition("plot"), tools=[with_defer_loading(PLOT)], betas=[TOOL_CHANGES])
        )
        == all_deferred_error
    )
    assert get_rejection(post_tool_changes(mock, tool_addition("plot"), tools=[with_defer_loading(PLOT)])) is None
    assert get_bad_request_message(
        post_messages(mock, HELLO, tools=[LOOKUP, with_cache_marker(with_defer_loading(PLOT))])
    ) == (
        "Tool 'plot' cannot have both defer_loading=true and cache_control set. Tools with defer_loading cannot use "
        "prompt caching."
    )
    assert {cause for _, cause in get_findings(mock)} == {"deferral-invalid"}


@pytest.mark.rule("A60")
def test_deferred_search_tool_is_rejected(mock):
    assert "defer_loading" in get_bad_request_message(
        post_messages(mock, HELLO, tools=[LOOKUP, with_defer_loading(TOOL_SEARCH)])
    )


@pytest.mark.rule("A60")
def test_search_returns_five_tools_and_binds_later_thinking():
    tools = [TOOL_SEARCH, *(with_defer_loading(LOOKUP | {"name": f"t{index}"}) for index in range(8))]
    with MockServer(tools=["t6"], scenario="tool-search") as mock:
        chat = create_chat(mock, tools=tools)
        content = chat.add_turn()
        assert get_types(content) == ["thinking", "server_tool_use", "tool_search_tool_result", "thinking", "tool_use"]
        tool_names = [reference["tool_name"] for reference in content[2]["content"]["tool_references"]]
        assert (tool_names, get_called_tools(content)) == (["t6", "t0", "t1", "t2", "t3"], ["t6"])
        assert get_dropped_paths(chat, tools=tools[:-1]) == []
        assert get_dropped_paths(chat, tools=[tools[0], tools[1] | {"description": "New."}, *tools[2:]]) == [
            block_path(1, 3)
        ]


@pytest.mark.rule("A60")
def test_allowed_deferred_tool_is_searched_then_called():
    with MockServer(tools=["plot"]) as mock:
        chat = Chat(mock, tools=[TOOL_SEARCH, LOOKUP, with_defer_loading(PLOT)])
        assert get_types(chat.add_turn()) == ["thinking", "server_tool_use", "tool_search_tool_result", "tool_use"]
        chat.add_turn()
        assert get_types(chat.add_turn()) == ["thinking", "tool_use"]
    assert_clean(mock)


@pytest.mark.rule("A60")
def test_client_search_result_must_reference_declared_tool():
    search_result = user_message([tool_result_block("a", content=[{"type": "tool_reference", "tool_name": "plot"}])])
    messages = [*HELLO, assistant_message([tool_use_block("a")]), search_result, assistant_message("Found."), *HELLO]
    with MockServer(tools=["plot"]) as mock:
        assert get_called_tools(post_messages(mock, messages, tools=[LOOKUP, with_defer_loading(PLOT)]).content) == [
            "plot"
        ]
        assert (
            get_bad_request_message(post_messages(mock, messages, tools=[LOOKUP]))
            == "Tool reference 'plot' not found in available tools"
        )


def strict_tool(name, optional_count=0, union_count=0):
    properties = {f"o{index}": {"type": "string"} for index in range(optional_count)}
    nullable = {f"u{index}": {"type": ["string", "null"]} for index in range(union_count)}
    schema = {"type": "object", "properties": properties | nullable, "required": list(nullable)}
    return {"name": name, "strict": True, "input_schema": schema}


@pytest.mark.rule("A24")
@pytest.mark.parametrize(
    ("tools", "expected_prefix"),
    [
        ([strict_tool(f"t{index}") for index in range(20)], None),
        ([strict_tool(f"t{index}") for index in range(21)], "Too many strict tools (21)"),
        ([strict_tool("a", 12, 8), strict_tool("b", 12, 8)], None),
        ([strict_tool("a", 12), strict_tool("b", 13)], "Schemas contains too many optional parameters (25)"),
        ([strict_tool("a", 0, 8), strict_tool("b", 0, 9)], "Schemas contains too many parameters with union types (17"),
        ([strict_tool("a", 99, 99) | {"strict": False}], None),
    ],
)
def test_strict_tool_limits_are_enforced(mock, tools, expected_prefix):
    error = get_rejection(post_messages(mock, HELLO, tools=tools))
    assert error is None if expected_prefix is None else error.startswith(expected_prefix)
