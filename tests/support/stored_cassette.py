"""The conversation in tests/cassettes/stored/version_0_1.json, which thinkcheck 0.1.0 recorded from its own mock."""

import re
from base64 import b64encode

from support.client import Chat, text_block, user_message

REDACT = ["Jane Doe", re.compile(r"hmac=\w+")]

_SESSION_ID = "7d1c9a52-3be4-4f16"
_URL = (
    "https://example.com/a.png?sig=9f8e7d6c5b4a3210&hmac=0f1e2d3c4b5a69788796"
    "&X-Amz-Credential=AKIAQ3EGRW7ZP2LMN4XY%2F20270108%2Fs3&X-Amz-Signature=00112233445566778899"
)


def send_conversation(server):
    """Version 0.1.0 stored `sig`, the session id and the document, and redacted the other values."""
    source = {"type": "base64", "media_type": "application/pdf", "data": b64encode(b"%PDF-1.4 (Jane Doe)").decode()}
    chat = Chat(server, system=f"Session {_SESSION_ID}", headers={"x-sessionid": _SESSION_ID})
    chat.messages = [user_message([{"type": "document", "source": source}, text_block("Summarize")])]
    chat.add_turns(1).messages[-1] = user_message(f"Jane Doe sent {_URL}")
    chat.add_turns(1)
