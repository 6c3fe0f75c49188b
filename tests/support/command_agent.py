"""A command under test that starts quickly. Its optional arguments are the name of a defect and a turn count."""

import os
import sys
from types import SimpleNamespace

from client import LOOKUP, Chat, build_binding_fields, without_thinking

defect = sys.argv[1] if len(sys.argv) > 1 else None
chat = Chat(SimpleNamespace(url=os.environ["ANTHROPIC_BASE_URL"]), tools=[LOOKUP], system="Be brief.")
for turn in range(int(sys.argv[2]) if len(sys.argv) > 2 else 4):
    if defect == "no-history":
        chat.messages = []
    elif defect == "drops-thinking":
        chat.messages = list(map(without_thinking, chat.messages))
    elif defect == "drops-redacted":
        for message in chat.messages[1::2]:
            message["content"] = [block for block in message["content"] if block["type"] != "redacted_thinking"]
    elif defect in ("swallows-400", "drop-block"):
        chat.fields["system"] = f"It is 12:0{turn}."
        if defect == "drop-block" or (turn and chat.send().status == 400):
            chat.fields |= build_binding_fields("drop_block")
    chat.add_turn()
if defect == "crashes":
    sys.exit("Boom \x1b[31m sk-ant-api03-abcdefghijkl")
