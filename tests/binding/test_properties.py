"""In generated conversations, ignored differences pass the check, and every other change before a block fails it."""

import unicodedata
from collections import Counter
from random import Random

import pytest
from hypothesis import example, given, note, settings
from hypothesis import strategies as st

from support.api import CITATION
from support.binding import BOUND, DROP, block_path, dropped_entries, get_transformations
from support.client import BINDING_BETA, LOOKUP, THINK, system_message, text_block, tool_call
from support.generated import (
    DEFERRED,
    Plan,
    Turn,
    convert_to_blocks,
    copy_unshared,
    is_thinking,
    iter_indexed_blocks,
    plans,
    post_request,
    run_conversation,
)
from support.harmless import COSMETIC, LOSSY, apply_rewrites, switch_model
from thinkcheck.mockserver import MockServer
from thinkcheck.pipeline.cache import DEFAULT_BUDGET, ConversationCache

HARMLESS = [*COSMETIC, switch_model, *LOSSY]
BEFORE_MESSAGES = (-1, 0)
seeds = st.integers(0, 2**32)


def choose_rewrites(rewrites, random):
    return random.choices(rewrites, k=random.randint(2, 6))


# Every conversation already contains empty thinking, text between and after calls, and streamed signatures.
@pytest.mark.rule("B8", "B10", "B11", "B12", "B13", "B14", "B15", "B23", "B26", "B39", "B41")
@settings(max_examples=40)
@given(plans(), seeds)
def test_harmless_rewrites_pass_alone_and_combined(plan, seed):
    random = Random(seed)
    with MockServer() as mock:
        request = run_conversation(mock, plan)
        for rewrites in [
            [],
            *([rewrite] for rewrite in HARMLESS),
            *(choose_rewrites(HARMLESS, random) for _ in range(5)),
        ]:
            note([rewrite.__name__ for rewrite in rewrites])
            json_options = {"indent": random.choice([None, 1]), "ensure_ascii": random.choice([True, False])}
            assert (
                get_transformations(post_request(mock, apply_rewrites(request, rewrites, random), **json_options)) == []
            )


@settings(max_examples=40)
@given(plans(), seeds)
def test_client_with_varying_harmless_rewrites_is_intact(plan, seed):
    random = Random(seed)

    def rewrite(request):
        return apply_rewrites(request, choose_rewrites(COSMETIC, random), random)

    with MockServer() as mock:
        assert get_transformations(post_request(mock, rewrite(run_conversation(mock, plan, rewrite=rewrite)))) == []
        report = mock.report().to_dict()
    assert (report["verdict"], report["findings"]) == ("intact", [])


# Each change edits a request. It returns the message and block index of the edit, or None if it does not apply.


def choose_block(request, random, *types):
    candidates = [(location, block) for location, block in iter_indexed_blocks(request) if block["type"] in types]
    return random.choice(candidates) if candidates else (None, None)


def mutate_text(old, random):
    """Return a text that differs from `old` by more than the whitespace at its ends."""
    old = old.strip()
    variants = [
        old[:-1],
        old.swapcase(),
        f"{old[0]} {old[1:]}",
        old.replace("\r", ""),
        unicodedata.normalize("NFD", old),
    ]
    return random.choice([new for new in [*variants, old + "\u200b"] if new.strip() not in ("", old)])


def mutate_json(old, random):
    """Return `old` with one change, often one that the check ignores outside a tool input or a schema."""
    if isinstance(old, dict):
        if old and random.random() < 0.7:
            key = random.choice(list(old))
            return old | {key: mutate_json(old[key], random)}
        extras = {"cache_control": {"type": "ephemeral"}, "citations": [], "is_error": False, "absent": None}
        return old | dict([random.choice([pair for pair in extras.items() if pair[0] not in old])])
    if isinstance(old, list):
        return [mutate_json(old[0], random), *old[1:]] if old and random.random() < 0.7 else [*old, text_block(" ")]
    if isinstance(old, str):
        return random.choice([old + " ", [text_block(old)]])
    if isinstance(old, bool):
        return random.choice([int(old), not old])
    return random.choice([str(old), bool(old), old + 1 if isinstance(old, int) else [old]])


def edit_system(request, random):
    if "system" not in request:
        request["system"] = "New"
    elif random.random() < 0.3:
        del request["system"]
    else:
        block = random.choice(convert_to_blocks(request, "system"))
        block["text"] = mutate_text(block["text"], random)
    return BEFORE_MESSAGES


def add_tool(request, random):
    request.setdefault("tools", []).append({"name": "added", "input_schema": {"type": "object"}})
    return BEFORE_MESSAGES


