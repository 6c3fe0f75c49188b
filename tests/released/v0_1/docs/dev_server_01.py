import anthropic

from thinkcheck.mockserver import MockServer

with MockServer() as mock:
    mine = mock.in_workspace("billing")
    client = anthropic.Anthropic(base_url=mine.url, api_key="dummy")
    client.messages.create(model="claude-opus-5-5", max_tokens=1024, messages=[{"role": "user", "content": "Hi"}])

(entry,) = mine.journal()
assert entry.request.body["max_tokens"] == 1024
assert entry.request.headers["authorization"] == "[credential]"
assert entry.response.body["stop_reason"] == "end_turn"
