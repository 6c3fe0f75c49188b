"""The mock behind a proxy, with the requests that it receives and the responses on both sides of the proxy."""

from dataclasses import dataclass
from functools import cached_property

from thinkcheck.mockserver import MockServer
from thinkcheck.pipeline.journal import JournalRecord, RecordBodies
from thinkcheck.pipeline.workspace import SharedState, Workspace
from thinkcheck.replies.responder import ContentCallback, create_mock_workspace
from thinkcheck.wire import sse
from thinkcheck.wire.codec import JSON, decode_json
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.request import Request


@dataclass
class Response:
    status: int
    body: bytes

    @cached_property
    def document(self) -> JSON:
        return parse_json_object(self.body)

    @cached_property
    def streamed_message(self) -> JSON | None:
        """The message, if the body is a complete stream of the Messages API."""
        try:
            events = sse.decode_events(self.body)
            return sse.accumulate_events(events) if sse.is_complete(events) else None
        except ValueError:
            return None

    def parse_message(self, is_streamed: bool) -> JSON | None:
        """Return the message, or None unless this is a complete 200 response in the format that was requested."""
        if self.status != 200:
            return None
        return self.streamed_message if is_streamed else self.document or None


@dataclass
class UpstreamRequest:
    """A request that the proxy sent to the mock."""

    record: JournalRecord
    # A separate reference, because the journal may drop `record.bodies`.
    bodies: RecordBodies

    @property
    def request(self) -> Request | None:
        return self.bodies.request

    @cached_property
    def response(self) -> Response:
        assert self.bodies.response
        return Response(self.bodies.response.status, self.bodies.response.body)

    def parse_reply(self) -> JSON | None:
        return self.response.parse_message(bool(self.request and self.request.body.stream))


class UpstreamServer(MockServer):
    #: Returns the content of the reply to a request, or None for the default. Unlike a script, it sees all fields.
    get_content: ContentCallback | None = None

    def create_workspace(self, shared: SharedState) -> Workspace:
        return create_mock_workspace(self, shared, lambda item: self.get_content(item) if self.get_content else None)

    def get_last_requests(self, count: int) -> list[UpstreamRequest]:
        records = list(self.workspace.journal.records)[-count:] if count else []
        return [UpstreamRequest(record, record.bodies) for record in records if record.bodies]


def parse_json_object(data: bytes) -> JSON:
    """Return the object in `data`, or an empty one if `data` is not a JSON object."""
    try:
        value = decode_json(data, as_written=True)
    except ApiError, RecursionError:
        return {}
    return value if isinstance(value, dict) else {}
