import json

from agent import Agent

from thinkcheck.strategies import check_agent, check_serializer


def test_store():
    check_serializer(lambda messages: json.loads(json.dumps(messages)))


def test_agent():
    check_agent(lambda url: Agent(base_url=url).run("go"), tools=["lookup"], max_examples=5)
