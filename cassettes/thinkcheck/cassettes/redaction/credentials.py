"""Find, remove and report the credentials in an interaction's headers, URL and MCP servers."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from thinkcheck.cassettes.interaction import CassetteError, Headers, Interaction, select_new_values, split_body
from thinkcheck.common import secrets
from thinkcheck.common.secrets import (
    SECRET_FIELDS,
    STORED_PLACEHOLDER,
    SecretKind,
    classify_header,
    is_secret_parameter,
)
from thinkcheck.common.text import count_common_prefix, escape_text, truncate_text
from thinkcheck.findings import Finding, causes
from thinkcheck.wire.codec import decode_json
from thinkcheck.wire.errors import ApiError

_USER_INFO = re.compile(r"(?<=://)[^/?#@]*@")
_PARAMETER = re.compile(r"(?<![^?&])([^?&=#]+)=([^&#]*)")
_MAX_LISTED_LOCATIONS = 5
_MAX_SCANNED_HASHES = 200_000


class LocatedSecret(NamedTuple):
    """A value that is secret because of its location, whatever its form."""

    # A noun phrase, only for display.
    location: str
    value: str
    kind: SecretKind = SecretKind.CREDENTIAL
    is_in_response: bool = False


def find_located_secrets(interaction: Interaction) -> Iterator[LocatedSecret]:
    for is_response, headers in ((False, interaction.request_headers), (True, interaction.response_headers)):
        for name, values in headers.items():
            if kind := classify_header(name):
                location = f"the {'response' if is_response else 'request'} header `{name.lower()}`"
                for value in values:
                    yield LocatedSecret(location, secrets.strip_auth_scheme(value), kind, is_response)
    if user := _USER_INFO.search(interaction.url):
        yield LocatedSecret("the URL's password", unquote(user[0][:-1].rpartition(":")[2]))
    for name, value in _PARAMETER.findall(interaction.url.partition("?")[2]):
        if is_secret_parameter(name, value):
            yield LocatedSecret(f"the URL's `{name}`", unquote(value))
    if (body := split_body(interaction.request_body)) and "mcp_servers" in body.fields:
        try:
            servers = decode_json(body.fields["mcp_servers"])
        except ApiError, RecursionError:
            return
        for server in servers if isinstance(servers, list) else ():
            if isinstance(server, dict) and isinstance(token := server.get("authorization_token"), str):
                yield LocatedSecret("an MCP server's `authorization_token`", token)


def add_located_credentials(interaction: Interaction, secret_filter: secrets.SecretFilter) -> None:
    """Make `secret_filter` redact the credentials of `interaction`, which may recur in a text and match no pattern."""
    for secret in find_located_secrets(interaction):
        if secret.kind is SecretKind.CREDENTIAL:
            secret_filter.add_secret(secret.value)


def remove_secret_headers(headers: Headers) -> Headers:
    """Return `headers` without the secret ones. A header that another recorder has redacted is retained."""
    return {
        name: values
        for name, values in headers.items()
        if not classify_header(name) or all(STORED_PLACEHOLDER in value.upper() and len(value) < 24 for value in values)
    }


def redact_url(url: str) -> str:
    base, separator, query = _USER_INFO.sub("", url).partition("?")
    redacted_query = _PARAMETER.sub(
        lambda pair: f"{pair[1]}={STORED_PLACEHOLDER}" if is_secret_parameter(*pair.groups()) else pair[0], query
    )
    return base + separator + redacted_query


def redact_form(form: str) -> str:
    return _PARAMETER.sub(lambda pair: f"{pair[1]}={STORED_PLACEHOLDER}" if pair[1] in SECRET_FIELDS else pair[0], form)


class CredentialScanner:
    """Builds an audit's `credential-found` notes: one per kind of secret, with locations and never values."""

    def __init__(self) -> None:
        self._locations: defaultdict[SecretKind, dict[str, None]] = defaultdict(dict)
        self._request_numbers: defaultdict[SecretKind, set[int]] = defaultdict(set)
        # Hashes of the messages and fields that have been searched. Every request repeats its history.
        self._scanned_hashes: set[int] = set()
        self._last_messages: list[bytes] = []

    def scan_interaction(self, interaction: Interaction, request_number: int) -> None:
        located_secrets = list(find_located_secrets(interaction))
        bodies = {"a request's body": self._get_new_content(interaction)}
        with contextlib.suppress(CassetteError):
            bodies["a response's body"] = interaction.response_bytes
        for location, body in bodies.items():
            values = secrets.find_credentials(body.decode(errors="replace"))
            located_secrets += [LocatedSecret(location, value) for value in values]
        for secret in located_secrets:
            if not secrets.is_dummy_value(secret.value):
                self._locations[secret.kind][truncate_text(secret.location)] = None
                self._request_numbers[secret.kind].add(request_number)

    def _get_new_content(self, interaction: Interaction) -> bytes:
        if not (body := split_body(interaction.request_body)):
            return interaction.request_bytes
        if len(self._scanned_hashes) > _MAX_SCANNED_HASHES:
            self._scanned_hashes.clear()
        shared_count, self._last_messages = count_common_prefix(self._last_messages, body.messages), body.messages
        new_values = select_new_values(body, shared_count, self._scanned_hashes)
        self._scanned_hashes.update(map(hash, new_values))
        names = {value: name for name, value in body.other_fields.items()}
        # Some fields are secret because of their name.
        return b"\n".join(b'"%b":%b' % (names.get(value, "").encode(), value) for value in new_values)

    def build_notes(self) -> Iterator[Finding]:
        for kind, locations in self._locations.items():
            listed_locations = list(locations)[:_MAX_LISTED_LOCATIONS]
            if omitted_count := len(locations) - len(listed_locations):
                listed_locations.append(f"and {omitted_count} more")
            can_be_revoked = kind is SecretKind.CREDENTIAL
            yield Finding(
                kind="note",
                cause=causes.CREDENTIAL_FOUND.name,
                request=min(self._request_numbers[kind]),
                path="",
                message=escape_text(f"{kind.value} is in {', '.join(listed_locations)}"),
                fix=causes.CREDENTIAL_FOUND.fix if can_be_revoked else "filter it out of the recording.",
                occurrences=len(self._request_numbers[kind]),
            )
