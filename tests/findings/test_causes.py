"""Each change to a request is reported with its own cause."""

import pytest

from support.client import (
    LOOKUP,
    REDACTED,
    THINK,
    Chat,
    assistant_message,
    build_binding_fields,
    system_message,
    text_block,
    thinking_block,
    tool_call,
    user_message,
    without_thinking,
)
from support.verdicts import get_findings

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
CITED = text_block("Cited.") | {"citations": [{"type": "char_location", "cited_text": "x"}]}
SEARCH = [
    {"type": "server_tool_use", "name": "web_search", "input": {"query": "x"}},
    {"type": "web_search_tool_result", "content": []},
]


def select_blocks(*indexes):
    return lambda blocks: [blocks[index] for index in indexes]


def edit_block(index, **fields):
    def apply_edit(blocks):
        changes = {key: value(blocks[index][key]) if callable(value) else value for key, value in fields.items()}
        changed = {key: value for key, value in (blocks[index] | changes).items() if value is not None}
        return [*blocks[:index], changed, *blocks[index + 1 :]]

    return apply_edit


TURN_CHANGES = [
    ("lost", "thinking-dropped", [THINK, text_block("A")], select_blocks(1)),
    ("lost", "thinking-dropped", [THINK, tool_call(word="a")], select_blocks(1)),
    ("lost", "redacted-thinking-dropped", [REDACTED, text_block("A")], select_blocks(1)),
    (
        "lost",
        "empty-thinking-dropped",
        [THINK, text_block("A"), thinking_block("b"), text_block("B")],
        select_blocks(1, 2, 3),
    ),
    ("lost", "thinking-merged", [THINK, text_block("A"), THINK, text_block("B")], select_blocks(0, 1, 3)),
    (
        "lost",
        "thinking-demoted",
        [thinking_block("Hmm."), text_block("A")],
        lambda blocks: [text_block("<think>Hmm.</think>"), blocks[1]],
    ),
    ("rejected", "redacted-thinking-dropped", [THINK, REDACTED, text_block("A")], select_blocks(0, 2)),
    (
        "rejected",
        "empty-thinking-dropped",
        [thinking_block("a"), THINK, thinking_block("c"), text_block("A")],
        select_blocks(0, 2, 3),
    ),
    ("rejected", "thinking-merged", [THINK, THINK, text_block("A")], select_blocks(1, 2)),
    ("rejected", "thinking-duplicated", [THINK, text_block("A")], select_blocks(0, 0, 1)),
    ("rejected", "thinking-duplicated", [THINK, text_block("A"), text_block("B")], select_blocks(0, 1, 0, 2)),
    (
        "rejected",
        "thinking-split",
        [thinking_block("ab"), text_block("A")],
        lambda blocks: [blocks[0] | {"signature": ""}, *blocks],
    ),
    ("rejected", "thinking-key-missing", [THINK, text_block("A")], edit_block(0, thinking=None)),
    ("rejected", "thinking-field-added", [THINK, text_block("A")], edit_block(0, cache_control={"type": "ephemeral"})),
    ("rejected", "signature-missing", [THINK, text_block("A")], edit_block(0, signature=None)),
    ("rejected", "signature-missing", [THINK, text_block("A")], edit_block(0, signature="")),
    ("rejected", "signature-missing", [thinking_block("a"), text_block("A")], edit_block(0, signature="")),
    (
        "rejected",
        "signature-altered",
        [THINK, text_block("A")],
        edit_block(0, signature=lambda signature: signature[:512]),
    ),
    (
        "rejected",
        "signature-altered",
        [REDACTED, text_block("A")],
        edit_block(0, data=lambda signature: "[MASKED]" + signature[40:]),
    ),
    (
        "rejected",
        "signature-unknown",
        [text_block("A")],
        lambda blocks: [thinking_block("Mine") | {"signature": "made-up"}, *blocks],
    ),
    ("rejected", "blocks-regrouped", [THINK, text_block("A"), THINK, text_block("B")], select_blocks(0, 2, 1, 3)),
    ("rejected", "blocks-regrouped", [THINK, text_block("A")], select_blocks(1, 0)),
    ("rejected", "blocks-regrouped", [THINK, text_block("A"), tool_call()], select_blocks(1, 0, 2)),
    ("rejected", "block-dropped", [THINK, *SEARCH, THINK, text_block("A")], select_blocks(0, 3, 4)),
    ("rejected", "block-inserted", [THINK, text_block("A")], lambda blocks: [text_block("Bot:"), *blocks]),
    ("rejected", "text-edited", [text_block("A"), THINK, text_block("B")], edit_block(0, text="a")),
    ("rejected", "citations-dropped", [CITED, THINK, text_block("B")], edit_block(0, citations=None)),
    (
        "rejected",
        "tool-input-rewritten",
        [tool_call(n=2**53 + 1), THINK, tool_call()],
        edit_block(0, input={"n": 2**53}),
    ),
    ("rejected", "tool-pair-broken", [THINK, text_block("A")], lambda blocks: [*blocks, tool_call() | {"id": "mine"}]),
    ("altered", "thinking-text-edited", [thinking_block("a\n"), text_block("A")], edit_block(0, thinking="a")),
    ("altered", "encoding-damaged", [thinking_block("é"), text_block("A")], edit_block(0, thinking="\ufffd\ufffd")),
    ("altered", "encoding-damaged", [THINK, text_block("é")], edit_block(1, text="Ã©")),
    ("altered", "blocks-regrouped", [THINK, tool_call(), text_block("A")], select_blocks(0, 2, 1)),
    (
        "altered",
        "text-blocks-regrouped",
        [THINK, text_block("A"), text_block("B")],
        lambda blocks: [blocks[0], text_block("A\nB")],
    ),
    ("altered", "tool-input-rewritten", [THINK, tool_call(flag=1)], edit_block(1, input={"flag": True})),
    (
        "altered",
        "block-edited",
        [THINK, *SEARCH, text_block("A")],
        edit_block(2, content=[{"type": "web_search_result"}]),
    ),
]


