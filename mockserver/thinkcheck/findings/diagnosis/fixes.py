"""Fixes for the specific changes that a cause's general fix does not fit."""

import re

from thinkcheck.findings.causes import Cause
from thinkcheck.findings.records import Evidence

_PLACEHOLDER = re.compile(
    r"[\[<{(][\w :-]{0,30}(?:redact|mask|censor|scrub|hidden|secret|credential|password|token|key|email|pii)"
    r"[\w :-]{0,30}[\]>})]|\bredacted\b|\*{3,}|█+|•{3,}",
    re.IGNORECASE,
)


class Fix:
    """Each value is the text of a fix, and its section in docs/cookbook.md."""

    REDACTED_SECRET = (
        "redact secrets before a message is first sent. To remove one that was already sent, also remove all "
        "thinking after it.",
        "remove-a-secret-or-injected-text",
    )
    NEW_RELEASE = (
        "use the new `system` and `tools` only for new conversations, and resume a saved one with those that it had.",
        "ship-a-new-system-prompt",
    )
    APPENDED_TO_RESULT = (
        "store a tool result exactly as it was sent, including text appended to it; shorten one only before it is "
        "first sent.",
        "save-and-resume",
    )
    CANCELLED_CALL = (
        "keep every `tool_use` block, and answer a cancelled call with a `tool_result` that has `is_error: true`.",
        "send-each-turn-back-whole",
    )
    AUXILIARY_REQUEST = (
        "remove the thinking blocks from the copy of the history that a request with its own `system` or `tools` "
        "sends, such as a title request or a sub-agent.",
        "fork",
    )
    POSSIBLE_AUXILIARY_REQUEST = (
        "if this is an auxiliary request, such as a title request, remove the thinking blocks from its copy of the "
        "history. Otherwise render `system` once per conversation.",
        "fork",
    )
    INCOMPLETE_REPLY = ("discard a truncated reply, or keep it only up to its last text block, as a separate turn.", "")
    PREFILL = ("end the request with a user message. To continue a truncated reply, ask for the rest in one.", "")
    SIGNATURE_BUFFER = ("reset the signature buffer at each `content_block_start` event.", "")
    TRIMMED_BLANK_TEXT = ("do not trim the model's text; send a block of only whitespace back as received.", "")


def with_fix(cause: Cause, fix: tuple[str, str]) -> Cause:
    """Return `cause` with the text and the recipe of `fix`."""
    return cause._replace(fix=fix[0], recipe=fix[1])


def replace_fix(evidence: Evidence, fix: tuple[str, str]) -> Evidence:
    return evidence._replace(cause=with_fix(evidence.cause, fix))


def is_redaction(previous: str, current: str) -> bool:
    """Return True if `current` has more redaction placeholders than `previous`."""
    return len(_PLACEHOLDER.findall(current)) > len(_PLACEHOLDER.findall(previous))
