"""`Log`: the records that are checked together, and `LogIndex`, which builds and links them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from thinkcheck.cassettes.formats.ordering import sort_by_dependency, sort_by_timestamp
from thinkcheck.cassettes.interaction import Interaction, SplitBody, split_body
from thinkcheck.cassettes.logs.linking import Link, ReplyLinker
from thinkcheck.cassettes.logs.records import Record, RecordBuilder, iter_used_keys
from thinkcheck.cassettes.logs.store import InteractionStore
from thinkcheck.cassettes.normalization import NormalizationDetector, RecorderNormalizations
from thinkcheck.pipeline.cache import ConversationCache
from thinkcheck.wire.codec import JSON


@dataclass(slots=True, eq=False)
class Log:
    """One file, or several that share conversations."""

    # The file, or the directory that contains all of them.
    path: Path
    records: list[Record] = field(default_factory=list)
    normalizations: RecorderNormalizations = field(default_factory=RecorderNormalizations)
    # A description of each record that was skipped, other than a truncated last one.
    skipped_records: list[str] = field(default_factory=list)
    is_truncated: bool = False
    is_cassette: bool = False
    # Whether `records` are in the order in which they were sent.
    is_ordered: bool = True


class LogIndex:
    """Stores the interactions of all logs of one audit, until the end of its `with` block."""

    def __init__(self, *, as_model: bool = False) -> None:
        self.cache, self.store = ConversationCache(), InteractionStore()
        self._builder, self.as_model = RecordBuilder(self.cache), as_model

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.store.close()

    def build_log(self, path: Path, interactions: Iterable[tuple[Path, int, Interaction]]) -> Log:
        """Index `interactions`, each of which is preceded by its file and line number."""
        detector, records = NormalizationDetector(), []
        self.store.start_source()
        for source, line, interaction in interactions:
            interaction = replace(
                interaction, request_body=split_body(interaction.request_body) or interaction.request_body
            )
            key, new_values = self.store.add_interaction(interaction)
            detector.add_interaction(interaction, new_values)
            records.append(self._builder.build_record(interaction, key, source, line))
        return Log(path, sort_by_timestamp(records), detector.get_normalizations())

    def link_replies(self, log: Log) -> ReplyLinker:
        is_ordered = log.is_ordered and not _is_shuffled(log.records)
        return ReplyLinker(log.records, self._load_words, is_ordered=is_ordered, as_model=self.as_model)

    def load_reply(self, link: Link) -> list[JSON]:
        """Return the content of the turn that `link` refers to."""
        return self._builder.load_turn(self._load_body(link.successor), link.turn)

    def _load_body(self, record: Record) -> SplitBody:
        return self._builder.decode_body(self.store.get_interaction(record.key)) or SplitBody({})

    def _load_words(self, record: Record, message_index: int | None) -> set[str]:
        body = self._load_body(record)
        if message_index is None:
            texts = [body.other_fields.get("system", b"").decode(errors="replace")]
        else:
            message = self._builder.parse_message(body.messages[message_index]) if body.messages else None
            blocks = message.blocks if message else []
            texts = [str(block.get("text") or block.get("content") or "") for block in blocks]
        return set(re.findall(r"\w+", " ".join(texts)))


def _is_shuffled(records: list[Record]) -> bool:
    """Return True if conversations shrink too often for rewinds, as in an export that lists the newest line first."""
    lengths: dict[int, int] = {}
    shrink_count = growth_count = 0
    for record in records:
        if record.timestamp is None and (key := next(filter(None, record.identities), 0)):
            length = len(record.packed_turns)
            shrink_count += length < lengths.get(key, length)
            growth_count += length > lengths.get(key, length)
            lengths[key] = length
    return shrink_count > max(1, growth_count / 2)


def order_records(records: list[Record], links: dict[Record, Link], *, as_model: bool = False) -> list[Record]:
    """Return `records` with each request after those whose replies it contains.

    With `as_model`, a reply without thinking counts too. Of several requests with that reply, the first is its origin.
    """
    issued = {record: [*record.issued] for record in records}
    reply_keys: set[int] = set()
    for record in records:
        if link := links.get(record):
            issued[record].append(link.turn.signature)
        if as_model and (content := link.turn.content if link else record.reply):
            keys = {content ^ record.prefix, content ^ record.prefix ^ record.root} - reply_keys
            issued[record] += keys
            reply_keys |= keys

    def iter_used(record: Record) -> Iterator[int]:
        yield from iter_used_keys(record)
        for turn in record.get_last_turns(1) if as_model else ():
            key = turn.content ^ turn.prefix
            yield key ^ record.root if key ^ record.root in reply_keys else key

    return sort_by_dependency(records, issued.__getitem__, iter_used)


def group_conversations(records: list[Record], links: dict[Record, Link]) -> list[list[int]]:
    """Return the indexes of `records` in groups, so that no conversation spans two groups."""

    def iter_keys(record: Record) -> Iterator[int]:
        yield from (*record.issued, *iter_used_keys(record), record.conversation_id)
        # These link a turn that has lost its thinking, or never had any.
        turns = record.get_last_turns(2) + ([links[record].turn] if record in links else [])
        for turn in turns:
            yield from (turn.identity, turn.identity and turn.content, turn.prefix ^ turn.content)
        if record.reply:
            yield from (record.prefix ^ record.reply, record.reply if record.has_distinctive_reply else 0)

    return group_by_shared_keys(filter(None, iter_keys(record)) for record in records)


def group_by_shared_keys(key_lists: Iterable[Iterable[object]]) -> list[list[int]]:
    """Return the indexes of `key_lists` in groups, so that two lists with a common key are in the same group."""
    parents: list[int] = []
    first_indexes: dict[object, int] = {}

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for index, keys in enumerate(key_lists):
        parents.append(index)
        for other in {first_indexes.setdefault(key, index) for key in keys}:
            parents[find_root(index)] = find_root(other)
    groups: dict[int, list[int]] = {}
    for index in range(len(parents)):
        groups.setdefault(find_root(index), []).append(index)
    return list(groups.values())
