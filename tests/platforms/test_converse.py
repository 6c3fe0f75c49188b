"""Converse's content blocks, and findings that index the request as it was sent."""

import pytest
from botocore.exceptions import ClientError

from support.api import WEB_SEARCH
from support.client import BINDING_BETA, assistant_message, build_binding_fields, user_message
from support.platforms import (
    CACHE_POINT,
    PROFILE,
    SPEC,
    ConverseAgent,
    create_bedrock_runtime,
    get_platform_error,
    post_to_platform,
)
from support.verdicts import get_findings
from thinkcheck.mockserver import MockServer

HI = [user_message([{"text": "Hi"}])]


@pytest.fixture
def chat(mock, use_mock_environment):
    use_mock_environment(mock)
    return ConverseAgent()


def get_rejection_message(chat):
    with pytest.raises(ClientError) as exc_info:
        chat.add_turn()
    return exc_info.value.response["Error"]["Message"]


def get_only_finding(mock):
    [finding] = mock.report().findings
    return finding


def test_adding_cache_points_is_intact(chat, mock):
    chat.fields["system"] = [{"text": "Be brief."}]
    chat.add_turn()
    chat.fields |= {"system": [{"text": "Be brief."}, CACHE_POINT], "toolConfig": {"tools": [SPEC, CACHE_POINT]}}
    chat.messages[1]["content"].insert(1, CACHE_POINT)
    chat.messages[2]["content"].append(CACHE_POINT)
    chat.messages.append(user_message([CACHE_POINT]))
    chat.add_turn()
    assert mock.report().verdict == "intact"


def test_cache_points_count_towards_the_limit_of_four(mock):
    assert "A maximum of 4 blocks" in get_platform_error(
        post_to_platform(mock, "converse", [user_message([{"text": "Hi"}, CACHE_POINT] * 5)])
    )


def test_finding_path_counts_preceding_cache_points(chat, mock):
    chat.messages = [user_message([{"text": "One"}, CACHE_POINT, {"text": "See messages.0.content.1"}])]
    chat.add_turn()
    chat.messages[0]["content"][2]["text"] += "!"
    assert get_rejection_message(chat).startswith(
        "The model returned the following errors: messages.1.content.0: Invalid `sig"
    )
    finding = get_only_finding(mock)
    assert finding.path == "messages.0.content.2"
    assert "messages.0.content.2" in finding.message.splitlines()[0]
    assert "See messages.0.content.1" in finding.message


def test_changed_tool_is_reported_at_its_tool_config_path(chat, mock):
    other = {"toolSpec": SPEC["toolSpec"] | {"name": "other"}}
    chat.fields["toolConfig"] = {"tools": [SPEC, CACHE_POINT, other]}
    chat.add_turn()
    other["toolSpec"]["description"] = "Changed."
    get_rejection_message(chat)
    assert (get_only_finding(mock).cause, get_only_finding(mock).path) == ("tools-changed", "toolConfig.tools.2")


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"inferenceConfig": {"maxTokens": 999_999}}, "inferenceConfig.maxTokens"),
        (
            {"additionalModelRequestFields": {"thinking": {"type": "disabled"}}},
            "additionalModelRequestFields.thinking.type",
        ),
        ({"toolConfig": {"tools": [SPEC], "toolChoice": {"any": {}}}}, "toolConfig.toolChoice"),
        ({"toolConfig": {"tools": [{}]}}, "toolConfig"),
    ],
)
def test_rejected_option_is_reported_at_its_converse_path(fields, path, mock):
    assert post_to_platform(mock, "converse", **fields).status == 400
    assert get_only_finding(mock).path == path


@pytest.mark.rule("A105")
@pytest.mark.parametrize(
    ("member", "cause", "expected_error"),
    [
        ("signature", "signature-missing", "messages.1.content.0.thinking.signature: Field required"),
        ("text", "thinking-key-missing", "reasoningText.text' failed to satisfy constraint: Member must not be null"),
    ],
)
def test_reasoning_requires_text_and_signature(member, cause, expected_error, mock):
    content = post_to_platform(mock, "converse").json["output"]["message"]["content"]
    del content[0]["reasoningContent"]["reasoningText"][member]
    assert expected_error in get_platform_error(
        post_to_platform(mock, "converse", [*HI, assistant_message(content), *HI])
    )
    finding = get_only_finding(mock)
    assert (finding.cause, finding.path) == (cause, f"messages.1.content.0.reasoningContent.reasoningText.{member}")


