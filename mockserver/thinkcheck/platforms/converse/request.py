"""Translate a Converse request to the fields of a Messages request (A104, A105). Each message keeps its index."""

from typing import NamedTuple

from msgspec import Raw

from thinkcheck.platforms.base import TranslationCache
from thinkcheck.platforms.converse import schema
from thinkcheck.platforms.converse.blocks import omit_nulls, translate_block, translate_items
from thinkcheck.platforms.paths import PathMap
from thinkcheck.wire import betas, errors
from thinkcheck.wire.codec import JSON, decode_json, encode_json
from thinkcheck.wire.message import TOOL_CHANGE_TYPES

# Bedrock's wording.
NULL_REASONING = errors.ErrorTemplate(
    "A104",
    "1 validation error detected: Value at 'messages.{message}.member.content.{block}.member.reasoningContent."
    "reasoningText.text' failed to satisfy constraint: Member must not be null",
)
_EXTRA = "additionalModelRequestFields"
FIELD_PATHS = {
    "model": "modelId",
    "max_tokens": "inferenceConfig.maxTokens",
    "temperature": "inferenceConfig.temperature",
    "top_p": "inferenceConfig.topP",
    "stop_sequences": "inferenceConfig.stopSequences",
    "tools": "toolConfig.tools",
    "tool_choice": "toolConfig.toolChoice",
    "output_config": "outputConfig",
    "anthropic-beta": f"{_EXTRA}.anthropic_beta",
    "anthropic_beta": f"{_EXTRA}.anthropic_beta",
}
SUFFIX_PATHS = {
    ".thinking": ".reasoningContent.reasoningText",
    ".thinking.thinking": ".reasoningContent.reasoningText.text",
    ".tool_use": ".toolUse",
    ".tool_use.id": ".toolUse.toolUseId",
    ".tool_result": ".toolResult",
    ".tool_result.tool_use_id": ".toolResult.toolUseId",
    ".tool_addition": ".toolAddition",
    ".tool_removal": ".toolRemoval",
    ".custom": ".toolSpec",
    ".custom.input_schema": ".toolSpec.inputSchema.json",
}


class _TranslatedMessage(NamedTuple):
    data: bytes
    # The original index of each block, if a cache point moved any.
    original_indexes: tuple[int, ...] | None
    has_tool_change: bool


def translate_options(request: schema.Request, default_max_tokens: int) -> JSON:
    """Return the Messages fields for the `inferenceConfig` and `outputConfig` of `request`."""
    config, output_config = request.inference_config or schema.InferenceConfig(), None
    if request.output_config:
        output_config = omit_nulls(effort=request.output_config.effort)
        if text_format := request.output_config.text_format:
            json_schema = decode_json(text_format.structure.json_schema.schema.encode())
            output_config["format"] = {"type": "json_schema", "schema": json_schema}
    return omit_nulls(
        max_tokens=config.max_tokens or default_max_tokens,
        temperature=config.temperature,
        top_p=config.top_p,
        stop_sequences=config.stop_sequences,
        output_config=output_config,
    )


def translate_conversation(
    request: schema.Request, cache: TranslationCache, paths: PathMap, beta_names: list[str]
) -> JSON:
    """Return `messages`, `system` and the tool fields. Add moved items to `paths`, and any beta to `beta_names`."""
    get_recent = cache.recent.get
    messages: list[_TranslatedMessage] = [
        get_recent(data) or cache.get(data, len(data)) or cache.put(data, _translate_message(data, index), len(data))
        for index, data in enumerate(map(bytes, request.messages or ()))
    ]
    fields: JSON = {"messages": Raw(b"[%b]" % b",".join([message.data for message in messages]))}
    for index, message in enumerate(messages):
        if message.original_indexes:
            paths.items[f"messages.{index}.content"] = message.original_indexes
        if message.has_tool_change:
            beta_names.append(betas.TOOL_CHANGES)  # Whether Converse requires this beta is unknown.
    if request.system:
        fields["system"], paths.items["system"] = translate_items(request.system, translate_block)
    tool_config = bytes(request.tool_config)
    key = b"toolConfig" + tool_config  # The prefix distinguishes it from a message with the same bytes.
    translated = cache.get(key, len(key)) or cache.put(key, _translate_tool_config(tool_config), len(key))
    tool_fields, paths.items["tools"] = translated
    fields.update(tool_fields)
    return fields


def _translate_message(data: bytes, index: int) -> _TranslatedMessage:
    message = schema.decode_struct(data, schema.Message, f"messages.{index}")
    for block_index, block in enumerate(message.content):
        reasoning_text = block.reasoning_content.reasoning_text if block.reasoning_content else None
        if reasoning_text and reasoning_text.text is None:
            path = f"messages.{index}.content.{block_index}.thinking.thinking"
            raise NULL_REASONING(path, message=index + 1, block=block_index + 1)
    content, indexes = translate_items(message.content, translate_block)
    # A message of only cache points becomes empty, which is valid only for the assistant role.
    role = "assistant" if message.content and not content else message.role
    moved_indexes = indexes if indexes != tuple(range(len(indexes))) else None
    has_tool_change = any(block["type"] in TOOL_CHANGE_TYPES for block in content)
    return _TranslatedMessage(encode_json({"role": role, "content": content}), moved_indexes, has_tool_change)


def _translate_tool_config(data: bytes) -> tuple[JSON, tuple[int, ...]]:
    """Return the fields `tools` and `tool_choice`, and the original index of each tool."""
    if data == b"null":
        return {}, ()
    config = schema.decode_struct(data, schema.ToolConfig, "toolConfig")
    tools, indexes = translate_items(config.tools, _translate_tool)
    fields: JSON = {"tools": [Raw(encode_json(tool)) for tool in tools]} if tools else {}
    if choice := config.tool_choice:
        choice_type = "auto" if choice.any is None else "any"
        fields["tool_choice"] = {"type": "tool", "name": choice.tool.name} if choice.tool else {"type": choice_type}
    return fields, indexes


def _translate_tool(tool: schema.Tool) -> JSON:
    if (spec := tool.tool_spec) is None:
        raise errors.UNMODELLED("tools", feature="Converse's `systemTool`")
    input_schema = spec.input_schema.json
    return omit_nulls(name=spec.name, description=spec.description, input_schema=input_schema, strict=spec.strict)


def merge_extra_fields(fields: JSON, extra_fields: JSON, paths: PathMap) -> None:
    """Merge `additionalModelRequestFields` into `fields`, and record their paths. Tools are appended."""
    for name in ("anthropic_version", "stream"):
        extra_fields.pop(name, None)
    if isinstance(extra_fields.get("tools"), list):
        extra_tools = extra_fields.pop("tools")
        fields["tools"] = [*fields.get("tools", ()), *extra_tools]
        paths.items["tools"] += tuple(f"{_EXTRA}.tools.{index}" for index in range(len(extra_tools)))
    for name, value in extra_fields.items():
        are_objects = isinstance(value, dict) and isinstance(fields.get(name), dict)
        fields[name] = fields[name] | value if are_objects else value
    paths.fields = paths.fields | {name: f"{_EXTRA}.{name}" for name in extra_fields}
