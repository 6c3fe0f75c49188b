"""The OpenAPI description of the control routes. Its schemas come from the types that the routes use."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, NamedTuple

import msgspec
from aiohttp import web
from msgspec import Struct

from thinkcheck.wire.codec import JSON


# These class names are the names of OpenAPI components.
class Queued(Struct):
    queued: int


class Workspaces(Struct):
    workspaces: list[str]


class Health(Struct):
    status: Literal["ok"]


class ErrorDetail(Struct):
    type: str
    message: str


class Error(Struct):
    error: ErrorDetail


class Operation(NamedTuple):
    """A control route. One with no `operation_id` is internal, and is omitted from the description."""

    # Returns a response, or a value to send as JSON.
    handler: Callable[[web.Request], Awaitable[object]]
    operation_id: str = ""
    summary: str = ""
    # None for HTML.
    response_type: Any = None
    request_type: Any = None
    # The name, default and description of each query parameter. All are non-negative integers.
    parameters: tuple[tuple[str, int, str], ...] = ()


def build_openapi_document(operations: Mapping[tuple[str, str], Operation]) -> JSON:
    """Describe `operations`, which are keyed by method and by path under /_thinkcheck."""
    from importlib.metadata import version  # Slow to import.

    type_pairs = [(operation.request_type, operation.response_type) for operation in operations.values()]
    types = list({Error}.union(*type_pairs) - {None})
    schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    content = {type_: {"application/json": {"schema": schema}} for type_, schema in zip(types, schemas, strict=True)}
    paths: JSON = {}
    for (method, path), operation in operations.items():
        if not operation.operation_id:
            continue
        integer_schema = {"type": "integer", "minimum": 0}
        entry: JSON = {
            "operationId": operation.operation_id,
            "summary": operation.summary,
            "parameters": [
                {"name": name, "in": "query", "description": text, "schema": integer_schema | {"default": default}}
                for name, default, text in operation.parameters
            ],
            "responses": {
                "200": {"description": "Success.", "content": content.get(operation.response_type, {"text/html": {}})},
                "4XX": {"description": "Invalid input, or another origin or host.", "content": content[Error]},
            },
        }
        if operation.request_type:
            entry["requestBody"] = {"required": True, "content": content[operation.request_type]}
        paths.setdefault(f"/_thinkcheck{path}", {})[method.lower()] = entry
    return {
        "openapi": "3.1.0",
        "info": {"title": "thinkcheck control routes", "version": version("thinkcheck")},
        "servers": [
            {"url": "/", "description": "The root workspace."},
            {"url": "/w/{workspace}", "description": "A named one.", "variables": {"workspace": {"default": "mine"}}},
        ],
        "paths": paths,
        "components": {"schemas": dict(sorted(components.items()))},
    }
