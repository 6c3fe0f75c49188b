"""The official Python SDK: a manual tool loop, with tool search, code execution, compaction and fallbacks."""

import os
import sys

from anthropic import Anthropic

STREAM = "--stream" in sys.argv
QUESTIONS = [f"What is term {index}?" for index in range(int(os.environ.get("THINKCHECK_PROMPT_COUNT", 2)))]
THINKING = {"type": "adaptive", "display": "summarized" if "--summarized" in sys.argv else "omitted"}
SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
options = {
    "model": "claude-opus-5-5",
    "max_tokens": 4096,
    "thinking": THINKING,
    "tools": [
        {"name": "lookup", "input_schema": SCHEMA, "allowed_callers": ["direct", "code_execution_20260120"]},
        {"name": "translate", "input_schema": SCHEMA, "defer_loading": True},
        {"type": "code_execution_20260120", "name": "code_execution"},
        {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"},
    ],
    "context_management": {"edits": [{"type": "compact_20260112"}]},
    "fallbacks": "default",
    "betas": ["compact-2026-01-12", "server-side-fallback-2026-07-01"],
}
client = Anthropic()


def create_message(messages):
    if not STREAM:
        return client.beta.messages.create(messages=messages, **options)
    with client.beta.messages.stream(messages=messages, **options) as stream:
        return stream.get_final_message()


messages = []
for question in QUESTIONS:
    messages.append({"role": "user", "content": question})
    while True:
        reply = create_message(messages)
        messages.append(reply.to_param())
        if reply.container:
            options["container"] = reply.container.id
        if reply.stop_reason == "tool_use":
            calls = [block for block in reply.content if block.type == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": call.id, "content": "No entry."} for call in calls]
            messages.append({"role": "user", "content": results})
        elif reply.stop_reason != "pause_turn":
            break
    print(reply.content[-1])
