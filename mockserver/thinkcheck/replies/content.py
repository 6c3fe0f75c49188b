"""Generate the content blocks of one reply from a scenario's reply template."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from thinkcheck.binding.history import History
from thinkcheck.replies import server_blocks
from thinkcheck.replies.applicability import ReplyContext, Skip, check_applicability
from thinkcheck.replies.message import INTERRUPTION, create_call
from thinkcheck.replies.scenarios import CALL, TAG_PLACEHOLDER, THINKING_KINDS, Scenario, Shape, Step
from thinkcheck.replies.tool_inputs import UnsatisfiableSchemaError, generate_value
from thinkcheck.replies.tool_selection import ToolSelection, generate_arguments, get_code_caller
from thinkcheck.wire import errors, schema
from thinkcheck.wire.codec import JSON, encode_json
from thinkcheck.wire.request import Request
from thinkcheck.wire.tool_definitions import get_tool_name
from thinkcheck.wire.validation.tool_set import McpToolLists

_DEFAULT_TEXT = f"That is the answer to {TAG_PLACEHOLDER}."


class ContentBuilder:
    """Builds the reply to `request`, with `tag` in its texts and ids. It calls only the tools in `allowed_names`."""

    def __init__(
        self,
        request: Request,
        history: History,
        allowed_names: Collection[str] | None,
        tag: str,
        mcp_lists: McpToolLists | None = None,
    ) -> None:
        self._request, self._tag = request, tag
        self._tools = ToolSelection(request, history, allowed_names, mcp_lists or {})
        self.context = ReplyContext(request, self._tools)
        # The names of the tools for whose schema no valid arguments were found.
        self.unsatisfiable_tools: list[str] = []

    @property
    def tool_advice(self) -> str:
        return self._tools.advice

    def check_shape(self, scenario: Scenario, shape: Shape, may_call: bool) -> Skip | None:
        """Return why the request cannot be answered with `shape`, or None."""
        return check_applicability(self.context, scenario, shape, may_call)

    def build_forced_call(self) -> list[JSON]:
        """Return the content of a reply whose `tool_choice` forces a call (A30). Raise if no call is safe."""
        tools, choice = self._tools, self._request.body.tool_choice
        client_tools = tools.client_tools if len(tools.direct_tools) == 1 else tools.callable_tools
        server_tools = tools.server_tools
        if isinstance(choice, schema.NamedChoice):
            client_tools = [tool for tool in tools.client_tools if tool.get("name") == choice.name]
            server_tools = [tool for tool in server_tools if tool.get("name") == choice.name]
        if call := self._build_client_call(client_tools, CALL, 0, 0):
            return [call]
        if self._request.tools.wait_tool and getattr(choice, "name", "wait") == "wait":
            return [self._build_wait_call(0)]
        if server_tools:
            return [*server_blocks.create_server_exchange(server_tools[0], self._tag, 0), self._build_final_text()]
        advice = tools.advice or "The mock may call none of the declared tools. Name one with --tool or tools=."
        if self.unsatisfiable_tools:
            advice = "The mock found no valid arguments for the tool. Script the call."
        raise errors.NO_SAFE_REPLY("tool_choice", reason=f"`tool_choice` forces a call. {advice}")

    def build_content(self, shape: Shape, may_call: bool) -> list[JSON]:
        """Return the blocks of `shape`, ending with a tool call if `may_call` and a tool is callable, or with text."""
        context, tools, kinds = self.context, self._tools, shape.kinds
        if "compact" in kinds and server_blocks.pauses_after_compaction(self._request):
            return [server_blocks.create_compaction_block(self._tag)]
        steps = [step for step in shape.steps if step.kind != "refusal"]
        if not context.is_thinking or (context.round_count and not context.is_interleaved):
            steps = [step for step in steps if step.kind not in THINKING_KINDS]
        if "pause" in kinds:
            return list(self._iter_blocks(steps[: [step.kind for step in steps].index("pause") + 1]))
        if "search" in kinds and (searched_tools := tools.filter_allowed(tools.deferred_tools[:1])):
            tools.callable_tools, tools.requires_search = searched_tools, False
        if may_call and tools.callable_tools and not (steps and steps[-1].kind in ("call", "program", "wait")):
            steps.append(CALL)
        blocks = list(self._iter_blocks(steps))
        return blocks if blocks and blocks[-1]["type"] == "tool_use" else [*blocks, self._build_final_text()]

    def _iter_blocks(self, steps: list[Step]) -> Iterator[JSON]:
        tools, call_count = self._tools, 0
        for index, step in enumerate(steps):
            if step.kind not in ("call", "wait"):
                yield from self._build_step_blocks(step, index)
            elif step.kind == "wait":
                yield from self._iter_call_blocks(self._build_wait_call(index))
            elif call := self._build_client_call(tools.callable_tools, step, index, call_count):
                call_count += 1
                if tools.requires_search:
                    yield from self._build_tool_search([call], index)
                yield from self._iter_call_blocks(call)

    def _iter_call_blocks(self, call: JSON) -> Iterator[JSON]:
        """Yield `call`, after a progress update if the request's options ask for those (A42, Y19)."""
        context = self.context
        if context.is_between_tools or (context.is_thinking and context.display == "updates"):
            yield self._build_thinking(f"Calling {call['name']} for {self._tag}.")
        yield call

    def _build_wait_call(self, index: int) -> JSON:
        """The wait tool has no side effect, so the user need not name it. The timeout bounds the client's wait."""
        call = create_call("tool_use", self._tag, index, name="wait", input={"timeout_seconds": 1})
        return call | {"caller": {"type": "direct"}}

    def _build_step_blocks(self, step: Step, index: int) -> list[JSON]:
        """Return the blocks of a step that is not a client tool call. `index` is its index in the template."""
        context, tag = self.context, self._tag
        match step.kind:
            case "think":
                text = step.text or f"Thought {index + 1} about {tag}."
                text = {"summarized": text, "titles": f"Step {index + 1} of {tag}"}.get(context.display, "")
                return [self._build_thinking("" if context.is_between_tools else text)]
            case "redacted":
                return [{"type": "redacted_thinking", "data": ""}]
            case "say":
                return [{"type": "text", "text": (step.text or _DEFAULT_TEXT).replace(TAG_PLACEHOLDER, tag)}]
            case "compact":
                return [server_blocks.create_compaction_block(tag)]
            case "fallback":
                return [{"type": "fallback"}]
            case "interrupt":
                return [INTERRUPTION]
            case "search":
                return self._build_tool_search(self._tools.deferred_tools, index)
            case "program":
                return self._build_programmatic_call(index)
        # Successive steps and rounds rotate through the server tools.
        server_tools, tool_index = self._tools.server_tools, context.round_count + index - 1
        if step.kind in ("pending", "pause"):
            return [server_blocks.create_server_call(server_tools[tool_index % len(server_tools)], tag, index)]
        tool_index %= len(server_tools) + len(self._tools.mcp_tools)
        if tool_index < len(server_tools):
            return server_blocks.create_server_exchange(server_tools[tool_index], tag, index)
        return server_blocks.create_mcp_exchange(*self._tools.mcp_tools[tool_index - len(server_tools)], tag, index)

    def _build_thinking(self, text: str) -> JSON:
        return {"type": "thinking", "thinking": text.replace(TAG_PLACEHOLDER, self._tag), "signature": ""}

    def _build_tool_search(self, found_tools: list[JSON], index: int) -> list[JSON]:
        assert self._tools.search_tool
        names = list(map(get_tool_name, found_tools))
        return server_blocks.create_search_exchange(self._tools.search_tool, names, self._tag, index)

    def _build_client_call(self, tools: list[JSON], step: Step, index: int, call_index: int) -> JSON | None:
        """Return the reply's call number `call_index`, choosing round-robin among the satisfiable `tools`."""
        variant = self._request.state.call_count + call_index
        for offset in range(len(tools)):
            tool = tools[(variant + offset) % len(tools)]
            try:
                arguments = generate_arguments(tool, variant, step.text, step.number)
            except UnsatisfiableSchemaError:
                self.unsatisfiable_tools.append(tool["name"])
                continue
            call = create_call("tool_use", self._tag, index, name=tool.get("name", ""), input=arguments)
            return call | {"caller": {"type": "direct"}}
        return None

    def _build_programmatic_call(self, index: int) -> list[JSON]:
        """Return a code execution and the client tool call that it makes, or [] if no tool is satisfiable."""
        for tool in self._tools.filter_allowed(self._tools.programmatic_tools):
            with suppress(UnsatisfiableSchemaError):
                name, arguments = tool["name"], generate_arguments(tool, 0, "", None)
                code = {"code": f"print(await {name}({arguments!r}))"}
                execution = create_call("server_tool_use", self._tag, index, name="code_execution", input=code)
                caller = {"type": get_code_caller(tool), "tool_id": execution["id"]}
                return [execution, create_call("tool_use", self._tag, index, name=name, input=arguments, caller=caller)]
        return []

    def _build_final_text(self) -> JSON:
        """Return the text block that ends a turn. It is JSON if the request has an output format."""
        if self._request.output_format is None:
            return {"type": "text", "text": _DEFAULT_TEXT.replace(TAG_PLACEHOLDER, self._tag)}
        try:
            return {"type": "text", "text": encode_json(generate_value(self._request.output_format.schema)).decode()}
        except UnsatisfiableSchemaError:
            reason = "it found no value that is valid for `output_config.format`. Script the reply."
            raise errors.NO_SAFE_REPLY("output_config.format", reason=reason) from None
