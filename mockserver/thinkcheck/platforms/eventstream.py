"""The frames of AWS's binary event stream (A101)."""

import struct
from collections.abc import Iterator
from zlib import crc32

CONTENT_TYPE = "application/vnd.amazon.eventstream"

_PRELUDE = struct.Struct(">III")
_CHECKSUM_SIZE = 4
_STRING_TYPE = 7
# The size of a header's value by its type. Bytes and strings have a length prefix.
_VALUE_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


def encode_event_frame(name: str, payload: bytes) -> bytes:
    return encode_frame(_encode_headers("event", name), payload)


def encode_exception_frame(name: str, payload: bytes) -> bytes:
    return encode_frame(_encode_headers("exception", name), payload)


def _encode_headers(message_type: str, name: str) -> bytes:
    """Return the headers of an "event" or "exception" frame, whose event or exception type is `name`."""
    headers = {f":{message_type}-type": name, ":content-type": "application/json", ":message-type": message_type}
    return b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", _STRING_TYPE, len(value)) + value.encode()
        for key, value in headers.items()
    )


def encode_frame(headers: bytes, payload: bytes) -> bytes:
    lengths = struct.pack(">II", _PRELUDE.size + len(headers) + len(payload) + _CHECKSUM_SIZE, len(headers))
    frame = lengths + _compute_checksum(lengths) + headers + payload
    return frame + _compute_checksum(frame)


def _compute_checksum(data: bytes) -> bytes:
    return crc32(data).to_bytes(_CHECKSUM_SIZE)


def is_event_stream(data: bytes) -> bool:
    return len(data) >= _PRELUDE.size and _compute_checksum(data[:8]) == data[8:12]


def read_frames(data: bytes) -> Iterator[tuple[dict[str, str], bytes]]:
    """Yield the string headers and the payload of each complete frame. Raise `ValueError` for a corrupt one."""
    start = 0
    while start + _PRELUDE.size <= len(data):
        size, headers_size, checksum = _PRELUDE.unpack_from(data, start)
        if checksum != crc32(data[start : start + 8]) or size < _PRELUDE.size + headers_size + _CHECKSUM_SIZE:
            raise ValueError(f"the event stream is corrupt at byte {start}")
        if start + size > len(data):
            return  # The stream is truncated.
        frame = data[start : start + size]
        if _compute_checksum(frame[:-_CHECKSUM_SIZE]) != frame[-_CHECKSUM_SIZE:]:
            raise ValueError(f"the event stream's frame at byte {start} fails its checksum")
        content = frame[_PRELUDE.size : -_CHECKSUM_SIZE]
        yield _read_headers(content[:headers_size]), content[headers_size:]
        start += size


def _read_headers(data: bytes) -> dict[str, str]:
    """Return the headers in `data` whose values are strings."""
    headers = {}
    while data:
        name, data = data[1 : 1 + data[0]], data[1 + data[0] :]
        if not data:
            raise ValueError("a header in the event stream has no value")
        if data[0] in _VALUE_SIZES:
            data = data[1 + _VALUE_SIZES[data[0]] :]
            continue
        end = 3 + int.from_bytes(data[1:3])
        if data[0] == _STRING_TYPE:
            headers[name.decode()] = data[3:end].decode()
        data = data[end:]
    return headers
