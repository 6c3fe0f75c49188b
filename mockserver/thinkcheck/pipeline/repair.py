"""Repair a request that violates the schema, so that its conversation and its other changes can be diagnosed."""

import re
from typing import Any

from thinkcheck.wire import betas, errors
from thinkcheck.wire.blocks import THINKING_TYPES
from thinkcheck.wire.codec import JSON, decode_json, encode_json
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.headers import OLD_VERSION, RequestHeaders
from thinkcheck.wire.models import ModelRegistry
from thinkcheck.wire.request import PartParser, Request, parse_body, parse_request

_SCHEMA_ERRORS = (errors.EXTRA_FIELD, errors.MISSING_FIELD, errors.BAD_VALUE, errors.UNKNOWN_TAG)
_BLOCK_FIELD = re.compile(r"messages\.\d+\.content\.(\d+)\.(\w+)\.(.*)", re.DOTALL)
_MAX_REPAIRS = 2000


def repair_request(
    data: bytes | ApiError, error: ApiError, headers: RequestHeaders | None, models: ModelRegistry, parser: PartParser
) -> tuple[Request, list[ApiError]] | None:
    """Return the repaired body `data` with each field's error, or None if it has no reply or cannot be repaired."""
    if not headers or error.template not in _SCHEMA_ERRORS or isinstance(data, ApiError) or b"assistant" not in data:
        return None
    repairs: list[ApiError] = []
    permissive_headers = headers._replace(version=OLD_VERSION, betas=betas.KNOWN)
    try:
        # The parts after the one that `error` rejects have not been decoded yet, and may be invalid JSON.
        body = decode_json(data, as_written=True)
        if not isinstance(body, dict) or not isinstance(body.get("messages"), list) or body.get("thread"):
            return None
        conversation = {field: body[field] for field in ("model", "system", "tools", "messages") if field in body}
        for index, message in enumerate(body["messages"]):
            _repair_message(message, index, repairs, parser)
        if isinstance(body.get("thinking"), dict) and not error.path.startswith("thinking"):
            conversation["thinking"] = body["thinking"]
        parsed_body = parse_body(encode_json(conversation | {"max_tokens": 1}), parser)
        return parse_request(permissive_headers, parsed_body, "messages", models, parser), repairs
    except ApiError:
        return None


def _repair_message(message: Any, index: int, repairs: list[ApiError], parser: PartParser) -> None:
    """Edit `message` until it is valid, and append each error to `repairs`. Raise one that cannot be repaired."""
    while True:
        try:
            parser.parse_message(encode_json(message), index)
            return
        except ApiError as error:
            match = _BLOCK_FIELD.fullmatch(error.path)
            if not match or len(repairs) >= _MAX_REPAIRS:
                raise
            if not _repair_field(message["content"][int(match[1])], match[3], error):
                raise
            repairs.append(error)


def _repair_field(block: JSON, field: str, error: ApiError) -> bool:
    """Remove the unknown `field` of `block`, or set a required one of a thinking block. Return False otherwise."""
    if error.template is errors.EXTRA_FIELD and field in block:
        del block[field]
        return True
    if block["type"] in THINKING_TYPES and field in ("thinking", "signature", "data") and block.get(field) != "":
        block[field] = ""
        return True
    return False
