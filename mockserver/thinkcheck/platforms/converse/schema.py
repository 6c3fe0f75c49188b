"""The schema of a Converse request (A104). AWS ignores unknown members, so these structs allow them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from thinkcheck.wire.codec import decode_json
from thinkcheck.wire.errors import ErrorTemplate

# Our wording.
MALFORMED = ErrorTemplate("A104", "Malformed input request: {reason}")


def decode_struct[T](data: bytes, struct_type: type[T], path: str = "") -> T:
    """Decode `data`, which is at `path` in the request, or raise `ApiError`."""
    try:
        return msgspec.json.decode(data, type=struct_type)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        decode_json(data)  # Raises the API's error for invalid JSON.
        reason = str(error).replace("`$", f"`{path}") if path else str(error).replace("`$.", "`")
        raise MALFORMED(path or "body", reason=reason) from None


class Structure(Struct, rename="camel"):
    """An AWS structure, whose members have camel-case names."""


class Union(Structure):
    """Exactly one member is set."""

    def __post_init__(self) -> None:
        if sum(getattr(self, name) is not None for name in self.__struct_fields__) != 1:
            raise ValueError(f"Expected exactly one of {', '.join(self.__struct_encode_fields__)}")


class Text(Structure):
    text: str


class CachePoint(Structure):
    type: Literal["default"]
    ttl: Literal["5m", "1h"] | None = None


class S3Location(Structure):
    uri: str


class Source(Union):
    # Not decoded from base64.
    bytes: str | None = None
    s3_location: S3Location | None = None
    text: str | None = None
    content: list[Text] | None = None


class Image(Structure):
    format: Literal["png", "jpeg", "gif", "webp"]
    source: Source


class Document(Structure):
    name: str
    source: Source
    format: str = "txt"
    context: str | None = None
    citations: dict[str, Any] | None = None


class SearchResult(Structure):
    source: str
    title: str
    content: list[Text]
    citations: dict[str, Any] | None = None


class GuardContent(Union):
    text: Text | None = None
    image: Image | None = None


class Media(Union):
    text: str | None = None
    image: Image | None = None
    document: Document | None = None
    search_result: SearchResult | None = None
    video: Any = None
    cache_point: CachePoint | None = None


class ResultBlock(Media):
    # Raw, to distinguish JSON null from an absent member.
    json: Raw = None  # type: ignore[assignment]


class ToolUse(Structure):
    tool_use_id: str
    name: str
    input: Any


class ToolResult(Structure):
    tool_use_id: str
    content: list[ResultBlock]
    status: Literal["success", "error"] | None = None


class ReasoningText(Structure):
    text: str | None = None
    signature: str | None = None


class Reasoning(Union):
    reasoning_text: ReasoningText | None = None
    redacted_content: bytes | None = None


class CitationsContent(Structure):
    content: list[Text] = []
    citations: list[dict[str, Any]] = []


class ToolReference(Structure):
    type: str | None = None
    name: str | None = None
    server_name: str | None = None


class ToolChange(Structure):
    tool: ToolReference


class Block(Media):
    audio: Any = None
    tool_use: ToolUse | None = None
    tool_result: ToolResult | None = None
    guard_content: GuardContent | None = None
    reasoning_content: Reasoning | None = None
    citations_content: CitationsContent | None = None
    tool_addition: ToolChange | None = None
    tool_removal: ToolChange | None = None


class Message(Structure):
    role: Literal["user", "assistant", "system"]
    content: list[Block]


class InputSchema(Structure):
    json: Any


class ToolSpec(Structure):
    name: str
    input_schema: InputSchema
    description: str | None = None
    strict: bool | None = None


class Tool(Union):
    tool_spec: ToolSpec | None = None
    system_tool: dict[str, Any] | None = None
    cache_point: CachePoint | None = None


class NamedTool(Structure):
    name: str


class ToolChoice(Union):
    auto: dict[str, Any] | None = None
    any: dict[str, Any] | None = None
    tool: NamedTool | None = None


class ToolConfig(Structure):
    tools: list[Tool]
    tool_choice: ToolChoice | None = None


class InferenceConfig(Structure):
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop_sequences: list[str] | None = None


class JsonSchema(Structure):
    schema: str


class FormatStructure(Structure):
    json_schema: JsonSchema


class TextFormat(Structure):
    type: Literal["json_schema"]
    structure: FormatStructure


class OutputConfig(Structure):
    text_format: TextFormat | None = None
    effort: str | None = None


class Request(Structure):
    """The large members stay raw, so that their translations can be cached by their bytes."""

    messages: list[Raw] | None = None
    system: list[Block] | None = None
    tool_config: Raw = Raw(b"null")
    inference_config: InferenceConfig | None = None
    output_config: OutputConfig | None = None
    additional_model_request_fields: dict[str, Any] | None = None
    additional_model_response_field_paths: list[str] | None = None


class InvokeInput(Structure):
    body: bytes


class CountInput(Union):
    invoke_model: InvokeInput | None = None
    converse: Request | None = None


class CountRequest(Structure):
    input: CountInput
