"""The state of each block in each request."""

import re

import pytest

from support.client import (
    LOOKUP,
    THINK,
    Chat,
    build_binding_fields,
    send_request,
    text_block,
    thinking_block,
    tool_call,
    user_message,
    without_thinking,
)
from thinkcheck.inspector.excerpts import diff_fields

STATE_NAMES = {"i": "issued", "n": "new", "k": "kept", "u": "unchecked", "e": "edited", "m": "moved", "a": "inserted"}
STATE_NAMES |= {"r": "removed", "s": "stale", "d": "dropped", "l": "lost"}


def get_grid(mock):
    return send_request(f"{mock.url}/_thinkcheck/inspector/conversation?number=1").json


def get_states(mock, column=-1):
    """Return `kind state` for each block of a request that is neither new nor unchanged."""
    grid = get_grid(mock)
    cells = re.sub(r"(\D)(\d+)", lambda run: run[1] * int(run[2]), grid["columns"][column]["cells"])
    changed_rows = [row for row in grid["order"] if row < len(cells) and cells[row] not in "_kni"]
    return [f"{grid['rows'][row]['kind']} {STATE_NAMES[cells[row]]}" for row in changed_rows]


def test_retries_forks_and_cache_markers_show_no_change(mock):
    chat = Chat(mock, system="Be brief.", tools=[LOOKUP]).add_turns(2)
    fork = chat.fork()
    chat.send()
    rows = len(get_grid(mock)["rows"])
    chat.send()
    assert len(get_grid(mock)["rows"]) == rows
    fork.messages[-1] = user_message("Something else")
    fork.add_turns(2)
    chat.messages[0] = user_message([text_block("Question 1") | {"cache_control": {"type": "ephemeral"}}])
    chat.add_turns(2)
    assert [get_states(mock, column) for column in range(8)] == [[]] * 8


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"system": "New"}, ["system edited", "thinking stale", "thinking stale"]),
        (
            {"system": "New", **build_binding_fields("drop_block")},
            ["system edited", "thinking dropped", "thinking dropped"],
        ),
        ({"tools": [LOOKUP | {"name": "other"}]}, ["tools edited", "thinking stale", "thinking stale"]),
    ],
)
def test_changed_system_or_tools_invalidates_thinking(mock, fields, expected):
    Chat(mock).add_turns(2).send(**fields)
    assert get_states(mock) == expected


def test_thinking_stays_lost_in_later_requests(mock):
    chat = Chat(mock).add_turns(1)
    chat.messages = list(map(without_thinking, chat.messages))
    chat.add_turns(2)
    assert get_states(mock, 1) == get_states(mock, 2) == ["thinking lost"]
    assert [column["first_change"] for column in get_grid(mock)["columns"]] == [None, [2, 3], [2, 3]]


def test_thinking_removed_after_an_edit_is_not_lost(mock):
    chat = Chat(mock).add_turns(2)
    chat.send([user_message("Edited"), *map(without_thinking, chat.messages[1:])])
    assert get_states(mock) == ["text edited", "thinking removed", "thinking removed"]


def test_rejected_gap_shows_lost_and_stale_thinking(mock):
    chat = Chat(mock).add_turns(3)
    chat.messages[3] = without_thinking(chat.messages[3])
    assert chat.send().status == 400
    assert get_states(mock) == ["thinking lost", "thinking stale"]


def test_sliding_window_shows_removed_blocks(mock):
    chat = Chat(mock).add_turns(2)
    chat.send(chat.messages[2:])
    assert get_states(mock) == ["text removed", "thinking removed", "text removed", "thinking stale"]


def test_inserted_block_is_listed_at_its_position(mock):
    chat = Chat(mock).add_turns(2)
    chat.messages[2] = user_message([text_block("Question 2"), text_block("A reminder")])
    chat.send()
    assert get_states(mock) == ["text inserted", "thinking stale"]


def test_reordered_blocks_show_both_orders_of_the_turn(mock):
    chat = Chat(mock, tools=[LOOKUP])
    first, text, second, call = chat.add_turn(THINK, text_block("Checking"), THINK, tool_call(word="a"))
    chat.messages[1]["content"] = [first, second, text, call]
    chat.send()
    assert get_states(mock) == ["thinking unchecked", "thinking moved"]
    (change,) = get_grid(mock)["columns"][1]["changes"].values()
    assert (change["before"], change["after"]) == ([3, 4, 5, 6], [3, 5, 4, 6])


@pytest.mark.parametrize(("issued", "expected"), [("Hmm", ["thinking edited"]), ("", [])])
def test_thinking_text_counts_as_edited_unless_it_was_empty(mock, issued, expected):
    chat = Chat(mock)
    chat.add_turn(thinking_block(issued), text_block("Done"))[0]["thinking"] = "Other"
    chat.send()
    assert get_states(mock) == expected


def test_long_text_is_truncated_around_its_difference():
    (change,), _ = diff_fields({"text": "a " * 5000 + "X" + " b" * 5000}, {"text": "a " * 5000 + " b" * 5000})
    assert change.name == "text"
    assert [segment.text for segment in change.segments if segment.kind != "same"] == ["X"]
    assert [bool(segment.omitted_length) for segment in change.segments] == [True, False, False, False, True]


def test_values_differ_by_type_and_by_absence():
    changes, _ = diff_fields({"input": {"a": 1, "b": None, "c": "1"}}, {"input": {"a": True, "c": 1}})
    assert [(change.name, change.absent) for change in changes] == [
        ("input.a", None),
        ("input.b", "after"),
        ("input.c", None),
    ]
    assert [[segment[:2] for segment in change.segments] for change in changes] == [
        [("removed", "1"), ("added", "true")],
        [("removed", "null")],
        [("removed", '"'), ("same", "1"), ("removed", '"')],
    ]


def test_changed_fields_beyond_the_limit_are_counted():
    changes, omitted_count = diff_fields([0] * 25, [1] * 25)
    assert ([change.name for change in changes], omitted_count) == (list(map(str, range(20))), 5)


def test_credential_is_redacted_in_a_value_that_is_not_a_string():
    (change,), _ = diff_fields({}, {"keys": ["line\nsk-ant-api03-abcdefghijklmnop"]})
    assert [segment.text for segment in change.segments] == ['["line\\n[credential]"]']
