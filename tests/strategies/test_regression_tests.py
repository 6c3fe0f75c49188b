"""The regression test in a failure's message fails in the same way, and passes once the code is fixed."""

import contextlib
import functools
import json
import re
import subprocess
import sys
import textwrap

import pytest
from hypothesis import Phase, settings

from support.cli import run_thinkcheck
from support.client import without_thinking
from support.faulty import FAULTY, agents, parsers, proxies, serializers
from support.gateways import build_json_response, find_free_port
from support.upstream import KEY
from thinkcheck.strategies import CheckFailed, check_agent, check_proxy, check_serializer, check_stream_parser

EXPLICIT_ONLY = {"settings": settings(phases=[Phase.explicit])}
CORRECT_CODE = {
    check_serializer: serializers.correct,
    check_stream_parser: parsers.correct,
    check_agent: agents.correct,
    check_proxy: proxies.byte_for_byte,
}


def catch_failure(function, *arguments, **options):
    with pytest.raises(CheckFailed) as raised:
        function(*arguments, **options)
    return raised.value


def run_printed_test(message):
    """Run the test in an empty namespace, as in a new file."""
    namespace = {}
    exec(textwrap.dedent(re.search(r"(?m)^ +from thinkcheck\.strategies .*\n(?:(?: .*)?\n?)*", message)[0]), namespace)
    namespace["test_regression"]()


def assert_reproduces(failure):
    repeated = catch_failure(run_printed_test, str(failure))
    assert failure.findings
    assert (repeated.findings[0].cause, repr(repeated.case)) == (failure.findings[0].cause, repr(failure.case))


@pytest.mark.parametrize("defect", FAULTY, ids=lambda defect: defect.name)
def test_regression_test_fails_until_defect_is_fixed(defect, monkeypatch):
    failure = catch_failure(defect.run, **({"seed": 0} if defect.check is check_agent else EXPLICIT_ONLY))
    assert_reproduces(failure)
    monkeypatch.setattr(sys.modules[defect.function.__module__], defect.function.__name__, CORRECT_CODE[defect.check])
    run_printed_test(str(failure))


def drop_type(messages, block_type):
    return serializers.map_replies(lambda blocks: [block for block in blocks if block["type"] != block_type])(messages)


class Store:
    def __call__(self, messages):
        return self.round_trip(messages)

    def round_trip(self, messages):
        return drop_type(messages, "thinking")


STORE = Store()


def create_nested_function():
    case, lookup = "thinking", {"drop": drop_type}

    def copy_messages(messages):
        return json.loads(json.dumps(messages))

    async def round_trip(messages, action="drop", *, block_type=case):
        return lookup[action](copy_messages(messages), block_type if case else None)

    return round_trip


SERIALIZER_FACTORIES = {
    "lambda": lambda: (lambda messages: messages, lambda messages: list(map(without_thinking, messages)))[1],
    "closure": lambda block_type="thinking": lambda messages: drop_type(json.loads(json.dumps(messages)), block_type),
    "nested-function": create_nested_function,
    "partial": lambda: functools.partial(drop_type, block_type="thinking"),
    "global-instance": lambda: STORE,
    "global-method": lambda: STORE.round_trip,
    "local-method": lambda: Store().round_trip,
}


@pytest.mark.parametrize("name", SERIALIZER_FACTORIES)
def test_regression_test_reproduces_any_callable_type(name):
    assert_reproduces(catch_failure(check_serializer, SERIALIZER_FACTORIES[name](), **EXPLICIT_ONLY))


def test_regression_test_has_placeholder_for_value_without_source():
    with open(__file__) as connection:
        failure = catch_failure(check_serializer, lambda messages: connection and messages[:1], **EXPLICIT_ONLY)
    assert "connection = ...  # Replace with your TextIOWrapper." in failure.regression_test


def test_regression_test_omits_state_accumulated_by_search():
    log = []

    def round_trip(messages):
        log.extend([messages] * 100)
        return messages[:1]

    failure = catch_failure(check_serializer, round_trip, **EXPLICIT_ONLY)
    assert "log = list()" in failure.regression_test
    assert_reproduces(failure)


