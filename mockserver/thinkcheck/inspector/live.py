"""The data of the live page, cached per workspace until its next request."""

import hashlib
import os
import threading
from weakref import WeakKeyDictionary

from cachetools import LRUCache
from msgspec import Raw

from thinkcheck.inspector.grid import Grid
from thinkcheck.inspector.views import RawExchange, ReportView, merge_report_gaps
from thinkcheck.pipeline.workspace import Workspace
from thinkcheck.wire.codec import encode_json

_MAX_CACHED_GRIDS = 3


class _WorkspaceCache:
    def __init__(self) -> None:
        # Distinguishes the revisions of this workspace from those before a reset or a restart.
        self.nonce = os.urandom(4).hex()
        self.revision: str | None = None
        self.view: ReportView
        self.encoded_section: bytes | None = None
        self.grids: LRUCache[int, Grid] = LRUCache(_MAX_CACHED_GRIDS)


class LiveViews:
    """Answers the live page from a cache per workspace. The methods can be slow, so call them in a thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._caches: WeakKeyDictionary[Workspace, _WorkspaceCache] = WeakKeyDictionary()

    def get_overview(self, workspaces: dict[str, Workspace], known_revision: str) -> dict[str, object]:
        """Return the current revision, and a section for each of `workspaces` unless it equals `known_revision`."""
        with self._lock:
            caches = {name: self._refresh_cache(workspace) for name, workspace in workspaces.items()}
            revisions = [(name, cache.revision) for name, cache in caches.items()]
            revision = hashlib.sha256(repr(revisions).encode()).hexdigest()[:16]
            if revision == known_revision:
                return {"revision": revision}
            sections = []
            for name, cache in caches.items():
                cache.encoded_section = cache.encoded_section or encode_json(cache.view.build_section(name))
                sections.append(Raw(cache.encoded_section))
            gaps = merge_report_gaps([cache.view.report.gaps for cache in caches.values()])
            return {"revision": revision, "sections": sections, "not_exercised": gaps}

    def get_conversation(self, workspace: Workspace, number: int) -> Raw:
        with self._lock:
            cache = self._refresh_cache(workspace)
            detail, cache.grids[number] = cache.view.build_conversation(number, cache.grids.pop(number, None))
            return Raw(encode_json(detail))

    def get_raw_exchange(self, workspace: Workspace, number: int) -> RawExchange | None:
        with self._lock:
            return self._refresh_cache(workspace).view.build_raw_exchange(number)

    def _refresh_cache(self, workspace: Workspace) -> _WorkspaceCache:
        """Return the cache of `workspace`, with a new view if there has been traffic since the last call."""
        cache = self._caches.get(workspace) or self._caches.setdefault(workspace, _WorkspaceCache())
        with workspace.lock:
            counts = workspace.journal.request_count, len(workspace.ledger.notes)
            revision = f"{cache.nonce}{counts}" if any(counts) else ""
            if revision != cache.revision:
                cache.view = ReportView(workspace.build_report(), workspace)
                cache.revision, cache.encoded_section = revision, None
        return cache
