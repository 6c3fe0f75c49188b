"""Replies that a client drops, replaces, flattens into text or resumes without thinking."""

import pytest

from support.client import (
    LOOKUP,
    THINK,
    Chat,
    assistant_message,
    build_tool_results,
    post_messages,
    text_block,
    user_message,
    without_thinking,
)
from support.verdicts import get_findings
from thinkcheck.mockserver import MockServer

PROMPTS = ("What is a prefix?", "And a signature?", "And a cassette?", "And a verdict?")


def run_turn(mock, messages, **fields):
    """Run one tool loop, appending to `messages`. Return the text of the reply that ends it."""
    while True:
        content = post_messages(mock, messages, **fields).content
        messages.append(assistant_message(content))
        if content[-1]["type"] != "tool_use":
            return content[-1]["text"]
        messages.append(build_tool_results(content))


def flatten_last_turn(messages, start, transcript):
    return [user_message("User: {} Assistant: {}".format(*transcript[-1]))]


def flatten_all_turns(messages, start, transcript):
    return [user_message("\n".join(f"User: {prompt}\nAssistant: {answer}" for prompt, answer in transcript))]


def replace_turn(messages, start, transcript):
    return [*messages[:start], assistant_message(transcript[-1][1][:8] + "...")]


def replace_final_reply(messages, start, transcript):
    return [*messages[:-1], assistant_message("Done.")]


def drop_final_reply(messages, start, transcript):
    return messages[:-1]


def drop_turn(messages, start, transcript):
    return messages[:start]


def run_client(mock, store, prompt_count, only_at=None, **fields):
    messages, transcript = [], []
    for index, prompt in enumerate(PROMPTS[:prompt_count]):
        messages.append(user_message(prompt))
        start = len(messages)
        transcript.append((prompt, run_turn(mock, messages, **fields)))
        if only_at in (None, index):
            messages = store(messages, start, transcript)


LOSSY_STORES = [
    (flatten_last_turn, "history-flattened"),
    (flatten_all_turns, "history-flattened"),
    (replace_turn, "reply-dropped"),
    (replace_final_reply, "reply-dropped"),
    (drop_final_reply, "reply-dropped"),
    (drop_turn, "reply-dropped"),
]
with_lossy_stores = pytest.mark.parametrize(("store", "cause"), LOSSY_STORES)


@with_lossy_stores
@pytest.mark.parametrize("tools", [[LOOKUP], []])
def test_omission_at_every_prompt_is_lost(mock, store, cause, tools):
    run_client(mock, store, 4, tools=tools)
    assert get_findings(mock) == [("lost", cause)]


@with_lossy_stores
def test_three_prompts_prove_an_omission(mock, store, cause):
    run_client(mock, store, 3, tools=[LOOKUP])
    assert get_findings(mock) == [("lost", cause)]


@with_lossy_stores
def test_omission_at_only_follow_up_prompt_is_inconclusive_unless_allowed(mock, store, cause):
    run_client(mock, store, 2, tools=[LOOKUP])
    assert (mock.report().verdict, mock.report().reason_code) == ("inconclusive", "suspected-loss")
    mock.allow = [cause]
    assert mock.report().verdict == "intact"


@with_lossy_stores
@pytest.mark.parametrize("prompt_index", [0, 1])
def test_single_omission_is_intact(mock, store, cause, prompt_index):
    run_client(mock, store, 3, only_at=prompt_index, tools=[LOOKUP])
    assert mock.report().verdict == "intact"


@pytest.mark.parametrize("destination", ["template", "system"])
def test_transcript_in_template_or_system_is_lost(mock, destination):
    transcript = ""
    for prompt in PROMPTS[:3]:
        if destination == "system":
            answer = run_turn(mock, [user_message(prompt)], system=f"You explain words.\n{transcript}", tools=[LOOKUP])
        else:
            answer = run_turn(mock, [user_message(f"<history>{transcript}</history>\n{prompt}")], tools=[LOOKUP])
        transcript += f"[{prompt} -> {answer}]"
    assert get_findings(mock) == [("lost", "history-flattened")]


def test_flattened_scripted_reply_is_recognized_by_text(mock):
    mock.script([{"content": [THINK, text_block(f"This is answer number {number}.")]} for number in range(3)])
    run_client(mock, flatten_last_turn, 3)
    assert get_findings(mock) == [("lost", "history-flattened")]


@pytest.mark.parametrize("systems", [["Work."] * 4, ["Plan.", "Write.", "Review.", "Publish."]])
def test_passing_answer_to_another_conversation_is_intact(mock, systems):
    answer = "a first draft"
    for system in systems:
        answer = run_turn(mock, [user_message(f"Improve this: {answer}")], system=system, tools=[LOOKUP])
    assert mock.report().verdict == "intact"


def test_agents_with_distinct_system_prompts_may_share_transcript(mock):
    transcript = "Write a poem."
    for system in ("Plan.", "Write.", "Review.", "Publish."):
        transcript += "\n" + run_turn(mock, [user_message(transcript)], system=system, tools=[LOOKUP])
    assert mock.report().verdict == "intact"


def test_transcript_summary_with_last_answer_is_intact(mock):
    messages, lines = [], []
    for prompt in PROMPTS[:2]:
        messages.append(user_message(prompt))
        lines += [prompt, run_turn(mock, messages)]
    summary = run_turn(mock, [user_message("Summarize:\n" + "\n".join(lines))])
    run_turn(mock, [user_message(f"Summary: {summary}\nLast answer: {lines[-1]}"), user_message("Continue.")])
    assert mock.report().verdict == "intact"


def test_discarding_truncated_replies_is_intact(mock):
    chat = Chat(mock).add_turns(2)
    for prompt in PROMPTS[:3]:
        assert chat.send(max_tokens=9).json["stop_reason"] == "max_tokens"
        chat.messages.append(user_message(prompt))
    assert mock.report().verdict == "intact"


class TestResumedOnAnotherServer:
    @pytest.fixture
    def saved_messages(self):
        with MockServer() as previous_server:
            return Chat(previous_server).add_turns(3).messages

    def resume_chat(self, mock, messages, **fields):
        chat = Chat(mock, **fields)
        chat.messages = messages
        chat.add_turns(2)
        return mock.report()

    def test_history_with_thinking_is_intact(self, mock, saved_messages):
        assert self.resume_chat(mock, saved_messages).verdict == "intact"

    @pytest.mark.parametrize("stripped_indexes", [(1, 3, 5), (5,), (1,)])
    def test_history_without_some_thinking_is_inconclusive(self, mock, saved_messages, stripped_indexes):
        for index in stripped_indexes:
            saved_messages[index] = without_thinking(saved_messages[index])
        report = self.resume_chat(mock, saved_messages)
        assert (report.verdict, report.reason_code) == ("inconclusive", "suspected-loss")
        mock.allow = ["thinking-dropped"]
        assert mock.report().verdict == "intact"

    def test_client_written_turns_are_intact(self, mock):
        messages = [user_message("Example"), assistant_message("Like this"), user_message("Now you")]
        assert self.resume_chat(mock, messages).verdict == "intact"

    def test_model_without_thinking_is_not_exercised(self, mock):
        with MockServer() as previous_server:
            messages = Chat(previous_server, model="claude-sonnet-4-6").add_turns(2).messages
        assert self.resume_chat(mock, messages, model="claude-sonnet-4-6").reason_code == "not-exercised"
