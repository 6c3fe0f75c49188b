"""`ApiError`, and the template of each error with its rule (A10-A12). The API's messages are verbatim."""

from typing import Any, Literal, NamedTuple

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class ErrorTemplate(NamedTuple):
    """One reason to reject a request. Calling it with the values for `text` returns the `ApiError`."""

    rule: str
    text: str
    status: int = 400
    code: str | None = None

    def __call__(self, path: str = "", **values: object) -> ApiError:
        error = ApiError(self, self.text.format(path=path, **values), path)
        error.values = values
        return error


class ApiError(Exception):
    """An error response. `path` locates the invalid value in the request as it was sent."""

    def __init__(self, template: ErrorTemplate, message: str, path: str = "") -> None:
        super().__init__(message)
        self.template = template
        self.message = message
        self.path = path
        self.details: dict[str, Any] = {"error_code": template.code} if template.code else {}
        self.headers: dict[str, str] = {}
        # The values that the template was called with, for the diagnosis.
        self.values: dict[str, Any] = {}
        # Any of these betas would make the request valid, although the API does not say so (A7).
        self.betas: tuple[str, ...] = ()

    def with_required_betas(self, *betas: str) -> ApiError:
        self.betas = betas
        return self

    @property
    def status(self) -> int:
        return self.template.status

    @property
    def should_retry(self) -> bool:
        return self.status in (409, 429) or self.status >= 500

    def body(self, request_id: str | None) -> dict[str, Any]:
        error: dict[str, Any] = {"type": ERROR_TYPES[self.status], "message": self.message}
        if self.details:
            error["details"] = self.details
        if self.status == 413:
            return {"error": error}
        return {"type": "error", "error": error} | ({} if request_id is None else {"request_id": request_id})


Basis = Literal["documented", "observed", "assumed"]

_OBSERVED_API_RULES = {"A1", "A14", "A15", "A16", "A17", "A20", "A22", "A23", "A24", "A25", "A32", "A38", "A51"}
_OBSERVED_RULES = {*_OBSERVED_API_RULES, "B18", "B31", "B89"}
_ASSUMED_RULES = {"B21", "B37"}


def get_basis(rule: str) -> Basis:
    """Return the kind of evidence that docs/rules/ lists for `rule`."""
    return "assumed" if rule in _ASSUMED_RULES else "observed" if rule in _OBSERVED_RULES else "documented"


# The mock's own errors. They have no rule, since the real API would accept the request.
# Cassettes that were recorded from a mock contain errors with this prefix.
MOCK_ERROR_PREFIX = "thinkcheck "
UNMODELLED = ErrorTemplate("", "thinkcheck does not model {feature}. The real API may accept this request.")
NO_SAFE_REPLY = ErrorTemplate("", "thinkcheck cannot answer this request: {reason}")
STORE_FULL = ErrorTemplate("", "thinkcheck holds at most {limit} in a workspace. Delete some, or reset the workspace.")

# Envelope
NO_KEY = ErrorTemplate("A1", "x-api-key header is required", 401)
BAD_KEY = ErrorTemplate("A1", "invalid x-api-key", 401)
NO_VERSION = ErrorTemplate("A2", "anthropic-version: header is required")
BAD_VERSION = ErrorTemplate("A2", 'anthropic-version: "{version}" is not a valid version')
UNKNOWN_BETA = ErrorTemplate(
    "A4",
    "Unexpected value(s) {names} for the `anthropic-beta` header. Please consult our documentation at "
    "docs.claude.com or try again without the header.",
)
UNKNOWN_MODEL = ErrorTemplate("A11", "model: {model}", 404)
NOT_FOUND = ErrorTemplate("A11", "Not found", 404)
TOO_LARGE = ErrorTemplate("A13", "Request exceeds the maximum allowed size of 128 MB", 413)
TOO_LARGE_ON_CLOUD = ErrorTemplate("A13", "Request exceeds the maximum allowed size of 32 MB", 413)
PROMPT_TOO_LONG = ErrorTemplate("A14", "prompt is too long: {tokens} tokens > {window} maximum")
OUTPUT_TOO_LONG = ErrorTemplate(
    "A14", "max_tokens: {tokens} > {cap}, which is the maximum allowed number of output tokens for {model}"
)
ZERO_TOKENS_CONFLICT = ErrorTemplate("A14", "max_tokens: 0 is not permitted together with {other}")
NOT_JSON = ErrorTemplate("A15", "The request body is not valid JSON: {detail}")

