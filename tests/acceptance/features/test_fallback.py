"""Refusals, server-side fallback, and how a client must resend a fallback reply."""

import anthropic
import pytest

from support.api import (
    HELLO,
    SEARCH_CALL,
    SEARCH_RESULT,
    THREADS_BETA,
    WEB_SEARCH,
    get_bad_request_message,
    get_rejection,
    get_types,
)
from support.binding import MODIFIED, block_path, get_transformations, model_mismatch_entries
from support.client import (
    LOOKUP,
    MODEL,
    REDACTED,
    THINK,
    Chat,
    assistant_message,
    build_tool_results,
    post_messages,
    text_block,
    tool_call,
    user_message,
)
from support.features import FALLBACK, assert_clean, create_chat, get_dropped_paths
from support.verdicts import get_findings, get_note_causes
from thinkcheck.wire.sse import accumulate_events

FALLBACK_BLOCK = {"type": "fallback"}
FALLBACK_MODEL = "claude-opus-5"


def stream_fallback_reply(mock, *script, **fields):
    """Return a chat of one turn, and the content of a second reply that was streamed from `script`."""
    chat = create_chat(mock, FALLBACK, fallbacks=[{"model": FALLBACK_MODEL}], tools=[LOOKUP, WEB_SEARCH], **fields)
    chat.add_turn(THINK, text_block("One."))
    mock.script({"content": list(script)})
    return chat, accumulate_events(chat.send(stream=True).events)["content"]


def resend_reply(chat, content):
    """Append `content` and the next user message to `chat`, and return the response to that history."""
    results = build_tool_results(content)
    chat.messages += [assistant_message(content), results if results["content"] else user_message("More")]
    return chat.send()


@pytest.mark.rule("A82")
def test_refusal_is_200_with_stop_details(mock):
    mock.script({"content": [], "stop_reason": "refusal", "category": "cyber"})
    message = post_messages(mock, HELLO).json
    assert (message["content"], message["stop_details"]) == (
        [],
        {"type": "refusal", "category": "cyber", "explanation": None},
    )
    assert post_messages(mock, HELLO).json["stop_details"] is None


def test_keeping_only_text_of_refusal_is_not_loss(mock):
    chat = Chat(mock).add_turns(1)
    mock.script({"content": [THINK, text_block("Well")], "stop_reason": "refusal"})
    resend_reply(chat, chat.send().content[1:])
    chat.add_turns(2)
    assert_clean(mock)


@pytest.mark.rule("A83")
@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({}, None),
        ({"betas": []}, "fallbacks: Extra inputs are not permitted"),
        ({"betas": ["server-side-fallback-2026-06-01"]}, None),
        ({"betas": ["server-side-fallback-2026-06-01"], "fallbacks": "default"}, "valid array"),
        ({"fallbacks": "default", "model": "claude-haiku-5-5"}, None),
        ({"model": "claude-haiku-5-5"}, "takes no list"),
        ({"fallbacks": [{"model": MODEL}]}, "already in the chain"),
        ({"fallbacks": [{"model": FALLBACK_MODEL}] * 2}, "already in the chain"),
        ({"fallbacks": [{"model": f"claude-opus-4-{version}"} for version in range(5, 9)]}, "at most 3"),
        ({"fallbacks": [{"model": "gpt"}]}, "not an allowed fallback model"),
        ({"fallbacks": [{"model": FALLBACK_MODEL, "top_k": 1}]}, "Extra inputs"),
        ({"fallbacks": [{"model": "claude-haiku-4-5"}], "max_tokens": 100_000}, "at most 64000"),
        ({"fallbacks": [{"model": FALLBACK_MODEL, "thinking": {"type": "between_tools"}}]}, "thinking.type"),
    ],
)
def test_fallbacks_field_is_validated(mock, fields, expected_text):
    error = get_rejection(
        post_messages(mock, HELLO, **{"betas": [FALLBACK], "fallbacks": [{"model": FALLBACK_MODEL}]} | fields)
    )
    assert error is None if expected_text is None else expected_text in error


