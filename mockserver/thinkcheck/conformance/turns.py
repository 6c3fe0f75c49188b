"""The conversations that the probes edit, as a tree of turns. Each turn is one billable request.

The history starts with a tool round that the client wrote (B54), so no probe depends on what a model chooses to call.
"""

import uuid
from dataclasses import dataclass
from typing import Literal

from thinkcheck.conformance.edits import Edit, append_value, map_value, omit_thinking, set_value
from thinkcheck.wire import betas
from thinkcheck.wire.codec import JSON

MAX_TOKENS = 4096
FIRST_EFFORT = "high"
CACHE_CONTROL = {"type": "ephemeral"}

SYSTEM = "Solve each puzzle without tools, unless the user names one. Reply with the number only."
SETTING = "thinking.block_binding.prefix_mismatch_behavior"
# The paths of the client's tool call and its result, and the index of each reply in `messages`.
CALL, RESULT = "messages.1.content.1", "messages.2.content.0"
CALL_ID = "toolu_01probe"
FIRST, SECOND, THIRD = 3, 5, 7

# Adaptive thinking skips a question whose answer is obvious.
_PUZZLES = (
    "How many integers from 1 to 900 are divisible by 7 or 11, but not by 3?",
    "What is the sum of the primes between 210 and 270?",
    "What is the remainder of 7 to the power of 222, divided by 1000?",
    "How many divisors does 75600 have?",
)


def create_text(text: str) -> JSON:
    return {"type": "text", "text": text}


def create_tool(name: str) -> JSON:
    schema = {"type": "object", "properties": {"query": {"type": "string"}}}
    return {"name": name, "description": f"Run the {name} service.", "input_schema": schema}


def create_puzzle(reply_count: int) -> JSON:
    """Return the prompt that follows `reply_count` replies."""
    return create_text(_PUZZLES[reply_count])


def create_first_body(model: str) -> JSON:
    call_input = {"query": "café", "limit": 1, "tags": ["a", "b"]}
    call = {"type": "tool_use", "id": CALL_ID, "name": "lookup", "input": call_input}
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "No entry."}
    return {
        "model": model,
        "thinking": {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "error"}},
        "system": SYSTEM,
        "tools": [create_tool("lookup"), {"name": "clock", "input_schema": {"type": "object"}}],
        "messages": [
            {"role": "user", "content": [create_text("Good morning."), create_text("Look up café.")]},
            {"role": "assistant", "content": [create_text("Looking it up."), call]},
            {"role": "user", "content": [result, create_puzzle(0)]},
        ],
    }


def _create_cached_system(text: str) -> list[JSON]:
    """Return a `system` above the minimum size (C8). It is unique, so that it reads no entry of an earlier run."""
    filler = "Each puzzle has exactly one answer, which is a whole number. " * 100
    return [create_text(f"Run {uuid.uuid4()}. {filler}{text}") | {"cache_control": CACHE_CONTROL}]


@dataclass(frozen=True, eq=False)
class Turn:
    """A request for a reply with thinking. Its result is the history with that reply and the next prompt."""

    name: str
    # The rule that an upstream contradicts if it rejects the request.
    rule: str
    parent: Turn | None = None
    # These stay in the history.
    history_edits: tuple[Edit, ...] = ()
    # These apply to this request only.
    request_edits: tuple[Edit, ...] = ()
    # They are also sent with every probe of this turn.
    betas: tuple[str, ...] = ()
    uses_other_model: bool = False
    thread: Literal["create", "continue"] | None = None
    # The effort of each attempt to get thinking.
    efforts: tuple[str, ...] = (FIRST_EFFORT, "max")
    # Its reply stops after one token, and its result is the request that resumes it.
    pauses: bool = False

    @property
    def lineage(self) -> list[Turn]:
        """This turn's ancestors, oldest first, and then this turn."""
        return [*(self.parent.lineage if self.parent else ()), self]


