"""`thinkcheck conformance`, against servers on loopback."""

import contextlib
import json
import os
import re
import socket
import threading
import unicodedata
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import pytest
from click.testing import CliRunner

from support.cli import run_thinkcheck
from thinkcheck.cli import main
from thinkcheck.conformance.client import Client
from thinkcheck.conformance.comparison import Comparison, ComparisonStopped, compute_budget
from thinkcheck.conformance.conversations import ConversationBuilder
from thinkcheck.conformance.probes import CONTROLS, PROBES
from thinkcheck.mockserver import MockServer

KEY = "gateway-key-4f9Xq27LmZ81"
RULES_DIRECTORY = Path(__file__).parents[2] / "docs" / "rules"
THINKING, TEXT = {"type": "thinking", "thinking": "Count."}, {"type": "text", "text": "42"}


class Gateway(ThreadingHTTPServer):
    """Forwards to a second mock. `intercept(path, body)` may edit the body, or return a status, headers and body."""

    def __init__(self, mock):
        super().__init__(("127.0.0.1", 0), GatewayHandler)
        self.url, self.mock = f"http://127.0.0.1:{self.server_port}", mock
        self.intercept = lambda path, body: None
        self.exchanges = []

    @property
    def billable_count(self):
        return sum("count_tokens" not in path for path, *_ in self.exchanges)


class GatewayHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["content-length"]))
        body = json.loads(data)
        response = self.server.intercept(self.path, body) or self.forward_request(json.dumps(body).encode())
        status, headers, content = response
        self.server.exchanges.append((self.path, self.headers, data, content))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def forward_request(self, data):
        headers = {name: value for name, value in self.headers.items() if name.lower().startswith(("x-", "a"))}
        try:
            response = urllib.request.urlopen(urllib.request.Request(self.server.mock.url + self.path, data, headers))
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def gateway():
    with MockServer(tools=[], seed=7) as mock, Gateway(mock) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def create_error(status, message="Unavailable", **headers):
    return status, headers, json.dumps({"type": "error", "error": {"message": message}}).encode()


def compare(gateway, probes=PROBES):
    """Return the results, and whether the comparison reached the last probe."""
    results = []
    with MockServer(tools=[]) as mock, contextlib.suppress(ComparisonStopped):
        builder = ConversationBuilder(Client(gateway.url, ("x-api-key", KEY)), mock, "claude-opus-5-5", "claude-opus-5")
        for result in Comparison(builder).run_probes(probes):
            results.append(result)
        return results, True
    return results, False


def select_probes(*rules):
    return [probe for probe in PROBES if probe.rule in rules]


def get_rules(results, status):
    return {result.rule for result in results if result.status == status}


def run_conformance(url, *arguments, **variables):
    with patch("thinkcheck.cli.commands.conformance_session.interrupt_on_termination"):
        arguments = ["conformance", "--upstream", url, *map(str, arguments)]
        return CliRunner().invoke(main, arguments, env={"ANTHROPIC_API_KEY": KEY} | variables, catch_exceptions=False)


def test_mock_gives_the_expected_answer_to_every_probe(gateway):
    def script_run(path, body):
        if body["thinking"].get("display") == "updates":
            gateway.mock.script({"content": [THINKING, THINKING, {"type": "tool_use", "name": "lookup"}]})

    gateway.intercept = script_run
    results, _ = compare(gateway)
    assert {result.status for result in results} == {"same"}
    answers = [(result.rule, result.description, result.mock.text) for result in results[1:]]
    assert answers == [(probe.rule, probe.description, probe.expected) for probe in (*CONTROLS, *PROBES)]


def test_probes_cite_documented_rules_and_cover_or_list_each_assumption():
    text = "".join(path.read_text("utf-8") for path in RULES_DIRECTORY.glob("*.md"))
    probed_rules = {probe.rule for probe in PROBES}
    assert probed_rules <= set(re.findall(r"^\| (\w+) \|", text, re.M))
    assumed_rules = set(re.findall(r"^\| (\w+) \|.*(?:\| assumed \||\b[Ww]e assume|mock assumes)", text, re.M))
    coverage = (RULES_DIRECTORY.parent / "conformance.md").read_text("utf-8").partition("not probed")[2]
    assert assumed_rules - probed_rules <= set(re.findall(r"\b[A-Z]\d+\b", coverage))


