"""The coverage of the strategies, their options, and the validity of their examples."""

import copy
import itertools
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
from hypothesis import Phase, given, settings

from support.client import (
    LOOKUP,
    MODEL,
    THINK,
    assistant_message,
    send_request,
    text_block,
    thinking_block,
    tool_call,
    user_message,
)
from support.faulty import parsers
from thinkcheck.mockserver import MockServer
from thinkcheck.strategies import (
    FAULTS,
    FEATURES,
    HARMLESS,
    Conversation,
    Mutation,
    Stream,
    check_serializer,
    conversations,
    mutations,
    replies,
    streams,
)
from thinkcheck.strategies.generators.examples import get_explicit_conversations
from thinkcheck.strategies.mutation import equivalent, history, thinking
from thinkcheck.strategies.mutation.request import MutationOperator
from thinkcheck.wire.schema import BLOCK_TYPES

THINKING = thinking_block("A thought")
MESSAGES = [user_message("Question"), assistant_message([THINKING, text_block("Answer")]), user_message("More")]


def draw_examples(strategy, count):
    examples = []

    @settings(max_examples=count, phases=[Phase.generate])
    @given(strategy)
    def collect_example(value):
        examples.append(value)

    collect_example()
    return examples


def collect_block_types(examples):
    contents = [message["content"] for conversation in examples for message in conversation.messages]
    return {block["type"] for content in contents if isinstance(content, list) for block in content}


@pytest.fixture(scope="module")
def sampled_conversations():
    return draw_examples(conversations(large_integers=True), 200) + draw_examples(conversations(min_turns=4), 100)


@pytest.fixture(scope="module")
def server():
    with MockServer(seed=7) as mock:
        yield mock


def send_case(server, case):
    return send_request(server.url + "/v1/messages", "POST", json.dumps(case.request).encode(), case.headers)


def test_server_accepts_conversation_and_checks_all_thinking(sampled_conversations, server):
    for conversation in sampled_conversations:
        server.reset()
        assert send_case(server, conversation).status == 200
        report = server.report()
        assert (report.verdict, report.blocks_checked) == ("intact", len(conversation.thinking))


def test_conversations_cover_every_block_type(sampled_conversations):
    # There are too many server tools for a general sample to contain each one.
    server_examples = draw_examples(conversations(only=["thinking_text", "server_tools"]), 60)
    assert collect_block_types(sampled_conversations + server_examples) == set(BLOCK_TYPES)


@pytest.mark.parametrize(
    "fragment",
    ["🦉", "e\\u0301", "\\u0000", '"__proto__"', '"signature": ', '"input": {}', "null", str(2**53 + 1), '"citations"'],
)
def test_conversations_cover_edge_case_text_and_json(sampled_conversations, fragment):
    expected_text = json.dumps(fragment)[1:-1] if fragment == "🦉" else fragment
    assert any(expected_text in json.dumps(conversation.messages) for conversation in sampled_conversations)


def test_conversation_repr_evaluates_to_same_request(sampled_conversations):
    for conversation in sampled_conversations[:60]:
        source = repr(conversation)
        assert source.replace("\n", "").isprintable()
        assert eval(source).request == conversation.request


def test_only_restricts_conversation_features():
    examples = draw_examples(conversations(only=["thinking_text", "tool_use"]), 60)
    assert collect_block_types(examples) == {"text", "thinking", "tool_use", "tool_result"}
    for conversation in examples:
        assert conversation.betas == ()
        assert json.dumps(conversation.request, ensure_ascii=False).isascii()
        for message in conversation.messages[1::2]:
            types = [block["type"] for block in message["content"]]
            assert types == [name for name in ("thinking", "text", "tool_use") if name in types]


def test_large_integers_are_opt_in():
    def has_large_integer(**options):
        received = []
        check_serializer(lambda messages: received.append(messages) or messages, max_examples=1, **options)
        return str(2**53 + 1) in json.dumps(received)

    assert not has_large_integer()
    assert has_large_integer(large_integers=True)
    assert has_large_integer(only=["thinking_text", "tool_use", "large_integers"])


