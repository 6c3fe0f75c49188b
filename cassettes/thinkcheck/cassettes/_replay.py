"""Answer from a cassette. The check comes first, so an edited history gets the API's 400."""

from collections import Counter
from functools import partial

from thinkcheck.binding.check import PREFIX_MISMATCH
from thinkcheck.binding.signing import SignedReply
from thinkcheck.cassettes import matching
from thinkcheck.cassettes.decoding import RecordedResponse, decode_request
from thinkcheck.cassettes.index import CassetteEntry, CassetteIndex, get_last_block_id, get_transformations
from thinkcheck.cassettes.inference.api_errors import describe_api_error
from thinkcheck.cassettes.interaction import Interaction
from thinkcheck.cassettes.playback import build_recorded_response, rebuild_response
from thinkcheck.cassettes.reconciliation import (
    RecordingChecker,
    build_reply,
    discount_unknown_blocks,
    is_request_error,
)
from thinkcheck.cassettes.redaction.redactor import Redactor
from thinkcheck.cassettes.signatures import RecordedSignatureResolver
from thinkcheck.cassettes.volatile import PRESET_NAMES, VolatileMask
from thinkcheck.common.text import format_count, truncate_text
from thinkcheck.findings import causes
from thinkcheck.findings.records import Evidence, Exchange
from thinkcheck.findings.verdict import ScenarioStatus
from thinkcheck.pipeline.analysis import RequestAnalysis
from thinkcheck.pipeline.interfaces import HttpResponse, MessagesRequest, Reply
from thinkcheck.pipeline.options import PipelineOptions
from thinkcheck.pipeline.responses import build_error_response
from thinkcheck.pipeline.workspace import SharedState, Workspace
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.errors import ApiError, ErrorTemplate

# A 400, since the SDKs would retry a 5xx and then report only that the connection failed.
MISS_ERROR = ErrorTemplate("", "thinkcheck has no recording of this request: {reason}")
_MAX_LISTED_ENTRIES = 10


