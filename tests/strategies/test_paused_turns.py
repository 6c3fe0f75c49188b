"""A `pause_turn` reply and the reply that resumes it are recognized without a tag or a signature."""

import pytest

from support.client import assistant_message, text_block, without_thinking
from thinkcheck.strategies import Conversation

THINKING = {"type": "thinking", "thinking": "Thought"}
CALL = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "weather"}}
RESULT = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
ANSWER = text_block("Answer")


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize(
    "replies",
    [
        ([THINKING, CALL], [RESULT, ANSWER]),
        ([THINKING, CALL, RESULT], [THINKING, ANSWER]),
        ([CALL, RESULT], [THINKING, ANSWER]),
    ],
)
def test_thinking_stripped_from_paused_turn_on_model_switch_is_reported(replies, is_merged):
    prompt = {"role": "user", "content": "Question"}
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    conversation = Conversation([prompt, *map(assistant_message, replies), prompt], tools=tools)
    paused, resumed = map(without_thinking, conversation.messages[1:3])
    turn = [assistant_message(paused["content"] + resumed["content"])] if is_merged else [paused, resumed]
    report = conversation.judge(
        conversation.request | {"model": "claude-opus-5-6", "messages": [prompt, *turn, prompt]}
    ).report
    assert [finding.cause for finding in report.findings] == ["thinking-stripped-on-model-switch"]
