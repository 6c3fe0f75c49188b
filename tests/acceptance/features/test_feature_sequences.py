"""Random sequences of features: a valid sequence has no finding, and one edit always causes one."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from support.api import CONTEXT_BETA, EFFORT_BETA, HELLO, WEB_SEARCH, get_types
from support.client import (
    BINDING_BETA,
    HEADERS,
    LOOKUP,
    MODEL,
    THINK,
    assistant_message,
    build_tool_results,
    system_message,
    text_block,
    tool_call,
    user_message,
)
from support.features import (
    CLEAR_AT,
    COMPACT,
    FALLBACK,
    FIND,
    INLINE,
    ON_DEMAND,
    OWLS,
    PINNING,
    PLOT,
    SUMMARIZE,
    THRESHOLD,
    TOOLSET,
    build_context_edits,
    get_called_tools,
    tool_addition,
    tool_definition,
    tool_removal,
    with_defer_loading,
)
from support.pipeline import handle_request
from thinkcheck.replies.options import Settings
from thinkcheck.replies.responder import create_mock_workspace, get_script_queue
from thinkcheck.replies.script import decode_script_entries
from thinkcheck.wire.sse import accumulate_events, decode_events

BETAS = [BINDING_BETA, CLEAR_AT, CONTEXT_BETA, EFFORT_BETA, FALLBACK, INLINE, ON_DEMAND, PINNING, THRESHOLD]
URLS = {f"https://example.invalid/{index}": b"owl" for index in range(2)}
PENDING_SEARCH = {"type": "server_tool_use", "name": "web_search"}
SCRIPTS = {
    "reply": None,
    "pending": [THINK, PENDING_SEARCH, tool_call()],
    "pause": [THINK, PENDING_SEARCH],
    "fallback": [THINK, tool_call(), THINK, {"type": "fallback"}, THINK, tool_call()],
    "threshold": [{"type": "compaction"}],
}
SYSTEM_MESSAGES = {
    "reminder": system_message("Be brief.", clear_at="next_user_message"),
    "effort": system_message([], output_config={"effort": "low"}),
    "offer": system_message([tool_addition("plot")]),
    "define": system_message([tool_definition(LOOKUP | {"name": "new"}), tool_removal("lookup")]),
}
step_sequences = st.lists(
    st.tuples(st.sampled_from([*SCRIPTS, *SYSTEM_MESSAGES, "image", "summarize", "summarize"]), st.integers(0, 99)),
    max_size=12,
)


class FeatureClient:
    """A correct client. It compacts either on demand or at a threshold, because the API forbids combining them."""

    def __init__(self, on_demand):
        self.workspace = create_mock_workspace(Settings(tools="*", urls=URLS, mcp_tools={"owls": [FIND]}))
        self.on_demand = on_demand
        self.messages = list(HELLO)
        self.fields = {
            "tools": [LOOKUP, with_defer_loading(PLOT), WEB_SEARCH, TOOLSET],
            "mcp_servers": [OWLS],
            "fallbacks": "default",
        }
        self.fields |= {} if on_demand else build_context_edits(COMPACT)

    def send_messages(self, messages, **fields):
        body = {"model": MODEL, "max_tokens": 4096, "stream": True, "messages": messages, **self.fields, **fields}
        return handle_request(
            self.workspace, (HEADERS | {"anthropic-beta": ",".join(BETAS)}).items(), json.dumps(body).encode()
        )

    def get_reply_content(self, messages, **fields):
        response = self.send_messages(messages, **fields)
        assert response.status == 200, response.body
        return accumulate_events(decode_events(response.body))["content"]

    def add_reply(self, script=None, omits_optional_content=False):
        """Append the next reply, with the blocks in `script`, and the message that must follow it."""
        if script:
            get_script_queue(self.workspace).add(decode_script_entries(json.dumps([{"content": script}]).encode()))
        content = self.get_reply_content(self.messages)
        if omits_optional_content and "fallback" in get_types(content):
            fallback_index = get_types(content).index("fallback")
            content = [
                block for block in content[:fallback_index] if block["type"] not in ("thinking", "tool_use")
            ] + content[fallback_index:]
        retained_messages = [] if omits_optional_content and content[0]["type"] == "compaction" else self.messages
        self.messages = [*retained_messages, assistant_message(content)]
        if get_called_tools(content):
            self.messages.append(build_tool_results(content))
        if "server_tool_use" in get_types(content):
            self.add_reply()
        elif not get_called_tools(content):
            self.messages.append(user_message([text_block(f"Question {len(self.workspace.ledger.exchanges)}")]))

    def compact_history(self, choice):
        """Summarize the history up to the turn boundary that `choice` selects, if there is one."""
        pairs = enumerate(zip(self.messages, self.messages[1:], strict=False), 1)
        boundaries = [
            index
            for index, (previous, following) in pairs
            if (previous["role"], following["role"]) == ("assistant", "user")
            and following["content"][0]["type"] == "text"
        ]
        if boundaries:
            boundary = boundaries[choice % len(boundaries)]
            self.messages[:boundary] = [
                assistant_message(self.get_reply_content(self.messages[:boundary], compaction=SUMMARIZE))
            ]

    def run_step(self, step, choice):
        """Apply the feature named `step` and add a reply. The integer `choice` selects among its variants."""
        if step in SYSTEM_MESSAGES:
            self.messages.append(SYSTEM_MESSAGES[step])
        elif step == "image":
            self.messages.append(
                user_message([{"type": "image", "source": {"type": "url", "url": list(URLS)[choice % 2]}}])
            )
        elif step == "summarize" and self.on_demand:
            self.compact_history(choice)
        self.add_reply(
            None if step == "threshold" and self.on_demand else SCRIPTS.get(step), omits_optional_content=choice % 2
        )


def run_steps(on_demand, steps):
    client = FeatureClient(on_demand)
    for step, choice in [("reply", 0), *steps, ("reply", 0), ("reply", 0)]:
        client.run_step(step, choice)
    return client


@settings(max_examples=150)
@given(st.booleans(), step_sequences)
def test_valid_sequence_has_no_finding(on_demand, steps):
    report = run_steps(on_demand, steps).workspace.build_report()
    assert report.verdict == "intact", report
    assert {note.cause for note in report.notes} <= {"fallback-echo"}, report


@settings(max_examples=100)
@given(st.booleans(), step_sequences, st.integers(0, 99))
def test_block_added_to_any_prefix_message_is_rejected(on_demand, steps, choice):
    client = run_steps(on_demand, steps)
    messages = [
        message | {"content": [text_block(message["content"])]} if isinstance(message["content"], str) else message
        for message in client.messages
    ]
    compaction_index = max(
        (index for index, message in enumerate(messages) if "compaction" in get_types(message["content"])), default=0
    )
    user_indexes = [index for index in range(compaction_index, len(messages) - 2) if messages[index]["role"] == "user"]
    edited_index = user_indexes[choice % len(user_indexes)]
    messages[edited_index] = user_message([*messages[edited_index]["content"], text_block("Added")])
    assert client.send_messages(messages).status == 400
    assert [finding.kind for finding in client.workspace.build_report().findings] == ["rejected"]
