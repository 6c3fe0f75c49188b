"""pydantic-ai, with the history saved as JSON between turns."""

import os
import sys

from pydantic_ai import Agent, ModelMessagesTypeAdapter
from pydantic_ai.capabilities import WebSearch
from pydantic_ai.models.anthropic import AnthropicModelSettings

STREAM = "--stream" in sys.argv
QUESTIONS = [f"What is term {index}?" for index in range(int(os.environ.get("THINKCHECK_PROMPT_COUNT", 2)))]
THINKING = {"type": "adaptive", "display": "summarized" if "--summarized" in sys.argv else "omitted"}

agent = Agent(
    "anthropic:claude-opus-5-5",
    instructions="You explain words.",
    model_settings=AnthropicModelSettings(anthropic_thinking=THINKING),
    capabilities=[WebSearch()],
)


@agent.tool_plain
def lookup(word: str, limit: int = 3) -> str:
    """Look a word up in the glossary."""
    return f"No entry for {word}."


async def print_events(context, events):
    async for event in events:
        print(event.event_kind)


history = None
for question in QUESTIONS:
    result = agent.run_sync(question, message_history=history, event_stream_handler=print_events if STREAM else None)
    print(result.output)
    history = ModelMessagesTypeAdapter.validate_json(result.all_messages_json())
