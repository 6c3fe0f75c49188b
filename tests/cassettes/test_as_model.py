"""`as_model`: recordings without thinking, checked as if a model with the prefix check had answered them."""

import pytest
import vcr
from click.testing import CliRunner

from support.client import LOOKUP, Chat, assistant_message, text_block, user_message
from support.logs import audit_one, build_exchanges, list_causes, list_pairs, write_lines
from thinkcheck import cassettes
from thinkcheck.cli import main
from thinkcheck.mockserver import NotIntact

OLD_MODEL, NEW_MODEL = "claude-haiku-4-5", "claude-opus-5-6"


@pytest.fixture
def exchanges():
    return build_exchanges(thinks=False, model=OLD_MODEL)


def audit_exchanges(path, exchanges):
    return audit_one(write_lines(path, list_pairs(exchanges)), as_model=NEW_MODEL)


def test_append_only_conversation_is_intact(path, exchanges):
    report = audit_exchanges(path, exchanges)
    assert (report.verdict, report.blocks_checked) == ("intact", 3)
    assert audit_one(path).status == "skipped"


@pytest.mark.parametrize(
    ("changes", "cause", "expected_path"),
    [
        (lambda messages: {"system": "Today is Tuesday."}, "system-changed", "system"),
        (lambda messages: {"tools": [LOOKUP | {"description": "New"}]}, "tools-changed", "tools.0"),
        (lambda messages: {"messages": messages[2:]}, "history-truncated", "messages.0.content.0"),
        (lambda messages: {"messages": [user_message("New"), *messages[1:]]}, "message-edited", "messages.0.content.0"),
        (
            lambda messages: {"messages": [messages[0], assistant_message("Answer 0  for a"), *messages[2:]]},
            "text-edited",
            "messages.1.content.0",
        ),
    ],
)
def test_change_that_the_old_model_accepted_is_found(path, exchanges, changes, cause, expected_path):
    exchanges[-1][0].update(changes(exchanges[-1][0]["messages"]))
    (finding,) = audit_exchanges(path, exchanges).findings
    assert (finding.kind, finding.cause, finding.path) == ("rejected", cause, expected_path)
    assert list_causes(audit_one(write_lines(path, [request for request, _ in exchanges]), as_model=NEW_MODEL)) == [
        cause
    ]


def test_options_that_the_new_model_rejects_are_a_note(path):
    exchanges = build_exchanges(thinks=False, model=OLD_MODEL, temperature=0.2)
    exchanges[-1][0]["system"] = "New"
    report = audit_exchanges(path, exchanges)
    assert list_causes(report) == ["system-changed"]
    assert "temperature" in report.notes[0].message


def test_equal_replies_and_examples_in_separate_conversations_are_intact(path):
    exchanges = []
    for system in ("One", "Two"):
        messages = [user_message("Example"), assistant_message("Written by hand")]
        for _ in range(3):
            messages = [*messages, user_message("Continue")]
            request = {"model": OLD_MODEL, "max_tokens": 9, "system": system, "messages": messages}
            exchanges.append((request, {"content": [text_block("OK")]}))
            messages = [*messages, assistant_message("OK")]
    report = audit_exchanges(path, exchanges)
    assert (report.verdict, report.blocks_checked) == ("intact", 4)


def test_real_thinking_of_a_model_without_the_check_is_checked(path):
    exchanges = build_exchanges(model="claude-sonnet-4-6")
    exchanges[-1][0]["system"] = "New"
    assert [finding.kind for finding in audit_exchanges(path, exchanges).findings] == ["rejected"]


@pytest.mark.parametrize("model", [OLD_MODEL, "gpt-6"])
def test_model_must_have_the_prefix_check(path, model):
    result = CliRunner().invoke(main, ["audit", "--as-model", model, str(path)])
    assert (result.exit_code, NEW_MODEL in result.stderr) == (2, True)


def test_vcrpy_cassette_is_checked_as_the_new_model(path, upstream):
    def run_chat(last_system):
        chat = Chat(upstream, model=OLD_MODEL, system="Monday").add_turns(2)
        return chat.send(system=last_system).status

    with vcr.use_cassette(path):
        run_chat("Monday")
    with cassettes.use_cassette(path, record_mode="none", as_model=NEW_MODEL) as cassette:
        run_chat("Monday")
    assert (cassette.report().verdict, cassette.report().blocks_checked) == ("intact", 2)
    with pytest.raises(NotIntact, match="system-changed"), cassettes.use_cassette(path, as_model=NEW_MODEL):
        assert run_chat("Tuesday") == 200
