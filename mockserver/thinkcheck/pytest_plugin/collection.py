"""What a full collection shows to be left over: cassettes that no test uses, and baseline scopes of deleted tests.

Both follow from the collected tests, so a test that is skipped or fails still uses its cassette. A module that
exists but was not collected, such as one that `importorskip` skips, is not checked.
"""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypedDict

import pytest

_TEST_MODULE = re.compile(r"test_\w*|\w*_test")
_PARTIAL_STEM = re.compile(r".*\.partial(?:-\d+)?")


class Leftovers(TypedDict):
    """Plain data that an xdist worker can send."""

    cassettes: list[str]
    scopes: list[str]


def is_full_collection(config: pytest.Config) -> bool:
    """Return False if the command line names files or tests, or selects the tests that failed last time."""
    is_directory = ((config.invocation_params.dir / argument).is_dir() for argument in config.args)
    return not config.getoption("lf", False) and (config.args_source != config.ArgsSource.ARGS or all(is_directory))


def get_test_id(item: pytest.Item) -> str:
    """Return the node id, without the group that xdist may append to it."""
    return f"{item.parent.nodeid}::{item.name}" if item.parent else item.nodeid


def find_unused_cassettes(items: Sequence[pytest.Item]) -> list[Path]:
    """Return the cassettes in cassettes/MODULE/ that no marker selects, and that their module does not name."""
    modules = {item.path for item in items}
    candidates = [
        path
        for directory in {module.parent for module in modules}
        for path in directory.glob("cassettes/*/*.json")
        if _is_checked(_get_module(path), modules) and not _PARTIAL_STEM.fullmatch(path.stem)
    ]
    if not candidates:
        return []
    used_paths = set(_iter_used_paths(items))
    return sorted(path for path in candidates if path.resolve() not in used_paths and _is_unnamed_cassette(path))


def _get_module(cassette_path: Path) -> Path:
    return cassette_path.parents[2] / f"{cassette_path.parent.name}.py"


def _is_checked(module: Path, collected_modules: set[Path]) -> bool:
    return module in collected_modules or (bool(_TEST_MODULE.fullmatch(module.stem)) and not module.exists())


def _iter_used_paths(items: Iterable[pytest.Item]) -> Iterable[Path]:
    for item in items:
        markers = (marker for marker in item.iter_markers("thinkcheck") if "cassette" in marker.kwargs)
        cassette = next((marker.kwargs["cassette"] for marker in markers), None)
        if cassette is True or isinstance(cassette, str | os.PathLike):
            from thinkcheck.pytest_plugin.servers import get_cassette_path

            yield get_cassette_path(item, cassette).resolve()


def _is_unnamed_cassette(path: Path) -> bool:
    """A test may pass the file's name to `replay` itself. Another recorder's file is not a cassette."""
    from thinkcheck.cassettes.formats.files import check_is_cassette

    module = _get_module(path)
    try:
        check_is_cassette(path)
        return not (module.exists() and os.fsencode(path.name) in module.read_bytes())
    except ValueError, OSError:
        return False


def find_deleted_scopes(
    directory: Path, items: Sequence[pytest.Item], scopes: Iterable[str], get_scope: Callable[[pytest.Item], str]
) -> list[str]:
    """Return those of `scopes`, whose paths start at `directory`, whose test no longer exists.

    A scenario that this run omits still exists.
    """
    collected_modules = {path.resolve() for path in {item.path for item in items}}
    collected_scopes = set(map(get_scope, items))
    scenario_tests = {
        get_scope(item).partition("[")[0]
        for item in items
        if "thinkcheck_scenario" in getattr(item, "fixturenames", ())
    }
    deleted = []
    for scope in scopes:
        command_name, _, test_id = scope.partition(" ")
        if command_name == "pytest" and scope not in collected_scopes and scope.partition("[")[0] not in scenario_tests:
            module = (directory / test_id.partition("::")[0]).resolve()
            if module in collected_modules or not module.exists():
                deleted.append(scope)
    return deleted
