"""Build each turn's history on the upstream, and the same history on the mock.

The mock is scripted to repeat each of the upstream's replies, with its own signatures. Both histories therefore have
the same blocks at the same paths, and each server receives only the signatures that it issued.
"""

from typing import NamedTuple

from thinkcheck.conformance.answers import Response
from thinkcheck.conformance.client import MESSAGES_PATH, Client, NoAnswer
from thinkcheck.conformance.edits import NotApplicable, apply_edits, is_thinking
from thinkcheck.conformance.turns import MAX_TOKENS, Turn, create_first_body, create_puzzle
from thinkcheck.mockserver import MockServer
from thinkcheck.mockserver.environment import DUMMY_KEY
from thinkcheck.wire import betas
from thinkcheck.wire.codec import JSON


class History(NamedTuple):
    # A request that ends in a prompt, or that resumes a paused reply.
    body: JSON
    last_reply_id: str = ""


class HistoryPair(NamedTuple):
    upstream: History
    mock: History


class TurnRejected(Exception):
    """The upstream rejected a turn's request with a 400."""

    def __init__(self, response: Response) -> None:
        super().__init__(f"status 400 {response.error_message}".strip())
        self.response = response


class ConversationBuilder:
    def __init__(self, upstream: Client, mock: MockServer, model: str, other_model: str) -> None:
        self.upstream, self.mock = upstream, Client(mock.url, ("x-api-key", DUMMY_KEY))
        self._mock_server, self._model, self.other_model = mock, model, other_model

    def build_turn(self, turn: Turn, parent: HistoryPair | None) -> HistoryPair:
        """Return the histories after `turn`. Raise `TurnRejected`, `NotApplicable` or `NoAnswer` if it has no reply."""
        first = History(create_first_body(self._model))
        upstream, mock = (
            history._replace(body=apply_edits(history.body, turn.history_edits)) for history in parent or (first, first)
        )
        for effort in turn.efforts:
            response = self._request_reply(self.upstream, turn, upstream, effort)
            if response.status == 400:
                raise TurnRejected(response)
            if response.status != 200:
                raise NoAnswer(f"status {response.status} {response.error_message}".strip(), response.status)
            if turn.pauses:
                resuming = _add_token(upstream, response.body)
                return HistoryPair(resuming, _add_token(mock, self._request_reply(self.mock, turn, mock, effort).body))
            if _has_finished_thinking(response.body):
                mock_reply = self._repeat_reply(turn, mock, effort, response.body)
                return HistoryPair(_append_reply(turn, upstream, response.body), _append_reply(turn, mock, mock_reply))
        raise NotApplicable("the model returned no complete reply with thinking")

    def _repeat_reply(self, turn: Turn, history: History, effort: str, reply: JSON) -> JSON:
        """Return the mock's copy of the upstream's `reply`."""
        try:
            self._mock_server.script({"content": reply["content"]})
        except ValueError as error:
            raise NoAnswer(f"the mock cannot repeat the upstream's reply: {error}", 200) from None
        response = self._request_reply(self.mock, turn, history, effort)
        if response.status != 200:
            raise NoAnswer(f"the mock rejects what the upstream accepted: {response.error_message}", 200)
        return response.body

    def _request_reply(self, client: Client, turn: Turn, history: History, effort: str) -> Response:
        body = apply_edits(history.body, turn.request_edits)
        body |= {"max_tokens": 1 if turn.pauses else MAX_TOKENS, "output_config": {"effort": effort}}
        if turn.uses_other_model:
            body["model"] = self.other_model
        if turn.thread:
            body["thread"] = {"type": turn.thread}
        if turn.thread == "continue":
            body["thread"]["previous_message_id"] = history.last_reply_id
            body["messages"] = body["messages"][-1:]
            del body["system"], body["tools"]
        thread_betas = [betas.THREADS] if turn.thread else []
        return client.send_request(MESSAGES_PATH, body, [betas.BINDING_CONTROLS, *turn.betas, *thread_betas])


def _has_finished_thinking(reply: JSON) -> bool:
    content = reply.get("content")
    if not (isinstance(content, list) and all(isinstance(block, dict) and "type" in block for block in content)):
        return False
    is_finished = reply.get("stop_reason") in ("end_turn", "tool_use")
    return is_finished and any(map(is_thinking, content)) and not is_thinking(content[-1])


def _add_token(history: History, reply: JSON) -> History:
    """Return the request that resumes `reply`, which paused before it completed a block."""
    match reply:
        case {"content": [], "stop_details": {"resumption": {"token": str(token)}}}:
            return History(history.body | {"resumption": {"type": "enabled", "token": token}})
    raise NotApplicable("the reply has no resumption token, or has a complete block")


def _append_reply(turn: Turn, history: History, reply: JSON) -> History:
    """Return `history` with `reply`, a result for each of its calls, and the next prompt. No tool is run."""
    results = [
        {"type": "tool_result", "tool_use_id": block.get("id"), "content": "No entry."}
        for block in reply["content"]
        if block["type"] == "tool_use"
    ]
    prompt = {"role": "user", "content": [*results, create_puzzle(len(turn.lineage))]}
    messages = [*history.body["messages"], {"role": "assistant", "content": reply["content"]}, prompt]
    return History(history.body | {"messages": messages}, str(reply.get("id")))
