"""Agents. Each takes a base URL, and runs one conversation with three user prompts."""

from types import SimpleNamespace

from support.client import (
    LOOKUP,
    MODEL,
    assistant_message,
    build_tool_results,
    post_messages,
    text_block,
    user_message,
    without_thinking,
)

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}}


def run_conversation(url, edit_request=lambda request, turn: None, create_question=lambda turn: f"Question {turn}"):
    """`prepare` may modify each request in place before it is sent, without affecting the stored history."""
    history = []
    for turn in range(3):
        history.append(user_message(create_question(turn)))
        while history[-1]["content"]:
            request = {"messages": list(history), "system": "Be brief.", "tools": [LOOKUP], "model": MODEL}
            edit_request(request, turn)
            content = post_messages(SimpleNamespace(url=url), **request).content
            history += [assistant_message(content), build_tool_results(content, "A long result. " * 20)]
        history.pop()


def correct(url):
    run_conversation(url)


def rerender_system_prompt(url):
    run_conversation(url, lambda request, turn: request.update(system=f"Be brief. It is 12:0{turn}."))


def add_tool_later(url):
    run_conversation(url, lambda request, turn: request["tools"].extend([LOOKUP | {"name": "late"}] if turn else []))


def send_unstored_reminder(url):
    def append_reminder(request, turn):
        content = request["messages"][-1]["content"]
        request["messages"][-1] = user_message(
            [*([text_block(content)] if isinstance(content, str) else content), text_block("Stay on task.")]
        )

    run_conversation(url, append_reminder)


def _is_tool_result(message):
    return message["role"] == "user" and not isinstance(message["content"], str)


def clear_old_tool_results(url):
    def clear_results(request, turn):
        messages = request["messages"]
        for index in [i for i, message in enumerate(messages) if _is_tool_result(message)][:-1]:
            messages[index] = user_message([block | {"content": "[cleared]"} for block in messages[index]["content"]])

    run_conversation(url, clear_results)


def remove_old_images(url):
    def keep_newest_image(request, turn):
        messages = request["messages"]
        for index in [i for i, message in enumerate(messages) if IMAGE in message["content"]][:-1]:
            messages[index] = user_message([text_block("[image removed]"), *messages[index]["content"][1:]])

    run_conversation(url, keep_newest_image, lambda turn: [IMAGE, text_block(f"Question {turn}")])


def _find_question_index(messages, count):
    """Return the index of the first of the last `count` user prompts."""
    indexes = [index for index, message in enumerate(messages) if isinstance(message["content"], str)]
    return indexes[-count:][0]


def summarize_old_turns(url):
    def replace_with_summary(request, turn):
        if start := _find_question_index(request["messages"], 2):
            request["messages"][:start] = [user_message("A summary of the above.")]

    run_conversation(url, replace_with_summary)


def drop_old_turns(url):
    def truncate_history(request, turn):
        del request["messages"][: _find_question_index(request["messages"], 2)]

    run_conversation(url, truncate_history)


def merge_assistant_turns(url):
    def remove_first_tool_exchange(request, turn):
        messages = request["messages"]
        if len(messages) > 4 and _is_tool_result(messages[2]):
            blocks = [block for block in messages[1]["content"] if block["type"] != "tool_use"]
            messages[1:4] = [assistant_message(blocks + messages[3]["content"])]

    run_conversation(url, remove_first_tool_exchange)


def strip_thinking_on_model_switch(url):
    def switch_model(request, turn):
        if turn:
            start = _find_question_index(request["messages"], turn)
            request["messages"][:start] = map(without_thinking, request["messages"][:start])
            request["model"] = "claude-opus-5-6"

    run_conversation(url, switch_model)
