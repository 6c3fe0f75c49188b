"""A small agent on the official SDK, which keeps its history in a store between requests.

It has two optional bugs. With --dated, `system` has today's date. With --tidy, it moves each turn's thinking blocks
before its other blocks.
"""

import json
import os
import sys
from datetime import date

import anthropic

LOOKUP = {
    "name": "lookup",
    "description": "Look a word up in the glossary.",
    "input_schema": {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]},
}


class Agent:
    def __init__(self, base_url=None, tidy=False, dated=False):
        self.client = anthropic.Anthropic(base_url=base_url)
        self.tidy, self.dated = tidy, dated
        self.store = []

    def save_message(self, role, content):
        if self.tidy:
            content = sorted(content, key=lambda block: "thinking" not in block["type"])
        self.store.append(json.dumps({"role": role, "content": content}))

    def run(self, prompt):
        self.save_message("user", [{"type": "text", "text": prompt}])
        while True:
            with self.client.messages.stream(
                model="claude-opus-5-5",
                max_tokens=4096,
                system=f"You explain words. Today is {date.today()}." if self.dated else "You explain words.",
                tools=[LOOKUP, {"type": "web_search_20250305", "name": "web_search"}],
                messages=[json.loads(row) for row in self.store],
            ) as stream:
                reply = stream.get_final_message()
            self.save_message("assistant", [block.to_dict() for block in reply.content])
            calls = [block for block in reply.content if block.type == "tool_use"]
            if not calls:
                return "".join(block.text for block in reply.content if block.type == "text")
            self.save_message("user", [self.run_tool(call) for call in calls])

    def run_tool(self, call):
        result = {"type": "tool_result", "tool_use_id": call.id}
        if "word" not in call.input:
            return result | {"content": "`word` is required.", "is_error": True}
        return result | {"content": f"No entry for {call.input['word']}."}


if __name__ == "__main__":
    agent = Agent(tidy="--tidy" in sys.argv, dated="--dated" in sys.argv)
    for number in range(int(os.environ.get("THINKCHECK_PROMPT_COUNT", "3"))):
        print(agent.run(f"What is word {number + 1}?"))
