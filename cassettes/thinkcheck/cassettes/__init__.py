"""Record, replay, audit and compare Messages traffic, with the prefix check on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from thinkcheck.cassettes.interaction import CassetteError

if TYPE_CHECKING:
    from thinkcheck.cassettes._audit import AuditResult, audit
    from thinkcheck.cassettes.comparison.requests import diff_requests
    from thinkcheck.cassettes.comparison.results import Difference, RequestDiff
    from thinkcheck.cassettes.formats.conversion import Serializer, convert
    from thinkcheck.cassettes.server import CassetteServer, record, replay
    from thinkcheck.cassettes.vcrpy.integration import configure, use_cassette

__all__ = [
    "AuditResult",
    "CassetteError",
    "CassetteServer",
    "Difference",
    "RequestDiff",
    "Serializer",
    "audit",
    "configure",
    "convert",
    "diff_requests",
    "record",
    "replay",
    "use_cassette",
]


_EXPORTS_BY_MODULE = {
    "._audit": ("AuditResult", "audit"),
    ".comparison.requests": ("diff_requests",),
    ".comparison.results": ("Difference", "RequestDiff"),
    ".formats.conversion": ("Serializer", "convert"),
    ".server": ("CassetteServer", "record", "replay"),
    ".vcrpy.integration": ("configure", "use_cassette"),
}


def __getattr__(name: str) -> Any:
    """Import each export on first use, so that a command loads only what it needs."""
    for module_name, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(module_name, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