@pytest.mark.rule("A84", "A85")
def test_json_reply_has_block_per_fallback_and_no_partial_output(mock):
    mock.script(
        {"content": [THINK, text_block("Well"), FALLBACK_BLOCK, FALLBACK_BLOCK, text_block("Hi")], "category": "bio"}
    )
    message = post_messages(
        mock, HELLO, betas=[FALLBACK], fallbacks=[{"model": FALLBACK_MODEL}, {"model": "claude-opus-4-8"}]
    ).json
    first, second, text = message["content"]
    assert first == FALLBACK_BLOCK | {
        "from": {"model": MODEL},
        "to": {"model": FALLBACK_MODEL},
        "trigger": {"type": "refusal", "category": "bio"},
    }
    assert (second["from"], message["model"], text) == (first["to"], "claude-opus-4-8", text_block("Hi"))
    iterations = message["usage"]["iterations"]
    assert [(iteration["type"], iteration["model"]) for iteration in iterations] == [
        ("message", MODEL),
        ("message", FALLBACK_MODEL),
        ("fallback_message", "claude-opus-4-8"),
    ]
    assert iterations[-1]["output_tokens"] == message["usage"]["output_tokens"]


@pytest.mark.rule("A85")
@pytest.mark.parametrize("has_partial_output", [False, True])
def test_message_start_names_first_model_with_output(mock, has_partial_output):
    chat = create_chat(mock, FALLBACK, fallbacks="default").add_turns(1)
    partial_output = [text_block("Well")] if has_partial_output else []
    mock.script({"content": [*partial_output, FALLBACK_BLOCK, text_block("Hi")]})
    events = chat.send(stream=True).events
    start_message, delta_event = events[0]["message"], events[-2]
    # Opus 5 cannot read the thinking of Opus 5.5.
    expected = (
        (MODEL, [], model_mismatch_entries(block_path(1)))
        if has_partial_output
        else (FALLBACK_MODEL, model_mismatch_entries(block_path(1)), None)
    )
    assert (
        start_message["model"],
        start_message["input_transformations"],
        delta_event.get("input_transformations"),
    ) == expected


@pytest.mark.rule("A86", "A87", "B53")
def test_documented_fallback_resend_is_intact(mock):
    call_without_result = SEARCH_CALL | {"id": "srvtoolu_2"}
    script = [
        THINK,
        REDACTED,
        text_block("Well"),
        SEARCH_CALL,
        SEARCH_RESULT,
        tool_call(),
        THINK,
        call_without_result,
        FALLBACK_BLOCK,
        THINK,
        tool_call(),
    ]
    chat, content = stream_fallback_reply(mock, *script)
    assert get_transformations(resend_reply(chat, content[2:5] + content[8:])) == []
    chat.add_turns(2)
    assert_clean(mock)


@pytest.mark.rule("A87", "B53")
@pytest.mark.parametrize(
    "script",
    [
        [THINK, FALLBACK_BLOCK, THINK, text_block("Hi")],
        [THINK, tool_call(), THINK, THINK, FALLBACK_BLOCK, THINK, tool_call()],
    ],
)
def test_resending_all_blocks_passes_with_note(mock, script):
    chat, content = stream_fallback_reply(mock, *script)
    assert get_transformations(resend_reply(chat, content)) == []
    chat.add_turns(2)
    assert (get_findings(mock), get_note_causes(mock)) == ([], ["fallback-echo"])


@pytest.mark.rule("A87", "B53")
@pytest.mark.parametrize("block_indexes", [[0, 2, 3, 4], [0, 2, 1, 3, 4], [2, 1, 3, 4]])
def test_fallback_block_must_stay_between_thinking_runs(mock, block_indexes):
    chat, content = stream_fallback_reply(mock, THINK, FALLBACK_BLOCK, THINK, THINK, text_block("Hi"))
    assert get_bad_request_message(resend_reply(chat, [content[index] for index in block_indexes])).endswith(MODIFIED)
    assert get_findings(mock) == [("rejected", "fallback-echo-broken")]


