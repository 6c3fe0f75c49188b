"""Find the reply to a request that was logged without one: it is in the history of a later request.

A wrong link is a false alarm, so the evidence is used from the strongest to the weakest, and each request is linked
at most once:

1. The later request has the same `system`, `tools` and messages before the turn.
2. It has the same messages before the turn. If conversations with several `system` prompts start that way, as with a
   greeting and a prompt for each customer, the two prompts must also share a word that the others lack.
3. Both have the same earlier signature or `conversation_id`.
4. Their prompts are similar, or the log has no other candidate. This needs a log that is otherwise complete.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from difflib import SequenceMatcher
from itertools import islice
from typing import NamedTuple

from thinkcheck.cassettes.logs.records import LINKED_TURN_COUNT, Record, Turn
from thinkcheck.common.text import count_common_prefix

_MAX_CANDIDATES = 16
_MIN_SIMILARITY = 0.5
_MIN_DISTINCTIVE_WORDS = 3

# Returns the words of the message at an index of a request, or of its `system` for None.
type WordLoader = Callable[[Record, int | None], set[str]]


class Link(NamedTuple):
    """The reply to a request is `turn` of the request `successor`."""

    successor: Record
    turn: Turn


def find_new_turn(previous: list[Turn], current: list[Turn]) -> Turn | None:
    """Return the turn of `current` that directly follows those of `previous`, some of which may have been edited."""
    shared = {turn.signature for turn in previous} & {turn.signature for turn in current} - {0}
    old, new = ([t.signature if t.signature in shared else t.content for t in turns] for turns in (previous, current))
    old_end = new_end = head = count_common_prefix(old, new)
    if blocks := SequenceMatcher(None, old[head:], new[head:]).get_matching_blocks()[:-1]:
        old_end, new_end = head + blocks[-1].a + blocks[-1].size, head + blocks[-1].b + blocks[-1].size
    candidates = [turn for turn in current[new_end:] if turn.signature not in shared]
    edited_count = len(old) - old_end
    if edited_count < len(candidates):
        return candidates[edited_count]
    return candidates[-1] if candidates and candidates[-1].signature else None


class ReplyLinker:
    """Links `records`, which are in the order of the log unless `is_ordered` is False."""

    def __init__(self, records: list[Record], load_words: WordLoader, *, is_ordered: bool, as_model: bool) -> None:
        """With `as_model`, a turn without thinking is linked as one with thinking is."""
        self.links: dict[Record, Link] = {}
        self._records, self._load_words = records, load_words
        self._is_ordered, self._as_model = is_ordered, as_model
        # The identities of the turns whose request is known.
        self._known = {key for record in records for key in (*record.issued, record.reply)}
        if not any(record.lacks_reply for record in records):
            return
        # A turn without thinking has no signature to identify it, and may be a signed one that lost its thinking.
        self._signed_turns = {hash((t.prefix, t.content)) for record in records for t in record.turns if t.signature}
        self._link_equal_prefixes(True, self._list_newest_turn, may_follow=False)
        self._link_equal_prefixes(True, self._list_unknown_turns, may_follow=True)
        self._link_equal_prefixes(True, self._list_unsigned_turns, may_follow=True)
        self._link_equal_prefixes(False, self._list_newest_turn, may_follow=not is_ordered)
        self._link_equal_prefixes(False, self._list_unsigned_turns, may_follow=not is_ordered)
        self._link_conversations()
        self._link_similar_prompts()

    def iter_unknown_keys(self) -> Iterator[int]:
        """Yield the signatures and thread ids that the records use, and whose origin they do not show."""
        for record in self._records:
            keys = (record.previous_id, *(turn.signature for turn in record.turns))
            yield from (key for key in keys if key and key not in self._known)

    def _add_link(self, index: int, successor: Record, turn: Turn) -> None:
        self.links[self._records[index]] = Link(successor, turn)
        self._known.add(turn.identity)

    def _is_unknown(self, turn: Turn) -> bool:
        return bool(turn.identity if self._as_model else turn.signature) and turn.identity not in self._known

    def _index_unlinked(self, get_keys: Callable[[Record], Iterable[int]]) -> dict[int, list[int]]:
        """Return the indexes of the records that still lack their reply, by each of their keys."""
        indexes: defaultdict[int, list[int]] = defaultdict(list)
        for index, record in enumerate(self._records):
            for key in get_keys(record) if record.lacks_reply and record not in self.links else ():
                indexes[key].append(index)
        return indexes

    def _list_unknown_turns(self, record: Record) -> list[Turn]:
        return [turn for turn in record.turns if turn.signature and turn.signature not in self._known]

    def _list_newest_turn(self, record: Record) -> list[Turn]:
        """The request of an older turn of unknown origin is more likely missing than one with an equal prompt."""
        return [turn for turn in record.get_last_turns(1) if turn.signature and turn.signature not in self._known]

    def _list_unsigned_turns(self, record: Record) -> list[Turn]:
        return [turn for turn in record.turns if hash((turn.prefix, turn.content)) not in self._signed_turns]

    def _link_equal_prefixes(
        self, compares_root: bool, list_turns: Callable[[Record], list[Turn]], *, may_follow: bool
    ) -> None:
        """Link each turn to the nearest request with the same prefix, which precedes it unless `may_follow`."""

        def get_key(record: Record, prefix: int) -> int:
            return hash((record.conversation_id, compares_root and record.root, prefix))

        unlinked = self._index_unlinked(lambda record: [get_key(record, record.prefix)])
        linked = {hash((get_key(record, record.prefix), link.turn.content)) for record, link in self.links.items()}
        # For each key, a request of each `system` and `tools` whose conversation has kept them.
        unchanged: defaultdict[int, dict[int, Record]] = defaultdict(dict)
        for record, link in () if compares_root else self.links.items():
            if record.root == link.successor.root:
                unchanged[get_key(record, record.prefix)][record.root] = record
        for index, record in enumerate(self._records if unlinked else ()):
            for turn in list_turns(record):
                key = get_key(record, turn.prefix)
                candidates = unlinked.get(key)
                if not candidates or (not turn.signature and hash((key, turn.content)) in linked):
                    continue
                count = bisect_left(candidates, index)
                nearest = candidates[max(0, count - _MAX_CANDIDATES) : count][::-1]
                nearest += candidates[count : count + _MAX_CANDIDATES] if may_follow else []
                if len(others := unchanged.get(key, {})) > 1 and record.root not in others:
                    nearest = self._select_related_systems(nearest, record, others.values())
                if nearest:
                    del candidates[bisect_left(candidates, nearest[0])]
                    self._add_link(nearest[0], record, turn)
                    linked.add(hash((key, turn.content)))

    def _select_related_systems(self, indexes: list[int], record: Record, others: Iterable[Record]) -> list[int]:
        """Return those of `indexes` whose `system` shares with that of `record` a word which `others` lack."""
        common_words = (self._load_words(other, None) for other in islice(others, _MAX_CANDIDATES))
        words = self._load_words(record, None).difference(*common_words)
        return [index for index in indexes if not words.isdisjoint(self._load_words(self._records[index], None))]

    def _list_conversation_keys(self, record: Record) -> set[int]:
        keys = [turn.identity if self._as_model else turn.signature for turn in record.turns]
        return {record.conversation_id, *[key for key in keys if key][-LINKED_TURN_COUNT:]} - {0}

    def _list_candidates(self, indexes: list[int], index: int) -> list[int]:
        """Return those of `indexes` that are near `index` and may precede it."""
        count = bisect_left(indexes, index)
        nearest = indexes[max(0, count - _MAX_CANDIDATES) : count if self._is_ordered else count + _MAX_CANDIDATES]
        return [other for other in nearest if other != index and self._records[other] not in self.links]

    def _link_conversations(self) -> None:
        unlinked = self._index_unlinked(self._list_conversation_keys)
        for index, record in enumerate(self._records if unlinked else ()):
            turns = record.turns
            if not any(map(self._is_unknown, turns)):
                continue
            keys, identities = self._list_conversation_keys(record), set(record.identities)
            ranks = {
                other: (len(identities.intersection(self._records[other].identities)), other < index, other)
                for other in {other for key in keys for other in self._list_candidates(unlinked.get(key, []), index)}
                if self._records[other].conversation_id == record.conversation_id
            }
            for other in sorted(ranks, key=ranks.__getitem__, reverse=True):
                if (turn := find_new_turn(self._records[other].turns, turns)) and self._is_unknown(turn):
                    self._add_link(other, record, turn)
                    break

    def _link_similar_prompts(self) -> None:
        unlinked, seen = self._index_unlinked(lambda record: [record.conversation_id]), set(self._known)
        links: dict[int, Link] = {}
        # Positive if the requests that start in mid-conversation are better explained by edits than by missing ones.
        balance = 0
        for index, record in enumerate(self._records if unlinked else ()):
            turns = [turn for turn in record.turns if turn.identity and (turn.signature or self._as_model)]
            identities = {turn.identity for turn in turns}
            if identities and seen.isdisjoint(identities):
                candidates = self._list_candidates(unlinked.get(record.conversation_id, []), index)
                candidates = [other for other in candidates if other not in links and len(turns) == 1]
                weights = {other: self._weigh_link(other, index, turns[0], len(candidates)) for other in candidates}
                best = max(reversed(weights), key=weights.__getitem__, default=None)
                if best is not None and weights[best]:
                    links[best] = Link(record, turns[0])
                balance += (best is not None and int(weights[best])) or -1
            seen |= identities
        for other, link in links.items() if balance > 0 else ():
            self._add_link(other, *link)

    def _weigh_link(self, other: int, index: int, turn: Turn, candidate_count: int) -> float:
        """Return 0 unless `turn` of the record `index` may answer the record `other`, and otherwise at least 1."""
        request, successor = self._records[other], self._records[index]
        previous_turns = request.turns
        was_declined = request.prefix == turn.prefix and [turn] == successor.get_last_turns(1)  # By its `system`.
        if was_declined or find_new_turn(previous_turns, successor.turns) != turn:
            return 0
        old, new = self._load_words(request, -1), self._load_words(successor, turn.message_index - 1)
        if old == new and len(old) >= _MIN_DISTINCTIVE_WORDS:
            return 2
        similarity = len(old & new) / max(1, min(len(old), len(new)))
        if similarity >= _MIN_SIMILARITY and not any(previous.identity for previous in previous_turns):
            return 1 + similarity / 2
        is_adjacent = other == index - 1 or not self._is_ordered
        return int(candidate_count == 1 and is_adjacent and request.root == successor.root)
