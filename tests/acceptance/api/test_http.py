"""Headers, error bodies and limits."""

import re
from datetime import datetime

import anthropic
import pytest

from support.api import (
    CITATION,
    CONTEXT_BETA,
    DOCUMENT,
    EFFORT_BETA,
    HELLO,
    NEW_VERSION,
    THREADS_BETA,
    encode_body,
    get_bad_request_message,
    get_rejection,
    post_bytes,
)
from support.client import (
    BINDING_BETA,
    HEADERS,
    MODEL,
    assistant_message,
    post_messages,
    send_request,
    system_message,
    text_block,
    user_message,
)
from thinkcheck.mockserver import MockServer

NO_KEY = "x-api-key header is required"
BAD_KEY = "invalid x-api-key"
NOT_JSON = "The request body is not valid JSON: "
UNKNOWN_BETA = (
    "Unexpected value(s) `owls-2030-01-01` for the `anthropic-beta` header. "
    "Please consult our documentation at docs.claude.com or try again without the header."
)
MCP_SERVER = {"type": "url", "name": "owls", "url": "https://example.invalid/mcp"}
MCP_FIELDS = {"mcp_servers": [MCP_SERVER], "tools": [{"type": "mcp_toolset", "mcp_server_name": "owls"}]}


@pytest.fixture
def strict_mock():
    with MockServer(api_keys=["good"], strict_betas=True, betas=["private-2030-01-01"]) as server:
        yield server


def post_with_valid_key(strict_mock, **arguments):
    return post_messages(strict_mock, HELLO, headers={"x-api-key": "good"}, **arguments)


@pytest.mark.rule("A1")
@pytest.mark.parametrize(
    ("api_key", "authorization", "message"),
    [
        ("good", None, None),
        (None, "Bearer good", None),
        ("good", "Bearer bad", None),
        ("bad", "Bearer good", BAD_KEY),
        ("bad", None, BAD_KEY),
        (None, "Bearer bad", BAD_KEY),
        (None, None, NO_KEY),
        (None, "Basic good", NO_KEY),
    ],
)
def test_key_is_read_from_either_header(strict_mock, api_key, authorization, message):
    response = post_messages(strict_mock, HELLO, headers={"x-api-key": api_key, "authorization": authorization})
    assert response.status == (401 if message else 200)
    assert response.json.get("error") == (message and {"type": "authentication_error", "message": message})


@pytest.mark.rule("A1")
def test_any_key_is_accepted_by_default_but_one_is_required(mock):
    assert post_messages(mock, HELLO, headers={"x-api-key": "anything"}).status == 200
    assert post_messages(mock, HELLO, headers={"x-api-key": None}).error == NO_KEY


@pytest.mark.rule("A2")
@pytest.mark.parametrize(
    ("version", "message"),
    [
        ("2023-06-01", None),
        ("2026-10-21", None),
        (None, "anthropic-version: header is required"),
        ("2024-01-01", 'anthropic-version: "2024-01-01" is not a valid version'),
        ("{x}", 'anthropic-version: "{x}" is not a valid version'),
    ],
)
def test_version_header_is_validated(mock, version, message):
    assert get_rejection(post_messages(mock, HELLO, headers={"anthropic-version": version})) == message


@pytest.mark.rule("A3")
@pytest.mark.parametrize(("field", "value"), [("temperature", 1), ("temperature", 0), ("top_p", 0.99), ("top_k", 5)])
def test_new_version_rejects_sampling_parameters(mock, field, value):
    fields = {"model": "claude-haiku-4-5", field: value}
    assert post_messages(mock, HELLO, **fields).status == 200
    assert (
        get_bad_request_message(post_messages(mock, HELLO, headers=NEW_VERSION, **fields))
        == f"{field}: Extra inputs are not permitted"
    )


CITED = text_block("Owls hoot.") | {"citations": [CITATION]}


@pytest.mark.rule("A3")
@pytest.mark.parametrize(
    ("messages", "status"),
    [
        ([*HELLO, assistant_message([DOCUMENT]), *HELLO], 400),
        ([user_message([CITED])], 400),
        ([user_message([{"type": "search_result", "source": "s", "title": "t", "content": [CITED]}])], 400),
        ([user_message([DOCUMENT, text_block("Well?") | {"citations": []}]), assistant_message([CITED]), *HELLO], 200),
    ],
)
def test_new_version_restricts_documents_and_citations(mock, messages, status):
    assert post_messages(mock, messages).status == 200
    assert post_messages(mock, messages, headers=NEW_VERSION).status == status


