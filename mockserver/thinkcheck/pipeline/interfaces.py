"""The values that enter and leave the pipeline, and the interface of a platform."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from msgspec import Struct

from thinkcheck.binding.signing import SignedReply
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.request import Endpoint, Request

type Headers = Sequence[tuple[str, str]]


class HttpRequest(NamedTuple):
    method: str
    # An absolute URL, or only a path.
    url: str
    headers: Headers
    # The body, or the reason why it could not be read.
    body: bytes | ApiError


@dataclass(slots=True)
class HttpResponse:
    status: int
    headers: dict[str, str]
    # Each chunk of the body, with the seconds to wait before it.
    chunks: list[tuple[float, bytes]]
    # What the body was encoded from, for a platform that encodes it differently. None if it is already final.
    source: ApiError | JSON | list[JSON] | None = None
    # If set, the connection is closed this many seconds after the last chunk, with the response unfinished.
    disconnect_delay: float | None = None
    # For a paced response: to be called once, with whether the whole body was written.
    on_sent: Callable[[bool], None] | None = None

    @property
    def body(self) -> bytes:
        return b"".join([chunk for _, chunk in self.chunks])

    @property
    def is_paced(self) -> bool:
        return self.disconnect_delay is not None or any(map(itemgetter(0), self.chunks))


class PlatformAdapter:
    """What one platform does with one request. This base class is Anthropic's own API."""

    # Or bedrock, converse, mantle, vertex, foundry, or aws for Claude Platform on AWS.
    name = "anthropic"
    serves_retired_models = False
    # Rewrites the paths in a text to index the request as it was sent. None if they are the same.
    map_paths: Callable[[str], str] | None = None

    def restrict_request(self, request: Request) -> Request:
        """Raise for a feature that the platform lacks. Return `request` with the model and tools that it has there."""
        return request

    def get_sent_model_id(self, request: Request) -> str:
        return request.body.model

    def encode_response(self, response: HttpResponse) -> HttpResponse:
        """Return `response`, which is in the format of the Messages API, in the platform's format."""
        return response


ANTHROPIC_ADAPTER = PlatformAdapter()


class MessagesRequest(NamedTuple):
    """A request for a message or a token count, in the format of the Messages API."""

    headers: Headers
    # The body, or the reason why the platform rejects the request before a model sees it.
    body: bytes | ApiError
    endpoint: Endpoint = "messages"
    route: str = "/v1/messages"
    adapter: PlatformAdapter = ANTHROPIC_ADAPTER
    # The body before a platform's adapter translated it.
    original_body: bytes | None = None


class Reply(Struct):
    """A reply whose thinking is not yet signed."""

    content: list[JSON]
    tag: str
    message_id: str
    stop_reason: str
    # Returns the response once the content is signed. A recorded interaction already has its response.
    build_response: Callable[[SignedReply], HttpResponse]
    # The fallback model that wrote all of a reply with no `fallback` block (A89).
    served_by: str | None = None
    # It has the shape that the current scenario tests.
    is_target_case: bool = False
    # The client is not expected to keep all of it, even if it receives the whole response.
    is_interrupted: bool = False
    # Its stream ends in an error, or early, so a thread does not store it.
    has_stream_error: bool = False
