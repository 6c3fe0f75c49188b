"""Validate server tool calls without a result: beside a client call, from code execution, or paused (A63-A65)."""

from itertools import takewhile

from thinkcheck.wire import errors
from thinkcheck.wire.blocks import SERVER_CALL_TYPES, find_declined_blocks, is_programmatic, is_server_result
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.message import TOOL_CHANGE_TYPES, Message
from thinkcheck.wire.request import Request
from thinkcheck.wire.tool_definitions import SERVER_FAMILIES, get_tool_family
from thinkcheck.wire.validation.tool_set import ToolSet


def get_result_type(call: JSON) -> str:
    name = "mcp" if call["type"] == "mcp_tool_use" else call["name"]
    return f"{'tool_search' if name.startswith('tool_search') else name}_tool_result"


def _find_unanswered_calls(request: Request) -> list[tuple[int, JSON]]:
    """Return each server call that has no result and was not declined, with its message index."""
    if not (calls := request.find_blocks(*SERVER_CALL_TYPES)):
        return []
    replies = (message for message in request.messages[calls[0][0] :] if message.role == "assistant")
    answered_ids = {block["tool_use_id"] for reply in replies for block in reply.blocks if is_server_result(block)}
    return [
        (index, call)
        for index, block_index, call in calls
        if call["id"] not in answered_ids and block_index not in find_declined_blocks(request.messages[index].blocks)
    ]


def _is_prompt(message: Message) -> bool:
    return message.role == "user" and not message.has_only_results


def get_pending_calls(request: Request) -> list[tuple[int, JSON]]:
    """Return each server call that the next reply must complete first, with its message index."""
    calls = _find_unanswered_calls(request)
    return [(index, call) for index, call in calls if not any(map(_is_prompt, request.messages[index:]))]


def validate_server_calls(request: Request) -> None:
    """Raise if `request` prevents a pending server call from completing."""
    messages = request.messages
    for index, call in _find_unanswered_calls(request):
        path, values = f"messages.{index}", {"name": call["name"], "id": call["id"]}
        _validate_programmatic_answer(request, index)
        if any(map(_is_prompt, messages[index:])):
            # An abandoned call without a client call is accepted, since the API's response is unknown.
            if any(message.calls for message in takewhile(lambda message: not _is_prompt(message), messages[index:])):
                raise errors.SERVER_RESULT_MISSING(path, result=get_result_type(call), **values)
        elif call["type"] == "server_tool_use" and not _is_tool_provided(request, call["name"]):
            raise errors.SERVER_TOOL_MISSING(path, **values)
    for index, block_index, _ in request.find_blocks(*TOOL_CHANGE_TYPES):
        previous = next((message for message in reversed(messages[:index]) if message.role != "system"), None)
        if previous and previous.blocks and is_server_result(previous.blocks[-1]):
            raise errors.CHANGE_IN_PAUSE(f"messages.{index}.content.{block_index}")


def _is_tool_provided(request: Request, name: str) -> bool:
    tools = [tool for tool in ToolSet(request).definitions.values() if get_tool_family(tool) in SERVER_FAMILIES]
    # The newer web tools use code execution implicitly.
    return any(tool.get("name") == name or name.endswith("code_execution") for tool in tools)


def _validate_programmatic_answer(request: Request, start: int) -> None:
    """Validate the answer to the last assistant message from index `start` on, if code issued one of its calls."""
    messages = request.messages
    last_index = max(index for index in range(start, len(messages)) if messages[index].role == "assistant")
    if not any(map(is_programmatic, messages[last_index].blocks)):
        return
    for index, message in enumerate(messages[last_index + 1 :], last_index + 1):
        if message.role == "user" and not (message.has_only_results and all(map(_has_only_text, message.blocks))):
            raise errors.PROGRAMMATIC_ANSWER(f"messages.{index}")
    if not request.body.container and not request.thread_message_count:
        raise errors.NO_CONTAINER("container")


def _has_only_text(result: JSON) -> bool:
    content = result.get("content")
    return not isinstance(content, list) or all(block["type"] == "text" for block in content)
