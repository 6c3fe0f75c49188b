"""Resumption: paused replies, their tokens, and the thinking of a turn that spans several responses."""

import asyncio
import json
import time

import anthropic
import pytest
import time_machine
from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent

from support.api import (
    HELLO,
    SEARCH_CALL,
    SEARCH_RESULT,
    THREADS_BETA,
    WEB_SEARCH,
    get_bad_request_message,
    get_types,
    tool_result_block,
    with_cache_marker,
)
from support.binding import BOUND
from support.client import (
    BINDING_BETA,
    LOOKUP,
    MODEL,
    REDACTED,
    THINK,
    Chat,
    assistant_message,
    build_binding_fields,
    build_tool_results,
    post_messages,
    send_request,
    text_block,
    thinking_block,
    tool_call,
    user_message,
)
from support.features import FALLBACK, ON_DEMAND, PLOT, SUMMARIZE, assert_clean, get_error_code
from support.platforms import build_platform_request
from support.sdk import assert_strictly_valid, create_client
from support.verdicts import get_findings
from thinkcheck import cassettes
from thinkcheck.mockserver import DEFAULT_SCENARIOS, MockServer
from thinkcheck.wire.sse import accumulate_events

BETA = "resumption-2026-10-08"
ENABLED = {"type": "enabled"}
TEXT = text_block("One two three four five six seven eight.")
RECIPE = "docs/cookbook.md#resume-an-interrupted-turn"


def create_chat(mock, *betas, **fields):
    chat = Chat(mock, betas=[BETA, *betas], resumption=ENABLED, **fields)
    chat.messages.append(user_message("Question 1"))
    return chat


def get_message(response):
    assert response.status == 200, response.body
    return accumulate_events(response.events) if response.events else response.json


def pause_turn(chat, *content, **script):
    """Return the response that the script entry pauses. By default it stops inside its first text."""
    chat.mock.script({"content": list(content or (THINK, TEXT, THINK, TEXT))} | (script or {"cut_off": "text"}))
    return get_message(chat.send())


def resume_turn(chat, paused, blocks=None, **fields):
    """Resume `paused`, with `blocks` or else its content as the turn so far."""
    blocks = paused["content"] if blocks is None else blocks
    resumption = ENABLED | {"token": paused["stop_details"]["resumption"]["token"]}
    messages = [*chat.messages, *([assistant_message(blocks)] if blocks else [])]
    return chat.send(**{"messages": messages, "resumption": resumption} | fields)


def finish_turn(chat, content):
    results = build_tool_results(content)
    chat.messages += [assistant_message(content), results if results["content"] else user_message("More")]
    return chat.send()


def get_recipes(mock):
    return [(finding.cause, finding.recipe) for finding in mock.report().findings]


@pytest.mark.rule("R1")
def test_request_fields_are_validated(mock):
    assert post_messages(mock, HELLO, resumption=ENABLED).error == "resumption: Extra inputs are not permitted"
    assert get_findings(mock) == [("rejected", "beta-missing")]
    disabled = post_messages(mock, HELLO, betas=[BETA], resumption={"type": "disabled"}, server_timeout_minutes=15).json
    assert disabled["stop_details"] is None
    assert "incomplete_content" not in disabled
    assert "server_timeout_minutes" in post_messages(mock, HELLO, betas=[BETA], server_timeout_minutes=61).error


@pytest.mark.rule("R1")
@pytest.mark.parametrize(("platform", "status"), [("bedrock", 200), ("vertex", 200), ("converse", 400)])
def test_converse_has_no_resumption(mock, platform, status):
    extra_fields = {"additionalModelRequestFields": {"resumption": ENABLED, "anthropic_beta": [BETA]}}
    fields = extra_fields if platform == "converse" else {"resumption": ENABLED, "betas": [BETA]}
    path, headers, body = build_platform_request(platform, **fields)
    assert send_request(mock.url + path, "POST", json.dumps(body).encode(), headers).status == status


