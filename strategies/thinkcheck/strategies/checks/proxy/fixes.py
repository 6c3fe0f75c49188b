"""The fix for each cause, for the author of a gateway. The fixes in `causes` address the author of an application."""

from msgspec.structs import replace

from thinkcheck.findings import Finding, causes
from thinkcheck.strategies.checks.proxy.case import ApiFormat
from thinkcheck.strategies.checks.proxy.invariants import get_withheld_field

_RECIPE = "docs/cookbook.md#pass-on-other-peoples-requests"
_FORWARD_UNMODIFIED = "forward each request and response unmodified, including blocks and fields of unknown types."
_SAME_TRANSLATION = "translate each message in the same way in every request, whatever follows it."
# Where each format can carry content for which it has no field.
_CARRIERS = {
    "openai": "a custom field of the assistant message",
    "responses": "the `encrypted_content` of a reasoning item",
}
_STREAM_FIXES = {
    "openai": "stream chunks that OpenAI's SDK can merge: number the entries of each list with `index`, from 0.",
    "responses": "end each stream with a `response.completed` event that has the complete `output`.",
}

_THINKING_CAUSES = (
    *(causes.THINKING_DROPPED, causes.EMPTY_THINKING_DROPPED, causes.REDACTED_DROPPED, causes.THINKING_GAP),
    *(causes.THINKING_DEMOTED, causes.THINKING_RESTORED, causes.STRIPPED_ON_SWITCH, causes.THINKING_KEY_MISSING),
    *(causes.SIGNATURE_MISSING, causes.SIGNATURE_ALTERED, causes.SIGNATURE_UNKNOWN),
)
_BOUNDARY_CAUSES = (causes.THINKING_MERGED, causes.THINKING_SPLIT, causes.THINKING_DUPLICATED)
_ORDER_CAUSES = (causes.BLOCKS_REGROUPED, causes.TEXT_REGROUPED, causes.BLOCK_DROPPED)
_HISTORY_CAUSES = (
    *(causes.HISTORY_TRUNCATED, causes.HISTORY_SUMMARIZED, causes.HISTORY_FLATTENED, causes.HISTORY_EDITED),
    *(causes.MESSAGES_REMOVED, causes.MESSAGES_REORDERED, causes.REPLY_DROPPED, causes.REPEATED_EDIT),
)
_COMMON_FIXES = {
    **dict.fromkeys(_HISTORY_CAUSES, "forward the whole history in its order, and leave truncation to the caller."),
    **dict.fromkeys(
        (causes.MESSAGE_EDITED, causes.TOOL_RESULT_REWRITTEN, causes.MEDIA_REWRITTEN, causes.SYSTEM_MESSAGE_CHANGED),
        "forward the caller's content unmodified. A filter must change a message in the same way in every request.",
    ),
    **dict.fromkeys(
        (causes.REMINDER_REMOVED, causes.CONTENT_INSERTED),
        "add nothing to the caller's messages; the caller cannot resend what it never saw.",
    ),
    causes.SYSTEM_CHANGED: "forward the caller's system prompt. Text that the gateway adds to it must never change.",
    causes.SYSTEM_MESSAGE_HOISTED: (
        'put only leading system messages in `system`, and forward each later one at its index, as `role: "system"`.'
    ),
    causes.TOOLS_CHANGED: "forward the caller's tools unmodified. A tool that the gateway adds must never change.",
    causes.THINKING_TEXT_EDITED: "exempt thinking blocks from the gateway's filters and text normalization.",
    causes.THINKING_FIELD_ADDED: "remove the fields that the gateway added to a thinking block before forwarding it.",
    causes.TEXT_EDITED: "return and forward the model's text unmodified, including its whitespace.",
    causes.BLOCK_INSERTED: "add no block to a reply, not even a placeholder for blank or missing text.",
    causes.ENCODING_DAMAGED: "decode the API's stream incrementally as UTF-8; a chunk can end inside a character.",
    causes.TOOL_ID_REWRITTEN: "forward each call with the id that the model issued, or map it back to that id.",
    causes.TOOL_INPUT_REWRITTEN: "preserve a call's input exactly, including nulls, empty values and large integers.",
    causes.TURN_SPLIT: "forward each reply as one assistant message, and all its tool results in the next message.",
    causes.TURNS_MERGED: "forward each reply as its own assistant message, with every message between them.",
    causes.TOOL_PAIR_BROKEN: "forward every call with its id, and all its results first in the next user message.",
    causes.BETA_MISSING: "forward the caller's `anthropic-beta` header, and add the beta of each field that you add.",
}
_MESSAGES_FIXES = {
    **dict.fromkeys(
        _THINKING_CAUSES,
        "return and forward every `thinking` and `redacted_thinking` block unmodified, whatever its text or signature.",
    ),
    **dict.fromkeys(_BOUNDARY_CAUSES, "return and forward each thinking block once, with its own index and signature."),
    **dict.fromkeys(
        _ORDER_CAUSES, "return and forward every block at its index, as plain JSON if its type is unknown."
    ),
    causes.FIELD_WITHHELD: _FORWARD_UNMODIFIED,
}
_TRANSLATION_FIXES = {
    **dict.fromkeys(
        _THINKING_CAUSES,
        "return every thinking block, even an empty or redacted one, with its signature in {carrier}, "
        "and restore it from there in later requests.",
    ),
    **dict.fromkeys(_BOUNDARY_CAUSES, "return each thinking block once, with its own signature, in {carrier}."),
    **dict.fromkeys(
        _ORDER_CAUSES,
        "return the order and boundaries of a reply's blocks in {carrier}, and restore them in later requests.",
    ),
    **dict.fromkeys(
        (causes.INVALID_REQUEST, causes.FIELD_UNKNOWN),
        "translate the request into one that the API accepts. The caller's request was valid.",
    ),
}
# These causes are specific to gateways, and so are their fixes.
_GATEWAY_CAUSES = (
    *(causes.BETA_WITHHELD, causes.SETTING_WITHHELD, causes.TRANSFORMATIONS_WITHHELD),
    *(causes.ERROR_HIDDEN, causes.RESPONSE_BROKEN),
)


def address_to_gateway(finding: Finding, api_format: ApiFormat, is_streamed: bool) -> Finding:
    """Return `finding` with the fix for a gateway that exposes `api_format`."""
    return replace(finding, fix=_select_fix(finding, api_format), recipe=_RECIPE, streamed=is_streamed)


def _select_fix(finding: Finding, api_format: ApiFormat) -> str:
    cause = causes.CAUSES[finding.cause]
    if name := get_withheld_field(finding):
        return f"forward `{name}`, like every other field, as the caller sent it."
    if cause is causes.RESPONSE_BROKEN and finding.path == "stream":
        return _STREAM_FIXES[api_format]
    if cause in _GATEWAY_CAUSES:
        return cause.fix
    if api_format == "anthropic":
        return (_COMMON_FIXES | _MESSAGES_FIXES).get(cause, _FORWARD_UNMODIFIED)
    return (_COMMON_FIXES | _TRANSLATION_FIXES).get(cause, _SAME_TRANSLATION).format(carrier=_CARRIERS[api_format])
