"""The default scenarios of `thinkcheck_scenario` find defects of application state, and fail no correct test."""

import pytest

TEST_SOURCE = """
import pytest
from support import stateful_agent

@pytest.mark.thinkcheck(tools=["lookup"])
def test_agent(messages_api, thinkcheck_scenario):
    stateful_agent.{agent}(messages_api.url).run_prompts({prompt_count})
"""


@pytest.mark.parametrize(
    ("agent", "prompt_count", "expected_failures"),
    [
        ("RaisingStepLimit", "3", []),
        ("DateInSystem", "3", ["clock"]),
        ("WindowAndStepLimit", "messages_api.prompt_count", ["context-pressure", "long-conversation"]),
    ],
)
def test_only_the_scenarios_with_a_finding_fail(pytester, agent, prompt_count, expected_failures):
    pytester.makepyfile(TEST_SOURCE.format(agent=agent, prompt_count=prompt_count))
    result = pytester.runpytest_inprocess("-p", "no:asyncio", "-rfEs")
    failures = [
        line.partition("[")[2].partition("]")[0] for line in result.outlines if line.startswith(("FAILED", "ERROR"))
    ]
    assert failures == expected_failures
    result.stdout.fnmatch_lines(
        ["Not exercised", "*tool delete*", "*long-tool-loop*"] if not failures else ["Not exercised"]
    )
    result.stdout.fnmatch_lines(["SKIPPED*did not continue after the mock answered 429. The test raised ApiError."])