class CassetteResponder:
    """The source of replies for one workspace, which it creates."""

    def __init__(
        self, options: PipelineOptions, index: CassetteIndex, redactor: Redactor, record_hint: str, shared: SharedState
    ) -> None:
        """`record_hint` says how to record the cassette again."""
        self.index, self._redactor, self._record_hint = index, redactor, record_hint
        resolver = RecordedSignatureResolver(index.signatures)
        self.workspace = Workspace(options, self, resolver, shared=shared, recorded_replies=index.replies)
        self.checker = RecordingChecker(self.workspace, index.signatures)
        self._play_counts: Counter[CassetteEntry] = Counter()
        # The error messages that requests without a recording got.
        self.misses: list[str] = []
        # The summary of the note for each distinct message among them.
        self._miss_summaries: dict[str, str] = {}
        # For each block that was bound to a live prefix, the id of the corresponding recorded block.
        self._recorded_block_ids: dict[bytes, bytes] = {}

    def replay_interaction(self, live: Interaction) -> HttpResponse:
        """Answer any request. Its secrets must have been redacted as the recorded ones were."""
        request = decode_request(live, self.checker.decoder)
        with self.workspace.lock:
            entry = self._find_literal_entry(live, request)
            if request is None or request.endpoint == "count":
                return self._replay_other_route(live, request, entry)
            if entry and not entry.is_expected_error:
                # The pipeline would reject it, but exactly this request was recorded with another response.
                self.checker.check_interaction(entry.interaction)
                return self._play_entry(entry)
            response = self.workspace.handle_request(request)
            if entry and response.status == entry.interaction.status:
                self._play_counts[entry] += 1
            return response

    def has_unplayed_entry(self, live: Interaction) -> bool:
        """Return True if a recording of exactly this request has not been played. Nothing is recorded."""
        request = decode_request(live, self.checker.decoder)
        with self.workspace.lock:
            if (entry := self._find_literal_entry(live, request)) or request is None or request.endpoint == "count":
                return entry is not None and not self._play_counts[entry]
            analysis = self.workspace.analyzer.analyze_request(request, self.workspace.resolver)
            if analysis.request is None or analysis.history is None:
                return False
            entries = self.index.find_entries(analysis.request, analysis.history)
            return any(not self._play_counts[entry] for entry in entries)

    def _find_literal_entry(self, live: Interaction, request: MessagesRequest | None) -> CassetteEntry | None:
        if request and request.endpoint != "count" and not self.index.has_literal_messages:
            return None
        entries = self.index.by_literal_key.get(matching.compute_literal_key(live, self.index.mask), [])
        return next((entry for entry in entries if not self._play_counts[entry]), entries[-1] if entries else None)

    def _play_entry(self, entry: CassetteEntry) -> HttpResponse:
        self._play_counts[entry] += 1
        return build_recorded_response(self._redactor.restore_response(entry.interaction))

    def _replay_other_route(
        self, live: Interaction, request: MessagesRequest | None, entry: CassetteEntry | None
    ) -> HttpResponse:
        if entry:
            return self._play_entry(entry)
        if request and (response := self.workspace.handle_request(request)).status != 200:
            return response
        route = truncate_text(f"{live.method} {matching.get_route(live)}")
        exchange = self.workspace.ledger.create_exchange()
        evidence = Evidence(causes.NOT_JUDGED, "", f"the cassette has no {route} with this query and body")
        error = self._record_miss(exchange, evidence)
        self.workspace.record_unrouted_exchange(exchange)
        return build_error_response(error)

    def create_reply(self, analysis: RequestAnalysis) -> Reply | HttpResponse:
        discount_unknown_blocks(analysis)
        entry = self._select_entry(analysis)
        response = entry.response
        assert response
        if response.error and is_request_error(response.error):
            analysis.exchange.observations.append(describe_api_error(response.error))
        elif response.error:
            analysis.add_note(causes.INJECTED_ERROR, f"the cassette answered {entry.interaction.status}, as recorded")
        if response.message is None or entry.block_ids is None:
            return self._play_entry(entry)
        build_response = partial(self._build_response, analysis, entry, response)
        return build_reply(analysis.get_accepted()[0], response, response.message["content"], build_response)

    def _build_response(
        self, analysis: RequestAnalysis, entry: CassetteEntry, response: RecordedResponse, signed: SignedReply
    ) -> HttpResponse:
        message, signatures, streamed = response.message or {}, self.index.signatures, analysis.exchange.streamed
        changes: JSON = {}
        signatures.add_compaction(signed)
        if not signatures.has_same_binding(message["content"], signed):
            # The real signatures belong to another prefix, so the client gets ones that belong to its own (B45).
            signatures.add_mock_signatures(signed)
            live_ids = [block.payload.id for block in signed.blocks if block.payload]
            self._recorded_block_ids.update(zip(live_ids, entry.block_ids or (), strict=False))
            changes["content"] = signed.content
        if (transformations := get_transformations(analysis)) != entry.transformations:
            changes["input_transformations"] = transformations
        has_same_form = entry.streamed == streamed and entry.platform == analysis.source.adapter.name
        if not response.is_complete or (has_same_form and not changes):
            return self._play_entry(entry)
        self._play_counts[entry] += 1
        return rebuild_response(self._redactor.restore_message(message | changes), streamed=streamed)

    def _select_entry(self, analysis: RequestAnalysis) -> CassetteEntry:
        request, history, result = analysis.get_accepted()
        entries = self.index.find_entries(request, history)
        block_id, recorded_ids = get_last_block_id(history), self._recorded_block_ids
        is_stale = any(mismatch.reason == PREFIX_MISMATCH for mismatch in result.mismatches)
        if not entries and block_id and (is_stale or block_id in recorded_ids):
            recorded_id = recorded_ids.get(block_id, block_id)
            entries = self.index.by_suffix.get(matching.compute_suffix_key(request, history, recorded_id), [])
        if not entries:
            raise self._record_miss(analysis.exchange, self._compare_with_nearest(analysis))
        previous_id = recorded_ids.get(result.previous or b"", result.previous)

        def get_rank(entry: CassetteEntry) -> tuple[bool, bool, bool, int]:
            is_played, has_other_form = self._play_counts[entry] > 0, entry.streamed != bool(request.body.stream)
            # Entries play in recorded order, and then the last one repeats.
            order = -entry.number if is_played else entry.number
            return is_played, entry.previous_block_id != previous_id, has_other_form, order

        return min(entries, key=get_rank)

    def _compare_with_nearest(self, analysis: RequestAnalysis) -> Evidence:
        request, history, _ = analysis.get_accepted()
        outlines = {entry: entry.outline for entry in self.index.entries if entry.outline}
        if not outlines:
            return Evidence(causes.NOT_JUDGED, "", "the cassette contains no Messages request")
        live = matching.build_outline(request, history)
        entry = max(outlines, key=lambda entry: matching.compute_similarity(outlines[entry], live))
        summary = f"the nearest is exchange {entry.number}"
        if entry.is_expected_error:
            summary += ", which the API rejected"
        for name in PRESET_NAMES:
            mask = VolatileMask([*(self.index.mask.patterns if self.index.mask else ()), name])
            if matching.compute_masked_key(outlines[entry], mask) == matching.compute_masked_key(live, mask):
                summary += f"; only a {name} differs, which the option `volatile` can ignore"
                break
        values = matching.build_diff_values(outlines[entry], live)
        return Evidence(causes.NOT_JUDGED, "", summary, values, labels=("recorded", "sent"))

    def _record_miss(self, exchange: Exchange, evidence: Evidence) -> ApiError:
        """Mark `exchange` as having no recording, and return the error for its client."""
        error = MISS_ERROR(reason=self.workspace.secret_filter.redact_text("\n".join(evidence.format_lines())))
        self.misses.append(error.message)
        advice = f"if the change is intended, {self._record_hint}."
        exchange.unsupported_reason = f"The cassette has no recording of it. {advice[0].upper()}{advice[1:]}"
        # The ledger merges notes with equal summaries, which would hide every difference but the first.
        summary = f"a request has no recording (number {exchange.number}); {evidence.summary}"
        summary = self._miss_summaries.setdefault(error.message, summary)
        exchange.notes.append(evidence._replace(cause=evidence.cause._replace(fix=advice), summary=summary))
        return error

    def get_status(self) -> ScenarioStatus:
        unplayed = [str(entry.number) for entry in self.index.entries if not self._play_counts[entry]]
        if not unplayed:
            return ScenarioStatus()
        numbers = ", ".join(unplayed[:_MAX_LISTED_ENTRIES]) + (", …" if len(unplayed) > _MAX_LISTED_ENTRIES else "")
        total = format_count(len(self.index.entries), "recorded exchange")
        summary = f"{len(unplayed)} of {total} {'was' if len(unplayed) == 1 else 'were'} not played: {numbers}"
        return ScenarioStatus(notes=[Evidence(causes.UNPLAYED, "", summary)])


def get_cassette_responder(workspace: Workspace) -> CassetteResponder:
    assert isinstance(workspace.responder, CassetteResponder)
    return workspace.responder