def test_second_mock_has_no_difference_and_gets_the_stated_requests(gateway, tmp_path):
    result = run_conformance(gateway.url, "--cassette", tmp_path / "report.json")
    assert result.exit_code == 0, result.stdout + result.stderr
    assert "No difference" in result.stdout
    assert f"Billable requests: {gateway.billable_count} expected" in result.stdout
    cassette = (tmp_path / "report.json").read_text("utf-8")
    assert len(json.loads(cassette)["exchanges"]) == len(gateway.exchanges)
    assert KEY not in cassette
    assert "anthropic-organization-id" not in cassette
    issued_signatures = set()
    for _, headers, request, response in gateway.exchanges:
        assert headers["x-api-key"] == KEY
        assert set(re.findall(rb'"signature":"([^"]*)"', request)) <= issued_signatures
        issued_signatures.update(re.findall(rb'"signature":"([^"]*)"', response))


def normalize_unicode(path, body):
    body.update(json.loads(unicodedata.normalize("NFC", json.dumps(body, ensure_ascii=False))))


def ignore_call_ids(path, body):
    body.update(json.loads(json.dumps(body).replace("toolu_01other", "toolu_01probe")))


def compare_tool_order(path, body):
    if [tool["name"] for tool in body.get("tools", ())] == ["clock", "lookup"]:
        body["tools"][0]["description"] = "First."


def reject_threads(path, body):
    return create_error(400, "thread: Extra inputs are not permitted") if "thread" in body else None


@pytest.mark.parametrize(
    ("intercept", "rule"),
    [(normalize_unicode, "B14"), (ignore_call_ids, "B21"), (compare_tool_order, "B23"), (reject_threads, "T2")],
)
def test_upstream_with_one_changed_rule_differs_on_exactly_that_rule(gateway, intercept, rule):
    gateway.intercept = intercept
    results, is_complete = compare(gateway)
    assert is_complete
    assert get_rules(results, "different") == {rule}


def test_difference_is_printed_with_both_answers(gateway):
    gateway.intercept = compare_tool_order
    result = run_conformance(f"{gateway.url}/v1/", "--rule", "b23")
    assert result.exit_code == 1
    pytest.LineMatcher(result.stdout.splitlines()).fnmatch_lines(
        ["different  B23  reorder the tools", "  upstream  prefix mismatch", "*different conversation*"]
    )
    assert "  mock      accepted\n" in result.stdout


@pytest.mark.parametrize("response", [(200, {}, b'{"input_tokens": 9}'), create_error(404), create_error(501)])
def test_probes_use_messages_if_token_counting_runs_no_check(gateway, response):
    def intercept(path, body):
        return response if "count_tokens" in path else compare_tool_order(path, body)

    gateway.intercept, probes = intercept, select_probes("B11", "B23", "B72")
    results, is_complete = compare(gateway, probes)
    assert is_complete
    assert {result.rule for result in results if result.status != "same"} == {"B81", "B23"}
    assert compute_budget(probes).billable_count < gateway.billable_count <= compute_budget(probes).max_billable_count


def test_outage_of_token_counting_does_not_cause_billable_probes(gateway):
    gateway.intercept = lambda path, body: create_error(503) if "count_tokens" in path else None
    results, is_complete = compare(gateway)
    assert (get_rules(results, "different"), is_complete, gateway.billable_count) == (set(), False, 3)


def test_upstream_without_a_prefix_check_stops_after_the_controls(gateway):
    def drop_blocks(path, body):
        body["thinking"]["block_binding"]["prefix_mismatch_behavior"] = "drop_block"

    gateway.intercept = drop_blocks
    results, is_complete = compare(gateway)
    assert (get_rules(results, "different"), is_complete, gateway.billable_count) == ({"B81", "B4"}, False, 5)


def test_reply_without_thinking_is_requested_again_at_a_higher_effort(gateway):
    gateway.mock.script({"content": [TEXT]})
    results, is_complete = compare(gateway, select_probes("B42"))
    assert is_complete
    assert {result.status for result in results} == {"same"}
    assert [json.loads(body)["output_config"]["effort"] for _, _, body, _ in gateway.exchanges[:2]] == ["high", "max"]


