"""A dictionary with a memory budget."""

from collections.abc import Hashable

# An estimate of the memory that an entry needs besides its text.
ENTRY_BYTES = 1024


class GenerationCache[K: Hashable, V]:
    """A cache of two generations of at most `budget` bytes each, so that a hit is one lookup in `recent`."""

    __slots__ = ("_budget", "_older", "_size", "recent")

    def __init__(self, budget: int) -> None:
        self._budget, self._size = budget, 0
        self.recent: dict[K, V] = {}
        self._older: dict[K, V] = {}

    def get(self, key: K, size: int) -> V | None:
        value = self.recent.get(key)
        if value is None and (value := self._older.get(key)) is not None:
            self.put(key, value, size)
        return value

    def put(self, key: K, value: V, size: int) -> V:
        size += ENTRY_BYTES
        if size <= self._budget:
            if self._size + size > self._budget:
                self._older, self.recent, self._size = self.recent, {}, 0
            self.recent[key] = value
            self._size += size
        return value
