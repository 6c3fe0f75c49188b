"""Redact documents and images, which are replaced by a digest since their formats cannot be edited."""

import hashlib
import re
from base64 import b64decode
from collections.abc import Callable
from typing import NamedTuple

# With 16 hexadecimal digits appended, this is valid base64.
PLACEHOLDER_PREFIX = "REDACTEDdocument"

PLACEHOLDER = re.compile(rf"{PLACEHOLDER_PREFIX}[0-9a-f]{{16}}")
_IMAGE_HEADER = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP", re.DOTALL)
_UPLOADED_FILE = re.compile(rb"(?is)(\r\n(?:[^\r\n]+\r\n)*?content-disposition:[^\r\n]*filename.*?\r\n\r\n)(.*)(\r\n)")


def may_contain_attachment(json_text: bytes) -> bool:
    return b"base64" in json_text or b'"bytes"' in json_text


class AttachmentRedactor(NamedTuple):
    redact_text: Callable[[str], str]
    contains_secret: Callable[[str], bool]
    # Whether the user has named text to redact.
    has_rules: bool

    def redact_base64(self, encoded: str) -> str:
        """Return `encoded`, or a placeholder if its content may contain a secret."""
        if PLACEHOLDER.fullmatch(encoded):
            return encoded
        try:
            return self._create_placeholder(b64decode(encoded + "==")) or encoded
        except ValueError:
            return encoded

    def redact_multipart(self, body: bytes, boundary: bytes) -> bytes:
        """Replace each file in a multipart upload that may contain a secret."""
        parts = body.split(boundary)
        for index, part in enumerate(parts):
            match = _UPLOADED_FILE.fullmatch(part)
            if match and not match[2].startswith(PLACEHOLDER_PREFIX.encode()):
                placeholder = self._create_placeholder(match[2])
                parts[index] = match[1] + placeholder.encode() + match[3] if placeholder else part
        return boundary.join(parts)

    def _create_placeholder(self, content: bytes) -> str | None:
        text = content.decode(errors="replace")
        if "\ufffd" not in text and "\0" not in text and "%PDF-" not in text[:1024]:
            redacted = self.redact_text(text)
            if redacted == text:
                return None
            # The digest is then the same if a named secret has another value at replay.
            content = redacted.encode()
        # A search cannot show that a PDF or an archive lacks a text, which may be compressed or stored as glyph ids.
        elif not (self.has_rules and not _IMAGE_HEADER.match(content)) and not self.contains_secret(text):
            return None
        return PLACEHOLDER_PREFIX + hashlib.sha256(content).hexdigest()[:16]