@pytest.mark.rule("A4")
def test_beta_headers_are_merged_and_normalized(strict_mock):
    lines = [("anthropic-beta", f" {BINDING_BETA} ,,{BINDING_BETA}"), ("Anthropic-Beta", f",{THREADS_BETA}")]
    headers = [*(HEADERS | {"x-api-key": "good"}).items(), *lines]
    assert post_bytes(strict_mock, encode_body(thread={"type": "create"}), headers).json["input_transformations"] == []


@pytest.mark.rule("A4", "A5")
def test_unknown_beta_is_rejected_only_with_strict_betas(mock, strict_mock):
    betas = [BINDING_BETA, "owls-2030-01-01"]
    assert get_bad_request_message(post_with_valid_key(strict_mock, betas=betas)) == UNKNOWN_BETA
    assert post_messages(mock, HELLO, betas=betas).status == 200
    report = mock.report().to_dict()
    assert report["findings"] == []
    assert "owls-2030-01-01" in report["notes"][0]["message"]


@pytest.mark.rule("A5")
def test_sdk_client_and_configured_betas_are_known(strict_mock):
    sdk_betas = anthropic.types.AnthropicBetaParam.__args__[1].__args__
    other_client_betas = [
        "token-counting-2024-11-01",
        "oauth-2025-04-20",
        "fine-grained-tool-streaming-2025-05-14",
        "files-api-2025-04-14",
        "effort-2025-11-24",
        "claude-code-20250219",
    ]
    assert (
        get_rejection(post_with_valid_key(strict_mock, betas=[*sdk_betas, *other_client_betas, "private-2030-01-01"]))
        is None
    )


@pytest.mark.rule("A6")
def test_beta_query_parameter_enables_no_beta(mock):
    path = "/v1/messages?beta=true"
    assert post_messages(mock, HELLO, path=path).status == 200
    assert (
        get_bad_request_message(post_messages(mock, HELLO, path=path, thread={"type": "create"}))
        == "thread: Extra inputs are not permitted"
    )


@pytest.mark.rule("A7")
@pytest.mark.parametrize(
    ("beta", "fields", "path"),
    [
        (CONTEXT_BETA, {"context_management": {"edits": []}}, "context_management"),
        ("mcp-client-2025-11-20", MCP_FIELDS, "mcp_servers"),
        ("mcp-client-2030-01-01", MCP_FIELDS, "mcp_servers"),
        (BINDING_BETA, {"thinking": {"type": "adaptive", "block_binding": {}}}, "thinking.adaptive.block_binding"),
        (
            EFFORT_BETA,
            {"messages": [*HELLO, system_message([], output_config={"effort": "low"})]},
            "messages.1.output_config",
        ),
    ],
)
def test_field_without_its_beta_is_rejected(mock, beta, fields, path):
    assert post_bytes(mock, encode_body(**fields), HEADERS | {"anthropic-beta": beta}).status == 200
    assert get_bad_request_message(post_bytes(mock, encode_body(**fields))) == f"{path}: Extra inputs are not permitted"


@pytest.mark.rule("A7")
def test_block_without_its_beta_is_rejected(mock):
    fallback = {"type": "fallback", "from": {"model": MODEL}, "to": {"model": "claude-opus-5"}}
    message = get_bad_request_message(
        post_messages(mock, [*HELLO, assistant_message([fallback, text_block("Hi")]), *HELLO])
    )
    prefix, tags = message.split(" does not match any of the expected tags: ")
    assert prefix == "messages.1.content.0: Input tag 'fallback' found using 'type'"
    assert "'text'" in tags
    assert "fallback" not in tags


@pytest.mark.rule("A8")
def test_every_response_has_unique_request_id(mock):
    responses = [
        post_messages(mock, HELLO),
        post_messages(mock, HELLO, stream=True),
        post_messages(mock, []),
        send_request(mock.url + "/nowhere"),
    ]
    request_ids = [response.headers["request-id"] for response in responses]
    assert all(re.fullmatch(r"req_\w{24}", request_id) for request_id in request_ids)
    assert len(set(request_ids)) == 4
    assert [response.json["request_id"] for response in responses[2:]] == request_ids[2:]


@pytest.mark.rule("A8")
@pytest.mark.parametrize("header", ["anthropic-organization-id", "anthropic-workspace-id"])
def test_account_headers_require_authentication(mock, header):
    assert post_messages(mock, HELLO).headers[header]
    assert post_messages(mock, []).headers[header]
    assert header not in post_messages(mock, HELLO, headers={"x-api-key": None}).headers


