"""The routes of the Models, Files and Message Batches APIs (A91, A92, A94)."""

import re
from collections.abc import Mapping

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from thinkcheck.mockserver.http.context import get_target, get_workspace
from thinkcheck.mockserver.http.transport import read_body, send_response
from thinkcheck.pipeline.interfaces import HttpResponse
from thinkcheck.pipeline.responses import build_error_response, build_rejection_response, build_resource_response
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.wire import errors
from thinkcheck.wire.codec import JSON, build_depth_error
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.headers import parse_headers
from thinkcheck.wire.models import MODELS, ModelRegistry

RESOURCE_PATH = re.compile(r"/v1/(?P<api>models|files|messages/batches)(?P<subpath>(?:/.*)?)")
_DEFAULT_LIMIT, _MAX_LIMIT = 20, 1000


async def handle_resource(request: web.Request) -> web.StreamResponse:
    return await send_response(request, await _answer_resource_request(get_workspace(request), request))


async def _answer_resource_request(workspace: Workspace, request: web.Request) -> HttpResponse:
    path = RESOURCE_PATH.fullmatch(get_target(request).path)
    assert path
    route = [request.method, path["api"], *filter(None, path["subpath"].split("/"))]
    try:
        parse_headers(request.headers.items(), workspace.options.api_keys)
        if route == ["POST", "files"]:
            upload = await _read_upload(request)
            with workspace.lock:
                return build_resource_response(workspace.files.upload(*upload))
        body = await read_body(request)
        if isinstance(body, ApiError):
            raise body
        with workspace.lock:
            result = _dispatch_route(workspace, route, path["subpath"], request, body)
            return result if isinstance(result, HttpResponse) else build_resource_response(result)
    except RecursionError:
        return build_error_response(build_depth_error())
    except ApiError as error:
        return build_rejection_response(error)


def _dispatch_route(
    workspace: Workspace, route: list[str], subpath: str, request: web.Request, body: bytes
) -> JSON | HttpResponse:
    """Perform the operation for `route`, which is the method, the API and the remaining path segments."""
    files, batches, query = workspace.files, workspace.batches, request.query
    api_url = f"http://{request.host}{request.rel_url.path_safe.removesuffix(subpath)}"
    match route:
        case ["GET", "models"]:
            return _paginate_entries([_get_model_info(ModelRegistry({}), model_id) for model_id in MODELS], query)
        case ["GET", "models", model_id]:
            return _get_model_info(workspace.options.model_registry, model_id)
        case ["GET", "files"]:
            page = _paginate_entries(files.listing(), {"after_id": query.get("page", ""), **query})
            return page | {"next_page": page["last_id"] if page["has_more"] else None}
        case ["GET", "files", file_id]:
            return files.get(file_id)
        case ["GET", "files", file_id, "content"]:
            files.get(file_id)  # Raises a 404 for an unknown id.
            raise errors.NOT_DOWNLOADABLE()
        case ["DELETE", "files", file_id]:
            return files.delete(file_id)
        case ["POST", "messages/batches"]:
            return batches.create(list(request.headers.items()), body)
        case ["GET", "messages/batches"]:
            return _paginate_entries(batches.listing(api_url), query)
        case ["GET", "messages/batches", batch_id]:
            return batches.get(batch_id, api_url)
        case ["POST", "messages/batches", batch_id, "cancel"]:
            return batches.cancel(batch_id)
        case ["DELETE", "messages/batches", batch_id]:
            return batches.delete(batch_id)
        case ["GET", "messages/batches", batch_id, "results"]:
            headers = build_resource_response({}).headers | {"content-type": "application/x-jsonl"}
            return HttpResponse(200, headers, [(0, batches.results(batch_id))])
    raise errors.NOT_FOUND()


async def _read_upload(request: web.Request) -> tuple[str, str, int]:
    """Return the name, media type and size of the file in a multipart body."""
    try:
        upload = (await request.post()).get("file")
    except web.HTTPRequestEntityTooLarge:
        raise errors.TOO_LARGE() from None
    except ValueError, LookupError, AssertionError, HttpProcessingError, web.RequestPayloadError:
        raise errors.BAD_VALUE("body", reason="Input should be multipart form data") from None
    if not isinstance(upload, web.FileField):
        raise errors.MISSING_FIELD("file")
    with upload.file as file:
        return upload.filename.encode(errors="replace").decode(), upload.content_type, file.seek(0, 2)


def _paginate_entries(entries: list[JSON], query: Mapping[str, str]) -> JSON:
    """Return the page of `entries` that `limit` and `after_id` or `before_id` in `query` select."""
    limit_text = query.get("limit", str(_DEFAULT_LIMIT))
    limit = int(limit_text) if limit_text.isdecimal() and len(limit_text) < 10 else 0
    if not 1 <= limit <= _MAX_LIMIT:
        raise errors.BAD_VALUE("limit", reason=f"Input should be between 1 and {_MAX_LIMIT}")
    ids = [entry["id"] for entry in entries]
    after, before = query.get("after_id"), query.get("before_id")
    if (cursor := before or after) and cursor not in ids:
        raise errors.NOT_FOUND()
    candidates = entries[: ids.index(before)] if before else entries[ids.index(after) + 1 if after else 0 :]
    data = candidates[-limit:] if before else candidates[:limit]
    first_id, last_id = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"data": data, "has_more": len(candidates) > limit, "first_id": first_id, "last_id": last_id}


def _get_model_info(models: ModelRegistry, model_id: str) -> JSON:
    model = models.find_model(model_id)
    if model is None:
        raise errors.UNKNOWN_MODEL(model=model_id)
    family, *version = model.name.removeprefix("claude-").split("-")
    return {
        "type": "model",
        "id": model.name,
        "display_name": f"Claude {family} {'.'.join(version)}".title(),
        # The API's value for an unknown release date.
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": model.lifecycle,
        "max_input_tokens": model.window,
        "max_tokens": model.output_cap,
    }
