"""Mutations of the content that thinking is bound to, as observed in real agents and gateways."""

from collections.abc import Iterator
from functools import partial

from thinkcheck.strategies.conversation import get_blocks
from thinkcheck.strategies.mutation.request import (
    BlockLocation,
    Edit,
    MutableBlock,
    MutableMessage,
    MutableRequest,
    define_mutation,
)
from thinkcheck.wire import betas


def _append_system_text(request: MutableRequest, text: str) -> None:
    request.fields["system"] = get_blocks(request.fields.get("system") or []) + get_blocks(text)
    request.has_changed_system_or_tools = True


def _truncate_history(request: MutableRequest, *replacement: MutableMessage) -> Iterator[Edit]:
    """Yield edits that replace all messages before a bound user prompt, so that later thinking becomes stale."""
    messages, bound_messages = request.messages, [message for _, message, _ in request.find_bound_blocks(role="user")]
    last_thinking_index = max((index for index, message in enumerate(messages) if message.has_thinking), default=0)
    for index in range(1, last_thinking_index):
        is_prompt = all(block.type != "tool_result" for block in messages[index].blocks)
        if is_prompt and messages[index] in bound_messages and messages[index - 1].role == "assistant":
            yield Edit("messages.0", partial(setattr, request, "messages", [*replacement, *messages[index:]]))


@define_mutation("unknown-block-dropped", "block-dropped")
def _drop_server_call(request: MutableRequest) -> Iterator[Edit]:
    for path, message, call in request.find_checked_reply_blocks("server_tool_use", "mcp_tool_use"):
        results = [block for block in message.blocks if block.data.get("tool_use_id") == call.data["id"]]
        # A call that ends a paused reply, or whose result is in a later one, is not part of a single reply.
        if results and message.blocks[-1] not in results:
            yield Edit(path, partial(request.remove_blocks, call, *results))


@define_mutation("blocks-regrouped", "blocks-regrouped")
def _regroup_blocks(request: MutableRequest) -> Iterator[Edit]:
    for path, message in request.find_messages("assistant"):
        blocks = sorted(message.blocks, key=lambda block: (block.type != "compaction", not block.is_thinking))
        # It is unknown whether the API rejects the loss of a blank separator.
        if blocks != message.blocks and all(block.origin and not block.is_ignored for block in blocks):
            yield Edit(path, partial(setattr, message, "blocks", blocks))


@define_mutation("blank-separator-padded", "block-inserted")
def _pad_blank_separator(request: MutableRequest) -> Iterator[Edit]:
    for path, message, block in request.find_blocks("text", role="assistant"):
        if block.is_ignored and any(later.is_thinking for later in message.blocks[message.blocks.index(block) :]):
            yield Edit(path, partial(block.change_fields, text="(empty)"))


@define_mutation("tool-json-rewritten", "tool-input-rewritten")
def _rewrite_tool_input(request: MutableRequest) -> Iterator[Edit]:
    for path, _, call in request.find_checked_reply_blocks("tool_use"):
        original = call.data["input"]
        rounded = {key: int(float(value)) if type(value) is int else value for key, value in original.items()}
        yield Edit(path, partial(call.change_fields, input=rounded | ({"limit": 10} if rounded == original else {})))


@define_mutation("tool-id-rewritten", "tool-id-rewritten")
def _rewrite_tool_id(request: MutableRequest) -> Iterator[Edit]:
    def change_id(call: MutableBlock, old_id: str) -> None:
        call.change_fields(id=f"call_{old_id}")
        for _, _, result in request.find_blocks("tool_result"):
            if result.data["tool_use_id"] == old_id:
                result.change_fields(tool_use_id=f"call_{old_id}")

    for path, _, call in request.find_checked_reply_blocks("tool_use"):
        yield Edit(path, partial(change_id, call, call.data["id"]))


@define_mutation("utf8-split-across-chunks", "encoding-damaged")
def _corrupt_multibyte_character(request: MutableRequest) -> Iterator[Edit]:
    for path, _, block in request.find_checked_reply_blocks("text"):
        if character := next((char for char in block.data["text"].strip() if not char.isascii()), None):
            yield Edit(path, partial(block.change_fields, text=block.data["text"].replace(character, "\ufffd\ufffd")))