@pytest.mark.rule("R2", "R5", "R6", "R7", "R13")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("content", "cut_off", "complete_count", "field"),
    [
        ([THINK, TEXT, THINK, TEXT], "text", 1, "text"),
        ([THINK, TEXT], "text", 1, "text"),
        ([thinking_block("A long thought about owls."), TEXT], "thinking", 0, "thinking"),
        ([REDACTED, thinking_block("A long thought about owls."), TEXT], "thinking", 1, "thinking"),
        ([TEXT, THINK, tool_call(word="a long-eared owl")], "tool_use", 2, "partial_json"),
        ([THINK, tool_call(word="owl"), TEXT], "text", 2, "text"),
    ],
)
def test_paused_reply_continues_with_its_interrupted_block(mock, stream, content, cut_off, complete_count, field):
    chat = create_chat(mock, tools=[LOOKUP], stream=stream)
    paused = pause_turn(chat, *content, cut_off=cut_off)
    rest = get_message(resume_turn(chat, paused))
    for message in (paused, rest):
        assert_strictly_valid(BetaMessage, message)
    [item], block = paused["incomplete_content"], rest["content"][0]
    assert (paused["stop_reason"], paused["stop_details"]["type"]) == ("max_tokens", "max_tokens")
    assert get_types(paused["content"] + rest["content"]) == get_types(content)
    assert (len(paused["content"]), item["type"]) == (complete_count, f"incomplete_{cut_off}")
    full_text = json.dumps(block["input"]) if field == "partial_json" else block[field]
    assert full_text.startswith(item[field])
    assert 0 < len(item[field]) < len(full_text)
    assert item.get("tool_use_id") == block.get("id")
    stop_reason = "tool_use" if "tool_use" in get_types(content) else "end_turn"
    assert (rest["stop_details"], rest["incomplete_content"]) == ({"type": stop_reason}, [])
    assert finish_turn(chat, paused["content"] + rest["content"]).status == 200
    assert (mock.report().verdict, {note.cause for note in mock.report().notes}) == ("intact", {"injected-error"})


@pytest.mark.rule("R7")
@pytest.mark.parametrize("max_tokens", [1, 5, 12])
@pytest.mark.parametrize("scenario", ["adjacent-thinking", "blank-text", "interleaved-calls", "server-tool"])
def test_small_max_tokens_pauses_repeatedly_and_loses_nothing(scenario, max_tokens):
    with MockServer(scenario=scenario, tools=["lookup"]) as mock:
        chat = create_chat(mock, tools=[LOOKUP, {"type": "web_search_20260209", "name": "web_search"}])
        expected_types = get_types(chat.send().content)
        chat.fields["max_tokens"] = max_tokens
        message = chat.send().json
        blocks = message["content"]
        while message["stop_reason"] == "max_tokens":
            message = get_message(resume_turn(chat, message, blocks))
            blocks += message["content"]
        assert get_types(blocks) == expected_types
        assert finish_turn(chat, blocks).status == 200
    assert_clean(mock)


@pytest.mark.rule("R7")
def test_turn_without_a_remainder_gets_a_new_reply(mock):
    chat = create_chat(mock, tools=[LOOKUP], model="claude-opus-5", tool_choice={"type": "any"})
    paused = pause_turn(chat, tool_call(word="owl"), stop_reason="server_timeout")
    mock.script({"content": [TEXT]})
    rest = get_message(resume_turn(chat, paused))
    assert (rest["content"], rest["stop_reason"]) == ([TEXT], "tool_use")
    chat.fields["tool_choice"] = {"type": "tool", "name": "lookup"}
    paused = pause_turn(chat, tool_call(word="owl"), stop_reason="max_tokens")
    mock.reset()
    assert get_types(resume_turn(chat, paused).content)[0] == "thinking"


@pytest.mark.rule("R8", "R12")
def test_stream_marks_incomplete_blocks_and_replayed_deltas(mock):
    chat, thought = create_chat(mock, stream=True), "A long thought about owls."
    mock.script({"content": [REDACTED, thinking_block(thought), TEXT], "cut_off": "thinking"})
    first = chat.send()
    paused = get_message(first)
    second = resume_turn(chat, paused).events
    for event in first.events + second:
        if event["type"] != "ping":
            assert_strictly_valid(BetaRawMessageStreamEvent, event)
    assert first.events[0]["message"]["incomplete_content"] == []
    assert [event["incomplete"] for event in first.events if event["type"] == "content_block_stop"] == [False, True]
    assert b"signature_delta" not in first.body
    assert first.events[-2]["delta"]["stop_details"]["resumption"]["type"] == "available"
    deltas = [event for event in second if event["type"] == "content_block_delta" and event["index"] == 0]
    replayed, new = (
        "".join(event["delta"].get("thinking", "") for event in deltas if event["replayed"] is flag)
        for flag in (True, False)
    )
    assert (replayed, replayed + new) == (paused["incomplete_content"][0]["thinking"], thought)
    assert (deltas[-1]["delta"]["type"], deltas[-1]["replayed"]) == ("signature_delta", False)


