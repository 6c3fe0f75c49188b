"""Prefix equivalence. Each pair of requests is tested in both directions."""

import json

import pytest

from support.api import WEB_SEARCH
from support.binding import BOUND, block_path, get_error_message, get_mismatched_paths, is_block_accepted
from support.client import (
    HEADERS,
    LOOKUP,
    MODEL,
    THINK,
    Chat,
    assistant_message,
    build_tool_results,
    send_request,
    system_message,
    text_block,
    user_message,
)
from support.features import INLINE, tool_definition
from support.verdicts import get_findings, get_note_causes

MARKER = {"cache_control": {"type": "ephemeral"}}
HOUR_MARKER = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
CITATION = {
    "type": "char_location",
    "cited_text": "a",
    "document_index": 0,
    "start_char_index": 0,
    "end_char_index": 1,
}
SEARCH = [
    {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "a"}},
    {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
]
PLOT = {"name": "plot", "input_schema": {"type": "object"}}
DEFERRED = PLOT | {"defer_loading": True}
EDITED_DEFERRED = DEFERRED | {"description": "Edited"}
REFERENCE = {"type": "tool_reference", "tool_name": "plot"}
ADDITION = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "plot"}}
REMOVAL = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "lookup"}}
BILLING = "x-anthropic-billing-header: cc_version=1;"
OTHER_BILLING = "x-anthropic-billing-header: cc_version=2;"
BETAS = (
    "thinking-binding-controls-2026-08-01,mid-conversation-system-clear-at-2026-08-21,"
    "mid-conversation-output-config-2026-07-01,mid-conversation-tool-changes-2026-07-01"
)
WITH_BETAS = {"headers": {"anthropic-beta": BETAS}}


# Each `with_` function returns request fields.
def with_user_content(content):
    return {"messages": [user_message(content)]}


def with_assistant_content(*content):
    return {"messages": [user_message("Go"), assistant_message(list(content)), user_message("More")]}


def with_tool_call(call_fields=None, result_fields=None):
    call_block = {"type": "tool_use", "id": "toolu_1", "name": "lookup", "input": {}} | (call_fields or {})
    result_block = {"type": "tool_result", "tool_use_id": call_block["id"]} | (result_fields or {})
    return {"messages": [user_message("Go"), assistant_message([call_block]), user_message([result_block])]}


def with_tool_input(**arguments):
    return with_tool_call({"input": arguments})


def with_tool_result(content, **fields):
    return with_tool_call(result_fields={"content": content, **fields})


def with_system_message(content, **fields):
    return {
        "messages": [
            user_message("Go"),
            system_message(content, **fields),
            assistant_message("Yes"),
            user_message("More"),
        ],
        **WITH_BETAS,
    }


def with_system(value):
    return {"system": value}


def with_tools(*definitions):
    return {"tools": list(definitions)}


def with_tool_fields(**fields):
    return with_tools(PLOT | fields)


def with_schema(**keywords):
    return with_tool_fields(input_schema={"type": "object", **keywords})


def image_block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def create_case(rule, name, first, second):
    return pytest.param(first, second, marks=pytest.mark.rule(rule), id=f"{rule} {name}")