@pytest.mark.rule("A87", "B53")
@pytest.mark.parametrize("block_indexes", [[0, 1, 3, 4, 5], [1, 3, 2, 4, 5]])
def test_fallback_block_may_move_between_non_thinking_blocks(mock, block_indexes):
    chat, content = stream_fallback_reply(
        mock, THINK, text_block("Well"), FALLBACK_BLOCK, text_block("So"), THINK, text_block("Hi")
    )
    assert get_transformations(resend_reply(chat, [content[index] for index in block_indexes])) == []
    assert get_findings(mock) == []


@pytest.mark.rule("A86", "A87")
def test_resent_call_requires_result(mock):
    chat, content = stream_fallback_reply(mock, tool_call(), FALLBACK_BLOCK, THINK, text_block("Hi"))
    assert "without `tool_result`" in get_bad_request_message(
        chat.send([*chat.messages, assistant_message(content), user_message("More")])
    )
    assert get_findings(mock) == [("rejected", "fallback-echo-broken")]


@pytest.mark.rule("A86")
def test_omitting_required_blocks_of_fallback_reply_is_finding(mock):
    chat, content = stream_fallback_reply(mock, THINK, text_block("Well"), FALLBACK_BLOCK, THINK, text_block("Hi"))
    resend_reply(chat.fork(), content[2:])
    resend_reply(chat, [content[1], content[2], content[4]])
    assert get_findings(mock) == [("stale", "block-dropped"), ("lost", "thinking-dropped")]


@pytest.mark.rule("A88")
def test_fallback_block_fields_are_not_in_prefix(mock):
    chat, content = stream_fallback_reply(mock, FALLBACK_BLOCK, THINK, text_block("Hi"))
    resend_reply(chat, content)
    chat.add_turns(1)
    content[0] |= {"from": {"model": "a"}, "to": {"model": "b"}, "trigger": None}
    assert get_dropped_paths(chat, fallbacks=None) == []
    assert "Input tag 'fallback'" in get_bad_request_message(chat.send(betas=[], fallbacks=None))


@pytest.mark.rule("A89")
def test_fallback_model_may_serve_entire_reply(mock):
    mock.script({"content": [THINK, text_block("Hi")], "served_by": FALLBACK_MODEL})
    chat = create_chat(mock, FALLBACK, fallbacks="default")
    response = chat.send(HELLO)
    assert (response.json["model"], get_types(response.json["usage"]["iterations"])) == (
        FALLBACK_MODEL,
        ["fallback_message"],
    )
    later = chat.send([*HELLO, assistant_message(response.content), *HELLO], model="claude-sonnet-5-5")
    assert get_transformations(later) == model_mismatch_entries(block_path(1))


@pytest.mark.rule("T6")
@pytest.mark.parametrize(
    "reply",
    [{"content": [FALLBACK_BLOCK, text_block("Hi")]}, {"content": [text_block("Hi")], "served_by": FALLBACK_MODEL}],
)
def test_fallback_reply_is_not_stored_in_thread(mock, reply):
    chat = Chat(mock, betas=[FALLBACK, THREADS_BETA], fallbacks="default")
    mock.script(reply)
    message_id = chat.send(HELLO, thread={"type": "create"}).json["id"]
    assert chat.send(HELLO, thread={"type": "continue", "previous_message_id": message_id}).status == 404


def test_sdk_fallback_middleware_is_intact(mock):
    middleware = anthropic.BetaRefusalFallbackMiddleware([{"model": FALLBACK_MODEL}])
    client = anthropic.Anthropic(base_url=mock.url, api_key="dummy", middleware=[middleware])
    mock.script({"content": [], "stop_reason": "refusal"})
    messages = list(HELLO)
    for _ in range(3):
        reply = client.beta.messages.create(model=MODEL, max_tokens=999, messages=messages)
        messages += [assistant_message(reply.content), user_message("More")]
    assert messages[1]["content"][0].type == "fallback"
    assert_clean(mock)
