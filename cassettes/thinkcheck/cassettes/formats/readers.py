"""Read the JSON and YAML documents of other recorders and of logs.

To add a format, give `_list_entries` a case for its container, if it has one, and `_select_reader` a case for its
entries. A reader passes an entry's request and response to `build_interaction`, which knows the usual field names.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import zip_longest
from typing import Any

from thinkcheck.cassettes.formats import bodies, native
from thinkcheck.cassettes.formats.bedrock import StoredBodies, read_invocation
from thinkcheck.cassettes.formats.detection import has_signed_request
from thinkcheck.cassettes.formats.fields import build_interaction, encode_events
from thinkcheck.cassettes.formats.ordering import parse_timestamp
from thinkcheck.cassettes.interaction import CassetteError, Interaction
from thinkcheck.wire.codec import JSON, encode_json
from thinkcheck.wire.errors import ERROR_TYPES

_URL_KEYS = ("uri", "url", "path")
# The SDKs' exceptions start with the status.
_STATUS_IN_ERROR = re.compile(r"(?:Error code: |\A)([45]\d\d)\b")


class EntryReader:
    """Reads the documents of one file."""

    def __init__(self, stored_bodies: StoredBodies | None = None) -> None:
        self.stored_bodies = stored_bodies
        # A description of each entry that was skipped.
        self.errors: list[str] = []
        self.is_recording = False
        # A cassette is complete, whereas the conversations of a log may continue in another file.
        self.is_cassette = False
        self._entry_count = 0

    def read_document(self, document: Any, location: str = "") -> Iterator[Interaction]:
        """Yield the interactions in `document`. Without a `location`, an error names the number of its entry."""
        entries = self._list_entries(document)
        self.is_recording |= entries is not None
        for entry in [document] if entries is None else entries:
            self._entry_count += 1
            try:
                interaction = self._read_entry(entry)
            except CassetteError as error:
                self.errors.append(f"{location or f'exchange {self._entry_count}'} is malformed: {error}")
            else:
                if interaction:
                    yield interaction

    def _read_entry(self, entry: Any) -> Interaction | None:
        if not (read_entry := self._select_reader(entry)):
            # A header or another log event is not an error, unless it has content that should have been checked.
            is_pair = isinstance(entry, dict) and "response" in entry and "request" in entry
            if is_pair or has_signed_request(repr(entry).encode(errors="replace")):
                raise CassetteError("it has no `request` object")
            return None
        try:
            interaction = read_entry(entry)
            # This raises for a value that a cassette could not store.
            headers = interaction.request_headers, interaction.response_headers
            encode_json((interaction.method, interaction.url, headers, interaction.reason, interaction.extra))
        except CassetteError:
            raise
        except KeyError as error:
            raise CassetteError(f"it has no {error}") from None
        except TypeError, AttributeError, ValueError, OverflowError, IndexError:
            raise CassetteError("a part of it has the wrong type or encoding") from None
        interaction.timestamp = parse_timestamp(entry)
        interaction.conversation_id = str(entry.get("conversation_id", "") or "")
        return interaction

    def _list_entries(self, document: Any) -> list[Any] | None:
        """Return the entries of `document`, or None if it is not a recording."""
        match document:
            case list():
                return document if any(map(self._select_reader, document)) else None
            case _ if reader := self._select_reader(document):  # A line of JSON Lines, or a document of httpmock.
                self.is_cassette |= reader is _read_httpmock
                return [document]
            case {"type": "message" | "message_start"}:  # A response without its request.
                return []
            case {"events": [{"message": str()}, *_] as events}:  # `aws logs filter-log-events`
                return self._list_entries(events)
            case {"message": str(text)} if '"ModelInvocationLog"' in text:  # One of those events.
                return self._list_entries([document])
            case {"__claude_tap_compact_trace__": _, "records": list(records), "blobs": dict(blobs)}:
                return [{"compact_record": record, "blobs": blobs} for record in records]
            case dict() if (
                native.VERSION_KEY not in document and (entries := self._list_cassette(document)) is not None
            ):
                self.is_cassette = True
                return entries
        return None

    def _list_cassette(self, document: JSON) -> list[Any] | None:
        match document:
            case {"log": {"entries": list(entries)}}:  # HAR
                return entries
            case {"requests": list(requests), "responses": list(responses)}:  # LangChain
                pairs = zip_longest(requests, responses)
                return self._list_entries([{"request": request, "response": response} for request, response in pairs])
            # vcrpy, cassetter and go-vcr; Ruby VCR; a list of pairs.
            case {"interactions": list(items)} | {"http_interactions": list(items)} | {"exchanges": list(items)}:
                return items and self._list_entries(items)
        return None

    def _select_reader(self, entry: Any) -> Callable[[JSON], Interaction] | None:
        match entry:
            case {"request": dict(request)}:
                is_body = "messages" in request or "modelId" in request or "request_headers" in entry
                return _read_body_pair if is_body else _read_http_pair
            case {"request": str(request)} if request.lstrip().startswith("{"):
                return _read_body_pair
            case {"when": {"path": _} | {"method": _} | {"body": _}} if entry.get("request") is None:
                return _read_httpmock
            case {"schemaType": "ModelInvocationLog"}:
                return partial(read_invocation, stored_bodies=self.stored_bodies)
            case {"message": str(text)} if '"ModelInvocationLog"' in text:
                return lambda _: read_invocation(json.loads(text), self.stored_bodies)
            case {"request_body": {"messages": _}}:
                return _read_helicone
            case {"compact_record": _, "blobs": _}:
                return _read_compact_record
            case _ if bodies.is_request_body(entry):
                return _read_bare_body
        return None


def _read_http_pair(entry: JSON) -> Interaction:
    """Read an entry whose `request` and `response` each have headers and a body, as in HAR and VCR cassettes."""
    response = entry.get("response") or {}
    if events := response.get("sse_events"):  # claude-tap has the signatures of a stream only here.
        response = response | {"body": encode_events([event["data"] for event in events])}
    return build_interaction(entry["request"], response)


def _read_httpmock(entry: JSON) -> Interaction:
    return build_interaction(entry["when"], entry["then"])


def _read_compact_record(entry: JSON) -> Interaction:
    """Read a record of claude-tap's compact export, in which paths refer to shared values."""
    wrapper = entry["compact_record"]
    record = wrapper.get("record", wrapper)
    for reference in wrapper.get("__claude_tap_compact_record__", {}).get("refs", ()):
        *parents, key = (int(step) if step.isdigit() else step for step in reference["path"].split("/")[1:])
        reduce(lambda value, step: value[step], parents, record)[key] = entry["blobs"][reference["hash"]]["payload"]
    return _read_http_pair(record)


