"""The replies that the mock generates when nothing is scripted."""

import json
import re

import jsonschema
import pytest

from support.api import get_types
from support.client import LOOKUP, Chat, post_messages, user_message
from support.features import get_called_tools
from support.verdicts import get_note_causes
from thinkcheck.mockserver import DEFAULT_SCENARIOS, SCENARIOS, MockServer

DELETE = LOOKUP | {"name": "delete"}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
FORCED_CHOICE_MODEL = "claude-haiku-5-5"


def run_turns(mock, turn_count=6, **fields):
    chat = Chat(mock, **fields)
    return [chat.add_turn() for _ in range(turn_count)]


def test_default_reply_is_thinking_then_a_call_or_text(mock):
    assert list(map(get_types, run_turns(mock, 2, tools=[LOOKUP]))) == [["thinking", "tool_use"], ["thinking", "text"]]


def test_content_depends_only_on_the_seed_and_the_conversation():
    def run_scenario(seed, has_other_conversation=False):
        with MockServer(scenario="interleaved", tools=["lookup"], seed=seed) as mock:
            if has_other_conversation:
                run_turns(mock, 2, system="Something else")
            return run_turns(mock, tools=[LOOKUP])

    assert run_scenario(1) == run_scenario(1, has_other_conversation=True) != run_scenario(2)


def test_message_and_request_ids_are_unique(mock):
    first, second = post_messages(mock, [user_message("Hi")]), post_messages(mock, [user_message("Hi")])
    assert first.content == second.content
    assert first.json["id"] != second.json["id"]
    assert first.headers["request-id"] != second.headers["request-id"]


@pytest.mark.parametrize("scenario", [name for name in DEFAULT_SCENARIOS if not SCENARIOS[name].is_conditional])
def test_scenario_ends_its_tool_loops_and_calls_only_named_tools(scenario):
    with MockServer(scenario=scenario, tools=["lookup"]) as mock:
        replies = run_turns(mock, 4, tools=[DELETE, LOOKUP, SEARCH])
    assert {name for content in replies for name in get_called_tools(content)} == {"lookup"}
    assert not all(map(get_called_tools, replies))
    tagged_values = [block.get("id") or block.get("text", "") for content in replies for block in content]
    tagged_values = [value for value in tagged_values if value.strip()]
    assert len(tagged_values) == len(set(tagged_values))


def test_user_message_after_tool_results_does_not_extend_the_loop(mock):
    chat = Chat(mock, tools=[LOOKUP]).add_turns(1)
    assert not get_called_tools(chat.send([*chat.messages, user_message("Remember the linter.")]).content)


def test_wildcard_allows_every_tool():
    with MockServer(tools=["*"]) as mock:
        replies = run_turns(mock, tools=[DELETE, LOOKUP])
    assert {name for content in replies for name in get_called_tools(content)} == {"delete", "lookup"}


def test_tools_string_is_one_name():
    with MockServer(tools="lookup_all") as mock:
        assert not get_called_tools(run_turns(mock, 1, tools=[LOOKUP])[0])


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [DELETE]},
        {"tools": [LOOKUP], "tool_choice": {"type": "none"}},
        {"tools": [DELETE, LOOKUP | {"defer_loading": True}]},
        {"tools": [LOOKUP | {"allowed_callers": ["code_execution_20260120"]}]},
    ],
)
def test_unavailable_tool_is_not_called(mock, fields):
    assert get_types(run_turns(mock, 1, **fields)[0]) == ["thinking", "text"]


@pytest.mark.parametrize(
    ("tools", "choice"), [([DELETE, LOOKUP], {"type": "tool", "name": "delete"}), ([DELETE], {"type": "any"})]
)
def test_forced_tool_is_called_without_being_named(tools, choice):
    with MockServer() as mock:
        content = post_messages(
            mock, [user_message("Hi")], model=FORCED_CHOICE_MODEL, tools=tools, tool_choice=choice
        ).content
    assert (get_types(content), get_called_tools(content)) == (["tool_use"], ["delete"])


