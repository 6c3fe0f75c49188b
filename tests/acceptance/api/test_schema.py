"""Request schema validation, and the fields of a 200 response."""

import re

import pytest
from anthropic.types import Message
from anthropic.types.beta import BetaMessage

from support.api import (
    HELLO,
    WEB_SEARCH,
    get_bad_request_message,
    get_rejection,
    get_types,
    post_bytes,
    tool_result_block,
    tool_use_block,
)
from support.client import BINDING_BETA, LOOKUP, Chat, assistant_message, post_messages, text_block, user_message

EXTRA = ": Extra inputs are not permitted"
REQUIRED = ": Field required"


def build_tool_round(call, result=None):
    return [*HELLO, assistant_message([call]), user_message([result or tool_result_block(call["id"])])]


@pytest.mark.rule("A16")
@pytest.mark.parametrize(
    ("messages", "expected_error"),
    [
        ([user_message([text_block("Hi") | {"foo": 1}])], "messages.0.content.0.text.foo" + EXTRA),
        ([*HELLO, {"id": "msg_1", **assistant_message("Hi"), "model": "m"}, *HELLO], "messages.1.id" + EXTRA),
        (build_tool_round(tool_use_block("a", index=0)), "messages.1.content.0.tool_use.index" + EXTRA),
        (
            build_tool_round(
                tool_use_block("a"), tool_result_block("a", content=[text_block("x") | {"annotations": None}])
            ),
            "messages.2.content.0.tool_result.content.0.text.annotations" + EXTRA,
        ),
        (
            [*HELLO, assistant_message([{"type": "thinking", "thinking": "Hm."}, text_block("Hi")]), *HELLO],
            "messages.1.content.0.thinking.signature" + REQUIRED,
        ),
        ([{"role": "user"}], "messages.0.content" + REQUIRED),
        ([{"content": "Hi"}], "messages.0.role" + REQUIRED),
        ([user_message([{"text": "Hi"}])], "messages.0.content.0.type" + REQUIRED),
        (
            [user_message([{"type": "search_result", "source": "s", "title": "t", "content": [{"text": "Hi"}]}])],
            "messages.0.content.0.search_result.content.0.type" + REQUIRED,
        ),
    ],
)
def test_schema_error_names_path_in_messages(mock, messages, expected_error):
    assert get_bad_request_message(post_messages(mock, messages)) == expected_error


@pytest.mark.rule("A16")
@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"foo": None}, "foo" + EXTRA),
        ({"a` - at `$.b": 1}, "a` - at `$.b" + EXTRA),
        ({"thinking": {"type": "disabled", "display": "omitted"}}, "thinking.disabled.display" + EXTRA),
        ({"tools": [LOOKUP | {"foo": 1}]}, "tools.0.custom.foo" + EXTRA),
        ({"tools": [WEB_SEARCH | {"input_schema": {}}]}, "tools.0.web_search_20250305.input_schema" + EXTRA),
        ({"tools": [{"name": "lookup"}]}, "tools.0.custom.input_schema" + REQUIRED),
        ({"tools": [LOOKUP | {"input_schema": {"$ref": "#/a"}}]}, "tools.0.custom.input_schema.type" + REQUIRED),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.tool.name" + REQUIRED),
        ({"system": [text_block("Be brief.") | {"foo": 1}]}, "system.0.foo" + EXTRA),
    ],
)
def test_schema_error_names_path_outside_messages(mock, fields, expected_error):
    assert get_bad_request_message(post_messages(mock, HELLO, **fields)) == expected_error


@pytest.mark.rule("A16")
def test_missing_max_tokens_is_rejected(mock):
    assert (
        get_bad_request_message(post_bytes(mock, b'{"model": "claude-opus-5-5", "messages": []}'))
        == "max_tokens" + REQUIRED
    )


@pytest.mark.rule("A16")
def test_unknown_block_type_is_rejected(mock):
    assert get_bad_request_message(
        post_messages(mock, [user_message([text_block("Hi"), {"type": "reasoning"}])])
    ).startswith(
        "messages.0.content.1: Input tag 'reasoning' found using 'type' does not match any of the expected tags"
    )


@pytest.mark.rule("A17")
@pytest.mark.parametrize("value", ["16", 16.0, True, None])
def test_integers_are_not_coerced(mock, value):
    assert get_bad_request_message(post_messages(mock, HELLO, max_tokens=value)).startswith("max_tokens: ")