CODE_CALLER = {"type": "code_execution_20250825", "tool_id": "srvtoolu_1"}
EQUIVALENT_PAIRS = [
    create_case(
        "B10",
        "keys of a block",
        with_user_content([text_block("Go")]),
        with_user_content([{"text": "Go", "type": "text"}]),
    ),
    create_case(
        "B10", "keys of an input", with_tool_input(a=1, b={"c": 2, "d": 3}), with_tool_input(b={"d": 3, "c": 2}, a=1)
    ),
    create_case(
        "B10",
        "keys of a schema",
        with_schema(properties={"a": {}, "b": {}}),
        with_schema(properties={"b": {}, "a": {}}),
    ),
    create_case("B11", "1.0 in an input", with_tool_input(a=[1, {"b": 0}]), with_tool_input(a=[1.0, {"b": -0.0}])),
    create_case("B11", "1.0 in a schema", with_schema(maxProperties=1), with_schema(maxProperties=1.0)),
    create_case("B11", "a large number", with_tool_input(a=10**22), with_tool_input(a=1e22)),
    create_case(
        "B12", "on text", with_user_content([text_block("Go")]), with_user_content([text_block("Go") | MARKER])
    ),
    create_case(
        "B12",
        "another ttl",
        with_user_content([text_block("Go") | HOUR_MARKER]),
        with_user_content([text_block("Go") | MARKER]),
    ),
    create_case("B12", "moved", with_tool_call(MARKER), with_tool_call(result_fields=MARKER)),
    create_case(
        "B12", "inside a result", with_tool_result([text_block("a")]), with_tool_result([text_block("a") | MARKER])
    ),
    create_case("B12", "on system", with_system([text_block("a")]), with_system([text_block("a") | MARKER])),
    create_case("B12", "on a tool", with_tool_fields(), with_tool_fields(**MARKER)),
    create_case("B12", "on the request", {}, MARKER),
    create_case("B13", "system", with_system("a"), with_system([text_block("a")])),
    create_case("B13", "user content", with_user_content("Go"), with_user_content([text_block("Go")])),
    create_case(
        "B13",
        "assistant content",
        with_assistant_content(text_block("a")),
        {"messages": [user_message("Go"), assistant_message("a"), user_message("More")]},
    ),
    create_case("B13", "result", with_tool_result("a"), with_tool_result([text_block("a")])),
    create_case("B14", "user text", with_user_content("Go"), with_user_content("\n Go\t")),
    create_case(
        "B14", "assistant text", with_assistant_content(text_block("a")), with_assistant_content(text_block(" a\n\n"))
    ),
    create_case("B14", "system", with_system("a"), with_system([text_block("\na ")])),
    create_case("B14", "result", with_tool_result("a\n"), with_tool_result([text_block(" a")])),
    create_case(
        "B15",
        "blank in a message",
        with_assistant_content(text_block("a")),
        with_assistant_content(text_block("\n"), text_block("a"), text_block(" ")),
    ),
    create_case(
        "B15", "blank in a result", with_tool_result("a"), with_tool_result([text_block("a"), text_block(" ")])
    ),
    create_case("B15", "blank in system", with_system("a"), with_system([text_block(" "), text_block("a")])),
    create_case("B15", "empty system", {}, with_system([])),
    create_case("B15", "blank system", {}, with_system(" ")),
    create_case(
        "B17",
        "null citations",
        with_assistant_content(text_block("a")),
        with_assistant_content(text_block("a") | {"citations": None}),
    ),
    create_case(
        "B17",
        "no citations",
        with_assistant_content(text_block("a")),
        with_assistant_content(text_block("a") | {"citations": []}),
    ),
    create_case(
        "B17",
        "null in a citation",
        with_assistant_content(text_block("a") | {"citations": [CITATION]}),
        with_assistant_content(text_block("a") | {"citations": [CITATION | {"document_title": None}]}),
    ),
    create_case("B17", "null on a call", with_tool_call(), with_tool_call({"caller": None, "cache_control": None})),
    create_case("B17", "null on a tool", with_tool_fields(), with_tool_fields(description=None, strict=None)),
    create_case("B17", "is_error false", with_tool_result("a"), with_tool_result("a", is_error=False)),
    create_case("B21", "direct caller", with_tool_call(), with_tool_call({"caller": {"type": "direct"}})),
    create_case("B21", "code caller", with_tool_call(), with_tool_call({"caller": CODE_CALLER})),
    create_case(
        "B21",
        "caller of server blocks",
        with_assistant_content(*SEARCH),
        with_assistant_content(*[block | {"caller": CODE_CALLER} for block in SEARCH]),
    ),
    create_case("B22", "clear_at never", with_system_message("a"), with_system_message("a", clear_at="never")),
    create_case("B23", "order", with_tools(LOOKUP, PLOT, WEB_SEARCH), with_tools(WEB_SEARCH, PLOT, LOOKUP)),
    create_case("B24", "tool_choice none", with_tool_fields(), with_tool_fields() | {"tool_choice": {"type": "none"}}),
    create_case("B25", "type", with_tool_fields(), with_tool_fields(type="custom")),
    create_case("B25", "description", with_tool_fields(), with_tool_fields(description="")),
    create_case("B25", "strict", with_tool_fields(), with_tool_fields(strict=False)),
    create_case("B25", "eager_input_streaming", with_tool_fields(), with_tool_fields(eager_input_streaming=False)),
    create_case("B25", "allowed_callers", with_tool_fields(), with_tool_fields(allowed_callers=["direct"])),
    create_case("B25", "defer_loading", with_tool_fields(), with_tool_fields(defer_loading=False)),
    create_case("B25", "input_examples", with_tool_fields(), with_tool_fields(input_examples=[])),
    create_case("B25", "null required", with_schema(), with_schema(required=None)),
    create_case("B25", "null properties", with_schema(), with_schema(properties=None)),
    create_case("B25", "no tools", {}, with_tools()),
    create_case("B26", "deferred tool added", with_tools(LOOKUP), with_tools(LOOKUP, DEFERRED)),
    create_case("B26", "deferred tool edited", with_tools(LOOKUP, DEFERRED), with_tools(LOOKUP, EDITED_DEFERRED)),
    create_case(
        "B26",
        "a reference in an input is data",
        with_tool_input(a=REFERENCE) | with_tools(LOOKUP, DEFERRED),
        with_tool_input(a=REFERENCE) | with_tools(LOOKUP, EDITED_DEFERRED),
    ),
    create_case(
        "B31",
        "another value",
        with_system([text_block(BILLING), text_block("a")]),
        with_system([text_block(OTHER_BILLING), text_block("a")]),
    ),
    create_case("B31", "left out", with_system([text_block(BILLING), text_block("a")]), with_system("a")),
    create_case("B31", "text merged into it", with_system([text_block(f"{BILLING}\na")]), {}),
]

