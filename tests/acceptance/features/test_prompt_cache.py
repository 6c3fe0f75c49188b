"""Prompt caching: entries, invalidation, usage and `diagnostics`."""

import base64
import json
import re
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from anthropic.types.beta import BetaMessage

from support.api import (
    CONTEXT_BETA,
    DOCUMENT,
    EFFORT_BETA,
    THREADS_BETA,
    WEB_SEARCH,
    get_bad_request_message,
    tool_result_block,
    tool_use_block,
    with_cache_marker,
)
from support.cli import run_thinkcheck
from support.client import (
    LOOKUP,
    THINK,
    Chat,
    assistant_message,
    build_binding_fields,
    post_messages,
    send_request,
    system_message,
    text_block,
    user_message,
)
from support.features import (
    CLEAR_AT,
    INLINE,
    PLOT,
    TOOL_CHANGES,
    assert_clean,
    build_context_edits,
    tool_addition,
    tool_definition,
    with_defer_loading,
)
from support.platforms import CACHE_POINT, build_platform_request, post_to_platform
from thinkcheck import cassettes
from thinkcheck.binding import cache_keys
from thinkcheck.mockserver import MockServer, NotIntact
from thinkcheck.pipeline import prompt_cache
from thinkcheck.wire.sse import accumulate_events

