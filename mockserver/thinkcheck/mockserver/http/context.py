"""The server state that route handlers use."""

import re
from functools import cached_property
from typing import TYPE_CHECKING

from aiohttp import web
from msgspec import Struct

from thinkcheck.mockserver.http.transport import build_http_error
from thinkcheck.pipeline.options import PipelineOptions
from thinkcheck.pipeline.registry import WORKSPACE_NAME_PATTERN, TooManyWorkspaces, WorkspaceRegistry
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.platforms.routing import RequestDecoder

if TYPE_CHECKING:
    from thinkcheck.inspector.live import LiveViews

_WORKSPACE_PREFIX = re.compile(f"/w/({WORKSPACE_NAME_PATTERN})(?=/)")


class ServerContext:
    def __init__(
        self, options: PipelineOptions, registry: WorkspaceRegistry, dummy_key: str | None, control_token: str | None
    ) -> None:
        self.registry, self.dummy_key, self.control_token = registry, dummy_key, control_token
        self.decoder = RequestDecoder(options.model_registry)
        # Whether any API route was requested, including those that a report does not count, such as /v1/models.
        self.has_api_requests = False

    @cached_property
    def live_views(self) -> LiveViews:
        from thinkcheck.inspector.live import LiveViews

        return LiveViews()


class RequestTarget(Struct, gc=False):
    """The server, the workspace and the route that a request addresses."""

    context: ServerContext
    workspace_name: str
    # Without the workspace's prefix and the query.
    path: str


_TARGET_KEY = web.RequestKey("target", RequestTarget)


def set_target(request: web.Request, context: ServerContext) -> None:
    name, path = "", request.rel_url.path_safe
    if path.startswith("/w/") and (prefix := _WORKSPACE_PREFIX.match(path)):
        name, path = prefix[1], path[prefix.end() :]
    context.has_api_requests = context.has_api_requests or "/v1/" in path
    request[_TARGET_KEY] = RequestTarget(context, name, path)


def get_target(request: web.Request) -> RequestTarget:
    return request[_TARGET_KEY]


def get_context(request: web.Request) -> ServerContext:
    return request[_TARGET_KEY].context


def get_workspace_name(request: web.Request) -> str:
    return request[_TARGET_KEY].workspace_name


def get_workspace(request: web.Request) -> Workspace:
    """Return the workspace that `request` addresses. Only a request that can change something creates one."""
    target = request[_TARGET_KEY]
    registry, name = target.context.registry, target.workspace_name
    if request.method in ("GET", "HEAD", "OPTIONS"):
        return registry.peek_workspace(name)
    try:
        return registry.get_workspace(name)
    except TooManyWorkspaces as error:
        registry.rejected_request_count += 1
        raise build_http_error(str(error)) from None
