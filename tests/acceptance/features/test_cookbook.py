"""The cookbook's structure. tests/test_docs.py runs its examples."""

import re
import sys
from pathlib import Path

from thinkcheck.findings.causes import CAUSES

PAGE = (Path(__file__).parents[3] / "docs" / "cookbook.md").read_text("utf-8")
EXAMPLES = re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S)
ANCHORS = {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^## (.*)", PAGE, re.M)}


def test_examples_import_no_private_helper():
    packages = set(re.findall(r"^\s*(?:from|import) (\w+)", "".join(EXAMPLES), re.M))
    assert packages - sys.stdlib_module_names == {"anthropic", "pytest"}


def test_examples_use_mock_and_assert_intact():
    assert len(EXAMPLES) >= 10
    for example in EXAMPLES:
        assert re.search(r"^def test_\w+\(messages_api\):", example, re.M)
        assert example.endswith("    messages_api.assert_intact()\n")


def test_recipe_of_each_cause_exists():
    assert {cause.recipe for cause in CAUSES.values()} - {""} <= ANCHORS


def test_cited_causes_exist():
    cited_causes = set(re.findall(r"\(`([a-z-]+)`[,)]", PAGE))
    assert len(cited_causes) >= 20
    assert cited_causes <= CAUSES.keys()