@pytest.mark.rule("A9")
@pytest.mark.parametrize("stream", [False, True])
def test_responses_have_rate_limit_headers(mock, stream):
    headers = post_messages(mock, HELLO, stream=stream).headers
    for name in ("requests", "tokens", "input-tokens", "output-tokens"):
        prefix = f"anthropic-ratelimit-{name}"
        assert 0 < int(headers[f"{prefix}-remaining"]) <= int(headers[f"{prefix}-limit"])
        assert datetime.fromisoformat(headers[f"{prefix}-reset"]).tzinfo


@pytest.mark.rule("A10", "A11", "A12")
@pytest.mark.parametrize(
    ("status", "error_type", "should_retry"),
    [
        (400, "invalid_request_error", "false"),
        (401, "authentication_error", "false"),
        (402, "billing_error", "false"),
        (403, "permission_error", "false"),
        (404, "not_found_error", "false"),
        (409, "conflict_error", "true"),
        (429, "rate_limit_error", "true"),
        (500, "api_error", "true"),
        (504, "timeout_error", "true"),
        (529, "overloaded_error", "true"),
    ],
)
def test_error_body_and_retry_headers_match_status(mock, status, error_type, should_retry):
    mock.script({"error": {"status": status, "message": "No."}})
    response = post_messages(mock, HELLO)
    assert (response.status, response.headers["content-type"]) == (status, "application/json")
    error = {"type": error_type, "message": "No."}
    assert response.json == {"type": "error", "error": error, "request_id": response.headers["request-id"]}
    assert response.headers["x-should-retry"] == should_retry
    assert ("retry-after" in response.headers) == (status == 429)


@pytest.mark.rule("A10")
def test_sdk_selects_exception_by_error_code(mock):
    thread = {"type": "continue", "previous_message_id": "msg_none"}
    with anthropic.Anthropic(base_url=mock.url) as client, pytest.raises(anthropic.types.ThreadNotFoundError) as raised:
        client.beta.messages.create(model=MODEL, max_tokens=99, messages=HELLO, thread=thread, betas=[THREADS_BETA])
    assert raised.value.body["error"]["details"] == {"error_code": "thread_not_found"}


@pytest.mark.rule("A11", "A12")
def test_529_has_default_message_and_429_has_retry_after(mock):
    mock.script({"error": {"status": 529}}, {"error": {"status": 429, "retry_after": 7}})
    assert post_messages(mock, HELLO).error == "Overloaded"
    assert post_messages(mock, HELLO).headers["retry-after"] == "7"


@pytest.mark.rule("A11")
@pytest.mark.parametrize("model", ["gpt-5", "Claude-Opus-5-5", "claude-sonet-4-5", "claude-opus-5-5 ", "{model}"])
def test_unknown_model_is_not_found(mock, model):
    response = post_messages(mock, HELLO, model=model)
    assert (response.status, response.json["error"]) == (404, {"type": "not_found_error", "message": f"model: {model}"})


@pytest.mark.rule("A11")
@pytest.mark.parametrize("model", ["claude-opus-9", "claude-3-5-haiku-20241022"])
def test_unlisted_model_of_a_known_family_is_served_with_a_note(mock, model):
    assert post_messages(mock, HELLO, model=model, max_tokens=500_000).json["model"] == model
    assert model in mock.report().to_dict()["notes"][0]["message"]


@pytest.mark.rule("A11")
def test_unknown_path_is_not_found(mock):
    response = post_messages(mock, HELLO, path="/v1/massages")
    assert (response.status, response.json["error"]) == (404, {"type": "not_found_error", "message": "Not found"})


@pytest.mark.rule("A13", "A18")
def test_body_size_is_checked_before_key(mock):
    response = post_bytes(mock, None, {"content-length": str(128 * 2**20 + 1)})
    error = {"type": "request_too_large", "message": "Request exceeds the maximum allowed size of 128 MB"}
    assert (response.status, response.json) == (413, {"error": error})


@pytest.mark.rule("A13")
def test_body_over_32_mb_is_accepted(mock):
    assert post_bytes(mock, encode_body() + b" " * (33 * 2**20)).status == 200


@pytest.mark.rule("A13")
def test_more_than_100_000_messages_are_rejected(mock):
    assert post_messages(mock, [user_message("a")] * 100_000).status == 200
    assert get_bad_request_message(post_messages(mock, [user_message("a")] * 100_001)).startswith("messages: ")


