"""Translate Converse content blocks to those of the Messages API (A104, A105)."""

from collections.abc import Callable, Sequence

from thinkcheck.platforms.converse import schema
from thinkcheck.wire.blocks import THINKING_TYPES
from thinkcheck.wire.codec import JSON, decode_json, encode_sorted_json


def omit_nulls(**fields: object) -> JSON:
    return {name: value for name, value in fields.items() if value is not None}


def translate_items[T: schema.Media | schema.Tool](
    items: Sequence[T], translate_item: Callable[[T], JSON]
) -> tuple[list[JSON], tuple[int, ...]]:
    """Return the translated `items` and their original indexes. A cache point becomes the previous `cache_control`."""
    translated: list[JSON] = []
    indexes = []
    for index, item in enumerate(items):
        if item.cache_point is None:
            translated.append(translate_item(item))
            indexes.append(index)
        elif translated and translated[-1].get("type") not in THINKING_TYPES:
            translated[-1]["cache_control"] = omit_nulls(type="ephemeral", ttl=item.cache_point.ttl)
    return translated, tuple(indexes)


def translate_block(block: schema.Block) -> JSON:
    if reasoning := block.reasoning_content:
        if reasoning_text := reasoning.reasoning_text:
            return omit_nulls(type="thinking", thinking=reasoning_text.text, signature=reasoning_text.signature)
        return {"type": "redacted_thinking", "data": (reasoning.redacted_content or b"").decode(errors="replace")}
    if tool_use := block.tool_use:
        return {"type": "tool_use", "id": tool_use.tool_use_id, "name": tool_use.name, "input": tool_use.input}
    if result := block.tool_result:
        content, _ = translate_items(result.content, _translate_result_block)
        is_error = result.status == "error" or None
        return omit_nulls(type="tool_result", tool_use_id=result.tool_use_id, content=content, is_error=is_error)
    if guard_content := block.guard_content:
        return _translate_media(
            schema.Media(text=guard_content.text.text if guard_content.text else None, image=guard_content.image)
        )
    if citations_content := block.citations_content:
        return _build_text_block("".join(part.text for part in citations_content.content)) | {
            "citations": citations_content.citations
        }
    if change := block.tool_addition or block.tool_removal:
        tool = change.tool
        mcp_type = "mcp_tool_reference" if tool.name else "mcp_toolset_reference"
        default_type = mcp_type if tool.server_name else "tool_reference"
        reference = omit_nulls(type=tool.type or default_type, name=tool.name, server_name=tool.server_name)
        return {"type": "tool_addition" if block.tool_addition else "tool_removal", "tool": reference}
    return _translate_media(block)


def _translate_result_block(block: schema.ResultBlock) -> JSON:
    if block.json is None:
        return _translate_media(block)
    # How Bedrock serializes it for the model is unknown, so only its value is compared.
    return _build_text_block(encode_sorted_json(decode_json(bytes(block.json))).decode())


def _build_text_block(text: str) -> JSON:
    return {"type": "text", "text": text}


def _translate_media(block: schema.Media) -> JSON:
    if block.text is not None:
        return _build_text_block(block.text)
    if image := block.image:
        return {"type": "image", "source": _translate_source(image.source, f"image/{image.format}")}
    if document := block.document:
        source = _translate_source(document.source, f"application/{document.format}")
        return omit_nulls(
            type="document", source=source, title=document.name, context=document.context, citations=document.citations
        )
    if result := block.search_result:
        content = [_build_text_block(part.text) for part in result.content]
        return omit_nulls(
            type="search_result", source=result.source, title=result.title, content=content, citations=result.citations
        )
    raise schema.MALFORMED("messages", reason="this model takes no video or audio")


def _translate_source(source: schema.Source, media_type: str) -> JSON:
    if source.s3_location:
        return {"type": "url", "url": source.s3_location.uri}
    if source.content is not None:
        return {"type": "content", "content": [_build_text_block(part.text) for part in source.content]}
    if source.text is not None:
        return {"type": "text", "media_type": "text/plain", "data": source.text}
    return {"type": "base64", "media_type": media_type, "data": source.bytes}
