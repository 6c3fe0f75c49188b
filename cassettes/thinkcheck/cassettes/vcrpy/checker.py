"""The check for traffic that vcrpy replays or records.

A suite's matchers may replay a response for a request that differs from the recorded one. The signatures in a response
are therefore bound to the live request that received it, and the recorded status is evidence only if the two requests
have the same conversation.
"""

from collections.abc import Callable, Iterable
from functools import partial

from thinkcheck.binding.check import PREFIX_MISMATCH
from thinkcheck.cassettes import matching, reconciliation
from thinkcheck.cassettes._replay import MISS_ERROR
from thinkcheck.cassettes.decoding import RecordedResponse, decode_message_request, decode_response, restore_headers
from thinkcheck.cassettes.interaction import Interaction
from thinkcheck.cassettes.signatures import RecordedSignatureResolver, SignatureTable, get_signatures
from thinkcheck.cassettes.volatile import VolatileMask
from thinkcheck.common.text import truncate_text
from thinkcheck.findings import causes
from thinkcheck.pipeline.analysis import RequestAnalysis
from thinkcheck.pipeline.interfaces import HttpResponse
from thinkcheck.pipeline.options import PipelineOptions
from thinkcheck.pipeline.responses import build_error_response
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.wire import errors
from thinkcheck.wire.codec import decode_json, encode_json
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.request import Request

_CONVERSATION_FIELDS = ("system", "tools", "messages", "thinking", "thread")
# Causes of a 400 that show no change to a thinking block or to its prefix.
_UNRELATED_CAUSES = (
    causes.INVALID_REQUEST.name,
    causes.FIELD_UNKNOWN.name,
    causes.BETA_MISSING.name,
    causes.FILE_UNKNOWN.name,
    causes.TOOL_PAIR_BROKEN.name,
    causes.TOOL_CHANGE_INVALID.name,
    causes.DEFERRAL_INVALID.name,
    causes.REMINDER_INVALID.name,
    causes.SERVER_CALL_INTERRUPTED.name,
    causes.SYSTEM_MESSAGE_MISPLACED.name,
    causes.SYSTEM_MESSAGE_UNSUPPORTED.name,
    causes.COMPACTION_INVALID.name,
)
# These errors concern a thinking block even if the ledger cannot name a cause.
_THINKING_ERRORS = (errors.RUN_MODIFIED, errors.ENDS_IN_THINKING)


