"""The check of signatures, runs of thinking blocks, prefixes and the predecessor chain (B36-B62, B92-B94).

It checks every block, even where the API does not, since the report includes changes that the API accepts.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from thinkcheck.binding.history import History
from thinkcheck.binding.prefix import ThinkingBlockRef, matches_prefix
from thinkcheck.binding.signature import SignaturePayload
from thinkcheck.wire import errors
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.message import is_blank
from thinkcheck.wire.models import Model, find_model
from thinkcheck.wire.schema import Behavior

EnforcementMode = Literal["enforce", "allow", "drop"]
MismatchAction = Literal["refused", "dropped", "allowed", "unchecked"]

PREFIX_MISMATCH = "prefix_binding_mismatch"
MODEL_MISMATCH = "model_binding_mismatch"
ACCOUNT_MISMATCH = "organization_binding_mismatch"
END_USER_MISMATCH = "end_user_binding_mismatch"
# Starts an `end_user` that is the id of a `passthrough` user profile (B99).
PASSTHROUGH_PREFIX = "passthrough:"

_ACTION_BY_BEHAVIOR: dict[Behavior, MismatchAction] = {"error": "refused", "drop_block": "dropped"}
_ACTION_BY_MODE: dict[EnforcementMode, MismatchAction] = {"enforce": "refused", "allow": "allowed", "drop": "dropped"}


class Account(NamedTuple):
    # Linked accounts share a name (B97).
    name: str = "default"
    enforcement_mode: EnforcementMode = "enforce"
    end_user: str = ""


class BlockMismatch(NamedTuple):
    """A thinking block that fails the check for `reason`, and the `action` that the API takes."""

    ref: ThinkingBlockRef
    payload: SignaturePayload
    reason: str
    action: MismatchAction


@dataclass(slots=True)
class PrefixCheckResult:
    mismatches: list[BlockMismatch] = field(default_factory=list)
    # The id that the first block of the reply stores as its predecessor.
    previous: bytes | None = None
    # Blocks beside which blank text was added or removed. Whether the API rejects that is unknown.
    blank_changes: list[ThinkingBlockRef] = field(default_factory=list)

    @property
    def rejected_mismatch(self) -> BlockMismatch | None:
        return self.mismatches[-1] if self.mismatches and self.mismatches[-1].action == "refused" else None

    def build_transformations(self) -> list[JSON]:
        types = {"dropped": "thinking_dropped", "allowed": "thinking_mismatch_allowed"}
        return [
            {"type": types[mismatch.action], "path": mismatch.ref.path, "reason": mismatch.reason}
            for mismatch in self.mismatches
            if mismatch.action in types
        ]


def check_prefixes(history: History, model: Model, behavior: Behavior | None, account: Account) -> PrefixCheckResult:
    """Return the mismatches in `history`, for the caller to enforce. Raise for an invalid signature or run."""
    result = PrefixCheckResult()
    if history.compaction and history.compaction.error_template:
        raise history.compaction.error_template("messages.0.content.0")
    signers, last_ref = history.state.signers, history.last_thinking_block
    if last_ref and (last_payload := last_ref.block.payload) and signers and not history.compaction:
        is_run_complete = last_payload.run_index + 1 == last_payload.run_length
        if is_run_complete and not any(get_unreadable_reason(signer, model, account) for signer in signers):
            return PrefixCheckResult(previous=last_payload.id)
    if last_ref:
        _check_turn_endings(history)
        payloads = _get_payloads(history)
        _check_runs(history, payloads, result)
        action = get_mismatch_action(model, behavior, account)
        result.mismatches, result.previous = _find_mismatches(history, payloads, model, action, account)
    return result


def get_mismatch_action(model: Model, behavior: Behavior | None, account: Account) -> MismatchAction:
    """Return what the API does with a prefix mismatch. `behavior` is the request's `prefix_mismatch_behavior`."""
    if not model.checks_prefix:
        return "unchecked"
    if behavior:
        return _ACTION_BY_BEHAVIOR[behavior]
    if model.enforced_for == "everyone" and account.enforcement_mode == "allow":
        return "refused"
    return _ACTION_BY_MODE[account.enforcement_mode]


def _check_turn_endings(history: History) -> None:
    """Raise if an assistant turn ends in a `thinking` block, unless the reply was issued that way."""
    messages = history.messages
    for ref in history.thinking_blocks:
        is_last = ref.block.index == len(messages[ref.message].blocks) - 1
        if is_last and ref.block.kind == "thinking" and not (ref.block.payload and ref.block.payload.ends_reply):
            following = next((message for message in messages[ref.message + 1 :] if message.blocks), None)
            if following is None or following.role != "assistant":
                raise errors.ENDS_IN_THINKING(f"messages.{ref.message}")


