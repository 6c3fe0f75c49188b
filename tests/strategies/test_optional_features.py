"""A failure on an opt-in feature states how to exclude that feature."""

import json

import pytest
from hypothesis import Phase, given, settings

from support import sdk_parser
from support.cli import run_thinkcheck
from support.client import without_thinking
from support.faulty.proxies import create_proxy
from support.gateways import build_json_response, find_free_port
from thinkcheck.strategies import CheckFailed, check_proxy, check_serializer, check_stream_parser, conversations
from thinkcheck.strategies.optional_features import find_failing_features, find_optional_features, remove_features

EXPLICIT_ONLY = {"settings": settings(phases=[Phase.explicit])}


def create_rejecting_serializer(prefix):
    def round_trip(messages):
        assert f'"{prefix}' not in json.dumps(messages)
        return messages

    return round_trip


def catch_failure(check, *arguments, **options):
    with pytest.raises(CheckFailed) as raised:
        check(*arguments, **options)
    return raised.value


@pytest.mark.parametrize(
    ("prefix", "feature"),
    [
        ("compaction", "compaction"),
        ("fallback", "fallback"),
        ("mcp_", "mcp"),
        ("server_tool_use", "server_tools"),
        ("citations", "citations"),
        ("running", "async_tools"),
        ("code_execution_20250825", "programmatic_calls"),
        ("clear_at", "clear_at"),
        ("output_config", "turn_effort"),
        ("tool_addition", "tool_changes"),
        ("system", "system_messages"),
    ],
)
def test_suggested_exclusion_makes_serializer_pass(prefix, feature):
    assert f'`without=["{feature}"]`' in str(
        catch_failure(check_serializer, create_rejecting_serializer(prefix), **EXPLICIT_ONLY)
    )
    assert check_serializer(
        create_rejecting_serializer(prefix), without=[feature], seed=0, max_examples=10
    ).blocks_checked


def test_failure_does_not_name_feature_without_which_case_still_fails():
    def reject_long_replies(messages):
        assert all(len(message["content"]) < 3 for message in messages if message["role"] == "assistant")
        return messages

    def reject_second_reply(messages):
        assert len(messages) < 5
        return messages

    options = {"only": ["thinking_text", "system_messages", "compaction"], **EXPLICIT_ONLY}
    assert catch_failure(check_serializer, reject_long_replies, **options).optional_features == ["compaction"]
    failure = catch_failure(check_serializer, reject_second_reply, **options)
    assert "system" in [message["role"] for message in failure.case.messages]
    assert failure.optional_features == []


def test_failing_features_are_minimal():
    assert find_failing_features(["a", "b", "c"], lambda names: "b" in names) == ["b"]
    assert find_failing_features(["a", "b", "c"], lambda names: {"a", "c"} <= set(names)) == ["a", "c"]


@settings(max_examples=40)
@given(conversations())
def test_removal_of_each_optional_feature_leaves_valid_conversation_without_it(conversation):
    names = find_optional_features(conversation)
    assert find_optional_features(remove_features(conversation, names)) == []
    for name in names:
        assert name not in find_optional_features(remove_features(conversation, [name]))


def test_check_stream_parser_suggests_excluding_compaction():
    def drop_compaction(chunks):
        return [block for block in sdk_parser.parse(chunks) if block.type != "compaction"]

    assert '`without=["compaction"]`' in str(catch_failure(check_stream_parser, drop_compaction, **EXPLICIT_ONLY))


@pytest.mark.parametrize(
    "round_trip",
    [create_rejecting_serializer("redacted_thinking"), lambda messages: list(map(without_thinking, messages))],
)
def test_failure_does_not_suggest_excluding_mandatory_feature(round_trip):
    assert "without=" not in str(catch_failure(check_serializer, round_trip, seed=0))


def test_failure_suggests_no_exclusion_for_custom_cases():
    round_trip = create_rejecting_serializer("compaction")
    failure = catch_failure(check_serializer, round_trip, conversations(only=["thinking_text", "compaction"]), seed=0)
    assert "without=" not in str(failure) + str(catch_failure(check_serializer, round_trip, case=failure.case))


@create_proxy
def reject_threads(forward, headers, data):
    return build_json_response(422, {}) if "thread" in json.loads(data) else forward(headers, data)


def test_proxy_exclusion_hint_uses_python_or_command_syntax(tmp_path):
    assert '`without=["threads"]`' in str(catch_failure(check_proxy, reject_threads, **EXPLICIT_ONLY))
    port = find_free_port()
    with reject_threads(f"http://127.0.0.1:{port}") as url:
        result = run_thinkcheck("proxy", url, "--port", port, "--max-examples", 1, "--seed", 0, cwd=tmp_path)
    assert "`--without threads`" in result.stdout
