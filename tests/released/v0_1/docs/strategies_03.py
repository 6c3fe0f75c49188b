from hypothesis import given

from thinkcheck.strategies import conversations


@given(conversations(without=["mcp", "server_tools"]))
def test_another_limit_breaks_nothing(conversation):
    request = conversation.request
    request["max_tokens"] = 100
    assert conversation.judge(request).report.verdict == "intact"
