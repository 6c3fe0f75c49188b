"""The base class of the cloud adapters. It parses only the top level of a body, and passes the history on as bytes."""

import re
from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from urllib.parse import unquote
from uuid import uuid4

import msgspec

from thinkcheck.pipeline.cache import GenerationCache
from thinkcheck.pipeline.interfaces import Headers, HttpRequest, HttpResponse, MessagesRequest, PlatformAdapter
from thinkcheck.pipeline.responses import build_error_response
from thinkcheck.platforms.features import Feature, iter_used_features
from thinkcheck.platforms.paths import PathMap
from thinkcheck.wire import errors
from thinkcheck.wire.codec import JSON, decode_json, encode_json
from thinkcheck.wire.errors import ApiError, ErrorTemplate
from thinkcheck.wire.headers import NEW_VERSION, OLD_VERSION, USER_PROFILE_HEADER
from thinkcheck.wire.models import Model, ModelRegistry
from thinkcheck.wire.request import MAX_CLOUD_BODY_BYTES, Request
from thinkcheck.wire.schema_errors import validate_value
from thinkcheck.wire.sse import encode_event

# Translations of the parts of a request that a client resends on every turn, keyed by their bytes.
type TranslationCache = GenerationCache[bytes, Any]

# An id with this suffix is not in the model table, so it is served like its nearest model, without that model's
# limits and with a note. That suits a name that only the user's cloud account can resolve.
UNRESOLVED_SUFFIX = "-latest"
UNRESOLVED_MODEL = f"claude-opus-5-5{UNRESOLVED_SUFFIX}"
ACCOUNT_HEADER_PREFIXES = ("anthropic-ratelimit-", "anthropic-organization-", "anthropic-workspace-")
NO_CREDENTIALS_MESSAGE = "The request has no valid credentials."

# The platforms' wording.
_UNSUPPORTED_TOOL = ErrorTemplate("A98", "tool type '{type}' is not supported for this model")
# Our wording.
_UNSUPPORTED_FEATURE = ErrorTemplate("A98", "{path}: {platform} does not support {feature}")

# A URL library would reject a recording whose host was replaced with a placeholder, such as [REDACTED].
_URL = re.compile(r"(?:\w+://(?:[^/?#@]*@)?(?P<host>[^/?#:]*)[^/?#]*)?(?P<path>[^?#]*)")
_SIGV4 = re.compile(r"AWS4-\S+ +Credential=(?P<key>[^/,]+)(?:/[^,]*/(?P<service>[^/,]+)/aws4_request)?")
_TOP_LEVEL_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])


class CloudRequest(NamedTuple):
    """The parts of an HTTP request by which an adapter recognizes it."""

    host: str
    path: str
    # Keyed by lowercase name.
    headers: dict[str, str]
    beta_header_lines: list[str]
    # An AWS Signature Version 4, with the groups `key` and `service`.
    sigv4: re.Match[str] | None
    body: bytes | ApiError

    @property
    def is_local_anthropic_path(self) -> bool:
        """True for the mock's /anthropic base URL, which Mantle and Foundry share."""
        path = self.path.removesuffix("/count_tokens")
        return self.host in ("", "127.0.0.1", "localhost") and path.endswith("/anthropic/v1/messages")


def parse_cloud_request(request: HttpRequest) -> CloudRequest:
    url = _URL.match(request.url)
    assert url
    headers = {name.lower(): value for name, value in request.headers}
    beta_lines = [value for name, value in request.headers if name.lower() == "anthropic-beta"]
    sigv4 = _SIGV4.match(headers.get("authorization", ""))
    return CloudRequest(url["host"] or "", unquote(url["path"]), headers, beta_lines, sigv4, request.body)


