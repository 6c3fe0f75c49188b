"""What the recipes of docs/cookbook.md share: a small client on the official SDK, and a verdict on each version."""

from contextlib import contextmanager, suppress
from functools import cache

import anthropic

from thinkcheck.mockserver import MockServer

LOOKUP = {"name": "lookup", "description": "Look a word up.", "input_schema": {"type": "object"}}
PLOT = {"name": "plot", "description": "Draw a chart.", "input_schema": {"type": "object"}}
DROP_BLOCK = {
    "thinking": {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}},
    "betas": ["thinking-binding-controls-2026-08-01"],
}


def text(words):
    return {"type": "text", "text": words}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content, **fields):
    return {"role": "system", "content": content, **fields}


def without_thinking(messages):
    def strip(content):
        return content if isinstance(content, str) else [block for block in content if "thinking" not in block["type"]]

    return [message | {"content": strip(message["content"])} for message in messages]


@cache
def _client():
    return anthropic.Anthropic(api_key="dummy", max_retries=0)


class Chat:
    """`messages` and `fields` go out with every request."""

    def __init__(self, mock, fields):
        self.mock = mock
        self.client = _client().with_options(base_url=mock.url)
        self.messages = []
        self.fields = {"model": "claude-opus-5-5", "max_tokens": 4096, **fields}

    def request(self, messages, stream=False, **fields):
        """One reply, which is not stored."""
        api, fields = self.client.beta.messages, self.fields | fields
        if not stream:
            return api.create(messages=messages, **fields)
        with api.stream(messages=messages, **fields) as events:
            return events.get_final_message()

    def send(self, *messages, **fields):
        """Append `messages`, and then the whole reply to them."""
        self.messages += messages
        reply = self.request(self.messages, **fields)
        self.messages.append(assistant(reply.to_dict()["content"]))
        return reply

    def results(self, output="found"):
        """A result for each call of the last reply."""
        calls = [block for block in self.messages[-1]["content"] if block["type"] == "tool_use"]
        return [{"type": "tool_result", "tool_use_id": call["id"], "content": output} for call in calls]

    def ask(self, *prompts, **fields):
        """Hold one turn for each prompt, tool loop included. A list is sent as the messages that it holds."""
        for prompt in prompts:
            self.send(*(prompt if isinstance(prompt, list) else [user(prompt)]), **fields)
            while results := self.results():
                self.send(user(results), **fields)


@contextmanager
def right(mock=None, **fields):
    """A chat that must end intact. `mock` holds `MockServer`'s options, and `fields` those of each request."""
    with MockServer(**{"tools": "*", **(mock or {})}) as server:
        yield Chat(server, fields)
    server.assert_intact()


@contextmanager
def wrong(finding, mock=None, **fields):
    """A chat that must end with this one finding, given as its kind and cause. An error of the API ends it early."""
    with MockServer(**{"tools": "*", **(mock or {})}) as server, suppress(anthropic.APIStatusError):
        yield Chat(server, fields)
    report = server.report()
    assert [f"{each.kind} {each.cause}" for each in report.findings] == [finding], report
