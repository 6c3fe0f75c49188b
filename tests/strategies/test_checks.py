"""How the `check_*` functions call the code under test, and what they return or raise."""

import asyncio
import contextvars
import itertools
import json
import os
import threading
from types import SimpleNamespace

import pytest
from hypothesis import Phase, settings
from hypothesis.database import InMemoryExampleDatabase

from support import sdk_parser
from support.client import LOOKUP, Chat, user_message, without_thinking
from support.faulty import agents, parsers, serializers
from thinkcheck.strategies import (
    CheckFailed,
    Conversation,
    Inconclusive,
    check_agent,
    check_serializer,
    check_stream_parser,
    conversations,
)

FEW_EXAMPLES = {"settings": settings(max_examples=10, phases=[Phase.generate])}


def catch_failure(check, code, **options):
    with pytest.raises(CheckFailed) as raised:
        check(code, seed=0, **options)
    return raised.value


def list_findings(check, code, **options):
    return [(finding.kind, finding.cause) for finding in catch_failure(check, code, **options).findings]


async def store_async(messages):
    await asyncio.sleep(0)
    return messages


async def parse_async(chunks):
    return parsers.correct([chunk async for chunk in chunks])


async def run_agent_async(url):
    await asyncio.to_thread(agents.correct, url)


@pytest.mark.parametrize(
    ("check", "code", "options"),
    [
        (check_serializer, store_async, {}),
        (check_stream_parser, parse_async, {}),
        (check_agent, run_agent_async, {"tools": "lookup"}),
    ],
)
def test_check_runs_async_code_with_or_without_running_loop(check, code, options):
    async def run_check():
        return await check(code, **options, **FEW_EXAMPLES)

    assert check(code, **options, **FEW_EXAMPLES).examples == asyncio.run(run_check()).examples == 10


def test_check_fails_without_being_awaited():
    async def drop_thinking(messages):
        return list(map(without_thinking, messages))

    async def run_check():
        check_serializer(drop_thinking)

    with pytest.raises(CheckFailed, match="thinking-dropped"):
        asyncio.run(run_check())


def test_check_runs_all_coroutines_on_one_loop_in_caller_context():
    variable, environments = contextvars.ContextVar("variable"), set()

    async def round_trip(messages):
        environments.add((asyncio.get_running_loop(), variable.get()))
        return messages

    variable.set("caller")
    check_serializer(round_trip, **FEW_EXAMPLES)
    ((loop, value),) = environments
    assert (value, loop.is_closed()) == ("caller", True)


def test_check_calls_sync_code_in_calling_thread():
    threads = set()
    check_serializer(lambda messages: threads.add(threading.current_thread()) or messages, **FEW_EXAMPLES)
    assert threads == {threading.current_thread()}


def test_check_propagates_pytest_failure_from_async_code():
    async def round_trip(messages):
        pytest.fail("The store is empty.")

    with pytest.raises(pytest.fail.Exception, match="The store is empty"):
        check_serializer(round_trip, seed=0)


def test_example_database_separates_functions():
    database = InMemoryExampleDatabase()
    with pytest.raises(CheckFailed):
        check_serializer(serializers.omit_signature, settings=settings(derandomize=False, database=database))
    reuse_only = settings(derandomize=False, database=database, phases=[Phase.reuse])
    with pytest.raises(Inconclusive, match="No example"):
        check_serializer(serializers.correct, settings=reuse_only)
    with pytest.raises(CheckFailed):
        check_serializer(serializers.omit_signature, settings=reuse_only)


def test_check_agent_generates_distinct_batches_when_derandomized():
    options = {"tools": [], "max_examples": 60, "settings": settings(derandomize=True, phases=[Phase.generate])}
    assert check_agent(lambda url: Chat(SimpleNamespace(url=url)).add_turns(2), **options).examples == 60


