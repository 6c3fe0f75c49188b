"""The docs' examples run, and their tables agree with the code."""

import ast
import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

# pytester unloads the modules that an example imports. These are slow to import again, or fail to.
import anthropic  # noqa: F401
import pytest
import yaml  # noqa: F401
from agent import Agent

from thinkcheck.findings.causes import CAUSES, KINDS, NOTES
from thinkcheck.mockserver import FAULT_SCENARIOS, SCENARIOS, Finding, MockServer, Report
from thinkcheck.wire import errors
from thinkcheck.wire.errors import get_basis

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def read_page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def find_examples(language):
    return [
        pytest.param(code, id=f"{path.stem}-{number}")
        for path in PAGES
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", path.read_text("utf-8"), re.M | re.S))
    ]


@pytest.mark.parametrize("code", find_examples("python"))
def test_python_example(code, pytester):
    if "\ndef test_" not in code:
        exec(code, {"__name__": "example"})
        return
    pytester.makepyfile(code)
    result = pytester.runpytest_inprocess("-p", "no:asyncio")
    assert result.ret == 0
    assert result.parseoutcomes()["passed"]


@pytest.mark.parametrize("transcript", find_examples("console"))
def test_console_example(transcript, tmp_path):
    """The output contains the documented lines, in order. An ellipsis matches any text."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command, expected_output in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", transcript, re.M):
        result = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        pytest.LineMatcher(result.stdout.splitlines()).re_match_lines(
            [re.escape(line).replace("…", ".*") + "$" for line in expected_output.splitlines() if line]
        )


def test_demo_reports_one_intact_and_one_broken_agent():
    result = subprocess.run([sys.executable, ROOT / "examples" / "demo.py", "clock"], capture_output=True, text=True)
    assert result.returncode == 0
    assert re.findall(r"Verdict: (\w+)", result.stdout) == ["intact", "broken"]


def get_first_cells(text):
    return re.findall(r"^\| `([\w-]+)` \|", text, re.M)


def test_every_cause_is_listed_with_its_fix_and_rule():
    text = read_page("causes.md")
    assert get_first_cells(text) == [*CAUSES, *NOTES]
    for cause in CAUSES.values():
        assert f"{cause.fix[1:]} | {cause.rule} |" in text


def test_every_scenario_and_option_is_listed():
    assert set(SCENARIOS) <= set(get_first_cells(read_page("scripting.md")))
    assert {field.name for field in dataclasses.fields(MockServer)} <= set(
        get_first_cells(read_page("configuration.md"))
    )


def test_every_fault_scenario_kind_and_report_key_is_listed():
    assert set(FAULT_SCENARIOS) <= set(re.findall(r"`([\w-]+)`", read_page("scripting.md")))
    assert set(KINDS) <= set(get_first_cells(read_page("getting-started.md")))
    report_keys = {*Report.__struct_fields__, *Finding.__struct_fields__}
    assert report_keys <= set(re.findall(r"`(\w+)`", read_page("cli.md")))


@pytest.mark.parametrize("source", find_examples("json"))
def test_scenario_file_example(source, tmp_path):
    path = tmp_path / "scenario.json"
    path.write_text(source, "utf-8")
    with MockServer(scenario=str(path), tools=["lookup"]) as mock:
        Agent(base_url=mock.url).run("go")
    mock.assert_intact()


def test_readme_links_to_every_page():
    targets = set(re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text("utf-8")))
    assert {f"docs/{path.name}" for path in PAGES if path.parent == ROOT / "docs"} <= targets


def get_documented_rules():
    text = "".join(path.read_text("utf-8") for path in PAGES if path.parent.name == "rules")
    return dict(re.findall(r"^\| ([ABCRTY]\d+) \|.*\| (documented|observed|assumed)\b[^|]*\|[^|]*\|$", text, re.M))


def test_finding_basis_matches_rule_reference():
    cited = {each.rule for each in [*CAUSES.values(), *vars(errors).values()] if isinstance(each, tuple)} - {""}
    assert {rule: get_basis(rule) for rule in cited} == {rule: get_documented_rules().get(rule) for rule in cited}


def test_every_rule_has_a_test():
    marked = {
        argument.value
        for path in (ROOT / "tests").rglob("test_*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call)
        for argument in node.args
        # A rule is named in a `rule` marker, or in a call that makes one.
        if isinstance(argument, ast.Constant) and re.fullmatch(r"[ABCRTY]\d+", str(argument.value))
    }
    assert marked == get_documented_rules().keys()


@pytest.mark.parametrize("path", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: str(path.relative_to(ROOT)))
def test_links_resolve(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text("utf-8")):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
