"""Clients that generate request bodies, and the load that several of them put on a server."""

import json
import random
import time
from collections.abc import Callable, Generator, Iterable
from itertools import count, cycle

from servers import TOOL_LOOP_MODEL, Server
from workload import HEADERS, PLACEHOLDER, TOOL_LOOP_CALL, TOOL_LOOP_TEXT, build_request, encode_template, generate_text

from thinkcheck.wire import sse

CONNECTION_COUNT = 8
GROWN_TURN_COUNT = 100
# Replaces the reply of a server that checks no signature, so that its requests are as large as thinkcheck's.
_UNSIGNED_CONTENT = [
    {"type": "thinking", "thinking": "", "signature": "A" * 1100},
    {"type": "text", "text": TOOL_LOOP_TEXT},
    {"type": "tool_use", "id": "toolu_01", **TOOL_LOOP_CALL},
]

# Yields a request body, and is sent the response body.
type Client = Generator[bytes, bytes]


def create_resending_clients(requests: Iterable[dict]) -> list[Client]:
    """Return clients that cycle through `requests` together, and end each with a new message."""
    templates, numbers = cycle([encode_template(request).split(PLACEHOLDER.encode()) for request in requests]), count()

    def generate_bodies() -> Client:
        while True:
            yield (b"Step %d" % next(numbers)).join(next(templates))

    return [generate_bodies() for _ in range(CONNECTION_COUNT)]


def create_growing_clients(*, resends_replies: bool, is_streamed: bool, moves_markers: bool) -> list[Client]:
    """Return clients that each extend a tool loop to `GROWN_TURN_COUNT` turns, and then start another."""
    rng, numbers = random.Random(0), count()
    request = build_request(rng, has_tools=True) | {
        "model": TOOL_LOOP_MODEL,
        "stream": is_streamed,
        "messages": [PLACEHOLDER],
    }
    head, tail = json.dumps(request).encode().split(json.dumps(PLACEHOLDER).encode())
    text = generate_text(rng, 2350)
    marker = {"cache_control": {"type": "ephemeral"}} if moves_markers else {}

    def read_content(response: bytes) -> list:
        if not resends_replies:
            return _UNSIGNED_CONTENT
        return (sse.accumulate_events(sse.decode_events(response)) if is_streamed else json.loads(response))["content"]

    def generate_bodies() -> Client:
        while True:
            messages, unmarked, block = [], [], {"type": "text", "text": f"Task {next(numbers)}"}
            for _ in range(GROWN_TURN_COUNT):
                unmarked.append(_encode_message("user", [block]))
                messages.append(_encode_message("user", [block | marker]))
                if len(unmarked) > 2:  # The last two user messages have a marker.
                    messages[-5] = unmarked[-3]
                content = read_content((yield b"".join([head, b", ".join(messages), tail])))
                messages.append(_encode_message("assistant", content))
                block = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": f"{next(numbers)} {text}"}

    return [generate_bodies() for _ in range(CONNECTION_COUNT)]


def _encode_message(role: str, content: list) -> bytes:
    return json.dumps({"role": role, "content": content}).encode()


class Load:
    """Gives each of `clients` a connection to `server`, and keeps one request of each in flight."""

    def __init__(self, server: Server, clients: list[Client], expected_status: int = 200) -> None:
        self._clients, self._expected_status = clients, expected_status
        self._connections = [server.open_connection() for _ in clients]
        self._bodies = list(map(next, clients))

    def send_batch(self, client_count: int) -> None:
        """Send one request of each of the first `client_count` clients, and read the responses."""
        connections = self._connections[:client_count]
        for connection, body in zip(connections, self._bodies, strict=False):
            connection.request("POST", "/v1/messages", body, HEADERS)
        for index, connection in enumerate(connections):
            response = connection.getresponse()
            data = response.read()
            assert response.status == self._expected_status, data
            self._bodies[index] = self._clients[index].send(data)

    def stagger_clients(self, turn_count: int) -> None:
        """Spread the clients evenly over `turn_count` turns, so that any period has conversations of all lengths."""
        for client_count in range(1, len(self._clients)):
            for _ in range(turn_count // len(self._clients)):
                self.send_batch(client_count)

    def run_until(self, is_done: Callable[[int], bool]) -> int:
        """Send batches until `is_done(request_count)`, and return that count."""
        request_count = 0
        while not is_done(request_count):
            self.send_batch(len(self._clients))
            request_count += len(self._clients)
        self._close_connections()
        return request_count

    def _close_connections(self) -> None:
        """Node.js closes an idle connection, which a client notices too late. The next request opens a new one."""
        for connection in self._connections:
            connection.close()

    def run_for(self, seconds: float) -> int:
        deadline = time.monotonic() + seconds
        return self.run_until(lambda _: time.monotonic() > deadline)