# Schema
EXTRA_FIELD = ErrorTemplate("A16", "{path}: Extra inputs are not permitted")
MISSING_FIELD = ErrorTemplate("A16", "{path}: Field required")
BAD_SHAPE = ErrorTemplate("A17", "{path}: Input does not match the expected shape.")
UNKNOWN_TAG = ErrorTemplate(
    "A16", "{path}: Input tag '{tag}' found using 'type' does not match any of the expected tags: {tags}"
)
BAD_VALUE = ErrorTemplate("A17", "{path}: {reason}")
NOT_IN_VERSION = ErrorTemplate("A3", "{path}: {subject} not permitted with anthropic-version 2026-10-21")

# Messages
NO_MESSAGES = ErrorTemplate("A20", "messages: at least one message is required")
EMPTY_USER_MESSAGE = ErrorTemplate("A20", "{path}: user messages must have non-empty content")
EMPTY_TEXT = ErrorTemplate("A20", "messages: text content blocks must be non-empty")
BLANK_TEXT = ErrorTemplate("A20", "messages: text content blocks must contain non-whitespace text")
UNANSWERED_CALL = ErrorTemplate(
    "A21",
    "{path}: `tool_use` ids were found without `tool_result` blocks immediately after: {ids}. "
    "Each `tool_use` block must have a corresponding `tool_result` block in the next message.",
)
ORPHAN_RESULT = ErrorTemplate(
    "A22",
    "{path}: unexpected `tool_use_id` found in `tool_result` blocks: {id}. "
    "Each `tool_result` block must have a corresponding `tool_use` block in the previous message.",
)
REPEATED_CALL = ErrorTemplate("A23", "{path}: `tool_use` ids must be unique")
REPEATED_RESULT = ErrorTemplate(
    "A23", "{path}: each tool_use must have a single result. Found multiple `tool_result` blocks with id: {id}"
)
REPEATED_TOOL = ErrorTemplate("A24", "Tool names must be unique.")
TOO_MANY_STRICT = ErrorTemplate(
    "A24",
    "Too many strict tools ({count}). The maximum number of strict tools supported is {limit}. Try reducing the "
    "number of tools marked as strict.",
)
TOO_MANY_OPTIONAL = ErrorTemplate(
    "A24",
    "Schemas contains too many optional parameters ({count}), which would make grammar compilation inefficient. "
    "Reduce the number of optional parameters in your tool schemas (limit: 24).",
)
TOO_MANY_UNIONS = ErrorTemplate(
    "A24",
    "Schemas contains too many parameters with union types ({count} parameters with type arrays or anyOf). This "
    "causes exponential compilation cost. Reduce the number of nullable or union-typed parameters (limit: 16 "
    "parameters with unions).",
)
SCHEMA_TOO_COMPLEX = ErrorTemplate(
    "A24", "Schema is too complex for compilation. Try reducing the number of tools or simplifying tool schemas."
)
CIRCULAR_SCHEMA = ErrorTemplate(
    "A24",
    "{path}: Invalid schema: Circular reference detected in schema definitions: {cycle}. Self-referencing or "
    "mutually-referencing definitions are not supported.",
)
OPEN_PROPERTY = ErrorTemplate("A24", "{path}: For 'object' type, property 'properties' is not supported")
WRONG_ROLE = ErrorTemplate("A25", "{path}: {kind} blocks may only be in `{role}` messages")
EMPTY_THINKING = ErrorTemplate("B89", "{path}.thinking: each thinking block must contain thinking")
ENDS_IN_THINKING = ErrorTemplate("A25", "{path}: The final block in an assistant message cannot be `thinking`.")
PREFILL = ErrorTemplate(
    "A27", "This model does not support assistant message prefill. The conversation must end with a user message."
)