DIFFERENT_PAIRS = [
    create_case("B10", "array in an input", with_tool_input(a=[1, 2]), with_tool_input(a=[2, 1])),
    create_case("B10", "array in a schema", with_schema(required=["a", "b"]), with_schema(required=["b", "a"])),
    create_case("B11", "number and string", with_tool_input(a=1), with_tool_input(a="1")),
    create_case("B11", "number and boolean", with_tool_input(a=1), with_tool_input(a=True)),
    create_case("B11", "fraction", with_tool_input(a=1), with_tool_input(a=1.5)),
    create_case("B11", "beyond 64 bits", with_tool_input(a=2**70), with_tool_input(a=2**70 + 1)),
    create_case("B12", "in an input", with_tool_input(), with_tool_input(**MARKER)),
    create_case("B12", "in a schema", with_schema(properties={}), with_schema(properties={"cache_control": {}})),
    create_case("B13", "another text", with_tool_result("a"), with_tool_result([text_block("b")])),
    create_case("B14", "inside text", with_user_content("a b"), with_user_content("a  b")),
    create_case("B14", "line ends", with_system("a\nb"), with_system("a\r\nb")),
    create_case("B14", "in an input", with_tool_input(a="b"), with_tool_input(a="b ")),
    create_case(
        "B14", "text block in an input", with_tool_input(a=text_block("b")), with_tool_input(a=text_block("b "))
    ),
    create_case("B14", "in a description", with_tool_fields(description="a"), with_tool_fields(description="a ")),
    create_case("B14", "normal form", with_user_content("caf\u00e9"), with_user_content("cafe\u0301")),
    create_case("B15", "some system", {}, with_system(".")),
    create_case(
        "B16",
        "joined",
        with_assistant_content(text_block("a"), text_block("b")),
        with_assistant_content(text_block("ab")),
    ),
    create_case("B16", "joined system", with_system([text_block("a"), text_block("b")]), with_system("a\n\nb")),
    create_case("B16", "joined result", with_tool_result([text_block("a"), text_block("b")]), with_tool_result("ab")),
    create_case(
        "B16",
        "reordered",
        with_assistant_content(text_block("a"), text_block("b")),
        with_assistant_content(text_block("b"), text_block("a")),
    ),
    create_case(
        "B16",
        "unfamiliar blocks",
        with_assistant_content(*SEARCH, text_block("a")),
        with_assistant_content(text_block("a")),
    ),
    create_case(
        "B17",
        "citations",
        with_assistant_content(text_block("a")),
        with_assistant_content(text_block("a") | {"citations": [CITATION]}),
    ),
    create_case("B17", "is_error true", with_tool_result("a"), with_tool_result("a", is_error=True)),
    create_case("B17", "null in an input", with_tool_input(), with_tool_input(a=None)),
    create_case("B17", "is_error in an input", with_tool_input(), with_tool_input(is_error=False)),
    create_case("B17", "null in a schema", with_schema(), with_schema(default=None)),
    create_case("B20", "shortened result", with_tool_result("a long result"), with_tool_result("a long")),
    create_case("B20", "input", with_tool_input(word="a"), with_tool_input(word="b")),
    create_case("B20", "image", with_user_content([image_block("AAAA")]), with_user_content([image_block("AAAB")])),
    create_case("B21", "id on both sides", with_tool_call(), with_tool_call({"id": "toolu_2"})),
    create_case("B21", "name", with_tool_call(), with_tool_call({"name": "find"})),
    create_case("B22", "reworded", with_system_message("a"), with_system_message("b")),
    create_case(
        "B22",
        "cleared and deleted",
        with_system_message("a", clear_at="next_user_message"),
        with_assistant_content(text_block("Yes")),
    ),
    create_case(
        "B22", "hoisted", with_system_message("a"), with_assistant_content(text_block("Yes")) | with_system("a")
    ),
    create_case("B22", "clear_at", with_system_message("a"), with_system_message("a", clear_at="next_user_message")),
    create_case(
        "B22",
        "effort",
        with_system_message([], output_config={"effort": "low"}),
        with_system_message([], output_config={"effort": "max"}),
    ),
    create_case(
        "B22", "effort added", with_system_message("a"), with_system_message("a", output_config={"effort": "low"})
    ),
    create_case(
        "B22",
        "as user text",
        with_system_message("a"),
        {"messages": [user_message("Go"), user_message("a"), assistant_message("Yes"), user_message("More")]},
    ),
    create_case(
        "B23",
        "swapped names",
        with_tools(LOOKUP, PLOT),
        with_tools(LOOKUP | {"name": "plot"}, PLOT | {"name": "lookup"}),
    ),
    create_case("B24", "added", with_tools(LOOKUP), with_tools(LOOKUP, PLOT)),
    create_case("B24", "left out", with_tool_fields(), {}),
    create_case("B24", "renamed", with_tool_fields(), with_tool_fields(name="draw")),
    create_case("B24", "description", with_tool_fields(description="a"), with_tool_fields(description="b")),
    create_case("B24", "schema", with_schema(), with_schema(additionalProperties=False)),
    create_case("B24", "server tool option", with_tools(WEB_SEARCH), with_tools(WEB_SEARCH | {"max_uses": 1})),
    create_case("B25", "strict", with_tool_fields(), with_tool_fields(strict=True)),
    create_case("B25", "eager_input_streaming", with_tool_fields(), with_tool_fields(eager_input_streaming=True)),
    create_case(
        "B25",
        "allowed_callers",
        with_tool_fields(),
        with_tool_fields(allowed_callers=["direct", "code_execution_20250825"]),
    ),
    create_case("B25", "input_examples", with_tool_fields(), with_tool_fields(input_examples=[{}])),
    create_case("B25", "empty required", with_schema(), with_schema(required=[])),
    create_case("B25", "another null keyword", with_schema(), with_schema(default=None)),
    create_case(
        "B25",
        "nested null required",
        with_schema(properties={"a": {}}),
        with_schema(properties={"a": {"required": None}}),
    ),
    create_case("B21", "caller in an input", with_tool_input(), with_tool_input(caller=CODE_CALLER)),
    create_case("B27", "defer_loading", with_tools(LOOKUP, PLOT), with_tools(LOOKUP, DEFERRED)),
    create_case(
        "B31",
        "second block",
        with_system([text_block("a"), text_block(BILLING)]),
        with_system([text_block("a"), text_block(OTHER_BILLING)]),
    ),
    create_case("B31", "in a string", with_system(f"{BILLING}\na"), with_system(f"{OTHER_BILLING}\na")),
    create_case("B31", "flattened", with_system([text_block(BILLING), text_block("a")]), with_system(f"{BILLING}\na")),
    create_case(
        "B31",
        "prompt merged into it",
        with_system([text_block(BILLING), text_block("a")]),
        with_system([text_block(f"{BILLING}\na")]),
    ),
]


