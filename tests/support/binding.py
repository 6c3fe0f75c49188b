"""The API's binding errors, copied independently of the code under test, and helpers that run the prefix check."""

import msgspec

from support.client import BINDING_BETA, Chat, build_binding_fields
from thinkcheck.binding.signature import decode_thinking_signature, encode_signature

BOUND = (
    "Invalid `signature` in `thinking` block. The block is bound to a different conversation. Remove the block, "
    'or set `thinking.block_binding.prefix_mismatch_behavior` to "drop_block".'
)
NEEDS_BETA = "That setting requires the `thinking-binding-controls-2026-08-01` value in the `anthropic-beta` header."
SYSTEM_DIFFERS = "The `system` prompt differs from the one this block was created with."
TOOLS_DIFFER = "The `tools` list differs from the one this block was created with."
BOTH_DIFFER = "The `system` prompt and the `tools` list both differ from when this block was created."
EDITED = "Content before this block differs from when it was created, first at `{}`."
REWRITTEN = "Content before this block was rewritten since it was created, first at `{}`."
MISSING = "Content that preceded this block when it was created is missing from this request, starting at `{}`."
INSERTED = "This request has content before this block that was not present when it was created, first at `{}`."
GAP = "The `thinking` block that preceded this one when it was created is missing from this request."
BAD_SIGNATURE = "Invalid `signature` in `thinking` block"
BAD_DATA = "Invalid `data` in `redacted_thinking` block"
MODIFIED = (
    "`thinking` or `redacted_thinking` blocks in the latest assistant message cannot be modified. "
    "These blocks must remain as they were in the original response."
)

# Request fields that enable the binding beta, with `prefix_mismatch_behavior` unset, "error" or "drop_block".
BETA = {"betas": [BINDING_BETA]}
ERROR = build_binding_fields("error")
DROP = build_binding_fields("drop_block")


def block_path(message_index, block_index=0):
    return f"messages.{message_index}.content.{block_index}"


def format_mismatch(path, *sentences):
    """Return the prefix mismatch error for the block at `path`, followed by `sentences`."""
    return " ".join([f"{path}: {BOUND}", *sentences])


def dropped_entries(*paths, reason="prefix_binding_mismatch"):
    return [{"type": "thinking_dropped", "path": path, "reason": reason} for path in paths]


def model_mismatch_entries(*paths):
    return dropped_entries(*paths, reason="model_binding_mismatch")


def allowed_entries(*paths):
    return [{"type": "thinking_mismatch_allowed", "path": path, "reason": "prefix_binding_mismatch"} for path in paths]


def get_transformations(response):
    assert response.status == 200, response.body
    return response.json["input_transformations"]


def get_error_message(response):
    """Return the error message of a 400 `response`, or None for a 200."""
    assert response.status in (200, 400), response.body
    return response.error if response.status == 400 else None


def get_mismatched_paths(chat, messages=None, **fields):
    """Return the paths that `drop_block` drops for a prefix mismatch. Assert that `"error"` agrees."""
    entries = get_transformations(chat.send(messages, **fields | DROP))
    paths = [entry["path"] for entry in entries if entry["reason"] == "prefix_binding_mismatch"]
    error = get_error_message(chat.send(messages, **fields | ERROR))
    assert (BOUND in error and paths) if error else not paths, (error, paths)
    return paths


def is_block_accepted(mock, before, after):
    """Return whether a block issued under the request fields `before` passes the prefix check under `after`."""
    chat = Chat(mock, **{key: value for key, value in before.items() if key != "messages"})
    chat.messages = list(before.get("messages", ()))
    chat.add_turn({"type": "thinking"}, {"type": "text", "text": "Done."})
    assert get_mismatched_paths(chat) == []
    chat.fields = {key: value for key, value in after.items() if key != "messages"}
    return not get_mismatched_paths(chat, after.get("messages", chat.messages[:-2]) + chat.messages[-2:])


def sign_for_other_account(block):
    """Return a copy of `block`, which the mock issued, with a mock signature for a different account."""
    payload = msgspec.structs.replace(decode_thinking_signature(block["signature"]), account="another")
    return block | {"signature": encode_signature(payload)}
