"""Synthetic blocks that the API itself writes: server tools, MCP, compaction and fallback. Nothing is run."""

from dataclasses import replace

from thinkcheck.replies.message import UnsignedReply, create_call
from thinkcheck.replies.tool_inputs import UnsatisfiableSchemaError, generate_value
from thinkcheck.wire import betas
from thinkcheck.wire.blocks import find_last_fallback, is_compaction, is_programmatic, is_server_result
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.request import Request
from thinkcheck.wire.tool_definitions import get_tool_family
from thinkcheck.wire.validation.features import get_compact_edit, get_default_fallback, get_fallback_chain
from thinkcheck.wire.validation.server_calls import get_pending_calls, get_result_type
from thinkcheck.wire.validation.tool_set import McpToolLists, ToolSet, get_mcp_connections

_URL = "https://example.invalid/thinkcheck"
_PAGE = {"url": _URL, "title": "A page"}
_MAX_SEARCH_RESULTS = 5
_DEFAULT_COMPACTION_TRIGGER = 150_000
# From this version on, the web search tool is called from code by default.
_FIRST_FILTERED_SEARCH = "web_search_20260209"
# These blocks are not model output, so a non-streaming response keeps them even before a `fallback` block.
_NON_OUTPUT_TYPES = ("fallback", "compaction", "mcp_tool_listing")
SERVER_TOOL_INPUTS: dict[str, JSON] = {
    "web_search": {"query": "thinkcheck"},
    "web_fetch": {"url": _URL},
    "code_execution": {"code": "print(42)"},
    "tool_search_tool_bm25": {"query": "thinkcheck"},
    "tool_search_tool_regex": {"pattern": "thinkcheck"},
    "advisor": {},
}


def _create_opaque_value(tag: str) -> str:
    """Return a value in the base64 alphabet for an `encrypted_*` field."""
    return f"Eq{tag}Cg=="


def _create_result_content(name: str, tag: str) -> object:
    """Return the `content` of a block whose type is `name` followed by `_tool_result`."""
    opaque_value = _create_opaque_value(tag)
    if name == "web_search":
        return [
            {"type": "web_search_result", **_PAGE, "encrypted_content": opaque_value, "page_age": "January 2, 2026"}
        ]
    if name == "web_fetch":
        source = {"type": "text", "media_type": "text/plain", "data": "A fact."}
        document = {"type": "document", "source": source, "title": "A page"}
        return {"type": "web_fetch_result", "url": _URL, "retrieved_at": "2026-01-02T03:04:05Z", "content": document}
    if name in ("code_execution", "bash_code_execution"):
        return {"type": f"{name}_result", "stdout": "42\n", "stderr": "", "return_code": 0, "content": []}
    if name == "tool_search":
        return {"type": "tool_search_tool_search_result", "tool_references": []}
    if name == "advisor":
        return {"type": "advisor_redacted_result", "encrypted_content": opaque_value, "stop_reason": "end_turn"}
    if name == "mcp":
        return [{"type": "text", "text": "A fact."}]
    return {"type": f"{name}_tool_result_error", "error_code": "unavailable"}


def _create_server_result(call: JSON, tag: str) -> JSON:
    result_type = get_result_type(call)
    content = _create_result_content(result_type.removesuffix("_tool_result"), tag)
    result = {"type": result_type, "tool_use_id": call["id"], "content": content}
    return result | {"is_error": False} if call["type"] == "mcp_tool_use" else result


def create_server_call(tool: JSON, tag: str, index: int) -> JSON:
    """Return a `server_tool_use` block for `tool`, whose id contains `tag` and `index`."""
    name = get_tool_family(tool)
    if name == "code_execution" and tool["type"] != "code_execution_20250522":
        return create_call("server_tool_use", tag, index, name="bash_code_execution", input={"command": "echo 42"})
    return create_call("server_tool_use", tag, index, name=name, input=SERVER_TOOL_INPUTS[name])


def create_server_exchange(tool: JSON, tag: str, index: int) -> list[JSON]:
    """Return a call to the server tool `tool` and its result. A web search also gets a text that cites it."""
    call = create_server_call(tool, tag, index)
    result = _create_server_result(call, tag)
    blocks = [call, result]
    if call["name"] == "web_fetch" and tool.get("citations") == {"enabled": True}:
        result["content"]["content"]["citations"] = {"enabled": True}
    if call["name"] == "web_search":
        if tool["type"] >= _FIRST_FILTERED_SEARCH and not tool.get("allowed_callers"):
            blocks = wrap_in_code_execution(blocks, f"{call['id'][:-1]}R", _create_opaque_value(tag))
        source = _PAGE | {"cited_text": "A fact.", "encrypted_index": "Eo8BCg=="}
        citation = {"type": "web_search_result_location", **source}
        blocks.append({"type": "text", "text": f"The page states {tag}.", "citations": [citation]})
    return blocks


def wrap_in_code_execution(blocks: list[JSON], call_id: str, encrypted_stdout: str) -> list[JSON]:
    """Return a web search's `blocks` as the API sends them when code runs the search and filters its results."""
    caller = {"type": "code_execution_20260120", "tool_id": call_id}
    output = {"encrypted_stdout": encrypted_stdout, "stderr": "", "return_code": 0, "content": []}
    result = {"type": "encrypted_code_execution_result", **output}
    return [
        {"type": "server_tool_use", "id": call_id, "name": "code_execution", "input": {"code": "await web_search()"}},
        *(block | {"caller": caller} for block in blocks),
        {"type": "code_execution_tool_result", "tool_use_id": call_id, "content": result},
    ]


