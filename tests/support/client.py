"""A minimal HTTP client for the mock, so that tests control every byte of a request."""

import copy
import http.client
import json
from dataclasses import dataclass
from urllib.parse import urlsplit

MODEL = "claude-opus-5-5"
BINDING_BETA = "thinking-binding-controls-2026-08-01"
HEADERS = {"x-api-key": "dummy", "anthropic-version": "2023-06-01", "content-type": "application/json"}
LOOKUP = {
    "name": "lookup",
    "description": "Look a word up.",
    "input_schema": {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]},
}

THINK = {"type": "thinking"}
REDACTED = {"type": "redacted_thinking"}


def text_block(text):
    return {"type": "text", "text": text}


def thinking_block(text):
    return {"type": "thinking", "thinking": text}


def tool_call(**arguments):
    return {"type": "tool_use", "name": "lookup", "input": arguments}


def user_message(content):
    return {"role": "user", "content": content}


def assistant_message(content):
    return {"role": "assistant", "content": content}


def system_message(content, **fields):
    return {"role": "system", "content": content, **fields}


def build_tool_results(content, output="found"):
    """Return a user message with a `tool_result` of `output` for each `tool_use` block in `content`."""
    call_ids = [block["id"] for block in content if block["type"] == "tool_use"]
    return user_message([{"type": "tool_result", "tool_use_id": call_id, "content": output} for call_id in call_ids])


def build_binding_fields(behavior):
    """Return the request fields that set `prefix_mismatch_behavior` to `behavior`."""
    return {
        "thinking": {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": behavior}},
        "betas": [BINDING_BETA],
    }


def without_thinking(message):
    if isinstance(message["content"], str):
        return message
    return {**message, "content": [block for block in message["content"] if "thinking" not in block["type"]]}


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def content(self):
        assert self.status == 200, self.body
        return self.json["content"]

    @property
    def error(self):
        """The error message. The status must not be 200."""
        assert self.status != 200, self.body
        return self.json["error"]["message"]

    @property
    def events(self):
        lines = self.body.decode().split("\n")
        return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]


def send_request(url, method="GET", body=None, headers=None):
    """Send one HTTP request and return its `Response`. `headers` is a dict or a list of pairs."""
    url_parts = urlsplit(url)
    connection = http.client.HTTPConnection(url_parts.hostname, url_parts.port, timeout=30)
    header_pairs = list(headers.items() if isinstance(headers, dict) else headers or ())
    try:
        header_names = {name.lower() for name, _ in header_pairs}
        target = f"{url_parts.path}?{url_parts.query}" if url_parts.query else url_parts.path
        connection.putrequest(method, target, skip_host="host" in header_names)
        for name, value in header_pairs:
            connection.putheader(name, value)
        if "content-length" not in header_names:
            connection.putheader("content-length", len(body or b""))
        connection.endheaders(body)
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read())
    finally:
        connection.close()


def post_messages(mock, messages, *, betas=(), headers=None, path="/v1/messages", **fields):
    """Send a Messages request with `fields` in its body. A header whose value is None is omitted."""
    body = {"model": MODEL, "max_tokens": 4096, "messages": messages, **fields}
    all_headers = HEADERS | ({"anthropic-beta": ",".join(betas)} if betas else {}) | (headers or {})
    sent_headers = {name: value for name, value in all_headers.items() if value is not None}
    return send_request(mock.url + path, "POST", json.dumps(body).encode(), sent_headers)


class Chat:
    """A correct client that sends `fields` with every request. Tests modify its `messages` to simulate defects."""

    def __init__(self, mock, **fields):
        self.mock = mock
        self.fields = fields
        self.messages = []

    def send(self, messages=None, **fields):
        """Send `messages` (by default the history) and return the response, without changing the history."""
        return post_messages(self.mock, self.messages if messages is None else messages, **(self.fields | fields))

    def add_turn(self, *script, **fields):
        """Append the next reply and a user message to the history. Return the reply's blocks, scripted by `script`."""
        if not self.messages:
            self.messages.append(user_message("Question 1"))
        if script:
            self.mock.script({"content": list(script)})
        content = self.send(**fields).content
        results = build_tool_results(content)
        next_message = results if results["content"] else user_message(f"Question {len(self.messages) // 2 + 2}")
        self.messages += [assistant_message(content), next_message]
        return content

    def add_turns(self, count):
        for _ in range(count):
            self.add_turn()
        return self

    def fork(self):
        forked_chat = Chat(self.mock, **copy.deepcopy(self.fields))
        forked_chat.messages = copy.deepcopy(self.messages)
        return forked_chat
