"""Predict the API's response to a mutated request.

This deliberately duplicates the prefix check. It knows which blocks were edited, so it needs no canonical form, digest
or signature, and calls none of the code that it is compared with.
"""

from itertools import groupby
from typing import NamedTuple

from thinkcheck.strategies.mutation.request import MutableRequest, Origin
from thinkcheck.wire.codec import JSON


class Expected(NamedTuple):
    status: int
    # For a 400: the error message contains one of these.
    errors: tuple[str, ...] = ()
    # For a 200. None if the request lacks the binding beta.
    input_transformations: list[JSON] | None = None
    # The kind of the first finding in the report, or None if there is none, and its possible causes.
    kind: str | None = None
    causes: tuple[str, ...] = ()


def predict_result(
    original: MutableRequest, mutated: MutableRequest, *, checks_prefix: bool, drops_blocks: bool, has_beta: bool
) -> Expected:
    """Return the expected result of sending `mutated` to a mock that issued the replies in `original`."""
    errors = [block.expected_error for _, _, block in mutated.find_blocks()] + [mutated.expected_error]
    if any(errors):
        return Expected(400, tuple(dict.fromkeys(filter(None, errors))), kind="rejected")
    original_runs = _list_thinking_runs(original)
    if any(run not in original_runs for run in _list_thinking_runs(mutated)):
        return Expected(400, ("in the latest assistant message cannot be modified",), kind="rejected")
    prefixes = {block.origin: [item.origin for item in prefix] for (_, _, block), prefix in original.iterate_prefixes()}
    predecessors = dict(zip(prefixes, [None, *prefixes], strict=False))
    failing_paths, has_changed_prefix, last_accepted = [], False, None
    for (path, _, block), prefix in mutated.iterate_prefixes():
        is_changed = mutated.has_changed_system_or_tools or [item.origin for item in prefix] != prefixes[block.origin]
        has_changed_prefix = has_changed_prefix or is_changed
        if is_changed or last_accepted not in (None, predecessors[block.origin]):
            failing_paths.append(path)
        else:
            last_accepted = block.origin
    if failing_paths and checks_prefix and not drops_blocks:
        return Expected(400, ("The block is bound to a different conversation",), kind="rejected")
    dropped_paths = failing_paths if checks_prefix else []
    drops = [{"type": "thinking_dropped", "path": path, "reason": "prefix_binding_mismatch"} for path in dropped_paths]
    kind = "stale" if has_changed_prefix else _classify_reply_changes(original, mutated)
    return Expected(200, (), drops if has_beta else None, kind)


def _list_thinking_runs(request: MutableRequest) -> list[list[Origin | None]]:
    """Return the origins of each sequence of consecutive thinking blocks."""
    groups = groupby((block for _, _, block in request.find_blocks()), lambda block: block.is_thinking)
    return [[block.origin for block in blocks] for is_thinking, blocks in groups if is_thinking]


def _classify_reply_changes(original: MutableRequest, mutated: MutableRequest) -> str | None:
    """Return the kind of finding for a request whose prefixes are all unchanged."""

    def summarize_replies(request: MutableRequest) -> list[object]:
        locations = request.find_blocks(role="assistant")
        return [(block.origin, block.data.get("thinking")) for _, _, block in locations if not block.is_ignored]

    if len(mutated.find_thinking()) < len(original.find_thinking()):
        return "lost"
    return None if summarize_replies(original) == summarize_replies(mutated) else "altered"
