"""Pause a reply for a request with resumption enabled, and continue it from its token (R5-R9).

A reply is generated whole and then split. The blocks after the pause travel in the token.
"""

import json
from dataclasses import replace

from thinkcheck.binding.digests import digest_message
from thinkcheck.binding.resumption import Remainder, encode_token
from thinkcheck.findings.reply_index import create_tag
from thinkcheck.pipeline.analysis import RequestAnalysis
from thinkcheck.replies.faults import BlockType
from thinkcheck.replies.message import INTERRUPTION, UnsignedReply, count_output_tokens
from thinkcheck.wire.blocks import SERVER_CALL_TYPES, THINKING_TYPES, find_last_fallback, is_server_result
from thinkcheck.wire.codec import JSON, decode_json, encode_json
from thinkcheck.wire.message import Message
from thinkcheck.wire.request import PAUSE_REASONS, Request
from thinkcheck.wire.validation.resumption import get_pause_restriction, iter_resumed_blocks


def _decode_content(remainder: Remainder | None) -> list[JSON]:
    return list(decode_json(remainder.content, as_written=True)) if remainder else []


def restore_remainder(remainder: Remainder) -> UnsignedReply:
    content = _decode_content(remainder)
    return UnsignedReply(
        content, remainder.tag, remainder.stop_reason, remainder.stop_sequence, remainder.is_target_case
    )


def pause_reply(
    request: Request, reply: UnsignedReply, resumed: Remainder | None, max_tokens: int | None, cut_off: BlockType | None
) -> UnsignedReply:
    """Return `reply` up to its first pause: at `max_tokens`, at an interruption, or inside a block of type `cut_off`.

    `resumed` is the remainder that `reply` was restored from, if any.
    """
    returned_count = resumed.token_count if resumed else 0
    limit = None if max_tokens is None else max_tokens + returned_count
    content = [block for block in reply.content if block != INTERRUPTION]
    if find_last_fallback(content) >= 0:  # It would get no token, so it is not interrupted.
        reply = replace(reply, content=content)
    if (pause := _find_pause(reply.content, limit, cut_off)) is None:
        has_earlier_call = any(block["type"] == "tool_use" for block in iter_resumed_blocks(request))
        stop_reason = "tool_use" if has_earlier_call and reply.stop_reason == "end_turn" else reply.stop_reason
        return replace(reply, content=content, stop_reason=stop_reason)
    index, token_count, stop_reason = pause
    complete, rest = [block for block in reply.content[:index] if block != INTERRUPTION], reply.content[index:]
    tag = reply.tag
    if complete:
        # The ledger identifies each response by its own tag.
        tag = create_tag(reply.tag.encode())
        data = encode_json(rest).decode().replace(reply.tag, tag)
        for call_id in (block["id"] for block in complete if block["type"] in SERVER_CALL_TYPES):
            data = data.replace(call_id.replace(reply.tag, tag), call_id)
        rest = decode_json(data.encode(), as_written=True)
    else:
        token_count = max(token_count, returned_count)
    text = _get_streamed_text(rest[0])
    character_count = len(text) * token_count // max(1, count_output_tokens(rest[0]))
    # A scenario's target case is the last response of the turn that has thinking.
    has_later_thinking = any(block["type"] in THINKING_TYPES for block in rest)
    is_rest_target = reply.is_target_case and has_later_thinking
    remainder = Remainder(
        encode_json(rest), tag, reply.stop_reason, reply.stop_sequence, is_rest_target, token_count, character_count
    )
    return replace(
        reply,
        content=complete,
        stop_reason=stop_reason,
        stop_sequence=None,
        is_target_case=reply.is_target_case and not has_later_thinking,
        remainder=remainder,
        incomplete_content=_build_incomplete_content(rest[0], text[:character_count]) if token_count else [],
    )


