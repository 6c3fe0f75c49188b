"""Proxies that send auxiliary requests in addition to the forwarded one."""

import json

import pytest
from hypothesis import Phase, settings

from support.cli import run_thinkcheck
from support.client import MODEL, text_block, user_message, without_thinking
from support.faulty import proxies
from support.faulty.proxies import create_proxy, rewrite_response
from support.gateways import build_json_response, create_chat_gateway, find_free_port, replace_message_id
from thinkcheck.strategies import CheckFailed, Inconclusive, check_proxy

FEW_EXAMPLES = {"only": ["thinking_text", "tool_use", "system_messages", "threads"], "seed": 0, "max_examples": 5}
EXPLICIT_ONLY = {"only": ["thinking_text", "tool_use"], "settings": settings(phases=[Phase.explicit])}


def build_moderation_request(model):
    return {"model": model, "max_tokens": 10, "messages": [user_message("Is this safe?")]}


def send_moderation(forward, headers, request):
    return forward(headers, build_moderation_request("claude-haiku-4-5"))


def send_moderation_to_unknown_model(forward, headers, request):
    return forward(headers, build_moderation_request("llama-guard"))


def send_moderation_of_last_message(forward, headers, request):
    return forward(
        headers,
        build_moderation_request(request["model"]) | {"system": "Is it safe?", "messages": request["messages"][-1:]},
    )


def request_title(forward, headers, request):
    return forward(
        headers, request | {"messages": [*map(without_thinking, request["messages"]), user_message("A request_title?")]}
    )


def send_mirror(forward, headers, request):
    return forward(headers, request)


def send_unstreamed_mirror(forward, headers, request):
    return forward(headers, request | {"stream": False})


def send_mirror_to_other_model(forward, headers, request):
    return forward(headers, request | {"model": "claude-sonnet-5-5"})


def send_invalid_token_count(forward, headers, request):
    assert forward(headers, request, "/v1/messages/count_tokens").status == 400


def count_tokens(forward, headers, request):
    return forward(headers, {key: request[key] for key in ("model", "messages")}, "/v1/messages/count_tokens")


def call_unknown_route(forward, headers, request):
    return forward(headers, {"input": "Is this safe?"}, "/v1/moderations")


def relay_request(forward, headers, data):
    return forward(headers, data)


def create_auxiliary_proxy(send_auxiliary, handle=relay_request, after=False):
    """Return a proxy that calls `send_auxiliary` once, before or `after` the first request that `handle` forwards."""

    def handle_with_auxiliary(forward, headers, data):
        pending_senders = [send_auxiliary]

        def forward_with_auxiliary(headers, data):
            request = json.loads(data) if isinstance(data, bytes) else data
            if pending_senders and not after:
                pending_senders.pop()(forward, headers, request)
            reply = forward(headers, data)
            if pending_senders:
                pending_senders.pop()(forward, headers, request)
            return reply

        return handle(forward_with_auxiliary, headers, data)

    return create_proxy(handle_with_auxiliary)


def create_auxiliary_gateway(send_auxiliary, store_content=list, after=False):
    return create_chat_gateway(store_content, lambda handle: create_auxiliary_proxy(send_auxiliary, handle, after))


AUXILIARY_SENDERS = [
    *(send_moderation, send_moderation_to_unknown_model, send_moderation_of_last_message, request_title),
    *(
        send_mirror,
        send_unstreamed_mirror,
        send_mirror_to_other_model,
        send_invalid_token_count,
        count_tokens,
        call_unknown_route,
    ),
]


@pytest.fixture(scope="module")
def baseline_results():
    return {
        "anthropic": check_proxy(create_proxy(relay_request), **EXPLICIT_ONLY),
        "openai": check_proxy(create_chat_gateway(list), front="openai", **EXPLICIT_ONLY),
    }


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("send_auxiliary", AUXILIARY_SENDERS)
@pytest.mark.parametrize("front", ["anthropic", "openai"])
def test_auxiliary_request_affects_neither_findings_nor_coverage(front, send_auxiliary, after, baseline_results):
    start_proxy = (
        create_auxiliary_gateway(send_auxiliary, after=after)
        if front == "openai"
        else create_auxiliary_proxy(send_auxiliary, after=after)
    )
    assert check_proxy(start_proxy, front=front, **EXPLICIT_ONLY) == baseline_results[front]


@pytest.mark.parametrize("send_auxiliary", [send_moderation, request_title, send_mirror, send_invalid_token_count])
def test_auxiliary_requests_pass_with_generated_cases_and_threads(send_auxiliary):
    passed = check_proxy(create_auxiliary_proxy(send_auxiliary), **FEW_EXAMPLES)
    assert passed.blocks_checked
    assert send_auxiliary is not send_mirror or "thread-refused" in [note.cause for note in passed.notes]


def test_auxiliary_request_does_not_get_scripted_reply():
    responses = []

    def record_moderation(forward, headers, request):
        responses.append(forward(headers, build_moderation_request(MODEL) | {"max_tokens": request["max_tokens"]}))

    check_proxy(create_auxiliary_proxy(record_moderation), **EXPLICIT_ONLY)
    assert {response.status for response in responses} == {200}
    assert not any(b'"Thought 1"' in response.body or b"tool_use" in response.body for response in responses)


