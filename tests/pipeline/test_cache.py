"""Every result is the same with the cache off, including after forks, edits and eviction."""

import json
from collections import Counter
from random import Random

import msgspec
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from support.client import BINDING_BETA, HEADERS, LOOKUP, MODEL, assistant_message, text_block, user_message
from support.generated import convert_to_blocks, copy_unshared, is_thinking
from support.pipeline import handle_request
from thinkcheck.pipeline.cache import DEFAULT_BUDGET, ConversationCache, bodies
from thinkcheck.pipeline.workspace import SharedState
from thinkcheck.replies.options import Settings
from thinkcheck.replies.responder import create_mock_workspace
from thinkcheck.wire import schema
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.request import parse_body

MESSAGES = st.sampled_from([b'{"role":"user","content":"a"}', b'{"role": "assistant"}', b"5", b'"],"', b"[5,5]"])
# Some contain what looks like a run of messages, and some repeat the key.
FIELDS = st.sampled_from(
    [b'"stream":true', b'"tools":[5,5,5]', b'"system":"5,5,5"', b'"messages":[5,5,5]', b'"messages":[]', b'"x":1']
)


@pytest.fixture(autouse=True, scope="module")
def cache_small_bodies():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "MIN_CACHED_BODY_BYTES", 0)
        yield


def decode_or_get_error(decode, data):
    try:
        return decode(data)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        return str(error)


@seed(0)
@settings(max_examples=300)
@given(
    leading_fields=st.lists(FIELDS, max_size=2),
    shared=st.lists(MESSAGES, min_size=1, max_size=4),
    separator=st.sampled_from([b",", b", ", b"\n,\n"]),
    usual_fields=st.lists(FIELDS, max_size=2),
    endings=st.lists(
        st.tuples(
            st.sampled_from([b"", b"", b"", b"5", b",", b'],"system":[5', b'],"messages":[5']),
            st.lists(MESSAGES, max_size=2),
            st.none() | st.lists(FIELDS, max_size=2),
            st.none() | st.none() | st.lists(FIELDS, max_size=2),
        ),
        min_size=3,
        max_size=6,
    ),
)
def test_cached_decoding_equals_plain_decoding(leading_fields, shared, separator, usual_fields, endings):
    cache = bodies.BodyCache(DEFAULT_BUDGET)
    for suffix, new_messages, other_fields, other_leading_fields in endings:
        messages = b'"messages":[%b]' % separator.join([*shared[:-1], shared[-1] + suffix, *new_messages])
        trailing_fields = usual_fields if other_fields is None else other_fields
        head = leading_fields if other_leading_fields is None else other_leading_fields
        data = b"{%b}" % b",".join([b'"model":"m","max_tokens":1', *head, messages, *trailing_fields])
        body = decode_or_get_error(cache.decode_body, data)
        assert body == decode_or_get_error(msgspec.json.Decoder(schema.Body).decode, data)
        if not isinstance(body, str):
            cache.add_body(body, body.messages, None)


def test_field_that_resembles_messages_is_not_extended_as_messages():
    cache = bodies.BodyCache(DEFAULT_BUDGET)
    for tools in (b"[5]", b"[5,6]", b"[5,6,7]"):
        body = cache.decode_body(b'{"model":"m","max_tokens":1,"tools":%b,"messages":[5]}' % tools)
        assert (bytes(body.tools), list(map(bytes, body.messages))) == (tools, [b"5"])
        cache.add_body(body, body.messages, None)


