"""A correct client of the Messages API, which runs one case through a proxy."""

from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from thinkcheck.findings import Finding, causes
from thinkcheck.findings.records import Evidence
from thinkcheck.strategies.checks.proxy import invariants
from thinkcheck.strategies.checks.proxy.case import ProxyCase
from thinkcheck.strategies.checks.proxy.connection import ProxyConnection, RoundTrip
from thinkcheck.strategies.checks.results import ExampleResult, check_thinking_preserved, create_findings, drop_allowed
from thinkcheck.strategies.conversation import build_headers, get_signature, list_thinking, set_mismatch_behavior
from thinkcheck.strategies.mutation.strategy import Mutation
from thinkcheck.wire.betas import BINDING_CONTROLS, THREADS
from thinkcheck.wire.codec import JSON, decode_json, encode_json

PATH = "/v1/messages"
# After one of these, the API received another request than the client sent, which explains any further finding.
_EXPLAINING_CAUSES = (causes.FIELD_WITHHELD.name, causes.BETA_WITHHELD.name, causes.SYSTEM_MESSAGE_HOISTED.name)


class MessagesClient:
    def __init__(self, connection: ProxyConnection, case: ProxyCase, allowed_fields: Collection[str]) -> None:
        self._allowed_fields = allowed_fields
        self._connection, self._case, self._allow = connection, case, tuple(connection.mock.allow)
        self._violations: list[Finding] = []
        # The conversation with the replies that the mock issued, and with those that the client received.
        self._issued_messages: list[JSON] = []
        self._history: list[JSON] = []
        self._thread: JSON = {"type": "create"}
        self._thread_message_count = 0
        self._has_lost_thread = False

    def run_case(self) -> ExampleResult:
        case, connection, allow = self._case, self._connection, self._allow
        # The mock discards threads while a scenario is set.
        connection.reset_mock(splits_characters=case.stream and not case.thread)
        last_trip = self._send_turns()
        if findings := self._select_violation():
            return ExampleResult(findings)
        if self._has_lost_thread:
            # This violation is allowed. The API received incomplete requests, which would cause any other finding.
            return ExampleResult(skip_reason="The proxy does not forward threads.")
        report = connection.build_report()
        if last_trip is None:
            result = check_thinking_preserved(report, allow)
            reason = report.reason or "No conversation was completed through the proxy."
            return ExampleResult(self._select_findings(result.findings), result.notes, skip_reason=reason)
        last_request = last_trip.upstream_requests[-1]
        result = check_thinking_preserved(report, allow, self._issued_messages, last_request.bodies.body)
        rewrites = self._find_rewrites(last_trip)
        findings = self._select_findings(result.findings or drop_allowed([] if report.allowed else rewrites, allow))
        if not findings and isinstance(case.subject, Mutation):
            # If the proxy makes allowed changes to valid requests, `Mutation.expected` does not apply.
            self._send_mutation(case.subject, is_predictable=not (rewrites or report.allowed))
        return result._replace(findings=findings or self._select_violation())

    def _find_rewrites(self, last_trip: RoundTrip) -> list[Finding]:
        forwarded = last_trip.upstream_requests[-1]
        if forwarded.bodies.body == last_trip.sent_data and encode_json(self._history) == encode_json(
            self._issued_messages
        ):
            return []
        consequence = "A conversation that starts or continues without the proxy gets a 400 for this."
        return create_findings("altered", invariants.find_rewrites(self._case.conversation, forwarded), consequence)

    def _send_turns(self) -> RoundTrip | None:
        """Return the round trip of the complete history, or None unless each request was forwarded and answered."""
        received_ids: dict[str, str] = {}
        for message in self._case.conversation.messages:
            if message["role"] != "assistant":
                # Tool results refer to the call ids that the client received.
                for block in message["content"] if isinstance(message["content"], list) else ():
                    if block.get("tool_use_id") in received_ids:
                        block["tool_use_id"] = received_ids[block["tool_use_id"]]
                self._issued_messages.append(message)
                self._history.append(message)
                continue
            trip = self._send_history(self._case.thread, message["content"])
            received = trip.response.parse_message(self._case.stream)
            issued = trip.upstream_requests[-1].parse_reply() if trip.upstream_requests else None
            if self._has_lost_thread or not (issued and received and invariants.is_block_list(received.get("content"))):
                return None
            received_ids = dict(zip(_list_call_ids(message), _list_call_ids(received), strict=False))
            self._issued_messages.append({"role": "assistant", "content": issued["content"]})
            self._history.append({"role": "assistant", "content": received["content"]})
            self._thread = {"type": "continue", "previous_message_id": str(received.get("id"))}
            self._thread_message_count = len(self._history)
        if self._case.thread:
            self._send_history(uses_thread=True)
        trip = self._send_history(uses_thread=False)
        return trip if trip.upstream_requests else None

    def _send_history(self, uses_thread: bool, reply: list[JSON] | None = None) -> RoundTrip:
        body: JSON = self._case.conversation.request | {"messages": self._history}
        betas = list(self._case.conversation.betas)
        if self._case.behavior:
            set_mismatch_behavior(body, self._case.behavior)
            betas.append(BINDING_CONTROLS)
        if uses_thread:
            for key in ("system", "tools") if self._thread_message_count else ():
                body.pop(key, None)
            body |= {"thread": self._thread, "messages": self._history[self._thread_message_count :]}
            betas.append(THREADS)
        trip = self._send_request(body, betas, reply)
        if not trip.upstream_requests:
            self._add_violations([invariants.describe_proxy_rejection(body, betas, trip)])
        elif uses_thread and trip.upstream_requests[0].response.status == 404:
            if self._thread_message_count and "async_tools" in self._case.get_optional_features():
                # The API may refuse to continue a thread with a running or late result (Y20).
                self._thread, self._thread_message_count = {"type": "create"}, 0
                return self._send_history(uses_thread, reply)
            summary = "the thread could not be continued, because the proxy changed the message's `id` or the API key"
            self._add_violations([Evidence(causes.FIELD_WITHHELD, "thread", summary)])
        if uses_thread and any(finding.path == "thread" for finding in self._violations):
            self._has_lost_thread = True
        return trip

    def _send_request(self, body: JSON, betas: Sequence[str], reply: list[JSON] | None = None) -> RoundTrip:
        body = body | {"stream": True} if self._case.stream else body
        trip = self._connection.send_request(build_headers(betas), body, reply)
        if trip.upstream_requests:
            self._add_violations(invariants.find_request_violations(body, betas, trip))
            self._add_violations(invariants.find_response_violations(trip, bool(body.get("stream"))))
        return trip

    def _send_mutation(self, mutation: Mutation, is_predictable: bool) -> None:
        """Send the mutated request with this run's signatures. If `is_predictable`, compare with `expected`."""
        data = encode_json(mutation.request)
        for original, issued in zip(mutation.conversation.thinking, list_thinking(self._issued_messages), strict=False):
            data = data.replace(get_signature(original).encode(), get_signature(issued).encode())
        trip = self._send_request(decode_json(data, as_written=True), mutation.betas)
        # A violation, such as a withheld beta that only this request needs, explains any unexpected response.
        if is_predictable and not self._violations:
            violations = list(invariants.find_mutation_violations(mutation, trip, self._case.stream))
            self._add_violations(violations if violations and _is_prediction_correct(mutation) else [])

    def _add_violations(self, evidence: Iterable[Evidence]) -> None:
        self._violations += create_findings("withheld", evidence, "The caller can neither detect nor fix this.")

    def _select_violation(self) -> list[Finding]:
        """Return the first violation that is not allowed, if any."""
        violations = drop_allowed(self._violations, self._allow)
        return [item for item in violations if invariants.get_withheld_field(item) not in self._allowed_fields][:1]

    def _select_findings(self, findings: Sequence[Finding]) -> list[Finding]:
        """Return the first of `findings`, unless an allowed violation explains it."""
        violated_causes = {violation.cause for violation in self._violations}
        if causes.ERROR_HIDDEN.name in violated_causes:
            # The retry of a rejected request omits its thinking.
            findings = [finding for finding in findings if finding.kind != "lost"]
        if not findings or not violated_causes.isdisjoint(_EXPLAINING_CAUSES):
            return []
        if _summarize_replies(self._issued_messages) == _summarize_replies(self._history):
            return [findings[0]]
        line = "The proxy modified the reply before the caller received it."
        return [replace(findings[0], message=f"{findings[0].message}\n{line}")]


def _summarize_replies(messages: list[JSON]) -> list[object]:
    keys = ("type", "thinking", "signature", "data", "text", "id", "input")
    replies = [message["content"] for message in messages if message["role"] == "assistant"]
    return [[[block.get(key) for key in keys] for block in content] for content in replies]


def _list_call_ids(message: JSON) -> list[str]:
    return [str(block.get("id")) for block in message["content"] if block["type"] == "tool_use"]


def _is_prediction_correct(mutation: Mutation) -> bool:
    """Return True if `mutation` gets its expected response without a proxy. Otherwise no proxy is at fault."""
    expected, actual = mutation.expected, mutation.judge()
    has_expected_error = actual.status == 200 or any(phrase in (actual.error or "") for phrase in expected.errors)
    return actual.status == expected.status and has_expected_error
