"""A thinking block's fields, the signature chain, and runs of adjacent blocks."""

import pytest

from support.binding import (
    BAD_DATA,
    BAD_SIGNATURE,
    BETA,
    DROP,
    ERROR,
    GAP,
    MODIFIED,
    allowed_entries,
    block_path,
    dropped_entries,
    format_mismatch,
    get_error_message,
    get_mismatched_paths,
    get_transformations,
    model_mismatch_entries,
)
from support.client import (
    LOOKUP,
    REDACTED,
    THINK,
    Chat,
    assistant_message,
    text_block,
    thinking_block,
    tool_call,
    user_message,
    without_thinking,
)
from thinkcheck.mockserver import MockServer

CORRUPTIONS = {
    "one character": lambda value: value[:300] + ("B" if value[300] == "A" else "A") + value[301:],
    "first character": lambda value: "A" + value[1:],
    "truncated": lambda value: value[:-4],
    "first 255 characters": lambda value: value[:255],
    "doubled": lambda value: value * 2,
    "trailing newline": lambda value: value + "\n",
    "not base64": lambda value: value[:40] + "…",
    "empty": lambda value: "",
}


def omit_thinking(chat, *indexes):
    """Return the history of `chat` without thinking in the messages at `indexes`."""
    return [without_thinking(message) if index in indexes else message for index, message in enumerate(chat.messages)]


@pytest.mark.rule("B36")
def test_text_added_to_empty_thinking_is_ignored(mock):
    chat = Chat(mock).add_turns(2)
    token_count = chat.send().json["usage"]["input_tokens"]
    block = chat.messages[1]["content"][0]
    assert block["thinking"] == ""
    block["thinking"] = "A placeholder. " * 20
    assert get_mismatched_paths(chat) == []
    assert chat.send().json["usage"]["input_tokens"] == token_count


@pytest.mark.rule("B37")
def test_edited_thinking_text_is_accepted_and_reported(mock):
    chat = Chat(mock)
    chat.add_turn(thinking_block("The real thought."), text_block("Done."))[0]["thinking"] = "Another thought."
    assert get_mismatched_paths(chat) == []
    assert {finding.kind for finding in mock.report().findings} == {"altered"}


@pytest.mark.rule("B38")
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupted_signature_is_rejected(mock, corruption):
    chat = Chat(mock)
    block = chat.add_turn(thinking_block("Hm."), text_block("Done."))[0]
    block["signature"] = CORRUPTIONS[corruption](block["signature"])
    assert chat.send().error == f"{block_path(1)}: {BAD_SIGNATURE}"


@pytest.mark.rule("B38")
@pytest.mark.parametrize("model", ["claude-opus-5-5", "claude-opus-5", "claude-sonnet-4-6"])
@pytest.mark.parametrize("fields", [{}, BETA, ERROR, DROP], ids=["plain", "beta", "error", "drop_block"])
def test_corrupted_signature_is_rejected_for_any_model_and_setting(mock, model, fields):
    chat = Chat(mock, model=model)
    block = chat.add_turn(THINK, text_block("Done."))[0]
    assert get_error_message(chat.send(**fields)) is None
    block["signature"] = block["signature"][:-8]
    assert chat.send(**fields).error == f"{block_path(1)}: {BAD_SIGNATURE}"


@pytest.mark.rule("B39", "B40", "B42", "B77")
def test_chain_gap_fails_next_block_and_drop_block_drops_later_blocks(mock):
    chat = Chat(mock).add_turns(4)
    assert chat.messages[3]["content"][0]["thinking"] == ""
    assert chat.send(omit_thinking(chat, 3), **ERROR).error == format_mismatch(block_path(5), GAP)
    assert get_transformations(chat.send(omit_thinking(chat, 3), **DROP)) == dropped_entries(
        block_path(5), block_path(7)
    )


@pytest.mark.rule("B40")
def test_chain_is_checked_within_turn(mock):
    chat = Chat(mock)
    content = chat.add_turn(THINK, text_block("a"), THINK, text_block("b"), THINK, text_block("c"))
    assert get_mismatched_paths(chat) == []
    del content[2]
    assert get_mismatched_paths(chat) == [block_path(1, 3)]


@pytest.mark.rule("B40")
def test_predecessor_from_sibling_branch_fails(mock):
    chat = Chat(mock)
    sibling_content = chat.fork().add_turn(thinking_block("One way."), text_block("Same"))
    chat.add_turn(thinking_block("Another way."), text_block("Same"))
    chat.add_turn()
    chat.messages[1] = assistant_message(sibling_content)
    assert get_mismatched_paths(chat) == [block_path(3)]


