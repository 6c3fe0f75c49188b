"""The pytest plugin's hooks and fixtures.

Every test run loads this module, so it imports its submodules and the mock only when a test uses them.
"""

# Other plugins inspect the signatures of hooks and fixtures, which would evaluate names that are not imported.
from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from thinkcheck.mockserver import MockServer
    from thinkcheck.pytest_plugin.collection import Leftovers
    from thinkcheck.pytest_plugin.outcome import TrafficCheck
    from thinkcheck.pytest_plugin.reports import ReportPlugin
    from thinkcheck.pytest_plugin.summary import Summary

_MOCK_CHECK: pytest.StashKey[TrafficCheck] = pytest.StashKey()
_VCR_CHECK: pytest.StashKey[TrafficCheck] = pytest.StashKey()
_REQUESTS_FIXTURE: pytest.StashKey[bool] = pytest.StashKey()
_REPORTER: pytest.StashKey[ReportPlugin] = pytest.StashKey()
_HAS_DESELECTED: pytest.StashKey[bool] = pytest.StashKey()
_LEFTOVERS: pytest.StashKey[Leftovers] = pytest.StashKey()
_CHECK_SUMMARIES: pytest.StashKey[list[Summary]] = pytest.StashKey()
_SERVER_FIXTURE = "_thinkcheck_server"
_REPORT_OPTIONS = ("thinkcheck_baseline", "thinkcheck_update_baseline", "thinkcheck_html", "thinkcheck_markdown")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("thinkcheck")
    group.addoption(
        "--thinkcheck-scenario", action="append", metavar="NAME", help="run this instead of the defaults; repeatable"
    )
    group.addoption(
        "--thinkcheck-faults", action="store_true", default=None, help="run all fault scenarios, including `stall`"
    )
    group.addoption(
        "--thinkcheck-record-mode",
        choices=("none", "once", "new_episodes", "all"),
        help="whether tests with a `cassette` record it, as in vcrpy; by default they only replay",
    )
    group.addoption("--thinkcheck-upstream", metavar="URL", help="the base URL to record from")
    group.addoption("--thinkcheck-baseline", metavar="FILE", help="known findings, which do not fail")
    group.addoption("--thinkcheck-update-baseline", action="store_true", help="write the findings to the baseline")
    group.addoption("--thinkcheck-html", metavar="FILE", help="write the inspector as one page")
    group.addoption("--thinkcheck-markdown", metavar="FILE", help="write a summary as Markdown")
    parser.addini("thinkcheck_baseline", "the file of known findings, which do not fail")
    parser.addini("thinkcheck_upstream", "the base URL to record from")
    parser.addini("thinkcheck_vcr", "add the check to pytest-recording's cassettes", type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "thinkcheck(**options): run the test against a MockServer with these options")
    if config.getini("thinkcheck_vcr"):
        config.pluginmanager.register(_VcrPlugin(), "thinkcheck-vcr")
    if config.getini("thinkcheck_baseline") or any(map(config.getoption, _REPORT_OPTIONS)):
        from thinkcheck.pytest_plugin.reports import ReportPlugin

        config.stash[_REPORTER] = ReportPlugin(config)
        config.pluginmanager.register(config.stash[_REPORTER], "thinkcheck-reports")
    if names := config.getoption("thinkcheck_scenario"):
        from thinkcheck.replies.scenarios import find_scenario

        try:
            for name in names:
                find_scenario(name)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None


class _VcrPlugin:
    """Adds the check to pytest-recording's cassettes. It is registered only if `thinkcheck_vcr` is set."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        self._item = item
        yield
        cassette: Any = getattr(item, "funcargs", {}).get("vcr")
        if hasattr(cassette, "on_exit"):
            from thinkcheck.pytest_plugin.outcome import VcrCheck

            item.stash[_VCR_CHECK] = VcrCheck(item, item.config.stash.get(_REPORTER, None), cassette)

    @pytest.hookimpl(optionalhook=True)
    def pytest_recording_configure(self, vcr: Any) -> None:
        from thinkcheck.cassettes import configure
        from thinkcheck.pytest_plugin.options import get_options

        options = get_options(self._item)
        names = ("allow", "account", "redact", "volatile", "as_model")
        configure(vcr, **{name: options[name] for name in names if name in options})


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "thinkcheck_scenario" in metafunc.fixturenames:
        from thinkcheck.pytest_plugin.options import parametrize_scenarios

        parametrize_scenarios(metafunc)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Start the mock before the test's other function-scoped fixtures, which may read the base URL and the key."""
    if not isinstance(item, pytest.Function):
        return
    names = item.fixturenames
    requests_fixture = "messages_api" in names or "thinkcheck_scenario" in names
    if not requests_fixture:
        if not item.get_closest_marker("thinkcheck"):
            return
        from thinkcheck.pytest_plugin.options import marker_starts_mock

        if not marker_starts_mock(item):
            return
    # A plugin that reruns a test sets it up again, with the names that were added here.
    item.stash.setdefault(_REQUESTS_FIXTURE, requests_fixture)
    # pytest has no public way to get a fixture's scope before its setup.
    definitions = item._fixtureinfo.name2fixturedefs
    wider_scoped = [name for name in names if definitions.get(name) and definitions[name][-1].scope != "function"]
    item.fixturenames = list(dict.fromkeys([*wider_scoped, _SERVER_FIXTURE, *names, "messages_api"]))


