"""The official Python SDK is intact in every scenario, and accepts everything that the mock sends."""

import asyncio
import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent

from support.api import WEB_SEARCH
from support.client import BINDING_BETA, LOOKUP, MODEL, Chat, build_tool_results, user_message
from support.sdk import assert_strictly_valid, create_client
from support.verdicts import get_note_causes
from thinkcheck.mockserver import SCENARIOS, MockServer

SERVER_TOOLS = [
    WEB_SEARCH,
    {"type": "web_fetch_20250910", "name": "web_fetch"},
    {"type": "code_execution_20250522", "name": "code_execution"},
    {"type": "code_execution_20260120", "name": "code_execution"},
    {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"},
]
STREAM_ONLY_SCENARIOS = ("split-utf8", "split-sse-line", "signature-only")
# These require additional request fields or client behavior, and are tested separately.
FEATURE_SCENARIOS = (
    "tool-search",
    "programmatic-call",
    "pause-turn",
    "compaction",
    "fallback",
    "async-tool",
    "resumption",
    "refusal",
)
GENERAL_SCENARIOS = [
    name for name, scenario in SCENARIOS.items() if name not in FEATURE_SCENARIOS and not scenario.is_conditional
]


@anthropic.beta_tool
def lookup(word: str) -> str:
    """Look a word up."""
    return "found"


def build_request_fields(scenario):
    display = "summarized" if scenario in ("thinking-text", "non-ascii", "split-utf8") else "omitted"
    return {"model": MODEL, "max_tokens": 4096, "thinking": {"type": "adaptive", "display": display}}


def run_conversation(send_messages, serialize_reply):
    """Send two prompts and answer every tool call. `serialize_reply` converts each reply to history content."""
    messages = []
    for prompt in ("go", "again"):
        next_message = user_message(prompt)
        while next_message["content"]:
            messages.append(next_message)
            reply = send_messages(messages)
            messages.append({"role": "assistant", "content": serialize_reply(reply)})
            next_message = build_tool_results(reply.to_dict()["content"])


def run_with_create(mock, fields, serialize_reply=lambda reply: reply.content):
    client = create_client(mock)
    run_conversation(
        lambda messages: client.messages.create(messages=messages, tools=[LOOKUP, WEB_SEARCH], **fields),
        serialize_reply,
    )


def run_with_model_dump(mock, fields):
    run_with_create(mock, fields, lambda reply: json.loads(json.dumps(reply.model_dump()["content"])))


def run_with_stream(mock, fields):
    def send_messages(messages):
        with create_client(mock).messages.stream(messages=messages, tools=[LOOKUP, WEB_SEARCH], **fields) as events:
            return events.get_final_message()

    run_conversation(send_messages, lambda reply: reply.content)


def run_with_async_stream(mock, fields):
    client = anthropic.AsyncAnthropic(api_key="dummy", base_url=mock.url)

    async def send_messages(messages):
        async with client.messages.stream(messages=messages, tools=[LOOKUP, WEB_SEARCH], **fields) as events:
            return await events.get_final_message()

    with asyncio.Runner() as runner:
        run_conversation(lambda messages: runner.run(send_messages(messages)), lambda reply: reply.content)
        runner.run(client.close())


def run_tool_runner(mock, fields):
    create_client(mock).beta.messages.tool_runner(
        messages=[user_message("go")], tools=[lookup, WEB_SEARCH], **fields
    ).until_done()


def run_streaming_tool_runner(mock, fields):
    run_tool_runner(mock, fields | {"stream": True})


def run_tool_runner_without_thread(mock, fields):
    run_tool_runner(mock, fields | {"thread": False})


@pytest.mark.parametrize("scenario", GENERAL_SCENARIOS)
@pytest.mark.parametrize(
    "run_agent",
    [
        run_with_create,
        run_with_model_dump,
        run_with_stream,
        run_with_async_stream,
        run_tool_runner,
        run_streaming_tool_runner,
        run_tool_runner_without_thread,
    ],
)
def test_sdk_is_intact_in_every_applicable_scenario(run_agent, scenario):
    with MockServer(scenario=scenario, tools=["lookup"]) as mock:
        run_agent(mock, build_request_fields(scenario))
    is_applicable = "stream" in run_agent.__name__ or scenario not in STREAM_ONLY_SCENARIOS
    assert mock.report().status == ("intact" if is_applicable else "skipped"), mock.report()
    assert set(get_note_causes(mock)) == (
        {"injected-error"} if run_agent in (run_tool_runner, run_streaming_tool_runner) else set()
    )


def test_blocks_stored_in_thread_do_not_count_as_checked(mock):
    run_tool_runner(mock, build_request_fields("plain"))
    report = mock.report()
    assert (report.verdict, report.requests, report.blocks_checked) == ("inconclusive", 2, 0)
    assert "thread" in report.reason


def test_sdk_retries_scripted_529(mock):
    mock.script({"error": {"status": 529}})
    client = create_client(mock).with_options(max_retries=1)
    assert (
        client.messages.create(messages=[user_message("Hi")], **build_request_fields("plain")).stop_reason == "end_turn"
    )


@pytest.mark.parametrize(
    ("message_type", "event_type", "betas"),
    [
        (Message, RawMessageStreamEvent, []),
        (BetaMessage, BetaRawMessageStreamEvent, [BINDING_BETA, "thinking-token-count-2026-05-13"]),
    ],
    ids=["stable", "beta"],
)
@pytest.mark.parametrize(
    ("scenario", "server_tool"),
    [(name, WEB_SEARCH) for name in GENERAL_SCENARIOS] + [("server-tool", tool) for tool in SERVER_TOOLS[1:]],
)
def test_responses_and_events_match_sdk_types(message_type, event_type, betas, scenario, server_tool):
    with MockServer(scenario=scenario, tools=["lookup"]) as mock:
        chat = Chat(mock, tools=[LOOKUP, server_tool], betas=betas, **build_request_fields(scenario))
        chat.messages = [user_message("go")]
        for _ in range(3):
            assert_strictly_valid(message_type, chat.send().json)
            for event in chat.send(stream=True).events:
                if event["type"] != "ping":
                    assert_strictly_valid(event_type, event)
            chat.add_turn()
    assert mock.report().findings == []