class CloudAdapter(PlatformAdapter):
    """Translates one request and its response. The defaults are those of a platform that mirrors the Messages API."""

    title: str
    # Matches the end of the path, since a gateway may add a prefix. Its `action` group selects the endpoint.
    path_pattern = re.compile(r"/v1/messages(?:/(?P<action>count_tokens))?\Z")
    max_megabytes = MAX_CLOUD_BODY_BYTES >> 20
    too_large_error = ErrorTemplate("A98", "Request exceeds the maximum allowed size of {megabytes} MB", 413)
    # Headers with an API key. They take precedence over `authorization`.
    key_headers: tuple[str, ...] = ("api-key", "x-api-key")
    # How many `anthropic-beta` header lines the platform reads. None means all.
    max_beta_header_lines: int | None = None
    unsupported_features: frozenset[Feature] = frozenset()
    # Models that support per-message effort on Anthropic's API, but not on this platform.
    models_without_message_effort: tuple[str, ...] = ()
    # Inserted after the first underscore of a message id.
    id_infix = ""
    removed_header_prefixes: tuple[str, ...] = ()
    # The response header that gets a UUID.
    request_id_header = ""

    def __init__(self, route: re.Match[str], models: ModelRegistry, cache: TranslationCache) -> None:
        """`route` is the match of `path_pattern`."""
        self.route, self.models, self.cache = route, models, cache
        self.is_stream_route = "stream" in (route["action"] or "")
        self.paths = PathMap()
        self.map_paths = self.paths.map_paths
        # `translate_body` sets those of these values that the platform takes from the URL or the body.
        self.sent_model_id: str | None = None
        self.version: str | None = None
        self.user_profile_id: str | None = None
        self.betas: list[str] = []

    @property
    def is_count(self) -> bool:
        return self.route["action"] in ("count-tokens", "count_tokens")

    def accepts_request(self, request: CloudRequest) -> bool:
        """Return True if `request`, whose path matches `path_pattern`, is addressed to this platform."""
        return True

    def decode_request(self, request: CloudRequest) -> MessagesRequest:
        """Return `request` as a Messages request. If the platform rejects it, the body is the error."""
        body: bytes | ApiError
        try:
            fields = self.translate_body(self.read_body(request.body))
            # This precedes the thread lookup, so that a continuation gets a 400 and not a 404 (T1).
            if Feature.THREADS in self.unsupported_features and encode_json(fields.get("thread")) != b"null":
                raise _UNSUPPORTED_FEATURE("thread", platform=self.title, feature=Feature.THREADS)
            body = _encode_fields(fields)
        except ApiError as error:
            body = error
        except RecursionError:
            body = errors.UNMODELLED(feature="JSON that is nested this deeply")
        headers, original_body = self._build_headers(request), request.body if isinstance(request.body, bytes) else None
        return MessagesRequest(
            headers, body, "count" if self.is_count else "messages", request.path, self, original_body
        )

    def read_body(self, body: bytes | ApiError) -> bytes:
        """Return `body`, or raise if it is unreadable or exceeds `max_megabytes`."""
        if isinstance(body, ApiError) and body.status != 413:
            raise body
        if isinstance(body, ApiError) or len(body) > self.max_megabytes << 20:
            raise self.too_large_error(megabytes=self.max_megabytes)
        return body

    def translate_body(self, body: bytes) -> JSON:
        """Return the top-level fields of the equivalent Messages request, or raise `ApiError`."""
        return decode_fields(body)

    def _build_headers(self, request: CloudRequest) -> Headers:
        """Return the Messages API's headers. The only credential passed on is a key or key id, as `x-api-key`."""
        headers = request.headers
        scheme, _, token = headers.get("authorization", "").partition(" ")
        key = request.sigv4["key"] if request.sigv4 else token.strip() if scheme.lower() == "bearer" else ""
        values = {
            "x-api-key": next(filter(None, map(headers.get, self.key_headers)), key),
            "anthropic-version": self.version or headers.get("anthropic-version"),
            "anthropic-beta": ",".join(request.beta_header_lines[: self.max_beta_header_lines] + self.betas),
            USER_PROFILE_HEADER: self.user_profile_id or headers.get(USER_PROFILE_HEADER),
            "user-agent": headers.get("user-agent"),
        }
        return [(name, value) for name, value in values.items() if value]

    def get_sent_model_id(self, request: Request) -> str:
        return self.sent_model_id or request.body.model

    def restrict_request(self, request: Request) -> Request:
        model, unsupported_features = request.model, self.unsupported_features
        if model.name in self.models_without_message_effort and not model.guessed_from:
            unsupported_features |= {Feature.MESSAGE_EFFORT}
        for path, feature in iter_used_features(request):
            if feature in unsupported_features:
                raise _UNSUPPORTED_FEATURE(path, platform=self.title, feature=feature)
        for index, tool in enumerate(request.tools.definitions):
            if "type" in tool and not self.supports_tool(tool, model):
                raise _UNSUPPORTED_TOOL(f"tools.{index}", type=tool["type"])
        return request

    def supports_tool(self, tool: JSON, model: Model) -> bool:
        """Return True if `model` can use `tool`, which has a `type`, on this platform."""
        return True

    def encode_response(self, response: HttpResponse) -> HttpResponse:
        """Return a copy of `response` in the platform's format. Its `source` stays in the Messages API's format."""
        source = response.source
        if source is None:
            return response
        response = replace(response, headers=self.encode_headers(response.headers))
        try:
            if isinstance(source, list):
                return self.encode_stream(response, source)
            if isinstance(source, ApiError):
                body = self.encode_error(response, source)
            else:
                body = self.encode_token_count(source) if self.is_count else self.encode_reply(response, source)
        except ApiError as error:
            return self.encode_response(build_error_response(error))
        response.chunks = [(response.chunks[0][0], encode_json(body))]
        return response

    def encode_headers(self, headers: dict[str, str]) -> dict[str, str]:
        headers = {name: value for name, value in headers.items() if not name.startswith(self.removed_header_prefixes)}
        return headers | {self.request_id_header: str(uuid4())} if self.request_id_header else headers

    def encode_error(self, response: HttpResponse, error: ApiError) -> object:
        """Return the JSON body for `error`. An override may change the status and headers of `response`."""
        return error.body(response.headers.get("request-id") or response.headers.get(self.request_id_header, ""))

    def encode_token_count(self, token_count: JSON) -> JSON:
        return token_count

    def encode_reply(self, response: HttpResponse, message: JSON) -> JSON:
        """Return the body of a non-streaming `response`. An override may add headers, or raise `ApiError`."""
        return self.encode_message(message)

    def encode_message(self, message: JSON) -> JSON:
        """Return a copy of `message`, which is complete or starts a stream, with the platform's ids."""
        model_id = message["model"].removesuffix(UNRESOLVED_SUFFIX)
        return message | {"id": self.insert_id_infix(message["id"]), "model": model_id}

    def insert_id_infix(self, identifier: str) -> str:
        return identifier if self.id_infix in identifier else identifier.replace("_", f"_{self.id_infix}", 1)

    def encode_stream(self, response: HttpResponse, events: list[JSON]) -> HttpResponse:
        """Encode each of `events` as one frame, keeping the delays and chunk boundaries of `response`."""
        sse_frames = [data + b"\n\n" for data in response.body.split(b"\n\n")[:-1]]
        if len(sse_frames) != len(events):
            sse_frames = [encode_event(event) for event in events]
        frames = []
        for event, sse_frame in zip(events, sse_frames, strict=True):
            if event["type"] == "message_start":
                event = event | {"message": self.encode_message(event["message"])}
                sse_frame = encode_event(event)
            frames.append(self.encode_frame(event, sse_frame))
        response.chunks = _rechunk_frames(response.chunks, sse_frames, frames)
        return response

    def encode_frame(self, event: JSON, sse_frame: bytes) -> bytes:
        """Return the bytes to send for `event`, which the Messages API sends as `sse_frame`."""
        return sse_frame


