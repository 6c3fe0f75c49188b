"""Mutations that the API's comparison ignores. A finding for one of them is a false positive."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from thinkcheck.strategies.conversation import omit_keys
from thinkcheck.strategies.mutation.request import Edit, MutableBlock, MutableMessage, MutableRequest, define_mutation
from thinkcheck.wire.codec import JSON

_MAX_EXACT_FLOAT = 2**53
_BLOCK_DEFAULTS: dict[str, JSON] = {
    "text": {"citations": None, "cache_control": None},
    "tool_result": {"is_error": False},
    "tool_use": {"caller": None},
}
_TOOL_DEFAULTS: JSON = {"type": "custom", "strict": False, "input_examples": [], "allowed_callers": ["direct"]}
_DIRECT_CALLER = {"type": "direct"}


def _reencode_value(value: Any) -> Any:
    """Return `value` with keys in reverse order at every depth, and with `1` and `1.0` exchanged."""
    if isinstance(value, dict):
        return {key: _reencode_value(value[key]) for key in reversed(value)}
    if isinstance(value, list):
        return list(map(_reencode_value, value))
    if type(value) in (int, float) and abs(value) < _MAX_EXACT_FLOAT and value == int(value):
        return float(value) if type(value) is int else int(value)
    return value


@define_mutation("unchanged")
def _change_nothing(request: MutableRequest) -> Iterator[Edit]:
    yield Edit("", lambda: None)


@define_mutation("keys-sorted")
def _sort_keys(request: MutableRequest) -> Iterator[Edit]:
    return Edit.from_rewrite(request.find_blocks(), lambda data: dict(sorted(data.items())))


@define_mutation("json-respelt")
def _reencode_tool_call(request: MutableRequest) -> Iterator[Edit]:
    return Edit.from_rewrite(request.find_blocks("tool_use"), _reencode_value)


@define_mutation("defaults-spelt-out")
def _add_block_defaults(request: MutableRequest) -> Iterator[Edit]:
    # The API rejects `is_error` together with `status` (Y10).
    locations = [location for location in request.find_blocks(*_BLOCK_DEFAULTS) if "status" not in location.block.data]
    return Edit.from_rewrite(locations, lambda data: _BLOCK_DEFAULTS[data["type"]] | data)


@define_mutation("status-respelt")
def _convert_result_status(request: MutableRequest) -> Iterator[Edit]:
    def convert_status(data: JSON) -> JSON:
        if "status" in data:
            return omit_keys(data, "status") | {"is_error": data["status"] == "failed"}
        return omit_keys(data, "is_error") | {"status": "failed" if data.get("is_error") else "completed"}

    # Only a client of async tools knows `status`.
    results = request.find_blocks("tool_result") if request.find_running_results() else []
    return Edit.from_rewrite([item for item in results if item.block.data.get("status") != "running"], convert_status)


@define_mutation("tool-defaults-spelt-out")
def _add_tool_defaults(request: MutableRequest) -> Iterator[Edit]:
    tools = {f"tools.{index}": tool for index, tool in enumerate(request.fields.get("tools", []))}
    tools |= {path: block.data["tool"].get("definition", {}) for path, _, block in request.find_blocks("tool_addition")}
    for path, tool in tools.items():
        if "input_schema" in tool:
            schema = {"properties": None, "required": None} | tool["input_schema"]
            yield Edit(path, partial(tool.update, _TOOL_DEFAULTS | tool, input_schema=schema))


@define_mutation("direct-caller-dropped")
def _drop_direct_caller(request: MutableRequest) -> Iterator[Edit]:
    calls = [call for call in request.find_blocks("tool_use") if call.block.data.get("caller") == _DIRECT_CALLER]
    return Edit.from_rewrite(calls, lambda data: omit_keys(data, "caller"))


@define_mutation("code-caller-dropped")
def _drop_code_caller(request: MutableRequest) -> Iterator[Edit]:
    calls = [call for call in request.find_blocks() if call.block.data.get("caller") not in (None, _DIRECT_CALLER)]
    return Edit.from_rewrite(calls, lambda data: omit_keys(data, "caller"))


@define_mutation("text-trimmed-or-padded")
def _trim_or_pad_text(request: MutableRequest) -> Iterator[Edit]:
    locations = [location for location in request.find_blocks("text") if not location.block.is_ignored]
    yield from Edit.from_rewrite(locations, lambda data: data | {"text": data["text"].strip(" \t\r\n")})
    yield from Edit.from_rewrite(locations, lambda data: data | {"text": f" {data['text']}\n"})


@define_mutation("blank-text-added")
def _add_blank_text(request: MutableRequest) -> Iterator[Edit]:
    for path, message in request.find_messages("user"):
        yield Edit(path, partial(message.blocks.append, MutableBlock.from_text(" \n")))


@define_mutation("string-for-text-block")
def _toggle_string_content(request: MutableRequest) -> Iterator[Edit]:
    for path, message, _ in request.find_blocks("text"):
        if len(message.blocks) == 1:
            yield Edit(path, partial(setattr, message, "prefers_string", not message.prefers_string))


@define_mutation("user-message-split")
def _split_user_message(request: MutableRequest) -> Iterator[Edit]:
    def split_message(message: MutableMessage) -> None:
        request.messages.insert(request.messages.index(message) + 1, MutableMessage("user", [message.blocks.pop()]))

    for path, message in request.find_messages("user"):
        blocks = message.blocks
        if len(blocks) > 1 and blocks[-1].type == "text" and not any(block.is_ignored for block in blocks):
            yield Edit(path, partial(split_message, message))


@define_mutation("cache-marker-moved")
def _move_cache_marker(request: MutableRequest) -> Iterator[Edit]:
    def move_marker(target: MutableBlock) -> None:
        for _, _, block in request.find_blocks(role="user"):
            block.data.pop("cache_control", None)
        target.data["cache_control"] = {"type": "ephemeral"}

    locations = request.find_blocks("text", "tool_result", role="user")
    return (Edit(path, partial(move_marker, block)) for path, _, block in locations if not block.is_ignored)


@define_mutation("url-renewed")
def _renew_image_url(request: MutableRequest) -> Iterator[Edit]:
    for path, _, image in request.find_blocks("image"):
        if (source := image.data["source"])["type"] == "url":
            yield Edit(path, partial(source.update, url=f"{source['url']}?v=2"))


@define_mutation("tools-reordered")
def _reorder_tools(request: MutableRequest) -> Iterator[Edit]:
    if len(tools := request.fields.get("tools", [])) > 1:
        yield Edit("tools", tools.reverse)


@define_mutation("deferred-tool-added")
def _add_deferred_tool(request: MutableRequest) -> Iterator[Edit]:
    new_tool = {"name": "for_later", "input_schema": {"type": "object"}, "defer_loading": True}
    if (tools := request.fields.get("tools")) and all(tool.get("name") != new_tool["name"] for tool in tools):
        yield Edit("tools", partial(tools.append, new_tool))


@define_mutation("parameters-changed")
def _change_parameter(request: MutableRequest) -> Iterator[Edit]:
    parameters: JSON = {
        "max_tokens": 2048,
        "metadata": {"user_id": "someone"},
        "output_config": {"effort": "medium"},
        "thinking": request.fields.get("thinking", {"type": "adaptive"}) | {"display": "summarized"},
    }
    parameters |= {"tool_choice": {"type": "none"}} if request.fields.get("tools") else {}
    return (Edit(name, partial(request.fields.update, {name: value})) for name, value in parameters.items())


OPERATORS = (
    _change_nothing,
    _sort_keys,
    _reencode_tool_call,
    _add_block_defaults,
    _convert_result_status,
    _add_tool_defaults,
    _drop_direct_caller,
    _drop_code_caller,
    _trim_or_pad_text,
    _add_blank_text,
    _toggle_string_content,
    _split_user_message,
    _move_cache_marker,
    _renew_image_url,
    _reorder_tools,
    _add_deferred_tool,
    _change_parameter,
)
