"""`check_lifecycle`: the defects that it finds, the agents that it passes, and how it calls their functions."""

import asyncio
import http.client
import json
import sqlite3
import threading
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from datetime import date
from urllib.parse import urlsplit

import pytest
from hypothesis import Phase, settings

from support.client import assistant_message, text_block, user_message, without_thinking
from support.faulty import sessions
from support.faulty.sessions import AsyncSession, Session, get_lifecycle_options
from thinkcheck.strategies import (
    ActionStep,
    CheckFailed,
    Inconclusive,
    InterruptStep,
    Lifecycle,
    PromptStep,
    check_lifecycle,
)
from thinkcheck.strategies.conversation import build_headers
from thinkcheck.strategies.generators.scenarios import SLOW_CONDITIONS, select_conditions

GENERATED_ONLY = settings(phases=[Phase.generate, Phase.shrink])
EXPLICIT_ONLY = settings(phases=[Phase.explicit])
CONDITIONS = [scenario.name for scenario in select_conditions(None, ())]
TOOL_PROMPT = PromptStep(rounds=1)


def run_check(session_class, *steps, **options):
    """Check `session_class` with all its actions and interrupts, and only on `steps` if there are any."""
    case = Lifecycle(steps) if steps else None
    options = get_lifecycle_options(session_class) | {"without": CONDITIONS} | options
    return check_lifecycle(session_class, **options, case=case, seed=0)


def catch_failure(*arguments, **options):
    with pytest.raises(CheckFailed) as raised:
        run_check(*arguments, **options)
    return raised.value


@pytest.mark.parametrize(
    ("session_class", "interrupt", "cause", "step_names"),
    [
        (sessions.RemovesCancelledCalls, "cancel_tools", "block-dropped", ["cancel_tools"]),
        (sessions.SteersInMemory, "steer", "tool-result-rewritten", ["steer", "resume"]),
        (sessions.SavesUnsignedThinking, "stop", "signature-missing", ["stop"]),
        (sessions.AsyncSavesUnsignedThinking, "stop", "signature-missing", ["stop"]),
    ],
)
def test_check_lifecycle_detects_and_shrinks_defect(session_class, interrupt, cause, step_names):
    failure = catch_failure(session_class, interrupts={interrupt: getattr(session_class, interrupt)})
    assert failure.findings[0].cause == cause
    assert [getattr(step, "name", "prompt") for step in failure.case.steps] == ["prompt", *step_names, "prompt"]
    namespace = {}
    exec(failure.regression_test, namespace)
    with pytest.raises(CheckFailed, match=cause):
        namespace["test_regression"]()
    correct_class = AsyncSession if issubclass(session_class, AsyncSession) else Session
    assert run_check(correct_class, *failure.case.steps, interrupts={interrupt: getattr(correct_class, interrupt)})


def test_generated_example_is_shrunk_to_four_steps():
    failure = catch_failure(sessions.AsyncSteersInMemory, interrupts={"steer": Session.steer}, settings=GENERATED_ONLY)
    assert failure.case.steps == (TOOL_PROMPT, InterruptStep("steer"), ActionStep("resume"), PromptStep())


def test_reminder_for_one_turn_after_action_is_detected():
    class RemindsOnce(Session):
        has_reminder = False

        def build_request(self):
            reminders, self.has_reminder = [user_message("Plan mode is on.")] * self.has_reminder, False
            return super().build_request() | {"messages": self.messages + reminders}

    actions = {"plan": lambda session: setattr(session, "has_reminder", True)}
    failure = catch_failure(RemindsOnce, actions=actions, interrupts={}, settings=EXPLICIT_ONLY)
    assert failure.findings[0].cause == "reminder-removed"


def test_regression_test_copies_local_agent_class():
    system = "Plan first."

    class Base(Session):
        def build_request(self):
            return super().build_request() | {"system": json.dumps(self.mode)}

    class LocalSession(Base):
        mode = None

        def switch_mode(self):
            super().cancel_tools()
            self.mode = system

    steps = [PromptStep(), ActionStep("switch"), PromptStep()]
    failure = catch_failure(LocalSession, *steps, actions={"switch": LocalSession.switch_mode})
    namespace = {}
    exec(failure.regression_test, namespace)
    with pytest.raises(CheckFailed, match="system-changed"):
        namespace["test_regression"]()


def test_stop_after_last_event_reaches_tool_execution():
    failure = catch_failure(sessions.RemovesCancelledCalls, interrupts={"stop": Session.stop}, actions={})
    assert "`is_error: true`" in failure.findings[0].fix


