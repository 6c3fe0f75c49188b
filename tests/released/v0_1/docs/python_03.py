import anthropic
import pytest
from agent import Agent


@pytest.mark.thinkcheck(tools=["lookup"])
@pytest.mark.parametrize("thinkcheck_scenario", ["long-conversation"])
def test_long(messages_api, thinkcheck_scenario):
    Agent().run("go")


@pytest.mark.thinkcheck(scenario="interleaved", tools=["lookup"], allow=["blocks-regrouped"])
def test_the_error_reaches_the_caller(messages_api):
    with pytest.raises(anthropic.BadRequestError):
        Agent(tidy=True).run("go")