def _find_pause(content: list[JSON], max_tokens: int | None, cut_off: BlockType | None) -> tuple[int, int, str] | None:
    """Return the index of the interrupted block, the number of its tokens that are returned, and the stop reason."""
    types = [block["type"] for block in content]
    cut_index = None if cut_off is None else types.index(cut_off) if cut_off in types else len(content) - 1
    used_count = 0
    for index, block in enumerate(content):
        token_count = count_output_tokens(block)
        is_interrupted = index > 0 and content[index - 1] == INTERRUPTION and block != INTERRUPTION
        kept_count = token_count // 2 if index == cut_index or is_interrupted else token_count
        if max_tokens is not None and used_count + kept_count > max_tokens:
            return index, max_tokens - used_count, "max_tokens"
        if index == cut_index or is_interrupted:
            return (
                index,
                kept_count,
                "server_timeout" if is_interrupted and block["type"] == "thinking" else "max_tokens",
            )
        used_count += token_count
    return None


def _get_streamed_text(block: JSON) -> str:
    """Return the text that the deltas of `block` add up to."""
    if "input" in block:
        return json.dumps(block["input"], ensure_ascii=False) if block["input"] else ""
    return str(block.get("text") or block.get("thinking") or "")


def _build_incomplete_content(block: JSON, text: str) -> list[JSON]:
    """Return the `incomplete_content` for `block`, of which `text` has been generated (R6)."""
    item_type = f"incomplete_{block['type']}"
    if block["type"] == "text":
        return [{"type": item_type, "text": text, "citations": None}]
    if block["type"] == "thinking":
        return [{"type": item_type, "thinking": text}]
    if "input" not in block:
        return []
    fields = {key: value for key, value in block.items() if key not in ("type", "id", "input")}
    return [{"type": item_type, "tool_use_id": block["id"], **fields, "partial_json": text}]


def add_resumption_fields(
    analysis: RequestAnalysis, reply: UnsignedReply, reply_id: bytes, message: JSON, *, can_expire: bool
) -> None:
    """Add `stop_details` and `incomplete_content` to the response `message` for `reply`, which has been signed."""
    details = message["stop_details"] = message["stop_details"] or {"type": reply.stop_reason}
    message["incomplete_content"] = reply.incomplete_content
    if reply.stop_reason != "max_tokens":
        # A response generates the returned part of its own interrupted block, but not the output that it replays.
        replayed_count = analysis.remainder.token_count if analysis.remainder else 0
        _add_output_tokens(message["usage"], (reply.remainder.token_count if reply.remainder else 0) - replayed_count)
    if reply.stop_reason in (*PAUSE_REASONS, "refusal"):
        token = _create_token(analysis, reply, reply_id, can_expire)
        details["resumption"] = {"type": "available", "token": token} if token else {"type": "unavailable"}


def _add_output_tokens(usage: JSON, token_count: int) -> None:
    for counts in (usage, *usage.get("iterations", ())[-1:]):
        counts["output_tokens"] = max(0, counts["output_tokens"] + token_count)
    if details := usage.get("output_tokens_details"):
        details["thinking_tokens"] = min(details["thinking_tokens"], usage["output_tokens"])


def _create_token(analysis: RequestAnalysis, reply: UnsignedReply, reply_id: bytes, can_expire: bool) -> str | None:
    """Return the token that continues `reply`, or None if its stop has none (R9, R17)."""
    request, history, result = analysis.get_accepted()
    # The mock does not resume a reply that involves a fallback model.
    is_fallback = reply.served_by or find_last_fallback(reply.content + _decode_content(reply.remainder)) >= 0
    if reply.stop_reason == "refusal" or is_fallback or request.body.compaction is not None:
        return None
    last_block = reply.content[-1] if reply.content and not reply.incomplete_content else {"type": ""}
    if get_pause_restriction(request) and not (last_block["type"] in SERVER_CALL_TYPES or is_server_result(last_block)):
        return None
    message = Message({"role": "assistant", "content": decode_json(encode_json(reply.content))}, 0)
    return encode_token(
        request,
        history.state.append_message(digest_message(message)),
        result,
        reply_id=reply_id,
        scope=analysis.resumption_scope,
        stop_reason=reply.stop_reason,
        remainder=reply.remainder,
        can_expire=can_expire,
    )
