"""Validation of message content and message order."""

import pytest

from support.api import (
    EFFORT_BETA,
    HELLO,
    SEARCH_CALL,
    SEARCH_RESULT,
    WEB_SEARCH,
    get_bad_request_message,
    get_rejection,
    tool_result_block,
    tool_use_block,
    with_cache_marker,
)
from support.binding import MODIFIED
from support.client import (
    LOOKUP,
    REDACTED,
    THINK,
    Chat,
    assistant_message,
    build_binding_fields,
    post_messages,
    system_message,
    text_block,
    thinking_block,
    user_message,
)

HI = assistant_message("Hi")
BRIEF = system_message("Be brief.")
DIRECTIVE = system_message([], output_config={"effort": "low"})
EMPTY_TEXT = "messages: text content blocks must be non-empty"
BLANK_TEXT = "messages: text content blocks must contain non-whitespace text"
PREFILL = "This model does not support assistant message prefill. The conversation must end with a user message."
ANY_POSITION = "; the directive-only form (content: [] with output_config) is accepted at any position"
SYSTEM_FIRST = "messages.0: use the top-level 'system' parameter for the initial system prompt" + ANY_POSITION
MUST_FOLLOW = (
    ": role 'system' must follow a 'user' message or an 'assistant' message ending in a server tool result"
    + ANY_POSITION
)
MUST_PRECEDE = ": role 'system' must precede an 'assistant' message or end the array" + ANY_POSITION


def format_missing_result_error(index, call_ids):
    return (
        f"messages.{index}: `tool_use` ids were found without `tool_result` blocks immediately after: {call_ids}. "
        "Each `tool_use` block must have a corresponding `tool_result` block in the next message."
    )


def format_unexpected_result_error(path, call_id):
    return (
        f"{path}: unexpected `tool_use_id` found in `tool_result` blocks: {call_id}. "
        "Each `tool_result` block must have a corresponding `tool_use` block in the previous message."
    )


@pytest.mark.rule("A19")
@pytest.mark.parametrize("messages", [[HI, *HELLO], [*HELLO, *HELLO, HI, HI, *HELLO]])
def test_roles_need_not_alternate(mock, messages):
    assert post_messages(mock, messages).status == 200


@pytest.mark.rule("A19")
def test_only_prefix_error_path_counts_merged_turns(mock):
    first_messages = [user_message("One"), user_message("Two"), BRIEF]
    messages = [*first_messages, assistant_message(post_messages(mock, first_messages).content), user_message("Three")]
    assert get_bad_request_message(post_messages(mock, messages, system="New")).startswith(
        "messages.1.content.0: Invalid `signature`"
    )
    response = post_messages(mock, messages, system="New", **build_binding_fields("drop_block"))
    assert [entry["path"] for entry in response.json["input_transformations"]] == ["messages.3.content.0"]
    assert get_bad_request_message(post_messages(mock, [*messages, user_message("")])).startswith("messages.5: ")


@pytest.mark.rule("A20")
@pytest.mark.parametrize(
    ("messages", "expected_error"),
    [
        ([], "messages: at least one message is required"),
        ([user_message("")], "messages.0: user messages must have non-empty content"),
        ([*HELLO, HI, user_message([])], "messages.2: user messages must have non-empty content"),
        ([user_message([text_block("Hi"), text_block("")])], EMPTY_TEXT),
        (
            [*HELLO, assistant_message([text_block(""), tool_use_block("a")]), user_message([tool_result_block("a")])],
            EMPTY_TEXT,
        ),
        ([user_message(" \n")], BLANK_TEXT),
        ([user_message([text_block(" "), text_block("\t")])], BLANK_TEXT),
        ([*HELLO, assistant_message(" "), *HELLO], BLANK_TEXT),
        (
            [*HELLO, assistant_message([text_block(" "), tool_use_block("a")]), user_message([tool_result_block("a")])],
            None,
        ),
        ([*HELLO, assistant_message([tool_use_block("a")]), user_message([tool_result_block("a", content="")])], None),
        ([*HELLO, system_message(" ")], None),
        ([*HELLO, assistant_message(""), *HELLO], None),
        ([*HELLO, assistant_message([]), *HELLO], None),
        ([*HELLO, assistant_message("")], None),
        ([*HELLO, assistant_message([])], None),
    ],
)
def test_empty_or_blank_content_is_validated(mock, messages, expected_error):
    assert get_rejection(post_messages(mock, messages)) == expected_error


