"""Run every check on a request, in the API's order (A18). Nothing is recorded, and nothing is raised."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from msgspec import Struct, field
from msgspec.structs import replace

from thinkcheck.binding import check, diff, resumption, uncertain
from thinkcheck.binding.check import Account, EnforcementMode, PrefixCheckResult
from thinkcheck.binding.compaction import RecordedCompactions
from thinkcheck.binding.digests import compute_digest
from thinkcheck.binding.external_content import build_external_content, compute_listing_checksums
from thinkcheck.binding.history import History, Snapshot
from thinkcheck.binding.prefix import ThinkingBlockRef
from thinkcheck.binding.signing import SignedReply, sign_reply
from thinkcheck.binding.version_1 import has_version_1_signature, upgrade_history
from thinkcheck.common.text import truncate_text
from thinkcheck.findings import causes
from thinkcheck.findings.diagnosis.context import DiagnosisContext
from thinkcheck.findings.diagnosis.rejection import explain_rejection
from thinkcheck.findings.diagnosis.request import build_rejection, diagnose_request
from thinkcheck.findings.ledger import Ledger
from thinkcheck.findings.records import Diagnosis, Evidence, Exchange
from thinkcheck.pipeline.cache import ConversationCache
from thinkcheck.pipeline.interfaces import ANTHROPIC_ADAPTER, MessagesRequest, Reply
from thinkcheck.pipeline.options import PipelineOptions
from thinkcheck.pipeline.prompt_cache import CacheLookup
from thinkcheck.pipeline.repair import repair_request
from thinkcheck.pipeline.resources import FileStore, validate_sources
from thinkcheck.pipeline.threads import THREAD_ERRORS, ThreadStore, validate_thread_support
from thinkcheck.pipeline.usage import count_input_tokens
from thinkcheck.wire import betas, errors, schema
from thinkcheck.wire.codec import build_depth_error
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.headers import RequestHeaders, parse_headers
from thinkcheck.wire.request import MAX_CLOUD_BODY_BYTES, Request, parse_endpoint_body, parse_request
from thinkcheck.wire.validation.options import validate_beta_requirements, validate_context_window, validate_request
from thinkcheck.wire.validation.tool_set import McpToolLists

# The API would accept these requests, so they are no finding.
_UNSUPPORTED_ERRORS = (errors.UNMODELLED, errors.NO_SAFE_REPLY)


class SignatureResolver(Protocol):
    """Makes signatures that the mock did not issue checkable. Without one, only the mock's own are valid.

    Real traffic may also refer to files and URLs that the mock does not know, so those are accepted with a resolver.
    """

    @property
    def compaction_payloads(self) -> RecordedCompactions: ...

    def resolve_signatures(self, request: Request, analyzer: RequestAnalyzer) -> tuple[Request, list[ThinkingBlockRef]]:
        """Return `request` with the mock's signatures, and the blocks whose origin is unknown."""

    @property
    def get_enforcement_mode(self) -> Callable[[Request], EnforcementMode | None]:
        """Returns the mode of the account that answered a request, or None for that of the options."""


class RequestAnalysis(Struct):
    """The result of `analyze_request`, filled in as far as the request got. A rejected request has an `error`."""

    source: MessagesRequest
    diagnosis: Diagnosis
    account: Account
    resolver: SignatureResolver | None
    request: Request | None = None
    history: History | None = None
    prefix_result: PrefixCheckResult | None = None
    error: ApiError | None = None
    response_headers: dict[str, str] = field(default_factory=dict)
    # The blocks whose origin the resolver does not know. They pass the check, and are not counted.
    unknown_blocks: Sequence[ThinkingBlockRef] = ()
    # The estimated memory of the parts that were not cached.
    new_byte_count: int = 0
    # Set when the reply is signed, if the request uses the prompt cache.
    cache_lookup: CacheLookup | None = None
    # The payload of the request's resumption token. The token in a recording is not checked.
    resumed: resumption.ResumptionPayload | None = None

    @property
    def exchange(self) -> Exchange:
        return self.diagnosis.exchange

    @property
    def remainder(self) -> resumption.Remainder | None:
        """The rest of the reply that the request resumes."""
        return self.resumed.remainder if self.resumed else None

    @property
    def resumption_scope(self) -> str:
        """Where a resumption token is valid (R4)."""
        return f"{self.source.adapter.name}/{self.account.name}"

    def get_accepted(self) -> tuple[Request, History, PrefixCheckResult]:
        """Return the parts that every analysis without an `error` has."""
        assert self.request
        assert self.history
        assert self.prefix_result
        return self.request, self.history, self.prefix_result

    def add_note(self, cause: causes.Cause, summary: str, path: str = "") -> None:
        self.exchange.notes.append(Evidence(cause, path, summary))

    def set_error(self, error: ApiError) -> None:
        # The response stores the error, and these would keep the whole request alive in a cycle.
        error.__traceback__ = error.__context__ = None
        self.error = error
        if error.template in _UNSUPPORTED_ERRORS:
            self.exchange.unsupported_reason = error.message
            self.add_note(causes.UNMODELLED, error.message, error.path)


