"""Check recorded traffic. The pipeline predicts each response, and the recorded one takes precedence."""

import re
from collections.abc import Callable
from typing import NamedTuple

from thinkcheck.binding.check import PREFIX_MISMATCH, EnforcementMode
from thinkcheck.binding.signing import SignedReply
from thinkcheck.cassettes import decoding
from thinkcheck.cassettes.decoding import RecordedResponse
from thinkcheck.cassettes.inference.adoption import TurnAdopter, get_reply_tag
from thinkcheck.cassettes.inference.api_errors import MISMATCH_TEXT, describe_api_error
from thinkcheck.cassettes.inference.upgrade import UpgradeSimulator, find_checking_model
from thinkcheck.cassettes.interaction import Interaction, get_header
from thinkcheck.cassettes.normalization import RecorderNormalizations, differs_only_by_placeholders
from thinkcheck.cassettes.signatures import RecordedSignatureResolver, SignatureTable
from thinkcheck.common.text import truncate_text
from thinkcheck.findings import causes
from thinkcheck.findings.records import Evidence, Exchange, IssuedReply, Observation
from thinkcheck.pipeline.analysis import RequestAnalysis
from thinkcheck.pipeline.interfaces import HttpResponse, MessagesRequest, Reply
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.platforms.routing import RequestDecoder
from thinkcheck.wire import errors
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.request import Request

_BAD_SIGNATURE_TEXT = re.compile(r"Invalid `(?:signature|data)` in")
_NO_RESPONSE = "The log has no response. On an account that enforces the check, the API answers 400."
# A request without a response is not reported for these, since its log may have omitted or added fields.
GENERIC_CAUSES = (causes.INVALID_REQUEST.name, causes.FIELD_UNKNOWN.name, causes.BETA_MISSING.name)
_THINKING_BLOCK = re.compile(rb'"type"\s*:\s*"(?:redacted_)?thinking"|"reasoningContent"\s*:')


class InteractionResult(NamedTuple):
    """One recorded Messages request: what the pipeline predicted, and what the API answered."""

    analysis: RequestAnalysis
    response: RecordedResponse
    signed: SignedReply | None


