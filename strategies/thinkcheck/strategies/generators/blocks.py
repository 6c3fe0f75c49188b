"""Build content blocks and system messages of every type, and collect the request fields that they require."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Literal

from thinkcheck.pipeline.resources import append_checksum
from thinkcheck.replies.server_blocks import wrap_in_code_execution
from thinkcheck.strategies.generators.values import TextTemplate
from thinkcheck.wire import betas
from thinkcheck.wire.codec import JSON

LOOKUP_TOOL: JSON = {"name": "lookup", "description": "Look something up.", "input_schema": {"type": "object"}}
_WAIT_TOOL: JSON = {"type": "wait_20261101", "name": "wait"}
_DEFERRED_TOOL: JSON = {"name": "define", "input_schema": {"type": "object"}, "defer_loading": True}
_CODE_EXECUTION = {"type": "code_execution_20250825", "name": "code_execution"}
_TOOL_SEARCH = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
_ADVISOR = {"type": "advisor_20260301", "name": "advisor", "model": "claude-opus-5-5"}
ADVISOR_BETA = "advisor-tool-2026-03-01"
_URL = "https://example.invalid/page"
_ONE_PIXEL_PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
_FILE_ID = append_checksum("file_01CNha8iCJcU1wXN")
_PLAIN = TextTemplate()

CACHE_TARGETS = ("message", "system", "tools", "request")
_CLEAR_TOOL_USES = {"type": "clear_tool_uses_20250919", "trigger": {"type": "tool_uses", "value": 1}}
CONTEXT_EDITS: tuple[JSON, ...] = (
    {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}},
    {"type": "clear_thinking_20251015", "keep": "all"},
    _CLEAR_TOOL_USES | {"keep": {"type": "tool_uses", "value": 1}},
    _CLEAR_TOOL_USES | {"keep": {"type": "tool_uses", "value": 0}, "clear_tool_inputs": True},
)

# Returns content blocks, one system message, or the messages of a long turn, whose last reply is incomplete.
type Builder = Callable[[BlockFactory, TextTemplate], list[JSON]]


class BlockFactory:
    """Builds the blocks of one conversation. `request_fields` are the tools, betas and fields that they require."""

    def __init__(self) -> None:
        self._tools: dict[str, JSON] = {}
        self._betas: list[str] = []
        self._fields: JSON = {}
        # The options of each type of context edit.
        self._edits: dict[str, JSON] = {}
        self._counts: Counter[str] = Counter()

    @property
    def request_fields(self) -> JSON:
        tools = {"tools": list(self._tools.values())} if self._tools else {}
        # The edit that clears thinking must be the first (A80).
        edits = [{"type": name, **self._edits[name]} for name in sorted(self._edits)]
        context = {"context_management": {"edits": edits}} if edits else {}
        return {"betas": list(dict.fromkeys(self._betas))} | tools | context | self._fields

    def declare_tool(self, tool: JSON, *required_betas: str) -> None:
        self._tools[tool.get("name") or tool["type"]] = tool
        self._betas += required_betas

    def declare_mcp_server(self) -> None:
        self.declare_tool({"type": "mcp_toolset", "mcp_server_name": "notes"}, "mcp-client-2026-09-15")
        self._fields["mcp_servers"] = [{"type": "url", "name": "notes", "url": "https://example.invalid/mcp"}]

    def _declare_deferred_tool(self, *required_betas: str) -> None:
        if all(tool.get("defer_loading") for tool in self._tools.values()):
            self.declare_tool(LOOKUP_TOOL)
        self.declare_tool(_DEFERRED_TOOL, *required_betas)

    def _increment_count(self, name: str) -> int:
        self._counts[name] += 1
        return self._counts[name]

    def create_id(self, prefix: str) -> str:
        """Return a unique id with the length and alphabet of a real one."""
        return f"{prefix}_01Call{self._increment_count('id'):02}AbCdEfGhJkMnPqRs"

    def create_string(self, label: str, template: TextTemplate = _PLAIN) -> str:
        """Return `template` rendered with `label` and a sequence number."""
        return template.render_text(f"{label} {self._increment_count(label)}")

    def create_text(self, template: TextTemplate = _PLAIN, label: str = "Answer", **fields: object) -> list[JSON]:
        return [{"type": "text", "text": self.create_string(label, template), **fields}]

    def create_blank_text(self, template: TextTemplate) -> list[JSON]:
        return [{"type": "text", "text": template.prefix or "\n\n"}]

    def create_thinking(self, template: TextTemplate) -> list[JSON]:
        return [{"type": "thinking", "thinking": self.create_string("Thought", template)}]

    def create_tool_call(self, tool: JSON, arguments: JSON) -> list[JSON]:
        self.declare_tool(tool)
        return [{"type": "tool_use", "id": self.create_id("toolu"), "name": tool["name"], "input": arguments}]

    def create_web_citation(self, template: TextTemplate) -> list[JSON]:
        page = {"type": "web_search_result_location", "url": _URL, "title": None, "encrypted_index": "Eo8BCg=="}
        return self.create_text(template, citations=[page | {"cited_text": self.create_string("Quote", template)}])

    def create_document_citations(self, template: TextTemplate) -> list[JSON]:
        """Return a text block with one citation of each location type that a user's content can have."""
        document = {"document_index": 0, "document_title": "A title"}
        block_range = {"start_block_index": 0, "end_block_index": 1}
        locations: dict[str, JSON] = {
            "char_location": document | {"start_char_index": 0, "end_char_index": 7},
            "page_location": document | {"start_page_number": 1, "end_page_number": 2},
            "content_block_location": document | block_range,
            "search_result_location": {"search_result_index": 0, "source": _URL, "title": "A page", **block_range},
        }
        quote = self.create_string("Quote", template)
        citations = [{"type": name, "cited_text": quote, **location} for name, location in locations.items()]
        return self.create_text(template, citations=citations)

    def create_programmatic_search(self, template: TextTemplate) -> list[JSON]:
        builder = _define_server_call({"type": "web_search_20260209", "name": "web_search"}, _create_search_results)
        return wrap_in_code_execution(builder(self, template), self.create_id("srvtoolu"), "EtQBCg==")

    def create_mcp_call(self, template: TextTemplate) -> list[JSON]:
        self.declare_mcp_server()
        call_id, content = self.create_id("mcptoolu"), self.create_text(template, "Note")
        return [
            {"type": "mcp_tool_use", "id": call_id, "name": "read", "server_name": "notes", "input": {"note": 1}},
            {"type": "mcp_tool_result", "tool_use_id": call_id, "is_error": False, "content": content},
        ]

    def create_mcp_listing(self, template: TextTemplate) -> list[JSON]:
        self.declare_mcp_server()
        tool = {"name": "read", "description": "Read a note.", "input_schema": {"type": "object"}}
        return [{"type": "mcp_tool_listing", "mcp_server_name": "notes", "tools": [tool]}]

    def create_base64_image(self, template: TextTemplate) -> list[JSON]:
        return [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": _ONE_PIXEL_PNG}}]

    def create_url_image(self, template: TextTemplate) -> list[JSON]:
        url = f"https://example.invalid/{self._increment_count('url')}.png"
        return [{"type": "image", "source": {"type": "url", "url": url}}]

    def create_document(self, template: TextTemplate) -> list[JSON]:
        return [_create_text_document(self.create_string("Document", template), "A title")]

    def create_search_result(self, template: TextTemplate) -> list[JSON]:
        content = self.create_text(template, "Hit")
        return [{"type": "search_result", "source": _URL, "title": "A page", "content": content}]

    def create_upload(self, template: TextTemplate) -> list[JSON]:
        self.declare_tool(_CODE_EXECUTION)
        return [{"type": "container_upload", "file_id": _FILE_ID}]

    def create_tool_reference(self, template: TextTemplate) -> list[JSON]:
        self._declare_deferred_tool()
        return [{"type": "tool_reference", "tool_name": _DEFERRED_TOOL["name"]}]

    def create_system_message(self, template: TextTemplate) -> list[JSON]:
        return [{"role": "system", "content": self.create_string("Instruction", template)}]

    def create_clear_at_message(self, template: TextTemplate) -> list[JSON]:
        self._betas.append(betas.CLEAR_AT)
        return [{"role": "system", "content": self.create_text(template, "Reminder"), "clear_at": "next_user_message"}]

    def create_effort_message(self, template: TextTemplate) -> list[JSON]:
        self._betas.append(betas.TURN_EFFORT)
        return [{"role": "system", "content": [], "output_config": {"effort": "low"}}]

    def create_tool_changes(self, *block_types: str) -> list[JSON]:
        self._declare_deferred_tool(betas.TOOL_CHANGES)
        tool = {"type": "tool_reference", "name": _DEFERRED_TOOL["name"]}
        return [{"role": "system", "content": [{"type": block_type, "tool": tool} for block_type in block_types]}]

    def create_inline_tool(self, template: TextTemplate) -> list[JSON]:
        self._betas.append(betas.INLINE_TOOLS)
        definition = {"name": f"extra_{self._increment_count('extra')}", "input_schema": {"type": "object"}}
        tool = {"type": "tool_definition", "definition": definition}
        return [{"role": "system", "content": [{"type": "tool_addition", "tool": tool}]}]

    def create_on_demand_compaction(self, template: TextTemplate) -> list[JSON]:
        self._betas.append(betas.COMPACT_ON_DEMAND)
        return [{"type": "compaction", "content": self.create_string("Summary", template)}]

    def create_threshold_compaction(self, template: TextTemplate = _PLAIN) -> list[JSON]:
        self._betas.append(betas.COMPACT_THRESHOLD)
        self._edits["compact_20260112"] = {}
        summary = self.create_string("Summary", template)
        return [{"type": "compaction", "content": summary, "encrypted_content": "EpQCCg=="}]

    def add_context_edits(self, *edits: JSON) -> None:
        self._betas += [betas.CONTEXT_MANAGEMENT] * bool(edits)
        self._edits |= {edit["type"]: edit for edit in edits}

    def create_paused_turn(self, template: TextTemplate, block_count: int) -> list[JSON]:
        """Return a reply that pauses after `block_count` blocks of a server call and its result, and its resumption."""
        blocks = _SERVER_CALL_BUILDERS[0](self, template)
        return [_create_reply(blocks[:block_count]), _create_reply(blocks[block_count:])]

    def create_programmatic_turn(self, template: TextTemplate) -> list[JSON]:
        """Return a reply whose code calls a client tool, that tool's result, and a reply with the code's result."""
        self.declare_tool(_CODE_EXECUTION)
        self._fields["container"] = "container_01AbCdEfGhJkMnPqRsTuVwXy"
        execution, result = _define_execution_call("code_execution")(self, template)
        caller = {"type": _CODE_EXECUTION["type"], "tool_id": execution["id"]}
        tool = {"name": "query", "input_schema": {"type": "object"}, "allowed_callers": [caller["type"]]}
        calls = [call | {"caller": caller} for call in self.create_tool_call(tool, {"word": "value"})]
        results = create_tool_results(calls, lambda index: self.create_string("Result", template))
        return [_create_reply([execution, *calls]), {"role": "user", "content": results}, _create_reply([result])]

    def create_async_turn(
        self, template: TextTemplate, ending: Literal["wait", "late", "failed", "none"]
    ) -> list[JSON]:
        """Return a call with a running result, the messages up to its `ending`, and the start of the next reply."""
        self.declare_tool(_WAIT_TOOL)
        calls = self.create_tool_call({"name": "start_job", "input_schema": {"type": "object"}}, {"word": "value"})
        (running,) = create_tool_results(calls, lambda index: self.create_string("Progress", template))
        messages = [_create_reply(calls), {"role": "user", "content": [running | {"status": "running"}]}]
        if ending != "none":
            reply = self.create_tool_call(_WAIT_TOOL, {}) if ending == "wait" else self.create_text()
            results = create_tool_results(calls + reply, lambda index: self.create_string("Result", template))
            results[0] |= {"status": "failed"} if ending == "failed" else {}
            messages += [_create_reply(reply), {"role": "user", "content": results}]
        return [*messages, _create_reply([])]

    def enable_resumption(self) -> None:
        self._betas.append(betas.RESUMPTION)
        self._fields["resumption"] = {"type": "enabled"}

    def create_fallback_reply(self, template: TextTemplate = _PLAIN) -> list[JSON]:
        """Return a complete reply. It has no thinking, because other rules apply to that of the fallback model."""
        self._betas.append(betas.FALLBACK)
        models = {"from": {"model": "claude-opus-5-5"}, "to": {"model": "claude-opus-4-8"}}
        return [{"type": "fallback", **models, "trigger": {"type": "refusal"}}, *self.create_text(template)]


def insert_thinking(messages: list[JSON], create_thinking: Callable[[], list[JSON]]) -> list[JSON]:
    """Return the `messages` of a long turn, with thinking at the start of each reply but the last."""
    return [
        _create_reply(create_thinking() + message["content"]) if message["role"] == "assistant" else message
        for message in messages[:-1]
    ] + messages[-1:]


def _create_reply(content: list[JSON]) -> JSON:
    return {"role": "assistant", "content": content}


def add_cache_markers(messages: list[JSON], fields: JSON, targets: Collection[str]) -> None:
    """Add a cache marker to each of `targets`, from `CACHE_TARGETS`, that the request has."""
    user_contents = [message["content"] for message in messages if message["role"] == "user"]
    block_lists = [content for content in user_contents if isinstance(content, list)]
    tools = [tool for tool in fields.get("tools", []) if "input_schema" in tool and not tool.get("defer_loading")]
    system = fields["system"] if isinstance(fields.get("system"), list) else []
    if tools and "tools" in targets:
        # A marker with the longer TTL must precede those with the shorter one. The definition may be shared.
        marked_tool = tools[-1] | {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
        fields["tools"] = [marked_tool if tool is tools[-1] else tool for tool in fields["tools"]]
    items = {"system": system[-1:], "message": block_lists[-1][-1:] if block_lists else [], "request": [fields]}
    for item in (item for target in items if target in targets for item in items[target]):
        item["cache_control"] = {"type": "ephemeral"}


def create_tool_results(content: list[JSON], create_output: Callable[[int], str | list[JSON]]) -> list[JSON]:
    """Return a `tool_result` block for each call in `content`. `create_output` takes the index of the call."""
    ids = [block["id"] for block in content if block["type"] == "tool_use"]
    return [{"type": "tool_result", "tool_use_id": id, "content": create_output(index)} for index, id in enumerate(ids)]


def get_required_fields(content: list[JSON]) -> JSON:
    """Return the betas and fields that a request needs if it contains the reply `content`."""
    factory, block_types = BlockFactory(), {block["type"] for block in content}
    if any(block_type.startswith("mcp_") for block_type in block_types):
        factory.declare_mcp_server()
    if "compaction" in block_types:
        factory.create_threshold_compaction()
    if "fallback" in block_types:
        factory.create_fallback_reply()
    return factory.request_fields


def _define_server_call(tool: JSON, create_result: Callable[[str], object], name: str = "") -> Builder:
    """Return a builder for a call of `tool` and its result. `name` replaces the name of the tool in the call."""
    name = name or tool["name"]
    result_type = "tool_search_tool_result" if tool is _TOOL_SEARCH else f"{name}_tool_result"

    def create_blocks(factory: BlockFactory, template: TextTemplate) -> list[JSON]:
        factory.declare_tool(tool, *([ADVISOR_BETA] if tool is _ADVISOR else []))
        call_id, query = factory.create_id("srvtoolu"), factory.create_string("Query", template)
        result = create_result(factory.create_string("Found", template))
        return [
            {"type": "server_tool_use", "id": call_id, "name": name, "input": {"query": query}},
            {"type": result_type, "tool_use_id": call_id, "content": result},
        ]

    return create_blocks


def _define_execution_call(name: str) -> Builder:
    fields = {"stderr": "", "return_code": 0, "content": [{"type": f"{name}_output", "file_id": _FILE_ID}]}
    return _define_server_call(_CODE_EXECUTION, lambda text: {"type": f"{name}_result", "stdout": text, **fields}, name)


def _define_editor_call(result_type: str, create_fields: Callable[[str], JSON]) -> Builder:
    name = "text_editor_code_execution"
    type_field = {"type": f"{name}_{result_type}"}
    return _define_server_call(_CODE_EXECUTION, lambda text: type_field | create_fields(text), name)


def _create_text_document(text: str, title: str) -> JSON:
    return {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": text}, "title": title}


def _create_search_results(text: str) -> list[JSON]:
    page = {"url": _URL, "title": text, "encrypted_content": "EqgfCg==", "page_age": "January 2, 2026"}
    return [{"type": "web_search_result", **page}]


def _create_fetch_result(text: str) -> JSON:
    page = _create_text_document(text, "A page")
    return {"type": "web_fetch_result", "url": _URL, "retrieved_at": "2026-01-02T03:04:05Z", "content": page}


_SERVER_CALL_BUILDERS = (
    _define_server_call({"type": "web_search_20250305", "name": "web_search"}, _create_search_results),
    _define_server_call({"type": "web_fetch_20250910", "name": "web_fetch"}, _create_fetch_result),
    _define_execution_call("code_execution"),
    _define_execution_call("bash_code_execution"),
    _define_editor_call(
        "view_result",
        lambda text: {"file_type": "text", "content": text, "num_lines": 1, "start_line": 1, "total_lines": 1},
    ),
    _define_editor_call(
        "str_replace_result",
        lambda text: {"lines": [text], "old_start": 1, "old_lines": 0, "new_start": 1, "new_lines": 1},
    ),
    _define_editor_call("tool_result_error", lambda text: {"error_code": "file_not_found", "error_message": text}),
    _define_server_call(_TOOL_SEARCH, lambda text: {"type": "tool_search_tool_search_result", "tool_references": []}),
    _define_server_call(
        _TOOL_SEARCH,
        lambda text: {"type": "tool_search_tool_result_error", "error_code": "unavailable", "error_message": text},
    ),
    _define_server_call(_ADVISOR, lambda text: {"type": "advisor_result", "text": text, "stop_reason": "end_turn"}),
    _define_server_call(
        _ADVISOR,
        lambda text: {"type": "advisor_redacted_result", "encrypted_content": "EvEDCg==", "stop_reason": "end_turn"},
    ),
    BlockFactory.create_programmatic_search,
)
FEATURE_BUILDERS: Mapping[str, tuple[Builder, ...]] = {
    "thinking_text": (BlockFactory.create_thinking,),
    "empty_thinking": (lambda factory, template: [{"type": "thinking", "thinking": ""}],),
    "redacted_thinking": (lambda factory, template: [{"type": "redacted_thinking"}],),
    "citations": (BlockFactory.create_web_citation, BlockFactory.create_document_citations),
    "server_tools": _SERVER_CALL_BUILDERS,
    "mcp": (BlockFactory.create_mcp_call, BlockFactory.create_mcp_listing),
    "images": (BlockFactory.create_base64_image, BlockFactory.create_url_image),
    "documents": (BlockFactory.create_document, BlockFactory.create_search_result, BlockFactory.create_upload),
    "compaction": (BlockFactory.create_threshold_compaction, BlockFactory.create_on_demand_compaction),
    "fallback": (BlockFactory.create_fallback_reply,),
    "pause_turn": tuple(partial(BlockFactory.create_paused_turn, block_count=count) for count in (1, 2)),
    "programmatic_calls": (BlockFactory.create_programmatic_turn,),
    "async_tools": (
        partial(BlockFactory.create_async_turn, ending="wait"),
        partial(BlockFactory.create_async_turn, ending="late"),
        partial(BlockFactory.create_async_turn, ending="failed"),
        partial(BlockFactory.create_async_turn, ending="none"),
    ),
    "system_messages": (BlockFactory.create_system_message,),
    "clear_at": (BlockFactory.create_clear_at_message,),
    "turn_effort": (BlockFactory.create_effort_message,),
    "tool_changes": (
        lambda factory, template: factory.create_tool_changes("tool_addition"),
        lambda factory, template: factory.create_tool_changes("tool_addition", "tool_removal"),
        BlockFactory.create_inline_tool,
    ),
}
