"""Small explicit examples that the checks run in addition to the search, so that no seed misses a known defect."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched
from typing import NamedTuple

from thinkcheck.strategies.conversation import Conversation
from thinkcheck.strategies.features import SYSTEM_FEATURES, THINKING_FEATURES, TURN_FEATURES
from thinkcheck.strategies.generators import blocks, values
from thinkcheck.strategies.generators.blocks import FEATURE_BUILDERS, BlockFactory, Builder
from thinkcheck.strategies.generators.streams import Interruption, Stream
from thinkcheck.strategies.generators.values import TextTemplate
from thinkcheck.wire.codec import JSON


class _ReplyTemplate(NamedTuple):
    builders: Sequence[Builder]
    text_template: TextTemplate = TextTemplate()

    def build_content(self, factory: BlockFactory) -> list[JSON]:
        return [block for builder in self.builders for block in builder(factory, self.text_template)]


def _define_call(**arguments: object) -> Builder:
    return lambda factory, template: factory.create_tool_call(blocks.LOOKUP_TOOL, arguments)


def _list_replies(features: frozenset[str]) -> list[_ReplyTemplate]:
    """Return the replies that use only `features`, the simplest first."""
    thinking_builders = [FEATURE_BUILDERS[feature][0] for feature in THINKING_FEATURES if feature in features]
    thinking, text, call = thinking_builders[0], BlockFactory.create_text, _define_call(word="value")
    edge_case_input = {f"key_{index}": value for index, value in enumerate(values.EDGE_CASE_VALUES)}
    candidates: list[tuple[str, Sequence[Builder]]] = [
        *(("", (builder, text)) for builder in thinking_builders),
        *(("tool_use", (builder, call)) for builder in thinking_builders),
        *(("several_thinking", (first, second, text)) for first in thinking_builders for second in thinking_builders),
        ("several_texts", (thinking, text, text)),
        *(("citations", (thinking, builder)) for builder in FEATURE_BUILDERS["citations"]),
        ("several_thinking several_texts", (thinking, text, thinking, text)),
        ("several_thinking several_texts blank_text", (thinking, BlockFactory.create_blank_text, thinking, text)),
        ("tool_use parallel_calls", (thinking, call, call, text)),
        ("tool_use parallel_calls several_thinking", (thinking, call, thinking, call)),
        *(("server_tools", (thinking, builder, text)) for builder in FEATURE_BUILDERS["server_tools"]),
        ("mcp", (thinking, BlockFactory.create_mcp_call, text)),
        ("compaction", (BlockFactory.create_threshold_compaction, thinking, text)),
        ("tool_use awkward_json", (thinking, _define_call())),
        ("tool_use awkward_json", (thinking, _define_call(**dict.fromkeys(values.EDGE_CASE_KEYS, 1)))),
        ("tool_use awkward_json", (thinking, _define_call(**edge_case_input))),
        *(("tool_use large_integers", (thinking, _define_call(number=number))) for number in values.LARGE_INTEGERS),
    ]
    templates = []
    if "awkward_text" in features:
        templates.append(TextTemplate("\n ", "", " \n"))
        templates += [TextTemplate(body=" ".join(texts)) for texts in batched(values.EDGE_CASE_TEXTS, 4, strict=False)]
    if "control_characters" in features:
        templates.append(TextTemplate(body=" ".join(values.CONTROL_CHARACTERS)))
    replies = [_ReplyTemplate(builders) for required, builders in candidates if features.issuperset(required.split())]
    return replies + [_ReplyTemplate((thinking, text), template) for template in templates]


def _build_conversation(
    model: str,
    *replies: _ReplyTemplate,
    system_builder: Builder | None = None,
    long_turn_builder: Builder | None = None,
    edits: Sequence[JSON] = (),
    cache_targets: Sequence[str] = (),
    enables_resumption: bool = False,
) -> Conversation:
    factory = BlockFactory()
    messages: list[JSON] = [{"role": "user", "content": factory.create_string("Question")}]
    for reply in replies:
        content = []
        if long_turn_builder:
            create_thinking = partial(reply.builders[0], factory, TextTemplate())
            messages += blocks.insert_thinking(long_turn_builder(factory, TextTemplate()), create_thinking)
            content = messages.pop()["content"]
        content += reply.build_content(factory)
        results = blocks.create_tool_results(content, lambda index: factory.create_string("Result"))
        messages.append({"role": "assistant", "content": content})
        messages.append({"role": "user", "content": results or factory.create_string("Question")})
        messages += system_builder(factory, TextTemplate()) if system_builder else []
    factory.add_context_edits(*edits)
    if enables_resumption:
        factory.enable_resumption()
    fields = factory.request_fields
    blocks.add_cache_markers(messages, fields, cache_targets)
    return Conversation(messages, model=model, **fields)


def get_explicit_conversations(features: frozenset[str], model: str) -> Iterator[Conversation]:
    replies = _list_replies(features)
    simplest = replies[0]
    yield from (_build_conversation(model, reply) for reply in replies)
    first_replies = {
        "tool_use": _ReplyTemplate([_define_call(word="value")]),
        # Longer than a TEXT column of MySQL.
        "long_text": _ReplyTemplate(simplest.builders, TextTemplate(body="long " * 14_000)),
        "fallback": _ReplyTemplate([BlockFactory.create_fallback_reply]),
    }
    yield from (_build_conversation(model, first_replies[name], simplest) for name in first_replies if name in features)
    for feature in SYSTEM_FEATURES:
        for builder in FEATURE_BUILDERS[feature] if {feature, "system_messages"} <= features else ():
            yield _build_conversation(model, simplest, simplest, system_builder=builder)
    for feature in TURN_FEATURES:
        for builder in FEATURE_BUILDERS[feature] if feature in features else ():
            yield _build_conversation(model, simplest, long_turn_builder=builder)
    call = _ReplyTemplate([simplest.builders[0], _define_call(word="value")]) if "tool_use" in features else simplest
    if "context_edits" in features:
        yield _build_conversation(model, call, call, simplest, edits=blocks.CONTEXT_EDITS[::2])
    if "resumption" in features:
        yield _build_conversation(model, simplest, enables_resumption=True)
    if "cache_control" in features:
        yield _build_conversation(model, call, simplest, cache_targets=blocks.CACHE_TARGETS)


def get_explicit_streams(features: frozenset[str], interruptions: Sequence[Interruption]) -> Iterator[Stream]:
    replies = [reply.build_content(BlockFactory()) for reply in _list_replies(features)]
    yield from (Stream(reply, delta_size=5, empty_delta=False) for reply in replies)
    yield from (Stream(reply, chunk_size=1) for reply in (replies[0], *replies[-3:]))
    yield Stream(replies[0], newline="\r\n", chunk_size=1)
    yield Stream(replies[0], padding=7, extras=((2, "ping"), (3, "comment"), (3, "unknown")))
    for interruption in interruptions:
        yield from (Stream(replies[0], interruption=interruption, after_events=count) for count in (1, 3, 4))
