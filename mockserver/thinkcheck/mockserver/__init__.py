"""A local mock of the Messages API that enforces the prefix check and reports what a client broke."""

from thinkcheck.findings import Coverage, Finding, Report
from thinkcheck.mockserver.server import MockServer, NotIntact
from thinkcheck.replies.scenarios import DEFAULT_SCENARIOS, FAULT_SCENARIOS, SCENARIOS
from thinkcheck.replies.script import Prompt

__all__ = [
    "DEFAULT_SCENARIOS",
    "FAULT_SCENARIOS",
    "SCENARIOS",
    "Coverage",
    "Finding",
    "MockServer",
    "NotIntact",
    "Prompt",
    "Report",
]
