"""Conversations of realistic size with valid signatures."""

import json
import random
from collections.abc import Callable, Iterator

from thinkcheck.binding.check import Account
from thinkcheck.binding.external_content import build_external_content
from thinkcheck.binding.history import History, Snapshot
from thinkcheck.binding.signing import sign_reply
from thinkcheck.pipeline.cache import ConversationCache
from thinkcheck.pipeline.interfaces import HttpResponse, MessagesRequest
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.replies.responder import get_script_queue
from thinkcheck.replies.script import decode_script_entries
from thinkcheck.wire.models import ModelRegistry

HEADERS = {"x-api-key": "dummy", "anthropic-version": "2023-06-01", "content-type": "application/json"}
PLACEHOLDER = "@@NEW@@"
# The reply in a growing tool loop.
TOOL_LOOP_TEXT = "I will read the next file. " * 7
TOOL_LOOP_CALL = {"name": "tool_0", "input": {"path": "src/main.py"}}
TOOL_LOOP_CONTENT = [
    {"type": "thinking"},
    {"type": "text", "text": TOOL_LOOP_TEXT},
    {"type": "tool_use"} | TOOL_LOOP_CALL,
]
_UNSEEN_TURN_COUNT = 15_000
_WORDS = ["the", "file", "def", "return", "error", "line", "naïve", '"quoted"', "path/to", "{}", "42", "\n"]

# Takes a request and the unsigned content of its reply, and returns the signed content.
ReplySigner = Callable[[dict, list], list]


def send_request(workspace: Workspace, body: bytes) -> HttpResponse:
    return workspace.handle_request(MessagesRequest(list(HEADERS.items()), body))


def encode_script(content: list, times: int | str = 1) -> bytes:
    return json.dumps([{"content": content, "times": times}]).encode()


def generate_text(rng: random.Random, character_count: int) -> str:
    return " ".join(rng.choices(_WORDS, k=character_count // 6))


def build_request(rng: random.Random, *, has_tools: bool) -> dict:
    """Return the first request of an agent with 20 tools, or else one of 1 KB."""
    schema = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    return {
        "model": "claude-opus-5-5",
        "max_tokens": 4096,
        "system": generate_text(rng, 4000 if has_tools else 800),
        "tools": [
            {"name": f"tool_{index}", "description": generate_text(rng, 600), "input_schema": schema}
            for index in range(20 if has_tools else 0)
        ],
        "messages": [{"role": "user", "content": generate_text(rng, 100)}],
    }


def build_conversation(turn_count: int, sign_content: ReplySigner, seed: int = 0) -> dict:
    """Return a request with `turn_count` tool rounds of about 4 KB each, and 20 tools unless `turn_count` is 0."""
    rng = random.Random(seed)
    request = build_request(rng, has_tools=turn_count > 0)
    for turn in range(turn_count):
        call = {"type": "tool_use", "name": f"tool_{turn % 20}", "input": {"path": f"src/{turn}.py"}}
        content = sign_content(request, [{"type": "thinking"}, {"type": "text", "text": generate_text(rng, 200)}, call])
        result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": generate_text(rng, 2350)}
        request["messages"] += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    return request


def issue_conversation(turn_count: int, workspace: Workspace, seed: int = 0) -> dict:
    """Return a request whose replies `workspace` issued."""

    def sign_content(request: dict, content: list) -> list:
        get_script_queue(workspace).add(decode_script_entries(encode_script(content)))
        return json.loads(send_request(workspace, json.dumps(request).encode()).body)["content"]

    return build_conversation(turn_count, sign_content, seed)


def sign_conversation(turn_count: int, seed: int) -> dict:
    """Return a request whose replies no server issued. Signing them directly is faster than sending each turn."""
    cache, messages, previous_block_id = ConversationCache(), [], None

    def sign_content(request: dict, content: list) -> list:
        nonlocal previous_block_id
        messages.extend(
            cache.parse_message(json.dumps(message).encode(), 0) for message in request["messages"][len(messages) :]
        )
        system = cache.parse_system(json.dumps(request["system"]).encode())
        tools = cache.parse_tools(json.dumps(request["tools"]).encode())
        state = cache.get_state(system, tools, messages).prefix
        history = History(Snapshot(system, tools, state, build_external_content(state, {}, ())), None)
        [script_entry] = decode_script_entries(encode_script(content))
        unsigned_reply = script_entry.build_reply(f"tc{seed:05x}{len(messages):05x}", [])
        signed = sign_reply(
            unsigned_reply.content, history, previous_block_id, request["model"], Account(), ModelRegistry({})
        )
        previous_block_id = signed.blocks[0].payload.id
        return signed.content

    return build_conversation(turn_count, sign_content, seed)


def generate_unseen_conversations(turn_count: int) -> Iterator[dict]:
    """Yield so many conversations that thinkcheck has evicted the first from its caches when it gets the last."""
    return (sign_conversation(turn_count, seed + 1) for seed in range(_UNSEEN_TURN_COUNT // turn_count))


def encode_template(request: dict) -> bytes:
    """Return `request` as JSON, with an added user message whose text is `PLACEHOLDER`."""
    return json.dumps(request | {"messages": [*request["messages"], {"role": "user", "content": PLACEHOLDER}]}).encode()


def encode_variants(request: dict, count: int) -> list[bytes]:
    """Return `count` bodies of `request` that differ only in their last message, as successive requests do."""
    body = encode_template(request)
    return [body.replace(PLACEHOLDER.encode(), f"Step {index}".encode()) for index in range(count)]


def edit_first_message(request: dict) -> dict:
    return request | {"messages": [{"role": "user", "content": "Edited"}, *request["messages"][1:]]}
