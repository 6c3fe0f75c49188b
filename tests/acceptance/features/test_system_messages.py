"""Turn-scoped system messages (`clear_at`) and per-message effort."""

import pytest

from support.api import (
    EFFORT_BETA,
    HELLO,
    get_bad_request_message,
    get_rejection,
    tool_result_block,
    tool_use_block,
    with_cache_marker,
)
from support.binding import BOUND, block_path
from support.client import LOOKUP, assistant_message, post_messages, system_message, text_block, user_message
from support.features import (
    CLEAR_AT,
    INLINE,
    assert_clean,
    create_chat,
    get_dropped_paths,
    get_input_tokens,
    tool_removal,
)
from support.verdicts import get_findings

REMINDER = system_message("Run the linter. " * 20, clear_at="next_user_message")
SCOPED = "a turn-scoped system message"
CLEAR_AT_SUFFIX = " (clear_at: 'next_user_message')"


def effort_message(level):
    return system_message([], output_config={"effort": level})


def create_chat_with_reminder(mock):
    chat = create_chat(mock, CLEAR_AT, tools=[LOOKUP]).add_turns(1)
    chat.messages.append(dict(REMINDER))
    return chat.add_turns(1)


@pytest.mark.rule("A52")
def test_reminder_is_billed_until_next_user_message(mock):
    chat = create_chat(mock, CLEAR_AT)
    call_and_result = [assistant_message([tool_use_block("a")]), user_message([tool_result_block("a")])]
    assert get_input_tokens(chat.send([*HELLO, REMINDER])) > get_input_tokens(chat.send(HELLO)) + 50
    assert get_input_tokens(chat.send([*HELLO, REMINDER, *call_and_result])) == get_input_tokens(
        chat.send([*HELLO, *call_and_result])
    )


@pytest.mark.rule("A52")
def test_resending_cleared_reminder_is_intact(mock):
    create_chat_with_reminder(mock).add_turns(2)
    assert_clean(mock)


@pytest.mark.rule("A52")
@pytest.mark.parametrize(
    "replacement",
    [[], [system_message("Other words.", clear_at="next_user_message")], [system_message(REMINDER["content"])]],
)
def test_cleared_reminder_remains_in_prefix(mock, replacement):
    chat = create_chat_with_reminder(mock)
    chat.messages[3:4] = replacement
    assert BOUND in get_bad_request_message(chat.send())
    assert get_findings(mock) == [("rejected", "system-message-changed")]


@pytest.mark.rule("A53")
@pytest.mark.parametrize(
    ("message", "expected_error"),
    [
        (
            user_message("Hi") | {"clear_at": "never"},
            "messages.1.clear_at: clear_at is only permitted on role 'system' messages",
        ),
        (system_message("Hi", clear_at="soon"), "messages.1.clear_at: Input should be 'next_user_message' or 'never'"),
        (
            REMINDER | {"content": [tool_removal("lookup")]},
            f"messages.1: {SCOPED} supports text blocks only{CLEAR_AT_SUFFIX}",
        ),
        (
            REMINDER | {"output_config": {"effort": "low"}},
            f"messages.1: output_config is not permitted on {SCOPED}{CLEAR_AT_SUFFIX}",
        ),
        (
            REMINDER | {"content": [with_cache_marker(text_block("Hi"))]},
            f"messages.1.content.0: cache_control is not permitted on {SCOPED}{CLEAR_AT_SUFFIX}",
        ),
    ],
)
def test_invalid_reminder_is_rejected(mock, message, expected_error):
    response = post_messages(mock, [*HELLO, message], betas=[CLEAR_AT, EFFORT_BETA, INLINE], tools=[LOOKUP])
    assert get_bad_request_message(response) == expected_error


@pytest.mark.rule("A53", "A55")
@pytest.mark.parametrize(
    ("message", "field", "beta"),
    [(REMINDER, "clear_at", CLEAR_AT), (effort_message("low"), "output_config", EFFORT_BETA)],
)
def test_finding_names_missing_beta(mock, message, field, beta):
    assert (
        get_bad_request_message(post_messages(mock, [*HELLO, message]))
        == f"messages.1.{field}: Extra inputs are not permitted"
    )
    [finding] = mock.report().findings
    assert finding.cause == "beta-missing"
    assert beta in finding.fix


@pytest.mark.rule("A54")
@pytest.mark.parametrize("index", range(4))
def test_effort_only_message_is_accepted_at_any_index(mock, index):
    messages = [*HELLO, assistant_message([tool_use_block("a")]), user_message([tool_result_block("a")])]
    messages.insert(index, effort_message("low"))
    assert get_rejection(post_messages(mock, messages, betas=[EFFORT_BETA])) is None


@pytest.mark.rule("A54")
def test_effort_next_to_content_follows_system_position_rules(mock):
    messages = [*HELLO, assistant_message("Hi"), effort_message("low"), system_message("Be brief."), *HELLO]
    assert "must follow a 'user' message" in get_bad_request_message(post_messages(mock, messages, betas=[EFFORT_BETA]))
    assert get_findings(mock) == [("rejected", "system-message-misplaced")]


@pytest.mark.rule("A54")
def test_only_per_message_effort_is_in_prefix(mock):
    chat = create_chat(mock, EFFORT_BETA).add_turns(1)
    chat.messages.append(effort_message("low"))
    chat.add_turns(1)
    assert get_dropped_paths(chat, output_config={"effort": "max"}) == []
    chat.messages[3] = effort_message("max")
    assert get_dropped_paths(chat) == [block_path(4)]


@pytest.mark.rule("A28", "A55")
def test_per_message_effort_requires_model_support_and_thinking(mock):
    def get_error(model, level, **fields):
        return get_rejection(
            post_messages(mock, [*HELLO, effort_message(level)], betas=[EFFORT_BETA], model=model, **fields)
        )

    thinking_off = {"thinking": {"type": "disabled"}}
    assert (
        get_error("claude-opus-4-8", "low")
        == "output_config.effort requires a model that supports per-turn effort; this model does not"
    )
    assert get_error("claude-haiku-5-5", "medium", **thinking_off) is None
    assert "'high' differs from the 'medium' in effect" in get_error("claude-haiku-5-5", "high", **thinking_off)
    assert get_error("claude-haiku-5-5", "high", output_config={"effort": "high"}, **thinking_off) is None
    assert get_error("claude-sonnet-5-5", "low", thinking={"type": "between_tools"}) == (
        "messages.1: output_config.effort 'low' differs from the 'high' in effect before it; effort cannot change "
        "when thinking is disabled on this model. Use effort 'high', or enable thinking."
    )


@pytest.mark.rule("A55")
def test_effort_is_accepted_with_the_beta_name_that_claude_code_sends(mock):
    assert post_messages(mock, [*HELLO, effort_message("low")], betas=["per-turn-control-2026-07-01"]).status == 200
    assert mock.report().notes == []
