"""The readers for Claude Code, Bedrock, the Python SDK and proxies, and the logs that cannot be checked."""

import gzip
import json
import logging
import os
import shutil

import anthropic
import pytest

from support.client import MODEL, assistant_message, user_message
from support.corpus import CORPUS, needs_corpus
from support.logs import (
    audit_one,
    build_exchanges,
    convert_content,
    convert_to_converse,
    convert_to_invoke_model,
    list_causes,
    write_lines,
)
from thinkcheck import cassettes
from thinkcheck.wire.sse import StreamStyle, build_message_events

PROFILE_ARN = "arn:aws:bedrock:us-east-1:123456789012:inference-profile/us.anthropic.claude-opus-5-5"


def list_events(response):
    fields = {"stop_sequence": None, "stop_details": None, "container": None, "usage": {"output_tokens": 1}}
    return build_message_events(fields | response, StreamStyle())


def build_converse_output(response):
    message = {"role": "assistant", "content": convert_content(response["content"])}
    return {"output": {"message": message}, "stopReason": "end_turn"}


def list_converse_events(response):
    thinking, text = response["content"]
    deltas = [{"reasoningContent": {"signature": thinking["signature"]}}, {"text": text["text"]}]
    events = [{"messageStart": {"role": "assistant"}}]
    for index, delta in enumerate(deltas):
        events += [{"contentBlockDelta": {"contentBlockIndex": index, "delta": delta}}]
        events += [{"contentBlockStop": {"contentBlockIndex": index}}]
    return [*events, {"messageStop": {"stopReason": "end_turn"}}]


def build_invocation(operation, body, output):
    record = {"schemaType": "ModelInvocationLog", "timestamp": "2027-01-08T10:00:00Z", "modelId": PROFILE_ARN}
    return record | {"operation": operation, "input": {"inputBodyJson": body}, "output": {"outputBodyJson": output}}


def build_tap_record(request, response, **fields):
    """claude-tap assembles a stream without its signatures."""
    content = [block | {"signature": ""} if block["type"] == "thinking" else block for block in response["content"]]
    return {
        "request": {"method": "POST", "path": "/v1/messages?beta=true", "headers": {}, "body": request},
        "response": {"status": 200, "headers": {}, "body": response | {"content": content}} | fields,
    }


def build_compact_trace(request, response):
    record = build_tap_record(request | {"messages": [None, *request["messages"][1:]]}, response)
    wrapper = {"__claude_tap_compact_record__": {"refs": [{"path": "/request/body/messages/0", "hash": "h"}]}}
    blobs = {"h": {"payload": request["messages"][0]}}
    return {"__claude_tap_compact_trace__": {"version": 1}, "records": [wrapper | {"record": record}], "blobs": blobs}


ENTRY_BUILDERS = {
    "invoke": lambda request, response: build_invocation("InvokeModel", convert_to_invoke_model(request), response),
    "invoke-stream": lambda request, response: build_invocation(
        "InvokeModelWithResponseStream", json.dumps(convert_to_invoke_model(request)), list_events(response)
    ),
    "converse": lambda request, response: build_invocation(
        "Converse", convert_to_converse(request), build_converse_output(response)
    ),
    "converse-stream": lambda request, response: build_invocation(
        "ConverseStream", convert_to_converse(request), list_converse_events(response)
    ),
    "converse-without-output": lambda request, _: build_invocation("Converse", convert_to_converse(request), None),
    "cloudwatch": lambda *exchange: {"timestamp": 1, "message": json.dumps(ENTRY_BUILDERS["invoke"](*exchange))},
    "claude-tap": build_tap_record,
    "claude-tap-events": lambda request, response: build_tap_record(
        request, response, sse_events=[{"event": event["type"], "data": event} for event in list_events(response)]
    ),
    "claude-tap-compact": build_compact_trace,
    "helicone": lambda request, response: {"request_body": request, "response_body": response, "response_status": 200},
}


@pytest.mark.parametrize("build_entry", ENTRY_BUILDERS.values(), ids=ENTRY_BUILDERS)
def test_each_log_format_is_checked(tmp_path, build_entry):
    exchanges, path = build_exchanges(), tmp_path / "log.jsonl"
    report = audit_one(write_lines(path, [build_entry(*exchange) for exchange in exchanges]))
    assert (report.verdict, report.requests, report.blocks_checked) == ("intact", 4, 3)
    exchanges[-1][0]["messages"][2] = user_message("Edited")
    (finding,) = audit_one(write_lines(path, [build_entry(*exchange) for exchange in exchanges])).findings
    assert (finding.cause, "Question 1 of a" in finding.message) == ("message-edited", True)


def test_converse_request_that_cannot_be_translated_is_inconclusive(tmp_path):
    records = [ENTRY_BUILDERS["converse"](*exchange) for exchange in build_exchanges()]
    records[-1]["input"]["inputBodyJson"]["inferenceConfig"]["maxTokens"] = "99"
    assert audit_one(write_lines(tmp_path / "log.jsonl", records)).status == "inconclusive"


