import tempfile
from pathlib import Path

import anthropic

from thinkcheck import cassettes
from thinkcheck.mockserver import MockServer


def converse(url, second_system):
    client = anthropic.Anthropic(base_url=url, api_key="dummy")
    request = {"model": "claude-opus-5-5", "max_tokens": 1024}
    messages = [{"role": "user", "content": "Hello"}]
    reply = client.messages.create(**request, system="It is Monday.", messages=messages)
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": "Go on"}]
    client.messages.create(**request, system=second_system, messages=messages)


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "chat.json")
    with MockServer() as api, cassettes.record(path, api.url) as recorder:  # The mock stands in for the API.
        converse(recorder.url, "It is Monday.")

    with cassettes.replay(path) as player:
        converse(player.url, "It is Monday.")
        player.assert_intact()
        try:
            converse(player.url, "It is Tuesday.")
        except anthropic.BadRequestError:
            pass
    assert player.report().findings[0].cause == "system-changed"
