"""A correct client of an OpenAI format, which runs one case through a translating gateway.

The client is unaware of thinking, and resends every item of each reply unmodified.
"""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from thinkcheck.common.text import format_value, truncate_text
from thinkcheck.findings import Finding, causes
from thinkcheck.findings.records import Evidence
from thinkcheck.mockserver.environment import DUMMY_KEY
from thinkcheck.strategies.checks.proxy import invariants
from thinkcheck.strategies.checks.proxy.case import ProxyCase
from thinkcheck.strategies.checks.proxy.connection import ProxyConnection, RoundTrip
from thinkcheck.strategies.checks.proxy.openai_formats import InvalidReplyError, OpenAIFormat
from thinkcheck.strategies.checks.results import ExampleResult, check_thinking_preserved, create_findings, drop_allowed
from thinkcheck.strategies.conversation import get_blocks, is_thinking
from thinkcheck.strategies.features import BLOCK_FEATURES
from thinkcheck.wire.codec import JSON

HEADERS = {"content-type": "application/json", "authorization": f"Bearer {DUMMY_KEY}"}
#: The features that neither format can express.
UNSUPPORTED_FEATURES = (*BLOCK_FEATURES, "clear_at", "turn_effort", "tool_changes", "threads")
_FINAL_REPLY: JSON = {"role": "assistant", "content": get_blocks("The end.")}
STREAM_IGNORED_NOTE = Finding(
    kind="note",
    cause=causes.NOT_JUDGED.name,
    request=0,
    path="stream",
    message="The gateway answered a streamed request with one JSON body, so streaming was not checked.",
    fix="",
)


class OpenAIClient:
    """Unless `requires_stream`, a gateway may ignore `stream`, which loses no thinking."""

    def __init__(
        self, connection: ProxyConnection, api_format: OpenAIFormat, case: ProxyCase, requires_stream: bool
    ) -> None:
        self._connection, self._format, self._case = connection, api_format, case
        self._requires_stream, self._allow = requires_stream, tuple(connection.mock.allow)
        # The history in the gateway's format, and the equivalent messages with the replies that the mock issued.
        self._items: list[JSON] = []
        self._messages: list[JSON] = []
        self._call_ids: list[str] = []
        # The items that the client received for the first reply with thinking.
        self._thinking_items: list[JSON] = []
        self._violations: list[Evidence] = []
        self._was_retried = False
        self._notes: list[Finding] = []

    def run_case(self) -> ExampleResult:
        """Send the conversation turn by turn, and check that the last forwarded request has all issued thinking."""
        self._connection.reset_mock(splits_characters=self._case.stream)
        request = self._case.conversation.request
        if "system" in request:
            request["system"] = _extract_text(request["system"])
        request["tools"] = [tool for tool in request.get("tools", ()) if "input_schema" in tool]
        for message in [*request["messages"], _FINAL_REPLY]:
            if message["role"] != "assistant":
                self._append_message(message)
                continue
            trip = self._send_history(request, message["content"])
            try:
                self._append_reply(trip)
            except InvalidReplyError as error:
                return self._build_incomplete_result(trip, error)
        report, last_body = self._connection.build_report(), trip.upstream_requests[-1].bodies.body
        result = check_thinking_preserved(report, self._allow, self._messages[:-1], last_body)
        return result._replace(findings=self._select_findings(result.findings), notes=[*result.notes, *self._notes])

    def _append_message(self, message: JSON) -> None:
        """Append the text of a user or system message, with a result for each call that the client received."""
        blocks = get_blocks(message["content"])
        results = [_extract_text(block.get("content") or []) for block in blocks if block["type"] == "tool_result"]
        pairs = list(zip(self._call_ids, results, strict=False))
        self._items += [self._format.build_tool_result(call_id, text) for call_id, text in pairs]
        content = [{"type": "tool_result", "content": text} for _, text in pairs]
        if len(blocks) > len(results) or not pairs:
            self._items.append(self._format.build_message(message["role"], _extract_text(blocks)))
            content += get_blocks(_extract_text(blocks))
        self._messages.append({"role": message["role"], "content": content})

    def _send_history(self, request: JSON, reply: list[JSON]) -> RoundTrip:
        stream_field = {"stream": True} if self._case.stream else {}
        body = self._format.build_body(request, self._items) | stream_field
        equivalent = request | {"messages": self._messages} | stream_field
        trip = self._connection.send_request(HEADERS, body, reply, equivalent)
        self._was_retried |= len(trip.upstream_requests) > 1
        if trip.upstream_requests and (forwarded := trip.upstream_requests[0].request):
            self._violations += invariants.find_hoisted_messages(equivalent, forwarded)
        return trip

    def _append_reply(self, trip: RoundTrip) -> None:
        issued = trip.upstream_requests[-1].parse_reply() if trip.upstream_requests else None
        if issued is None or trip.response.status != 200:
            raise InvalidReplyError
        is_streamed = self._case.stream
        if is_streamed and not self._requires_stream and trip.response.document:
            is_streamed, self._notes = False, [STREAM_IGNORED_NOTE]
        items = self._format.parse_reply(trip.response.body, is_streamed)
        self._items += items
        self._messages.append({"role": "assistant", "content": issued["content"]})
        self._call_ids = self._format.list_call_ids(items)
        if not self._thinking_items and any(map(is_thinking, issued["content"])):
            self._thinking_items = items

    def _build_incomplete_result(self, trip: RoundTrip, error: InvalidReplyError) -> ExampleResult:
        report = self._connection.build_report()
        findings = check_thinking_preserved(report, self._allow).findings
        was_rejected = any(upstream.response.status != 200 for upstream in trip.upstream_requests)
        if not findings and not (was_rejected and report.allowed):
            summary = trip.redact_secrets(str(error)) or f"a valid request got {trip.summary}"
            evidence = Evidence(causes.RESPONSE_BROKEN, "stream" if str(error) and self._case.stream else "", summary)
            findings = create_findings("withheld", [evidence], "The conversation cannot continue.")
        reason = "No conversation was completed through the gateway."
        return ExampleResult(self._select_findings(drop_allowed(findings, self._allow)), skip_reason=reason)

    def _select_findings(self, findings: Sequence[Finding]) -> list[Finding]:
        """Return the first violation, which would explain `findings`. Otherwise return the first of those."""
        if self._violations:
            consequence = "That changes the prefix of all earlier thinking, and the API answers 400."
            return drop_allowed(create_findings("withheld", self._violations[:1], consequence), self._allow)
        if self._was_retried:
            # The retry of a rejected request omits its thinking.
            findings = [finding for finding in findings if finding.kind != "lost"]
        if not (findings and self._thinking_items) or findings[0].kind == "withheld":
            return list(findings[:1])
        line = f"The caller received and resent {format_value(_truncate_strings(self._thinking_items), 500)}"
        return [replace(findings[0], message=f"{findings[0].message}\n{line}")]


def _extract_text(content: str | list[JSON]) -> str:
    return "\n".join(block["text"] for block in get_blocks(content) if block["type"] == "text") or "Nothing."


def _truncate_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _truncate_strings(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_truncate_strings, value))
    return truncate_text(value, 20) if isinstance(value, str) else value