@pytest.mark.parametrize(
    "fragment",
    ["clear_thinking_20251015", "clear_tool_uses_20250919", '"container"', '"allowed_callers"', '"ttl": "1h"'],
)
def test_conversations_cover_request_fields(sampled_conversations, fragment):
    assert any(fragment in json.dumps(conversation.fields) for conversation in sampled_conversations)


def test_conversations_cover_both_ends_of_paused_reply(sampled_conversations):
    pairs = [pair for conversation in sampled_conversations for pair in itertools.pairwise(conversation.messages)]
    paused = [first for first, second in pairs if first["role"] == second["role"] == "assistant"]
    assert {message["content"][-1]["type"] for message in paused} == {"server_tool_use", "web_search_tool_result"}


@pytest.mark.parametrize("feature", FEATURES)
def test_conversations_have_thinking_without_any_one_feature(feature):
    assert all(conversation.thinking for conversation in draw_examples(conversations(without=[feature]), 5))


def test_custom_tools_are_declared_and_called_with_valid_input():
    examples = draw_examples(conversations(tools=[LOOKUP], only=["empty_thinking", "tool_use", "awkward_text"]), 40)
    contents = [message["content"] for conversation in examples for message in conversation.messages[1::2]]
    calls = [block for content in contents for block in content if block["type"] == "tool_use"]
    assert all(conversation.request["tools"] == [LOOKUP] for conversation in examples)
    assert calls
    for block in calls:
        jsonschema.validate(block["input"], LOOKUP["input_schema"])