def hide_message_id(forward, headers, data):
    return rewrite_response(forward(headers, data), replace_message_id)


@pytest.mark.parametrize("send_auxiliary", [send_moderation, send_unstreamed_mirror, send_mirror_to_other_model])
def test_auxiliary_requests_are_identified_without_message_id(send_auxiliary, baseline_results):
    assert (
        check_proxy(create_auxiliary_proxy(send_auxiliary, hide_message_id), **EXPLICIT_ONLY)
        == baseline_results["anthropic"]
    )


def test_mirror_of_previous_conversation_is_auxiliary(baseline_results):
    history = []

    def send_delayed_mirror(forward, headers, request):
        history.append(request)
        for body in history[-3:-2]:
            forward(headers, body)

    assert (
        check_proxy(create_auxiliary_gateway(send_delayed_mirror), front="openai", **EXPLICIT_ONLY)
        == baseline_results["openai"]
    )


def retry_without_thinking(forward, headers, data):
    reply, request = forward(headers, data), json.loads(data)
    if reply.status != 400:
        return reply
    return forward(headers, request | {"messages": list(map(without_thinking, request["messages"]))})


def retry_on_other_model(forward, headers, data):
    reply = forward(headers, data)
    return forward(headers, json.loads(data) | {"model": "claude-opus-4-6"}) if reply.status == 400 else reply


def replace_last_message(forward, headers, data):
    request = json.loads(data)
    if request["messages"][-1]["content"] != "Hello":
        request["messages"][-1]["content"] = [text_block("[redacted]")]
    return forward(headers, request)


def hide_errors(forward, headers, data):
    reply = forward(headers, data)
    return build_json_response(502, {}) if reply.status == 400 else reply


def get_failure_cause(start_proxy, **options):
    with pytest.raises(CheckFailed) as raised:
        check_proxy(start_proxy, **EXPLICIT_ONLY | options)
    return raised.value.findings[0].cause


@pytest.mark.parametrize("send_auxiliary", [lambda *_: None, send_moderation, send_mirror, send_invalid_token_count])
@pytest.mark.parametrize(
    ("handle", "cause"),
    [
        (retry_without_thinking, "error-hidden"),
        (retry_on_other_model, "error-hidden"),
        (hide_errors, "error-hidden"),
        (replace_last_message, "message-edited"),
    ],
)
def test_defect_is_detected_with_or_without_auxiliary_request(handle, cause, send_auxiliary):
    assert get_failure_cause(create_auxiliary_proxy(send_auxiliary, handle)) == cause


@pytest.mark.parametrize("send_auxiliary", [send_moderation, send_mirror])
def test_chat_gateway_defect_is_detected_despite_auxiliary_request(send_auxiliary):
    start_proxy = create_auxiliary_gateway(
        send_auxiliary, lambda content: [block for block in content if block["type"] != "thinking"]
    )
    assert get_failure_cause(start_proxy, front="openai") == "thinking-dropped"


@pytest.mark.parametrize("mirror_first", [True, False])
def test_unmodified_mirror_does_not_suppress_loss(mirror_first):
    @create_proxy
    def drop_thinking(forward, headers, data):
        request = json.loads(data)
        stripped = request | {"messages": list(map(without_thinking, request["messages"]))}
        replies = [forward(headers, body) for body in ((request, stripped) if mirror_first else (stripped, request))]
        return replies[mirror_first]

    assert get_failure_cause(drop_thinking) == "thinking-dropped"


def test_rejection_after_auxiliary_request_is_attributed_to_proxy():
    @create_proxy
    def reject_block_binding(forward, headers, data):
        send_moderation(forward, headers, None)
        return (
            build_json_response(422, {"detail": "block_binding?"})
            if b"block_binding" in data
            else forward(headers, data)
        )

    assert get_failure_cause(reject_block_binding) == "setting-withheld"


def test_proxy_that_sends_only_auxiliary_request_is_inconclusive():
    @create_proxy
    def block_all_requests(forward, headers, data):
        send_moderation(forward, headers, None)
        return build_json_response(400, {"error": "Blocked"})

    with pytest.raises(Inconclusive, match=r'POST /v1/messages for "claude-haiku-4-5", ending in "Is this safe\?"'):
        check_proxy(block_all_requests)


def test_rejected_copy_that_may_be_first_attempt_is_inconclusive():
    def send_mirror_without_betas(forward, headers, request):
        forward({name: value for name, value in headers.items() if name != "anthropic-beta"}, request)

    with pytest.raises(Inconclusive, match=r'may be the forwarded conversation.*"Question 1", which got 400'):
        check_proxy(create_auxiliary_proxy(send_mirror_without_betas), **EXPLICIT_ONLY)


def test_proxy_command_does_not_count_auxiliary_requests(tmp_path):
    port, reports = find_free_port(), []
    for start_proxy in (proxies.byte_for_byte, create_auxiliary_proxy(send_moderation)):
        with start_proxy(f"http://127.0.0.1:{port}") as url:
            result = run_thinkcheck(
                "proxy", url, "--port", port, "--max-examples", 1, "--seed", 0, "--json", tmp_path / "r"
            )
        assert result.returncode == 0
        reports.append(json.loads((tmp_path / "r").read_text()))
    assert len({(report["requests"], report["blocks_checked"]) for report in reports}) == 1
