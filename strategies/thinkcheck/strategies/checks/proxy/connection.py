"""Send a request to the proxy, and collect its response and the requests that it sent upstream."""

import http.client
import re
import time
from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from thinkcheck.common.text import escape_text, truncate_text
from thinkcheck.findings import Report
from thinkcheck.findings.records import Exchange
from thinkcheck.replies.scenarios import PLAIN, Scenario
from thinkcheck.strategies.checks.proxy import correlation
from thinkcheck.strategies.checks.proxy.upstream import Response, UpstreamRequest, UpstreamServer
from thinkcheck.strategies.checks.results import Inconclusive
from thinkcheck.strategies.conversation import strip_signatures
from thinkcheck.wire.codec import JSON, encode_json

PROBE_TEXT = "Hello"
PROBE_REQUEST: JSON = {"model": "", "max_tokens": 16, "messages": [{"role": "user", "content": PROBE_TEXT}]}
_REQUEST_TIMEOUT = 30
_POLL_INTERVAL = 0.1
# The statuses of a proxy that is still starting. 0 denotes no response.
_NOT_READY_STATUSES = (0, 502, 503)
# If the proxy returns one of these without forwarding, it is misconfigured, and the request is not at fault.
_MISCONFIGURED_STATUSES = (200, 401, 403, 429)
_SPLIT_STREAM_SCENARIO = Scenario(name="", shapes=(PLAIN,), stream="cut-characters")


class RetryExample(Exception):
    """The forwarded request was classified as auxiliary, and therefore did not get the scripted reply."""


@dataclass
class RoundTrip:
    sent_data: bytes
    response: Response
    # The values of the user's headers, which may be credentials.
    secrets: Collection[str] = field(repr=False)
    # The forwarded request, preceded by any rejected attempts.
    upstream_requests: list[UpstreamRequest]
    auxiliary_requests: list[UpstreamRequest]

    @property
    def summary(self) -> str:
        """The response as text, with credentials redacted."""
        status, text = self.response.status, self.response.body.decode(errors="replace")
        return escape_text(truncate_text(self.redact_secrets(f"{status or 'no response'} {text}"), 400))

    def redact_secrets(self, text: str) -> str:
        for value in self.secrets:
            if len(secret := value.removeprefix("Bearer ")) > 3:
                text = text.replace(secret, "[hidden]")
        return text