@pytest.mark.rule("A17")
@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"tools": None}, "tools: Input should be a valid array"),
        ({"system": None}, "system: Input should be a valid array"),
        (
            {"tools": [LOOKUP | {"input_schema": True}]},
            "tools.0.custom.input_schema: Input does not match the expected shape.",
        ),
        (
            {"tools": [LOOKUP | {"input_schema": {"type": "string"}}]},
            "tools.0.custom.input_schema.type: Input should be 'object'",
        ),
        ({"tools": []}, None),
        ({"system": ""}, None),
        ({"system": []}, None),
    ],
)
def test_types_outside_messages_are_validated(mock, fields, expected_error):
    assert get_rejection(post_messages(mock, HELLO, **fields)) == expected_error


@pytest.mark.rule("A17")
@pytest.mark.parametrize(
    ("messages", "expected_error"),
    [
        (
            build_tool_round(tool_use_block("a", input="{}")),
            "messages.1.content.0.tool_use.input: Input should be an object",
        ),
        (build_tool_round(tool_use_block("a")), None),
        (build_tool_round(tool_use_block("a", caller={"type": "direct"})), None),
        ([user_message([text_block("Hi") | {"citations": None, "cache_control": None}])], None),
        ([user_message([text_block("Hi") | {"citations": []}])], None),
    ],
)
def test_types_in_messages_are_validated(mock, messages, expected_error):
    assert get_rejection(post_messages(mock, messages)) == expected_error


@pytest.mark.rule("A17")
@pytest.mark.parametrize("empty_system", ["", []])
def test_empty_system_equals_absent_system(mock, empty_system):
    chat = Chat(mock).add_turns(1)
    assert chat.send(system=empty_system).status == 200
    assert chat.send(system="Be brief.").status == 400


@pytest.mark.rule("A16", "A7")
def test_repeated_message_is_validated_for_each_request(mock):
    scoped_message = {"role": "system", "content": "Be brief.", "clear_at": "never"}
    assert (
        post_messages(mock, [*HELLO, scoped_message], betas=["mid-conversation-system-clear-at-2026-08-21"]).status
        == 200
    )
    assert get_bad_request_message(post_messages(mock, [*HELLO, scoped_message])) == "messages.1.clear_at" + EXTRA
    assert (
        get_bad_request_message(post_messages(mock, [*HELLO, *HELLO, scoped_message])) == "messages.2.clear_at" + EXTRA
    )


@pytest.mark.rule("A33")
def test_response_has_all_message_fields(mock):
    response = post_messages(mock, HELLO, tools=[LOOKUP])
    message, usage = response.json, response.json["usage"]
    assert response.headers["content-type"] == "application/json"
    assert re.fullmatch(r"msg_\w{24}", message["id"])
    assert (message["type"], message["role"], message["stop_reason"]) == ("message", "assistant", "tool_use")
    assert [message[key] for key in ("container", "stop_sequence", "stop_details", "diagnostics")] == [None] * 4
    assert message["content"][-1]["caller"] == {"type": "direct"}
    assert (usage["cache_creation_input_tokens"], usage["cache_read_input_tokens"]) == (0, 0)
    assert usage["cache_creation"] == {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0}
    assert (usage["service_tier"], usage["inference_geo"]) == ("standard", "global")
    assert 0 < usage["output_tokens_details"]["thinking_tokens"] < usage["output_tokens"]
    assert Message.model_validate_json(response.body, strict=True).to_dict() == message


@pytest.mark.rule("A33")
def test_response_keys_are_in_recorded_order(mock):
    response = post_messages(mock, HELLO, betas=[BINDING_BETA])
    assert " ".join(response.json) == (
        "model id type role content container stop_reason stop_sequence stop_details usage "
        "input_transformations diagnostics"
    )
    assert BetaMessage.model_validate_json(response.body, strict=True).input_transformations == []


@pytest.mark.rule("A33")
def test_older_models_do_not_count_thinking_tokens(mock):
    assert "output_tokens_details" not in post_messages(mock, HELLO, model="claude-haiku-4-5").json["usage"]


@pytest.mark.rule("A33", "A25")
def test_reply_truncated_during_thinking_can_be_resent(mock):
    message = post_messages(mock, HELLO, max_tokens=2).json
    assert (get_types(message["content"]), message["stop_reason"]) == (["thinking"], "max_tokens")
    assert message["usage"]["output_tokens"] == 2
    assert post_messages(mock, [*HELLO, assistant_message(message["content"]), user_message("Go on")]).status == 200
