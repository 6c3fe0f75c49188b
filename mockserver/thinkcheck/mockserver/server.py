"""`MockServer`: the mock on a real socket."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

from thinkcheck.findings import Report
from thinkcheck.mockserver.environment import DUMMY_KEY, build_safe_environment
from thinkcheck.pipeline.registry import WorkspaceRegistry, validate_workspace_name
from thinkcheck.pipeline.reports import merge_reports
from thinkcheck.pipeline.workspace import SharedState, Workspace
from thinkcheck.replies.options import Settings
from thinkcheck.replies.responder import create_mock_workspace, get_script_queue
from thinkcheck.replies.script import ReplyFunction, parse_script_entries

if TYPE_CHECKING:
    from thinkcheck.mockserver.http.app import Listener
    from thinkcheck.mockserver.http.context import ServerContext
    from thinkcheck.mockserver.http.transport import Handler
    from thinkcheck.pipeline.journal_entries import JournalEntry

_ScriptInput = Mapping[str, Any] | ReplyFunction
_LOOPBACK_ADDRESSES = ("127.0.0.1", "::1")


def _parse_address(host: str) -> str:
    from ipaddress import ip_address

    try:
        return _LOOPBACK_ADDRESSES[0] if host == "localhost" else str(ip_address(host))
    except ValueError:
        raise ValueError(f"`host` must be an IP address, such as 0.0.0.0; got {host!r}.") from None


class NotIntact(AssertionError):
    """The verdict is `broken` or `inconclusive`."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class _WorkspaceMethods:
    """The public methods that the root workspace and named workspaces share."""

    @property
    def url(self) -> str:
        raise NotImplementedError

    def _get_workspace(self, *, create: bool = False) -> Workspace:
        raise NotImplementedError

    def environment(self) -> dict[str, str]:
        """Return this process's environment, with the mock's URL and dummy credentials, for a subprocess."""
        return build_safe_environment(self.url)

    def script(self, *replies: _ScriptInput | Sequence[_ScriptInput]) -> None:
        """Queue replies, singly or in a list: `{"content": [blocks]}`, a fault, or a function of the `Prompt`."""
        entries: list[Any] = [
            entry for reply in replies for entry in (reply if isinstance(reply, list | tuple) else [reply])
        ]
        workspace = self._get_workspace(create=True)
        with workspace.lock:
            get_script_queue(workspace).add(parse_script_entries(entries))

    def report(self) -> Report:
        return self._get_workspace().build_report()

    def journal(self) -> list[JournalEntry]:
        """Return the latest requests with their responses, oldest first, without credentials."""
        from thinkcheck.pipeline.journal_entries import build_journal_entry, get_journal_records

        return [build_journal_entry(record) for record in get_journal_records(self._get_workspace())]

    def assert_intact(self) -> None:
        """Raise `NotIntact`, an `AssertionError`, unless the verdict is `intact`."""
        __tracebackhide__ = True
        report = self._get_asserted_report()
        if report.verdict != "intact":
            raise NotIntact(report)

    def _get_asserted_report(self) -> Report:
        return self.report()


