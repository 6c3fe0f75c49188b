"""The source tree keeps the shape that docs/architecture.md describes. import-linter checks the imports."""

from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_thinkcheck_stays_a_namespace_package():
    assert not list(ROOT.glob("*/thinkcheck/__init__.py"))