def test_forced_choice_among_unnamed_tools_is_rejected_with_advice():
    with MockServer() as mock:
        reply = post_messages(
            mock, [user_message("Hi")], model=FORCED_CHOICE_MODEL, tools=[DELETE, LOOKUP], tool_choice={"type": "any"}
        )
    assert "--tool" in reply.error
    assert (mock.report().verdict, mock.report().findings) == ("inconclusive", [])


def test_max_tool_calls_limits_calls_and_ignores_retries():
    with MockServer(tools=["lookup"], max_tool_calls=2) as mock:
        prompts = ["a", "a", "b", "c", "a"]
        call_counts = [
            len(get_called_tools(post_messages(mock, [user_message(prompt)], tools=[LOOKUP]).content))
            for prompt in prompts
        ]
    assert call_counts == [1, 1, 1, 0, 1]
    assert get_note_causes(mock) == ["tool-not-called"]


SCHEMAS = [
    {"type": "string", "enum": ["a", "b"]},
    {"type": "string", "pattern": "^[A-Z]{3}-[0-9]{2}$"},
    {"type": "string", "minLength": 40, "maxLength": 41},
    {"type": "string", "format": "date"},
    {"type": "integer", "minimum": 10, "maximum": 10},
    {"type": "integer", "exclusiveMinimum": 100, "multipleOf": 7},
    {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
    {"type": ["null", "boolean"]},
    {"anyOf": [{"type": "null"}, {"type": "integer"}]},
    {"type": "array", "items": {"type": "integer"}, "minItems": 3, "uniqueItems": True},
    {"type": "array", "prefixItems": [{"const": 1}, {"type": "string"}], "items": False},
    {"type": "object", "additionalProperties": True},
    {"$ref": "#/$defs/Node"},
    {"allOf": [{"$ref": "#/$defs/Node"}, {"required": ["label"]}]},
]
NODE = {
    "type": "object",
    "properties": {"label": {"type": "string"}, "next": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]}},
    "required": ["next"],
}


@pytest.mark.parametrize("scenario", ["plain", "tool-input"])
@pytest.mark.parametrize("value", SCHEMAS, ids=json.dumps)
def test_arguments_are_valid_for_their_schema(scenario, value):
    schema = {"type": "object", "properties": {"value": value}, "required": ["value"]}
    if "$ref" in json.dumps(value):
        schema["$defs"] = {"Node": NODE}
    with MockServer(scenario=scenario, tools=["lookup"]) as mock:
        call = post_messages(mock, [user_message("Hi")], tools=[LOOKUP | {"input_schema": schema}]).content[-1]
    jsonschema.validate(call["input"], schema, format_checker=jsonschema.FormatChecker())


def test_remote_schema_reference_is_not_fetched(mock):
    with MockServer() as remote_server:
        remote = {"$ref": f"{remote_server.url}/v1/files/schema"}
        schema = {"type": "object", "properties": {"value": remote}, "required": ["value"]}
        content = post_messages(mock, [user_message("Hi")], tools=[LOOKUP | {"input_schema": schema}]).content
    assert (get_types(content), get_note_causes(mock), get_note_causes(remote_server)) == (
        ["thinking", "text"],
        ["tool-not-called"],
        [],
    )


@pytest.mark.parametrize("scenario", ["plain", "text-blocks"])
def test_structured_output_is_one_valid_text(scenario):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    with MockServer(scenario=scenario) as mock:
        content = post_messages(
            mock, [user_message("Hi")], output_config={"format": {"type": "json_schema", "schema": schema}}
        ).content
    assert get_types(content) == ["thinking", "text"]
    jsonschema.validate(json.loads(content[1]["text"]), schema)


