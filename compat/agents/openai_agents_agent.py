"""The OpenAI Agents SDK, which reaches Claude through LiteLLM."""

import asyncio
import os
import sys

from agents import Agent, ModelSettings, Runner, SQLiteSession, function_tool
from agents.extensions.models.litellm_model import LitellmModel
from openai.types.shared import Reasoning

STREAM = "--stream" in sys.argv
QUESTIONS = [f"What is term {index}?" for index in range(int(os.environ.get("THINKCHECK_PROMPT_COUNT", 2)))]
THINKING = {"type": "adaptive", "display": "summarized" if "--summarized" in sys.argv else "omitted"}


@function_tool
def lookup(word: str, limit: int = 3) -> str:
    """Look a word up in the glossary."""
    return f"No entry for {word}."


async def run_agent():
    agent = Agent(
        name="Glossary",
        instructions="You explain words.",
        model=LitellmModel("anthropic/claude-opus-5-5"),
        # Without `reasoning`, the SDK sends no thinking back.
        model_settings=ModelSettings(reasoning=Reasoning(effort="high"), extra_args={"thinking": THINKING}),
        tools=[lookup],
    )
    session = SQLiteSession("1")
    for question in QUESTIONS:
        if STREAM:
            result = Runner.run_streamed(agent, question, session=session)
            async for event in result.stream_events():
                print(event.type)
        else:
            result = await Runner.run(agent, question, session=session)
        print(result.final_output)


asyncio.run(run_agent())
