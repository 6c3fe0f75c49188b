"""`check_proxy` and `thinkcheck proxy`: each invariant, both API formats, and misconfigured proxies."""

import json
import threading
import time
from contextlib import ExitStack, asynccontextmanager

import anyio
import pytest
from hypothesis import Phase, settings

from support.cli import run_thinkcheck
from support.client import assistant_message, text_block, thinking_block, user_message, without_thinking
from support.faulty import proxies
from support.faulty.proxies import create_proxy, rewrite_response
from support.gateways import build_json_response, find_free_port, replace_message_id
from thinkcheck.strategies import CheckFailed, Conversation, Inconclusive, Mutation, ProxyCase, check_proxy

FEW_EXAMPLES = {"settings": settings(max_examples=5, phases=[Phase.generate])}


def map_requests(transform):
    return create_proxy(lambda forward, headers, data: forward(headers, transform(json.loads(data))))


def map_responses(transform):
    return create_proxy(lambda forward, headers, data: transform(forward(headers, data)))


def omit_key(key, value):
    return {name: item for name, item in value.items() if name != key}


def remove_block_binding(request):
    return request | ({"thinking": omit_key("block_binding", request["thinking"])} if "thinking" in request else {})


def remove_context_edits(request):
    return request | ({"context_management": {"edits": []}} if "context_management" in request else {})


def force_drop_block(forward, headers, data):
    betas = ",".join(filter(None, [headers.get("anthropic-beta"), proxies.BINDING_BETA]))
    thinking = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    return forward(headers | {"anthropic-beta": betas}, json.loads(data) | {"thinking": thinking})


def reject_block_binding(forward, headers, data):
    return (
        build_json_response(422, {"detail": "block_binding: not permitted"})
        if b"block_binding" in data
        else forward(headers, data)
    )


def drop_empty_thinking(reply):
    if reply.status == 200 and "json" in reply.headers["content-type"]:
        return rewrite_response(
            reply,
            lambda message: (
                message | {"content": [block for block in message["content"] if block.get("thinking") != ""]}
            ),
        )
    return reply


@pytest.mark.parametrize(
    ("start_proxy", "kind", "cause", "expected_message"),
    [
        (map_requests(remove_block_binding), "withheld", "setting-withheld", "arrived as null"),
        (create_proxy(force_drop_block), "withheld", "setting-withheld", 'arrived as "drop_block"'),
        (
            create_proxy(reject_block_binding),
            "withheld",
            "setting-withheld",
            "rejected a valid request without forwarding",
        ),
        (
            map_requests(lambda request: omit_key("thread", request)),
            "withheld",
            "field-withheld",
            "`thread` did not reach",
        ),
        (
            map_responses(lambda response: rewrite_response(response, replace_message_id)),
            "withheld",
            "field-withheld",
            "changed the message's `id`",
        ),
        (
            map_requests(
                lambda request: (
                    request | {"messages": [omit_key("clear_at", message) for message in request["messages"]]}
                )
            ),
            "withheld",
            "field-withheld",
            "clear_at did not reach",
        ),
        (
            map_requests(lambda request: omit_key("context_management", request)),
            "withheld",
            "field-withheld",
            "Fix: forward `context_management`",
        ),
        (
            map_requests(remove_context_edits),
            "withheld",
            "field-withheld",
            "context_management.edits did not reach",
        ),
        (
            map_responses(lambda response: build_json_response(502, {}) if response.status == 400 else response),
            "withheld",
            "error-hidden",
            "got 502",
        ),
        (
            map_responses(
                lambda response: (
                    build_json_response(400, {"error": "Bad request"}) if response.status == 400 else response
                )
            ),
            "withheld",
            "error-hidden",
            "without the proxy",
        ),
        (
            map_requests(lambda request: omit_key("stream", request)),
            "withheld",
            "response-broken",
            "the API answered 200",
        ),
        (
            map_responses(drop_empty_thinking),
            "lost",
            "thinking-dropped",
            "modified the reply before the caller received it",
        ),
        (
            map_requests(lambda request: request if "thread" in request else request | {"system": "House rules."}),
            "altered",
            "system-changed",
            "without the proxy gets a 400",
        ),
    ],
)
def test_check_proxy_reports_invariant_violation(start_proxy, kind, cause, expected_message):
    with pytest.raises(CheckFailed, match=expected_message) as raised:
        check_proxy(start_proxy, settings=settings(phases=[Phase.explicit]))
    assert [(finding.kind, finding.cause) for finding in raised.value.findings] == [(kind, cause)]


