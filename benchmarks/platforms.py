"""The time that each platform's translation adds to a request: `python benchmarks/platforms.py`."""

import json
import time

from timing import measure_median_ms, print_table
from workload import encode_variants, issue_conversation

from thinkcheck.pipeline.interfaces import HttpRequest
from thinkcheck.platforms.routing import RequestDecoder
from thinkcheck.replies.options import Settings
from thinkcheck.replies.responder import create_mock_workspace

TURN_COUNTS = (0, 20, 200)
VARIANT_COUNT = 20
ROUND_COUNT = 25
HEADERS = {"authorization": "Bearer dummy", "anthropic-version": "2023-06-01"}


def convert_block(block: dict) -> dict:
    """Return the Messages API `block` in the Converse format."""
    match block["type"]:
        case "thinking":
            return {"reasoningContent": {"reasoningText": {"text": block["thinking"], "signature": block["signature"]}}}
        case "tool_use":
            return {"toolUse": {"toolUseId": block["id"], "name": block["name"], "input": block["input"]}}
        case "tool_result":
            return {"toolResult": {"toolUseId": block["tool_use_id"], "content": [{"text": block["content"]}]}}
    return {"text": block["text"]}


def convert_to_converse(request: dict) -> dict:
    def convert_content(value: str | list) -> list:
        return [{"text": value}] if isinstance(value, str) else list(map(convert_block, value))

    specs = [
        {
            "toolSpec": {
                "name": tool["name"],
                "description": tool["description"],
                "inputSchema": {"json": tool["input_schema"]},
            }
        }
        for tool in request["tools"]
    ]
    messages = [
        {"role": message["role"], "content": convert_content(message["content"])} for message in request["messages"]
    ]
    return {"system": convert_content(request["system"]), "messages": messages, "toolConfig": {"tools": specs}}


def build_platform_requests(request: dict) -> dict[str, tuple[str, dict]]:
    """Return the path and body of `request` on each platform, by name."""
    model, other_fields = request["model"], {name: value for name, value in request.items() if name != "model"}
    vertex_path = f"/v1/projects/p/locations/global/publishers/anthropic/models/{model}:rawPredict"
    versioned = other_fields | {"anthropic_version": "2026-10-21"}
    return {
        "Anthropic": ("/v1/messages", request),
        "InvokeModel": (f"/model/us.anthropic.{model}/invoke", versioned),
        "Converse": (f"/model/us.anthropic.{model}/converse", convert_to_converse(request)),
        "Mantle": ("/anthropic/v1/messages", request | {"model": f"anthropic.{model}"}),
        "Vertex": (vertex_path, versioned),
        "Foundry": ("/anthropic/v1/messages", request),
    }


def measure_row(turn_count: int) -> dict[str, float]:
    workspace = create_mock_workspace(Settings())
    decoder = RequestDecoder(workspace.options.model_registry)
    bodies = encode_variants(issue_conversation(turn_count, workspace), VARIANT_COUNT)
    requests = [build_platform_requests(json.loads(body)) for body in bodies]

    def handle_post(post: tuple[str, bytes]) -> None:
        path, body = post
        response = workspace.handle_request(
            decoder.decode_request(HttpRequest("POST", path, list(HEADERS.items()), body))
        )
        assert response.status == 200, response.body

    durations_ms = {}
    for name in requests[0]:
        posts = [(by_platform[name][0], json.dumps(by_platform[name][1]).encode()) for by_platform in requests]
        durations_ms[name] = measure_median_ms(handle_post, posts * ROUND_COUNT, time.process_time)
    return {"Turns": turn_count, "KB": len(bodies[0]) // 1000} | durations_ms


if __name__ == "__main__":
    rows = [measure_row(turn_count) for turn_count in TURN_COUNTS]
    print_table(list(rows[0]), [list(cells.values()) for cells in rows])