def test_probes_give_the_same_answers_for_replies_of_any_shape(gateway):
    call, redacted = {"type": "tool_use", "name": "lookup"}, {"type": "redacted_thinking"}
    shapes = [[THINKING, TEXT, redacted, call, call], [THINKING, THINKING, call], [TEXT, THINKING, TEXT]]
    gateway.mock.script([{"content": content} for content in shapes * 5])
    results, is_complete = compare(gateway)
    assert is_complete
    assert get_rules(results, "different") | get_rules(results, "failed") == set()


def test_rate_limited_request_is_retried(gateway):
    responses = [create_error(429, **{"retry-after": "0"})] * 2
    gateway.intercept = lambda path, body: responses.pop() if responses else None
    results, is_complete = compare(gateway, select_probes("B23"))
    assert is_complete
    assert {result.status for result in results} == {"same"}


def test_outage_stops_the_comparison_and_is_no_difference(gateway):
    gateway.intercept = lambda path, body: create_error(500) if len(gateway.exchanges) >= 8 else None
    result = run_conformance(gateway.url)
    assert (result.exit_code, len(gateway.exchanges)) == (3, 11)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (create_error(401, f"invalid key {KEY}\x1b[2J"), "status 401 invalid key"),
        (create_error(400, "Your credit balance is too low"), "credit balance"),
        ((307, {"location": "/elsewhere"}, b""), "status 307"),
        ((200, {}, b"<html>"), "neither a message nor a token count"),
    ],
)
def test_failed_first_request_is_inconclusive(gateway, response, expected):
    gateway.intercept = lambda path, body: response
    result = run_conformance(gateway.url)
    assert (result.exit_code, len(gateway.exchanges)) == (3, 1)
    assert expected in result.stdout
    assert KEY not in result.stdout
    assert "\x1b" not in result.stdout


def test_spending_limit_during_a_run_is_no_difference(gateway):
    error = create_error(400, "You have reached your specified API usage limits.")
    gateway.intercept = lambda path, body: error if gateway.billable_count >= 4 and "count" not in path else None
    results, _ = compare(gateway)
    assert get_rules(results, "failed")
    assert get_rules(results, "different") == set()


def test_cache_entries_of_an_earlier_run_cause_no_difference(gateway):
    for _ in range(2):
        assert {result.status for result in compare(gateway, select_probes("C11", "C14", "C19"))[0]} == {"same"}


def test_closed_port_is_inconclusive():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        result = run_conformance(f"http://127.0.0.1:{reserved.getsockname()[1]}")
    assert result.exit_code == 3
    assert "Connection refused" in result.stdout


def test_dry_run_needs_no_key_and_sends_nothing(gateway):
    result = run_conformance(gateway.url, "--dry-run", ANTHROPIC_API_KEY="", ANTHROPIC_AUTH_TOKEN="")
    assert (result.exit_code, gateway.exchanges) == (0, [])
    assert all(probe.description in result.stdout for probe in PROBES)


@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        (["--rule", "B999"], {}, "no probe tests 'B999'"),
        (["--model", "claude-opus-5"], {}, "no prefix check"),
        (["--cassette", __file__], {}, "already exists"),
        ([], {"ANTHROPIC_API_KEY": "", "ANTHROPIC_AUTH_TOKEN": ""}, "Set ANTHROPIC_API_KEY"),
        ([], {"ANTHROPIC_API_KEY": f"{KEY}\nmore"}, "not printable ASCII"),
    ],
)
def test_bad_input_sends_nothing(gateway, arguments, variables, expected):
    result = run_conformance(gateway.url, *arguments, **variables)
    assert (result.exit_code, gateway.exchanges) == (2, [])
    assert expected in result.stderr
    assert KEY not in result.stderr


def test_base_url_in_the_environment_is_not_a_default_upstream(gateway):
    result = run_thinkcheck("conformance", env=os.environ | {"ANTHROPIC_BASE_URL": gateway.url})
    assert (result.returncode, gateway.exchanges) == (2, [])
