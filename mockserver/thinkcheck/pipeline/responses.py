"""Responses as bytes and headers, ready for any HTTP server to send (A8-A12, A33)."""

import os
import time
from functools import lru_cache

from thinkcheck.pipeline.interfaces import HttpResponse
from thinkcheck.wire.codec import JSON, encode_json
from thinkcheck.wire.errors import ApiError

JSON_TYPE = "application/json"
STREAM_TYPE = "text/event-stream; charset=utf-8"
MOCK_HEADER = "thinkcheck"
# The status of a response for which no bytes are sent.
NO_STATUS = 0

_ACCOUNT_HEADERS = {
    "anthropic-organization-id": "00000000-0000-4000-8000-000000000000",
    "anthropic-workspace-id": "wrkspc_01thinkcheck000000000000",
}
_RATE_LIMITS = {"requests": 10**6, "tokens": 2 * 10**8, "input-tokens": 10**8, "output-tokens": 10**8}
_RATE_LIMIT_HEADERS = _ACCOUNT_HEADERS | {
    f"anthropic-ratelimit-{name}-{field}": str(value)
    for name, limit in _RATE_LIMITS.items()
    for field, value in (("limit", limit), ("remaining", limit - 1))
}
_RESET_HEADER_NAMES = tuple(f"anthropic-ratelimit-{name}-reset" for name in _RATE_LIMITS)


def generate_id(prefix: str) -> str:
    return f"{prefix}_01{os.urandom(11).hex()}"


def format_timestamp(seconds_from_now: int = 0) -> str:
    return _format_unix_time(int(time.time()) + seconds_from_now)


def _format_unix_time(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _build_base_headers(content_type: str) -> dict[str, str]:
    return {"content-type": content_type, "request-id": generate_id("req"), MOCK_HEADER: "mock"}


def build_message_headers(content_type: str) -> dict[str, str]:
    return _build_message_header_template(content_type, int(time.time())) | {"request-id": generate_id("req")}


@lru_cache(maxsize=4)
def _build_message_header_template(content_type: str, unix_time: int) -> dict[str, str]:
    reset_headers = dict.fromkeys(_RESET_HEADER_NAMES, _format_unix_time(unix_time + 1))
    return _build_base_headers(content_type) | _RATE_LIMIT_HEADERS | reset_headers


def build_rejection_response(error: ApiError) -> HttpResponse:
    return build_error_response(error, authenticated=error.status not in (401, 413))


def build_error_response(error: ApiError, *, authenticated: bool = True, delay: float = 0) -> HttpResponse:
    headers = _build_base_headers(JSON_TYPE) | error.headers | {"x-should-retry": str(error.should_retry).lower()}
    if authenticated:
        headers |= _ACCOUNT_HEADERS
    return HttpResponse(error.status, headers, [(delay, encode_json(error.body(headers["request-id"])))], source=error)


def build_json_response(message: JSON, delay: float = 0) -> HttpResponse:
    return HttpResponse(200, build_message_headers(JSON_TYPE), [(delay, encode_json(message))], source=message)


def build_resource_response(value: JSON) -> HttpResponse:
    """Return `value` as the response of an endpoint other than Messages, which has no rate limit headers (A9)."""
    return HttpResponse(200, _build_base_headers(JSON_TYPE) | _ACCOUNT_HEADERS, [(0, encode_json(value))], source=value)
