"""A cassette prepared for replay: its signatures bound, and its replies indexed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from thinkcheck.binding.history import History
from thinkcheck.cassettes import matching
from thinkcheck.cassettes.decoding import RecordedResponse
from thinkcheck.cassettes.interaction import Interaction
from thinkcheck.cassettes.reconciliation import InteractionResult, RecordingChecker, is_request_error
from thinkcheck.cassettes.signatures import SignatureTable
from thinkcheck.cassettes.volatile import VolatileMask
from thinkcheck.findings.records import IssuedReply
from thinkcheck.pipeline.analysis import RequestAnalysis
from thinkcheck.pipeline.options import PipelineOptions
from thinkcheck.pipeline.workspace import SharedState, Workspace
from thinkcheck.wire import betas
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.request import Request


@dataclass(slots=True, eq=False)
class CassetteEntry:
    """One recorded exchange."""

    number: int
    interaction: Interaction
    # None unless it is a Messages request.
    response: RecordedResponse | None = None
    # These are not part of a key: the preceding thinking block, the form of the reply, and its transformations.
    previous_block_id: bytes | None = None
    streamed: bool = False
    platform: str = ""
    transformations: list[JSON] | None = None
    # For the comparison with a request that matches no entry.
    outline: matching.RequestOutline | None = None
    # The ids of its thinking blocks. None if it has no reply that could be bound.
    block_ids: tuple[bytes, ...] | None = None
    # The API rejected it, and so does the pipeline.
    is_expected_error: bool = False


class CassetteIndex:
    def __init__(
        self, interactions: Iterable[Interaction], options: PipelineOptions, shared: SharedState, mask: VolatileMask
    ) -> None:
        """Index `interactions`, and check each one to learn the prefixes of its signatures and replies."""
        self.mask = mask if mask.patterns else None
        self.entries: list[CassetteEntry] = []
        self.by_conversation: defaultdict[bytes, list[CassetteEntry]] = defaultdict(list)
        self._by_masked_key: defaultdict[bytes, list[CassetteEntry]] = defaultdict(list)
        self.by_suffix: defaultdict[bytes, list[CassetteEntry]] = defaultdict(list)
        self.by_literal_key: defaultdict[bytes, list[CassetteEntry]] = defaultdict(list)
        # Whether `by_literal_key` contains any Messages request. If not, one need not be looked up there.
        self.has_literal_messages = False
        self.replies: dict[bytes, IssuedReply] = {}
        self.signatures = SignatureTable()
        # Of the options, only the model table affects a match. A recording has no keys to give it an account.
        workspace = Workspace(PipelineOptions(models=options.models), shared=shared, keeps_journal=False)
        checker = RecordingChecker(workspace, self.signatures)
        for number, interaction in enumerate(interactions, 1):
            self._add_entry(CassetteEntry(number, interaction), checker.check_interaction(interaction))

    def find_entries(self, request: Request, history: History) -> list[CassetteEntry]:
        """Return the recordings of `request`, or else those that differ from it only in volatile values."""
        entries = self.by_conversation.get(matching.compute_conversation_key(request, history), [])
        if entries or not self.mask:
            return entries
        return self._by_masked_key.get(
            matching.compute_masked_key(matching.build_outline(request, history), self.mask), []
        )

    def _add_entry(self, entry: CassetteEntry, result: InteractionResult | None) -> None:
        error = result.response.error if result else None
        if not entry.interaction.status or (error and not is_request_error(error) and error.status in (400, 404)):
            return  # An error such as an expired thread is not replayed.
        self.entries.append(entry)
        if result is None or result.analysis.error:
            entry.is_expected_error = error is not None and is_request_error(error)
            self.has_literal_messages |= result is not None
            self.by_literal_key[matching.compute_literal_key(entry.interaction, self.mask)].append(entry)
        else:
            self._index_conversation(entry, result.analysis)
        if result is None:
            return
        analysis, entry.response = result.analysis, result.response
        if result.signed and (reply := analysis.exchange.reply):
            entry.block_ids = tuple(block.payload.id for block in result.signed.blocks if block.payload)
            # Later interactions change the original's flags.
            self.replies.setdefault(reply.id, replace(reply))
        if analysis.request and analysis.history:
            entry.outline = matching.build_outline(analysis.request, analysis.history)
            entry.platform = analysis.source.adapter.name

    def _index_conversation(self, entry: CassetteEntry, analysis: RequestAnalysis) -> None:
        request, history, result = analysis.get_accepted()
        entry.previous_block_id, entry.streamed = result.previous, bool(request.body.stream)
        entry.transformations = get_transformations(analysis)
        self.by_conversation[matching.compute_conversation_key(request, history)].append(entry)
        if self.mask:
            key = matching.compute_masked_key(matching.build_outline(request, history), self.mask)
            self._by_masked_key[key].append(entry)
        if block_id := get_last_block_id(history):
            self.by_suffix[matching.compute_suffix_key(request, history, block_id)].append(entry)


def get_transformations(analysis: RequestAnalysis) -> list[JSON] | None:
    """Return the response's `input_transformations`. Without the beta it has no such list (B71)."""
    request, _, result = analysis.get_accepted()
    return result.build_transformations() if betas.BINDING_CONTROLS in request.headers.betas else None


def get_last_block_id(history: History) -> bytes | None:
    ref = history.last_thinking_block
    return ref.block.payload.id if ref and ref.block.payload else None
