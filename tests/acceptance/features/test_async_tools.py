"""Async tools: running and late results, the wait tool, and their place in the prefix."""

import json

import anthropic
import pytest
from anthropic.types.beta import BetaMessage

from support.api import (
    CONTEXT_BETA,
    HELLO,
    SEARCH_CALL,
    THREADS_BETA,
    WEB_SEARCH,
    get_bad_request_message,
    get_rejection,
    get_types,
    tool_result_block,
    tool_use_block,
)
from support.binding import BOUND
from support.client import (
    LOOKUP,
    MODEL,
    THINK,
    Chat,
    assistant_message,
    post_messages,
    send_request,
    system_message,
    text_block,
    tool_call,
    user_message,
)
from support.features import (
    CODE,
    COMPACT,
    FALLBACK,
    INLINE,
    ON_DEMAND,
    SUMMARIZE,
    THRESHOLD,
    assert_clean,
    build_context_edits,
    tool_addition,
    tool_definition,
    tool_removal,
)
from support.platforms import build_platform_request
from support.sdk import assert_strictly_valid, create_client
from support.verdicts import get_findings
from thinkcheck.mockserver import MockServer

WAIT = {"type": "wait_20261101", "name": "wait"}
TOOLS = [LOOKUP, WAIT]
WAIT_CALL = {"type": "tool_use", "name": "wait", "input": {}}
RECIPE = "docs/cookbook.md#run-a-tool-asynchronously"


def running_result(call_id="a", **fields):
    return tool_result_block(call_id, **{"content": "started", "status": "running"} | fields)


# The call `a` is running, and the model has ended its turn.
STARTED = [
    *HELLO,
    assistant_message([tool_use_block("a")]),
    user_message([running_result()]),
    assistant_message("Wait."),
]
FINISHED = [*STARTED, user_message([tool_result_block("a")])]


def start_call(mock, **fields):
    """Return a chat with a running result and a `wait` call with thinking, and the final result of the running call."""
    chat = Chat(mock, **{"tools": TOOLS} | fields)
    call_id = chat.add_turn(THINK, tool_call(word="owl"))[-1]["id"]
    chat.messages[-1] = user_message([running_result(call_id)])
    chat.add_turn(THINK, WAIT_CALL)
    return chat, tool_result_block(call_id)


def get_recipes(mock):
    return [(finding.cause, finding.recipe) for finding in mock.report().findings]


@pytest.mark.rule("Y1", "Y8")
@pytest.mark.parametrize(
    ("model", "is_supported"), [("opus-4-8", True), ("sonnet-5", True), ("opus-4-7", False), ("haiku-4-5", False)]
)
def test_only_recent_models_have_async_tools(mock, model, is_supported):
    rejection = get_rejection(post_messages(mock, FINISHED, tools=TOOLS, model=f"claude-{model}"))
    assert rejection is None if is_supported else "does not support async tools" in rejection


@pytest.mark.rule("Y1")
@pytest.mark.parametrize("platform", ["bedrock", "mantle", "vertex", "foundry", "converse"])
def test_every_platform_except_converse_has_async_tools(mock, platform):
    if platform == "converse":
        path, headers, body = build_platform_request(platform, additionalModelRequestFields={"tools": [WAIT]})
    else:
        path, headers, body = build_platform_request(platform, FINISHED, tools=TOOLS)
    response = send_request(mock.url + path, "POST", json.dumps(body).encode(), headers)
    assert b"does not support async tools" in response.body if platform == "converse" else response.status == 200


@pytest.mark.rule("Y2")
@pytest.mark.parametrize(
    ("tools", "expected"),
    [
        ([LOOKUP, WAIT | {"max_wait_seconds": 86_400}], None),
        ([LOOKUP, WAIT | {"max_wait_seconds": 0}], "greater than or equal to 1"),
        ([LOOKUP, WAIT | {"max_wait_seconds": 86_401}], "less than or equal to 86400"),
        ([LOOKUP, WAIT | {"name": "sleep"}], "Input should be 'wait'"),
        ([LOOKUP, LOOKUP | {"name": "wait"}], "needs an entry for the wait tool"),
        ([*TOOLS, LOOKUP | {"name": "wait"}], "Tool names must be unique"),
    ],
)
def test_wait_tool_definition_is_validated(mock, tools, expected):
    rejection = get_rejection(post_messages(mock, FINISHED, tools=tools))
    assert expected in rejection if expected else rejection is None


