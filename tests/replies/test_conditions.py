"""Each condition exposes the defects of its class, and passes the corrected program."""

import contextlib
import json
import time
from datetime import date

import anthropic
import jsonschema
import pytest

from support import stateful_agent as agents
from thinkcheck.mockserver import DEFAULT_SCENARIOS, SCENARIOS, MockServer
from thinkcheck.replies.scenarios import THREE_TURN_LONG_CONVERSATION, dump_scenario, load_scenario

DEFECTS = [
    ("clock", agents.DateInSystem, "system-changed"),
    ("clock", agents.WeekdayInSystem, "system-changed"),
    ("clock", agents.DateInTool, "tools-changed"),
    ("clock", agents.AgeInToolResult, "tool-result-rewritten"),
    ("clock", agents.TimeInSystem, "repeated-edit"),
    ("clock", agents.TimeAtEachPrompt, "repeated-edit"),
    ("context-pressure", agents.UsageSummary, "history-summarized"),
    ("context-pressure", agents.LengthSummary, "history-summarized"),
    ("context-pressure", agents.CountedCut, "history-truncated"),
    ("context-pressure", agents.MidLoopCut, "history-truncated"),
    ("context-overflow", agents.OverflowCut, "history-truncated"),
    ("long-tool-loop", agents.StepLimitInSystem, "system-changed"),
    ("long-conversation", agents.SlidingWindow, "history-truncated"),
    ("model-outage", agents.FallbackTools, "tools-changed"),
    ("tool-error", agents.RepairedToolInput, "tool-input-rewritten"),
    ("control-characters", agents.NulRemoved, "tool-input-rewritten"),
]


def run_agent(scenario, agent_type, *, is_fixed=False, reads_prompt_count=False, **options):
    if scenario == "long-conversation":
        scenario = THREE_TURN_LONG_CONVERSATION
    with MockServer(**{"scenario": scenario, "tools": ["lookup"]} | options) as mock:
        agent = agent_type(mock.url, is_fixed)
        with contextlib.suppress(agents.ApiError, ConnectionError):
            agent.run_prompts(mock.prompt_count if reads_prompt_count else 3)
    return mock.report(), agent


@pytest.mark.parametrize("reads_prompt_count", [False, True])
@pytest.mark.parametrize(("scenario", "agent_type", "cause"), DEFECTS)
def test_condition_finds_the_defect_and_passes_its_fix(scenario, agent_type, cause, reads_prompt_count):
    report, _ = run_agent(scenario, agent_type, reads_prompt_count=reads_prompt_count)
    assert cause in [finding.cause for finding in report.findings], report
    report, _ = run_agent(scenario, agent_type, is_fixed=True, reads_prompt_count=reads_prompt_count)
    assert report.status == "intact", report


@pytest.mark.parametrize("agent_type", [defect[1] for defect in DEFECTS if defect[2] != "repeated-edit"])
def test_defect_needs_its_condition(agent_type):
    assert run_agent("plain", agent_type)[0].status == "intact"


@pytest.mark.parametrize(
    ("scenario", "agent_type"),
    [
        ("clock", agents.DateInSystem),
        ("context-pressure", agents.LengthSummary),
        ("context-overflow", agents.OverflowCut),
        ("long-conversation", agents.SlidingWindow),
        ("model-outage", agents.FallbackTools),
    ],
)
def test_condition_needs_no_tool(scenario, agent_type):
    options = {"tools": [], "reads_prompt_count": True}
    assert run_agent(scenario, agent_type, **options)[0].status == "broken"
    assert run_agent(scenario, agent_type, is_fixed=True, **options)[0].status == "intact"


def test_overflow_returns_if_the_client_had_nothing_to_cut():
    assert run_agent("context-overflow", agents.LateOverflowCut)[0].status == "skipped"
    assert run_agent("context-overflow", agents.LateOverflowCut, reads_prompt_count=True)[0].status == "broken"


def test_padding_never_overflows_the_window_and_a_title_is_no_cut():
    report, _ = run_agent("context-pressure", agents.LargeResults)
    assert (report.status, report.extent) == ("intact", "the client cut nothing in 17 messages")
    with MockServer(scenario="context-pressure") as mock:
        agents.LargeResults(mock.url).run_prompts(2)
    assert mock.report().skipped


def test_pressure_returns_after_a_cut_that_kept_nothing():
    assert run_agent("context-pressure", agents.LengthCut, reads_prompt_count=True)[0].status == "broken"
    assert run_agent("context-pressure", agents.LengthCut, is_fixed=True, reads_prompt_count=True)[0].status == "intact"


