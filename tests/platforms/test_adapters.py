"""Each platform's model ids, betas, limits, unsupported features and error formats, with raw requests."""

import json

import anthropic
import pytest
from botocore.exceptions import ClientError

from support.api import EFFORT_BETA, THREADS_BETA, WEB_SEARCH, encode_body, post_bytes
from support.binding import SYSTEM_DIFFERS
from support.client import (
    BINDING_BETA,
    HEADERS,
    LOOKUP,
    MODEL,
    THINK,
    Chat,
    assistant_message,
    build_binding_fields,
    send_request,
    system_message,
    text_block,
    user_message,
)
from support.pipeline import decode_post
from support.platforms import ENVELOPES, build_platform_request, create_agent, get_platform_error, post_to_platform
from support.verdicts import get_findings, get_note_causes
from thinkcheck.mockserver import MockServer

ARN = "arn:aws:bedrock:us-east-1:123456789012"


@pytest.mark.rule("A100")
@pytest.mark.parametrize(
    ("platform", "sent", "served"),
    [
        ("bedrock", "anthropic.claude-opus-5-5", MODEL),
        ("bedrock", "global.anthropic.claude-opus-4-6-v1", "claude-opus-4-6"),
        ("bedrock", "us-gov.anthropic.claude-haiku-4-5-20251001-v1%3A0", "claude-haiku-4-5-20251001"),
        ("bedrock", f"{ARN}:inference-profile%2Fapac.anthropic.{MODEL}", MODEL),
        ("mantle", "anthropic.claude-fable-5-1", "claude-fable-5-1"),
        ("vertex", "claude-haiku-4-5@20251001", "claude-haiku-4-5-20251001"),
        ("foundry", "claude-sonnet-5-5", "claude-sonnet-5-5"),
    ],
)
def test_platform_model_id_resolves_to_a_listed_model(platform, sent, served, mock):
    assert post_to_platform(mock, platform, model=sent).json["model"] == served
    assert get_note_causes(mock) == []


@pytest.mark.parametrize(
    ("platform", "sent", "served"),
    [
        ("bedrock", f"{ARN}:application-inference-profile/a1b2c3", MODEL),
        ("foundry", "production", MODEL),
        ("foundry", "team-Sonnet-4.6-eu", "claude-sonnet-4-6"),
    ],
)
def test_unresolvable_model_name_is_served_with_a_note(platform, sent, served, mock):
    assert post_to_platform(mock, platform, model=sent).json["model"] == served
    assert f"{sent} is not in the model table, and is served like {served}" in str(mock.report())


@pytest.mark.rule("A107")
@pytest.mark.parametrize(
    ("platform", "request_fields", "status", "expected_prefix"),
    [
        ("bedrock", {"model": MODEL}, 400, "The provided model identifier is invalid."),
        ("bedrock", {"model": "anthropic.claude-sonnet-4-5-20250929-v1:0"}, 400, "Invocation of model ID anthropic."),
        ("bedrock", {"anthropic_version": None}, 400, "anthropic_version: Field required"),
        ("bedrock", {"anthropic_version": "2023-06-01"}, 400, "anthropic_version: "),
        ("bedrock", {"anthropic_version": "2026-10-21", "top_k": 5}, 400, "top_k: Extra inputs"),
        ("mantle", {"model": "anthropic.claude-fable-5-2"}, 404, "model: anthropic.claude-fable-5-2"),
        ("mantle", {"model": "anthropic.claude-opus-5-6"}, 404, "model: anthropic.claude-opus-5-6"),
        ("mantle", {"model": "anthropic.claude-sonnet-5-6"}, 404, "model: anthropic.claude-sonnet-5-6"),
        ("vertex", {"location": "us-east5"}, 404, "Publisher Model"),
        ("vertex", {"anthropic_version": "bedrock-2023-05-31"}, 400, "anthropic_version: "),
        ("foundry", {"model": "claude-haiku-4-5@20251001"}, 404, "The API deployment"),
    ],
)
def test_platform_rejection_is_a_finding(platform, request_fields, status, expected_prefix, mock):
    reply = post_to_platform(mock, platform, **request_fields)
    assert (reply.status, get_platform_error(reply)[: len(expected_prefix)]) == (status, expected_prefix)
    assert [kind for kind, _ in get_findings(mock)] == ["rejected"]


def test_older_model_is_served_in_a_single_vertex_region(mock):
    assert post_to_platform(mock, "vertex", model="claude-sonnet-4-6", location="us-east5").status == 200


def build_image_messages(**source):
    return [user_message([{"type": "image", "source": source}])]


