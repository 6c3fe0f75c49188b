"""A workspace: the one request pipeline, with the ledger, journal and stores of one base URL."""

import threading
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Protocol

from msgspec import Struct

from thinkcheck.binding.signing import SignedReply
from thinkcheck.common.secrets import SecretFilter
from thinkcheck.common.text import truncate_text
from thinkcheck.findings import Report, causes
from thinkcheck.findings.eviction import evict_exchanges
from thinkcheck.findings.ledger import Ledger, build_issued_reply
from thinkcheck.findings.records import Diagnosis, Evidence, Exchange, IssuedReply
from thinkcheck.findings.report import promote_notes, redact_report
from thinkcheck.findings.verdict import ScenarioStatus, build_report
from thinkcheck.pipeline import responses
from thinkcheck.pipeline.analysis import RequestAnalysis, RequestAnalyzer, SignatureResolver
from thinkcheck.pipeline.cache import ConversationCache
from thinkcheck.pipeline.interfaces import Headers, HttpResponse, MessagesRequest, Reply
from thinkcheck.pipeline.journal import Journal, JournalRecord
from thinkcheck.pipeline.options import PipelineOptions
from thinkcheck.pipeline.prompt_cache import PromptCache
from thinkcheck.pipeline.resources import BatchStore, FileStore
from thinkcheck.pipeline.threads import ThreadStore
from thinkcheck.pipeline.usage import count_input_tokens
from thinkcheck.wire.codec import JSON, build_depth_error
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.request import PAUSE_REASONS, Request

LEDGER_BUDGET = 48 << 20


class Responder(Protocol):
    """A source of replies: a script, a scenario or a cassette."""

    def create_reply(self, analysis: RequestAnalysis) -> Reply | HttpResponse:
        """Return the reply to an accepted request, or a response that contains none. May raise `ApiError`."""

    def get_status(self) -> ScenarioStatus: ...