@pytest.mark.parametrize(("first", "second"), EQUIVALENT_PAIRS)
def test_equivalent_prefix_passes(mock, first, second):
    assert is_block_accepted(mock, first, second)
    assert is_block_accepted(mock, second, first)


@pytest.mark.parametrize(("first", "second"), DIFFERENT_PAIRS)
def test_different_prefix_fails(mock, first, second):
    assert not is_block_accepted(mock, first, second)
    assert not is_block_accepted(mock, second, first)


@pytest.mark.rule("B10", "B11")
@pytest.mark.parametrize(("number", "is_equal"), [("100", True), ("1e2", True), ("1000.0E-1", True), ("100.5", False)])
def test_json_formatting_does_not_affect_prefix(mock, number, is_equal):
    chat = Chat(mock)
    chat.messages = with_tool_input(n=100, path="é/😀")["messages"]
    chat.add_turn(THINK, text_block("Done."))
    body = json.dumps({"model": MODEL, "max_tokens": 99, "messages": chat.messages}, indent=3, ensure_ascii=False)
    body = body.replace('"n": 100', f'"\\u006e": {number}').replace("/", "\\/")
    error = get_error_message(send_request(f"{mock.url}/v1/messages", "POST", body.encode(), HEADERS))
    assert error is None if is_equal else BOUND in error