def test_check_proxy_reports_other_violations_when_rewrite_is_allowed():
    def prepend_system_text(request):
        system = request.get("system", [])
        return request | {
            "system": [text_block("House rules."), *([text_block(system)] if isinstance(system, str) else system)]
        }

    options = {"allow": ["system-changed"], "without": ["threads"], "seed": 0, "max_examples": 40}
    assert check_proxy(map_requests(prepend_system_text), **options).blocks_checked

    @create_proxy
    def hide_errors(forward, headers, data):
        reply = forward(headers, prepend_system_text(json.loads(data)))
        return build_json_response(500, {}) if reply.status == 400 else reply

    with pytest.raises(CheckFailed, match="error-hidden"):
        check_proxy(hide_errors, **options)


def test_check_proxy_sends_key_model_and_headers_and_redacts_key():
    @create_proxy
    def authenticate_request(forward, headers, data):
        request = json.loads(data)
        if (headers["x-api-key"], headers.get("x-team"), request["model"]) != ("s3cret-key", "owls", "fast"):
            return build_json_response(401, {"error": f"Bad key {headers['x-api-key']}"})
        return forward(headers, request | {"model": "claude-sonnet-5-5"})

    assert check_proxy(
        authenticate_request, api_key="s3cret-key", model="fast", headers={"X-Team": "owls"}, **FEW_EXAMPLES
    ).blocks_checked
    with pytest.raises(Inconclusive, match="Check the proxy's key and model name") as raised:
        check_proxy(authenticate_request, api_key="s3cret-key", model="slow")
    assert "s3cret" not in str(raised.value)


def test_check_proxy_stops_after_first_unforwarded_request():
    received = []

    @create_proxy
    def answer_without_forwarding(forward, headers, data):
        received.append(data)
        return build_json_response(200, {"content": []})

    with pytest.raises(Inconclusive, match=r"(?s)not forwarding to the mock.*set its upstream to http://127"):
        check_proxy(answer_without_forwarding)
    assert len(received) == 1


def test_check_proxy_is_inconclusive_for_model_without_prefix_check():
    with pytest.raises(Inconclusive, match="claude-sonnet-4-6, which does not check"):
        check_proxy(map_requests(lambda request: request | {"model": "claude-sonnet-4-6"}))


def test_check_proxy_waits_until_startup_timeout():
    proxy_port, upstream_port = find_free_port(), find_free_port()
    with pytest.raises(Inconclusive, match="Is it running"):
        check_proxy(f"http://127.0.0.1:{proxy_port}", port=upstream_port, wait=0)
    with ExitStack() as stack:
        starter_thread = threading.Thread(
            target=lambda: (
                time.sleep(0.3)
                or stack.enter_context(proxies.byte_for_byte(f"http://127.0.0.1:{upstream_port}", proxy_port))
            )
        )
        starter_thread.start()
        assert check_proxy(f"http://127.0.0.1:{proxy_port}/v1/", port=upstream_port, **FEW_EXAMPLES).examples == 5
        starter_thread.join()


def test_check_proxy_accepts_async_context_manager():
    @asynccontextmanager
    async def start_proxy(upstream):
        with proxies.byte_for_byte(upstream) as url:
            yield url

    assert check_proxy(start_proxy, **FEW_EXAMPLES).examples == 5