@pytest.mark.rule("A21")
@pytest.mark.parametrize(
    ("next_messages", "expected_error"),
    [
        ([user_message([tool_result_block("a"), tool_result_block("b")])], None),
        ([user_message([tool_result_block("b"), tool_result_block("a"), text_block("Well?")])], None),
        ([user_message([tool_result_block("a")]), user_message([tool_result_block("b")]), user_message("Well?")], None),
        ([], format_missing_result_error(1, "a, b")),
        ([user_message("Well?")], format_missing_result_error(2, "a, b")),
        ([user_message([tool_result_block("a")])], format_missing_result_error(2, "b")),
        (
            [user_message([text_block("Here"), tool_result_block("a"), tool_result_block("b")])],
            format_missing_result_error(2, "a, b"),
        ),
        (
            [user_message([tool_result_block("a"), text_block("and"), tool_result_block("b")])],
            format_missing_result_error(2, "b"),
        ),
        (
            [user_message("Here"), user_message([tool_result_block("a"), tool_result_block("b")])],
            format_missing_result_error(2, "a, b"),
        ),
        (
            [user_message([tool_result_block("a")]), HI, user_message([tool_result_block("b")])],
            format_missing_result_error(2, "b"),
        ),
    ],
)
def test_tool_results_must_immediately_follow_calls(mock, next_messages, expected_error):
    calls = assistant_message([tool_use_block("a"), tool_use_block("b")])
    assert get_rejection(post_messages(mock, [*HELLO, calls, *next_messages])) == expected_error


@pytest.mark.rule("A19", "A21")
def test_calls_may_be_split_over_assistant_messages(mock):
    messages = [
        *HELLO,
        assistant_message([tool_use_block("a")]),
        assistant_message([tool_use_block("b")]),
        HI,
        user_message([tool_result_block("a"), tool_result_block("b")]),
    ]
    assert post_messages(mock, messages).status == 200


@pytest.mark.rule("A22")
@pytest.mark.parametrize(
    ("messages", "expected_error"),
    [
        (
            [user_message([text_block("Hi"), tool_result_block("a")])],
            format_unexpected_result_error("messages.0.content.1", "a"),
        ),
        (
            [
                *HELLO,
                assistant_message([tool_use_block("a")]),
                user_message([tool_result_block("a"), tool_result_block("b")]),
            ],
            format_unexpected_result_error("messages.2.content.1", "b"),
        ),
        (
            [
                *HELLO,
                assistant_message([tool_use_block("a")]),
                user_message([tool_result_block("a")]),
                HI,
                user_message([tool_result_block("a")]),
            ],
            format_unexpected_result_error("messages.4.content.0", "a"),
        ),
        (
            [*HELLO, assistant_message([SEARCH_CALL, SEARCH_RESULT]), user_message([tool_result_block("srvtoolu_1")])],
            format_unexpected_result_error("messages.2.content.0", "srvtoolu_1"),
        ),
    ],
)
def test_tool_result_without_call_is_rejected(mock, messages, expected_error):
    assert get_bad_request_message(post_messages(mock, messages)) == expected_error


@pytest.mark.rule("A23")
def test_tool_ids_must_be_unique_within_turn(mock):
    call, result = assistant_message([tool_use_block("a")]), user_message([tool_result_block("a")])
    assert post_messages(mock, [*HELLO, call, result, call, result]).status == 200
    unique_error = ": `tool_use` ids must be unique"
    two_calls = assistant_message([tool_use_block("a"), tool_use_block("a")])
    assert (
        get_bad_request_message(post_messages(mock, [*HELLO, two_calls, result]))
        == "messages.1.content.1" + unique_error
    )
    assert (
        get_bad_request_message(post_messages(mock, [*HELLO, call, call, result]))
        == "messages.2.content.0" + unique_error
    )
    assert get_bad_request_message(
        post_messages(mock, [*HELLO, call, user_message([tool_result_block("a"), tool_result_block("a")])])
    ) == (
        "messages.2.content.1: each tool_use must have a single result. Found multiple `tool_result` blocks with id: a"
    )


