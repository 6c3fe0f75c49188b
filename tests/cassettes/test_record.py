"""Recording: the relay, the record modes, and what is on disk after a failure."""

import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlsplit

import pytest

from support.client import HEADERS, MODEL, Chat, post_messages, user_message
from support.upstream import KEY, Upstream, get_causes, record_chat
from thinkcheck import cassettes
from thinkcheck.mockserver import MockServer

STREAM_HEADERS = {"content-type": "text/event-stream"}


def read_exchanges(path):
    return json.loads(path.read_bytes())["exchanges"]


def open_stream(server):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=10)
    body = {"model": MODEL, "max_tokens": 4096, "stream": True, "messages": [user_message("Hi")]}
    connection.request("POST", "/v1/messages", json.dumps(body), HEADERS)
    return connection.getresponse()


def read_chunks(response):
    """Read the chunks of a chunked response."""
    found = []
    while size := int(response.fp.readline(), 16):
        found.append(response.fp.read(size + 2)[:-2])
    return found


def generate_stream(upstream):
    post_messages(upstream, [user_message("Hi")], stream=True)
    return upstream.bodies[-1]


def test_upstream_gets_the_request_as_it_was_sent(path, upstream):
    with cassettes.record(path, f"{upstream.url}/gateway/") as recorder:
        reply = post_messages(
            recorder, [user_message("Hi")], headers={"x-api-key": KEY, "x-trace": "1"}, path="/v1/messages?beta=true"
        )
    ((route, headers, body),) = upstream.requests
    assert route == "/gateway/v1/messages?beta=true"
    assert (headers["x-api-key"], headers["x-trace"], headers["host"]) == (KEY, "1", urlsplit(upstream.url).netloc)
    assert json.loads(body)["messages"] == [user_message("Hi")]
    assert reply.body == b"".join(upstream.bodies[0])


def test_stream_is_forwarded_without_buffering(path, upstream):
    first, *rest = generate_stream(upstream)
    seen, waited = threading.Event(), []
    upstream.canned.append((200, STREAM_HEADERS, [first, lambda: waited.append(seen.wait(5)), *rest]))
    with cassettes.record(path, upstream.url) as recorder:
        response = open_stream(recorder)
        assert response.read(len(first)) == first
        seen.set()
        assert response.read() == b"".join(rest)
    assert waited == [True]


def test_chunk_boundaries_are_kept_even_inside_a_character(path, upstream):
    upstream.script({"content": [{"type": "text", "text": "日本語" * 30}]})
    upstream.cut = lambda body: [body[start : start + 50] for start in range(0, len(body), 50)]
    with cassettes.record(path, upstream.url) as recorder:
        assert read_chunks(open_stream(recorder)) == upstream.bodies[0]
    with cassettes.replay(path) as replay_server:
        assert read_chunks(open_stream(replay_server)) == upstream.bodies[0]


def test_redirect_is_followed_neither_by_the_relay_nor_by_the_client(path, upstream):
    with Upstream() as other_server, cassettes.record(path, upstream.url) as recorder:
        upstream.canned.append((307, {"location": f"{other_server.url}/v1/messages"}, []))
        reply = post_messages(recorder, [user_message("Hi")])
    assert (reply.status, reply.headers["location"], other_server.requests) == (400, None, [])
    assert "redirect" in reply.error
    assert not path.exists()


def test_sigv4_request_is_rejected_and_not_forwarded(path, upstream):
    signed = {"authorization": "AWS4-HMAC-SHA256 Credential=AKID/20270101/us-east-1/bedrock/aws4_request, Signature=00"}
    with cassettes.record(path, upstream.url) as recorder:
        assert "SigV4" in post_messages(recorder, [user_message("Hi")], headers=signed).error
    assert upstream.requests == []


def test_each_exchange_is_on_disk_before_the_client_has_it(path, upstream):
    with cassettes.record(path, upstream.url) as recorder:
        for number in (1, 2):
            post_messages(recorder, [user_message(f"Hi {number}")], stream=number == 2)
            assert len(read_exchanges(path.with_name("cassette.partial.json"))) == number
            assert not path.exists()


def raise_interrupt(upstream, recorder):
    raise KeyboardInterrupt


def drop_connection(upstream, recorder):
    upstream.canned.append((200, STREAM_HEADERS, [*generate_stream(upstream)[:3], None]))
    with pytest.raises(http.client.IncompleteRead):
        open_stream(recorder).read()


def truncate_stream(upstream, recorder):
    upstream.canned.append((200, STREAM_HEADERS, generate_stream(upstream)[:3]))
    open_stream(recorder).read()


def close_without_response(upstream, recorder):
    upstream.canned.append((200, {"content-type": "application/json"}, [b"{", None]))
    assert post_messages(recorder, [user_message("Hi")]).status == 502