def _get_payloads(history: History) -> list[SignaturePayload]:
    """Return the payload of each thinking block in `history`, or raise for the first invalid signature."""
    payloads = []
    for ref in history.thinking_blocks:
        if ref.block.payload is None:
            raise (errors.BAD_SIGNATURE if ref.block.kind == "thinking" else errors.BAD_DATA)(ref.path)
        payloads.append(ref.block.payload)
    return payloads


def _are_separated(history: History, first: ThinkingBlockRef, second: ThinkingBlockRef) -> bool:
    """Return True if a block that is in no prefix, such as `fallback`, separates `first` and `second` (B53)."""
    blocks = [block for message in history.messages[first.message : second.message] for block in message.blocks]
    blocks += history.messages[second.message].blocks[: second.block.index]
    return not all(map(is_blank, blocks[first.block.index + 1 :]))


def _check_runs(history: History, payloads: list[SignaturePayload], result: PrefixCheckResult) -> None:
    """Raise unless adjacent thinking blocks are exactly one issued run, complete and in order (B48, B49)."""
    refs = history.thinking_blocks
    last_ref, last_payload = refs[0], payloads[0]
    if last_payload.run_index or last_payload.continues_run:
        raise errors.RUN_MODIFIED(last_ref.path)
    for ref, payload in zip(refs[1:], payloads[1:], strict=True):
        is_adjacent = ref.offset == last_ref.offset and not _are_separated(history, last_ref, ref)
        if last_payload.run_index + 1 < last_payload.run_length:
            if not is_adjacent:
                raise errors.RUN_MODIFIED(last_ref.path)
            if payload.predecessor != last_payload.id or payload.run_index != last_payload.run_index + 1:
                raise errors.RUN_MODIFIED(ref.path)
            if ref.block.follows_blank:
                result.blank_changes.append(ref)
        elif payload.run_index or (payload.continues_run and not is_adjacent):
            raise errors.RUN_MODIFIED(ref.path)
        elif is_adjacent and not ref.block.follows_blank and not payload.continues_run:
            if not (payload.follows_blank and payload.predecessor == last_payload.id):
                raise errors.RUN_MODIFIED(ref.path)
            result.blank_changes.append(ref)
        last_ref, last_payload = ref, payload
    if last_payload.run_index + 1 < last_payload.run_length:
        raise errors.RUN_MODIFIED(last_ref.path)


def _find_mismatches(
    history: History, payloads: list[SignaturePayload], model: Model, default_action: MismatchAction, account: Account
) -> tuple[list[BlockMismatch], bytes | None]:
    """Return the mismatches up to the first rejected one, and the id of the last block in the chain."""
    external, mismatches = history.snapshot.external_content, []
    previous_id: bytes | None = None
    # These three are recomputed only when the signer changes.
    signer, producer, unreadable_reason = None, model, None
    is_run_dropped = False
    for ref, payload in zip(history.thinking_blocks, payloads, strict=True):
        if signer != (payload.model, payload.account, payload.end_user):
            signer = (payload.model, payload.account, payload.end_user)
            producer = find_model(payload.model) or model
            unreadable_reason = get_unreadable_reason(payload, model, account)
        is_run_dropped = is_run_dropped and payload.run_index > 0
        if unreadable_reason:
            mismatches.append(BlockMismatch(ref, payload, unreadable_reason, "dropped"))
        elif (
            is_run_dropped
            or not matches_prefix(payload, ref.prefix, history.state.root)
            or (previous_id != payload.predecessor and previous_id is not None and not payload.declined)
            or ((payload.urls or payload.listings) and external.has_changed(payload.urls, payload.listings, ref.offset))
        ):
            action = default_action if producer.checks_prefix else "unchecked"
            mismatches.append(BlockMismatch(ref, payload, PREFIX_MISMATCH, action))
            if action == "refused":
                return mismatches, None
            if action == "dropped":
                is_run_dropped = True
                continue
        if not payload.declined:
            previous_id = payload.id
    return mismatches, previous_id


def get_unreadable_reason(payload: SignaturePayload, reader: Model, account: Account) -> str | None:
    """Return why the model `reader` cannot read the block with `payload` for `account`, or None if it can."""
    producer = find_model(payload.model) or reader
    if producer.account_bound and payload.account != account.name:
        return ACCOUNT_MISMATCH
    if payload.end_user != account.end_user and _are_distinct_end_users(payload.end_user, account.end_user):
        return END_USER_MISMATCH
    return None if reader.reads(producer) else MODEL_MISMATCH


def _are_distinct_end_users(*end_users: str) -> bool:
    """An empty `end_user` may be that of any key, but is never a `passthrough` profile."""
    return all(end_users) or any(end_user.startswith(PASSTHROUGH_PREFIX) for end_user in end_users)
