"""The model table, and which models can read each model's blocks."""

from typing import NamedTuple

import pytest

from support.binding import (
    BETA,
    BOUND,
    ERROR,
    allowed_entries,
    block_path,
    dropped_entries,
    get_error_message,
    get_transformations,
    model_mismatch_entries,
    sign_for_other_account,
)
from support.client import (
    LOOKUP,
    THINK,
    Chat,
    assistant_message,
    post_messages,
    system_message,
    text_block,
    user_message,
)
from thinkcheck.mockserver import MockServer


class ModelTraits(NamedTuple):
    # The accounts on which a mismatch is a 400 if `prefix_mismatch_behavior` is unset.
    enforced_for: str | None
    is_account_bound: bool
    # Adaptive, Enabled, Disabled, beTween_tools; in lower case if only at effort `high` or below.
    thinking_types: str
    thinks_by_default: bool
    display: str


def expand_model_names(table):
    """Return `table` with one entry for each of the space-separated names in its keys."""
    return {name: value for names, value in table.items() for name in names.split()}


MODELS_4_5 = "opus-4-5 opus-4-5-20251101 sonnet-4-5 sonnet-4-5-20250929 haiku-4-5 haiku-4-5-20251001"
MODEL_TABLE = expand_model_names(
    {
        "opus-5-6 sonnet-5-6 fable-5-2 mythos-5-2": ModelTraits("always", True, "A", True, "omitted"),
        "mythos-5-1": ModelTraits("always", False, "A", True, "omitted"),
        "fable-5-1 opus-5-5": ModelTraits("new accounts", False, "A", True, "omitted"),
        "sonnet-5-5": ModelTraits("new accounts", True, "At", True, "omitted"),
        "haiku-5-5": ModelTraits("new accounts", True, "Ad", True, "omitted"),
        "fable-5 mythos-5": ModelTraits(None, False, "A", True, "omitted"),
        "mythos-preview": ModelTraits(None, False, "AE", True, "omitted"),
        "opus-5": ModelTraits(None, False, "Ad", True, "omitted"),
        "sonnet-5": ModelTraits(None, False, "AD", True, "omitted"),
        "opus-4-8 opus-4-7": ModelTraits(None, False, "AD", False, "omitted"),
        "opus-4-6 sonnet-4-6": ModelTraits(None, False, "AED", False, "summarized"),
        MODELS_4_5: ModelTraits(None, False, "ED", False, "summarized"),
    }
)
BASE_GROUP = f"sonnet-5 opus-4-8 opus-4-7 opus-4-6 sonnet-4-6 {MODELS_4_5}"
ADDITIONAL_PRODUCERS = expand_model_names(
    {
        f"{BASE_GROUP} opus-5 haiku-5-5 mythos-preview": "",
        "sonnet-5-5": "haiku-5-5",
        "opus-5-5": "opus-5 sonnet-5-5 haiku-5-5",
        "fable-5 mythos-5": "fable-5 mythos-5 mythos-preview opus-5",
        "fable-5-1 mythos-5-1": "fable-5-1 mythos-5-1 fable-5 mythos-5 opus-5 opus-5-5",
        "fable-5-2 mythos-5-2": (
            "fable-5-2 mythos-5-2 fable-5-1 mythos-5-1 fable-5 mythos-5 opus-5 opus-5-5 sonnet-5-5 haiku-5-5"
        ),
        "sonnet-5-6": "opus-5 opus-5-5 sonnet-5-5 haiku-5-5",
        "opus-5-6": "fable-5-2 mythos-5-2 opus-5 opus-5-5 sonnet-5-5 sonnet-5-6 haiku-5-5",
    }
)
NO_FORCED_TOOL = "fable-5-1 mythos-5-1 fable-5-2 mythos-5-2 opus-5-5 opus-5-6 sonnet-5-5 sonnet-5-6"
NO_SYSTEM_ROLE = f"mythos-preview sonnet-5 opus-4-7 opus-4-6 sonnet-4-6 {MODELS_4_5}"

