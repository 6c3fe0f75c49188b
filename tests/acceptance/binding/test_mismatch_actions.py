"""The action on a prefix mismatch, the settings that select it, and how the response reports it."""

import pytest

from support.binding import (
    BETA,
    DROP,
    ERROR,
    NEEDS_BETA,
    SYSTEM_DIFFERS,
    allowed_entries,
    block_path,
    dropped_entries,
    format_mismatch,
    get_error_message,
    get_mismatched_paths,
    get_transformations,
    model_mismatch_entries,
    sign_for_other_account,
)
from support.client import (
    BINDING_BETA,
    LOOKUP,
    THINK,
    Chat,
    assistant_message,
    post_messages,
    system_message,
    text_block,
    user_message,
    without_thinking,
)
from support.features import get_input_tokens
from thinkcheck.mockserver import MockServer

ACCOUNTS = ["enforce", "allow", "drop"]
DROP_BINDING = {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
UPDATES_BETA = "thinking-display-updates-2026-08-18"
GO = [user_message("Go")]


@pytest.fixture
def account():
    return "enforce"


@pytest.fixture
def chat(account):
    """A chat of two turns, whose blocks fail the prefix check under any other `system`."""
    with MockServer(account=account) as mock:
        yield Chat(mock, system="Old").add_turns(2)


@pytest.mark.rule("B55", "B75")
@pytest.mark.parametrize("account", ACCOUNTS)
def test_error_rejects_every_request_on_any_account(chat):
    errors = [chat.send(system="New", **ERROR).error for _ in range(2)]
    assert errors == [format_mismatch(block_path(1), SYSTEM_DIFFERS)] * 2
    assert get_transformations(chat.send(**ERROR)) == []


@pytest.mark.rule("B56", "B75")
@pytest.mark.parametrize("account", ACCOUNTS)
def test_drop_block_drops_without_billing_on_any_account(chat):
    response = chat.send(system="New", **DROP)
    assert get_transformations(response) == dropped_entries(block_path(1), block_path(3))
    response_without_thinking = chat.send([without_thinking(message) for message in chat.messages], system="New")
    assert get_input_tokens(response) == get_input_tokens(response_without_thinking) < get_input_tokens(chat.send())


@pytest.mark.rule("B56")
def test_drop_block_applies_to_one_request(chat):
    assert get_transformations(chat.send(system="New", **DROP)) != []
    assert chat.send(system="New").status == 400
    assert get_transformations(chat.send(**DROP)) == []


@pytest.mark.rule("B57", "B59", "B63")
@pytest.mark.parametrize(
    "thinking",
    [{}, {"block_binding": None}, {"block_binding": {}}, {"block_binding": {"prefix_mismatch_behavior": None}}],
    ids=str,
)
def test_unset_acts_as_error_on_the_default_account(mock, thinking):
    response = Chat(mock).add_turns(1).send(system="New", thinking={"type": "adaptive", **thinking}, **BETA)
    assert response.error == format_mismatch(block_path(1), SYSTEM_DIFFERS)


@pytest.mark.rule("B58", "B59", "B75", "B76")
@pytest.mark.parametrize("account", ["allow"])
def test_allow_account_accepts_and_bills_mismatched_blocks(chat):
    response = chat.send(system="New", **BETA)
    assert get_transformations(response) == allowed_entries(block_path(1), block_path(3))
    assert get_input_tokens(response) == get_input_tokens(chat.send())


@pytest.mark.rule("B59")
@pytest.mark.parametrize("account", ["drop"])
def test_drop_account_drops_when_unset(chat):
    assert get_transformations(chat.send(system="New", **BETA)) == dropped_entries(block_path(1), block_path(3))


@pytest.mark.rule("B76", "B77")
@pytest.mark.parametrize("account", ["allow"])
def test_allow_account_lists_only_block_after_gap(chat):
    chat.add_turns(2)
    chat.messages[3] = without_thinking(chat.messages[3])
    assert get_transformations(chat.send(**BETA)) == allowed_entries(block_path(5))
    assert get_transformations(chat.send(**DROP)) == dropped_entries(block_path(5), block_path(7))


@pytest.mark.rule("B60", "B61")
@pytest.mark.parametrize("fields", [BETA, ERROR, DROP], ids=["unset", "error", "drop_block"])
@pytest.mark.parametrize("reader", ["claude-haiku-5-5", "claude-opus-5"])
def test_model_mismatch_drops_regardless_of_setting(chat, reader, fields):
    assert get_transformations(chat.send(model=reader, **fields)) == model_mismatch_entries(
        block_path(1), block_path(3)
    )


@pytest.mark.rule("B61")
@pytest.mark.parametrize("fields", [BETA, ERROR, DROP], ids=["unset", "error", "drop_block"])
def test_a_model_that_does_not_check_reports_no_prefix_mismatch(mock, fields):
    chat = Chat(mock, model="claude-opus-5").add_turns(2)
    assert get_transformations(chat.send(system="New", **fields)) == []


@pytest.mark.rule("B62")
@pytest.mark.parametrize(
    ("model", "thinking_off_type"), [("claude-haiku-5-5", "disabled"), ("claude-sonnet-5-5", "between_tools")]
)
def test_prefix_check_runs_with_thinking_off(mock, model, thinking_off_type):
    chat = Chat(mock, model=model).add_turns(1)
    assert get_error_message(chat.send(thinking={"type": thinking_off_type})) is None
    assert chat.send(thinking={"type": thinking_off_type}, system="New").error == format_mismatch(
        block_path(1), NEEDS_BETA, SYSTEM_DIFFERS
    )


@pytest.mark.rule("B63")
def test_binding_beta_is_recognized_among_other_betas(chat):
    headers = {"anthropic-beta": f"files-api-2025-04-14, {BINDING_BETA},effort-2025-11-24"}
    assert get_transformations(chat.send(system="New", thinking=DROP["thinking"], headers=headers)) == dropped_entries(
        block_path(1), block_path(3)
    )


@pytest.mark.rule("B64", "B89", "B91")
@pytest.mark.parametrize("system", ["Old", "New"])
def test_block_binding_requires_beta(chat, system):
    response = chat.send(system=system, thinking=DROP["thinking"])
    assert response.error == "thinking.adaptive.block_binding: Extra inputs are not permitted"


@pytest.mark.rule("B64", "B65", "B89")
def test_block_binding_is_accepted_with_thinking_budget(mock):
    fields = {"model": "claude-opus-4-6", "thinking": {"type": "enabled", "budget_tokens": 1024, **DROP_BINDING}}
    assert get_transformations(post_messages(mock, GO, **fields, **BETA)) == []
    assert post_messages(mock, GO, **fields).error == "thinking.enabled.block_binding: Extra inputs are not permitted"


@pytest.mark.rule("B65", "B68", "B89")
@pytest.mark.parametrize("extra_fields", [DROP_BINDING, {"display": "omitted"}, {"budget_tokens": 1024}], ids=str)
@pytest.mark.parametrize(
    ("model", "thinking_off_type"), [("claude-haiku-5-5", "disabled"), ("claude-sonnet-5-5", "between_tools")]
)
def test_thinking_off_rejects_other_keys(mock, model, thinking_off_type, extra_fields):
    response = post_messages(mock, GO, model=model, thinking={"type": thinking_off_type, **extra_fields}, **BETA)
    assert response.error == f"thinking.{thinking_off_type}.{next(iter(extra_fields))}: Extra inputs are not permitted"


@pytest.mark.rule("B66", "B89")
@pytest.mark.parametrize("value", ["drop", "ERROR", "", 1, True])
def test_invalid_mismatch_behavior_is_rejected(mock, value):
    thinking = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": value}}
    assert post_messages(mock, GO, thinking=thinking, **BETA).error == (
        "thinking.adaptive.block_binding.prefix_mismatch_behavior: Input should be 'error' or 'drop_block'"
    )


@pytest.mark.rule("B66", "B89")
def test_old_setting_name_is_accepted_only_without_new_name(chat):
    binding = {"mismatch_behavior": "drop_block"}
    fields = {"system": "New", "thinking": {"type": "adaptive", "block_binding": binding}, **BETA}
    assert get_transformations(chat.send(**fields)) == dropped_entries(block_path(1), block_path(3))
    binding["prefix_mismatch_behavior"] = "drop_block"
    assert chat.send(**fields).error == (
        "cannot set both block_binding.prefix_mismatch_behavior and block_binding.mismatch_behavior; "
        "send only prefix_mismatch_behavior"
    )


@pytest.mark.rule("B67")
def test_block_binding_is_accepted_without_thinking_type(mock):
    chat = Chat(mock, model="claude-fable-5-1").add_turns(1)
    assert get_transformations(chat.send(system="New", thinking=DROP_BINDING, **BETA)) == dropped_entries(block_path(1))
    assert chat.send(thinking={"display": "omitted"}).status == 400


@pytest.mark.rule("B68")
@pytest.mark.parametrize(("budget", "status"), [(None, 400), (1023, 400), (1024, 200), (4095, 200), (4096, 400)])
def test_budget_must_be_between_1024_and_max_tokens(mock, budget, status):
    thinking = {"type": "enabled"} | ({"budget_tokens": budget} if budget else {})
    assert post_messages(mock, GO, model="claude-opus-4-6", max_tokens=4096, thinking=thinking).status == status


def describe_blocks(content):
    """Return whether each thinking block in `content` has text, and the type of each other block."""
    return [bool(block["thinking"]) if block["type"] == "thinking" else block["type"] for block in content]


@pytest.mark.rule("B69")
@pytest.mark.parametrize(
    ("thinking", "betas", "expected"),
    [
        ({"type": "adaptive", "display": "summarized"}, [], [True, "tool_use"]),
        ({"type": "adaptive", "display": "omitted"}, [], [False, "tool_use"]),
        ({"type": "adaptive", "display": "updates"}, [UPDATES_BETA], [False, True, "tool_use"]),
        ({"type": "adaptive", "display": "titles"}, ["thinking-display-titles-2026-12-01"], [True, "tool_use"]),
        ({"type": "between_tools"}, [], [True, "tool_use"]),
    ],
    ids=str,
)
def test_display_selects_thinking_text_and_may_change(mock, thinking, betas, expected):
    chat = Chat(mock, model="claude-sonnet-5-5", tools=[LOOKUP])
    assert describe_blocks(chat.add_turn(thinking=thinking, betas=betas)) == expected
    assert get_mismatched_paths(chat) == []


@pytest.mark.rule("B69", "B89")
@pytest.mark.parametrize(("display", "betas"), [("updates", []), ("titles", [UPDATES_BETA]), ("full", [UPDATES_BETA])])
def test_unknown_display_or_missing_beta_is_rejected(mock, display, betas):
    response = post_messages(mock, GO, thinking={"type": "adaptive", "display": display}, betas=betas)
    assert response.error == "thinking.adaptive.display: Input should be 'summarized', 'omitted'"


@pytest.mark.rule("B70")
def test_reply_without_thinking_keeps_chain(chat):
    assert chat.add_turn(text_block("No need to think.")) == [text_block("No need to think.")]
    assert get_mismatched_paths(chat.add_turns(1)) == []


@pytest.mark.rule("B63", "B71")
@pytest.mark.parametrize("account", ["allow", "drop"])
@pytest.mark.parametrize("system", ["Old", "New"])
def test_only_the_beta_adds_input_transformations(chat, system):
    plain, with_beta = chat.send(system=system), chat.send(system=system, **BETA)
    assert "input_transformations" not in plain.json
    assert len(get_transformations(with_beta)) == (2 if system == "New" else 0)
    assert get_input_tokens(plain) == get_input_tokens(with_beta)


@pytest.mark.rule("B72", "B73", "B74", "B78")
def test_entries_are_in_request_order_with_unmerged_paths(mock):
    chat = Chat(mock)
    chat.messages = [user_message("One"), user_message("Two"), system_message("Three")]
    first = chat.add_turn(text_block(" "), THINK, text_block("a"), THINK, text_block("b"))
    chat.add_turn(model="claude-fable-5")
    chat.add_turn()
    chat.messages[3:4] = [assistant_message(first[:3]), assistant_message(first[3:])]
    expected = (
        dropped_entries(block_path(3, 1), block_path(4, 0))
        + model_mismatch_entries(block_path(6))
        + dropped_entries(block_path(8))
    )
    assert get_transformations(chat.send(system="New", **DROP)) == expected


@pytest.mark.rule("B60", "B74", "B93")
def test_entry_has_reason_with_highest_precedence(mock):
    chat = Chat(mock, model="claude-sonnet-5-5").add_turns(1)
    assert get_transformations(chat.send(system="New", **DROP)) == dropped_entries(block_path(1))
    chat.fields |= {"system": "New", "model": "claude-haiku-5-5", **ERROR}
    assert get_transformations(chat.send()) == model_mismatch_entries(block_path(1))
    content = chat.messages[1]["content"]
    content[0] = sign_for_other_account(content[0])
    assert get_transformations(chat.send()) == dropped_entries(block_path(1), reason="organization_binding_mismatch")


@pytest.mark.rule("B71", "B79")
def test_stream_reports_transformations_only_in_message_start(chat):
    start, *later_events = chat.send(system="New", stream=True, **DROP).events
    assert start["message"]["input_transformations"] == dropped_entries(block_path(1), block_path(3))
    assert "input_transformations" not in str(later_events)
    assert b"input_transformations" not in chat.send(stream=True).body


@pytest.mark.rule("B80")
def test_rejected_streaming_request_gets_json_400(chat):
    response = chat.send(system="New", stream=True, **ERROR)
    assert (response.status, response.headers.get_content_type()) == (400, "application/json")
    assert response.error == format_mismatch(block_path(1), SYSTEM_DIFFERS)


@pytest.mark.rule("B80")
@pytest.mark.parametrize("display", ["omitted", "summarized"])
def test_streamed_block_ends_with_one_valid_signature(mock, display):
    events = post_messages(mock, GO, stream=True, thinking={"type": "adaptive", "display": display}).events
    start, *delta_events, signature_event, stop = [event for event in events if event.get("index") == 0]
    assert start["content_block"] == {"type": "thinking", "thinking": "", "signature": ""}
    assert {event["delta"]["type"] for event in delta_events} == {"thinking_delta"}
    chunks = [event["delta"]["thinking"] for event in delta_events]
    assert chunks == [""] if display == "omitted" else all(chunks)
    assert (signature_event["delta"]["type"], stop["type"]) == ("signature_delta", "content_block_stop")
    assert events[events.index(start) + 1] == {"type": "ping"}
    block = {"type": "thinking", "thinking": "".join(chunks), "signature": signature_event["delta"]["signature"]}
    assert (
        get_mismatched_paths(Chat(mock), [*GO, assistant_message([block, text_block("Done.")]), user_message("More")])
        == []
    )
