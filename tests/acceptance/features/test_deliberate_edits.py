"""Intentional history edits: secret removal, client-side summaries, forks and new prompt versions."""

import json

import pytest

from support.api import get_bad_request_message
from support.binding import BOUND, block_path
from support.client import (
    LOOKUP,
    THINK,
    Chat,
    assistant_message,
    system_message,
    text_block,
    user_message,
    without_thinking,
)
from support.features import (
    CLEAR_AT,
    FALLBACK,
    FIND,
    INLINE,
    ON_DEMAND,
    OWLS,
    PINNING,
    PLOT,
    SUMMARIZE,
    TOOLSET,
    assert_clean,
    build_drop_fields,
    create_chat,
    get_dropped_paths,
    tool_definition,
)
from support.verdicts import get_findings, get_note_causes
from thinkcheck.mockserver import MockServer

ONLY_REMOVAL_NOTE = ([], ["thinking-removed-after-edit"])


def create_redacted_chat(mock):
    """Return a chat of six turns in which a secret was redacted from `messages.6` and the reply after it."""
    chat = create_chat(mock, tools=[LOOKUP]).add_turns(3)
    chat.messages[6]["content"][0]["content"] = "The password is hunter2."
    chat.add_turn(THINK, text_block("So it is hunter2."))
    chat.add_turns(2)
    chat.messages = json.loads(json.dumps(chat.messages).replace("hunter2", "removed"))
    return chat


def remove_thinking(chat, *indexes):
    for index in indexes:
        chat.messages[index] = without_thinking(chat.messages[index])


def test_removing_a_secret_and_all_later_thinking_is_a_note(mock):
    chat = create_redacted_chat(mock)
    remove_thinking(chat, 7, 9, 11)
    chat.add_turns(3)
    assert (get_findings(mock), get_note_causes(mock)) == ONLY_REMOVAL_NOTE
    assert mock.report().verdict == "intact"


@pytest.mark.parametrize("stripped_indexes", [(), (7,), (7, 9), (9, 11), (7, 11)])
@pytest.mark.parametrize("uses_drop_block", [False, True])
def test_removing_only_some_later_thinking_is_finding(mock, stripped_indexes, uses_drop_block):
    chat = create_redacted_chat(mock)
    remove_thinking(chat, *stripped_indexes)
    assert chat.send(**build_drop_fields(chat) if uses_drop_block else {}).status == (200 if uses_drop_block else 400)
    kind = "stale" if uses_drop_block else "rejected"
    # The secret was also removed from the model's text, which the thinking of messages 9 and 11 follows.
    later_edits = [] if stripped_indexes == (9, 11) else [(kind, "text-edited")]
    assert get_findings(mock) == [(kind, "tool-result-rewritten"), *later_edits]


def test_removing_thinking_before_secret_is_loss(mock):
    chat = create_redacted_chat(mock)
    remove_thinking(chat, *range(len(chat.messages)))
    chat.add_turns(2)
    assert get_findings(mock) == [("lost", "thinking-dropped")]


def test_removing_all_thinking_after_system_redaction_is_note(mock):
    chat = Chat(mock, system="The password is hunter2.").add_turns(3)
    chat.fields["system"] = "There is a password."
    remove_thinking(chat, 1, 3, 5)
    chat.add_turns(2)
    assert (get_findings(mock), get_note_causes(mock)) == ONLY_REMOVAL_NOTE


def test_replacing_compaction_block_with_client_summary_is_note(mock):
    chat = create_chat(mock, ON_DEMAND).add_turns(3)
    chat.messages[:2] = [assistant_message(chat.send(chat.messages[:2], compaction=SUMMARIZE).content)]
    chat.add_turns(1)
    chat.messages = [user_message("So far: owls."), *map(without_thinking, chat.messages[1:])]
    chat.add_turns(2)
    assert (get_findings(mock), get_note_causes(mock)) == ONLY_REMOVAL_NOTE


def test_occasional_client_summary_is_note(mock):
    chat = Chat(mock)
    for number in range(3):
        chat.add_turns(3)
        chat.messages = [user_message(f"Summary {number}."), *map(without_thinking, chat.messages[-3:])]
    chat.add_turns(2)
    assert (get_findings(mock), set(get_note_causes(mock))) == ([], set(ONLY_REMOVAL_NOTE[1]))


def test_forks_are_intact_but_cannot_exchange_thinking(mock):
    original = Chat(mock, system="Be brief.").add_turns(2)
    left, right = original.fork(), original.fork()
    left.messages[-1] = user_message("Try a cache.")
    right.messages.append(system_message("Try a queue."))
    left.add_turns(2)
    right.add_turns(2)
    assert_clean(mock)
    assert BOUND in get_bad_request_message(right.send([*right.messages[:6], *left.messages[5:]]))


def test_thinking_is_bound_to_prompt_version_of_its_request(mock):
    chat = create_chat(mock, system="Version 1").add_turns(1)
    chat.add_turn(system="Version 2", **build_drop_fields(chat))
    assert get_dropped_paths(chat, system="Version 2") == [block_path(1)]
    assert get_dropped_paths(chat, system="Version 1") == [block_path(3)]


def test_conversation_with_every_feature_resumes_on_new_server():
    mock_options = {"urls": {"https://example.invalid/a": b"owl"}, "mcp_tools": {"owls": [FIND]}, "tools": ["lookup"]}
    betas = (ON_DEMAND, PINNING, INLINE, CLEAR_AT, FALLBACK)
    with MockServer(**mock_options) as mock:
        chat = create_chat(mock, *betas, tools=[LOOKUP, TOOLSET], mcp_servers=[OWLS], fallbacks="default").add_turns(2)
        chat.messages[-1] = user_message(
            [{"type": "image", "source": {"type": "url", "url": "https://example.invalid/a"}}]
        )
        chat.messages += [
            system_message([tool_definition(PLOT)]),
            system_message("Be brief.", clear_at="next_user_message"),
        ]
        chat.add_turn({"type": "fallback"}, THINK, text_block("Hi"))
        chat.add_turns(2)
        chat.messages[:4] = [assistant_message(chat.send(chat.messages[:4], compaction=SUMMARIZE).content)]
        chat.add_turns(2)
    assert get_findings(mock) == []
    with MockServer(**mock_options) as chat.mock:
        chat.add_turns(2)
        assert_clean(chat.mock)
