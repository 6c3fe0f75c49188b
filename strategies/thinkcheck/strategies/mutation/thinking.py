"""Mutations of thinking blocks, as observed in real stores, stream parsers and gateways."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

from thinkcheck.strategies.conversation import omit_keys
from thinkcheck.strategies.mutation.request import BlockLocation, Edit, MutableBlock, MutableRequest, define_mutation
from thinkcheck.wire.codec import JSON

_SIGNATURE_ERROR = "Invalid `signature` in `thinking` block"
# The cause of a loss depends on which blocks are missing, not on the defect that removed them.
_LOSS_CAUSES = (
    "thinking-dropped",
    "thinking-gap",
    "thinking-merged",
    "empty-thinking-dropped",
    "redacted-thinking-dropped",
)
_SUCCESSOR_MODELS = {"claude-opus-5-5": "claude-opus-5-6", "claude-sonnet-5-5": "claude-sonnet-5-6"}


def _find_valid_blocks(request: MutableRequest, has_text: bool | None = None) -> list[BlockLocation]:
    """Return the `thinking` blocks that cause no error by themselves, filtered by `has_text` unless it is None."""
    locations = [location for location in request.find_blocks("thinking") if not location.block.expected_error]
    return [location for location in locations if has_text in (None, bool(location.block.data["thinking"]))]


def _remove_together(request: MutableRequest, locations: list[BlockLocation]) -> Iterator[Edit]:
    """Yield one edit that removes all `locations`, unless there are none."""
    if locations:
        yield Edit(locations[0].path, partial(request.remove_blocks, *(block for _, _, block in locations)))


def _create_unsigned_block(text: str, signature: str = "") -> MutableBlock:
    return MutableBlock({"type": "thinking", "thinking": text, "signature": signature}, None, _SIGNATURE_ERROR)


@define_mutation("empty-thinking-filtered", *_LOSS_CAUSES)
def _filter_empty_thinking(request: MutableRequest) -> Iterator[Edit]:
    return _remove_together(request, _find_valid_blocks(request, has_text=False))


@define_mutation("empty-thinking-key-omitted", "thinking-key-missing")
def _omit_empty_thinking_key(request: MutableRequest) -> Iterator[Edit]:
    locations = _find_valid_blocks(request, has_text=False)
    return Edit.from_rewrite(locations, lambda data: omit_keys(data, "thinking"), "Field required")


@define_mutation("signature-not-stored", "signature-missing")
def _omit_signature(request: MutableRequest) -> Iterator[Edit]:
    return Edit.from_rewrite(_find_valid_blocks(request), lambda data: omit_keys(data, "signature"), "Field required")


@define_mutation("thinking-not-replayed", *_LOSS_CAUSES)
def _drop_thinking_of_reply(request: MutableRequest) -> Iterator[Edit]:
    for _, reply in request.find_messages("assistant"):
        yield from _remove_together(request, [item for item in request.find_thinking() if item.message is reply])


@define_mutation("all-thinking-removed", *_LOSS_CAUSES)
def _drop_all_thinking(request: MutableRequest) -> Iterator[Edit]:
    return _remove_together(request, request.find_thinking())


@define_mutation("oldest-or-newest-thinking-removed", *_LOSS_CAUSES)
def _drop_oldest_or_newest_thinking(request: MutableRequest) -> Iterator[Edit]:
    locations = request.find_thinking()
    for index in range(1, len(locations)):
        if locations[index].message is not locations[index - 1].message:
            yield from _remove_together(request, locations[:index])
            yield from _remove_together(request, locations[index:])


@define_mutation("redacted-thinking-dropped", *_LOSS_CAUSES)
def _drop_redacted_thinking(request: MutableRequest) -> Iterator[Edit]:
    return _remove_together(request, request.find_blocks("redacted_thinking"))


@define_mutation("one-thinking-slot-per-turn", *_LOSS_CAUSES)
def _keep_last_thinking_of_reply(request: MutableRequest) -> Iterator[Edit]:
    for _, reply in request.find_messages("assistant"):
        yield from _remove_together(request, [item for item in request.find_thinking() if item.message is reply][:-1])


@define_mutation("signature-format-screened", *_LOSS_CAUSES)
def _drop_inner_thinking(request: MutableRequest) -> Iterator[Edit]:
    return (Edit(path, partial(request.remove_blocks, block)) for path, _, block in request.find_thinking()[1:-1])


@define_mutation("thinking-duplicated", "thinking-duplicated")
def _duplicate_thinking(request: MutableRequest) -> Iterator[Edit]:
    for path, message, block in request.find_thinking():
        yield Edit(path, partial(message.replace_block, block, replace(block), block))


@define_mutation("thinking-text-edited", "thinking-text-edited")
def _truncate_thinking_text(request: MutableRequest) -> Iterator[Edit]:
    locations = _find_valid_blocks(request, has_text=True)
    return Edit.from_rewrite(locations, lambda data: data | {"thinking": data["thinking"][:-1] or "…"})


@define_mutation("thinking-text-doubled", "thinking-text-edited")
def _double_thinking_text(request: MutableRequest) -> Iterator[Edit]:
    locations = _find_valid_blocks(request, has_text=True)
    return Edit.from_rewrite(locations, lambda data: data | {"thinking": data["thinking"] * 2})


@define_mutation("signature-scrubbed", "signature-altered")
def _mask_signature(request: MutableRequest) -> Iterator[Edit]:
    def mask_field(key: str, data: JSON) -> JSON:
        return data | {key: f"{data[key][:300]}[REDACTED]{data[key][340:]}"}

    yield from Edit.from_rewrite(_find_valid_blocks(request), partial(mask_field, "signature"), _SIGNATURE_ERROR)
    redacted_blocks = request.find_blocks("redacted_thinking")
    yield from Edit.from_rewrite(redacted_blocks, partial(mask_field, "data"), "Invalid `data` in `redacted_thinking`")


@define_mutation("cache-marker-on-thinking", "thinking-field-added")
def _add_cache_marker(request: MutableRequest) -> Iterator[Edit]:
    marker = {"cache_control": {"type": "ephemeral"}}
    return Edit.from_rewrite(_find_valid_blocks(request), lambda data: data | marker, "Extra inputs are not permitted")


@define_mutation("signature-delta-ignored", "signature-missing")
def _clear_signature(request: MutableRequest) -> Iterator[Edit]:
    for has_text, error in ((True, _SIGNATURE_ERROR), (False, "each thinking block must contain thinking")):
        yield from Edit.from_rewrite(
            _find_valid_blocks(request, has_text), lambda data: data | {"signature": ""}, error
        )


@define_mutation("stream-blocks-run-together", "thinking-merged")
def _concatenate_thinking(request: MutableRequest) -> Iterator[Edit]:
    for previous, (path, message, block) in pairwise(_find_valid_blocks(request)):
        if previous.message is message:
            text, signature = (previous.block.data[key] + block.data[key] for key in ("thinking", "signature"))
            yield Edit(path, partial(message.replace_block, block, _create_unsigned_block(text, signature)))


@define_mutation("deltas-stored-as-blocks", "thinking-split")
def _split_thinking(request: MutableRequest) -> Iterator[Edit]:
    for path, message, block in _find_valid_blocks(request, has_text=True):
        parts = _create_unsigned_block(block.data["thinking"]), replace(block, data=block.data | {"thinking": ""})
        yield Edit(path, partial(message.replace_block, block, *parts))


@define_mutation("unfinished-block-replayed", "signature-missing", "thinking-split")
def _insert_incomplete_thinking(request: MutableRequest) -> Iterator[Edit]:
    for path, message in request.find_messages("assistant"):
        yield Edit(path, partial(message.blocks.insert, -1, _create_unsigned_block("Half a thou")))


@define_mutation("unsigned-thinking-invented", "signature-unknown")
def _insert_placeholder_thinking(request: MutableRequest) -> Iterator[Edit]:
    for path, message in request.find_messages("assistant"):
        if not message.has_thinking and message.blocks[0].type not in ("compaction", "fallback"):
            yield Edit(path, partial(message.blocks.insert, 0, _create_unsigned_block("Let me think.", "placeholder")))


@define_mutation("thinking-demoted-to-text", "thinking-demoted", "block-inserted")
def _convert_thinking_to_text(request: MutableRequest) -> Iterator[Edit]:
    for path, message, block in _find_valid_blocks(request, has_text=True):
        text_block = MutableBlock.from_text(f"<thinking>{block.data['thinking']}</thinking>")
        yield Edit(path, partial(message.replace_block, block, text_block))


@define_mutation("thinking-stripped-on-model-switch", "thinking-stripped-on-model-switch", "redacted-thinking-dropped")
def _switch_model_and_drop_thinking(request: MutableRequest) -> Iterator[Edit]:
    def switch_model() -> None:
        request.remove_blocks(*(block for _, _, block in request.find_thinking()))
        request.fields["model"] = _SUCCESSOR_MODELS[request.fields["model"]]

    if request.fields["model"] in _SUCCESSOR_MODELS and request.find_thinking():
        yield Edit("model", switch_model)


@define_mutation("model-switched")
def _switch_model(request: MutableRequest) -> Iterator[Edit]:
    if successor := _SUCCESSOR_MODELS.get(request.fields["model"]):
        yield Edit("model", partial(request.fields.update, model=successor))


@define_mutation("signature-lost-in-translation", "signature-missing")
def _keep_only_thinking_text(request: MutableRequest) -> Iterator[Edit]:
    def drop_signatures() -> None:
        textless = request.find_blocks("redacted_thinking") + _find_valid_blocks(request, has_text=False)
        request.remove_blocks(*(block for _, _, block in textless))
        for edit in list(_clear_signature.generate_edits(request)):
            edit.apply()

    if locations := _find_valid_blocks(request, has_text=True):
        yield Edit(locations[0].path, drop_signatures)


OPERATORS = (
    _filter_empty_thinking,
    _omit_empty_thinking_key,
    _omit_signature,
    _drop_thinking_of_reply,
    _drop_all_thinking,
    _drop_oldest_or_newest_thinking,
    _drop_redacted_thinking,
    _keep_last_thinking_of_reply,
    _drop_inner_thinking,
    _duplicate_thinking,
    _truncate_thinking_text,
    _double_thinking_text,
    _mask_signature,
    _add_cache_marker,
    _clear_signature,
    _concatenate_thinking,
    _split_thinking,
    _insert_incomplete_thinking,
    _insert_placeholder_thinking,
    _convert_thinking_to_text,
    _switch_model_and_drop_thinking,
    _switch_model,
    _keep_only_thinking_text,
)
