"""`check_proxy` on gateways that translate chat completions or Responses, streamed and not."""

import json

import pytest
from hypothesis import Phase, settings

from support.gateways import (
    build_chat_deltas,
    build_response_events,
    create_chat_gateway,
    create_responses_gateway,
    edit_forwarded_requests,
)
from thinkcheck.findings.causes import CAUSES
from thinkcheck.strategies import CheckFailed, check_proxy
from thinkcheck.strategies.checks.proxy.connection import parse_proxy_url
from thinkcheck.strategies.checks.proxy.openai_formats import ChatFormat, InvalidReplyError, merge_delta

FEW_CASES = {
    "only": ["thinking_text", "redacted_thinking", "tool_use", "system_messages"],
    "settings": settings(phases=[Phase.explicit, Phase.shrink]),
}


def get_finding(gateway, front, **options):
    with pytest.raises(CheckFailed) as raised:
        check_proxy(gateway, front=front, **FEW_CASES | options)
    (finding,) = raised.value.findings
    return finding


@pytest.mark.parametrize(
    ("front", "gateway"), [("openai", create_chat_gateway(list)), ("responses", create_responses_gateway())]
)
def test_correct_gateway_passes(front, gateway):
    passed = check_proxy(gateway, front=front, seed=0, max_examples=10)
    assert passed.blocks_checked > 100
    assert not passed.notes


@pytest.mark.parametrize(
    ("deltas", "expected"),
    [
        ([{"a": "x"}, {"a": None}, {"a": "y"}], {"a": "xy"}),
        ([{"a": None}, {"a": {"b": 1}}, {"a": {"b": 2, "c": "x"}}], {"a": {"b": 3, "c": "x"}}),
        ([{"type": "x"}, {"type": "x"}, {"type": None}], {"type": "x"}),
        ([{"a": ["x"]}, {"a": ["y"]}], {"a": ["x", "y"]}),
        ([{"a": []}, {"a": [{"b": "x"}]}], {"a": [{"b": "x"}]}),
        ([{"a": [{"index": 0, "b": "x"}, {"index": 0, "b": "y"}]}], {"a": [{"index": 0, "b": "xy"}]}),
        (
            [{"a": [{"index": 0, "b": "x"}]}, {"a": [{"index": 1, "b": "y"}]}, {"a": [{"index": 0, "b": "z"}]}],
            {"a": [{"index": 0, "b": "xz"}, {"index": 1, "b": "y"}]},
        ),
    ],
)
def test_deltas_merge_as_in_official_sdk(deltas, expected):
    """The expected values are the results of `accumulate_delta` in openai 3.80.0."""
    message = {}
    for delta in deltas:
        merge_delta(message, delta)
    assert message == expected


def test_repeated_role_and_usage_chunk_are_accepted():
    chunks = [{"choices": [{"delta": {"role": "assistant", "content": text}}]} for text in "ab"] + [{"choices": []}]
    data = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()
    assert ChatFormat().parse_reply(data, is_streamed=True) == [{"role": "assistant", "content": "ab"}]


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (b"", "no `choices.0.delta`"),
        (b"data: {\n\n", "not a JSON object"),
        (b'data: {"choices": 1}\n\n', "no `choices.0.delta`"),
        (b'data: {"error": {"message": "Failed"}}\n\n', "Failed"),
        (b'data: {"choices": [{"delta": {"tool_calls": [{"index": 1}]}}]}\n\n', "`index`, from 0"),
        (b'data: {"choices": [{"delta": {"blocks": [{}]}}]}\n\n' * 2, '"blocks" has no valid `index`'),
    ],
)
def test_invalid_chat_stream_is_rejected(data, expected_message):
    with pytest.raises(InvalidReplyError, match=expected_message):
        ChatFormat().parse_reply(data, is_streamed=True)


def stream_without_thinking(message):
    return build_chat_deltas(message | {"blocks": [item for item in message["blocks"] if item["type"] != "thinking"]})


