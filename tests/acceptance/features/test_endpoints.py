"""Token counting, the Models API and Message Batches."""

import json

import anthropic
import pytest

from support.api import CONTEXT_BETA, HELLO, THREADS_BETA, get_bad_request_message, get_rejection
from support.binding import BOUND, allowed_entries, block_path, dropped_entries
from support.client import (
    BINDING_BETA,
    HEADERS,
    LOOKUP,
    MODEL,
    Chat,
    assistant_message,
    build_binding_fields,
    send_request,
    user_message,
    without_thinking,
)
from support.features import (
    COMPACT,
    FALLBACK,
    SUMMARIZE,
    THRESHOLD,
    assert_clean,
    build_context_edits,
    get_input_tokens,
)
from support.sdk import create_client
from support.verdicts import get_findings
from thinkcheck.mockserver import MockServer
from thinkcheck.wire.models import MODELS


def count_tokens(chat, messages=None, **fields):
    return chat.send(messages, **{"path": "/v1/messages/count_tokens", "max_tokens": None} | fields)


@pytest.fixture
def client(mock):
    return create_client(mock)


@pytest.mark.rule("A90")
def test_token_count_equals_input_tokens_of_same_request(mock, client):
    chat = Chat(mock, tools=[LOOKUP], system="Be brief.").add_turns(3)
    token_count = client.messages.count_tokens(model=MODEL, messages=chat.messages, **chat.fields)
    assert token_count.to_dict() == {"input_tokens": get_input_tokens(chat.send())}


@pytest.mark.rule("A90")
@pytest.mark.parametrize("field", [{"max_tokens": 9}, {"stream": False}, {"metadata": {}}, {"temperature": 1}], ids=str)
def test_token_count_rejects_generation_fields(mock, field):
    assert (
        get_bad_request_message(count_tokens(Chat(mock), HELLO, **field))
        == f"{next(iter(field))}: Extra inputs are not permitted"
    )


@pytest.mark.rule("A90")
def test_token_count_skips_window_prefill_and_compaction(mock):
    chat = Chat(mock, betas=[THRESHOLD])
    assert (
        count_tokens(chat, [user_message("word " * 200_000)], model="claude-haiku-4-5").json["input_tokens"] > 200_000
    )
    assert get_rejection(count_tokens(chat, [*HELLO, assistant_message("Well")], compaction=SUMMARIZE)) is None
    assert (
        count_tokens(chat, [user_message("word " * 200_000)], **build_context_edits(COMPACT)).json["input_tokens"]
        > 200_000
    )


@pytest.mark.rule("A90")
def test_token_count_applies_context_edits(mock):
    chat = Chat(mock, betas=[CONTEXT_BETA]).add_turns(2)
    edited = count_tokens(chat, **build_context_edits({"type": "clear_thinking_20251015"})).json
    assert (
        edited["input_tokens"]
        < edited["context_management"]["original_input_tokens"]
        == count_tokens(chat).json["input_tokens"]
    )


@pytest.mark.rule("A90", "B81")
def test_token_count_runs_prefix_check(mock):
    chat = Chat(mock).add_turns(2)
    stripped_messages = list(map(without_thinking, chat.messages))
    assert (
        count_tokens(chat, system="New.", **build_binding_fields("drop_block")).json
        == count_tokens(chat, stripped_messages, system="New.").json
    )
    assert get_findings(mock) == []
    assert get_bad_request_message(count_tokens(chat, system="New.")) == get_bad_request_message(
        chat.send(system="New.")
    )
    assert get_findings(mock) == [("rejected", "system-changed")]


def test_token_count_alone_is_inconclusive(mock):
    count_tokens(Chat(mock).add_turns(1))
    assert mock.report().verdict == "inconclusive"


@pytest.mark.rule("A91")
def test_models_are_listed_paginated_and_retrieved(mock, client):
    model_ids = [model.id for model in client.models.list(limit=7)]
    assert model_ids == list(MODELS)
    assert len(client.models.list().data) == 20
    assert [model.id for model in client.models.list(before_id=model_ids[5], limit=2).data] == model_ids[3:5]
    model = client.models.retrieve("claude-haiku-4-5-20251001")
    assert (model.display_name, model.max_input_tokens, model.max_tokens) == ("Claude Haiku 4.5", 200_000, 64_000)
    assert (model.lifecycle, client.models.retrieve("claude-sonnet-4-5").lifecycle) == ("active", "retired")
    with pytest.raises(anthropic.NotFoundError):
        client.models.retrieve("gpt")
    assert get_bad_request_message(send_request(f"{mock.url}/v1/models?limit=none", headers=HEADERS)).startswith(
        "limit"
    )
    assert send_request(f"{mock.url}/v1/models").status == 401


