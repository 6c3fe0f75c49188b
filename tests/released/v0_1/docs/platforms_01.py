import boto3
from anthropic import AnthropicVertex


def test_converse(messages_api):
    client = boto3.client("bedrock-runtime")
    messages = []
    for question in ("Hello", "And then?"):
        messages.append({"role": "user", "content": [{"text": question}]})
        reply = client.converse(modelId="us.anthropic.claude-opus-5-5", messages=messages)
        messages.append(reply["output"]["message"])
    messages_api.assert_intact()


def test_vertex(messages_api):
    client = AnthropicVertex()
    messages = []
    for question in ("Hello", "And then?"):
        messages.append({"role": "user", "content": question})
        reply = client.messages.create(model="claude-opus-5-5", max_tokens=1024, messages=messages)
        messages.append({"role": "assistant", "content": reply.content})
    messages_api.assert_intact()
