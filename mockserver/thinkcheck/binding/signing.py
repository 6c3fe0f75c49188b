"""Bind a new reply's thinking to the conversation that it continues (B40, B45, B48)."""

from dataclasses import replace
from itertools import groupby

from msgspec import Struct

from thinkcheck.binding.check import Account
from thinkcheck.binding.compaction import CompactionPayload, build_compaction_payload
from thinkcheck.binding.digests import Block, build_content_block, build_thinking_block, compute_digest
from thinkcheck.binding.external_content import ExternalContent, binds_listings
from thinkcheck.binding.history import History, Snapshot
from thinkcheck.binding.signature import CANONICAL_VERSION, SignaturePayload, encode_signature
from thinkcheck.binding.version_1 import add_version_1_payload
from thinkcheck.wire.blocks import THINKING_TYPES, find_excluded_blocks, find_tool_references
from thinkcheck.wire.codec import JSON, decode_json, encode_json
from thinkcheck.wire.message import is_blank
from thinkcheck.wire.models import ModelRegistry

_MIN_THINKING_TOKENS = 8


class SignedReply(Struct, frozen=True):
    id: bytes
    content: list[JSON]
    # The blocks that a client must resend.
    blocks: list[Block]
    # The prefix of `blocks`. A threshold compaction or an unbound MCP tool list makes it differ from the request.
    snapshot: Snapshot
    # The payload of its signed `compaction` block, if any.
    compaction_payload: CompactionPayload | None = None


def count_thinking_tokens(block: JSON) -> int:
    return _MIN_THINKING_TOKENS + len(block.get("thinking", "")) // 4


def sign_reply(
    content: list[JSON],
    history: History,
    previous_id: bytes | None,
    model: str,
    account: Account,
    models: ModelRegistry,
) -> SignedReply:
    """Sign each thinking block in `content`, and a `compaction` block with an empty `signature`. Deterministic.

    `previous_id` is the id of the last block in the chain of `history`, and `model` the one that began the reply.
    """
    data = encode_json(content)
    signer = encode_json((model, account.name, account.end_user))
    reply_id = compute_digest(b"%b%b%b%b" % (history.prefix_digest, previous_id or b"", signer, data))
    # Decoded like the client's copy, so that numbers are normalized.
    normalized: list[JSON] = decode_json(data)
    if normalized and normalized[0]["type"] == "compaction" and normalized[0].get("signature") is not None:
        return _sign_compaction(reply_id, normalized[0], history, model)
    prefix, snapshot = history.state.prefix, history.snapshot
    deferred_tools = history.state.root.deferred_tools
    block_types = [block["type"] for block in normalized]
    has_markers = "fallback" in block_types or "compaction" in block_types
    excluded_indexes = find_excluded_blocks(normalized)[1] if has_markers else ()
    signed_content = list(content)
    reply_blocks: list[Block] = []
    follows_blank = False
    chain_id = previous_id
    listings = snapshot.external_content.listings
    thinking_flags = [block_type in THINKING_TYPES for block_type in block_types]
    for is_thinking, group in groupby(range(len(normalized)), thinking_flags.__getitem__):
        run = list(group)
        # Runs alternate, so any run of content but the last precedes a signature, which needs its prefix.
        is_last_run = run[-1] == len(normalized) - 1
        for run_index, index in enumerate(run):
            block = normalized[index]
            if is_thinking:
                is_redacted = block["type"] == "redacted_thinking"
                is_bound = not listings or binds_listings(model)
                payload = SignaturePayload(
                    id=compute_digest(b"%b%d" % (reply_id, index)),
                    reply=reply_id,
                    system=history.state.root.system_digest,
                    tools=history.state.root.tools_digest,
                    referenced_tools_digest=prefix.referenced_tools_digest,
                    messages=prefix.messages,
                    predecessor=previous_id if run_index else chain_id,
                    run_index=run_index,
                    run_length=len(run),
                    follows_blank=follows_blank,
                    ends_reply=all(map(is_blank, content[index + 1 :])),
                    redacted=is_redacted,
                    model=model,
                    account=account.name,
                    tokens=count_thinking_tokens(block),
                    epoch=prefix.epoch,
                    urls=snapshot.external_content.urls,
                    listings=listings if is_bound else (),
                    declined=index in excluded_indexes,
                    end_user=account.end_user,
                    version=CANONICAL_VERSION,
                    unbound_listings=() if is_bound else listings,
                    running_calls_digest=prefix.running_calls_digest,
                    continues_run=index == 0 and _ends_in_thinking(history),
                )
                previous_id = payload.id
                signed_content[index] = block | {"data" if is_redacted else "signature": encode_signature(payload)}
                if not payload.declined:
                    chain_id = payload.id
                    reply_blocks.append(build_thinking_block(index, signed_content[index], follows_blank, payload))
            elif block["type"] == "fallback":
                model = models.get_model_name(block["to"]["model"])
            elif index not in excluded_indexes and not is_blank(block):
                content_block = build_content_block("assistant", index, block)
                if block["type"] == "compaction":  # It replaces all earlier content (B33).
                    state, external = history.state.start_epoch(content_block), ExternalContent(listings=listings)
                    snapshot = Snapshot(snapshot.system, snapshot.tools, state, external)
                    prefix, reply_blocks, chain_id = state.prefix, [], None
                reply_blocks.append(content_block)
                if not is_last_run:
                    prefix = prefix.append_digests(content_block.digest)
                    if deferred_tools:
                        prefix = prefix.add_references(find_tool_references(block), deferred_tools)
            follows_blank = is_blank(block)
    if listings and not binds_listings(model):
        snapshot = replace(snapshot, external_content=snapshot.external_content._replace(listings=()))
    return SignedReply(reply_id, signed_content, reply_blocks, snapshot)


def _ends_in_thinking(history: History) -> bool:
    """Return True if the last block of the request is thinking, as it can be when a paused turn is resumed."""
    ref = history.last_thinking_block
    if ref is None or ref.offset != history.state.offset:
        return False
    return ref.block.index == len(history.messages[ref.message].blocks) - 1


def _sign_compaction(reply_id: bytes, block: JSON, history: History, model: str) -> SignedReply:
    last_role = history.messages[-1].role
    payload = build_compaction_payload(block, history.state.root, model, last_role, history.epoch_prefixes)
    payload = add_version_1_payload(payload, block, history, model)
    block = block | {"signature": block["signature"] or encode_signature(payload)}
    return SignedReply(reply_id, [block], [build_content_block("assistant", 0, block)], history.snapshot, payload)
