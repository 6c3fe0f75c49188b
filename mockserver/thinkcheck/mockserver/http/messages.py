"""One handler for the Messages routes of every platform."""

import re

from aiohttp import web

from thinkcheck.mockserver.environment import create_dummy_token
from thinkcheck.mockserver.http.context import get_context, get_target, get_workspace, get_workspace_name
from thinkcheck.mockserver.http.transport import build_private_json, read_body, send_response
from thinkcheck.pipeline.interfaces import HttpRequest
from thinkcheck.pipeline.responses import build_error_response
from thinkcheck.wire import errors

MESSAGES_PATHS = ("/v1/messages", "/messages", "/v1/messages/count_tokens")
PLATFORM_PATH = re.compile(r"/(?:model|anthropic|(?:v1(?:beta1)?/)?projects)/.*", re.DOTALL)

_RAW_WORKSPACE_PREFIX = re.compile(r"\A/w/[^/]+")
_NONEXISTENT_PATH = re.compile(r"/anthropic/(?!v1/files\b).*", re.DOTALL)
_PLATFORM_TITLES = {"model": "Amazon Bedrock", "anthropic": "Microsoft Foundry"}


def get_api_url(request: web.Request) -> str:
    """Return the path and query of `request` without its workspace's prefix."""
    if not get_workspace_name(request):
        return request.raw_path
    return _RAW_WORKSPACE_PREFIX.sub("", request.raw_path)


async def handle_messages(request: web.Request) -> web.StreamResponse:
    """Answer a Messages or token count request on any platform, and reject a platform's other routes."""
    body = await read_body(request)
    http_request = HttpRequest(request.method, get_api_url(request), list(request.headers.items()), body)
    workspace = get_workspace(request)
    if decoded := get_context(request).decoder.decode_request(http_request):
        return await send_response(request, workspace.handle_request(decoded))
    path = get_target(request).path
    platform = _PLATFORM_TITLES.get(path.split("/")[1], "Vertex AI")
    error = errors.UNMODELLED(feature=f"this route: it serves only Claude's messages and token counts on {platform}")
    if _NONEXISTENT_PATH.fullmatch(path):
        error = errors.NOT_FOUND()
    return await send_response(request, workspace.reject_route(error, f"{request.method} {path}"))


async def handle_token(request: web.Request) -> web.StreamResponse:
    """Answer the cloud SDKs' request for an access token."""
    return build_private_json(create_dummy_token())


async def handle_unknown_route(request: web.Request) -> web.StreamResponse:
    path, error = get_target(request).path, errors.NOT_FOUND()
    if request.method == "POST" and not path.startswith("/_thinkcheck"):
        return await send_response(request, get_workspace(request).reject_route(error, f"{request.method} {path}"))
    return await send_response(request, build_error_response(error))