def stream_without_indexes(message):
    return ({"blocks": [block]} for block in message["blocks"])


def stream_without_encrypted_content(output):
    return build_response_events([item | {"encrypted_content": None} for item in output])


@pytest.mark.parametrize(
    ("front", "gateway", "cause", "expected_fix"),
    [
        ("openai", create_chat_gateway(list, build_deltas=stream_without_thinking), "thinking-dropped", "custom field"),
        ("openai", create_chat_gateway(list, build_deltas=stream_without_indexes), "response-broken", "`index`"),
        (
            "responses",
            create_responses_gateway(build_events=stream_without_encrypted_content),
            "thinking-dropped",
            "`encrypted_content`",
        ),
        (
            "responses",
            create_responses_gateway(build_events=lambda output: list(build_response_events(output))[:-1]),
            "response-broken",
            "`response.completed`",
        ),
    ],
)
def test_defect_only_in_streams_is_reported_as_such(front, gateway, cause, expected_fix):
    finding = get_finding(gateway, front)
    assert (finding.cause, finding.streamed) == (cause, True)
    assert "The smallest case is streamed, and passes without streaming." in finding.message
    assert expected_fix in finding.fix
    assert check_proxy(gateway, front=front, stream=False, **FEW_CASES).blocks_checked


def test_finished_items_replace_missing_output():
    def omit_final_output(output):
        return [*list(build_response_events(output))[:-1], {"type": "response.completed", "response": {}}]

    gateway = create_responses_gateway(build_events=omit_final_output)
    assert check_proxy(gateway, front="responses", stream=True, **FEW_CASES).blocks_checked


def test_empty_encrypted_content_is_reported_with_received_items():
    finding = get_finding(create_responses_gateway(lambda block: ""), "responses")
    assert (finding.kind, finding.cause, finding.streamed) == ("lost", "thinking-dropped", False)
    assert '"encrypted_content":""' in finding.message
    assert "The smallest case is not streamed, and also fails with streaming." in finding.message


def test_gateway_that_ignores_stream_gets_note_unless_streaming_is_required():
    gateway = create_chat_gateway(list, build_deltas=None)
    (note,) = check_proxy(gateway, front="openai", **FEW_CASES).notes
    assert "streaming was not checked" in note.message
    assert get_finding(gateway, "openai", stream=True).cause == "response-broken"


@edit_forwarded_requests
def hoist_system_messages(request):
    contents = [message["content"] for message in request["messages"] if message["role"] == "system"]
    texts = [content if isinstance(content, str) else content[0]["text"] for content in contents]
    messages = [message for message in request["messages"] if message["role"] != "system"]
    return request | {"messages": messages} | ({"system": "\n".join(texts)} if texts else {})


@pytest.mark.parametrize(
    ("front", "gateway"),
    [
        ("openai", create_chat_gateway(list, hoist_system_messages)),
        ("responses", create_responses_gateway(wrap=hoist_system_messages)),
    ],
)
def test_hoisted_system_message_is_one_cause(front, gateway):
    finding = get_finding(gateway, front)
    assert finding.cause == "system-message-hoisted"
    assert "only leading system messages" in finding.fix
    assert check_proxy(gateway, front=front, allow=[finding.cause], **FEW_CASES).blocks_checked


def test_regrouped_blocks_get_fix_for_gateway():
    gateway = create_chat_gateway(lambda content: sorted(content, key=lambda block: "thinking" not in block["type"]))
    finding = get_finding(gateway, "openai", only=["thinking_text", "several_thinking", "several_texts"])
    assert finding.cause == "blocks-regrouped"
    assert finding.fix != CAUSES[finding.cause].fix
    assert "order" in finding.fix


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/messages", "/v1/chat/completions", "/v1/responses/"])
def test_proxy_url_may_end_in_route(suffix):
    assert parse_proxy_url(f"http://127.0.0.1:4000/team{suffix}") == ("http", "127.0.0.1:4000", "/team")
