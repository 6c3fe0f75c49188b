"""The workspaces of one server, within one memory budget."""

import re
from collections.abc import Callable
from functools import partial
from typing import Protocol

from thinkcheck.common.text import format_count
from thinkcheck.findings import Report
from thinkcheck.pipeline.journal import JournalRecord
from thinkcheck.pipeline.reports import ResetArchive, WorkspaceReport, blocks_pass
from thinkcheck.pipeline.workspace import SharedState, Workspace

MAX_WORKSPACES = 1000
WORKSPACE_NAME_PATTERN = r"[\w.~-]{1,200}"
# For all workspaces together. The most recently used one is subject only to its own limits.
MEMORY_BUDGET = 80 << 20


class RequestListener(Protocol):
    """Called on the server's thread for each request and reset, so it must return quickly."""

    def on_request(self, name: str, record: JournalRecord) -> None: ...

    def on_reset(self, name: str) -> None: ...


class TooManyWorkspaces(ValueError):
    def __init__(self) -> None:
        super().__init__(
            f"thinkcheck supports at most {MAX_WORKSPACES} workspaces. Reuse a name, or free one with "
            "POST /w/NAME/_thinkcheck/reset."
        )


class WorkspaceRegistry:
    """The name of the root workspace is the empty string."""

    def __init__(self, create_workspace: Callable[[SharedState], Workspace]) -> None:
        self._create_workspace = create_workspace
        self.shared = SharedState()
        self.workspaces: dict[str, Workspace] = {}
        self.listener: RequestListener | None = None
        # The reports of workspaces at the time of their reset.
        self.archive = ResetArchive()
        # How many requests were not checked because their workspace would have exceeded `MAX_WORKSPACES`.
        self.rejected_request_count = 0
        # The size of each workspace, least recently used first.
        self._sizes: dict[str, int] = {}
        self._total_size = 0

    def get_workspace(self, name: str = "") -> Workspace:
        """Return the workspace `name`, which is created if it does not exist."""
        if workspace := self.workspaces.get(name):
            return workspace
        with self.shared.lock:
            if name not in self.workspaces:
                if name and len(self.workspaces) - ("" in self.workspaces) >= MAX_WORKSPACES:
                    raise TooManyWorkspaces
                workspace = self.workspaces[name] = self._create_workspace(self.shared)
                workspace.on_recorded = partial(self._on_recorded, name)
            return self.workspaces[name]

    def peek_workspace(self, name: str) -> Workspace:
        """Return the workspace `name`, or an empty one that is not stored."""
        return self.workspaces.get(name) or self._create_workspace(self.shared)

    def get_used_workspaces(self) -> dict[str, Workspace]:
        """Return the workspaces that have received a request, by name, or else the root workspace."""
        workspaces = self.workspaces.copy()
        used = {name: workspaces[name] for name in sorted(workspaces) if workspaces[name].ledger.request_count}
        return used or {"": self.peek_workspace("")}

    def reset_workspace(self, name: str, *, archive: bool = True) -> None:
        """Remove the workspace `name`. With `archive`, its findings still count in `get_reports`."""
        with self.shared.lock:
            workspace = self.workspaces.pop(name, None)
            self._total_size -= self._sizes.pop(name, 0)
            if workspace:
                workspace.on_recorded = None
                if archive and workspace.ledger.request_count:
                    self.archive.add_report(_format_workspace_path(name), workspace.build_report())
        if self.listener:
            self.listener.on_reset(name)

    def get_reports(self, *, all_resets: bool = True) -> list[WorkspaceReport]:
        """Return the report of each workspace that received a request, or else that of the root workspace.

        Reports from before a reset are included: all of them if `all_resets`, otherwise those that prevent a pass.
        """
        reports = [
            WorkspaceReport(_format_workspace_path(name), workspace.build_report(), workspace)
            for name, workspace in self.get_used_workspaces().items()
        ]
        reports += [archived for archived in self.archive.get_reports() if all_resets or blocks_pass(archived.report)]
        reports = [entry for entry in reports if entry.report.requests] or reports
        if self.rejected_request_count:
            requests = format_count(self.rejected_request_count, "request")
            reason = f"The limit of {MAX_WORKSPACES} workspaces left {requests} unchecked."
            report = Report(verdict="inconclusive", reason=reason, reason_code="unsupported-request")
            reports.append(WorkspaceReport("/w/*", report))
        return reports

    def _on_recorded(self, name: str, record: JournalRecord) -> None:
        if self.listener:
            self.listener.on_request(name, record)
        size = self.workspaces[name].size_bytes
        self._total_size += size - self._sizes.pop(name, 0)
        self._sizes[name] = size
        if self._total_size > MEMORY_BUDGET:
            self._release_memory()

    def _release_memory(self) -> None:
        """Release a quarter of the budget from the least recently used workspaces: bodies first, then the rest."""
        for bodies_only in (True, False):
            for name, size in list(self._sizes.items())[:-1]:
                if self._total_size <= MEMORY_BUDGET * 3 // 4:
                    return
                if size:
                    self.workspaces[name].release_memory(bodies_only=bodies_only)
                    self._sizes[name] = self.workspaces[name].size_bytes
                    self._total_size -= size - self._sizes[name]


def validate_workspace_name(name: str) -> None:
    if not re.fullmatch(WORKSPACE_NAME_PATTERN, name) or name in (".", ".."):
        raise ValueError(f"{name!r} cannot name a workspace. Use up to 200 letters, digits and `_.~-`.")


def _format_workspace_path(name: str) -> str:
    return f"/w/{name}" if name else ""
