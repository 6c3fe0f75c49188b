"""Nothing secret reaches disk, and a redacted cassette still matches and still detects edits."""

import json
import re
import zlib
from base64 import b64encode
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.client import (
    HEADERS,
    LOOKUP,
    THINK,
    Chat,
    assistant_message,
    build_tool_results,
    post_messages,
    send_request,
    text_block,
    thinking_block,
    tool_call,
    user_message,
)
from support.stored_cassette import REDACT, send_conversation
from support.upstream import COOKIE, KEY, ORGANIZATION, get_causes, get_note_messages, record_chat
from thinkcheck import cassettes
from thinkcheck.cassettes.interaction import Interaction
from thinkcheck.cassettes.redaction.redactor import Redactor
from thinkcheck.wire import sse
from thinkcheck.wire.sse import StreamStyle, build_message_events, encode_event

EMAIL = re.compile(r"\w+@example\.com")
SUMMARIZED_THINKING = {"type": "adaptive", "display": "summarized"}


def test_no_credential_reaches_the_file(path, upstream):
    secrets = ["gateway-9f8e7d6c5b4a", "query-1a2b3c4d5e", "mcp-0f1e2d3c4b5a", "url-5t6y7u8i9o", "AKIAQ3EGRW7ZP2LMN4XY"]
    gateway, query, mcp, in_url, aws = secrets
    server = {"type": "url", "name": "m", "url": f"https://example.com/mcp?token={in_url}", "authorization_token": mcp}
    request = {
        "headers": {"authorization": f"Bearer {KEY}", "x-portkey-auth": gateway, "cookie": COOKIE},
        "path": f"/v1/messages?key={query}",
        "betas": ["mcp-client-2025-11-20"],
        "mcp_servers": [server],
        "tools": [{"type": "mcp_toolset", "mcp_server_name": "m"}],
    }
    upstream.script(
        {"content": [text_block("Hello")]}, {"content": [text_block(f"{KEY} of {ORGANIZATION}, {gateway}")]}
    )
    with cassettes.record(path, upstream.url) as recorder:
        # That this is a token shows only in the next request.
        post_messages(recorder, [user_message(f"Use {mcp}")])
        assert post_messages(recorder, [user_message(f"My key is {aws}")], stream=True, **request).status == 200
    assert upstream.requests[1][1]["authorization"] == f"Bearer {KEY}"
    (interaction,) = json.loads(path.read_bytes())["exchanges"][1:]
    stored = path.read_text() + json.dumps(
        sse.accumulate_events(sse.decode_events("".join(interaction["response"]["events"]).encode()))
    )
    assert [item for item in [*secrets, KEY, ORGANIZATION, COOKIE] if item in stored + str(recorder.report())] == []
    request["mcp_servers"] = [server | {"authorization_token": "another"}]
    with cassettes.replay(path) as replay_server:
        assert post_messages(replay_server, [user_message(f"My key is {aws}")], **request).status == 200
    assert get_note_messages(cassettes.audit(path)[0].report, "credential-found") == []


def test_cloud_secret_that_a_tool_prints_is_redacted(path, upstream, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret := "wJalr/K7MDENG+bPxRfiCYz81Lq0")
    with cassettes.record(path, upstream.url) as recorder:
        post_messages(recorder, [user_message(f"env says {secret}")])
    assert "K7MDENG" not in path.read_text()


def run_chat(server, name="alice", **fields):
    """The secret enters in the second turn, and the model repeats it."""
    messages, replies = [user_message("Hello")], []
    for follow_up in (f"Mail {name}@example.com", None, "Thanks"):
        reply = post_messages(server, messages, tools=[LOOKUP], thinking=SUMMARIZED_THINKING, stream=True, **fields)
        replies.append(sse.accumulate_events(reply.events)["content"])
        messages += [
            assistant_message(replies[-1]),
            user_message(follow_up) if follow_up else build_tool_results(replies[-1]),
        ]
    return messages


