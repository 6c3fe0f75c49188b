"""The mock's signatures have realistic lengths, are valid on any server, and are invalid after any modification."""

import json
import os
import string
import subprocess
import sys
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from support.binding import BAD_DATA, BAD_SIGNATURE, ERROR, block_path, get_mismatched_paths, get_transformations
from support.client import LOOKUP, REDACTED, THINK, Chat, text_block, thinking_block, tool_call, user_message
from thinkcheck.binding.signature import decode_thinking_signature
from thinkcheck.mockserver import MockServer
from thinkcheck.wire.models import MODELS

# Users keep signed conversations in their fixtures. Never regenerate this one: a new format gets a new file.
SAVED = Path(__file__).parent / "saved" / "v1.json"
SAVED_BLOCKS = [
    block_path(1, 0),
    block_path(1, 1),
    block_path(1, 3),
    block_path(4, 0),
    block_path(6, 0),
    block_path(6, 1),
]
BASE64 = string.ascii_letters + string.digits + "+/="

SUBPROCESS_SCRIPT = """
import json
from support.client import LOOKUP, Chat
from thinkcheck.mockserver import MockServer

with MockServer(tools=["lookup"], scenario="interleaved") as mock:
    print(json.dumps(Chat(mock, system="Be brief.", tools=[LOOKUP]).add_turns(3).messages))
"""


def get_signatures(content):
    return [block.get("signature") or block["data"] for block in content if "thinking" in block["type"]]


def test_signatures_are_unique_and_have_realistic_lengths(mock):
    chat, issued = Chat(mock), []
    for model in MODELS:
        issued += get_signatures(
            chat.add_turn(*[THINK, REDACTED, thinking_block("Long. " * 99)] * 4, text_block("Done."), model=model)
        )
    lengths = sorted(map(len, issued))
    assert len(set(issued)) == 12 * len(MODELS)
    assert 700 <= lengths[0] < 800
    assert 1400 < lengths[-1] <= 1500


def assert_continues(mock, messages):
    """Assert that `messages` pass and can be continued, and that an edit still fails every block."""
    chat = Chat(mock, system="Be brief.", tools=[LOOKUP])
    chat.messages = messages
    assert get_mismatched_paths(chat) == []
    chat.add_turn(THINK, text_block("Done."))
    assert get_mismatched_paths(chat) == []
    edited = get_mismatched_paths(chat, [user_message("Edited"), *chat.messages[1:]])
    assert len(edited) == sum(len(get_signatures(message["content"])) for message in chat.messages[1::2]) > 1


@pytest.mark.rule("B2")
@pytest.mark.parametrize("seed", [0, 7])
def test_conversation_verifies_on_new_server_with_any_seed(seed):
    with MockServer(tools=["lookup"], seed=0) as first:
        messages = Chat(first, system="Be brief.", tools=[LOOKUP]).add_turns(3).messages
    with MockServer(seed=seed) as second:
        assert_continues(second, messages)


@pytest.mark.rule("B2")
def test_conversation_from_another_process_verifies(mock):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTHONHASHSEED": "random"}
    output = subprocess.check_output([sys.executable, "-c", SUBPROCESS_SCRIPT], env=environment)
    assert_continues(mock, json.loads(output))


def corrupt_signature(signature, index, characters):
    """Return each variant of `signature` with one deletion, insertion or substitution at `index`."""
    head, rest = signature[:index], signature[index:]
    variants = {head + rest[1:]} | {head + new + tail for new in characters for tail in (rest, rest[1:])}
    return sorted(variants - {signature})


@pytest.mark.rule("B38")
def test_every_single_character_edit_invalidates_signature(mock):
    # A decoder skips the unused bits before the padding, so each length of padding is tried.
    issued = get_signatures(Chat(mock).add_turn(*[THINK] * 40, text_block("Done.")))
    by_padding = {signature.count("="): signature for signature in issued}
    assert by_padding.keys() == {0, 1, 2}
    for signature in by_padding.values():
        assert decode_thinking_signature(signature)
        for index in range(len(signature) + 1):
            characters = BASE64 + "-_ \né" if index > len(signature) - 5 else "AB\n"
            assert not any(map(decode_thinking_signature, corrupt_signature(signature, index, characters))), index


@pytest.mark.rule("B38", "B52")
@pytest.mark.parametrize(("block", "key", "error"), [(THINK, "signature", BAD_SIGNATURE), (REDACTED, "data", BAD_DATA)])
def test_single_character_edit_is_rejected(mock, block, key, error):
    chat = Chat(mock)
    issued = chat.add_turn(block, tool_call(word="a"))[0]
    signature = issued[key]
    assert get_mismatched_paths(chat) == []
    for index in [*range(0, len(signature), 53), len(signature) - 1, len(signature)]:
        for issued[key] in corrupt_signature(signature, index, "A"):
            assert chat.send().error == f"{block_path(1)}: {error}", index


@pytest.fixture
def saved_request():
    return json.loads(SAVED.read_text(encoding="utf-8"))


def test_saved_version_1_conversation_verifies_and_continues(mock, saved_request):
    messages = saved_request.pop("messages")
    chat = Chat(mock, **saved_request)
    chat.messages = messages
    assert get_transformations(chat.send(**ERROR)) == []
    chat.add_turn(THINK, text_block("Done."))
    assert get_mismatched_paths(chat) == []


def create_edit_case(path, value, first_failing):
    steps = [int(step) if step.isdigit() else step for step in path.split(".")]
    return pytest.param(steps, value, SAVED_BLOCKS[SAVED_BLOCKS.index(first_failing) :], id=path)


@pytest.mark.parametrize(
    ("steps", "value", "expected"),
    [
        create_edit_case("system.0.text", "Reponds brievement.", block_path(1, 0)),
        create_edit_case("tools.0.description", "Edited", block_path(1, 0)),
        create_edit_case("tools.1.input_schema.properties.scale.minimum", 0.25, block_path(4, 0)),
        create_edit_case("messages.0.content.0.text", "Où est 東京? ?", block_path(1, 0)),
        create_edit_case("messages.0.content.1.source.data", "AAAA", block_path(1, 0)),
        create_edit_case("messages.0.content.2", text_block("[image removed]"), block_path(1, 0)),
        create_edit_case("messages.1.content.2.text", "Edited", block_path(1, 3)),
        create_edit_case("messages.1.content.4.input.huge", 2**70 + 1, block_path(4, 0)),
        create_edit_case("messages.1.content.4.input.whole", True, block_path(4, 0)),
        create_edit_case("messages.3.content", "It is Tuesday.", block_path(4, 0)),
        create_edit_case("messages.5.content.0.content", "Edited", block_path(6, 0)),
    ],
)
def test_edit_of_saved_conversation_fails_later_blocks(mock, saved_request, steps, value, expected):
    container = reduce(getitem, steps[:-1], saved_request)
    assert container[steps[-1]]
    container[steps[-1]] = value
    assert get_mismatched_paths(Chat(mock), **saved_request) == expected
