"""Keep interactions out of memory between indexing and checking."""

import os
import pickle
from array import array
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

from thinkcheck.cassettes.interaction import CassetteError, Interaction, SplitBody, select_new_values
from thinkcheck.common.text import count_common_prefix
from thinkcheck.pipeline.cache import GenerationCache

_MEMORY_BYTES = 32 << 20
_MAX_KNOWN_VALUES = 200_000


class _Messages(NamedTuple):
    values: list[bytes]
    offsets: array[int]


class InteractionStore:
    """Stores each message once, although every request repeats its history. It spills to a file without a name."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        self._offsets_by_hash: dict[int, int] = {}
        self._values: GenerationCache[int, bytes] = GenerationCache(_MEMORY_BYTES)
        # The messages that were last added and last loaded. The next request of a conversation extends them.
        self._added = self._loaded = _Messages([], array("q"))

    def close(self) -> None:
        self._file.close()

    def start_source(self) -> None:
        """Make `add_interaction` return every value as new once more."""
        self._offsets_by_hash.clear()
        self._added = _Messages([], array("q"))

    def add_interaction(self, interaction: Interaction) -> tuple[int, list[bytes]]:
        """Return the key of `interaction`, and those messages and fields of its request that were not yet stored."""
        body, offsets = interaction.request_body, self._offsets_by_hash
        if not isinstance(body, SplitBody):
            return self._write_value((interaction, None)), []
        if len(offsets) > _MAX_KNOWN_VALUES:
            offsets.clear()
        count = count_common_prefix(self._added.values, body.messages)
        new_values = select_new_values(body, count, offsets)
        offsets.update((hash(value), self._write_value(value)) for value in new_values)
        new_offsets = array("q", map(offsets.__getitem__, map(hash, body.messages[count:])))
        self._added = _Messages(body.messages, self._added.offsets[:count] + new_offsets)
        fields = {
            name: self._added.offsets if isinstance(value, list) else offsets[hash(value)]
            for name, value in body.fields.items()
        }
        return self._write_value((replace(interaction, request_body=None), fields)), new_values

    def get_interaction(self, key: int) -> Interaction:
        stored: tuple[Interaction, dict[str, Any] | None] = self._read_value(key)
        interaction, fields = stored
        if fields is not None:
            for name, offsets in fields.items():
                fields[name] = self._load_messages(offsets) if isinstance(offsets, array) else self._get_value(offsets)
            interaction.request_body = SplitBody(fields)
        return interaction

    def _load_messages(self, offsets: array[int]) -> list[bytes]:
        count = count_common_prefix(self._loaded.offsets, offsets)
        self._loaded = _Messages([*self._loaded.values[:count], *map(self._get_value, offsets[count:])], offsets)
        return self._loaded.values

    def _get_value(self, offset: int) -> bytes:
        if cached := self._values.recent.get(offset):
            return cached
        value: bytes = self._read_value(offset)
        return self._values.put(offset, value, len(value))

    def _write_value(self, value: object) -> int:
        try:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(pickle.dumps(value))
        except OSError as error:
            raise CassetteError(f"a temporary file cannot be written ({error.strerror}); set TMPDIR") from None
        return offset

    def _read_value(self, offset: int) -> Any:
        self._file.seek(offset)
        return pickle.load(self._file)
