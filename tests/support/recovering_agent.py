"""A streaming agent that retries after any fault. With `--keep-partial`, it resends interrupted replies."""

import http.client
import os
import sys
from types import SimpleNamespace

from client import Response, assistant_message, post_messages, user_message

mock, messages = SimpleNamespace(url=os.environ["ANTHROPIC_BASE_URL"]), [user_message("Hi")]
for _ in range(6):
    try:
        events = post_messages(mock, messages, stream=True).events
    except http.client.IncompleteRead as error:
        events = Response(200, None, error.partial).events
    except ConnectionError:
        continue
    content = []
    for event in events:
        if event["type"] == "content_block_start":
            content.append(event["content_block"])
        elif event["type"] == "content_block_delta":
            for key in event["delta"].keys() - {"type"}:
                content[-1][key] += event["delta"][key]
    content = [block for block in content if block.get("text") != ""]
    if content and ("--keep-partial" in sys.argv or events[-1]["type"] == "message_stop"):
        messages += [assistant_message(content), user_message("More")]
