"""The AWS platforms: Bedrock's InvokeModel and Mantle (A99-A103, A107), and Claude Platform on AWS (A13)."""

import re
from base64 import b64encode
from dataclasses import replace
from functools import cached_property

from msgspec import structs

from thinkcheck.pipeline.interfaces import HttpResponse
from thinkcheck.platforms import base, eventstream
from thinkcheck.platforms.features import UNSUPPORTED_ON_BEDROCK_AND_VERTEX
from thinkcheck.wire import errors
from thinkcheck.wire.codec import JSON, encode_json
from thinkcheck.wire.errors import ERROR_TYPES, ApiError, ErrorTemplate
from thinkcheck.wire.models import Model
from thinkcheck.wire.request import Request
from thinkcheck.wire.sse import encode_event
from thinkcheck.wire.tool_definitions import get_tool_family

# Bedrock's wording.
NEEDS_PROFILE = ErrorTemplate(
    "A100",
    "Invocation of model ID {model} with on-demand throughput isn't supported. Retry your request with the ID or "
    "ARN of an inference profile that contains this model.",
)
# Our wording.
BAD_MODEL_ID = ErrorTemplate("A100", "The provided model identifier is invalid.")
_NOT_ON_MANTLE = ErrorTemplate("A107", "model: {model}", 404)
_SCHEMA_ENFORCEMENT_FAILED = ErrorTemplate("A111", "The output of the model does not match the schema.")

# AWS's exception name and status for each status of Anthropic's API (A102).
AWS_ERRORS = {
    400: ("ValidationException", 400),
    **dict.fromkeys((401, 402, 403), ("AccessDeniedException", 403)),
    404: ("ResourceNotFoundException", 404),
    429: ("ThrottlingException", 429),
    500: ("InternalServerException", 500),
    504: ("ModelTimeoutException", 408),
    529: ("ServiceUnavailableException", 503),
}
_STREAM_EXCEPTIONS = {ERROR_TYPES[status]: AWS_ERRORS[status][0] for status in (400, 429, 500, 529)}
_MODEL_ID = re.compile(r"(?P<profile>[a-z-]+\.)?anthropic\.(?P<model>.+?)(?:-v[0-9]+(?::\w+)*)?")
_ARN = re.compile(r"arn:[^/]*:(?P<resource_type>[a-z-]+)/(?P<id>.+)")
_OTHER_VENDOR_MODEL = re.compile(r"(?!.*(anthropic|claude))[a-z0-9-]+\.[a-z].*")
_MANTLE_MODEL_JSON = re.compile(rb'"(?:[a-z-]+\.)?anthropic\.')
_PROFILE_ONLY_MODELS = ("claude-opus-4-5-20251101", "claude-sonnet-4-5-20250929", "claude-haiku-4-5-20251001")
_MODELS_NOT_ON_MANTLE = ("claude-fable-5-2", "claude-mythos-5-2", "claude-opus-5-6", "claude-sonnet-5-6")


class AwsAdapter(base.CloudAdapter):
    """Claude Platform on AWS, which Anthropic operates. Only its credentials and its size limit differ."""

    name, title = "aws", "Claude Platform on AWS"

    def accepts_request(self, request: base.CloudRequest) -> bool:
        return bool(request.sigv4) or request.host.startswith("aws-external-anthropic.")

    def encode_response(self, response: HttpResponse) -> HttpResponse:
        return response


class BedrockAdapter(base.CloudAdapter):
    """The behavior that Mantle, InvokeModel and Converse share."""

    title = "Amazon Bedrock"
    max_megabytes = 20
    unsupported_features = UNSUPPORTED_ON_BEDROCK_AND_VERTEX
    models_without_message_effort: tuple[str, ...] = ("claude-opus-5", "claude-sonnet-5-5", "claude-haiku-5-5")
    id_infix = "bdrk_"
    request_id_header = "x-amzn-RequestId"

    def restrict_request(self, request: Request) -> Request:
        request = super().restrict_request(request)
        if request.model.name == "claude-mythos-5-1":  # Bedrock does not enforce its prefix check (A103).
            return structs.replace(request, model=replace(request.model, enforced_for="never"))
        return request

    def encode_message(self, message: JSON) -> JSON:
        """Also remove the fields that Bedrock omits. It reports a failed schema enforcement as an error (A111)."""
        if message.get("stop_reason") == "schema_enforcement_failed":
            raise _SCHEMA_ENFORCEMENT_FAILED()
        message = super().encode_message(message)
        message.pop("diagnostics", None)
        message["usage"] = {name: value for name, value in message["usage"].items() if name != "inference_geo"}
        return message

    def encode_stream(self, response: HttpResponse, events: list[JSON]) -> HttpResponse:
        if len(events) > 1 and events[-2].get("delta", {}).get("stop_reason") == "schema_enforcement_failed":
            # Bedrock sends no pings, so this one only keeps the events aligned with the frames of `response`.
            events = [*events[:-2], _SCHEMA_ENFORCEMENT_FAILED().body(None), {"type": "ping"}]
        return super().encode_stream(response, events)


