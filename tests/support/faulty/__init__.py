"""An implementation of each known defect in docs/fuzzing.md, and a correct implementation for each check."""

from typing import NamedTuple

from support.faulty import agents, parsers, proxies, serializers
from thinkcheck.strategies import check_agent, check_proxy, check_serializer, check_stream_parser

_CHECKS = {serializers: check_serializer, parsers: check_stream_parser, agents: check_agent, proxies: check_proxy}


class Defect(NamedTuple):
    name: str
    function: object
    # The number of assistant messages, and of their blocks, in the history for which the defect was reported.
    turns: int
    blocks: int
    # The causes that the report may give, separated by spaces.
    causes: str

    @property
    def check(self):
        return next(check for module, check in _CHECKS.items() if module.__name__ == self.function.__module__)

    def run(self, **options):
        options |= {"tools": ["lookup"]} if self.check is check_agent else {}
        options |= {"large_integers": True} if self.function is serializers.round_large_integers else {}
        return self.check(self.function, **options)


FAULTY = [
    Defect(
        "empty-thinking-filtered", serializers.filter_empty_thinking, 1, 2, "empty-thinking-dropped thinking-dropped"
    ),
    Defect("empty-thinking-key-omitted", serializers.omit_empty_fields, 1, 2, "thinking-key-missing"),
    Defect("signature-not-stored", serializers.omit_signature, 1, 2, "signature-missing"),
    Defect("thinking-not-replayed", serializers.drop_thinking_before_calls, 1, 2, "thinking-dropped"),
    Defect("redacted-thinking-dropped", serializers.drop_redacted_thinking, 1, 3, "redacted-thinking-dropped"),
    Defect("unknown-block-dropped", serializers.drop_unknown_blocks, 1, 5, "block-dropped compaction-dropped"),
    Defect("blocks-regrouped", serializers.group_blocks_by_type, 1, 4, "blocks-regrouped"),
    Defect(
        "one-thinking-slot-per-turn",
        serializers.keep_last_thinking,
        1,
        3,
        # An empty block before one with text is indistinguishable from one that a filter dropped.
        "thinking-merged thinking-text-edited empty-thinking-dropped",
    ),
    Defect("thinking-duplicated", serializers.duplicate_thinking, 1, 2, "thinking-duplicated"),
    Defect("thinking-text-edited", serializers.trim_thinking_text, 1, 2, "thinking-text-edited"),
    Defect("signature-scrubbed", serializers.mask_secrets, 1, 2, "signature-altered"),
    Defect("cache-marker-on-thinking", serializers.mark_thinking_for_caching, 1, 2, "thinking-field-added"),
    Defect("blank-separator-altered", serializers.trim_text, 1, 4, "invalid-request"),
    Defect("tool-json-rewritten", serializers.round_large_integers, 2, 4, "tool-input-rewritten"),
    Defect("tool-id-rewritten", serializers.shorten_tool_ids, 1, 4, "tool-id-rewritten"),
    Defect("signature-delta-ignored", parsers.ignore_signature_delta, 1, 2, "signature-missing"),
    Defect("textless-block-never-opened", parsers.create_thinking_key_lazily, 1, 2, "thinking-key-missing"),
    Defect(
        "stream-blocks-run-together", parsers.share_thinking_accumulator, 1, 4, "thinking-merged thinking-text-edited"
    ),
    Defect("deltas-stored-as-blocks", parsers.store_deltas_as_blocks, 1, 2, "thinking-split"),
    Defect("thinking-text-doubled", parsers.double_thinking_text, 1, 2, "thinking-text-edited"),
    Defect("unfinished-block-replayed", parsers.keep_incomplete_blocks, 1, 2, "signature-missing"),
    Defect("utf8-split-across-chunks", parsers.decode_chunks_separately, 1, 2, "encoding-damaged"),
    Defect(
        "sse-event-split-across-chunks",
        parsers.parse_chunks_separately,
        1,
        2,
        "signature-missing thinking-dropped text-edited block-dropped",
    ),
    Defect("system-prompt-rerendered", agents.rerender_system_prompt, 1, 2, "system-changed"),
    Defect("tool-list-changed", agents.add_tool_later, 1, 2, "tools-changed"),
    Defect("ephemeral-reminder", agents.send_unstored_reminder, 1, 2, "reminder-removed"),
    Defect("old-tool-result-rewritten", agents.clear_old_tool_results, 2, 4, "tool-result-rewritten"),
    Defect("old-image-rewritten", agents.remove_old_images, 1, 2, "media-rewritten"),
    Defect("compaction-keeps-stale-thinking", agents.summarize_old_turns, 2, 4, "history-summarized"),
    Defect("sliding-window", agents.drop_old_turns, 2, 4, "history-truncated"),
    Defect("assistant-turns-spliced", agents.merge_assistant_turns, 2, 4, "turns-merged"),
    Defect("unsigned-thinking-invented", serializers.insert_placeholder_thinking, 1, 1, "signature-unknown"),
    Defect("thinking-demoted-to-text", serializers.convert_thinking_to_text, 1, 2, "thinking-demoted"),
    Defect(
        "thinking-stripped-on-model-switch",
        agents.strip_thinking_on_model_switch,
        1,
        2,
        "thinking-stripped-on-model-switch",
    ),
    Defect("beta-header-stripped", proxies.strip_beta_header, 1, 2, "beta-withheld"),
    Defect("binding-controls-lost", proxies.drop_input_transformations, 1, 2, "transformations-withheld"),
    Defect("system-message-hoisted", proxies.hoist_system_messages, 1, 2, "system-message-hoisted"),
    Defect("error-swallowed-by-retry", proxies.retry_without_thinking, 1, 2, "error-hidden"),
    Defect(
        "signature-format-screened",
        proxies.drop_unfamiliar_signatures,
        3,
        6,
        "thinking-dropped thinking-gap thinking-merged redacted-thinking-dropped",
    ),
    Defect(
        "signature-lost-in-translation",
        proxies.translate_without_signatures,
        1,
        2,
        "signature-missing thinking-dropped",
    ),
]


def size(case):
    """Return the number of assistant messages in `case`, and the number of their blocks."""
    if hasattr(case, "shapes"):
        # The mock ends each reply with a call or a text.
        return len(case.shapes), sum(len(shape.steps) + 1 for shape in case.shapes)
    conversation = getattr(case, "conversation", case)
    replies = [message["content"] for message in conversation.messages if message["role"] == "assistant"]
    return len(replies), sum(map(len, replies))
