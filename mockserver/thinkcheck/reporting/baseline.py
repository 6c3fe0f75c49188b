"""The baseline: a file of known findings that do not fail.

An entry has a kind, a cause and a location, and lists the scopes in which it is known. A scope is one check that can
run alone: a scenario of `run`, a test, or an audited file.
"""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal, NamedTuple, cast

import msgspec
from msgspec.structs import replace

from thinkcheck.common.config_validation import convert_config
from thinkcheck.common.documents import decode_text, load_json
from thinkcheck.common.text import escape_text, format_count
from thinkcheck.findings import Finding, Report
from thinkcheck.findings.causes import KINDS, Kind
from thinkcheck.findings.locations import normalize_path
from thinkcheck.reporting.files import check_writable
from thinkcheck.reporting.lists import truncate_list

FORMAT_VERSION = 1
# These commands generate their cases.
SEARCH_COMMANDS = ("fuzz", "proxy")

_FORMAT = "thinkcheck-baseline"
_MAX_LISTED_ENTRIES, _MAX_LISTED_SCOPES = 20, 3


class Change(NamedTuple):
    """What identifies a finding across runs and seeds."""

    kind: str
    cause: str
    location: str


class _Entry(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    kind: Kind | Literal["note"]
    cause: str
    location: str
    scopes: list[str]
    # Written by the user, and kept by an update.
    comment: str = ""


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    format: Literal["thinkcheck-baseline"]
    version: int
    findings: list[_Entry]


# How far a result shows that a known finding is gone from its scope. A result that is `unexercised` neither shows that
# nor prevents another result of the scope from showing it, as one that is `incomplete` does.
type Completeness = Literal["complete", "unexercised", "incomplete"]


class BaselineOutcome(NamedTuple):
    # One sentence with the counts.
    summary: str
    # The entries that did not occur in some scope, with their headings.
    details: list[str]

    def __str__(self) -> str:
        return "\n".join([self.summary, *self.details])


def list_changes(findings: Iterable[Finding]) -> list[Change]:
    return [
        Change(finding.kind, finding.cause, location)
        for finding in findings
        for location in finding.locations or [normalize_path(finding.path)]
    ]


def list_observed_changes(report: Report) -> list[Change]:
    """Return the changes that would fail `report` without a baseline."""
    return list_changes([*report.findings, *(finding for finding in report.allowed if finding.in_baseline)])


def has_known_rejection(report: Report) -> bool:
    """Return True if the client was left with a 400 that is in the baseline, which explains its failure."""
    return any(finding.in_baseline and _is_final_rejection(finding) for finding in report.allowed)


def _is_final_rejection(finding: Finding) -> bool:
    return finding.kind == "rejected" and not finding.recovered


def get_completeness(report: Report, *, has_failed: bool) -> Completeness:
    """Classify a filtered `report`. `has_failed` is True if the code under test did not run to its end."""
    if report.skipped:
        return "unexercised"
    if has_failed and not (has_known_rejection(report) or any(map(_is_final_rejection, report.findings))):
        return "incomplete"
    if report.verdict == "inconclusive":
        return "unexercised" if report.reason_code == "not-exercised" else "incomplete"
    return "incomplete" if report.undecided else "complete"


class Baseline:
    def __init__(self, path: Path, *, is_update: bool) -> None:
        """Read `path`, or raise ValueError. With `is_update`, it need not exist, and every finding is known."""
        self.path, self.is_update, self.directory = path, is_update, path.parent.resolve()
        if is_update:
            check_writable(path.resolve())
        self._load_file()
        self._observed: set[tuple[Change, str]] = set()
        self._completeness: defaultdict[str, set[Completeness]] = defaultdict(set)

    def _load_file(self) -> None:
        is_new = not self.path.exists() or (self.path.is_file() and not self.path.stat().st_size)
        self._exists = not (self.is_update and is_new)
        entries = _read_entries(self.path) if self._exists else []
        self._known = {(_get_change(entry), scope) for entry in entries for scope in entry.scopes}
        # A merge can leave several entries for one change.
        self._comments: defaultdict[Change, list[str]] = defaultdict(list)
        for change, comment in dict.fromkeys((_get_change(entry), entry.comment) for entry in entries):
            self._comments[change] += [comment] if comment else []

    def format_path(self, path: Path) -> str:
        """Return `path` for a scope, which must depend neither on the working directory nor on the checkout's."""
        return Path(os.path.relpath(path.resolve(), self.directory)).as_posix()

    @staticmethod
    def format_scope(command_name: str, subject: str) -> str:
        """Return the scope of a scenario, test or file. Credentials and control characters are not stored."""
        return escape_text(f"{command_name} {subject}".rstrip())

    def filter_report(self, scope: str, report: Report) -> Report:
        """Return `report` with the known findings moved to `allowed`, and with the verdict that remains."""
        if not report.findings:
            return report
        findings, allowed = [], list(report.allowed)
        for finding in report.findings:
            locations = [change.location for change in list_changes([finding]) if not self._is_known(change, scope)]
            if locations:
                findings.append(
                    replace(finding, message=f"{finding.message}\nNot in the baseline: {'; '.join(locations)}")
                )
            else:
                allowed.append(replace(finding, in_baseline=True))
        report = replace(report, findings=findings, allowed=allowed)
        if findings:
            return report
        if undecided := report.undecided:
            reason, reason_code = undecided.reason, undecided.reason_code
            return replace(report, verdict="inconclusive", reason=reason, reason_code=reason_code, undecided=None)
        return replace(report, verdict="intact")

    def _is_known(self, change: Change, scope: str) -> bool:
        return self.is_update or bool(self._find_entries(change, scope))

    def _find_entries(self, change: Change, scope: str) -> set[tuple[Change, str]]:
        """Return the known pairs that cover `change`. In a search, one defect has the kind that each case gives it."""
        kinds = KINDS if scope.partition(" ")[0] in SEARCH_COMMANDS else ()
        return {(change._replace(kind=kind), scope) for kind in (change.kind, *kinds)} & self._known

    def record_scope(self, scope: str, changes: Iterable[Change], completeness: Completeness) -> None:
        for change in changes:
            self._observed |= self._find_entries(change, scope) or {(change, scope)}
        self._completeness[scope].add(completeness)

    @property
    def scopes(self) -> set[str]:
        return {scope for _, scope in self._known}

    @property
    def has_incomplete_scope(self) -> bool:
        return any("incomplete" in values for values in self._completeness.values())

    def finish_run(self, is_deleted: Callable[[str], bool], limit_option: str = "") -> BaselineOutcome:
        """Compare the recorded scopes with the file, and update it if requested. Raise ValueError if that fails.

        The entries of a scope that did not run are kept, unless `is_deleted(scope)`. `limit_option` is an option that
        restricted a search, so that its result removes no entry.
        """
        if self.is_update:
            # The user, or a command with other scopes, may have changed the file during this run.
            self._load_file()
        new, name = self._observed - self._known, escape_text(str(self.path))
        absent = {
            (change, scope)
            for change, scope in self._known - self._observed
            if (values := self._completeness[scope] - {"unexercised"}) == {"complete"}
            or (not values and is_deleted(scope))
        }
        rejected_scopes = {scope for change, scope in new if change.kind == "rejected"}
        kept = {(change, scope) for change, scope in absent if limit_option or scope in rejected_scopes}
        reason = f"{limit_option} limited the search" if limit_option else "a new 400 may have ended the run early"
        stale, details = absent - kept, _format_entries(f"These did not occur, but are kept because {reason}:", kept)
        if self.is_update:
            if new or stale or not self._exists:
                self._write_entries((self._known | new) - stale)
            counts = f"{_count_changes(new)} added, {_count_changes(stale)} removed"
            return BaselineOutcome(f"Updated the baseline {name}: {counts}.", details)
        known_findings = format_count(_count_changes(self._observed & self._known), "known finding")
        details[:0] = _format_entries("These no longer occur; update the baseline to remove them:", stale)
        return BaselineOutcome(f"Baseline {name}: {known_findings}, {_count_changes(new)} new.", details)

    def _write_entries(self, pairs: set[tuple[Change, str]]) -> None:
        """Replace the file atomically. Its order is fixed, so that a diff shows only what changed."""
        entries = [
            _Entry(cast(Kind, change.kind), change.cause, change.location, scopes, "\n".join(self._comments[change]))
            for change, scopes in _group_scopes(pairs)
        ]
        data = msgspec.json.format(msgspec.json.encode(_Document("thinkcheck-baseline", FORMAT_VERSION, entries)))
        target = self.path.resolve()
        temporary_path = target.with_name(f".{os.urandom(6).hex()}.tmp")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                temporary_path.write_bytes(data + b"\n")
                if target.exists():
                    shutil.copymode(target, temporary_path)
                temporary_path.replace(target)
            finally:
                temporary_path.unlink(missing_ok=True)
        except OSError as error:
            raise ValueError(escape_text(f"Cannot write {self.path}: {error.strerror}.")) from None


def _get_change(entry: _Entry) -> Change:
    return Change(entry.kind, entry.cause, entry.location)


def _read_entries(path: Path) -> list[_Entry]:
    try:
        document = load_json(decode_text(path.read_bytes()))
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            raise ValueError(f'it has no "format": "{_FORMAT}"')
        if isinstance(version := document.get("version"), int) and version != FORMAT_VERSION:
            raise ValueError(f"it has format version {version}, and this thinkcheck reads version {FORMAT_VERSION}")
        return convert_config(document, _Document).findings
    except FileNotFoundError:
        problem = f"There is no baseline at {path}. Create it with --update-baseline, or --thinkcheck-update-baseline."
    except OSError as error:
        problem = f"Cannot read the baseline {path}: {error.strerror}."
    except ValueError as error:
        problem = f"{path} is not a valid baseline: {error}"
    raise ValueError(escape_text(problem))


def _count_changes(pairs: set[tuple[Change, str]]) -> int:
    return len({change for change, _ in pairs})


def _group_scopes(pairs: set[tuple[Change, str]]) -> list[tuple[Change, list[str]]]:
    scopes: defaultdict[Change, list[str]] = defaultdict(list)
    for change, scope in sorted(pairs):
        scopes[change].append(scope)
    return list(scopes.items())


def _format_entries(heading: str, pairs: set[tuple[Change, str]]) -> list[str]:
    lines = [
        escape_text(f"{'  '.join(change)}  in {', '.join(truncate_list(scopes, _MAX_LISTED_SCOPES))}")
        for change, scopes in _group_scopes(pairs)
    ]
    return [heading, *(f"  {line}" for line in truncate_list(lines, _MAX_LISTED_ENTRIES))] if lines else []
