"""Helpers for the proxies in the tests of `check_proxy`."""

import json
import socket
from itertools import groupby
from operator import itemgetter

from support.client import Response, text_block
from support.faulty.proxies import create_proxy


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def build_json_response(status, body):
    return Response(status, {"content-type": "application/json"}, json.dumps(body).encode())


def replace_message_id(value):
    message = value.get("message", value)
    message |= {"id": "msg_own"} if "id" in message else {}
    return value


def build_stream_response(events):
    data = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    return Response(200, {"content-type": "text/event-stream"}, data.encode())


def list_calls(content):
    return [block for block in content if block["type"] == "tool_use"]


def build_chat_deltas(message):
    """Split `message` into deltas as OpenAI does: a list entry has an `index`, and a string arrives in parts."""
    yield {"role": "assistant", "content": None}
    for index, call in enumerate(message["tool_calls"]):
        yield {"tool_calls": [call | {"index": index}]}
    for index, block in enumerate(message["blocks"]):
        data = json.dumps(block)
        yield from ({"blocks": [{"index": index, "data": part}]} for part in (data[:9], data[9:]))


def create_chat_gateway(store_content, wrap=create_proxy, build_deltas=build_chat_deltas):
    """Return a chat completions gateway that keeps `store_content(content)` of each reply in a custom field.

    If `build_deltas` is None, the gateway ignores `stream`.
    """

    def convert_message(message):
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            return {"role": "user", "content": [result]}
        blocks = [block if "type" in block else json.loads(block["data"]) for block in message.get("blocks", ())]
        return {"role": message["role"], "content": blocks or message["content"]}

    @wrap
    def handle_request(forward, headers, data):
        chat = json.loads(data)
        messages = list(map(convert_message, chat["messages"]))
        request = {"model": chat["model"], "max_tokens": chat["max_tokens"], "messages": messages}
        request |= {"system": messages.pop(0)["content"]} if messages[0]["role"] == "system" else {}
        request["tools"] = [convert_tool(tool["function"]) for tool in chat.get("tools", ())]
        response = forward(headers | {"anthropic-version": "2023-06-01"}, request)
        if response.status != 200:
            return response
        calls = [{"id": block["id"], "type": "function"} for block in list_calls(response.content)]
        message = {"role": "assistant", "content": None, "tool_calls": calls, "blocks": store_content(response.content)}
        if chat.get("stream") and build_deltas:
            return build_stream_response({"choices": [{"index": 0, "delta": delta}]} for delta in build_deltas(message))
        return build_json_response(200, {"choices": [{"message": message}]})

    return handle_request


def convert_tool(function):
    return {"name": function["name"], "input_schema": function["parameters"]}


def build_response_events(output):
    yield {"type": "response.created", "response": {"output": []}}
    for index, item in enumerate(output):
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": {"output": output}}


def create_responses_gateway(encode_thinking=json.dumps, build_events=build_response_events, wrap=create_proxy):
    """Return a Responses gateway that stores `encode_thinking(block)` in the `encrypted_content` of an item."""

    def convert_block(block):
        if block["type"] == "text":
            return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": block["text"]}]}
        if block["type"] == "tool_use":
            call = {"call_id": block["id"], "name": block["name"], "arguments": json.dumps(block["input"])}
            return {"type": "function_call", **call}
        return {"type": "reasoning", "summary": [], "encrypted_content": encode_thinking(block)}

    def convert_item(item):
        match item["type"]:
            case "message":
                return item["role"], [text_block(part["text"]) for part in item["content"]]
            case "function_call":
                call = {"id": item["call_id"], "name": item["name"], "input": json.loads(item["arguments"])}
                return "assistant", [{"type": "tool_use", **call}]
            case "function_call_output":
                return "user", [{"type": "tool_result", "tool_use_id": item["call_id"], "content": item["output"]}]
        return "assistant", [json.loads(item["encrypted_content"])] if item["encrypted_content"] else []

    @wrap
    def handle_request(forward, headers, data):
        body = json.loads(data)
        assert (body["store"], body["include"]) == (False, ["reasoning.encrypted_content"])
        messages = [
            {"role": role, "content": [block for _, blocks in group for block in blocks]}
            for role, group in groupby(map(convert_item, body["input"]), key=itemgetter(0))
        ]
        request = {"model": body["model"], "max_tokens": body["max_output_tokens"], "messages": messages}
        request |= {"system": body["instructions"]} if "instructions" in body else {}
        request["tools"] = list(map(convert_tool, body.get("tools", ())))
        response = forward(headers | {"anthropic-version": "2023-06-01"}, request)
        if response.status != 200:
            return response
        output = list(map(convert_block, response.content))
        if body.get("stream"):
            return build_stream_response(build_events(output))
        return build_json_response(200, {"object": "response", "output": output})

    return handle_request


def edit_forwarded_requests(transform):
    """Return a `wrap` argument for a gateway that sends `transform(request)` upstream."""

    def wrap_handler(handle):
        def handle_request(forward, headers, data):
            return handle(lambda headers, request: forward(headers, transform(request)), headers, data)

        return create_proxy(handle_request)

    return wrap_handler
