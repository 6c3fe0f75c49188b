"""The scenarios that require a feature of the request, run against the official SDK and faulty clients."""

import anthropic
import pytest
from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent

from support.api import (
    HELLO,
    WEB_SEARCH,
    get_types,
)
from support.client import (
    BINDING_BETA,
    LOOKUP,
    MODEL,
    Chat,
    assistant_message,
    build_tool_results,
    post_messages,
    user_message,
)
from support.features import (
    CODE,
    COMPACT,
    FALLBACK,
    FIND,
    INLINE,
    ON_DEMAND,
    OWLS,
    PINNING,
    THRESHOLD,
    TOOL_SEARCH,
    TOOLSET,
    build_context_edits,
    get_called_tools,
)
from support.sdk import assert_strictly_valid, create_client
from support.verdicts import get_findings
from thinkcheck.mockserver import MockServer
from thinkcheck.wire.sse import accumulate_events

FROM_CODE = {"allowed_callers": ["code_execution_20260120"]}
PAUSING_EDIT = COMPACT | {"pause_after_compaction": True}
# For each case: its scenario, the options of `lookup`, other request fields, and a block type that it produces.
CASES = {
    "tool-search": ("tool-search", {"defer_loading": True}, {"tools": [TOOL_SEARCH]}, "tool_search_tool_result"),
    "pending": ("pending-server-tool", {}, {"tools": [WEB_SEARCH]}, "web_search_tool_result"),
    "programmatic": ("programmatic-call", FROM_CODE, {"tools": [CODE]}, "code_execution_tool_result"),
    "pause": ("pause-turn", {}, {"tools": [CODE]}, "bash_code_execution_tool_result"),
    "mcp": ("server-tool", {}, {"tools": [TOOLSET], "mcp_servers": [OWLS], "betas": [PINNING]}, "mcp_tool_result"),
    "compaction": ("compaction", {}, {"betas": [THRESHOLD], **build_context_edits(COMPACT)}, "compaction"),
    "compaction-pause": ("compaction", {}, {"betas": [THRESHOLD], **build_context_edits(PAUSING_EDIT)}, "compaction"),
    "fallback": ("fallback", {}, {"betas": [FALLBACK, BINDING_BETA], "fallbacks": "default"}, "fallback"),
    "refusal": ("refusal", {}, {}, "thinking"),
}
parametrize_cases = pytest.mark.parametrize("case", CASES)


def create_server(case):
    return MockServer(scenario=CASES[case][0], tools=["lookup"], mcp_tools={"owls": [FIND]})


def get_request_fields(case, tool=None):
    _, options, fields, _ = CASES[case]
    return {"model": MODEL, "max_tokens": 4096, **fields, "tools": [tool or LOOKUP | options, *fields.get("tools", ())]}


def run_conversation(request_reply, filter_content=lambda content: content):
    """Run two turns, and return the block types received. `request_reply(messages, container)` returns a message."""
    messages, block_types, container = [], set(), {}
    for prompt in ("go", "again"):
        messages.append(user_message(prompt))
        for _ in range(6):
            reply = request_reply(messages, container)
            if reply is None:
                return block_types
            content, block_types = reply["content"], block_types | set(get_types(reply["content"]))
            container = {"container": reply["container"]["id"]} if reply.get("container") else container
            if reply["stop_reason"] == "refusal":
                break
            messages.append(assistant_message(filter_content(content)))
            if reply["stop_reason"] == "tool_use":
                messages.append(build_tool_results(content))
            if reply["stop_reason"] == "end_turn":
                break
        else:
            pytest.fail("The mock did not end the turn.")
    return block_types


@parametrize_cases
@pytest.mark.parametrize("stream", [False, True])
def test_sdk_is_intact(case, stream):
    def request_reply(messages, container):
        api, fields = create_client(mock).beta.messages, get_request_fields(case) | container
        if not stream:
            return api.create(messages=messages, **fields).to_dict()
        with api.stream(messages=messages, **fields) as events:
            return events.get_final_message().to_dict()

    with create_server(case) as mock:
        assert CASES[case][3] in run_conversation(request_reply)
    assert mock.report().verdict == "intact", mock.report()


