"""Validate a request that uses async tools (Y7-Y9, Y12-Y14). `message_order` pairs late results with their calls."""

from thinkcheck.common.linked_list import to_list
from thinkcheck.wire import errors
from thinkcheck.wire.blocks import find_tool_references, is_programmatic
from thinkcheck.wire.message_order import AsyncResult
from thinkcheck.wire.request import Request
from thinkcheck.wire.tool_definitions import get_tool_family
from thinkcheck.wire.validation.features import get_fallback_chain
from thinkcheck.wire.validation.tool_set import ToolSet


def validate_async_tools(request: Request) -> None:
    """Raise the first error for `request`, which has the wait tool, a running result or a late result."""
    results = to_list(request.state.async_calls.results)
    tool_set = ToolSet(request)
    if results and not request.tools.wait_tool:
        raise errors.WAIT_TOOL_MISSING(results[0].path)
    if results and tool_set.offered.get("wait", {}) != request.tools.wait_tool:
        raise errors.WAIT_TOOL_REMOVED(results[0].path)
    _validate_models(request, tool_set)
    for result in results:
        _validate_result(result, tool_set)
    if results and request.body.compaction is not None:
        raise errors.ASYNC_COMPACTION("compaction")


def validate_batch_item(request: Request) -> None:
    if request.tools.wait_tool:
        raise errors.NOT_IN_BATCH(f"tools.{request.tools.definitions.index(request.tools.wait_tool)}")
    for index, message in enumerate(request.messages):
        for block_index, _ in message.results:
            if message.blocks[block_index].get("status"):
                raise errors.NOT_IN_BATCH(f"messages.{index}.content.{block_index}.status")


def _validate_models(request: Request, tool_set: ToolSet) -> None:
    def lacks_support(model_id: object) -> bool:
        model = request.models.find_model(str(model_id))
        return model is not None and not model.async_tools and not model.guessed_from

    if lacks_support(request.body.model):
        raise errors.NO_ASYNC_TOOLS("model", model=request.body.model)
    for index, entry in enumerate(get_fallback_chain(request)):
        if lacks_support(entry.model):
            raise errors.NO_ASYNC_FALLBACK(f"fallbacks.{index}", model=entry.model)
    for tool in tool_set.definitions.values():
        if get_tool_family(tool) == "advisor" and lacks_support(tool.get("model")):
            raise errors.NO_ASYNC_ADVISOR("tools", model=tool["model"])


def _validate_result(result: AsyncResult, tool_set: ToolSet) -> None:
    if result.call is None:
        return  # The result answers no call, which is a pairing error.
    # A tool that `tool_removal` withdrew is still defined (Y13).
    tool = tool_set.definitions.get(result.call["name"])
    if tool is None or get_tool_family(tool) != "custom":
        raise errors.ASYNC_NOT_CUSTOM(result.path)
    if is_programmatic(result.call):
        raise errors.ASYNC_PROGRAMMATIC(result.path)
    if find_tool_references(result.block.get("content")):
        raise errors.ASYNC_TOOL_REFERENCE(result.path)