def edit_tool(request, random):
    if "tools" not in request:
        return None
    tool = random.choice(request["tools"][:2])
    schema = {"type": "object", "default": mutate_json(tool["input_schema"]["default"], random)}
    edits = {"name": "renamed", "description": tool["description"] + " ", "strict": True, "input_schema": schema}
    tool.update([random.choice(list(edits.items()))])
    return BEFORE_MESSAGES


def remove_tools(request, random):
    if "tools" not in request:
        return None
    if request["tools"][-1]["name"] == DEFERRED:
        del request["tools"][1]  # The deferred tool stays, since a reference to a missing one is invalid.
    else:
        del request["tools"]
    return BEFORE_MESSAGES


def toggle_deferral(request, random):
    if len(request.get("tools", ())) < 2:
        return None
    tool = random.choice(request["tools"][1:])
    tool["defer_loading"] = not tool.get("defer_loading")
    return BEFORE_MESSAGES


def edit_referenced_tool(request, random):
    for location, block in iter_indexed_blocks(request):
        if block.get("content") == [{"type": "tool_reference", "tool_name": DEFERRED}]:
            request["tools"][2]["description"] += "!"
            return location
    return None


def edit_text(request, random):
    location, block = choose_block(request, random, "text")
    if block:
        block["text"] = mutate_text(block["text"], random)
    return location


def split_text(request, random):
    location, block = choose_block(request, random, "text")
    if not block or len(text := block["text"].strip()) < 2:
        return None
    message_index, block_index = location
    request["messages"][message_index]["content"][block_index : block_index + 1] = [
        text_block(text[0]),
        text_block(text[1:]),
    ]
    return location


def insert_text(request, random):
    location, block = choose_block(request, random, "text", "image", "document", "tool_use")
    if block:
        request["messages"][location[0]]["content"].insert(location[1], text_block("Inserted"))
    return location


def choose_adjacent_blocks(request, random):
    """Return the location of the first of two adjacent blocks that can be removed or swapped in a valid request."""
    movable = {
        location for location, block in iter_indexed_blocks(request) if block["type"] in ("text", "image", "document")
    }
    first_locations = sorted(
        (message_index, block_index)
        for message_index, block_index in movable
        if (message_index, block_index + 1) in movable
    )
    return random.choice(first_locations) if first_locations else None


def remove_block(request, random):
    if location := choose_adjacent_blocks(request, random):
        del request["messages"][location[0]]["content"][location[1]]
    return location


def swap_blocks(request, random):
    if location := choose_adjacent_blocks(request, random):
        content, block_index = request["messages"][location[0]]["content"], location[1]
        if content[block_index].get("text", "").strip() == content[block_index + 1].get("text", "").strip():
            return None
        content[block_index], content[block_index + 1] = content[block_index + 1], content[block_index]
    return location


def edit_media(request, random):
    location, block = choose_block(request, random, "image", "document")
    if block:
        block["source"]["data"] += "AAAA"
    return location


def set_field(request, random):
    fields = {
        "text": [{"citations": [CITATION]}],
        "document": [{"title": "Another title"}, {"context": "Added"}, {"citations": {"enabled": True}}],
        "tool_use": [{"name": "renamed"}, {"toolset_name": "computer"}],
        "web_search_tool_result": [{"content": {"type": "web_search_tool_result_error", "error_code": "unavailable"}}],
    }
    location, block = choose_block(request, random, *fields)
    if block and request["messages"][location[0]]["role"] != "system":
        block |= random.choice(fields[block["type"]])
        return location
    return None


def edit_input(request, random):
    location, block = choose_block(request, random, "tool_use", "server_tool_use")
    if block:
        block["input"] = mutate_json(block["input"], random)
    return location


def rewrite_call_id(request, random):
    location, call = choose_block(request, random, "tool_use")
    if call:
        result = next(block for _, block in iter_indexed_blocks(request) if block.get("tool_use_id") == call["id"])
        call["id"] = result["tool_use_id"] = "call_1"
    return location


def edit_result(request, random):
    location, block = choose_block(request, random, "tool_result")
    if block:
        content = convert_to_blocks(block, "content")
        edits = [{"content": [*content, text_block("More")]}]
        if content and all(part["type"] == "text" for part in content):  # Only such a result may be an error (Y10).
            edits.append({"is_error": True})
        block |= random.choice([*edits, {"content": content[:-1]}] if content else edits)
    return location


def change_system_message_scope(request, random):
    indexes = [
        message_index for message_index, message in enumerate(request["messages"]) if message["role"] == "system"
    ]
    if not indexes:
        return None
    index = random.choice(indexes)
    message = request["messages"][index]
    if not message.pop("clear_at", None):
        message |= random.choice([{"role": "user"}, {"clear_at": "next_user_message"}])
    return index, 0


