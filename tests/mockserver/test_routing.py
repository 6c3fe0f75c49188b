"""What the server does before it calls a route's handler."""

import json
import socket
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from thinkcheck.mockserver import MockServer

HEADERS = {"x-api-key": "dummy", "anthropic-version": "2023-06-01"}
BODY = json.dumps({"model": "claude-opus-5-5", "max_tokens": 99, "messages": [{"role": "user", "content": "Hi"}]})


@pytest.mark.parametrize(
    ("method", "path", "expected_status", "expected_workspaces"),
    [
        ("POST", "/v1/messages?beta=true", 200, [""]),
        ("POST", "/w/a.b/v1/messages", 200, ["a.b"]),
        ("POST", "/w/%C3%A9/messages", 200, ["é"]),
        ("POST", "/w/a%2Fb/v1/messages", 404, [""]),
        ("POST", "/w/a", 404, [""]),
        ("POST", "/w/a/w/b/v1/messages", 404, ["a"]),
        ("GET", "/w/a/v1/messages", 404, []),
        ("OPTIONS", "*", 404, []),
    ],
)
def test_path_selects_workspace_and_route(method, path, expected_status, expected_workspaces):
    with MockServer() as mock:
        connection = HTTPConnection(urlsplit(mock.url).netloc)
        connection.request(method, path, BODY, HEADERS)
        assert connection.getresponse().status == expected_status
        connection.close()
    assert list(mock.registry.workspaces) == expected_workspaces


def test_expect_header_gets_100_before_body_is_sent():
    headers = HEADERS | {"host": "localhost", "expect": "100-continue", "content-length": len(BODY)}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    with MockServer() as mock, socket.create_connection(("127.0.0.1", urlsplit(mock.url).port), 30) as client:
        client.sendall(f"POST /v1/messages HTTP/1.1\r\n{head}\r\n".encode())
        assert client.recv(4096) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(BODY.encode())
        assert client.recv(4096).startswith(b"HTTP/1.1 200 OK\r\n")
