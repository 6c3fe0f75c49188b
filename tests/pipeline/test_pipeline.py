"""Every entry point shares one pipeline, and no server's state reaches another."""

import json

from support.client import HEADERS, MODEL, Chat, post_messages, send_request, user_message
from thinkcheck import cassettes
from thinkcheck.mockserver import MockServer

ALIASES = {"house": MODEL}
SIGV4 = "AWS4-HMAC-SHA256 Credential=id/20270108/us-east-1/aws-external-anthropic/aws4_request, Signature=dummy"


def post_converse(server):
    body = json.dumps({"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}).encode()
    return send_request(f"{server.url}/model/anthropic.house/converse", "POST", body, {"authorization": "Bearer dummy"})


def test_model_alias_does_not_leak_to_next_server():
    with MockServer(models=ALIASES) as aliased:
        assert post_converse(aliased).status == 200
    with MockServer() as plain:
        assert post_converse(plain).status == 400


def test_cassette_replays_aliased_model(tmp_path):
    path = tmp_path / "chat.json"
    with MockServer(models=ALIASES) as upstream, cassettes.record(path, upstream.url, models=ALIASES) as recorder:
        recorded = Chat(recorder, model="house").add_turns(3).messages
    with cassettes.replay(path, models=ALIASES) as server:
        assert Chat(server, model="house").add_turns(3).messages == recorded
    server.assert_intact()


def test_sigv4_request_gets_same_status_live_and_in_replay(tmp_path):
    path, headers = tmp_path / "chat.json", dict(HEADERS, authorization=SIGV4) | {"x-api-key": None}
    with MockServer() as upstream, cassettes.record(path, upstream.url) as recorder:
        post_messages(recorder, [user_message("Hi")])
        live = post_messages(upstream, [user_message("Hi")], headers=headers)
    with cassettes.replay(path) as server:
        replayed = post_messages(server, [user_message("Hi")], headers=headers)
    assert (live.status, replayed.status) == (200, 200)