class MantleAdapter(BedrockAdapter):
    """Bedrock's endpoint with the paths and bodies of the Messages API."""

    name = "mantle"
    removed_header_prefixes = base.ACCOUNT_HEADER_PREFIXES

    def accepts_request(self, request: base.CloudRequest) -> bool:
        """On the mock's own host, only the credentials, the user agent or the model id distinguish it from Foundry."""
        is_mantle_sdk = request.headers.get("user-agent", "").partition("/")[0].endswith("BedrockMantle")
        if request.host.startswith("bedrock-mantle.") or is_mantle_sdk:
            return True
        if request.sigv4:
            return request.sigv4["service"] == "bedrock-mantle"
        if not request.is_local_anthropic_path or "api-key" in request.headers or isinstance(request.body, ApiError):
            return False
        try:
            return bool(_MANTLE_MODEL_JSON.match(base.decode_fields(request.body).get("model", b"")))
        except ApiError, RecursionError:
            return False

    def translate_body(self, body: bytes) -> JSON:
        fields = base.decode_fields(body)
        self.user_profile_id = base.pop_field(fields, "user_profile_id", str | None)
        name = self.sent_model_id = base.pop_field(fields, "model")
        match = _MODEL_ID.fullmatch(name)
        if not match or not (model := self.models.find_model(match["model"])) or model.name in _MODELS_NOT_ON_MANTLE:
            raise _NOT_ON_MANTLE("model", model=name)
        return fields | {"model": match["model"]}

    def supports_tool(self, tool: JSON, model: Model) -> bool:
        is_excluded_version = (model.name, tool["type"]) == ("claude-opus-5-5", "code_execution_20260120")
        return not is_excluded_version and get_tool_family(tool) not in ("web_search", "web_fetch")

    def encode_frame(self, event: JSON, sse_frame: bytes) -> bytes:
        return b"" if event["type"] == "ping" else encode_event(event)


class RuntimeAdapter(BedrockAdapter):
    """The behavior that InvokeModel and Converse share: a model id in the path, AWS errors and binary streams."""

    serves_retired_models = True
    too_large_error = base.CloudAdapter.too_large_error._replace(status=400)
    key_headers = ()
    max_beta_header_lines = 0
    models_without_message_effort = (*BedrockAdapter.models_without_message_effort, "claude-mythos-5-1")
    removed_header_prefixes = ("anthropic-", "request-id", "x-should-retry", "cache-control")

    def accepts_request(self, request: base.CloudRequest) -> bool:
        return not _OTHER_VENDOR_MODEL.fullmatch(_get_bedrock_id(self.route["model"]) or "")

    def resolve_model(self) -> str:
        """Return Anthropic's id for the model in the path, or raise if Bedrock rejects it."""
        self.sent_model_id = self.route["model"]
        if (bedrock_id := _get_bedrock_id(self.route["model"])) is None:
            return base.UNRESOLVED_MODEL
        match = _MODEL_ID.fullmatch(bedrock_id)
        if match is None or self.models.find_model(match["model"]) is None:
            raise BAD_MODEL_ID("model")
        if not self.is_count and not match["profile"] and match["model"] in _PROFILE_ONLY_MODELS:
            raise NEEDS_PROFILE("model", model=bedrock_id)
        return match["model"]

    def encode_error(self, response: HttpResponse, error: ApiError) -> JSON:
        response.headers["x-amzn-ErrorType"], response.status = AWS_ERRORS.get(error.status, AWS_ERRORS[400])
        if error.template is errors.UNKNOWN_BETA:
            return {"message": "invalid beta flag"}
        return {"message": base.NO_CREDENTIALS_MESSAGE if error.status == 401 else error.message}

    def encode_token_count(self, token_count: JSON) -> JSON:
        return {"inputTokens": token_count["input_tokens"]}

    def encode_stream(self, response: HttpResponse, events: list[JSON]) -> HttpResponse:
        response.headers["content-type"] = eventstream.CONTENT_TYPE
        return super().encode_stream(response, events)

    @cached_property
    def streamed_message(self) -> JSON:
        """The fields of the message from the events so far, which the final frames repeat."""
        return {"usage": {}}

    def encode_frame(self, event: JSON, sse_frame: bytes) -> bytes:
        if event["type"] == "error":
            name = _STREAM_EXCEPTIONS.get(event["error"]["type"], "ModelStreamErrorException")
            payload = encode_json({"message": event["error"]["message"]})
            return eventstream.encode_exception_frame(name[0].lower() + name[1:], payload)
        if event["type"] in ("message_start", "message_delta"):
            fields, message = event.get("message") or event["delta"], self.streamed_message
            message |= fields | {"usage": message["usage"] | event.get("message", event).get("usage", {})}
        aws_events = self.translate_event(event) if event["type"] != "ping" else []
        return b"".join([eventstream.encode_event_frame(name, encode_json(payload)) for name, payload in aws_events])

    def translate_event(self, event: JSON) -> list[tuple[str, JSON]]:
        """Return the name and payload of each AWS event that represents `event`."""
        raise NotImplementedError


