"""Replace the secrets in an interaction. Each value has its own placeholder, so the check still detects an edit."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote

from thinkcheck.cassettes.interaction import (
    CassetteError,
    Headers,
    Interaction,
    SplitBody,
    find_boundary,
    get_header,
    split_body,
)
from thinkcheck.cassettes.redaction import attachments, credentials
from thinkcheck.cassettes.redaction.bodies import BodyEditor, edit_json, rechunk_body
from thinkcheck.common import secrets
from thinkcheck.common.secrets import SECRET_FIELDS, STORED_PLACEHOLDER, SecretKind
from thinkcheck.mockserver.environment import DUMMY_KEY, get_environment_changes
from thinkcheck.wire.codec import JSON

Secret = str | re.Pattern[str] | Mapping[str, str]
Secrets = Secret | Iterable[Secret]

# A placeholder has only characters that need no escape in JSON, a URL's path or a tool's name.
_PLACEHOLDER_PREFIX = "REDACTED-"
_PLACEHOLDER = re.compile(rf"REDACTED-(?:text|match|credential|name)-\w+-|{attachments.PLACEHOLDER.pattern}")
_DATA_URL = re.compile(r"(?<=;base64,)[A-Za-z0-9+/]{16,}=*")
# Text that JSON encoders do not escape.
_UNESCAPED_TEXT = re.compile(r"[\w .@:~-]+", re.ASCII)
# Request fields that contain only numbers and enumerated values.
_FIXED_FIELDS = ("model", "max_tokens", "stream", "thinking", "anthropic_version", "anthropic_beta", "service_tier")


def has_placeholder(data: bytes) -> bool:
    return _PLACEHOLDER_PREFIX.encode() in data or attachments.PLACEHOLDER_PREFIX.encode() in data


def list_secrets(redact: Secrets) -> list[Secret]:
    return [redact] if isinstance(redact, str | re.Pattern | Mapping) else list(redact)


class Redactor:
    """Redacts the strings and patterns in `redact`, text that looks like a credential, and learned credentials."""

    def __init__(self, redact: Secrets = ()) -> None:
        self._placeholders: dict[str, str] = {}
        self._patterns: list[re.Pattern[str]] = []
        unnamed_count = 0
        for secret in list_secrets(redact):
            if isinstance(secret, Mapping):
                for name, value in secret.items():
                    if not re.fullmatch(r"\w+", name, re.ASCII):
                        raise ValueError("A name in `redact` may contain only letters, digits and `_`.")
                    self._add_literal(value, f"name-{name}")
            elif isinstance(secret, re.Pattern) and isinstance(secret.pattern, str):
                self._patterns.append(secret)
            else:
                unnamed_count += 1
                self._add_literal(secret, f"text-{unnamed_count}")
        self.has_rules = bool(self._placeholders or self._patterns)
        self.learned_secrets: list[str] = []
        # A value that this text contains unredacted is not learned, since replacing it would cause a miss.
        self.cassette_text = ""
        # The value that a replay restores for each placeholder. Learned credentials are never restored.
        self._originals = {placeholder: value for value, placeholder in self._placeholders.items()}
        self._attachments = attachments.AttachmentRedactor(self.text, self._contains_secret, self.has_rules)
        self._editor = BodyEditor(self.text, self._redact_base64)
        self._restorer = BodyEditor(self._restore_text, lambda encoded: self._originals.get(encoded, encoded))
        # The redacted form of each encoded message and top-level field.
        self._redacted_json: dict[bytes, bytes] = {}
        self._create_placeholder = lru_cache(maxsize=4096)(_create_hashed_placeholder)
        self._compile_literals()

    def _add_literal(self, value: object, label: str) -> None:
        if not isinstance(value, str) or not value.strip():
            raise ValueError("`redact` takes strings that are not blank, and compiled patterns.")
        self._placeholders.setdefault(value, f"{_PLACEHOLDER_PREFIX}{label}-")

    def _compile_literals(self) -> None:
        literals = sorted(self._placeholders, key=len, reverse=True)
        self._literal_pattern = re.compile("|".join(map(re.escape, literals))) if literals else None

    def learn_secrets(self, interaction: Interaction) -> None:
        """Redact the credentials in the headers, URL and MCP servers of `interaction` from all later text."""
        for secret in credentials.find_located_secrets(interaction):
            if secret.kind is SecretKind.COOKIE:
                for pair in () if secret.is_in_response else secret.value.split(";"):
                    self._learn_secret(pair.partition("=")[2])
            elif not secret.value.startswith("AWS4-"):  # A SigV4 signature is new on every request.
                self._learn_secret(secret.value)

    def learn_environment(self, environment: Mapping[str, str]) -> None:
        """Learn the Anthropic and cloud credentials in `environment`, which a tool may print."""
        for name in get_environment_changes("", environment).keys() & environment.keys():
            if re.search(r"_(KEY|TOKEN|SECRET|PASSWORD)(_ID)?$", name):
                self._learn_secret(environment[name])

    def _learn_secret(self, value: str) -> None:
        # A short word would occur in the conversation by chance.
        is_distinctive = len(value) >= 16 or (len(value) >= 8 and re.search(r"\d", value))
        if not is_distinctive or value == DUMMY_KEY or value in self._placeholders or _PLACEHOLDER_PREFIX in value:
            return
        placeholder = self._create_placeholder("credential", value)
        if value in self.cassette_text and placeholder not in self.cassette_text:
            return
        self._placeholders[value] = placeholder
        self.learned_secrets.append(value)
        self._compile_literals()
        encoded = value.encode() if _UNESCAPED_TEXT.fullmatch(value) else b""
        for data in list(self._redacted_json):
            if encoded in data or attachments.may_contain_attachment(data):
                del self._redacted_json[data]

    def text(self, text: str) -> str:
        """Return `text` redacted. Each step skips existing placeholders, so a new last step keeps cassettes valid."""
        replace_credential = partial(self._replace_value, "credential")
        if self._literal_pattern:
            text = _replace_matches(self._literal_pattern, self._placeholders.__getitem__, text)
        for pattern in secrets.select_patterns(text, secrets.BASE_PATTERNS):
            text = _replace_matches(pattern, replace_credential, text)
        for pattern in self._patterns:
            text = _edit_outside_placeholders(partial(pattern.sub, self._replace_user_match), text)
        for pattern in secrets.select_patterns(text, secrets.EXTENDED_PATTERNS):
            text = _replace_matches(pattern, replace_credential, text)
        return _replace_matches(_DATA_URL, self._redact_base64, text) if ";base64," in text else text

    def _replace_value(self, label: str, value: str) -> str:
        """Return the placeholder for `value`, and store `value` so that a replay can restore it."""
        placeholder = self._create_placeholder(label, value)
        self._originals[placeholder] = value
        return placeholder

    def _replace_user_match(self, match: re.Match[str]) -> str:
        return match[0] and self._replace_value("match", match[0])

    def _contains_secret(self, text: str) -> bool:
        patterns = filter(None, [self._literal_pattern, *self._patterns])
        return any(pattern.search(text) for pattern in patterns) or bool(secrets.find_credentials(text))

    def _redact_base64(self, encoded: str) -> str:
        redacted = self._attachments.redact_base64(encoded)
        if redacted != encoded:
            self._originals[redacted] = encoded
        return redacted

    def redact_request(self, interaction: Interaction) -> Interaction:
        """Return `interaction` with its URL and request body redacted. The caller must redact its headers."""
        original = interaction.request_body
        original = interaction.request_bytes if isinstance(original, bytes) else original
        if body := split_body(original):
            if (redacted_body := self._redact_fields(body)) != body:
                interaction = interaction.with_request_body(redacted_body)
        elif original and (redacted_data := self._redact_raw_body(bytes(original))) != original:
            interaction = interaction.with_request_body(redacted_data)
        return replace(interaction, url=self._redact_url(interaction.url))

    def redact_interaction(self, interaction: Interaction) -> Interaction:
        """Return `interaction` without secrets. `SignatureRedactor` must still process it before it is stored."""
        redacted, original_chunks = self.redact_request(interaction), interaction.decompressed_chunks
        chunks = self._editor.edit_chunks(original_chunks)
        if (body := split_body(b"".join(original_chunks))) and not SECRET_FIELDS.isdisjoint(body.fields):
            chunks = rechunk_body(chunks, bytes(self._redact_fields(body)))
        if chunks != original_chunks:
            redacted = redacted.with_response_chunks(chunks)
        return replace(
            redacted,
            request_headers=self.redact_headers(redacted.request_headers),
            response_headers=self.redact_headers(redacted.response_headers),
            extra={key: self._redact_url(value) if key == "url" else value for key, value in redacted.extra.items()},
        )

    def redact_stored(self, interaction: Interaction) -> Interaction:
        """Redact a loaded interaction as a live one would be. An earlier version may have redacted less."""
        try:
            redacted = self.redact_interaction(interaction)
        except CassetteError:
            return interaction
        return replace(redacted, request_body=self.intern_body(redacted.request_body))

    def redact_headers(self, headers: Headers) -> Headers:
        return {
            name: values if name.lower().startswith(("anthropic-", "content-")) else list(map(self.text, values))
            for name, values in credentials.remove_secret_headers(headers).items()
        }

    def redact_metadata(self, metadata: JSON) -> JSON:
        return dict(self._editor.edit_value(metadata, is_user_data=True))

    def intern_body(self, redacted_body: bytes | SplitBody | None) -> bytes | SplitBody | None:
        """Split `redacted_body` into the objects that earlier bodies use, so that a history is in memory only once."""
        body = split_body(redacted_body)
        return self._redact_fields(body) if body else redacted_body or None

    def _redact_raw_body(self, body: bytes) -> bytes:
        body = self._editor._replace(edit_text=lambda text: self.text(credentials.redact_form(text))).edit_bytes(body)
        boundary = find_boundary(body)
        return self._attachments.redact_multipart(body, boundary) if boundary else body

    def _redact_url(self, url: str) -> str:
        url = credentials.redact_url(url)
        for value, placeholder in list(self._placeholders.items()):
            url = url.replace(quote(value, safe="", errors="replace"), placeholder)
        # A pattern must not change the route.
        route, separator, query = url.partition("?")
        return route + separator + self.text(query)

    def _redact_fields(self, body: SplitBody) -> SplitBody:
        fields, get_cached = dict(body.fields), self._redacted_json.get
        for name, value in body.fields.items():
            if isinstance(value, list):
                fields[name] = [get_cached(message) or self._redact_json(message) for message in value]
            elif name in SECRET_FIELDS and value.startswith(b'"'):
                fields[name] = b'"%b"' % STORED_PLACEHOLDER.encode()
            elif name not in _FIXED_FIELDS:
                value = edit_json(value, _redact_mcp_servers) if name == "mcp_servers" else value
                fields[name] = get_cached(value) or self._redact_json(value)
        return body._replace(fields=fields)

    def _redact_json(self, data: bytes) -> bytes:
        """Redact and cache one encoded message or field."""
        try:
            redacted = edit_json(data, self._editor.edit_value)
        except ValueError, RecursionError:
            redacted = self._editor.edit_bytes(data)
        self._redacted_json[data] = redacted
        return redacted

    def restore_response(self, interaction: Interaction) -> Interaction:
        """Return `interaction` with the known values in place of the placeholders in its response."""
        if not self._originals or get_header(interaction.response_headers, "content-encoding"):
            return interaction
        return replace(interaction, chunks=self._restorer.edit_chunks(interaction.chunks))

    def restore_message(self, message: JSON) -> JSON:
        return dict(self._restorer.edit_value(message)) if self._originals else message

    def _restore_text(self, text: str) -> str:
        return _PLACEHOLDER.sub(lambda match: self._originals.get(match[0], match[0]), text)


def _create_hashed_placeholder(label: str, value: str) -> str:
    """The hash is slow on purpose, since a match of the user's pattern may be guessable."""
    digest = hashlib.scrypt(value.encode(errors="replace"), salt=b"thinkcheck", n=1 << 12, r=8, p=1, dklen=5)
    return f"{_PLACEHOLDER_PREFIX}{label}-{digest.hex()}-"


def _replace_matches(pattern: re.Pattern[str], get_placeholder: Callable[[str], str], text: str) -> str:
    return _edit_outside_placeholders(partial(secrets.replace_matches, pattern, get_placeholder), text)


def _edit_outside_placeholders(edit_text: Callable[[str], str], text: str) -> str:
    """Apply `edit_text` to the text between placeholders, which makes redaction idempotent."""
    if STORED_PLACEHOLDER not in text:
        return edit_text(text)
    parts, placeholders = _PLACEHOLDER.split(text), [*_PLACEHOLDER.findall(text), ""]
    return "".join(edit_text(part) + placeholder for part, placeholder in zip(parts, placeholders, strict=True))


def _redact_mcp_servers(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_redact_mcp_servers, value))
    if not isinstance(value, dict):
        return value
    url = {"url": credentials.redact_url(value["url"])} if isinstance(value.get("url"), str) else {}
    return value | url | ({"authorization_token": STORED_PLACEHOLDER} if value.get("authorization_token") else {})