@pytest.mark.parametrize(
    ("create_value", "expected_message"),
    [
        (lambda: conversations(without=["image"]), "Did you mean `images`"),
        (lambda: conversations(only=["tool_use"]), "must keep at least one of"),
        (lambda: conversations(model="gpt-5"), "not a model with adaptive thinking"),
        (lambda: conversations(min_turns=3, max_turns=2), "min_turns <= max_turns"),
        (lambda: mutations(Conversation(MESSAGES), only=["sliding"]), "no mutation 'sliding'"),
        (lambda: Mutation(Conversation(MESSAGES), [("sliding-window", 0)]), "Cannot apply sliding-window"),
        (lambda: streams([THINK], interruptions=["eror"]), "Did you mean `error`"),
        (
            lambda: Conversation(
                [user_message("Hi"), assistant_message([THINK, tool_call()]), user_message("No result")]
            ),
            "tool_result",
        ),
    ],
)
def test_invalid_option_raises_descriptive_error(create_value, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        create_value()


def test_conversation_properties_return_copies():
    conversation = Conversation(MESSAGES)
    before = copy.deepcopy(conversation.request)
    conversation.messages[1]["content"].clear()
    conversation.request["messages"].clear()
    assert conversation.request == before


@pytest.mark.parametrize("module", [equivalent, history, thinking])
def test_every_defined_mutation_is_listed(module):
    assert [value for value in vars(module).values() if isinstance(value, MutationOperator)] == list(module.OPERATORS)


def test_seed_gives_same_examples_regardless_of_imported_modules(tmp_path):
    (tmp_path / "literals.py").write_text(f"VALUES = {[*range(100, 300), *map(str, range(200))]}")
    (tmp_path / "main.py").write_text("""
from hypothesis import given, seed
from thinkcheck.strategies import check_serializer, replies, streams

def print_messages(messages):
    print(ascii(messages))
    return messages

def print_stream(stream):
    print(ascii(stream))

check_serializer(print_messages, seed=1, max_examples=40)
seed(1)(given(streams(replies()))(print_stream))()
""")
    outputs = [
        subprocess.run(
            [sys.executable, "-c", f"import {modules}"], cwd=tmp_path, capture_output=True, check=True
        ).stdout
        for modules in ("main", "literals, main")
    ]
    assert outputs[0].count(b"Question 1") >= 40
    assert outputs[0] == outputs[1]


def test_expected_result_of_mutations_matches_mock():
    examples = draw_examples(mutations(conversations() | conversations(model="claude-opus-5", max_turns=2)), 400)
    for mutation in examples:
        assert_expected_result(mutation)
    assert {mutation.expected.kind for mutation in examples} == {None, "rejected", "stale", "lost", "altered"}


def test_dropping_the_only_block_of_a_user_message_drops_the_message():
    summary = {"role": "user", "content": [{"type": "compaction", "content": "S"}, {"type": "text", "text": "Text"}]}
    reply = {"role": "assistant", "content": [{"type": "thinking"}, {"type": "text", "text": "Answer"}]}
    conversation = Conversation([summary, reply, {"role": "user", "content": "Next"}], betas=["compact-2026-09-04"])
    assert_expected_result(Mutation(conversation, [("user-message-split", 0), ("summary-dropped", 0)]))


def assert_expected_result(mutation):
    expected, actual = mutation.expected, mutation.judge()
    first = next(iter(actual.report.findings), SimpleNamespace(kind=None, cause=None))
    assert (actual.status, first.kind) == (expected.status, expected.kind), mutation
    assert actual.input_transformations == expected.input_transformations, mutation
    assert actual.status == 200 or any(phrase in actual.error for phrase in expected.errors), mutation
    assert not expected.causes or first.cause in expected.causes, mutation


@pytest.mark.parametrize("name", [*FAULTS, *HARMLESS])
def test_each_mutation_is_applicable_and_has_expected_result(sampled_conversations, name):
    applied = []
    for conversation in itertools.chain(sampled_conversations, get_explicit_conversations(frozenset(FEATURES), MODEL)):
        for behavior in (None, "error", "drop_block"):
            try:
                applied.append(Mutation(conversation, [(name, 0)], behavior))
            except ValueError:
                continue
        if len(applied) >= 9:
            break
    assert applied
    for mutation in applied:
        assert_expected_result(mutation)
        assert (mutation.expected.kind is None) == (name in HARMLESS)


@settings(max_examples=30)
@given(mutation=mutations(conversations()))
def test_mutation_has_expected_result_over_http(mutation, server):
    server.reset()
    mutation.conversation.issue_on(server)
    assert send_case(server, mutation).status == mutation.expected.status
    assert [finding.kind for finding in server.report().findings][:1] == list(filter(None, [mutation.expected.kind]))
    assert eval(repr(mutation)).request == mutation.request


@given(streams(replies()))
def test_stream_parses_to_its_content(stream):
    assert parsers.correct(stream) == stream.content
    assert eval(repr(stream), {"Stream": Stream}).chunks == stream.chunks


def test_streams_cover_valid_encodings():
    examples = draw_examples(streams([thinking_block("é🦉"), THINK, text_block("Done")]), 100)
    bodies = [b"".join(stream) for stream in examples]
    for expected_text in (b"\r\n\r\n", b"\n: ", b"event: future_event", b"   }"):
        assert any(expected_text in body for body in bodies)
    assert any(body.count(b"event: ping") > 1 for body in bodies)
    assert any(chunk[0] in range(0x80, 0xC0) for stream in examples for chunk in stream)
    assert {body.count(b"thinking_delta") for body in bodies} == {1, 2, 3}
    assert all(b"message_stop" in body for body in bodies)


@given(streams(replies(), interruptions=["error", "disconnect", "eof"]))
def test_stream_ends_according_to_its_interruption(stream):
    body, is_disconnected = b"", False
    try:
        for chunk in stream:
            body += chunk
    except ConnectionError:
        is_disconnected = True
    assert (b"event: message_stop" in body) == (stream.interruption is None)
    assert (b"event: error" in body, is_disconnected) == (
        stream.interruption == "error",
        stream.interruption == "disconnect",
    )


def test_docs_list_every_feature():
    page = (Path(__file__).parents[2] / "docs" / "fuzzing.md").read_text("utf-8")
    assert [name for name in FEATURES if f"\n| `{name}` |" not in page] == []
