"""The HTTP client for one server. It follows no redirect, so the key reaches only that server."""

import http.client
import time
import urllib.request
from collections.abc import Sequence

from yarl import URL

from thinkcheck.cassettes.interaction import Interaction, group_headers
from thinkcheck.conformance.answers import Response
from thinkcheck.wire.codec import JSON, decode_json, encode_json
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.sse import decode_events

MESSAGES_PATH, COUNT_PATH = "/v1/messages", "/v1/messages/count_tokens"

_TIMEOUT_SECONDS = 300
# The API does not bill these, so a retry stays within the stated number of billable requests.
_RETRIED_STATUSES = (429, 529)
_MAX_ATTEMPTS, _MAX_RETRY_SECONDS = 4, 60


class NoAnswer(Exception):
    """A request failed for a reason that says nothing about a rule. `status` is None if there was no response."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status


class Client:
    def __init__(self, base_url: str, credential_header: tuple[str, str]) -> None:
        self._base_url = base_url.rstrip("/").removesuffix("/v1")
        self._credential_header = credential_header
        # Every request that got a response, with its credential.
        self.interactions: list[Interaction] = []
        self.messages_request_count = self.count_request_count = 0
        url = URL(base_url)
        self._opener = urllib.request.OpenerDirector()
        self._opener.add_handler(
            urllib.request.HTTPSHandler() if url.scheme == "https" else urllib.request.HTTPHandler()
        )
        if url.scheme == "https" and url.host not in ("127.0.0.1", "localhost", "::1"):
            # A proxy tunnels HTTPS, so it does not see the key.
            self._opener.add_handler(urllib.request.ProxyHandler())

    def send_request(self, path: str, body: JSON, betas: Sequence[str]) -> Response:
        """Return a 200, 400 or 404 in the API's format. Raise `NoAnswer` for any other result."""
        if path.startswith(COUNT_PATH):
            self.count_request_count += 1
        else:
            self.messages_request_count += 1
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            response = self._post_body(path, encode_json(body), betas)
            if response.status not in _RETRIED_STATUSES or attempt == _MAX_ATTEMPTS:
                break
            delay = response.headers.get("retry-after", "")
            time.sleep(min(int(delay) if delay.isdecimal() else 2**attempt, _MAX_RETRY_SECONDS))
        if response.status == 200 and not response.body.keys() & {"content", "input_tokens"}:
            raise NoAnswer("status 200 with a body that is neither a message nor a token count", 200)
        if response.status not in (200, 400, 404) or response.is_billing_error:
            raise NoAnswer(f"status {response.status} {response.error_message}".strip(), response.status)
        return response

    def _post_body(self, path: str, data: bytes, betas: Sequence[str]) -> Response:
        headers = dict([self._credential_header], **{"anthropic-version": "2023-06-01"})
        headers |= {"content-type": "application/json"} | ({"anthropic-beta": ",".join(betas)} if betas else {})
        request = urllib.request.Request(self._base_url + path, data, headers | {"user-agent": "thinkcheck"})
        try:
            with self._opener.open(request, timeout=_TIMEOUT_SECONDS) as source:
                status, pairs, content = source.status, source.headers.items(), source.read()
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise NoAnswer(f"no response ({getattr(cause, 'strerror', None) or type(cause).__name__})") from None
        request_headers, response_headers = group_headers(headers.items(), ()), group_headers(pairs, ())
        self.interactions.append(
            Interaction("POST", request.full_url, request_headers, data, status, response_headers, [content])
        )
        lowercase_headers = {name.lower(): value for name, value in pairs}
        return Response(status, lowercase_headers, _parse_body(content, lowercase_headers.get("content-type", "")))


def _parse_body(content: bytes, content_type: str) -> JSON:
    """Return the JSON object, or the message of a stream's `message_start`. Anything else is an empty object."""
    try:
        if "event-stream" in content_type:
            body = next((event["message"] for event in decode_events(content) if "message" in event), None)
        else:
            body = decode_json(content)
    except ApiError, ValueError, RecursionError:
        return {}
    return body if isinstance(body, dict) else {}
