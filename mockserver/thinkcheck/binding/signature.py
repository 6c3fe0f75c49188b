"""Encode and decode the mock's own signatures.

A signature contains everything that the check needs, so a verdict needs no state and survives a restart. The key is
fixed and public: the MAC detects corruption, and provides no secrecy. Any other signature, including one from the real
API, is only recognized as not the mock's, and is never decoded.
"""

import hashlib
import hmac
from binascii import a2b_base64, b2a_base64

import msgspec

# The version of the encoding around a payload. Fields may be appended to a payload without changing it.
FORMAT_VERSION = 1
# The version of the canonical form whose digests a new payload stores.
CANONICAL_VERSION = 2

_KEY = b"thinkcheck signs its own blocks with this key, which is no secret"
# Twelve bytes, so that every signature starts with the same sixteen characters.
_MAGIC = b"thinkcheck:" + bytes([FORMAT_VERSION])
_PREFIX = b2a_base64(_MAGIC, newline=False).decode()
_INITIAL_HMAC = hmac.new(_KEY, _MAGIC, "sha256")
_MAC_SIZE = 16
_LENGTH_SIZE = 4
# Real signatures have 700 to 1,500 characters. Shorter ones would hide truncation.
_MIN_BYTES, _MAX_BYTES = 525, 1125


class SignaturePayload(msgspec.Struct, array_like=True, omit_defaults=True, frozen=True, gc=False):
    """What a thinking block is bound to. Its fields, in this order, are the signature's format."""

    id: bytes
    reply: bytes
    system: bytes
    tools: bytes
    # The digest of the deferred tools that had been referenced (B26).
    referenced_tools_digest: bytes
    messages: bytes
    predecessor: bytes | None
    run_index: int
    run_length: int
    follows_blank: bool
    ends_reply: bool
    redacted: bool
    model: str
    account: str
    tokens: int
    # The digest of the `compaction` block with which its conversation began, if any (B33, B34).
    epoch: bytes = b""
    # Checksums of the content of each earlier URL, 0 if unknown, and of each MCP server's list (B29, B30).
    urls: tuple[int, ...] = ()
    listings: tuple[tuple[str, int], ...] = ()
    # The block precedes a `fallback` block, so it is not part of the chain (B53).
    declined: bool = False
    end_user: str = ""
    # The canonical form's version. A version 1 signature ends before this field.
    version: int = 1
    # In place of `listings`, if a changed list does not fail this model's blocks (B29).
    unbound_listings: tuple[tuple[str, int], ...] = ()
    # The digest of the async calls that were running at its `compaction` block (Y18).
    running_calls_digest: bytes = b""
    # It starts a resumed response, and continues the run with which the paused response ended (R13).
    continues_run: bool = False


_VERSION_1_FIELD_COUNT = SignaturePayload.__struct_fields__.index("version")
_ENCODER = msgspec.msgpack.Encoder()
_DECODER = msgspec.msgpack.Decoder(SignaturePayload)


def _format_signature(data: bytes) -> str:
    """Return the signature for the serialized `data`: magic bytes, length, `data`, MAC and padding, in base64."""
    hasher = _INITIAL_HMAC.copy()
    hasher.update(data)
    mac = hasher.digest()[:_MAC_SIZE]
    head = _MAGIC + len(data).to_bytes(_LENGTH_SIZE) + data + mac
    size = _MIN_BYTES + int.from_bytes(mac[:2]) % (_MAX_BYTES - _MIN_BYTES)
    padding = hashlib.shake_128(mac).digest(max(0, size - len(head)))
    return b2a_base64(head + padding, newline=False).decode()


def encode_signature(payload: msgspec.Struct) -> str:
    if isinstance(payload, SignaturePayload) and payload.version == 1:
        # Cassettes store such signatures in place of redacted ones and look them up by value, so the bytes are fixed.
        return _format_signature(_ENCODER.encode(msgspec.structs.astuple(payload)[:_VERSION_1_FIELD_COUNT]))
    return _format_signature(_ENCODER.encode(payload))


def is_mock_signature(signature: str) -> bool:
    """Return True if `signature` starts like one of the mock's, even if the rest is corrupted."""
    return signature.startswith(_PREFIX)


def decode_thinking_signature(signature: str) -> SignaturePayload | None:
    """Return the payload of `signature`, or None if the mock did not issue it or it was modified."""
    return decode_signature(signature, _DECODER)


def decode_signature[T](signature: str, decoder: msgspec.msgpack.Decoder[T]) -> T | None:
    if not is_mock_signature(signature):
        return None
    try:
        size = int.from_bytes(_decode_leading_bytes(signature, _LENGTH_SIZE))
        data = _decode_leading_bytes(signature, _LENGTH_SIZE + size)[_LENGTH_SIZE:]
        return decoder.decode(data) if _format_signature(data) == signature else None
    except ValueError, msgspec.DecodeError:
        return None


def _decode_leading_bytes(signature: str, size: int) -> bytes:
    """Decode only `size` bytes after the magic bytes. The padding is slow to decode, and is compared as text."""
    return a2b_base64(signature[len(_PREFIX) : len(_PREFIX) + (size + 2) // 3 * 4])[:size]
