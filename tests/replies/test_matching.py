import json

import pytest

from support.client import LOOKUP, MODEL, THINK, Chat, post_messages, send_request, text_block, tool_call, user_message
from thinkcheck.mockserver import MockServer
from thinkcheck.replies import script_queue


def build_text_reply(text, **keys):
    return {"content": [THINK, text_block(text)], **keys}


def get_reply_text(mock, question="Hi", **fields):
    """Return the scripted text, "" for a generated reply, or the status of an error."""
    reply = post_messages(mock, [user_message(question)], **fields)
    if reply.status != 200:
        return reply.status
    text = reply.content[-1]["text"]
    return "" if text.startswith("That is the answer") else text


@pytest.fixture(params=["python", "http", "file"])
def create_scripted_mock(request, tmp_path):
    """A function that loads a script through Python, HTTP or a file, and returns the mock."""
    path = tmp_path / "script.json"

    def write_script(replies):
        path.write_text(json.dumps({"format": "thinkcheck-script", "version": 1, "replies": replies}))

    write_script([])
    with MockServer(script_file=path) as mock:

        def load_script(*replies):
            if request.param == "python":
                mock.script(*replies)
            elif request.param == "http":
                response = send_request(f"{mock.url}/_thinkcheck/replies", "POST", json.dumps(replies).encode())
                assert response.status == 200
            else:
                write_script(replies)
            return mock

        yield load_script


def test_when_text_and_model_match_repeatedly(create_scripted_mock):
    mock = create_scripted_mock(
        build_text_reply("both", when={"text": "rain", "model": "claude-opus-5"}),
        build_text_reply("wet", when={"text": "rain"}),
        build_text_reply("number", when={"text": {"regex": r"^\d+$"}}),
    )
    texts = [get_reply_text(mock, question) for question in ("Any rain?", "Sun?", "42", "42!", "rain")]
    assert texts == ["wet", "", "number", "", "wet"]
    assert get_reply_text(mock, "rain", model="claude-opus-5") == "both"


def test_when_tool_result_and_turn_match_in_a_tool_loop(create_scripted_mock):
    mock = create_scripted_mock(
        {"when": {"text": "Question 1"}, "content": [THINK, tool_call(word="seal")]},
        build_text_reply("other tool", when={"tool": "look"}),
        build_text_reply("other result", when={"tool": "lookup", "tool_result": "missing"}),
        build_text_reply("done", when={"tool": "lookup", "tool_result": "found"}),
        build_text_reply("third", when={"turn": 3}),
    )
    chat = Chat(mock, tools=[LOOKUP])
    assert chat.add_turn()[-1]["input"] == {"word": "seal"}
    assert [chat.add_turn()[-1]["text"] for _ in range(2)] == ["done", "third"]
    mock.assert_intact()


def test_times_limits_uses_and_sequence_cycles(create_scripted_mock):
    mock = create_scripted_mock(
        {"when": {"text": "loop"}, "sequence": [{"error": {"status": 529}}, build_text_reply("b")]},
        {"when": {"text": "two"}, "sequence": [build_text_reply("x"), build_text_reply("y")], "times": 1},
        build_text_reply("twice", times=2),
        build_text_reply("once"),
        build_text_reply("ever", times="always"),
    )
    assert [get_reply_text(mock, "loop") for _ in range(3)] == [529, "b", 529]
    assert [get_reply_text(mock, "two") for _ in range(7)] == ["x", "y", "twice", "twice", "once", "ever", "ever"]


def test_rate_is_determined_by_the_seed_and_restarts_on_reset():
    def collect_statuses(mock):
        mock.reset()
        mock.script({"error": {"status": 529}, "rate": 0.25})
        return [get_reply_text(mock) for _ in range(200)]

    with MockServer(seed=1) as mock, MockServer(seed=2) as other:
        first = collect_statuses(mock)
        assert first == collect_statuses(mock) != collect_statuses(other)
    assert 30 <= first.count(529) <= 70


def test_reply_function_receives_the_prompt_and_can_return_none(mock):
    prompts = []

    def echo_result(prompt):
        prompts.append((prompt.turn, prompt.model, prompt.text, prompt.tool_results, len(prompt.messages)))
        prompt.messages[0]["content"][0]["text"] = "changed in the copy only"
        return build_text_reply(prompt.tool_results[0][1].upper()) if prompt.tool_results else None

    mock.script(echo_result)
    chat = Chat(mock, tools=[LOOKUP])
    assert chat.add_turn()[-1]["type"] == "tool_use"
    assert chat.add_turn()[-1]["text"] == "FOUND"
    assert prompts == [(1, MODEL, "Question 1", [], 1), (2, MODEL, "", [("lookup", "found")], 3)]
    mock.assert_intact()


async def async_reply(prompt):
    return None


@pytest.mark.parametrize(
    ("function", "expected_error"),
    [
        (lambda prompt: 1 / 0, "ZeroDivisionError"),
        (lambda prompt: pytest.fail("no"), "Failed: no"),
        (lambda prompt: {"contnet": []}, "Did you mean `content`?"),
        (async_reply, "`async_reply` failed: TypeError: it must not be `async`"),
    ],
)
def test_failing_reply_function_returns_an_error_and_is_inconclusive(mock, function, expected_error):
    chat = Chat(mock).add_turns(2)
    mock.script(function)
    assert expected_error in chat.send().error
    assert mock.report().verdict == "inconclusive"
    assert expected_error in mock.report().reason


@pytest.mark.parametrize(
    ("reply", "expected_error"),
    [
        (build_text_reply("a", when={"txet": "b"}), "at `$[1].when`. Did you mean `text`?"),
        (build_text_reply("a", when={"text": {"regex": "("}}), "not a valid regular expression"),
        (build_text_reply("a", times=0), "at `$[1].times`"),
        (build_text_reply("a", rate=2), "at `$[1].rate`"),
        (build_text_reply("a", sequence=[build_text_reply("b")]), "`content` belongs in a reply of the `sequence`"),
        ({"sequence": [build_text_reply("b", times=2)]}, "unknown field `times` - at `$[1].sequence[0]`"),
        ({"error": {"status": 529}, "disconnect": {}}, "are mutually exclusive"),
        ({"delay": 1, "stop_reason": "refusal"}, "need `content`"),
        ({"when": {"turn": 1}}, "needs `content`"),
    ],
)
def test_invalid_reply_is_rejected_with_its_path(mock, reply, expected_error):
    with pytest.raises(ValueError, match="Bad scripted replies") as exc_info:
        mock.script(lambda prompt: build_text_reply("queued"), reply)
    assert expected_error in str(exc_info.value)
    assert get_reply_text(mock) == ""


@pytest.mark.parametrize(("limit", "value"), [("MAX_REPLIES", 2), ("MAX_BYTES", 2500)])
def test_full_queue_rejects_replies_until_one_is_consumed(mock, monkeypatch, limit, value):
    monkeypatch.setattr(script_queue, limit, value)
    a, b, c = (letter * 1000 for letter in "abc")
    mock.script(build_text_reply(a), build_text_reply(b))
    response = send_request(f"{mock.url}/_thinkcheck/replies", "POST", json.dumps([build_text_reply(c)]).encode())
    assert response.status == 400
    assert "is limited to" in response.error
    assert get_reply_text(mock) == a
    mock.script(build_text_reply(c))
    assert [get_reply_text(mock) for _ in range(3)] == [b, c, ""]
