"""The conditions and faults that `check_agent`, `check_lifecycle` and `fuzz` run by default."""

import json
import os
from datetime import date
from pathlib import Path

import pytest
from hypothesis import Phase, settings

from support.cli import AGENT, run_thinkcheck
from support.faulty import agents
from support.faulty.sessions import Session
from thinkcheck.strategies import ActionStep, CheckFailed, ConditionStep, PromptStep, check_agent, check_lifecycle
from thinkcheck.strategies.generators.scenarios import select_conditions

EXPLICIT_ONLY = settings(phases=[Phase.explicit, Phase.shrink])
CONDITIONS = [scenario.name for scenario in select_conditions(None, ())]


def select_only(*names):
    return {"without": set(CONDITIONS) - set(names), "tools": ["lookup"], "settings": EXPLICIT_ONLY}


def run_prompts(session):
    for number in range(int(os.environ["THINKCHECK_PROMPT_COUNT"])):
        session.send(f"Question {number}")


class RendersDate(Session):
    def build_request(self):
        return super().build_request() | {"system": f"Today is {date.today()}."}


class RendersDateOnResume(Session):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.system = f"Today is {date.today()}."

    def build_request(self):
        return super().build_request() | {"system": self.system}


class CutsUnderPressure(Session):
    is_full = False

    def handle_reply(self, reply):
        self.is_full = reply.usage.input_tokens > 150_000
        return super().handle_reply(reply)

    def start_turn(self, text):
        if self.is_full:
            prompt_indexes = [index for index, item in enumerate(self.messages) if isinstance(item["content"], str)]
            del self.messages[: prompt_indexes[-1]]
        super().start_turn(text)


class RemovesToolsAtStepLimit(Session):
    def start_turn(self, text):
        self.step_count = 0
        super().start_turn(text)

    def build_request(self):
        self.step_count += 1
        return super().build_request() | ({"tools": []} if self.step_count > 8 else {})


class SlidesWindow(Session):
    def start_turn(self, text):
        prompt_indexes = [index for index, item in enumerate(self.messages) if isinstance(item["content"], str)]
        del self.messages[: min((index for index in prompt_indexes if len(self.messages) - index <= 30), default=0)]
        super().start_turn(text)


DEFECTS = [
    (RendersDate, "clock", "system-changed"),
    (CutsUnderPressure, "context-pressure", "history-truncated"),
    (RemovesToolsAtStepLimit, "long-tool-loop", "tools-changed"),
    (SlidesWindow, "long-conversation", "history-truncated"),
]


@pytest.mark.parametrize(("session_class", "condition", "cause"), DEFECTS)
def test_check_agent_detects_defect_that_needs_condition(session_class, condition, cause):
    with pytest.raises(CheckFailed) as raised:
        check_agent(lambda url: run_prompts(session_class(url)), **select_only(condition))
    assert (raised.value.case.condition, raised.value.findings[0].cause) == (condition, cause)


@pytest.mark.parametrize(("session_class", "condition", "cause"), DEFECTS)
def test_check_lifecycle_detects_defect_that_needs_condition(session_class, condition, cause):
    with pytest.raises(CheckFailed) as raised:
        check_lifecycle(session_class, Session.send, **select_only(condition))
    assert ConditionStep(condition) in raised.value.case.steps
    assert len(raised.value.case.steps) <= 4
    assert raised.value.findings[0].cause == cause


class SavesFailedReply(Session):
    """Stores a reply whose stream failed once it has a call, which then has no result, and raises the error."""

    def send(self, text):
        self.start_turn(text)
        while True:
            with self.client.messages.stream(**self.build_request()) as stream:
                content = []
                try:
                    for _ in stream:
                        content = [block.to_dict() for block in stream.current_message_snapshot.content]
                except Exception:
                    if any(block["type"] == "tool_use" for block in content):
                        self.append_message({"role": "assistant", "content": content})
                    raise
                if not self.handle_reply(stream.get_final_message()):
                    return