@pytest.mark.rule("B41")
@pytest.mark.parametrize("omitted_indexes", [(1,), (1, 3), (7,), (5, 7), (1, 7), (1, 3, 5, 7)], ids=str)
def test_oldest_and_newest_blocks_may_be_omitted(mock, omitted_indexes):
    chat = Chat(mock).add_turns(4)
    assert get_transformations(chat.send(omit_thinking(chat, *omitted_indexes), **ERROR)) == []


@pytest.mark.rule("B43", "B88")
def test_reordered_blocks_fail_without_diagnosis(mock):
    chat = Chat(mock).add_turns(2)
    first, second = chat.messages[1]["content"], chat.messages[3]["content"]
    first[0], second[0] = second[0], first[0]
    assert get_mismatched_paths(chat) == [block_path(1), block_path(3)]
    assert chat.send(**ERROR).error == format_mismatch(block_path(1))


@pytest.mark.rule("B43")
def test_block_moved_after_text_fails(mock):
    chat = Chat(mock, tools=[LOOKUP])
    content = chat.add_turn(THINK, text_block("Checking."), tool_call(word="a"))
    content[:2] = content[1], content[0]
    assert get_mismatched_paths(chat) == [block_path(1, 1)]


@pytest.mark.rule("B44", "B88")
def test_restored_block_fails_block_issued_without_it(mock):
    chat = Chat(mock).add_turns(1)
    original_message = chat.messages[1]
    chat.messages = omit_thinking(chat, 1)
    assert get_mismatched_paths(chat.add_turns(1)) == []
    chat.messages[1] = original_message
    assert get_mismatched_paths(chat) == [block_path(3)]
    assert chat.send(**ERROR).error == format_mismatch(block_path(3))


@pytest.mark.rule("B44")
def test_restored_block_passes_if_chain_is_intact(mock):
    chat = Chat(mock).add_turns(2)
    original_message = chat.messages[1]
    chat.messages = omit_thinking(chat, 1)
    chat.add_turn()
    chat.messages[1] = original_message
    assert get_mismatched_paths(chat) == []


@pytest.mark.rule("B45", "B46", "B72")
@pytest.mark.parametrize(("edited_index", "stale_indexes"), [(0, (1, 3)), (2, (3,))])
def test_blocks_issued_while_others_were_dropped_are_valid(mock, edited_index, stale_indexes):
    chat = Chat(mock).add_turns(2)
    chat.messages[edited_index] = user_message("Edited")
    for _ in range(2):
        chat.add_turn(**DROP)
        assert get_mismatched_paths(chat) == [block_path(index) for index in stale_indexes]
    assert get_mismatched_paths(chat, omit_thinking(chat, *stale_indexes)) == []


@pytest.mark.rule("B47")
@pytest.mark.parametrize(
    ("other_model", "dropped_on_return"),
    [("claude-opus-5", []), ("claude-sonnet-5-5", []), ("claude-fable-5", [block_path(3)])],
)
def test_switching_model_and_back_keeps_chain(mock, other_model, dropped_on_return):
    chat = Chat(mock, **ERROR).add_turns(1)
    assert get_transformations(chat.send(model=other_model)) == model_mismatch_entries(block_path(1))
    chat.add_turn(model=other_model)
    chat.add_turn()
    assert get_transformations(chat.send()) == model_mismatch_entries(*dropped_on_return)
    assert get_mismatched_paths(chat, omit_thinking(chat, 3)) == [block_path(5)]


@pytest.mark.rule("B47")
def test_allowed_mismatched_block_remains_in_chain():
    with MockServer(account="allow") as mock:
        chat = Chat(mock, **BETA).add_turns(2)
        chat.messages[2] = user_message("Edited")
        chat.add_turn()
        assert get_transformations(chat.send()) == allowed_entries(block_path(3))
        assert get_transformations(chat.send(omit_thinking(chat, 3))) == allowed_entries(block_path(5))


@pytest.fixture
def chat_with_runs(mock):
    """A chat of two turns. The first reply has three thinking blocks, text, one thinking block and text."""
    chat = Chat(mock)
    chat.add_turn(
        thinking_block("a"),
        REDACTED,
        thinking_block("c"),
        text_block("Between"),
        thinking_block("d"),
        text_block("End"),
    )
    return chat.add_turns(1)


def select_blocks(chat, block_indexes):
    """Return the history of `chat`, with its first reply rebuilt from the blocks at `block_indexes`."""
    content = chat.messages[1]["content"]
    return [chat.messages[0], assistant_message([content[index] for index in block_indexes]), *chat.messages[2:]]


