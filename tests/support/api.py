"""Request builders and response helpers for the tests of request validation."""

import json

from support.client import HEADERS, MODEL, send_request, user_message

HELLO = [user_message("Hello")]
NEW_VERSION = {"anthropic-version": "2026-10-21"}
THREADS_BETA = "message-threads-2026-08-12"
EFFORT_BETA = "mid-conversation-output-config-2026-07-01"
CONTEXT_BETA = "context-management-2025-06-27"
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
SEARCH_CALL = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "owls"}}
SEARCH_RESULT = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Owls hoot."}}
CITATION = {
    "type": "char_location",
    "cited_text": "Owls hoot.",
    "document_index": 0,
    "document_title": None,
    "start_char_index": 0,
    "end_char_index": 10,
}


def tool_use_block(call_id, **fields):
    return {"type": "tool_use", "id": call_id, "name": "lookup", "input": {}, **fields}


def tool_result_block(call_id, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": "found", **fields}


def with_cache_marker(block, ttl=None):
    return {**block, "cache_control": {"type": "ephemeral"} | ({"ttl": ttl} if ttl else {})}


def get_types(items):
    return [item["type"] for item in items]


def encode_body(**fields):
    """Return a minimal valid request body, with `fields` added or replaced."""
    return json.dumps({"model": MODEL, "max_tokens": 4096, "messages": HELLO, **fields}).encode()


def post_bytes(mock, body, headers=HEADERS):
    return send_request(mock.url + "/v1/messages", "POST", body, headers)


def get_bad_request_message(response):
    """Assert that `response` is a 400 `invalid_request_error`, and return its message."""
    assert response.status == 400, response.body
    assert response.json["error"]["type"] == "invalid_request_error"
    return response.error


def get_rejection(response):
    """Return the error message of a 400 `response`, or None for a 200."""
    return None if response.status == 200 else get_bad_request_message(response)