def test_dropped_reasoning_is_lost(chat, mock):
    del chat.add_turn()[0]
    chat.add_turn()
    assert [kind for kind, _ in get_findings(mock)] == ["lost"]


@pytest.mark.parametrize(("resent", "verdict"), [({"b": 2.0, "a": None}, "intact"), ({"a": None, "b": 3}, "broken")])
def test_json_result_is_compared_by_value(resent, verdict, chat, mock):
    chat.add_turn()
    [result] = chat.messages[2]["content"][0]["toolResult"]["content"]
    result["json"] = {"a": None, "b": 2}
    chat.add_turn()
    result["json"] = resent
    post_to_platform(mock, "converse", chat.messages, toolConfig=chat.fields["toolConfig"])
    assert mock.report().verdict == verdict


@pytest.mark.parametrize(
    "build_block",
    [
        lambda data: {"image": {"format": "png", "source": {"bytes": data.encode()}}},
        lambda data: {"document": {"format": "pdf", "name": "d", "source": {"bytes": data.encode()}}},
        lambda data: {"document": {"name": "d", "source": {"content": [{"text": data}]}}},
        lambda data: {"guardContent": {"text": {"text": data}}},
        lambda data: {"searchResult": {"source": "s", "title": "t", "content": [{"text": data}]}},
    ],
)
def test_each_content_type_is_part_of_the_prefix(build_block, chat):
    chat.messages[0]["content"].append(build_block("one"))
    chat.add_turn()
    chat.add_turn()
    chat.messages[0]["content"][1] = build_block("two")
    assert "bound to a different conversation" in get_rejection_message(chat)


@pytest.mark.parametrize("stream", [False, True])
def test_response_field_paths_return_input_transformations(stream, chat):
    chat.add_turn()
    request = chat.fields | {
        "messages": chat.messages,
        "system": [{"text": "New."}],
        "additionalModelRequestFields": {
            "thinking": build_binding_fields("drop_block")["thinking"],
            "anthropic_beta": [BINDING_BETA],
        },
        "additionalModelResponseFieldPaths": ["/input_transformations", "/absent"],
    }
    if stream:
        *_, reply, _ = [event.get("messageStop") for event in chat.client.converse_stream(**request)["stream"]]
    else:
        reply = chat.client.converse(**request)
    dropped = {"type": "thinking_dropped", "path": "messages.1.content.0", "reason": "prefix_binding_mismatch"}
    assert reply["additionalModelResponseFields"] == {"input_transformations": [dropped]}


def test_stream_starts_only_calls_and_sends_omitted_thinking_as_a_signature(chat):
    events = list(chat.client.converse_stream(messages=HI, **chat.fields)["stream"])
    names = [name.removeprefix("contentBlock") for event in events for name in event]
    assert names[:5] == ["messageStart", "Delta", "Stop", "Start", "Delta"]
    assert names[-3:] == ["Stop", "messageStop", "metadata"]
    assert list(events[1]["contentBlockDelta"]["delta"]["reasoningContent"]) == ["signature"]


def test_refusal_has_the_stop_reason_content_filtered(messages_api):
    messages_api.script({"content": [{"type": "text", "text": "No."}], "stop_reason": "refusal"})
    assert create_bedrock_runtime().converse(modelId=PROFILE, messages=HI)["stopReason"] == "content_filtered"


COMPACTION_FIELDS = {
    "context_management": {"edits": [{"type": "compact_20260112"}]},
    "anthropic_beta": ["compact-2026-01-12"],
}


@pytest.mark.parametrize(
    ("scenario", "extra_fields"),
    [
        ("server-tool", {"tools": [WEB_SEARCH]}),
        ("pause-turn", {"tools": [WEB_SEARCH]}),
        ("compaction", COMPACTION_FIELDS),
    ],
)
def test_scenario_without_converse_blocks_is_skipped(scenario, extra_fields, use_mock_environment):
    with MockServer(tools=["lookup"], scenario=scenario) as mock:
        use_mock_environment(mock)
        chat = ConverseAgent(additionalModelRequestFields=extra_fields)
        for _ in range(3):
            chat.add_turn()
    assert mock.report().status == "skipped"


def test_server_tool_remains_part_of_the_prefix(chat, mock):
    chat.fields["additionalModelRequestFields"] = {"tools": [WEB_SEARCH]}
    chat.add_turn()
    chat.fields["additionalModelRequestFields"] = {"tools": [WEB_SEARCH | {"max_uses": 1}]}
    get_rejection_message(chat)
    assert get_only_finding(mock).path == "additionalModelRequestFields.tools.0"
