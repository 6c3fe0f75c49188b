"""The invariants of a proxy that the ledger cannot check, because they compare both of its sides."""

from collections.abc import Iterator, Sequence

from thinkcheck.binding.diff import align_blocks, get_content_blocks
from thinkcheck.common.text import format_value
from thinkcheck.findings import Finding, causes
from thinkcheck.findings.diagnosis.prefix import classify_changes, describe_system_and_tools_changes
from thinkcheck.findings.records import Evidence
from thinkcheck.strategies.checks.proxy.connection import RoundTrip
from thinkcheck.strategies.checks.proxy.correlation import parse_betas
from thinkcheck.strategies.checks.proxy.upstream import UpstreamRequest, parse_json_object
from thinkcheck.strategies.conversation import Conversation, get_blocks
from thinkcheck.strategies.mutation.strategy import Mutation
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.request import Request

# The fields without which a conversation is invalid or has another prefix. A proxy may drop others, such as `metadata`.
_REQUIRED_FIELDS = ("thread", "context_management", "mcp_servers")
_REQUIRED_ITEM_FIELDS = (("messages", "clear_at"), ("messages", "output_config"), ("tools", "defer_loading"))


def describe_proxy_rejection(body: JSON, betas: Sequence[str], trip: RoundTrip) -> Evidence:
    """Attribute the rejection of a request that was not forwarded to the field or beta that the response names."""
    summary = f"the proxy rejected a valid request without forwarding it: {trip.summary}"
    if "block_binding" in body.get("thinking", {}) and ("binding" in trip.summary or "drop_block" in trip.summary):
        return Evidence(causes.SETTING_WITHHELD, "thinking.block_binding", summary)
    if any(beta in trip.summary for beta in betas):
        return Evidence(causes.BETA_WITHHELD, "anthropic-beta", summary)
    return Evidence(causes.FIELD_WITHHELD, "", summary)


def find_request_violations(body: JSON, betas: Sequence[str], trip: RoundTrip) -> Iterator[Evidence]:
    """Compare the `body` and `betas` that the client sent with the request that reached the mock."""
    upstream = trip.upstream_requests[0]
    # Fields come before betas, because a proxy that drops a field often drops its beta too.
    if request := upstream.request:
        behavior = body.get("thinking", {}).get("block_binding", {}).get("prefix_mismatch_behavior")
        if behavior != request.thinking.behavior:
            sent, received = format_value(behavior), format_value(request.thinking.behavior)
            summary = f"`prefix_mismatch_behavior` was {sent}, and arrived as {received}"
            yield Evidence(causes.SETTING_WITHHELD, "thinking.block_binding", summary)
        yield from find_hoisted_messages(body, request)
    data = upstream.bodies.body
    for path in _find_missing_fields(body, parse_json_object(data)) if data != trip.sent_data else ():
        yield Evidence(causes.FIELD_WITHHELD, path, f"{path if '.' in path else f'`{path}`'} did not reach the API")
    received_betas = request.headers.betas if request else parse_betas(upstream.bodies.headers)
    for beta in betas:
        if beta not in received_betas:
            yield Evidence(causes.BETA_WITHHELD, "anthropic-beta", f"the beta `{beta}` did not reach the API")


def _find_missing_fields(sent: JSON, received: JSON) -> Iterator[str]:
    """Yield the path of each field in `_REQUIRED_FIELDS` or `_REQUIRED_ITEM_FIELDS` that only `sent` has."""
    # Bedrock's Converse API has other names for some fields, and nests the rest.
    if "inferenceConfig" in received:
        received = received.get("additionalModelRequestFields") or {}
    yield from (name for name in _REQUIRED_FIELDS if sent.get(name) and not received.get(name))
    if received.get("context_management") and _list_edit_types(sent) - _list_edit_types(received):
        yield "context_management.edits"
    for key, name in _REQUIRED_ITEM_FIELDS:
        paths = [f"{key}.{index}.{name}" for index, item in enumerate(sent.get(key, ())) if item.get(name)]
        items = received.get(key)
        # If items were removed, that is the defect.
        if paths and isinstance(items, list) and len(items) >= len(sent[key]):
            yield from paths[sum(isinstance(item, dict) and bool(item.get(name)) for item in items) :]


def _list_edit_types(body: JSON) -> set[str]:
    match body:
        case {"context_management": {"edits": list(edits)}}:
            return {str(edit.get("type")) for edit in edits if isinstance(edit, dict)}
    return set()


