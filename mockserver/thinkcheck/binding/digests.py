"""Digests of the canonical form, computed once for each message, system prompt and tool list."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from thinkcheck.binding.canonical import canonicalize_block, canonicalize_system, canonicalize_tool
from thinkcheck.binding.signature import SignaturePayload, decode_thinking_signature
from thinkcheck.wire.blocks import THINKING_TYPES, find_excluded_blocks, find_sources, find_tool_references
from thinkcheck.wire.codec import JSON, encode_sorted_json
from thinkcheck.wire.message import Message, is_blank
from thinkcheck.wire.system_and_tools import System, Tools

DIGEST_SIZE = 16
_MEDIA_TOKENS = 1000

Canonicalizer = Callable[[JSON], JSON]
type ThinkingDigester = Callable[[int, JSON, bool], Block]


def compute_digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:DIGEST_SIZE]


class Block(msgspec.Struct, frozen=True, gc=False):
    """A content or thinking block with its digest. Blank text has no `Block`."""

    role: str
    kind: str
    # Its index in the message's content as sent.
    index: int
    data: JSON
    digest: bytes
    tokens: int = 0
    is_thinking: bool = False
    follows_blank: bool = False
    payload: SignaturePayload | None = None

    @property
    def signature(self) -> str:
        return get_signature(self.data)


def get_signature(block: JSON) -> str:
    """Return the signature of the `thinking` or `redacted_thinking` block `block`."""
    return str(block["signature" if block["type"] == "thinking" else "data"])


class MessageDigests(msgspec.Struct, frozen=True, gc=False):
    """The blocks of `message` that are part of a prefix, from its last `compaction` block on."""

    message: Message
    blocks: list[Block]
    # The concatenated digests of the blocks other than thinking, which splitting messages leaves unchanged (B19).
    content_digests: bytes
    # The same, including thinking.
    all_digests: bytes
    # Each of these has an offset into `content_digests`: before a thinking block, and after any other block.
    thinking: Sequence[tuple[int, Block]]
    tool_references: Sequence[tuple[int, str]]
    urls: Sequence[tuple[int, Block, str]]
    token_count: int
    compaction: Block | None


class SystemAndToolsDigests(NamedTuple):
    system_digest: bytes
    tools_digest: bytes
    # The digest of each deferred tool, by name. `tools_digest` excludes these.
    deferred_tools: dict[str, bytes]
    token_count: int


class ToolsDigests(NamedTuple):
    digest: bytes
    deferred_tools: dict[str, bytes]
    token_count: int


def build_content_block(
    role: str, index: int, block: JSON, scope: bytes = b"", canonicalize: Canonicalizer = canonicalize_block
) -> Block:
    """Digest `block` with the `role` of its message. `scope` distinguishes a turn-scoped system message."""
    canonical = canonicalize(block)
    if block["type"] == "compaction":
        role = "assistant"  # A `compaction` block may start a message of either role (A69).
    data = encode_sorted_json(canonical)
    has_media = len(data) > _MEDIA_TOKENS * 4 and b'"base64"' in data
    size = len(data) - _count_media_bytes(canonical) if has_media else len(data)
    return Block(role, block["type"], index, block, compute_digest(b"%b%b%b" % (role.encode(), scope, data)), size // 4)


def build_thinking_block(index: int, block: JSON, follows_blank: bool, payload: SignaturePayload | None) -> Block:
    digest, tokens = compute_digest(encode_sorted_json(block)), payload.tokens if payload else 0
    return Block("assistant", block["type"], index, block, digest, tokens, True, follows_blank, payload)


def digest_thinking(index: int, block: JSON, follows_blank: bool) -> Block:
    """Digest the thinking `block` of a request, and decode its signature."""
    payload = decode_thinking_signature(get_signature(block))
    if payload and payload.redacted != (block["type"] == "redacted_thinking"):
        payload = None
    return build_thinking_block(index, block, follows_blank, payload)


def _count_media_bytes(value: Any) -> int:
    """Return the number of base64 bytes to exclude from a token estimate, since media is not billed by length."""
    if isinstance(value, list):
        return sum(map(_count_media_bytes, value))
    if not isinstance(value, dict):
        return 0
    if value.get("type") == "base64" and isinstance(value.get("data"), str):
        return max(0, len(value["data"]) - _MEDIA_TOKENS * 4)
    return sum(map(_count_media_bytes, value.values()))


def digest_message(
    message: Message, canonicalize: Canonicalizer = canonicalize_block, get_thinking: ThinkingDigester = digest_thinking
) -> MessageDigests:
    """Digest each block of `message` in the form that `canonicalize` returns. `get_thinking` may add a cache."""
    blocks: list[Block] = []
    digests: list[bytes] = []
    thinking: list[tuple[int, Block]] = []
    references: list[tuple[int, str]] = []
    urls: list[tuple[int, Block, str]] = []
    scope = b"turn-scoped" if message.clear_at == "next_user_message" else b""
    if message.output_config and (config := canonicalize_block(message.output_config)):
        blocks.append(build_content_block(message.role, 0, {"type": "output_config", **config}))
        digests.append(blocks[0].digest)
    start, excluded_indexes = find_excluded_blocks(message.blocks) if message.uses_features else (0, set())
    follows_blank, tokens = False, blocks[0].tokens if blocks else 0
    for index, data in enumerate(message.blocks[start:], start):
        block_type = data["type"]
        is_blank_text = block_type == "text" and is_blank(data)
        if block_type in THINKING_TYPES:
            block = get_thinking(index, data, follows_blank)
            thinking.append((len(digests) * DIGEST_SIZE, block))
            tokens += block.tokens
            if not (block.payload and block.payload.declined):
                blocks.append(block)
        elif index not in excluded_indexes and not is_blank_text:
            block = build_content_block(message.role, index, data, scope, canonicalize)
            blocks.append(block)
            digests.append(block.digest)
            tokens += block.tokens
            if message.uses_features:
                end = len(digests) * DIGEST_SIZE
                references += [(end, name) for name in find_tool_references(data) if block_type != "tool_removal"]
                urls += [(end, block, url) for source_type, url in find_sources(data) if source_type == "url"]
        follows_blank = is_blank_text
    content_digests, all_digests = b"".join(digests), b"".join([block.digest for block in blocks])
    compaction = blocks[0] if blocks and blocks[0].kind == "compaction" else None
    return MessageDigests(
        message, blocks, content_digests, all_digests, thinking or (), references or (), urls or (), tokens, compaction
    )


def digest_system_and_tools(system: System, tools: ToolsDigests) -> SystemAndToolsDigests:
    data = encode_sorted_json(canonicalize_system(system))
    token_count = len(data) // 4 + tools.token_count
    return SystemAndToolsDigests(compute_digest(data), tools.digest, tools.deferred_tools, token_count)


def digest_tools(tools: Tools, canonicalize: Canonicalizer = canonicalize_tool) -> ToolsDigests:
    loaded, deferred = [], {}
    for name, tool in sorted(tools.by_name.items()):
        data = encode_sorted_json(canonicalize(tool))
        if tool.get("defer_loading"):
            deferred[name] = compute_digest(data)
        else:
            loaded.append(data)
    data = b"".join(loaded)
    return ToolsDigests(compute_digest(data), deferred, len(data) // 4)