# Options
_USE_ADAPTIVE = ' Use "thinking.type.adaptive" and "output_config.effort" to control thinking behavior.'
THINKING_TYPE = ErrorTemplate("A29", '"thinking.type.{type}" is not supported for this model.' + _USE_ADAPTIVE)
THINKING_ALWAYS_ON = ErrorTemplate(
    "A29",
    '"thinking.type.disabled" is not supported for this model. Thinking defaults to adaptive mode when not '
    'specified; use "thinking.type.enabled" with "budget_tokens" for extended thinking.',
)
USE_BETWEEN_TOOLS = ErrorTemplate(
    "A29",
    'To turn thinking off on this model, send "thinking": {{"type": "between_tools"}} instead of '
    '{{"type": "disabled"}}. The model does not think before responding. The short updates it writes '
    "between tool calls come back as thinking blocks.",
)
NO_BETWEEN_TOOLS = ErrorTemplate("A29", '"thinking.type.between_tools" is not supported for this model.')
NO_ADAPTIVE = ErrorTemplate("A29", "adaptive thinking is not supported on this model")
EFFORT_NEEDS_THINKING = ErrorTemplate(
    "A29",
    "output_config.effort '{effort}' is not supported when thinking is disabled on this model. "
    "Use effort 'high' or below, or enable thinking.",
)
NO_XHIGH = ErrorTemplate(
    "A28", "This model does not support effort level 'xhigh'. Supported levels: high, low, max, medium."
)
BUDGET_TOO_HIGH = ErrorTemplate("B68", "`max_tokens` must be greater than `thinking.budget_tokens`.")
BOTH_SETTINGS = ErrorTemplate(
    "B66",
    "cannot set both block_binding.prefix_mismatch_behavior and block_binding.mismatch_behavior; "
    "send only prefix_mismatch_behavior",
)
NO_FORCED_TOOL = ErrorTemplate("A30", 'tool_choice: type "tool" and "any" are not supported for this model.')
FORCED_TOOL_WITH_THINKING = ErrorTemplate("A30", "Thinking may not be enabled when tool_choice forces tool use.")
FORCED_TOOL_MISSING = ErrorTemplate("A30", "Tool '{name}' not found in provided tools")
NO_TOOL_TO_FORCE = ErrorTemplate("A30", "tool_choice.any may only be specified while providing tools")
TEMPERATURE_WITH_THINKING = ErrorTemplate(
    "A31", "`temperature` may only be set to 1 when thinking is enabled or in adaptive mode."
)
SAMPLING_DEPRECATED = ErrorTemplate("A31", "`{path}` is deprecated for this model.")
TEMPERATURE_WITH_TOP_P = ErrorTemplate(
    "A31", "`temperature` and `top_p` cannot both be specified for this model. Please use only one."
)
TOP_K_WITH_THINKING = ErrorTemplate("A31", "`top_k` must be unset when thinking is enabled or in adaptive mode.")
TOP_P_WITH_THINKING = ErrorTemplate(
    "A31", "`top_p` must be from 0.95 to 1, or unset, when thinking is enabled or in adaptive mode."
)
SAMPLING_RANGE = ErrorTemplate("A31", "{path}: range: 0..1")
TOO_MANY_MARKERS = ErrorTemplate("A32", "A maximum of 4 blocks with cache_control may be provided. Found {count}.")
MARKER_ORDER = ErrorTemplate(
    "A32",
    "{path}.cache_control.ttl: a ttl='1h' cache_control block must not come after a ttl='5m' cache_control "
    "block. Note that blocks are processed in the following order: `tools`, `system`, `messages`.",
)
MARKER_ON_EMPTY_TEXT = ErrorTemplate("A32", "cache_control cannot be set for empty text blocks")
MARKER_CONFLICT = ErrorTemplate("A32", "cache_control: the last block already has a marker with another ttl")

