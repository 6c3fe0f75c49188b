"""A finding's locations tell its instances apart, and do not depend on the day, the seed or the turn."""

import pytest

from support.client import LOOKUP, Chat, text_block, user_message, without_thinking
from thinkcheck.findings.locations import locate_block_changes, locate_text_changes, normalize_path
from thinkcheck.mockserver import MockServer


@pytest.mark.parametrize(
    ("previous", "current", "expected"),
    [
        ("Be kind. Today is 2027-01-08.", "Be kind. Today is 2027-01-09.", ["system: Today is"]),
        ("Today is Sunday, January 31.", "Today is Monday, February 1.", ["system: Today is"]),
        ("Today is Friday 10:00.", "Today is Friday 10:01.", ["system: Today is"]),
        ("Fri Jan 8 10:00", "Fri Jan 8 10:01", ["system"]),
        ("<now>10:00</now>", "<now>10:01</now>", ["system: <now>"]),
        ("User: Ann Lee\nmode=plan", "User: Ann Ray\nmode=edit", ["system: User:", "system: mode="]),
        ("The current mode is plan.", "The current mode is edit.", ["system: The current mode"]),
        ("Be kind.", "Be kind. Remember cats.", ["system"]),
        ("One.\nTwo.", "Two.\nOne.", ["system"]),
    ],
)
def test_text_change_is_named_by_its_unchanged_first_words(previous, current, expected):
    assert list(locate_text_changes("system", previous, current)) == expected


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("messages.11", "messages"),
        ("messages.3.content.0.citations", "messages.citations"),
        ("messages.3.content.1.input.word", "messages.input"),
        ("", "request"),
    ],
)
def test_path_loses_its_indexes(path, expected):
    assert normalize_path(path) == expected


def test_finding_has_the_locations_of_all_its_requests():
    with MockServer(tools=[]) as mock:
        chat = Chat(mock, system="Day 1.\nMode: a", tools=[LOOKUP]).add_turns(1)
        chat.send(system="Day 2.\nMode: a")
        chat.send(system="Day 1.\nMode: b", tools=[LOOKUP | {"name": "plot"}])
    assert {finding.cause: finding.locations for finding in mock.report().findings} == {
        "system-changed": ["system: Day", "system: Mode:"],
        "tools-changed": ["tools: lookup", "tools: plot"],
    }


@pytest.mark.parametrize(
    ("field", "previous", "current", "expected"),
    [
        ("text", "One  two", "One two", "whitespace"),
        ("text", "One two", "One t", "truncated"),
        ("text", "One two", "One two -- bot", "extended"),
        ("text", "One two", "One… [truncated 4 characters]", "edited [truncated]"),
        ("text", "One [a] b", "One [cut]", "edited [cut]"),
        ("text", "One <b>é</b>", "One <b></b>", "edited"),
        ("content", [text_block("An entry")], [text_block("<result>An entry</result>")], "extended <result>"),
        ("content", [text_block("An entry")], None, "removed"),
        ("input", {"word": "a"}, {"word": "a", "limit": 10}, "added limit"),
        ("input", {"word": "a"}, {"WORD": "a"}, "edited"),
    ],
)
def test_block_change_is_named_by_its_field_and_type_of_edit(field, previous, current, expected):
    blocks = ({"type": "block", field: value} for value in (previous, current))
    assert locate_block_changes(*blocks) == (f"block.{field}: {expected}",)


def test_removed_reminder_is_named_by_its_tag(mock):
    chat = Chat(mock)
    chat.messages = [{"role": "user", "content": [text_block("Hello"), text_block("<todo>Item 1</todo>")]}]
    chat.add_turn()
    chat.send([user_message("Hello"), *chat.messages[1:]])
    assert [finding.locations for finding in mock.report().findings] == [["messages: <todo>"]]


def test_repeated_edit_has_the_location_of_the_edit(mock):
    chat = Chat(mock)
    for day in range(4):
        chat.messages = list(map(without_thinking, chat.messages))
        chat.add_turn(system=f"Today is {day}")
    assert [finding.locations for finding in mock.report().findings] == [["system: Today is"]]
