"""An unsigned reply, the output limits of a request, and the response message with its usage."""

import sys
from dataclasses import dataclass, field

from thinkcheck.binding.resumption import Remainder
from thinkcheck.binding.signing import count_thinking_tokens
from thinkcheck.pipeline.responses import format_timestamp, generate_id
from thinkcheck.pipeline.usage import TokenUsage
from thinkcheck.wire import betas
from thinkcheck.wire.blocks import SERVER_CALL_TYPES, THINKING_TYPES, find_last_fallback, is_compaction, is_programmatic
from thinkcheck.wire.codec import JSON, encode_json
from thinkcheck.wire.message import is_blank
from thinkcheck.wire.request import Request

CHARACTERS_PER_TOKEN = 4
CALL_ID_PREFIXES = {"tool_use": "toolu", "server_tool_use": "srvtoolu", "mcp_tool_use": "mcptoolu"}
# In unsigned content, this pauses the reply inside the next block. It is never sent.
INTERRUPTION: JSON = {"type": "interruption"}
_CONTAINER_LIFETIME_SECONDS = 270
_STOP_REASONS_BY_LAST_BLOCK = {
    **dict.fromkeys(THINKING_TYPES, "max_tokens"),
    **dict.fromkeys(SERVER_CALL_TYPES, "pause_turn"),
    "compaction": "compaction",
}


@dataclass(slots=True)
class UnsignedReply:
    content: list[JSON]
    tag: str
    # Inferred from `content` if empty.
    stop_reason: str = ""
    stop_sequence: str | None = None
    # It contains the edge case that the scenario tests.
    is_target_case: bool = False
    refusal_category: str | None = None
    # The fallback model that answered instead of the requested one, with no `fallback` block (A89).
    served_by: str | None = None
    # Overrides the mock's estimate.
    input_tokens: int | None = None
    # A condition made its text longer than `max_tokens` permits.
    is_padded: bool = False
    # For a paused reply: the rest of it, and what has been generated of its interrupted block.
    remainder: Remainder | None = None
    incomplete_content: list[JSON] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.stop_reason:
            block_types = [block["type"] for block in self.content[find_last_fallback(self.content) + 1 :]]
            stop_reason = _STOP_REASONS_BY_LAST_BLOCK.get(block_types[-1] if block_types else "", "end_turn")
            self.stop_reason = "tool_use" if "tool_use" in block_types else stop_reason


def create_call(block_type: str, tag: str, index: int, **fields: object) -> JSON:
    """Return a call block with `fields`. Its id has the API's length and alphabet, and contains `tag` and `index`."""
    return {"type": block_type, "id": f"{CALL_ID_PREFIXES[block_type]}_01{tag}Kq{index:03d}ZxVwT", **fields}


def count_output_tokens(block: JSON) -> int:
    if block["type"] in THINKING_TYPES:
        return count_thinking_tokens(block)
    if block["type"] == "text":
        return len(block["text"]) // CHARACTERS_PER_TOKEN + 1
    return len(encode_json(block["input"])) // CHARACTERS_PER_TOKEN + 4 if "input" in block else 0


def apply_output_limits(reply: UnsignedReply, max_tokens: int | None, stop_sequences: list[str]) -> UnsignedReply:
    """Return `reply`, or a new reply that ends at `max_tokens` or at the first of `stop_sequences`."""
    remaining_tokens = sys.maxsize if max_tokens is None else max_tokens
    for index, block in enumerate(reply.content):
        if stop_sequences and block["type"] == "text":
            text = block["text"]
            matches = [(text.index(sequence), sequence) for sequence in stop_sequences if sequence and sequence in text]
            end, sequence = min(matches, default=(0, None))
            if sequence and end // CHARACTERS_PER_TOKEN < remaining_tokens:
                return UnsignedReply(_truncate_content(reply.content, index, end), reply.tag, "stop_sequence", sequence)
        token_count = count_output_tokens(block)
        if token_count > remaining_tokens:
            content = _truncate_content(reply.content, index, max(0, remaining_tokens * CHARACTERS_PER_TOKEN - 1))
            if remaining_tokens and block["type"] == "thinking":
                content.append(block | {"thinking": block["thinking"][:remaining_tokens]})
            return UnsignedReply(content, reply.tag, "max_tokens")
        remaining_tokens -= token_count
    return reply


def _truncate_content(content: list[JSON], index: int, character_count: int) -> list[JSON]:
    """Return the blocks before `index`, and the first `character_count` characters of a text block at `index`."""
    block = content[index]
    partial = block | {"text": block["text"][:character_count]} if block["type"] == "text" else None
    return content[:index] + ([partial] if partial and not is_blank(partial) else [])


