"""The text of each error, the mismatch header, and the precedence of errors."""

import pytest

from support.binding import (
    BAD_SIGNATURE,
    BETA,
    BOTH_DIFFER,
    BOUND,
    DROP,
    EDITED,
    ERROR,
    GAP,
    INSERTED,
    MISSING,
    MODIFIED,
    NEEDS_BETA,
    REWRITTEN,
    SYSTEM_DIFFERS,
    TOOLS_DIFFER,
    block_path,
    format_mismatch,
    get_error_message,
    get_mismatched_paths,
    get_transformations,
    model_mismatch_entries,
)
from support.client import (
    LOOKUP,
    THINK,
    Chat,
    assistant_message,
    post_messages,
    system_message,
    text_block,
    tool_call,
    user_message,
    without_thinking,
)
from thinkcheck.mockserver import MockServer

MISMATCH_HEADER = "anthropic-thinking-prefix-mismatch"
GO = [user_message("Go")]
DIRECTIVE = "; the directive-only form (content: [] with output_config) is accepted at any position"
SEARCH = [
    {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}},
    {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
]


@pytest.fixture
def chat(mock):
    """A chat of three turns. Its first two messages have two text blocks each."""
    chat = Chat(mock, system="Old", tools=[LOOKUP])
    chat.messages = [user_message([text_block("One"), text_block("Two")])]
    chat.add_turn(THINK, text_block("Three"), text_block("Four"))
    chat.add_turn(THINK, text_block("Five"))
    chat.add_turn(THINK, text_block("Six"))
    return chat


@pytest.mark.rule("B85")
def test_mismatch_error_has_exact_body(chat):
    response = chat.send(system="New")
    message = (
        "messages.1.content.0: Invalid `signature` in `thinking` block. The block is bound to a different "
        'conversation. Remove the block, or set `thinking.block_binding.prefix_mismatch_behavior` to "drop_block". '
        "That setting requires the `thinking-binding-controls-2026-08-01` value in the `anthropic-beta` header. "
        "The `system` prompt differs from the one this block was created with."
    )
    assert response.status == 400
    assert response.json == {
        "type": "error",
        "error": {"type": "invalid_request_error", "message": message},
        "request_id": response.headers["request-id"],
    }
    assert chat.send(system="New", **BETA).error == message.replace(f" {NEEDS_BETA}", "")


@pytest.mark.rule("B83", "B86", "B88")
@pytest.mark.parametrize(
    ("fields", "sentence", "header"),
    [
        ({"system": "New"}, SYSTEM_DIFFERS, "kind=system_changed; pattern=system_rerendered"),
        ({"tools": []}, TOOLS_DIFFER, "kind=tools_changed; pattern=tool_set_changed"),
        ({"tools": [LOOKUP | {"description": "a"}]}, TOOLS_DIFFER, "kind=tools_changed; pattern=tool_schema_changed"),
        ({"system": "New", "tools": []}, BOTH_DIFFER, "kind=multiple; pattern=system_and_tools_changed"),
    ],
    ids=["system", "tool set", "tool schema", "both"],
)
def test_system_and_tools_changes_are_reported_before_content(chat, fields, sentence, header):
    chat.messages[0] = user_message("Edited")
    response = chat.send(**fields, **ERROR)
    assert (response.error, response.headers[MISMATCH_HEADER]) == (format_mismatch(block_path(1), sentence), header)


def create_case(case_id, modify, path, sentence, kind):
    return pytest.param(modify, path, sentence, kind, id=case_id)


def replace_question(*texts):
    """Return a function that replaces the first message of a history with `texts`."""
    return lambda messages: [user_message([text_block(text) for text in texts]), *messages[1:]]


def select_reply_blocks(*indexes):
    """Return a function that rebuilds the first reply of a history from the blocks at `indexes`."""
    return lambda messages: [
        messages[0],
        assistant_message([messages[1]["content"][index] for index in indexes]),
        *messages[2:],
    ]