@pytest.mark.parametrize(("kind", "cause", "reply", "change"), TURN_CHANGES)
def test_turn_change_reports_its_kind_and_cause(mock, kind, cause, reply, change):
    chat = Chat(mock, tools=[LOOKUP])
    issued = chat.add_turn(*reply)
    chat.messages[1]["content"] = change(issued)
    response = chat.send()
    assert (response.status == 400) == (kind == "rejected")
    assert get_findings(mock) == [(kind, cause)]


def replace_message(index, message):
    return lambda messages: [*messages[:index], message, *messages[index + 1 :]]


def shorten_result(messages):
    messages[5]["content"][0]["content"] = "[cleared]"
    return messages


def rename_call(messages):
    messages[4]["content"][1]["id"] = messages[5]["content"][0]["tool_use_id"] = "call_1"
    return messages


FIRST_PROMPT = [text_block("Hello"), IMAGE, text_block("<reminder>")]
HISTORY_EDITS = [
    ("message-edited", replace_message(0, user_message([text_block("Hi"), *FIRST_PROMPT[1:]]))),
    ("reminder-removed", replace_message(0, user_message(FIRST_PROMPT[:2]))),
    ("media-rewritten", replace_message(0, user_message([FIRST_PROMPT[0], text_block("[image]"), FIRST_PROMPT[2]]))),
    ("messages-reordered", replace_message(0, user_message([IMAGE, FIRST_PROMPT[0], FIRST_PROMPT[2]]))),
    ("content-inserted", replace_message(0, user_message([*FIRST_PROMPT, text_block("More")]))),
    ("system-message-changed", replace_message(1, system_message("Be long."))),
    ("system-message-changed", lambda messages: messages[:1] + messages[2:]),
    ("tool-result-rewritten", shorten_result),
    ("tool-id-rewritten", rename_call),
    ("history-truncated", lambda messages: messages[3:]),
    ("history-summarized", lambda messages: [user_message("Summary"), *messages[3:]]),
    ("history-summarized", lambda messages: [user_message("Summary"), assistant_message("Understood."), *messages[3:]]),
    ("messages-removed", lambda messages: messages[:4] + messages[6:]),
    ("thinking-gap", lambda messages: replace_message(4, without_thinking(messages[4]))(messages)),
]


