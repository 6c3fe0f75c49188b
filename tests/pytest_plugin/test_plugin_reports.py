"""The baseline, the HTML and Markdown reports, and unused cassettes."""

import json
import re

import pytest

from support.upstream import record_chat

OPTIONS = ("-p", "no:asyncio", "-p", "no:anyio")
BASELINE = (*OPTIONS, "--thinkcheck-baseline=known.json")
UPDATE = (*BASELINE, "--thinkcheck-update-baseline")
TESTS = """
def test_intact(messages_api):
    Chat(messages_api).add_turns(2)

def test_loss(messages_api):
    lose_thinking(messages_api)

def test_rejection(messages_api):
    assert Chat(messages_api, system="Day 1").add_turns(1).send(system="Day 2").status == 200
"""


def read_scopes(pytester):
    entries = json.loads((pytester.path / "known.json").read_text())["findings"]
    return sorted(scope.partition("::")[2] for entry in entries for scope in entry["scopes"])


def test_known_findings_pass_and_a_new_one_fails(run):
    run(TESTS, *UPDATE).assert_outcomes(passed=2, xfailed=1)
    result = run(TESTS + "\ndef test_new(messages_api):\n    lose_thinking(messages_api)", *BASELINE)
    result.assert_outcomes(passed=2, xfailed=1, failed=1)
    result.stdout.fnmatch_lines(["*Not in the baseline: messages", "Baseline *known.json: 2 known findings, 1 new."])


def test_known_loss_does_not_excuse_a_failed_assertion(run):
    source = "def test_loss(messages_api):\n    lose_thinking(messages_api)\n    assert 1 == 2"
    run(source, *UPDATE).assert_outcomes(failed=1)


def test_update_keeps_entries_of_tests_that_did_not_run_and_removes_those_of_deleted_tests(run, pytester):
    run(TESTS, *UPDATE)
    renamed = TESTS.replace("def test_loss", "def helper")
    run(renamed, *UPDATE, "-k", "intact")
    assert read_scopes(pytester) == ["test_loss", "test_rejection"]
    run(renamed, *BASELINE).stdout.fnmatch_lines(
        ["*no longer occur*", "  lost  thinking-dropped  messages  in *test_loss"]
    )
    run(renamed.replace("def test_rejection", "@pytest.mark.skip\ndef test_rejection"), *UPDATE)
    assert read_scopes(pytester) == ["test_rejection"]


@pytest.mark.parametrize("statement", ["raise KeyError", "pytest.skip()"])
def test_update_keeps_the_entries_of_a_test_that_ended_early(run, pytester, statement):
    source = """
        def test_both(messages_api):
            lose_thinking(messages_api)
            {}
            Chat(messages_api, system="Day 1").add_turns(1).send(system="Day 2")
    """
    run(source.format("pass"), *UPDATE)
    run(source.format(statement), *UPDATE)
    assert read_scopes(pytester) == ["test_both", "test_both"]


def test_scope_does_not_depend_on_the_root_directory(run, pytester):
    run(TESTS, *UPDATE)
    result = run(TESTS, *BASELINE, f"--rootdir={pytester.path.parent}")
    result.assert_outcomes(passed=2, xfailed=1)
    result.stdout.no_fnmatch_line("*no longer occur*")


def test_missing_baseline_and_foreign_report_file_are_usage_errors(run, pytester):
    assert run(TESTS, *BASELINE).ret == pytest.ExitCode.USAGE_ERROR
    page = pytester.makefile(".html", index="<p>Mine</p>")
    assert run(TESTS, *OPTIONS, "--thinkcheck-html=index.html").ret == pytest.ExitCode.USAGE_ERROR
    assert page.read_text() == "<p>Mine</p>"


def test_xdist_run_writes_the_baseline_and_both_reports(run, pytester):
    unused = pytester.path / "cassettes" / "test_deleted" / "test_old.json"
    record_chat(unused)
    source = (
        TESTS + "\ndef test_error(messages_api):\n    Chat(messages_api).add_turns(2)\n    raise KeyError('</script>')"
    )
    reports = ("--thinkcheck-html=report.html", "--thinkcheck-markdown=summary.md")
    result = run(source, *UPDATE, *reports, "-n", "2", isolated=True)
    result.assert_outcomes(passed=2, xfailed=1, failed=1)
    result.stdout.fnmatch_lines(["No test uses these cassettes:", "  cassettes/test_deleted/test_old.json"])
    assert read_scopes(pytester) == ["test_loss", "test_rejection"]
    page = (pytester.path / "report.html").read_text()
    report = json.loads(re.search(r'>(\{"report".*?)</script>', page)[1])["report"]
    assert report["verdict"] == "inconclusive"
    assert [section["status"] for section in report["sections"]] == ["failed", "intact", "intact", "intact"]
    assert "KeyError: '</script>'" in report["sections"][0]["run"]["output"]
    assert all(report["conversation"])
    assert all(report["raw"])
    pytest.LineMatcher((pytester.path / "summary.md").read_text().splitlines()).fnmatch_lines(
        ["## thinkcheck: inconclusive", "The test raised KeyError.", "- known: lost *", "### Unused cassettes"]
    )


def test_only_a_full_run_reports_the_cassettes_that_no_test_uses(run, pytester, request):
    directory = pytester.path / "cassettes" / request.node.name
    for name in ("test_replay", "test_skipped", "named", "test_deleted", "test_replay.partial", "../test_optional/a"):
        record_chat((directory / f"{name}.json").resolve())
    (directory / "other_recorder.json").write_text('{"interactions": []}')
    pytester.makepyfile(test_optional="import pytest\npytest.importorskip('not_installed')")
    source = """
        pytestmark = pytest.mark.thinkcheck(cassette=True)
        NAME = "named.json"

        def test_replay():
            assert False

        @pytest.mark.skip
        def test_skipped():
            pass
    """
    lines = run(source, *OPTIONS).stdout.get_lines_after("No test uses these cassettes:")
    assert [line.rpartition("/")[2] for line in lines if line.startswith("  cassettes/")] == ["test_deleted.json"]
    for arguments in (["-k", "replay"], ["-x"], [f"{request.node.name}.py::test_replay"]):
        run(source, *OPTIONS, *arguments).stdout.no_fnmatch_line("No test uses*")


def test_markdown_has_a_rerun_line_for_an_opt_in_scenario_and_a_test_that_called_fail(run, pytester):
    source = """
        def test_loss(messages_api, thinkcheck_scenario):
            lose_thinking(messages_api)

        def test_fail(messages_api):
            Chat(messages_api).add_turns(2)
            pytest.fail("No.")
    """
    run(source, *OPTIONS, "--thinkcheck-scenario=refusal", "--thinkcheck-markdown=summary.md")
    summary = (pytester.path / "summary.md").read_text()
    assert "::test_loss[refusal]' --thinkcheck-scenario=refusal\n" in summary
    assert "1 broken, 1 failed;" in summary