class VcrChecker:
    """Checks Messages requests, each given as an `Interaction` of the live request and the response it is to get."""

    def __init__(
        self,
        options: PipelineOptions,
        load_recording: Callable[[], Iterable[Interaction]],
        as_model: str | None,
        mask: VolatileMask,
    ) -> None:
        self.workspace = Workspace(options, keeps_journal=False)
        self.misses: list[str] = []
        self._checker = reconciliation.RecordingChecker(self.workspace, SignatureTable(), as_model=as_model)
        self._mask = mask
        self._load_recording = load_recording
        self._issued_signatures: set[str] = set()

    def check_live_response(self, interaction: Interaction) -> None:
        """Check a request that the API itself has just answered."""
        response = decode_response(interaction)
        with self.workspace.lock:
            analysis = self._analyze_request(interaction, response, self._checker.create_resolver(response))
            self._checker.reconcile_observations(analysis, interaction, response)
            self._remove_unrelated_rejection(analysis)
            self._record_response(analysis, interaction, response)

    def check_playback(self, interaction: Interaction, recorded: Interaction) -> HttpResponse | None:
        """Return the API's 400 if the live request breaks its thinking, or None to replay the recorded response."""
        response = decode_response(interaction)
        if self._checker.simulator:  # The recorded response is from another model, so it is always replayed.
            self.check_live_response(interaction)
            return None
        is_same_conversation = _get_conversation(interaction) == _get_conversation(recorded)
        is_accepted = is_same_conversation and interaction.status == 200
        with self.workspace.lock:
            analysis = self._analyze_request(interaction, response, self._create_resolver(was_accepted=is_accepted))
            # An account that does not enforce the prefix check records a 200 for a mismatch.
            mismatches = analysis.prefix_result.mismatches if analysis.prefix_result else ()
            is_false_rejection = analysis.error and all(mismatch.reason != PREFIX_MISMATCH for mismatch in mismatches)
            is_rejected = bool(response.error and reconciliation.is_request_error(response.error))
            is_reconciled = (is_same_conversation and is_rejected) or (is_accepted and is_false_rejection)
            if is_reconciled:
                self._checker.reconcile_observations(analysis, interaction, response)
            if self._remove_unrelated_rejection(analysis) and analysis.error and not is_rejected:
                return self._record_error(analysis, analysis.error)
            if not is_reconciled:  # The cassette has a response even if the mock does not model the request.
                analysis.exchange.unsupported_reason = ""
            self._record_response(analysis, interaction, response)
        return None

    def check_miss(self, interaction: Interaction, explanation: str) -> HttpResponse:
        """Return the error for a request that has no recorded response. A broken history gets the API's own."""
        with self.workspace.lock:
            analysis = self._analyze_request(interaction, RecordedResponse(), self._create_resolver(was_accepted=False))
            error = analysis.error
            if not (self._remove_unrelated_rejection(analysis) and error):
                error = MISS_ERROR(reason=explanation)
                self.misses.append(error.message)
                analysis.exchange.unsupported_reason = error.message
            return self._record_error(analysis, error)

    def get_match_key(self, interaction: Interaction) -> tuple[bytes, bool] | None:
        """Return a value that is equal for requests with the same canonical form, or None if there is no such form."""
        with self.workspace.lock:
            request = decode_message_request(interaction, self._checker.decoder)
            if request is None:
                return None
            request = restore_headers(interaction, request, RecordedResponse())
            analysis = self.workspace.analyzer.analyze_request(request, RecordedSignatureResolver(SignatureTable()))
        if analysis.request is None or analysis.history is None or analysis.request.body.thread:
            return None
        if self._mask.patterns:
            key = matching.compute_masked_key(matching.build_outline(analysis.request, analysis.history), self._mask)
        else:
            key = matching.compute_conversation_key(analysis.request, analysis.history)
        return key, analysis.exchange.streamed

    def _analyze_request(
        self, interaction: Interaction, response: RecordedResponse, resolver: RecordedSignatureResolver
    ) -> RequestAnalysis:
        request = decode_message_request(interaction, self._checker.decoder)
        assert request
        return self._checker.analyze_request(restore_headers(interaction, request, response), resolver)

    def _record_response(self, analysis: RequestAnalysis, interaction: Interaction, response: RecordedResponse) -> None:
        self._checker.record_interaction(analysis, interaction, response)
        if response.message:
            self._issued_signatures.update(get_signatures(response.message["content"]).values())

    def _record_error(self, analysis: RequestAnalysis, error: ApiError) -> HttpResponse:
        response = analysis.source.adapter.encode_response(build_error_response(error))
        self.workspace.record_exchange(analysis, response)
        return response

    def _create_resolver(self, *, was_accepted: bool) -> RecordedSignatureResolver:
        accepts_unknown = partial(self._has_only_external_signatures, was_accepted)
        return RecordedSignatureResolver(self._checker.signatures, accepts_unknown)

    def _has_only_external_signatures(self, was_accepted: bool, request: Request) -> bool:
        """Return True if there are signatures that no replayed response issued, and none can be a damaged copy."""
        signatures = {value for message in request.messages for value in get_signatures(message.blocks).values()}
        unknown = signatures - self._issued_signatures
        if not unknown or was_accepted:
            return bool(unknown)
        if "" in unknown:
            return False
        if not self._issued_signatures:
            return True
        bodies = [item.request_bytes + item.response_bytes for item in self._load_recording() if item.status == 200]
        return all(any(encode_json(signature) in body for body in bodies) for signature in unknown)

    def _remove_unrelated_rejection(self, analysis: RequestAnalysis) -> bool:
        """Turn a rejection that does not concern thinking into a note. Return True if a rejection remains."""
        exchange, error = analysis.exchange, analysis.error
        rejections = [observation for observation in exchange.observations if observation.kind == "rejected"]
        evidence = [item for rejection in rejections for item in rejection.evidence]
        if not evidence:
            return False
        has_thinking = self._issued_signatures or analysis.history is None or analysis.history.state.thinking_count
        has_related_cause = any(item.cause.name not in _UNRELATED_CAUSES for item in evidence)
        if (error and error.template in _THINKING_ERRORS) or (has_thinking and has_related_cause):
            return True
        reconciliation.remove_observations(exchange, "rejected")
        summary = truncate_text(evidence[0].summary, 300)
        analysis.add_note(causes.NOT_JUDGED, f"a request has an error unrelated to thinking: {summary}")
        return False


def _get_conversation(interaction: Interaction) -> list[object] | bytes:
    """Return the fields that decide whether thinking is valid, or the body if it is not a JSON object."""
    try:
        body = decode_json(interaction.request_bytes)
    except ApiError, RecursionError:
        body = None
    return [body.get(name) for name in _CONVERSATION_FIELDS] if isinstance(body, dict) else interaction.request_bytes
