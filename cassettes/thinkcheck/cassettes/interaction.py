"""`Interaction`, the recorded HTTP request and response onto which every format is read."""

import gzip
import re
import zlib
from collections.abc import Container, Iterable, Sequence
from compression import zstd
from dataclasses import dataclass, field, replace
from io import BufferedIOBase, BytesIO
from itertools import accumulate, compress, pairwise
from operator import not_
from typing import Any, NamedTuple, Self

import msgspec

from thinkcheck.wire.codec import encode_json
from thinkcheck.wire.request import MAX_BODY_BYTES

Headers = dict[str, list[str]]

MAX_FILE_BYTES = 512 << 20
# The key of a recorded request. Recorders remove the real one.
ASSUMED_KEY = "dummy"
GZIP_MAGIC, ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"

_READ_SIZE = 1 << 20
_BROTLI_REQUIRED = "a body is compressed with Brotli, which requires `pip install 'brotli>=1.2'`"
_BOUNDARY = re.compile(rb"--[\w'()+,./:=?-]{8,70}(?=\r\n)")
_FIELDS_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ITEMS_DECODER = msgspec.json.Decoder(list[msgspec.Raw])


class CassetteError(ValueError):
    """A recording cannot be read or written. The message names the cause."""


class TruncatedDataError(CassetteError):
    """Compressed data ends early. `data` is what was decompressed up to that point."""

    def __init__(self, data: bytes) -> None:
        super().__init__("its compressed data is damaged (it is truncated)")
        self.data = data


class SplitBody(NamedTuple):
    """A JSON object split by field and by message, so that the requests of a conversation can share their history."""

    # Each value as encoded JSON. `messages` is a list of encoded messages.
    fields: dict[str, Any]
    # Whether a space follows each comma and colon, as in Python's default output.
    spaced: bool = False

    def __bytes__(self) -> bytes:
        comma, colon = (b", ", b": ") if self.spaced else (b",", b":")
        items: list[bytes] = []
        for name, value in self.fields.items():
            # The brackets are added to the first and last message, so that the others are copied only once.
            parts = [*value] or [b""] if isinstance(value, list) else [value]
            if isinstance(value, list):
                parts[0] = b"[" + parts[0]
                parts[-1] += b"]"
            parts[0] = encode_json(name) + colon + parts[0]
            items += parts
        if not items:
            return b"{}"
        items[0] = b"{" + items[0]
        items[-1] += b"}"
        return comma.join(items)

    @property
    def messages(self) -> list[bytes]:
        messages = self.fields.get("messages")
        return messages if isinstance(messages, list) else []

    @property
    def other_fields(self) -> dict[str, bytes]:
        return {name: value for name, value in self.fields.items() if isinstance(value, bytes)}


# No generated repr, since pytest prints arguments in a traceback and the headers contain the key.
@dataclass(slots=True, eq=False, repr=False)
class Interaction:
    method: str
    url: str
    request_headers: Headers
    request_body: bytes | SplitBody | None
    # 0 if there is no response yet, or none was recorded.
    status: int = 0
    response_headers: Headers = field(default_factory=dict)
    # The response body, as it arrived.
    chunks: list[bytes] = field(default_factory=list)
    reason: str | None = None
    # The other keys of a vcrpy response, such as `http_version`.
    extra: dict[str, Any] = field(default_factory=dict)
    # False if a recorder may have rewritten the request.
    is_verbatim: bool = True
    # What a log states about its order and its conversation. A cassette stores neither.
    timestamp: float | None = None
    conversation_id: str = ""

    @property
    def request_bytes(self) -> bytes:
        return decompress_body(bytes(self.request_body or b""), get_header(self.request_headers, "content-encoding"))

    @property
    def response_bytes(self) -> bytes:
        return decompress_body(b"".join(self.chunks), get_header(self.response_headers, "content-encoding"))

    @property
    def decompressed_chunks(self) -> list[bytes]:
        data = self.response_bytes
        return self.chunks if data == b"".join(self.chunks) else [data]

    def with_request_body(self, body: bytes | SplitBody) -> Self:
        return replace(self, request_body=body, request_headers=_remove_body_headers(self.request_headers))

    def with_response_chunks(self, chunks: list[bytes]) -> Self:
        return replace(self, chunks=chunks, response_headers=_remove_body_headers(self.response_headers))


def get_header(headers: Headers, name: str) -> str:
    """Return the comma-separated values of the lowercase `name`."""
    return ",".join(value for key, values in headers.items() if key.lower() == name for value in values)


