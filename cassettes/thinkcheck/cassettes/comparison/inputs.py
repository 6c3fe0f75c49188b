"""Read each side of a comparison, and reduce it to the fields that are in a prefix."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from thinkcheck.cassettes import decoding
from thinkcheck.cassettes.formats import files
from thinkcheck.cassettes.formats.bodies import encode_request
from thinkcheck.cassettes.interaction import CassetteError, SplitBody, split_body
from thinkcheck.cassettes.redaction.credentials import add_located_credentials
from thinkcheck.common.secrets import SecretFilter
from thinkcheck.pipeline.interfaces import MessagesRequest
from thinkcheck.wire.errors import ApiError

# A body, its JSON text, or the path of a file that contains it.
type RequestSource = Mapping[str, Any] | bytes | str | os.PathLike[str]

# A file name such as `[2027].json` is not JSON text.
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*["}]')
# An error in any other field would end the validation before the prefix check.
_PREFIX_FIELDS = ("model", "system", "tools", "messages", "mcp_servers", "context_management", "container")


class ComparedRequest(NamedTuple):
    # Its file, or else the name of its parameter.
    name: Path
    request: MessagesRequest
    body: SplitBody


def encode_source(source: RequestSource) -> bytes | str | os.PathLike[str]:
    """Return the bytes of `source`, or `source` itself if it is a path."""
    if isinstance(source, Mapping):
        return encode_request(source)
    is_json_text = isinstance(source, str) and _JSON_START.match(source)
    return str(source).encode(errors="backslashreplace") if is_json_text else source


def read_request(source: RequestSource, parameter: str, secret_filter: SecretFilter) -> ComparedRequest:
    """Raise `CassetteError` unless `source` contains exactly one Messages request, with its whole history."""
    source = encode_source(source)
    name = Path(f"`{parameter}`" if isinstance(source, bytes) else source)
    with files.naming_file(name):
        interactions = files.parse_recording(source if isinstance(source, bytes) else name.read_bytes()).interactions
        for interaction in interactions:
            add_located_credentials(interaction, secret_filter)
        requests = list(filter(None, map(decoding.decode_message_request, interactions)))
        if len(requests) != 1:
            advice = "; use `thinkcheck audit` for a log" if requests else ""
            raise CassetteError(f"it contains {len(requests)} Messages requests, not one{advice}")
        request = requests[0]
        if isinstance(request.body, ApiError):
            raise CassetteError(f"its platform rejects it ({request.body.message})")
        if (body := split_body(request.body)) is None:
            raise CassetteError("its body is not a valid JSON object")
        if b"previous_message_id" in body.other_fields.get("thread", b""):
            raise CassetteError("it continues a thread, and so lacks its history; use `thinkcheck audit` on the log")
    body = SplitBody({key: body.fields[key] for key in _PREFIX_FIELDS if key in body.fields} | {"max_tokens": b"1"})
    request = request._replace(body=bytes(body))
    return ComparedRequest(name, decoding.assume_headers(request), body)
