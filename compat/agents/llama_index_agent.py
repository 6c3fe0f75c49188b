"""LlamaIndex's FunctionAgent, with a Memory across turns."""

import asyncio
import os
import sys

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.memory import Memory
from llama_index.llms.anthropic import Anthropic

STREAM = "--stream" in sys.argv
QUESTIONS = [f"What is term {index}?" for index in range(int(os.environ.get("THINKCHECK_PROMPT_COUNT", 2)))]
THINKING = {"type": "adaptive", "display": "summarized" if "--summarized" in sys.argv else "omitted"}


def lookup(word: str, limit: int = 3) -> str:
    """Look a word up in the glossary."""
    return f"No entry for {word}."


async def run_agent():
    search = {"type": "web_search_20250305", "name": "web_search"}
    llm = Anthropic(model="claude-opus-5-5", max_tokens=4096, thinking_dict=THINKING, tools=[search])
    agent = FunctionAgent(llm=llm, tools=[lookup], system_prompt="You explain words.", streaming=STREAM)
    memory = Memory.from_defaults(session_id="1")
    for question in QUESTIONS:
        print(await agent.run(question, memory=memory))


asyncio.run(run_agent())
