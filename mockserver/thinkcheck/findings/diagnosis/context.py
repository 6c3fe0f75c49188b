"""The issued replies that one request contains, and how each of them was modified."""

from collections.abc import Iterator
from functools import cached_property

from thinkcheck.binding.check import Account
from thinkcheck.binding.history import History
from thinkcheck.findings.diagnosis.fixes import Fix, replace_fix
from thinkcheck.findings.diagnosis.reply import MatchedReply, diff_reply, get_thinking_category, is_cut_after_thinking
from thinkcheck.findings.records import Evidence, ReplyMatch
from thinkcheck.findings.reply_index import ReplyIndex
from thinkcheck.wire.request import Request


class DiagnosisContext:
    """Matches `history` against `reply_index`. A turn is an assistant turn that matches an issued reply."""

    def __init__(self, request: Request, history: History, account: Account, reply_index: ReplyIndex) -> None:
        self.request, self.history, self.account, self.reply_index = request, history, account, reply_index
        self.cursor = reply_index.match_replies(history.snapshot)
        last_match = self.cursor.last_match
        self.conversation = reply_index.select_conversation(last_match.reply) if last_match else 0
        self._turns_by_match: dict[ReplyMatch, MatchedReply] = {}
        self.last_turn = self._get_turn(last_match) if last_match else None
        modified_turns = []
        match = last_match and last_match.last_modified
        while match:
            if match.reply.thinking_count or match.reply.blocks[0].kind == "compaction":
                modified_turns.append(self._get_turn(match))
            match = match.previous_modified
        categories = {get_thinking_category(ref.block) for ref in history.thinking_blocks} if modified_turns else set()
        self.reply_diffs = {turn: diff_reply(turn, categories, request.model.name) for turn in reversed(modified_turns)}
        # The turns whose changes are already reported as the cause of a rejection or of stale blocks.
        self.explained_turns: set[MatchedReply] = set()
        # The paths of the fields that were repaired to build `history`.
        self.repaired_paths: list[str] = []

    def _get_turn(self, match: ReplyMatch) -> MatchedReply:
        if match not in self._turns_by_match:
            self._turns_by_match[match] = MatchedReply(match, self.conversation, self.history.snapshot)
        return self._turns_by_match[match]

    def iter_turns_reversed(self) -> Iterator[MatchedReply]:
        return map(self._get_turn, self.cursor.last_match.iter_reversed() if self.cursor.last_match else ())

    @cached_property
    def turns(self) -> list[MatchedReply]:
        return list(self.iter_turns_reversed())[::-1]

    def get_turns_at(self, message_index: int) -> list[MatchedReply]:
        matches = self.cursor.last_match.iter_reversed() if self.cursor.last_match else ()
        return [self._get_turn(match) for match in matches if match.message <= message_index <= match.end_message][::-1]

    def find_turns_sharing_message(self) -> list[tuple[MatchedReply, MatchedReply]]:
        """Return each pair of successive turns of which the second starts in the message that ends the first."""
        pairs, match = [], self.cursor.last_match
        while match and (previous := match.previous):
            if previous.end_message == match.message:
                pairs.append((self._get_turn(previous), self._get_turn(match)))
            match = previous
        return pairs[::-1]

    def explain_changes_at(self, message_index: int) -> list[Evidence]:
        """Return the changes to the replies in the message at `message_index`, and mark those as explained."""
        turns = [turn for turn in self.get_turns_at(message_index) if turn in self.reply_diffs]
        self.explained_turns.update(turns)
        changes = [evidence for turn in turns for evidence in self.reply_diffs[turn].evidence]
        if any(turn.reply.is_interrupted or is_cut_after_thinking(turn) for turn in turns):
            return [replace_fix(evidence, Fix.INCOMPLETE_REPLY) for evidence in changes[:1]]
        return changes
