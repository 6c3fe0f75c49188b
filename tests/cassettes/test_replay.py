"""Replay: matching, rejection by the check, and the error for a miss."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from support.client import (
    HEADERS,
    LOOKUP,
    MODEL,
    THINK,
    Chat,
    assistant_message,
    build_binding_fields,
    post_messages,
    send_request,
    text_block,
    user_message,
    without_thinking,
)
from support.upstream import Upstream, get_causes, get_note_messages, record_chat
from thinkcheck import cassettes
from thinkcheck.wire import sse

MISMATCH = "The block is bound to a different conversation."
MISS = "thinkcheck has no recording of this request"


def test_conversation_replays_with_its_real_signatures_and_is_checked(path):
    recorded = record_chat(path, tools=[LOOKUP])
    with cassettes.replay(path) as replay_server:
        replayed = Chat(replay_server, tools=[LOOKUP]).add_turns(3)
    assert replayed.messages == recorded.messages
    assert replayed.messages[1]["content"][0]["signature"].startswith("CAQS")
    report = replay_server.report()
    assert (report.verdict, report.blocks_checked, report.notes) == ("intact", 2, [])


def test_harmless_rewrites_still_match(path):
    other = LOOKUP | {"name": "other"}
    recorded = record_chat(path, system="Be brief.", tools=[LOOKUP, other]).messages
    first = user_message([text_block(" Question 1\n") | {"cache_control": {"type": "ephemeral"}, "citations": None}])
    with cassettes.replay(path) as replay_server:
        reply = post_messages(
            replay_server,
            [first, *recorded[1:5]],
            system=[text_block("Be brief.")],
            tools=[other, LOOKUP | {"type": "custom"}],
            metadata={"user_id": "someone"},
            tool_choice={"type": "auto"},
            thinking={"type": "adaptive"},
        )
    assert reply.content == recorded[5]["content"]


def test_order_and_concurrency_do_not_matter(path):
    recorded = record_chat(path, 6).messages
    with cassettes.replay(path) as replay_server, ThreadPoolExecutor(6) as pool:
        ends = range(11, 0, -2)
        replies = list(pool.map(lambda end: post_messages(replay_server, recorded[:end]).content, ends))
    assert replies == [recorded[end]["content"] for end in ends]
    assert replay_server.report().verdict == "intact"


def test_identical_requests_replay_in_sequence_and_then_the_last_again(path, upstream):
    upstream.script({"error": {"status": 529}}, {"content": [text_block("One")]}, {"content": [text_block("Two")]})
    with cassettes.record(path, upstream.url) as recorder:
        assert [post_messages(recorder, [user_message("Hi")]).status for _ in range(3)] == [529, 200, 200]
    with cassettes.replay(path) as replay_server:
        overloaded, *replies = (post_messages(replay_server, [user_message("Hi")]) for _ in range(4))
    assert (overloaded.status, overloaded.headers["x-should-retry"]) == (529, "true")
    assert [reply.content[0]["text"] for reply in replies] == ["One", "Two", "Two"]


def test_edit_gets_the_same_error_as_from_the_upstream(path, upstream):
    with cassettes.record(path, upstream.url) as recorder:
        edited = [user_message("Another question"), *Chat(recorder).add_turns(3).messages[1:5]]
    # Nothing has been played, so the blocks are known only from the file.
    with cassettes.replay(path) as replay_server:
        reply = post_messages(replay_server, edited)
    assert (reply.status, reply.error) == (400, post_messages(upstream, edited).error)
    assert MISMATCH in reply.error
    assert get_causes(replay_server.report()) == [("rejected", "message-edited")]


@pytest.mark.parametrize(
    ("damage", "status", "expected_causes"),
    [
        (lambda turn: without_thinking(turn), 200, ("lost", "thinking-dropped")),
        (
            lambda turn: assistant_message([turn["content"][0] | {"signature": "CAQS"}, *turn["content"][1:]]),
            400,
            ("rejected", "signature-altered"),
        ),
    ],
)
def test_modified_thinking_is_reported(path, damage, status, expected_causes):
    record_chat(path, 2)
    with cassettes.replay(path) as replay_server:
        first, turn, second = Chat(replay_server).add_turns(1).messages
        assert post_messages(replay_server, [first, damage(turn), second]).status == status
    assert get_causes(replay_server.report()) == [expected_causes]


@pytest.mark.parametrize("deletes_dropped", [False, True])
def test_conversation_continues_with_drop_block(path, deletes_dropped):
    recorded = record_chat(path, 4, system="Monday").messages
    with cassettes.replay(path, allow=["system-changed"]) as replay_server:
        chat = Chat(replay_server, system="Monday").add_turns(1)
        chat.fields = {"system": "Tuesday", **build_binding_fields("drop_block")}
        dropped = [{"type": "thinking_dropped", "path": "messages.1.content.0", "reason": "prefix_binding_mismatch"}]
        assert chat.send().json["input_transformations"] == dropped
        chat.add_turn()
        if deletes_dropped:
            chat.messages[1], dropped = without_thinking(chat.messages[1]), []
        assert chat.send().json["input_transformations"] == dropped
        chat.add_turns(2)
        assert list(map(without_thinking, chat.messages)) == list(map(without_thinking, recorded))
        assert replay_server.report().verdict == "intact"
        # The later blocks are bound to the live prefix, and no longer to the recorded one.
        assert chat.send(chat.messages[:5], system="Monday", **build_binding_fields("error")).status == 400


def test_recorded_rejection_and_its_retry_replay(path, upstream):
    def run_chat(server):
        chat = Chat(server, system="Monday").add_turns(1)
        return chat.send(system="Tuesday").error, chat.send(system="Tuesday", **build_binding_fields("drop_block")).json

    with cassettes.record(path, upstream.url) as recorder:
        live = run_chat(recorder)
    with cassettes.replay(path) as replay_server:
        assert run_chat(replay_server) == live
    assert replay_server.report().findings == recorder.report().findings
    assert replay_server.report().findings[0].recovered
    assert replay_server.report().notes == []


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        ({"messages": [user_message("Question one")]}, ['messages.0.content.0.text: "Question 1"', '"Question one"']),
        ({"max_tokens": 99}, ["max_tokens: 4096", "max_tokens: 99"]),
        ({"model": "claude-sonnet-5-5"}, ['model: "claude-sonnet-5-5"']),
        ({"system": "New"}, ["system.0: (absent)"]),
        ({"tools": [LOOKUP]}, ["tools.lookup: (absent)"]),
        ({"output_config": {"effort": "low"}}, ["effort"]),
    ],
)
def test_miss_shows_the_nearest_recording_and_the_difference(path, change, expected_text):
    record_chat(path)
    with cassettes.replay(path) as replay_server:
        reply = post_messages(replay_server, **{"messages": [user_message("Question 1")]} | change)
    assert (reply.status, reply.headers["x-should-retry"]) == (400, "false")
    assert reply.error.startswith(f"{MISS}: the nearest is exchange 1")
    assert [part for part in expected_text if part not in reply.error] == []
    assert (replay_server.report().verdict, replay_server.misses) == ("inconclusive", [reply.error])


@pytest.mark.parametrize(
    ("options", "hint"), [({}, 'record_mode="all"'), ({"interface": "pytest"}, "--thinkcheck-record-mode=all")]
)
def test_report_shows_each_distinct_miss_and_the_option_that_records_again(path, options, hint):
    record_chat(path)
    with cassettes.replay(path, **options) as replay_server:
        for prompt in ("First change", "Second change", "Second change"):
            post_messages(replay_server, [user_message(prompt)])
    report = replay_server.report()
    first, second = (note for note in report.notes if note.cause == "not-judged")
    assert ("First change" in first.message, "Second change" in second.message, second.occurrences) == (True, True, 2)
    assert hint in report.reason


def test_sdk_does_not_retry_a_miss(path):
    record_chat(path, 1)
    with cassettes.replay(path) as replay_server, pytest.raises(anthropic.BadRequestError, match=MISS):
        anthropic.Anthropic(base_url=replay_server.url).messages.create(
            model=MODEL, max_tokens=9, messages=[user_message("?")]
        )
    assert replay_server.report().requests == 1


def test_images_at_different_urls_get_different_replies(path, upstream):
    def send_prompt(server, name):
        image = {"type": "image", "source": {"type": "url", "url": f"https://example.com/{name}.png"}}
        return post_messages(server, [user_message([image])]).content[0]["text"]

    upstream.script({"content": [text_block("A cat")]}, {"content": [text_block("A dog")]})
    with cassettes.record(path, upstream.url) as recorder:
        send_prompt(recorder, "cat"), send_prompt(recorder, "dog")
    with cassettes.replay(path) as replay_server:
        assert [send_prompt(replay_server, "dog"), send_prompt(replay_server, "cat")] == ["A dog", "A cat"]


@pytest.mark.parametrize("streamed", [False, True])
def test_reply_is_converted_between_json_and_stream(path, upstream, streamed):
    def send_prompt(server, stream):
        reply = post_messages(server, [user_message("Hi")], tools=[LOOKUP], stream=stream)
        assert reply.headers["content-type"].startswith("text/event-stream" if stream else "application/json")
        return sse.accumulate_events(reply.events) if stream else reply.json

    with cassettes.record(path, upstream.url) as recorder:
        live = send_prompt(recorder, streamed)
    with cassettes.replay(path) as replay_server:
        assert send_prompt(replay_server, not streamed) == live


def test_unplayed_exchanges_are_reported(path):
    record_chat(path, 4)
    with cassettes.replay(path) as replay_server:
        Chat(replay_server).add_turns(2)
    assert get_note_messages(replay_server.report(), "unplayed-exchange") == [
        "2 of 4 recorded exchanges were not played: 3, 4"
    ]
    replay_server.reset()
    assert get_note_messages(replay_server.report(), "unplayed-exchange")[0].startswith("4 of 4")


def test_blocks_from_before_the_recording_replay_and_are_not_counted(path, upstream):
    saved = Chat(upstream).add_turns(2)
    with cassettes.record(path, upstream.url) as recorder:
        chat = saved.fork()
        chat.mock = recorder
        chat.add_turns(2)
    with cassettes.replay(path) as replay_server:
        saved.mock = replay_server
        assert saved.add_turns(2).messages == chat.messages
    for report in (recorder.report(), replay_server.report()):
        assert (report.verdict, report.blocks_checked) == ("intact", 1)
        assert "origin is not in the recording" in get_note_messages(report, "not-judged")[0]


def test_request_that_only_the_api_accepts_replays_unchecked(path, upstream):
    body = json.dumps({"type": "message", "content": [text_block("Fine")]}).encode()
    upstream.canned.append((200, {"content-type": "application/json"}, [body]))
    with cassettes.record(path, upstream.url) as recorder:
        post_messages(recorder, [user_message("Hi")], next_years_field=1)
    with cassettes.replay(path) as replay_server:
        assert post_messages(replay_server, [user_message("Hi")], next_years_field=1).body == body
    for report in (recorder.report(), replay_server.report()):
        assert report.findings == []
        assert "next_years_field" in get_note_messages(report, "not-judged")[0]


def test_other_routes_are_recorded_and_a_count_is_checked(path, upstream):
    upstream.canned.append((200, {"content-type": "application/json"}, [b'{"data":[]}']))
    with cassettes.record(path, upstream.url) as recorder:
        send_request(f"{recorder.url}/v1/models?limit=1", headers=HEADERS)
        messages = Chat(recorder).add_turns(1).messages
    count = json.dumps({"model": MODEL, "system": "New", "messages": messages}).encode()
    with cassettes.replay(path) as replay_server:
        assert send_request(f"{replay_server.url}/v1/models?limit=1", headers=HEADERS).json == {"data": []}
        assert send_request(f"{replay_server.url}/favicon.ico").status == 404
        assert not replay_server.misses
        assert send_request(f"{replay_server.url}/v1/models?limit=2", headers=HEADERS).error.startswith(MISS)
        assert MISMATCH in send_request(f"{replay_server.url}/v1/messages/count_tokens", "POST", count, HEADERS).error


def test_thread_replays_and_matches_the_expanded_history(path, upstream):
    betas = ["message-threads-2026-08-12"]

    def run_chat(server):
        first = post_messages(server, [user_message("One")], betas=betas, thread={"type": "create"}).json
        thread = {"type": "continue", "previous_message_id": first["id"]}
        return first["content"], post_messages(server, [user_message("Two")], betas=betas, thread=thread).content

    with cassettes.record(path, upstream.url) as recorder:
        first, second = run_chat(recorder)
    with cassettes.replay(path) as replay_server:
        assert run_chat(replay_server) == (first, second)
        assert (
            post_messages(replay_server, [user_message("One"), assistant_message(first), user_message("Two")]).content
            == second
        )
    assert replay_server.report().verdict == "intact"


def test_workspaces_replay_one_cassette_independently(path, upstream):
    upstream.script({"content": [THINK, text_block("One")]}, {"content": [THINK, text_block("Two")]})
    with cassettes.record(path, upstream.url) as recorder:
        post_messages(recorder, [user_message("Hi")]), post_messages(recorder, [user_message("Hi")])
    with cassettes.replay(path) as replay_server:
        reply_text = [
            post_messages(replay_server, [user_message("Hi")], path=f"/w/{name}/v1/messages").content[1]["text"]
            for name in "aba"
        ]
    assert reply_text == ["One", "One", "Two"]


def test_mismatch_recorded_on_a_lenient_account_is_rejected_by_default(path):
    def run_chat(server):
        return Chat(server, system="Monday").add_turns(1).send(system="Tuesday").status

    with Upstream(account="allow") as upstream, cassettes.record(path, upstream.url) as recorder:
        assert run_chat(recorder) == 200
    assert get_causes(recorder.report()) == [("stale", "system-changed")]
    for account, status in (("enforce", 400), ("allow", 200)):
        with cassettes.replay(path, account=account) as replay_server:
            assert run_chat(replay_server) == status
