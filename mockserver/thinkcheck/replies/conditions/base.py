"""The interface of a condition, and what a condition knows about a request."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

from thinkcheck.binding.history import History
from thinkcheck.pipeline.analysis import RequestAnalysis
from thinkcheck.replies.applicability import ReplyContext, Skip
from thinkcheck.replies.faults import Fault
from thinkcheck.replies.message import UnsignedReply
from thinkcheck.replies.options import Settings
from thinkcheck.replies.scenarios import Scenario
from thinkcheck.wire.message import Message

MORE_PROMPTS_HINT = "Send as many prompts as `prompt_count` or THINKCHECK_PROMPT_COUNT says."
NOT_CONTINUED = Skip("The client sent no request after the condition arose.", hint=MORE_PROMPTS_HINT)


class AcceptedRequest:
    """A request that passed the check, with its position in its conversation."""

    def __init__(self, analysis: RequestAnalysis, context: ReplyContext, observed_prompt_count: int) -> None:
        self.exchange, self.context = analysis.exchange, context
        self._observed_prompt_count = observed_prompt_count
        self.request, self.history, _ = analysis.get_accepted()

    @cached_property
    def prompt_number(self) -> int:
        """The number of prompts in the conversation. Adjacent user messages are one prompt."""
        messages = [message for message in self.request.messages if message.role != "system"]
        count = 1 + sum(_is_prompt(message) and not _is_prompt(previous) for previous, message in pairwise(messages))
        return max(count, self._observed_prompt_count)


def list_message_digests(history: History) -> list[bytes]:
    """Return a digest of each message of `history`, without its thinking."""
    return [message.content_digests for _, message in history.state.iter_ancestors()][::-1]


def starts_with(history: History, message_digests: Sequence[bytes]) -> bool:
    """Return True if `history` starts with the messages of `message_digests`, and the API has compacted none."""
    return not history.state.start and list_message_digests(history)[: len(message_digests)] == message_digests


def _is_prompt(message: Message) -> bool:
    return message.role == "user" and not message.results


class Condition:
    """The state of one condition in one workspace. Each hook does nothing unless a subclass overrides it."""

    # Whether an application may respond to the condition by rewriting its history and removing the later thinking.
    permits_rewrite = True

    def __init__(self, scenario: Scenario, settings: Settings) -> None:
        self.scenario, self.settings = scenario, settings
        # The mock has created the condition.
        self.is_triggered = False
        # A later request has shown what the condition did to the history.
        self.is_exercised = False

    def check_applicability(self, context: ReplyContext) -> Skip | None:
        """Return why the condition cannot apply to a client that sends this request, or None."""
        return None

    def observe_request(self, accepted: AcceptedRequest) -> None:
        """Called first, for every accepted request."""
        self.is_exercised |= self.is_triggered and accepted.exchange.last_match is not None

    def take_fault(self, accepted: AcceptedRequest) -> Fault | None:
        """Return the fault to inject into the response."""
        return None

    def get_round_limit(self, accepted: AcceptedRequest) -> int | None:
        """Return the number of replies in the current tool loop that call a tool, or None for the scenario's."""
        return None

    def edit_reply(self, accepted: AcceptedRequest, reply: UnsignedReply) -> None:
        """Modify the generated `reply`, which is not yet signed."""

    def adjust_token_count(self, history: History, window: int, token_count: int) -> int:
        """Return the input tokens to report for `history`, which really has `token_count`."""
        return token_count

    def describe_extent(self) -> str:
        """Return a phrase that says how far the exercised condition went, if that limits what it shows."""
        return ""

    def get_skip(self) -> Skip:
        """Return why the condition has not been exercised."""
        return NOT_CONTINUED
