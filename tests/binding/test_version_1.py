"""Files from release 0.1.0 whose content has another canonical form now. Never regenerate them."""

import hashlib
import json
from pathlib import Path

import pytest

from support.binding import BOUND, block_path
from support.client import THINK, Chat, assistant_message, post_messages, send_request, text_block, user_message
from support.features import FIND, ON_DEMAND, SUMMARIZE, get_dropped_paths, get_error_code
from support.verdicts import get_findings
from thinkcheck import cassettes
from thinkcheck.binding import version_1
from thinkcheck.cassettes.formats import files
from thinkcheck.cassettes.signatures import redact_signature
from thinkcheck.mockserver import MockServer

SAVED_DIRECTORY = Path(__file__).parent / "saved"
CONVERSATIONS = (SAVED_DIRECTORY / "v1-changed-fields.json").read_text("utf-8")
CASSETTE = SAVED_DIRECTORY / "v1-cassette.json"
NAMES = list(json.loads(CONVERSATIONS))
# A request with `compaction` may not have a threshold edit.
COMPACTABLE_NAMES = [name for name in NAMES if name != "threshold-compaction"]
# The list that the MCP server had when the conversations were saved.
MCP_TOOLS = [{"name": "find", "input_schema": {"type": "object", "properties": None, "required": None}}]


@pytest.fixture
def mock():
    with MockServer(mcp_tools={"owls": MCP_TOOLS}) as server:
        yield server


def load_chat(mock, name):
    fields = json.loads(CONVERSATIONS)[name]
    messages = fields.pop("messages")
    chat = Chat(mock, **fields)
    chat.messages = messages
    return chat


def add_turn(chat):
    chat.add_turn(THINK, text_block(f"New answer {len(chat.messages)}."))


def compact_messages(chat, message_count):
    chat.fields["betas"].append(ON_DEMAND)
    chat.messages[:message_count] = [
        assistant_message(chat.send(chat.messages[:message_count], compaction=SUMMARIZE).content)
    ]


def list_thinking_paths(messages, start=0):
    """Return the paths of the thinking blocks from `messages[start]` on, except those before a compaction."""
    paths = []
    for message_index, message in enumerate(messages):
        for block_index, block in enumerate(message["content"] if message["role"] == "assistant" else ()):
            if block["type"] == "compaction":
                paths.clear()
            elif block["type"] == "thinking" and message_index >= start:
                paths.append(block_path(message_index, block_index))
    return paths


def find_reply_ends(messages):
    """Return the index after each assistant message that ends in text."""
    return [
        index
        for index, message in enumerate(messages, 1)
        if message["role"] == "assistant" and message["content"][-1]["type"] == "text"
    ]


@pytest.mark.rule("B21", "B25", "B31")
@pytest.mark.parametrize("name", NAMES)
def test_saved_conversation_verifies_and_continues(mock, name):
    chat = load_chat(mock, name)
    assert get_dropped_paths(chat) == []
    for _ in range(2):
        add_turn(chat)
        assert get_dropped_paths(chat) == []
    assert get_findings(mock) == []


@pytest.mark.parametrize("name", NAMES)
def test_system_change_fails_old_and_new_blocks(mock, name):
    chat = load_chat(mock, name)
    add_turn(chat)
    system = [*chat.fields.get("system", ()), text_block("Edited.")]
    assert get_dropped_paths(chat, system=system) == list_thinking_paths(chat.messages)


@pytest.mark.parametrize("name", NAMES)
def test_message_edit_fails_exactly_the_later_blocks(mock, name):
    chat = load_chat(mock, name)
    add_turn(chat)
    first_index = 3 if name == "threshold-compaction" else 0
    for index, message in enumerate(chat.messages[first_index:], first_index):
        if message["role"] == "user" and isinstance(message["content"], str):
            edited = [*chat.messages[:index], user_message("Edited"), *chat.messages[index + 1 :]]
            assert get_dropped_paths(chat, edited) == list_thinking_paths(edited, index), index


@pytest.mark.rule("B34")
@pytest.mark.parametrize("name", COMPACTABLE_NAMES)
def test_old_blocks_are_kept_through_new_compactions(mock, name):
    chat = load_chat(mock, name)
    for _ in range(3):
        add_turn(chat)
    for _ in range(2):
        compact_messages(chat, find_reply_ends(chat.messages)[0])
        assert get_dropped_paths(chat) == []
        edited = [chat.messages[0], user_message("Edited"), *chat.messages[2:]]
        assert get_dropped_paths(chat, edited) == list_thinking_paths(edited) != []
        add_turn(chat)
    assert get_dropped_paths(chat) == []


def test_edited_tool_changes_of_an_old_summary_are_rejected(mock):
    chat = load_chat(mock, "signed-compaction")
    chat.messages[0]["content"][0]["tool_changes"][-1]["tool"]["definition"]["description"] = "Edited."
    assert get_error_code(chat.send()) == "compaction_tool_changes_mismatch"


@pytest.mark.rule("B25")
def test_old_blocks_accept_tool_defaults_that_are_added_now(mock):
    chat = load_chat(mock, "caller")
    chat.fields["tools"][0]["input_examples"] = []
    assert get_dropped_paths(chat) == []


@pytest.mark.rule("B31")
def test_attribution_block_on_a_cloud_platform_binds_only_new_blocks(mock):
    chat = load_chat(mock, "cloud-attribution")
    add_turn(chat)
    chat.fields["system"][0] = text_block("x-anthropic-billing-header: cch=9;")
    assert get_dropped_paths(chat) == list_thinking_paths(chat.messages)[-1:]


@pytest.mark.rule("B29")
@pytest.mark.parametrize(("name", "status"), [("mcp-fable-5-2", 400), ("mcp-opus-5-5", 200)])
def test_changed_mcp_list_fails_old_blocks_according_to_their_producer(mock, name, status):
    mock.mcp_tools["owls"] = [FIND]
    reply = load_chat(mock, name).send()
    assert reply.status == status
    assert status == 200 or BOUND in reply.error


def test_conversation_without_old_signatures_is_not_digested_twice(mock, monkeypatch):
    monkeypatch.delattr(version_1, "History")
    assert post_messages(mock, Chat(mock).add_turns(2).messages).status == 200


def test_saved_cassette_is_intact_and_replays():
    [result] = cassettes.audit(CASSETTE)
    assert (result.report.verdict, [note.cause for note in result.report.notes]) == ("intact", ["uncertain-change"])
    with cassettes.replay(CASSETTE) as server:
        for interaction in files.read_recording(CASSETTE).interactions:
            headers = {name: values[0] for name, values in interaction.request_headers.items()} | {"api-key": "dummy"}
            # The attribution block differs from run to run.
            body = interaction.request_bytes.replace(b"cc_version=2.1.302", b"cc_version=2.1.303")
            reply = send_request(f"{server.url}/anthropic/v1/messages", "POST", body, headers)
            assert (reply.status, reply.body) == (200, interaction.response_bytes)
    assert server.report().verdict == "intact"


def test_masked_signature_equals_the_one_that_saved_cassettes_contain():
    expected = "406cad154e66f14682096488d6323f5f77048f2499fbfe0f00b1eb837ee8b197"
    assert hashlib.sha256(redact_signature("abc").encode()).hexdigest() == expected
