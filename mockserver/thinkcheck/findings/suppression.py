"""Decide from the rest of a conversation whether a request was auxiliary, such as one for a title."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property

from thinkcheck.findings import causes
from thinkcheck.findings.diagnosis.fixes import Fix, replace_fix
from thinkcheck.findings.records import Evidence, Exchange, IssuedReply, Observation, ReplyMatch, Suspicion

_SYSTEM_AND_TOOLS_CAUSES = (causes.SYSTEM_CHANGED.name, causes.TOOLS_CHANGED.name)


class _ConversationTree:
    """The answered requests of one conversation, by the replies that they resent. It visits a shared match once."""

    def __init__(self, exchanges: list[Exchange]) -> None:
        self._exchanges: defaultdict[ReplyMatch | None, list[Exchange]] = defaultdict(list)
        self._children: defaultdict[ReplyMatch | None, list[ReplyMatch]] = defaultdict(list)
        # The matches of each unmodified reply, each with the number of the last request that has it. Latest first.
        self._matches: defaultdict[IssuedReply, list[tuple[int, ReplyMatch]]] = defaultdict(list)
        # The number of the last request with each `system` and `tools`.
        self.last_numbers: dict[tuple[bytes, bytes], int] = {}
        visited: set[ReplyMatch] = set()
        for exchange in reversed(exchanges):
            assert exchange.reply
            self.last_numbers.setdefault(_get_root_key(exchange.reply), exchange.number)
            self._exchanges[match := exchange.last_match].append(exchange)
            while match and match not in visited:
                visited.add(match)
                self._children[match.previous].append(match)
                if match.returned is None or not match.reply.thinking_count:
                    self._matches[match.reply.get_copy(exchange.conversation)].append((exchange.number, match))
                match = match.previous

    def is_resent_after(self, reply: IssuedReply, number: int) -> bool:
        return bool(matches := self._matches[reply]) and matches[0][0] > number

    def iter_resending_exchanges(self, reply: IssuedReply) -> Iterator[Exchange]:
        """Yield the requests that resent `reply` unmodified."""
        pending = [match for _, match in self._matches[reply]]
        while pending:
            yield from self._exchanges[match := pending.pop()]
            pending += self._children[match]


class SuppressionFilter:
    """Evaluates the observations of one request against the other `exchanges` of its conversation."""

    def __init__(self, exchanges: list[Exchange], conversations_with_kept_turn: Collection[int]) -> None:
        self._exchanges = exchanges
        self._conversations_with_kept_turn = conversations_with_kept_turn
        self._trees: dict[int, _ConversationTree] = {}

    @cached_property
    def _answered_exchanges(self) -> dict[int, list[Exchange]]:
        by_conversation: defaultdict[int, list[Exchange]] = defaultdict(list)
        for exchange in self._exchanges:
            if exchange.reply:
                by_conversation[exchange.conversation].append(exchange)
        return by_conversation

    def _get_tree(self, exchange: Exchange) -> _ConversationTree:
        if (conversation := exchange.conversation) not in self._trees:
            self._trees[conversation] = _ConversationTree(self._answered_exchanges[conversation])
        return self._trees[conversation]

    def _are_resent_later(self, replies: list[IssuedReply], exchange: Exchange) -> bool:
        return all(self._get_tree(exchange).is_resent_after(reply, exchange.number) for reply in replies)

    def should_suppress(self, exchange: Exchange, observation: Observation) -> bool:
        """Return True if `exchange` ends its branch, and another branch shows that it was an auxiliary request."""
        if not observation.affected_replies or (exchange.reply and exchange.reply.was_continued):
            return False
        if self._are_resent_later(observation.affected_replies, exchange):
            return True
        is_summary = exchange.reply is not None and exchange.reply.was_quoted
        if not is_summary and any(reply.model == exchange.model for reply in observation.affected_replies):
            return False
        # Earlier requests on the same branch do not count as another branch.
        ancestors = {reply.exchange.prefix_digest for reply in exchange.iter_ancestor_replies()}
        tree = self._get_tree(exchange)
        return all(
            any(other.prefix_digest not in ancestors for other in tree.iter_resending_exchanges(reply))
            for reply in observation.affected_replies
        )

    def refine_fixes(self, exchange: Exchange, observation: Observation) -> Observation:
        """Return `observation` with the fix for an auxiliary request, if another branch kept `system` and `tools`."""
        reply = exchange.parent_reply
        if reply and reply.is_saved:
            return observation._replace(evidence=list(map(_use_release_fix, observation.evidence)))
        if not reply or all(evidence.cause.name not in _SYSTEM_AND_TOOLS_CAUSES for evidence in observation.evidence):
            return observation
        tree = self._get_tree(exchange)
        if tree.last_numbers.get(_get_root_key(reply), 0) <= exchange.number or not any(
            other.number > exchange.number
            and other.reply
            and other.reply.snapshot.has_same_system_and_tools(reply.snapshot)
            # A request that continues this one, or repeats its messages, is no separate branch.
            and all(ancestor is not exchange.reply for ancestor in other.iter_ancestor_replies())
            and other.last_block_digest != exchange.last_block_digest
            for other in tree.iter_resending_exchanges(reply)
        ):
            return observation
        return observation._replace(evidence=list(map(_use_auxiliary_fix, observation.evidence)))

    def is_undecided(self, exchange: Exchange, suspicion: Suspicion) -> bool:
        """Return True unless the rest of the conversation shows that `suspicion` is no loss."""
        if suspicion.category == "stop":
            return not all(reply.was_stopped for reply in suspicion.replies)
        if suspicion.category == "resume":
            return True
        if exchange.conversation in self._conversations_with_kept_turn or not exchange.reply:
            return False
        if self._are_resent_later(suspicion.replies, exchange):
            return False
        reply = suspicion.replies[-1]
        has_same_root = exchange.reply.snapshot.has_same_system_and_tools(reply.snapshot)
        if (has_same_root and reply.model == exchange.model) or exchange.reply.was_continued:
            return True
        # An auxiliary request ends its branch, in a conversation that has shown that it resends thinking.
        return not any(ancestor.was_resent for ancestor in exchange.iter_ancestor_replies())


def _get_root_key(reply: IssuedReply) -> tuple[bytes, bytes]:
    root = reply.snapshot.state.root
    return root.system_digest, root.tools_digest


def _use_release_fix(evidence: Evidence) -> Evidence:
    """Any other change to a saved conversation is made by the code that loads it."""
    if evidence.cause.name in _SYSTEM_AND_TOOLS_CAUSES:
        return replace_fix(evidence, Fix.NEW_RELEASE)
    fix = f"load a saved conversation exactly as it was sent, whichever release saved it: {evidence.cause.fix}"
    return replace_fix(evidence, (fix, Fix.NEW_RELEASE[1]))


def _use_auxiliary_fix(evidence: Evidence) -> Evidence:
    return replace_fix(evidence, Fix.AUXILIARY_REQUEST) if evidence.cause.name in _SYSTEM_AND_TOOLS_CAUSES else evidence