@pytest.mark.parametrize("fault", ["disconnect", "stream-error"])
def test_check_lifecycle_continues_after_stream_fault_at_every_position(fault):
    with pytest.raises(CheckFailed) as raised:
        check_lifecycle(SavesFailedReply, SavesFailedReply.send, **select_only(fault))
    assert raised.value.findings[0].kind == "rejected"
    assert len(raised.value.case.steps) <= 4
    passed = check_lifecycle(Session, Session.send, **select_only(fault))
    assert fault not in {gap.name for gap in passed.not_exercised}


def test_check_lifecycle_combines_condition_with_action():
    with pytest.raises(CheckFailed, match="system-changed") as raised:
        check_lifecycle(RendersDateOnResume, Session.send, actions={"resume": Session.resume}, **select_only("clock"))
    assert raised.value.case.steps == (ConditionStep("clock"), PromptStep(), ActionStep("resume"), PromptStep())
    namespace = {}
    exec(raised.value.regression_test, namespace)
    with pytest.raises(CheckFailed, match="system-changed"):
        namespace["test_regression"]()


def test_check_agent_moves_clock_by_default_and_restores_it():
    today = date.today()
    with pytest.raises(CheckFailed, match="system-changed"):
        check_agent(lambda url: run_prompts(RendersDate(url)), tools=["lookup"], max_examples=1)
    assert (date.today() - today).days in (0, 1)


def test_agent_that_raises_injected_errors_passes_with_gaps():
    passed = check_agent(agents.correct, tools=["lookup"], seed=0, max_examples=10)
    names = {gap.name for gap in passed.not_exercised}
    assert names >= {"streaming", "context-overflow", "model-outage", "rate-limit", "disconnect"}
    assert names.isdisjoint({"clock", "long-tool-loop", "long-conversation", "tool-error", "lookup", "fuzz"})
    assert str(passed).split("\n\n")[-1].startswith("Not exercised\n")


def test_check_lifecycle_lists_only_conditions_after_which_agent_gave_up():
    passed = check_lifecycle(Session, Session.send, **select_only("context-overflow", "overloaded"))
    assert [gap.name for gap in passed.not_exercised] == ["display", "context-overflow"]


def test_faults_false_omits_every_fault():
    passed = check_agent(agents.correct, faults=False, **select_only("overloaded", "model-outage"))
    assert [gap.name for gap in passed.not_exercised if gap.kind == "scenario"] == ["model-outage"]


def test_fuzz_lists_conditions_that_max_time_prevented(tmp_path):
    arguments = ["--max-time", 0.001, "--no-tools", "--no-faults", "--without", "clock", "--json", "r.json"]
    result = run_thinkcheck("fuzz", *arguments, "--", *AGENT, cwd=tmp_path)
    gaps = {gap["name"]: gap["hint"] for gap in json.loads((tmp_path / "r.json").read_text())["not_exercised"]}
    assert "--max-time" in gaps["control-characters"]
    assert gaps.keys().isdisjoint({"clock", "overloaded"})
    assert "Not exercised" in result.stdout


def test_fuzz_rejects_unknown_condition(tmp_path):
    result = run_thinkcheck("fuzz", "--without", "clok", "--", *AGENT, cwd=tmp_path)
    assert (result.returncode, "Did you mean `clock`" in result.stderr) == (2, True)


def test_pytest_summary_ends_with_gaps_of_check(pytester):
    pytester.makepyfile("""
        from support.faulty import agents
        from thinkcheck.strategies import Scenario, Shape, Step, check_agent

        def test_agent():
            case = Scenario(name="overloaded", shapes=(Shape((Step("think"),)),), fault="overloaded")
            check_agent(agents.correct, tools=["lookup"], case=case)
    """)
    result = pytester.runpytest_subprocess("-p", "no:asyncio", "-o", f"pythonpath={Path(__file__).parents[1]}")
    result.stdout.fnmatch_lines(
        ["*= thinkcheck =*", "1 intact;*", "Not exercised", "  overloaded: If your application*"]
    )