@pytest.mark.rule("B83", "B86", "B88")
@pytest.mark.parametrize(
    ("modify", "path", "sentence", "kind"),
    [
        create_case(
            "edited", replace_question("One", "2"), block_path(1), EDITED.format(block_path(0, 1)), "blocks_modified"
        ),
        create_case(
            "both edited", replace_question("1", "2"), block_path(1), EDITED.format(block_path(0, 0)), "blocks_modified"
        ),
        create_case(
            "later edit",
            lambda messages: [*messages[:2], user_message("?"), *messages[3:]],
            block_path(3),
            EDITED.format(block_path(2)),
            "blocks_modified",
        ),
        create_case(
            "first block removed",
            replace_question("Two"),
            block_path(1),
            MISSING.format(block_path(0, 0)),
            "blocks_removed",
        ),
        create_case(
            "last block removed",
            replace_question("One"),
            block_path(1),
            MISSING.format(block_path(0, 1)),
            "blocks_removed",
        ),
        create_case(
            "first text of a reply removed",
            select_reply_blocks(0, 2),
            block_path(3),
            MISSING.format(block_path(1, 1)),
            "blocks_removed",
        ),
        create_case(
            "last text of a reply removed",
            select_reply_blocks(0, 1),
            block_path(3),
            MISSING.format(block_path(1, 2)),
            "blocks_removed",
        ),
        create_case(
            "oldest messages removed",
            lambda messages: messages[2:],
            block_path(1),
            MISSING.format("messages.0"),
            "blocks_removed",
        ),
        create_case(
            "exchange removed",
            lambda messages: messages[:3] + messages[5:],
            block_path(3),
            MISSING.format("messages.3"),
            "blocks_removed",
        ),
        create_case(
            "inserted",
            replace_question("One", "New", "Two"),
            block_path(1),
            INSERTED.format(block_path(0, 1)),
            "blocks_inserted",
        ),
        create_case(
            "block moved later",
            select_reply_blocks(1, 0, 2),
            block_path(1, 1),
            INSERTED.format(block_path(1, 0)),
            "blocks_inserted",
        ),
        create_case(
            "summary",
            lambda messages: [user_message("Summary"), *messages[5:]],
            block_path(1),
            REWRITTEN.format(block_path(0)),
            "blocks_replaced",
        ),
        create_case(
            "mixed",
            replace_question("New", "One", "2"),
            block_path(1),
            REWRITTEN.format(block_path(0)),
            "blocks_replaced",
        ),
        create_case(
            "gap",
            lambda messages: [*messages[:3], without_thinking(messages[3]), *messages[4:]],
            block_path(5),
            GAP,
            "predecessor_missing",
        ),
        create_case(
            "gap and edit",
            lambda messages: [*messages[:3], without_thinking(messages[3]), user_message("?"), *messages[5:]],
            block_path(5),
            EDITED.format(block_path(4)),
            "blocks_modified",
        ),
    ],
)
def test_content_change_is_diagnosed(chat, modify, path, sentence, kind):
    response = chat.send(modify(chat.messages), **ERROR)
    assert response.error == format_mismatch(path, sentence)
    assert response.headers[MISMATCH_HEADER].startswith(f"kind={kind}; pattern=")


@pytest.mark.rule("B83")
def test_mismatch_header_is_sent_only_for_prefix_drops(chat):
    assert chat.send(system="New", **DROP).headers[MISMATCH_HEADER] == "kind=system_changed; pattern=system_rerendered"
    assert MISMATCH_HEADER not in chat.send(**DROP).headers
    assert MISMATCH_HEADER not in chat.send(system="New", model="claude-haiku-5-5", **DROP).headers
    chat.messages[3] = without_thinking(chat.messages[3])
    assert chat.send(**DROP).headers[MISMATCH_HEADER] == "kind=predecessor_missing; pattern=not_applicable"


@pytest.mark.rule("B83")
@pytest.mark.parametrize(("options", "status"), [({"mismatch_header": False}, 400), ({"account": "allow"}, 200)])
def test_mismatch_header_is_absent_when_disabled_or_allowed(options, status):
    with MockServer(**options) as mock:
        response = Chat(mock).add_turns(1).send(system="New")
    assert (response.status, response.headers[MISMATCH_HEADER]) == (status, None)


