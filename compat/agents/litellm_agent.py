"""LiteLLM as a library: a loop that appends each message unmodified."""

import json
import os
import sys

import litellm

STREAM = "--stream" in sys.argv
QUESTIONS = [f"What is term {index}?" for index in range(int(os.environ.get("THINKCHECK_PROMPT_COUNT", 2)))]
THINKING = {"type": "adaptive", "display": "summarized" if "--summarized" in sys.argv else "omitted"}
LOOKUP = {
    "name": "lookup",
    "description": "Look a word up in the glossary.",
    "parameters": {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]},
}


def create_message(messages):
    response = litellm.completion(
        model="anthropic/claude-opus-5-5",
        messages=messages,
        thinking=THINKING,
        tools=[{"type": "function", "function": LOOKUP}],
        web_search_options={"search_context_size": "medium"},
        stream=STREAM,
    )
    if STREAM:
        response = litellm.stream_chunk_builder(list(response), messages=messages)
    return response.choices[0].message


messages = [{"role": "system", "content": "You explain words."}]
for question in QUESTIONS:
    messages.append({"role": "user", "content": question})
    while True:
        message = create_message(messages)
        messages.append(message)
        # The calls of server tools are listed too.
        calls = [call for call in message.tool_calls or () if call.function.name == "lookup"]
        if not calls:
            break
        for call in calls:
            word = json.loads(call.function.arguments)["word"]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": f"No entry for {word}."})
    print(message.content)