THINKING_BY_LETTER = {
    "A": {"type": "adaptive"},
    "E": {"type": "enabled", "budget_tokens": 1024},
    "D": {"type": "disabled"},
    "T": {"type": "between_tools"},
}
USE_ADAPTIVE = ' Use "thinking.type.adaptive" and "output_config.effort" to control thinking behavior.'
TYPE_ERRORS = {
    "A": "adaptive thinking is not supported on this model",
    "E": '"thinking.type.enabled" is not supported for this model.' + USE_ADAPTIVE,
    "D": '"thinking.type.disabled" is not supported for this model.' + USE_ADAPTIVE,
    "T": '"thinking.type.between_tools" is not supported for this model.',
}
DISABLED_TYPE_ERRORS = {
    "mythos-preview": (
        '"thinking.type.disabled" is not supported for this model. Thinking defaults to adaptive mode when not '
        'specified; use "thinking.type.enabled" with "budget_tokens" for extended thinking.'
    ),
    "sonnet-5-5": (
        'To turn thinking off on this model, send "thinking": {"type": "between_tools"} instead of '
        '{"type": "disabled"}. The model does not think before responding. The short updates it writes between tool '
        "calls come back as thinking blocks."
    ),
}
GO = [user_message("Go")]

for_each_model = pytest.mark.parametrize("name", MODEL_TABLE)


def create_one_turn_chat(mock, name):
    chat = Chat(mock, model=f"claude-{name}", **BETA)
    chat.add_turn(THINK, text_block("Done."))
    return chat


@pytest.mark.rule("B57", "B58", "B59", "B95")
@for_each_model
@pytest.mark.parametrize("account", ["enforce", "allow", "drop"])
def test_default_mismatch_action_depends_on_model_and_account(name, account):
    with MockServer(account=account) as mock:
        response = create_one_turn_chat(mock, name).send(system="New")
    match MODEL_TABLE[name].enforced_for, account:
        case None, _:
            assert get_transformations(response) == []
        case _, "drop":
            assert get_transformations(response) == dropped_entries(block_path(1))
        case "new accounts", "allow":
            assert get_transformations(response) == allowed_entries(block_path(1))
        case _:
            assert BOUND in response.error


@pytest.mark.rule("B95")
@for_each_model
def test_account_binding_matches_model_table(mock, name):
    chat = create_one_turn_chat(mock, name)
    content = chat.messages[1]["content"]
    content[0] = sign_for_other_account(content[0])
    expected = (
        dropped_entries(block_path(1), reason="organization_binding_mismatch")
        if MODEL_TABLE[name].is_account_bound
        else []
    )
    assert get_transformations(chat.send()) == expected


@pytest.mark.rule("B68", "B89", "B95")
@for_each_model
def test_accepted_thinking_types_match_model_table(mock, name):
    type_errors = TYPE_ERRORS | {"D": DISABLED_TYPE_ERRORS.get(name, TYPE_ERRORS["D"])}
    expected = {
        letter: None if letter in MODEL_TABLE[name].thinking_types.upper() else type_errors[letter]
        for letter in THINKING_BY_LETTER
    }
    errors = {
        key: get_error_message(post_messages(mock, GO, model=f"claude-{name}", thinking=value))
        for key, value in THINKING_BY_LETTER.items()
    }
    assert errors == expected


@pytest.mark.rule("B89", "B95")
@pytest.mark.parametrize("effort", ["high", "xhigh", "max"])
@pytest.mark.parametrize("name", ["sonnet-5-5", "haiku-5-5", "opus-5", "sonnet-5", "opus-4-8", "opus-4-7"])
def test_highest_efforts_require_thinking_on_some_models(mock, name, effort):
    off_letter = MODEL_TABLE[name].thinking_types[-1]
    fields = {"model": f"claude-{name}", "output_config": {"effort": effort}}
    expected = (
        f"output_config.effort '{effort}' is not supported when thinking is disabled on this model. "
        "Use effort 'high' or below, or enable thinking."
    )
    error = get_error_message(post_messages(mock, GO, thinking=THINKING_BY_LETTER[off_letter.upper()], **fields))
    assert error == (expected if off_letter.islower() and effort != "high" else None)
    assert get_error_message(post_messages(mock, GO, thinking=THINKING_BY_LETTER["A"], **fields)) is None


