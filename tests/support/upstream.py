"""A fake upstream on loopback. It enforces the prefix check, and its signatures are opaque to thinkcheck."""

import hashlib
import json
import re
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.client import Chat
from support.pipeline import handle_request
from thinkcheck import cassettes
from thinkcheck.replies.options import Settings
from thinkcheck.replies.responder import create_mock_workspace, get_script_queue
from thinkcheck.replies.script import decode_script_entries

KEY = "sk-ant-api03-" + "Zq7Lm2" * 12
ORGANIZATION = "7d1c9a52-3be4-4f16-9c2d-5a8e61f0b7c3"
COOKIE = "_cfuvid=Jk3Pq9Ws5Vb1Nn8Rr4"
_MOCK_SIGNATURE = re.compile(rb'(?<=")dGhpbmtjaGVjazo[^"]+')
_OPAQUE_SIGNATURE = re.compile(rb'(?<=")CAQS[^"]+')


class Upstream(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, **settings):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.workspace = create_mock_workspace(Settings(tools=["lookup"], **settings))
        self.requests, self.bodies, self.signatures = [], [], {}
        # Queued responses: (status, headers, chunks). A chunk may be a function to call, or None to disconnect.
        self.canned = []
        # Splits the body of a stream into chunks.
        self.cut = lambda body: re.split(rb"(?<=\n\n)(?!\Z)", body)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Ignore the connection error that closing a relay causes."""

    def script(self, *replies):
        get_script_queue(self.workspace).add(decode_script_entries(json.dumps(replies).encode()))

    def answer(self, headers, body):
        body = _OPAQUE_SIGNATURE.sub(lambda match: self.signatures.get(match[0], match[0]), body)
        response = handle_request(self.workspace, headers, body)
        if response.on_sent:
            response.on_sent(True)
        data = _MOCK_SIGNATURE.sub(self._replace_signature, response.body)
        secret_headers = {"anthropic-organization-id": ORGANIZATION, "set-cookie": f"{COOKIE}; path=/"}
        chunks = self.cut(data) if data.startswith(b"event:") else [data]
        return response.status, response.headers | secret_headers, chunks

    def _replace_signature(self, match):
        opaque = b"CAQS" + b64encode(hashlib.shake_128(match[0]).digest(600))
        self.signatures[opaque] = match[0]
        return opaque


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        server.requests.append((self.path, self.headers, body))
        status, headers, chunks = server.canned.pop(0) if server.canned else server.answer(self.headers.items(), body)
        server.bodies.append(chunks)
        self.send_response(status)
        for name, value in (headers | {"transfer-encoding": "chunked"}).items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in [*chunks, b""]:
            if chunk is None:
                self.close_connection = True
                return
            if callable(chunk):
                chunk()
            else:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


def record_chat(path, turns=3, options=None, **fields):
    """Record a correct conversation to `path`, and return its `Chat`."""
    with Upstream() as upstream, cassettes.record(path, upstream.url, **options or {}) as recorder:
        return Chat(recorder, **fields).add_turns(turns)


def get_causes(report):
    return [(finding.kind, finding.cause) for finding in report.findings]


def get_note_messages(report, cause):
    return [note.message for note in report.notes if note.cause == cause]
