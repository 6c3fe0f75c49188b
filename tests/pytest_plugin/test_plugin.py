"""The plugin, tried on small projects."""

import subprocess
import sys

import pytest

from support.upstream import KEY, Upstream
from thinkcheck.mockserver import DEFAULT_SCENARIOS


def test_findings_fail_the_test_itself_and_reach_the_summary(run):
    result = run("""
        def test_bad(messages_api):
            lose_thinking(messages_api)

        def test_good(messages_api):
            Chat(messages_api).add_turns(2)
    """)
    result.assert_outcomes(passed=1, failed=1, errors=0)
    result.stdout.fnmatch_lines(
        [
            "lost  thinking-dropped  in request 2",
            "*= thinkcheck =*",
            "1 broken, 1 intact; thinking blocks checked: 1",
            "lost  thinking-dropped  in *::test_bad",
        ]
    )


def test_a_test_that_raises_gets_the_finding_beside_its_exception(run):
    result = run("""
        def test_it(messages_api):
            Chat(messages_api).add_turns(1).add_turn(system="New")
    """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E*AssertionError*", "E*rejected  system-changed*"])


def test_a_finding_made_in_another_fixtures_teardown_is_not_lost(run):
    result = run("""
        @pytest.fixture
        def agent(messages_api):
            yield
            lose_thinking(messages_api)

        def test_it(agent, messages_api):
            Chat(messages_api, system="Main").add_turns(2)
    """)
    result.assert_outcomes(passed=1, errors=1)


def test_a_scenario_test_runs_once_per_scenario_and_skips_what_cannot_apply(run):
    source = """
        @pytest.mark.thinkcheck(tools=["lookup"])
        def test_it(messages_api, thinkcheck_scenario):
            Chat(messages_api, tools=[LOOKUP]).add_turns(3)
            messages_api.assert_intact()
    """
    result = run(source, "-v", "-p", "no:asyncio")
    outcomes = result.parseoutcomes()
    assert outcomes["passed"] + outcomes["skipped"] == len(DEFAULT_SCENARIOS)
    # It declares a tool of its own, and no server tool.
    result.stdout.fnmatch_lines_random(["*[[]interleaved] PASSED*", "*[[]server-tool] SKIPPED*"])


def test_inconclusive_fails_only_with_a_scenario_or_on_request(run):
    result = run("""
        def test_plain(messages_api):
            post_messages(messages_api, [user_message("Hi")])

        def test_asserted(messages_api):
            post_messages(messages_api, [user_message("Hi")])
            messages_api.assert_intact()

        @pytest.mark.thinkcheck(scenario="plain")
        def test_scenario(messages_api, thinkcheck_scenario):
            post_messages(messages_api, [user_message("Hi")])
    """)
    result.assert_outcomes(passed=1, failed=2)


def test_scenarios_can_be_chosen(run):
    source = """
        def test_option(messages_api, thinkcheck_scenario):
            assert thinkcheck_scenario == "adjacent-thinking"
            Chat(messages_api).add_turns(2)

        @pytest.mark.parametrize("thinkcheck_scenario", ["long-conversation"])
        def test_parametrized(messages_api, thinkcheck_scenario):
            Chat(messages_api).add_turns(22)
            assert messages_api.report().scenario == "long-conversation"
    """
    run(source, "-p", "no:asyncio", "--thinkcheck-scenario", "adjacent-thinking").assert_outcomes(passed=2)
    assert run(source, "-p", "no:asyncio", "--thinkcheck-scenario", "nope").ret == pytest.ExitCode.USAGE_ERROR


def test_markers_combine_and_a_bad_one_is_explained(run):
    result = run("""
        pytestmark = pytest.mark.thinkcheck(allow=["lost"], account="drop")

        @pytest.mark.thinkcheck(account="allow")
        def test_combined(messages_api):
            assert messages_api.account == "allow"
            lose_thinking(messages_api)

        @pytest.mark.thinkcheck(tool=["lookup"])
        def test_typo(messages_api):
            pass
    """)
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["Bad thinkcheck options:*`tool`. Did you mean `tools`?"])


def test_the_environment_points_at_the_mock_only_during_the_test(run, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "mine")
    result = run("""
        @pytest.mark.thinkcheck(allow=["no-requests"])
        def test_inside(messages_api):
            assert os.environ["ANTHROPIC_BASE_URL"] == messages_api.url
            assert "ANTHROPIC_AUTH_TOKEN" not in os.environ

        def test_after():
            assert os.environ["ANTHROPIC_AUTH_TOKEN"] == "mine"
    """)
    result.assert_outcomes(passed=2)


