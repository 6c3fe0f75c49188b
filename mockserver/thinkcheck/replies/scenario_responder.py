"""Run a scenario: select each reply template, apply its conditions, and record why a request did not get them."""

from itertools import groupby

from thinkcheck.binding.history import History
from thinkcheck.findings import causes
from thinkcheck.findings.records import Exchange
from thinkcheck.findings.verdict import ScenarioStatus, SkipReason
from thinkcheck.pipeline.analysis import RequestAnalysis
from thinkcheck.replies.applicability import NOT_RESUMED, ReplyContext, Skip, SkipPriority, check_applicability
from thinkcheck.replies.conditions.base import AcceptedRequest
from thinkcheck.replies.conditions.clock import AdvancingClock
from thinkcheck.replies.conditions.factory import create_condition
from thinkcheck.replies.content import ContentBuilder
from thinkcheck.replies.faults import Fault
from thinkcheck.replies.message import UnsignedReply, apply_output_limits
from thinkcheck.replies.options import Settings
from thinkcheck.replies.scenarios import PLAIN, Combination, Scenario, Shape
from thinkcheck.replies.server_blocks import resumes_compaction
from thinkcheck.replies.tool_selection import CallBudget, ToolSelection
from thinkcheck.wire import errors

_NO_VALID_ARGUMENTS = Skip("The mock found no valid arguments for the named tools.", SkipPriority.USER_ACTION_REQUIRED)
# The causes of a rewrite that is valid unless it recurs. A condition can make it recur.
_REWRITE_CAUSES = (causes.REPEATED_EDIT.name, causes.REPLY_DROPPED.name, causes.HISTORY_FLATTENED.name)