class RecordingChecker:
    """Takes recorded interactions through the pipeline of `workspace`."""

    def __init__(
        self,
        workspace: Workspace,
        signatures: SignatureTable,
        normalizations: RecorderNormalizations | None = None,
        *,
        adopts_turns: bool = False,
        as_model: str | None = None,
    ) -> None:
        """With `adopts_turns`, a block from outside the recording is checked against where it first stood."""
        self.workspace, self.signatures = workspace, signatures
        self.decoder = RequestDecoder(workspace.options.model_registry)
        self._normalizations = normalizations or RecorderNormalizations()
        self.adopter = TurnAdopter(signatures) if adopts_turns else None
        models = workspace.options.model_registry
        self.simulator = None if as_model is None else UpgradeSimulator(find_checking_model(as_model, models))
        # The prefixes of the requests in which a block of unknown origin first stood. A retry of one checks nothing.
        self._unverified_prefixes: set[bytes] = set()
        # For each reply that a normalization changed, the notes for the requests that contain it.
        self._normalized_replies: dict[IssuedReply, list[str]] = {}
        self._has_responses = False

    def check_interaction(
        self, interaction: Interaction, resent_reply: list[JSON] | None = None
    ) -> InteractionResult | None:
        """Check a request together with its recorded response. Return None for other traffic.

        `resent_reply` is its reply as a later request contains it, for a response that is missing or incomplete.
        """
        request = decoding.decode_message_request(interaction, self.decoder)
        if request is None:
            return None
        response = decoding.decode_response(interaction)
        if decoding.is_other_vendor(interaction, response):
            return None
        if resent_reply:
            response = decoding.add_inferred_reply(response, resent_reply)
        with self.workspace.lock:
            request = decoding.restore_headers(interaction, request, response)
            resolver = self.create_resolver(response)
            if self.adopter and not interaction.status:
                resolver = resolver._replace(find_altered_signatures=self.adopter.find_altered_signatures)
            analysis = self.analyze_request(request, resolver)
            self.reconcile_observations(analysis, interaction, response)
            has_thinking = analysis.history and analysis.history.state.thinking_count
            if has_thinking and not analysis.error and decoding.are_headers_removed(interaction, request):
                summary = "the recorder removed the `anthropic-*` headers, so betas are assumed"
                analysis.add_note(causes.NOT_JUDGED, summary)
            signed = self.record_interaction(analysis, interaction, response)
        return InteractionResult(analysis, response, signed)

    def analyze_request(self, request: MessagesRequest, resolver: RecordedSignatureResolver) -> RequestAnalysis:
        if self.simulator:
            convert_request = self.simulator.convert_request
            resolver = resolver._replace(convert_request=convert_request, get_enforcement_mode=lambda _: None)
        analysis = self.workspace.analyzer.analyze_request(request, resolver)
        discount_unknown_blocks(analysis)
        if self.simulator:
            self.simulator.annotate_analysis(analysis)
        if analysis.unknown_blocks:
            self._unverified_prefixes.add(analysis.exchange.prefix_digest)
        elif analysis.exchange.prefix_digest in self._unverified_prefixes:
            analysis.diagnosis.checked_blocks = [pair for pair in analysis.diagnosis.checked_blocks if pair[0]]
        return analysis

    def create_resolver(self, response: RecordedResponse) -> RecordedSignatureResolver:
        """Return the resolver for a request that the API answered with `response`."""
        message = response.error.message if response.error else ""
        is_signature_rejected = bool(_BAD_SIGNATURE_TEXT.search(message)) and MISMATCH_TEXT not in message
        is_faulty = (response.error and is_request_error(response.error)) or _get_stale_paths(
            response.transformations or []
        )
        return RecordedSignatureResolver(
            self.signatures,
            lambda _: not is_signature_rejected,
            lambda request: _infer_enforcement_mode(request, response),
            self.adopter.adopt_turns if self.adopter and not is_faulty else None,
        )

    def record_interaction(
        self, analysis: RequestAnalysis, interaction: Interaction, response: RecordedResponse
    ) -> SignedReply | None:
        """Bind the recorded reply, if any, to the analyzed request, and record both."""
        headers = {"content-type": get_header(interaction.response_headers, "content-type")}
        body = b"".join(interaction.chunks)
        http_response = HttpResponse(interaction.status, headers, [(0, body)], response.error or response.message)
        pending, notes = None, list[str]()
        if response.message is not None and analysis.request:
            try:
                recorded = response.message["content"]
                if self.simulator:
                    recorded = self.simulator.add_thinking(recorded, analysis)
                content, notes = self._normalizations.normalize_reply(recorded, response.streamed)
                reply = build_reply(analysis.request, response, content, lambda _: http_response)
                pending = self.workspace.sign_reply(analysis, reply)
            except ApiError, ValueError, LookupError, TypeError, RecursionError:
                analysis.add_note(causes.NOT_JUDGED, "a reply has blocks of a shape that thinkcheck does not know")
            else:
                self.signatures.add_substitutes(recorded, pending.signed)
        self.workspace.record_exchange(analysis, http_response, pending)
        if notes and analysis.exchange.reply:
            self._normalized_replies[analysis.exchange.reply] = notes
        return pending.signed if pending else None

    def reconcile_observations(
        self, analysis: RequestAnalysis, interaction: Interaction, response: RecordedResponse
    ) -> None:
        """Correct the predicted observations by the API's `response`, before they reach the ledger."""
        exchange, predicted_error = analysis.exchange, analysis.error
        if predicted_error and exchange.unsupported_reason:  # The API's response shows what the mock does not model.
            exchange.unsupported_reason = ""
            exchange.notes = [note for note in exchange.notes if note.cause is not causes.UNMODELLED]
        if response.error and is_request_error(response.error):
            if predicted_error is None or not _is_same_error(predicted_error, response.error):
                remove_observations(exchange, "rejected", "stale")
                exchange.observations.append(describe_api_error(response.error, analysis.history))
        elif not interaction.status or (self.simulator and interaction.status == 200):
            self._keep_predictions(analysis, interaction)
        elif interaction.status != 200:
            remove_observations(exchange, "rejected")
            detail = response.error and truncate_text(response.error.message)
            reason = response.parse_error or f"the API answered {interaction.status}: {detail}"
            analysis.add_note(causes.NOT_JUDGED, f"a request got no reply ({reason})")
        elif predicted_error:
            exchange.observations.clear()
            message = truncate_text(predicted_error.message, 300)
            summary = f"the API accepted a request to which thinkcheck answers: {message}"
            analysis.add_note(causes.NOT_JUDGED, summary, predicted_error.path)
            if _THINKING_BLOCK.search(interaction.request_bytes):
                exchange.unsupported_reason = "The API accepted it, and thinkcheck would not have."
        else:
            _reconcile_dropped_blocks(analysis, response)
            if response.parse_error and interaction.chunks:
                analysis.add_note(causes.NOT_JUDGED, f"the reply to a request is unknown ({response.parse_error})")
        if interaction.status == 200:  # The API knows every beta that it accepted.
            exchange.notes = [note for note in exchange.notes if note.cause is not causes.UNKNOWN_BETA]
        if response.is_inferred and not self.simulator:
            summary = "the log lacks replies, so each is taken as first resent; an edit before that is undetectable"
            analysis.add_note(causes.NOT_JUDGED, summary)
        # A filter for requests would have changed both sides of a comparison that has no recorded response.
        self._has_responses |= bool(interaction.status)
        if self._has_responses and not interaction.is_verbatim and not response.error:
            self._remove_placeholder_changes(exchange)
        ancestors = exchange.iter_ancestor_replies() if self._normalized_replies else ()
        for note in dict.fromkeys(note for reply in ancestors for note in self._normalized_replies.get(reply, ())):
            analysis.add_note(causes.NOT_JUDGED, note)

    def _keep_predictions(self, analysis: RequestAnalysis, interaction: Interaction) -> None:
        """No response confirms or contradicts the observations of `analysis`. Remove only those that are doubtful."""
        exchange, request, error = analysis.exchange, analysis.request, analysis.error
        names = [item.cause.name for observation in exchange.observations for item in observation.evidence]
        if error and (not names or names[0] in GENERIC_CAUSES):
            remove_observations(exchange, "rejected")
            summary = f"thinkcheck rejects a request before its prefix check: {truncate_text(error.message, 300)}"
            analysis.add_note(causes.NOT_JUDGED, summary, error.path)
            if self.simulator or _THINKING_BLOCK.search(interaction.request_bytes):
                exchange.unsupported_reason = "No response shows whether the API rejects it, as thinkcheck does."
        if request and request.model.checks_prefix and not (request.thinking.behavior or self.simulator):
            exchange.observations = [
                observation._replace(consequence=_NO_RESPONSE) if observation.kind == "stale" else observation
                for observation in exchange.observations
            ]

    def _remove_placeholder_changes(self, exchange: Exchange) -> None:
        """Either the recorder's filter or the client made such a change, so the verdict is inconclusive."""
        allow, observations, removed = self.workspace.options.allow, [], []
        for observation in exchange.observations:
            retained = []
            for evidence in observation.evidence:
                is_allowed = observation.kind in allow or evidence.cause.name in allow
                if not is_allowed and evidence.values and differs_only_by_placeholders(*evidence.values):
                    removed.append(evidence)
                else:
                    retained.append(evidence)
            if retained:
                observations.append(observation._replace(evidence=retained))
        if removed:
            exchange.observations = observations
            summary = "text was replaced by a placeholder, either by the recorder's filter or by the client"
            exchange.notes.append(removed[0]._replace(cause=causes.NOT_JUDGED, summary=summary))
            exchange.unsupported_reason = (
                f"Its {summary}. If the recorder did it, allow the cause `{removed[0].cause.name}` for this file."
            )