def test_growing_conversation_decodes_only_new_messages():
    cache, new_counts = ConversationCache(), []
    for count in range(1, 40, 2):
        messages = [user_message(str(index)) for index in range(count)]
        body = parse_body(
            json.dumps({"max_tokens": 8 ** (count // 10), "messages": messages, "model": MODEL}).encode(), cache
        )
        new_counts.append(count - body.messages.shared.count if body.messages.shared else count)
        cache.parse_parts(body)
    assert new_counts == [1] + [2] * 19


def test_value_limit_counts_shared_messages_once(monkeypatch):
    monkeypatch.setattr("thinkcheck.wire.codec._MIN_COUNTED_BYTES", 0)
    monkeypatch.setattr("thinkcheck.wire.codec.MAX_VALUES", 99)
    cache = ConversationCache()

    def parse_messages(count):
        # It has four commas and brackets, and three for each message, less the last message's comma.
        body = {"model": MODEL, "max_tokens": 1, "messages": [user_message("a")] * count}
        return cache.parse_parts(parse_body(json.dumps(body).encode(), cache))[2]

    assert [len(parse_messages(count)) for count in range(1, 33)] == list(range(1, 33))
    with pytest.raises(ApiError, match="commas and brackets"):
        parse_messages(33)


def rewind_conversation(request, random):
    del request["messages"][random.randrange(1, len(request["messages"]) + 1, 2) :]


def remove_first_turn(request, random):
    request["messages"] = request["messages"][2:] or request["messages"]


def edit_message(request, random):
    convert_to_blocks(random.choice(request["messages"]), "content").append(text_block("Edited"))


def remove_thinking(request, random):
    message = random.choice(request["messages"])
    message["content"] = [block for block in convert_to_blocks(message, "content") if not is_thinking(block)]


def edit_thinking(request, random):
    """Keep the signature of the last thinking block, which may not have been resent yet, and change the rest."""
    for message in request["messages"][-2:-1]:
        for block in filter(is_thinking, convert_to_blocks(message, "content")):
            if block["type"] == "thinking" and random.random() < 0.5:
                block["thinking"] += "Edited"
            elif block["type"] == "thinking":
                del block["thinking"]
                block.update(type="redacted_thinking", data=block.pop("signature"))


def add_unknown_field(request, random):
    convert_to_blocks(random.choice(request["messages"]), "content")[0]["unknown"] = 1


def move_cache_marker(request, random):
    for message in request["messages"][::2]:
        convert_to_blocks(message, "content")[-1].pop("cache_control", None)
    random.choice(request["messages"][::-2][:3])["content"][-1]["cache_control"] = {"type": "ephemeral"}


def change_field(request, random):
    drop = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    fields = {"system": "Other", "tools": [], "max_tokens": 2000, "model": "claude-haiku-5-5", "thinking": drop}
    request.update([random.choice(list(fields.items()))])


def reorder_fields(request, random):
    name = random.choice(list(request))
    request[name] = request.pop(name)


CHANGES = [
    *(rewind_conversation, remove_first_turn, edit_message, remove_thinking, add_unknown_field),
    *(edit_thinking, move_cache_marker, change_field, reorder_fields),
]


def run_session(session_seed, cache_budget):
    """Continue, fork and edit conversations at random. Yield each response without its ids, and reports."""
    random, shared = Random(session_seed), SharedState(ConversationCache(cache_budget))
    workspaces = [create_mock_workspace(Settings(tools=["lookup"]), shared) for _ in range(2)]
    first = {"model": MODEL, "system": "Be brief.", "messages": [user_message("Hi")], "tools": [LOOKUP]}
    requests = [first | {"max_tokens": 4096}]
    for step in range(80):
        request = copy_unshared(random.choice(requests[-random.choice([1, 1, 3, len(requests)]) :]))
        if random.random() < 0.4:
            random.choice(CHANGES)(request, random)
        workspace = workspaces[random.random() < 0.1]
        headers = HEADERS | {"anthropic-beta": BINDING_BETA}
        response = handle_request(workspace, headers.items(), json.dumps(request).encode())
        body = json.loads(response.body) | {"id": None, "request_id": None}
        yield response.status, body
        if response.status == 200:
            call_ids = [block["id"] for block in body["content"] if block["type"] == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": call_id, "content": "Done"} for call_id in call_ids]
            request["messages"] += [assistant_message(body["content"]), user_message(results or f"Step {step % 3}")]
            requests.append(request)
        if step % 20 == 19:
            report = workspace.build_report()
            yield report.verdict, report.to_dict()
            if random.random() < 0.3:
                workspace.release_memory(bodies_only=False)


# In the last two, a conversation resends a reply that only other conversations got.
@pytest.mark.parametrize("session_seed", [*range(7), 44, 135])
def test_results_are_equal_with_cache_off(session_seed):
    expected = list(run_session(session_seed, cache_budget=0))
    outcome_counts = Counter(outcome for outcome, _ in expected)
    assert min(outcome_counts[200], outcome_counts[400], outcome_counts["broken"]) > 0
    # The smaller budgets evict bodies between requests, and messages in the middle of one.
    for cache_budget in (4000, 30_000, DEFAULT_BUDGET):
        assert list(run_session(session_seed, cache_budget)) == expected


@pytest.mark.parametrize("cache_budget", [0, DEFAULT_BUDGET])
def test_turn_is_compared_with_reply_that_was_issued_after_it(cache_budget):
    content = [{"type": "thinking", "thinking": "", "signature": ""}, text_block("OK")]
    shared = SharedState(ConversationCache(cache_budget))
    workspace = create_mock_workspace(Settings(), shared, lambda _request: content)
    messages = [user_message("Hi"), assistant_message("OK"), user_message("Go on")]
    body = json.dumps({"model": MODEL, "max_tokens": 4096, "messages": messages}).encode()
    for _ in range(2):
        assert handle_request(workspace, HEADERS.items(), body).status == 200
    assert [(note.cause, note.request) for note in workspace.build_report().notes] == [("doubtful-match", 2)]