def get_serving_model(request: Request, reply: UnsignedReply) -> str:
    """Return the id of the model that generated the end of `reply`."""
    index = find_last_fallback(reply.content)
    return str(reply.content[index]["to"]["model"]) if index >= 0 else reply.served_by or request.body.model


def build_message(
    request: Request,
    reply: UnsignedReply,
    message_id: str,
    usage: TokenUsage,
    compacted_tokens: int,
    transformations: list[JSON],
) -> JSON:
    """Return the response message. `compacted_tokens` is the input that a compaction in `reply` replaced."""
    message: JSON = {
        "model": get_serving_model(request, reply),
        "id": message_id,
        "type": "message",
        "role": "assistant",
        "content": reply.content,
        "container": _build_container(request) if any(map(is_programmatic, reply.content)) else None,
        "stop_reason": reply.stop_reason,
        "stop_sequence": reply.stop_sequence,
        "stop_details": None,
        "usage": _build_usage(request, reply, usage.tokens, compacted_tokens),
    }
    if reply.stop_reason == "refusal":
        message["stop_details"] = {"type": "refusal", "category": reply.refusal_category, "explanation": None}
    if betas.BINDING_CONTROLS in request.headers.betas:
        message["input_transformations"] = transformations
    message["diagnostics"] = None
    if request.body.context_management is not None:
        message["context_management"] = {"applied_edits": usage.applied_edits}
    return message


def _build_container(request: Request) -> JSON:
    """Return the message's `container`, which keeps the id from `request` if it has one."""
    container = request.body.container
    container_id = (container.get("id") if isinstance(container, dict) else container) or generate_id("container")
    return {"id": container_id, "expires_at": format_timestamp(_CONTAINER_LIFETIME_SECONDS)}


def _build_token_counts(input_tokens: int, output_tokens: int, **fields: object) -> JSON:
    return {
        "input_tokens": input_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
        "cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 0},
        "output_tokens": output_tokens,
        **fields,
    }


def _build_usage(request: Request, reply: UnsignedReply, input_tokens: int, compacted_tokens: int) -> JSON:
    """Return the message's `usage`. Its top-level counts exclude compaction and the models that declined."""
    start = find_last_fallback(reply.content) + 1
    blocks = reply.content[start:]
    is_truncated = reply.stop_reason == "max_tokens"
    output_tokens = request.body.max_tokens if is_truncated else sum(map(count_output_tokens, blocks))
    is_only_compaction = request.body.compaction is not None or reply.stop_reason == "compaction"
    if is_only_compaction:
        input_tokens = output_tokens = 0
    elif reply.input_tokens is not None:
        input_tokens = reply.input_tokens
    tier = "batch" if request.endpoint == "batch" else "standard"
    usage = _build_token_counts(input_tokens, output_tokens, service_tier=tier, inference_geo="global")
    if request.model.default_thinking == "adaptive":
        thinking_tokens = sum([count_thinking_tokens(block) for block in blocks if block["type"] in THINKING_TYPES])
        usage["output_tokens_details"] = {"thinking_tokens": min(thinking_tokens, output_tokens)}
    is_fallback = start > 0 or reply.served_by is not None
    if compacted_tokens or is_fallback or betas.COMPACT_THRESHOLD in request.headers.betas:
        usage["iterations"] = _build_earlier_iterations(reply.content, input_tokens, compacted_tokens)
        if not is_only_compaction:
            fallback_fields = {"type": "fallback_message", "model": get_serving_model(request, reply)}
            fields = fallback_fields if is_fallback else {"type": "message"}
            usage["iterations"].append(_build_token_counts(input_tokens, output_tokens, **fields))
    return usage


def _build_earlier_iterations(content: list[JSON], input_tokens: int, compacted_tokens: int) -> list[JSON]:
    """Return the `usage.iterations` entries for a compaction and for each model that declined."""
    iterations = []
    if compacted_tokens:
        length = sum(len(block["content"]) for block in content if is_compaction(block))
        iterations.append(_build_token_counts(compacted_tokens, length // CHARACTERS_PER_TOKEN, type="compaction"))
    output_tokens = 0
    for block in content:
        output_tokens += count_output_tokens(block)
        if block["type"] == "fallback":
            model = block["from"]["model"]
            iterations.append(_build_token_counts(input_tokens, output_tokens, type="message", model=model))
            output_tokens = 0
    return iterations
