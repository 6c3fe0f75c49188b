"""Generated blocks must have the SDK's response fields, or a client that drops one would pass undetected."""

import copy
from functools import cache, reduce
from operator import getitem
from typing import get_args

import pydantic
import pytest
from anthropic.types.beta import BetaContentBlock, BetaResponseToolAdditionBlock, BetaResponseToolRemovalBlock

from support.api import WEB_SEARCH
from support.client import (
    LOOKUP,
    THINK,
    Chat,
    assistant_message,
    build_tool_results,
    system_message,
    text_block,
    tool_call,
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
    PLOT,
    SUMMARIZE,
    THRESHOLD,
    TOOL_SEARCH,
    TOOLSET,
    build_context_edits,
    tool_definition,
    with_defer_loading,
)
from support.sdk import assert_strictly_valid, get_type_adapter
from support.verdicts import get_findings
from thinkcheck.mockserver import MockServer
from thinkcheck.strategies import FEATURES
from thinkcheck.strategies.conversation import DEFAULT_MODEL
from thinkcheck.strategies.generators.examples import get_explicit_conversations
from thinkcheck.wire.sse import accumulate_events

WEB_FETCH = {"type": "web_fetch_20250910", "name": "web_fetch", "citations": {"enabled": True}}
ADVISOR = {"type": "advisor_20260301", "name": "advisor", "model": "claude-opus-5-5"}
# For each case, its scenario and the request's fields.
CASES = {
    "redacted-thinking": ("redacted-thinking", {"tools": [LOOKUP]}),
    "web-search": ("server-tool", {"tools": [WEB_SEARCH]}),
    "filtered-web-search": ("server-tool", {"tools": [WEB_SEARCH | {"type": "web_search_20260209"}]}),
    "web-fetch": ("server-tool", {"tools": [WEB_FETCH]}),
    "code-execution": ("server-tool", {"tools": [CODE]}),
    "advisor": ("server-tool", {"tools": [ADVISOR]}),
    "mcp": ("server-tool", {"tools": [TOOLSET], "mcp_servers": [OWLS], "betas": [PINNING]}),
    "tool-search": ("tool-search", {"tools": [with_defer_loading(LOOKUP), TOOL_SEARCH]}),
    "programmatic-call": (
        "programmatic-call",
        {"tools": [LOOKUP | {"allowed_callers": ["code_execution_20260120"]}, CODE], "container": "container_1"},
    ),
    "compaction": ("compaction", {"betas": [THRESHOLD], **build_context_edits(COMPACT)}),
    "fallback": ("fallback", {"betas": [FALLBACK], "fallbacks": "default"}),
}
# These contain the user's tool definitions, which the mock copies.
TOOL_CHANGE_MODELS = (BetaResponseToolAdditionBlock, BetaResponseToolRemovalBlock)
# Optional fields that no generated block has a value for, with the reason.
NOT_GENERATED = {
    "file_id": "A citation has it in a response only: the SDK's request types lack it.",
    "toolset_name": "The mock calls a member of a toolset only when scripted.",
    "caller": "Only some block types are generated with it. It is never in the prefix (B21).",
    "category": "The API ignores a fallback's `trigger` when it is sent back.",
}


def is_opaque(name):
    return name.startswith("encrypted_") or name == "signature"


def list_models(annotation):
    """Return the SDK models that are reachable from `annotation`."""
    if annotation in TOOL_CHANGE_MODELS:
        return set()
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        return {annotation}.union(*(list_models(field.annotation) for field in annotation.model_fields.values()))
    return set().union(*map(list_models, get_args(annotation)))


def list_set_fields(value):
    """Return the model and name of each field that has a value, at any depth."""
    if isinstance(value, list):
        return set().union(*map(list_set_fields, value))
    if not isinstance(value, pydantic.BaseModel):
        return set()
    fields = {name: child for name, child in value if child is not None}
    return {(type(value), name) for name in fields} | list_set_fields(list(fields.values()))


def list_issued_fields(blocks):
    for block in blocks:
        assert_strictly_valid(BetaContentBlock, block)
    return list_set_fields([get_type_adapter(BetaContentBlock).validate_python(block) for block in blocks])


