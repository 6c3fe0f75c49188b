"""Compare validation with recorded responses of the real API. The mock's signatures replace recorded ones."""

import json
import re
from collections import Counter, defaultdict
from functools import cache
from typing import NamedTuple

import pytest

from support.api import post_bytes
from support.client import HEADERS, post_messages, send_request
from support.corpus import CORPUS, needs_corpus
from support.pipeline import predict_responses
from thinkcheck.binding.check import PREFIX_MISMATCH
from thinkcheck.cassettes.formats import files
from thinkcheck.mockserver import MockServer
from thinkcheck.pipeline.cache import ConversationCache
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.headers import parse_headers
from thinkcheck.wire.models import ModelRegistry
from thinkcheck.wire.request import parse_endpoint_body, parse_request
from thinkcheck.wire.sse import accumulate_events, decode_events
from thinkcheck.wire.validation.options import validate_beta_requirements, validate_context_window, validate_request

pytestmark = needs_corpus

# Recorded errors that the mock does not return, because the API has changed.
OUTDATED_ERRORS = {"API key is invalid.": "The API has had two wordings. The mock uses the one that was seen last."}
MISMATCH_TEXT = "The block is bound to a different conversation"
ENDPOINT_BY_URL = {
    "https://api.anthropic.com/v1/messages": "messages",
    "https://api.anthropic.com/v1/messages/count_tokens": "count",
}

# Recorders of these projects remove every `anthropic-*` header.
HEADER_STRIPPING_PROJECTS = {"pydantic-ai"}
BETA_BY_FIELD = {
    "context_management": "context-management-2025-06-27",
    "thread": "message-threads-2026-08-12",
}
BETA_BY_MESSAGE_FIELD = {
    "clear_at": "mid-conversation-system-clear-at-2026-08-21",
    "output_config": "mid-conversation-output-config-2026-07-01",
}
BETA_BY_BLOCK = {
    "compaction": "compact-2026-01-12",
    "tool_addition": "mid-conversation-tool-changes-2026-07-01",
    "tool_removal": "mid-conversation-tool-changes-2026-07-01",
}


class RecordedExchange(NamedTuple):
    name: str
    headers: dict[str, str]
    body: bytes
    status: int
    response: dict | None
    endpoint: str


def infer_beta_header(request):
    """Return the `anthropic-beta` value that the fields and blocks of `request` require."""
    betas = {beta for field, beta in BETA_BY_FIELD.items() if field in request}
    if "mcp_servers" in request:
        has_toolset = any(tool.get("type") == "mcp_toolset" for tool in request.get("tools", ()))
        betas.add("mcp-client-2025-11-20" if has_toolset else "mcp-client-2025-04-04")
    if any(edit["type"] == "compact_20260112" for edit in request.get("context_management", {}).get("edits", ())):
        betas.add("compact-2026-01-12")
    if "block_binding" in request.get("thinking", {}):
        betas.add("thinking-binding-controls-2026-08-01")
    for message in request["messages"]:
        betas |= {beta for field, beta in BETA_BY_MESSAGE_FIELD.items() if field in message}
        if isinstance(message["content"], list):
            betas |= {BETA_BY_BLOCK[block["type"]] for block in message["content"] if block["type"] in BETA_BY_BLOCK}
    return ",".join(sorted(betas))


@cache
def load_exchanges():
    exchanges = []
    for path in sorted(CORPUS.glob("traffic/*/*.json")):
        for exchange in json.loads(path.read_bytes())["exchanges"]:
            if endpoint := ENDPOINT_BY_URL.get(exchange["url"].partition("?")[0]):
                request, status = exchange["request"], exchange["status"]
                # An unknown version is treated as the old one, which accepts everything that the new one accepts.
                headers = HEADERS | exchange["request_headers"]
                if path.parent.name in HEADER_STRIPPING_PROJECTS:
                    headers["anthropic-beta"] = infer_beta_header(request)
                sse = exchange.get("sse") if "binding" in path.stem else None
                response = accumulate_events(decode_events(sse.encode())) if sse else exchange.get("response")
                exchanges.append(
                    RecordedExchange(path.stem, headers, json.dumps(request).encode(), status, response, endpoint)
                )
    return exchanges