@pytest.mark.parametrize("case", [case for case in CASES if case != "refusal"])
@pytest.mark.parametrize("stream", [False, True])
def test_sdk_tool_runner_is_intact(case, stream):
    @anthropic.beta_tool(**CASES[case][1])
    def lookup(word: str) -> str:
        """Look a word up."""
        return "found"

    with create_server(case) as mock:
        runner = create_client(mock).beta.messages.tool_runner(
            messages=HELLO, stream=stream, **get_request_fields(case, lookup)
        )
        runner.until_done()
    assert mock.report().verdict == "intact", mock.report()


def test_tool_runner_compacts_on_demand_and_changes_its_tools():
    @anthropic.beta_tool
    def lookup(word: str) -> str:
        """Look a word up."""
        return "found"

    @anthropic.beta_tool
    def plot(word: str) -> str:
        """Plot a word."""
        return "drawn"

    with MockServer(scenario="plain", tools=["lookup", "plot"]) as mock:
        runner = create_client(mock).beta.messages.tool_runner(
            model=MODEL, max_tokens=999, messages=HELLO, tools=[lookup], betas=[ON_DEMAND, INLINE]
        )
        replies = []
        for reply in runner:
            replies.append(reply.to_dict()["content"])
            if len(replies) == 1:
                runner.add_tools(plot)
            elif len(replies) == 2:
                runner.compact_before_next_turn()
    assert get_types(replies[2][0]["tool_changes"]) == ["tool_addition"]
    assert [get_called_tools(content) for content in replies[:4]] == [["lookup"], ["plot"], [], ["lookup"]]
    assert mock.report().verdict == "intact", mock.report()


@parametrize_cases
def test_responses_and_events_validate_strictly(case):
    def request_reply(messages, container):
        events = post_messages(mock, messages, stream=True, **get_request_fields(case) | container).events
        for event in events:
            if event["type"] != "ping":
                assert_strictly_valid(BetaRawMessageStreamEvent, event)
        assert_strictly_valid(BetaMessage, accumulate_events(events))
        return accumulate_events(events)

    with create_server(case) as mock:
        run_conversation(request_reply)


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("refusal", "compaction-pause")])
def test_client_that_drops_unknown_block_types_is_reported(case):
    def request_reply(messages, container):
        reply = post_messages(mock, messages, stream=True, **get_request_fields(case) | container)
        return accumulate_events(reply.events) if reply.status == 200 else None

    with create_server(case) as mock:
        run_conversation(
            request_reply,
            lambda content: [block for block in content if block["type"] in ("thinking", "text", "tool_use")],
        )
    cause = {"compaction": "compaction-dropped", "fallback": "fallback-echo-broken"}.get(case, "block-dropped")
    assert [finding_cause for _, finding_cause in get_findings(mock)] == [cause]


@pytest.mark.parametrize("case", [case for case in CASES if case != "refusal"])
def test_scenario_is_skipped_without_its_feature(case):
    with create_server(case) as mock:
        Chat(mock, tools=[LOOKUP]).add_turns(4)
    assert mock.report().status == "skipped"


def test_programmatic_call_requires_a_named_tool():
    with MockServer(scenario="programmatic-call") as mock:
        assert get_called_tools(Chat(mock, **get_request_fields("programmatic")).add_turn()) == []
    assert "--tool lookup" in mock.report().reason


def test_auxiliary_request_does_not_hide_an_unnamed_programmatic_tool():
    with MockServer(scenario="programmatic-call") as mock:
        Chat(mock, **get_request_fields("programmatic")).add_turns(2)
        post_messages(mock, [user_message("Write a title")])
    assert mock.report().status == "inconclusive"
    assert "--tool lookup" in mock.report().reason
