"""Keep a ledger within a memory budget, without losing a finding or causing a false one.

The oldest exchanges are evicted first, except those whose replies a recent request contains. Their observations are
formatted, counted and kept.
"""

from msgspec.structs import replace

from thinkcheck.findings.ledger import Ledger
from thinkcheck.findings.records import AggregatedObservation, EvictedTotals, Exchange, Observation, ReplyMatch
from thinkcheck.findings.suppression import SuppressionFilter

# Beyond this number, findings of one cause are no longer distinguished by their conversation.
MAX_AGGREGATED_OBSERVATIONS = 500
_MAX_EVIDENCE_PER_CAUSE = 6


def evict_exchanges(ledger: Ledger, target_bytes: int) -> None:
    """Reduce `ledger` to `target_bytes`. The newest exchange is retained unless `target_bytes` is 0."""
    retained = _select_retained_exchanges(ledger, target_bytes) if target_bytes else set()
    totals = ledger.evicted
    suppression = SuppressionFilter(ledger.exchanges, ledger.conversations_with_kept_turn)
    for exchange in ledger.exchanges:
        if exchange in retained:
            continue
        for observation in exchange.observations:
            is_suppressed = suppression.should_suppress(exchange, observation)
            _aggregate_observation(totals, exchange, suppression.refine_fixes(exchange, observation), is_suppressed)
        if (suspicion := exchange.suspicion) and suppression.is_undecided(exchange, suspicion):
            suspect = _copy_without_references(exchange)
            suspect.suspicion = suspicion._replace(evidence=suspicion.evidence.format_details(), replies=[])
            totals.suspects.setdefault(suspicion.evidence.cause.name, suspect)
        if exchange.unsupported_reason and not totals.first_unsupported:
            totals.first_unsupported = _copy_without_references(exchange)
    ledger.retain_exchanges(retained)


def _select_retained_exchanges(ledger: Ledger, remaining_bytes: int) -> set[Exchange]:
    """Return the newest exchanges, each with those that issued the replies in its history."""
    stored = set(ledger.exchanges)
    retained: set[Exchange] = set()
    visited: set[tuple[ReplyMatch, int]] = set()
    for exchange in reversed(ledger.exchanges):
        required = [exchange, exchange.reply.exchange] if exchange.reply else [exchange]
        for match in exchange.last_match.iter_reversed() if exchange.last_match else ():
            if (match, exchange.conversation) in visited:
                break
            visited.add((match, exchange.conversation))
            required.append(match.reply.get_copy(exchange.conversation).exchange)
        for candidate in required:
            if candidate in stored and candidate not in retained:
                remaining_bytes -= candidate.size_bytes
                if remaining_bytes < 0 and retained:
                    return retained
                retained.add(candidate)
    return retained


def _copy_without_references(exchange: Exchange) -> Exchange:
    copy = replace(exchange)
    copy.release_references()
    return copy


def _aggregate_observation(
    totals: EvictedTotals, exchange: Exchange, observation: Observation, is_suppressed: bool
) -> None:
    """Count `observation` in `totals`. The first of each kind, conversation and set of causes is stored."""
    cause_names = [evidence.cause.name for evidence in observation.evidence]
    group_keys = dict.fromkeys(evidence.group_key for evidence in observation.evidence)
    key = (observation.kind, is_suppressed, exchange.known_conversation, *group_keys)
    if key not in totals.observations and len(totals.observations) >= MAX_AGGREGATED_OBSERVATIONS:
        key = (observation.kind, is_suppressed, -1, *dict.fromkeys(cause_names))
    if key not in totals.observations:
        formatted = [
            evidence.format_details()
            for index, evidence in enumerate(observation.evidence)
            if cause_names[:index].count(evidence.cause.name) < _MAX_EVIDENCE_PER_CAUSE
        ]
        summary = observation._replace(evidence=formatted, affected_replies=[])
        totals.observations[key] = AggregatedObservation(_copy_without_references(exchange), summary, is_suppressed)
    aggregate = totals.observations[key]
    aggregate.occurrences += 1
    aggregate.first.recovery = aggregate.first.recovery or exchange.recovery