def _read_helicone(entry: JSON) -> Interaction:
    body = entry["request_body"]
    # The export of a stream lacks its thinking.
    response = None if body.get("stream") else entry.get("response_body")
    return _read_body_pair({"request": body, "response": response, "status": entry.get("response_status")})


def _read_bare_body(entry: JSON) -> Interaction:
    added = {key: entry[key] for key in ("headers", "response", "error") if key in entry}
    body = {key: value for key, value in entry.items() if key not in (*added, "conversation_id", "timestamp")}
    return _read_body_pair(added | {"request": body})


def _read_body_pair(entry: JSON) -> Interaction:
    """Read an entry whose `request` is the body itself. The URL, status and headers are keys of `entry`."""
    headers, body = entry.get("request_headers") or entry.get("headers"), entry["request"]
    request, response = entry | {"headers": headers, "body": None, "json": body}, _read_response(entry)
    if not any(map(entry.get, _URL_KEYS)) and bodies.is_request_body(body := _parse_object(body)):
        was_rejected = (response.get("status") or response.get("status_code")) == 400
        is_claude = not bodies.is_other_vendor(body)
        request |= bodies.build_request(body, headers, was_rejected=was_rejected) if is_claude else {"url": "/other"}
    return build_interaction(request, response)


def _read_response(entry: JSON) -> JSON:
    """Return the status, headers and body from the `response`, `sse` or `error` of `entry`."""
    response, status = _parse_object(entry.get("response")), entry.get("status") or entry.get("status_code")
    if isinstance(response, dict) and not response.keys().isdisjoint(("status", "status_code", "body")):
        return response
    if not response and (error := _parse_object(entry.get("error"))):
        response = error if isinstance(error, dict) and "error" in error else {"error": error}
    if isinstance(response, dict) and response.get("error"):
        error = response["error"] if isinstance(response["error"], dict) else {"message": str(response["error"])}
        response, status = response | {"error": error}, status or _infer_status(error)
    body = entry.get("sse") or response
    return {"status": status or (200 if body else 0), "headers": entry.get("response_headers"), "json": body}


def _infer_status(error: JSON) -> int:
    message = str(error.get("message"))
    if match := _STATUS_IN_ERROR.search(message):
        return int(match[1])
    default = 400 if message.startswith("messages.") or "ValidationException" in message else 500
    return next((code for code, name in ERROR_TYPES.items() if name == error.get("type")), default)


def _parse_object(value: Any) -> Any:
    """Return the JSON object that the string `value` contains, or else `value`."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value
