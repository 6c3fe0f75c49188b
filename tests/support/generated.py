"""Valid conversations for property tests, independent of the product's strategies and canonical form."""

import copy
import json
from typing import NamedTuple

from hypothesis import strategies as st

from support.client import (
    BINDING_BETA,
    HEADERS,
    MODEL,
    REDACTED,
    THINK,
    assistant_message,
    send_request,
    system_message,
    text_block,
    thinking_block,
    user_message,
)
from thinkcheck.wire.sse import accumulate_events

BETAS = f"{BINDING_BETA},mid-conversation-system-clear-at-2026-08-21"
DEFERRED = "deferred"

strings = st.text(max_size=8).filter(str.strip) | st.sampled_from(["a", "a b", " caf\u00e9\n", "東京 🦉", "a\r\nb"])
# Keys and values that are significant in a block, but must be treated as plain data in a tool input or schema.
keys = st.sampled_from(["type", "text", "cache_control", "citations", "is_error", "content", "url"]) | strings
scalars = st.sampled_from([None, False, True, 0, 1, 1.0, 2**70, "", "text", "url"]) | strings | st.integers()
json_values = st.recursive(
    scalars | st.floats(allow_nan=False, allow_infinity=False),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(keys, children, max_size=2),
    max_leaves=4,
)
json_objects = st.dictionaries(keys, json_values, max_size=2)


def fixed_objects(**fields):
    """Return a strategy for dicts with the keys of `fields`, whose values are strategies or constants."""
    return st.fixed_dictionaries(
        {key: value if isinstance(value, st.SearchStrategy) else st.just(value) for key, value in fields.items()}
    )


text_blocks = strings.map(text_block)
image_blocks = fixed_objects(type="image", source=fixed_objects(type="base64", media_type="image/png", data="AAAA"))
document_blocks = fixed_objects(
    type="document", title=strings, source=fixed_objects(type="text", media_type="text/plain", data=strings)
)
text_contents = strings | st.lists(text_blocks, min_size=1, max_size=2)
user_contents = strings | st.lists(text_blocks | image_blocks | document_blocks, min_size=1, max_size=3)
tool_outputs = strings | st.lists(text_blocks | image_blocks, max_size=2)
thinking_runs = st.lists(st.just(THINK) | st.just(REDACTED) | strings.map(thinking_block), min_size=1, max_size=2)
search_blocks = fixed_objects(type="server_tool_use", name="web_search", input=json_objects).map(
    lambda call: [call, {"type": "web_search_tool_result", "content": []}]
)
non_thinking_blocks = (
    st.lists(text_blocks | fixed_objects(type="tool_use", name="lookup", input=json_objects), min_size=1, max_size=3)
    | search_blocks
)
reminders = text_contents.map(system_message) | text_contents.map(
    lambda content: system_message(content, clear_at="next_user_message")
)


def tool_definitions(name, **fields):
    return fixed_objects(
        name=name, description=strings, input_schema=fixed_objects(type="object", default=json_objects), **fields
    )


class Turn(NamedTuple):
    question: str | list
    reminder: dict | None
    reply: list
    output: str | list
    streamed: bool


class Plan(NamedTuple):
    """An unsigned conversation. Its last reply contains thinking, so all earlier content is part of a prefix."""

    system_and_tools: dict
    turns: list[Turn]


@st.composite
def plans(draw):
    system_and_tools = draw(st.fixed_dictionaries({}, optional={"system": text_contents}))
    allowed_outputs = tool_outputs
    if tool_count := draw(st.sampled_from([3, 2, 1, 0])):
        system_and_tools["tools"] = draw(
            st.tuples(
                tool_definitions("lookup"), tool_definitions("plot"), tool_definitions(DEFERRED, defer_loading=True)
            )
        )[:tool_count]
        if tool_count == 3:
            allowed_outputs = st.just([{"type": "tool_reference", "tool_name": DEFERRED}]) | tool_outputs
    turns = []
    for remaining_turn_count in range(draw(st.integers(1, 4)), 0, -1):
        reply = []
        for _ in range(draw(st.integers(1, 2))):
            reply += draw(thinking_runs if remaining_turn_count == 1 else thinking_runs | st.just([])) + draw(
                non_thinking_blocks
            )
        turns.append(
            Turn(draw(user_contents), draw(st.none() | reminders), reply, draw(allowed_outputs), draw(st.booleans()))
        )
    return Plan(system_and_tools, turns)


def post_request(mock, request, betas=BETAS, **json_options):
    body = json.dumps(request, **json_options).encode()
    return send_request(f"{mock.url}/v1/messages", "POST", body, HEADERS | {"anthropic-beta": betas})


def run_conversation(mock, plan, model=MODEL, rewrite=lambda request: request):
    """Run `plan` against `mock`, applying `rewrite` to each request, and return the next request."""
    thinking = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "error"}}
    request = {"model": model, "max_tokens": 4096, "thinking": thinking, **plan.system_and_tools, "messages": []}
    messages, tool_results = request["messages"], []
    for turn in plan.turns:
        messages.append(user_message(tool_results or turn.question))
        if turn.reminder:
            messages.append(turn.reminder)
        mock.script({"content": turn.reply})
        response = post_request(mock, rewrite(copy_unshared(request)) | {"stream": turn.streamed})
        assert response.status == 200, response.body
        content = accumulate_events(response.events)["content"] if turn.streamed else response.content
        messages.append(assistant_message(content))
        tool_results = [
            {"type": "tool_result", "tool_use_id": block["id"], "content": copy.deepcopy(turn.output)}
            for block in content
            if block["type"] == "tool_use"
        ]
    messages.append(user_message(tool_results or "Go on"))
    return copy_unshared(request)


def copy_unshared(request):
    """Return a deep copy of `request` without shared objects, so that an edit affects only one path."""
    return json.loads(json.dumps(request))


def is_thinking(block):
    return block["type"] in ("thinking", "redacted_thinking")


def convert_to_blocks(parent, key):
    """Return `parent[key]` as a list of blocks, replacing it in place if it is a string."""
    if isinstance(parent[key], str):
        parent[key] = [text_block(parent[key])]
    return parent[key]


def iter_indexed_blocks(request):
    """Yield `((message_index, block_index), block)` for each block in the messages of `request`."""
    for message_index, message in enumerate(request["messages"]):
        for block_index, block in enumerate(convert_to_blocks(message, "content")):
            yield (message_index, block_index), block
