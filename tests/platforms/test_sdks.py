"""The cloud SDKs against the mock, configured only by the fixture's environment."""

import json

import anthropic
import pytest
from azure.identity import DefaultAzureCredential, get_bearer_token_provider
from botocore.exceptions import ClientError, EventStreamError

from support.client import MODEL, user_message
from support.platforms import (
    ENVELOPES,
    PROFILE,
    SDKS,
    SPEC,
    SdkAgent,
    create_agent,
    create_bedrock_runtime,
    create_sdk_client,
)
from support.verdicts import get_findings
from thinkcheck.mockserver import DEFAULT_SCENARIOS, SCENARIOS, MockServer

parametrize_platforms = pytest.mark.parametrize("platform", [*ENVELOPES, "converse"])
parametrize_streaming = pytest.mark.parametrize("stream", [False, True], ids=["unstreamed", "streamed"])
INVOKE_BODY = json.dumps(
    {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 4096, "messages": [user_message("Hi")]}
)


def requires_missing_feature(scenario, stream):
    """Return True if `scenario` requires a feature that these agents do not use, such as a server tool."""
    kinds = {step.kind for shape in scenario.shapes for step in shape.steps}
    return (scenario.stream and not stream) or not kinds <= {"think", "redacted", "say", "call"}


@pytest.mark.rule("A99", "A101", "A104", "A106", "A107", "A108", "A110")
@parametrize_platforms
@parametrize_streaming
def test_correct_agent_is_intact_in_every_applicable_scenario(platform, stream, use_mock_environment):
    statuses = {}
    names = [name for name in DEFAULT_SCENARIOS if not SCENARIOS[name].is_conditional]
    for name in names:
        with MockServer(tools=["lookup"], scenario=name) as mock:
            use_mock_environment(mock)
            display = SCENARIOS[name].display or "summarized"
            client = create_agent(platform, stream, {"type": "adaptive", "display": display})
            for _ in range(4):
                client.add_turn()
        assert mock.report().notes == []
        statuses[name] = mock.report().status
    skipped = {name for name in names if requires_missing_feature(SCENARIOS[name], stream)}
    assert statuses == {name: "skipped" if name in skipped else "intact" for name in names}


@pytest.mark.rule("B100")
@parametrize_platforms
@parametrize_streaming
def test_edited_history_is_rejected_and_reported(platform, stream, mock, use_mock_environment):
    use_mock_environment(mock)
    client = create_agent(platform, stream)
    client.add_turn()
    client.messages[0] = user_message([{"text": "Edited"}] if platform == "converse" else "Edited")
    with pytest.raises(ClientError if platform == "converse" else anthropic.BadRequestError, match="bound to a diff"):
        client.add_turn()
    [finding] = mock.report().findings
    assert (finding.kind, finding.path, finding.streamed) == ("rejected", "messages.0.content.0", stream)


@pytest.mark.parametrize("platform", ["vertex", "foundry"])
def test_server_tool_scenario_is_intact(platform, use_mock_environment):
    with MockServer(scenario="server-tool") as mock:
        use_mock_environment(mock)
        client = SdkAgent(platform, stream=True, tools=[{"type": "web_search_20250305", "name": "web_search"}])
        for _ in range(3):
            client.add_turn()
    assert mock.report().verdict == "intact"


@pytest.mark.parametrize("platform", ENVELOPES)
def test_token_count_equals_the_input_tokens_of_the_request(platform, messages_api):
    client, request = (
        create_sdk_client(platform),
        {"model": SDKS[platform][1], "messages": [user_message("Count these words. " * 9)]},
    )
    token_count = client.messages.count_tokens(**request).input_tokens
    assert token_count == client.beta.messages.count_tokens(**request).input_tokens
    assert token_count == client.messages.create(max_tokens=99, **request).usage.input_tokens > 30


