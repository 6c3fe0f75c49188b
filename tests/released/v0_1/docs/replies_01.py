import anthropic
from thinkcheck.mockserver import MockServer

with MockServer() as mock:
    mock.script(
        {"error": {"status": 529}},
        {"content": [{"type": "thinking"}, {"type": "tool_use", "name": "lookup", "input": {"word": "seal"}}]},
    )
    client = anthropic.Anthropic(base_url=mock.url, api_key="dummy")
    reply = client.messages.create(
        model="claude-opus-5-5", max_tokens=1024, messages=[{"role": "user", "content": "Hi"}]
    )

assert reply.stop_reason == "tool_use"
assert reply.content[0].signature
