"""Which traffic fails a test, and which tests the plugin points at the mock."""

import pytest

from support.upstream import Upstream, record_chat

# Rewrites the system prompt and removes all thinking at the only new prompt, which may or may not be deliberate.
SUSPECTED_LOSS = """
        def send_suspected_loss(api):
            chat = Chat(api, system="Monday").add_turns(1)
            chat.messages = list(map(without_thinking, chat.messages))
            chat.fields["system"] = "Tuesday"
            chat.add_turn({"type": "thinking"}, {"type": "tool_use", "name": "lookup", "input": {}})
            chat.add_turn()
"""


@pytest.fixture
def original_api(mock, monkeypatch):
    """The server that the environment points to outside the plugin."""
    monkeypatch.setenv("ANTHROPIC_BASE_URL", mock.url)
    return mock


@pytest.mark.parametrize("workspace", ["messages_api", "messages_api.in_workspace('billing')"])
@pytest.mark.parametrize("reset", ["pass", "api.reset()", "send_request(api.url + '/_thinkcheck/reset', 'POST')"])
def test_a_finding_in_any_workspace_fails_even_after_a_reset(run, workspace, reset):
    result = run(f"""
        def test_loses(messages_api):
            api = {workspace}
            lose_thinking(api)
            {reset}
            Chat(messages_api, system="Correct").add_turns(2)

        def test_keeps(messages_api):
            api = {workspace}
            Chat(api).add_turns(2)
            {reset}
    """)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["lost  thinking-dropped  in *::test_loses"])
    assert ("Workspace: /w/billing" in result.stdout.str()) == ("billing" in workspace)


def test_a_scenario_may_be_played_in_a_named_workspace(run):
    run("""
        @pytest.mark.thinkcheck(scenario="plain")
        def test_it(messages_api):
            Chat(messages_api.in_workspace("agent")).add_turns(3)
            post_messages(messages_api.in_workspace("titles"), [user_message("Write a title")])
    """).assert_outcomes(passed=1)


@pytest.mark.parametrize("signature", ["closer, messages_api", "messages_api, closer"])
def test_a_finding_at_teardown_is_reported_in_any_fixture_order(run, signature, original_api):
    result = run(f"""
        @pytest.fixture
        def closer():
            yield
            lose_thinking(SimpleNamespace(url=connect().url + "/w/late"))

        def test_it({signature}):
            Chat(messages_api).add_turns(2)
    """)
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["1 broken;*", "lost  thinking-dropped  in *::test_it"])
    assert original_api.registry.get_used_workspaces().keys() == {""}


def test_a_finding_is_reported_once(run):
    run("""
        def test_it(messages_api):
            lose_thinking(messages_api.in_workspace("billing"))
    """).assert_outcomes(failed=1, errors=0)


def test_a_suspected_loss_fails_even_beside_an_intact_workspace(run):
    result = run(f"""{SUSPECTED_LOSS}
        def test_it(messages_api):
            Chat(messages_api).add_turns(2)
            send_suspected_loss(messages_api.in_workspace("other"))
    """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["thinkcheck: inconclusive*", "*Workspace: /w/other"])


def test_a_swallowed_error_for_an_unsupported_request_fails(run):
    result = run("""
        def test_it(messages_api):
            Chat(messages_api).add_turns(2)
            # The mock may call neither tool, so it cannot answer this request.
            tools = {"tools": [LOOKUP, LOOKUP | {"name": "other"}], "tool_choice": {"type": "any"}}
            assert post_messages(messages_api, [user_message("Hi")], model="claude-sonnet-4-6", **tools).status == 400
    """)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["thinkcheck: inconclusive*"])


def test_a_test_that_sends_nothing_fails_unless_allowed(run):
    source = """
        def test_fixture(messages_api):
            pass

        @pytest.mark.thinkcheck(tools=["lookup"])
        def test_marker():
            pass

        def test_wrong_base_path(messages_api):
            post_messages(messages_api, [user_message("Hi")], path="/v1/v1/messages")

        def test_control_route(messages_api):
            send_request(messages_api.url + "/_thinkcheck/health")

        @pytest.mark.thinkcheck(allow=["no-requests"], scenario="plain")
        def test_allowed(messages_api):
            pass

        def test_other_route(messages_api):
            headers = {"x-api-key": "dummy", "anthropic-version": "2023-06-01"}
            assert send_request(messages_api.url + "/v1/models", headers=headers).status == 200

        def test_one_request(messages_api):
            post_messages(messages_api, [user_message("Hi")])
    """
    result = run(source)
    result.assert_outcomes(passed=3, failed=4)
    assert result.stdout.str().count('thinkcheck(allow=["no-requests"])') >= 4


