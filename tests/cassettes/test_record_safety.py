"""A recording never loses exchanges: stray requests, concurrent recorders, write errors and crashes."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from support.client import HEADERS, Chat, post_messages, send_request, user_message
from support.upstream import record_chat
from thinkcheck import cassettes
from thinkcheck.cassettes.formats import files

JSON_HEADERS = {"content-type": "application/json"}


def get_prompts(path):
    requests = (json.loads(interaction.request_bytes) for interaction in files.read_recording(path).interactions)
    return [request["messages"][-1]["content"] for request in requests]


def record_prompts(path, upstream, *prompts, failure=None, **options):
    with cassettes.record(path, upstream.url, **options) as recorder:
        for prompt in prompts:
            post_messages(recorder, [user_message(prompt)])
        recorder.failure = failure
    return recorder


@pytest.mark.parametrize(("route", "status"), [("/telemetry", 404), ("/telemetry", 200), ("/v1/models", 200)])
def test_recording_without_a_reply_does_not_replace_a_cassette(path, upstream, route, status):
    record_chat(path)
    original = path.read_bytes()
    upstream.canned.append((status, JSON_HEADERS, [b"{}"]))
    with cassettes.record(path, upstream.url) as recorder:
        send_request(recorder.url + route, "POST", b"{}", HEADERS)
    assert path.read_bytes() == original
    assert "no reply to a Messages request" in recorder.failure


@pytest.mark.parametrize(("route", "is_written"), [("/telemetry", False), ("/v1/models/unknown", True)])
def test_first_recording_needs_a_request_to_the_api(path, upstream, route, is_written):
    upstream.canned.append((404, JSON_HEADERS, [b"{}"]))
    with cassettes.record(path, upstream.url) as recorder:
        send_request(recorder.url + route, "POST", b"{}", HEADERS)
    assert path.exists() == is_written


@pytest.mark.parametrize("is_retried", [False, True])
def test_stream_that_ends_in_an_error_fails_the_recording_unless_retried(path, upstream, is_retried):
    post_messages(upstream, [user_message("Hi")], stream=True)
    error = b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error","message":"Overloaded"}}\n\n'
    upstream.canned.append((200, {"content-type": "text/event-stream"}, [upstream.bodies[-1][0], error]))
    with cassettes.record(path, upstream.url) as recorder:
        for _ in range(1 + is_retried):
            post_messages(recorder, [user_message("Hi")], stream=True)
    assert path.exists() == is_retried


@pytest.mark.parametrize(
    ("mode", "old_prompts", "kept_prompts"),
    [("new_episodes", ["old"], ["old"]), ("all", ["old"], []), ("once", [], [])],
)
def test_concurrent_recorders_keep_every_exchange(path, upstream, mode, old_prompts, kept_prompts):
    record_prompts(path, upstream, *old_prompts)
    prompts = [f"worker {index}" for index in range(4)]
    stacks = [ExitStack() for _ in prompts]
    for stack, prompt in zip(stacks, prompts, strict=True):
        post_messages(
            stack.enter_context(cassettes.record(path, upstream.url, record_mode=mode)), [user_message(prompt)]
        )
    with ThreadPoolExecutor(len(stacks)) as pool:
        list(pool.map(ExitStack.close, stacks))
    assert sorted(get_prompts(path)) == [*kept_prompts, *prompts]
    assert list(path.parent.iterdir()) == [path]


def test_file_that_appears_during_a_recording_is_not_overwritten(path, upstream):
    with cassettes.record(path, upstream.url) as recorder:
        post_messages(recorder, [user_message("Hi")])
        path.write_text("notes")
    assert (path.read_text(), get_prompts(path.with_name("cassette.partial.json"))) == ("notes", ["Hi"])
    assert "not a thinkcheck cassette" in recorder.failure


def test_file_that_only_mentions_the_format_is_not_overwritten(path, upstream):
    path.write_text('assert data["thinkcheck_cassette"] == 1\n')
    with pytest.raises(cassettes.CassetteError, match="not a thinkcheck cassette"):
        cassettes.record(path, upstream.url)


def test_failed_new_episodes_leaves_the_cassette_unchanged(path, upstream):
    record_prompts(path, upstream, "old")
    record_prompts(path, upstream, "new", failure="the test failed", record_mode="new_episodes")
    assert (get_prompts(path), get_prompts(path.with_name("cassette.partial.json"))) == (["old"], ["old", "new"])


def test_partial_file_is_deleted_only_once_its_conversations_are_recorded(path, upstream):
    unrelated = path.with_name("cassette.partial.json")
    unrelated.write_text("notes")
    for prompt in ("first", "second"):
        record_prompts(path, upstream, prompt, failure="the test failed")
    recorder = record_prompts(path, upstream, "second")
    remaining = path.with_name("cassette.partial-2.json")
    assert set(path.parent.iterdir()) == {path, unrelated, remaining}
    assert (unrelated.read_text(), get_prompts(remaining)) == ("notes", ["first"])
    assert str(remaining) in recorder.outcome


def test_partial_file_is_appended_to_and_restored_if_deleted(path, upstream):
    partial_path, inodes = path.with_name("cassette.partial.json"), set()
    with cassettes.record(path, upstream.url) as recorder:
        for prompt in "abc":
            post_messages(recorder, [user_message(prompt)])
            inodes.add(partial_path.stat().st_ino)
        partial_path.unlink()
        post_messages(recorder, [user_message("d")])
        assert (len(inodes), get_prompts(partial_path)) == (1, list("abcd"))


def test_partial_file_with_a_half_written_exchange_replays(path):
    record_chat(path, 3)
    partial_path = path.with_name("cassette.partial.json")
    partial_path.write_bytes(path.read_bytes()[:-100])
    with cassettes.replay(partial_path) as replay_server:
        Chat(replay_server).add_turns(2)
    assert (replay_server.report().verdict, replay_server.report().notes) == ("intact", [])


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
def test_write_error_leaves_no_cassette_and_a_valid_partial_file(path, upstream):
    program = f"""
import resource, sys
sys.path[:] = {sys.path!r}
from support.client import post_messages, user_message
from thinkcheck import cassettes
with cassettes.record({str(path)!r}, {upstream.url!r}) as recorder:
    resource.setrlimit(resource.RLIMIT_FSIZE, (250_000, 250_000))
    statuses = [post_messages(recorder, [user_message(letter * 100_000)]).status for letter in "abc"]
print(statuses, recorder.outcome)
"""
    output = subprocess.check_output([sys.executable, "-B", "-c", program], text=True)
    assert output.startswith("[200, 200, 200]")
    assert "Only 2 of the 3 exchanges" in output
    assert not path.exists()
    assert len(json.loads(path.with_name("cassette.partial.json").read_bytes())["exchanges"]) == 2
