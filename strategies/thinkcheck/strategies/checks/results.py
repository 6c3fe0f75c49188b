"""The result of one example, and of a check: passed, failed with a minimal case, or inconclusive."""

import traceback
from collections.abc import Collection, Generator, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from textwrap import indent
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from thinkcheck.common.text import escape_text, format_count
from thinkcheck.findings import Finding, Report, causes
from thinkcheck.findings.coverage import NotExercised, format_gaps
from thinkcheck.findings.records import Evidence
from thinkcheck.strategies.checks.regression import CheckCall
from thinkcheck.strategies.conversation import get_signature, is_thinking
from thinkcheck.strategies.source import format_literal
from thinkcheck.wire.codec import JSON, encode_json
from thinkcheck.wire.errors import get_basis


class ExampleResult(NamedTuple):
    findings: Sequence[Finding] = ()
    notes: Sequence[Finding] = ()
    blocks_checked: int = 0
    # The exception that the code under test raised.
    error: Exception | None = None
    # Why no block was checked.
    skip_reason: str | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self.findings or self.error)


@dataclass
class Passed:
    """The coverage of a check that passed."""

    examples: int = 0
    blocks_checked: int = 0
    #: The first note of each cause.
    notes: list[Finding] = field(default_factory=list)
    #: What no example exercised, each with a `name` and a `hint`.
    not_exercised: list[NotExercised] = field(default_factory=list)

    def add_example(self, blocks_checked: int, notes: Iterable[Finding]) -> None:
        self.examples += 1
        self.blocks_checked += blocks_checked
        for note in notes:
            # The check itself injected the error.
            if note.cause not in (causes.INJECTED_ERROR.name, *(previous.cause for previous in self.notes)):
                self.notes.append(note)

    def publish_coverage(self, not_exercised: list[NotExercised]) -> Self:
        """Store `not_exercised`, and pass this result to the test runner."""
        self.not_exercised = not_exercised
        PASSED_CHECKS.get([]).append(self)
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        """A check runs before it returns, so `await` is optional."""
        yield from ()
        return self

    def __str__(self) -> str:
        examples, blocks = format_count(self.examples, "example"), format_count(self.blocks_checked, "thinking block")
        heading = f"thinkcheck: intact ({examples}, {blocks} checked)"
        return "\n\n".join(filter(None, [heading, *map(str, self.notes), format_gaps(self.not_exercised)]))


#: If a test runner sets this to a list, each check of an agent that passes appends its result.
PASSED_CHECKS: ContextVar[list[Passed]] = ContextVar("passed_checks")


class Inconclusive(AssertionError):
    """There is no finding, but too little was checked for a pass."""


class CheckFailed(AssertionError):
    """`case` is the smallest failing case. If there are no `findings`, the code under test raised `error`."""

    def __init__(
        self, call: CheckCall, case: object, result: ExampleResult, features: Sequence[str] = (), is_flaky: bool = False
    ) -> None:
        self.case, self.findings, self.error = case, list(result.findings), result.error
        #: The features that a client must opt in to, and without which `case` passes.
        self.optional_features = list(features)
        #: The source of a test that fails in the same way.
        self.regression_test = call.format_test(case)
        paragraphs = list(map(str, result.findings))
        if result.error:
            exception = escape_text("".join(traceback.format_exception_only(result.error)).strip())
            paragraphs.append(f"The code under test {'then raised' if paragraphs else 'raised'} {exception[:1000]}")
        if is_flaky:
            paragraphs.append("This case did not fail every time, so the code under test is stateful or random.")
        if features:
            paragraphs.append(self.format_exclusion_hint(f"without={format_literal(self.optional_features)}"))
        paragraphs.append(f"The smallest failing case, as a regression test:\n\n{indent(self.regression_test, '    ')}")
        super().__init__("\n\n".join([f"{call.check_name} failed", *paragraphs]))

    def format_exclusion_hint(self, option: str) -> str:
        return (
            f"This case passes without {' and '.join(self.optional_features)}, which a client must opt in to. "
            f"If your code does not support that, exclude it with `{option}`."
        )


def create_findings(kind: str, evidence: Iterable[Evidence], consequence: str) -> list[Finding]:
    """Return a finding for each item of `evidence`, for defects that the ledger cannot see from the server's side."""
    return [
        Finding(
            kind=kind,
            cause=item.cause.name,
            request=0,
            path=item.escaped_path,
            message="\n".join([*item.format_lines(), consequence]),
            fix=item.cause.fix,
            basis=get_basis(item.cause.rule),
            rule=item.cause.rule,
        )
        for item in evidence
    ]


def drop_allowed(findings: Iterable[Finding], allow: Collection[str]) -> list[Finding]:
    return [finding for finding in findings if finding.kind not in allow and finding.cause not in allow]


def check_thinking_preserved(
    report: Report, allow: Collection[str], issued_messages: Sequence[JSON] = (), received_json: bytes = b""
) -> ExampleResult:
    """Return the findings of `report`, or else one for a thinking block of `issued_messages` not in `received_json`.

    The ledger permits an agent to truncate its history, or to edit it and remove the later thinking. Code that only
    stores or forwards a conversation may do neither.
    """
    thinking = [
        (f"messages.{index}", block)
        for index, message in enumerate(issued_messages)
        if message["role"] == "assistant"
        for block in filter(is_thinking, message["content"])
    ]
    findings = [replace(finding, request=0, conversation=None) for finding in report.findings]
    lost_blocks = [(path, block) for path, block in thinking if get_signature(block).encode() not in received_json]
    if lost_blocks and not findings and not report.allowed:
        path, block = lost_blocks[0]
        evidence = Evidence(causes.THINKING_DROPPED, path, f"the thinking of {path} was not resent")
        if (text := block.get("thinking", "").strip()) and encode_json(text)[1:-1] in received_json:
            evidence = Evidence(causes.THINKING_DEMOTED, path, f"the thinking of {path} was resent as text")
        findings = drop_allowed(create_findings("lost", [evidence], "The model loses that reasoning."), allow)
    return ExampleResult(findings, [replace(note, request=0) for note in report.notes], len(thinking))