@pytest.mark.rule("A24")
@pytest.mark.parametrize("call_id", ["functions.lookup:0", "", "a\n", "é"])
def test_invalid_tool_use_id_is_rejected(mock, call_id):
    assert get_bad_request_message(
        post_messages(
            mock, [*HELLO, assistant_message([tool_use_block(call_id)]), user_message([tool_result_block(call_id)])]
        )
    ) == ("messages.1.content.0.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'")


@pytest.mark.rule("A24")
def test_long_id_and_undeclared_tool_are_accepted(mock):
    call_id = "a-_9" * 20
    messages = [
        *HELLO,
        assistant_message([tool_use_block(call_id, name="gone")]),
        user_message([tool_result_block(call_id)]),
    ]
    assert post_messages(mock, messages, tools=[LOOKUP]).status == 200


@pytest.mark.rule("A24")
def test_invalid_server_tool_use_id_is_rejected(mock):
    assert get_bad_request_message(
        post_messages(mock, [*HELLO, assistant_message([SEARCH_CALL | {"id": "toolu_1"}])])
    ) == ("messages.1.content.0.server_tool_use.id: String should match pattern '^srvtoolu_[a-zA-Z0-9_]+$'")


BAD_NAME = "tools.0.custom.name: String should match pattern '^[a-zA-Z0-9_-]{1,128}$'"


@pytest.mark.rule("A24")
@pytest.mark.parametrize(
    ("names", "expected_error"),
    [
        (["a" * 128, "A-b_9"], None),
        (["a" * 129], BAD_NAME),
        (["a.b"], BAD_NAME),
        ([""], BAD_NAME),
        (["a", "b", "a"], "Tool names must be unique."),
    ],
)
def test_tool_names_must_be_valid_and_unique(mock, names, expected_error):
    assert (
        get_rejection(post_messages(mock, HELLO, tools=[LOOKUP | {"name": name} for name in names])) == expected_error
    )


@pytest.mark.rule("A25")
@pytest.mark.parametrize("block", [THINK, REDACTED])
def test_thinking_in_user_message_is_rejected(mock, block):
    content = Chat(mock).add_turn(block, text_block("Hi"))
    assert get_bad_request_message(post_messages(mock, [user_message(content)])) == (
        "messages.0.content: thinking blocks may only be in `assistant` messages"
    )


@pytest.mark.rule("A25")
@pytest.mark.parametrize("end_index", [0, -8])
@pytest.mark.parametrize(
    ("block", "key", "message"),
    [
        (thinking_block("Hm."), "signature", "Invalid `signature` in `thinking` block"),
        (REDACTED, "data", "Invalid `data` in `redacted_thinking` block"),
    ],
)
def test_truncated_signature_in_earlier_turn_is_rejected(mock, block, key, message, end_index):
    chat = Chat(mock)
    issued_block = chat.add_turn(block, text_block("Hi"))[0]
    assert chat.add_turns(1).send().status == 200
    issued_block[key] = issued_block[key][:end_index]
    assert get_bad_request_message(chat.send()) == f"messages.1.content.0: {message}"


@pytest.mark.rule("A25")
def test_message_may_not_end_in_thinking(mock):
    chat = Chat(mock)
    chat.add_turn().pop()
    assert (
        get_bad_request_message(chat.send())
        == "messages.1: The final block in an assistant message cannot be `thinking`."
    )


@pytest.mark.rule("A26")
@pytest.mark.parametrize("block_indexes", [(0,), (1,), (1, 0), (0, 1, 1), (0, 1, 0, 1), (0, 1, 2)])
def test_modified_thinking_run_is_rejected_in_any_turn(mock, block_indexes):
    chat = Chat(mock)
    content = chat.add_turn(THINK, THINK, text_block("Hi"))
    blocks = [*content[:2], chat.add_turn()[0]]
    assert chat.send().status == 200
    content[:2] = [blocks[index] for index in block_indexes]
    path, message = get_bad_request_message(chat.send()).split(": ", 1)
    assert path.startswith("messages.1.content.")
    assert message == MODIFIED


@pytest.mark.rule("A26")
@pytest.mark.parametrize("issued_text", ["", "Hm."])
def test_thinking_text_is_ignored(mock, issued_text):
    chat = Chat(mock)
    chat.add_turn(thinking_block(issued_text), text_block("Hi"))[0]["thinking"] = "Something else."
    assert chat.send().status == 200