@pytest.mark.parametrize("cause_failure", [raise_interrupt, drop_connection, truncate_stream, close_without_response])
def test_failed_recording_preserves_the_cassette_and_completed_exchanges(path, upstream, cause_failure):
    record_chat(path, 3)
    before = path.read_bytes()
    try:
        with cassettes.record(path, upstream.url) as recorder:
            Chat(recorder, system="New").add_turns(2)
            cause_failure(upstream, recorder)
    except KeyboardInterrupt:
        assert cause_failure is raise_interrupt
    completed = path.with_name("cassette.partial.json")
    assert path.read_bytes() == before
    assert recorder.failure
    assert str(completed) in recorder.outcome
    assert len(read_exchanges(completed)) == 2
    with cassettes.replay(completed) as replay_server:
        Chat(replay_server, system="New").add_turns(2)
    record_chat(path, 1)
    assert (list(path.parent.iterdir()), len(read_exchanges(path))) == ([path], 1)


def test_successful_retry_clears_the_failure(path, upstream):
    record_chat(path, 3)
    with cassettes.record(path, upstream.url) as recorder:
        close_without_response(upstream, recorder)
        post_messages(recorder, [user_message("Hi")])
    assert (recorder.failure, len(read_exchanges(path))) == (None, 1)


def test_missing_key_records_nothing(path, upstream):
    with cassettes.record(path, upstream.url) as recorder:
        assert post_messages(recorder, [user_message("Hi")], headers={"x-api-key": None}).status == 401
    assert (path.exists(), recorder.failure, recorder.report().findings) == (False, "the upstream answered 401", [])


def test_stream_is_recorded_in_full_after_the_client_disconnects(path, upstream):
    first, *rest = generate_stream(upstream)
    left = threading.Event()
    upstream.canned.append((200, STREAM_HEADERS, [first, lambda: left.wait(5), *rest]))
    with cassettes.record(path, upstream.url) as recorder:
        open_stream(recorder).close()
        left.set()
    assert "".join(read_exchanges(path)[0]["response"]["events"]).encode() == b"".join([first, *rest])


def test_findings_are_reported_while_recording(path, upstream):
    with cassettes.record(path, upstream.url) as recorder:
        assert Chat(recorder).add_turns(1).send(system="New").status == 400
        assert get_causes(recorder.report()) == [("rejected", "system-changed")]


def test_identical_recording_does_not_change_the_file(path):
    def record_questions(questions):
        with MockServer() as upstream, cassettes.record(path, upstream.url) as recorder:
            for question in questions:
                post_messages(recorder, [user_message(question)], stream=question == "b")
        return path.read_text()

    first = record_questions("abc")
    assert record_questions("cab") == first
    assert record_questions("abcd").startswith(first.removesuffix("\n]\n}\n"))


def test_once_records_only_while_there_is_no_cassette(path, upstream, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    keys = []
    for _ in range(2):
        with cassettes.record(path, upstream.url, record_mode="once") as server:
            Chat(server).add_turns(2)
            keys.append(server.environment()["ANTHROPIC_API_KEY"])
    assert len(upstream.requests) == 2
    assert keys == [KEY, "thinkcheck-dummy-key"]


def test_new_episodes_records_only_what_is_missing(path, upstream):
    for turns in (2, 4):
        with cassettes.record(path, upstream.url, record_mode="new_episodes") as server:
            Chat(server).add_turns(turns)
    assert len(upstream.requests) == len(read_exchanges(path)) == 4
    assert (server.report().verdict, server.report().blocks_checked) == ("intact", 3)


@pytest.mark.parametrize("mode", ["all", "new_episodes"])
def test_file_that_is_not_a_cassette_is_never_overwritten(path, upstream, mode):
    path.write_text("print('my agent')\n")
    with pytest.raises(cassettes.CassetteError, match="not a thinkcheck cassette"):
        cassettes.record(path, upstream.url, record_mode=mode)


@pytest.mark.parametrize(
    "url", ["", "api.example.com", "ftp://example.com", "https://me:hunter2@example.com", "http://["]
)
def test_invalid_upstream_is_rejected_without_being_quoted(path, url):
    with pytest.raises(ValueError, match="upstream") as raised:
        cassettes.record(path, url)
    assert "hunter2" not in str(raised.value)


def test_concurrent_conversations_with_equal_first_messages_are_all_recorded(path, upstream):
    def run_chat(server, number):
        chat = Chat(server).add_turns(1)
        chat.messages[-1] = user_message(f"I am number {number}")
        return chat.add_turns(2).messages

    with cassettes.record(path, upstream.url) as recorder, ThreadPoolExecutor(8) as pool:
        live = list(pool.map(partial(run_chat, recorder), range(8)))
    with cassettes.replay(path) as replay_server:
        assert [run_chat(replay_server, number) for number in reversed(range(8))] == live[::-1]
    assert (replay_server.report().verdict, replay_server.report().notes) == ("intact", [])