class RawSession(Session):
    """Polls for a Stop at every line, keeps nothing of a stopped reply, and disconnects at `message_stop`."""

    def send(self, text):
        self.start_turn(text)
        with closing(http.client.HTTPConnection(urlsplit(self.url).netloc)) as connection:
            body = json.dumps(self.build_request() | {"stream": True, "tools": []})
            connection.request("POST", "/v1/messages", body, build_headers([]))
            content = []
            self.response = connection.getresponse()
            for line in self.response:
                event = json.loads(line[5:]) if line.startswith(b"data:") else {"type": None}
                if self.is_stopped:
                    return
                if event["type"] == "content_block_start":
                    content.append(event["content_block"])
                for key in event.get("delta", {}).keys() & {"text", "thinking", "signature"}:
                    content[-1][key] += event["delta"][key]
                if event["type"] == "message_stop":
                    self.append_message(assistant_message(content))
                    return


class ClosesBufferedResponse(RawSession):
    """Its Stop closes the response, which blocks until the read in the other thread returns."""

    def stop(self):
        super().stop()
        self.response.close()


class NonStreamingSession(Session):
    def send(self, text):
        self.start_turn(text)
        while True:
            reply = self.client.messages.create(**self.build_request())
            if self.is_stopped or not self.handle_reply(reply):
                return


class ClosesStream(Session):
    """Its Stop closes the response from the other thread."""

    stream = None

    def stop(self):
        super().stop()
        if self.stream:
            self.stream.close()

    def send(self, text):
        self.start_turn(text)
        with self.client.messages.stream(**self.build_request() | {"tools": []}) as self.stream:
            self.handle_reply(self.stream.get_final_message())


@pytest.mark.parametrize("session_class", [Session, AsyncSession, NonStreamingSession])
def test_check_lifecycle_passes_correct_agent(session_class):
    passed = run_check(session_class, settings=GENERATED_ONLY, max_examples=10, without=["disconnect"])
    assert passed.examples > 10
    assert passed.blocks_checked > 10


@pytest.mark.parametrize("session_class", [Session, AsyncSession, RawSession, ClosesStream])
def test_correct_stop_passes_at_every_position(session_class):
    passed = run_check(session_class, interrupts={"stop": session_class.stop}, actions={}, settings=EXPLICIT_ONLY)
    assert passed.examples > 10


@pytest.mark.parametrize("position", [1, 5])
def test_stop_may_wait_for_current_read(position):
    steps = [PromptStep(), PromptStep(), InterruptStep("stop", 0, position), PromptStep()]
    assert run_check(ClosesBufferedResponse, *steps, interrupts={"stop": ClosesBufferedResponse.stop}).blocks_checked


@pytest.mark.parametrize("position", [0, 1, 5])
def test_interrupt_runs_after_slow_client_has_processed_exactly_its_events(position):
    event_types, observed = [], []

    def send_prompt(session, text):
        session.start_turn(text)
        with session.client.messages.with_streaming_response.create(**session.build_request(), stream=True) as response:
            for line in response.iter_lines():
                threading.Event().wait(0.002)  # A client that is slower than the mock.
                event_types.extend([line] if line.startswith("event:") and line != "event: ping" else [])

    interrupts = {"observe": lambda session: observed.append(len(event_types))}
    run_check(
        Session, PromptStep(), InterruptStep("observe", 0, position), send_prompt=send_prompt, interrupts=interrupts
    )
    # The third event of a stream is a ping.
    assert observed == [position - (position >= 3)]


@pytest.mark.parametrize("session_class", [Session, AsyncSession])
def test_seed_determines_every_request(session_class):
    def record_requests():
        requests = []

        class RecordingSession(session_class):
            def build_request(self):
                requests.append(json.dumps(self.messages))
                return super().build_request()

        run_check(RecordingSession, settings=GENERATED_ONLY, without=SLOW_CONDITIONS, max_examples=6)
        return requests

    assert record_requests() == record_requests()


class SwitchesMode(Session):
    """Applies the documented remedy for an edit: it removes the thinking that is bound to the previous prompt."""

    mode_count = 0

    def switch_mode(self):
        self.mode_count += 1
        self.messages = list(map(without_thinking, self.messages))

    def build_request(self):
        return super().build_request() | {"system": f"Mode {self.mode_count}"}


def test_valid_edit_passes_when_check_repeats_it_at_consecutive_prompts():
    steps = [PromptStep(), *[ActionStep("switch"), PromptStep()] * 3]
    assert run_check(SwitchesMode, *steps, actions={"switch": SwitchesMode.switch_mode}).blocks_checked


def test_discarded_replies_pass_when_check_stops_consecutive_prompts():
    assert run_check(NonStreamingSession, *[PromptStep(), InterruptStep("stop")] * 3, PromptStep()).blocks_checked


def test_valid_edit_passes_when_action_then_clears_history():
    actions = {"switch": SwitchesMode.switch_mode, "clear": lambda session: session.messages.clear()}
    steps = [PromptStep(), ActionStep("switch"), PromptStep(), ActionStep("clear"), PromptStep(), PromptStep()]
    assert run_check(SwitchesMode, *steps, actions=actions).blocks_checked


