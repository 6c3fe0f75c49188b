"""thinkcheck's cassette format: JSON in which a request refers to the earlier request whose history it repeats.

It is lossless. A body is stored as JSON only if reformatting restores its bytes, and otherwise as text or base64.
"""

import re
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec import Raw

from thinkcheck.cassettes.interaction import CassetteError, Interaction, SplitBody, get_header, split_body, split_chunks
from thinkcheck.wire.codec import encode_json
from thinkcheck.wire.request import MAX_BODY_BYTES
from thinkcheck.wire.schema import MAX_MESSAGES

VERSION = 1
VERSION_KEY = "thinkcheck_cassette"
# Follows the last exchange.
TRAILER = b"\n]\n}\n"

_HEADER = b'{\n"%b": %d,\n' % (VERSION_KEY.encode(), VERSION)
# As a field, "=3" is that field of exchange 3. As a message, "=3[0:7]" is its first seven messages.
_REFERENCE = re.compile(rb'"=(\d{1,9})(?:\[(\d{1,9}):(\d{1,9})\])?"')
_MIN_REFERENCED_BYTES = 200
# References can expand exponentially. These limits still admit a request that the API rejected for its size.
_MAX_EXPANDED_MESSAGES, _MAX_EXPANDED_BYTES = 10 * MAX_MESSAGES, 2 * MAX_BODY_BYTES
_EVENT_END = re.compile(r"(?<=\n\n)")


class _HttpMessage(msgspec.Struct, omit_defaults=True, kw_only=True, forbid_unknown_fields=True):
    headers: dict[str, str | list[str]] = {}
    spaced: bool = False
    text: str | None = None
    base64: bytes | None = None

    @property
    def header_lists(self) -> dict[str, list[str]]:
        return {name: [value] if isinstance(value, str) else value for name, value in self.headers.items()}

    @property
    def raw_body(self) -> bytes | None:
        return self.base64 if self.text is None else self.text.encode()


class _Request(_HttpMessage, kw_only=True):
    json: dict[str, Raw] | None = None


class _Response(_HttpMessage, kw_only=True):
    json: Raw = Raw()
    events: list[str] | None = None
    # The size of each chunk in bytes. They share one line, since they change with timing.
    chunks: str = ""
    extra: dict[str, Any] = {}


class _Exchange(msgspec.Struct, forbid_unknown_fields=True):
    id: int
    method: str
    uri: str
    request: _Request
    status: int
    reason: str | None
    response: _Response


class _Version(msgspec.Struct):
    thinkcheck_cassette: int


class _Cassette(msgspec.Struct, forbid_unknown_fields=True):
    thinkcheck_cassette: Literal[1]
    exchanges: list[_Exchange]
    metadata: dict[str, Any] = {}