def group_headers(pairs: Iterable[tuple[str, str]], excluded: Sequence[str]) -> Headers:
    """Return `pairs` by lowercase name, without the `excluded` names."""
    headers: Headers = {}
    for name, value in pairs:
        if name.lower() not in excluded:
            headers.setdefault(name.lower(), []).append(value)
    return headers


def _remove_body_headers(headers: Headers) -> Headers:
    return {key: values for key, values in headers.items() if key.lower() not in ("content-length", "content-encoding")}


def split_body(body: bytes | SplitBody | None) -> SplitBody | None:
    """Return None unless `body` is a JSON object."""
    if body is None or isinstance(body, SplitBody):
        return body
    try:
        fields: dict[str, Any] = {name: bytes(value) for name, value in _FIELDS_DECODER.decode(body).items()}
        if fields.get("messages", b"").startswith(b"["):
            fields["messages"] = list(map(bytes, _ITEMS_DECODER.decode(fields["messages"])))
    except ValueError, RecursionError:
        return None
    return SplitBody(fields, spaced=bool(fields) and body.startswith(b"{%b: " % encode_json(next(iter(fields)))))


def select_new_values(body: SplitBody, start: int, known_hashes: Container[int]) -> list[bytes]:
    """Return the fields of `body`, and its messages from the index `start`, whose hash is not in `known_hashes`."""
    values = [*body.messages[start:], *body.other_fields.values()]
    return list(compress(values, map(not_, map(known_hashes.__contains__, map(hash, values)))))


def split_chunks(data: bytes, sizes: Sequence[int]) -> list[bytes]:
    """Split `data` into chunks of `sizes`. If they do not add up to its length, the last chunk has the remainder."""
    offsets = sorted(offset for offset in accumulate(sizes[:-1]) if 0 <= offset < len(data))
    return [data[start:end] for start, end in pairwise([0, *offsets, len(data)])]


def find_boundary(body: bytes) -> bytes | None:
    """Return the delimiter of a multipart body, or None for any other body."""
    return match[0] if (match := _BOUNDARY.match(body)) else None


def decompress_body(data: bytes, encoding: str = "", limit: int = MAX_BODY_BYTES) -> bytes:
    """Decompress `data` according to its first bytes, since recorders often keep `encoding` on a decompressed body."""
    try:
        if data.startswith(GZIP_MAGIC):
            data = _read_limited(gzip.GzipFile(fileobj=BytesIO(data)), limit)
        elif data.startswith(ZSTD_MAGIC):
            data = _read_limited(zstd.ZstdFile(BytesIO(data)), limit)
        elif encoding == "deflate" and data.startswith(b"x"):
            data = zlib.decompressobj().decompress(data, limit + 1)
        elif encoding == "br" and not data.lstrip().startswith((b"{", b"[", b"event:", b"data:")):
            data = _decompress_brotli(data, limit)
        else:
            return data
    except (OSError, zlib.error, zstd.ZstdError) as error:
        raise CassetteError(f"its compressed data is damaged ({error})") from None
    if len(data) > limit:
        raise CassetteError(f"it unpacks to more than {limit >> 20} MB")
    return data


def _read_limited(file: BufferedIOBase, limit: int) -> bytes:
    """Stop once the output exceeds `limit` bytes. A single read would allocate `limit` bytes for any file."""
    output = BytesIO()
    try:
        with file:
            while output.tell() <= limit and (chunk := file.read1(_READ_SIZE)):
                output.write(chunk)
    except EOFError:
        raise TruncatedDataError(output.getvalue()) from None
    return output.getvalue()


def _decompress_brotli(data: bytes, limit: int) -> bytes:
    """Stop once the output exceeds `limit` bytes."""
    # Not a dependency: installing it changes the `accept-encoding` header of the user's HTTP clients.
    try:
        import brotli  # type: ignore[import-untyped]
    except ImportError:
        try:
            import brotlicffi as brotli  # type: ignore[import-not-found]
        except ImportError:
            raise CassetteError(_BROTLI_REQUIRED) from None
    decompressor, output = brotli.Decompressor(), BytesIO()
    if not hasattr(decompressor, "can_accept_more_data"):  # Earlier versions cannot limit their output.
        raise CassetteError(_BROTLI_REQUIRED)
    try:
        while output.tell() <= limit and not decompressor.is_finished():
            if not output.write(decompressor.process(data, output_buffer_limit=_READ_SIZE)):
                break
            data = b""
    except brotli.error as error:
        raise CassetteError(f"its compressed data is damaged ({error})") from None
    if output.tell() <= limit and not decompressor.is_finished():
        raise TruncatedDataError(output.getvalue())
    return output.getvalue()
