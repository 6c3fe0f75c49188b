"""Conditions in the content of a reply: a tool input that violates its schema, and control characters."""

from contextlib import suppress

from thinkcheck.findings.coverage import RECOVERY_HINT
from thinkcheck.replies.applicability import ReplyContext, Skip, check_callable_tools
from thinkcheck.replies.conditions.base import NOT_CONTINUED, AcceptedRequest, Condition
from thinkcheck.replies.message import UnsignedReply
from thinkcheck.replies.tool_inputs import UnsatisfiableSchemaError, generate_invalid_object
from thinkcheck.replies.tool_selection import generate_arguments
from thinkcheck.wire.codec import JSON

_CONTROL_TEXT = "nul\x00 line\u2028 paragraph\u2029 next\x85 end"


class ToolError(Condition):
    """Violates the schema in the first tool call of each turn. The API never does that for a `strict` tool."""

    def check_applicability(self, context: ReplyContext) -> Skip | None:
        return check_callable_tools(context)

    def edit_reply(self, accepted: AcceptedRequest, reply: UnsignedReply) -> None:
        if accepted.context.round_count or accepted.request.forces_tool:
            return
        for call, tool in _list_client_calls(accepted, reply):
            if not tool.get("strict"):
                # Anthropic's own tools have no schema in the request, and each has a required parameter.
                arguments = generate_invalid_object(tool.get("input_schema", {"minProperties": 1}), call["input"])
                if arguments is not None:
                    call["input"], self.is_triggered = arguments, True
                    return

    def get_skip(self) -> Skip:
        if self.is_triggered:
            return Skip("The client did not continue after an invalid tool input.", hint=RECOVERY_HINT)
        return Skip("The named tools are strict, or accept any input.", hint="Name a tool that can get invalid input.")


class ControlCharacters(Condition):
    """Puts NUL and Unicode line separators into the texts and tool inputs of each reply."""

    permits_rewrite = False

    def edit_reply(self, accepted: AcceptedRequest, reply: UnsignedReply) -> None:
        for block in reply.content:
            key = block["type"]
            if (key == "thinking" or (key == "text" and not accepted.request.output_format)) and block[key]:
                block[key], self.is_triggered = f"{_CONTROL_TEXT} {block[key]}", True
        for call, tool in _list_client_calls(accepted, reply):
            with suppress(UnsatisfiableSchemaError):
                call["input"], self.is_triggered = generate_arguments(tool, 0, _CONTROL_TEXT, None), True

    def get_skip(self) -> Skip:
        return NOT_CONTINUED if self.is_triggered else Skip("No reply had a text or a tool call.")


def _list_client_calls(accepted: AcceptedRequest, reply: UnsignedReply) -> list[tuple[JSON, JSON]]:
    """Return each call in `reply` to a tool that the user named, with the definition of that tool."""
    tools = {tool.get("name"): tool for tool in accepted.context.tools.callable_tools}
    calls = [block for block in reply.content if block["type"] == "tool_use"]
    return [(call, tools[call["name"]]) for call in calls if call["name"] in tools]
