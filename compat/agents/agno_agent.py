"""Agno, with its history in a database."""

import os
import sys

from agno.agent import Agent
from agno.db.in_memory import InMemoryDb
from agno.models.anthropic import Claude

STREAM = "--stream" in sys.argv
QUESTIONS = [f"What is term {index}?" for index in range(int(os.environ.get("THINKCHECK_PROMPT_COUNT", 2)))]
THINKING = {"type": "adaptive", "display": "summarized" if "--summarized" in sys.argv else "omitted"}


def lookup(word: str, limit: int = 3) -> str:
    """Look a word up in the glossary."""
    return f"No entry for {word}."


agent = Agent(
    model=Claude(id="claude-opus-5-5", thinking=THINKING),
    instructions="You explain words.",
    tools=[lookup],
    db=InMemoryDb(),
    add_history_to_context=True,
    telemetry=False,
)
for question in QUESTIONS:
    agent.print_response(question, stream=STREAM)
