"""Restore the order in which exchanges happened, which some recorders and log exports do not preserve."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from datetime import UTC, datetime
from heapq import heappop, heappush
from typing import Any, Protocol

from thinkcheck.cassettes.interaction import CassetteError, Interaction

_TIMESTAMP_KEYS = ("recorded_at", "startedDateTime", "timestamp", "request_created_at")
_SIGNATURE = re.compile(rb'"signature": ?"([^"]{8,})"')


class _Timestamped(Protocol):
    timestamp: float | None


def sort_by_timestamp[T: _Timestamped](items: list[T]) -> list[T]:
    """Sort `items` if every one has a timestamp."""
    return items if any(item.timestamp is None for item in items) else sorted(items, key=lambda i: i.timestamp or 0)


def parse_timestamp(entry: dict[str, Any]) -> float | None:
    value = next((entry[key] for key in _TIMESTAMP_KEYS if key in entry), None)
    try:
        if isinstance(value, int | float):
            return float(value)
        time = datetime.fromisoformat(str(value))
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    except ValueError, OverflowError:
        return None


def sort_interactions(interactions: list[Interaction]) -> list[Interaction]:
    return sort_by_dependency(
        sort_by_timestamp(interactions),
        lambda interaction: _find_signatures(lambda: interaction.response_bytes),
        lambda interaction: _find_signatures(lambda: interaction.request_bytes),
    )


def _find_signatures(get_body: Callable[[], bytes]) -> list[bytes]:
    with contextlib.suppress(CassetteError):
        return _SIGNATURE.findall(get_body())
    return []


def sort_by_dependency[T](
    items: Sequence[T], get_issued: Callable[[T], Iterable[Hashable]], get_used: Callable[[T], Iterable[Hashable]]
) -> list[T]:
    """Move each item after those that issued the keys which it uses. This corrects clock changes and skew."""
    issuers: dict[Hashable, int] = {}
    for index, item in enumerate(items):
        for key in get_issued(item):
            # A signature with several issuers is a recorder's placeholder.
            issuers[key] = index if issuers.get(key, index) == index else -1
    if all(
        issuers.get(key, -1) <= index for index, item in enumerate(items if issuers else ()) for key in get_used(item)
    ):
        return list(items)
    dependents: defaultdict[int, list[int]] = defaultdict(list)
    pending_counts = [0] * len(items)
    for index, item in enumerate(items):
        for issuer in {issuers.get(key, -1) for key in get_used(item)} - {index, -1}:
            dependents[issuer].append(index)
            pending_counts[index] += 1
    ready, order = [index for index, pending in enumerate(pending_counts) if not pending], []
    while ready:
        order.append(heappop(ready))
        for index in dependents[order[-1]]:
            pending_counts[index] -= 1
            if not pending_counts[index]:
                heappush(ready, index)
    has_cycle = len(order) < len(items)
    return list(items) if has_cycle else [items[index] for index in order]