@pytest.fixture
def script_replies(upstream):
    reply_text = "Writing to alice@example.com now"
    upstream.script(
        {"content": [thinking_block("Greet."), text_block("Hi")]},
        {
            "content": [
                thinking_block(reply_text),
                {"type": "redacted_thinking"},
                text_block(reply_text),
                tool_call(word="alice@example.com"),
            ]
        },
        {"content": [THINK, text_block("Sent")]},
    )


@pytest.mark.parametrize("redact", ["alice@example.com", [EMAIL], {"ADDRESS": "alice@example.com"}])
@pytest.mark.usefixtures("script_replies")
def test_redacted_text_and_the_signatures_after_it_stay_off_disk(path, upstream, redact):
    with cassettes.record(path, upstream.url, redact=redact) as recorder:
        live = run_chat(recorder)
    assert recorder.report().verdict == "intact"
    stored = path.read_text()
    assert not re.search("alice|example|ice@", stored)
    before, *after = (signature.decode() for signature in upstream.signatures)
    assert before in stored
    assert len(after) == 3
    assert not any(signature[:40] in stored for signature in after)
    with cassettes.replay(path, redact=redact) as replay_server:
        replayed = run_chat(replay_server)
    assert replayed[3]["content"][2:] == live[3]["content"][2:]
    assert (replay_server.report().verdict, replay_server.report().blocks_checked) == ("intact", 3)
    assert cassettes.audit(path)[0].report.verdict == "intact"


@pytest.mark.usefixtures("script_replies")
def test_replacing_one_secret_with_another_is_an_edit(path, upstream):
    with cassettes.record(path, upstream.url, redact=EMAIL) as recorder:
        run_chat(recorder)
    with cassettes.replay(path, redact=EMAIL) as replay_server:
        messages = run_chat(replay_server)[:5]
        messages[2] = user_message("Mail bob@example.com")
        assert (
            "different conversation"
            in post_messages(replay_server, messages, tools=[LOOKUP], thinking=SUMMARIZED_THINKING).error
        )
    assert get_causes(replay_server.report()) == [("rejected", "message-edited")]
    assert "bob" not in str(replay_server.report())


@pytest.mark.usefixtures("script_replies")
def test_named_value_may_differ_at_replay(path, upstream):
    with cassettes.record(path, upstream.url, redact={"ADDRESS": "alice@example.com"}) as recorder:
        run_chat(recorder)
    with cassettes.replay(path, redact={"ADDRESS": "bob@example.com"}) as replay_server:
        assert run_chat(replay_server, "bob")[3]["content"][-1]["input"] == {"word": "bob@example.com"}


def test_greedy_pattern_does_not_modify_the_json_structure(path, upstream):
    redact = [re.compile(r"\d"), "text", "user"]
    with cassettes.record(path, upstream.url, redact=redact) as recorder:
        live = Chat(recorder, tools=[LOOKUP]).add_turns(3)
    with cassettes.replay(path, redact=redact) as replay_server:
        assert len(Chat(replay_server, tools=[LOOKUP]).add_turns(3).messages) == len(live.messages)
    assert replay_server.report().verdict == "intact"


def test_mock_signatures_are_never_sent_upstream(path, upstream):
    for turns in (1, 2):
        with cassettes.record(path, upstream.url, redact="Question 1", record_mode="new_episodes") as server:
            chat = Chat(server).add_turns(1)
            reply = chat.send() if turns == 2 else None
    assert "mode `all`" in reply.error
    assert len(upstream.requests) == 1


@settings(max_examples=40)
@given(
    size=st.integers(1, 9), split_index=st.integers(1, 200), secret=st.sampled_from(['p"ä\\ss\nw', "hunter2", "名前😀"])
)
def test_secret_is_found_however_a_stream_splits_it(size, split_index, secret):
    content = [
        text_block(f"a {secret} b"),
        {"type": "tool_use", "id": "t", "name": "n", "input": {secret: [f"{secret}!"]}},
    ]
    message = dict.fromkeys(["stop_reason", "stop_sequence", "stop_details", "container"])
    message |= {"content": content, "usage": {"output_tokens": 1}}
    style = StreamStyle(lambda joined: [joined[start : start + size] for start in range(0, len(joined), size)])
    body = b"".join(map(encode_event, build_message_events(message, style)))
    chunks = [body[start : start + split_index] for start in range(0, len(body), split_index)]
    redactor = Redactor(secret)
    redacted = redactor.redact_interaction(Interaction("POST", "/v1/messages", {}, None, 200, {}, chunks))
    reply_text, called = sse.accumulate_events(sse.decode_events(redacted.response_bytes))["content"]
    assert (reply_text["text"], called["input"]) == (
        "a REDACTED-text-1- b",
        {"REDACTED-text-1-": ["REDACTED-text-1-!"]},
    )
    assert redactor.redact_interaction(redacted).chunks == redacted.chunks
    assert (
        sse.accumulate_events(sse.decode_events(redactor.restore_response(redacted).response_bytes))["content"]
        == content
    )


