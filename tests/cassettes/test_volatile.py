"""`volatile=`: a value that differs from the recording selects the same reply, and is still checked."""

import re

import pytest
import vcr

from support.client import Chat, user_message
from support.upstream import get_causes, record_chat
from thinkcheck import cassettes
from thinkcheck.cassettes.volatile import VolatileMask
from thinkcheck.mockserver import NotIntact

RECORDED, NEXT_DAY = "Today is Friday, 2027-01-08.", "Today is Saturday, 2027-01-09."


def test_date_that_is_written_once_per_conversation_replays(path):
    record_chat(path, system=RECORDED)
    with cassettes.replay(path, volatile=["date"]) as server:
        Chat(server, system=NEXT_DAY).add_turns(3)
    assert (server.report().verdict, server.report().blocks_checked, server.misses) == ("intact", 2, [])


@pytest.mark.parametrize(("first", "second"), [(RECORDED, NEXT_DAY), (NEXT_DAY, RECORDED)])
def test_date_that_changes_within_a_conversation_is_rejected(path, first, second):
    record_chat(path, system=RECORDED)
    with cassettes.replay(path, volatile="date") as server:
        assert Chat(server, system=first).add_turns(1).send(system=second).status == 400
    assert get_causes(server.report()) == [("rejected", "system-changed")]


def test_other_change_misses_and_a_miss_names_the_option(path):
    record_chat(path, system=RECORDED)
    with cassettes.replay(path, volatile="date") as server:
        assert Chat(server, system=f"{NEXT_DAY} Be brief.").send([user_message("Question 1")]).status == 400
    with cassettes.replay(path) as server:
        Chat(server, system=NEXT_DAY).send([user_message("Question 1")])
    assert "only a date differs" in server.misses[0]


@pytest.mark.parametrize(
    ("pattern", "first", "second"),
    [
        ("date", "January 31, 2027", "February 1, 2027"),
        ("date", "Fri, 8 Jan 2027", "Sat, 9 Jan 2027"),
        ("date", "1/8/2027", "12/10/2027"),
        ("date", "2027-01-08T10:00:00.5Z", "2027-01-09T09:30:11+01:00"),
        ("time", "9:05 AM", "23:59:01 UTC"),
        ("uuid", "7d1c9a52-3be4-4f16-9c2d-5a8e61f0b7c3", "00000000-0000-4000-8000-000000000000"),
        (r"/tmp/\w+", "/tmp/a1", "/tmp/b22"),
        (re.compile("run-[0-9]+"), "run-1", "run-22"),
    ],
)
def test_pattern_masks_its_values_and_nothing_else(pattern, first, second):
    mask_value = VolatileMask([pattern]).mask_value
    assert (
        mask_value(f"At {first}, order 7") == mask_value(f"At {second}, order 7") != mask_value(f"At {second}, order 8")
    )


def test_invalid_pattern_is_an_error(path):
    with pytest.raises(ValueError, match="`volatile` takes"):
        cassettes.replay(path, volatile=["("])


def test_vcrpy_body_matcher_ignores_the_value(path, upstream):
    options = {"match_on": ["method", "uri", "body"], "volatile": ["date"], "record_mode": "none"}
    with vcr.use_cassette(path):
        Chat(upstream, system=RECORDED).add_turns(2)
    with cassettes.use_cassette(path, **options) as cassette:
        Chat(upstream, system=NEXT_DAY).add_turns(2)
    assert cassette.report().verdict == "intact"
    with pytest.raises(NotIntact, match="system-changed"), cassettes.use_cassette(path, **options):
        Chat(upstream, system=NEXT_DAY).add_turns(1).send(system=RECORDED)