@pytest.mark.parametrize("scenario", [name for name in DEFAULT_SCENARIOS if SCENARIOS[name].is_conditional])
@pytest.mark.parametrize("tools", [["lookup"], []])
def test_correct_agent_that_handles_no_error_never_fails(scenario, tools):
    report, agent = run_agent(scenario, agents.Agent, tools=tools)
    assert report.status in ("intact", "skipped"), report
    assert (scenario in [gap.name for gap in report.not_exercised]) == report.skipped
    assert '"delete"' not in json.dumps(agent.turns)


@pytest.mark.parametrize("uses_cache", [False, True])
def test_pressure_is_in_every_usage_field_and_in_token_counts(uses_cache):
    with MockServer(scenario="context-pressure") as mock:
        client = anthropic.Anthropic(base_url=mock.url, api_key="dummy")
        fields = {"model": "claude-opus-5-5", "messages": [agents.create_prompt("One")]}
        fields |= {"system": "Be brief. " * 3000, "cache_control": {"type": "ephemeral"}} if uses_cache else {}
        first = client.messages.create(**fields, max_tokens=4096)
        fields["messages"] += [first.to_param(), agents.create_prompt("Two")]
        with client.messages.stream(**fields, max_tokens=4096) as stream:
            events = list(stream)
        token_count = client.messages.count_tokens(**fields).input_tokens
    usages = [events[0].message.usage, *(event.usage for event in events if event.type == "message_delta")]
    totals = [
        usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens for usage in usages
    ]
    assert first.usage.input_tokens < 10_000
    assert all(950_000 < count <= 1_000_000 for count in (*totals, token_count))
    assert max(len(event.text) for event in events if event.type == "text") <= 16_000


@pytest.mark.parametrize(
    ("tool", "is_invalid"),
    [
        ({"input_schema": agents.SCHEMA}, True),
        ({"input_schema": agents.SCHEMA | {"required": []}}, True),
        ({"input_schema": agents.SCHEMA | {"additionalProperties": False}, "strict": True}, False),
        ({"input_schema": {"type": "object"}}, False),
    ],
)
def test_tool_error_violates_a_schema_only_where_the_api_could(tool, is_invalid):
    with MockServer(scenario="tool-error", tools=["lookup"]) as mock:
        agent = agents.Agent(mock.url)
        agent.tools[0] |= tool
        agent.run_prompts(1)
    validator = jsonschema.Draft202012Validator(tool["input_schema"])
    assert validator.is_valid(agent.messages[1]["content"][-1]["input"]) != is_invalid
    assert mock.report().status == ("intact" if is_invalid else "skipped")


def test_long_tool_loop_stops_at_max_tool_calls():
    report, agent = run_agent("long-tool-loop", agents.Agent, max_tool_calls=7)
    assert [len(turn) for turn in agent.turns] == [16, 2, 2]
    assert (report.status, report.notes) == ("intact", [])


def test_outage_ends_for_a_client_that_never_gives_up():
    with MockServer(scenario="model-outage") as mock:
        client = anthropic.Anthropic(base_url=mock.url, api_key="dummy", max_retries=1000)
        fields = {"model": "claude-opus-5-5", "max_tokens": 4096, "messages": [agents.create_prompt("One")]}
        fields["messages"] += [client.messages.create(**fields).to_param(), agents.create_prompt("Two")]
        assert client.messages.create(**fields).stop_reason == "end_turn"
    assert len(mock.journal()) == 52
    assert mock.report().skipped


def test_clock_moves_only_the_wall_clock_and_only_while_the_mock_runs():
    start_date, start_monotonic = date.today(), time.monotonic()
    with MockServer(scenario="clock") as mock:
        agents.Agent(mock.url).run_prompts(1)
        assert (date.today() - start_date).days >= 1
        assert time.monotonic() - start_monotonic < 86_400
        mock.reset()
        assert (date.today() - start_date).days in (0, 1)
        agents.Agent(mock.url).run_prompts(3)
    assert (date.today() - start_date).days in (0, 1)


@pytest.mark.parametrize("text_format", ["%Y-%m-%d", "%m/%d/%Y", "%B %d, %Y", "%d %b %Y"])
def test_report_points_at_the_date_if_the_clock_cannot_move(text_format):
    with MockServer(scenario="clock") as mock:
        mock.clock.includes_own_process = False
        agent = agents.Agent(mock.url)
        agent.fields["system"] = f"Today is {date.today():{text_format}}"
        agent.run_prompts()
    report = mock.report()
    assert report.skipped
    assert "could not be moved" in report.reason
    assert f'"{date.today():{text_format}}", is in system' in report.not_exercised[-1].hint


def test_scenario_file_keeps_its_condition(tmp_path):
    (tmp_path / "scenario.json").write_bytes(dump_scenario(SCENARIOS["context-overflow"]))
    assert load_scenario(tmp_path / "scenario.json") == SCENARIOS["context-overflow"]