@pytest.mark.rule("Y3")
def test_forced_wait_is_an_ordinary_call(mock):
    fields = {"tools": TOOLS, "model": "claude-opus-5"}
    message = post_messages(mock, HELLO, tool_choice={"type": "tool", "name": "wait"}, **fields).json
    assert_strictly_valid(BetaMessage, message)
    assert (message["stop_reason"], message["content"][0]["name"]) == ("tool_use", "wait")
    unanswered = [*HELLO, assistant_message(message["content"]), user_message("More")]
    assert "without `tool_result`" in get_bad_request_message(post_messages(mock, unanswered, **fields))


@pytest.mark.rule("Y4", "Y16")
@pytest.mark.parametrize(
    ("before", "after", "is_equal"),
    [
        ({}, {"status": "completed"}, True),
        ({"is_error": True}, {"status": "failed"}, True),
        ({}, {"status": "failed"}, False),
    ],
)
def test_final_status_needs_no_wait_tool_and_equals_is_error(mock, before, after, is_equal):
    chat = Chat(mock, tools=[LOOKUP])
    call_id = chat.add_turn()[-1]["id"]
    chat.messages[2] = user_message([tool_result_block(call_id, **before)])
    chat.add_turn()
    chat.messages[2] = user_message([tool_result_block(call_id, **after)])
    assert chat.send().status == (200 if is_equal else 400)


@pytest.mark.rule("Y5", "Y6", "Y15")
@pytest.mark.parametrize("index", [0, 1])
def test_late_results_are_appended_content(mock, index):
    chat, final_result = start_call(mock)
    chat.messages[-1]["content"].insert(index, final_result | {"status": "running"})
    chat.add_turn(THINK, text_block("It is still running."))
    mock.script({"content": []})
    chat.messages.append(assistant_message(chat.send().content))
    chat.messages.append(user_message([final_result]))
    chat.add_turns(2)
    assert_clean(mock)


def case(rule, expected, messages, **fields):
    return pytest.param(messages, fields, expected, id=f"{rule} {expected[:30]}", marks=pytest.mark.rule(rule))


def with_result(**fields):
    return [*STARTED[:2], user_message([tool_result_block("a", **fields)])]


