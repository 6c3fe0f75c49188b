"""The content of a block's prefix, and the blocks that each change invalidates."""

import pytest

from support.binding import (
    BETA,
    DROP,
    ERROR,
    block_path,
    get_error_message,
    get_mismatched_paths,
    get_transformations,
    is_block_accepted,
)
from support.client import (
    LOOKUP,
    THINK,
    Chat,
    assistant_message,
    build_tool_results,
    system_message,
    text_block,
    thinking_block,
    tool_call,
    user_message,
    without_thinking,
)

ALL_PATHS = [block_path(1), block_path(3), block_path(5)]


@pytest.fixture
def chat(mock):
    """A chat with replies of thinking and text in messages 1, 3 and 5."""
    chat = Chat(mock, system="Be brief.", tools=[LOOKUP])
    for number in range(3):
        chat.add_turn(thinking_block(f"Thought {number}"), text_block(f"Answer {number}"))
    return chat


@pytest.mark.rule("B1", "B4")
@pytest.mark.parametrize("fields", [{"system": "Be long."}, {"tools": [LOOKUP | {"description": "Find."}]}])
def test_system_or_tools_change_fails_every_block(chat, fields):
    assert get_mismatched_paths(chat) == []
    assert get_mismatched_paths(chat, **fields) == ALL_PATHS


@pytest.mark.rule("B1", "B3", "B4", "B20")
@pytest.mark.parametrize(
    ("index", "expected"),
    [(0, ALL_PATHS), (1, ALL_PATHS[1:]), (2, ALL_PATHS[1:]), (3, ALL_PATHS[2:]), (4, ALL_PATHS[2:]), (5, []), (6, [])],
)
def test_edited_message_fails_only_later_blocks(chat, index, expected):
    if index % 2:
        chat.messages[index]["content"][1]["text"] = "Edited"
    else:
        chat.messages[index]["content"] = "Edited"
    assert get_mismatched_paths(chat) == expected


@pytest.mark.rule("B1")
def test_earlier_content_in_same_message_is_in_prefix(mock):
    chat = Chat(mock)
    content = chat.add_turn(THINK, text_block("First"), THINK, text_block("Second"))
    content[1]["text"] = "Edited"
    assert get_mismatched_paths(chat) == [block_path(1, 2)]


@pytest.mark.rule("B2")
def test_retries_forks_and_rewinds_pass(chat):
    fork = chat.fork()
    fork.messages[4:] = [user_message("Another way")]
    fork.add_turn(THINK, text_block("Forked"))
    for messages in (chat.messages, fork.messages, chat.messages, chat.messages[:3]):
        assert get_mismatched_paths(chat, messages) == []
    assert get_mismatched_paths(chat, headers={"x-api-key": "another"}, metadata={"user_id": "someone else"}) == []


@pytest.mark.rule("B2")
def test_block_from_sibling_branch_fails(chat):
    fork = chat.fork()
    fork.messages[4:] = [user_message("Another way")]
    chat.messages[5] = assistant_message(fork.add_turn(THINK, text_block("Forked")))
    assert get_mismatched_paths(chat) == [block_path(5)]


@pytest.mark.rule("B3")
@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(lambda content: [content[0], text_block("Edited"), content[2]], id="text edited"),
        pytest.param(lambda content: [content[0], content[1], text_block("Added"), content[2]], id="text added"),
        pytest.param(lambda content: [content[0], content[2]], id="text deleted"),
        pytest.param(lambda content: [content[0], content[1], content[2] | {"input": {"word": "b"}}], id="call edited"),
    ],
)
def test_content_after_last_block_is_unchecked_until_next_block(mock, edit):
    chat = Chat(mock, tools=[LOOKUP])
    content = chat.add_turn(THINK, text_block("Checking."), tool_call(word="a"))
    chat.add_turn(THINK, text_block("Done."))
    chat.messages[1] = assistant_message(edit(content))
    assert get_mismatched_paths(chat, chat.messages[:3]) == []
    assert get_mismatched_paths(chat) == [block_path(3)]


@pytest.mark.rule("B4", "B5")
def test_each_block_is_bound_to_its_original_prefix(chat):
    original = chat.messages[2]
    chat.messages[2] = user_message("Edited")
    chat.add_turn(THINK, text_block("Later"), **DROP)
    assert get_mismatched_paths(chat) == [block_path(3), block_path(5)]
    chat.messages[2] = original
    assert get_mismatched_paths(chat) == [block_path(7)]


@pytest.mark.rule("B6")
def test_earlier_blocks_are_not_prefix_content(chat):
    chat.messages[1] = without_thinking(chat.messages[1])
    chat.messages[3]["content"][0]["thinking"] = "Edited"
    assert get_mismatched_paths(chat) == []


