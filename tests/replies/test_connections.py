"""Concurrent, slow and interrupted connections, on Anthropic's routes and the cloud routes."""

import asyncio
import json
import socket
from urllib.parse import urlsplit

import aiohttp
import pytest

from support.client import HEADERS, MODEL, Chat, assistant_message, post_messages, text_block, user_message
from support.platforms import ENVELOPES, create_agent
from thinkcheck.mockserver import MockServer
from thinkcheck.wire.sse import accumulate_events, decode_events


def open_request(mock, messages, body_fraction=1.0):
    """Return a socket that has sent the headers and `body_fraction` of the body of a streaming request."""
    body = json.dumps({"model": MODEL, "max_tokens": 1024, "messages": messages, "stream": True}).encode()
    headers = "".join(f"{name}: {value}\r\n" for name, value in HEADERS.items())
    header_section = f"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\n{headers}content-length: {len(body)}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", urlsplit(mock.url).port), timeout=30)
    connection.sendall(header_section.encode() + body[: int(len(body) * body_fraction)])
    return connection


def read_until(connection, expected):
    data = b""
    while expected not in data:
        data += (chunk := connection.recv(65536))
        assert chunk
    return data


def test_500_concurrent_paced_streams_complete(mock):
    resource = pytest.importorskip("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    mock.script({"tokens_per_second": 20, "times": "always"})

    async def run_conversation(session, number, all_open):
        messages = [user_message(f"Question {number}")]
        for _ in range(2):
            body = {"model": MODEL, "max_tokens": 1024, "messages": messages, "stream": True}
            async with session.post(f"{mock.url}/v1/messages", json=body, headers=HEADERS) as response:
                await all_open.wait()
                events = decode_events(await response.read())
            assert events[-1]["type"] == "message_stop"
            messages += [assistant_message(accumulate_events(events)["content"]), user_message("More")]

    async def run_all_conversations():
        all_open = asyncio.Barrier(500)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(run_conversation(session, number, all_open) for number in range(500)))

    asyncio.run(run_all_conversations())
    report = mock.report()
    assert (report.verdict, report.requests, report.blocks_checked) == ("intact", 1000, 500)


def test_client_disconnects_do_not_affect_completed_requests(mock, caplog):
    chat = Chat(mock).add_turns(3)
    assert chat.send(system="Changed.").status == 400
    mock.script({"tokens_per_second": 1})
    open_request(mock, chat.messages, body_fraction=0.5).close()
    with open_request(mock, chat.messages) as connection:
        read_until(connection, b"content_block_start")
    chat.add_turns(2)
    report = mock.report()
    assert [(finding.cause, finding.request) for finding in report.findings] == [("system-changed", 4)]
    assert (report.requests, report.blocks_checked, len(mock.journal())) == (7, 4, 7)
    assert not caplog.records


def test_partial_reply_can_be_resent_while_its_stream_is_open(mock):
    chat = Chat(mock).add_turns(1)
    mock.script({"stall": {"inside": "text"}})
    with open_request(mock, chat.messages) as connection:
        lines = read_until(connection, b"text_delta").split(b"\n")
        content = accumulate_events([json.loads(line[6:]) for line in lines if line.startswith(b"data: ")])["content"]
        assert (
            post_messages(
                mock, [*chat.messages, assistant_message([*content, text_block("[stopped]")]), user_message("Stop")]
            ).status
            == 200
        )
    mock.assert_intact()


def test_stall_does_not_block_shutdown(caplog):
    with MockServer() as mock:
        mock.script({"stall": {"after_events": 1}})
        connection = open_request(mock, [user_message("Hi")])
        read_until(connection, b"message_start")
    with connection, connection.makefile("rb") as remainder:
        assert b"message_stop" not in remainder.read()
    assert not caplog.records


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("platform", [*ENVELOPES, "converse"])
def test_cloud_clients_recover_from_each_fault(messages_api, platform, stream):
    client = create_agent(platform, stream)
    client.add_turn()
    faults = [
        {"error": {"status": 429}},
        {"error": {"status": 500}},
        {"error": {"status": 529, "inside": "thinking"}},
        {"disconnect": {}},
        {"disconnect": {"inside": "thinking"}},
    ]
    for fault in faults:
        messages_api.script(fault)
        with pytest.raises(
            Exception, match=r"Rate limited|Internal server error|Overloaded|(?i:connection)|prematurely"
        ):
            client.add_turn()
    messages_api.script({"tokens_per_second": 5000, "stall": {"inside": "text", "seconds": 0.01}}, {"cut_off": "text"})
    for _ in range(3):
        client.add_turn()
    messages_api.assert_intact()
    assert [recovery.history for recovery in messages_api.report().recoveries] == ["intact"] * (len(faults) + 2)


@pytest.mark.parametrize("platform", ENVELOPES)
def test_cloud_sdks_retry_errors_and_disconnects(messages_api, monkeypatch, platform):
    monkeypatch.setattr("anthropic._base_client.time.sleep", lambda seconds: None)
    client = create_agent(platform)
    client.client = client.client.with_options(max_retries=4)
    client.add_turn()
    messages_api.script([{"error": {"status": status}} for status in (429, 500, 529)], {"disconnect": {}})
    client.add_turn()
    messages_api.assert_intact()
    assert [recovery.next_request for recovery in messages_api.report().recoveries] == [3, 4, 5, 6]
