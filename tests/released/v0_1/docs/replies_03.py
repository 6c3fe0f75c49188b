from agent import Agent
from thinkcheck.mockserver import MockServer

with MockServer(tools=["lookup"]) as mock:
    mock.script({"when": {"turn": 2}, "times": 1, "error": {"status": 529}})
    Agent(base_url=mock.url).run("go")

(recovery,) = mock.report().recoveries
assert str(recovery) == "in request 2 the mock answered 529; request 3 went on with a valid history"