@pytest.mark.rule("B10", "B11")
def test_issued_numbers_may_be_reformatted(mock):
    chat = Chat(mock)
    content = chat.add_turn(
        {"type": "tool_use", "name": "lookup", "input": {"n": 1.0, "m": 2}}, THINK, text_block("Done.")
    )
    content[0]["input"] = {"m": 2.0, "n": 1}
    assert get_mismatched_paths(chat) == []


@pytest.mark.rule("B21")
def test_reordering_tool_results_changes_prefix(mock):
    calls = [{"type": "tool_use", "id": f"toolu_{index}", "name": "lookup", "input": {}} for index in range(2)]
    before, after = (
        {"messages": [user_message("Go"), assistant_message(calls), build_tool_results(order)]}
        for order in (calls, calls[::-1])
    )
    assert not is_block_accepted(mock, before, after)


# Each function adds a reference to the deferred tool to `chat`, and returns the paths of the thinking after it.
def add_reference_in_tool_result(chat):
    content = chat.add_turn(THINK, {"type": "tool_use", "name": "lookup"})
    chat.messages[-1] = build_tool_results(content, [REFERENCE])
    chat.add_turn(THINK, text_block("Found."))
    return [block_path(3)]


def add_reference_in_tool_addition(chat):
    chat.add_turn(THINK, text_block("Ready."))
    chat.messages.append(system_message([ADDITION]))
    chat.add_turn(THINK, text_block("Found."))
    return [block_path(4)]