@pytest.mark.parametrize("redact", ["", [" "], [7], {"a b": "c"}])
def test_invalid_redaction_option_is_rejected(path, upstream, redact):
    with pytest.raises(ValueError, match="redact"):
        cassettes.record(path, upstream.url, redact=redact)


def test_batch_and_its_results_lose_the_text_and_the_signatures(path, upstream):
    content = [
        thinking_block("For zoë") | {"signature": "CAQSfirst"},
        {"type": "redacted_thinking", "data": "CAQSsecond"},
    ]
    lines = b"".join(json.dumps({"result": {"message": {"content": content}}}).encode() + b"\n" for _ in range(2))
    upstream.canned += [(200, {}, [b'{"id":"b"}']), (200, {"content-type": "application/x-jsonl"}, [lines])]
    schema = {"type": "object", "properties": {"zoë": {"default": {"id": "zoë"}}}}
    batch = {"requests": [{"params": {"messages": [user_message("I am zoë")], "tools": [{"input_schema": schema}]}}]}
    with cassettes.record(path, upstream.url, redact="zoë") as recorder:
        send_request(f"{recorder.url}/v1/messages/batches", "POST", json.dumps(batch).encode(), HEADERS)
        assert send_request(f"{recorder.url}/v1/messages/batches/b/results", headers=HEADERS).body == lines
    assert not re.search(r"zo(ë|\\)|CAQS", path.read_text("utf-8"))
    with cassettes.replay(path, redact="zoë") as replay_server:
        assert send_request(
            f"{replay_server.url}/v1/messages/batches", "POST", json.dumps(batch).encode(), HEADERS
        ).json == {"id": "b"}


def test_password_in_a_url_of_the_conversation_is_redacted(path, upstream):
    secrets = ["s3cret-9f8e7d", "function-key-1a2b3c4d5e"]
    image = {"type": "image", "source": {"type": "url", "url": f"https://me:{secrets[0]}@example.com/owl.png"}}
    with cassettes.record(path, upstream.url) as recorder:
        assert post_messages(recorder, [user_message([image])], path=f"/v1/messages?code={secrets[1]}").status == 200
    assert [item for item in secrets if item in path.read_text()] == []
    with cassettes.replay(path) as replay_server:
        assert post_messages(replay_server, [user_message([image])]).status == 200


@pytest.mark.parametrize("name", ["sig", "X-Goog-Signature", "token", "Signature", "private_token", "api-key"])
def test_signed_url_is_redacted_and_replays(path, upstream, name):
    def send_image(server, secret):
        url = f"https://example.com/owl.png?v=1&{name}={secret}"
        return post_messages(server, [user_message([{"type": "image", "source": {"type": "url", "url": url}}])])

    with cassettes.record(path, upstream.url) as recorder:
        send_image(recorder, "9f8e7d6c5b4a3210%2Babc")
    assert "9f8e7d" not in path.read_text()
    with cassettes.replay(path) as replay_server:
        assert send_image(replay_server, "9f8e7d6c5b4a3210%2Babc").status == 200
        assert send_image(replay_server, "0000aaaa1111bbbb2222").status == 400