def test_check_reports_exception_with_minimal_case():
    def require_text(messages):
        return [block["text"] for message in messages[1::2] for block in message["content"]]

    failure = catch_failure(check_serializer, require_text)
    assert (failure.findings, type(failure.error), failure.__cause__) == ([], KeyError, failure.error)
    assert "The code under test raised KeyError: 'text'" in str(failure)
    assert len(failure.case.messages) == 3


@pytest.mark.parametrize(
    ("code", "expected_message"),
    [
        (lambda messages: None, "expected a list of messages as the return value, got NoneType"),
        (json.dumps, "got str"),
        (lambda messages: [object()], "contains a value of type object, which is not JSON serializable"),
    ],
)
def test_check_serializer_reports_invalid_return_type(code, expected_message):
    assert expected_message in str(catch_failure(check_serializer, code))


@pytest.mark.parametrize(
    "code",
    [
        lambda messages: messages[:1],
        lambda messages: [{"role": "user", "content": "Edited"}, *map(without_thinking, messages[1:])],
    ],
    ids=["cut", "edited-and-stripped"],
)
def test_check_serializer_rejects_history_edits_permitted_for_agents(code):
    assert list_findings(check_serializer, code) == [("lost", "thinking-dropped")]


def test_check_serializer_detects_in_place_modification():
    def modify_in_place(messages):
        messages[1]["content"] = without_thinking(messages[1])["content"]
        return messages

    assert list_findings(check_serializer, modify_in_place, only=["thinking_text"]) == [("lost", "thinking-dropped")]


def test_check_serializer_passes_with_allowed_cause_or_excluded_feature():
    code = serializers.drop_redacted_thinking
    assert check_serializer(code, without=["redacted_thinking"], **FEW_EXAMPLES).blocks_checked
    assert check_serializer(code, conversations(only=["thinking_text"]), **FEW_EXAMPLES).blocks_checked
    assert check_serializer(serializers.trim_thinking_text, allow=["thinking-text-edited"]).examples > 100


def test_check_serializer_reports_dropped_blank_separator_as_note():
    @serializers.map_replies
    def drop_blank_text(content):
        return [block for block in content if not block.get("text", "x").isspace()]

    # In a conversation with a cache marker, the change is also a cache miss.
    notes = check_serializer(drop_blank_text, without=["cache_control"], seed=0).notes
    assert [note.cause for note in notes] == ["blank-separator-changed"]


def test_check_reports_flaky_failure():
    calls = itertools.count()
    failure = catch_failure(check_serializer, lambda messages: messages[: 1 if next(calls) == 3 else None])
    assert "did not fail every time" in str(failure)


def test_check_stream_parser_fails_if_parser_always_raises():
    assert isinstance(catch_failure(check_stream_parser, lambda chunks: 1 / 0).error, ZeroDivisionError)


def test_check_stream_parser_generates_only_selected_interruptions():
    assert check_stream_parser(parsers.keep_incomplete_blocks, interruptions=(), **FEW_EXAMPLES).blocks_checked
    assert list_findings(check_stream_parser, parsers.correct, interruptions=["eof"]) == [
        ("rejected", "signature-missing")
    ]


def test_paused_stream_requires_parser_to_discard_incomplete_thinking():
    options = {"interruptions": ["pause"], "max_examples": 10}
    assert list_findings(check_stream_parser, parsers.correct, **options) == [("rejected", "signature-missing")]
    assert check_stream_parser(sdk_parser.parse, seed=0, **options).blocks_checked


def test_check_agent_generates_wait_calls_and_pauses_for_clients_that_enable_them():
    def run_agent(url):
        fields = {"tools": [LOOKUP, {"type": "wait_20261101", "name": "wait"}], "resumption": {"type": "enabled"}}
        chat = Chat(SimpleNamespace(url=url), betas=["resumption-2026-10-08"], **fields)
        chat.messages.append(user_message("Question 1"))
        reply = chat.send().json
        endings.add("pause" if reply["stop_details"].get("resumption") else reply["content"][-1].get("name"))
        if reply["stop_reason"] != "max_tokens":
            chat.add_turns(2)

    endings = set()
    check_agent(
        run_agent, tools=["lookup"], faults=False, seed=0, settings=settings(max_examples=30, phases=[Phase.generate])
    )
    assert endings >= {"wait", "pause"}