@pytest.mark.rule("R3")
@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 999, "stream": True, "server_timeout_minutes": 20, "service_tier": "auto"},
        {"cache_control": {"type": "ephemeral"}, "tools": [LOOKUP, with_cache_marker(PLOT)], "container": "c"},
        {"thinking": build_binding_fields("drop_block")["thinking"], "system": [text_block("Be brief.")]},
    ],
)
def test_some_fields_may_change(mock, fields):
    chat = create_chat(mock, BINDING_BETA, tools=[LOOKUP, PLOT], system="Be brief.")
    assert resume_turn(chat, pause_turn(chat), **fields).status == 200


@pytest.mark.rule("R3", "R14")
@pytest.mark.parametrize(
    ("fields", "path", "detail"),
    [
        ({"system": "Be kind."}, "system", "kind"),
        ({"tools": [PLOT, LOOKUP]}, "tools", "only in order"),
        ({"tools": [dict(reversed(LOOKUP.items())), PLOT]}, "tools", "only in order"),
        ({"thinking": {"type": "adaptive", "display": "summarized"}}, "thinking", "summarized"),
        ({"model": "claude-opus-5-6"}, "model", "claude-opus-5-6"),
        ({"betas": [BETA, BINDING_BETA]}, "betas", BINDING_BETA),
        ({"metadata": {"user_id": "1"}}, "metadata", "differs"),
        ({"max_tokens": 0}, "max_tokens", "too low"),
    ],
)
def test_changed_field_fails_the_token_check(mock, fields, path, detail):
    chat = create_chat(mock, tools=[LOOKUP, PLOT], system="Be brief.")
    response = resume_turn(chat, pause_turn(chat), **fields)
    assert (get_error_code(response), response.error.partition(":")[0]) == ("resumption_request_changed", path)
    assert get_recipes(mock) == [("resumption-request-changed", RECIPE)]
    assert detail in mock.report().findings[0].message


@pytest.mark.rule("R2", "R14")
@pytest.mark.parametrize("change", ["prompt", "no blocks", "no thinking", "partial text"])
def test_changed_messages_fail_the_token_check(mock, change):
    chat = create_chat(mock, tools=[LOOKUP])
    paused = pause_turn(chat, THINK, tool_call(word="owl"), TEXT)
    blocks = {
        "no blocks": [],
        "no thinking": paused["content"][1:],
        "partial text": [*paused["content"], text_block(paused["incomplete_content"][0]["text"])],
    }
    if change == "prompt":
        chat.messages = [user_message("Edited")]
    assert get_error_code(resume_turn(chat, paused, blocks.get(change))) == "resumption_request_changed"
    finding = mock.report().findings[0]
    assert (finding.cause, finding.recipe) == ("resumption-request-changed", RECIPE)
    assert ("Edited" if change == "prompt" else "complete blocks") in finding.message


@pytest.mark.rule("R4", "R10")
def test_token_is_reusable_within_its_account():
    with MockServer(accounts={"other": "second"}) as mock:
        chat = create_chat(mock)
        paused = pause_turn(chat)
        content = resume_turn(chat, paused).content
        mock.reset()
        assert resume_turn(chat, paused).content == content
        assert get_error_code(resume_turn(chat, paused, headers={"x-api-key": "other"})) == "resumption_token_unusable"
        token = paused["stop_details"]["resumption"]["token"]
        for invalid in ("", token[:-8], paused["content"][0]["signature"]):
            response = resume_turn(chat, paused, resumption=ENABLED | {"token": invalid})
            assert get_error_code(response) == "resumption_token_invalid"
        assert set(get_recipes(mock)) == {("resumption-token-invalid", RECIPE)}


@pytest.mark.rule("R10")
def test_scripted_error_can_fail_a_resuming_request(mock):
    chat = create_chat(mock)
    paused = pause_turn(chat)
    mock.script(
        {"content": [text_block("Next turn")]}, {"error": {"status": 529, "code": "resumption_token_check_unavailable"}}
    )
    assert resume_turn(chat, paused).status == 529
    assert finish_turn(chat, paused["content"] + resume_turn(chat, paused).content).content == [text_block("Next turn")]


