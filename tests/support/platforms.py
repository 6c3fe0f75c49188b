"""Correct agents on each cloud SDK, configured by the environment alone, and raw requests to each platform."""

import json
from functools import cache

import anthropic
import boto3
from botocore.config import Config

from support.client import LOOKUP, MODEL, build_tool_results, send_request, user_message

PROFILE = f"us.anthropic.{MODEL}"
SPEC = {
    "toolSpec": {"name": "lookup", "description": "Look a word up.", "inputSchema": {"json": LOOKUP["input_schema"]}}
}
CACHE_POINT = {"cachePoint": {"type": "default"}}
SDKS = {
    "bedrock": (anthropic.AnthropicBedrock, PROFILE),
    "mantle": (anthropic.AnthropicBedrockMantle, f"anthropic.{MODEL}"),
    "vertex": (anthropic.AnthropicVertex, MODEL),
    "foundry": (anthropic.AnthropicFoundry, MODEL),
}
ENVELOPES = list(SDKS)
_get_session = cache(boto3.Session)
# Each new client would load the machine's certificates again.
_get_http_client = cache(anthropic.DefaultHttpxClient)


def create_bedrock_runtime():
    return _get_session().client("bedrock-runtime", config=Config(retries={"total_max_attempts": 1}))


def create_sdk_client(platform, **options):
    return SDKS[platform][0](max_retries=0, http_client=_get_http_client(), **options)


class SdkAgent:
    def __init__(self, platform, stream=False, **fields):
        self.client, self.stream, self.messages = create_sdk_client(platform), stream, [user_message("Question")]
        self.fields = {"model": SDKS[platform][1], "max_tokens": 4096, "tools": [LOOKUP]} | fields

    def add_turn(self):
        if self.stream:
            with self.client.messages.stream(messages=self.messages, **self.fields) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.client.messages.create(messages=self.messages, **self.fields)
        results = build_tool_results([block.model_dump() for block in reply.content])
        self.messages += [
            {"role": "assistant", "content": reply.content},
            results if results["content"] else user_message("More"),
        ]
        return reply


class ConverseAgent:
    def __init__(self, stream=False, **fields):
        self.client, self.stream = create_bedrock_runtime(), stream
        self.messages = [user_message([{"text": "Question"}])]
        self.fields = {"modelId": PROFILE, "toolConfig": {"tools": [SPEC]}} | fields

    def add_turn(self):
        if self.stream:
            content = _accumulate_blocks(self.client.converse_stream(messages=self.messages, **self.fields)["stream"])
        else:
            content = self.client.converse(messages=self.messages, **self.fields)["output"]["message"]["content"]
        call_ids = [block["toolUse"]["toolUseId"] for block in content if "toolUse" in block]
        results = [{"toolResult": {"toolUseId": call_id, "content": [{"json": {"found": 1}}]}} for call_id in call_ids]
        self.messages += [{"role": "assistant", "content": content}, user_message(results or [{"text": "More"}])]
        return content


def _accumulate_blocks(stream):
    blocks = {}
    for event in stream:
        if start := event.get("contentBlockStart"):
            blocks[start["contentBlockIndex"]] = {"toolUse": start["start"]["toolUse"] | {"input": ""}}
        elif delta_event := event.get("contentBlockDelta"):
            block, delta = blocks.setdefault(delta_event["contentBlockIndex"], {}), delta_event["delta"]
            if "text" in delta:
                block["text"] = block.get("text", "") + delta["text"]
            elif "toolUse" in delta:
                block["toolUse"]["input"] += delta["toolUse"]["input"]
            elif "redactedContent" in delta["reasoningContent"]:
                block |= delta
            else:
                reasoning_text = block.setdefault("reasoningContent", {"reasoningText": {"text": ""}})["reasoningText"]
                for name, text in delta["reasoningContent"].items():
                    reasoning_text[name] = reasoning_text.get(name, "") + text
    for block in blocks.values():
        if "toolUse" in block:
            block["toolUse"]["input"] = json.loads(block["toolUse"]["input"] or "{}")
    return list(blocks.values())


def create_agent(platform, stream=False, thinking=None):
    extra_fields = {"thinking": thinking} if thinking else {}
    if platform == "converse":
        return ConverseAgent(stream, additionalModelRequestFields=extra_fields)
    return SdkAgent(platform, stream, **extra_fields)


def build_platform_request(platform, messages=None, *, model=None, stream=False, betas=(), location="global", **fields):
    """Return the path, headers and body of a request to a platform."""
    headers = {"authorization": "Bearer dummy"}
    if platform == "converse":
        path = f"/model/{model or PROFILE}/{'converse-stream' if stream else 'converse'}"
        return path, headers, {"messages": messages or [user_message([{"text": "Hi"}])], **fields}
    model, body = model or SDKS[platform][1], {"max_tokens": 4096, "messages": messages or [user_message("Hi")]}
    if platform == "bedrock":
        body |= {"anthropic_version": "bedrock-2023-05-31", "anthropic_beta": list(betas)}
        return f"/model/{model}/{'invoke-with-response-stream' if stream else 'invoke'}", headers, body | fields
    headers["anthropic-beta"], body["stream"] = ",".join(betas), stream
    if platform == "vertex":
        action = "streamRawPredict" if stream else "rawPredict"
        path = f"/v1/projects/p/locations/{location}/publishers/anthropic/models/{model}:{action}"
        return path, headers, body | {"anthropic_version": "vertex-2023-10-16"} | fields
    headers["anthropic-version"] = "2023-06-01"
    if platform == "mantle":
        headers["authorization"] = "AWS4-HMAC-SHA256 Credential=dummy/20270101/us-east-1/bedrock-mantle/aws4_request"
    return "/anthropic/v1/messages", headers, body | {"model": model} | fields


def post_to_platform(mock, platform, messages=None, *, headers=None, **fields):
    """Send a request to a platform. A field or header that is None is omitted."""
    path, default_headers, body = build_platform_request(platform, messages, **fields)
    sent_headers = {name: value for name, value in (default_headers | (headers or {})).items() if value is not None}
    data = json.dumps({name: value for name, value in body.items() if value is not None}).encode()
    return send_request(mock.url + path, "POST", data, sent_headers)


def get_platform_error(response):
    """Return the message of an error in any platform's format."""
    assert response.status != 200
    return response.json.get("error", response.json)["message"]