@pytest.mark.rule("A27")
@pytest.mark.parametrize(
    ("model", "expected_error"),
    [("claude-opus-5-5", PREFILL), ("claude-sonnet-4-6", PREFILL), ("claude-haiku-4-5", None)],
)
def test_prefill_support_depends_on_model(mock, model, expected_error):
    assert get_rejection(post_messages(mock, [*HELLO, HI], model=model)) == expected_error
    assert get_rejection(post_messages(mock, [*HELLO, HI, assistant_message([])], model=model)) == expected_error


@pytest.mark.rule("A27")
@pytest.mark.parametrize(
    "final_blocks",
    [
        [SEARCH_CALL],
        [SEARCH_CALL, SEARCH_RESULT],
        [{"type": "mcp_tool_use", "id": "mcptoolu_1", "name": "find", "server_name": "owls", "input": {}}],
    ],
)
def test_paused_turn_is_not_prefill(mock, final_blocks):
    messages = [*HELLO, assistant_message([text_block("Searching."), *final_blocks])]
    assert post_messages(mock, messages, tools=[WEB_SEARCH], betas=["mcp-client-2025-11-20"]).status == 200


@pytest.mark.rule("A18", "A49")
def test_system_message_position_is_checked_before_model_support(mock):
    assert get_bad_request_message(post_messages(mock, [BRIEF, *HELLO], model="claude-haiku-4-5")) == SYSTEM_FIRST


@pytest.mark.rule("A50")
@pytest.mark.parametrize(
    ("messages", "expected_error"),
    [
        ([*HELLO, BRIEF], None),
        ([*HELLO, BRIEF, DIRECTIVE, BRIEF, HI, *HELLO], None),
        ([*HELLO, assistant_message([tool_use_block("a")]), user_message([tool_result_block("a")]), BRIEF], None),
        ([*HELLO, assistant_message([SEARCH_CALL, SEARCH_RESULT]), BRIEF], None),
        (
            [
                DIRECTIVE,
                *HELLO,
                assistant_message([tool_use_block("a")]),
                DIRECTIVE,
                user_message([tool_result_block("a")]),
            ],
            None,
        ),
        ([BRIEF], SYSTEM_FIRST),
        ([DIRECTIVE, BRIEF, *HELLO], SYSTEM_FIRST),
        ([*HELLO, HI, BRIEF], "messages.2" + MUST_FOLLOW),
        (
            [*HELLO, assistant_message([tool_use_block("a")]), BRIEF, user_message([tool_result_block("a")])],
            "messages.2" + MUST_FOLLOW,
        ),
        ([*HELLO, BRIEF, *HELLO], "messages.1" + MUST_PRECEDE),
        ([*HELLO, BRIEF, DIRECTIVE, *HELLO], "messages.1" + MUST_PRECEDE),
        ([*HELLO, BRIEF, HI, *HELLO, BRIEF, *HELLO], "messages.4" + MUST_PRECEDE),
    ],
)
def test_system_message_position_is_validated(mock, messages, expected_error):
    assert get_rejection(post_messages(mock, messages, betas=[EFFORT_BETA])) == expected_error


@pytest.mark.rule("A51")
def test_system_message_accepts_text_and_tool_changes(mock):
    tool = {"type": "tool_reference", "name": "lookup"}
    content = [{"type": "tool_removal", "tool": tool}, text_block("Be brief."), {"type": "tool_addition", "tool": tool}]
    betas = ["mid-conversation-tool-changes-2026-07-01"]
    assert post_messages(mock, [*HELLO, system_message(content)], tools=[LOOKUP], betas=betas).status == 200


@pytest.mark.rule("A51")
@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (
            [text_block("Hi"), tool_use_block("a")],
            "role 'system' supports text, tool_addition, and tool_removal blocks only",
        ),
        ([], "system content must contain at least one block"),
        ("", "system content must contain at least one block"),
    ],
)
def test_invalid_system_message_content_is_rejected(mock, content, expected_error):
    assert get_bad_request_message(post_messages(mock, [*HELLO, system_message(content)])).endswith(expected_error)


@pytest.mark.rule("A32")
@pytest.mark.parametrize("block", [THINK, REDACTED])
def test_cache_marker_on_thinking_is_rejected(mock, block):
    chat = Chat(mock)
    content = chat.add_turn(block, text_block("Hi"))
    content[0] = with_cache_marker(content[0])
    assert (
        get_bad_request_message(chat.send())
        == f"messages.1.content.0.{block['type']}.cache_control: Extra inputs are not permitted"
    )