@pytest.mark.rule("A14", "A28")
@pytest.mark.parametrize(("model", "context_window"), [("claude-haiku-4-5", 200_000), (MODEL, 1_000_000)])
def test_prompt_over_context_window_is_rejected(mock, model, context_window):
    accepted = post_messages(mock, [user_message("word" * (context_window - 1000))], model=model, max_tokens=64_000)
    assert accepted.json["usage"]["input_tokens"] + 64_000 > context_window
    message = get_bad_request_message(
        post_messages(mock, [user_message("word" * (context_window + 1000))], model=model)
    )
    assert (
        int(re.fullmatch(rf"prompt is too long: (\d+) tokens > {context_window} maximum", message)[1]) > context_window
    )


@pytest.mark.rule("A14")
@pytest.mark.parametrize(
    "fields", [{"model": "claude-haiku-4-9"}, {"model": "claude-sonnet-4-5", "betas": ["context-1m-2025-08-07"]}]
)
def test_long_prompt_is_accepted_if_context_window_may_be_1m(mock, fields):
    assert post_messages(mock, [user_message("word" * 300_000)], **fields).status == 200


@pytest.mark.rule("A14")
def test_zero_max_tokens_returns_empty_content(mock):
    message = post_messages(mock, HELLO, max_tokens=0).json
    assert (message["content"], message["stop_reason"], message["usage"]["output_tokens"]) == ([], "max_tokens", 0)
    assert get_bad_request_message(post_messages(mock, HELLO, max_tokens=-1)).startswith("max_tokens: ")


@pytest.mark.rule("A15")
@pytest.mark.parametrize(
    "body",
    [
        b"",
        encode_body()[:-1],
        encode_body() + b"}",
        encode_body().replace(b"4096", b"NaN"),
        encode_body().replace(b"Hello", b"two\nlines"),
        encode_body().replace(b"Hello", b"\xff"),
        encode_body().replace(b"Hello", rb"\ude00"),
        encode_body(system="Be brief.").replace(b"brief", b"\xed\xa0\xbd"),
    ],
)
def test_invalid_json_is_rejected(mock, body):
    assert get_bad_request_message(post_bytes(mock, body)).startswith(NOT_JSON)


@pytest.mark.rule("A15")
def test_unpaired_surrogate_is_rejected(mock):
    for valid_escape in (rb"\ud83e\udd89", rb"\\ud83e"):
        assert post_bytes(mock, encode_body().replace(b"Hello", valid_escape)).status == 200
    body = encode_body().replace(b"Hello", rb"\ud83e cut")
    offset = body.index(b" cut")
    detail = f"no low surrogate in string: line 1 column {offset + 1} (char {offset})"
    assert get_bad_request_message(post_bytes(mock, body)) == NOT_JSON + detail


@pytest.mark.rule("A15")
@pytest.mark.parametrize("key", [b'"max_tokens"', b'"model"', b'"messages"', b'"role"', b'"content"'])
def test_last_of_duplicate_keys_wins(mock, key):
    assert post_bytes(mock, encode_body().replace(key, key + b": false, " + key)).status == 200


@pytest.mark.rule("A18")
def test_errors_are_reported_in_validation_order(strict_mock):
    unsigned = assistant_message([{"type": "thinking", "thinking": "Hm.", "signature": "none"}, text_block("Hi")])
    headers = {"anthropic-beta": "owls-2030-01-01"}
    fields = {"foo": 1, "model": "gpt-5", "messages": [*HELLO, unsigned, user_message(""), system_message("Be brief.")]}

    def get_error(body_suffix=b""):
        return post_bytes(strict_mock, encode_body(**fields) + body_suffix, headers).error

    assert get_error(b"!") == NO_KEY
    headers["x-api-key"] = "good"
    assert get_error(b"!") == "anthropic-version: header is required"
    headers["anthropic-version"] = "2023-06-01"
    assert get_error(b"!") == UNKNOWN_BETA
    del headers["anthropic-beta"]
    assert get_error(b"!").startswith(NOT_JSON)
    assert get_error() == "foo: Extra inputs are not permitted"
    del fields["foo"]
    assert get_error() == "model: gpt-5"
    fields["model"] = "claude-haiku-4-5"
    assert get_error() == "messages.2: user messages must have non-empty content"
    fields["messages"][2] = user_message("Go on")
    assert get_error() == "role 'system' is not supported on this model"
    fields["model"] = MODEL
    assert get_error() == "messages.1.content.0: Invalid `signature` in `thinking` block"
