"""`CassetteServer`: a `MockServer` that replays or records every request except those to the control routes."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from aiohttp import web

from thinkcheck.cassettes._replay import CassetteResponder, get_cassette_responder
from thinkcheck.cassettes.formats import files
from thinkcheck.cassettes.index import CassetteIndex
from thinkcheck.cassettes.interaction import MAX_FILE_BYTES, CassetteError, Interaction, decompress_body, group_headers
from thinkcheck.cassettes.recording.recorder import Recorder
from thinkcheck.cassettes.recording.relay import NOT_RECORDED, Relay, validate_upstream
from thinkcheck.cassettes.redaction.redactor import Redactor, Secrets
from thinkcheck.cassettes.volatile import VolatileMask, VolatilePatterns
from thinkcheck.common.secrets import STORED_PLACEHOLDER
from thinkcheck.mockserver import MockServer
from thinkcheck.mockserver.environment import get_environment_changes
from thinkcheck.mockserver.http.context import get_workspace
from thinkcheck.mockserver.http.messages import get_api_url
from thinkcheck.mockserver.http.transport import Handler, read_body, reject_foreign_origin, send_response
from thinkcheck.pipeline.interfaces import MessagesRequest
from thinkcheck.pipeline.responses import build_error_response
from thinkcheck.pipeline.workspace import SharedState, Workspace
from thinkcheck.wire.errors import ApiError

RecordMode = Literal["none", "once", "new_episodes", "all"]
Interface = Literal["python", "cli", "pytest"]

_RECORD_HINTS: dict[Interface, str] = {
    "python": 'record again with `cassettes.record(cassette, upstream, record_mode="all")`',
    "cli": "record again with `thinkcheck record CASSETTE --upstream URL --record-mode all`",
    "pytest": "record again with `--thinkcheck-record-mode=all --thinkcheck-upstream=URL`",
}
# A GET request for any other path comes from a browser or a health check, and is not recorded.
_API_ROUTE = re.compile(r"/(?:v1|messages|model|anthropic|projects)\b")


@dataclass(kw_only=True, eq=False, repr=False)
class CassetteServer(MockServer):
    """Replays or records a cassette, with the prefix check on. The constructor reads the file."""

    #: The cassette's path.
    cassette: str | os.PathLike[str]
    #: As in vcrpy. `none` only replays, and `all` only records.
    record_mode: RecordMode = "none"
    #: The base URL to record from, and the only host that receives the key.
    upstream: str | None = None
    #: Strings and compiled patterns to redact in the cassette, or a mapping of names to strings.
    redact: Secrets = ()
    #: Regular expressions, or `date`, `time` or `uuid`, whose matches are ignored in selecting a recorded reply.
    volatile: VolatilePatterns = ()
    #: The interface through which the server is used. A miss names that interface's option for recording again.
    interface: Interface = "python"

    def __post_init__(self) -> None:
        if self.record_mode not in get_args(RecordMode):
            modes = ", ".join(get_args(RecordMode))
            raise ValueError(f"There is no record mode {self.record_mode!r}. Choose from: {modes}.")
        if self.scenario is not None:
            raise ValueError("`cassette` and `scenario` are mutually exclusive, since each supplies the replies.")
        mask = VolatileMask(self.volatile)
        self.path = Path(self.cassette).absolute()
        version = files.get_version(self.path)
        is_new = version is None or (self.path.is_file() and not version.size)
        #: Whether requests may go to the upstream.
        self.records = self.record_mode in ("all", "new_episodes") or (self.record_mode == "once" and is_new)
        #: Why the recording failed. Setting it prevents the cassette from being written.
        self.failure: str | None = None
        #: The result of the recording as text, once the server has closed.
        self.outcome = ""
        # On closing, the seconds to wait for a stream whose client has disconnected.
        self.drain_timeout = 30.0
        # Called on the server's thread after each recorded request.
        self.on_recorded: Callable[[Workspace], None] = lambda _: None
        upstream = validate_upstream(self.upstream) if self.records else None
        if upstream:
            files.check_writable(self.path)
        recording = None if self.records and is_new else self._read_cassette()
        super().__post_init__()
        self._replays = recording is not None and self.record_mode != "all"
        self._replaces_cassette = recording is not None and not self._replays
        self._create_redactor()
        interactions, metadata = recording[:2] if recording else ([], {})
        if self._replays and self._redacts_requests:
            interactions = list(map(self._redactor.redact_stored, interactions))
        self._index = CassetteIndex(interactions if self._replays else [], self, self.registry.shared, mask)
        self._relay: Relay | None = None
        if upstream:
            previous = files.Recording(interactions, metadata)
            recorder = Recorder(self.path, self._redactor, previous, version, appends=self._replays)
            self._relay = Relay(upstream, recorder, lambda workspace: self.on_recorded(workspace))

    def _read_cassette(self) -> files.Recording:
        """In the mode `all`, a damaged cassette reads as an empty one."""
        if self.records:
            files.check_is_cassette(Path(self.cassette))
        try:
            return files.read_recording(Path(self.cassette))
        except CassetteError:
            if self.record_mode != "all":
                raise
            return files.Recording([], {})

    def _create_redactor(self) -> None:
        self._redactor, cassette_text = Redactor(self.redact), ""
        if self.records:
            self._redactor.learn_environment(os.environ)
        else:
            # Accurate for ASCII in any Unicode encoding.
            data = decompress_body(self.path.read_bytes(), limit=MAX_FILE_BYTES)
            cassette_text = self._redactor.cassette_text = data.replace(b"\0", b"").decode("latin-1")
        # Without redaction, a replayed request is parsed only once.
        self._redacts_requests = self.records or self._redactor.has_rules or STORED_PLACEHOLDER in cassette_text

    def create_workspace(self, shared: SharedState) -> Workspace:
        return CassetteResponder(self, self._index, self._redactor, _RECORD_HINTS[self.interface], shared).workspace

    @property
    def dummy_key(self) -> str | None:
        return None if self.records else super().dummy_key

    def create_handler(self) -> Handler:
        handler = super().create_handler()

        async def intercept_request(request: web.Request) -> web.StreamResponse:
            path = get_api_url(request)
            is_api = _API_ROUTE.match(path) or request.method not in ("GET", "HEAD", "OPTIONS")
            if path.startswith("/_thinkcheck") or not path.startswith("/") or not is_api:
                return await handler(request)
            return await reject_foreign_origin(partial(self._handle_request, path))(request)

        return intercept_request

    async def close_upstream(self) -> None:
        if self._relay:
            await self._relay.close_session()

    async def _handle_request(self, path: str, request: web.Request) -> web.StreamResponse:
        body, workspace, relay = await read_body(request), get_workspace(request), self._relay
        if isinstance(body, ApiError):
            response = workspace.handle_request(MessagesRequest(list(request.headers.items()), body))
            return await send_response(request, response)
        headers = group_headers(request.headers.items(), ["content-encoding"])  # aiohttp has decompressed the body.
        live = redacted = Interaction(request.method, relay.build_url(path) if relay else path, headers, body)
        responder = get_cassette_responder(workspace)
        try:
            if self._replays and self._redacts_requests:
                self._redactor.learn_secrets(live)
                redacted = self._redactor.redact_request(live)
            if relay and not (self._replays and responder.has_unplayed_entry(redacted)):
                return await relay.relay_request(request, live, responder.checker)
            response = responder.replay_interaction(redacted)
        except CassetteError as error:
            response = build_error_response(NOT_RECORDED(reason=error))
        return await send_response(request, response)

    def __exit__(self, *exception: object) -> None:
        failure = self.failure or ("it was interrupted" if exception and exception[0] else None)
        try:
            if self._relay and not failure and not self._relay.idle.wait(self.drain_timeout):
                failure = "a request was still in progress"
        except BaseException:
            failure = "it was interrupted"
            raise
        finally:
            super().__exit__()
            if self._relay:
                self.failure, self.outcome = self._relay.recorder.finish_recording(failure or self._find_rejection())

    def _find_rejection(self) -> str | None:
        """Return a failure if a recording that would replace a cassette has a 400, which a client may swallow."""
        for entry in self.registry.get_reports() if self._replaces_cassette else ():
            for finding in entry.report.findings:
                if finding.kind == "rejected":
                    return f"a request was rejected ({finding.cause})"
        return None

    def get_environment_changes(self) -> dict[str, str | None]:
        """Return the variables to set for the code under test, or with None, to unset. A recording keeps its key."""
        changes = get_environment_changes(self.url, os.environ)
        if not self.records:
            return changes
        return {name: value for name, value in changes.items() if value == self.url or name.lower() == "no_proxy"}

    def environment(self) -> dict[str, str]:
        merged = {**os.environ, **self.get_environment_changes()}
        return {name: value for name, value in merged.items() if value is not None}

    @property
    def misses(self) -> list[str]:
        """The error messages of the requests that matched no recorded exchange."""
        responders = map(get_cassette_responder, list(self.registry.workspaces.values()))
        return [miss for responder in responders for miss in responder.misses]


def record(cassette: str | os.PathLike[str], upstream: str, **options: Any) -> CassetteServer:
    """Return a server that relays to `upstream`, and writes `cassette` if its `with` block succeeds."""
    options.setdefault("record_mode", "all")
    return CassetteServer(cassette=cassette, upstream=upstream, **options)


def replay(cassette: str | os.PathLike[str], **options: Any) -> CassetteServer:
    """Return a server that answers from `cassette`, offline."""
    return CassetteServer(cassette=cassette, **options)
