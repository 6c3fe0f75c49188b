"""Track each injected fault, and the requests with which the client continued after it."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from thinkcheck.binding.history import History
from thinkcheck.findings.records import Exchange
from thinkcheck.findings.report import Recovery

MAX_FAULTS = 1000


@dataclass(slots=True)
class _TrackedFault:
    request: int
    description: str
    conversation: int
    first_block_digest: bytes
    prefix_digest: bytes
    # Causes that the request with the fault already showed, which the recovery did not introduce.
    existing_causes: set[str]
    next_request: int | None = None
    # Each new cause, with the first request that showed it.
    new_causes: dict[str, int] = field(default_factory=dict)


class RecoveryTracker:
    """A valid retry can still corrupt its reply, so a fault is tracked until the history has changed."""

    def __init__(self) -> None:
        self._faults: deque[_TrackedFault] = deque(maxlen=MAX_FAULTS)
        self._open_faults: list[_TrackedFault] = []

    def track_request(self, exchange: Exchange, history: History | None) -> None:
        if self._open_faults:
            self._update_open_faults(exchange, history)
        if exchange.injected_fault and history:
            digests, causes = (_get_first_block_digest(history), history.prefix_digest), set(_get_cause_names(exchange))
            fault = _TrackedFault(exchange.number, exchange.injected_fault, exchange.conversation, *digests, causes)
            self._faults.append(fault)
            self._open_faults = [*self._open_faults[1 - MAX_FAULTS :], fault]

    def _update_open_faults(self, exchange: Exchange, history: History | None) -> None:
        """A request that could not be read has no `history`, and is attributed to the latest fault."""
        if history is None:
            matching_faults = self._open_faults[-1:] if exchange.observations else []
        else:
            digest = _get_first_block_digest(history)
            # A request with no reply of the fault's conversation is a new run, unless it has a history of its own.
            is_unmatched = not exchange.last_match and history.state.message_count > 1
            matching_faults = [
                fault
                for fault in self._open_faults
                if fault.conversation == exchange.conversation
                or (fault.first_block_digest == digest and (is_unmatched or fault.request == fault.conversation))
            ]
        for fault in matching_faults:
            fault.next_request = fault.next_request or exchange.number
            for cause in _get_cause_names(exchange):
                if cause not in fault.existing_causes:
                    fault.new_causes.setdefault(cause, exchange.number)
        closed_requests = {
            fault.request for fault in matching_faults if not history or history.prefix_digest != fault.prefix_digest
        }
        self._open_faults = [fault for fault in self._open_faults if fault.request not in closed_requests]

    def build_recoveries(self, reported_causes: Collection[str]) -> list[Recovery]:
        recoveries = []
        for fault in self._faults:
            if cause := next((cause for cause in fault.new_causes if cause in reported_causes), None):
                recoveries.append(Recovery(fault.request, fault.description, "broken", fault.new_causes[cause], cause))
            else:
                number = fault.next_request
                recoveries.append(Recovery(fault.request, fault.description, "intact" if number else "none", number))
        return recoveries


def _get_first_block_digest(history: History) -> bytes:
    return b"".join([message.content_digests for _, message in list(history.state.iter_ancestors())[-1:]])


def _get_cause_names(exchange: Exchange) -> list[str]:
    return [evidence.cause.name for observation in exchange.observations for evidence in observation.evidence]