@pytest.mark.parametrize("limit", range(1, 40, 3))
def test_reply_respects_max_tokens_and_can_be_resent(limit):
    with MockServer(scenario="interleaved") as mock:
        chat = Chat(mock, max_tokens=limit)
        assert chat.send([user_message("Question 1")]).json["usage"]["output_tokens"] <= limit
        chat.add_turns(2)
    assert mock.report().findings == []


def test_stop_sequence_ends_the_text(mock):
    message = post_messages(mock, [user_message("Hi")], stop_sequences=[" "]).json
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", " ")
    assert " " not in message["content"][-1]["text"]


def test_thinking_budget_applies_only_at_the_start_of_a_turn(mock):
    replies = run_turns(
        mock, 2, model="claude-haiku-4-5", thinking={"type": "enabled", "budget_tokens": 1024}, tools=[LOOKUP]
    )
    assert list(map(get_types, replies)) == [["thinking", "tool_use"], ["text"]]


@pytest.mark.parametrize(
    ("scenario", "tools", "fields", "status", "reason"),
    [
        ("parallel-calls", None, {}, "skipped", "no tool"),
        ("parallel-calls", [], {"tools": [LOOKUP]}, "skipped", "disabled"),
        ("parallel-calls", None, {"tools": [DELETE, LOOKUP]}, "inconclusive", "declares delete, lookup.*--tool"),
        ("parallel-calls", ["lokup"], {"tools": [LOOKUP]}, "inconclusive", "declares lookup"),
        (
            "parallel-calls",
            ["lookup"],
            {"tools": [LOOKUP], "tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            "skipped",
            "parallel",
        ),
        ("interleaved", None, {"tools": [LOOKUP]}, "intact", "None"),
        ("interleaved", None, {"max_tokens": 10}, "inconclusive", "max_tokens"),
        ("interleaved", None, {"model": "claude-opus-4-8"}, "inconclusive", "thinking off"),
        ("server-tool", None, {}, "skipped", "no server tool"),
        ("split-utf8", None, {}, "skipped", "does not stream"),
        ("thinking-text", None, {}, "skipped", "omitted"),
        ("long-conversation", None, {}, "skipped", "41 messages"),
    ],
)
def test_report_explains_why_a_scenario_was_not_exercised(scenario, tools, fields, status, reason):
    with MockServer(scenario=scenario, tools=tools) as mock:
        run_turns(mock, 3, **fields)
    assert mock.report().status == status
    assert re.search(reason, str(mock.report().reason))


def test_scenario_is_intact_only_after_its_target_case_is_resent():
    with MockServer(scenario="adjacent-thinking") as mock:
        chat = Chat(mock)
        chat.add_turn({"type": "thinking"}, {"type": "text", "text": "Scripted"})
        chat.add_turns(2)
        assert (mock.report().verdict, mock.report().blocks_checked) == ("inconclusive", 2)
        chat.add_turn()
        assert mock.report().verdict == "intact"


def test_long_conversation_detects_a_sliding_window():
    with MockServer(scenario="long-conversation", tools=["lookup"]) as mock:
        chat = Chat(mock, tools=[LOOKUP]).add_turns(20)
        chat.send(chat.messages[:1] + chat.messages[-38:])
    assert [finding.cause for finding in mock.report().findings] == ["history-truncated"]


@pytest.mark.rule("A111")
@pytest.mark.parametrize("content", [[], [{"type": "thinking"}], [{"type": "text", "text": '{"a'}]])
def test_script_can_stop_with_schema_enforcement_failed(mock, content):
    mock.script([{"content": content, "stop_reason": "schema_enforcement_failed"}] * 2)
    chat = Chat(mock, model="claude-sonnet-5-6")
    for message in (
        chat.send([user_message("Hi")]).json,
        chat.send([user_message("Hi")], stream=True).events[-2]["delta"],
    ):
        assert (message["stop_reason"], message["stop_details"]) == ("schema_enforcement_failed", None)
    # The client discards the reply and sends the request again.
    chat.messages = [user_message("Hi")]
    chat.add_turns(2)
    assert mock.report().verdict == "intact"
