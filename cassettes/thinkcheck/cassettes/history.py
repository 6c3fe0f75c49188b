"""`history=`: saved conversations whose signatures a mock accepts at the prefix where they stand."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from thinkcheck.cassettes.comparison.inputs import encode_source
from thinkcheck.cassettes.formats import files
from thinkcheck.cassettes.inference.adoption import TurnAdopter
from thinkcheck.cassettes.interaction import CassetteError
from thinkcheck.cassettes.logs.log import Log, LogIndex, order_records
from thinkcheck.cassettes.logs.sources import UnreadableFile, iter_logs
from thinkcheck.cassettes.reconciliation import RecordingChecker
from thinkcheck.cassettes.signatures import RecordedSignatureResolver, SignatureTable
from thinkcheck.common.text import escape_text
from thinkcheck.findings.records import Exchange, IssuedReply
from thinkcheck.pipeline.options import PipelineOptions
from thinkcheck.pipeline.workspace import SharedState, Workspace
from thinkcheck.replies.options import HistorySource


class SavedHistory:
    def __init__(self, sources: Iterable[HistorySource], options: PipelineOptions) -> None:
        """Read `sources`, each a request body or a path that `audit` takes. Raise `ValueError` for an unusable one."""
        self._signatures = SignatureTable()
        with LogIndex() as index:
            workspace = Workspace(options, shared=SharedState(index.cache), keeps_journal=False)
            checker = RecordingChecker(workspace, self._signatures)
            checker.adopter = TurnAdopter(self._signatures, trusts_replaced_signatures=True)
            try:
                for log in _iter_saved_logs(list(sources), index):
                    _add_log(log, index, checker)
            except CassetteError as error:
                is_other_data = isinstance(error, files.NotARecordingError | files.UnsupportedFormatError)
                advice = " It takes request bodies, each with its `system`, `tools` and `messages`." * is_other_data
                raise CassetteError(escape_text(f"`history`: {error}{advice}")) from None
        self._signatures.is_complete = True
        self._replies = workspace.ledger.reply_index.replies
        if not any(reply.thinking_count for reply in self._replies):
            raise CassetteError("`history` contains no signed thinking block, so it would check nothing.")

    def add_to_workspace(self, workspace: Workspace) -> None:
        """Make `workspace` check the saved replies as if it had issued them."""
        workspace.resolver = RecordedSignatureResolver(self._signatures)
        for reply in self._replies:
            fields = (reply.snapshot, reply.blocks, reply.model, reply.tag, reply.thinking_count, reply.fallback_count)
            copy = IssuedReply(reply.id, Exchange(0), *fields, is_interrupted=reply.is_interrupted, is_saved=True)
            workspace.ledger.reply_index.add_reply(copy)


def _iter_saved_logs(sources: list[HistorySource], index: LogIndex) -> Iterator[Log]:
    paths = []
    for number, source in enumerate(map(encode_source, sources), 1):
        if isinstance(source, bytes):
            name = Path(f"entry {number}")
            with files.naming_file(name):
                interactions = files.parse_recording(source).interactions
            yield index.build_log(name, ((name, 0, interaction) for interaction in interactions))
        else:
            paths.append(source)
    for item in iter_logs(paths, index, lambda *_: None):
        if isinstance(item, Log):
            yield item
        elif isinstance(item, UnreadableFile) and (
            item.is_named or not isinstance(item.error, files.NotARecordingError)
        ):
            raise item.error


def _add_log(log: Log, index: LogIndex, checker: RecordingChecker) -> None:
    if log.skipped_records:
        raise CassetteError(f"Cannot read {log.path}: {log.skipped_records[0]}.")
    for record in order_records(log.records, {}):
        result = checker.check_interaction(index.store.get_interaction(record.key)) if record.is_message else None
        if (
            result
            and result.analysis.error
            and not (result.analysis.history or result.response.error or record.previous_id)
        ):
            location = f"{record.path}, line {record.line}" if record.line else record.path
            raise CassetteError(f"Cannot read {location}: it is not a valid request ({result.analysis.error.message}).")