@pytest.mark.rule("R10", "R11")
@pytest.mark.parametrize("blocks", [[SEARCH_CALL], [SEARCH_CALL, SEARCH_RESULT]])
def test_pause_turn_needs_its_token_or_resumption_disabled(mock, blocks):
    chat = create_chat(mock, tools=[WEB_SEARCH])
    paused = pause_turn(chat, THINK, *blocks, stop_reason="pause_turn")
    assert get_error_code(resume_turn(chat, paused, resumption=ENABLED)) == "resumption_token_required"
    for fields in ({}, {"resumption": {"type": "disabled"}}):
        assert get_message(resume_turn(chat, paused, **fields))["stop_reason"] == "end_turn"


@pytest.mark.rule("R9", "R17")
@pytest.mark.parametrize(
    ("fields", "script", "expected"),
    [
        ({"model": "claude-opus-4-7"}, {"cut_off": "text"}, "unavailable"),
        ({"model": "claude-opus-4-8"}, {"cut_off": "text"}, "available"),
        ({"tools": [LOOKUP | {"strict": True}]}, {"cut_off": "text"}, "unavailable"),
        ({"model": "claude-opus-4-7", "tools": [WEB_SEARCH]}, {"content": [SEARCH_CALL]}, "available"),
        ({"compaction": SUMMARIZE}, {"content": [], "stop_reason": "max_tokens"}, "unavailable"),
        ({}, {"content": [], "stop_reason": "refusal"}, "unavailable"),
    ],
)
def test_some_stops_have_no_token(mock, fields, script, expected):
    mock.script(script)
    message = create_chat(mock, ON_DEMAND, **fields).send().json
    assert_strictly_valid(BetaMessage, message)
    assert message["stop_details"]["resumption"]["type"] == expected


@pytest.mark.rule("R9")
def test_token_count_includes_the_interrupted_block_and_a_batch_has_no_resumption(mock):
    chat, messages = create_chat(mock), create_client(mock).beta.messages
    paused = pause_turn(chat, text_block("word " * 800), cut_off="text")
    resumption, request = (
        ENABLED | {"token": paused["stop_details"]["resumption"]["token"]},
        {"model": MODEL, "messages": chat.messages},
    )
    counts = [
        messages.count_tokens(**request, betas=[BETA], resumption=value).input_tokens for value in (ENABLED, resumption)
    ]
    assert counts[1] - counts[0] == len(paused["incomplete_content"][0]["text"]) // 4 + 1
    params = [request | {"max_tokens": 1, "resumption": value} for value in (ENABLED, resumption)]
    batch = messages.batches.create(
        requests=[{"custom_id": str(index), "params": value} for index, value in enumerate(params)], betas=[BETA]
    )
    messages.batches.retrieve(batch.id)
    results = {entry.custom_id: entry.result for entry in messages.batches.results(batch.id)}
    assert (results["0"].message.stop_details, results["1"].type) == (None, "errored")


@pytest.mark.rule("R6", "R12")
@pytest.mark.parametrize("cause", ["signature-missing", "invalid-request"])
def test_storing_the_incomplete_block_is_rejected(mock, cause):
    chat = create_chat(mock)
    paused = pause_turn(chat, thinking_block("A long thought."), TEXT, cut_off="thinking")
    [item] = paused["incomplete_content"]
    stored = item if cause == "invalid-request" else item | {"type": "thinking", "signature": ""}
    assert finish_turn(chat, [stored, *resume_turn(chat, paused).content]).status == 400
    assert [recipe for _, recipe in get_recipes(mock)] == [RECIPE]


@pytest.mark.rule("R13")
def test_adjacent_thinking_of_two_responses_is_one_run(mock):
    chat = create_chat(mock)
    paused = pause_turn(chat, REDACTED, THINK, TEXT, cut_off="thinking")
    rest = resume_turn(chat, paused).content
    assert finish_turn(chat.fork(), paused["content"] + rest).status == 200
    assert "cannot be modified" in get_bad_request_message(finish_turn(chat, rest))