@pytest.fixture(name=_SERVER_FIXTURE)
def start_server(request: pytest.FixtureRequest) -> Iterator[MockServer]:
    from thinkcheck.pytest_plugin.outcome import MockCheck
    from thinkcheck.pytest_plugin.servers import create_server, patch_environment

    item = request.node
    server = create_server(item)
    reporter = item.config.stash.get(_REPORTER, None)
    check = item.stash[_MOCK_CHECK] = MockCheck(item, reporter, server, item.stash.get(_REQUESTS_FIXTURE, True))
    with server, patch_environment(server):
        yield server
        check.discard_failed_recording()
    check.check_teardown()


@pytest.fixture
def messages_api(_thinkcheck_server: MockServer) -> Iterator[MockServer]:
    """A MockServer that the environment points to. Findings in any of its workspaces fail the test."""
    from thinkcheck.pytest_plugin.servers import patch_environment

    # An earlier fixture may have set a real key or base URL since the server started.
    with patch_environment(_thinkcheck_server):
        yield _thinkcheck_server


@pytest.fixture
def thinkcheck_scenario(request: pytest.FixtureRequest, messages_api: MockServer) -> str:
    """Runs the test once per scenario, which `messages_api` serves. An inconclusive verdict then fails."""
    return str(request.param)


@pytest.hookimpl
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    """Run an async test that uses the mock, if no async plugin has run it."""
    test = pyfuncitem.obj
    if _MOCK_CHECK not in pyfuncitem.stash or not inspect.iscoroutinefunction(test):
        return None
    import asyncio

    parameters = inspect.signature(test).parameters
    asyncio.run(test(**{name: value for name, value in pyfuncitem.funcargs.items() if name in parameters}))
    return True


def _get_check(item: pytest.Item) -> TrafficCheck | None:
    """Prefer a vcrpy cassette that has traffic, since a request that it replays never reaches the mock."""
    vcr_check = item.stash.get(_VCR_CHECK, None)
    return vcr_check if vcr_check and vcr_check.build_report().requests else item.stash.get(_MOCK_CHECK, None)


def _collect_checks(item: pytest.Item) -> AbstractContextManager[None]:
    if "thinkcheck.strategies" not in sys.modules:
        return nullcontext()
    from thinkcheck.pytest_plugin.checks import collect_checks

    return collect_checks(item.stash.setdefault(_CHECK_SUMMARIES, []))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    __tracebackhide__ = True
    try:
        with _collect_checks(item):
            yield
    except (Exception, pytest.fail.Exception) as error:
        if check := _get_check(item):
            check.explain_error(error)
        raise
    if check := _get_check(item):
        check.check_call()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    test_report = yield
    if call.when == "call" and (summaries := item.stash.get(_CHECK_SUMMARIES, None)):
        test_report.__dict__["thinkcheck"] = summaries.pop()
    for key in (_MOCK_CHECK, _VCR_CHECK):
        if check := item.stash.get(key, None):
            check.update_test_report(test_report, call.excinfo.value if call.excinfo else None)
            if call.when == "teardown":
                # pytest keeps its items until the end of the session.
                del item.stash[key]
    # In the traceback, pytest prefixes each line of a `CheckFailed` message, so its test cannot be pasted from there.
    if call.excinfo and type(call.excinfo.value).__module__.startswith("thinkcheck."):
        source = getattr(call.excinfo.value, "regression_test", None)
        test_report.sections += [("thinkcheck regression test", source)] if source else []
    return test_report


def pytest_deselected(items: Sequence[pytest.Item]) -> None:
    if items:
        items[0].config.stash[_HAS_DESELECTED] = True


def pytest_collection_finish(session: pytest.Session) -> None:
    config, items = session.config, session.items
    reporter = config.stash.get(_REPORTER, None)
    directories = (path.parent for path in {item.path for item in items})
    if _HAS_DESELECTED in config.stash or not (reporter or any((path / "cassettes").is_dir() for path in directories)):
        return
    from thinkcheck.pytest_plugin import collection

    if collection.is_full_collection(config):
        cassettes = [
            os.path.relpath(path, config.invocation_params.dir) for path in collection.find_unused_cassettes(items)
        ]
        scopes = reporter.find_deleted_scopes(session) if reporter else []
        leftovers = config.stash[_LEFTOVERS] = collection.Leftovers(cassettes=cassettes, scopes=scopes)
        getattr(config, "workeroutput", {})["thinkcheck"] = leftovers


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Under xdist, every worker collects all tests, and the controlling process collects none."""
    if leftovers := getattr(node, "workeroutput", {}).get("thinkcheck"):
        node.config.stash[_LEFTOVERS] = leftovers


def pytest_sessionfinish(session: pytest.Session) -> None:
    stash = session.config.stash
    is_finished = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    if _LEFTOVERS not in stash or not is_finished or session.shouldfail or session.config.getoption("collectonly"):
        nothing: Leftovers = {"cassettes": [], "scopes": []}
        stash[_LEFTOVERS] = nothing
    if reporter := stash.get(_REPORTER, None):
        reporter.finish_run(session, stash[_LEFTOVERS], is_finished=is_finished)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    test_reports = [report for group in terminalreporter.stats.values() for report in group]
    summaries = {report.nodeid: report.thinkcheck for report in test_reports if hasattr(report, "thinkcheck")}
    cassettes = config.stash[_LEFTOVERS]["cassettes"] if _LEFTOVERS in config.stash else []
    messages = config.stash[_REPORTER].messages if _REPORTER in config.stash else []
    if summaries or cassettes or messages:
        from thinkcheck.pytest_plugin.summary import print_summary

        print_summary(terminalreporter, summaries, cassettes, messages)