AUTOMATIC = {"type": "ephemeral"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
# It accepts a forced tool, thinking with a budget and no thinking. It does not check prefixes.
OLD_MODEL = "claude-sonnet-4-6"


def build_text(token_count, word="owl"):
    return text_block(f"{word} " * token_count)


LARGE_TOOL = LOOKUP | {"description": build_text(2000)["text"]}


class Counts(NamedTuple):
    read: int
    written: int
    uncached: int


def get_counts(response):
    assert response.status == 200, response.body
    usage = response.json["usage"]
    return Counts(usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"], usage["input_tokens"])


def get_thousands(response):
    """Return the tokens read and written, in thousands. The tests' blocks are multiples of that size."""
    return tuple(round(count / 1000) for count in get_counts(response)[:2])


def send_sections(mock, **fields):
    """Send a request with a breakpoint after 2,000 tokens each of `tools`, `system` and `messages`."""
    defaults = {
        "model": OLD_MODEL,
        "tools": [PLOT, with_cache_marker(LARGE_TOOL)],
        "system": [with_cache_marker(build_text(2000))],
        "messages": [user_message([with_cache_marker(build_text(2000))])],
    }
    return post_messages(mock, **defaults | fields)


def create_cached_chat(mock, **fields):
    chat = Chat(mock, cache_control=AUTOMATIC, **fields)
    chat.messages.append(user_message([build_text(5000)]))
    return chat


def get_misses(mock):
    return [note for note in mock.report().notes if note.cause == "cache-miss"]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(prompt_cache, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


@pytest.mark.rule("C1", "C20", "A96")
def test_repeated_request_reads_what_the_first_wrote(mock):
    fields = {"system": [with_cache_marker(build_text(2000))], "messages": [user_message([build_text(1000)])]}
    first, second = (post_messages(mock, **fields) for _ in range(2))
    written, uncached = get_counts(first)[1:]
    assert get_thousands(first) == (0, 2)
    assert get_counts(second) == (written, 0, uncached)
    body = json.dumps({"model": "claude-opus-5-5", **fields}).encode()
    headers = {"x-api-key": "dummy", "anthropic-version": "2023-06-01"}
    count = send_request(mock.url + "/v1/messages/count_tokens", "POST", body, headers).json["input_tokens"]
    assert count == written + uncached
    assert first.json["usage"]["cache_creation"] == {
        "ephemeral_5m_input_tokens": written,
        "ephemeral_1h_input_tokens": 0,
    }


@pytest.mark.rule("C1")
def test_only_breakpoints_write_entries(mock):
    post_messages(mock, [user_message([build_text(2000), with_cache_marker(text_block("One"))])])
    response = post_messages(mock, [user_message([build_text(2000), with_cache_marker(text_block("Two"))])])
    assert get_thousands(response) == (0, 2)


def test_request_without_reply_writes_nothing(mock):
    mock.script({"error": {"status": 529}})
    assert send_sections(mock).status == 529
    assert send_sections(mock, temperature=7).status == 400
    assert get_thousands(send_sections(mock)) == (0, 6)


@pytest.mark.rule("C20")
def test_stream_reports_counts_in_message_start(mock):
    written = get_counts(send_sections(mock)).written
    events = send_sections(mock, stream=True).events
    for usage in (events[0]["message"]["usage"], events[-2]["usage"]):
        assert (usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]) == (written, 0)


def test_scripted_input_tokens_are_reported_unchanged(mock):
    mock.script({"content": [text_block("Hi")], "input_tokens": 150_000})
    assert get_counts(send_sections(mock)) == (0, 0, 150_000)


@pytest.mark.rule("C2")
@pytest.mark.parametrize(("added_count", "expected"), [(19, (2, 0)), (20, (0, 2))])
def test_breakpoint_looks_back_20_positions(mock, added_count, expected):
    post_messages(mock, [user_message([build_text(2000)])], cache_control=AUTOMATIC)
    blocks = [build_text(2000), *[text_block("a")] * added_count]
    assert get_thousands(post_messages(mock, [user_message(blocks)], cache_control=AUTOMATIC)) == expected


@pytest.mark.rule("C2", "C5", "C9")
def test_parallel_calls_are_one_position_only_on_the_claude_api(mock):
    ids = [f"call_{number}" for number in range(15)]
    first = [user_message([build_text(5000)])]
    second = [
        *first,
        assistant_message(list(map(tool_use_block, ids))),
        user_message(list(map(tool_result_block, ids))),
    ]
    assert [get_thousands(post_messages(mock, part, cache_control=AUTOMATIC))[0] for part in (first, second)] == [0, 5]
    for messages in (first, second):
        path, headers, body = build_platform_request("bedrock", messages, cache_control=AUTOMATIC)
        counts = get_counts(send_request(mock.url + path, "POST", json.dumps(body).encode(), headers))
        assert counts.read == 0
        assert counts.written > 5000


def test_converse_reports_cache_counts(mock):
    path, headers, body = build_platform_request("converse", system=[{"text": build_text(2000)["text"]}, CACHE_POINT])
    first, second = (send_request(mock.url + path, "POST", json.dumps(body).encode(), headers).json for _ in range(2))
    written = first["usage"]["cacheWriteInputTokens"]
    assert second["usage"]["cacheReadInputTokens"] == written > 2000
    assert first["usage"]["cacheDetails"] == [{"inputTokens": written, "ttl": "5m"}]
    assert first["usage"]["totalTokens"] == second["usage"]["totalTokens"]


@pytest.mark.rule("C3", "C7")
def test_invalid_breakpoints_are_rejected(mock):
    short, long = with_cache_marker(text_block("a")), with_cache_marker(text_block("b"), "1h")
    assert "maximum of 4" in get_bad_request_message(post_messages(mock, [user_message([short] * 5)]))
    assert "must not come after" in get_bad_request_message(post_messages(mock, [user_message([short, long])]))


@pytest.mark.rule("C4")
def test_automatic_breakpoint_follows_the_conversation(mock):
    chat, cached_count = create_cached_chat(mock, tools=[LOOKUP]), 0
    for _ in range(4):
        counts = get_counts(chat.send())
        assert (counts.read, counts.written > 0, counts.uncached < 5) == (cached_count, True, True)
        cached_count += counts.written
        chat.add_turn()
    assert_clean(mock)


@pytest.mark.rule("C6")
@pytest.mark.parametrize(("ttl", "lifetime"), [("5m", 300), ("1h", 3600)])
def test_entry_expires_after_its_last_use(mock, clock, ttl, lifetime):
    results = []
    for delay in (0, lifetime - 1, lifetime - 1, lifetime + 1):
        clock.seconds += delay
        results.append(get_thousands(post_messages(mock, [user_message([with_cache_marker(build_text(2000), ttl)])])))
    assert results == [(0, 2), (2, 0), (2, 0), (0, 2)]


@pytest.mark.rule("C6")
def test_read_keeps_the_ttl_of_an_entry(mock, clock):
    results = []
    for delay, ttl in ((0, "5m"), (1, "1h"), (301, "1h")):
        clock.seconds += delay
        results.append(get_thousands(post_messages(mock, [user_message([with_cache_marker(build_text(2000), ttl)])])))
    assert results == [(0, 2), (2, 0), (0, 2)]


@pytest.mark.rule("C8")
@pytest.mark.parametrize(
    ("minimum", "models"),
    [
        (512, "fable-5 mythos-5-1 fable-5-2 opus-5 opus-5-5 opus-5-6 sonnet-5-5 sonnet-5-6 haiku-5-5"),
        (1024, "opus-4-8 sonnet-5 sonnet-4-6"),
        (2048, "opus-4-7 mythos-preview"),
        (4096, "opus-4-6 opus-4-5 haiku-4-5"),
    ],
)
def test_prefix_below_the_minimum_is_not_cached(mock, minimum, models):
    for model in models.split():
        for size in (minimum - 20, minimum):
            messages = [user_message([with_cache_marker(build_text(size)), build_text(100)])]
            counts = get_counts(post_messages(mock, messages, model=f"claude-{model}"))
            assert (counts.read, counts.written > 0) == (0, size == minimum), model


@pytest.mark.rule("C9")
def test_models_accounts_and_workspaces_have_separate_caches():
    with MockServer(accounts={"other": "second", "same": "default"}) as mock:
        send_sections(mock)
        assert get_thousands(send_sections(mock, headers={"x-api-key": "same"})) == (6, 0)
        assert get_thousands(send_sections(mock, headers={"x-api-key": "other"})) == (0, 6)
        assert get_thousands(send_sections(mock, model="claude-opus-5")) == (0, 6)
        assert get_thousands(send_sections(mock.in_workspace("other"))) == (0, 6)


@pytest.mark.rule("C10")
def test_zero_max_tokens_warms_the_cache(mock):
    assert send_sections(mock, max_tokens=0).content == []
    assert get_thousands(send_sections(mock)) == (6, 0)


REORDERED_SCHEMA = dict(reversed(LOOKUP["input_schema"].items()))
MARKED_TOOL, MARKED_TEXT = with_cache_marker(LARGE_TOOL), with_cache_marker(build_text(2000))


def case(rule, name, read_count, **fields):
    return pytest.param(fields, read_count, id=name, marks=pytest.mark.rule(rule))


@pytest.mark.parametrize(
    ("fields", "read_count"),
    [
        case("C11", "tool edited", 0, tools=[PLOT | {"description": "Plot."}, MARKED_TOOL]),
        case("C11", "tool order", 0, tools=[LARGE_TOOL, with_cache_marker(PLOT)]),
        case("C11", "schema key order", 0, tools=[PLOT | {"input_schema": REORDERED_SCHEMA}, MARKED_TOOL]),
        case("C11", "field order", 6, tools=[dict(reversed(PLOT.items())), MARKED_TOOL]),
        case("C12", "system", 2, system=[with_cache_marker(build_text(2000, "elk"))]),
        case("C12", "speed", 2, speed="fast"),
        case("C12", "web search", 2, tools=[WEB_SEARCH, PLOT, MARKED_TOOL]),
        case(
            "C12", "citations", 2, messages=[user_message([MARKED_TEXT, DOCUMENT | {"citations": {"enabled": True}}])]
        ),
        case("C12", "attribution", 6, system=[text_block("x-anthropic-billing-header: 1"), MARKED_TEXT]),
        case("C13", "tool_choice", 4, tool_choice={"type": "any"}),
        case("C13", "parallel", 4, tool_choice={"type": "auto", "disable_parallel_tool_use": True}),
        case("C13", "image", 4, messages=[user_message([MARKED_TEXT, IMAGE])]),
        case("C14", "thinking", 4, thinking={"type": "adaptive"}),
        case("C14", "effort", 4, output_config={"effort": "low"}),
        case("C14", "defaults", 6, thinking={"type": "disabled"}, output_config={"effort": "high"}, speed="standard"),
        case("C16", "deferred tool", 6, tools=[with_defer_loading(PLOT | {"name": "draw"}), PLOT, MARKED_TOOL]),
        case("C19", "markers moved", 6, tools=[PLOT, LARGE_TOOL], system=[build_text(2000)]),
        case("C19", "string", 6, messages=[user_message(MARKED_TEXT["text"])], cache_control=AUTOMATIC),
        case("C19", "whitespace", 4, messages=[user_message([MARKED_TEXT | {"text": MARKED_TEXT["text"].strip()}])]),
        case("C19", "blank block", 4, messages=[user_message([text_block("\n"), MARKED_TEXT])]),
    ],
)
def test_change_invalidates_entries_from_its_section_on(mock, fields, read_count):
    send_sections(mock)
    assert get_thousands(send_sections(mock, **fields)) == (read_count, 6 - read_count)


@pytest.mark.rule("C14")
def test_budget_invalidates_messages_and_display_does_not(mock):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    send_sections(mock, thinking=thinking)
    assert get_thousands(send_sections(mock, thinking=thinking | {"display": "omitted"})) == (6, 0)
    assert get_thousands(send_sections(mock, thinking=thinking | {"budget_tokens": 2048})) == (4, 2)


def create_thinking_chat(mock, **fields):
    """Return a chat whose second request cached 5,000 tokens, then a reply with thinking, then 3,000 tokens."""
    chat = create_cached_chat(mock, **fields)
    chat.add_turn(THINK, text_block("Yes."))
    chat.messages[-1] = user_message([build_text(3000)])
    return chat


@pytest.mark.rule("C15", "A97")
def test_dropped_thinking_changes_the_key_from_its_position(mock):
    chat = create_thinking_chat(mock)
    chat.send(model="claude-opus-5")
    chat.messages[1]["content"] = chat.messages[1]["content"][1:]
    # The API drops what the model cannot read, which equals a request without it.
    assert get_thousands(chat.send(model="claude-opus-5")) == (8, 0)


@pytest.mark.rule("C15", "A97")
def test_cleared_thinking_changes_the_key_from_its_position(mock):
    edits = build_context_edits({"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 2}})
    chat = create_thinking_chat(mock, betas=[CONTEXT_BETA], **edits)
    chat.add_turn()
    assert get_thousands(chat.send()) == (5, 3)
    assert [miss.message.splitlines()[0] for miss in get_misses(mock)] == [
        "the prompt cache missed because a context edit cleared a block"
    ]


@pytest.mark.rule("A97")
def test_cleared_tool_result_changes_the_key_once(mock):
    edit = {"type": "clear_tool_uses_20250919", "trigger": {"type": "tool_uses", "value": 1}}
    edit["keep"] = {"type": "tool_uses", "value": 1}
    chat = create_cached_chat(mock, betas=[CONTEXT_BETA], **build_context_edits(edit))
    results = []
    for call_id in (None, "first", "second", None):
        if call_id:
            result = tool_result_block(call_id, content=build_text(2000)["text"])
            chat.messages += [assistant_message([tool_use_block(call_id)]), user_message([result])]
        results.append(get_thousands(chat.send()))
    assert results == [(0, 5), (5, 2), (5, 2), (7, 0)]


@pytest.mark.rule("C15")
def test_haiku_4_5_removes_the_thinking_of_finished_turns(mock):
    chat = create_thinking_chat(mock, model="claude-haiku-4-5", thinking={"type": "enabled", "budget_tokens": 1024})
    chat.send()
    assert get_thousands(chat.send([chat.messages[0], assistant_message("Yes."), chat.messages[2]])) == (8, 0)
    assert get_misses(mock) == []


@pytest.mark.rule("C16")
@pytest.mark.parametrize(
    "message",
    [
        system_message("Be brief."),
        system_message([tool_addition("plot")]),
        system_message([], output_config={"effort": "low"}),
    ],
)
def test_appended_system_message_invalidates_nothing(mock, message):
    chat = create_cached_chat(mock, tools=[LOOKUP, with_defer_loading(PLOT)], betas=[TOOL_CHANGES, EFFORT_BETA])
    chat.add_turn()
    chat.messages.append(message)
    assert get_thousands(chat.send()) == (5, 0)
    assert_clean(mock)


@pytest.mark.rule("C16")
def test_first_inline_definition_invalidates_if_every_tool_is_deferred(mock):
    chat = create_cached_chat(mock, tools=[with_defer_loading(PLOT)], betas=[INLINE])
    results = []
    for change in (tool_addition("plot"), tool_definition(LOOKUP), tool_definition(LOOKUP | {"name": "find"})):
        chat.messages.append(system_message([change]))
        results.append(get_thousands(chat.send()))
    assert results == [(0, 5), (0, 5), (5, 0)]


@pytest.mark.rule("C4", "C17")
def test_turn_scoped_message_is_in_no_entry(mock):
    chat = create_cached_chat(mock, betas=[CLEAR_AT])
    for expected in ((0, 5), (5, 0), (5, 0)):
        chat.messages.append(system_message([build_text(1000)], clear_at="next_user_message"))
        response = chat.send()
        assert (get_thousands(response), round(get_counts(response).uncached / 1000)) == (expected, 1)
        chat.add_turn()
    assert_clean(mock)


@pytest.mark.rule("C18")
def test_thread_keeps_the_breakpoints_of_its_create_request_except_the_last(mock, clock):
    response = send_sections(mock, thread={"type": "create"}, betas=[THREADS_BETA], tool_choice={"type": "none"})
    for block, expected in ((text_block("a"), (4, 0)), (MARKED_TEXT, (6, 2)), (text_block("b"), (4, 0))):
        thread = {"type": "continue", "previous_message_id": response.json["id"]}
        fields = {"model": OLD_MODEL, "betas": [THREADS_BETA], "tool_choice": {"type": "none"}}
        response = post_messages(mock, [user_message([block])], thread=thread, **fields)
        assert get_thousands(response) == expected


@pytest.mark.rule("C21")
def test_writes_are_split_by_ttl(mock):
    usage = send_sections(mock, tools=[with_cache_marker(LARGE_TOOL, "1h")]).json["usage"]
    assert {name: round(count / 1000) for name, count in usage["cache_creation"].items()} == {
        "ephemeral_1h_input_tokens": 2,
        "ephemeral_5m_input_tokens": 4,
    }
    assert sum(usage["cache_creation"].values()) == usage["cache_creation_input_tokens"]


@pytest.mark.rule("C21")
def test_short_entry_is_ignored_before_a_missing_long_one(mock):
    chat = create_cached_chat(mock)
    chat.add_turn()
    assert get_thousands(chat.send(cache_control=AUTOMATIC | {"ttl": "1h"})) == (0, 5)
    assert get_misses(mock) == []


@pytest.mark.rule("C22")
def test_server_tool_result_gets_an_entry(mock):
    chat = create_cached_chat(mock, tools=[WEB_SEARCH])
    call = {"type": "server_tool_use", "name": "web_search", "input": {"query": build_text(3000)["text"]}}
    result = {"type": "web_search_tool_result", "content": []}
    chat.add_turn(THINK, call, result, build_text(1000))
    assert get_thousands(chat.send()) == (8, 1)


def get_miss_reason(mock, **fields):
    """Return the `diagnostics` of a request with `fields` that names one without them."""
    first = send_sections(mock, diagnostics={"previous_message_id": None}).json
    assert first["diagnostics"] is None
    response = send_sections(mock, diagnostics={"previous_message_id": first["id"]}, **fields)
    BetaMessage.model_validate_json(response.body, strict=True)
    return response.json["diagnostics"] and response.json["diagnostics"]["cache_miss_reason"]


@pytest.mark.rule("C23", "C24")
@pytest.mark.parametrize(
    ("fields", "reason", "missed_count"),
    [
        ({"model": "claude-opus-5", "system": "Other"}, "model_changed", 6),
        ({"tools": [MARKED_TOOL], "system": "Other"}, "tools_changed", 6),
        ({"system": "Other"}, "system_changed", 4),
        ({"messages": [user_message([text_block("Other"), MARKED_TEXT])]}, "messages_changed", 2),
        ({"tool_choice": {"type": "none"}}, "unavailable", 0),
        ({"betas": [CONTEXT_BETA]}, "unavailable", 0),
    ],
)
def test_diagnostics_names_the_earliest_difference(mock, fields, reason, missed_count):
    miss_reason = get_miss_reason(mock, **fields)
    assert miss_reason["type"] == reason
    assert round(miss_reason.get("cache_missed_input_tokens", 0) / 1000) == missed_count


@pytest.mark.rule("C24")
def test_appended_content_is_no_difference(mock):
    assert get_miss_reason(mock, messages=[user_message([build_text(2000), MARKED_TEXT])]) is None


@pytest.mark.rule("C23", "C24")
def test_diagnostics_needs_a_fingerprint(mock):
    message_id = send_sections(mock).json["id"]
    events = send_sections(mock, diagnostics={"previous_message_id": message_id}, stream=True).events
    expected = {"cache_miss_reason": {"type": "previous_message_not_found"}}
    assert events[0]["message"]["diagnostics"] == accumulate_events(events)["diagnostics"] == expected
    assert "diagnostics.previous_message_id" in send_sections(mock, diagnostics={"previous_message_id": 1}).error


def reverse_input(chat):
    call = chat.messages[1]["content"][-1]
    call["input"] = dict(reversed(call["input"].items()))


def pad_prompt(chat):
    chat.messages[0]["content"][0]["text"] += "\n"


@pytest.mark.parametrize(
    ("change", "path", "reason"),
    [
        (lambda chat: chat.fields["tools"].reverse(), "tools.0", "the order of `tools` changed"),
        (reverse_input, "messages.1.content.1", "the key order in a message block changed"),
        (pad_prompt, "messages.0.content.0", "whitespace or a URL in a message block changed"),
        (lambda chat: chat.fields.update(tool_choice={"type": "none"}), "tool_choice", "`tool_choice` changed"),
        (lambda chat: chat.fields.update(model="claude-opus-5-6"), "model", "the model changed"),
        (
            lambda chat: chat.messages[-1]["content"].extend([text_block("a")] * 20),
            "messages.4.content.20",
            "no breakpoint is within 20 blocks after the cached prefix",
        ),
    ],
)
def test_miss_that_passes_the_prefix_check_is_a_note(mock, change, path, reason):
    chat = create_cached_chat(mock, tools=[LOOKUP, PLOT])
    for _ in range(2):
        chat.add_turn(THINK, {"type": "tool_use", "name": "lookup", "input": {"word": "owl", "page": 1}})
    cached_count = sum(
        mock.journal()[-1].response.body["usage"][f"cache_{name}_input_tokens"] for name in ("read", "creation")
    )
    change(chat)
    missed_count = cached_count - get_counts(chat.send()).read
    [miss] = get_misses(mock)
    assert (mock.report().verdict, miss.request, miss.path) == ("intact", 3, path)
    assert miss.message.splitlines()[:2] == [
        f"the prompt cache missed because {reason}",
        f"  at {path}: {missed_count:,} tokens that request 2 cached were not read",
    ]


def test_note_shows_the_edit_and_counts_its_repetitions(mock):
    chat = create_cached_chat(mock, **build_binding_fields("drop_block"))
    for hour in range(9, 13):
        chat.add_turn(system=f"It is {hour} o'clock.")
    [miss] = get_misses(mock)
    assert (miss.path, miss.occurrences) == ("system.0", 3)
    assert all(text in miss.message for text in ("`system` block changed", "It is 9", "It is 10"))


def test_tool_order_is_compared_across_conversations(mock):
    for number, tools in enumerate(([PLOT, MARKED_TOOL], [PLOT, MARKED_TOOL], [LARGE_TOOL, with_cache_marker(PLOT)])):
        post_messages(mock, [user_message(f"Question {number}")], tools=tools, cache_control=AUTOMATIC)
    assert [(miss.request, miss.fix) for miss in get_misses(mock)] == [(3, "sort `tools`.")]


def test_forks_retries_first_images_and_expiry_are_no_miss(mock, clock):
    chat = create_cached_chat(mock, tools=[LOOKUP, PLOT]).add_turns(3)
    chat.send()
    chat.send(chat.messages[:3])
    chat.send([user_message([build_text(5000, "elk")])])
    chat.messages.append(user_message([IMAGE]))
    chat.add_turn()
    clock.seconds += 301
    chat.send(tools=[PLOT, LOOKUP])
    assert_clean(mock)


def test_fail_on_makes_a_miss_fail():
    with MockServer(fail_on=["cache-miss"]) as mock:
        chat = create_cached_chat(mock, tools=[LOOKUP, PLOT]).add_turns(2)
        mock.assert_intact()
        chat.send(tools=[PLOT, LOOKUP])
    with pytest.raises(NotIntact, match="the order of `tools` changed"):
        mock.assert_intact()
    assert (mock.report().verdict, get_misses(mock)) == ("broken", [])
    with pytest.raises(ValueError, match=r"`fail_on`.*cache-miss"):
        MockServer(fail_on=["cache-mis"])


def test_work_is_limited_to_new_messages(mock, monkeypatch):
    chat, blocks, create_block = create_cached_chat(mock), [], cache_keys.PromptBlock
    monkeypatch.setattr(cache_keys, "PromptBlock", lambda *fields: blocks.append(fields) or create_block(*fields))
    Chat(mock).add_turns(2)
    assert blocks == []
    del chat.fields["cache_control"]
    for _ in range(30):
        blocks.clear()
        content = chat.messages[-1]["content"]
        block = text_block(content) if isinstance(content, str) else content[0]
        response = chat.send([*chat.messages[:-1], user_message([with_cache_marker(block)])])
        chat.messages += [assistant_message(response.content), user_message("More")]
    assert get_counts(response).read > 5000
    assert 0 < len(blocks) <= 5


def test_model_change_that_a_scenario_forces_is_no_miss():
    with MockServer(scenario="model-outage", fail_on=["cache-miss"], tools=[]) as mock:
        chat = create_cached_chat(mock).add_turns(1)
        assert chat.send().status == 529
        chat.fields["model"] = "claude-opus-5-6"
        chat.add_turns(3)
    mock.assert_intact()


def test_old_prompts_with_removed_blocks_are_released(mock, monkeypatch):
    monkeypatch.setattr(prompt_cache, "MAX_STORED_REMOVALS", 10)
    chat, message_ids = create_cached_chat(mock, betas=[CLEAR_AT], diagnostics={"previous_message_id": None}), []
    for _ in range(5):
        chat.messages.append(system_message("Be brief.", clear_at="next_user_message"))
        chat.add_turn()
        message_ids.append(mock.journal()[-1].response.body["id"])
    newest, old = (chat.send(diagnostics={"previous_message_id": message_ids[index]}).json for index in (-1, 1))
    assert newest["diagnostics"] is None
    assert old["diagnostics"] == {"cache_miss_reason": {"type": "previous_message_not_found"}}


def test_unvalidated_marker_has_the_default_ttl(mock):
    state = {"type": "browser_state", "cache_control": {"ttl": ["2h"]}}
    result = tool_result_block("a", content=[build_text(2000), state])
    messages = [user_message("Hi"), assistant_message([tool_use_block("a")]), user_message([result])]
    assert post_messages(mock, messages).json["usage"]["cache_creation"]["ephemeral_5m_input_tokens"] > 2000


@pytest.mark.rule("C4", "C7")
def test_automatic_breakpoint_of_an_hour_may_not_follow_a_shorter_one(mock):
    fields = {"messages": [user_message("Hello")], "cache_control": AUTOMATIC | {"ttl": "1h"}}
    assert (
        post_messages(mock, system=[text_block("A") | {"cache_control": fields["cache_control"]}], **fields).status
        == 200
    )
    message = get_bad_request_message(post_messages(mock, system=[with_cache_marker(text_block("A"))], **fields))
    assert "a ttl='1h' cache_control block must not come after a ttl='5m'" in message


@pytest.mark.rule("C12", "C13", "C24")
@pytest.mark.parametrize("block", [IMAGE, DOCUMENT | {"citations": {"enabled": True}}])
def test_appended_block_that_invalidates_entries_is_no_difference(mock, block):
    first = create_cached_chat(mock, diagnostics={"previous_message_id": None})
    diagnostics = {"previous_message_id": first.send().json["id"]}
    response = first.send([*first.messages, user_message([block])], diagnostics=diagnostics)
    assert (response.json["diagnostics"], get_counts(response).read) == (None, 0)
    response = first.send([user_message([block, build_text(5000)])], diagnostics=diagnostics)
    assert response.json["diagnostics"]["cache_miss_reason"]["type"] == "messages_changed"


@pytest.mark.rule("C20")
def test_input_that_a_scenario_inflates_is_still_read_from_the_cache():
    with MockServer(scenario="context-pressure", tools=[]) as mock:
        chat = create_cached_chat(mock).add_turns(1)
        counts = get_counts(chat.send())
    assert round(counts.read / 1000) == 5
    assert sum(counts) == 990_000


def test_audit_fails_on_a_miss_only_if_asked(tmp_path, mock):
    chat = create_cached_chat(mock, tools=[LOOKUP, PLOT]).add_turns(2)
    chat.send(tools=[PLOT, LOOKUP])
    path = tmp_path / "requests.jsonl"
    records = [{"request": entry.request.body, "response": entry.response.body} for entry in mock.journal()]
    path.write_text("\n".join(map(json.dumps, records)))
    assert cassettes.audit(path)[0].report.verdict == "intact"
    (finding,) = cassettes.audit(path, fail_on=["cache-miss"])[0].report.findings
    assert (finding.cause, finding.recipe) == ("cache-miss", "docs/cookbook.md#keep-the-prompt-cache")
    assert run_thinkcheck("audit", path, cwd=tmp_path).returncode == 0
    (tmp_path / "pyproject.toml").write_text('[tool.thinkcheck]\nfail_on = ["cache-miss"]')
    assert run_thinkcheck("audit", path, cwd=tmp_path).returncode == 1


@pytest.mark.rule("A101", "C20")
def test_bedrock_repeats_cache_counts_in_headers_and_metrics(mock):
    system = [with_cache_marker(build_text(2000))]
    first = post_to_platform(mock, "bedrock", system=system)
    written = get_counts(first).written
    assert first.headers["x-amzn-bedrock-cache-write-input-token-count"] == str(written)
    chunks = re.findall(rb'"bytes":"([^"]+)"', post_to_platform(mock, "bedrock", system=system, stream=True).body)
    metrics = json.loads(base64.b64decode(chunks[-1]))["amazon-bedrock-invocationMetrics"]
    assert (metrics["cacheReadInputTokenCount"], metrics["cacheWriteInputTokenCount"]) == (written, 0)
