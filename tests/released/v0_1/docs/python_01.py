from agent import Agent
from thinkcheck.mockserver import MockServer

with MockServer(scenario="interleaved", tools=["lookup"]) as mock:
    Agent(base_url=mock.url).run("go")

mock.assert_intact()
assert mock.report().blocks_checked == 3
