"""Strands Agents, which always streams."""

import os
import sys

from strands import Agent, tool
from strands.models.anthropic import AnthropicModel

QUESTIONS = [f"What is term {index}?" for index in range(int(os.environ.get("THINKCHECK_PROMPT_COUNT", 2)))]
THINKING = {"type": "adaptive", "display": "summarized" if "--summarized" in sys.argv else "omitted"}


@tool
def lookup(word: str, limit: int = 3) -> str:
    """Look a word up in the glossary."""
    return f"No entry for {word}."


model = AnthropicModel(
    model_id="claude-opus-5-5",
    max_tokens=4096,
    params={"thinking": THINKING},
    anthropic_tools=[{"type": "web_search_20250305", "name": "web_search"}],
)
agent = Agent(model=model, tools=[lookup], system_prompt="You explain words.")
for question in QUESTIONS:
    agent(question)
