"""The stable names of findings and notes, each with its rule and its fix. docs/causes.md lists them."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from thinkcheck.common.config_validation import suggest_name

Kind = Literal["rejected", "stale", "lost", "altered", "withheld"]
KINDS: tuple[str, ...] = get_args(Kind)
# In `allow`, this name lets a pytest test pass without sending the mock a request.
NO_REQUESTS = "no-requests"


class Cause(NamedTuple):
    name: str
    # Empty for a note.
    rule: str = ""
    fix: str = ""
    # The section of docs/cookbook.md that shows the fix.
    recipe: str = ""


# The recipes that several causes share.
_RESEND_TURNS = "send-each-turn-back-whole"
_SUMMARIZE = "summarize-or-cut-it-yourself"
_SEND_MEDIA = "send-an-image-or-a-document"
_RUN_ASYNC = "run-a-tool-asynchronously"
_RESUME_TURN = "resume-an-interrupted-turn"


# Thinking blocks
THINKING_DROPPED = Cause(
    "thinking-dropped", "B41", "append the whole `content` of each response to the history.", _RESEND_TURNS
)
EMPTY_THINKING_DROPPED = Cause(
    "empty-thinking-dropped", "B39", "keep a thinking block that has a signature, whatever its text.", _RESEND_TURNS
)
REDACTED_DROPPED = Cause(
    "redacted-thinking-dropped", "B52", "resend `redacted_thinking` blocks unmodified, at their index.", _RESEND_TURNS
)
THINKING_MERGED = Cause("thinking-merged", "B48", "store a list of thinking blocks, each with its own signature.")
THINKING_SPLIT = Cause("thinking-split", "A40", "join a block's deltas by their index before storing it.")
THINKING_DEMOTED = Cause("thinking-demoted", "B41", "resend thinking as a thinking block, never as text.")
STRIPPED_ON_SWITCH = Cause(
    "thinking-stripped-on-model-switch",
    "B96",
    "send the same history to every Claude model; the API skips what a model cannot read.",
    "switch-models-or-accounts",
)
THINKING_GAP = Cause(
    "thinking-gap", "B42", "keep every thinking block, or omit only the oldest or the newest.", "leave-thinking-out"
)
THINKING_RESTORED = Cause(
    "thinking-restored", "B44", "never restore a thinking block that was omitted.", "leave-thinking-out"
)
THINKING_DUPLICATED = Cause("thinking-duplicated", "B49", "store each response once.")
THINKING_TEXT_EDITED = Cause("thinking-text-edited", "B37", "exempt thinking blocks from all text normalization.")
THINKING_KEY_MISSING = Cause(
    "thinking-key-missing", "A16", "always write the `thinking` key of a thinking block, even when it is empty."
)
THINKING_FIELD_ADDED = Cause("thinking-field-added", "A32", "never add a field to a thinking block.")
SIGNATURE_MISSING = Cause(
    "signature-missing",
    "B38",
    "store each block's signature (in a stream, its `signature_delta`); discard a block that never got one.",
)
SIGNATURE_ALTERED = Cause(
    "signature-altered", "B38", "exempt `signature` and `data` from truncation, masking and re-encoding."
)
SIGNATURE_UNKNOWN = Cause(
    "signature-unknown",
    "B38",
    "send only blocks that the model issued. The mock cannot verify real signatures, so begin test "
    "conversations against the mock, or give it the saved ones as `history`.",
)

# The rest of an assistant turn
BLOCKS_REGROUPED = Cause("blocks-regrouped", "B43", "keep a turn's content as one ordered list.")
BLOCK_DROPPED = Cause(
    "block-dropped", "B16", "keep every block at its index, as plain JSON if its type is unknown.", _RESEND_TURNS
)
BLOCK_INSERTED = Cause(
    "block-inserted", "B16", "add nothing to a reply, not even a placeholder for blank text; append a new message."
)
BLOCK_RETYPED = Cause("block-retyped", "B16", "resend each call with its original `type`, even before it has a result.")
BLOCK_EDITED = Cause("block-edited", "B20", "store each block with all its original fields.")
TEXT_EDITED = Cause("text-edited", "B20", "keep the model's text as received, and derive display text from it.")
TEXT_REGROUPED = Cause("text-blocks-regrouped", "B16", "neither join nor split text blocks.")
CITATIONS_DROPPED = Cause("citations-dropped", "B17", "keep `citations` on text (in a stream, `citations_delta`).")
ENCODING_DAMAGED = Cause(
    "encoding-damaged", "A38", "decode as UTF-8, and decode a stream incrementally, not chunk by chunk."
)
TOOL_ID_REWRITTEN = Cause("tool-id-rewritten", "B21", "keep the ids that the model issued.")
TOOL_INPUT_REWRITTEN = Cause(
    "tool-input-rewritten", "B20", "store a call's `input` as received, and validate or fill in a copy."
)
TURNS_MERGED = Cause(
    "turns-merged", "B49", "keep the exchange between them, or remove its thinking and all later thinking too."
)
REPLY_DROPPED = Cause(
    "reply-dropped",
    "B41",
    "append every reply to the history as received, including the one that ends a turn.",
    _RESEND_TURNS,
)
TURN_SPLIT = Cause(
    "turn-split", "B16", "keep all the calls of a reply in one message, and all their results in the next."
)

# The prefix
SYSTEM_CHANGED = Cause(
    "system-changed",
    "B4",
    'render `system` once per conversation, and append updates as `role: "system"` messages.',
    "change-instructions",
)
SYSTEM_MESSAGE_HOISTED = Cause(
    "system-message-hoisted", "B22", 'leave `role: "system"` messages where they are.', "change-instructions"
)
SYSTEM_MESSAGE_CHANGED = Cause(
    "system-message-changed",
    "B22",
    "keep every system message as sent, cleared or not, and append a new one.",
    "send-a-reminder",
)
TOOLS_CHANGED = Cause(
    "tools-changed",
    "B24",
    "keep `tools` as first sent; use `defer_loading`, `tool_addition`, `tool_removal` or `tool_choice: none`.",
    "add-or-remove-a-tool",
)
REMINDER_REMOVED = Cause(
    "reminder-removed",
    "B20",
    "store what you add to a message, or send it as a system message with `clear_at`.",
    "send-a-reminder",
)
MESSAGE_EDITED = Cause(
    "message-edited", "B20", "append the update instead of editing, or remove all later thinking.", "update-context"
)
TOOL_RESULT_REWRITTEN = Cause(
    "tool-result-rewritten",
    "B20",
    "shorten a result before it is first sent; later, use context editing.",
    "clear-old-tool-results",
)
MEDIA_REWRITTEN = Cause(
    "media-rewritten", "B20", "scale an image or document before it is first sent, never after.", _SEND_MEDIA
)
HISTORY_TRUNCATED = Cause(
    "history-truncated",
    "B20",
    "truncate rarely and in large steps, and remove the kept turns' thinking each time.",
    _SUMMARIZE,
)
HISTORY_SUMMARIZED = Cause(
    "history-summarized", "B20", "remove the kept turns' thinking permanently, or use the API's compaction.", _SUMMARIZE
)
HISTORY_FLATTENED = Cause(
    "history-flattened",
    "B41",
    "send earlier turns as messages with their blocks, not as a transcript inside a prompt.",
    _RESEND_TURNS,
)
MESSAGES_REMOVED = Cause(
    "messages-removed", "B20", "keep those messages, or remove all thinking after them.", _SUMMARIZE
)
MESSAGES_REORDERED = Cause("messages-reordered", "B20", "keep messages, and the blocks in them, in the order sent.")
CONTENT_INSERTED = Cause(
    "content-inserted", "B20", "add new content at the end of the conversation only.", "update-context"
)
HISTORY_EDITED = Cause("history-edited", "B20", "send earlier messages back exactly as they were.", "save-and-resume")
REPEATED_EDIT = Cause(
    "repeated-edit", "B4", "stop editing what was sent; removing thinking is the remedy for a rare edit.", _SUMMARIZE
)

# Features
URL_CONTENT_CHANGED = Cause(
    "url-content-changed",
    "B30",
    "send a `file_id` or base64 from the first request, if a URL's content can change.",
    _SEND_MEDIA,
)
MCP_TOOLS_CHANGED = Cause(
    "mcp-tools-changed",
    "B29",
    "pin the server's list: send `mcp-client-2026-09-15`, and keep each `mcp_tool_listing` block.",
    "pin-an-mcp-servers-tools",
)
SYSTEM_MESSAGE_MISPLACED = Cause(
    "system-message-misplaced",
    "A50",
    "put a system message right after the newest user message; after an assistant message, wait for the next.",
    "place-a-system-message",
)
SYSTEM_MESSAGE_UNSUPPORTED = Cause(
    "system-message-unsupported",
    "A49",
    "on this model, append the text as a block of the next user message.",
    "update-context",
)
REMINDER_INVALID = Cause(
    "reminder-invalid",
    "A53",
    "give `clear_at` only to a system message of plain text, and send the rest in another.",
    "send-a-reminder",
)
TOOL_CHANGE_INVALID = Cause(
    "tool-change-invalid",
    "A58",
    "refer only to tools that `tools` or an earlier `tool_addition` defines, and keep them there.",
    "add-or-remove-a-tool",
)
DEFERRAL_INVALID = Cause(
    "deferral-invalid",
    "A59",
    "omit `defer_loading` on at least one tool, on the search tool and on any tool with `cache_control`.",
    "defer-a-tool",
)
SERVER_CALL_INTERRUPTED = Cause(
    "server-call-interrupted",
    "A63",
    "while a server call is open, send only `tool_result` blocks, the same tools and any `container`; keep other "
    "text for the next user message.",
    "answer-while-a-server-tool-is-open",
)
COMPACTION_DROPPED = Cause(
    "compaction-dropped",
    "B33",
    "keep the `compaction` block, since later thinking is bound to it.",
    "compact-at-a-threshold",
)
COMPACTION_ALTERED = Cause(
    "compaction-altered",
    "A70",
    "send the `compaction` block back unchanged; to remove text from it, start from your own summary.",
    "compact-on-demand",
)
COMPACTION_MISPLACED = Cause(
    "compaction-misplaced",
    "A69",
    "start `messages` with the newest signed `compaction` block, and remove what it summarizes.",
    "compact-on-demand",
)
COMPACTION_INVALID = Cause(
    "compaction-invalid",
    "A68",
    "compact between finished turns, on demand or at a threshold but not both, and keep its beta or edit.",
    "compact-on-demand",
)
KEPT_TURNS_BROKEN = Cause(
    "kept-turns-broken",
    "B34",
    "compact with the same `system`, `tools` and model, split where the role changes, and keep exactly the "
    "messages that followed.",
    "keep-recent-turns-through-a-compaction",
)
FALLBACK_ECHO_BROKEN = Cause(
    "fallback-echo-broken",
    "B53",
    "keep each `fallback` block in place, and omit the thinking and unanswered calls before the last.",
    "continue-after-a-fallback",
)
WAIT_TOOL_MISSING = Cause(
    "wait-tool-missing",
    "Y7",
    "declare the wait tool in a conversation's first request, and keep it unchanged in every later one.",
    _RUN_ASYNC,
)
RUNNING_RESULT_REPLACED = Cause(
    "running-result-replaced",
    "Y15",
    "keep a running result as sent, and append the final result in a new user message.",
    _RUN_ASYNC,
)
ASYNC_RESULT_INVALID = Cause(
    "async-result-invalid",
    "Y11",
    "run only custom tools asynchronously, send one final result per call, put results first in their turn, and send "
    "`status` without `is_error`.",
    _RUN_ASYNC,
)
RUNNING_CALL_PRUNED = Cause(
    "running-call-pruned",
    "Y18",
    "keep the messages before a `compaction` block while a call that started in them was running at that block.",
    "compact-while-a-tool-is-running",
)
RESUMPTION_CHANGED = Cause(
    "resumption-request-changed",
    "R3",
    "resume with a copy of the paused request; add only the token and the turn's complete blocks.",
    _RESUME_TURN,
)
RESUMPTION_TOKEN_INVALID = Cause(
    "resumption-token-invalid",
    "R10",
    "send the token of the paused response unchanged, from the same workspace; without one, disable `resumption`.",
    _RESUME_TURN,
)
FILE_UNKNOWN = Cause(
    "file-unknown",
    "A92",
    "upload the file to the mock first, or list its id in `files`; keep it while a conversation uses it.",
    _SEND_MEDIA,
)

# The request
BETA_MISSING = Cause(
    "beta-missing", "B64", "send the feature's beta in the `anthropic-beta` header, on every later request too."
)
TOOL_PAIR_BROKEN = Cause(
    "tool-pair-broken", "A21", "answer each `tool_use` with one `tool_result`, first in the next user message."
)
FIELD_UNKNOWN = Cause("field-unknown", "A16", "send only the fields that the API defines, with their betas.")
INVALID_REQUEST = Cause("invalid-request", "A16", "change the request as the API's message says.")

# Proxies
BETA_WITHHELD = Cause("beta-withheld", "B64", "forward every value of the caller's `anthropic-beta` header.")
SETTING_WITHHELD = Cause("setting-withheld", "B63", "forward `thinking.block_binding` as the caller sent it.")
FIELD_WITHHELD = Cause("field-withheld", "A16", "forward `thread`, `clear_at` and the other fields of a request.")
TRANSFORMATIONS_WITHHELD = Cause(
    "transformations-withheld", "B71", "return `input_transformations`, even when empty (in a stream, `message_start`)."
)
ERROR_HIDDEN = Cause("error-hidden", "B83", "return the API's 400 with its message, and do not retry it.")
RESPONSE_BROKEN = Cause("response-broken", "A34", "return the API's complete response, in the requested format.")

EDIT_REMEDIED = Cause("thinking-removed-after-edit")
MODEL_SWITCH = Cause("model-switch")
ACCOUNT_SWITCH = Cause("account-switch")
FALLBACK_ECHO = Cause("fallback-echo", fix=FALLBACK_ECHO_BROKEN.fix)
SIDE_BRANCH = Cause("side-branch")
DOUBTFUL_MATCH = Cause("doubtful-match", fix="make scripted texts unique.")
BLANK_TEXT_CHANGED = Cause("blank-separator-changed", fix="send blank text between thinking blocks back as received.")
INJECTED_ERROR = Cause("injected-error")
THREAD_REFUSED = Cause("thread-refused")
UNKNOWN_BETA = Cause("unknown-beta", fix="check its spelling; the real API rejects a beta that it does not know.")
UNKNOWN_MODEL = Cause("unknown-model")
RETIRED_MODEL = Cause("retired-model", fix="move to a current model; the API answers 404 for this one.")
UNCERTAIN_CHANGE = Cause("uncertain-change", fix="send the same value in every request of a conversation.")
CACHE_MISS = Cause("cache-miss", recipe="keep-the-prompt-cache")
NOT_JUDGED = Cause("not-judged")
CREDENTIAL_FOUND = Cause("credential-found", fix="revoke it, and filter it out of the recording.")
UNPLAYED = Cause("unplayed-exchange", fix="record again, if the code no longer sends that request.")
UNMODELLED = Cause("unmodelled")
TOOL_NOT_CALLED = Cause("tool-not-called")
SCRIPT_INVALID = Cause("script-invalid", fix="correct the file; it is read again when it changes.")


# In the order of their definitions, which docs/causes.md follows.
_DEFINITIONS = [value for value in dict(globals()).values() if isinstance(value, Cause)]
CAUSES = {cause.name: cause for cause in _DEFINITIONS if cause.rule}
NOTES = {cause.name: cause for cause in _DEFINITIONS if not cause.rule}


def check_allowed(names: Iterable[str]) -> None:
    """Raise ValueError if one of `names` is not valid in `allow`, where it would silently allow nothing."""
    valid_names = [*KINDS, *CAUSES, NO_REQUESTS]
    for name in names:
        if name not in valid_names:
            suggestion = suggest_name(str(name), valid_names, quote="'")
            raise ValueError(f"{name!r} is neither a kind nor a cause of findings. {suggestion}")