@pytest.mark.rule("R13")
def test_responses_may_be_stored_as_separate_messages_but_not_without_thinking(mock):
    chat = create_chat(mock)
    paused = pause_turn(chat, THINK, text_block("First."), tool_call(word="owl"), cut_off="tool_use")
    rest, separate = resume_turn(chat, paused).content, chat.fork()
    separate.messages.append(assistant_message(paused["content"]))
    assert finish_turn(separate, rest).status == 200
    assert mock.report().verdict == "intact"
    assert finish_turn(chat, paused["content"][1:] + rest).status == 200
    assert get_findings(mock) == [("lost", "thinking-dropped")]


@pytest.mark.rule("R15")
def test_setting_that_drops_other_blocks_fails_the_token_check():
    with MockServer(account="allow") as mock:
        chat = create_chat(mock, BINDING_BETA).add_turns(1)
        chat.fields["system"] = "Changed"
        paused = pause_turn(chat, TEXT, cut_off="text")
        assert resume_turn(chat, paused).status == 200
        response = resume_turn(chat, paused, thinking=build_binding_fields("drop_block")["thinking"])
    assert get_error_code(response) == "resumption_request_changed"


@pytest.mark.rule("R16")
@pytest.mark.parametrize("kept", ["nothing", "complete blocks", "interrupted text"])
def test_turn_may_be_abandoned(mock, kept):
    chat = create_chat(mock, tools=[LOOKUP]).add_turns(2)
    paused = pause_turn(chat, THINK, tool_call(word="owl"), TEXT)
    partial_text = [text_block(paused["incomplete_content"][0]["text"])] if kept == "interrupted text" else []
    if kept == "nothing":
        chat.messages.append(user_message("Never mind"))
    else:
        assert finish_turn(chat, paused["content"] + partial_text).status == 200
    chat.add_turns(2)
    mock.assert_intact()


@pytest.mark.rule("R16")
@pytest.mark.parametrize("defect", ["text twice", "text in pieces", "last response only"])
def test_wrongly_joined_turn_fails_its_later_thinking(mock, defect):
    chat = create_chat(mock)
    paused = pause_turn(chat, THINK, tool_call(word="owl"), TEXT, THINK, TEXT)
    text, *rest = resume_turn(chat, paused).content
    partial = paused["incomplete_content"][0]["text"]
    blocks = {
        "text twice": [*paused["content"], text_block(partial + text["text"])],
        "text in pieces": [*paused["content"], text_block(partial), text_block(text["text"].removeprefix(partial))],
        "last response only": [text],
    }
    assert BOUND in finish_turn(chat, blocks[defect] + rest).error
    assert {recipe for _, recipe in get_recipes(mock)} == {RECIPE}


@pytest.mark.rule("R18")
def test_fallback_keeps_every_complete_block(mock):
    chat = create_chat(mock, FALLBACK, fallbacks="default", tools=[LOOKUP])
    content = chat.add_turn(THINK, tool_call(word="owl"), {"type": "fallback"}, THINK, tool_call(word="elk"))
    assert get_types(content) == ["thinking", "tool_use", "fallback", "thinking", "tool_use"]
    chat.messages[-1] = user_message([tool_result_block(content[-1]["id"])])
    chat.add_turns(2)
    assert_clean(mock)
    del chat.fields["resumption"]
    assert "without `tool_result`" in chat.send(betas=[FALLBACK]).error


@pytest.mark.rule("R10", "R19")
def test_thread_resumes_with_no_messages_or_with_its_full_history(mock):
    chat = create_chat(mock, THREADS_BETA, tools=[LOOKUP], thread={"type": "create"})
    paused = pause_turn(chat, THINK, tool_call(word="owl"), TEXT)
    content = resume_turn(chat, paused).content
    assert resume_turn(chat, paused, thread=None, betas=[BETA]).content == content
    del chat.fields["tools"]
    fields = {"messages": [], "thread": {"type": "continue", "previous_message_id": paused["id"]}}
    assert get_error_code(chat.send(**fields)) == "resumption_token_required"
    rest = get_message(resume_turn(chat, paused, **fields))
    assert rest["content"] == content
    thread = {"type": "continue", "previous_message_id": rest["id"]}
    assert chat.send([build_tool_results(paused["content"])], thread=thread).status == 200


@anthropic.beta_tool
def lookup(word: str) -> str:
    """Look a word up."""
    return "found"


def create_resuming_client(mock):
    return create_client(mock).with_middleware(anthropic.BetaAutoResumeMiddleware(max_resumes=100))


