"""Send each probe to the upstream and to the mock, and compare their answers."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from thinkcheck.conformance import answers
from thinkcheck.conformance.client import COUNT_PATH, MESSAGES_PATH, Client, NoAnswer
from thinkcheck.conformance.conversations import ConversationBuilder, History, HistoryPair, TurnRejected
from thinkcheck.conformance.edits import NotApplicable, apply_edits
from thinkcheck.conformance.probes import CONTROLS, COUNT_RULE, Probe
from thinkcheck.conformance.turns import ONE_REPLY, Turn

PROBE_MAX_TOKENS = 16
_MAX_CONSECUTIVE_FAILURES = 3

# `skipped` means that the model's reply did not permit the probe, and `failed` that the upstream gave no answer.
type Status = Literal["same", "different", "skipped", "failed"]


class Answer(NamedTuple):
    text: str
    # The server's error message, which is not compared.
    detail: str = ""


class ProbeResult(NamedTuple):
    rule: str
    description: str
    status: Status
    upstream: Answer | None = None
    mock: Answer | None = None
    # Why the probe was skipped, or failed.
    reason: str = ""


class RequestBudget(NamedTuple):
    """The requests that a comparison sends to the upstream."""

    # Requests for a reply with thinking, and the same with every retry for a reply that has none.
    reply_count: int
    max_reply_count: int
    # Probes that need the Messages endpoint.
    messages_probe_count: int
    # Probes and controls that token counting answers. They are sent to Messages if it runs no prefix check.
    count_probe_count: int

    @property
    def billable_count(self) -> int:
        return self.reply_count + self.messages_probe_count

    @property
    def max_billable_count(self) -> int:
        return self.max_reply_count + self.messages_probe_count + self.count_probe_count


def compute_budget(probes: Sequence[Probe]) -> RequestBudget:
    all_probes = (*CONTROLS, *probes)
    turns = {turn for probe in all_probes for turn in probe.turn.lineage}
    messages_count = sum(probe.needs_messages for probe in probes)
    max_reply_count = sum(len(turn.efforts) for turn in turns)
    return RequestBudget(len(turns), max_reply_count, messages_count, len(all_probes) - messages_count)


class ComparisonStopped(Exception):
    """The remaining probes cannot give an answer, so none of them is sent."""


class Comparison:
    def __init__(self, builder: ConversationBuilder) -> None:
        self._builder = builder
        # The histories after each turn that was requested, or the error that prevented them.
        self._histories: dict[Turn, HistoryPair | TurnRejected | NotApplicable | NoAnswer] = {}
        self._probe_path = COUNT_PATH
        self._failure_count = 0

    def run_probes(self, probes: Sequence[Probe]) -> Iterator[ProbeResult]:
        """Yield the results of the controls and of `probes`. Raise `ComparisonStopped` if it cannot continue."""
        yield from self._run_controls()
        for probe in probes:
            yield from self._build_turns(probe.turn)
            yield self._run_probe(probe)
            if self._failure_count >= _MAX_CONSECUTIVE_FAILURES:
                raise ComparisonStopped(f"The upstream did not answer {self._failure_count} requests in a row.")

    def _run_controls(self) -> Iterator[ProbeResult]:
        """Select the endpoint for the probes: token counting if it runs the prefix check, and otherwise Messages."""
        for turn in CONTROLS[0].turn.lineage:
            differences = list(self._build_turns(turn))
            if isinstance(error := self._histories[turn], Exception):
                # A first request can be rejected for the account or a gateway's policy, which contradicts no rule.
                yield from () if turn is ONE_REPLY else differences
                raise ComparisonStopped(f"The request for {turn.name} failed: {error}")
        results = list(map(self._run_probe, CONTROLS))
        if count_result := next((result for result in results if result.status != "same"), None):
            yield count_result._replace(rule=COUNT_RULE, description=f"{count_result.description}, in a token count")
            if count_result.status == "failed" and not self._is_count_unsupported():
                raise ComparisonStopped("Token counting failed, so no probe was sent to the billable endpoint instead.")
            self._probe_path, self._failure_count = MESSAGES_PATH, 0
            results = list(map(self._run_probe, CONTROLS))
        else:
            yield ProbeResult(COUNT_RULE, "run the prefix check in a token count", "same")
        yield from results
        if any(result.status != "same" for result in results):
            raise ComparisonStopped("The controls do not show a working prefix check, which every probe requires.")

    def _is_count_unsupported(self) -> bool:
        """Return True if the last response says that the route is not implemented, as opposed to an outage."""
        return self._builder.upstream.interactions[-1].status in (405, 501)

    def _build_turns(self, last_turn: Turn) -> Iterator[ProbeResult]:
        """Request each missing turn up to `last_turn`, and yield a difference for one that the upstream rejects."""
        parent: HistoryPair | None = None
        for turn in last_turn.lineage:
            if turn not in self._histories:
                try:
                    self._histories[turn] = self._builder.build_turn(turn, parent)
                except (NotApplicable, NoAnswer) as error:
                    self._histories[turn] = error
                    self._failure_count += isinstance(error, NoAnswer) and error.status != 404
                except TurnRejected as error:
                    self._histories[turn] = error
                    answer = Answer(answers.get_outcome(error.response), error.response.error_message)
                    yield ProbeResult(turn.rule, f"request {turn.name}", "different", answer, Answer(answers.ACCEPTED))
            if isinstance(histories := self._histories[turn], Exception):
                return
            parent = histories

    def _run_probe(self, probe: Probe) -> ProbeResult:
        result = ProbeResult(probe.rule, probe.description, "same")
        for turn in probe.turn.lineage:
            if isinstance(histories := self._histories[turn], Exception):
                status: Status = "failed" if isinstance(histories, NoAnswer) else "skipped"
                return result._replace(status=status, reason=f"it needs {turn.name}: {histories}")
        assert isinstance(histories, HistoryPair)
        try:
            # The mock is first, so that a probe that does not apply to its history costs nothing.
            mock = self._send_probe(self._builder.mock, probe, histories.mock)
            upstream = self._send_probe(self._builder.upstream, probe, histories.upstream)
        except NotApplicable as error:
            return result._replace(status="skipped", reason=str(error))
        except NoAnswer as error:
            self._failure_count += 1
            return result._replace(status="failed", reason=str(error))
        self._failure_count = 0
        return result._replace(
            status="same" if upstream.text == mock.text else "different", upstream=upstream, mock=mock
        )

    def _send_probe(self, client: Client, probe: Probe, history: History) -> Answer:
        body = apply_edits(history.body, probe.edits)
        if probe.uses_other_model:
            body["model"] = self._builder.other_model
        path = MESSAGES_PATH if probe.needs_messages else self._probe_path
        if path == MESSAGES_PATH:
            body["max_tokens"] = PROBE_MAX_TOKENS
        response = client.send_request(path + probe.query, body, [*probe.betas, *probe.turn.betas])
        if response.status == 404 and probe.uses_other_model:
            raise NoAnswer(f"status 404 {response.error_message}".strip(), 404)
        return Answer(probe.get_answer(response), response.error_message)
