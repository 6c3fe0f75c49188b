from support.client import LOOKUP, Chat
from support.stateful_agent import Agent
from thinkcheck.mockserver import MockServer
from thinkcheck.pipeline.reports import merge_reports


def get_names(report):
    return [gap.name for gap in report.not_exercised]


def test_report_lists_what_a_single_prompt_did_not_exercise():
    with MockServer(tools=["lookup"]) as mock:
        Agent(mock.url).run_prompts(1)
    report = mock.report()
    assert (report.verdict, get_names(report)) == ("intact", ["delete", "second-prompt", "streaming", "display"])
    assert {"name", "hint"} <= report.to_dict()["not_exercised"][0].keys()
    assert "Not exercised\n  second-prompt: Send a second prompt" in str(report)
    assert "tool delete: Name each tool" in str(report)


def test_workspaces_cover_one_another():
    with MockServer(tools=["lookup", "delete"]) as mock:
        Agent(mock.in_workspace("a").url).run_prompts(1)
        assert get_names(mock.in_workspace("a").report()) == ["delete", "second-prompt", "streaming", "display"]
        agent = Agent(mock.in_workspace("b").url)
        agent.fields["thinking"] = {"type": "adaptive", "display": "summarized"}
        agent.run_prompts(2)
    assert get_names(merge_reports(mock.registry.get_reports())) == ["streaming"]


def test_tool_name_with_a_credential_is_redacted():
    with MockServer() as mock:
        Chat(mock, tools=[LOOKUP | {"name": "sk-ant-api03-abcdefghijklmnop"}]).add_turns(2)
    assert "abcdefghijklmnop" not in str(mock.report().to_dict())