def test_check_proxy_exits_async_task_group_after_failure():
    events = []

    @asynccontextmanager
    async def start_proxy(upstream):
        async with anyio.create_task_group():
            with proxies.strip_beta_header(upstream) as url:
                yield url
        events.append("stopped")

    with pytest.raises(CheckFailed, match="beta-withheld"):
        check_proxy(start_proxy, seed=0)
    assert events == ["stopped"]


def test_check_proxy_reports_no_consequence_of_allowed_thread_loss():
    start_proxy = map_requests(lambda request: omit_key("thread", request))
    assert check_proxy(start_proxy, allow=["field-withheld"], seed=0, max_examples=20).blocks_checked


def test_check_proxy_reports_no_loss_from_allowed_retry():
    @create_proxy
    def edit_first_reply_and_retry(forward, headers, data):
        request = json.loads(data.replace(b"Answer", b"Edited"))
        response = forward(headers, request)
        if response.status == 400:
            return forward(headers, request | {"messages": list(map(without_thinking, request["messages"]))})
        return response

    replies = [assistant_message([thinking_block(f"Hm {index}"), text_block(f"Answer {index}")]) for index in (1, 2)]
    case = ProxyCase(
        Conversation([user_message("Hi"), replies[0], user_message("And?"), replies[1], user_message("?")])
    )
    assert check_proxy(edit_first_reply_and_retry, allow=["error-hidden", "text-edited"], case=case).examples == 1
    with pytest.raises(CheckFailed, match="text-edited"):
        check_proxy(edit_first_reply_and_retry, allow=["error-hidden"], case=case)


def test_generated_context_edits_cause_no_note():
    features = ["thinking_text", "context_edits", "cache_control", "threads"]
    options = {"seed": 0, "settings": settings(max_examples=40, phases=[Phase.generate])}
    assert check_proxy(proxies.byte_for_byte, only=features, **options).notes == []


def test_check_proxy_reports_retry_with_thinking_removed():
    with pytest.raises(CheckFailed, match="the caller got 200, after a retry without the thinking"):
        check_proxy(proxies.retry_without_thinking, settings=settings(phases=[Phase.explicit]))


@pytest.mark.parametrize(
    ("start_proxy", "status", "causes"),
    [(proxies.byte_for_byte, 0, []), (proxies.drop_input_transformations, 1, ["transformations-withheld"])],
)
def test_proxy_command_sets_exit_status_and_writes_report(start_proxy, status, causes, tmp_path):
    port = find_free_port()
    with start_proxy(f"http://127.0.0.1:{port}") as url:
        result = run_thinkcheck(
            "proxy",
            url,
            "--port",
            port,
            "--max-examples",
            20,
            "--seed",
            0,
            "--json",
            tmp_path / "r",
            "--save",
            tmp_path,
        )
    report = json.loads((tmp_path / "r").read_text())
    assert (result.returncode, [finding["cause"] for finding in report["findings"]]) == (status, causes)
    assert report["blocks_checked"]
    assert ("Rerun: " in result.stdout) == bool(causes)


@pytest.mark.parametrize(
    ("arguments", "status", "expected_message"),
    [
        (["localhost:4000"], 2, "must look like http://"),
        (["http://127.0.0.1:{}", "--header", "nonsense"], 2, "'Name: value'"),
        (["http://127.0.0.1:{}", "--without", "image"], 2, "Did you mean `images`"),
        (["http://127.0.0.1:{}", "--wait", "0"], 3, "Is it running?"),
    ],
)
def test_proxy_command_reports_usage_and_connection_errors(arguments, status, expected_message):
    result = run_thinkcheck(
        "proxy", *(argument.format(find_free_port()) for argument in arguments), "--port", find_free_port()
    )
    assert result.returncode == status
    assert expected_message in result.stdout + result.stderr


def test_check_proxy_accepts_400_caused_by_allowed_beta_loss():
    reply = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, text_block("Hello")]}
    conversation = Conversation([user_message("Hi"), reply, user_message("More")])
    case = ProxyCase(Mutation(conversation, [], behavior="error"))
    assert check_proxy(proxies.strip_beta_header, allow=["beta-withheld"], case=case).blocks_checked