def build_reply(
    request: Request,
    response: RecordedResponse,
    content: list[JSON],
    build_response: Callable[[SignedReply], HttpResponse],
) -> Reply:
    """Return the recorded `response` as a reply to `request`, with `content` as its blocks."""
    message = response.message or {}
    # A fallback model that wrote the whole reply shows only in its `model`.
    is_fallback = request.body.fallbacks and all(block["type"] != "fallback" for block in content)
    return Reply(
        content,
        get_reply_tag(content),
        str(message.get("id")),
        str(message.get("stop_reason")),
        build_response,
        str(message.get("model") or "") or None if is_fallback else None,
        is_interrupted=not response.is_complete or message.get("stop_reason") == "refusal",
        has_stream_error=not response.is_complete,
    )


def discount_unknown_blocks(analysis: RequestAnalysis) -> None:
    """A block of unknown origin may replace an issued block, so remove the losses observed in its message."""
    if not analysis.unknown_blocks:
        return
    paths = tuple({f"messages.{ref.message}." for ref in analysis.unknown_blocks})
    analysis.exchange.observations = [
        observation
        for observation in analysis.exchange.observations
        if not (observation.affected_replies and f"{observation.evidence[0].path}.".startswith(paths))
    ]
    summary = "a thinking block's origin is not in the recording, or the recorder replaced its signature"
    analysis.add_note(causes.NOT_JUDGED, summary, analysis.unknown_blocks[0].path)


