"""The word-level diff of two texts."""

import random

import pytest

from thinkcheck.findings.diff import format_differences
from thinkcheck.findings.word_diff import Segment, diff_words

PROSE = " ".join(f"Rule {number} applies to order {number * 7}." for number in range(5000))


def get_changes(old, new, **options):
    return [(kind, text) for kind, text, _ in diff_words(old, new, **options) if kind != "same"]


def test_changed_word_is_marked_whole():
    assert diff_words("Today is Monday.", "Today is Sunday.") == [
        Segment("same", "Today is "),
        Segment("removed", "Monday"),
        Segment("added", "Sunday"),
        Segment("same", "."),
    ]


@pytest.mark.parametrize("filler", [PROSE, "x " * 100_000, "ab" * 100_000], ids=["prose", "repeated", "one-word"])
def test_distant_changes_are_found_separately(filler):
    old, new = f"On Monday {filler} for Ada.", f"On Wednesday {filler} for Grace."
    assert get_changes(old, new) == [
        ("removed", "Monday"),
        ("added", "Wednesday"),
        ("removed", "Ada"),
        ("added", "Grace"),
    ]
    assert sum(len(segment.text) for segment in diff_words(old, new)) < 200


def test_long_insertion_does_not_hide_a_later_change():
    inserted = "".join(f"<note{number}>" for number in range(5000))
    changes = get_changes(f"{PROSE} for Ada.", f"{inserted}{PROSE} for Grace.")
    assert [kind for kind, _ in changes[:-2]] == ["added"] * 3
    assert changes[-2:] == [("removed", "Ada"), ("added", "Grace")]


def test_credentials_are_redacted():
    assert diff_words("key sk-ant-api03-aaaaaaaa", "key sk-ant-api03-bbbbbbbb") == []
    assert get_changes("key none", "key sk-ant-api03-bbbbbbbb") == [("removed", "none"), ("added", "[credential]")]


@pytest.mark.parametrize("max_changes", [2, 1000])
def test_segments_reconstruct_both_texts(max_changes):
    rng = random.Random(0)
    tokens = ["a", "the", "order", " ", " ", "\n", ".", "é", "7", "x" * 45]
    for _ in range(300):
        old_tokens = rng.choices(tokens, k=rng.choice([0, 3, 40, 400]))
        new_tokens = list(old_tokens)
        for _ in range(rng.randint(1, 6)):
            index = rng.randint(0, len(new_tokens))
            new_tokens[index : index + rng.randint(0, 4)] = rng.choices(tokens, k=rng.choice([0, 1, 2, 90]))
        old, new = "".join(old_tokens), "".join(new_tokens)
        segments = diff_words(old, new, context_length=10**6, change_length=10**6, max_changes=max_changes)
        assert bool(segments) == (old != new)
        if segments:
            assert "".join(text for kind, text, _ in segments if kind != "added") == old
            assert "".join(text for kind, text, _ in segments if kind != "removed") == new


def test_finding_shows_each_distant_change_with_context():
    old, new = f"On Monday {PROSE} for Ada.", f"On Friday {PROSE} for Grace."
    assert format_differences({"text": old}, {"text": new}, ("before", "now")) == [
        'before  text: "On Monday Rule 0 applies to order 0. Ru…"',
        "                  ^^^^^^",
        'now     text: "On Friday Rule 0 applies to order 0. Ru…"',
        "                  ^^^^^^",
        'before  text: "…9 applies to order 34993. for Ada."',
        "                                              ^^^",
        'now     text: "…9 applies to order 34993. for Grace."',
        "                                              ^^^^^",
    ]
