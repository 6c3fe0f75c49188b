"""The table of probes. Each is one request, with the answer that docs/rules/ specifies for it."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec import Raw

from thinkcheck.conformance import answers, edits, turns
from thinkcheck.conformance.answers import ACCEPTED, INVALID, MISMATCH, NOT_FOUND, RUN_MODIFIED, Response
from thinkcheck.conformance.edits import (
    Edit,
    append_value,
    delete_value,
    insert_value,
    join_thinking,
    map_run,
    map_value,
    omit_thinking,
    set_value,
    swap_thinking,
)
from thinkcheck.conformance.turns import (
    CACHE_CONTROL,
    CALL,
    DROP_BLOCK,
    EDIT_SECOND_PROMPT,
    EDIT_SYSTEM,
    FIRST,
    RESULT,
    SECOND,
    SYSTEM,
    THIRD,
    Turn,
    create_text,
    create_tool,
)
from thinkcheck.wire.betas import BINDING_CONTROLS


@dataclass(frozen=True, eq=False)
class Probe:
    rule: str
    description: str
    # The answer if each reply starts with its only run of thinking. A comparison uses the mock's actual answer.
    expected: str
    edits: tuple[Edit, ...]
    # The turn whose history is edited.
    turn: Turn = turns.THREE_REPLIES
    get_answer: Callable[[Response], str] = answers.get_outcome
    # Token counting cannot give the answer.
    needs_messages: bool = False
    uses_other_model: bool = False
    betas: tuple[str, ...] = (BINDING_CONTROLS,)
    query: str = ""


def _define_probe(rule: str, description: str, expected: str, *probe_edits: Edit, **options: Any) -> Probe:
    return Probe(rule, description, expected, probe_edits, **options)


def _accept(rule: str, description: str, *probe_edits: Edit, **options: Any) -> Probe:
    return Probe(rule, description, ACCEPTED, probe_edits, **options)


def _reject(rule: str, description: str, *probe_edits: Edit, **options: Any) -> Probe:
    return Probe(rule, description, MISMATCH, probe_edits, **options)


def _reject_at(rule: str, description: str, message_index: int, *probe_edits: Edit, **options: Any) -> Probe:
    expected = f"{MISMATCH} at messages.{message_index}.content.0"
    return Probe(rule, description, expected, probe_edits, get_answer=answers.get_failing_path, **options)


def _diagnose(rule: str, description: str, subject: str, *probe_edits: Edit) -> Probe:
    return Probe(rule, description, f"{MISMATCH} naming {subject}", probe_edits, get_answer=answers.get_diagnosis)


def _drop(rule: str, description: str, reason: str, indexes: list[int], *probe_edits: Edit, **options: Any) -> Probe:
    """Return a probe whose response lists the thinking of the messages at `indexes` as dropped."""
    entries = ", ".join(f"thinking_dropped messages.{index}.content.0 {reason}_binding_mismatch" for index in indexes)
    options |= {"get_answer": answers.get_transformations, "needs_messages": True}
    return Probe(rule, description, f"{ACCEPTED} with [{entries}]", probe_edits, **options)


def _use_cache(rule: str, description: str, use: str, *probe_edits: Edit) -> Probe:
    """Return a probe that follows a request with breakpoints in `system` and `messages`, at the same effort."""
    all_edits = (_KEEP_EFFORT, omit_thinking(FIRST), *probe_edits)
    expected = f"{ACCEPTED} with cache {use}"
    return Probe(rule, description, expected, all_edits, turns.CACHED, answers.get_cache_use, needs_messages=True)


def _set_system_blocks(*texts: str) -> Edit:
    return set_value("system", list(map(create_text, texts)))


_GREETING, _INPUT = "messages.0.content.0", f"{CALL}.input"
_EDIT_GREETING = set_value(f"{_GREETING}.text", "Good evening.")
_EDIT_TOOL = set_value("tools.0.description", "Search.")
_EDIT_DEFERRED_TOOL = set_value("tools.2.description", "Draw.")
_REVERSE_TOOLS = map_value("tools", lambda tools: tools[::-1])
_UNKNOWN_FIELD = set_value(f"{_GREETING}.annotations", [])
_UNKNOWN_MODEL = set_value("model", "no-such-model")
_KEEP_EFFORT = set_value("output_config", {"effort": turns.FIRST_EFFORT})
_STREAM = set_value("stream", True)
_LATE_RESULT = {"type": "tool_result", "tool_use_id": turns.CALL_ID, "content": "A drink."}
_ATTRIBUTION = "x-anthropic-billing-header: cc_version=1.0.0; cc_entrypoint=cli;"

# If an endpoint answers both as expected, it runs the prefix check.
CONTROLS = (_accept("B2", "resend the history unchanged"), _reject("B4", "edit `system`", EDIT_SYSTEM))
COUNT_RULE = "B81"

_PREFIX_PROBES = (
    _reject("B1", "insert text before a block", insert_value(f"messages.{THIRD}.content.0", create_text("So."))),
    _accept("B2", "rewind to the first reply", map_value("messages", lambda messages: messages[:SECOND])),
    _accept("B3", "edit the prompt after the last block", set_value("messages.-1.content.-1.text", "Thanks.")),
    _reject_at("B4", "edit the prompt between two blocks", SECOND, EDIT_SECOND_PROMPT),
    _reject_at("B5", "undo the edit under which a block was issued", THIRD, turn=turns.AFTER_DROP),
    _accept("B8", "change the effort", set_value("output_config", {"effort": "low"})),
    _reject("B20", "edit the first message", _EDIT_GREETING),
    _reject("B20", "shorten a tool result", set_value(f"{RESULT}.content", "No.")),
    _reject("B20", "insert a message", insert_value("messages.0", {"role": "user", "content": "Hello."})),
)
_VALUE_PROBES = (
    _accept("B10", "reorder the keys of a tool input", map_value(_INPUT, lambda value: dict(reversed(value.items())))),
    _reject("B10", "reorder an array in a tool input", set_value(f"{_INPUT}.tags", ["b", "a"])),
    _accept("B11", "send 1 as 1.0", set_value(f"{_INPUT}.limit", 1.0)),
    _accept("B11", "send 1 as 1e0", set_value(f"{_INPUT}.limit", Raw(b"1e0"))),
    _reject("B11", 'send 1 as "1"', set_value(f"{_INPUT}.limit", "1")),
    _reject("B11", "send 1 as true", set_value(f"{_INPUT}.limit", True)),
    _accept("B12", "add `cache_control` to a block", set_value(f"{_GREETING}.cache_control", CACHE_CONTROL)),
    _reject("B12", "add `cache_control` to a tool input", set_value(f"{_INPUT}.cache_control", CACHE_CONTROL)),
    _reject(
        "B12",
        "add a schema property named `cache_control`",
        set_value("tools.0.input_schema.properties.cache_control", {"type": "string"}),
    ),
    _accept("B13", "send `system` as a text block", _set_system_blocks(SYSTEM)),
    _accept("B13", "send a tool result as a block", map_value(f"{RESULT}.content", lambda text: [create_text(text)])),
    _accept("B14", "add whitespace around a text", map_value(f"{_GREETING}.text", lambda text: f" {text}\n")),
    _reject("B14", "double a space in a text", map_value(f"{_GREETING}.text", lambda text: text.replace(" ", "  "))),
    _reject("B14", "append a space to a tool input", map_value(f"{_INPUT}.query", lambda text: f"{text} ")),
    _reject("B14", "append a space to a description", map_value("tools.0.description", lambda text: f"{text} ")),
    _reject(
        "B14",
        "decompose an accented letter",
        map_value("messages.0.content.1.text", lambda text: unicodedata.normalize("NFD", text)),
    ),
    _accept("B15", "add a whitespace-only text block", append_value("messages.0.content", create_text("\n"))),
    _reject(
        "B16",
        "join two text blocks",
        map_value("messages.0.content", lambda blocks: [create_text("\n".join(block["text"] for block in blocks))]),
    ),
    _reject("B16", "reorder two text blocks", map_value("messages.0.content", lambda blocks: blocks[::-1])),
    _accept("B17", "add `citations: null`", set_value("messages.1.content.0.citations", None)),
    _accept("B17", "add `citations: []`", set_value("messages.1.content.0.citations", [])),
    _accept("B17", "add `is_error: false`", set_value(f"{RESULT}.is_error", False)),
    _reject("B17", "add a null to a tool input", set_value(f"{_INPUT}.page", None)),
    _define_probe("B18", "add an unknown field to a text", INVALID, _UNKNOWN_FIELD),
)
_MESSAGE_PROBES = (
    _accept("B19", "split a user message", edits.split_message(0)),
    _accept("B19", "split an assistant message", edits.split_message(1)),
    _reject(
        "B21",
        "rewrite an id in a call and its result",
        set_value(f"{CALL}.id", "toolu_01other"),
        set_value(f"{RESULT}.tool_use_id", "toolu_01other"),
    ),
    _reject("B21", "rename a call", set_value(f"{CALL}.name", "clock")),
    _accept("B21", "add `caller` to a call", set_value(f"{CALL}.caller", {"type": "direct"})),
    _reject("B22", "remove a system message", delete_value("messages.3"), turn=turns.SYSTEM_MESSAGE),
    _accept("B22", 'add `clear_at: "never"`', set_value("messages.3.clear_at", "never"), turn=turns.SYSTEM_MESSAGE),
    _accept("B31", "add an attribution block first in `system`", _set_system_blocks(_ATTRIBUTION, SYSTEM)),
    _reject("B31", "add an attribution block last in `system`", _set_system_blocks(SYSTEM, _ATTRIBUTION)),
    _reject("B31", "add an attribution line to a `system` string", set_value("system", f"{_ATTRIBUTION}\n{SYSTEM}")),
)
_TOOL_PROBES = (
    _accept("B23", "reorder the tools", _REVERSE_TOOLS),
    _reject("B24", "add a tool", append_value("tools", create_tool("plot"))),
    _reject("B24", "remove a tool", delete_value("tools.1")),
    _reject("B24", "edit a description", _EDIT_TOOL),
    _accept("B24", "set `tool_choice` to none", set_value("tool_choice", {"type": "none"})),
    _accept("B25", 'add `type: "custom"`', set_value("tools.0.type", "custom")),
    _accept("B25", "add an empty description", set_value("tools.1.description", "")),
    _accept("B25", "add `strict: false`", set_value("tools.0.strict", False)),
    _accept("B25", "add `required: null`", set_value("tools.0.input_schema.required", None)),
    _accept("B25", "add `eager_input_streaming: false`", set_value("tools.0.eager_input_streaming", False)),
    _accept("B26", "edit a deferred tool before any reference", _EDIT_DEFERRED_TOOL, turn=turns.DEFERRED_TOOL),
    # The system message is part of the user's turn (B84).
    _reject_at("B26", "edit a deferred tool after its reference", SECOND, _EDIT_DEFERRED_TOOL, turn=turns.ADDED_TOOL),
    _reject("B27", "stop deferring a tool", delete_value("tools.2.defer_loading"), turn=turns.DEFERRED_TOOL),
    _reject("B28", "remove a `tool_addition`", delete_value("messages.5"), turn=turns.ADDED_TOOL),
)
_ASYNC_PROBES = (
    _accept(
        "Y10",
        "add `is_error: null` to a running result",
        set_value(f"{RESULT}.is_error", None),
        turn=turns.RUNNING_CALL,
    ),
    _accept(
        "Y15", "append a late result", insert_value("messages.-1.content.0", _LATE_RESULT), turn=turns.RUNNING_CALL
    ),
    _reject("Y15", "replace a running result", set_value(RESULT, _LATE_RESULT), turn=turns.RUNNING_CALL),
    _reject("Y16", 'remove `status: "running"`', delete_value(f"{RESULT}.status"), turn=turns.RUNNING_CALL),
    _accept("Y16", 'add `status: "completed"`', set_value(f"{RESULT}.status", "completed")),
    _accept(
        "Y16",
        'send `is_error` as `status: "failed"`',
        delete_value(f"{RESULT}.is_error"),
        set_value(f"{RESULT}.status", "failed"),
        turn=turns.FAILED_CALL,
    ),
    _reject("Y17", "add the wait tool", turns.ADD_WAIT_TOOL),
    _define_probe(
        "Y14", "remove the wait tool that a result needs", INVALID, delete_value("tools.-1"), turn=turns.RUNNING_CALL
    ),
)
_CACHE_PROBES = (
    _use_cache("C1", "resend a cached prefix", "read"),
    _use_cache("C11", "reorder the tools of a cached prefix", "write", _REVERSE_TOOLS),
    _use_cache(
        "C14", "change the effort of a cached prefix", "read and write", set_value("output_config.effort", "low")
    ),
    _use_cache(
        "C19", "send a cached `system` block as a string", "read", map_value("system", lambda blocks: blocks[0]["text"])
    ),
    _use_cache(
        "C19",
        "append a space to a cached text",
        "read and write",
        map_value(f"{_GREETING}.text", lambda text: f"{text} "),
    ),
    _define_probe(
        "C7",
        "add a top-level `1h` breakpoint after a `5m` one",
        INVALID,
        set_value(f"{_GREETING}.cache_control", CACHE_CONTROL),
        set_value("cache_control", CACHE_CONTROL | {"ttl": "1h"}),
        needs_messages=True,
    ),
)
_CHAIN_PROBES = (
    _accept("B36", "add text to an empty block", edits.append_thinking_text(FIRST, has_text=False)),
    _accept("B37", "edit the text of a block", edits.append_thinking_text(SECOND, has_text=True)),
    _accept("B41", "omit the oldest block", omit_thinking(FIRST)),
    _accept("B41", "omit the newest block", omit_thinking(THIRD)),
    _accept("B41", "omit all blocks", omit_thinking(FIRST, SECOND, THIRD)),
    _reject_at("B42", "omit a block between two others", THIRD, omit_thinking(SECOND)),
    _reject("B43", "swap two blocks", swap_thinking(FIRST, SECOND)),
    _reject_at("B44", "restore a block that a later one was issued without", THIRD, turn=turns.WITHOUT_NEWEST),
    _accept("B44", "restore the oldest block", turn=turns.WITHOUT_OLDEST),
    _drop(
        "B45",
        "resend a block that was issued after a drop",
        "prefix",
        [SECOND],
        EDIT_SECOND_PROMPT,
        DROP_BLOCK,
        turn=turns.AFTER_DROP,
    ),
    _accept("B46", "delete the dropped block", EDIT_SECOND_PROMPT, omit_thinking(SECOND), turn=turns.AFTER_DROP),
)
_RUN_PROBES = (
    _define_probe(
        "B48", "omit the start of a run", RUN_MODIFIED, map_run(FIRST, lambda run: run[1:]), turn=turns.PROGRESS_UPDATE
    ),
    _define_probe(
        "B48", "omit the end of a run", RUN_MODIFIED, map_run(FIRST, lambda run: run[:1]), turn=turns.PROGRESS_UPDATE
    ),
    _define_probe(
        "B49", "reorder a run", RUN_MODIFIED, map_run(FIRST, lambda run: run[::-1]), turn=turns.PROGRESS_UPDATE
    ),
    _define_probe("B49", "make two runs adjacent", RUN_MODIFIED, join_thinking(FIRST, SECOND)),
    _define_probe(
        "B49", "make two runs adjacent, with `drop_block`", RUN_MODIFIED, join_thinking(FIRST, SECOND), DROP_BLOCK
    ),
)
_MODEL_PROBES = (
    _accept("B47", "switch models and back", turn=turns.SWITCHED_BACK),
    _reject("B47", "omit the other model's block between two others", omit_thinking(SECOND), turn=turns.SWITCHED_BACK),
    _accept("B7", "edit the prompt before only the other model's block", EDIT_SECOND_PROMPT, turn=turns.SWITCHED),
    _accept("B93", "edit `system`, and switch models", EDIT_SYSTEM, turn=turns.ONE_REPLY, uses_other_model=True),
    _drop("B96", "send a block to the other model", "model", [FIRST], turn=turns.ONE_REPLY, uses_other_model=True),
    _drop("B96", "resend the other model's block", "model", [], turn=turns.SWITCHED),
)
_RESPONSE_PROBES = (
    _accept("B56", "edit `system`, with `drop_block`", EDIT_SYSTEM, DROP_BLOCK),
    _define_probe("B64", "send `block_binding` without its beta", INVALID, betas=()),
    _accept(
        "B66",
        "name the setting `mismatch_behavior`",
        set_value("thinking.block_binding", {"mismatch_behavior": "error"}),
    ),
    _accept("B67", "omit the `type` of `thinking`", delete_value("thinking.type")),
    _drop("B71", "resend the history unchanged", "prefix", []),
    _drop("B72", "edit a prompt, with `drop_block`", "prefix", [SECOND, THIRD], EDIT_SECOND_PROMPT, DROP_BLOCK),
    _drop("B42", "omit a middle block, with `drop_block`", "prefix", [THIRD], omit_thinking(SECOND), DROP_BLOCK),
    _drop("B79", "drop a block in a stream", "prefix", [FIRST], EDIT_SYSTEM, DROP_BLOCK, _STREAM, turn=turns.ONE_REPLY),
    _reject("B80", "edit `system` in a streaming request", EDIT_SYSTEM, _STREAM, needs_messages=True),
    _define_probe(
        "B83",
        "edit `system`, and read the mismatch header",
        f"{MISMATCH} with kind=system_changed",
        EDIT_SYSTEM,
        get_answer=answers.get_mismatch_kind,
        needs_messages=True,
    ),
    _reject_at("B84", "split a message, and edit `system`", FIRST, edits.split_message(0), EDIT_SYSTEM),
    _diagnose("B86", "edit `system` and a tool", "system and tools", EDIT_SYSTEM, _EDIT_TOOL),
    _diagnose("B86", "edit the first message", _GREETING, _EDIT_GREETING),
    _diagnose("B86", "omit a block between two others", "thinking", omit_thinking(SECOND)),
    _diagnose("B88", "edit `system` and a message", "system", EDIT_SYSTEM, _EDIT_GREETING),
    _diagnose(
        "B88",
        "edit a prompt after a gap",
        f"messages.{SECOND - 1}.content.0",
        EDIT_SECOND_PROMPT,
        omit_thinking(SECOND),
    ),
    _diagnose("B88", "swap two blocks", "nothing", swap_thinking(FIRST, SECOND)),
)
_ORDER_PROBES = (
    _define_probe("B91", "add an unknown field, and edit `system`", INVALID, _UNKNOWN_FIELD, EDIT_SYSTEM),
    _define_probe(
        "B92",
        "make two later runs adjacent, and edit `system`",
        RUN_MODIFIED,
        join_thinking(SECOND, THIRD),
        EDIT_SYSTEM,
    ),
    _define_probe("A18", "send an unknown field to an unknown model", INVALID, _UNKNOWN_FIELD, _UNKNOWN_MODEL),
    _define_probe("A18", "omit a tool result for an unknown model", NOT_FOUND, delete_value(RESULT), _UNKNOWN_MODEL),
    _define_probe("A18", "omit a tool result before a block", INVALID, delete_value(RESULT)),
    _define_probe(
        "A19",
        "split a message, and omit a later tool result",
        f"{INVALID} at messages.3",
        delete_value(RESULT),
        edits.split_message(0),
        get_answer=answers.get_failing_message,
    ),
    _define_probe(
        "R14",
        "edit `system` in a resuming request",
        f"{INVALID} as resumption_request_changed",
        _KEEP_EFFORT,
        EDIT_SYSTEM,
        turn=turns.PAUSED,
        get_answer=answers.get_error_code,
        needs_messages=True,
    ),
    _reject("A6", "edit `system`, with `?beta=true`", EDIT_SYSTEM, query="?beta=true"),
    _accept("T8", "resend a thread's history without the thread", turn=turns.THREAD_CONTINUED),
    _reject(
        "T8", "edit the start of a thread's history", _EDIT_GREETING, omit_thinking(FIRST), turn=turns.THREAD_CONTINUED
    ),
)

PROBES = (
    *_PREFIX_PROBES,
    *_VALUE_PROBES,
    *_MESSAGE_PROBES,
    *_TOOL_PROBES,
    *_ASYNC_PROBES,
    *_CACHE_PROBES,
    *_CHAIN_PROBES,
    *_RUN_PROBES,
    *_MODEL_PROBES,
    *_RESPONSE_PROBES,
    *_ORDER_PROBES,
)
