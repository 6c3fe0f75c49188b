"""Read the directory to which Claude Code writes raw API bodies (`OTEL_LOG_RAW_API_BODIES=file:DIRECTORY`)."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thinkcheck.cassettes.formats import files
from thinkcheck.cassettes.formats.bodies import build_request
from thinkcheck.cassettes.formats.fields import build_interaction
from thinkcheck.cassettes.interaction import CassetteError, Interaction
from thinkcheck.wire import betas
from thinkcheck.wire.codec import JSON

REQUEST_SUFFIX, RESPONSE_SUFFIX, INDEX_NAME = ".request.json", ".response.json", "index.jsonl"
_INVALID_IN_NAME = re.compile(r"[^a-zA-Z0-9_-]")
# After this many seconds without a response, a request has failed.
_MAX_RESPONSE_SECONDS = 600


def is_body_file(path: Path) -> bool:
    if path.name == INDEX_NAME:
        return any(path.parent.glob(f"*{REQUEST_SUFFIX}"))
    return path.name.endswith((REQUEST_SUFFIX, RESPONSE_SUFFIX)) and path.is_file()


def pair_body_files(paths: list[Path]) -> list[tuple[Path, Path | None]]:
    """Return each request file among `paths`, which are in one directory, with its response file, oldest first."""
    directory = paths[0].parent
    requests = [path for path in paths if path.name.endswith(REQUEST_SUFFIX)]
    requests = sorted(requests or directory.glob(f"*{REQUEST_SUFFIX}"), key=lambda path: path.stat().st_mtime_ns)
    responses = dict(_read_index(directory)) or _pair_by_name(requests) or dict(_pair_by_time(directory))
    # A failed attempt is not in the index. It can follow the others, since no request depends on it.
    order = [*responses, *requests] if (directory / INDEX_NAME).exists() else requests
    selected = set(requests)
    return [(path, responses.get(path)) for path in dict.fromkeys(order) if path in selected]


def _read_index(directory: Path) -> Iterator[tuple[Path, Path]]:
    with contextlib.suppress(OSError):
        for line in (directory / INDEX_NAME).read_bytes().splitlines():
            # A request whose line is damaged is read without its response.
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                entry = json.loads(line)
                request, response = (entry[key].replace("\\", "/") for key in ("request_file", "response_file"))
                yield directory / Path(request).name, directory / Path(response).name


def _pair_by_name(requests: list[Path]) -> dict[Path, Path]:
    pairs = ((path, path.with_name(path.name.removesuffix(REQUEST_SUFFIX) + RESPONSE_SUFFIX)) for path in requests)
    return {request: response for request, response in pairs if response.is_file()}


def _pair_by_time(directory: Path) -> Iterator[tuple[Path, Path]]:
    """Pair a response with the request before it, unless another request was in flight."""
    paths = [*directory.glob(f"*{REQUEST_SUFFIX}"), *directory.glob(f"*{RESPONSE_SUFFIX}")]
    in_flight: list[tuple[float, Path]] = []
    is_ambiguous = False
    for time, path in sorted((path.stat().st_mtime, path) for path in paths if path.is_file()):
        in_flight = [request for request in in_flight if time - request[0] < _MAX_RESPONSE_SECONDS]
        if path.name.endswith(REQUEST_SUFFIX):
            is_ambiguous = bool(in_flight)
            in_flight.append((time, path))
        elif in_flight:
            request_path = in_flight.pop()[1]
            if not is_ambiguous:
                yield request_path, path


def _escape_tool_names(value: Any) -> None:
    """Make each tool name in `value` valid, since a capture that was anonymized may have tokens in their place."""
    if isinstance(value, dict):
        if isinstance(value.get("name"), str) and ("type" in value or "input_schema" in value):
            value["name"] = _INVALID_IN_NAME.sub(lambda match: f"_{ord(match[0]):x}_", value["name"])
        value = [item for key, item in value.items() if key not in ("input", "input_schema")]
    for item in value if isinstance(value, list) else ():
        _escape_tool_names(item)


def read_exchange(request_path: Path, response_path: Path | None) -> Interaction:
    response: JSON = {"status": 200} if response_path else {}
    if response_path and response_path.exists():
        response["json"] = message = files.read_json_object(response_path)
        # The files are the SDK's arguments and results, not the wire. An empty list must not hide a change in them.
        if not message.get("input_transformations"):
            message.pop("input_transformations", None)
    body = files.read_json_object(request_path)
    try:
        _escape_tool_names([body, response])
        # Claude Code enables some features through unpublished betas, so all are assumed.
        request = build_request(body | {"betas": sorted(betas.KNOWN)})
        interaction = build_interaction(request, response)
    except TypeError, AttributeError, ValueError, LookupError, RecursionError:
        raise CassetteError(f"{request_path} is not a request body") from None
    interaction.is_verbatim = True
    return interaction