def list_key_paths(value, path=()):
    """Yield the path of each key in `value` that the API defines, at any depth."""
    if isinstance(value, list):
        for index, child in enumerate(value):
            yield from list_key_paths(child, (*path, index))
    elif isinstance(value, dict):
        for key, child in value.items():
            yield (*path, key)
            if key not in ("input", "input_schema", "caller", "trigger"):
                yield from list_key_paths(child, (*path, key))


def remove_key(content, path):
    content = copy.deepcopy(content)
    del reduce(getitem, path[:-1], content)[path[-1]]
    return content


def start_mock(case):
    return MockServer(scenario=CASES[case][0], tools=["lookup"], mcp_tools={"owls": [FIND]})


@cache
def get_scenario_blocks():
    blocks = []
    for case, (_, fields) in CASES.items():
        with start_mock(case) as mock:
            chat = Chat(mock, **fields)
            blocks += [*chat.add_turn(), *chat.add_turn()]
    with MockServer() as mock:
        chat = Chat(mock, betas=[ON_DEMAND, INLINE], compaction=SUMMARIZE)
        return blocks + chat.send([user_message("Hello"), system_message([tool_definition(PLOT)])]).content


def get_strategy_blocks():
    conversations = get_explicit_conversations(frozenset(FEATURES), DEFAULT_MODEL)
    replies = [
        message for conversation in conversations for message in conversation.messages if message["role"] == "assistant"
    ]
    return [block for reply in replies for block in reply["content"]]


@pytest.mark.rule("A75")
def test_scenarios_issue_every_opaque_field_of_the_sdk():
    opaque_fields = {
        (model, name) for model in list_models(BetaContentBlock) for name in model.model_fields if is_opaque(name)
    }
    assert len(opaque_fields) >= 7
    assert opaque_fields - list_issued_fields(get_scenario_blocks()) == set()


def test_scenarios_or_strategies_issue_every_optional_field_of_the_sdk():
    optional_fields = {
        (model, name)
        for model in list_models(BetaContentBlock)
        for name, field in model.model_fields.items()
        if not field.is_required()
    }
    missing = optional_fields - list_issued_fields(get_scenario_blocks() + get_strategy_blocks())
    assert {name for _, name in missing} == NOT_GENERATED.keys(), missing


# Only a stream has the output of a model that declined, so the streamed and JSON replies differ.
@pytest.mark.parametrize("case", [case for case in CASES if case != "fallback"])
def test_stream_has_the_same_fields_as_the_json_reply(case):
    with start_mock(case) as mock:
        chat = Chat(mock, **CASES[case][1])
        streamed = accumulate_events(chat.send([user_message("Hello")], stream=True).events)["content"]
        assert streamed == chat.send([user_message("Hello")]).content


@pytest.mark.parametrize("case", CASES)
def test_dropping_any_issued_field_is_a_finding_unless_the_api_ignores_it(case):
    with start_mock(case) as mock:
        chat = Chat(mock, **CASES[case][1])
        content = chat.add_turn()
        unreported_keys = set()
        for path in list_key_paths(content):
            mock.reset()
            assert chat.send(chat.messages[:1]).content == content
            chat.send([chat.messages[0], assistant_message(remove_key(content, path)), chat.messages[2]])
            if not get_findings(mock):
                unreported_keys.add(path[-1])
    # B21, A88, and B17 for `is_error: false`.
    assert unreported_keys <= {"caller", "trigger", "is_error"}


def test_dropping_a_scripted_toolset_name_is_a_finding(mock):
    chat = Chat(mock, tools=[{"type": "computer_toolset_20260801"}])
    content = chat.add_turn(
        THINK, text_block("Looking."), tool_call() | {"name": "screenshot", "toolset_name": "computer"}
    )
    chat.send(
        [chat.messages[0], assistant_message(remove_key(content, (2, "toolset_name"))), build_tool_results(content)]
    )
    assert get_findings(mock) == [("altered", "block-edited")]


@pytest.mark.parametrize("block", [{"content": "Owls."}, {"content": None}])
def test_scripted_summary_with_content_is_sent_as_written(mock, block):
    chat = Chat(mock, betas=[THRESHOLD], **build_context_edits(COMPACT))
    summary = {"type": "compaction", **block}
    assert chat.add_turn(summary, THINK, text_block("Done."))[0] == summary