# System messages and tool changes
_DIRECTIVE = "; the directive-only form (content: [] with output_config) is accepted at any position"
NO_SYSTEM_ROLE = ErrorTemplate("A49", "role 'system' is not supported on this model")
SYSTEM_FIRST = ErrorTemplate(
    "A50", "{path}: use the top-level 'system' parameter for the initial system prompt" + _DIRECTIVE
)
SYSTEM_AFTER_ASSISTANT = ErrorTemplate(
    "A50",
    "{path}: role 'system' must follow a 'user' message or an 'assistant' message ending in a server tool "
    "result" + _DIRECTIVE,
)
SYSTEM_BEFORE_USER = ErrorTemplate(
    "A50", "{path}: role 'system' must precede an 'assistant' message or end the array" + _DIRECTIVE
)
SYSTEM_BLOCK_TYPE = ErrorTemplate(
    "A51", "{path}: role 'system' supports text, tool_addition, and tool_removal blocks only"
)
EMPTY_SYSTEM_MESSAGE = ErrorTemplate("A51", "{path}: system content must contain at least one block")
SYSTEM_ONLY_FIELD = ErrorTemplate("A53", "{path}: {field} is only permitted on role 'system' messages")
_TURN_SCOPED = "a turn-scoped system message"
_CLEAR_AT = " (clear_at: 'next_user_message')"
SCOPED_TEXT_ONLY = ErrorTemplate("A53", "{path}: " + _TURN_SCOPED + " supports text blocks only" + _CLEAR_AT)
SCOPED_FIELD = ErrorTemplate("A53", "{path}: {field} is not permitted on " + _TURN_SCOPED + _CLEAR_AT)
NO_TURN_EFFORT = ErrorTemplate(
    "A55", "output_config.effort requires a model that supports per-turn effort; this model does not"
)
EFFORT_CHANGE_NEEDS_THINKING = ErrorTemplate(
    "A55",
    "{path}: output_config.effort '{new}' differs from the '{old}' in effect before it; effort cannot "
    "change when thinking is disabled on this model. Use effort '{old}', or enable thinking.",
)
ALL_DEFERRED = ErrorTemplate("A59", "At least one tool must have defer_loading=false. All tools cannot be deferred.")

# Signatures and the prefix check
BAD_SIGNATURE = ErrorTemplate("B38", "{path}: Invalid `signature` in `thinking` block")
BAD_DATA = ErrorTemplate("B52", "{path}: Invalid `data` in `redacted_thinking` block")
RUN_MODIFIED = ErrorTemplate(
    "B49",
    "{path}: `thinking` or `redacted_thinking` blocks in the latest assistant message cannot be modified. "
    "These blocks must remain as they were in the original response.",
)
MISMATCH = ErrorTemplate(
    "B55",
    "{position}: Invalid `signature` in `thinking` block. The block is bound to a different conversation. "
    'Remove the block, or set `thinking.block_binding.prefix_mismatch_behavior` to "drop_block".{details}',
)
NEEDS_BETA = "That setting requires the `thinking-binding-controls-2026-08-01` value in the `anthropic-beta` header."
SYSTEM_DIFFERS = "The `system` prompt differs from the one this block was created with."
TOOLS_DIFFER = "The `tools` list differs from the one this block was created with."
BOTH_DIFFER = "The `system` prompt and the `tools` list both differ from when this block was created."
CONTENT_EDITED = "Content before this block differs from when it was created, first at `{path}`."
CONTENT_REWRITTEN = "Content before this block was rewritten since it was created, first at `{path}`."
CONTENT_MISSING = (
    "Content that preceded this block when it was created is missing from this request, starting at `{path}`."
)
CONTENT_INSERTED = (
    "This request has content before this block that was not present when it was created, first at `{path}`."
)
PREDECESSOR_MISSING = "The `thinking` block that preceded this one when it was created is missing from this request."

# Threads. The codes are the API's; the wording is ours.
THREAD_RESENT_FIELD = ErrorTemplate("T3", "{path}: not permitted when a thread is continued; the thread keeps it")
THREAD_FINGERPRINT = ErrorTemplate(
    "T4", "These fields differ from the thread's: {fields}", code="thread_fingerprint_mismatch"
)
THREAD_CONTINUED = ErrorTemplate("T5", "This message was already continued", code="thread_already_continued")
THREAD_IN_FLIGHT = ErrorTemplate("T5", "This message is being continued", code="thread_continue_in_flight")
THREAD_NOT_FOUND = ErrorTemplate("T6", "No thread is kept under this message id", 404, "thread_not_found")
THREAD_UNSUPPORTED = ErrorTemplate("T7", "Threads do not support this {path}", code="thread_unsupported_request")

