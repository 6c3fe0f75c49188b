"""The official SDK's stream accumulator, reading chunks instead of a connection."""

import anthropic
import httpx2

from support.client import MODEL, user_message


def parse(chunks):
    response = httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=(chunk for chunk in chunks))
    http_client = httpx2.Client(transport=httpx2.MockTransport(lambda request: response))
    client = anthropic.Anthropic(api_key="dummy", base_url="http://127.0.0.1:9", max_retries=0, http_client=http_client)
    with client.beta.messages.stream(model=MODEL, max_tokens=1024, messages=[user_message("Hello")]) as stream:
        return stream.get_final_message().content