def test_check_uses_settings_and_example_database():
    received = []

    def record_and_round(messages):
        received.append(messages)
        return serializers.round_large_integers(messages)

    assert check_serializer(store_async, settings=settings(max_examples=7, phases=[Phase.generate])).examples == 7
    database_settings = settings(derandomize=False, database=InMemoryExampleDatabase(), max_examples=2000)
    with pytest.raises(CheckFailed) as first:
        check_serializer(record_and_round, large_integers=True, settings=database_settings)
    received.clear()
    with pytest.raises(CheckFailed):
        check_serializer(record_and_round, large_integers=True, settings=database_settings)
    assert received[0] == first.value.case.messages


def test_check_agent_runs_saved_failure_after_probe():
    def drop_redacted(request, turn):
        request["messages"] = serializers.drop_redacted_thinking(request["messages"])

    def run_agent(url):
        agents.run_conversation(url, drop_redacted)

    database_settings = settings(derandomize=False, database=InMemoryExampleDatabase())
    with pytest.raises(CheckFailed, match="redacted-thinking-dropped"):
        check_agent(run_agent, tools="lookup", settings=database_settings)
    with pytest.raises(CheckFailed, match="redacted-thinking-dropped"):
        check_agent(run_agent, tools="lookup", settings=database_settings, max_examples=1)


@pytest.mark.parametrize(
    ("code", "options", "reason"),
    [
        (lambda url: None, {}, "saw no request"),
        (
            lambda url: agents.run_conversation(
                url, lambda request, _: request.update(messages=request["messages"][-1:])
            ),
            {"tools": []},
            "No thinking",
        ),
        (agents.correct, {}, "--tool lookup"),
    ],
    ids=["no-request", "no-history", "no-tool-named"],
)
def test_check_agent_is_inconclusive_without_coverage(code, options, reason):
    with pytest.raises(Inconclusive, match=reason):
        check_agent(code, **options, **FEW_EXAMPLES)


def test_check_agent_sets_mock_url_and_dummy_key(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-real")
    received = set()

    def run_agent(url):
        received.add((os.environ["ANTHROPIC_API_KEY"], os.environ["ANTHROPIC_BASE_URL"] == url))
        agents.correct(url)

    check_agent(run_agent, tools=[], max_examples=2)
    assert received == {("thinkcheck-dummy-key", True)}
    assert os.environ["ANTHROPIC_API_KEY"] == "sk-ant-real"


def test_check_serializer_prints_short_case_for_truncated_long_text():
    def truncate_text(block):
        return block | {"text": block["text"][:65_535]} if "text" in block else block

    def round_trip(messages):
        return json.loads(json.dumps(messages), object_hook=truncate_text)

    failure = catch_failure(check_serializer, round_trip, max_examples=1)
    assert failure.findings[0].cause == "text-edited"
    assert len(str(failure)) < 2000
    assert eval(repr(failure.case), {"Conversation": Conversation}) == failure.case


def test_check_agent_is_inconclusive_after_suspected_loss():
    run_numbers = itertools.count()

    def run_agent(url):
        agents.correct(url)
        if next(run_numbers) == 2:
            chat = Chat(SimpleNamespace(url=f"{url}/w/other"), system="Monday").add_turns(1)
            chat.send(list(map(without_thinking, chat.messages)), system="Tuesday")

    with pytest.raises(Inconclusive, match="/w/other"):
        check_agent(run_agent, tools=["lookup"], seed=0, **FEW_EXAMPLES)
