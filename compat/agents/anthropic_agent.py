"""The official Python SDK: its tool runner, on a thread."""

import os
import sys

from anthropic import Anthropic, beta_tool

STREAM = "--stream" in sys.argv
QUESTIONS = [f"What is term {index}?" for index in range(int(os.environ.get("THINKCHECK_PROMPT_COUNT", 2)))]
THINKING = {"type": "adaptive", "display": "summarized" if "--summarized" in sys.argv else "omitted"}


@beta_tool
def lookup(word: str, limit: int = 3) -> str:
    """Look a word up in the glossary."""
    return f"No entry for {word}."


thread = Anthropic().beta.messages.thread(
    model="claude-opus-5-5",
    max_tokens=4096,
    system="You explain words.",
    thinking=THINKING,
    tools=[lookup, {"type": "web_search_20250305", "name": "web_search"}],
)
for question in QUESTIONS:
    thread.append({"role": "user", "content": question})
    print(thread.tool_runner(stream=STREAM).until_done().content[-1])
