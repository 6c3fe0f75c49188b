"""Signed `compaction` blocks, and the validity of the thinking in the turns kept after one (A70-A73, B34).

The block's signature stores the prefix at the end of the summarized messages. The prefixes of the kept turns continue
from that checkpoint, as if no message had been removed.
"""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from thinkcheck.binding.canonical import canonicalize_block
from thinkcheck.binding.digests import Block, SystemAndToolsDigests, compute_digest
from thinkcheck.binding.prefix import RollingPrefix
from thinkcheck.binding.signature import CANONICAL_VERSION, decode_signature, is_mock_signature
from thinkcheck.wire import errors
from thinkcheck.wire.codec import JSON, encode_sorted_json
from thinkcheck.wire.errors import ErrorTemplate
from thinkcheck.wire.models import checks_prefix

# Thinking that was kept through more compactions than this fails, which bounds the size of a signature.
_MAX_EPOCHS = 64


class PrefixCheckpoint(msgspec.Struct, array_like=True, frozen=True):
    """The prefix at the end of the summarized messages, for the thinking of one epoch."""

    epoch: bytes
    messages: bytes
    referenced_tool_names: list[str]
    referenced_tools_digest: bytes
    incompatible_model: str


class CompactionPayload(msgspec.Struct, array_like=True, frozen=True):
    content: bytes
    tool_changes: bytes
    system: bytes
    tools: bytes
    last_role: str
    cuts: list[PrefixCheckpoint]
    # The canonical form's version. A version 1 signature ends before this field.
    version: int = 1
    # This payload in the version 1 form, if that differs.
    version_1_payload: CompactionPayload | None = None


_DECODER = msgspec.msgpack.Decoder(CompactionPayload)

# The payload of each real signature in a recording, or None if only the mock's signatures are valid.
RecordedCompactions = Mapping[str, CompactionPayload] | None


def digest_compaction(block: JSON) -> tuple[bytes, bytes]:
    """Return the digests of the `content` and the `tool_changes` of a `compaction` block."""
    content, tool_changes = map(canonicalize_block(block).get, ("content", "tool_changes"))
    return compute_digest(encode_sorted_json(content)), compute_digest(encode_sorted_json(tool_changes))


def build_compaction_payload(
    block: JSON, root: SystemAndToolsDigests, model: str, last_role: str, epoch_prefixes: list[RollingPrefix]
) -> CompactionPayload:
    """Return the payload of `block`, in which `model` summarizes messages that end with one of `last_role`."""
    checkpoints = []
    for prefix in epoch_prefixes[-_MAX_EPOCHS:]:
        names, tools_digest = sorted(prefix.referenced_tool_names), prefix.referenced_tools_digest
        incompatible_model = prefix.incompatible_model or ("" if checks_prefix(model) else model)
        checkpoints.append(PrefixCheckpoint(prefix.epoch, prefix.messages, names, tools_digest, incompatible_model))
    digests = (*digest_compaction(block), root.system_digest, root.tools_digest)
    return CompactionPayload(*digests, last_role, checkpoints, CANONICAL_VERSION)


class SignedCompaction(NamedTuple):
    """The result of verifying the signed `compaction` block with which a request begins."""

    error_template: ErrorTemplate | None = None
    # Why all thinking from before the block is invalid, or "" if it may be valid.
    invalid_reason: str = ""
    # The prefix from which the kept thinking of each earlier epoch continues.
    start_prefixes: tuple[RollingPrefix, ...] = ()
    # The request that produced the block is not recorded, so the kept thinking cannot be checked.
    has_unknown_origin: bool = False
    # None if the signature is invalid or of unknown origin.
    payload: CompactionPayload | None = None


def verify_compaction(
    block: Block, first_kept: Block | None, root: SystemAndToolsDigests, recorded_payloads: RecordedCompactions
) -> SignedCompaction:
    """Verify the signed `block`, which `first_kept` follows in a request with the `system` and `tools` of `root`."""
    signature = block.data["signature"]
    payload = (recorded_payloads or {}).get(signature) or decode_signature(signature, _DECODER)
    if payload is None:
        if recorded_payloads is None or is_mock_signature(signature):
            return SignedCompaction(errors.COMPACTION_SIGNATURE)
        return SignedCompaction(has_unknown_origin=True)
    content, tool_changes = digest_compaction(block.data)
    if content != payload.content:
        return SignedCompaction(errors.COMPACTION_CONTENT, payload=payload)
    if block.data.get("tool_changes") and tool_changes != payload.tool_changes:
        return SignedCompaction(errors.COMPACTION_TOOL_CHANGES, payload=payload)
    if reason := _get_invalid_reason(payload, first_kept.role if first_kept else "", root):
        return SignedCompaction(invalid_reason=reason, payload=payload)
    prefixes = []
    for checkpoint in payload.cuts:
        prefix = RollingPrefix(checkpoint.messages, checkpoint.epoch, incompatible_model=checkpoint.incompatible_model)
        prefix = prefix.add_references(checkpoint.referenced_tool_names, root.deferred_tools)
        if prefix.referenced_tools_digest == checkpoint.referenced_tools_digest:
            prefixes.append(prefix)
    return SignedCompaction(start_prefixes=tuple(prefixes), payload=payload)


def _get_invalid_reason(payload: CompactionPayload, kept_role: str, root: SystemAndToolsDigests) -> str:
    """Return why all kept thinking is invalid, or "". `kept_role` is the role of the first kept message."""
    if (payload.system, payload.tools) != (root.system_digest, root.tools_digest):
        return f"the compaction request had another `{'system' if payload.system != root.system_digest else 'tools'}`"
    if kept_role == "system":
        return "the first kept message is a system message"
    if kept_role == payload.last_role:
        return f"the first kept message has the role of the last summarized one, `{kept_role}`"
    return ""