class Writer:
    """Encodes each exchange once, so that a recording can be saved as it grows."""

    def __init__(self, interactions: Iterable[Interaction] = ()) -> None:
        self._encoded_exchanges: list[bytes] = []
        # The id of the first exchange that has each field name and value.
        self._field_sources: dict[tuple[str, bytes], int] = {}
        # The exchange id and the index at which each message last occurred.
        self._message_locations: dict[bytes, tuple[int, int]] = {}
        self._messages_by_id: dict[int, list[bytes]] = {}
        self._interned_messages: dict[bytes, bytes] = {}
        for interaction in interactions:
            self.add_interaction(interaction)

    def add_interaction(self, item: Interaction) -> None:
        exchange_id = len(self) + 1
        request, response = self._encode_request(item, exchange_id), _encode_response(item)
        exchange = _Exchange(exchange_id, item.method, item.url, request, item.status, item.reason, response)
        self._encoded_exchanges.append(msgspec.json.format(encode_json(exchange), indent=1))

    def dump(self, metadata: dict[str, Any] | None = None) -> bytes:
        header = _HEADER
        if metadata:
            header += b'"metadata": %b,\n' % msgspec.json.format(encode_json(metadata), indent=1)
        return b'%b"exchanges": [\n%b%b' % (header, b",\n".join(self._encoded_exchanges), TRAILER)

    def dump_tail(self, saved_count: int) -> bytes:
        """Return what replaces `TRAILER` in a file that has the first `saved_count` exchanges, at least one."""
        return b",\n".join([b"", *self._encoded_exchanges[saved_count:]]) + TRAILER

    def __len__(self) -> int:
        return len(self._encoded_exchanges)

    def _encode_request(self, interaction: Interaction, exchange_id: int) -> _Request:
        headers, original = _flatten_headers(interaction.request_headers), interaction.request_body
        body = split_body(original)
        if body is None or not self._can_store_as_json(body, original):
            return _Request(headers=headers, **({} if original is None else _encode_raw_body(bytes(original))))
        fields = {}
        for name, value in body.fields.items():
            if isinstance(value, list):
                value = b"[%b]" % b",".join(self._encode_messages(value, exchange_id))
            elif len(value) >= _MIN_REFERENCED_BYTES:
                source_id = self._field_sources.setdefault((name, value), exchange_id)
                value = value if source_id == exchange_id else b'"=%d"' % source_id
            fields[name] = Raw(value)
        return _Request(headers=headers, spaced=body.spaced, json=fields)

    def _can_store_as_json(self, body: SplitBody, original: bytes | SplitBody | None) -> bool:
        """Return True if loading `body` would restore `original`. The whitespace of a `SplitBody` may change."""
        values = [message for message in body.messages if message not in self._message_locations]
        values += body.other_fields.values()
        if any(_REFERENCE.fullmatch(value) or not _is_utf8(value) for value in values):
            return False
        if isinstance(original, SplitBody):
            return True
        # A known message has passed this test, but possibly with the other value of `spaced`.
        values += body.messages[:1]
        return bytes(body) == original and all(_format_json(value, body.spaced) == value for value in values)

    def _encode_messages(self, messages: list[bytes], exchange_id: int) -> list[bytes]:
        """Return `messages` with a reference in place of each run that an earlier exchange has."""
        messages = list(map(self._interned_messages.setdefault, messages, messages, strict=True))
        items, index = [], 0
        while index < len(messages):
            source_id, start = self._message_locations.get(messages[index], (0, 0))
            length = _count_identical(self._messages_by_id[source_id][start:], messages[index:]) if source_id else 0
            items.append(b'"=%d[%d:%d]"' % (source_id, start, start + length) if length else messages[index])
            index += length or 1
        self._messages_by_id[exchange_id] = messages
        # In reverse, so that a repeated message maps to its first index, where the longest run starts.
        self._message_locations |= {messages[index]: (exchange_id, index) for index in reversed(range(len(messages)))}
        return items


def _count_identical(first: list[bytes], second: list[bytes]) -> int:
    """Return how many leading items of `first` and `second` are the same objects."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (left, right) in pairs if left is not right), min(len(first), len(second)))


def _format_json(value: bytes | Raw, spaced: bool) -> bytes:
    return msgspec.json.format(bytes(value), indent=0 if spaced else -1)


def _is_utf8(data: bytes) -> bool:
    return data.isascii() or data.decode(errors="replace").encode() == data


def _encode_raw_body(data: bytes) -> dict[str, Any]:
    return {"text": data.decode()} if _is_utf8(data) else {"base64": data}


def _flatten_headers(headers: dict[str, list[str]]) -> dict[str, str | list[str]]:
    return {name: values[0] if len(values) == 1 else values for name, values in headers.items()}


def _encode_response(interaction: Interaction) -> _Response:
    data, chunks = b"".join(interaction.chunks), interaction.chunks
    fields = _encode_raw_body(data) if chunks else {}
    if "text" in fields and data.startswith((b"event:", b"data:")):
        fields = {"events": list(filter(None, _EVENT_END.split(fields["text"])))}
    elif "text" in fields and (body := split_body(data)) and _format_json(data, body.spaced) == data:
        fields = {"json": Raw(data), "spaced": body.spaced}
    headers, sizes = _flatten_headers(interaction.response_headers), " ".join(str(len(chunk)) for chunk in chunks)
    return _Response(headers=headers, chunks=sizes if len(chunks) > 1 else "", extra=interaction.extra, **fields)


def repair_tail(data: bytes) -> bytes:
    """Drop an exchange that a crash left half written. `Writer` ends each with a brace at the start of a line."""
    is_closed = re.search(rb"\n\]\s*\}\s*\Z", data[-16:])
    end = -1 if is_closed or not data.startswith(_HEADER) else data.rfind(b"\n}")
    return data[: end + 2] + TRAILER if end > 0 else data


def load_cassette(data: bytes) -> tuple[list[Interaction], dict[str, Any]]:
    """Return the interactions and vcrpy's metadata."""
    try:
        version = msgspec.json.decode(data, type=_Version).thinkcheck_cassette
        if version != VERSION:
            raise CassetteError(f"it has format {version}, and this thinkcheck reads {VERSION}; upgrade it")
        cassette = msgspec.json.decode(data, type=_Cassette)
        bodies_by_id: dict[int, SplitBody] = {}
        return [_decode_exchange(exchange, bodies_by_id) for exchange in cassette.exchanges], cassette.metadata
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise CassetteError(f"it is a damaged thinkcheck cassette ({error})") from None