@pytest.mark.parametrize("platform", ENVELOPES)
def test_sdk_sends_betas_where_the_platform_reads_them(platform, messages_api):
    reply = create_sdk_client(platform).beta.messages.create(
        model=SDKS[platform][1],
        max_tokens=99,
        messages=[user_message("Hi")],
        thinking={"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}},
        betas=["thinking-binding-controls-2026-08-01"],
    )
    assert reply.input_transformations == []


def test_boto3_counts_converse_and_invoke_model_input(messages_api):
    client, request = (
        create_bedrock_runtime(),
        {"messages": [user_message([{"text": "Hi"}])], "toolConfig": {"tools": [SPEC]}},
    )
    token_count = client.count_tokens(modelId=PROFILE, input={"converse": request})["inputTokens"]
    assert token_count == client.converse(modelId=PROFILE, **request)["usage"]["inputTokens"]
    token_count = client.count_tokens(modelId=PROFILE, input={"invokeModel": {"body": INVOKE_BODY}})["inputTokens"]
    assert (
        token_count
        == json.load(client.invoke_model(modelId=PROFILE, body=INVOKE_BODY)["body"])["usage"]["input_tokens"]
    )


def test_token_count_runs_the_prefix_check(mock, use_mock_environment):
    use_mock_environment(mock)
    client = create_agent("converse")
    client.add_turn()
    with pytest.raises(ClientError, match="bound to a different conversation"):
        client.client.count_tokens(modelId=PROFILE, input={"converse": {"messages": client.messages}})
    assert get_findings(mock) == [("rejected", "tools-changed")]


@pytest.mark.rule("A101")
def test_boto3_reads_the_binary_stream_of_a_model_named_by_its_arn(messages_api):
    arn = f"arn:aws:bedrock:us-east-1:123456789012:inference-profile/{PROFILE}"
    stream = create_bedrock_runtime().invoke_model_with_response_stream(modelId=arn, body=INVOKE_BODY)["body"]
    first, *_, last = [json.loads(event["chunk"]["bytes"]) for event in stream]
    assert (first["message"]["model"], first["message"]["id"][:9]) == (MODEL, "msg_bdrk_")
    metrics = last["amazon-bedrock-invocationMetrics"]
    assert set(metrics) == {"inputTokenCount", "outputTokenCount", "invocationLatency", "firstByteLatency"}
    assert metrics["inputTokenCount"] == first["message"]["usage"]["input_tokens"]


@pytest.mark.rule("A102")
@pytest.mark.parametrize(
    ("scripted_status", "status", "name"),
    [
        (400, 400, "ValidationException"),
        (403, 403, "AccessDeniedException"),
        (404, 404, "ResourceNotFoundException"),
        (429, 429, "ThrottlingException"),
        (500, 500, "InternalServerException"),
        (504, 408, "ModelTimeoutException"),
        (529, 503, "ServiceUnavailableException"),
    ],
)
def test_boto3_raises_the_exception_of_each_status(scripted_status, status, name, messages_api):
    messages_api.script({"error": {"status": scripted_status}})
    client = create_bedrock_runtime()
    with pytest.raises(getattr(client.exceptions, name)) as exc_info:
        client.invoke_model(modelId=PROFILE, body=INVOKE_BODY)
    metadata = exc_info.value.response["ResponseMetadata"]
    assert (metadata["HTTPStatusCode"], len(metadata["RequestId"])) == (status, 36)


@pytest.mark.parametrize(
    ("platform", "error_class"), [("converse", EventStreamError), ("bedrock", anthropic.APIStatusError)]
)
def test_stream_error_is_an_exception_frame(platform, error_class, messages_api):
    messages_api.script({"error": {"status": 429, "after_events": 4}})
    with pytest.raises(error_class, match="throttlingException"):
        create_agent(platform, stream=True).add_turn()


def test_explicit_keys_sign_a_request_to_mantle(messages_api):
    client = create_sdk_client("mantle", aws_access_key="id", aws_secret_key="secret")
    reply = client.messages.create(model=f"anthropic.{MODEL}", max_tokens=99, messages=[user_message("Hi")])
    assert reply.id.startswith("msg_bdrk_")


def test_azure_default_credential_gets_its_token_from_the_mock(messages_api):
    provider = get_bearer_token_provider(DefaultAzureCredential(), "https://ai.azure.com/.default")
    create_sdk_client("foundry", azure_ad_token_provider=provider).messages.create(
        model=MODEL, max_tokens=99, messages=[user_message("Hi")]
    )
    assert messages_api.report().requests == 1


@pytest.mark.parametrize("client", [anthropic.AnthropicAWS, anthropic.AnthropicGoogleCloud])
def test_anthropic_operated_cloud_clients_reach_the_mock(client, messages_api):
    client(max_retries=0).messages.create(model=MODEL, max_tokens=99, messages=[user_message("Hi")])
    assert messages_api.report().requests == 1
