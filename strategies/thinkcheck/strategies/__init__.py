"""Hypothesis strategies for conversations, and one-call checks built on them."""

from thinkcheck.replies.scenarios import Scenario, Shape, Step
from thinkcheck.strategies.checks.agent import check_agent
from thinkcheck.strategies.checks.lifecycle import check_lifecycle
from thinkcheck.strategies.checks.proxy.case import ProxyCase
from thinkcheck.strategies.checks.proxy.check import check_proxy
from thinkcheck.strategies.checks.results import CheckFailed, Inconclusive, Passed
from thinkcheck.strategies.checks.round_trip import check_serializer, check_stream_parser
from thinkcheck.strategies.conversation import CheckResult, Conversation
from thinkcheck.strategies.features import FEATURES
from thinkcheck.strategies.generators.conversations import conversations, replies
from thinkcheck.strategies.generators.lifecycles import ActionStep, ConditionStep, InterruptStep, Lifecycle, PromptStep
from thinkcheck.strategies.generators.streams import Stream, streams
from thinkcheck.strategies.mutation.oracle import Expected
from thinkcheck.strategies.mutation.strategy import FAULTS, HARMLESS, Mutation, mutations

__all__ = [
    "FAULTS",
    "FEATURES",
    "HARMLESS",
    "ActionStep",
    "CheckFailed",
    "CheckResult",
    "ConditionStep",
    "Conversation",
    "Expected",
    "Inconclusive",
    "InterruptStep",
    "Lifecycle",
    "Mutation",
    "Passed",
    "PromptStep",
    "ProxyCase",
    "Scenario",
    "Shape",
    "Step",
    "Stream",
    "check_agent",
    "check_lifecycle",
    "check_proxy",
    "check_serializer",
    "check_stream_parser",
    "conversations",
    "mutations",
    "replies",
    "streams",
]
