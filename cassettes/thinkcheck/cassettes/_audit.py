"""Check recordings and logs that already exist."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from thinkcheck.cassettes.formats import files
from thinkcheck.cassettes.formats.detection import IgnoredPath, get_sort_key
from thinkcheck.cassettes.inference.upgrade import find_checking_model
from thinkcheck.cassettes.interaction import CassetteError, Interaction
from thinkcheck.cassettes.logs.checking import LogChecker, mark_inconclusive
from thinkcheck.cassettes.logs.log import Log, LogIndex
from thinkcheck.cassettes.logs.sources import ProgressCallback, UnreadableFile, iter_logs
from thinkcheck.common.text import escape_text
from thinkcheck.findings import Report
from thinkcheck.pipeline.options import PipelineOptions
from thinkcheck.pipeline.workspace import Workspace


class AuditResult(NamedTuple):
    """One file, or a directory whose files share conversations. It has a `report`, or else an `error`."""

    path: Path
    report: Report | None
    error: str | None = None
    workspace: Workspace | None = None
    # If `path` is a directory, the files that were checked together.
    merged_paths: Sequence[Path] = ()


def audit(
    *paths: str | os.PathLike[str],
    allow: Collection[str] = (),
    fail_on: Collection[str] = (),
    as_model: str | None = None,
) -> list[AuditResult]:
    """Check each file in `paths`, and the recordings in each directory. Causes in `allow` do not fail.

    Notes in `fail_on` do. With `as_model`, check every conversation as if that model had thought in each reply.
    """
    items = iter_audit_results(paths, allow, as_model, fail_on=fail_on)
    results = [result._replace(workspace=None) for result in items if isinstance(result, AuditResult)]
    root_indexes = {Path(path): index for index, path in reversed(list(enumerate(paths)))}

    def get_position(result: AuditResult) -> tuple[object, ...]:
        root_index = next(
            (root_indexes[path] for path in (result.path, *result.path.parents) if path in root_indexes), 0
        )
        return root_index, list(map(get_sort_key, result.path.parts[:-1])), get_sort_key(result.path.name)

    return sorted(results, key=get_position)


def iter_audit_results(
    paths: Iterable[str | os.PathLike[str]],
    allow: Collection[str] = (),
    as_model: str | None = None,
    on_progress: ProgressCallback = lambda *_: None,
    *,
    fail_on: Collection[str] = (),
) -> Iterator[AuditResult | IgnoredPath]:
    """Validate the options at once, and return an iterator that reads the files."""
    options = PipelineOptions(allow=allow, fail_on=fail_on)
    if as_model is not None:
        find_checking_model(as_model, options.model_registry)
    return _iter_results(paths, options, as_model, on_progress)


def _iter_results(
    paths: Iterable[str | os.PathLike[str]],
    options: PipelineOptions,
    as_model: str | None,
    on_progress: ProgressCallback,
) -> Iterator[AuditResult | IgnoredPath]:
    with LogIndex(as_model=as_model is not None) as index:
        checker = LogChecker(index, options, as_model, on_progress)
        for item in iter_logs(paths, index, on_progress):
            if isinstance(item, Log):
                yield _audit_log(item, checker)
            else:
                yield item if isinstance(item, IgnoredPath) else _describe_unreadable(item)


def _audit_log(log: Log, checker: LogChecker) -> AuditResult:
    try:
        report, workspace = checker.check_log(log)
    except CassetteError as error:
        return AuditResult(log.path, None, escape_text(f"Cannot read a request in {log.path}: {error}."))
    paths = list(dict.fromkeys(record.path for record in log.records if record.path != log.path))
    return AuditResult(log.path, report, None, workspace, paths)


def _describe_unreadable(file: UnreadableFile) -> AuditResult | IgnoredPath:
    path, error, is_named = file
    if not is_named and isinstance(error, files.NotARecordingError):
        return IgnoredPath(path, "it is not a recording in a supported format")
    if isinstance(error, files.UnusableLogError) or (not is_named and isinstance(error, files.UnsupportedFormatError)):
        return AuditResult(path, mark_inconclusive(Report(verdict="inconclusive"), str(error)))
    return AuditResult(path, None, escape_text(str(error)))


def check_recording(interactions: list[Interaction], options: PipelineOptions) -> tuple[Report, Workspace | None]:
    with LogIndex() as index:
        return LogChecker(index, options).check_log(
            index.build_log(Path(), ((Path(), 0, item) for item in interactions))
        )
