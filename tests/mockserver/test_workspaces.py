"""Workspaces, and the control routes' origin checks and OpenAPI description."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import jsonschema
import pytest
from openapi_spec_validator import validate

from support.client import THINK, Chat, post_messages, send_request, text_block, user_message, without_thinking
from support.verdicts import get_findings
from thinkcheck.cli.commands.serving import get_workspace_results
from thinkcheck.mockserver.http.control import ROUTES
from thinkcheck.pipeline import registry


def send_control_request(mock, method, path, headers=None):
    body = json.dumps([{"content": [text_block("Scripted")]}]).encode() if method == "POST" else None
    return send_request(f"{mock.url}/_thinkcheck{path}", method, body, headers)


def test_concurrent_clients_get_only_their_own_findings(mock):
    barrier = Barrier(20)

    def run_client(number):
        workspace = mock.in_workspace(f"client-{number}")
        chat = Chat(workspace)
        barrier.wait()
        assert chat.add_turn(THINK, text_block(f"For {number}"))[1] == text_block(f"For {number}")
        chat.add_turns(1 + number % 4)
        if number % 3 == 1:
            chat.send(system=f"Client {number}.")
        elif number % 3 == 2:
            chat.send([*chat.messages[:-2], *map(without_thinking, chat.messages[-2:])])
        return workspace

    with ThreadPoolExecutor(20) as pool:
        for number, workspace in enumerate(list(pool.map(run_client, range(20)))):
            assert (
                get_findings(workspace)
                == [[], [("rejected", "system-changed")], [("lost", "thinking-dropped")]][number % 3]
            )
            report = send_control_request(workspace, "GET", "/report").json
            assert report["requests"] == len(workspace.journal()) == 2 + number % 4 + bool(number % 3)
            assert (f"Client {number}." in str(report)) == (number % 3 == 1)
    assert mock.report().requests == 0


def test_reading_creates_no_workspace(mock):
    unused = mock.in_workspace("unused")
    assert {send_control_request(unused, *route).status for route in ROUTES if route != ("POST", "/replies")} == {200}
    send_request(f"{unused.url}/v1/models")
    assert (unused.report().requests, unused.journal()) == (0, [])
    assert send_control_request(mock, "GET", "/workspaces").json == {"workspaces": []}


def test_workspace_over_the_limit_is_rejected_until_one_is_reset(mock, monkeypatch):
    monkeypatch.setattr(registry, "MAX_WORKSPACES", 2)
    first, second, third = map(mock.in_workspace, "abc")
    Chat(first).add_turns(2)
    Chat(second).add_turns(2)
    response = post_messages(third, [user_message("Hi")])
    assert (response.status, response.headers["x-should-retry"]) == (400, "false")
    assert "at most 2 workspaces" in response.error
    assert [result.status for result in get_workspace_results(mock, "serve")] == ["intact", "intact", "inconclusive"]
    send_control_request(first, "POST", "/reset")
    assert post_messages(third, [user_message("Hi")]).status == 200
    assert send_control_request(mock, "GET", "/workspaces").json == {"workspaces": ["b", "c"]}


def test_all_workspaces_share_one_memory_budget_and_keep_their_findings(mock, monkeypatch):
    monkeypatch.setattr(registry, "MEMORY_BUDGET", 2_000_000)
    Chat(mock.in_workspace("broken"), system="Monday").add_turns(1).send(system="Tuesday")
    for number in range(40):
        post_messages(mock.in_workspace(str(number)), [user_message(f"{number} " + "x" * 100_000)])
    assert sum(workspace.size_bytes for workspace in mock.registry.workspaces.values()) <= 2_000_000
    assert mock.in_workspace("39").journal()[0].request
    report = mock.in_workspace("broken").report()
    assert (report.requests, [finding.cause for finding in report.findings]) == (2, ["system-changed"])


@pytest.mark.parametrize("name", ["", "a/b", "..", "a b"])
def test_invalid_workspace_name_raises(mock, name):
    with pytest.raises(ValueError, match="cannot name a workspace"):
        mock.in_workspace(name)


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "evil.example"},
        {"host": "localhost.evil.example"},
        {"origin": "https://evil.example"},
        {"origin": "null"},
        {"origin": "http://localhost:1"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "script"},
        {"sec-fetch-site": "same-site", "sec-fetch-dest": "iframe"},
    ],
)
def test_every_control_route_rejects_other_origins_and_hosts(mock, headers):
    for workspace in (mock, mock.in_workspace("mine")):
        post_messages(workspace, [user_message("Hi")])
        assert {send_control_request(workspace, *route, headers).status for route in [*ROUTES, ("GET", "")]} == {403}
        assert post_messages(workspace, [user_message("Hi")]).content != [text_block("Scripted")]
        assert workspace.report().requests == 2


def test_cross_site_link_opens_the_page_and_a_missing_slash_redirects(mock):
    page = send_control_request(mock, "GET", "/", {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"})
    assert page.status == 200
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert send_control_request(mock, "GET", "").headers["location"] == "_thinkcheck/"


def test_unknown_control_route_lists_the_valid_routes(mock):
    reply = send_control_request(mock, "GET", "/reset")
    assert reply.status == 404
    assert "POST /_thinkcheck/reset" in reply.error


def test_openapi_document_is_valid_and_matches_the_responses(mock):
    description = send_control_request(mock, "GET", "/openapi.json").json
    validate(description)
    operations = {
        (method.upper(), path.removeprefix("/_thinkcheck")): operation
        for path, methods in description["paths"].items()
        for method, operation in methods.items()
    }
    assert operations.keys() == {route for route in ROUTES if not route[1].startswith("/inspector/")}

    def validate_json(value, content):
        jsonschema.validate(value, content["application/json"]["schema"] | {"components": description["components"]})

    validate_json([{"content": [text_block("Scripted")]}], operations["POST", "/replies"]["requestBody"]["content"])
    Chat(mock, betas=["unheard-of"]).add_turns(1).send(system="New", stream=True)
    for route, operation in operations.items():
        reply, content = send_control_request(mock, *route), operation["responses"]["200"]["content"]
        assert (reply.status, [reply.headers.get_content_type()]) == (200, list(content))
        if "application/json" in content:
            validate_json(reply.json, content)
        validate_json(
            send_control_request(mock, *route, {"origin": "null"}).json, operation["responses"]["4XX"]["content"]
        )
        for parameter in operation["parameters"]:
            assert parameter["name"] in send_control_request(mock, route[0], f"{route[1]}?{parameter['name']}=x").error
