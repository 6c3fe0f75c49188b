"""Save the exchanges with the upstream as a cassette, for a bug report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from thinkcheck.binding.diff import MISMATCH_HEADER
from thinkcheck.cassettes.formats import files, native
from thinkcheck.cassettes.interaction import CassetteError, Headers, Interaction
from thinkcheck.cassettes.redaction.redactor import Redactor

# The other headers contain the key, or identify the organization.
_SAVED_HEADERS = ("anthropic-version", "anthropic-beta", "content-type", "request-id", MISMATCH_HEADER)


def check_cassette_path(path: Path) -> None:
    """Raise `CassetteError` unless a new file can be written at `path`."""
    files.check_writable(path)
    if path.exists():
        raise CassetteError(f"{path} already exists. Delete it or choose another path.")


def save_cassette(path: Path, interactions: Sequence[Interaction], redactor: Redactor) -> None:
    writer = native.Writer()
    for interaction in interactions:
        redactor.learn_secrets(interaction)
    for redacted in map(redactor.redact_interaction, interactions):
        request_headers, response_headers = map(_select_headers, (redacted.request_headers, redacted.response_headers))
        writer.add_interaction(replace(redacted, request_headers=request_headers, response_headers=response_headers))
    files.write_atomically(path, writer.dump())


def _select_headers(headers: Headers) -> Headers:
    return {name: values for name, values in headers.items() if name.lower() in _SAVED_HEADERS}
