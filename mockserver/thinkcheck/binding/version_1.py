"""Verify signatures that were issued with version 1 of the canonical form.

Version 1 differs from the current form in three ways:

- A `caller` other than `direct` counted (B21).
- `input_examples: []`, and a null `properties` or `required` in `input_schema`, counted (B25).
- The attribution block was discarded on every platform (B31).

A request with such a signature is digested a second time, in the version 1 form. Each digest in a version 1 payload
that matches is replaced by the current digest of the same content, so no other module handles two forms. A digest
that does not match stays, and fails the check as usual. Other requests only run `has_version_1_signature`.
"""

from msgspec.structs import replace

from thinkcheck.binding.canonical import canonicalize_block, canonicalize_tool
from thinkcheck.binding.compaction import CompactionPayload, build_compaction_payload, digest_compaction
from thinkcheck.binding.digests import compute_digest, digest_message, digest_system_and_tools, digest_tools
from thinkcheck.binding.external_content import ExternalContent, binds_listings, compute_listing_checksums
from thinkcheck.binding.history import History, Snapshot
from thinkcheck.binding.prefix import PrefixState
from thinkcheck.binding.signature import CANONICAL_VERSION, SignaturePayload
from thinkcheck.wire.codec import JSON, encode_sorted_json
from thinkcheck.wire.request import Request
from thinkcheck.wire.system_and_tools import System
from thinkcheck.wire.validation.tool_set import McpToolLists


def has_version_1_signature(history: History) -> bool:
    """Check the oldest signatures only: a conversation never continues from the current version with version 1."""
    first_ref = history.state.first_thinking_block
    if first_ref and first_ref.block.payload and first_ref.block.payload.version == 1:
        return True
    return bool(history.compaction and history.compaction.payload and history.compaction.payload.version == 1)


def upgrade_history(history: History, request: Request, tool_lists: McpToolLists) -> History:
    """Return the `history` of `request` with its version 1 payloads converted to the current form."""
    snapshot, state = history.snapshot, history.state
    compaction_payloads = _get_version_1_compaction_payloads(history)
    v1_history = _build_version_1_history(snapshot, compaction_payloads)

    def upgrade_root[T: (SignaturePayload, CompactionPayload)](payload: T) -> T:
        system = _upgrade_digest(payload.system, v1_history.state.root.system_digest, state.root.system_digest)
        tools = _upgrade_digest(payload.tools, v1_history.state.root.tools_digest, state.root.tools_digest)
        return replace(payload, system=system, tools=tools)

    if history.compaction and history.compaction.payload and history.compaction.payload.version == 1:
        [(signature, v1_payload)] = compaction_payloads.items()
        upgraded = replace(upgrade_root(v1_payload), version=CANONICAL_VERSION, version_1_payload=v1_payload)
        history = History(snapshot, {signature: upgraded})
    v1_listings = compute_listing_checksums(request, tool_lists, _canonicalize_tool) if request.body.mcp_servers else ()
    upgraded_listings = dict(zip(v1_listings, snapshot.external_content.listings, strict=True))
    for index, (ref, v1_ref) in enumerate(zip(history.thinking_blocks, v1_history.thinking_blocks, strict=True)):
        if (payload := ref.block.payload) and payload.version == 1:
            listings = tuple(upgraded_listings.get(listing, listing) for listing in payload.listings)
            is_bound = binds_listings(payload.model)
            tools_digests = (v1_ref.prefix.referenced_tools_digest, ref.prefix.referenced_tools_digest)
            payload = replace(
                upgrade_root(payload),
                referenced_tools_digest=_upgrade_digest(payload.referenced_tools_digest, *tools_digests),
                messages=_upgrade_digest(payload.messages, v1_ref.prefix.messages, ref.prefix.messages),
                epoch=_upgrade_digest(payload.epoch, v1_history.state.prefix.epoch, state.prefix.epoch),
                listings=listings if is_bound else (),
                unbound_listings=() if is_bound else listings,
            )
            history.thinking_blocks[index] = replace(ref, block=replace(ref.block, payload=payload))
    return history


def add_version_1_payload(payload: CompactionPayload, block: JSON, history: History, model: str) -> CompactionPayload:
    """Return `payload` with the version 1 digests of the summarized messages, if those differ.

    A compaction request does not contain the kept turns, so their thinking may always be of version 1.
    """
    v1_history = _build_version_1_history(history.snapshot, _get_version_1_compaction_payloads(history))
    v1_root, v1_prefixes = v1_history.state.root, v1_history.epoch_prefixes
    v1_payload = build_compaction_payload(block, v1_root, model, payload.last_role, v1_prefixes)
    return payload if v1_payload == payload else replace(payload, version_1_payload=v1_payload)


def _upgrade_digest(signed_digest: bytes, v1_digest: bytes, current_digest: bytes) -> bytes:
    return current_digest if signed_digest == v1_digest else signed_digest


def _get_version_1_compaction_payloads(history: History) -> dict[str, CompactionPayload]:
    """Return the payload from which version 1 thinking in the kept turns continues, keyed by its signature."""
    payload = history.compaction.payload if history.compaction else None
    if payload is None:
        return {}
    block = next(history.snapshot.iter_blocks()).block.data
    # `verify_compaction` digests the block's own fields in the current form.
    v1_tool_changes = compute_digest(encode_sorted_json(_canonicalize_block(block).get("tool_changes")))
    tool_changes = _upgrade_digest(payload.tool_changes, v1_tool_changes, digest_compaction(block)[1])
    return {block["signature"]: payload.version_1_payload or replace(payload, tool_changes=tool_changes)}


def _build_version_1_history(snapshot: Snapshot, compaction_payloads: dict[str, CompactionPayload]) -> History:
    system = System(snapshot.system.blocks) if snapshot.system.attribution else snapshot.system
    state = PrefixState(digest_system_and_tools(system, digest_tools(snapshot.tools, _canonicalize_tool)))
    for _, digests in reversed(list(snapshot.state.iter_ancestors())):
        message = digests.message
        has_tool_definitions = not message.block_types.isdisjoint(("tool_addition", "compaction"))
        may_differ = has_tool_definitions or any(map(_has_indirect_caller, message.blocks))
        state = state.append_message(digest_message(message, _canonicalize_block) if may_differ else digests)
    return History(Snapshot(system, snapshot.tools, state, ExternalContent()), compaction_payloads)


def _has_indirect_caller(block: JSON) -> bool:
    return block.get("caller") not in (None, {"type": "direct"})


def _canonicalize_block(block: JSON) -> JSON:
    canonical = canonicalize_block(block)
    if _has_indirect_caller(block):
        canonical["caller"] = canonicalize_block(block["caller"])
    if block["type"] == "tool_addition" and block["tool"]["type"] == "tool_definition":
        canonical["tool"]["definition"] = _canonicalize_tool(block["tool"]["definition"])
    if block.get("tool_changes"):
        canonical["tool_changes"] = list(map(_canonicalize_block, block["tool_changes"]))
    return canonical


def _canonicalize_tool(tool: JSON) -> JSON:
    verbatim_fields = {name: tool[name] for name in ("input_examples", "input_schema") if tool.get(name) is not None}
    return canonicalize_tool(tool) | verbatim_fields
