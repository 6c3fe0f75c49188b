"""`thinkcheck explain`, and the recipes that the inspector shows."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from thinkcheck.cli import main
from thinkcheck.findings.causes import CAUSES, KINDS, NOTES
from thinkcheck.manual.recipes import find_recipe, read_recipes
from thinkcheck.manual.topics import Manual
from thinkcheck.mockserver import FAULT_SCENARIOS, SCENARIOS, Finding

DOCS = Path(__file__).parents[2] / "docs"


def explain(*names):
    return CliRunner().invoke(main, ["explain", *names], catch_exceptions=False)


def test_every_public_name_has_a_topic():
    rules = re.findall(r"^\| ([A-Z]\d+) \|", "".join(path.read_text("utf-8") for path in DOCS.glob("rules/*")), re.M)
    expected = {
        "cause": CAUSES,
        "note": NOTES,
        "kind": KINDS,
        "scenario": SCENARIOS | FAULT_SCENARIOS,
        "rule": rules,
        "recipe": {cause.recipe for cause in (CAUSES | NOTES).values()} - {""},
    }
    manual = Manual()
    topics = {(topic.category, topic.name) for topic in manual.topics}
    assert {(category, name) for category, names in expected.items() for name in names} <= topics
    assert not re.search(r"\]\((?:http|\.\./|#|\w+\.md)", manual.format_topics([name for _, name in topics]))
    assert {name for _, name in topics} <= set(re.findall(r"[\w-]+", explain().stdout))


def test_cause_is_printed_with_its_fix_rule_sources_and_recipe():
    pytest.LineMatcher(explain("system-changed").stdout.splitlines()).fnmatch_lines(
        [
            "system-changed (cause)",
            "  Fix: Render `system` once per conversation*",
            "B4 (rule)",
            "  Basis: documented. *",
            "  Source: Prefix checks https://platform.claude.com/*",
            "change-instructions (recipe): Change instructions",
            "    def test_instructions(messages_api):",
        ]
    )


def test_recipes_contain_every_example_of_the_cookbook_verbatim():
    examples = re.findall(r"^```\w*\n(.*?)\n```", (DOCS / "cookbook.md").read_text("utf-8"), re.M | re.S)
    blocks = [block for recipe in read_recipes().values() for block in recipe.blocks]
    assert [block.text for block in blocks if block.kind == "code"] == examples


def test_recipe_is_found_by_the_reference_in_a_report():
    assert find_recipe("docs/cookbook.md#fork").title == "Fork"
    assert find_recipe("docs/cookbook.md#missing") is None
    assert explain("docs/cookbook.md#fork").stdout.startswith("fork (recipe)")


def test_finding_prints_the_command_for_its_own_recipe_and_rule():
    details = {"recipe": "docs/cookbook.md#fork", "basis": "documented", "rule": "B55"}
    finding = Finding(kind="rejected", cause="system-changed", request=2, path="", message="", fix="", **details)
    names = shlex.split(re.search(r"thinkcheck explain (.*)", str(finding))[1])
    headings = re.findall(r"^(\S+) \(", explain(*names).stdout, re.M)
    assert sorted(headings) == ["B4", "B55", "fork", "system-changed"]


def test_rule_id_is_case_insensitive():
    assert explain("b20").stdout.startswith("B20 (rule)")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("(rule B20)", ["B20"]),
        ("`system_changed`", ["system-changed"]),
        ("plain+overloaded@2", ["plain", "overloaded"]),
    ],
)
def test_names_can_be_pasted_from_a_report(text, names):
    assert explain(*names).exit_code == 0
    assert explain(text).stdout == explain(*text.split()).stdout == explain(*names).stdout


def test_unknown_name_is_a_usage_error_with_a_suggestion():
    result = explain("system-chnaged")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "system-changed" in result.stderr