def decode_fields(body: bytes) -> JSON:
    """Return the top-level fields of `body`, each as `msgspec.Raw`."""
    try:
        return _TOP_LEVEL_DECODER.decode(body)
    except msgspec.MsgspecError, UnicodeDecodeError:
        decode_json(body)  # Raises the API's error for invalid JSON.
        raise errors.BAD_VALUE("body", reason="Input should be an object") from None


def _encode_fields(fields: JSON) -> bytes:
    # An encoder would grow its buffer and then shrink it, which allocates new pages for every large body.
    parts = [
        part
        for name, value in fields.items()
        for part in (b",", encode_json(name), b":", value if isinstance(value, msgspec.Raw) else encode_json(value))
    ]
    return b"".join([b"{", *parts[1:], b"}"])


def pop_field(fields: JSON, name: str, value_type: Any = str) -> Any:
    """Remove a field and return its validated value. A `str` is required; any other type defaults to None."""
    value = fields.pop(name, None)
    if value is None and value_type is str:
        raise errors.MISSING_FIELD(name)
    return None if value is None else validate_value(decode_json(encode_json(value)), value_type, name)


def pop_betas(fields: JSON) -> list[str]:
    return pop_field(fields, "anthropic_beta", list[str] | None) or []


def pop_version(fields: JSON, platform_version: str, rule: str) -> str:
    """Remove `anthropic_version`, and return the equivalent header value. An invalid one is rejected under `rule`."""
    version = pop_field(fields, "anthropic_version")
    if version not in (platform_version, NEW_VERSION):
        raise ErrorTemplate(rule, "{path}: Invalid API version: {version}")("anthropic_version", version=version)
    return OLD_VERSION if version == platform_version else NEW_VERSION


def _rechunk_frames(
    chunks: list[tuple[float, bytes]], old_frames: list[bytes], new_frames: list[bytes]
) -> list[tuple[float, bytes]]:
    """Split `new_frames` at the same frames and offsets as `chunks` splits `old_frames`, with the same delays."""
    old_starts, new_starts = (list(accumulate(map(len, frames), initial=0)) for frames in (old_frames, new_frames))
    delays_by_offset = {0: chunks[0][0]}
    old_offset = len(chunks[0][1])
    for delay, chunk in chunks[1:] if old_frames else ():
        index = min(bisect_right(old_starts, old_offset), len(old_frames)) - 1
        new_offset = new_starts[index] + min(old_offset - old_starts[index], max(len(new_frames[index]) - 1, 0))
        delays_by_offset[new_offset] = max(delay, delays_by_offset.get(new_offset, 0))
        old_offset += len(chunk)
    body = b"".join(new_frames)
    return [
        (delays_by_offset[start], body[start:end]) for start, end in pairwise([*sorted(delays_by_offset), len(body)])
    ]