INLINE = system_message([{"type": "tool_addition", "tool": {"type": "tool_definition", "definition": LOOKUP}}])
FEATURES = {
    "URL sources": {"messages": build_image_messages(type="url", url="https://example.invalid/a.png")},
    "file sources": {"messages": build_image_messages(type="file", file_id="file_1")},
    "inline tool definitions": {"messages": [user_message("Hi"), INLINE], "betas": ["inline-tools-2026-09-15"]},
    "programmatic tool calls": {"tools": [LOOKUP | {"allowed_callers": ["code_execution_20250825"]}]},
    "the MCP connector": {
        "mcp_servers": [{"type": "url", "name": "m", "url": "https://example.invalid"}],
        "tools": [{"type": "mcp_toolset", "mcp_server_name": "m"}],
        "betas": ["mcp-client-2025-11-20"],
    },
}


@pytest.mark.rule("A98")
@pytest.mark.parametrize("feature", FEATURES)
def test_feature_is_supported_only_on_foundry(feature, mock):
    replies = {platform: post_to_platform(mock, platform, **FEATURES[feature]) for platform in ENVELOPES}
    unsupported_platforms = [
        name for name, reply in replies.items() if f"does not support {feature}" in reply.body.decode()
    ]
    assert unsupported_platforms == ["bedrock", "mantle", "vertex"]


@pytest.mark.parametrize(
    ("platform", "model", "status"),
    [
        ("bedrock", "us.anthropic.claude-opus-5-5", 200),
        ("bedrock", "us.anthropic.claude-mythos-5-1", 400),
        ("mantle", "anthropic.claude-mythos-5-1", 200),
        ("mantle", "anthropic.claude-sonnet-5-5", 400),
        ("vertex", "claude-sonnet-5-5", 200),
    ],
)
def test_per_message_effort_depends_on_platform_and_model(platform, model, status, mock):
    messages = [user_message("Hi"), system_message([], output_config={"effort": "low"})]
    assert post_to_platform(mock, platform, messages, model=model, betas=[EFFORT_BETA]).status == status


@pytest.mark.parametrize(
    ("platform", "megabytes", "status"), [("bedrock", 20, 400), ("mantle", 20, 413), ("vertex", 30, 413)]
)
def test_body_over_the_size_limit_is_rejected(platform, megabytes, status, mock):
    path, headers, body = build_platform_request(platform)
    data = json.dumps(body).encode().ljust(megabytes << 20)
    statuses = [send_request(mock.url + path, "POST", padded, headers).status for padded in (data, data + b" ")]
    assert statuses == [200, status]


def test_bedrock_ignores_the_beta_header(mock):
    post_to_platform(
        mock, "bedrock", thinking=build_binding_fields("error")["thinking"], headers={"anthropic-beta": BINDING_BETA}
    )
    assert get_findings(mock) == [("rejected", "beta-missing")]


@pytest.mark.parametrize(("platform", "status"), [("vertex", 400), ("foundry", 200)])
def test_vertex_reads_only_the_first_beta_header_line(platform, status, mock):
    path, headers, body = build_platform_request(
        platform, betas=[EFFORT_BETA], thinking=build_binding_fields("error")["thinking"]
    )
    lines = [*headers.items(), ("anthropic-beta", BINDING_BETA)]
    assert send_request(mock.url + path, "POST", json.dumps(body).encode(), lines).status == status


def test_bedrock_rejects_an_unknown_beta_with_its_own_message():
    with MockServer(strict_betas=True) as mock:
        reply = post_to_platform(mock, "bedrock", betas=["nonsense"])
    assert (reply.json, reply.headers["x-amzn-ErrorType"]) == ({"message": "invalid beta flag"}, "ValidationException")
    assert mock.report().findings[0].path == "anthropic_beta"


@pytest.mark.rule("A103")
@pytest.mark.parametrize(
    ("platform", "prefix", "kind"),
    [("bedrock", "us.anthropic.", "stale"), ("mantle", "anthropic.", "stale"), ("vertex", "", "rejected")],
)
def test_mythos_5_1_is_not_enforced_on_bedrock(platform, prefix, kind, mock):
    model = f"{prefix}claude-mythos-5-1"
    content = post_to_platform(mock, platform, model=model).content
    post_to_platform(
        mock, platform, [user_message("Edited"), assistant_message(content), user_message("More")], model=model
    )
    assert [finding_kind for finding_kind, _ in get_findings(mock)] == [kind]