def _decode_exchange(exchange: _Exchange, bodies_by_id: dict[int, SplitBody]) -> Interaction:
    """Resolve the references of `exchange` in `bodies_by_id`, and add its own request body there."""
    request, response = exchange.request, exchange.response
    body: bytes | SplitBody | None = request.raw_body
    if request.json is not None:
        fields = {name: _decode_field(name, raw, request.spaced, bodies_by_id) for name, raw in request.json.items()}
        body = bodies_by_id[exchange.id] = SplitBody(fields, request.spaced)
    interaction = Interaction(exchange.method, exchange.uri, request.header_lists, body, exchange.status)
    interaction.response_headers, interaction.reason = response.header_lists, exchange.reason
    # `Recorder` stores no length. One that is present came from another recorder, which may have rewritten the body.
    length = get_header(interaction.request_headers, "content-length")
    interaction.is_verbatim, interaction.extra = not length or length == str(len(bytes(body or b""))), response.extra
    data = _format_json(response.json, response.spaced) if response.json else response.raw_body
    if response.events is not None:
        data = "".join(response.events).encode()
    if data is not None:
        interaction.chunks = split_chunks(data, list(map(int, re.findall(r"\d{1,9}", response.chunks))))
    return interaction


def _decode_field(name: str, value: Raw, spaced: bool, bodies_by_id: dict[int, SplitBody]) -> bytes | list[bytes]:
    data = bytes(value)
    if name != "messages" or not data.startswith(b"["):
        return _resolve_reference(name, data, bodies_by_id) or _format_json(data, spaced)
    messages: list[bytes] = []
    size = 0
    for item in map(bytes, msgspec.json.decode(data, type=list[Raw])):
        expanded = _resolve_reference(name, item, bodies_by_id) or [_format_json(item, spaced)]
        messages += expanded
        size += sum(map(len, expanded))
        if len(messages) > _MAX_EXPANDED_MESSAGES or size > _MAX_EXPANDED_BYTES:
            limits = f"{_MAX_EXPANDED_MESSAGES:,} messages or {_MAX_EXPANDED_BYTES:,} bytes"
            raise CassetteError(f"the references of a request expand to more than {limits}")
    return messages


def _resolve_reference(name: str, value: bytes, bodies_by_id: dict[int, SplitBody]) -> Any:
    """Return the field or the messages to which `value` refers, or None if it is not a reference."""
    if not (reference := _REFERENCE.fullmatch(value)):
        return None
    source_id, start, end = reference.groups()
    source = bodies_by_id.get(int(source_id), SplitBody({}))
    if start is None and name != "messages" and name in source.fields:
        return source.fields[name]
    if start and name == "messages" and int(start) < int(end) <= len(source.messages):
        return source.messages[int(start) : int(end)]
    raise CassetteError(f"a request's `{name}` refers to {value.decode()}, which is not in the file; record it again")