def is_request_error(error: ApiError) -> bool:
    """Return True if the request itself was at fault, and not the key, the load, a lost thread or a mock's limits."""
    code = error.template.code
    is_thread_error = str(code).startswith("thread_") and code != errors.THREAD_FINGERPRINT.code
    is_mock_error = error.message.startswith(errors.MOCK_ERROR_PREFIX)
    return error.status in (400, 404, 413) and not is_thread_error and not is_mock_error


def _reconcile_dropped_blocks(analysis: RequestAnalysis, response: RecordedResponse) -> None:
    if response.transformations is None or analysis.prefix_result is None:
        return
    predicted = _get_stale_paths(analysis.prefix_result.build_transformations())
    recorded = _get_stale_paths(response.transformations)
    if recorded and not predicted:
        evidence = Evidence(causes.HISTORY_EDITED, recorded[0], f"the API found the prefix of {recorded[0]} changed")
        analysis.exchange.observations.append(Observation("stale", [evidence], "The recording shows no more."))
    elif predicted and not recorded:
        remove_observations(analysis.exchange, "stale")
        summary = f"the API found no change before {predicted[0]}, where the recording shows one"
        analysis.add_note(causes.NOT_JUDGED, summary, predicted[0])


def _is_same_error(predicted: ApiError, recorded: ApiError) -> bool:
    """A mismatch may name an earlier block of unknown origin, and its wording varies (B87). A log may omit the text."""
    is_mismatch = predicted.template is errors.MISMATCH and MISMATCH_TEXT in recorded.message
    return is_mismatch or not recorded.message or predicted.message in recorded.message


def _infer_enforcement_mode(request: Request, response: RecordedResponse) -> EnforcementMode:
    if response.error and is_request_error(response.error):
        return "enforce"
    has_dropped = any(entry.get("type") == "thinking_dropped" for entry in response.transformations or ())
    # No account is exempt on these models, so a 200 can only be a silent drop (B59).
    return "drop" if has_dropped or request.model.enforced_for == "everyone" else "allow"


def _get_stale_paths(transformations: list[JSON]) -> list[str]:
    return [str(entry.get("path")) for entry in transformations if entry.get("reason") == PREFIX_MISMATCH]


def remove_observations(exchange: Exchange, *kinds: str) -> None:
    exchange.observations = [observation for observation in exchange.observations if observation.kind not in kinds]
