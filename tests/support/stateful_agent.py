"""Agents whose defects need a condition in the application. It imports only the standard library, to start quickly.

As a command, its arguments are the name of a class, and then `fixed` for the corrected program.
"""

import copy
import json
import os
import sys
import time
import urllib.error
import urllib.request
from datetime import UTC, date, datetime
from pathlib import Path

SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}


class ApiError(Exception):
    def __init__(self, status, text):
        super().__init__(f"{status}: {text}")
        self.status, self.text = status, text


def remove_thinking(messages):
    return [
        message | {"content": [block for block in message["content"] if "thinking" not in block["type"]]}
        for message in messages
    ]


def create_prompt(text):
    return {"role": "user", "content": [{"type": "text", "text": text}]}


class Agent:
    """A correct agent that retries nothing. `turns` has the messages of each prompt."""

    def __init__(self, url, is_fixed=False):
        self.url, self.is_fixed = url, is_fixed
        self.turns, self.usage = [], {"input_tokens": 0}
        self.tools = [{"name": name, "description": name, "input_schema": SCHEMA} for name in ("lookup", "delete")]
        self.fields = {"model": "claude-opus-5-5", "system": "Be brief.", "tools": self.tools}

    @property
    def messages(self):
        return [message for turn in self.turns for message in turn]

    def post_json(self, path, body):
        headers = {"content-type": "application/json", "anthropic-version": "2023-06-01", "x-api-key": "dummy"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                raise ApiError(error.code, error.read().decode()) from None

    def send_request(self, step, **fields):
        return self.post_json("/v1/messages", self.fields | {"max_tokens": 4096, "messages": self.messages} | fields)

    def prepare_turn(self):
        pass

    def store_message(self, message):
        self.turns[-1].append(message)

    def run_tool(self, call):
        return {"type": "tool_result", "tool_use_id": call["id"], "content": "An entry."}

    def run_prompt(self, text):
        self.prepare_turn()
        self.turns.append([create_prompt(text)])
        for step in range(1, 1000):
            reply = self.send_request(step)
            self.usage = reply["usage"]
            self.store_message({"role": "assistant", "content": reply["content"]})
            if not (calls := [block for block in reply["content"] if block["type"] == "tool_use"]):
                return
            self.store_message({"role": "user", "content": list(map(self.run_tool, calls))})

    def run_prompts(self, prompt_count=3):
        for number in range(prompt_count):
            self.run_prompt(f"Question {number}")

    def keep_turns(self, turns):
        self.turns = [remove_thinking(turn) if self.is_fixed else turn for turn in turns]


class RetryingAgent(Agent):
    def send_request(self, step, **fields):
        for attempt in range(3):
            try:
                return super().send_request(step, **fields)
            except ApiError as error:
                if error.status == 400 or attempt == 2:
                    raise
        raise AssertionError


class DateInSystem(Agent):
    def get_date(self):
        return str(date.today())

    def prepare_turn(self):
        if not (self.is_fixed and self.turns):
            self.fields["system"] = f"Today is {self.get_date()}."


class WeekdayInSystem(DateInSystem):
    def get_date(self):
        return time.ctime().split()[0]


class DateInTool(Agent):
    def send_request(self, step):
        if not (self.is_fixed and self.turns[0][1:]):
            self.tools[0]["description"] = f"Entries up to {datetime.now(UTC):%B %d, %Y}"
        return super().send_request(step)


class AgeInToolResult(Agent):
    """Renders the age of each tool result again at every prompt."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.timed_results = []

    def run_tool(self, call):
        result = super().run_tool(call) | {"content": "0 days old"}
        self.timed_results.append((time.time(), result))
        return result

    def prepare_turn(self):
        for created, result in () if self.is_fixed else self.timed_results:
            result["content"] = f"{int((time.time() - created) // 86400)} days old"


class TimeInSystem(Agent):
    """Removes thinking whenever `system` changes: daily if it is fixed, and otherwise every minute."""

    def update_system(self):
        system = time.strftime("%Y-%m-%d" if self.is_fixed else "%Y-%m-%d %H:%M", time.gmtime())
        if system != self.fields["system"]:
            self.fields["system"], self.turns = system, list(map(remove_thinking, self.turns))

    def send_request(self, step):
        self.update_system()
        return super().send_request(step)


class TimeAtEachPrompt(TimeInSystem):
    prepare_turn, send_request = TimeInSystem.update_system, Agent.send_request


class LargeResults(Agent):
    """A correct agent, with an auxiliary request for a title after each turn."""

    def run_tool(self, call):
        return super().run_tool(call) | {"content": "An entry. " * 5000}

    def run_prompt(self, text):
        super().run_prompt(text)
        self.send_request(1, system="Write a title.", tools=[], messages=[create_prompt(text)])


class UsageSummary(Agent):
    threshold = 950_000

    def count_tokens(self):
        return sum(self.usage.get(f"{name}input_tokens", 0) for name in ("", "cache_read_", "cache_creation_"))

    def prepare_turn(self):
        if len(self.turns) > 1 and self.count_tokens() > self.threshold:
            self.keep_turns([[create_prompt("A summary.")], self.turns[-1]])


class LengthSummary(UsageSummary):
    threshold = 900_000

    def count_tokens(self):
        return len(json.dumps(self.messages)) // 4


class CountedCut(Agent):
    def count_tokens(self, turns):
        body = self.fields | {"messages": [message for turn in turns for message in turn] + [create_prompt("Next")]}
        return self.post_json("/v1/messages/count_tokens", body)["input_tokens"]

    def prepare_turn(self):
        while self.turns and self.count_tokens(self.turns) > 20_000:
            self.turns = list(map(remove_thinking, self.turns[1:])) if self.is_fixed else self.turns[1:]


class LengthCut(Agent):
    """It removes a turn that is too long by itself, so only a later, shorter turn shows the defect."""

    def prepare_turn(self):
        while len(json.dumps(self.turns)) // 4 > 150_000:
            self.keep_turns(self.turns[1:])


class MidLoopCut(Agent):
    def send_request(self, step):
        if step > 1 and len(self.turns) > 1 and len(json.dumps(self.turns)) // 4 > 160_000:
            self.keep_turns(self.turns[-1:])
        return super().send_request(step)


class OverflowCut(Agent):
    kept_turn_count = 2

    def send_request(self, step):
        try:
            return super().send_request(step)
        except ApiError as error:
            if "prompt is too long" not in error.text:
                raise
        self.keep_turns(self.turns[-self.kept_turn_count :])
        return super().send_request(step)


class LateOverflowCut(OverflowCut):
    kept_turn_count = 5


class StepLimitInSystem(Agent):
    def send_request(self, step):
        if step < 25:
            return super().send_request(step)
        return super().send_request(step, tool_choice={"type": "none"}, **{} if self.is_fixed else {"system": "Stop."})


class RaisingStepLimit(Agent):
    def send_request(self, step):
        if step > 5:
            raise RuntimeError("too many steps")
        return super().send_request(step)


class SlidingWindow(Agent):
    """Keeps 40 messages. If it is fixed, it makes one large cut instead of a small one at every prompt."""

    def prepare_turn(self):
        if len(self.messages) >= 40:
            self.keep_turns(self.turns[-1:] if self.is_fixed else self.turns[1:])


class WindowAndStepLimit(SlidingWindow, RaisingStepLimit):
    pass


class FallbackTools(RetryingAgent):
    def send_request(self, step):
        try:
            return super().send_request(step)
        except ApiError as error:
            if error.status != 529:
                raise
        tools = self.tools if self.is_fixed else self.tools[:1]
        return super().send_request(step, model="claude-sonnet-5-5", tools=tools)


class RepairedToolInput(Agent):
    """Writes a default into the stored call if its input is invalid."""

    def run_tool(self, call):
        if "word" not in call["input"] and not self.is_fixed:
            call["input"] = {"word": ""}
        return super().run_tool(call) | {"is_error": "word" not in call["input"]}


class NulRemoved(Agent):
    def store_message(self, message):
        text = json.dumps(message)
        super().store_message(json.loads(text if self.is_fixed else text.replace("\\u0000", "")))


class RedactedBeforeCall(Agent):
    """Its defect needs a redacted block and several texts in one reply, which no single scenario has."""

    def store_message(self, message):
        types = [block["type"] for block in message["content"]]
        if "redacted_thinking" in types and types.count("text") > 3:
            message = message | {"content": message["content"][::-1]}
        super().store_message(copy.deepcopy(message))


def main(class_name, *flags):
    if log_path := os.environ.get("START_LOG"):
        with open(log_path, "a") as log:
            print(os.environ["ANTHROPIC_BASE_URL"], os.environ.get("THINKCHECK_PROMPT"), file=log)
    agent = globals()[class_name](os.environ["ANTHROPIC_BASE_URL"], "fixed" in flags)
    if "THINKCHECK_PROMPT" not in os.environ:
        agent.run_prompts(int(os.environ["THINKCHECK_PROMPT_COUNT"]) if "counted" in flags else 3)
        return
    path = Path(os.environ["THINKCHECK_STATE_DIRECTORY"], "session.json")
    if path.exists():
        agent.turns, agent.fields["system"] = json.loads(path.read_text())
    agent.run_prompt(os.environ["THINKCHECK_PROMPT"])
    path.write_text(json.dumps([agent.turns, agent.fields["system"]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