@pytest.mark.rule("B69", "B95")
@for_each_model
def test_default_thinking_and_display_match_model_table(mock, name):
    traits = MODEL_TABLE[name]
    assert (
        post_messages(mock, GO, model=f"claude-{name}").content[0]["type"] == "thinking"
    ) == traits.thinks_by_default
    block = post_messages(
        mock, GO, model=f"claude-{name}", thinking=THINKING_BY_LETTER[traits.thinking_types[0]]
    ).content[0]
    assert ("summarized" if block["thinking"] else "omitted") == traits.display


@pytest.mark.rule("B89")
@for_each_model
@pytest.mark.parametrize("tool_choice", [{"type": "any"}, {"type": "tool", "name": "lookup"}], ids=["any", "tool"])
def test_forced_tool_is_rejected_on_listed_models(mock, name, tool_choice):
    error = get_error_message(post_messages(mock, GO, model=f"claude-{name}", tools=[LOOKUP], tool_choice=tool_choice))
    expected = 'tool_choice: type "tool" and "any" are not supported for this model.'
    assert error == (expected if name in NO_FORCED_TOOL.split() else None)


@pytest.mark.rule("B89")
@for_each_model
def test_prefill_is_accepted_only_on_4_5_models(mock, name):
    error = get_error_message(post_messages(mock, [*GO, assistant_message("Well,")], model=f"claude-{name}"))
    expected = "This model does not support assistant message prefill. The conversation must end with a user message."
    assert error == (None if name in MODELS_4_5.split() else expected)


@pytest.mark.rule("B89")
@for_each_model
def test_system_message_is_rejected_on_listed_models(mock, name):
    error = get_error_message(post_messages(mock, [*GO, system_message("Be brief.")], model=f"claude-{name}"))
    assert error == ("role 'system' is not supported on this model" if name in NO_SYSTEM_ROLE.split() else None)


@pytest.mark.rule("B47", "B96")
def test_each_model_reads_only_blocks_of_compatible_producers(mock):
    chat = Chat(mock, **BETA)
    for producer in MODEL_TABLE:
        chat.add_turn(THINK, text_block(producer), model=f"claude-{producer}")
    actual, expected = {}, {}
    for reader in MODEL_TABLE:
        readable = f"{reader} {BASE_GROUP} {ADDITIONAL_PRODUCERS[reader]}".split()
        expected[reader] = model_mismatch_entries(
            *(block_path(2 * index + 1) for index, name in enumerate(MODEL_TABLE) if name not in readable)
        )
        actual[reader] = get_transformations(chat.send(model=f"claude-{reader}"))
    assert actual == expected


@pytest.mark.rule("B7", "B96")
@pytest.mark.parametrize(
    ("producer", "reader", "is_checked"),
    [
        ("opus-5-5", "sonnet-5-6", True),
        ("opus-5", "sonnet-5-6", False),
        ("fable-5-2", "opus-5-6", True),
        ("mythos-5-2", "opus-5-6", True),
    ],
)
def test_5_6_models_check_the_prefix_of_blocks_from_checking_models(mock, producer, reader, is_checked):
    error = get_error_message(create_one_turn_chat(mock, producer).send(model=f"claude-{reader}", system="New"))
    assert BOUND in error if is_checked else error is None


@pytest.mark.rule("B96")
def test_unreadable_block_is_unbilled_only_in_that_request(mock):
    chat = create_one_turn_chat(mock, "opus-5-5")
    switched, restored = chat.send(model="claude-haiku-5-5"), chat.send()
    assert (get_transformations(switched), get_transformations(restored)) == (model_mismatch_entries(block_path(1)), [])
    assert switched.json["usage"]["input_tokens"] < restored.json["usage"]["input_tokens"]


@pytest.mark.rule("B96")
@pytest.mark.parametrize("name", ["opus-4-1-20250805", "sonnet-4-20250514", "3-7-sonnet-latest", "3-5-haiku-20241022"])
def test_earlier_models_belong_to_the_base_group(mock, name):
    assert get_transformations(create_one_turn_chat(mock, name).send(model="claude-haiku-5-5", **ERROR)) == []


@pytest.mark.rule("B95")
@pytest.mark.parametrize("name", ["opus-6", "opus-5-5-20261001", "fable-5-3"])
def test_unlisted_model_is_checked_like_nearest_in_family(mock, name):
    chat = create_one_turn_chat(mock, name)
    assert get_transformations(chat.send()) == []
    assert BOUND in chat.send(system="New").error