@pytest.mark.rule("B48", "B52")
@pytest.mark.parametrize("block_indexes", [(0, 1, 2, 3, 4, 5), (3, 4, 5), (3, 5)], ids=str)
def test_run_may_be_sent_complete_or_omitted(chat_with_runs, block_indexes):
    assert get_mismatched_paths(chat_with_runs, select_blocks(chat_with_runs, block_indexes)) == []


@pytest.mark.rule("B48", "B49", "B52", "B89")
@pytest.mark.parametrize("fields", [{}, DROP], ids=["unset", "drop_block"])
@pytest.mark.parametrize(
    ("block_indexes", "error_index"),
    [
        pytest.param((1, 2, 3, 4, 5), 0, id="start missing"),
        pytest.param((0, 2, 3, 4, 5), 1, id="middle missing"),
        pytest.param((0, 1, 3, 4, 5), 1, id="end missing"),
        pytest.param((0, 2, 1, 3, 4, 5), 1, id="reordered"),
        pytest.param((0, 1, 3, 2, 4, 5), 1, id="split by text"),
        pytest.param((0, 1, 2, 4, 3, 5), 3, id="runs made adjacent"),
        pytest.param((0, 1, 2, 3, 4, 4, 5), 5, id="duplicated"),
    ],
)
def test_modified_run_is_rejected_in_any_turn(chat_with_runs, block_indexes, error_index, fields):
    assert (
        chat_with_runs.send(select_blocks(chat_with_runs, block_indexes), **fields).error
        == f"{block_path(1, error_index)}: {MODIFIED}"
    )


@pytest.mark.rule("B48", "B49")
def test_incomplete_last_run_is_rejected(chat_with_runs):
    assert (
        chat_with_runs.send(select_blocks(chat_with_runs, (0, 1, 3, 5))[:3]).error == f"{block_path(1, 1)}: {MODIFIED}"
    )


@pytest.mark.rule("B15", "B49")
def test_blank_text_between_blocks_is_ignored(mock):
    chat = Chat(mock)
    chat.add_turn(THINK, THINK, text_block("\n"), THINK, text_block("End"))
    assert get_mismatched_paths(chat, select_blocks(chat, (0, 1, 3, 4))) == []
    assert get_mismatched_paths(chat, select_blocks(chat, (0, 2, 1, 2, 3, 4))) == []


@pytest.mark.rule("B50", "B52")
def test_all_blocks_of_run_are_dropped_together(mock):
    chat = Chat(mock).add_turns(2)
    chat.add_turn(THINK, REDACTED, THINK, text_block("End"))
    assert get_transformations(chat.send(omit_thinking(chat, 3), **DROP)) == dropped_entries(
        block_path(5, 0), block_path(5, 1), block_path(5, 2)
    )


@pytest.mark.rule("B51")
def test_thinking_in_open_tool_round_is_optional_but_checked(mock):
    chat = Chat(mock, tools=[LOOKUP])
    chat.add_turn(THINK, tool_call(word="a"))
    assert get_transformations(chat.send(omit_thinking(chat, 1), **ERROR)) == []
    assert get_mismatched_paths(chat, system="New") == [block_path(1)]


@pytest.mark.rule("B52")
def test_redacted_thinking_is_bound_and_chained(mock):
    chat = Chat(mock).add_turns(1)
    chat.add_turn(REDACTED, text_block("End"))
    chat.add_turn()
    assert get_mismatched_paths(chat) == []
    assert get_mismatched_paths(chat, omit_thinking(chat, 3)) == [block_path(5)]
    chat.messages[2] = user_message("Edited")
    assert get_mismatched_paths(chat) == [block_path(3), block_path(5)]


@pytest.mark.rule("B52", "B89")
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupted_redacted_data_is_rejected(mock, corruption):
    chat = Chat(mock)
    block = chat.add_turn(REDACTED, text_block("End"))[0]
    block["data"] = CORRUPTIONS[corruption](block["data"])
    assert chat.send(**DROP).error == f"{block_path(1)}: {BAD_DATA}"


@pytest.mark.rule("B38", "B52")
def test_changing_block_type_invalidates_signature(mock):
    chat = Chat(mock)
    content = chat.add_turn(THINK, text_block("a"), REDACTED, text_block("b"))
    content[2] = thinking_block("") | {"signature": content[2]["data"]}
    assert chat.send().error == f"{block_path(1, 2)}: {BAD_SIGNATURE}"
    content[0] = REDACTED | {"data": content[0]["signature"]}
    assert chat.send().error == f"{block_path(1, 0)}: {BAD_DATA}"