def batch_item(custom_id, messages=HELLO, **fields):
    return {"custom_id": custom_id, "params": {"model": MODEL, "max_tokens": 999, "messages": messages, **fields}}


def run_batch(client, *items):
    """Submit `items` as one batch, and return their results by `custom_id`."""
    batches = client.beta.messages.batches
    batch = batches.create(requests=items, betas=[BINDING_BETA, FALLBACK, THREADS_BETA])
    return {entry.custom_id: entry.result for entry in batches.results(batch.id)}


@pytest.mark.rule("A94")
def test_batch_is_created_canceled_listed_and_deleted(mock):
    batches = anthropic.Anthropic(base_url=f"{mock.url}/w/one", api_key="dummy").messages.batches
    batch = batches.create(requests=[batch_item("a"), batch_item("b", [])])
    assert (batch.processing_status, batch.results_url, batch.request_counts.processing) == ("in_progress", None, 2)
    assert batches.cancel(batch.id).processing_status == "canceling"
    ended = batches.retrieve(batch.id)
    assert (ended.processing_status, ended.request_counts.succeeded, ended.request_counts.errored) == ("ended", 1, 1)
    assert {entry.custom_id: entry.result.type for entry in batches.results(batch.id)} == {
        "a": "succeeded",
        "b": "errored",
    }
    assert [entry.id for entry in batches.list()] == [batch.id]
    batches.delete(batch.id)
    with pytest.raises(anthropic.NotFoundError):
        batches.retrieve(batch.id)


@pytest.mark.rule("A94")
@pytest.mark.parametrize(
    "items", [[], [batch_item("a"), batch_item("a")], [batch_item("a b")], [batch_item("a" * 65)], [{"custom_id": "a"}]]
)
def test_invalid_item_rejects_entire_batch(mock, items):
    response = send_request(
        f"{mock.url}/v1/messages/batches", "POST", json.dumps({"requests": items}).encode(), HEADERS
    )
    assert get_bad_request_message(response).startswith("requests")


@pytest.mark.rule("A94")
def test_unsupported_field_fails_batch_item(client):
    fields = {"stream": True, "speed": "fast", "max_tokens": 0, "fallbacks": "default", "thread": {"type": "create"}}
    results = run_batch(client, *(batch_item(name, **{name: value}) for name, value in fields.items()))
    assert {name: result.error.error.message.split(":")[0] for name, result in results.items()} == {
        name: name for name in fields
    }


@pytest.mark.rule("A94")
def test_beta_raises_the_output_cap_of_some_models_in_a_batch_only(mock, client):
    def list_succeeded(max_tokens, betas):
        requests = [batch_item(name, model=name, max_tokens=max_tokens) for name in MODELS]
        batch = client.beta.messages.batches.create(requests=requests, betas=betas)
        entries = client.beta.messages.batches.results(batch.id)
        return {entry.custom_id.removeprefix("claude-") for entry in entries if entry.result.type == "succeeded"}

    betas = ["output-300k-2026-03-24"]
    opus = {"opus-4-6", "opus-4-7", "opus-4-8", "opus-5", "opus-5-5"}
    assert list_succeeded(300_000, betas) == {*opus, "sonnet-4-6", "sonnet-5", "sonnet-5-5", "haiku-5-5"}
    assert list_succeeded(300_001, betas) == list_succeeded(128_001, [BINDING_BETA]) == set()
    assert Chat(mock).send(HELLO, max_tokens=128_001, betas=betas).status == 400


@pytest.mark.rule("A95", "B82")
def test_batch_item_drops_mismatch_unless_error_is_set(mock, client):
    messages = Chat(mock).add_turns(1).messages
    results = run_batch(client, batch_item("unset", messages, system="New."))
    assert [entry.to_dict() for entry in results["unset"].message.input_transformations] == dropped_entries(
        block_path(1)
    )
    assert get_findings(mock) == [("stale", "system-changed")]
    results = run_batch(
        client, batch_item("error", messages, system="New.", thinking=build_binding_fields("error")["thinking"])
    )
    assert BOUND in results["error"].error.error.message


@pytest.mark.rule("B82")
def test_allow_account_accepts_mismatch_in_batch():
    with MockServer(account="allow") as mock:
        result = run_batch(create_client(mock), batch_item("a", Chat(mock).add_turns(1).messages, system="New."))["a"]
    assert [entry.to_dict() for entry in result.message.input_transformations] == allowed_entries(block_path(1))


def test_conversation_across_batches_is_intact(mock, client):
    first = run_batch(client, batch_item("a"))["a"].message
    run_batch(client, batch_item("a", [*HELLO, assistant_message(first.to_dict()["content"]), *HELLO]))
    assert first.usage.service_tier == "batch"
    assert_clean(mock)