@pytest.mark.rule("A109")
def test_vertex_ids_have_an_infix_and_errors_have_two_formats(mock):
    reply = post_to_platform(mock, "vertex")
    assert (reply.json["id"][:9], reply.headers["request-id"][:9]) == ("msg_vrtx_", "req_vrtx_")
    invalid = post_to_platform(mock, "vertex", max_tokens="many").json
    assert (invalid["error"]["type"], invalid["request_id"][:9]) == ("invalid_request_error", "req_vrtx_")
    mock.script([{"error": {"status": 429}}] * 2)
    unstreamed, streamed = post_to_platform(mock, "vertex").json, post_to_platform(mock, "vertex", stream=True).json
    assert (unstreamed["error"]["code"], unstreamed["error"]["status"], streamed) == (
        429,
        "RESOURCE_EXHAUSTED",
        [unstreamed],
    )


def test_foundry_has_its_own_headers_and_its_own_404(mock):
    reply = post_to_platform(mock, "foundry", headers={"authorization": None, "api-key": "dummy"})
    assert reply.headers["apim-request-id"]
    assert not [name for name in reply.headers if "tokens" in name]
    assert post_to_platform(mock, "foundry", model="no such").json["error"]["code"] == "DeploymentNotFound"


def test_mantle_streams_no_ping_and_no_padding(mock):
    reply = post_to_platform(mock, "mantle", stream=True)
    assert b"event: ping" not in reply.body
    assert b" }\n" not in reply.body
    assert reply.events[-1]["type"] == "message_stop"


@pytest.mark.parametrize(
    ("platform", "error_status"), [("bedrock", 403), ("converse", 403), ("mantle", 401), ("vertex", 401)]
)
def test_api_key_is_validated_on_each_platform(platform, error_status):
    with MockServer(api_keys=["dummy"]) as mock:
        sent = [{}, {"authorization": "Bearer wrong"}, {"authorization": None}]
        assert [post_to_platform(mock, platform, headers=headers).status for headers in sent] == [
            200,
            error_status,
            error_status,
        ]


@pytest.mark.rule("A98", "T1")
@pytest.mark.parametrize("thread", [{"type": "create"}, {"type": "continue", "previous_message_id": "msg_1"}])
@pytest.mark.parametrize("platform", ["bedrock", "converse", "mantle", "vertex"])
def test_thread_is_rejected_on_bedrock_and_vertex(platform, thread, mock):
    fields = {"thread": thread, "betas": [THREADS_BETA]}
    if platform == "converse":
        fields = {"additionalModelRequestFields": {"thread": thread, "anthropic_beta": [THREADS_BETA]}}
    reply = post_to_platform(mock, platform, **fields)
    assert (reply.status, get_platform_error(reply).endswith("does not support message threads")) == (400, True)


@pytest.mark.rule("A98", "T1")
def test_thread_continues_on_foundry(mock):
    first = post_to_platform(mock, "foundry", betas=[THREADS_BETA], thread={"type": "create"}).json
    thread = {"type": "continue", "previous_message_id": first["id"]}
    assert post_to_platform(mock, "foundry", betas=[THREADS_BETA], thread=thread).status == 200


@pytest.mark.rule("A98")
@pytest.mark.parametrize("platform", ENVELOPES)
def test_top_level_cache_control_is_accepted(platform, mock):
    assert post_to_platform(mock, platform, cache_control={"type": "ephemeral"}).status == 200


@pytest.mark.rule("A98")
@pytest.mark.parametrize(
    ("tool", "rejecting_platforms"),
    [(WEB_SEARCH, ["bedrock", "mantle"]), ({"type": "web_fetch_20250910", "name": "web_fetch"}, ["mantle"])],
)
def test_web_tools_are_rejected_on_bedrock(tool, rejecting_platforms, mock):
    replies = {platform: post_to_platform(mock, platform, tools=[tool]) for platform in ENVELOPES}
    errors = {
        platform: (reply.status, get_platform_error(reply))
        for platform, reply in replies.items()
        if reply.status != 200
    }
    expected = (400, f"tool type '{tool['type']}' is not supported for this model")
    assert errors == dict.fromkeys(rejecting_platforms, expected)


@pytest.mark.rule("A11")
@pytest.mark.parametrize(
    ("platform", "model", "expected"),
    [
        ("bedrock", "us.anthropic.claude-sonnet-4-5-20250929-v1:0", []),
        ("converse", "us.anthropic.claude-sonnet-4-5-20250929-v1:0", []),
        ("mantle", "anthropic.claude-sonnet-4-5", ["retired-model"]),
        ("vertex", "claude-sonnet-4-5@20250929", ["retired-model"]),
    ],
)
def test_sonnet_4_5_is_not_retired_on_bedrock_runtime(platform, model, expected, mock):
    assert post_to_platform(mock, platform, model=model).status == 200
    assert get_note_causes(mock) == expected


