"""The Python examples in the documentation of release 0.1.0 still run.

`v0_1/docs/PAGE_N.py` is the page's Nth example, and `v0_1/helpers/` has the modules that the examples import.
Never edit them. A deliberate incompatibility needs an upgrade step in CHANGELOG.md and an entry in `INCOMPATIBLE`.
"""

import importlib
import runpy
from pathlib import Path

import pytest

RELEASE_DIRECTORY = Path(__file__).parent / "v0_1"
EXAMPLE_PATHS = sorted((RELEASE_DIRECTORY / "docs").glob("*.py"))
INCOMPATIBLE = {
    "cookbook_12": "A changed MCP tool list no longer fails blocks of Opus 5.5 (B29); the example expects a 400.",
    "cookbook_23": "A report names every independent change; the example changes two things and expects one finding.",
}


def create_parameter(path):
    reason = INCOMPATIBLE.get(path.stem)
    marks = [pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)] if reason else []
    return pytest.param(path, id=path.stem, marks=marks)


@pytest.mark.parametrize("path", [create_parameter(path) for path in EXAMPLE_PATHS])
def test_released_example_runs(path, pytester):
    source = path.read_text("utf-8")
    if "\ndef test_" not in source:
        runpy.run_path(path)
        return
    pytester.makepyfile(source)
    result = pytester.runpytest_inprocess("-p", "no:asyncio")
    assert result.ret == 0
    assert result.parseoutcomes()["passed"]


def test_all_released_examples_are_stored():
    assert len(EXAMPLE_PATHS) == 43


@pytest.mark.parametrize("module_name", ["agent", "cookbook"])
def test_examples_import_released_helpers(module_name):
    assert Path(importlib.import_module(module_name).__file__).parent == RELEASE_DIRECTORY / "helpers"
