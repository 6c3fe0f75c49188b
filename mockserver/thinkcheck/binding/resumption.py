"""The mock's resumption tokens, and the check that a resuming request repeats the paused one (R2-R4, R10, R14, R15).

Like a signature, a token contains all that its check needs, so it is reusable and survives a restart. It also contains
the rest of the paused reply. A real token is only recognized as not the mock's, and is never decoded.
"""

import time
from typing import Any

import msgspec

from thinkcheck.binding.check import PrefixCheckResult
from thinkcheck.binding.digests import compute_digest
from thinkcheck.binding.prefix import PrefixState
from thinkcheck.binding.signature import decode_signature, encode_signature
from thinkcheck.common.linked_list import iter_reversed
from thinkcheck.wire import betas, errors, schema
from thinkcheck.wire.codec import encode_json, encode_sorted_json
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.request import Request

_LIFETIME_SECONDS = 24 * 3600
# These may differ from the paused request (R3), or are compared in another form.
_UNCOMPARED_FIELDS = frozenset(
    {"max_tokens", "stream", "server_timeout_minutes", "service_tier", "thread", "cache_control", "resumption"}
    | {"messages", "system", "tools", "fallback_credit_token"}
)
# A token stores these by value, so that a finding can show them. Any other field may contain a secret.
_READABLE_FIELDS = ("model", "betas", "thinking", "tool_choice", "temperature", "top_p", "top_k", "speed")


class Remainder(msgspec.Struct, array_like=True, frozen=True):
    """The part of a reply that a pause withheld. It starts with the interrupted block."""

    # JSON, since MessagePack cannot encode every number.
    content: bytes
    tag: str
    stop_reason: str
    stop_sequence: str | None
    is_target_case: bool
    # How much of the interrupted block has been returned.
    token_count: int
    character_count: int


class ResumptionPayload(msgspec.Struct, array_like=True, frozen=True):
    """The fields, in this order, are the token's format."""

    version: int
    reply: bytes
    scope: str
    stop_reason: str
    # The JSON or the digest of each field that the resuming request must repeat.
    fields: dict[str, bytes]
    dropped_blocks: bytes
    remainder: Remainder | None
    # In Unix time, or None if the token does not expire.
    expires_at: int | None


_FORMAT_VERSION = 1
_DECODER = msgspec.msgpack.Decoder(ResumptionPayload)


def encode_token(
    request: Request,
    state: PrefixState,
    result: PrefixCheckResult,
    *,
    reply_id: bytes,
    scope: str,
    stop_reason: str,
    remainder: Remainder | None,
    can_expire: bool,
) -> str:
    """Return the token for a paused reply to `request`. `state` ends with the reply's complete blocks."""
    fields, dropped = _encode_fields(request, state), _digest_dropped_blocks(result)
    expires_at = int(time.time()) + _LIFETIME_SECONDS if can_expire else None
    return encode_signature(
        ResumptionPayload(_FORMAT_VERSION, reply_id, scope, stop_reason, fields, dropped, remainder, expires_at)
    )


def decode_token(request: Request) -> ResumptionPayload | None:
    """Return the payload of the token of `request`, or None if it has none that the mock issued."""
    token = request.resumption_token
    payload = decode_signature(token, _DECODER) if token else None
    return payload if payload and payload.version == _FORMAT_VERSION else None


def verify_token(request: Request, state: PrefixState, scope: str) -> ResumptionPayload:
    """Return the payload of the token of `request`, or raise if that token cannot resume it within `scope`."""
    if (payload := decode_token(request)) is None:
        raise errors.TOKEN_INVALID("resumption.token")
    has_expired = payload.expires_at is not None and payload.expires_at < time.time()
    if has_expired or request.endpoint == "batch" or payload.scope != scope:
        raise errors.TOKEN_UNUSABLE("resumption.token")
    if request.endpoint == "count":  # It cannot repeat every field.
        return payload
    fields = _encode_fields(request, state)
    for name in dict.fromkeys([*fields, *payload.fields]):
        old, new = payload.fields.get(name, b"null"), fields.get(name, b"null")
        if old != new:
            values = tuple(map(msgspec.json.decode, (old, new))) if name in _READABLE_FIELDS else None
            raise _build_change_error(name, payload, values)
    if not request.body.max_tokens:
        raise errors.RESUMPTION_MAX_TOKENS("max_tokens")
    return payload


def verify_dropped_blocks(payload: ResumptionPayload, result: PrefixCheckResult) -> None:
    """Raise if the model would read other thinking blocks than it did before the pause (R15)."""
    if payload.stop_reason != "pause_turn" and payload.dropped_blocks != _digest_dropped_blocks(result):
        raise _build_change_error("thinking.block_binding", payload, None)


def _build_change_error(path: str, payload: ResumptionPayload, values: tuple[Any, ...] | None) -> ApiError:
    return errors.RESUMPTION_CHANGED(path, reply_id=payload.reply, old_and_new=values)


def _digest_dropped_blocks(result: PrefixCheckResult) -> bytes:
    return compute_digest(b"".join([item.payload.id for item in result.mismatches if item.action == "dropped"]))


def _encode_fields(request: Request, state: PrefixState) -> dict[str, bytes]:
    """Return the fields that must not change and are not null. Key order counts in `tools` and `output_config`."""
    body = request.body
    values = {name: getattr(body, name) for name in schema.Body.__struct_fields__ if name not in _UNCOMPARED_FIELDS}
    thinking = {
        "type": request.thinking_type,
        "display": request.thinking.display,
        "budget_tokens": request.thinking.budget,
    }
    values |= {
        "thinking": thinking,
        "container": request.skills,
        "mcp_servers": request.mcp_servers_without_tokens,
        "output_config": encode_json(body.output_config),
        # A paused thread may be resumed without a thread (R19).
        "betas": sorted(request.headers.betas - {betas.THREADS}),
        "user_profile": request.headers.profile_id,
        "system": [block["text"] for block in request.system.prompt_blocks],
        "tools": encode_json(
            [[item for item in tool.items() if item[0] != "cache_control"] for tool in request.tools.definitions]
        ),
        "messages": [state.prefix.messages, *(ref.block.digest for ref in iter_reversed(state.thinking_blocks))],
    }
    encoded = {name: encode_sorted_json(value) for name, value in values.items() if value is not None}
    return {name: data if name in _READABLE_FIELDS else compute_digest(data) for name, data in encoded.items()}
