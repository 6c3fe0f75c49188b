"""Infer a cause from the API's error, when the recording lacks the request under which the block was issued."""

import re
from collections.abc import Iterator

from thinkcheck.binding.canonical import canonicalize_block, canonicalize_system
from thinkcheck.binding.history import History
from thinkcheck.binding.prefix import IndexedBlock
from thinkcheck.cassettes.volatile import find_volatile_value
from thinkcheck.common.secrets import redact_text
from thinkcheck.common.text import format_value, truncate_text
from thinkcheck.findings import causes
from thinkcheck.findings.causes import Cause
from thinkcheck.findings.diagnosis.request import build_rejection
from thinkcheck.findings.records import Evidence, Observation
from thinkcheck.wire.errors import ApiError

# The API's own wording. A recorded error has no code that identifies its cause.
MISMATCH_TEXT = "bound to a different conversation"
_CAUSES_BY_TEXT = {
    "Invalid `signature`": causes.SIGNATURE_ALTERED,
    "Invalid `data`": causes.SIGNATURE_ALTERED,
    "cannot be modified": causes.BLOCK_EDITED,
    "`tool_result` blocks": causes.TOOL_PAIR_BROKEN,
}
# None selects the cause by the type of the block.
_CONTENT_DIAGNOSES: dict[str, tuple[Cause | None, str]] = {
    "differs from when it was created, first at": (None, "{path} changed"),
    "was rewritten since": (causes.HISTORY_SUMMARIZED, "content was replaced, from {path} on"),
    "is missing from this request, starting at": (causes.MESSAGES_REMOVED, "content was removed at {path}"),
    "was not present when": (causes.CONTENT_INSERTED, "new content was inserted at {path}"),
    "A message older than": (causes.HISTORY_EDITED, "a message before {path} changed"),
}
_EDIT_CAUSES = {
    ("user", "text"): causes.MESSAGE_EDITED,
    ("user", "tool_result"): causes.TOOL_RESULT_REWRITTEN,
    ("user", "image"): causes.MEDIA_REWRITTEN,
    ("user", "document"): causes.MEDIA_REWRITTEN,
    ("assistant", "text"): causes.TEXT_EDITED,
    ("assistant", "tool_use"): causes.TOOL_INPUT_REWRITTEN,
    ("system", "text"): causes.SYSTEM_MESSAGE_CHANGED,
}
_ERROR_PATH = re.compile(r"[\w.]+(?=: )")
_BLOCK_PATH = re.compile(r"messages\.\d+\.content\.\d+(?=: )")
_DIAGNOSED_PATH = re.compile(r"`(messages\.(\d{1,9})(?:\.content\.\d+)?)`")
_ADVICE = "For the old value, run `thinkcheck diff` on the last request that succeeded and this one."


def describe_api_error(error: ApiError, history: History | None = None) -> Observation:
    """Return the observation for a recorded `error` that the pipeline did not predict."""
    if MISMATCH_TEXT in error.message:
        evidence = list(_explain_mismatch(error.message, history))
        return build_rejection(error, [item._replace(details=(*item.details, _ADVICE)) for item in evidence])
    cause = next((cause for text, cause in _CAUSES_BY_TEXT.items() if text in error.message), causes.INVALID_REQUEST)
    path, summary = (
        _ERROR_PATH.match(error.message),
        error.message or "the log has the status of an error, but no message",
    )
    return build_rejection(error, [Evidence(cause, path[0] if path else "", truncate_text(summary, 400))])


def _explain_mismatch(message: str, history: History | None) -> Iterator[Evidence]:
    """Yield what the sentence after `MISMATCH_TEXT` states (B86), with the current value from `history`."""
    match, diagnosis = _BLOCK_PATH.search(message), message.partition(MISMATCH_TEXT)[2]
    block_path = match[0] if match else ""
    suffix = f"after {block_path or 'a thinking block'} was issued, according to the API"
    has_system, has_tools = "`system` prompt" in diagnosis, "`tools` list" in diagnosis
    if has_system:
        text = "\n".join(block["text"] for block in canonicalize_system(history.snapshot.system)) if history else None
        yield Evidence(causes.SYSTEM_CHANGED, "system", f"`system` changed {suffix}", details=_describe_value(text))
    if has_tools:
        details = _describe_value(list(history.snapshot.tools.by_name) if history else None)
        yield Evidence(causes.TOOLS_CHANGED, "tools", f"`tools` changed {suffix}", details=details)
    if has_system or has_tools:
        return
    location = _DIAGNOSED_PATH.search(diagnosis)
    known = next((value for text, value in _CONTENT_DIAGNOSES.items() if text in diagnosis), None)
    if location and known:
        yield _explain_content_change(location, *known, suffix, history)
    elif "block that preceded this one" in diagnosis:
        yield Evidence(causes.THINKING_GAP, block_path, f"the preceding thinking block was removed {suffix}")
    else:
        yield Evidence(causes.HISTORY_EDITED, block_path, f"`system`, `tools` or an earlier message changed {suffix}")


def _explain_content_change(
    location: re.Match[str], cause: Cause | None, template: str, suffix: str, history: History | None
) -> Evidence:
    indexed = _find_block(history, location[1], int(location[2])) if history else None
    path, value = location[1], None
    if indexed:
        block = indexed.block
        path = indexed.path if ".content" in path else f"messages.{indexed.message}"
        value = (
            block.data["text"]
            if block.kind == "text"
            else None
            if block.is_thinking
            else canonicalize_block(block.data)
        )
        cause = cause or _EDIT_CAUSES.get((block.role, block.kind))
    if cause is causes.MESSAGES_REMOVED and not int(location[2]):
        cause = causes.HISTORY_TRUNCATED
    summary = f"{template.format(path=path)} {suffix}"
    return Evidence(cause or causes.HISTORY_EDITED, path, summary, details=_describe_value(value))


def _find_block(history: History, merged_path: str, turn_index: int) -> IndexedBlock | None:
    """Return the first block at `merged_path`, which counts adjacent messages of one role as one (B84)."""
    for indexed in history.snapshot.iter_blocks(turn_index):
        path = history.get_merged_path(indexed.message, indexed.block.index)
        if f"{path}.".startswith(f"{merged_path}."):
            return indexed
        if int(path.split(".")[1]) > turn_index:
            break
    return None


def _describe_value(value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    match = find_volatile_value(redact_text(value)) if isinstance(value, str) else None
    if match is None:
        return (f"now  {format_value(value)}",)
    line = f"now  {format_value(value, start=max(0, match.start() - 30))}"
    return line, f"{format_value(match[0])} may differ from request to request."