def test_bedrock_objects_are_linked_and_stored_bodies_are_read(tmp_path):
    exchanges = build_exchanges()
    exchanges[-1][0]["system"] = "Today is Tuesday."
    records = [ENTRY_BUILDERS["invoke"](*exchange) for exchange in exchanges]
    records[-1] |= {"errorCode": "ValidationException", "output": {}}
    body = records[-1]["input"].pop("inputBodyJson")
    records[-1]["input"]["inputBodyS3Path"] = "s3://bucket/AWSLogs/11/data/7_input.json.gz"
    for hour, part in (("10", records[:2]), ("11", records[2:])):
        (tmp_path / hour / "data").mkdir(parents=True)
        (tmp_path / hour / "log.json.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, part)).encode()))
    report = audit_one(tmp_path)
    assert (report.status, "request body is not in the log" in report.reason) == ("inconclusive", True)
    (tmp_path / "11/data/7_input.json.gz").write_bytes(gzip.compress(json.dumps(body).encode()))
    (finding,) = audit_one(tmp_path).findings
    assert (finding.kind, finding.cause, "Monday" in finding.message) == ("rejected", "system-changed", True)


@pytest.mark.parametrize(
    "format_line",
    [
        lambda message: f"[2027-01-08 10:00:00 - anthropic._base_client:704 - DEBUG] {message}",
        lambda message: json.dumps({"level": "debug", "message": message}),
    ],
)
def test_debug_log_of_the_sdk_is_checked(mock, tmp_path, caplog, format_line):
    client, messages = anthropic.Anthropic(base_url=mock.url, api_key="dummy"), []

    def send_prompt(system):
        messages.append(user_message("It's <b>\"odd\"</b> at 0x1, isn't it? \\ é"))
        reply = client.messages.create(model=MODEL, max_tokens=999, system=system, messages=messages)
        messages.append(assistant_message(reply.content))

    def audit_log():
        (tmp_path / "app.log").write_text("\n".join(map(format_line, ["Started {app}", *caplog.messages])), "utf-8")
        return audit_one(tmp_path)

    with caplog.at_level(logging.DEBUG, "anthropic"):
        send_prompt("Monday")
        send_prompt("Monday")
        assert (audit_log().verdict, audit_log().blocks_checked) == ("intact", 1)
        with pytest.raises(anthropic.BadRequestError):
            send_prompt("Tuesday")
    (finding,) = audit_log().findings
    assert (finding.kind, finding.cause, "Monday" in finding.message) == ("rejected", "system-changed", True)


def test_debug_log_is_never_evaluated(tmp_path):
    marker = tmp_path / "ran"
    line = f"Request options: {{'url': '/v1/messages', 'json_data': __import__('os').mkdir({str(marker)!r})}}\n"
    valid = f"Request options: {{'url': '/v1/messages', 'json_data': {build_exchanges()[0][0]}}}\n"
    (tmp_path / "app.log").write_text(line + valid)
    assert "line 1 is malformed" in audit_one(tmp_path / "app.log").reason
    assert not marker.exists()


def write_body_files(directory, exchanges, *, has_index):
    index = []
    for number, (request, response) in enumerate(exchanges):
        names = {"request_file": f"{9 - number}f.request.json", "response_file": f"req_{number}.response.json"}
        for offset, (name, body) in enumerate(zip(names.values(), (request, response), strict=True)):
            (directory / name).write_text(json.dumps(body))
            os.utime(directory / name, (0, 2 * number + offset))
        index.append({key: f"/home/someone/bodies/{name}" for key, name in names.items()})
    if has_index:
        write_lines(directory / "index.jsonl", index)


@pytest.mark.parametrize("has_index", [True, False])
def test_claude_code_bodies_are_paired_and_threads_expanded(tmp_path, has_index):
    exchanges = build_exchanges(thread={"type": "create"}, betas=["message-threads-2026-08-12"])
    continuation = exchanges[1][0]
    continuation |= {"thread": {"type": "continue", "previous_message_id": "msg_a0"}}
    del continuation["system"], continuation["tools"], continuation["messages"][:2]
    write_body_files(tmp_path, exchanges, has_index=has_index)
    report = audit_one(tmp_path)
    assert (report.verdict, report.blocks_checked, report.notes) == ("intact", 3, [])
    continuation["messages"] = [user_message("Sent only to the thread")]
    write_body_files(tmp_path, exchanges, has_index=has_index)
    assert list_causes(audit_one(tmp_path)) == ["message-edited"]


@needs_corpus
def test_captured_claude_code_session_is_intact_until_it_is_edited(tmp_path):
    bodies = shutil.copytree(CORPUS / "logs/claude-code/bodies", tmp_path / "bodies", copy_function=shutil.copyfile)
    report = audit_one(bodies)
    assert (report.verdict, report.requests, report.notes) == ("intact", 14, [])
    entry = json.loads((bodies / "index.jsonl").read_text().splitlines()[8])
    request = json.loads((bodies / entry["request_file"]).read_text())
    request["system"][-1]["text"] += " Edited."
    (bodies / entry["request_file"]).write_text(json.dumps(request))
    assert "system-changed" in list_causes(audit_one(bodies))


@pytest.mark.parametrize(
    ("entry", "capture"),
    [
        ({"type": "user", "uuid": "1", "parentUuid": None, "message": user_message("Hi")}, "OTEL_LOG_RAW_API_BODIES"),
        ({"name": "claude_code.api_request_body", "body_truncated": "true"}, "OTEL_LOG_RAW_API_BODIES"),
        ({"attributes": {"gen_ai.input.messages": "[]"}}, "each request body"),
        ({"messages": [user_message("Hi")], "response": {}, "proxy_server_request": {}}, "thinkcheck record"),
        ({"request_id": "1", "signed_body_url": "https://example.com/1"}, "--include-body"),
    ],
)
def test_unusable_log_names_the_capture_to_take(tmp_path, entry, capture):
    path = write_lines(tmp_path / "log.jsonl", [entry, entry])
    for (result,) in (cassettes.audit(path), cassettes.audit(tmp_path)):
        assert (result.report.status, capture in result.report.reason) == ("inconclusive", True)