def test_stop_that_takes_effect_in_later_reply_passes():
    class StopsInText(Session):
        def send(self, text):
            self.start_turn(text)
            while True:
                with self.client.messages.stream(**self.build_request()) as stream:
                    if any(self.is_stopped for _ in stream.text_stream):
                        thinking = stream.current_message_snapshot.content[0].to_dict()
                        self.append_message(assistant_message([thinking, text_block("[Stopped]")]))
                        return
                    reply = stream.get_final_message()
                is_stopped, self.is_stopped = self.is_stopped, False
                if not self.handle_reply(reply):
                    return
                self.is_stopped = is_stopped

    assert run_check(StopsInText, TOOL_PROMPT, InterruptStep("stop"), PromptStep()).blocks_checked == 2


def test_edit_fails_if_agent_repeats_it_after_one_action():
    class KeepsSwitching(SwitchesMode):
        def start_turn(self, text):
            if self.mode_count:
                self.switch_mode()
            super().start_turn(text)

    steps = [PromptStep(), ActionStep("switch"), PromptStep()]
    failure = catch_failure(KeepsSwitching, *steps, actions={"switch": SwitchesMode.switch_mode})
    assert [finding.cause for finding in failure.findings] == ["repeated-edit"]


def test_async_agent_runs_in_one_thread_and_is_closed_inside_async_test():
    open_sessions = []

    @asynccontextmanager
    async def open_session(url):
        async with AsyncSession(url) as session:
            with closing(sqlite3.connect(":memory:")) as session.database:
                open_sessions.append(session)
                yield session
                open_sessions.remove(session)

    def query_database(session):
        session.database.execute("select 1")

    async def send_prompt(session, text):
        query_database(session)
        await session.send(text)

    async def check_in_loop():
        return await check_lifecycle(
            open_session,
            lambda session, text: send_prompt(session, text),
            actions={"query": query_database},
            interrupts={"query": query_database},
            tools=["lookup"],
            case=Lifecycle((PromptStep(), InterruptStep("query"), ActionStep("query"), PromptStep())),
        )

    assert asyncio.run(check_in_loop()).blocks_checked == 1
    assert open_sessions == []


@dataclass
class Checkpoint:
    messages: list


@pytest.mark.parametrize("value", [3, date(2026, 1, 1), Future(), Checkpoint([])])
def test_action_result_that_is_no_agent_does_not_replace_agent(value):
    steps = [PromptStep(), ActionStep("save"), PromptStep()]
    assert run_check(Session, *steps, actions={"save": lambda session: value}).blocks_checked == 1


def test_action_may_return_agent_of_unrelated_class():
    prompts = []

    class Wrapper:
        def __init__(self, session):
            self.session = session

        def send(self, text):
            prompts.append(text)
            self.session.send(text)

    steps = [PromptStep(), ActionStep("wrap"), PromptStep()]
    run_check(Session, *steps, actions={"wrap": Wrapper}, send_prompt=lambda agent, text: agent.send(text))
    assert prompts == ["Question 2"]


@pytest.mark.parametrize(("option", "step_type"), [("actions", ActionStep), ("interrupts", InterruptStep)])
def test_exception_in_action_or_interrupt_fails(option, step_type):
    failure = catch_failure(Session, **{"actions": {}, "interrupts": {}, option: {"divide": lambda session: 1 / 0}})
    assert type(failure.error) is ZeroDivisionError
    assert [type(step) for step in failure.case.steps if not isinstance(step, PromptStep)] == [step_type]


def test_blocking_interrupt_is_inconclusive():
    release = threading.Event()
    with pytest.raises(Inconclusive, match=r"'wait' did not return within interrupt_timeout=0\.05"):
        run_check(Session, interrupts={"wait": lambda session: release.wait()}, interrupt_timeout=0.05)
    release.set()


@pytest.mark.parametrize(
    ("steps", "options", "reason"),
    [
        ((), {"send_prompt": lambda session, text: None}, "saw no request"),
        ((), {"tools": None, "max_examples": 1, "settings": GENERATED_ONLY}, "--tool lookup"),
        ((PromptStep(), InterruptStep("stop", reply=3)), {}, "'stop' never ran"),
    ],
)
def test_check_lifecycle_is_inconclusive_without_coverage(steps, options, reason):
    with pytest.raises(Inconclusive, match=reason):
        run_check(Session, *steps, **options)


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        ((), {"actions": [Session.resume]}, "`actions` must be a dict"),
        ((), {"interrupts": {"stop": None}}, "`interrupts` must map names to functions; got 'stop'"),
        ((), {"send_prompt": ...}, "`send_prompt` must be callable; got ellipsis"),
        ((), {"interrupt_timeout": 0}, "`interrupt_timeout` must be a positive"),
        ((ActionStep("resum"),), {}, "no action 'resum'.*resume"),
        ((InterruptStep("stop"),), {}, "must follow a PromptStep"),
    ],
)
def test_check_lifecycle_rejects_invalid_arguments(steps, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_check(Session, *steps, **options)
