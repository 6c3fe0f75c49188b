"""A test's options, from its markers, its parameters and pyproject.toml."""

from dataclasses import fields
from typing import Any

import pytest

from thinkcheck.common.config_validation import check_keys
from thinkcheck.mockserver import MockServer
from thinkcheck.mockserver.configuration import Configuration, find_configuration
from thinkcheck.replies.options import list_history_sources

CASSETTE_OPTIONS = ("cassette", "record_mode", "upstream", "redact", "volatile")

_CONFIGURATION: pytest.StashKey[Configuration] = pytest.StashKey()
_SCENARIO_FIXTURE = "thinkcheck_scenario"
_REPLY_SOURCES = ("scenario", "cassette")


def get_options(item: pytest.Item) -> dict[str, Any]:
    """Return the options of pyproject.toml, overridden by those of the markers."""
    marker_options = _get_marker_options(item)
    try:
        check_keys(marker_options, [*(field.name for field in fields(MockServer)), *CASSETTE_OPTIONS, "as_model"])
        if "history" in marker_options:
            sources = list_history_sources(marker_options["history"])
            marker_options["history"] = [item.path.parent / path if isinstance(path, str) else path for path in sources]
    except (TypeError, ValueError) as error:
        raise pytest.fail.Exception(f"Bad thinkcheck options: {error}", pytrace=False) from None
    return _load_configuration(item.config).settings | marker_options


def get_scenario_parameter(item: pytest.Item) -> Any:
    """Return the value of `thinkcheck_scenario` for this test, or None."""
    callspec = getattr(item, "callspec", None)
    return callspec.params.get(_SCENARIO_FIXTURE) if callspec else None


def has_reply_source(item: pytest.Item) -> bool:
    """Return True if the test has a scenario or a cassette."""
    return bool(get_scenario_parameter(item)) or any(map(_get_marker_options(item).get, _REPLY_SOURCES))


def marker_starts_mock(item: pytest.Item) -> bool:
    """Return False if the marker only configures a vcrpy cassette, whose URLs the mock's URL would not match."""
    return has_reply_source(item) or not item.get_closest_marker("vcr")


def marker_expects_requests(item: pytest.Item) -> bool:
    """Return True if the test has a reply source, or a marker of its own that does not disable one."""
    return has_reply_source(item) or any(
        marker.name == "thinkcheck" and marker.kwargs.keys().isdisjoint(_REPLY_SOURCES) for marker in item.own_markers
    )


def parametrize_scenarios(metafunc: pytest.Metafunc) -> None:
    for marker in metafunc.definition.iter_markers("parametrize"):
        names = marker.args[0] if marker.args else marker.kwargs["argnames"]
        if _SCENARIO_FIXTURE in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return
    config, marked_scenario = metafunc.config, _get_marker_options(metafunc.definition).get("scenario")
    names, faults = config.getoption("thinkcheck_scenario") or (), config.getoption("thinkcheck_faults")
    scenarios = [marked_scenario] if marked_scenario else _load_configuration(config).select_scenarios(names, faults)
    metafunc.parametrize(_SCENARIO_FIXTURE, scenarios, indirect=True)


def _get_marker_options(item: pytest.Item) -> dict[str, Any]:
    """Merge the markers of the test, its class and its module. The nearest marker takes precedence."""
    options: dict[str, Any] = {}
    for marker in item.iter_markers("thinkcheck"):
        if marker.args:
            pytest.fail('The thinkcheck marker takes only keywords, such as tools=["lookup"].', pytrace=False)
        options = {**marker.kwargs, **options}
    return options


def _load_configuration(config: pytest.Config) -> Configuration:
    if _CONFIGURATION not in config.stash:
        try:
            config.stash[_CONFIGURATION] = find_configuration(config.rootpath)
        except ValueError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
    return config.stash[_CONFIGURATION]
