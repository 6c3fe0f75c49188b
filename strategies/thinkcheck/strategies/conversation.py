"""`Conversation`, and functions on the JSON of messages and requests."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from thinkcheck.binding.history import Snapshot
from thinkcheck.findings import Report
from thinkcheck.mockserver import MockServer
from thinkcheck.mockserver.environment import DUMMY_KEY
from thinkcheck.pipeline.interfaces import MessagesRequest
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.replies.options import Settings
from thinkcheck.replies.responder import create_mock_workspace, get_script_queue
from thinkcheck.replies.script import decode_script_entries
from thinkcheck.strategies.source import format_call
from thinkcheck.wire.blocks import THINKING_TYPES
from thinkcheck.wire.codec import JSON, decode_json, encode_json
from thinkcheck.wire.headers import OLD_VERSION
from thinkcheck.wire.schema import Behavior

DEFAULT_MODEL = "claude-opus-5-5"


class CheckResult(NamedTuple):
    """The response to a request, and the report of the mock that issued the replies in it."""

    status: int
    # The error message, unless `status` is 200.
    error: str | None
    # None unless the request has the binding beta.
    input_transformations: list[JSON] | None
    report: Report


def copy_json[T](value: T) -> T:
    return cast(T, decode_json(encode_json(value), as_written=True))


def omit_keys(value: JSON, *keys: str) -> JSON:
    return {key: item for key, item in value.items() if key not in keys}


def build_headers(betas: Iterable[str]) -> dict[str, str]:
    headers = {"content-type": "application/json", "x-api-key": DUMMY_KEY, "anthropic-version": OLD_VERSION}
    return headers | {"anthropic-beta": beta_header} if (beta_header := ",".join(betas)) else headers


def set_mismatch_behavior(body: JSON, behavior: Behavior) -> None:
    binding = {"block_binding": {"prefix_mismatch_behavior": behavior}}
    body["thinking"] = body.get("thinking", {"type": "adaptive"}) | binding


def get_blocks(content: str | list[JSON]) -> list[JSON]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def is_thinking(block: JSON) -> bool:
    return block.get("type") in THINKING_TYPES


def get_signature(block: JSON) -> str:
    return str(block.get("signature") or block.get("data") or "")


def list_thinking(messages: list[JSON]) -> list[JSON]:
    return [block for message in messages for block in get_blocks(message["content"]) if is_thinking(block)]


def strip_signatures(content: str | list[JSON]) -> list[JSON]:
    """Return `content` as a scripted reply, without the signatures and the default `caller` that the mock adds."""
    blocks = [omit_keys(block, "signature") for block in get_blocks(content)]
    for block in blocks:
        if block["type"] == "redacted_thinking":
            block.pop("data", None)
        if block.get("caller") == {"type": "direct"}:
            del block["caller"]
    return blocks


def _starts_with_compaction(message: JSON) -> bool:
    return any(block.get("type") == "compaction" for block in get_blocks(message.get("content") or [])[:1])


class Conversation:
    """A valid request whose assistant messages the mock has signed. Each property returns a new copy.

    In `messages`, thinking blocks and a leading compaction block need no signature. `fields` are other request fields.
    """

    def __init__(
        self, messages: Sequence[JSON], *, model: str = DEFAULT_MODEL, betas: Iterable[str] = (), **fields: Any
    ) -> None:
        self.model, self.betas, self.fields = model, tuple(betas), copy_json(fields)
        self._messages = copy_json(list(messages))
        workspace = create_mock_workspace(Settings())
        self._messages = self._issue_replies(workspace)
        self._request_reply(workspace, self._messages)

    @property
    def messages(self) -> list[JSON]:
        return copy_json(self._messages)

    @property
    def request(self) -> JSON:
        return copy_json(self._build_body(self._messages))

    @property
    def headers(self) -> dict[str, str]:
        """The headers to send with `request`: a dummy key, the API version and the betas."""
        return build_headers(self.betas)

    @property
    def thinking(self) -> list[JSON]:
        return list_thinking(self.messages)

    def issue_on(self, mock: MockServer) -> None:
        """Make `mock` issue the assistant messages, so that its report can detect their loss."""
        self._issue_replies(mock.workspace)

    def judge(
        self, request: Mapping[str, Any], *, betas: Iterable[str] | None = None, allow: Collection[str] = ()
    ) -> CheckResult:
        """Check `request`, a modified copy of `self.request`, in a new workspace that has issued the replies."""
        workspace = create_mock_workspace(Settings(allow=allow))
        self._issue_replies(workspace)
        status, body = _send_request(workspace, {**request, "stream": False}, self.betas if betas is None else betas)
        error = body["error"]["message"] if status != 200 else None
        return CheckResult(status, error, body.get("input_transformations"), workspace.build_report())

    def build_snapshot(self) -> Snapshot | None:
        """Return the digests that the mock computes for `request`."""
        workspace = create_mock_workspace(Settings())
        self._request_reply(workspace, self._messages)
        return workspace.journal.records[-1].snapshot

    def _build_body(self, messages: list[JSON]) -> JSON:
        return {"model": self.model, "max_tokens": 4096, **self.fields, "messages": messages}

    def _issue_replies(self, workspace: Workspace) -> list[JSON]:
        """Make `workspace` issue each reply in order, and return all messages with its signatures."""

        def sign_content(content: list[JSON], history: list[JSON], **fields: object) -> list[JSON]:
            script = encode_json([{"content": strip_signatures(content)}])
            get_script_queue(workspace).add(decode_script_entries(script))
            return self._request_reply(workspace, history, **fields)

        messages: list[JSON] = []
        for message in self._messages:
            if not messages and _starts_with_compaction(message):
                history = [{"role": "user", "content": "What the summary stands for"}]
                compaction = sign_content(message["content"][:1], history, compaction={"type": "summarize"})
                message = message | {"content": compaction + message["content"][1:]}
            elif message.get("role") == "assistant":
                message = {"role": "assistant", "content": sign_content(message["content"], messages)}
            messages.append(message)
        return messages

    def _request_reply(self, workspace: Workspace, messages: list[JSON], **fields: object) -> list[JSON]:
        """Return the content of the reply to `messages`. Raise `ValueError` if `workspace` rejects the request."""
        request = self._build_body(messages) | fields
        if "compaction" in fields:
            request.pop("context_management", None)  # The two are mutually exclusive.
        status, body = _send_request(workspace, request, self.betas)
        if status != 200:
            raise ValueError(f"Invalid conversation: {body['error']['message']}")
        return list(body["content"])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Conversation) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        messages = self.messages
        for message in messages:
            if message["role"] == "assistant" or _starts_with_compaction(message):
                message["content"] = strip_signatures(message["content"])
        options: JSON = {"model": self.model} if self.model != DEFAULT_MODEL else {}
        options |= {"betas": list(self.betas)} if self.betas else {}
        return format_call("Conversation", [messages], options | self.fields)


def _send_request(workspace: Workspace, body: JSON, betas: Iterable[str]) -> tuple[int, JSON]:
    response = workspace.handle_request(MessagesRequest(list(build_headers(betas).items()), encode_json(body)))
    return response.status, decode_json(response.body, as_written=True)
