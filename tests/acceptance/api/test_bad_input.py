"""For any malformed request, the mock returns an API response and can still build its report."""

import copy
import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.api import (
    CITATION,
    CONTEXT_BETA,
    DOCUMENT,
    EFFORT_BETA,
    HELLO,
    SEARCH_CALL,
    SEARCH_RESULT,
    THREADS_BETA,
    WEB_SEARCH,
    encode_body,
    get_bad_request_message,
    post_bytes,
    tool_result_block,
    tool_use_block,
    with_cache_marker,
)
from support.client import (
    BINDING_BETA,
    HEADERS,
    LOOKUP,
    REDACTED,
    THINK,
    assistant_message,
    post_messages,
    send_request,
    system_message,
    text_block,
    thinking_block,
    tool_call,
    user_message,
)
from thinkcheck.mockserver import MockServer

BETAS = [
    BINDING_BETA,
    CONTEXT_BETA,
    EFFORT_BETA,
    THREADS_BETA,
    "inline-tools-2026-09-15",
    "mcp-client-2026-09-15",
    "mid-conversation-system-clear-at-2026-08-21",
]
BETA_HEADERS = HEADERS | {"anthropic-beta": ",".join(BETAS)}
INVALID_VALUES = [None, True, -1, 1.5, 10**30, "", "{x}", [], [None], [{}], {}, {"type": "text"}, {"type": []}]
MISSING = object()


def build_full_request(mock):
    """Return a valid request that covers most of the schema and contains thinking that `mock` issued."""
    search_result = {"type": "search_result", "source": "s", "title": "t", "content": [text_block("Owls hoot.")]}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    reference = {"type": "tool_reference", "name": "later"}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": LOOKUP | {"name": "inline"}}},
        {"type": "tool_addition", "tool": reference},
        {"type": "tool_removal", "tool": {"type": "mcp_tool_reference", "server_name": "owls", "name": "find"}},
    ]
    request = {
        "model": "claude-opus-5-5",
        "max_tokens": 4096,
        "stream": False,
        "system": [with_cache_marker(text_block("Be brief."), "1h")],
        "tools": [
            LOOKUP | {"allowed_callers": ["direct"], "input_examples": [{"word": "owl"}]},
            LOOKUP | {"name": "later", "defer_loading": True},
            WEB_SEARCH,
            {"type": "bash_20250124", "name": "bash"},
            {"type": "mcp_toolset", "mcp_server_name": "owls"},
        ],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "adaptive", "display": "summarized", "block_binding": {"mismatch_behavior": "error"}},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {"type": "object"}}},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "mcp_servers": [{"type": "url", "name": "owls", "url": "https://example.invalid/mcp"}],
        "container": {"skills": []},
        "stop_sequences": ["END"],
        "thread": {"type": "create"},
        "messages": [
            user_message([with_cache_marker(text_block("Hi")), image, DOCUMENT, search_result]),
            system_message(changes),
        ],
    }
    cited_text = text_block("Owls hoot.") | {"citations": [CITATION]}
    mock.script(
        {
            "content": [
                thinking_block("Hm."),
                REDACTED,
                SEARCH_CALL,
                SEARCH_RESULT,
                cited_text,
                THINK,
                tool_call(word="owl"),
            ]
        }
    )
    content = post_bytes(mock, json.dumps(request).encode(), BETA_HEADERS).content
    output = [text_block("x"), {"type": "tool_reference", "tool_name": "later"}, {"type": "browser_state"}]
    request["messages"] += [
        assistant_message(content),
        user_message([tool_result_block(content[-1]["id"], content=output, is_error=False)]),
        system_message("Be brief.", clear_at="next_user_message"),
        system_message([], output_config={"effort": "high"}),
    ]
    # The JSON round trip removes shared objects.
    body = json.dumps(request).encode()
    assert post_bytes(mock, body, BETA_HEADERS).status == 200
    return json.loads(body)


def iter_paths(value, path=()):
    """Yield `(path, child)` for each nested value in `value`."""
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key), child
        yield from iter_paths(child, (*path, key))


def encode_with_value(request, path, value):
    """Return `request` as JSON, with `value` at `path`. `MISSING` deletes the item."""
    request = parent = copy.deepcopy(request)
    for key in path[:-1]:
        parent = parent[key]
    if value is MISSING:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return json.dumps(request).encode()


def assert_api_response(response):
    assert response.status in (200, 400, 401, 404), response.body
    assert response.status == 200 or response.json["type"] == "error"


def assert_report_available(mock):
    assert send_request(mock.url + "/_thinkcheck/report").json["verdict"] in str(mock.report()).lower()


@pytest.fixture
def mock():
    with MockServer(tools=["*"]) as server:
        yield server


@pytest.mark.rule("A16", "A17")
@pytest.mark.parametrize(
    "value", [MISSING, *INVALID_VALUES], ids=lambda value: "missing" if value is MISSING else repr(value)
)
def test_invalid_value_at_any_path_gets_api_response(mock, value):
    request = build_full_request(mock)
    for path, _ in iter_paths(request):
        assert_api_response(post_bytes(mock, encode_with_value(request, path, value), BETA_HEADERS))
    assert_report_available(mock)


