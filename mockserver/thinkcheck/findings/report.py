"""The report's data types, and their text format."""

from collections.abc import Callable, Collection
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from thinkcheck.common.secrets import SecretFilter
from thinkcheck.common.text import format_count
from thinkcheck.findings.causes import CAUSES, Cause
from thinkcheck.findings.coverage import Gaps, NotExercised, format_gaps
from thinkcheck.wire.errors import Basis

Verdict = Literal["intact", "broken", "inconclusive"]
ReasonCode = Literal["no-requests", "unsupported-request", "suspected-loss", "not-exercised"]

_MAX_RECOVERIES_SHOWN = 10


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """One cause of a failure, or with the kind `note`, a remark that fails a check only if `fail_on` names it."""

    kind: str
    cause: str
    # The number of the first request that showed it, counted from 1. It is 0 for a call to another route.
    request: int
    path: str
    message: str
    fix: str
    # Where the cookbook shows the fix.
    recipe: str | None = None
    basis: Basis | None = None
    rule: str | None = None
    conversation: int | None = None
    # How many requests showed it.
    occurrences: int = 1
    streamed: bool = False
    # For a rejection, whether the client then retried the request successfully.
    recovered: bool = False
    scenario: str | None = None
    # Where each of its changes is, in terms that are the same in every run. A baseline stores these.
    locations: list[str] = []
    in_baseline: bool = False

    def __str__(self) -> str:
        heading = f"{self.kind}  {self.cause}"
        if self.request:
            heading += f"  in request {self.request}"
        if self.occurrences > 1:
            heading += f" and {self.occurrences - 1} more"
        labels = [f"scenario {self.scenario}" if self.scenario else "", "streamed" if self.streamed else ""]
        if any(labels):
            heading += f" ({', '.join(filter(None, labels))})"
        lines = self.message.split("\n")
        if self.fix:
            lines.append(f"Fix: {self.fix}")
        if self.basis:
            lines.append(f"Basis: {self.basis} (rule {self.rule})")
        if self.kind != "note" or self.recipe:
            lines.append(f"Details: {self.explain_command}")
        return "\n  ".join([heading, *lines])

    def format_allowed(self) -> str:
        """Return the text of a finding that does not fail. For one in the baseline, that is one line."""
        if self.in_baseline:
            return f"known: {self.kind}  {self.cause}  {'; '.join(self.locations) or self.path}"
        return f"allowed: {self}"

    @property
    def explain_command(self) -> str:
        """The command that prints the cause, with this finding's recipe and rule."""
        cause, recipe = CAUSES.get(self.cause, Cause(self.cause)), (self.recipe or "").rpartition("#")[2]
        names = [name for name in (recipe, self.rule) if name and name not in (cause.recipe, cause.rule)]
        return " ".join(["thinkcheck explain", self.cause, *names])


class Coverage(msgspec.Struct, frozen=True):
    """How much of one conversation was checked. `conversation` is the number of its first request."""

    conversation: int
    requests: int
    blocks_issued: int
    blocks_checked: int


class Recovery(msgspec.Struct, frozen=True):
    """A fault that the mock injected, and whether the history of the client's next request was valid."""

    request: int
    fault: str
    # It is `none` if the client sent no further request.
    history: Literal["intact", "broken", "none"]
    # The client's next request, or the first one that showed `cause`.
    next_request: int | None = None
    cause: str | None = None

    def __str__(self) -> str:
        outcome = {
            "intact": f"request {self.next_request} went on with a valid history",
            "broken": f"request {self.next_request} then showed {self.cause}",
            "none": "the client sent no further request",
        }
        return f"in request {self.request} the mock {self.fault}; {outcome[self.history]}"


class Undecided(msgspec.Struct, frozen=True):
    """Why a broken report would be inconclusive if its findings were in a baseline."""

    reason: str
    reason_code: ReasonCode