def drop_oldest_message(request, random):
    if request["messages"][1]["role"] == "system":
        return None
    del request["messages"][0]
    return BEFORE_MESSAGES


CHANGES = [
    edit_system,
    add_tool,
    edit_tool,
    remove_tools,
    toggle_deferral,
    edit_referenced_tool,
    edit_text,
    split_text,
    insert_text,
    remove_block,
    swap_blocks,
    edit_media,
    set_field,
    edit_input,
    rewrite_call_id,
    edit_result,
    change_system_message_scope,
    drop_oldest_message,
]


# Every change applies to this conversation, whatever else is generated.
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
TOOL = LOOKUP | {"input_schema": {"type": "object", "default": {}}}
REFERENCE = [{"type": "tool_reference", "tool_name": DEFERRED}]
COMPLETE_PLAN = Plan(
    {"tools": [TOOL, TOOL | {"name": "plot"}, TOOL | {"name": DEFERRED, "defer_loading": True}]},
    [
        Turn([text_block("Look"), IMAGE], None, [THINK, tool_call(word="a")], REFERENCE, streamed=False),
        Turn("", system_message("Be brief."), [THINK, text_block("Done.")], "", streamed=True),
    ],
)


def iter_changed_requests(request, random):
    """Yield each applicable change, the edited `request`, and the paths of the thinking blocks after the edit."""
    for change in CHANGES:
        edited = copy_unshared(request)
        if location := change(edited, random):
            note(f"{change.__name__} at {location}")
            later_paths = [
                block_path(*block_location)
                for block_location, block in iter_indexed_blocks(edited)
                if is_thinking(block) and block_location > location
            ]
            yield change, edited, later_paths


@pytest.mark.rule("B1", "B3", "B4", "B16", "B20", "B21", "B22", "B24", "B26", "B27")
def test_change_fails_exactly_the_later_blocks():
    failure_counts = Counter()

    @settings(max_examples=50)
    @given(plans(), seeds)
    @example(COMPLETE_PLAN, 11)
    def check_plan(plan, seed):
        random = Random(seed)
        with MockServer() as mock:
            for change, edited, later_paths in iter_changed_requests(run_conversation(mock, plan), random):
                assert get_transformations(
                    post_request(mock, edited | {"thinking": DROP["thinking"]})
                ) == dropped_entries(*later_paths)
                rewritten_reply = post_request(mock, apply_rewrites(edited, choose_rewrites(COSMETIC, random), random))
                assert BOUND in rewritten_reply.error if later_paths else get_transformations(rewritten_reply) == []
                failure_counts[change] += bool(later_paths)

    check_plan()
    assert [change.__name__ for change in CHANGES if not failure_counts[change]] == []


@pytest.mark.rule("B7", "B61")
@settings(max_examples=10)
@given(plans(), seeds, st.sampled_from(["claude-opus-5", "claude-opus-4-8", "claude-fable-5"]))
def test_changes_pass_on_model_without_prefix_check(plan, seed, model):
    with MockServer() as mock:
        for _, edited, _ in iter_changed_requests(run_conversation(mock, plan, model), Random(seed)):
            assert get_transformations(post_request(mock, edited)) == []


def record_results(plan, seed, cache_budget):
    """Return the final request, the responses without their random ids, and the report."""
    random = Random(seed)
    with MockServer() as mock:
        mock.registry.shared.cache = ConversationCache(cache_budget)
        request = run_conversation(mock, plan)
        edits = [edited for _, edited, _ in iter_changed_requests(request, random)]
        replies = []
        for body in [
            *random.sample(edits, 2),
            apply_rewrites(request, choose_rewrites(HARMLESS, random), random),
            request,
        ]:
            # The same bytes again, under a setting, a model and betas that change the verdict.
            replies += [
                post_request(mock, body),
                post_request(mock, body | {"thinking": DROP["thinking"]}),
                post_request(mock, body | {"model": "claude-haiku-5-5"}, BINDING_BETA),
            ]
        report = mock.report().to_dict()
    bodies = [(reply.status, reply.json | {"id": None, "request_id": None}) for reply in replies]
    return request, bodies, report


@settings(max_examples=15)
@given(plans(), seeds)
def test_cached_and_uncached_results_are_equal(plan, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("thinkcheck.binding.prefix.is_regular", lambda *_: False)
        expected = record_results(plan, seed, cache_budget=0)
    # The smaller budget evicts entries in the middle of a request.
    for cache_budget in (8000, DEFAULT_BUDGET):
        assert record_results(plan, seed, cache_budget) == expected