@pytest.mark.rule("A15", "A16", "A17")
def test_arbitrary_json_at_any_path_gets_api_response(mock):
    request = build_full_request(mock)
    paths, subvalues = zip(*iter_paths(request), strict=True)
    keys = st.sampled_from(sorted({path[-1] for path in paths if isinstance(path[-1], str)})) | st.text(max_size=4)
    values = st.recursive(
        st.sampled_from(subvalues)
        | st.sampled_from(INVALID_VALUES)
        | st.integers()
        | st.floats()
        | st.text(max_size=8),
        lambda children: st.lists(children, max_size=3) | st.dictionaries(keys, children, max_size=3),
        max_leaves=4,
    )

    @settings(max_examples=400)
    @given(st.sampled_from(range(len(paths))), values, st.none() | keys)
    def check_example(index, value, new_key):
        path = (*paths[index], new_key) if new_key and isinstance(subvalues[index], dict) else paths[index]
        assert_api_response(post_bytes(mock, encode_with_value(request, path, value), BETA_HEADERS))

    check_example()
    assert_report_available(mock)


@pytest.mark.rule("A15")
def test_corrupted_bytes_get_api_response(mock):
    body = json.dumps(build_full_request(mock)).encode()

    @settings(max_examples=200)
    @given(st.integers(0, len(body)), st.integers(0, 12), st.binary(max_size=4) | st.just(rb"\ud800"))
    def check_example(start, length, replacement):
        assert_api_response(post_bytes(mock, body[:start] + replacement + body[start + length :], BETA_HEADERS))

    check_example()
    assert_report_available(mock)


@pytest.mark.rule("A15", "A16")
@pytest.mark.parametrize("value", [b'"\xff"', b'"\\ud800"', b"1e999"])
def test_schema_error_before_undecodable_value_is_rejected(mock, value):
    messages = [user_message("Hi") | {"foo": 1}, assistant_message("INVALID"), *HELLO]
    assert get_bad_request_message(post_bytes(mock, encode_body(messages=messages).replace(b'"INVALID"', value)))
    assert_report_available(mock)


@pytest.mark.parametrize("depth", [100, 300, 480, 900, 100_000])
def test_deeply_nested_value_gets_api_response(mock, depth):
    request = build_full_request(mock)
    nested = b'{"a":' * depth + b"1" + b"}" * depth
    for path, _ in iter_paths(request):
        if path[-1] in ("word", "data", "content", "keep", "skills", "schema", "name", "cited_text", "model"):
            body = encode_with_value(request, path, "NESTED").replace(b'"NESTED"', nested)
            assert_api_response(post_bytes(mock, body, BETA_HEADERS))
    assert_report_available(mock)


@pytest.mark.rule("A15")
@pytest.mark.parametrize(
    "number", [b"1e999", b"-1e999", b"1e-999", b"9" * 5000, b"-0.0"], ids=lambda number: str(number[:8])
)
def test_extreme_number_gets_api_response(mock, number):
    messages = [
        *HELLO,
        assistant_message([tool_use_block("a", input={"n": 4242})]),
        user_message([tool_result_block("a")]),
    ]
    for fields in ({"messages": messages}, {"max_tokens": 4242}, {"temperature": 4242}, {"diagnostics": {"n": 4242}}):
        assert_api_response(post_bytes(mock, encode_body(**fields).replace(b"4242", number)))
    assert_report_available(mock)


@pytest.mark.rule("A16")
@pytest.mark.parametrize("body", [b"null", b"[]", b'"Hello"', b"1"])
def test_non_object_body_is_rejected(mock, body):
    assert get_bad_request_message(post_bytes(mock, body)).endswith("Input should be an object")


@pytest.mark.parametrize(
    "value", [b"", b"\xff\xfe", "é🦉".encode(), b",", b"{0}", b"Bearer \xff", b"x" * 4000], ids=len
)
def test_malformed_header_gets_api_response(mock, value):
    for name in ("x-api-key", "authorization", "anthropic-version", "anthropic-beta", "content-type"):
        assert_api_response(
            post_messages(mock, HELLO, headers={"x-api-key": None, "authorization": "Bearer k", name: value})
        )
    assert_report_available(mock)


def test_malformed_path_is_not_found(mock):
    for path in ("/v1/%ff", "/v1/%00", "/v1/%7Bx%7D", "/v1/messages/", "/v1/a%0Ab"):
        assert post_messages(mock, HELLO, path=path).error == "Not found"
    assert_report_available(mock)


def test_gzip_body_is_accepted_and_mislabeled_body_is_rejected(mock):
    headers = HEADERS | {"content-encoding": "gzip"}
    assert post_bytes(mock, gzip.compress(encode_body()), headers).status == 200
    assert post_bytes(mock, encode_body(), headers).status == 400


@pytest.mark.rule("A50")
def test_50_000_system_messages_are_accepted(mock):
    assert post_messages(mock, [*HELLO, *[system_message("a")] * 50_000]).status == 200