def find_hoisted_messages(body: JSON, request: Request) -> Iterator[Evidence]:
    """Yield evidence for each system message of `body` that is part of `system` in the forwarded `request`."""
    sent = {f"messages.{index}": item for index, item in enumerate(body["messages"]) if item["role"] == "system"}
    if not sent or sum(item.role == "system" for item in request.messages[request.thread_message_count :]) >= len(sent):
        return
    sent_prompt = "\n".join(block["text"] for block in get_blocks(body.get("system", [])))
    received_prompt = "\n".join(block["text"] for block in request.system.blocks)
    for path, message in sent.items():
        texts = [block["text"].strip() for block in get_blocks(message["content"]) if block["type"] == "text"]
        if any(received_prompt.count(text) > sent_prompt.count(text) for text in texts):
            yield Evidence(causes.SYSTEM_MESSAGE_HOISTED, path, f"the system message {path} was moved to `system`")


def find_response_violations(trip: RoundTrip, is_streamed: bool) -> Iterator[Evidence]:
    """Compare the mock's response to the first attempt with the response that the client received."""
    first_attempt = trip.upstream_requests[0]
    if first_attempt.response.status == 400 and trip.response.status != 400:
        summary = f"the API answered 400, and the caller got {_describe_response(trip)}{_describe_retry(trip)}"
        yield Evidence(causes.ERROR_HIDDEN, "", summary)
    elif issued := first_attempt.parse_reply():
        received = trip.response.parse_message(is_streamed)
        if received is None or not is_block_list(received.get("content")):
            yield Evidence(causes.RESPONSE_BROKEN, "", f"the API answered 200, and the caller got {trip.summary}")
        elif "input_transformations" in issued:
            yield from _compare_transformations(issued["input_transformations"], received)


def find_mutation_violations(mutation: Mutation, trip: RoundTrip, is_streamed: bool) -> Iterator[Evidence]:
    """Compare the response to a mutated request with the response that it gets without the proxy."""
    expected, prefix = mutation.expected, f"without the proxy, a request with {mutation.name} gets"
    if expected.status == 400:
        text = trip.response.body.decode(errors="replace").replace("\\u0060", "`")
        if trip.response.status != 400 or not any(error in text for error in expected.errors):
            summary = f"{prefix} a 400 with {format_value(expected.errors[0])}; through it, {_describe_response(trip)}"
            yield Evidence(causes.ERROR_HIDDEN, "", summary)
    elif (received := trip.response.parse_message(is_streamed)) is None:
        yield Evidence(causes.RESPONSE_BROKEN, "", f"{prefix} 200; through it, {trip.summary}")
    elif (entries := expected.input_transformations) is not None and (
        _clear_paths(received.get("input_transformations")) != _clear_paths(entries)
    ):
        yield from _compare_transformations(entries, received)


def find_rewrites(conversation: Conversation, upstream: UpstreamRequest) -> list[Evidence]:
    """Return the differences of `upstream` from `conversation`, including those that the proxy makes every time."""
    sent, received = conversation.build_snapshot(), upstream.record.snapshot
    if sent is None or received is None:
        return []
    changes = describe_system_and_tools_changes(sent, received)
    if sent.content_digests != received.content_digests and (blocks := get_content_blocks(received)):
        changes += [item for _, item in classify_changes(align_blocks(get_content_blocks(sent), blocks, blocks[-1]))]
    return [evidence._replace(labels=("sent", "arrived")) for evidence in changes]


def get_withheld_field(finding: Finding) -> str:
    """Return the name of the field that `finding` reports as not forwarded, or else an empty string."""
    return finding.path.rpartition(".")[2] if finding.cause == causes.FIELD_WITHHELD.name else ""


def is_block_list(content: object) -> bool:
    return isinstance(content, list) and all(isinstance(block, dict) and "type" in block for block in content)


def _describe_response(trip: RoundTrip) -> str:
    return "200" if trip.response.status == 200 else trip.summary


def _describe_retry(trip: RoundTrip) -> str:
    first, last = trip.upstream_requests[0].record.snapshot, trip.upstream_requests[-1].record.snapshot
    if first and last and last.state.thinking_count < first.state.thinking_count:
        return ", after a retry without the thinking"
    return ", after a retry" if len(trip.upstream_requests) > 1 else ""


def _compare_transformations(expected: list[JSON], received: JSON) -> Iterator[Evidence]:
    key = "input_transformations"
    if received.get(key) != expected:
        values = {key: expected}, {key: received[key]} if key in received else {}
        summary = f"`{key}` did not reach the caller unmodified"
        yield Evidence(causes.TRANSFORMATIONS_WITHHELD, key, summary, values, labels=("API", "caller"))


def _clear_paths(entries: object) -> object:
    """Return `entries` with empty paths, because an equivalent rewrite such as dropping blank text shifts them."""
    if not isinstance(entries, list):
        return entries
    return [entry | {"path": ""} if isinstance(entry, dict) and "path" in entry else entry for entry in entries]
