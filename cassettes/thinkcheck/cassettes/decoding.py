"""Decode an interaction from any platform into the format of the Messages API."""

import re
from typing import NamedTuple

import msgspec

from thinkcheck.cassettes.interaction import ASSUMED_KEY, Interaction, get_header
from thinkcheck.pipeline.interfaces import HttpRequest, MessagesRequest
from thinkcheck.platforms.recordings import decode_recorded_response
from thinkcheck.platforms.routing import RequestDecoder
from thinkcheck.wire import betas, sse
from thinkcheck.wire.codec import JSON, encode_json
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.headers import OLD_VERSION
from thinkcheck.wire.models import ModelRegistry

_API_ORIGIN = "https://api.anthropic.com"
_DIRECT_URLS = (f"{_API_ORIGIN}/v1/messages", f"{_API_ORIGIN}/v1/messages?beta=true")
_VERSION = re.compile(r"\d{4}-\d\d-\d\d")
# The binding beta changes the wording of an error, so it is assumed only if the interaction uses it.
_ASSUMED_BETAS = tuple(sorted(betas.KNOWN - {betas.BINDING_CONTROLS}))


class _Block(msgspec.Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    tool_use_id: str | None = None


class _Usage(msgspec.Struct):
    output_tokens: int = 0


class _Message(msgspec.Struct):
    content: list[_Block]
    usage: _Usage | None = None


class RecordedResponse(NamedTuple):
    """A decoded response. It has one of `message`, `error` and `parse_error`."""

    message: JSON | None = None
    error: ApiError | None = None
    streamed: bool = False
    # False for a truncated stream, whose `message` has only the finished blocks.
    is_complete: bool = True
    parse_error: str = ""
    # True if `message` was taken from the history of a later request.
    is_inferred: bool = False

    @property
    def transformations(self) -> list[JSON] | None:
        entries = self.message.get("input_transformations") if self.message else None
        return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else None


def decode_request(interaction: Interaction, decoder: RequestDecoder | None = None) -> MessagesRequest | None:
    """Return None unless `interaction` requests a message or a token count."""
    if interaction.method != "POST":
        return None
    headers = [(name.lower(), value) for name, values in interaction.request_headers.items() for value in values]
    # The decoder has a fast path for these routes without a host.
    url = interaction.url.removeprefix(_API_ORIGIN) if interaction.url in _DIRECT_URLS else interaction.url
    request = HttpRequest("POST", url, headers, interaction.request_bytes)
    return (decoder or RequestDecoder(ModelRegistry({}))).decode_request(request)


def is_direct_request(interaction: Interaction) -> bool:
    """Return True if `interaction` is known to be in the format of the Messages API, without reading its body."""
    return interaction.method == "POST" and interaction.url in _DIRECT_URLS


def decode_message_request(interaction: Interaction, decoder: RequestDecoder | None = None) -> MessagesRequest | None:
    """Like `decode_request`, but also return None for a token count."""
    request = decode_request(interaction, decoder)
    return request if request and request.endpoint != "count" else None


def is_other_vendor(interaction: Interaction, response: RecordedResponse) -> bool:
    """Return True for a chat completion in a log that names no URL."""
    return bool(response.parse_error) and interaction.status == 200 and b'"choices"' in b"".join(interaction.chunks)


def add_inferred_reply(response: RecordedResponse, content: list[JSON]) -> RecordedResponse:
    """Return `response` with what it lacks of `content`, which is its reply as a later request resent it."""
    if response.message is None:
        return RecordedResponse({"content": content, "stop_reason": "end_turn"}, is_inferred=True)
    recorded, resent = (
        [block for block in blocks if block["type"] == "thinking"] for blocks in (response.message["content"], content)
    )
    if len(recorded) != len(resent):
        return response
    signatures = iter(block["signature"] for block in resent)
    content = [
        block | {"signature": next(signatures)} if block["type"] == "thinking" else block
        for block in response.message["content"]
    ]
    return response._replace(message=response.message | {"content": content})


def are_headers_removed(interaction: Interaction, request: MessagesRequest) -> bool:
    """Return True if a recorder has removed or overwritten the version and beta headers."""
    if request.adapter.name in ("bedrock", "converse"):  # These have both values in the body.
        return False
    headers = interaction.request_headers
    return not _VERSION.search(get_header(headers, "anthropic-beta") or get_header(headers, "anthropic-version"))


def restore_headers(interaction: Interaction, request: MessagesRequest, response: RecordedResponse) -> MessagesRequest:
    """Return `request` with a dummy key, and with an assumed version and betas if a recorder removed them."""
    headers = [(name, value) for name, value in request.headers if name not in ("x-api-key", "authorization")]
    if are_headers_removed(interaction, request):
        beta_names = [*_ASSUMED_BETAS]
        if response.transformations is not None or (type(request.body) is bytes and b'"block_binding"' in request.body):
            beta_names.append(betas.BINDING_CONTROLS)
        headers = [(name, value) for name, value in headers if name != "anthropic-beta"]
        headers.append(("anthropic-beta", ",".join(beta_names)))
    if not _VERSION.fullmatch(dict(headers).get("anthropic-version", "")):
        headers.append(("anthropic-version", OLD_VERSION))
    return request._replace(headers=[*headers, ("x-api-key", ASSUMED_KEY)])


def assume_headers(request: MessagesRequest) -> MessagesRequest:
    """Return `request` with a dummy key and every beta, whichever headers it had."""
    headers = {"x-api-key": ASSUMED_KEY, "anthropic-version": OLD_VERSION, "anthropic-beta": ",".join(_ASSUMED_BETAS)}
    return request._replace(headers=list(headers.items()))


def decode_response(interaction: Interaction) -> RecordedResponse:
    if not interaction.status:
        return RecordedResponse(parse_error="it has no recorded response")
    if interaction.status != 200 and interaction.status < 400:
        return RecordedResponse(parse_error=f"its response has status {interaction.status}")
    try:
        body = decode_recorded_response(interaction.status, interaction.response_bytes)
        if isinstance(body, ApiError):
            return RecordedResponse(error=body)
        message = sse.accumulate_events(body) if isinstance(body, list) else body
    except ValueError, RecursionError:
        return RecordedResponse(parse_error="its response cannot be read")
    if not _is_message(message):
        return RecordedResponse(parse_error="its response is not a message")
    if isinstance(body, list):
        return RecordedResponse(message, streamed=True, is_complete=sse.is_complete(body))
    return RecordedResponse(message)


def _is_message(value: JSON) -> bool:
    """Return True if `value` has the fields that the check reads. A recorder may have removed the signatures."""
    try:
        encode_json(value)
        blocks = msgspec.convert(value, _Message).content
    except ValueError, RecursionError:
        return False
    return all(getattr(block, block.type) is not None for block in blocks if block.type in ("text", "thinking"))
