"""Get a result for each scenario in few starts of the command.

A first start shows which scenarios can apply. Each later start combines several. A scenario runs alone only if its
combination did not decide it, so every finding comes from a run that its `Rerun:` line repeats.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from thinkcheck.cli.output.results import Result
from thinkcheck.findings import Report
from thinkcheck.findings.causes import INJECTED_ERROR
from thinkcheck.findings.coverage import RECOVERY_HINT, NotExercised
from thinkcheck.findings.report import map_findings
from thinkcheck.findings.verdict import SkipReason
from thinkcheck.pipeline.reports import blocks_pass
from thinkcheck.replies.conditions.failures import SingleFault
from thinkcheck.replies.responder import GeneratingResponder
from thinkcheck.replies.scenario_responder import ScenarioResponder
from thinkcheck.replies.scenarios import DEFAULT_PROMPT_COUNT, SCENARIOS, Combination, Scenario, combine_scenarios
from thinkcheck.reporting.baseline import list_changes

# These have the replies of `plain`.
_FIRST_NAMES = ("plain", "split-sse-line", "signature-only", "clock")
# A client may give up at one of these failures, so each follows the replies that another scenario needs.
_FAILURE_NAMES = (
    "rate-limit",
    "server-error",
    "overloaded",
    "stream-error",
    "disconnect",
    "model-outage",
    "context-overflow",
)
# These need all the prompts of their start, so no failure follows them.
_FULL_LENGTH_GROUPS = (("context-pressure", "control-characters"), ("long-conversation",), ("refusal",), ("stall",))
_RISK_RANKS = {"tool-error": 1, "long-tool-loop": 2}
_CONTENT_KINDS = {"think", "redacted", "say", "server"}


class Scheduler:
    """Runs `scenarios`, whose keys are the names to show, through `run_scenarios`."""

    def __init__(
        self,
        run_scenarios: Callable[[Sequence[Scenario]], Iterator[Result]],
        scenarios: Mapping[str, Scenario],
        show_progress: Callable[[str], None],
    ) -> None:
        self._run_scenarios, self._scenarios, self._show_progress = run_scenarios, scenarios, show_progress
        self._results: dict[str, Result] = {}
        # The failures from which the client recovered, but too late in its conversation to show what it stored.
        self._recovered_names: list[str] = []
        # The combinations that had a finding.
        self._broken_results: list[Result] = []
        # The number of prompts in the first start.
        self._prompt_count = 0

    def iter_results(self) -> Iterator[Result]:
        """Yield the results in the order of `scenarios`, or only the first if the command never reaches the mock."""
        names, shared_workspaces = list(self._scenarios), set()
        for _ in self._iter_steps():
            while names and names[0] in self._results:
                result = self._results[names.pop(0)]
                yield result._replace(is_shared=result.workspace in shared_workspaces)
                shared_workspaces |= {result.workspace} - {None}
            self._show_progress(f"[{len(self._results)}/{len(self._scenarios)}]")
        # A defect may need several reply shapes at once.
        reported = {change for result in self._results.values() for change in _get_changes(result)}
        for result in self._broken_results:
            if not (changes := _get_changes(result)) <= reported:
                reported |= changes
                yield result

    def _list_pending(self, names: Sequence[str] | None = None) -> list[Scenario]:
        """Return the built-in scenarios without a result, in the order of `names` if it is given."""
        pending = [
            name
            for name in (self._scenarios if names is None else names)
            if name in self._scenarios and name not in self._results
        ]
        return [self._scenarios[name] for name in pending if self._scenarios[name] is SCENARIOS.get(name)]

    def _iter_steps(self) -> Iterator[None]:
        """Run the command until each scenario has a result, and yield after each start."""
        yield
        first_name = next(iter(self._scenarios))
        if first_name == "plain" and "clock" in self._scenarios:
            probe = self._run_probe(_FIRST_NAMES)
            if not probe.report.requests:
                self._results["plain"] = probe._replace(name="plain", report=_rename_report(probe, "plain"))
            elif "plain" not in self._results:
                probe = self._run_probe([name for name in _FIRST_NAMES if name != "clock"])
            yield
            # A defect that `plain` shows would be in every combination.
            if probe.report.requests and "plain" in self._results and (responder := _get_responder(probe)):
                self._prompt_count = responder.prompt_count
                yield from self._iter_group_steps(self._plan_groups())
                yield from self._iter_group_steps([self._list_pending(self._recovered_names)])
        yield from self._iter_single_steps([first_name])
        if self._results[first_name].report.requests:
            yield from self._iter_single_steps(list(self._scenarios))

    def _run_probe(self, names: Sequence[str]) -> Result:
        """Run the scenarios `names` in one start, and record those that its requests rule out."""
        combination = combine_scenarios(self._list_pending(names), self._list_pending())
        (probe,) = self._run_scenarios([combination])
        responder = _get_responder(probe)
        if responder and probe.report.blocks_checked and not probe.failure:
            for scenario in filter(responder.is_ruled_out, self._list_pending()):
                self._record_part(probe, scenario, responder.get_part_status(scenario).skip_reason)
        self._record_combination(combination, probe)
        return probe

    def _iter_single_steps(self, names: Sequence[str]) -> Iterator[None]:
        names = [name for name in names if name not in self._results]
        for name, result in zip(names, self._run_scenarios([self._scenarios[name] for name in names]), strict=True):
            self._results[name] = result._replace(name=name)
            yield

    def _plan_groups(self) -> list[list[Scenario]]:
        """Divide the pending scenarios into starts."""
        full_length_groups = [self._list_pending(names) for names in _FULL_LENGTH_GROUPS]
        prompt_number = min(self._prompt_count, 2)
        failures = [
            replace(failure, fault_prompt=failure.fault_prompt or prompt_number)
            for failure in self._list_pending(_FAILURE_NAMES)
        ]
        excluded_names = {*_FIRST_NAMES, *_FAILURE_NAMES, *(name for names in _FULL_LENGTH_GROUPS for name in names)}
        groups: dict[str, list[Scenario]] = {}
        for scenario in self._list_pending():
            if scenario.name not in excluded_names:
                groups.setdefault(_get_group_key(scenario), []).append(scenario)
        # A client may fail in these two before it reaches the failure that follows, most likely at its step limit.
        reply_groups = sorted(groups.values(), key=lambda group: _RISK_RANKS.get(group[0].name, 0))
        for group, failure in zip(reply_groups, failures, strict=False):
            group.append(failure)
        if self._prompt_count < DEFAULT_PROMPT_COUNT:
            # The runner uses a copy of `long-conversation` as it is, with one loop that is long enough by itself.
            full_length_groups = [list(map(replace, group)) for group in full_length_groups]
        return reply_groups + full_length_groups

    def _iter_group_steps(self, groups: Sequence[Sequence[Scenario]]) -> Iterator[None]:
        scenarios = [combine_scenarios(group) if group[1:] else group[0] for group in groups if group]
        for scenario, result in zip(scenarios, self._run_scenarios(scenarios), strict=True):
            if isinstance(scenario, Combination):
                self._record_combination(scenario, result)
            else:
                self._results[scenario.name] = result
            yield

    def _record_combination(self, combination: Combination, result: Result) -> None:
        """Record a result for each part of `combination` that `result` decides."""
        responder = _get_responder(result)
        if result.report.findings:
            self._broken_results.append(result)
        if not (responder and result.workspace) or blocks_pass(result.report) or result.report.allowed:
            return
        # Without the condition that excused them, these would have prevented a pass.
        if (
            responder.has_excused_finding
            or responder.excused_conversations - result.workspace.ledger.conversations_with_kept_turn
        ):
            return
        triggered = [condition for condition in responder.conditions.values() if condition.is_triggered]
        # A client that failed gave up at the condition that it did not get past, or else at the only one.
        failed_conditions = [condition for condition in triggered if not condition.is_exercised]
        if not failed_conditions and all(part.is_conditional for part in combination.parts):
            failed_conditions = triggered
        if result.failure and (len(failed_conditions) != 1 or failed_conditions[0].scenario.name == "clock"):
            return
        for part in [part for part in combination.parts if part.name not in self._results]:
            condition, reason = responder.conditions.get(part.name), responder.get_part_status(part).skip_reason
            if condition is None:
                if result.report.verdict == "intact":
                    self._record_part(result, part, None)
            elif result.failure and condition is failed_conditions[0]:
                self._record_part(
                    result, part, _add_failure(None if condition.is_exercised else reason, result.failure)
                )
            elif not condition.is_exercised:
                # A start of its own would get no further, unless this one ended early or postponed the condition.
                is_postponed = part.name in _FAILURE_NAMES and (part.fault_prompt or 0) <= self._prompt_count
                if condition.is_triggered or not (result.failure or is_postponed):
                    self._record_part(result, part, reason)
            elif isinstance(condition, SingleFault) and part.fault_prompt and not condition.is_conclusive:
                self._recovered_names.append(part.name)
            elif result.report.blocks_checked:
                self._record_part(result, part, None)

    def _record_part(self, result: Result, part: Scenario, reason: SkipReason | None) -> None:
        """Record `result` for `part`: as intact, or with a `reason` as skipped or inconclusive."""
        report, responder = _rename_report(result, part.name), _get_responder(result)
        condition = responder.conditions.get(part.name) if responder else None
        fault = condition.description if isinstance(condition, SingleFault) else None
        report = replace(
            report,
            verdict="intact",
            skipped=False,
            reason=None,
            reason_code=None,
            extent=(responder and responder.get_part_status(part).extent) or None,
            recoveries=[recovery for recovery in report.recoveries if recovery.fault == fault],
            notes=[note for note in report.notes if fault or note.cause != INJECTED_ERROR.name],
        )
        if reason:
            gaps = [NotExercised(part.name, reason.hint, "scenario")] if reason.is_inapplicable else []
            report = replace(
                report,
                verdict="inconclusive",
                skipped=reason.is_inapplicable,
                reason=reason.reason,
                reason_code=reason.code,
                not_exercised=report.not_exercised + gaps,
            )
        self._results[part.name] = result._replace(name=part.name, report=report, failure=None)


def _get_changes(result: Result) -> set[tuple[str, str]]:
    """Return the cause and location of each finding. Its kind depends on what else the scenario contains."""
    return {(change.cause, change.location) for change in list_changes(result.report.findings)}


def _get_responder(result: Result) -> ScenarioResponder | None:
    """Return the responder of the run, or None if the command used several workspaces or reset its own."""
    responder = result.workspace.responder if result.workspace and len(result.workspace_reports) == 1 else None
    return responder.scenario_responder if isinstance(responder, GeneratingResponder) else None


def _get_group_key(scenario: Scenario) -> str:
    """Return a key that is equal for the scenarios whose steps can share a reply."""
    kinds = {kind for shape in scenario.shapes for kind in shape.kinds}
    if scenario.is_conditional or not kinds <= {*_CONTENT_KINDS, "call"}:
        return scenario.name
    # A reply with calls cannot end a turn, and other content must also be tested there.
    return "calls" if "call" in kinds else "content"


def _rename_report(result: Result, name: str) -> Report:
    report = map_findings(result.report, lambda finding: replace(finding, scenario=name))
    return replace(report, scenario=name, not_exercised=[gap for gap in report.not_exercised if gap.kind != "scenario"])


def _add_failure(reason: SkipReason | None, failure: str) -> SkipReason:
    return (
        reason._replace(reason=f"{reason.reason} {failure}")
        if reason
        else SkipReason(failure, True, hint=RECOVERY_HINT)
    )