def create_search_exchange(search_tool: JSON, tool_names: list[str], tag: str, index: int) -> list[JSON]:
    """Return a tool search and a result that references the first few of `tool_names` (A60)."""
    call, result = create_server_exchange(search_tool, tag, index)
    references = [{"type": "tool_reference", "tool_name": name} for name in tool_names[:_MAX_SEARCH_RESULTS]]
    result["content"]["tool_references"] = references
    return [call, result]


def create_mcp_exchange(server_name: str, tool: JSON, tag: str, index: int) -> list[JSON]:
    """Return a call to the MCP tool `tool` and its result."""
    try:
        arguments = generate_value(tool["input_schema"])
    except UnsatisfiableSchemaError:
        arguments = None
    arguments = arguments if isinstance(arguments, dict) else {}
    call = create_call("mcp_tool_use", tag, index, name=tool["name"], server_name=server_name, input=arguments)
    return [call, _create_server_result(call, tag)]


def prepend_server_blocks(request: Request, content: list[JSON], mcp_lists: McpToolLists, tag: str) -> list[JSON]:
    """Return `content` with any missing MCP listings and results of pending calls, after a leading compaction."""
    blocks: list[JSON] = []
    if content and request.body.mcp_servers and betas.has_mcp(request.headers.betas, betas.MCP_PINNING):
        listed_servers = {block["mcp_server_name"] for block in content if block["type"] == "mcp_tool_listing"}
        blocks = [
            {"type": "mcp_tool_listing", "mcp_server_name": connection.server, "tools": list(connection.tools)}
            for connection in get_mcp_connections(request, mcp_lists)
            if connection.fetched and connection.server not in listed_servers
        ]
    handled_ids = {block["tool_use_id"] for block in content if is_server_result(block)}
    # Code that makes another call is still running, and has no result yet.
    handled_ids |= {block["caller"].get("tool_id") for block in content if is_programmatic(block)}
    pending_calls = [call for _, call in get_pending_calls(request) if call["id"] not in handled_ids]
    blocks += [_create_server_result(call, tag) for call in pending_calls]
    index = 1 if content and content[0]["type"] == "compaction" else 0
    return [*content[:index], *blocks, *content[index:]]


def create_compaction_block(tag: str) -> JSON:
    content = f"The conversation so far, in short: {tag}."
    return {"type": "compaction", "content": content, "encrypted_content": _create_opaque_value(tag)}


def create_compaction_reply(request: Request, scripted: UnsignedReply | None, tag: str) -> UnsignedReply:
    """Return the reply to an on-demand compaction request. It is empty if `scripted` has no compaction block."""
    block = next(filter(is_compaction, scripted.content), None) if scripted else create_compaction_block(tag)
    if block is None:
        if scripted and scripted.stop_reason != "compaction":
            return replace(scripted, content=[])
        return UnsignedReply([], tag)
    if block.get("encrypted_content") == _create_opaque_value(tag):  # Recorded signed blocks have no such field.
        block = {key: value for key, value in block.items() if key != "encrypted_content"}
    changes = ToolSet(request).net_changes() if betas.INLINE_TOOLS in request.headers.betas else []
    return UnsignedReply([block | {"signature": ""} | ({"tool_changes": changes} if changes else {})], tag)


def resumes_compaction(request: Request) -> bool:
    """Return True if `request` ends with an assistant message whose last block is a compaction."""
    message = request.messages[-1]
    return message.role == "assistant" and bool(message.blocks) and message.blocks[-1]["type"] == "compaction"


def can_compact(request: Request) -> bool:
    """Return True if `request` has a compaction edit, does not resume a compaction, and has no pending server call."""
    return get_compact_edit(request) is not None and not resumes_compaction(request) and not get_pending_calls(request)


def pauses_after_compaction(request: Request) -> bool:
    edit = get_compact_edit(request)
    return bool(edit and edit.pause_after_compaction)


def is_compaction_due(request: Request, input_tokens: int, trigger_tokens: int | None) -> bool:
    """Return True if `input_tokens` reaches `trigger_tokens`, which defaults to the trigger of the request's edit."""
    edit = get_compact_edit(request)
    if edit is None or not can_compact(request):
        return False
    if trigger_tokens is None:
        trigger_tokens = edit.trigger.value if edit.trigger else _DEFAULT_COMPACTION_TRIGGER
    return input_tokens >= trigger_tokens


def fill_fallback_blocks(request: Request, content: list[JSON], refusal_category: str | None) -> list[JSON]:
    """Complete each `fallback` block from the request's chain. Only a stream or resumption keeps declined output."""
    models = [entry.model for entry in get_fallback_chain(request)] or [get_default_fallback(request.model)]
    last_index, current_model, fallback_count = find_last_fallback(content), request.body.model, 0
    blocks = []
    for index, block in enumerate(content):
        if block["type"] == "fallback":
            target = {"model": request.models.get_model_name(models[min(fallback_count, len(models) - 1)])}
            trigger = {"type": "refusal", "category": refusal_category}
            block = {"type": "fallback", "from": {"model": current_model}, "to": target, "trigger": trigger} | block
            current_model, fallback_count = block["to"]["model"], fallback_count + 1
        if (
            request.body.stream
            or request.enables_resumption
            or index > last_index
            or block["type"] in _NON_OUTPUT_TYPES
        ):
            blocks.append(block)
    return blocks
