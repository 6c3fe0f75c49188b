"""Replace the signatures that follow redacted text, since they may contain that text in encrypted form."""

import json
import re
from base64 import b64decode
from collections.abc import Iterable, Iterator
from typing import Any

from thinkcheck.cassettes.decoding import decode_response
from thinkcheck.cassettes.interaction import Interaction, split_body
from thinkcheck.cassettes.redaction.bodies import rechunk_body, replace_strings
from thinkcheck.cassettes.redaction.redactor import has_placeholder
from thinkcheck.cassettes.signatures import redact_signature

_ANY_SIGNATURE = re.compile(rb'(?:"signature"|"redacted_thinking", ?"data"): ?"([\w+/=-]+)"')
# Stored in cassettes. A mock signature in a `compaction` block would be checked as one that the mock had issued.
_OTHER_VALUE_PREFIX = "masked"


class SignatureRedactor:
    """Takes redacted interactions in recording order. Content is tainted if it contains or follows a placeholder."""

    def __init__(self) -> None:
        # The stored value for each signature, which is the signature itself unless it was tainted when first seen.
        self._replacements: dict[str, str] = {}
        # The stored form of each message, and whether it has a placeholder.
        self._messages: dict[bytes, tuple[bytes, bool]] = {}
        self._tainted_message_ids: set[bytes] = set()
        self._has_tainted_content = False

    def redact_signatures(self, interaction: Interaction) -> Interaction:
        """Replace the signatures that follow redacted content. Pass the interactions in their recorded order."""
        body = split_body(interaction.request_body)
        if body is None or not (body.messages or "thread" in body.fields):
            request_data, response_data = interaction.request_bytes, interaction.response_bytes
            self._has_tainted_content |= has_placeholder(request_data) or has_placeholder(response_data)
            if (redacted_data := self._redact_unparsed(request_data)) != request_data:
                interaction = interaction.with_request_body(redacted_data)
            return _replace_response(interaction, self._redact_unparsed(response_data))
        is_tainted = any(has_placeholder(body.fields.get(name, b"")) for name in ("system", "tools", "toolConfig"))
        is_tainted |= any(message_id in body.fields.get("thread", b"") for message_id in self._tainted_message_ids)
        messages = []
        for message in body.messages:
            stored, is_redacted = self._messages.get(message) or self._redact_message(message, is_tainted)
            messages.append(stored)
            is_tainted |= is_redacted
        if messages != body.messages:
            interaction = interaction.with_request_body(body._replace(fields=body.fields | {"messages": messages}))
        return self._redact_response(interaction, is_tainted)

    def _redact_message(self, message: bytes, is_tainted: bool) -> tuple[bytes, bool]:
        is_redacted = has_placeholder(message)
        try:
            stored = self._replace_signatures(message, _find_signatures(json.loads(message)), is_tainted or is_redacted)
        except ValueError, RecursionError:
            stored = message
        self._messages[message] = stored, is_redacted
        return stored, is_redacted

    def _redact_response(self, interaction: Interaction, is_tainted: bool) -> Interaction:
        message = decode_response(interaction).message
        is_tainted = is_tainted or has_placeholder(json.dumps(message).encode())
        self._has_tainted_content |= is_tainted
        if message is None:
            data = self._redact_unparsed(interaction.response_bytes) if is_tainted else None
            return interaction if data is None else _replace_response(interaction, data)
        if is_tainted:
            self._tainted_message_ids.add(json.dumps(message.get("id")).encode())
        data = self._replace_signatures(interaction.response_bytes, _find_signatures(message), is_tainted)
        return _replace_response(interaction, data)

    def _redact_unparsed(self, data: bytes) -> bytes:
        """Replace every signature in a batch, its results or a damaged stream, once any content is tainted."""
        signatures = _ANY_SIGNATURE.findall(data) if self._has_tainted_content and b"thinking" in data else []
        return self._replace_signatures(data, [(signature.decode(), True) for signature in signatures], is_tainted=True)

    def _replace_signatures(self, data: bytes, signatures: Iterable[tuple[str, bool]], is_tainted: bool) -> bytes:
        changes = {}
        for signature, is_thinking in signatures:
            if signature not in self._replacements:
                self._replacements[signature] = _create_replacement(signature, is_thinking) if is_tainted else signature
            if self._replacements[signature] != signature:
                changes[signature] = self._replacements[signature]
        return replace_strings(data, changes) if changes else data


def _replace_response(interaction: Interaction, data: bytes) -> Interaction:
    if data == interaction.response_bytes:
        return interaction
    return interaction.with_response_chunks(rechunk_body(interaction.chunks, data))


def _create_replacement(signature: str, is_thinking: bool) -> str:
    if is_thinking:
        return redact_signature(signature)
    if signature.startswith(_OTHER_VALUE_PREFIX):
        return signature
    return _OTHER_VALUE_PREFIX + redact_signature(signature)[-66:]


def _find_signatures(message: Any) -> Iterator[tuple[str, bool]]:
    """Yield each encrypted value in `message`, with whether it belongs to a thinking block."""
    content = message.get("content") if isinstance(message, dict) else None
    for block in content if isinstance(content, list) else ():
        match block:
            case (
                {"type": "thinking", "signature": str(value)}
                | {"type": "redacted_thinking", "data": str(value)}
                | {"reasoningContent": {"reasoningText": {"signature": str(value)}}}
            ) if value:
                yield value, True
            case {"reasoningContent": {"redactedContent": str(value)}} if value:
                yield b64decode(value).decode(errors="replace"), True
            case {"type": "advisor_tool_result", "content": {"encrypted_content": str(value)}} if value:
                yield value, False
            case {"type": "compaction"}:
                values = (block.get(name) for name in ("signature", "encrypted_content"))
                yield from ((value, False) for value in values if value and isinstance(value, str))
