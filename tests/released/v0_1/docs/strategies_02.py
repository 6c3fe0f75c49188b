import pytest

from thinkcheck.strategies import CheckFailed, Conversation, check_serializer


def tidy(messages):
    messages[1]["content"] = [block for block in messages[1]["content"] if block.get("thinking") != ""]
    return messages


def test_regression():
    case = Conversation(
        [
            {"role": "user", "content": "Question 1"},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": ""}, {"type": "text", "text": "Hi"}]},
            {"role": "user", "content": "Question 2"},
        ]
    )
    with pytest.raises(CheckFailed, match="thinking-dropped"):
        check_serializer(tidy, case=case)
