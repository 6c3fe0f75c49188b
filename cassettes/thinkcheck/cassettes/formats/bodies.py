"""Recognize a request body that was logged without its URL, and build the HTTP request that carried it."""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from thinkcheck.cassettes.interaction import ASSUMED_KEY
from thinkcheck.wire.blocks import THINKING_TYPES
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.models import find_model
from thinkcheck.wire.schema import Body

# It is not in the model table, so it is served like the nearest model, without that model's limits.
_DEFAULT_MODEL = "claude-opus-5-5-latest"
_MODEL_IN_NAME = re.compile(r"claude-[a-z0-9]+(?:[-.](?:[a-z]{4,}|[0-9]+))*")
# Any other name may be a gateway's alias for Claude.
_OTHER_VENDOR = re.compile(
    r"(?i)\b(?:gpt|o\d\b|gemini|gemma|llama|mi[sx]tral|deepseek|qwen|grok|nova|titan|command|glm|kimi|minimax)"
)
_CONVERSE_FIELDS = ("inferenceConfig", "toolConfig", "additionalModelRequestFields")
_CONVERSE_NAMES = ("system", "messages", *_CONVERSE_FIELDS)
_DEFAULT_MAX_TOKENS = 64_000
# These are arguments of an SDK's method, or fields that only a cloud platform takes.
_NON_WIRE_FIELDS = (
    *("betas", "anthropic_beta", "anthropic_version", "modelId"),
    *("extra_body", "extra_headers", "extra_query", "timeout"),
)


def is_request_body(value: Any) -> bool:
    """Return True for a body of any vendor's chat API, or the arguments of boto3's `invoke_model`."""
    match value:
        case {"messages": [{"role": _}, *_], "response": response}:  # A logger may have added the reply.
            return isinstance(response, dict) and ("content" in response or response.get("type") == "error")
        case {"messages": [{"role": _}, *_]}:
            return True
        case {"modelId": str(), "body": str(body)}:
            return '"messages"' in body
    return False


def is_other_vendor(body: JSON) -> bool:
    """Return True if `body` names a model of another vendor, and has no thinking."""
    if not _OTHER_VENDOR.search(str(body.get("model") or body.get("modelId"))):
        return False
    return not any(block.get("type") in THINKING_TYPES or "reasoningContent" in block for block in _list_blocks(body))


def build_request(body: JSON, headers: Any = None, *, was_rejected: bool = False) -> JSON:
    """Return the `url`, `headers` and `json` of a request with `body`, which is from any platform or SDK.

    Unless the request `was_rejected`, a field that the API does not define is assumed to be the logger's.
    """
    if "messages" not in body and isinstance(body.get("body"), str):
        body = json.loads(body["body"]) | {"modelId": body["modelId"]}
    if isinstance(headers, list):
        headers = {header["name"]: header["value"] for header in headers}
    model = _resolve_model(str(body.get("model") or body.get("modelId") or ""))
    headers = (body.get("extra_headers") or {}) | (headers or {})
    if _is_converse(body):
        fields = {name: value for name, value in body.items() if name in _CONVERSE_NAMES or was_rejected}
        fields.pop("modelId", None)
        return build_bedrock_request(f"global.anthropic.{model}", "converse", fields)
    if betas := body.get("betas") or body.get("anthropic_beta"):
        headers = {"anthropic-beta": betas} | headers
    fields = {name: value for name, value in body.items() if name not in _NON_WIRE_FIELDS}
    fields |= (body.get("extra_body") or {}) | {"model": model}
    if was_rejected:
        fields.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
    else:
        fields = {name: value for name, value in fields.items() if name in Body.__struct_fields__}
        # A saved conversation need not have this field, which no prefix includes.
        if type(fields.get("max_tokens")) is not int:
            fields["max_tokens"] = _DEFAULT_MAX_TOKENS
    return {"url": "https://api.anthropic.com/v1/messages", "headers": headers, "json": fields}


def build_bedrock_request(model_id: str, action: str, body: Any) -> JSON:
    url = f"https://bedrock-runtime.amazonaws.com/model/{quote(model_id, safe='')}/{action}"
    return {"url": url, "headers": {"authorization": f"Bearer {ASSUMED_KEY}"}, "json": body}


def encode_request(body: Mapping[str, Any]) -> bytes:
    """Return `body` as JSON. Like the arguments of `messages.create`, it may contain the SDK's objects."""

    def convert_object(value: Any) -> Any:
        if not hasattr(value, "to_dict"):
            raise TypeError(f"A request must contain only JSON values and SDK objects, not {type(value).__name__}.")
        return value.to_dict(mode="json")

    return json.dumps(dict(body), ensure_ascii=False, default=convert_object).encode(errors="backslashreplace")


def _resolve_model(name: str) -> str:
    """Return Anthropic's id for `name`, which may have the prefix and suffix of a platform or a gateway."""
    match = _MODEL_IN_NAME.search(name.lower())
    return next(filter(find_model, [name, match[0].replace(".", "-") if match else ""]), _DEFAULT_MODEL)


def _is_converse(body: JSON) -> bool:
    blocks = _list_blocks(body)
    return any(name in body for name in _CONVERSE_FIELDS) or (bool(blocks) and all("type" not in b for b in blocks))


def _list_blocks(body: JSON) -> list[JSON]:
    contents = (message.get("content") for message in body.get("messages") or () if isinstance(message, dict))
    return [block for content in contents if isinstance(content, list) for block in content if isinstance(block, dict)]
