"""`diff_requests`.

The thinking of the first request is trusted where it stands, and the turn that the second one adds is taken as its
reply. The pipeline then diagnoses the second request, as the mock would.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from thinkcheck.binding import check
from thinkcheck.binding.canonical import canonicalize_block
from thinkcheck.binding.digests import Block
from thinkcheck.binding.history import Snapshot
from thinkcheck.binding.prefix import ThinkingBlockRef
from thinkcheck.cassettes.comparison.changes import iter_content_changes, iter_root_changes
from thinkcheck.cassettes.comparison.inputs import ComparedRequest, RequestSource, read_request
from thinkcheck.cassettes.comparison.results import Difference, RequestDiff
from thinkcheck.cassettes.decoding import RecordedResponse, add_inferred_reply
from thinkcheck.cassettes.inference.adoption import TurnAdopter
from thinkcheck.cassettes.interaction import CassetteError, Interaction
from thinkcheck.cassettes.logs.linking import find_new_turn
from thinkcheck.cassettes.logs.records import RecordBuilder, unpack_turns
from thinkcheck.cassettes.normalization import is_placeholder_signature
from thinkcheck.cassettes.reconciliation import GENERIC_CAUSES, RecordingChecker
from thinkcheck.cassettes.signatures import RecordedSignatureResolver, SignatureTable, get_signatures
from thinkcheck.common.secrets import SecretFilter, redact_value
from thinkcheck.common.text import escape_text, format_value
from thinkcheck.findings import causes
from thinkcheck.findings.diagnosis.mismatch import remove_implied_changes
from thinkcheck.findings.diff import format_differences, format_labeled_values
from thinkcheck.findings.records import Evidence
from thinkcheck.pipeline.analysis import RequestAnalysis
from thinkcheck.pipeline.options import PipelineOptions
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.wire.errors import ApiError

_LABELS = ("before", "after")
_POSITION = re.compile(r"messages\.(\d+)(?:\.content\.(\d+))?")
# These move content between messages, which an alignment would report again as removed and inserted content.
_RESTRUCTURING = {causes.TURNS_MERGED.name, causes.TURN_SPLIT.name, causes.FALLBACK_ECHO_BROKEN.name}
_OMITTED_NOTES = (causes.UNKNOWN_MODEL, causes.DOUBTFUL_MATCH)


def diff_requests(before: RequestSource, after: RequestSource) -> RequestDiff:
    """Return each difference between two request bodies that the prefix check would see.

    Each is a dict, its JSON text, or a path, in the format of any platform. Raise `CassetteError` for other input.
    """
    checker = RecordingChecker(Workspace(PipelineOptions(), keeps_journal=False), SignatureTable())
    cache, secret_filter = checker.workspace.analyzer.cache, checker.workspace.secret_filter
    first, second = read_request(before, "before", secret_filter), read_request(after, "after", secret_filter)
    builder = RecordBuilder(cache)
    old_turns, new_turns = (unpack_turns(builder.hash_history(side.body.messages)[1]) for side in (first, second))
    turn = find_new_turn(old_turns, new_turns)
    previous, old_snapshot = _analyze_request(first, checker, None)
    reply = builder.load_turn(second.body, turn) if turn else []
    if old_snapshot.messages[-1:] and old_snapshot.messages[-1].role == "assistant":
        # The reply to a paused turn is the rest of that turn.
        paused = old_turns[-1]
        continued = next((new for new in new_turns if new.signature == paused.signature != 0), None)
        start = len(builder.load_turn(first.body, paused))
        reply = builder.load_turn(second.body, continued)[start:] if continued else []
    is_signed = not all(map(is_placeholder_signature, get_signatures(reply).values()))
    response = add_inferred_reply(RecordedResponse(), reply) if is_signed else RecordedResponse()
    checker.record_interaction(previous, Interaction("POST", "", {}, None), response)
    # The API accepted the first request, so a placeholder in it is the logger's.
    signatures = (value for old in old_turns for value in get_signatures(builder.load_turn(first.body, old)).values())
    placeholders = set(filter(is_placeholder_signature, signatures))
    analysis, new_snapshot = _analyze_request(second, checker, placeholders)
    masked_blocks = [ref for ref in analysis.unknown_blocks if ref.block.signature in placeholders]

    notes = [note for note in analysis.exchange.notes if note.cause not in _OMITTED_NOTES]
    known = {item.summary for observation in previous.exchange.observations for item in observation.evidence}
    changes = []
    for item in (item for observation in analysis.exchange.observations for item in observation.evidence):
        if item.cause.name in GENERIC_CAUSES or item.summary in known:
            notes.append(item._replace(summary=f"the API would also reject the second request: {item.summary}"))
        else:
            changes.append(item)
    end_index = turn.message_index if turn else None
    if all(item.cause is not causes.THINKING_RESTORED for item in changes):
        changes += [
            Evidence(causes.THINKING_RESTORED, ref.path, f"the first request does not have the block {ref.path}")
            for ref in analysis.unknown_blocks
            if (end_index is None or ref.message < end_index) and ref.block.signature not in placeholders
        ]
    changes = _add_aligned_changes(changes, old_snapshot, new_snapshot, end_index)
    old_digests, new_digests = old_snapshot.content_digests, new_snapshot.content_digests
    if len(new_digests) < len(old_digests) and old_digests.startswith(new_digests):
        summary = "the first request extends the messages of the second; give the earlier request first"
        notes.append(Evidence(causes.NOT_JUDGED, "", summary))
    if masked_blocks:
        summary = "the log replaced the signatures, so thinking blocks are not compared"
        notes.append(Evidence(causes.NOT_JUDGED, "", summary))
    blocks_by_position = {(ref.message, ref.block.index): ref for ref in _find_invalid_blocks(analysis) + masked_blocks}
    invalid_blocks = [blocks_by_position[position] for position in sorted(blocks_by_position)]
    map_paths = analysis.exchange.map_paths or str
    return RequestDiff(
        (
            _build_difference(item, invalid_blocks, map_paths, secret_filter)
            for item in sorted(changes, key=_get_position)
        ),
        dict.fromkeys(secret_filter.redact_text(escape_text(map_paths(note.summary))) for note in notes),
    )


def _analyze_request(
    side: ComparedRequest, checker: RecordingChecker, placeholders: set[str] | None
) -> tuple[RequestAnalysis, Snapshot]:
    """A signature that replaces one of the first request must be in `placeholders`, which is None for that request."""
    resolver = RecordedSignatureResolver(
        checker.signatures,
        lambda _: True,
        adopt_turns=TurnAdopter(checker.signatures, trusts_replaced_signatures=placeholders is None).adopt_turns,
        accepts_unadopted=lambda signature: placeholders is None or signature in placeholders,
    )
    analysis = checker.workspace.analyzer.analyze_request(side.request, resolver)
    if analysis.history is None:
        problem = analysis.error.message if analysis.error else ""
        raise CassetteError(f"Cannot read {side.name}: it is not a valid request ({problem}).")
    return analysis, analysis.history.snapshot


def _add_aligned_changes(
    diagnosed: list[Evidence], previous: Snapshot, current: Snapshot, end_index: int | None
) -> list[Evidence]:
    """Return `diagnosed` and every other change. An aligned change replaces an equal one, since it has values."""
    changes = {evidence.summary: evidence for evidence in diagnosed}
    paths = {evidence.path for evidence in diagnosed}
    for evidence in iter_root_changes(previous, current):
        if evidence.summary in changes or evidence.path not in paths:
            changes[evidence.summary] = evidence
    is_restructured = any(evidence.cause.name in _RESTRUCTURING for evidence in diagnosed)
    # A modified reply is diagnosed as a whole.
    reply_digests = {block.digest for item in diagnosed for blocks in item.blocks or () for block in blocks}
    for change, evidence in () if is_restructured else iter_content_changes(previous, current, end_index):
        if other := changes.get(evidence.summary):
            changes[evidence.summary] = evidence._replace(cause=other.cause)
        elif not reply_digests.issuperset(block.digest for _, block in change.old + change.new):
            changes[evidence.summary] = evidence
    return remove_implied_changes(list(changes.values()))


def _find_invalid_blocks(analysis: RequestAnalysis) -> list[ThinkingBlockRef]:
    """Return the blocks that fail the check. An invalid signature or run fails all, from its message on."""
    history, request = analysis.history, analysis.request
    assert history
    model = request.model if request else None
    try:
        if model:
            mismatches = check.check_prefixes(history, model, "drop_block", analysis.account).mismatches
            return [mismatch.ref for mismatch in mismatches if mismatch.reason == check.PREFIX_MISMATCH]
    except ApiError:
        pass
    return history.thinking_blocks


def _get_position(evidence: Evidence) -> tuple[int, int]:
    """Return the message and block index of `evidence`. `system` and `tools` precede every message."""
    match = _POSITION.match(evidence.path)
    return (int(match[1]), int(match[2] or 0)) if match else (-1, 0)


def _build_difference(
    evidence: Evidence,
    invalid_blocks: list[ThinkingBlockRef],
    map_paths: Callable[[str], str],
    secret_filter: SecretFilter,
) -> Difference:
    old, new = evidence.values or map(_list_values, evidence.blocks or ([], []))
    position, cause = _get_position(evidence), evidence.cause
    lines = [escape_text(map_paths(evidence.summary)), *(f"  {line}" for line in _iter_details(evidence))]
    return Difference(
        path=map_paths(evidence.escaped_path),
        cause=cause.name,
        message=secret_filter.redact_text("\n".join(lines)),
        old=redact_value(secret_filter.redact_value(old)),
        new=redact_value(secret_filter.redact_value(new)),
        fix=cause.fix,
        recipe=f"docs/cookbook.md#{cause.recipe}" if cause.recipe else None,
        invalidates=[map_paths(ref.path) for ref in invalid_blocks if (ref.message, ref.block.index) >= position],
    )


def _iter_details(evidence: Evidence) -> Iterator[str]:
    yield from evidence._replace(values=None, labels=_LABELS).format_details().details
    if evidence.values and None in evidence.values:
        old, new = ("(absent)" if value is None else format_value(value, 200) for value in evidence.values)
        yield from format_labeled_values(_LABELS, (old, new))
    elif evidence.values:
        yield from format_differences(*evidence.values, _LABELS, is_complete=True)


def _list_values(blocks: list[Block]) -> list[Any] | None:
    """A thinking block has a substitute signature, so only its type is listed."""
    return [{"type": block.kind} if block.is_thinking else canonicalize_block(block.data) for block in blocks] or None