@pytest.mark.rule("B31")
@pytest.mark.parametrize("platform", [*ENVELOPES, "converse"])
def test_attribution_block_is_part_of_the_prefix(platform, mock, use_mock_environment):
    use_mock_environment(mock)
    client = create_agent(platform)

    def set_attribution(value):
        blocks = [text_block(f"x-anthropic-billing-header: cch={value};"), text_block("Be brief.")]
        client.fields["system"] = [{"text": block["text"]} for block in blocks] if platform == "converse" else blocks

    set_attribution(1)
    client.add_turn()
    client.add_turn()
    set_attribution(2)
    with pytest.raises((anthropic.BadRequestError, ClientError), match="The `system` prompt differs"):
        client.add_turn()
    assert get_findings(mock) == [("rejected", "system-changed")]


def test_unchanged_attribution_block_is_not_reported_beside_a_schema_error(mock):
    system_blocks = [text_block("x-anthropic-billing-header: cch=1;")]
    content = post_to_platform(mock, "vertex", system=system_blocks).content
    del content[0]["signature"]
    post_to_platform(
        mock, "vertex", [user_message("Hi"), assistant_message(content), user_message("More")], system=system_blocks
    )
    assert get_findings(mock) == [("rejected", "signature-missing")]


@pytest.mark.rule("A13", "B31")
@pytest.mark.parametrize("client_class", [anthropic.AnthropicAWS, anthropic.AnthropicGoogleCloud])
def test_anthropic_operated_cloud_has_its_own_body_limit_and_keeps_the_attribution_block(
    client_class, mock, use_mock_environment
):
    use_mock_environment(mock)
    headers = {"user-agent": client_class().user_agent}
    chat = Chat(mock, system=[text_block("x-anthropic-billing-header: cch=1;")], headers=headers).add_turns(1)
    assert SYSTEM_DIFFERS in chat.send(system=[text_block("x-anthropic-billing-header: cch=2;")]).error
    data = encode_body().ljust(32 << 20)
    assert [post_bytes(mock, padded, HEADERS | headers).status for padded in (data, data + b" ")] == [200, 413]


@pytest.mark.rule("A13")
def test_recorded_request_to_claude_platform_on_aws_is_limited_to_32_mb():
    url = "https://aws-external-anthropic.us-east-1.api.aws/v1/messages"
    data = encode_body().ljust(32 << 20)
    assert isinstance(decode_post(url, [], data).body, bytes)
    assert decode_post(url, [], data + b" ").body.status == 413


@pytest.mark.rule("B99")
@pytest.mark.parametrize("platform", ENVELOPES)
def test_passthrough_profile_reaches_the_check(platform, use_mock_environment):
    with MockServer(accounts={"uprof_1": {"access_type": "passthrough"}}) as mock:
        use_mock_environment(mock)
        client = create_agent(platform)
        client.fields["user_profile_id"] = "uprof_1"
        client.add_turn()
        client.add_turn()
        assert get_note_causes(mock) == []
        del client.fields["user_profile_id"]
        client.add_turn()
    assert get_note_causes(mock) == ["account-switch"]


@pytest.mark.rule("A111")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("platform", ["bedrock", "converse", "mantle"])
def test_schema_enforcement_failure_is_an_error_on_bedrock(platform, stream, mock, use_mock_environment):
    use_mock_environment(mock)
    mock.script({"content": [THINK, text_block('{"a')], "stop_reason": "schema_enforcement_failed"})
    with pytest.raises((anthropic.APIError, ClientError, ValueError), match="does not match the schema"):
        create_agent(platform, stream).add_turn()


def test_platform_request_is_recorded_in_its_workspace(mock):
    path, headers, body = build_platform_request("converse")
    assert send_request(f"{mock.url}/w/one{path}", "POST", json.dumps(body).encode(), headers).status == 200
    assert (send_request(f"{mock.url}/w/one/_thinkcheck/report").json["requests"], mock.report().requests) == (1, 0)


@pytest.mark.parametrize(
    "path",
    ["/model/amazon.titan-embed-text-v2:0/invoke", "/v1/projects/p/locations/us/publishers/google/models/g:predict"],
)
def test_model_of_another_vendor_is_a_note(path, mock):
    assert "thinkcheck does not model" in get_platform_error(send_request(mock.url + path, "POST", b"{}"))
    assert (get_findings(mock), get_note_causes(mock)) == ([], ["unmodelled"])


def test_foundry_has_no_models_api(mock):
    assert send_request(f"{mock.url}/anthropic/v1/models").status == 404
