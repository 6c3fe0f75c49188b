"""Proxies. Each takes an upstream URL, and returns a context manager that yields the URL of the proxy."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.client import BINDING_BETA, send_request, text_block, without_thinking
from support.faulty.serializers import copy_name

_CONNECTION_HEADERS = ("host", "content-length", "connection", "accept-encoding")


def create_proxy(handle):
    """Return a proxy that answers with `handle(forward, headers, data)`. `forward(headers, data)` calls upstream."""

    @contextmanager
    def start_proxy(upstream, port=0):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                headers = {name.lower(): value for name, value in self.headers.items()}
                headers = {name: value for name, value in headers.items() if name not in _CONNECTION_HEADERS}

                def forward_request(headers, data, path="/v1/messages"):
                    body = data if isinstance(data, bytes) else json.dumps(data).encode()
                    return send_request(upstream + path, "POST", body, headers)

                response = handle(forward_request, headers, self.rfile.read(int(self.headers["content-length"])))
                self.send_response(response.status)
                self.send_header("content-type", response.headers["content-type"])
                self.end_headers()
                self.wfile.write(response.body)

            def log_message(self, *arguments):
                pass

        with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()

    return copy_name(handle, start_proxy)


def rewrite_response(response, transform):
    """Apply `transform` to a JSON response, or to each event of a stream."""
    if "json" in response.headers["content-type"]:
        response.body = json.dumps(transform(response.json)).encode()
    else:
        frames = [f"event: {event['type']}\ndata: {json.dumps(transform(event))}\n\n" for event in response.events]
        response.body = "".join(frames).encode()
    return response


@create_proxy
def byte_for_byte(forward, headers, data):
    return forward(headers, data)


@create_proxy
def re_encoding(forward, headers, data):
    return rewrite_response(forward(headers, json.dumps(json.loads(data), sort_keys=True, indent=1).encode()), dict)


@create_proxy
def strip_beta_header(forward, headers, data):
    betas = [beta for beta in headers.pop("anthropic-beta", "").split(",") if beta and beta != BINDING_BETA]
    return forward(headers | ({"anthropic-beta": ",".join(betas)} if betas else {}), data)


@create_proxy
def drop_input_transformations(forward, headers, data):
    def remove_field(value):
        value.get("message", value).pop("input_transformations", None)
        return value

    return rewrite_response(forward(headers, data), remove_field)


@create_proxy
def hoist_system_messages(forward, headers, data):
    request = json.loads(data)
    system_messages = [
        message
        for message in request["messages"]
        if message["role"] == "system" and isinstance(message["content"], str)
    ]
    if system_messages and "thread" not in request:
        system = request.get("system", [])
        request["system"] = ([text_block(system)] if isinstance(system, str) else system) + [
            text_block(message["content"]) for message in system_messages
        ]
        request["messages"] = [message for message in request["messages"] if message not in system_messages]
    return forward(headers, request)


@create_proxy
def retry_without_thinking(forward, headers, data):
    response = forward(headers, data)
    if response.status == 400 and "Invalid `signature`" in response.error:
        request = json.loads(data)
        return forward(headers, request | {"messages": list(map(without_thinking, request["messages"]))})
    return response


def _map_replies(data, transform):
    request = json.loads(data)
    for message in request["messages"]:
        if message["role"] == "assistant" and isinstance(message["content"], list):
            message["content"] = transform(message["content"])
    return request


@create_proxy
def drop_unfamiliar_signatures(forward, headers, data):
    # The proxy assumes that signatures are base64 with at most one padding character.
    def is_familiar(block):
        return re.fullmatch(r"[A-Za-z0-9+/]*=?", block.get("signature", "")) or block["type"] != "thinking"

    return forward(headers, _map_replies(data, lambda content: list(filter(is_familiar, content))))


@create_proxy
def translate_without_signatures(forward, headers, data):
    def translate_block(block):
        reasoning = {"reasoning_content": block["thinking"]}
        return {"type": "thinking", "thinking": reasoning["reasoning_content"], "signature": ""}

    def translate_content(content):
        return [
            translate_block(block) if "thinking" in block else block for block in content if block.get("thinking") != ""
        ]

    return forward(headers, _map_replies(data, translate_content))
