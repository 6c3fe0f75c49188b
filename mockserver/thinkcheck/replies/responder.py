"""The responder that generates replies: from the script if an entry matches, or else from the scenario."""

from collections.abc import Callable
from functools import partial

from thinkcheck.binding.check import check_prefixes
from thinkcheck.binding.signing import SignedReply
from thinkcheck.findings import causes
from thinkcheck.findings.reply_index import create_tag
from thinkcheck.findings.verdict import ScenarioStatus
from thinkcheck.pipeline import responses
from thinkcheck.pipeline.analysis import RequestAnalysis
from thinkcheck.pipeline.interfaces import HttpResponse, Reply
from thinkcheck.pipeline.usage import TokenUsage, count_input_tokens
from thinkcheck.pipeline.workspace import SharedState, Workspace
from thinkcheck.replies import injection, pauses, server_blocks
from thinkcheck.replies.faults import Fault
from thinkcheck.replies.message import UnsignedReply, build_message, get_serving_model
from thinkcheck.replies.options import Settings
from thinkcheck.replies.scenario_responder import ScenarioResponder
from thinkcheck.replies.scenarios import Combination
from thinkcheck.replies.script import ReplySpec, parse_script_reply
from thinkcheck.replies.script_queue import ScriptQueue
from thinkcheck.wire.blocks import is_compaction
from thinkcheck.wire.codec import JSON, encode_json
from thinkcheck.wire.request import Request
from thinkcheck.wire.sse import mark_replayed_deltas
from thinkcheck.wire.validation.server_calls import get_pending_calls

type ContentCallback = Callable[[Request], list[JSON] | None]

# A client is not expected to keep a reply that ends with one of these.
_DISCARDED_STOP_REASONS = ("refusal", "schema_enforcement_failed")


def create_mock_workspace(
    settings: Settings, shared: SharedState | None = None, get_content: ContentCallback | None = None
) -> Workspace:
    """Return a workspace that generates its replies. In a scenario it discards threads, to see the history."""
    responder = GeneratingResponder(settings, get_content)
    workspace = Workspace(settings, responder, shared=shared, loses_threads=settings.scenario is not None)
    workspace.analyzer.adjust_token_count = responder.scenario_responder.adjust_token_count
    return workspace


def get_script_queue(workspace: Workspace) -> ScriptQueue:
    if not isinstance(workspace.responder, GeneratingResponder):
        raise RuntimeError("This server does not accept scripted replies.")
    return workspace.responder.script_queue