CUSTOM_WAIT = tool_definition(LOOKUP | {"name": "wait"})
ADVISOR = {"type": "advisor_20260301", "name": "advisor", "model": "claude-opus-4-7"}
PROGRAM = SEARCH_CALL | {"name": "code_execution"}
FROM_CODE = tool_use_block("a", caller={"type": "code_execution_20260120", "tool_id": PROGRAM["id"]})
REFERENCE = {"type": "tool_reference", "tool_name": "lookup"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
NOT_CUSTOM = "only when the call's tool is a custom tool that the request defines."


@pytest.mark.parametrize(
    ("messages", "fields", "expected"),
    [
        case(
            "Y7", "a request with a running or late result needs an entry for the wait tool", FINISHED, tools=[LOOKUP]
        ),
        case(
            "Y7",
            "must leave the wait tool available after its last message",
            [*FINISHED, system_message([tool_removal("wait")])],
        ),
        case("Y7", "must leave the wait tool available", [*FINISHED, system_message([CUSTOM_WAIT])]),
        case(
            "Y8", "uses async tools, which that model does not support", HELLO, fallbacks=[{"model": "claude-opus-4-7"}]
        ),
        case("Y8", "cannot be used as an advisor in a request that uses async tools", HELLO, tools=[WAIT, ADVISOR]),
        case("Y9", NOT_CUSTOM, FINISHED, tools=[WAIT]),
        case("Y9", NOT_CUSTOM, FINISHED, tools=[WAIT, {"type": "bash_20250124", "name": "lookup"}]),
        case(
            "Y9",
            "a `tool_result` for a call made by a program",
            [*HELLO, assistant_message([PROGRAM, FROM_CODE]), STARTED[2]],
            tools=[*TOOLS, CODE],
        ),
        case(
            "Y9",
            "messages.4.content.0: a `tool_result` that holds a `tool_reference` block",
            [*STARTED, user_message([tool_result_block("a", content=[REFERENCE])])],
        ),
        case("Y10", "`status` and `is_error` cannot be sent together", with_result(status="completed", is_error=False)),
        case("Y10", "Input should be 'running', 'completed' or 'failed'", with_result(status="done")),
        case("Y10", "content cannot be empty if `is_error` is true", with_result(status="failed", content=[])),
        case(
            "Y10", "all content must be type `text` if `is_error` is true", with_result(is_error=True, content=[IMAGE])
        ),
        case("Y11", "each tool_use must have a single result", [*STARTED[:3], FINISHED[-1]]),
        case("Y11", "each tool_use must have a single result", [*STARTED, STARTED[2], FINISHED[-1]]),
        case("Y11", "was sent after the call ended", [*FINISHED, *FINISHED[-2:]]),
        case("Y11", "unexpected `tool_use_id` found in `tool_result` blocks", [*with_result(), *FINISHED[-2:]]),
        case("Y11", "unexpected `tool_use_id` found in `tool_result` blocks", [*HELLO, STARTED[3], STARTED[2]]),
        case("Y11", "`tool_result` blocks must come before other content", [*STARTED, *HELLO, FINISHED[-1]]),
        case(
            "Y11",
            "`tool_result` blocks must come before other content",
            [*STARTED, user_message([text_block("Hi"), tool_result_block("a")])],
        ),
        case("Y12", "`compaction` cannot be used with a running or late `tool_result`", FINISHED, compaction=SUMMARIZE),
        case(
            "Y13", "the wait tool cannot be defined", [*HELLO, system_message([tool_definition(WAIT)])], tools=[LOOKUP]
        ),
    ],
)
def test_invalid_async_request_is_rejected(mock, messages, fields, expected):
    response = post_messages(mock, messages, **{"tools": TOOLS, "betas": [INLINE, FALLBACK, ON_DEMAND]} | fields)
    assert expected in get_bad_request_message(response)
    assert [kind for kind, _ in get_findings(mock)] == ["rejected"]


@pytest.mark.rule("Y13")
def test_withdrawn_tool_accepts_late_results_and_wait_can_be_restored(mock):
    removals = system_message([tool_removal("lookup"), tool_removal("wait")])
    messages = [*STARTED[:3], removals, *FINISHED[3:], system_message([tool_addition("wait")])]
    assert post_messages(mock, messages, tools=TOOLS, betas=[INLINE]).status == 200


@pytest.mark.rule("Y14")
def test_batch_rejects_async_tools_and_token_count_validates_them(mock):
    client, params = create_client(mock), {"model": MODEL, "max_tokens": 100}
    items = [
        {"messages": HELLO, "tools": TOOLS},
        {"messages": with_result(status="completed")},
        {"messages": with_result()},
    ]
    requests = [{"custom_id": str(index), "params": params | item} for index, item in enumerate(items)]
    batch = client.messages.batches.retrieve(client.messages.batches.create(requests=requests).id)
    results = {entry.custom_id: entry.result.type for entry in client.messages.batches.results(batch.id)}
    assert results == {"0": "errored", "1": "errored", "2": "succeeded"}
    assert client.messages.count_tokens(model=MODEL, messages=FINISHED, tools=TOOLS).input_tokens
    with pytest.raises(anthropic.BadRequestError, match="needs an entry for the wait tool"):
        client.messages.count_tokens(model=MODEL, messages=FINISHED, tools=[LOOKUP])


@pytest.mark.rule("Y14")
def test_context_edit_never_clears_an_async_call(mock):
    edit = {
        "type": "clear_tool_uses_20250919",
        **{key: {"type": "tool_uses", "value": 0} for key in ("trigger", "keep")},
    }
    messages = [*FINISHED, assistant_message([tool_use_block("b")]), user_message([tool_result_block("b")])]
    response = post_messages(mock, messages, tools=TOOLS, betas=[CONTEXT_BETA], **build_context_edits(edit))
    assert response.json["context_management"]["applied_edits"][0]["cleared_tool_uses"] == 1


@pytest.mark.rule("Y15")
def test_replacing_a_running_result_fails_later_thinking(mock):
    chat, final_result = start_call(mock)
    chat.messages[2] = user_message([final_result])
    assert BOUND in chat.send().error
    assert get_recipes(mock) == [("running-result-replaced", RECIPE)]
    assert "started" in mock.report().findings[0].message


@pytest.mark.rule("Y15")
def test_replacing_a_running_result_in_the_last_message_passes(mock):
    chat = Chat(mock, tools=TOOLS)
    call_id = chat.add_turn()[-1]["id"]
    mock.script({"content": []})
    chat.send([*chat.messages[:-1], user_message([running_result(call_id)])])
    chat.add_turns(2)
    assert_clean(mock)


@pytest.mark.rule("Y17")
@pytest.mark.parametrize(("before", "after"), [([], [WAIT]), ([WAIT], [WAIT | {"max_wait_seconds": 5}]), ([WAIT], [])])
def test_changing_the_wait_tool_fails_earlier_thinking(mock, before, after):
    chat = Chat(mock, tools=[LOOKUP, *before]).add_turns(1)
    assert BOUND in chat.send(tools=[LOOKUP, *after]).error
    assert get_recipes(mock) == [("tools-changed", RECIPE)]


@pytest.mark.rule("Y7")
def test_missing_wait_tool_has_its_own_cause(mock):
    post_messages(mock, FINISHED, tools=[LOOKUP])
    assert get_recipes(mock) == [("wait-tool-missing", RECIPE)]


def compact_during_call(mock):
    """Return a chat whose last reply has a `compaction` block at which a call is running, and its final result."""
    chat, final_result = start_call(mock, betas=[THRESHOLD], **build_context_edits(COMPACT))
    chat.add_turn({"type": "compaction"}, THINK, text_block("Still running."))
    return chat, final_result


@pytest.mark.rule("Y18")
@pytest.mark.parametrize("change", ["prune", "edit call", "edit result"])
def test_call_that_runs_at_a_compaction_stays_in_the_prefix(mock, change):
    chat, _ = compact_during_call(mock)
    chat.messages[0] = user_message("Other content before the block may change.")
    assert chat.send().status == 200
    if change == "prune":
        del chat.messages[1:5]
    elif change == "edit call":
        chat.messages[1]["content"][1]["input"] = {}
    else:
        chat.messages[2]["content"][0]["content"] = "50%"
    assert BOUND in chat.send().error
    assert get_recipes(mock) == [("running-call-pruned", "docs/cookbook.md#compact-while-a-tool-is-running")]


@pytest.mark.rule("Y18")
def test_ended_call_may_be_pruned_after_the_next_compaction(mock):
    chat, final_result = compact_during_call(mock)
    chat.messages[-1] = user_message([final_result])
    chat.add_turn({"type": "compaction"}, THINK, text_block("Done."))
    del chat.messages[:-2]
    chat.add_turn()
    assert_clean(mock)


@pytest.mark.rule("Y19")
def test_progress_update_precedes_a_wait_call():
    with MockServer(scenario="async-tool", tools=["lookup"]) as mock:
        thinking, betas = {"type": "adaptive", "display": "updates"}, ["thinking-display-updates-2026-08-18"]
        chat = Chat(mock, tools=TOOLS, thinking=thinking, betas=betas).add_turns(1)
        content = chat.add_turn()
        assert (get_types(content), content[-1]["name"]) == (["thinking", "thinking", "tool_use"], "wait")
        del content[1]
        assert chat.send().status == 400


@pytest.mark.rule("Y20")
@pytest.mark.parametrize(
    ("messages", "fields", "status"),
    [
        (STARTED[:3], {}, 200),
        (STARTED[:3], {"tools": [*TOOLS, WEB_SEARCH]}, 404),
        ([*HELLO, system_message([tool_definition(LOOKUP)]), *STARTED[1:3]], {"tools": [WAIT]}, 404),
        ([assistant_message([{"type": "compaction", "content": "So far."}]), *STARTED[:3]], {}, 404),
    ],
)
def test_thread_takes_a_late_result_unless_it_needs_the_full_history(mock, messages, fields, status):
    betas, fields = [THREADS_BETA, INLINE, ON_DEMAND], {"tools": TOOLS} | fields
    mock.script({"content": [THINK, text_block("Wait.")]})
    first = post_messages(mock, messages, thread={"type": "create"}, betas=betas, **fields).json
    thread = {"type": "continue", "previous_message_id": first["id"]}
    assert post_messages(mock, FINISHED[-1:], thread=thread, betas=betas).status == status
    history = [*messages, assistant_message(first["content"]), FINISHED[-1]]
    assert post_messages(mock, history, thread={"type": "create"}, betas=betas, **fields).status == 200
    assert get_findings(mock) == []


def run_async_agent(mock, *, replaces_results):
    """Answer each call with a running result, and deliver its final result when the model waits."""
    client, messages, running = create_client(mock), [user_message("go")], []
    while True:
        reply = client.messages.create(model=MODEL, max_tokens=4096, tools=TOOLS, messages=messages)
        results = []
        for call in (block for block in reply.content if block.type == "tool_use"):
            if call.name != "wait":
                running.append(running_result(call.id))
                results.append(running[-1])
                continue
            results.append(tool_result_block(call.id, content="The wait ended."))
            while running:
                result = running.pop()
                if replaces_results:
                    result.update(status="completed", content="found")
                else:
                    results.append(tool_result_block(result["tool_use_id"]))
        if not results:
            return
        messages += [reply.to_param(), user_message(results)]


def test_scenario_separates_a_correct_agent_from_one_that_replaces_results():
    with MockServer(scenario="async-tool", tools=["lookup"]) as mock:
        run_async_agent(mock, replaces_results=False)
        assert_clean(mock)
        mock.reset()
        with pytest.raises(anthropic.BadRequestError):
            run_async_agent(mock, replaces_results=True)
        assert get_findings(mock) == [("rejected", "running-result-replaced")]


def test_scenario_is_skipped_without_the_wait_tool():
    with MockServer(scenario="async-tool", tools=["lookup"]) as mock:
        Chat(mock, tools=[LOOKUP]).add_turns(3)
    assert (mock.report().status, mock.report().reason) == ("skipped", "The client does not declare the wait tool.")


@pytest.mark.filterwarnings("ignore:Tool .* not found in tool runner")
@pytest.mark.parametrize("stream", [False, True])
def test_sdk_tool_runner_with_async_results_is_intact(stream):
    """The SDK has types for async tools, but no helper that runs them, so the loop supplies the results."""
    with MockServer(scenario="async-tool", tools=["lookup"]) as mock:
        runner = create_client(mock).beta.messages.tool_runner(
            model=MODEL, max_tokens=4096, tools=TOOLS, messages=[user_message("go")], stream=stream
        )
        running_ids, names = [], []
        for step in runner:
            reply = step.get_final_message() if stream else step
            for call in (block for block in reply.content if block.type == "tool_use"):
                names.append(call.name)
                if call.name == "wait":
                    results = list(map(tool_result_block, [*running_ids, call.id]))
                else:
                    running_ids.append(call.id)
                    results = [running_result(call.id)]
                runner.append_messages(reply, user_message(results))
    assert names == ["lookup", "wait"]
    mock.assert_intact()


@pytest.mark.rule("Y6")
@pytest.mark.parametrize(("prompt", "expected"), [([], "end_turn"), ([text_block("Next")], "tool_use")])
def test_late_result_starts_a_tool_loop_only_with_a_prompt(prompt, expected):
    with MockServer(scenario="plain", tools=["lookup"]) as mock:
        chat, call_ids = Chat(mock, tools=TOOLS), []
        chat.messages.append(user_message("Start"))
        while (message := chat.send().json)["stop_reason"] == "tool_use":
            call_ids.append(message["content"][-1]["id"])
            chat.messages += [assistant_message(message["content"]), user_message([running_result(call_ids[-1])])]
        results = list(map(tool_result_block, call_ids))
        chat.messages += [assistant_message(message["content"]), user_message(results + prompt)]
        assert chat.send().json["stop_reason"] == expected


@pytest.mark.rule("Y11")
def test_second_result_in_one_turn_gets_the_async_recipe(mock):
    results = [user_message([running_result()]), user_message([tool_result_block("a")])]
    response = post_messages(mock, [*STARTED[:2], *results], tools=TOOLS)
    assert "each tool_use must have a single result" in get_bad_request_message(response)
    assert [finding.recipe for finding in mock.report().findings] == [RECIPE]