def test_unprintable_closure_does_not_hide_failure():
    cycle = []
    cycle.append(cycle)
    failure = catch_failure(check_serializer, lambda messages: cycle and messages[:1], **EXPLICIT_ONLY)
    assert "check_serializer(..., case=case)" in str(failure)


def test_regression_test_reproduces_decorated_nested_function():
    @contextlib.contextmanager
    def start_proxy(upstream):
        with proxies.drop_input_transformations(upstream) as url:
            yield url

    assert_reproduces(catch_failure(check_proxy, start_proxy, **EXPLICIT_ONLY))


def test_agent_options_are_printed_without_keys(tmp_path, monkeypatch):
    (tmp_path / "script.json").write_text('{"format": "thinkcheck-script", "version": 1, "replies": []}')
    token = "closure-secret"
    options = {"tools": (), "api_keys": ["dummy", KEY], "script_file": tmp_path / "script.json", "allow": {"altered"}}
    failure = catch_failure(check_agent, lambda url: token and agents.rerender_system_prompt(url), **options)
    assert (KEY in str(failure), token in str(failure), "tools=()" in str(failure)) == (False, False, True)
    for name, value in {"THINKCHECK_SECRET_1": "dummy", "THINKCHECK_SECRET_2": KEY, "TOKEN": token}.items():
        monkeypatch.setenv(name, value)
    assert_reproduces(failure)


@proxies.create_proxy
def authenticating_proxy(forward, headers, data):
    if (headers["x-api-key"], headers.get("x-team")) != ("proxy-key", "owls"):
        return build_json_response(401, {})
    return forward({name: value for name, value in headers.items() if name != "anthropic-beta"}, data)


@pytest.fixture
def proxy_secrets(monkeypatch):
    monkeypatch.setenv("THINKCHECK_PROXY_KEY", "proxy-key")
    monkeypatch.setenv("THINKCHECK_HEADER_X_TEAM", "owls")


def test_proxy_headers_and_key_are_placeholders(proxy_secrets):
    options = {"api_key": "proxy-key", "headers": {"X-Team": "owls"}}
    failure = catch_failure(check_proxy, authenticating_proxy, **options, **EXPLICIT_ONLY)
    assert not re.search("proxy-key|owls", str(failure))
    assert_reproduces(failure)


def test_proxy_command_reports_test_that_reproduces_failure(proxy_secrets, tmp_path):
    port, report_path = find_free_port(), tmp_path / "report.json"
    with authenticating_proxy(f"http://127.0.0.1:{port}") as url:
        options = ["--port", port, "--header", "X-Team: owls", "--max-examples", 1, "--seed", 0, "--json", report_path]
        output = run_thinkcheck("proxy", f"{url}?key=url-secret", *options, cwd=tmp_path).stdout
        assert not re.search("proxy-key|owls|url-secret", output + report_path.read_text())
        for cause, source in json.loads(report_path.read_text())["cases"].items():
            assert catch_failure(run_printed_test, source).findings[0].cause == cause
    assert "beta-withheld" in output


def test_pytest_prints_regression_test_that_runs_in_same_module(pytester):
    path = pytester.makepyfile("""
        from thinkcheck.strategies import check_serializer

        def truncate_history(messages):
            return messages[:1]

        def test_store():
            check_serializer(lambda messages: truncate_history(messages), seed=0)
    """)
    output = pytester.runpytest_subprocess().stdout.str()
    source = re.search(r"(?s)- thinkcheck regression test -+\n(.*?)\n=", output)[1]
    path.write_text(f"{path.read_text()}\n{source}")
    result = pytester.runpytest_subprocess("-k", "test_regression")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E*lost  thinking-dropped*"])


def test_regression_test_for_script_runs_in_that_script(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from thinkcheck.strategies import CheckFailed, check_serializer\n"
        "def truncate_history(messages): return messages[:1]\n"
        "try: check_serializer(truncate_history, seed=0)\n"
        "except CheckFailed as failure: exec(failure.regression_test)\n"
        "test_regression()\n"
    )
    assert "thinking-dropped" in subprocess.run([sys.executable, script], capture_output=True, text=True).stderr