class Workspace:
    """Safe to use from several threads. Every entry point uses this class; it is not subclassed."""

    def __init__(
        self,
        options: PipelineOptions,
        responder: Responder | None = None,
        resolver: SignatureResolver | None = None,
        *,
        shared: SharedState | None = None,
        recorded_replies: Mapping[bytes, IssuedReply] | None = None,
        loses_threads: bool = False,
        keeps_journal: bool = True,
    ) -> None:
        """Without a `responder`, the caller supplies each response through `record_exchange`."""
        shared = shared or SharedState()
        self.options, self.responder, self.resolver = options, responder, resolver
        self.lock, self.secret_filter = shared.lock, shared.secret_filter
        self.ledger = Ledger(recorded_replies)
        self.journal = Journal()
        self.threads = ThreadStore(shared.cache, loses_threads=loses_threads)
        self.prompt_cache = PromptCache(options.trigger_tokens)
        self.files = FileStore(options.files)
        self.batches = BatchStore(self._handle_batch_item)
        self.analyzer = RequestAnalyzer(options, shared.cache, self.ledger, self.threads, self.files)
        # Called under `lock` with each new record, so it must be quick.
        self.on_recorded: Callable[[JournalRecord], None] | None = None
        self._keeps_journal = keeps_journal
        # The ledger of a recording is no larger than the recording, and its replies must stay matchable.
        self._can_evict = responder is not None and resolver is None

    def handle_request(self, request: MessagesRequest) -> HttpResponse:
        with self.lock:
            analysis = self.analyzer.analyze_request(request, self.resolver)
            try:
                response, pending = self._create_response(analysis)
            except (ApiError, RecursionError) as error:
                analysis.set_error(error if isinstance(error, ApiError) else build_depth_error())
                response, pending = self._create_response(analysis)
            response = request.adapter.encode_response(response)
            self.record_exchange(analysis, response, pending)
            return response

    def _handle_batch_item(self, headers: Headers, body: bytes) -> HttpResponse:
        return self.handle_request(MessagesRequest(headers, body, "batch", "/v1/messages/batches"))

    def _create_response(self, analysis: RequestAnalysis) -> tuple[HttpResponse, PendingReply | None]:
        """Return the response for `analysis`, which is its error if it has one, and the reply that it contains."""
        if analysis.error:
            return responses.build_rejection_response(analysis.error), None
        if analysis.source.endpoint == "count":
            return responses.build_resource_response(self._count_tokens(analysis)), None
        assert self.responder
        reply = self.responder.create_reply(analysis)
        if isinstance(reply, HttpResponse):
            return reply, None
        pending = self.sign_reply(analysis, reply)
        response = reply.build_response(pending.signed)
        response.headers |= analysis.response_headers
        return response, pending

    def _count_tokens(self, analysis: RequestAnalysis) -> JSON:
        request, history, result = analysis.get_accepted()
        usage = count_input_tokens(request, history, result, self.options.trigger_tokens)
        token_count = self.analyzer.adjust_token_count(history, request.model.window, usage.tokens)
        if request.body.context_management is None:
            return {"input_tokens": token_count}
        details = {"original_input_tokens": token_count + usage.tokens_before_edits - usage.tokens}
        return {"input_tokens": token_count, "context_management": details}

    def sign_reply(self, analysis: RequestAnalysis, reply: Reply) -> PendingReply:
        signed, model = self.analyzer.sign_reply(analysis, reply)
        issued = build_issued_reply(analysis.exchange, signed, model, reply.tag)
        if analysis.request and analysis.request.body.resumption:
            is_paused = analysis.request.enables_resumption and reply.stop_reason in PAUSE_REASONS
            issued.is_turn_part = is_paused or analysis.request.resumption_token is not None
            # Until it is resumed, a client may discard a paused turn or edit its end (R16).
            reply.is_interrupted |= is_paused
        issued.is_target_case, issued.is_interrupted = reply.is_target_case, reply.is_interrupted
        issued.is_truncated = reply.stop_reason == "max_tokens"
        if analysis.request and analysis.request.uses_prompt_cache and not analysis.error:
            platform, account = analysis.source.adapter.name, analysis.account.name
            analysis.cache_lookup = self.prompt_cache.look_up(*analysis.get_accepted(), platform, account)
        return PendingReply(reply, signed, issued)

    def record_exchange(
        self, analysis: RequestAnalysis, response: HttpResponse | None, pending: PendingReply | None = None
    ) -> None:
        """The only write of a request to the ledger, the stores and the journal. Call it under `lock`."""
        if pending:
            self.analyzer.cache.add_issued_thinking(pending.signed.blocks)
        if pending and (lookup := analysis.cache_lookup):
            self.prompt_cache.store_result(lookup, analysis.exchange, pending.reply.message_id, pending.signed.content)
        self.ledger.append(analysis.diagnosis, pending.issued if pending else None, analysis.new_byte_count)
        if pending and response and analysis.request and (response.is_paced or analysis.request.body.thread):
            self._track_delivery(analysis, response, pending)
        record = self.journal.add_record(analysis, response, self.secret_filter, is_stored=self._keeps_journal)
        if self._can_evict and self.ledger.size_bytes > LEDGER_BUDGET:
            evict_exchanges(self.ledger, LEDGER_BUDGET // 2)
        if self.on_recorded:
            self.on_recorded(record)

    def _track_delivery(self, analysis: RequestAnalysis, response: HttpResponse, pending: PendingReply) -> None:
        request, issued, reply = analysis.request, analysis.exchange.reply, pending.reply
        assert request
        assert issued
        if request.body.thread:
            self.threads.store_reply(request, reply, pending.signed.content)
        on_sent = partial(self._finish_delivery, request if request.body.thread else None, issued, reply)
        if response.is_paced:
            # A client can leave a slow response, and send what it got, before the mock has seen it leave.
            issued.is_interrupted, response.on_sent = issued.is_interrupted or bool(request.body.stream), on_sent
        else:
            on_sent(response.status == 200)

    def _finish_delivery(
        self, thread_request: Request | None, issued: IssuedReply, reply: Reply, is_complete: bool
    ) -> None:
        with self.lock:
            issued.is_interrupted = reply.is_interrupted or not is_complete
            if thread_request:
                is_delivered = is_complete and not reply.has_stream_error
                self.threads.finish_reply(thread_request, reply.message_id, is_delivered=is_delivered)

    def record_unrouted_exchange(self, exchange: Exchange) -> None:
        """Record a request that is no Messages request, but prevents a pass."""
        with self.lock:
            self.ledger.append(Diagnosis(exchange), None, 0)

    def reject_route(self, error: ApiError, route: str) -> HttpResponse:
        """Answer a request to some route other than Messages, which belongs to no conversation."""
        with self.lock:
            summary = f"{truncate_text(route)} was answered with {error.status}: {error.message}"
            self.ledger.add_note(Exchange(0), Evidence(causes.UNMODELLED, "", summary))
        return responses.build_error_response(error)

    def build_report(self, include: Collection[Exchange] | None = None) -> Report:
        """Return the report on all exchanges, or on only those in `include`."""
        with self.lock:
            status = self.responder.get_status() if self.responder else ScenarioStatus()
            report = build_report(self.ledger, self.options.allow, status, include)
            return redact_report(promote_notes(report, self.options.fail_on), self.secret_filter)

    @property
    def size_bytes(self) -> int:
        """An estimate of the memory that `release_memory` can free."""
        ledger_bytes = self.ledger.size_bytes if self._can_evict else 0
        return ledger_bytes + self.journal.size_bytes + self.threads.size_bytes

    def release_memory(self, *, bodies_only: bool) -> None:
        """Drop the journal's bodies, or else every stored request. Findings and counts remain."""
        with self.lock:
            self.journal.clear(bodies_only=bodies_only)
            if not bodies_only:
                self.threads.clear()
                if self._can_evict:
                    evict_exchanges(self.ledger, 0)


class SharedState:
    """What the workspaces of one server share."""

    def __init__(self, cache: ConversationCache | None = None) -> None:
        self.cache = cache or ConversationCache()
        self.secret_filter = SecretFilter()
        self.lock = threading.RLock()


class PendingReply(Struct, frozen=True):
    """A signed reply that is not yet in the ledger."""

    reply: Reply
    signed: SignedReply
    issued: IssuedReply
