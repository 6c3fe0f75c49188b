"""LangChain's agent, with a checkpointer for its memory."""

import os
import sys

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langgraph.checkpoint.memory import InMemorySaver

STREAM = "--stream" in sys.argv
QUESTIONS = [f"What is term {index}?" for index in range(int(os.environ.get("THINKCHECK_PROMPT_COUNT", 2)))]
THINKING = {"type": "adaptive", "display": "summarized" if "--summarized" in sys.argv else "omitted"}


def lookup(word: str, limit: int = 3) -> str:
    """Look a word up in the glossary."""
    return f"No entry for {word}."


agent = create_agent(
    ChatAnthropic(model="claude-opus-5-5", max_tokens=4096, thinking=THINKING),
    tools=[lookup, {"type": "web_search_20250305", "name": "web_search"}],
    system_prompt="You explain words.",
    checkpointer=InMemorySaver(),
)
config = {"configurable": {"thread_id": "1"}}
for question in QUESTIONS:
    turn = {"messages": [{"role": "user", "content": question}]}
    if STREAM:
        for token, _ in agent.stream(turn, config, stream_mode="messages"):
            print(token.text, end="")
    else:
        print(agent.invoke(turn, config)["messages"][-1].text)