class InvokeModelAdapter(RuntimeAdapter):
    name = "bedrock"
    path_pattern = re.compile(r"/model/(?P<model>.+)/(?P<action>invoke|invoke-with-response-stream)\Z")

    def translate_body(self, body: bytes) -> JSON:
        fields, model_id = base.decode_fields(body), self.resolve_model()
        for name in ("model", "stream"):
            if name in fields:
                raise errors.EXTRA_FIELD(name)
        self.version, self.betas = base.pop_version(fields, "bedrock-2023-05-31", "A99"), base.pop_betas(fields)
        self.user_profile_id = base.pop_field(fields, "user_profile_id", str | None)
        self.paths.fields = {"anthropic-beta": "anthropic_beta", "model": "modelId"}
        fields = {name: value for name, value in fields.items() if not name.startswith("amazon-")}
        return fields | ({"stream": True} if self.is_stream_route else {}) | {"model": model_id}

    def supports_tool(self, tool: JSON, model: Model) -> bool:
        return get_tool_family(tool) != "web_search"

    def encode_error(self, response: HttpResponse, error: ApiError) -> JSON:
        body = super().encode_error(response, error)
        # AWS documents this error in Anthropic's format, and botocore reads only `message`.
        return (
            body | error.body(response.headers[self.request_id_header]) if error.template is errors.MISMATCH else body
        )

    def encode_reply(self, response: HttpResponse, message: JSON) -> JSON:
        for name, _, count in _list_token_counts(message["usage"]):
            response.headers[f"x-amzn-bedrock-{name}-token-count"] = str(count)
        response.headers["x-amzn-bedrock-invocation-latency"] = "1"
        return self.encode_message(message)

    def encode_stream(self, response: HttpResponse, events: list[JSON]) -> HttpResponse:
        response.headers["x-amzn-bedrock-content-type"] = "application/json"
        return super().encode_stream(response, events)

    def translate_event(self, event: JSON) -> list[tuple[str, JSON]]:
        if event["type"] == "message_stop":
            usage = self.streamed_message["usage"]
            counts = {f"{name}TokenCount": count for _, name, count in _list_token_counts(usage)}
            event = event | {
                "amazon-bedrock-invocationMetrics": counts | {"invocationLatency": 1, "firstByteLatency": 1}
            }
        return [("chunk", {"bytes": b64encode(encode_json(event)).decode()})]


def _list_token_counts(usage: JSON) -> list[tuple[str, str, int]]:
    """Return each count in `usage` that Bedrock repeats, after its names in a header and in the invocation metrics."""
    counts = [(name, name, usage.get(f"{name}_tokens", 0)) for name in ("input", "output")]
    cache_counts = [
        ("cache-read-input", "cacheReadInput", usage.get("cache_read_input_tokens") or 0),
        ("cache-write-input", "cacheWriteInput", usage.get("cache_creation_input_tokens") or 0),
    ]
    return counts + cache_counts if any(count for *_, count in cache_counts) else counts


def _get_bedrock_id(name: str) -> str | None:
    """Return the model or profile id in `name`, which may be an ARN. Return None for an ARN that contains neither."""
    name = name.partition(";")[0]
    if arn := _ARN.fullmatch(name):
        return arn["id"] if arn["resource_type"] in ("foundation-model", "inference-profile") else None
    return name