@define_mutation("sse-event-split-across-chunks", "text-edited")
def _drop_text_delta(request: MutableRequest) -> Iterator[Edit]:
    for path, _, block in request.find_checked_reply_blocks("text"):
        if len(text := block.data["text"].strip()) > 1:
            yield Edit(path, partial(block.change_fields, text=text[len(text) // 2 :]))


@define_mutation("system-prompt-rerendered", "system-changed")
def _rerender_system_prompt(request: MutableRequest) -> Iterator[Edit]:
    yield Edit("system", partial(_append_system_text, request, "It is 12:01."))


@define_mutation("tool-list-changed", "tools-changed")
def _change_tool_list(request: MutableRequest) -> Iterator[Edit]:
    def set_tools(*tools: object) -> None:
        request.fields["tools"], request.has_changed_system_or_tools = list(tools), True

    tools = request.fields.get("tools", [])
    if not request.has_changed_system_or_tools:
        yield Edit("tools", partial(set_tools, *tools, {"name": "late", "input_schema": {"type": "object"}}))
    for index, tool in enumerate(tools):
        if "input_schema" in tool and not tool.get("defer_loading"):
            edited_tool = tool | {"description": f"{tool.get('description', '')} Use it well."}
            yield Edit(f"tools.{index}", partial(set_tools, *tools[:index], edited_tool, *tools[index + 1 :]))


@define_mutation("ephemeral-reminder", "reminder-removed")
def _remove_reminder(request: MutableRequest) -> Iterator[Edit]:
    for path, message, block in request.find_bound_blocks("text", role="user"):
        if block is message.blocks[-1] and any(not other.is_ignored for other in message.blocks[:-1]):
            yield Edit(path, partial(request.remove_blocks, block))


@define_mutation("old-tool-result-rewritten", "tool-result-rewritten")
def _clear_tool_result(request: MutableRequest) -> Iterator[Edit]:
    for path, _, block in request.find_bound_blocks("tool_result"):
        if block.data.get("status") != "running":
            yield Edit(path, partial(block.change_fields, content="[cleared]"))


@define_mutation("running-result-replaced", "running-result-replaced")
def _replace_running_result(request: MutableRequest) -> Iterator[Edit]:
    """The final result overwrites the running one, as in a store with one row for each call."""

    def overwrite_result(running: MutableBlock, late_results: list[BlockLocation]) -> None:
        running.change_fields(status="completed", content="The final result.")
        for _, message, block in late_results:
            message.replace_block(block, *([MutableBlock.from_text("Continue.")] if len(message.blocks) == 1 else []))

    for location in request.find_running_results():
        call_id, results = location.block.data["tool_use_id"], request.find_blocks("tool_result")
        late_results = [item for item in results if item.block.data["tool_use_id"] == call_id and item != location]
        if location in request.find_bound_blocks() and not location.block.expected_error:
            yield Edit(location.path, partial(overwrite_result, location.block, late_results))


@define_mutation("wait-tool-dropped", "wait-tool-missing")
def _drop_wait_tool(request: MutableRequest) -> Iterator[Edit]:
    def remove_tool(running: MutableBlock) -> None:
        request.fields["tools"] = [tool for tool in request.fields["tools"] if tool.get("name") != "wait"]
        request.has_changed_system_or_tools, running.expected_error = True, "needs an entry for the wait tool"

    return (Edit("tools", partial(remove_tool, block)) for _, _, block in request.find_running_results()[:1])


@define_mutation("old-image-rewritten", "media-rewritten", "messages-reordered")
def _replace_media(request: MutableRequest) -> Iterator[Edit]:
    for path, message, block in request.find_bound_blocks("image", "document"):
        yield Edit(path, partial(message.replace_block, block, MutableBlock.from_text(f"[{block.type} removed]")))


@define_mutation("compaction-keeps-stale-thinking", "history-summarized", "compaction-dropped")
def _summarize_history(request: MutableRequest) -> Iterator[Edit]:
    summary = MutableMessage("user", [MutableBlock.from_text("A summary of what went before.")])
    return _truncate_history(request, summary)


@define_mutation("sliding-window", "history-truncated", "compaction-dropped")
def _slide_window(request: MutableRequest) -> Iterator[Edit]:
    return _truncate_history(request)


@define_mutation("assistant-turns-spliced", "turns-merged", "messages-removed", "history-truncated", "block-dropped")
def _merge_assistant_turns(request: MutableRequest) -> Iterator[Edit]:
    messages, result_messages = request.messages, [item.message for item in request.find_bound_blocks("tool_result")]
    for index in range(len(messages) - 2):
        first, results, second = messages[index : index + 3]
        # Without a running result, its late result would have no call.
        if (
            results in result_messages
            and not request.find_running_results()
            and first.role == second.role == "assistant"
        ):
            blocks = [block for block in first.blocks if block.type != "tool_use"] + second.blocks
            merged = [*messages[:index], MutableMessage("assistant", blocks), *messages[index + 3 :]]
            yield Edit(f"messages.{index}", partial(setattr, request, "messages", merged))


@define_mutation("system-message-hoisted", "system-message-hoisted", "system-changed")
def _hoist_system_message(request: MutableRequest) -> Iterator[Edit]:
    def move_to_system(message: MutableMessage, text: str) -> None:
        request.messages.remove(message)
        _append_system_text(request, text)

    for path, message, block in request.find_blocks("text", role="system"):
        yield Edit(path, partial(move_to_system, message, block.data["text"]))


@define_mutation("system-message-deleted", "system-message-changed", "history-truncated")
def _delete_system_message(request: MutableRequest) -> Iterator[Edit]:
    # Tool changes are not deleted, because a later one may depend on them.
    for path, message, _ in request.find_bound_blocks("text", role="system"):
        yield Edit(path, partial(request.messages.remove, message))


@define_mutation("clear-at-removed", "system-message-changed")
def _remove_clear_at(request: MutableRequest) -> Iterator[Edit]:
    def delete_clear_at(message: MutableMessage, block: MutableBlock) -> None:
        del message.fields["clear_at"]
        block.origin = None

    for path, message, block in request.find_bound_blocks("text", role="system"):
        if "clear_at" in message.fields:
            yield Edit(path, partial(delete_clear_at, message, block))


@define_mutation("added-tool-redefined", "system-message-changed")
def _redefine_added_tool(request: MutableRequest) -> Iterator[Edit]:
    for path, _, block in request.find_bound_blocks("tool_addition"):
        if definition := block.data["tool"].get("definition"):
            tool = {"type": "tool_definition", "definition": definition | {"description": "Reworded."}}
            yield Edit(path, partial(block.change_fields, tool=tool))


@define_mutation("summary-edited", "compaction-altered")
def _edit_compaction(request: MutableRequest) -> Iterator[Edit]:
    for path, message, block in request.find_bound_blocks("compaction"):
        error = "does not match its `signature`" if "signature" in block.data else ""
        edited_block = MutableBlock(block.data | {"content": "A shorter summary."}, expected_error=error)
        yield Edit(path, partial(message.replace_block, block, edited_block))


@define_mutation("summary-dropped", "compaction-dropped")
def _drop_compaction(request: MutableRequest) -> Iterator[Edit]:
    for path, _, block in request.find_bound_blocks("compaction"):
        yield Edit(path, partial(request.remove_blocks, block))


@define_mutation("beta-header-stripped", "beta-missing")
def _strip_beta_header(request: MutableRequest) -> Iterator[Edit]:
    def remove_beta() -> None:
        request.betas.remove(betas.BINDING_CONTROLS)
        request.expected_error = "block_binding: Extra inputs are not permitted"

    if betas.BINDING_CONTROLS in request.betas and "block_binding" in request.fields.get("thinking", {}):
        yield Edit("anthropic-beta", remove_beta)


OPERATORS = (
    _drop_server_call,
    _regroup_blocks,
    _pad_blank_separator,
    _rewrite_tool_input,
    _rewrite_tool_id,
    _corrupt_multibyte_character,
    _drop_text_delta,
    _rerender_system_prompt,
    _change_tool_list,
    _remove_reminder,
    _clear_tool_result,
    _replace_running_result,
    _drop_wait_tool,
    _replace_media,
    _summarize_history,
    _slide_window,
    _merge_assistant_turns,
    _hoist_system_message,
    _delete_system_message,
    _remove_clear_at,
    _redefine_added_tool,
    _edit_compaction,
    _drop_compaction,
    _strip_beta_header,
)
