import pytest
from agent import Agent


@pytest.mark.thinkcheck(tools=["lookup"])
def test_agent(messages_api, thinkcheck_scenario):  # runs once per scenario
    agent = Agent(base_url=messages_api.url)
    for prompt in ("go", "again", "and again"):
        agent.run(prompt)