def validate_exchange(recorded):
    """Raise `ApiError` if request validation rejects `recorded`. The prefix check does not run."""
    cache, headers = ConversationCache(0), parse_headers(recorded.headers.items(), None)
    body = parse_endpoint_body(recorded.endpoint, recorded.body, cache)
    request = parse_request(headers, body, recorded.endpoint, ModelRegistry({}), cache)
    state = cache.get_state(request.system, request.tools, request.messages)
    request = request.with_state(state.validation)
    validate_beta_requirements(request)
    validate_request(request)
    validate_context_window(request, state.prefix.root.token_count + state.prefix.token_count)


def test_requests_that_api_accepted_pass_validation():
    accepted = [recorded for recorded in load_exchanges() if recorded.status == 200]
    names_by_error = defaultdict(set)
    for recorded in accepted:
        try:
            validate_exchange(recorded)
        except ApiError as error:
            names_by_error[error.message].add(recorded.name)
    assert len(accepted) >= 905
    assert names_by_error == {}


def substitute_signatures(mock, recorded):
    """Return the body of `recorded`, with the signatures that `mock` issues for the conversation's first exchange."""
    first_exchange = next(exchange for exchange in load_exchanges() if exchange.name == recorded.name)
    mock.script({"content": first_exchange.response["content"]})
    body = recorded.body
    non_streaming_body = json.dumps(json.loads(first_exchange.body) | {"stream": False}).encode()
    for recorded_block, issued_block in zip(
        first_exchange.response["content"],
        post_bytes(mock, non_streaming_body, first_exchange.headers).content,
        strict=True,
    ):
        if recorded_block["type"] == "thinking":
            body = body.replace(recorded_block["signature"].encode(), issued_block["signature"].encode())
    return body


@pytest.mark.rule("A1", "A11", "A16", "A17", "A24", "A28", "A31")
def test_requests_that_api_rejected_get_recorded_error():
    match_count, unmatched_messages = 0, set()
    with MockServer(api_keys=[HEADERS["x-api-key"]]) as mock:
        for recorded in load_exchanges():
            if recorded.status != 200:
                error, key_header = recorded.response["error"], {"x-api-key": "wrong"} if recorded.status == 401 else {}
                body = substitute_signatures(mock, recorded) if MISMATCH_TEXT in error["message"] else recorded.body
                route = "/v1/messages/count_tokens" if recorded.endpoint == "count" else "/v1/messages"
                response = send_request(mock.url + route, "POST", body, recorded.headers | key_header)
                if response.status == recorded.status and response.json["error"] == error:
                    match_count += 1
                else:
                    unmatched_messages.add(error["message"])
    assert unmatched_messages == set(OUTDATED_ERRORS)
    assert match_count >= 26


# The recordings in which a prefix changed and the API accepted it, because the account predates enforcement (B58).
LEGACY_ACCOUNT_RECORDINGS = {
    "test_anthropic_live__test_claude_toolset_calls_go_back_to_a_request_without_the_computer_tool",
    "test_thinking_block_binding__test_anthropic_fable_5_1_replays_a_stale_thinking_block_on_a_legacy_account",
    "test_thinking_block_binding__test_anthropic_replays_a_stale_thinking_block_on_a_legacy_account-claude-opus-5-5",
}


@cache
def predict_corpus():
    """Return `(path, result)` for every Messages request. No prediction uses the response that it predicts."""
    results = []
    for path in sorted(
        [*CORPUS.glob("traffic/*/*.json"), *CORPUS.glob("recent/*/*.json"), *CORPUS.glob("recent/raw/*.yaml")]
    ):
        interactions = files.read_recording(path).interactions
        mode = "allow" if path.stem in LEGACY_ACCOUNT_RECORDINGS else "enforce"
        results += [(path, result) for result in predict_responses(interactions, mode)[0]]
    return results


