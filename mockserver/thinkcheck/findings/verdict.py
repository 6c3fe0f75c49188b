"""Build the report on a ledger: suppress auxiliary requests, group observations by cause, and decide the verdict."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from thinkcheck.common.text import escape_text, format_count, truncate_text
from thinkcheck.findings import causes
from thinkcheck.findings.coverage import NotExercised, find_called_tools, find_gaps
from thinkcheck.findings.ledger import Ledger
from thinkcheck.findings.records import (
    AggregatedObservation,
    EvictedTotals,
    Evidence,
    Exchange,
    IssuedReply,
    Observation,
)
from thinkcheck.findings.report import Coverage, Finding, ReasonCode, Report, Undecided
from thinkcheck.findings.suppression import SuppressionFilter
from thinkcheck.wire.errors import get_basis

_MAX_CHANGES_SHOWN = 5
_SUSPICION_ADVICE = {
    "rewrite": "That is valid once, but no other prompt of its conversation resent the preceding turn. Send one "
    "more prompt, to show whether it happens every time.",
    "resume": "This server cannot distinguish a loss from a removal after an edit. Run the conversation against one "
    'server, or allow "thinking-dropped" if the removal is deliberate.',
    "stop": "A user's Stop is indistinguishable from a client that truncates text. Resend another streamed reply of "
    "the conversation in full, or throttle this one (`tokens_per_second`) so that the mock detects the Stop.",
}


class SkipReason(NamedTuple):
    """Why a verdict is inconclusive. If `is_inapplicable`, the scenario does not apply to this client at all."""

    reason: str
    is_inapplicable: bool
    code: ReasonCode = "not-exercised"
    # The next step for the user, if the scenario is skipped.
    hint: str = ""


@dataclass(slots=True)
class _Group:
    observation: Observation
    # The changes with this cause in the first request that showed it.
    evidence: list[Evidence]
    first: Exchange
    last: Exchange | None = None
    occurrences: int = 0
    recovery: str = ""
    # Those of the changes in every request.
    locations: set[str] = field(default_factory=set)


class ScenarioStatus(NamedTuple):
    """What the source of the replies contributes to a report."""

    name: str | None = None
    skip_reason: SkipReason | None = None
    # How to increase coverage, if too little thinking was resent.
    advice: str = ""
    notes: Sequence[Evidence] = ()
    # For a scenario with a condition: whether a request has shown its effect, and whether the mock has created it.
    is_exercised: bool | None = None
    is_triggered: bool = False
    # How far an exercised condition went.
    extent: str = ""


class GroupedFindings(NamedTuple):
    failing: list[Finding]
    allowed: list[Finding]
    # One note for each finding that an auxiliary request suppressed.
    suppressed: list[Finding]


def group_findings(
    exchanges: Iterable[Exchange],
    allow: Collection[str],
    suppression: SuppressionFilter,
    evicted: Iterable[AggregatedObservation] = (),
    scenario: str | None = None,
) -> GroupedFindings:
    """Return one finding for each kind, cause and conversation among the observations of `exchanges`."""
    aggregates = list(evicted)
    for exchange in exchanges:
        for observation in exchange.observations:
            is_suppressed = suppression.should_suppress(exchange, observation)
            refined = suppression.refine_fixes(exchange, observation)
            aggregates.append(AggregatedObservation(exchange, refined, is_suppressed, 1))
    failing: dict[tuple[str, str, int], _Group] = {}
    allowed: dict[tuple[str, str, int], _Group] = {}
    suppressed: dict[tuple[str, str, int], _Group] = {}
    for aggregate in sorted(aggregates, key=lambda aggregate: aggregate.first.number):
        exchange, observation = aggregate.first, aggregate.observation
        for evidence in observation.evidence:
            kind: str = observation.kind
            is_allowed = evidence.cause.name in allow or kind in allow
            groups = suppressed if aggregate.is_suppressed else allowed if is_allowed else failing
            # What a client does to retry a rejected request belongs to that rejection.
            if ("rejected", evidence.cause.name, exchange.conversation) in groups:
                kind = "rejected"
            key = (kind, evidence.group_key, exchange.known_conversation)
            group = groups.setdefault(key, _Group(observation, [], exchange))
            if group.first is exchange and all(other.summary != evidence.summary for other in group.evidence):
                group.evidence.append(evidence)
            group.locations.update(evidence.get_locations())
            group.occurrences += 0 if exchange is group.last else aggregate.occurrences
            group.last, group.recovery = exchange, group.recovery or exchange.recovery
    return GroupedFindings(
        [_build_finding(group, scenario) for group in failing.values()],
        [_build_finding(group, scenario) for group in allowed.values()],
        [_build_suppression_note(group, scenario) for group in suppressed.values()],
    )


def build_report(
    ledger: Ledger, allow: Collection[str], status: ScenarioStatus, include: Collection[Exchange] | None = None
) -> Report:
    """Return the report on `ledger`, or with `include`, on only those of its exchanges."""
    exchanges = [exchange for exchange in ledger.exchanges if include is None or exchange in include]
    suppression = SuppressionFilter(exchanges, ledger.conversations_with_kept_turn)
    grouped = group_findings(exchanges, allow, suppression, ledger.evicted.observations.values(), status.name)
    notes = [
        _build_note(note.evidence, note.first, note.occurrences, status.name)
        for note in ledger.notes.values()
        if include is None or note.first in include or note.last in include
    ]
    notes += grouped.suppressed + ([_build_eviction_note(ledger, status.name)] if ledger.evicted.request_count else [])
    notes.sort(key=lambda note: note.request)
    reason = undecided = None
    if not ledger.request_count:
        reason = SkipReason("The mock saw no request. Is the client using its base URL?", False, "no-requests")
    else:
        # A suspicion adds nothing to a finding with the same cause.
        explained = [*allow, *(finding.cause for finding in grouped.failing)]
        unverifiable = ledger.first_unverifiable_exchange
        reason = _find_undecided_request(exchanges, suppression, explained, ledger.evicted, unverifiable)
        if reason and reason.code == "unsupported-request" and status.is_triggered:
            reason = SkipReason(reason.reason, True, hint="The mock does not model the client's response to this.")
        if grouped.failing:
            undecided = Undecided(reason.reason, reason.code) if reason and not reason.is_inapplicable else None
        reason = None if grouped.failing else reason or _find_missing_coverage(ledger, status)
    called_tools = find_called_tools(exchanges)
    gaps = find_gaps(exchanges, called_tools)
    saved_replies = [reply for reply in ledger.reply_index.replies if reply.is_saved]
    if saved_replies and not (grouped.failing or any(reply.was_continued for reply in saved_replies)):
        gaps.append(NotExercised("history", "Resume one of the saved conversations in the test.", "client"))
    if grouped.failing:  # The finding probably ended the conversation.
        gaps = [gap for gap in gaps if gap.name != "second-prompt"]
    if reason and reason.is_inapplicable and status.name:
        gaps.append(NotExercised(status.name, reason.hint, "scenario"))
    return Report(
        verdict="broken" if grouped.failing else "inconclusive" if reason else "intact",
        requests=ledger.evicted.request_count + len(exchanges),
        blocks_checked=ledger.count_checked_blocks(),
        findings=grouped.failing,
        notes=notes + [_build_note(evidence, Exchange(0), 1, status.name) for evidence in status.notes],
        allowed=grouped.allowed,
        conversations=_build_coverage(ledger),
        scenario=status.name,
        skipped=bool(reason and reason.is_inapplicable),
        reason=reason.reason if reason else None,
        reason_code=reason.code if reason else None,
        undecided=undecided,
        recoveries=ledger.recoveries.build_recoveries({finding.cause for finding in grouped.failing + grouped.allowed}),
        not_exercised=gaps,
        tools_called=called_tools,
        extent=status.extent or None,
    )


def explain_conversation(
    ledger: Ledger, exchanges: list[Exchange], allow: Collection[str], blocks_checked: int
) -> str | None:
    """Return why the conversation of `exchanges`, which has no failing finding, is inconclusive on its own."""
    suppression = SuppressionFilter(exchanges, ledger.conversations_with_kept_turn)
    unverifiable = ledger.first_unverifiable_exchange if ledger.first_unverifiable_exchange in exchanges else None
    if reason := _find_undecided_request(exchanges, suppression, allow, EvictedTotals(), unverifiable):
        return reason.reason
    if blocks_checked:
        return None
    replies = [exchange.reply for exchange in exchanges if exchange.reply]
    return _explain_missing_coverage(ledger, exchanges, replies, False, "")


def _build_finding(group: _Group, scenario: str | None) -> Finding:
    """Return the finding for `group`, whose message lists the first changes and then their consequence."""
    first, cause, observation = group.first, group.evidence[0].cause, group.observation
    consequence = observation.consequence
    if observation.kind == "rejected":
        consequence += f"; the client hid that by retrying {group.recovery}." if group.recovery else "."
    changes = group.evidence[:_MAX_CHANGES_SHOWN]
    lines = [line for change in changes for line in change.format_lines(first.map_paths or str)]
    if hidden_count := len(group.evidence) - len(changes):
        lines.append(f"and {format_count(hidden_count, 'more change')} of this kind")
    return Finding(
        kind=observation.kind,
        cause=cause.name,
        request=first.number,
        path=(first.map_paths or str)(changes[0].escaped_path),
        message="\n".join([*lines, consequence]),
        fix=cause.fix,
        recipe=_get_recipe_link(cause),
        basis=get_basis(cause.rule),
        rule=cause.rule,
        conversation=first.conversation if first.prefix_digest else None,
        occurrences=group.occurrences,
        streamed=first.streamed,
        locations=sorted({escape_text(truncate_text(location, 200)) for location in group.locations}),
        recovered=observation.kind == "rejected" and bool(group.recovery),
        scenario=scenario,
    )


def _get_recipe_link(cause: causes.Cause) -> str | None:
    return f"docs/cookbook.md#{cause.recipe}" if cause.recipe else None


def _build_note(evidence: Evidence, first: Exchange, occurrences: int, scenario: str | None) -> Finding:
    map_paths = first.map_paths or str
    return Finding(
        kind="note",
        cause=evidence.cause.name,
        request=first.number,
        path=map_paths(evidence.escaped_path),
        message="\n".join(evidence.format_lines(map_paths)),
        fix=evidence.cause.fix,
        recipe=_get_recipe_link(evidence.cause),
        occurrences=occurrences,
        scenario=scenario,
    )


def _build_suppression_note(group: _Group, scenario: str | None) -> Finding:
    summary = f"{group.evidence[0].summary}, in an auxiliary request; another request resent it unmodified"
    evidence = group.evidence[0]._replace(cause=causes.SIDE_BRANCH, summary=summary)
    return _build_note(evidence, group.first, group.occurrences, scenario)


def _build_eviction_note(ledger: Ledger, scenario: str | None) -> Finding:
    summary = (
        f"to limit its memory use, the mock evicted {format_count(ledger.evicted.request_count, 'old request')}; "
        "their findings are reported, but coverage per conversation excludes them"
    )
    if exchange := ledger.first_unverifiable_exchange:
        summary += f", and from request {exchange.number} on a loss in their replies is undetectable"
    return _build_note(Evidence(causes.NOT_JUDGED, "", summary), Exchange(0), 1, scenario)


def _find_undecided_request(
    exchanges: list[Exchange],
    suppression: SuppressionFilter,
    allow: Collection[str],
    evicted: EvictedTotals,
    unverifiable: Exchange | None,
) -> SkipReason | None:
    """Return the reason why a request prevents a pass although it has no finding."""
    unsupported = (exchange for exchange in exchanges if exchange.unsupported_reason)
    if exchange := evicted.first_unsupported or next(unsupported, None):
        reason = f"Request {exchange.number} could not be checked. {exchange.unsupported_reason}"
        return SkipReason(reason, False, "unsupported-request")
    if unverifiable:
        reason = f"Request {unverifiable.number} contains a turn that may be a modified copy of an evicted reply."
        return SkipReason(f"{reason} Use a workspace for each run, or reset between runs.", False, "suspected-loss")
    undecided = (other for other in exchanges if other.suspicion and suppression.is_undecided(other, other.suspicion))
    for exchange in chain(evicted.suspects.values(), undecided):
        assert exchange.suspicion
        category, evidence, replies = exchange.suspicion
        # A reply that was resent with all its thinking is no sign of a loss.
        is_loss = category != "stop" or any(len(reply.checked_ids) < reply.thinking_count for reply in replies)
        if evidence.cause.name not in allow and ("lost" if is_loss else "altered") not in allow:
            summary = evidence.format_lines(exchange.map_paths or str)[0]
            reason = f"In request {exchange.number}, {summary}. {_SUSPICION_ADVICE[category]}"
            return SkipReason(reason, False, "suspected-loss" if is_loss else "not-exercised")
    return None


def _find_missing_coverage(ledger: Ledger, status: ScenarioStatus) -> SkipReason | None:
    """Return the reason why too little thinking was resent for a pass."""
    scenario, skip_reason, advice = status.name, status.skip_reason, status.advice
    replies, evicted, has_checked_blocks = ledger.reply_index.replies, ledger.evicted, ledger.count_checked_blocks() > 0
    if status.is_exercised is not None:
        if not status.is_exercised:
            return skip_reason
        if has_checked_blocks:
            return None
    elif scenario:
        target_replies = [reply for reply in replies if reply.is_target_case]
        is_resent = any(reply.was_resent and not reply.was_stopped for reply in target_replies)
        if is_resent or evicted.was_target_case_resent:
            return None
        if skip_reason and not target_replies:
            return skip_reason
    elif has_checked_blocks:
        return None
    reason = _explain_missing_coverage(ledger, ledger.exchanges, replies, has_checked_blocks, advice)
    return SkipReason(reason, status.is_exercised is not None, hint=reason)


def _explain_missing_coverage(
    ledger: Ledger, exchanges: Sequence[Exchange], replies: Iterable[IssuedReply], has_checked_blocks: bool, advice: str
) -> str:
    evicted, request_count = ledger.evicted, sum(exchange.reply is not None for exchange in exchanges)
    if not (evicted.had_thinking or any(reply.thinking_count for reply in replies)):
        reason = "No reply had thinking. Use a model that thinks by default, or turn `thinking` on."
        if not (request_count or evicted.request_count):
            reason = "No request got a reply. Send a Messages request, and retry it after an injected error."
    elif ledger.has_thread_requests:
        reason = "A thread stored the history, so the client never sent its own copy. Run a scenario to force that."
    elif has_checked_blocks:
        reason = "The reply that the scenario tests was never resent. Send one more prompt whose history contains it."
    elif any(exchange.last_match for exchange in exchanges):
        reason = (
            "No thinking came back, although replies did: it was removed, or the model could not read it. Send one "
            "request that keeps it, to the model that wrote it."
        )
    elif request_count > 1:
        reason = (
            f"No thinking came back: none of the {request_count} requests contained an earlier reply. Append each "
            f"reply to the history of the next request. {advice}"
        )
    else:
        reason = f"No thinking came back. Send a second turn whose history contains the reply. {advice}"
    return reason.strip()


def _build_coverage(ledger: Ledger) -> list[Coverage]:
    request_counts = Counter(exchange.conversation for exchange in ledger.exchanges if exchange.prefix_digest)
    checked = Counter(ledger.external_checked_blocks.values())
    issued: Counter[int] = Counter()
    for reply in ledger.reply_index.replies:
        issued[reply.exchange.conversation] += reply.thinking_count
        checked[reply.exchange.conversation] += len(reply.checked_ids)
    return [Coverage(number, count, issued[number], checked[number]) for number, count in request_counts.items()]