@pytest.mark.parametrize(
    ("mark", "arguments"),
    [("", ["-p", "no:asyncio"]), ("@pytest.mark.asyncio", ["-o", "asyncio_default_fixture_loop_scope=function"])],
)
def test_async_tests_work_with_and_without_a_plugin(run, mark, arguments):
    source = f"""
        {mark}
        async def test_good(messages_api):
            Chat(messages_api).add_turns(2)

        {mark}
        async def test_bad(messages_api):
            lose_thinking(messages_api)
    """
    result = run(source, *arguments)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["1 broken, 1 intact;*"])


def test_xdist_workers_report_to_the_summary(run):
    source = """
        @pytest.mark.parametrize("n", range(4))
        def test_it(messages_api, n):
            lose_thinking(messages_api) if n == 3 else Chat(messages_api).add_turns(2)
    """
    result = run(source, "-n", "2", "-p", "no:asyncio", isolated=True)
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["1 broken, 3 intact; thinking blocks checked: 3"])


def test_installed_but_unused_it_imports_nothing_beyond_pytest(run):
    code = "import sys, pytest; had = set(sys.modules); import thinkcheck.pytest_plugin; print(*set(sys.modules) - had)"
    added = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert sorted(added) == ["thinkcheck", "thinkcheck.pytest_plugin"]
    source = """
        def test_it():
            import sys
            assert [name for name in sys.modules if name.startswith("thinkcheck.")] == ["thinkcheck.pytest_plugin"]
    """
    result = run(source, isolated=True)
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*= thinkcheck =*")


CASSETTE_TEST = """
    @pytest.mark.thinkcheck(cassette=True)
    def test_chat(messages_api):
        chat = Chat(messages_api, headers={"x-api-key": os.environ["ANTHROPIC_API_KEY"]}).add_turns(1)
        chat.send(system=os.environ.get("SYSTEM", []), max_tokens=int(os.environ.get("LIMIT", 99)))
"""


def test_a_cassette_is_recorded_on_request_and_replayed_by_default(run, pytester, monkeypatch):
    run(CASSETTE_TEST).stdout.fnmatch_lines(["*no cassette at*test_chat.json*--thinkcheck-record-mode=once*"])
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    with Upstream() as upstream:
        recording = ["--thinkcheck-record-mode=all", f"--thinkcheck-upstream={upstream.url}", "-p", "no:asyncio"]
        result = run(CASSETTE_TEST, *recording)
        result.stdout.fnmatch_lines(["Recorded 2 exchanges in *test_chat.json.", "*1 passed*"])
        assert upstream.requests[0][1]["x-api-key"] == KEY
        (cassette,) = pytester.path.glob("cassettes/test_*/test_chat.json")
        before = cassette.read_bytes()
        run(CASSETTE_TEST).assert_outcomes(passed=1)
        monkeypatch.setenv("LIMIT", "98")
        run(CASSETTE_TEST).stdout.fnmatch_lines(["*--thinkcheck-record-mode=all*", "*1 failed*"])
        monkeypatch.setenv("SYSTEM", "New")
        run(CASSETTE_TEST).stdout.fnmatch_lines(["rejected  system-changed  in request 2", "*1 failed*"])
        assert len(upstream.requests) == 2
        run(CASSETTE_TEST, *recording).assert_outcomes(failed=1)
    assert cassette.read_bytes() == before


def test_one_setting_puts_the_check_on_a_pytest_recording_suite(run, pytester):
    pytest.importorskip("pytest_recording")
    with Upstream() as upstream:
        source = f"""
            from types import SimpleNamespace
            API = SimpleNamespace(url="{upstream.url}")

            @pytest.mark.vcr(match_on=["method", "uri"])
            def test_loses():
                lose_thinking(API)

            @pytest.mark.vcr
            @pytest.mark.thinkcheck(allow=["lost"])
            def test_may_lose():
                lose_thinking(API)

            def test_with_the_mock(messages_api):
                Chat(messages_api).add_turns(2)
        """
        run(source, "--record-mode=once", isolated=True).assert_outcomes(passed=3)
        result = run(source, "-o", "thinkcheck_vcr=true", isolated=True)
    result.assert_outcomes(passed=2, failed=1, errors=0)
    result.stdout.fnmatch_lines(["lost  thinking-dropped  in *::test_loses"])
    assert len(upstream.requests) == 4


def test_a_scenario_or_a_cassette_starts_the_mock_without_the_fixture(run):
    result = run("""
        @pytest.mark.parametrize("thinkcheck_scenario", ["plain"])
        def test_scenario(thinkcheck_scenario):
            pass

        @pytest.mark.thinkcheck(cassette=True)
        def test_cassette():
            pass
    """)
    result.assert_outcomes(failed=1, errors=1)
    result.stdout.fnmatch_lines(["*There is no cassette at*", "*The mock saw no request*"])