def run_prompts(send_messages):
    messages = []
    for prompt in ("go", "again"):
        next_message = user_message(prompt)
        while next_message["content"]:
            reply = send_messages([*messages, next_message])
            messages += [next_message, reply.to_param()]
            next_message = build_tool_results(reply.to_dict()["content"])


def run_create(mock, fields):
    run_prompts(
        lambda messages: create_resuming_client(mock).beta.messages.create(messages=messages, tools=[LOOKUP], **fields)
    )


def run_stream(mock, fields):
    def send_messages(messages):
        with create_resuming_client(mock).beta.messages.stream(messages=messages, tools=[LOOKUP], **fields) as stream:
            text, reply = "".join(stream.text_stream), stream.get_final_message()
        assert text == "".join(block.text for block in reply.content if block.type == "text")
        return reply

    run_prompts(send_messages)


def run_async_stream(mock, fields):
    middleware = [anthropic.BetaAutoResumeMiddleware(max_resumes=100)]
    client = anthropic.AsyncAnthropic(api_key="dummy", base_url=mock.url, middleware=middleware)

    async def send_messages(messages):
        async with client.beta.messages.stream(messages=messages, tools=[LOOKUP], **fields) as stream:
            return await stream.get_final_message()

    with asyncio.Runner() as runner:
        run_prompts(lambda messages: runner.run(send_messages(messages)))
        runner.run(client.close())


def run_tool_runner(mock, fields, **options):
    create_resuming_client(mock).beta.messages.tool_runner(
        messages=[user_message("go")], tools=[lookup], **fields, **options
    ).until_done()


def run_streaming_tool_runner(mock, fields):
    run_tool_runner(mock, fields, stream=True)


@pytest.mark.parametrize(
    "run_client", [run_create, run_stream, run_async_stream, run_tool_runner, run_streaming_tool_runner]
)
@pytest.mark.parametrize(
    ("scenario", "max_tokens"), [("resumption", 4096), ("interleaved", 10), ("cut-off-thinking", 4096)]
)
def test_sdk_auto_resume_is_intact(run_client, scenario, max_tokens):
    with MockServer(scenario=scenario, tools=["lookup"]) as mock:
        run_client(
            mock, {"model": MODEL, "max_tokens": max_tokens, "thinking": {"type": "adaptive", "display": "summarized"}}
        )
        assert any(entry.request.body["resumption"].get("token") for entry in mock.journal())
    mock.assert_intact()


@pytest.mark.parametrize("stream", [False, True])
def test_sdk_tool_runner_resumes_on_a_thread(mock, stream):
    run_tool_runner(mock, {"model": MODEL, "max_tokens": 6}, stream=stream)
    assert [entry for entry in mock.journal() if entry.request.body["messages"] == []]
    assert {entry.status for entry in mock.journal()} == {200}
    assert get_findings(mock) == []


@pytest.mark.parametrize("run_client", [run_create, run_stream])
def test_resumed_turns_are_recorded_audited_and_replayed(run_client, tmp_path):
    path, fields = tmp_path / "cassette.json", {"model": MODEL, "max_tokens": 4096}
    with (
        MockServer(scenario="resumption", tools=["lookup"]) as mock,
        cassettes.record(path, upstream=mock.url) as recorder,
    ):
        run_client(recorder, fields)
    assert [(result.report.verdict, result.report.notes) for result in cassettes.audit(path)] == [("intact", [])]
    with cassettes.replay(path) as player:
        run_client(player, fields)
    player.assert_intact()


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"resumption": {"type": "disabled"}}, "The client does not enable `resumption`."),
        ({"tools": [LOOKUP | {"strict": True}]}, "With a strict tool, a reply cannot pause inside a block."),
        ({}, "The client did not resume a paused turn with its token."),
    ],
)
def test_scenario_is_skipped_for_a_client_that_does_not_resume(fields, reason):
    assert "resumption" in DEFAULT_SCENARIOS
    with MockServer(scenario="resumption", tools=[]) as mock:
        create_chat(mock).send(**fields)
    assert (mock.report().status, mock.report().reason) == ("skipped", reason)


@pytest.mark.rule("R4")
@pytest.mark.parametrize(
    ("scenario", "hours", "code"), [(None, 23, None), (None, 25, "resumption_token_unusable"), ("clock", 25, None)]
)
def test_token_expires_after_a_day(scenario, hours, code):
    with MockServer(scenario=scenario) as mock:
        chat = create_chat(mock)
        paused = pause_turn(chat)
        with time_machine.travel(time.time() + hours * 3600):
            response = resume_turn(chat, paused)
    assert (None if response.status == 200 else get_error_code(response)) == code