# Tool changes, tool search and MCP
NO_TOOL_CHANGES = ErrorTemplate("A58", "tool_addition/tool_removal is not supported on this model")
UNRESOLVED_CHANGE = ErrorTemplate(
    "A58", "{path}: tool_addition/tool_removal references unknown tool '{name}'", code="tool_reference_unresolved"
)
NAME_CONFLICT = ErrorTemplate(
    "A58", "{path}: the name '{name}' belongs to another kind of tool", code="tool_name_conflict"
)
TOO_MANY_TOOLS = ErrorTemplate(
    "A58", "{path}: the available tools exceed {limit}", code="available_tools_limit_exceeded"
)
NOT_INLINE = ErrorTemplate("A57", "{path}: computer and browser tools cannot be defined in a message")
DEFERRED_MARKER = ErrorTemplate(
    "A59",
    "Tool '{name}' cannot have both defer_loading=true and cache_control set. Tools with defer_loading cannot use "
    "prompt caching.",
)
SEARCH_DEFERRED = ErrorTemplate("A60", "{path}: the tool search tool cannot have defer_loading=true")
UNRESOLVED_REFERENCE = ErrorTemplate("A60", "Tool reference '{name}' not found in available tools")
MCP_UNPAIRED = ErrorTemplate(
    "A61", "{path}: MCP server '{name}' needs one entry in `mcp_servers` and one `mcp_toolset`"
)

# Server tools
SERVER_RESULT_MISSING = ErrorTemplate(
    "A63", "{path}: `{name}` tool use with id `{id}` was found without a corresponding `{result}` block"
)
SERVER_TOOL_MISSING = ErrorTemplate(
    "A63", "{path}: `{name}` tool use with id `{id}` was found, but no `{name}` tool was provided"
)
PROGRAMMATIC_ANSWER = ErrorTemplate(
    "A64", "{path}: a programmatic tool call is answered only by `tool_result` blocks, with text content"
)
NO_CONTAINER = ErrorTemplate(
    "A64", "container_id is required when there are pending tool uses generated by code execution with tools."
)
CHANGE_IN_PAUSE = ErrorTemplate("A65", "{path}: tools cannot change while a turn is paused")

# Async tools. The API's documentation quotes a part of each message, and the rest is our wording.
WAIT_TOOL_MISSING = ErrorTemplate(
    "Y7", "{path}: a request with a running or late result needs an entry for the wait tool in `tools`."
)
WAIT_TOOL_REMOVED = ErrorTemplate(
    "Y7", "{path}: a request with a running or late result must leave the wait tool available after its last message."
)
NO_ASYNC_TOOLS = ErrorTemplate("Y8", "{model} does not support async tools.")
NO_ASYNC_FALLBACK = ErrorTemplate(
    "Y8", "{path}: {model}: this request uses async tools, which that model does not support."
)
NO_ASYNC_ADVISOR = ErrorTemplate("Y8", "{model} cannot be used as an advisor in a request that uses async tools.")
ASYNC_NOT_CUSTOM = ErrorTemplate(
    "Y9",
    '{path}: a `tool_result` can set `status: "running"`, or follow an earlier result of the same call, only when the '
    "call's tool is a custom tool that the request defines.",
)
ASYNC_PROGRAMMATIC = ErrorTemplate("Y9", "{path}: a `tool_result` for a call made by a program cannot be running.")
ASYNC_TOOL_REFERENCE = ErrorTemplate(
    "Y9", "{path}: a `tool_result` that holds a `tool_reference` block cannot be running or late."
)
STATUS_WITH_IS_ERROR = ErrorTemplate("Y10", "{path}: `status` and `is_error` cannot be sent together.")
EMPTY_FAILURE = ErrorTemplate("Y10", "{path}.tool_result: content cannot be empty if `is_error` is true")
NON_TEXT_FAILURE = ErrorTemplate("Y10", "{path}.tool_result: all content must be type `text` if `is_error` is true")
RESULT_AFTER_END = ErrorTemplate("Y11", "{path}: a `tool_result` for {id} was sent after the call ended.")
LATE_RESULT_MISPLACED = ErrorTemplate("Y11", "{path}: `tool_result` blocks must come before other content.")
ASYNC_COMPACTION = ErrorTemplate("Y12", "`compaction` cannot be used with a running or late `tool_result`.")
WAIT_TOOL_INLINE = ErrorTemplate("Y13", "{path}: the wait tool cannot be defined in a message")