def add_reference_in_search_result(chat):
    result_content = {"type": "tool_search_tool_search_result", "tool_references": [REFERENCE]}
    call_block = {"type": "server_tool_use", "name": "tool_search_tool_regex"}
    chat.add_turn(
        THINK, call_block, {"type": "tool_search_tool_result", "content": result_content}, THINK, text_block("Found.")
    )
    return [block_path(1, 3)]


def add_reference_in_nested_result(chat):
    result_content = {"type": "code_execution_result", "content": [REFERENCE]}
    call_block = {"type": "server_tool_use", "name": "code_execution"}
    chat.add_turn(
        THINK,
        call_block,
        {"type": "code_execution_tool_result", "content": result_content},
        THINK,
        text_block("Found."),
    )
    return [block_path(1, 3)]


@pytest.mark.rule("B26")
@pytest.mark.parametrize(
    "add_reference",
    [
        add_reference_in_tool_result,
        add_reference_in_tool_addition,
        add_reference_in_search_result,
        add_reference_in_nested_result,
    ],
)
def test_deferred_tool_affects_only_blocks_after_first_reference(mock, add_reference):
    chat = Chat(mock, tools=[LOOKUP, DEFERRED], **WITH_BETAS)
    expected_paths = add_reference(chat)
    assert get_mismatched_paths(chat) == []
    assert get_mismatched_paths(chat, tools=[LOOKUP, DEFERRED, DEFERRED | {"name": "unused"}]) == []
    assert get_mismatched_paths(chat, tools=[LOOKUP, EDITED_DEFERRED]) == expected_paths


@pytest.mark.rule("B28")
@pytest.mark.parametrize("change", [ADDITION, REMOVAL], ids=["addition", "removal"])
def test_appended_tool_change_passes_and_removing_it_fails(mock, change):
    chat = Chat(mock, tools=[LOOKUP, DEFERRED], **WITH_BETAS)
    chat.add_turn(THINK, text_block("Ready."))
    chat.messages.append(system_message([change]))
    chat.add_turn(THINK, text_block("Done."))
    assert get_mismatched_paths(chat) == []
    del chat.messages[3]
    assert get_mismatched_paths(chat) == [block_path(3)]


@pytest.mark.rule("B25")
@pytest.mark.parametrize("is_inline", [False, True])
@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {"eager_input_streaming": False}, ["uncertain-change"]),
        ({"eager_input_streaming": False}, {"eager_input_streaming": None}, ["uncertain-change"]),
        ({"eager_input_streaming": False}, {"eager_input_streaming": False, "strict": False}, []),
        ({}, {"eager_input_streaming": None}, []),
    ],
)
def test_adding_or_removing_false_eager_input_streaming_is_a_note(mock, before, after, expected, is_inline):
    def create_fields(options):
        if is_inline:
            return {
                "messages": [user_message("Go"), system_message([tool_definition(PLOT | options)])],
                "betas": [INLINE],
            }
        return {"messages": [user_message("Go")], "tools": [PLOT | options]}

    chat, fields = Chat(mock), create_fields(after)
    reply = assistant_message(chat.send(**create_fields(before)).content)
    fields["messages"] += [reply, user_message("More")]
    assert chat.send(**fields).status == 200
    assert (get_findings(mock), get_note_causes(mock)) == ([], expected)


@pytest.mark.rule("B25")
@pytest.mark.parametrize(("model", "second_tool"), [(MODEL, DEFERRED), ("claude-opus-5", PLOT)])
def test_eager_input_streaming_outside_a_checked_prefix_is_no_note(mock, model, second_tool):
    chat = Chat(mock, model=model, tools=[LOOKUP, second_tool]).add_turns(1)
    assert chat.send(tools=[LOOKUP, second_tool | {"eager_input_streaming": False}]).status == 200
    assert get_note_causes(mock) == []