def create_attachment(content, kind="document", media_type="application/pdf"):
    return {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": b64encode(content).decode()}}


PNG_HEADER = b"\x89PNG\r\n\x1a\n"
COMPRESSED_PDF = b"%PDF-1.7\nstream\n" + zlib.compress(b"(Jane Doe) Tj " * 9) + b"\nendstream"


@pytest.mark.parametrize(
    ("block", "redact", "is_stored"),
    [
        (create_attachment(b"%PDF-1.4 (Jane Doe)"), "Jane Doe", False),
        (create_attachment(COMPRESSED_PDF), "Jane Doe", False),
        (create_attachment(f"%PDF-1.4 ({KEY})".encode()), (), False),
        (create_attachment(PNG_HEADER + b"Author: Jane Doe", "image", "image/png"), "Jane Doe", False),
        (create_attachment(PNG_HEADER + b"no metadata", "image", "image/png"), "Jane Doe", True),
        (create_attachment(COMPRESSED_PDF), (), True),
    ],
)
def test_attachment_that_may_contain_a_secret_is_stored_as_a_digest(path, upstream, block, redact, is_stored):
    def create_chat(server, attachment):
        chat = Chat(server)
        chat.messages = [user_message([attachment, text_block("Summarize")])]
        return chat

    with cassettes.record(path, upstream.url, redact=redact) as recorder:
        create_chat(recorder, block).add_turns(2)
    assert (block["source"]["data"] in path.read_text()) == is_stored
    assert (next(iter(upstream.signatures)).decode() in path.read_text()) == is_stored
    with cassettes.replay(path, redact=redact) as replay_server:
        create_chat(replay_server, block).add_turns(2)
        replay_server.assert_intact()
        assert create_chat(replay_server, create_attachment(b"%PDF-1.4 another")).send().status == 400


def test_uploaded_file_and_data_url_are_redacted():
    redactor = Redactor("Jane Doe")
    head = b'--boundary1\r\nContent-Disposition: form-data; name="file"; filename="a.pdf"\r\n\r\n'
    upload = Interaction("POST", "/v1/files", {}, head + COMPRESSED_PDF + b"\r\n--boundary1--\r\n")
    redacted = redactor.redact_request(upload)
    assert re.fullmatch(re.escape(head) + rb"REDACTEDdocument\w{16}\r\n--boundary1--\r\n", redacted.request_body)
    assert redactor.redact_request(redacted).request_body == redacted.request_body
    data_url = "data:text/plain;base64," + b64encode(b"Dear Jane Doe, hello").decode()
    assert re.fullmatch(r"data:text/plain;base64,REDACTEDdocument\w{16}", redactor.text(data_url))


def test_cassette_from_version_0_1_replays_although_more_is_now_redacted():
    with cassettes.replay(Path(__file__).with_name("stored") / "version_0_1.json", redact=REDACT) as replay_server:
        send_conversation(replay_server)
    assert (replay_server.report().verdict, replay_server.report().notes) == ("intact", [])


def test_new_episodes_redacts_a_cassette_from_version_0_1(path, upstream):
    path.write_bytes((Path(__file__).with_name("stored") / "version_0_1.json").read_bytes())
    with cassettes.record(path, upstream.url, redact=REDACT, record_mode="new_episodes") as recorder:
        post_messages(recorder, [user_message("Another conversation")])
    assert "5b4a3210" not in path.read_text()
    with cassettes.replay(path, redact=REDACT) as replay_server:
        send_conversation(replay_server)
    replay_server.assert_intact()


@pytest.mark.parametrize("record_mode", ["all", "new_episodes"])
@pytest.mark.parametrize("is_forwarded", [False, True])
def test_credential_from_a_later_request_is_removed_from_earlier_exchanges(path, upstream, record_mode, is_forwarded):
    token = "gateway-9f8e7d6c5b4a"
    record_chat(path, 1)
    with cassettes.record(path, upstream.url, record_mode=record_mode) as recorder:
        post_messages(recorder, [user_message(f"Use {token}")])
        if not is_forwarded:
            upstream.canned.append((200, {"content-type": "application/json"}, [b"{", None]))
        post_messages(recorder, [user_message("Hi")], headers={"x-portkey-auth": token})
    saved_text = "".join(file.read_text() for file in path.parent.iterdir())
    assert "Use REDACTED-credential-" in saved_text
    assert token not in saved_text
