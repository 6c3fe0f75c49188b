"""The routes under /_thinkcheck, through which a client in any language controls the server."""

import asyncio
import re

from aiohttp import web

from thinkcheck.findings import Report
from thinkcheck.mockserver.http import transport
from thinkcheck.mockserver.http.context import get_context, get_target, get_workspace, get_workspace_name
from thinkcheck.mockserver.http.openapi import Health, Operation, Queued, Workspaces, build_openapi_document
from thinkcheck.pipeline.journal_entries import JOURNAL_LIMIT, JournalPage, read_journal_page
from thinkcheck.pipeline.responses import build_error_response
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.replies.responder import get_script_queue
from thinkcheck.replies.script import ScriptedReply, decode_script_entries
from thinkcheck.wire.errors import ApiError

CONTROL_PATH = re.compile("/_thinkcheck(?:/.*)?")


async def handle_control(request: web.Request) -> web.StreamResponse:
    path = get_target(request).path.removeprefix("/_thinkcheck")
    if not path:
        raise web.HTTPFound("_thinkcheck/")
    if operation := ROUTES.get(("GET" if request.method == "HEAD" else request.method, path)):
        result = await operation.handler(request)
        return result if isinstance(result, web.StreamResponse) else transport.build_private_json(result)
    routes = ", ".join(f"{key[0]} /_thinkcheck{key[1]}" for key, operation in ROUTES.items() if operation.operation_id)
    raise transport.build_http_error(f"There is no such control route. Choose from: {routes}.", web.HTTPNotFound)


def _get_integer_parameter(request: web.Request, name: str, default: int = 0) -> int:
    value = request.query.get(name, str(default))
    if not (value.isascii() and value.isdigit() and len(value) < 19):
        raise transport.build_http_error(f"`{name}` must be a whole number, 0 or more.")
    return int(value)


async def _get_report(request: web.Request) -> Report:
    return get_workspace(request).build_report()


async def _get_journal(request: web.Request) -> JournalPage:
    after, limit = _get_integer_parameter(request, "after"), _get_integer_parameter(request, "limit", JOURNAL_LIMIT)
    return await asyncio.to_thread(read_journal_page, get_workspace(request), after, limit)


async def _queue_replies(request: web.Request) -> Queued | web.StreamResponse:
    body = await transport.read_body(request)
    if isinstance(body, ApiError):
        return await transport.send_response(request, build_error_response(body))
    try:
        replies, workspace = decode_script_entries(body), get_workspace(request)
        with workspace.lock:
            get_script_queue(workspace).add(replies)
    except (ValueError, RuntimeError) as error:
        raise transport.build_http_error(str(error)) from None
    return Queued(len(replies))


async def _reset_workspace(request: web.Request) -> object:
    get_context(request).registry.reset_workspace(get_workspace_name(request))
    return {}


async def _list_workspaces(request: web.Request) -> Workspaces:
    return Workspaces(sorted(filter(None, get_context(request).registry.workspaces.copy())))


async def _get_health(request: web.Request) -> Health:
    return Health("ok")


async def _get_openapi_document(request: web.Request) -> object:
    return build_openapi_document(ROUTES)


async def _get_inspector_page(request: web.Request) -> web.StreamResponse:
    from thinkcheck.inspector.page import render_live_page

    return transport.build_private_response(*render_live_page(get_context(request).dummy_key))


def _get_inspected_workspaces(request: web.Request) -> dict[str, Workspace]:
    """Return the workspaces that the inspector lists: a named workspace alone, or at the root all that are in use."""
    name, registry = get_workspace_name(request), get_context(request).registry
    return {name: registry.peek_workspace(name)} if name else registry.get_used_workspaces()


async def _get_overview(request: web.Request) -> object:
    views, revision = get_context(request).live_views, request.query.get("revision", "")
    return await asyncio.to_thread(views.get_overview, _get_inspected_workspaces(request), revision)


async def _reset_inspected_workspaces(request: web.Request) -> object:
    for name in _get_inspected_workspaces(request):
        get_context(request).registry.reset_workspace(name)
    return {}


async def _get_conversation(request: web.Request) -> object:
    views, number = get_context(request).live_views, _get_integer_parameter(request, "number")
    return await asyncio.to_thread(views.get_conversation, get_workspace(request), number)


async def _get_raw_exchange(request: web.Request) -> object:
    views, number = get_context(request).live_views, _get_integer_parameter(request, "number")
    return await asyncio.to_thread(views.get_raw_exchange, get_workspace(request), number)


_JOURNAL_PARAMETERS = (
    ("after", 0, "Only requests with a higher number."),
    ("limit", JOURNAL_LIMIT, "The maximum number of entries."),
)
ROUTES = {
    ("GET", "/"): Operation(_get_inspector_page, "getInspector", "The inspector page."),
    ("GET", "/report"): Operation(_get_report, "getReport", "The verdict, with findings and notes.", Report),
    ("GET", "/journal"): Operation(
        _get_journal, "getJournal", "Requests and responses, oldest first.", JournalPage, parameters=_JOURNAL_PARAMETERS
    ),
    ("POST", "/replies"): Operation(
        _queue_replies, "queueReplies", "Queue replies, or none if one is invalid.", Queued, list[ScriptedReply]
    ),
    ("POST", "/reset"): Operation(_reset_workspace, "reset", "Clear this workspace, and free its name.", dict),
    ("GET", "/workspaces"): Operation(_list_workspaces, "listWorkspaces", "The names of all workspaces.", Workspaces),
    ("GET", "/health"): Operation(_get_health, "getHealth", "Responds as soon as the server is ready.", Health),
    ("GET", "/openapi.json"): Operation(_get_openapi_document, "getDescription", "This description.", dict),
    # Only the inspector page uses these routes, so their formats can change.
    ("GET", "/inspector/overview"): Operation(_get_overview),
    ("GET", "/inspector/conversation"): Operation(_get_conversation),
    ("GET", "/inspector/raw"): Operation(_get_raw_exchange),
    ("POST", "/inspector/clear"): Operation(_reset_inspected_workspaces),
}
