"""Validate a request with resumption enabled, apart from the content of its token (R9-R11)."""

from collections.abc import Iterator
from itertools import takewhile

from thinkcheck.wire import errors
from thinkcheck.wire.blocks import SERVER_CALL_TYPES, is_server_result
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.request import Request


def validate_resumption(request: Request) -> None:
    """Raise if `request`, which enables resumption without a token, can only be continued with one."""
    last = request.messages[-1] if request.messages else None
    block = last.blocks[-1] if last and last.role == "assistant" and last.blocks else {"type": ""}
    is_paused = (
        block["type"] in SERVER_CALL_TYPES
        or is_server_result(block)
        or (block["type"] == "thinking" and not block["signature"])
    )
    is_empty_continuation = 0 < request.thread_message_count == len(request.messages)
    if is_paused or is_empty_continuation or request.body.fallback_credit_token is not None:
        raise errors.TOKEN_REQUIRED("resumption.token")


def get_pause_restriction(request: Request) -> str:
    """Return why a reply to `request` can pause only after a server tool's call or result, or "" if anywhere."""
    if not (request.model.pauses_anywhere or request.model.guessed_from):
        return f"the model {request.model.name}"
    if any(tool.get("strict") for tool in request.tools.definitions):
        return "a strict tool"
    return "an output format" if request.output_format else ""


def iter_resumed_blocks(request: Request) -> Iterator[JSON]:
    """Yield the complete blocks of the turn that `request` resumes with a token, in no particular order."""
    messages = reversed(request.messages) if request.resumption_token else ()
    for message in takewhile(lambda message: message.role == "assistant", messages):
        yield from message.blocks
