"""The adapters for Converse (A104-A106), and for CountTokens, whose input is a Converse or an InvokeModel request."""

import re

from msgspec import structs

from thinkcheck.pipeline.interfaces import HttpResponse, MessagesRequest
from thinkcheck.platforms import base, bedrock
from thinkcheck.platforms.converse import request as translation
from thinkcheck.platforms.converse import schema
from thinkcheck.platforms.converse.response import MODEL_ERROR_PREFIX, encode_converse_events, encode_converse_response
from thinkcheck.platforms.features import UNSUPPORTED_ON_CONVERSE, Feature
from thinkcheck.wire import errors
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.headers import OLD_VERSION
from thinkcheck.wire.request import Request
from thinkcheck.wire.system_and_tools import Tools
from thinkcheck.wire.tool_definitions import SERVER_FAMILIES, get_tool_family

# Bedrock accepts these fields in a token count, and Anthropic's API does not (A90).
_UNCOUNTED_FIELDS = ("max_tokens", "metadata", "stop_sequences", "service_tier", "temperature", "top_p", "top_k")
# These errors do not come from the model.
_UNPREFIXED_ERRORS = (
    bedrock.BAD_MODEL_ID,
    bedrock.NEEDS_PROFILE,
    bedrock.RuntimeAdapter.too_large_error,
    schema.MALFORMED,
    translation.NULL_REASONING,
    errors.UNMODELLED,
    errors.NO_SAFE_REPLY,
)


class ConverseAdapter(bedrock.RuntimeAdapter):
    name = "converse"
    path_pattern = re.compile(r"/model/(?P<model>.+)/(?P<action>converse|converse-stream|count-tokens)\Z")
    # S3 locations are translated to URL sources.
    unsupported_features = bedrock.RuntimeAdapter.unsupported_features - {Feature.URL_SOURCES} | UNSUPPORTED_ON_CONVERSE
    # The request's `additionalModelResponseFieldPaths`.
    _response_field_paths: tuple[str, ...] = ()

    def accepts_request(self, request: base.CloudRequest) -> bool:
        try:
            is_converse = not self.is_count or (
                isinstance(request.body, bytes) and _decode_count(request.body).converse
            )
        except ApiError, RecursionError:
            return False
        return bool(is_converse) and super().accepts_request(request)

    def decode_request(self, request: base.CloudRequest) -> MessagesRequest:
        self.paths.fields, self.paths.suffixes = translation.FIELD_PATHS, translation.SUFFIX_PATHS
        return super().decode_request(request)

    def translate_body(self, body: bytes) -> JSON:
        request = _decode_count(body).converse if self.is_count else schema.decode_struct(body, schema.Request)
        model_id = self.resolve_model()
        model = self.models.find_model(model_id)
        assert request
        assert model
        self._response_field_paths = tuple(request.additional_model_response_field_paths or ())
        fields = translation.translate_options(request, model.output_cap)
        extra_fields = dict(request.additional_model_request_fields or {})
        self.version, self.betas = OLD_VERSION, base.pop_betas(extra_fields)
        self.user_profile_id = base.pop_field(extra_fields, "user_profile_id", str | None)
        fields |= translation.translate_conversation(request, self.cache, self.paths, self.betas)
        translation.merge_extra_fields(fields, extra_fields, self.paths)
        fields |= ({"stream": True} if self.is_stream_route else {}) | {"model": model_id}
        return _remove_uncounted_fields(fields) if self.is_count else fields

    def restrict_request(self, request: Request) -> Request:
        """Also remove compaction edits and server tools, since Converse has no blocks for their output."""
        request = super().restrict_request(request)
        body, tools = request.body, request.tools
        if body.compaction is not None:
            raise errors.UNMODELLED("compaction", feature="on-demand compaction on Converse")
        if body.context_management:
            edits = [edit for edit in request.edits if not str(edit.get("type")).startswith("compact")]
            body = structs.replace(body, context_management=structs.replace(body.context_management, edits=edits))
        if any(map(_is_server_tool, tools.definitions)):
            # They remain in the prefix, whose digest has already been computed.
            tools = Tools([tool for tool in tools.definitions if not _is_server_tool(tool)])
        return structs.replace(request, body=body, tools=tools)

    def encode_error(self, response: HttpResponse, error: ApiError) -> JSON:
        body = super().encode_error(response, error)
        is_model_error = error.status == 400 and error.template not in _UNPREFIXED_ERRORS
        return {"message": MODEL_ERROR_PREFIX + body["message"]} if is_model_error else body

    def encode_reply(self, response: HttpResponse, message: JSON) -> JSON:
        return encode_converse_response(self.encode_message(message), self._response_field_paths)

    def translate_event(self, event: JSON) -> list[tuple[str, JSON]]:
        return encode_converse_events(event, self.streamed_message, self._response_field_paths)


class InvokeModelCountAdapter(bedrock.InvokeModelAdapter):
    """Handles every CountTokens request that `ConverseAdapter` does not accept."""

    path_pattern = re.compile(r"/model/(?P<model>.+)/(?P<action>count-tokens)\Z")

    def read_body(self, body: bytes | ApiError) -> bytes:
        """Return the InvokeModel body inside `body`. The size limit applies after base64 decoding."""
        invocation = _decode_count(body).invoke_model if isinstance(body, bytes) else None
        return super().read_body(invocation.body if invocation else body)

    def translate_body(self, body: bytes) -> JSON:
        if "max_tokens" not in base.decode_fields(body):
            raise errors.MISSING_FIELD("max_tokens")
        return _remove_uncounted_fields(super().translate_body(body))


def _decode_count(body: bytes) -> schema.CountInput:
    return schema.decode_struct(body, schema.CountRequest).input


def _remove_uncounted_fields(fields: JSON) -> JSON:
    return {name: value for name, value in fields.items() if name not in _UNCOUNTED_FIELDS}


def _is_server_tool(tool: JSON) -> bool:
    return "type" in tool and get_tool_family(tool) in SERVER_FAMILIES
