"""A response, and the functions that reduce it to the answer that a probe compares.

An answer omits what varies between servers that follow the same rules: ids, token counts and most wording.
"""

import re
from typing import Any, NamedTuple

from thinkcheck.binding.diff import MISMATCH_HEADER
from thinkcheck.wire.codec import JSON

ACCEPTED = "accepted"
MISMATCH = "prefix mismatch"
RUN_MODIFIED = "run modified"
INVALID = "rejected with 400"
NOT_FOUND = "rejected with 404"

# These errors have no `error_code`, so only the API's wording identifies them (B87). The first match applies.
_OUTCOMES_BY_PHRASE = {
    "bound to a different conversation": MISMATCH,
    "cannot be modified": RUN_MODIFIED,
    "Invalid `signature`": "invalid signature",
}
# These 400s concern the account's funds, and no rule. They have no `error_code` either.
_BILLING_PHRASES = ("credit balance", "API usage limits")
_MESSAGE_PATH = re.compile(r"messages\.\d+")
_BLOCK_PATH = re.compile(r"messages\.\d+\.content\.\d+")
_DIAGNOSIS_SUBJECT = re.compile(r"`(system|tools|thinking|messages\.[\w.]+)`")
_MISMATCH_FIXED_TEXT = re.compile(r'.*(?:"drop_block"|Remove the block)\.', re.DOTALL)


class Response(NamedTuple):
    status: int
    # By lowercase name.
    headers: dict[str, str]
    # The JSON body. For a stream, it is the message of `message_start`.
    body: JSON

    @property
    def error_message(self) -> str:
        error = self.body.get("error")
        return str(error.get("message", "")) if isinstance(error, dict) else ""

    @property
    def is_billing_error(self) -> bool:
        return any(phrase in self.error_message for phrase in _BILLING_PHRASES)


def get_outcome(response: Response) -> str:
    if response.status == 200:
        return ACCEPTED
    outcomes = (outcome for phrase, outcome in _OUTCOMES_BY_PHRASE.items() if phrase in response.error_message)
    return next(outcomes, f"rejected with {response.status}")


def get_failing_path(response: Response) -> str:
    """Return the outcome, with the block that a mismatch error names."""
    outcome, match = get_outcome(response), _BLOCK_PATH.search(response.error_message)
    return f"{outcome} at {match[0]}" if outcome == MISMATCH and match else outcome


def get_failing_message(response: Response) -> str:
    """Return the outcome, with the message that any error names."""
    match = _MESSAGE_PATH.search(response.error_message)
    return f"{get_outcome(response)} at {match[0]}" if match else get_outcome(response)


def get_error_code(response: Response) -> str:
    """Return the outcome, with the error's `error_code` if it has one."""
    match response.body:
        case {"error": {"details": {"error_code": str(code)}}}:
            return f"{get_outcome(response)} as {code}"
    return get_outcome(response)


def get_cache_use(response: Response) -> str:
    """Return the outcome, and whether the request read from the prompt cache and wrote to it."""
    if not isinstance(usage := response.body.get("usage"), dict):
        return get_outcome(response)
    fields = {"read": "cache_read_input_tokens", "write": "cache_creation_input_tokens"}
    return f"{ACCEPTED} with cache {' and '.join(name for name, key in fields.items() if usage.get(key)) or 'unused'}"


def get_diagnosis(response: Response) -> str:
    """Return the outcome, with the fields that the diagnosis in a mismatch error names (B86)."""
    if (outcome := get_outcome(response)) != MISMATCH:
        return outcome
    subjects = _DIAGNOSIS_SUBJECT.findall(_MISMATCH_FIXED_TEXT.sub("", response.error_message, count=1))
    return f"{outcome} naming {' and '.join(subjects) or 'nothing'}"


def get_mismatch_kind(response: Response) -> str:
    """Return the outcome, with the `kind` in the mismatch header (B83)."""
    match = re.search(r"\bkind=(\w+)", response.headers.get(MISMATCH_HEADER, ""))
    return f"{get_outcome(response)} with {match[0] if match else 'no header'}"


def get_transformations(response: Response) -> str:
    """Return the outcome, with the entries of `input_transformations`."""
    if response.status != 200:
        return get_outcome(response)
    entries = response.body.get("input_transformations")
    if not isinstance(entries, list):
        return f"{ACCEPTED} without input_transformations"
    return f"{ACCEPTED} with [{', '.join(map(_format_transformation, entries))}]"


def _format_transformation(entry: Any) -> str:
    return (
        " ".join(str(entry.get(key)) for key in ("type", "path", "reason")) if isinstance(entry, dict) else str(entry)
    )
