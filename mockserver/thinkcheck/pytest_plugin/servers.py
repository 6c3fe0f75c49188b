"""Create a test's mock or cassette server, and point the environment at it."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeIs

import pytest

from thinkcheck.mockserver import MockServer
from thinkcheck.mockserver.environment import get_environment_changes
from thinkcheck.pytest_plugin.options import CASSETTE_OPTIONS, get_options, get_scenario_parameter
from thinkcheck.replies.scenarios import THREE_TURN_LONG_CONVERSATION

if TYPE_CHECKING:
    from thinkcheck.cassettes import CassetteServer

_RECORDING_TESTS: pytest.StashKey[dict[Path, str]] = pytest.StashKey()


def create_server(item: pytest.Item) -> MockServer:
    options = get_options(item)
    options.pop("as_model", None)  # It is for vcrpy's cassettes.
    if scenario := get_scenario_parameter(item):
        # A test cannot be started again with a shorter loop, as a command can.
        options["scenario"] = THREE_TURN_LONG_CONVERSATION if scenario == "long-conversation" else scenario
    try:
        if options.get("cassette"):
            server: MockServer = _create_cassette_server(item, options)
        else:
            # A module's marker may have cassette options for only some of its tests.
            server = MockServer(**{name: value for name, value in options.items() if name not in CASSETTE_OPTIONS})
    except (TypeError, ValueError) as error:
        raise pytest.fail.Exception(f"Bad thinkcheck options: {error}", pytrace=False) from None
    server.archives_every_reset = True
    return server


def is_cassette_server(server: MockServer) -> TypeIs[CassetteServer]:
    """Unlike `isinstance`, this needs no import of the cassettes package."""
    return hasattr(server, "cassette")


@contextmanager
def patch_environment(server: MockServer) -> Iterator[None]:
    if is_cassette_server(server):
        changes = server.get_environment_changes()
    else:
        changes = get_environment_changes(server.url, os.environ) | server.build_scenario_variables(os.environ)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in changes.items():
            if value is None:
                patch.delenv(name)
            elif value != os.environ.get(name):
                patch.setenv(name, value)
        yield


def get_cassette_path(item: pytest.Item, cassette: Any) -> Path:
    """Resolve `True` to the test's name, a bare name to cassettes/MODULE/, and a path from the module's directory."""
    if cassette is True:
        test_name = item.nodeid.partition("::")[2].replace("::", ".")
        stem = re.sub(r"[^\w.\[\]-]", "-", test_name, flags=re.ASCII)[:150]
        # Tests whose names differ only in replaced characters must not share a file.
        suffix = "" if stem == test_name else f"-{zlib.crc32(test_name.encode(errors='replace')):08x}"
        cassette = f"{stem}{suffix}.json"
    is_bare = os.path.basename(cassette) == os.fspath(cassette)
    return item.path.parent.joinpath(*(("cassettes", item.path.stem) if is_bare else ()), cassette)


def _create_cassette_server(item: pytest.Item, options: dict[str, Any]) -> CassetteServer:
    from thinkcheck.cassettes import CassetteServer

    config, path = item.config, get_cassette_path(item, options["cassette"])
    mode = config.getoption("thinkcheck_record_mode") or options.get("record_mode", "none")
    upstream = (
        config.getoption("thinkcheck_upstream") or options.get("upstream") or config.getini("thinkcheck_upstream")
    )
    if not path.exists() and (mode == "none" or not upstream):
        hint = "--thinkcheck-record-mode=once" + ("" if upstream else " --thinkcheck-upstream=URL")
        pytest.fail(
            f"There is no cassette at {path}. Record it with {hint}. "
            "If this test needs none, mark it with `thinkcheck(cassette=False)`.",
            pytrace=False,
        )
    if mode == "all":
        recording_test = config.stash.setdefault(_RECORDING_TESTS, {}).setdefault(path, item.nodeid)
        if recording_test != item.nodeid:
            pytest.fail(f"{recording_test} has just recorded {path}. Give each test its own cassette.", pytrace=False)
    options.update(cassette=path, record_mode=mode, upstream=upstream, interface="pytest")
    return CassetteServer(**options)
