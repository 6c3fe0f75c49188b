"""Run thinkcheck, aimock or a minimal server on one core, and read its CPU time and memory. Requires Linux."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from workload import HEADERS, TOOL_LOOP_CALL, TOOL_LOOP_CONTENT, TOOL_LOOP_TEXT, encode_script

from thinkcheck.mockserver.environment import build_safe_environment

PEERS_DIRECTORY = Path(os.environ.get("THINKCHECK_PEERS") or Path(tempfile.gettempdir(), "thinkcheck-peers"))
SERVER_CORE, CLIENT_CORE = sorted(os.sched_getaffinity(0))[:2]
THINKCHECK, FLOOR = "thinkcheck", "Floor"
# The options of each release. 1.45.1 is the fastest, and checks nothing.
_AIMOCK_OPTIONS = {"1.45.1": [], "1.60.0": ["--strict"]}
_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "OTEL_SDK_DISABLED": "true"}
_AIMOCK_FIXTURES = PEERS_DIRECTORY / "fixtures.json"
# Only the growing conversations use this model. Each reply to it calls a tool.
TOOL_LOOP_MODEL = "claude-sonnet-5-5"
_AIMOCK_CALL = {"name": TOOL_LOOP_CALL["name"], "arguments": json.dumps(TOOL_LOOP_CALL["input"])}
_AIMOCK_REPLIES = [
    ({"model": TOOL_LOOP_MODEL}, {"content": TOOL_LOOP_TEXT, "toolCalls": [_AIMOCK_CALL]}),
    ({}, {"content": "That is the answer to your question."}),
]
_MINIMAL_SERVER = """
import sys, uvloop
from aiohttp import web
async def handle_request(request):
    await request.read()
    return web.Response(body=b"{}")
app = web.Application(client_max_size=1 << 27)
app.router.add_post("/v1/messages", handle_request)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, loop=uvloop.new_event_loop())
"""


class ServerSpec(NamedTuple):
    # The port is appended to it.
    command: list
    checks_prefix: bool


def _get_aimock_path(version: str) -> Path:
    return PEERS_DIRECTORY / f"aimock-{version}/node_modules/.bin/llmock"


SERVERS = {
    THINKCHECK: ServerSpec([sys.executable, "-m", "thinkcheck.cli", "serve", "--port"], True),
    **{
        " ".join([f"aimock {version}", *(f"`{option}`" for option in options)]): ServerSpec(
            [_get_aimock_path(version), *options, "-f", _AIMOCK_FIXTURES, "--log-level", "silent", "-p"], bool(options)
        )
        for version, options in _AIMOCK_OPTIONS.items()
    },
    FLOOR: ServerSpec([sys.executable, "-c", _MINIMAL_SERVER], False),
}


def install_peers() -> None:
    for version in _AIMOCK_OPTIONS:
        if not (path := _get_aimock_path(version)).exists():
            command = ["npm", "install", "--prefix", path.parents[2], "--ignore-scripts", "--no-audit", "--no-fund"]
            package = f"@copilotkit/aimock@{version}"
            subprocess.run([*command, package], check=True, stdout=sys.stderr, env=os.environ | _NO_TELEMETRY)
    fixtures = [{"match": match, "response": {"reasoning": "Hm."} | reply} for match, reply in _AIMOCK_REPLIES]
    _AIMOCK_FIXTURES.write_text(json.dumps({"fixtures": fixtures}))


class Server(NamedTuple):
    name: str
    pid: int
    port: int

    def open_connection(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self.port)

    def send_request(self, path: str, body: bytes | None = None) -> dict:
        with closing(self.open_connection()) as connection:
            connection.request("POST" if body else "GET", path, body, HEADERS)
            response = connection.getresponse()
            assert response.status == 200, response.read()
            return json.loads(response.read())

    def issue_reply(self, request: dict, content: list) -> list:
        """Return `content`, whose first block is thinking, with this server's signature for `request`."""
        if self.name == THINKCHECK:
            self.send_request("/_thinkcheck/replies", encode_script(content))
        issued = self.send_request("/v1/messages", json.dumps(request).encode())["content"]
        if self.name == THINKCHECK:
            return issued
        return [issued[0], *content[1:-1], content[-1] | {"id": f"toolu_{len(request['messages']):024d}"}]

    def script_tool_loop(self) -> None:
        """Make thinkcheck answer with a tool call until it is reset. aimock has a fixture for that."""
        if self.name == THINKCHECK:
            self.send_request("/_thinkcheck/replies", encode_script(TOOL_LOOP_CONTENT, times="always"))

    def get_cpu_seconds(self) -> float:
        """Return the user and system time of all the server's threads."""
        return (
            sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{self.pid}").glob("task/*/schedstat")) / 1e9
        )

    def get_memory_mb(self, field: str = "VmRSS") -> int:
        """Return `field` of the process status in MB. The default is the resident set size."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) // 1024


@contextmanager
def start_server(name: str) -> Iterator[Server]:
    """Start the server `name` of `SERVERS` on a free port, and yield it once it accepts connections."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = build_safe_environment(f"http://127.0.0.1:{port}") | _NO_TELEMETRY
    command = ["taskset", "-c", str(SERVER_CORE), *SERVERS[name].command, str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.02)
            assert process.poll() is None, f"{name} did not start"
            yield Server(name, process.pid, port)
        finally:
            process.kill()