@pytest.mark.rule("B19", "B84")
def test_error_path_counts_merged_turns(mock):
    chat = Chat(mock)
    chat.messages = [user_message("One"), user_message("Two"), system_message("Three")]
    content = chat.add_turn(text_block("Four"), THINK, text_block("Five"))
    messages = [
        user_message("One"),
        user_message("2"),
        system_message("Three"),
        assistant_message(content[:1]),
        assistant_message(content[1:]),
        user_message("More"),
    ]
    assert chat.send(messages, **ERROR).error == format_mismatch(block_path(1, 1), EDITED.format(block_path(0, 1)))
    assert get_mismatched_paths(chat, messages) == [block_path(4, 0)]


@pytest.mark.rule("B84")
def test_inserted_system_message_is_reported_in_preceding_turn(mock):
    chat = Chat(mock).add_turns(1)
    chat.messages.insert(1, system_message("Inserted"))
    assert chat.send(**ERROR).error == format_mismatch(block_path(1), INSERTED.format(block_path(0, 1)))


@pytest.mark.rule("B87")
def test_content_change_is_not_diagnosed_after_reset(chat):
    chat.mock.reset()
    chat.messages[0] = user_message("Edited")
    assert chat.send(**ERROR).error == format_mismatch(block_path(1))
    assert chat.send(system="New", **ERROR).error == format_mismatch(block_path(1), SYSTEM_DIFFERS)


@pytest.mark.rule("B15", "B18", "B89", "B91")
@pytest.mark.parametrize(
    ("modify", "expected"),
    [
        (lambda content: content[0].pop("signature"), "messages.1.content.0.thinking.signature: Field required"),
        (lambda content: content[0].pop("thinking"), "messages.1.content.0.thinking.thinking: Field required"),
        (
            lambda content: content[1].update(annotations=[]),
            "messages.1.content.1.text.annotations: Extra inputs are not permitted",
        ),
        (
            lambda content: content[0].update(index=0),
            "messages.1.content.0.thinking.index: Extra inputs are not permitted",
        ),
        (lambda content: content.append(text_block("")), "messages: text content blocks must be non-empty"),
        (
            lambda content: content[0].update(signature=""),
            "messages.1.content.0.thinking: each thinking block must contain thinking",
        ),
        (
            lambda content: content.reverse(),
            "messages.1: The final block in an assistant message cannot be `thinking`.",
        ),
    ],
)
def test_malformed_turn_is_rejected_before_prefix_check(chat, modify, expected):
    modify(chat.messages[1]["content"])
    assert chat.send(system="New").error == expected


@pytest.mark.rule("B89")
def test_turn_may_end_in_thinking_if_issued_reply_did(mock):
    chat = Chat(mock)
    chat.add_turn(THINK)
    assert get_mismatched_paths(chat.add_turns(1)) == []


@pytest.mark.rule("B51")
def test_enabled_thinking_is_off_in_a_tool_loop_without_a_leading_block(mock):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    betas = ["interleaved-thinking-2025-05-14"]
    chat = Chat(mock, model="claude-sonnet-4-6", tools=[LOOKUP], thinking=thinking, betas=betas)
    chat.add_turn(THINK, tool_call(word="a"))
    chat.messages[1], complete_turn = without_thinking(chat.messages[1]), chat.messages[1]
    assert [block["type"] for block in chat.add_turn()] == ["text"]
    assert [(finding.kind, finding.cause) for finding in mock.report().findings] == [("lost", "thinking-dropped")]
    assert chat.send().content[0]["type"] == "thinking"
    assert chat.send([chat.messages[0], complete_turn, chat.messages[2]]).content[0]["type"] == "thinking"


@pytest.mark.rule("B89")
@pytest.mark.parametrize(
    ("model", "thinking_off_type"), [("claude-haiku-5-5", "disabled"), ("claude-sonnet-5-5", "between_tools")]
)
def test_effort_cannot_change_with_thinking_off(mock, model, thinking_off_type):
    messages = [*GO, system_message([], output_config={"effort": "low"})]
    fields = {"model": model, "betas": ["mid-conversation-output-config-2026-07-01"]}
    assert get_error_message(post_messages(mock, messages, **fields)) is None
    fields["thinking"] = {"type": thinking_off_type}
    assert get_error_message(post_messages(mock, messages, output_config={"effort": "low"}, **fields)) is None
    assert post_messages(mock, messages, output_config={"effort": "high"}, **fields).error == (
        "messages.1: output_config.effort 'low' differs from the 'high' in effect before it; effort cannot change "
        "when thinking is disabled on this model. Use effort 'high', or enable thinking."
    )