class GeneratingResponder:
    def __init__(self, settings: Settings, get_content: ContentCallback | None = None) -> None:
        """`get_content` takes precedence over the script, unless it returns None."""
        self.script_queue = ScriptQueue(settings.seed)
        self._settings, self._get_content = settings, get_content
        self.scenario_responder = ScenarioResponder(settings)
        self._scenario = self.scenario_responder.scenario
        parts = self._scenario.get_parts()
        self._stream_modes = {part.stream for part in parts if part.stream}
        self._observes_requests = any(part.is_conditional for part in parts) or isinstance(self._scenario, Combination)

    def get_status(self) -> ScenarioStatus:
        return self.scenario_responder.get_status()

    def create_reply(self, analysis: RequestAnalysis) -> Reply | HttpResponse:
        request, history, result = analysis.get_accepted()
        if self._observes_requests:
            self.scenario_responder.observe_request(analysis)
        scripted = self._take_scripted_reply(analysis, request)
        fault = self._select_fault(analysis, scripted) if scripted or self._observes_requests else None
        if fault and (response := injection.build_failure_response(fault, analysis.exchange.streamed)):
            _note_injected_fault(analysis, fault)
            return response
        usage = count_input_tokens(request, history, result, self._settings.trigger_tokens)
        unsigned = self._generate_reply(analysis, scripted, fault, usage.tokens)
        if request.body.resumption and request.enables_resumption:
            # As without resumption, `max_tokens` limits neither scripted content nor a condition's padding.
            is_unlimited = unsigned.is_padded or (scripted and scripted.content is not None)
            max_tokens = None if is_unlimited else request.body.max_tokens
            unsigned = pauses.pause_reply(
                request, unsigned, analysis.remainder, max_tokens, fault.cut_off if fault else None
            )
        elif fault and fault.cut_off:
            unsigned = injection.truncate_reply(unsigned, fault.cut_off)
        if fault:
            _note_injected_fault(analysis, fault)
        message_id = responses.generate_id("msg")
        return Reply(
            unsigned.content,
            unsigned.tag,
            message_id,
            unsigned.stop_reason,
            partial(self._build_response, analysis, unsigned, message_id, usage, fault),
            unsigned.served_by,
            is_target_case=unsigned.is_target_case,
            is_interrupted=unsigned.stop_reason in _DISCARDED_STOP_REASONS or bool(fault and fault.truncates_response),
            has_stream_error=bool(fault and fault.error),
        )

    def _take_scripted_reply(self, analysis: RequestAnalysis, request: Request) -> ReplySpec | None:
        has_fixed_content = request.body.compaction is not None or analysis.remainder
        if self._get_content and not has_fixed_content and (content := self._get_content(request)) is not None:
            return parse_script_reply({"content": content})
        if script_file := self._settings.loaded_script:
            script_file.refresh()
            self.script_queue.set_file_entries(script_file.replies)
            if script_file.error_message:
                analysis.add_note(causes.SCRIPT_INVALID, script_file.error_message.replace("\n ", "."))
        return self.script_queue.take_reply(request, faults_only=analysis.remainder is not None)

    def _select_fault(self, analysis: RequestAnalysis, scripted: ReplySpec | None) -> Fault | None:
        """Return a scripted failure or stall, or else the scenario's fault, or else a scripted delay."""
        if scripted and (scripted.truncates_response or scripted.stall):
            return scripted
        scenario_fault = self.scenario_responder.take_fault(analysis)
        return scenario_fault or (scripted if scripted and scripted.delays_response else None)

    def _generate_reply(
        self, analysis: RequestAnalysis, scripted: ReplySpec | None, fault: Fault | None, input_tokens: int
    ) -> UnsignedReply:
        """Return the scripted content or else the scenario's, with a compaction if `input_tokens` triggers one."""
        if analysis.remainder:
            return pauses.restore_remainder(analysis.remainder)
        (request, _, _), script = analysis.get_accepted(), scripted and scripted.content
        # As with the API, the retry of an interrupted reply gets another one.
        tag = self._create_tag(analysis, (script, encode_json(fault)) if fault and fault.truncates_response else script)
        reply = compaction = None
        if scripted and scripted.content is not None:
            reply = scripted.build_reply(tag, [call["id"] for _, call in get_pending_calls(request)])
        if request.body.compaction is not None:
            return server_blocks.create_compaction_reply(request, reply, tag)
        if reply and scripted and scripted.is_only_compaction and not scripted.stop_reason:
            compaction, reply = reply.content[0], None  # The scenario generates the rest.
        elif request.edits and server_blocks.is_compaction_due(request, input_tokens, self._settings.trigger_tokens):
            compaction = server_blocks.create_compaction_block(tag)
        if compaction and server_blocks.pauses_after_compaction(request):
            if reply is None:
                is_target_case = any("compact" in shape.kinds for shape in self._scenario.shapes)
                return UnsignedReply([compaction], tag, is_target_case=is_target_case)
            compaction = None  # A reply that is scripted in full does not pause.
        if reply is None:
            reply = self.scenario_responder.generate_reply(analysis, tag, follows_compaction=compaction is not None)
        return self._add_server_blocks(request, reply, compaction)

    def _add_server_blocks(self, request: Request, reply: UnsignedReply, compaction: JSON | None) -> UnsignedReply:
        """Add `compaction`, the fields of `fallback` blocks, MCP listings and pending results to `reply`."""
        block_types = {block["type"] for block in reply.content}
        if "fallback" in block_types:
            reply.content = server_blocks.fill_fallback_blocks(request, reply.content, reply.refusal_category)
        if compaction and "compaction" not in block_types:
            reply.content = [compaction, *reply.content]
        if (request.feature_messages or request.body.mcp_servers) and reply.stop_reason != "compaction":
            mcp_tools = self._settings.mcp_tools
            reply.content = server_blocks.prepend_server_blocks(request, reply.content, mcp_tools, reply.tag)
        return reply

    def _build_response(
        self,
        analysis: RequestAnalysis,
        reply: UnsignedReply,
        message_id: str,
        usage: TokenUsage,
        fault: Fault | None,
        signed: SignedReply,
    ) -> HttpResponse:
        (request, _, result), modes = analysis.get_accepted(), self._stream_modes
        reply.content, has_scripted_count = signed.content, reply.input_tokens is not None
        message = self._build_message(analysis, reply, message_id, usage)
        if analysis.cache_lookup:
            analysis.cache_lookup.update_message(message, None if has_scripted_count else reply.input_tokens)
        if request.enables_resumption:
            # The scenario's own jump of a day must not invalidate a token.
            can_expire = not self.scenario_responder.advances_clock
            pauses.add_resumption_fields(analysis, reply, signed.id, message, can_expire=can_expire)
        if not request.body.stream:
            return injection.build_delayed_response(message, fault) if fault else responses.build_json_response(message)
        events = injection.build_stream_events(request, message, modes, fault)
        if request.enables_resumption:
            events = mark_replayed_deltas(events, analysis.remainder.character_count if analysis.remainder else 0)
        if "input_transformations" in events[-2]:  # The stream began under the model that declined (B79).
            events[0]["message"]["input_transformations"] = result.build_transformations()
        if fault:
            return injection.build_faulty_stream(events, modes, signed.id, fault)
        return injection.build_stream_response(events, modes, signed.id)

    def _build_message(
        self, analysis: RequestAnalysis, reply: UnsignedReply, message_id: str, usage: TokenUsage
    ) -> JSON:
        request, history, result = analysis.get_accepted()
        model_id = get_serving_model(request, reply)
        if model_id != request.body.model and (model := request.models.find_model(model_id)):
            # The fallback model can read different thinking blocks. The request has already been accepted.
            result = check_prefixes(history, model, request.thinking.behavior or "drop_block", analysis.account)
            usage = count_input_tokens(request, history, result, self._settings.trigger_tokens)
        compacted_tokens = usage.tokens if request.body.compaction is not None else 0
        for block in filter(is_compaction, reply.content):
            compacted_tokens = usage.tokens
            usage = usage._replace(tokens=history.state.root.token_count + len(block["content"]) // 4 + 1)
        if self._observes_requests and not compacted_tokens and reply.input_tokens is None:
            reply.input_tokens = self.scenario_responder.adjust_token_count(history, request.model.window, usage.tokens)
        return build_message(request, reply, message_id, usage, compacted_tokens, result.build_transformations())

    def _create_tag(self, analysis: RequestAnalysis, script: object) -> str:
        """Return a digest of all the inputs of a reply, including its `script`, so that different replies differ."""
        request, history, result = analysis.get_accepted()
        body = request.body
        options = (request.model.name, request.thinking[:2], body.tool_choice, request.output_format, body.max_tokens)
        features = (body.compaction, request.edits, body.fallbacks, analysis.account)
        inputs = (self._settings.seed, self._scenario.name, script, options, features, result.previous)
        return create_tag(history.prefix_digest + encode_json(inputs))


def _note_injected_fault(analysis: RequestAnalysis, fault: Fault) -> None:
    if description := fault.format_description(analysis.exchange.streamed):
        analysis.exchange.injected_fault = description
        analysis.add_note(causes.INJECTED_ERROR, f"the mock {description} on purpose")
