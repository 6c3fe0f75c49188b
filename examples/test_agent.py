import pytest
from agent import Agent


@pytest.mark.thinkcheck(tools=["lookup"])
def test_agent(messages_api, thinkcheck_scenario):
    agent = Agent(base_url=messages_api.url)
    for number in range(messages_api.prompt_count):
        agent.run(f"Question {number}")
