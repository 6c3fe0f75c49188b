"""`diff_requests` and `thinkcheck diff`."""

import copy
import json

import pytest
from click.testing import CliRunner
from hypothesis import given, settings

from support.client import LOOKUP, assistant_message, text_block, user_message, without_thinking
from support.logs import build_requests, build_thinking, convert_to_converse, convert_to_invoke_model
from support.upstream import KEY
from thinkcheck.cassettes import CassetteError, diff_requests
from thinkcheck.cli import main
from thinkcheck.strategies import conversations, mutations

THINKING_PATHS = [f"messages.{index}.content.0" for index in (1, 3, 5)]


@pytest.fixture
def request_pair():
    """Two consecutive requests. The second has three thinking blocks."""
    return build_requests()[2:]


def summarize_differences(before, after):
    return [(item.cause, item.path, item.invalidates) for item in diff_requests(before, after)]


def test_extension_and_harmless_rewrites_have_no_difference(request_pair):
    before, after = request_pair
    assert diff_requests(before, after) == diff_requests(before, before) == []
    after["system"] = [text_block(after["system"] + "\n") | {"cache_control": {"type": "ephemeral"}}]
    after["messages"][0]["content"] = [text_block(after["messages"][0]["content"])]
    after["tools"].append({"name": "later", "input_schema": {"type": "object"}, "defer_loading": True})
    assert diff_requests(before, after | {"max_tokens": 5, "temperature": 0.1, "trace_id": 7}) == []


def test_independent_changes_are_listed_with_their_values_and_blocks(request_pair):
    before, after = request_pair
    after["system"] = "Today is Tuesday."
    after["tools"] = [LOOKUP | {"name": "search"}]
    after["messages"][2] = user_message("Edited")
    assert summarize_differences(before, after) == [
        ("system-changed", "system", THINKING_PATHS),
        ("tools-changed", "tools.0", THINKING_PATHS),
        ("tools-changed", "tools", THINKING_PATHS),
        ("message-edited", "messages.2.content.0", THINKING_PATHS[1:]),
    ]
    system, added, removed, message = diff_requests(before, after)
    assert (system.old, system.new) == ("Today is Monday.", "Today is Tuesday.")
    assert (added.old, added.new["name"], removed.old["name"], removed.new) == (None, "search", "lookup", None)
    assert (message.old["text"], message.new["text"]) == ("Question 1 of a", "Edited")


def test_edit_of_the_last_message_invalidates_only_the_new_reply(request_pair):
    before, after = request_pair
    after["messages"][4] = user_message("Edited")
    assert summarize_differences(before, after) == [("message-edited", "messages.4.content.0", THINKING_PATHS[2:])]
    del after["messages"][5:]
    assert summarize_differences(before, after) == [("message-edited", "messages.4.content.0", [])]


def test_changes_are_listed_although_neither_request_has_thinking():
    before, after = build_requests(thinks=False)[2:]
    after["messages"][1] = assistant_message("Edited")
    assert summarize_differences(before, after | {"system": "New"}) == [
        ("system-changed", "system", []),
        ("text-edited", "messages.1.content.0", []),
    ]


def test_missing_thinking_is_a_difference(request_pair):
    before, after = request_pair
    after["messages"][3] = without_thinking(after["messages"][3])
    assert summarize_differences(before, after) == [("thinking-gap", "messages.3", THINKING_PATHS[2:])]


def test_thinking_that_the_first_request_omitted_is_a_difference(request_pair):
    before, after = request_pair
    before["messages"][3] = without_thinking(before["messages"][3])
    assert [(item.cause, item.invalidates) for item in diff_requests(before, after)] == [
        ("thinking-restored", THINKING_PATHS[2:])
    ]


def test_replaced_signature_is_a_difference(request_pair):
    before, after = request_pair
    after["messages"][1]["content"][0] = build_thinking("other")
    assert [item.cause for item in diff_requests(before, after)] == ["signature-altered"]


@pytest.mark.parametrize("placeholder", ["[REDACTED]", ""])
def test_signatures_that_the_logger_replaced_are_no_difference(request_pair, placeholder):
    before, after = request_pair
    for message in before["messages"][1::2] + after["messages"][1::2]:
        message["content"][0]["signature"] = placeholder
    assert diff_requests(before, after) == []
    after["messages"][2] = user_message("Edited")
    assert summarize_differences(before, after) == [("message-edited", "messages.2.content.0", THINKING_PATHS[1:])]


def test_saved_conversation_that_ends_in_a_reply_can_be_extended():
    *_, saved, _, after = build_requests(count=5)
    saved["messages"] = after["messages"][:6]
    assert diff_requests(saved, after) == []


