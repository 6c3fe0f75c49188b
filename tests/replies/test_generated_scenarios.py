"""Generated scenarios with the request's features, and with faults."""

import http.client
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.api import WEB_SEARCH
from support.cli import run_thinkcheck
from support.client import BINDING_BETA, LOOKUP, assistant_message, build_tool_results, post_messages, user_message
from support.features import CODE, COMPACT, FALLBACK, THRESHOLD, TOOL_SEARCH, build_context_edits
from thinkcheck.strategies import CheckFailed, check_agent
from thinkcheck.strategies.generators.scenarios import SLOW_CONDITIONS
from thinkcheck.wire.sse import accumulate_events, is_complete

AGENT_COMMAND = [sys.executable, Path(__file__).parents[1] / "support" / "recovering_agent.py"]
MAX_EXAMPLES = 25
PROGRAMMATIC_TOOL = LOOKUP | {"allowed_callers": ["direct", "code_execution_20260120"]}
DEFERRED_TOOL = LOOKUP | {"name": "hidden", "defer_loading": True}
# The fields of a request, and a block type or stop reason that only its feature produces.
FEATURES = {
    "search": ({"tools": [LOOKUP, DEFERRED_TOOL, TOOL_SEARCH]}, "tool_search_tool_result"),
    "pause": ({"tools": [LOOKUP, WEB_SEARCH]}, "pause_turn"),
    "program": ({"tools": [PROGRAMMATIC_TOOL, CODE]}, "code_execution_tool_result"),
    "compact": ({"tools": [LOOKUP], "betas": [THRESHOLD], **build_context_edits(COMPACT)}, "compaction"),
    "fallback": ({"tools": [LOOKUP], "betas": [FALLBACK, BINDING_BETA], "fallbacks": "default"}, "fallback"),
    "all": (
        {
            "tools": [PROGRAMMATIC_TOOL, DEFERRED_TOOL, TOOL_SEARCH, CODE, WEB_SEARCH],
            "betas": [THRESHOLD, FALLBACK, BINDING_BETA],
            "fallbacks": "default",
            **build_context_edits(COMPACT),
        },
        "server_tool_use",
    ),
}


def request_reply(url, messages, fields):
    """Return the response message, or None if the request should be retried."""
    try:
        reply = post_messages(SimpleNamespace(url=url), messages, **fields)
    except ConnectionError, http.client.IncompleteRead:
        return None
    if reply.status in (429, 500, 529) or (reply.status == 200 and fields["stream"] and not is_complete(reply.events)):
        return None
    assert reply.status == 200, reply.error
    message = accumulate_events(reply.events) if fields["stream"] else reply.json
    return None if message["stop_reason"] == "max_tokens" else message


def create_agent(fields, observed, should_keep=lambda block: True):
    """Return an agent that adds each block type and stop reason to `observed`, and "fault" for each retry."""

    def run_agent(url):
        messages, container = [], {}
        for prompt in ("go", "again", "and again"):
            messages.append(user_message(prompt))
            for _ in range(12):
                if (reply := request_reply(url, messages, fields | container)) is None:
                    observed.add("fault")
                    continue
                content = reply["content"]
                observed.update([reply["stop_reason"], *(block["type"] for block in content)])
                container = {"container": reply["container"]["id"]} if reply["container"] else container
                messages.append(assistant_message(list(filter(should_keep, content))))
                if reply["stop_reason"] == "tool_use":
                    messages.append(build_tool_results(content))
                if reply["stop_reason"] == "end_turn":
                    break
            else:
                raise RuntimeError("The mock did not end the turn.")

    return run_agent


@pytest.mark.parametrize(
    ("feature", "stream", "faults"),
    [*((feature, feature == "fallback", False) for feature in FEATURES), ("all", True, True), ("all", False, True)],
)
def test_check_agent_exercises_the_features_of_a_correct_agent(feature, stream, faults):
    (fields, expected_marker), observed = FEATURES[feature], set()
    run_agent = create_agent(fields | {"stream": stream}, observed)
    check_agent(run_agent, tools="*", faults=faults, without=SLOW_CONDITIONS, seed=1, max_examples=MAX_EXAMPLES)
    assert expected_marker in observed
    assert ("fault" in observed) == faults


def test_dropped_compaction_is_detected_and_shrunk():
    run_agent = create_agent(
        FEATURES["compact"][0] | {"stream": False}, set(), lambda block: block["type"] != "compaction"
    )
    with pytest.raises(CheckFailed) as exc_info:
        check_agent(run_agent, tools="*", seed=1, max_examples=MAX_EXAMPLES)
    assert exc_info.value.findings[0].cause == "compaction-dropped"
    assert [len(shape.steps) for shape in exc_info.value.case.shapes] == [2]


def test_fuzz_with_faults_saves_a_scenario_that_reproduces_a_broken_recovery(tmp_path):
    def run_fuzz(*arguments):
        arguments = [*(f"--without={name}" for name in SLOW_CONDITIONS), *arguments]
        return run_thinkcheck("fuzz", "--seed", 1, "--max-examples", 10, "--jobs", 2, *arguments, cwd=tmp_path)

    assert run_fuzz("--no-faults", "--", *AGENT_COMMAND, "--keep-partial").returncode == 0
    assert "with a valid history" in (result := run_fuzz("--faults", "--", *AGENT_COMMAND)).stdout
    assert result.returncode == 0
    assert run_fuzz("--faults", "--", *AGENT_COMMAND, "--keep-partial").returncode == 1
    scenario_path = min((tmp_path / "thinkcheck-failures").iterdir())
    assert json.loads(scenario_path.read_text())["scenario"]["fault"] in ("disconnect", "stream-error")
    assert run_thinkcheck("run", "--scenario", scenario_path, "--", *AGENT_COMMAND, "--keep-partial").returncode == 1
    assert run_thinkcheck("run", "--scenario", scenario_path, "--", *AGENT_COMMAND).returncode == 0