def parse_proxy_url(url: str) -> tuple[str, str, str]:
    """Return the scheme, the host with its port, and the base path."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            path = parts.path.rstrip("/")
            return parts.scheme, parts.netloc, re.sub(r"(/v1)?(/messages|/chat/completions|/responses)?$", "", path)
    raise ValueError("The proxy's URL must look like http://127.0.0.1:4000, with no user name or password.")


class ProxyConnection:
    """Posts to `path` of the proxy at `url`, with `headers` and with `model`, the proxy's name for the model."""

    def __init__(self, url: str, path: str, mock: UpstreamServer, model: str, headers: Mapping[str, str]) -> None:
        self.mock, self._model = mock, model
        self._headers = {name.lower(): value for name, value in headers.items()}
        self.request_count = 0
        self._is_ready = False
        #: The model in the forwarded requests, known after `wait_until_ready`.
        self.upstream_model = model
        self._correlator = correlation.RequestCorrelator()
        self._forwarded_exchanges: set[Exchange] = set()
        scheme, self._host, base_path = parse_proxy_url(url)
        self._path = base_path + path
        self._connection_class = http.client.HTTPSConnection if scheme == "https" else http.client.HTTPConnection

    def reset_mock(self, splits_characters: bool) -> None:
        """Start a case. If `splits_characters`, the chunks of the mock's streams end inside UTF-8 characters."""
        self.mock.scenario = _SPLIT_STREAM_SCENARIO if splits_characters else None
        self.mock.reset()
        self._forwarded_exchanges.clear()

    def build_report(self) -> Report:
        """Return the report on the requests since `reset_mock`, excluding auxiliary ones."""
        return self.mock.workspace.build_report(self._forwarded_exchanges)

    def send_request(
        self, headers: Mapping[str, str], body: JSON, reply: list[JSON] | None = None, equivalent: JSON | None = None
    ) -> RoundTrip:
        """Send `body`. The mock answers the forwarded request, but no auxiliary one, with the content `reply`.

        If `body` has another format, `equivalent` is the Messages request that a gateway should translate it to.
        """
        correlator, required_fields = self._correlator, self._correlator.required_fields
        workspace = self.mock.workspace
        previous_count = workspace.journal.request_count
        self.request_count += 1
        all_headers = {**headers, **self._headers}
        if "anthropic-beta" in headers and "anthropic-beta" in self._headers:
            all_headers["anthropic-beta"] = f"{headers['anthropic-beta']},{self._headers['anthropic-beta']}"
        betas = correlation.parse_betas(all_headers.items())
        fingerprint = correlation.fingerprint_body((equivalent or body) | {"model": self.upstream_model}, betas)
        content = None if reply is None else strip_signatures(reply)
        self.mock.get_content = lambda request: content if correlator.is_match(fingerprint, request) else None
        data = encode_json(body | {"model": self._model})
        response = self._post_data(all_headers, data)
        with workspace.lock:
            self.mock.get_content = None
            received = self.mock.get_last_requests(workspace.journal.request_count - previous_count)
        forwarded = correlator.find_forwarded_requests(fingerprint, received, response)
        if reply is not None and correlator.required_fields != required_fields:
            raise RetryExample
        self._forwarded_exchanges.update(upstream.record.exchange for upstream in forwarded)
        auxiliary = [upstream for upstream in received if upstream.record.exchange not in self._forwarded_exchanges]
        trip = RoundTrip(data, response, self._headers.values(), forwarded, auxiliary)
        if not forwarded and response.status in _MISCONFIGURED_STATUSES:
            raise Inconclusive(self._format_routing_error(trip))
        return trip

    def _post_data(self, headers: Mapping[str, str], data: bytes) -> Response:
        """Return the response, or one with the status 0 and the error as its body."""
        with closing(self._connection_class(self._host, timeout=_REQUEST_TIMEOUT)) as connection:
            try:
                connection.request("POST", self._path, data, headers)
                response = connection.getresponse()
                return Response(response.status, response.read())
            except (OSError, http.client.HTTPException) as error:
                # Otherwise every later case would fail, and be blamed for it.
                if self._is_ready and isinstance(error, ConnectionRefusedError):
                    raise Inconclusive(f"The proxy at {self._host} stopped accepting connections.") from None
                return Response(0, f"({error!r})".encode())

    def wait_until_ready(self, headers: Mapping[str, str], body: JSON, timeout: float) -> RoundTrip:
        """Send `body`, which is equivalent to `PROBE_REQUEST`, until the proxy forwards it, or raise `Inconclusive`."""
        deadline = time.monotonic() + timeout
        self._correlator.required_fields -= {"model"}
        while not (trip := self.send_request(headers, body, equivalent=PROBE_REQUEST)).upstream_requests:
            if trip.response.status not in _NOT_READY_STATUSES or time.monotonic() > deadline:
                raise Inconclusive(self._format_routing_error(trip))
            time.sleep(_POLL_INTERVAL)
        self._is_ready = True
        if request := trip.upstream_requests[-1].request:
            self.upstream_model = request.body.model
            self._correlator.required_fields |= {"model"}
        return trip

    def _format_routing_error(self, trip: RoundTrip) -> str:
        if not trip.response.status:
            return f"The proxy at {self._host} sent {trip.summary}. Is it running?"
        if trip.auxiliary_requests:
            description = correlation.describe_request(trip.auxiliary_requests[0])
            advice = f"The mock received only an auxiliary request: {description}. Disable that request for this check."
            return f"The proxy did not forward the conversation. It answered {trip.summary}\n{advice}"
        unrouted = [f"At the mock, {note.message}" for note in self.mock.report().notes if not note.request]
        advice = "Check the proxy's key and model name" if trip.response.status != 200 else "Disable its cache"
        problem = f"The proxy is not forwarding to the mock. It answered {trip.summary}"
        return "\n".join([problem, *unrouted[:1], f"{advice}, and set its upstream to {self.mock.url}."])