def test_no_error_is_predicted_for_accepted_requests():
    accepted = [(path, result) for path, result in predict_corpus() if not result.response.error]
    assert {path.name: result.analysis.error.message for path, result in accepted if result.analysis.error} == {}
    counts = Counter(path.relative_to(CORPUS).parts[0] for path, _ in accepted)
    assert counts["traffic"] >= 900
    assert counts["recent"] >= 340


def test_every_recorded_binding_error_is_predicted():
    rejected = [
        pair for pair in predict_corpus() if pair[1].response.error and MISMATCH_TEXT in pair[1].response.error.message
    ]
    for path, result in rejected:
        assert result.analysis.error, path
        error = result.analysis.error
        assert (error.status, error.message) == (400, result.response.error.message), path
    assert len(rejected) >= 5


def test_predicted_drops_equal_recorded_drops():
    drop_count, allowed_names = 0, set()
    for path, result in predict_corpus():
        if result.response.error:
            continue
        prefix_result = result.analysis.prefix_result
        if result.response.transformations is not None:
            assert prefix_result.build_transformations() == result.response.transformations, path
            drop_count += len(result.response.transformations)
        elif any(
            mismatch.reason == PREFIX_MISMATCH and mismatch.action != "unchecked"
            for mismatch in prefix_result.mismatches
        ):
            allowed_names.add(path.stem)
    assert drop_count >= 7
    assert allowed_names == LEGACY_ACCOUNT_RECORDINGS


@pytest.mark.rule("A98")
def test_every_recorded_platform_error_is_predicted():
    rejected = [
        result
        for _, result in predict_corpus()
        if result.response.error and result.analysis.source.adapter.name != "anthropic"
    ]
    assert [result.analysis.error and result.analysis.error.message for result in rejected] == [
        result.response.error.message for result in rejected
    ]
    assert len(rejected) >= 4


@pytest.mark.rule("B31", "T3", "T7")
def test_claude_code_session_is_accepted(mock):
    directory = CORPUS / "logs" / "claude-code" / "bodies"
    # Maps each recorded message id and signature to the one that the mock issued.
    replacements = {}
    # The mock's and the API's `cache_miss_reason` for each request.
    reasons = []

    def read_body(name):
        # The sample's redaction tokens contain a colon, which no real tool name has.
        body = re.sub(r"\br:(?=[0-9a-f]{16})", "r_", (directory / name).read_text("utf-8"))
        for recorded_value, issued_value in replacements.items():
            body = body.replace(recorded_value, issued_value)
        return json.loads(body)

    index = [json.loads(line) for line in (directory / "index.jsonl").read_text("utf-8").splitlines()]
    for entry in index:
        request, recorded = read_body(entry["request_file"]), read_body(entry["response_file"])
        # The sample redacts unpublished beta names, among them Claude Code's for per-message effort.
        request["betas"].append("per-turn-control-2026-07-01")
        mock.script({"content": recorded["content"]})
        response = post_messages(mock, **request)
        assert response.status == 200, (entry["request_file"], response.body)
        issued = accumulate_events(response.events)
        assert issued["input_transformations"] == recorded["input_transformations"] == []
        reasons.append(
            [
                message["diagnostics"] and message["diagnostics"]["cache_miss_reason"]["type"]
                for message in (issued, recorded)
            ]
        )
        replacements[recorded["id"]] = issued["id"]
        for recorded_block, issued_block in zip(recorded["content"], issued["content"], strict=True):
            if recorded_block["type"] == "thinking":
                replacements[recorded_block["signature"]] = issued_block["signature"]
    assert len(index) == 14
    # The API reports a change in the fourth request, although its log only appends messages to those of the third.
    assert {number: pair for number, pair in enumerate(reasons, 1) if any(pair)} == {
        4: [None, "messages_changed"],
        13: ["messages_changed"] * 2,
    }
    assert mock.report().verdict == "intact", mock.report()