@pytest.mark.rule("R3")
def test_user_profile_may_not_change(mock):
    chat = create_chat(mock, headers={"anthropic-user-profile-id": "uprof_1"})
    paused = pause_turn(chat)
    assert resume_turn(chat, paused).status == 200
    response = resume_turn(chat, paused, headers={"anthropic-user-profile-id": "uprof_2"})
    assert get_error_code(response) == "resumption_request_changed"


@pytest.mark.rule("R2")
@pytest.mark.parametrize("content", [(THINK, TEXT), (THINK, TEXT, THINK, TEXT), (THINK, tool_call(), TEXT)])
def test_missing_token_gets_the_resumption_recipe(mock, content):
    chat = create_chat(mock, tools=[LOOKUP])
    assert resume_turn(chat, pause_turn(chat, *content), resumption=ENABLED).status == 400
    assert [recipe for _, recipe in get_recipes(mock)] == [RECIPE]


@pytest.mark.rule("R13", "R16")
@pytest.mark.parametrize("content", [(THINK, text_block("On {mark}, one two three.")), (THINK, TEXT, THINK, TEXT)])
def test_turn_without_its_paused_response_is_a_loss(mock, content):
    chat = create_chat(mock)
    last_blocks = resume_turn(chat, pause_turn(chat, *content)).content
    assert chat.send([*chat.messages, assistant_message(last_blocks), user_message("Next")]).status == 200
    assert [(finding.kind, finding.recipe) for finding in mock.report().findings] == [("lost", RECIPE)]


def resume_until_done(chat, **fields):
    """Add a whole turn and the next prompt to `chat`, and return the turn's responses."""
    messages = [get_message(chat.send(**fields))]
    while messages[-1]["stop_reason"] in ("max_tokens", "server_timeout"):
        assert len(messages) < 20
        blocks = [block for message in messages for block in message["content"]]
        messages.append(get_message(resume_turn(chat, messages[-1], blocks, **fields)))
    blocks = [block for message in messages for block in message["content"]]
    chat.messages += [assistant_message(blocks), user_message(f"Question {len(chat.messages)}")]
    return messages


@pytest.mark.rule("R7")
def test_replayed_output_is_not_counted_again(mock):
    (whole,) = resume_until_done(create_chat(mock))
    counts = [message["usage"]["output_tokens"] for message in resume_until_done(create_chat(mock), max_tokens=3)]
    assert max(counts) == 3
    assert sum(counts) == whole["usage"]["output_tokens"]


def test_padding_of_context_pressure_causes_no_pause():
    with MockServer(scenario="context-pressure", tools=[]) as mock:
        chat = create_chat(mock)
        assert [len(resume_until_done(chat)) for _ in range(2)] == [1, 1]


def test_resuming_request_is_no_new_prompt():
    with MockServer(scenario="context-overflow", tools=[]) as mock:
        chat = create_chat(mock)
        assert all(len(resume_until_done(chat, max_tokens=5)) > 2 for _ in range(2))
        assert "prompt is too long" in get_bad_request_message(chat.send())


def test_pauses_do_not_skip_the_templates_of_a_scenario():
    tools = [{"type": "wait_20261101", "name": "wait"}, LOOKUP]
    with MockServer(scenario="async-tool", tools=["lookup"]) as mock:
        chat, names = create_chat(mock, tools=tools), []
        for _ in range(2):
            resume_until_done(chat, max_tokens=9)
            blocks = chat.messages[-2]["content"]
            chat.messages[-1] = build_tool_results(blocks)
            names.append(blocks[-1]["name"])
    assert names == ["lookup", "wait"]


@pytest.mark.rule("R13")
def test_run_without_its_paused_response_gets_the_resumption_recipe():
    with MockServer(scenario="adjacent-thinking", tools=[]) as mock:
        chat = create_chat(mock)
        _, *later_responses = resume_until_done(chat, max_tokens=12)
        chat.messages[-2] = assistant_message([block for message in later_responses for block in message["content"]])
        assert "cannot be modified" in get_bad_request_message(chat.send())
    assert get_recipes(mock) == [("thinking-dropped", RECIPE)]