EDIT_SYSTEM = set_value("system", f"{SYSTEM} Be brief.")
DROP_BLOCK = set_value(SETTING, "drop_block")
# It precedes the second reply, and follows the first.
EDIT_SECOND_PROMPT = map_value(f"messages.{SECOND - 1}.content.-1.text", lambda text: f"{text} Take care.")
ADD_WAIT_TOOL = append_value("tools", {"type": "wait_20261101", "name": "wait"})
_ADD_PLOT = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "plot"}}

ONE_REPLY = Turn("the first reply", "B54")
TWO_REPLIES = Turn("the second reply", "B2", ONE_REPLY, request_edits=(set_value("thinking.display", "summarized"),))
THREE_REPLIES = Turn("the third reply", "B69", TWO_REPLIES)
AFTER_DROP = Turn("a reply after a dropped block", "B56", TWO_REPLIES, request_edits=(EDIT_SECOND_PROMPT, DROP_BLOCK))
WITHOUT_OLDEST = Turn("a reply without the oldest block", "B41", TWO_REPLIES, request_edits=(omit_thinking(FIRST),))
WITHOUT_NEWEST = Turn("a reply without the newest block", "B41", TWO_REPLIES, request_edits=(omit_thinking(SECOND),))
SWITCHED = Turn("a reply from the other model", "B60", ONE_REPLY, uses_other_model=True)
SWITCHED_BACK = Turn("a reply after switching back", "B47", SWITCHED)
SYSTEM_MESSAGE = Turn(
    "a reply after a system message",
    "A49",
    history_edits=(append_value("messages", {"role": "system", "content": "Use digits."}),),
    betas=(betas.CLEAR_AT,),
)
DEFERRED_TOOL = Turn(
    "a reply with a deferred tool",
    "A59",
    history_edits=(append_value("tools", create_tool("plot") | {"defer_loading": True}),),
    betas=(betas.TOOL_CHANGES,),
)
ADDED_TOOL = Turn(
    "a reply after a tool_addition",
    "B28",
    DEFERRED_TOOL,
    history_edits=(append_value("messages", {"role": "system", "content": [_ADD_PLOT]}),),
    betas=(betas.TOOL_CHANGES,),
)
# No request can force adjacent thinking blocks. A progress update after thinking is the likeliest source (A42).
PROGRESS_UPDATE = Turn(
    "a reply with a progress update",
    "A42",
    history_edits=(
        append_value("messages.2.content", create_text("Keep me posted, and call lookup with the number.")),
    ),
    request_edits=(set_value("thinking.display", "updates"),),
    betas=(betas.DISPLAY_UPDATES,),
)
RUNNING_CALL = Turn(
    "a reply while a call is running", "Y4", history_edits=(ADD_WAIT_TOOL, set_value(f"{RESULT}.status", "running"))
)
FAILED_CALL = Turn("a reply after a failed call", "B54", history_edits=(set_value(f"{RESULT}.is_error", True),))
# The effort is part of a cache key (C14), of a paused request (R3) and of a thread (T4), so these have one attempt.
_ONE_ATTEMPT = (FIRST_EFFORT,)
CACHED = Turn(
    "a reply that writes the prompt cache",
    "C1",
    history_edits=(
        map_value("system", _create_cached_system),
        set_value("messages.2.content.-1.cache_control", CACHE_CONTROL),
    ),
    efforts=_ONE_ATTEMPT,
)
PAUSED = Turn(
    "a paused reply",
    "R1",
    ONE_REPLY,
    history_edits=(set_value("resumption", {"type": "enabled"}),),
    betas=(betas.RESUMPTION,),
    efforts=_ONE_ATTEMPT,
    pauses=True,
)
THREAD_CREATED = Turn("the first reply of a thread", "T2", thread="create", efforts=_ONE_ATTEMPT)
THREAD_CONTINUED = Turn("the second reply of a thread", "T3", THREAD_CREATED, thread="continue", efforts=_ONE_ATTEMPT)