@pytest.mark.parametrize("is_one_message", [False, True])
def test_continuation_of_a_paused_turn_is_no_difference(is_one_message):
    before, after = build_requests()[-1], build_requests()[-1]
    del before["messages"][-1]
    continuation = [build_thinking("continuation"), text_block("Done.")]
    if is_one_message:
        after["messages"][5]["content"] += continuation
    else:
        after["messages"].insert(6, assistant_message(continuation))
    assert diff_requests(before, after) == []
    (difference,) = diff_requests(before, after | {"system": "New"})
    assert len(difference.invalidates) == 4


def test_swapped_arguments_get_a_note(request_pair):
    before, after = request_pair
    result = diff_requests(after, before)
    assert (len(result), result.invalidated_blocks) == (1, [])
    assert "give the earlier request first" in result.notes[0]


def test_every_one_of_many_edits_is_listed():
    before, after = build_requests(count=47)[-2:]
    for message in after["messages"][:90:2]:
        message["content"] += "!"
    assert [item.path for item in diff_requests(before, after)] == [f"messages.{i}.content.0" for i in range(0, 90, 2)]


@pytest.mark.parametrize(
    "convert",
    [
        convert_to_converse,
        convert_to_invoke_model,
        lambda body: convert_to_invoke_model(body) | {"anthropic_version": "vertex-2023-10-16"},
        lambda body: body | {"model": "us.anthropic.claude-opus-5-5-v1:0", "betas": ["files-api-2025-04-14"]},
        lambda body: {"modelId": "anthropic.claude-opus-5-5", "body": json.dumps(convert_to_invoke_model(body))},
        lambda body: {"conversation_id": "7", "request": body},
        lambda body: {"system": body["system"], "messages": body["messages"]},
    ],
)
def test_body_of_each_platform_is_read(request_pair, convert):
    before, after = request_pair
    assert diff_requests(convert(before), convert(after)) == []
    (difference,) = diff_requests(convert(before), convert(after | {"system": "Today is Tuesday."}))
    assert (difference.cause, difference.new, len(difference.invalidates)) == ("system-changed", "Today is Tuesday.", 3)


def test_credential_is_not_shown(request_pair):
    before, after = request_pair
    result = diff_requests(before, after | {"system": f"Use {KEY}"})
    assert KEY[-12:] not in str(result) + json.dumps(result.to_dict())
    assert result[0].new == "Use [credential]"


def test_credential_of_a_header_is_not_shown(request_pair):
    key, (before, after) = "f3a9c17be04d5a6288c1", request_pair
    result = diff_requests(before, {"headers": {"x-api-key": key}, "request": after | {"system": f"Use {key}"}})
    assert key not in str(result)
    assert result[0].new == "Use [credential]"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"messages": [{"role": "user", ', "not valid JSON"),
        ('{"name": "app"}', "no requests"),
        (json.dumps(build_requests()), "4 Messages requests"),
        (json.dumps({"messages": [{"role": "robot", "content": "Hi"}]}), "messages.0.role"),
        (json.dumps(build_requests(thread={"type": "continue", "previous_message_id": "msg_1"})[0]), "thread"),
    ],
)
def test_unusable_input_is_named(request_pair, text, problem):
    with pytest.raises(CassetteError, match=f"`after`.*{problem}"):
        diff_requests(request_pair[0], text)


def test_command_prints_differences_and_sets_the_exit_status(request_pair, tmp_path):
    before, after, report = (tmp_path / name for name in ("before.json", "after.json", "report.json"))
    arguments = ["diff", str(before), str(after), "--json", str(report)]
    before.write_text(json.dumps(request_pair[0], indent=2), "utf-16")
    assert CliRunner().invoke(main, arguments).exit_code == 2
    after.write_text(json.dumps(request_pair[1]))
    assert CliRunner().invoke(main, arguments).exit_code == 0
    after.write_text(json.dumps(request_pair[1] | {"system": "Today is Tuesday."}))
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 1
    assert 'before  "Today is Monday."\n    after   "Today is Tuesday."' in result.stdout
    assert json.loads(report.read_text())["differences"][0]["invalidates"] == THINKING_PATHS


@settings(max_examples=40)
@given(mutations(conversations()))
def test_diff_agrees_with_the_mock(mutation):
    result, differences = (
        mutation.judge(),
        diff_requests(mutation.conversation.request, copy.deepcopy(mutation.request)),
    )
    dropped = [entry["path"] for entry in result.input_transformations or () if entry["reason"].startswith("prefix")]
    causes = {finding.cause for finding in result.report.findings}
    # A body does not show its headers.
    if causes - {"invalid-request", "beta-missing"}:
        assert differences
    if result.status == 400 and "bound to a different conversation" in result.error:
        assert differences.invalidated_blocks
        assert causes <= {item.cause for item in differences}
    if result.status == 200 and result.input_transformations is not None:
        assert sorted(differences.invalidated_blocks) == sorted(dropped)
    if not mutation.expected.causes and not causes:
        assert differences == []
