"""Keys, accounts, linked accounts and end users."""

from datetime import date, datetime, timedelta, timezone

import pytest

from support.api import HELLO, THREADS_BETA
from support.binding import allowed_entries, block_path, dropped_entries, get_transformations
from support.client import MODEL, Chat, build_binding_fields, post_messages, without_thinking
from support.features import create_chat, get_input_tokens
from support.verdicts import get_findings, get_note_causes
from thinkcheck.mockserver import MockServer

BOUND_MODEL = "claude-sonnet-5-5"
ACCOUNTS = {
    "key-a": "acme",
    "key-a2": "acme",
    "key-b": "bolt",
    "key-child": {"name": "acme-eu", "parent": "acme"},
    "key-ann": {"name": "acme", "end_user": "ann"},
    "key-bob": {"name": "acme", "end_user": "bob"},
    "uprof_reseller": {"access_type": "passthrough"},
    "uprof_partner": {"access_type": "passthrough"},
    "uprof_customer": {"access_type": "application"},
}


def select_key(api_key):
    return {"headers": {"x-api-key": api_key}}


@pytest.fixture
def mock():
    with MockServer(accounts=ACCOUNTS) as server:
        yield server


@pytest.mark.rule("B97", "B98", "B99")
@pytest.mark.parametrize(
    ("model", "producer", "reader", "reason"),
    [
        (BOUND_MODEL, "key-a", "key-a2", None),
        (BOUND_MODEL, "key-a", "key-child", None),
        (BOUND_MODEL, "unlisted", "another", None),
        (BOUND_MODEL, "key-a", "key-b", "organization"),
        (BOUND_MODEL, "key-a", "unlisted", "organization"),
        (MODEL, "key-a", "key-b", None),
        (MODEL, "key-ann", "key-bob", "end_user"),
        (MODEL, "key-ann", "key-a", None),
        (BOUND_MODEL, "key-ann", "key-b", "organization"),
    ],
)
def test_block_is_dropped_for_other_organization_or_end_user(mock, model, producer, reader, reason):
    chat = Chat(mock, model=model, **build_binding_fields("error"), **select_key(producer)).add_turns(1)
    expected = dropped_entries(block_path(1), reason=f"{reason}_binding_mismatch") if reason else []
    assert get_transformations(chat.send(**select_key(reader))) == expected
    assert (get_findings(mock), get_note_causes(mock)) == ([], ["account-switch"] if reason else [])


def select_profile(profile_id):
    return {"headers": {"anthropic-user-profile-id": profile_id}}


@pytest.mark.rule("B99")
@pytest.mark.parametrize(
    ("first", "second", "is_dropped"),
    [
        ("uprof_reseller", "uprof_reseller", False),
        ("uprof_reseller", "uprof_partner", True),
        ("uprof_reseller", "uprof_customer", True),
        ("uprof_reseller", "uprof_unlisted", True),
        ("uprof_reseller", None, True),
        ("uprof_customer", "uprof_unlisted", False),
        ("uprof_customer", None, False),
    ],
)
def test_switch_to_or_from_a_passthrough_profile_drops_blocks(mock, first, second, is_dropped):
    expected = dropped_entries(block_path(1), reason="end_user_binding_mismatch") if is_dropped else []
    for producer, reader in ((first, second), (second, first)):
        chat = Chat(mock, **build_binding_fields("error"), **select_profile(producer)).add_turns(1)
        assert get_transformations(chat.send(**select_profile(reader))) == expected
    assert (get_findings(mock), get_note_causes(mock)) == ([], ["account-switch"] if is_dropped else [])


@pytest.mark.rule("B99", "T6")
@pytest.mark.parametrize(("profile_id", "status"), [("uprof_reseller", 404), ("uprof_customer", 200)])
def test_thread_belongs_to_its_passthrough_profile(mock, profile_id, status):
    message_id = post_messages(
        mock, HELLO, betas=[THREADS_BETA], thread={"type": "create"}, **select_profile(profile_id)
    ).json["id"]
    thread = {"type": "continue", "previous_message_id": message_id}
    assert post_messages(mock, HELLO, betas=[THREADS_BETA], thread=thread).status == status


@pytest.mark.rule("B97")
def test_account_failover_keeps_chain_and_does_not_bill_dropped_blocks(mock):
    chat = create_chat(mock, model=BOUND_MODEL, **select_key("key-a")).add_turns(1)
    assert get_input_tokens(chat.send(**select_key("key-b"))) < get_input_tokens(chat.send())
    chat.add_turn(**select_key("key-b"))
    chat.add_turn()
    assert get_transformations(chat.send()) == dropped_entries(block_path(3), reason="organization_binding_mismatch")
    assert get_findings(mock) == []


def test_omitting_blocks_of_other_account_is_note(mock):
    chat = Chat(mock, model=BOUND_MODEL, **select_key("key-a")).add_turns(1)
    chat.send(list(map(without_thinking, chat.messages)), **select_key("key-b"))
    assert (get_findings(mock), get_note_causes(mock)) == ([], ["account-switch"])


@pytest.mark.rule("B98")
def test_all_keys_share_one_account_by_default():
    with MockServer() as mock:
        chat = create_chat(mock, model=BOUND_MODEL, **select_key("key-a")).add_turns(1)
        assert get_transformations(chat.send(**select_key("key-b"))) == []


@pytest.mark.rule("B57", "B58")
@pytest.mark.parametrize(
    ("created", "model", "status"),
    [
        ("2026-08-30", MODEL, 200),
        (date(2026, 8, 31), MODEL, 400),
        (datetime(2026, 8, 31, 1, tzinfo=timezone(timedelta(hours=2))), MODEL, 200),
        ("2026-08-30", "claude-fable-5-2", 400),
    ],
)
def test_account_creation_date_selects_default_action(created, model, status):
    with MockServer(accounts={"dummy": {"created": created}}, account="drop") as mock:
        response = create_chat(mock, model=model).add_turns(1).send(system="New.")
    assert response.status == status
    assert status == 400 or get_transformations(response) == allowed_entries(block_path(1))


@pytest.mark.parametrize(
    "account",
    [
        {"created": "soon"},
        {"nmae": "acme"},
        7,
        {"access_type": "reseller"},
        {"access_type": "passthrough", "name": "a"},
    ],
)
def test_invalid_account_error_omits_key(account):
    with pytest.raises(ValueError, match="Entry 1 of `accounts`") as error:
        MockServer(accounts={"secret-key": account})
    assert "secret-key" not in str(error.value)