class Report(msgspec.Struct, frozen=True, kw_only=True):
    verdict: Verdict
    requests: int = 0
    # Distinct thinking blocks that the client sent back.
    blocks_checked: int = 0
    findings: list[Finding] = []
    notes: list[Finding] = []
    # Findings whose kind or cause the user allows.
    allowed: list[Finding] = []
    conversations: list[Coverage] = []
    scenario: str | None = None
    # The scenario cannot apply to this client. The verdict is then `inconclusive`, unless it is `broken`.
    skipped: bool = False
    # Why the verdict is `inconclusive`.
    reason: str | None = None
    # The category of `reason`, for programs.
    reason_code: ReasonCode | None = None
    undecided: Undecided | None = None
    # One for each of the latest injected faults.
    recoveries: list[Recovery] = []
    # What the verdict does not cover.
    not_exercised: list[NotExercised] = []
    # How far the scenario's condition went, which limits what `intact` covers.
    extent: str | None = None
    # The client tools that a reply called.
    tools_called: list[str] = []

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = msgspec.to_builtins(self)
        return data

    @property
    def status(self) -> str:
        return "skipped" if self.skipped else self.verdict

    @property
    def gaps(self) -> Gaps:
        has_traffic = any(conversation.blocks_issued for conversation in self.conversations)
        return Gaps(self.not_exercised, self.tools_called, self.scenario, has_traffic)

    @property
    def coverage(self) -> str:
        requests, blocks = format_count(self.requests, "request"), format_count(self.blocks_checked, "thinking block")
        return f"{requests}, {blocks} checked" + (f"; {self.extent}" if self.extent else "")

    def __str__(self) -> str:
        scenario = f" in scenario {self.scenario}" if self.scenario else ""
        heading = f"thinkcheck: {self.status}{scenario} ({self.coverage})"
        if self.reason:
            heading += f"\n  {self.reason}"
        allowed = [finding.format_allowed() for finding in self.allowed]
        sections = [heading, *map(str, self.findings), *allowed, *map(str, self.notes)]
        sections += [_format_recoveries(self.recoveries)] if self.recoveries else []
        # Coverage matters once the findings are fixed.
        return "\n\n".join(filter(None, [*sections, "" if self.findings else format_gaps(self.not_exercised)]))


def _format_recoveries(recoveries: list[Recovery]) -> str:
    """Return the report's section on `recoveries`, worst first."""
    ordered = sorted(recoveries, key=lambda recovery: ("broken", "none", "intact").index(recovery.history))
    lines = list(map(str, ordered[:_MAX_RECOVERIES_SHOWN]))
    if hidden_count := len(ordered) - len(lines):
        lines.append(f"and {hidden_count} more")
    return "\n  ".join([f"Recovery from {format_count(len(ordered), 'injected fault')}", *lines])


def map_findings(report: Report, transform: Callable[[Finding], Finding]) -> Report:
    """Return `report` with `transform` applied to each finding, allowed finding and note."""
    fields = {name: list(map(transform, getattr(report, name))) for name in ("findings", "notes", "allowed")}
    return replace(report, **fields)


def promote_notes(report: Report, names: Collection[str]) -> Report:
    """Return `report` with the notes whose cause is in `names` among its findings."""
    if not (promoted := [note for note in report.notes if note.cause in names]):
        return report
    findings, notes = report.findings + promoted, [note for note in report.notes if note.cause not in names]
    if report.reason and report.reason_code and not report.skipped:
        report = replace(report, undecided=Undecided(report.reason, report.reason_code))
    return replace(
        report, verdict="broken", findings=findings, notes=notes, skipped=False, reason=None, reason_code=None
    )


def redact_report(report: Report, secret_filter: SecretFilter) -> Report:
    """Return `report` without the secrets that `secret_filter` knows."""
    redact = secret_filter.redact_text
    gaps = [replace(gap, name=redact(gap.name)) for gap in report.not_exercised]
    tools_called = list(map(redact, report.tools_called))
    report = replace(
        report, reason=report.reason and redact(report.reason), not_exercised=gaps, tools_called=tools_called
    )
    if report.undecided:
        report = replace(report, undecided=replace(report.undecided, reason=redact(report.undecided.reason)))

    def redact_finding(finding: Finding) -> Finding:
        locations = list(map(redact, finding.locations))
        return replace(finding, message=redact(finding.message), path=redact(finding.path), locations=locations)

    return map_findings(report, redact_finding)