def test_a_scenario_that_a_marker_names_must_be_intact(run):
    source = """
        @pytest.mark.thinkcheck(scenario="plain")
        def test_inconclusive(messages_api):
            post_messages(messages_api, [user_message("Hi")])

        @pytest.mark.thinkcheck(scenario="server-tool")
        def test_not_applicable(messages_api):
            Chat(messages_api).add_turns(3)

        @pytest.mark.thinkcheck(scenario="server-tool")
        def test_parametrized(messages_api, thinkcheck_scenario):
            Chat(messages_api).add_turns(3)
    """
    run(source, "-v", "-p", "no:asyncio").stdout.fnmatch_lines(
        ["*inconclusive FAILED*", "*not_applicable FAILED*", "*test_parametrized* SKIPPED*"]
    )


@pytest.mark.parametrize(("turn_count", "outcome"), [(1, "failed"), (2, "passed")])
def test_a_cassette_test_must_be_intact(run, tmp_path, turn_count, outcome):
    record_chat(tmp_path / "chat.json")
    run(f"""
        pytestmark = pytest.mark.thinkcheck(cassette={str(tmp_path / "chat.json")!r})

        def test_it():
            Chat(connect()).add_turns({turn_count})
    """).assert_outcomes(**{outcome: 1})


def test_a_finding_at_teardown_keeps_a_recording_from_being_saved(run, pytester):
    source = """
        @pytest.fixture
        def closer():
            yield
            lose_thinking(connect())

        @pytest.mark.thinkcheck(cassette=True)
        def test_it(closer):
            Chat(connect(), system="Main").add_turns(2)
    """
    with Upstream() as upstream:
        result = run(
            source, "--thinkcheck-record-mode=all", f"--thinkcheck-upstream={upstream.url}", "-p", "no:asyncio"
        )
    result.assert_outcomes(passed=1, errors=1)
    assert list(pytester.path.glob("cassettes/*/test_it.json")) == []


@pytest.mark.parametrize("options", ["scenario='plain'", "tools=['lookup']", ""])
@pytest.mark.parametrize("level", ["module", "class"])
def test_an_inherited_marker_points_tests_and_their_fixtures_at_the_mock(run, original_api, level, options):
    marker = f"pytest.mark.thinkcheck({options})"
    result = run(f"""
        import unittest
        pytestmark = {marker if level == "module" else []}
        mark_class = {marker if level == "class" else "lambda cls: cls"}

        @pytest.fixture(autouse=True)
        def api():
            return connect()

        @mark_class
        class TestAgent:
            def test_keeps(self, api):
                Chat(api).add_turns(3)

            def test_loses(self):
                lose_thinking(connect())

        @mark_class
        class LegacyTest(unittest.TestCase):
            def test_loses(self):
                lose_thinking(connect())
    """)
    result.assert_outcomes(passed=1, failed=2)
    assert original_api.report().requests == 0


def test_a_marker_that_a_hook_adds_starts_the_mock(run, pytester, original_api):
    pytester.makeconftest("def pytest_collection_modifyitems(items): items[0].add_marker('thinkcheck')")
    run("def test_it(): lose_thinking(connect())").assert_outcomes(failed=1)
    assert original_api.report().requests == 0


def test_an_inherited_marker_requires_requests_only_with_a_reply_source(run):
    source = """
        from hypothesis import given, strategies
        pytestmark = pytest.mark.thinkcheck(tools=["lookup"])

        def test_unit():
            pass

        @given(strategies.none())
        def test_property(value):
            pass

        @pytest.mark.thinkcheck(scenario="plain")
        class TestScenario:
            def test_unit(self):
                pass

            @pytest.mark.thinkcheck(scenario=None)
            def test_opted_out(self):
                pass
    """
    result = run(source, "-v", "-p", "no:asyncio")
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["*TestScenario::test_unit FAILED*", "1 inconclusive;*"])


def test_the_mock_overrides_an_earlier_fixture_and_is_not_seen_by_a_wider_one(run, original_api):
    run(f"""
        @pytest.fixture(scope="module")
        def module_api():
            return connect()

        @pytest.fixture(autouse=True)
        def load_settings(monkeypatch):
            monkeypatch.setenv("ANTHROPIC_BASE_URL", {original_api.url!r})

        def test_it(messages_api, module_api):
            assert module_api.url == {original_api.url!r}
            Chat(connect()).add_turns(2)
    """).assert_outcomes(passed=1)
    assert original_api.report().requests == 0


def test_thinkcheck_vcr_reports_a_finding_at_teardown(run):
    with Upstream() as upstream:
        source = f"""
            API = SimpleNamespace(url="{upstream.url}")

            @pytest.fixture
            def closer():
                yield
                lose_thinking(API)

            @pytest.mark.vcr
            def test_it(closer):
                post_messages(API, [user_message("Hi")])
        """
        result = run(source, "--record-mode=once", "-o", "thinkcheck_vcr=true", isolated=True)
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["lost  thinking-dropped  in *::test_it"])