class ScenarioResponder:
    """Generates the replies of one workspace that no script supplies."""

    def __init__(self, settings: Settings) -> None:
        self.scenario = scenario = settings.get_scenario()
        self.conditions = {
            part.name: create_condition(part, settings) for part in scenario.get_parts() if part.is_conditional
        }
        self.advances_clock = any(isinstance(condition, AdvancingClock) for condition in self.conditions.values())
        # A condition made a finding into a note, so the run says nothing about the scenario's other parts.
        self.has_excused_finding = False
        # The conversations in which a condition excused a single rewrite.
        self.excused_conversations: set[int] = set()
        # The most prompts that `observe_request` has seen in a request.
        self.prompt_count = 0
        self._settings = settings
        self._call_budget = CallBudget(settings.max_tool_calls)
        self._tool_advice = ""
        # For each conversation, the ids of the replies that a new prompt followed.
        self._replies_before_prompts: dict[int, set[bytes]] = {}
        self._has_sent_refusal = self._has_just_failed = False
        # By scenario name, the most important reason why a request was ineligible, and whether any was eligible.
        self._skips: dict[str, Skip] = {}
        self._applicable_names: set[str] = set()
        self._candidates = (*scenario.parts, *scenario.candidates) if isinstance(scenario, Combination) else ()

    def get_status(self) -> ScenarioStatus:
        return self.get_part_status(self.scenario)

    def get_part_status(self, part: Scenario) -> ScenarioStatus:
        """Return the status of the scenario, or of one of the `parts` or `candidates` of a combination."""
        skip, condition = self._skips.get(part.name), self.conditions.get(part.name)
        if condition and (condition.is_triggered or not skip or part.name in self._applicable_names):
            skip = condition.get_skip()
        reason = None
        if skip:
            is_inapplicable = part.is_conditional or skip.priority is SkipPriority.SCENARIO_NOT_APPLICABLE
            reason = SkipReason(skip.message, is_inapplicable, hint=skip.hint)
        status = ScenarioStatus(part.name or None, reason, self._tool_advice)
        if condition is None:
            return status._replace(is_exercised=False) if part.is_conditional else status
        extent = condition.describe_extent() if condition.is_exercised else ""
        return status._replace(is_exercised=condition.is_exercised, is_triggered=condition.is_triggered, extent=extent)

    def is_ruled_out(self, part: Scenario) -> bool:
        """Return True if the client's options exclude `part`, one of the `parts` or `candidates` of a combination."""
        skip = self._skips.get(part.name)
        is_excluded = skip is not None and skip.priority > SkipPriority.REQUEST_NOT_ELIGIBLE
        return is_excluded and part.name not in self._applicable_names

    def _accept_request(self, analysis: RequestAnalysis) -> AcceptedRequest:
        (request, history, _), settings = analysis.get_accepted(), self._settings
        tools = ToolSelection(request, history, settings.tools, settings.mcp_tools)
        return self._locate_request(analysis, ReplyContext(request, tools))

    def _locate_request(self, analysis: RequestAnalysis, context: ReplyContext) -> AcceptedRequest:
        """Count the prompts of the request's conversation, including those that the client has since removed."""
        exchange = analysis.exchange
        last_replies = self._replies_before_prompts.setdefault(exchange.conversation, set())
        if exchange.last_match and context.request.state.tool_loop.has_prompt:
            last_replies.add(exchange.last_match.reply.id)
        return AcceptedRequest(analysis, context, 1 + len(last_replies))

    def observe_request(self, analysis: RequestAnalysis) -> None:
        """Show an accepted request to each condition, whichever source then answers it."""
        accepted = self._accept_request(analysis)
        self.prompt_count = max(self.prompt_count, accepted.prompt_number)
        if any(condition.is_triggered and condition.permits_rewrite for condition in self.conditions.values()):
            analysis.exchange.permits_rewrite = True
            self._excuse_rewrite(analysis.exchange)
        for condition in self.conditions.values():
            condition.observe_request(accepted)
        for part in self._candidates or [self.scenario]:
            if part.name not in self._applicable_names:
                self._check_part(part, accepted.context)

    def _check_part(self, part: Scenario, context: ReplyContext) -> None:
        """Record whether the request of `context` could get the first target case and the condition of `part`."""
        shape = next((shape for shape in part.shapes if shape.is_target_case), PLAIN)
        skip = check_applicability(context, part, shape, may_call=True)
        if part.is_conditional:
            skip = skip or create_condition(part, self._settings).check_applicability(context)
        if skip:
            self._record_skip(skip, part)
        else:
            self._applicable_names.add(part.name)

    def take_fault(self, analysis: RequestAnalysis) -> Fault | None:
        """Return the fault that a condition injects into this request, if any."""
        if not self.conditions:
            return None
        accepted, conditions = self._accept_request(analysis), list(self.conditions.values())
        # Several different failures of one request could exhaust the client's retries.
        if self._has_just_failed:
            conditions = [condition for condition in conditions if condition.is_triggered]
        fault = next(filter(None, (condition.take_fault(accepted) for condition in conditions)), None)
        self._has_just_failed = bool(fault and not fault.cut_off)
        return fault

    def adjust_token_count(self, history: History, window: int, token_count: int) -> int:
        """Return the input tokens to report for `history`, which really has `token_count`."""
        for condition in self.conditions.values():
            token_count = condition.adjust_token_count(history, window, token_count)
        return token_count

    def generate_reply(self, analysis: RequestAnalysis, tag: str, *, follows_compaction: bool) -> UnsignedReply:
        """Return the scenario's next reply, or a plain one if the request does not permit it.

        `follows_compaction` is True if the caller will prepend a `compaction` block.
        """
        request, history, _ = analysis.get_accepted()
        builder = ContentBuilder(request, history, self._settings.tools, tag, self._settings.mcp_tools)
        self._tool_advice = self._tool_advice or builder.tool_advice
        may_call = self._may_call_tool(analysis, builder.context, follows_compaction)
        shape = self._select_shape(analysis)
        if shape is not PLAIN and (skip := builder.check_shape(self.scenario, shape, may_call)):
            self._record_skip(skip)
            shape = PLAIN
        kinds = shape.kinds
        if "refusal" in kinds and not self._has_sent_refusal:
            self._has_sent_refusal = True  # Only once, since a client that drops the turn repeats its request.
            return UnsignedReply(builder.build_content(PLAIN, False) if request.body.stream else [], tag, "refusal")
        content = builder.build_forced_call() if request.forces_tool else builder.build_content(shape, may_call)
        for name in builder.unsatisfiable_tools:
            summary = f"no valid arguments were found for {name}; script its call"
            analysis.add_note(causes.TOOL_NOT_CALLED, summary, "tools")
        call_count = sum(block["type"] == "tool_use" for block in content)
        self._call_budget.record_calls(history.prefix_digest, call_count)
        is_target_case = shape.is_target_case
        if call_count < kinds.count("call") + kinds.count("program"):
            self._record_skip(_NO_VALID_ARGUMENTS)
            is_target_case = False
        reply = UnsignedReply(content, tag, is_target_case=is_target_case)
        # With resumption, the caller pauses the reply at `max_tokens`.
        max_tokens = None if request.enables_resumption else request.body.max_tokens
        reply = apply_output_limits(reply, max_tokens, request.body.stop_sequences or [])
        if "interrupt" in kinds:
            self._record_skip(NOT_RESUMED)  # The report ignores this once the turn has been resumed.
        if is_target_case and not reply.is_target_case:
            message = f"The reply was truncated by `{reply.stop_reason}`."
            self._record_skip(Skip(message, SkipPriority.USER_ACTION_REQUIRED))
        for condition in self.conditions.values():
            condition.edit_reply(self._locate_request(analysis, builder.context), reply)
        return reply

    def _may_call_tool(self, analysis: RequestAnalysis, context: ReplyContext, follows_compaction: bool) -> bool:
        """Return True if the reply is within the scenario's `rounds` and `max_tool_calls`, or is a forced call."""
        request, history, _ = analysis.get_accepted()
        # A compaction hides the length of the tool loop, so with a low trigger the loop would never end.
        could_loop = self._settings.trigger_tokens is not None and (
            resumes_compaction(request) or (follows_compaction and context.round_count > 0)
        )
        limits = [
            condition.get_round_limit(self._locate_request(analysis, context)) for condition in self.conditions.values()
        ]
        round_limit = next((limit for limit in limits if limit is not None), self.scenario.rounds)
        is_call_due = request.forces_tool or (context.round_count < round_limit and not could_loop)
        if self._call_budget.check_limit(history.prefix_digest) or not is_call_due:
            return is_call_due
        reason = f"the mock has made its {self._settings.max_tool_calls} tool calls for this run (max_tool_calls)"
        if request.forces_tool:
            raise errors.NO_SAFE_REPLY("tool_choice", reason=f"`tool_choice` forces a call, and {reason}.")
        if context.tools.callable_tools:
            analysis.add_note(causes.TOOL_NOT_CALLED, f"{reason}, and now answers with text")
        return False

    def _select_shape(self, analysis: RequestAnalysis) -> Shape:
        """Cycle through the scenario's templates by the number of the mock's replies in the history."""
        request, history, _ = analysis.get_accepted()
        last_match, shapes = analysis.exchange.last_match, self.scenario.shapes
        reply_count = max(last_match.count if last_match else 0, history.state.signed_reply_count)
        if request.enables_resumption and len(shapes) > 1:
            # The responses of a resumed turn are one reply.
            roles = groupby(message.role for message in request.messages)
            reply_count = min(reply_count, sum(role == "assistant" for role, _ in roles))
        return shapes[reply_count % len(shapes)]

    def _record_skip(self, skip: Skip, part: Scenario | None = None) -> None:
        """Store `skip` for `part` or else the scenario, if its priority exceeds that of the stored one."""
        name = (part or self.scenario).name
        if name not in self._skips or skip.priority > self._skips[name].priority:
            self._skips[name] = skip

    def _excuse_rewrite(self, exchange: Exchange) -> None:
        """Turn the signs of a recurring rewrite in `exchange` into notes."""
        for observation in [item for item in exchange.observations if item.evidence[0].cause.name in _REWRITE_CAUSES]:
            exchange.observations.remove(observation)
            exchange.notes.append(observation.evidence[0]._replace(cause=causes.EDIT_REMEDIED))
            self.has_excused_finding = True
        if exchange.suspicion and exchange.suspicion.category == "rewrite":
            exchange.suspicion = None
            self.excused_conversations.add(exchange.conversation)