@dataclass(slots=True)
class RequestAnalyzer:
    """Reads the state of one workspace, and writes only to its cache."""

    options: PipelineOptions
    cache: ConversationCache
    ledger: Ledger
    threads: ThreadStore
    files: FileStore
    # Maps a history, the model's window and the real input tokens to those that a scenario reports.
    adjust_token_count: Callable[[History, int, int], int] = lambda _history, _window, token_count: token_count

    def analyze_request(self, source: MessagesRequest, resolver: SignatureResolver | None) -> RequestAnalysis:
        exchange = self.ledger.create_exchange()
        exchange.map_paths = source.adapter.map_paths
        analysis = RequestAnalysis(source, Diagnosis(exchange), self.options.default_account, resolver)
        built_byte_count = self.cache.built_byte_count
        try:
            self._run_checks(analysis)
        except RecursionError:
            analysis.set_error(build_depth_error())
        analysis.new_byte_count = self.cache.built_byte_count - built_byte_count
        return analysis

    def _run_checks(self, analysis: RequestAnalysis) -> None:
        """Parse, validate, check and diagnose the request of `analysis`, and store the results there."""
        source, headers, body = analysis.source, None, None
        try:
            if isinstance(source.body, ApiError):
                raise source.body
            headers = self._parse_headers(analysis, len(source.body))
            body = parse_endpoint_body(source.endpoint, source.body, self.cache)
            analysis.exchange.streamed = bool(body.stream)
            parsed = parse_request(headers, body, source.endpoint, self.options.model_registry, self.cache)
            request, history = self._resolve_conversation(analysis, parsed)
        except ApiError as error:
            analysis.set_error(error)
            self._diagnose_invalid_request(analysis, error, headers)
            self._set_retry_key(analysis, body)
            return
        analysis.request = request
        try:
            validate_beta_requirements(request)
            self._add_model_notes(analysis, request)
            request = analysis.request = source.adapter.restrict_request(request)
            if request.body.resumption and request.resumption_token is not None and not analysis.resolver:
                analysis.resumed = resumption.verify_token(request, history.state, analysis.resumption_scope)
            validate_request(request)
            self._validate_input(analysis, request, history)
            behavior = _get_mismatch_behavior(request, analysis.account)
            result = analysis.prefix_result = check.check_prefixes(history, request.model, behavior, analysis.account)
            if result.mismatches:
                self._enforce_mismatches(analysis, request, history, result)
            if analysis.resumed:
                resumption.verify_dropped_blocks(analysis.resumed, result)
        except ApiError as error:
            analysis.set_error(error)
        # Clients count arbitrary excerpts, so a token count that passes shows neither a loss nor coverage.
        if analysis.exchange.unsupported_reason or (source.endpoint == "count" and not analysis.error):
            return
        self._diagnose_request(analysis, request, history)
        self._set_retry_key(analysis, body)
        if history.state.thinking_count and request.model.checks_prefix and not analysis.error:
            self._add_uncertain_changes(analysis)

    def _set_retry_key(self, analysis: RequestAnalysis, body: schema.Body | None) -> None:
        """Digest what a request shares with its retry: the number of messages, and the first and the last one."""
        # A recorded request may turn out to be rejected.
        is_needed = analysis.error or analysis.resolver or self.ledger.has_rejections
        if is_needed and body and (messages := body.messages):
            analysis.diagnosis.retry_key = compute_digest(b"%d%b%b" % (len(messages), messages[0], messages[-1]))

    def _parse_headers(self, analysis: RequestAnalysis, body_size: int) -> RequestHeaders:
        options = self.options
        profile_ids = options.account_table.passthrough_profile_ids
        headers = parse_headers(analysis.source.headers, options.api_keys, profile_ids)
        if headers.is_cloud_client and body_size > MAX_CLOUD_BODY_BYTES:
            raise errors.TOO_LARGE_ON_CLOUD()
        unknown_betas = sorted((headers.betas - betas.KNOWN).difference(options.betas)) if headers.betas else ()
        if unknown_betas and options.strict_betas:
            raise errors.UNKNOWN_BETA("anthropic-beta", names=", ".join(f"`{name}`" for name in unknown_betas))
        for name in unknown_betas:
            summary = f"the beta `{truncate_text(name)}` is unknown to the mock, and has no effect on it"
            analysis.add_note(causes.UNKNOWN_BETA, summary, "anthropic-beta")
        return headers

    def _resolve_conversation(self, analysis: RequestAnalysis, request: Request) -> tuple[Request, History]:
        """Return `request` and its history, with its thread's messages and checkable signatures."""
        resolver, account = analysis.resolver, analysis.account
        # A recording has the platform's own response, so there the assumed part of B31 is only a note.
        if request.system.attribution and not resolver and _is_cloud_platform(request.headers, analysis.source):
            request = replace(request, system=request.system.on_cloud_platform)
        if request.body.thread:
            request = self.threads.expand_request(request)
        if resolver:
            if mode := resolver.get_enforcement_mode(request):
                account = account._replace(enforcement_mode=mode)
            request, analysis.unknown_blocks = resolver.resolve_signatures(request, self)
        analysis.account = self.options.account_table.get_account(request.headers, account)
        request, history = self.build_history(request, resolver)
        if request.body.thread:
            validate_thread_support(request)
        analysis.history = history
        return request, history

    def build_history(
        self, request: Request, resolver: SignatureResolver | None, mcp_tools: McpToolLists | None = None
    ) -> tuple[Request, History]:
        """Return `request` with its validation state, and its history. `mcp_tools` replaces that of the options."""
        state = self.cache.get_state(request.system, request.tools, request.messages)
        request, mcp_tools = request.with_state(state.validation), mcp_tools or self.options.mcp_tools
        listings = compute_listing_checksums(request, mcp_tools) if request.body.mcp_servers else ()
        external_content = build_external_content(state.prefix, self.options.urls, listings)
        snapshot = Snapshot(request.system, request.tools, state.prefix, external_content)
        history = History(snapshot, resolver.compaction_payloads if resolver else None)
        return request, upgrade_history(history, request, mcp_tools) if has_version_1_signature(history) else history

    def sign_reply(self, analysis: RequestAnalysis, reply: Reply) -> tuple[SignedReply, str]:
        """Bind the thinking of `reply` to the analyzed request. Also return the name of the model that signs it."""
        request, history = analysis.request, analysis.history
        assert request
        assert history
        if request.body.mcp_servers:
            # A list that the reply itself reports is the one that its thinking saw.
            listings = [block for block in reply.content if block["type"] == "mcp_tool_listing"]
            mcp_tools = self.options.mcp_tools | {block["mcp_server_name"]: block["tools"] for block in listings}
            history = self.build_history(request, analysis.resolver, mcp_tools)[1] if listings else history
        if analysis.prefix_result and not analysis.error:
            previous_id = analysis.prefix_result.previous
        else:  # The real API accepted what the mock rejects, so the chain continues from the last block.
            last_payload = history.last_thinking_block and history.last_thinking_block.block.payload
            previous_id = last_payload.id if last_payload else None
        model = request.models.get_model_name(reply.served_by) if reply.served_by else request.model.name
        return sign_reply(reply.content, history, previous_id, model, analysis.account, request.models), model

    def _validate_input(self, analysis: RequestAnalysis, request: Request, history: History) -> None:
        """Reject a source that cannot be loaded, and more tokens than the context window after context editing."""
        if request.feature_messages:
            validate_sources(request, history.state.start, self.options.urls, None if analysis.resolver else self.files)
        if history.token_count > request.model.window:
            usage = count_input_tokens(request, history, PrefixCheckResult(), self.options.trigger_tokens)
            validate_context_window(request, self.adjust_token_count(history, request.model.window, usage.tokens))

    def _enforce_mismatches(
        self, analysis: RequestAnalysis, request: Request, history: History, result: PrefixCheckResult
    ) -> None:
        """Raise if a block is rejected, and add the header that describes a dropped one (B83)."""
        for mismatch in result.mismatches:
            if mismatch.reason == check.PREFIX_MISMATCH and mismatch.action in ("refused", "dropped"):
                description = diff.describe_mismatch(history, mismatch, self.ledger.find_origin(mismatch.payload.reply))
                headers = {diff.MISMATCH_HEADER: description.header} if self.options.mismatch_header else {}
                if mismatch.action == "dropped":
                    analysis.response_headers = headers
                    return
                has_beta = betas.BINDING_CONTROLS in request.headers.betas
                error = diff.build_mismatch_error(history, mismatch, description.sentence, has_beta)
                error.headers |= headers
                raise error

    def _diagnose_request(
        self, analysis: RequestAnalysis, request: Request, history: History, repairs: Sequence[ApiError] = ()
    ) -> None:
        unknown_ids = {ref.block.payload.id for ref in analysis.unknown_blocks if ref.block.payload}
        context = DiagnosisContext(request, history, analysis.account, self.ledger.reply_index)
        exchange, result, error = analysis.exchange, analysis.prefix_result, analysis.error
        analysis.diagnosis = diagnose_request(context, self.ledger, exchange, result, error, repairs, unknown_ids)

    def _diagnose_invalid_request(
        self, analysis: RequestAnalysis, error: ApiError, headers: RequestHeaders | None
    ) -> None:
        """Diagnose a request that `error` rejected before its history was built, by repairing it if possible."""
        if error.template is errors.THREAD_NOT_FOUND and self.threads.loses_threads:
            summary = "the mock discarded a thread, so that the client resends its history"
            analysis.add_note(causes.INJECTED_ERROR, summary, "thread")
        elif error.template in THREAD_ERRORS:
            analysis.add_note(causes.THREAD_REFUSED, f"{error.template.code}: {error.message}", "thread")
        elif repaired := repair_request(analysis.source.body, error, headers, self.options.model_registry, self.cache):
            request, repairs = repaired
            self._diagnose_request(analysis, *self._resolve_conversation(analysis, request), repairs)
        elif not analysis.exchange.unsupported_reason:
            analysis.exchange.observations.append(build_rejection(error, explain_rejection(error, None)))

    def _add_model_notes(self, analysis: RequestAnalysis, request: Request) -> None:
        model, adapter = request.model, analysis.source.adapter
        if model.guessed_from:
            model_id = adapter.get_sent_model_id(request)
            summary = f"{model_id} is not in the model table, and is served like {model.guessed_from}"
            analysis.add_note(causes.UNKNOWN_MODEL, summary, "model")
        # A recording may predate the retirement.
        if model.lifecycle == "retired" and not analysis.resolver and not adapter.serves_retired_models:
            summary = f"{model.name} is retired, and only the mock still serves it"
            analysis.add_note(causes.RETIRED_MODEL, summary, "model")

    def _add_uncertain_changes(self, analysis: RequestAnalysis) -> None:
        request, history, result = analysis.get_accepted()
        changes = list(uncertain.find_listing_changes(history, result)) if request.body.mcp_servers else []
        payload = uncertain.get_newest_accepted_payload(history, result)
        if payload and (origin := self.ledger.find_origin(payload.reply)):
            is_cloud = _is_cloud_platform(request.headers, analysis.source)
            changes += uncertain.find_request_changes(request, history.snapshot, origin.snapshot, is_cloud=is_cloud)
        for path, description in changes:
            summary = f"{truncate_text(description, 300)}; whether the API rejects that is unknown"
            analysis.add_note(causes.UNCERTAIN_CHANGE, summary, path)


def _is_cloud_platform(headers: RequestHeaders, source: MessagesRequest) -> bool:
    return headers.is_cloud_client or source.adapter is not ANTHROPIC_ADAPTER


def _get_mismatch_behavior(request: Request, account: Account) -> schema.Behavior | None:
    """Return the effective `prefix_mismatch_behavior`. A batch item that leaves it unset is never rejected (B82)."""
    if request.endpoint == "batch" and check.get_mismatch_action(request.model, None, account) == "refused":
        return request.thinking.behavior or "drop_block"
    return request.thinking.behavior