@pytest.mark.rule("B7")
@pytest.mark.parametrize(
    ("producer", "reader", "expected"),
    [
        ("claude-opus-5-5", "claude-opus-5-5", [block_path(1)]),
        ("claude-sonnet-5-5", "claude-opus-5-5", [block_path(1)]),
        ("claude-opus-5", "claude-opus-5-5", []),
        ("claude-opus-5", "claude-opus-5", []),
        ("claude-opus-5-5", "claude-opus-5", []),
    ],
)
def test_prefix_check_requires_checking_producer_and_reader(mock, producer, reader, expected):
    chat = Chat(mock, model=producer).add_turns(1)
    assert get_mismatched_paths(chat, model=reader, system="New") == expected


@pytest.mark.rule("B8")
@pytest.mark.parametrize(
    "fields",
    [
        {"model": "claude-fable-5-1"},
        {"max_tokens": 2000},
        {"output_config": {"effort": "low"}},
        {"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}},
        {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
        {"metadata": {"user_id": "someone"}},
        {"stop_sequences": ["STOP"]},
        {"service_tier": "standard_only"},
        {"temperature": 1},
        {"top_p": 0.99},
        {"thinking": {"type": "adaptive", "display": "summarized"}},
    ],
    ids=str,
)
def test_other_request_fields_are_not_in_prefix(chat, fields):
    assert get_transformations(chat.send(**fields, **BETA)) == []


@pytest.mark.rule("B8")
def test_stream_flag_is_not_in_prefix(chat):
    assert chat.send(stream=True, **ERROR).events[0]["message"]["input_transformations"] == []


@pytest.mark.rule("B9")
@pytest.mark.parametrize(
    "headers",
    [{"anthropic-version": "2026-10-21"}, {"user-agent": "another"}, {"anthropic-beta": "code-execution-2025-08-25"}],
    ids=str,
)
def test_headers_are_not_in_prefix(chat, headers):
    assert get_error_message(chat.send(headers=headers)) is None


@pytest.mark.rule("B19")
def test_splitting_and_merging_messages_of_one_role_passes(mock):
    chat = Chat(mock, tools=[LOOKUP])
    chat.messages = [user_message("One"), user_message("Two")]
    content = chat.add_turn(THINK, THINK, text_block("Checking."), THINK, tool_call(word="a"), tool_call(word="b"))
    chat.add_turn(THINK, text_block("Done."))
    split_messages = [assistant_message([block]) for block in content]
    split_messages += [user_message([block]) for block in build_tool_results(content)["content"]]
    assert (
        get_mismatched_paths(
            chat, [user_message([text_block("One"), text_block("Two")]), *split_messages, *chat.messages[4:]]
        )
        == []
    )
    assert get_mismatched_paths(chat, [user_message([text_block("Two"), text_block("One")]), *chat.messages[2:]]) != []


@pytest.mark.rule("B19")
def test_message_role_is_in_prefix(mock):
    before = [user_message("One"), assistant_message("Two"), user_message("Three")]
    assert not is_block_accepted(
        mock,
        {"messages": before},
        {"messages": [user_message([text_block("One"), text_block("Two"), text_block("Three")])]},
    )


@pytest.mark.rule("B20")
@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        pytest.param(
            lambda messages: [*messages[:3], user_message("Inserted"), *messages[3:]],
            [block_path(4), block_path(6)],
            id="inserted",
        ),
        pytest.param(
            lambda messages: [*messages[:2], messages[4], messages[3], messages[2], *messages[5:]],
            [block_path(3), block_path(5)],
            id="moved",
        ),
        pytest.param(lambda messages: [*messages[:3], *messages[5:]], [block_path(3)], id="deleted"),
        pytest.param(lambda messages: messages[2:], [block_path(1), block_path(3)], id="sliding window"),
        pytest.param(lambda messages: [user_message("Summary"), *messages[5:]], [block_path(1)], id="summary"),
    ],
)
def test_rearranging_earlier_messages_fails(chat, edit, expected):
    assert get_mismatched_paths(chat, edit(chat.messages)) == expected


@pytest.mark.rule("B54")
def test_client_written_turn_passes_only_when_appended(chat):
    client_content = [text_block("From another provider."), tool_call(word="a") | {"id": "call_1"}]
    inserted = [
        *chat.messages[:5],
        assistant_message(client_content),
        build_tool_results(client_content),
        *chat.messages[5:],
    ]
    assert get_mismatched_paths(chat, inserted) == [block_path(7)]
    chat.messages += [assistant_message(client_content), build_tool_results(client_content)]
    assert get_mismatched_paths(chat) == []
    chat.add_turn(THINK, text_block("Done."))
    assert get_mismatched_paths(chat) == []


@pytest.mark.rule("B22")
def test_appended_system_message_passes_and_removing_it_fails(chat):
    chat.messages.append(system_message("It is Monday."))
    chat.add_turn(THINK, text_block("Noted."))
    assert get_mismatched_paths(chat) == []
    del chat.messages[7]
    assert get_mismatched_paths(chat) == [block_path(7)]
