"""Conversations with opaque signatures, as a production log has them."""

import copy
import hashlib
import json
from base64 import b64encode

from support.client import LOOKUP, MODEL, assistant_message, text_block, user_message
from thinkcheck import cassettes

MISMATCH = (
    "messages.1.content.0: Invalid `signature` in `thinking` block. The block is bound to a different conversation. "
    "Remove the block."
)


def build_thinking(seed):
    return {"type": "thinking", "thinking": "", "signature": b64encode(hashlib.sha512(seed.encode()).digest()).decode()}


def build_exchanges(name="a", count=4, *, thinks=True, prompt=None, **fields):
    """Return `count` pairs of a request and its response. Request N, counted from 0, has 2N + 1 messages."""
    base = {"model": MODEL, "max_tokens": 99, "system": "Today is Monday.", "tools": [LOOKUP]} | fields
    messages, exchanges = [], []
    for turn in range(count):
        messages.append(user_message(prompt or f"Question {turn} of {name}"))
        content = [build_thinking(f"{name}{turn}")] * thinks + [text_block(f"Answer {turn} for {name}")]
        response = {"id": f"msg_{name}{turn}", "type": "message", "role": "assistant", "content": content}
        exchanges.append((copy.deepcopy(base | {"messages": messages}), response | {"stop_reason": "end_turn"}))
        messages.append(assistant_message(content))
    return exchanges


def build_requests(*arguments, **options):
    return [request for request, _ in build_exchanges(*arguments, **options)]


def build_error(diagnosis=""):
    return {"type": "error", "error": {"type": "invalid_request_error", "message": f"{MISMATCH} {diagnosis}".strip()}}


def convert_to_converse(request):
    """Return the body that Converse takes for `request`, which has only text and thinking."""
    messages = [{"role": m["role"], "content": convert_content(m["content"])} for m in request["messages"]]
    return {"system": [{"text": request["system"]}], "messages": messages, "inferenceConfig": {"maxTokens": 99}}


def convert_content(content):
    return [
        {"text": block["text"]}
        if block["type"] == "text"
        else {"reasoningContent": {"reasoningText": {"text": "", "signature": block["signature"]}}}
        for block in ([text_block(content)] if isinstance(content, str) else content)
    ]


def convert_to_invoke_model(request):
    return {key: value for key, value in request.items() if key != "model"} | {
        "anthropic_version": "bedrock-2023-05-31"
    }


def write_lines(path, entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


def list_pairs(exchanges):
    return [{"request": request, "response": response} for request, response in exchanges]


def audit_one(*paths, **options):
    (result,) = cassettes.audit(*paths, **options)
    assert result.error is None
    return result.report


def list_causes(report):
    return [finding.cause for finding in report.findings]