@dataclass(kw_only=True, eq=False, repr=False)
class MockServer(Settings, _WorkspaceMethods):
    """A mock of the Messages API. It listens inside a `with` block, and its report stays available after it."""

    #: The port to listen on. 0 selects a free port.
    port: int = 0
    #: The IP address to listen on.
    host: str = _LOOPBACK_ADDRESSES[0]
    #: The secret that the control routes require. One is generated if `host` is not loopback.
    control_token: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.host not in _LOOPBACK_ADDRESSES:
            self.host = _parse_address(self.host)
        if self.host not in _LOOPBACK_ADDRESSES:
            self.control_token = self.control_token or os.urandom(16).hex()
        if self.control_token and not re.fullmatch(r"[!-~]+", self.control_token):
            raise ValueError("`control_token` must be printable ASCII, without spaces.")
        self._saved_history = None
        if self.history_sources:
            from thinkcheck.cassettes.history import SavedHistory

            self._saved_history = SavedHistory(self.history_sources, self)
        self.registry = WorkspaceRegistry(self.create_workspace)
        # Each of these wraps the handler of every request. Add them before the server listens.
        self.middlewares: list[Callable[[Handler], Handler]] = []
        self._context: ServerContext | None = None
        self._listener: Listener | None = None
        # If True, `reset()` archives the root workspace's report as any other reset does, and clears nothing.
        self.archives_every_reset = False

    def environment(self) -> dict[str, str]:
        self.clock.expects_subprocess = True
        environment = super().environment()
        return environment | self.build_scenario_variables(environment)

    def build_scenario_variables(self, environment: Mapping[str, str], program: str | None = None) -> dict[str, str]:
        """Return the variables to add to `environment`, so that `program` or any subprocess follows the scenario."""
        scenario = self.get_scenario()
        variables = {"THINKCHECK_PROMPT_COUNT": str(scenario.prompt_count)}
        if any(part.condition == "clock" for part in scenario.get_parts()):
            variables |= self.clock.build_environment(environment, program)
        return variables

    def create_workspace(self, shared: SharedState) -> Workspace:
        workspace = create_mock_workspace(self, shared)
        if self._saved_history:
            self._saved_history.add_to_workspace(workspace)
        return workspace

    @property
    def workspace(self) -> Workspace:
        return self.registry.get_workspace()

    @property
    def dummy_key(self) -> str | None:
        """The key to suggest to a client, or None if the client needs a key of its own."""
        return DUMMY_KEY if self.api_keys is None or DUMMY_KEY in self.api_keys else None

    @property
    def has_api_requests(self) -> bool:
        return self._context is not None and self._context.has_api_requests

    def create_handler(self) -> Handler:
        # aiohttp is slow to import, and listing scenarios or printing help needs none of it.
        from thinkcheck.mockserver.http.app import route_request

        return route_request

    async def close_upstream(self) -> None:
        """Called on the server's event loop after its last request. A mock has no upstream."""

    def __enter__(self) -> Self:
        from thinkcheck.mockserver.http.app import Listener
        from thinkcheck.mockserver.http.context import ServerContext

        if self._listener:
            raise RuntimeError("This MockServer is already listening.")
        handler = self.create_handler()
        for middleware in self.middlewares:
            handler = middleware(handler)
        self._context = ServerContext(self, self.registry, self.dummy_key, self.control_token)
        self._listener = Listener(self._context, handler, self.close_upstream, self.host, self.port)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None
        self.clock.close()

    def __repr__(self) -> str:
        return f"<MockServer {self.url if self._listener else 'not listening'}>"

    @property
    def url(self) -> str:
        """The base URL to give a client."""
        if self._listener is None:
            raise RuntimeError("The mock listens only inside its block: `with MockServer() as mock: ...`")
        return self._listener.url

    def in_workspace(self, name: str) -> NamedWorkspace:
        """Return the workspace at `/w/NAME`, which has its own URL, ledger, script and journal."""
        validate_workspace_name(name)
        return NamedWorkspace(self, name)

    def _get_workspace(self, *, create: bool = False) -> Workspace:
        return self.workspace

    def reset(self) -> None:
        """Delete all requests, findings, threads and scripted replies, except those in named workspaces."""
        self.clock.rewind()
        if not self.archives_every_reset:
            self.registry.archive.clear()
        self.registry.reset_workspace("", archive=self.archives_every_reset)

    def _get_asserted_report(self) -> Report:
        return merge_reports(self.registry.get_reports(all_resets=False))


class NamedWorkspace(_WorkspaceMethods):
    """One workspace of a `MockServer`, with the same methods."""

    def __init__(self, server: MockServer, name: str) -> None:
        self._server, self.name = server, name

    @property
    def url(self) -> str:
        """The base URL to give a client."""
        return f"{self._server.url}/w/{quote(self.name)}"

    def _get_workspace(self, *, create: bool = False) -> Workspace:
        registry = self._server.registry
        return registry.get_workspace(self.name) if create else registry.peek_workspace(self.name)

    def reset(self) -> None:
        """Delete everything in this workspace, and free its name."""
        self._server.registry.reset_workspace(self.name)