@pytest.fixture
def chat(mock):
    chat = Chat(mock, tools=[LOOKUP], system="Be kind.")
    chat.messages = [user_message(FIRST_PROMPT), system_message("Be brief.")]
    chat.add_turn(THINK, text_block("First."))
    chat.add_turn(THINK, tool_call(word="a"))
    chat.add_turn(THINK, text_block("Third."))
    return chat


@pytest.mark.parametrize(("cause", "change"), HISTORY_EDITS)
def test_history_edit_is_rejected_with_its_cause(mock, chat, cause, change):
    assert chat.send(change(chat.messages)).status == 400
    assert get_findings(mock) == [("rejected", cause)]


@pytest.mark.parametrize(("cause", "change"), HISTORY_EDITS[:-1])
def test_history_edit_is_stale_under_drop_block(mock, chat, cause, change):
    assert chat.send(change(chat.messages), **build_binding_fields("drop_block")).status == 200
    assert get_findings(mock) == [("stale", cause)]


def test_gap_under_drop_block_is_one_loss(mock, chat):
    chat.messages[4] = without_thinking(chat.messages[4])
    assert chat.send(**build_binding_fields("drop_block")).status == 200
    assert get_findings(mock) == [("lost", "thinking-dropped")]


@pytest.mark.parametrize(
    ("cause", "fields", "detail"),
    [
        ("system-changed", {"system": "Be kinder."}, '"Be kinder."'),
        ("tools-changed", {"tools": [LOOKUP | {"description": "Look up."}]}, 'description: "Look up."'),
        ("tools-changed", {"tools": [LOOKUP, LOOKUP | {"name": "plot"}]}, 'tools.1, the tool "plot", was added'),
        ("tools-changed", {"tools": []}, 'the tool "lookup" was removed'),
        ("beta-missing", build_binding_fields("error") | {"betas": []}, "block_binding: Extra inputs"),
        ("field-unknown", {"seed": 1}, "seed: Extra inputs"),
        ("invalid-request", {"tool_choice": {"type": "any"}}, "not supported for this model"),
    ],
)
def test_request_field_change_reports_cause_and_detail(mock, chat, cause, fields, detail):
    assert chat.send(**fields).status == 400
    assert get_findings(mock) == [("rejected", cause)]
    assert detail in mock.report().findings[0].message


def test_hoisted_system_message_is_not_reported_as_system_change(mock, chat):
    del chat.messages[1]
    chat.send(system="Be kind.\n\nBe brief.")
    assert get_findings(mock) == [("rejected", "system-message-hoisted")]


def test_spliced_turns_report_turns_merged(mock, chat):
    spliced = assistant_message(chat.messages[4]["content"][:1] + chat.messages[6]["content"])
    chat.send([*chat.messages[:4], spliced, user_message("Next")])
    assert get_findings(mock) == [("rejected", "turns-merged")]


def test_restored_thinking_is_rejected(mock):
    chat = Chat(mock).add_turns(1)
    original = chat.messages[1]
    chat.messages[1] = without_thinking(original)
    chat.add_turn()
    chat.messages[1] = original
    assert chat.send().status == 400
    assert get_findings(mock) == [("lost", "thinking-dropped"), ("rejected", "thinking-restored")]


def test_stripping_readable_thinking_on_model_switch_is_lost(mock):
    chat = Chat(mock).add_turns(1)
    chat.send(list(map(without_thinking, chat.messages)), model="claude-fable-5-2")
    assert get_findings(mock) == [("lost", "thinking-stripped-on-model-switch")]


def test_edit_after_reset_reports_generic_cause(mock):
    chat = Chat(mock).add_turns(1)
    mock.reset()
    chat.send([user_message("Other"), *chat.messages[1:]])
    assert get_findings(mock) == [("rejected", "history-edited")]