@pytest.mark.rule("B89")
def test_deferring_all_tools_is_rejected(mock):
    response = post_messages(mock, GO, tools=[LOOKUP | {"defer_loading": True}])
    assert response.error == "At least one tool must have defer_loading=false. All tools cannot be deferred."


@pytest.mark.rule("B89", "B91")
def test_strict_betas_rejects_unknown_beta_before_schema_errors(mock):
    assert get_error_message(post_messages(mock, GO, betas=["unheard-of"])) is None
    with MockServer(strict_betas=True) as strict_mock:
        assert get_error_message(post_messages(strict_mock, GO, **BETA)) is None
        assert post_messages(strict_mock, GO, betas=["unheard-of"], unknown_field=1).error == (
            "Unexpected value(s) `unheard-of` for the `anthropic-beta` header. Please consult our documentation at "
            "docs.claude.com or try again without the header."
        )


@pytest.mark.rule("B90")
@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([*GO, system_message("a")], None),
        ([*GO, system_message("a"), system_message("b"), assistant_message("Yes"), *GO], None),
        ([*GO, assistant_message(SEARCH), system_message("a")], None),
        ([system_message("a"), *GO], "messages.0: use the top-level 'system' parameter for the initial system prompt"),
        (
            [*GO, assistant_message("Yes"), system_message("a")],
            "messages.2: role 'system' must follow a 'user' message or an 'assistant' message ending in a server "
            "tool result",
        ),
        (
            [*GO, system_message("a"), *GO],
            "messages.1: role 'system' must precede an 'assistant' message or end the array",
        ),
    ],
)
def test_system_message_position_is_validated(mock, messages, expected):
    assert get_error_message(post_messages(mock, messages)) == (expected and expected + DIRECTIVE)


@pytest.mark.rule("B91", "B92", "B93", "B94")
def test_errors_are_reported_in_check_order(mock):
    chat = Chat(mock).add_turns(1)
    run, last_reply = chat.add_turn(THINK, THINK, text_block("a")), chat.add_turn()
    chat.fields = {"system": "New", **ERROR}
    assert BOUND in chat.send().error
    del run[0]
    assert chat.send().error == f"{block_path(3)}: {MODIFIED}"
    last_reply[0]["signature"] = "AAAA"
    assert chat.send().error == f"{block_path(5)}: {BAD_SIGNATURE}"
    run[0]["signature"] = "AAAA"
    assert chat.send().error == f"{block_path(3)}: {BAD_SIGNATURE}"
    last_reply.append(text_block(""))
    assert chat.send().error == "messages: text content blocks must be non-empty"
    chat.fields["thinking"] = {"type": "between_tools"}
    assert chat.send().error == '"thinking.type.between_tools" is not supported for this model.'
    assert chat.send(unknown_field=1).error == "unknown_field: Extra inputs are not permitted"
    assert chat.send(unknown_field=1, headers={"x-api-key": None}).status == 401


@pytest.mark.rule("B92")
def test_dropped_block_still_requires_valid_signature(chat):
    chat.messages[3]["content"][0]["signature"] = "AAAA"
    assert chat.send(model="claude-haiku-5-5").error == f"{block_path(3)}: {BAD_SIGNATURE}"
    assert chat.send(system="New", **DROP).error == f"{block_path(3)}: {BAD_SIGNATURE}"


@pytest.mark.rule("B93")
def test_edit_during_model_switch_fails_after_switching_back(chat):
    chat.fields |= {"system": "New", **ERROR}
    assert get_transformations(chat.send(model="claude-haiku-5-5")) == model_mismatch_entries(
        block_path(1), block_path(3), block_path(5)
    )
    chat.add_turn(THINK, text_block("Seven"), model="claude-haiku-5-5")
    assert chat.send().error == format_mismatch(block_path(1), SYSTEM_DIFFERS)


@pytest.mark.rule("B94")
def test_rejected_request_does_not_consume_script(chat):
    chat.mock.script({"content": [text_block("Scripted")]})
    assert chat.send(system="New").status == 400
    assert chat.send().content == [text_block("Scripted")]