# Resumption. The codes are the API's; the wording is ours.
_REQUEST_CHANGED = "resumption_request_changed"
RESUMPTION_CHANGED = ErrorTemplate("R3", "{path}: this differs from the paused request", code=_REQUEST_CHANGED)
RESUMPTION_MAX_TOKENS = ErrorTemplate("R10", "{path}: this is too low to resume the turn", code=_REQUEST_CHANGED)
TOKEN_INVALID = ErrorTemplate("R10", "{path}: this token is malformed", code="resumption_token_invalid")
TOKEN_UNUSABLE = ErrorTemplate(
    "R10",
    "{path}: this token has expired, is from another account or platform, or is in a batch",
    code="resumption_token_unusable",
)
TOKEN_REQUIRED = ErrorTemplate(
    "R10", "{path}: with `resumption` enabled, only a token continues this turn", code="resumption_token_required"
)

# Compaction and context editing
NO_COMPACTION = ErrorTemplate("A66", "{path}: compaction is not supported on this model")
COMPACTION_NEEDS_BETA = ErrorTemplate("A68", "{path}: this parameter requires anthropic-beta: compact-2026-09-04")
COMPACTION_CONFLICT = ErrorTemplate("A68", "{path}: not permitted together with {other}")
_COMPACTION = "{path}: `compaction` block "
COMPACTION_MISPLACED = ErrorTemplate(
    "A70",
    _COMPACTION + "must be sent first, in place of the messages it summarizes; remove those messages",
    code="compaction_block_misplaced",
)
COMPACTION_AMBIGUOUS = ErrorTemplate(
    "A70", _COMPACTION + "is one of several; send only the newest", code="compaction_block_ambiguous"
)
COMPACTION_CONTENT = ErrorTemplate(
    "A70", _COMPACTION + "`content` does not match its `signature`", code="compaction_content_mismatch"
)
COMPACTION_SIGNATURE = ErrorTemplate(
    "A70", _COMPACTION + "has an invalid `signature`", code="compaction_signature_invalid"
)
COMPACTION_TOOL_CHANGES = ErrorTemplate(
    "A70", _COMPACTION + "`tool_changes` does not match its `signature`", code="compaction_tool_changes_mismatch"
)
COMPACTION_MID_TURN = ErrorTemplate(
    "A70", "{path}: an unfinished assistant turn cannot be compacted", code="compaction_incomplete_turn"
)
NOTHING_TO_SUMMARIZE = ErrorTemplate(
    "A70", "{path}: there is nothing to summarize", code="compaction_nothing_to_summarize"
)
TRIGGER_TOO_LOW = ErrorTemplate("A74", "{path}: trigger.value must be at least 50000")
EMPTY_SUMMARY = ErrorTemplate("A75", _COMPACTION + "`content` must not be empty")
NO_STRATEGY = ErrorTemplate(
    "A75", "{path}: `compaction` blocks require a `compact_20260112` strategy in `context_management.edits`."
)
CLEAR_THINKING_LATE = ErrorTemplate("A80", "{path}: `clear_thinking_20251015` must be the first strategy in `edits`")
NO_THINKING_TO_CLEAR = ErrorTemplate(
    "A80", "`clear_thinking_20251015` strategy requires `thinking` to be enabled or adaptive"
)

# Fallback, files and other endpoints
BAD_FALLBACKS = ErrorTemplate("A83", "{path}: {reason}")
FILE_NOT_FOUND = ErrorTemplate("A92", "File `{id}` not found.", 404)
BAD_FILE_ID = ErrorTemplate("A92", "Invalid file source id")
NOT_DOWNLOADABLE = ErrorTemplate("A92", "An uploaded file cannot be downloaded", code="file_not_downloadable")
DOWNLOAD_FAILED = ErrorTemplate(
    "A93", "Unable to download the file. Please verify the URL and try again.", code="media_download_failed"
)
NOT_HTTPS = ErrorTemplate("A93", "Only HTTPS URLs are supported.")
NOT_IN_BATCH = ErrorTemplate("A94", "{path}: this value is not supported in a Message Batch")
BATCH_STATE = ErrorTemplate("A94", "This Message Batch has {state}")
