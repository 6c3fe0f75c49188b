"""`conversations()` and `replies()`.

Each part is drawn independently, and omitted if it is invalid after the preceding parts. No example is filtered, and
Hypothesis can delete any part while it shrinks.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from hypothesis import strategies as st

from thinkcheck.replies import tool_selection
from thinkcheck.replies.tool_inputs import UnsatisfiableSchemaError
from thinkcheck.strategies.conversation import DEFAULT_MODEL, Conversation, get_blocks, is_thinking
from thinkcheck.strategies.features import SYSTEM_FEATURES, THINKING_FEATURES, TURN_FEATURES, select_features
from thinkcheck.strategies.generators import blocks, values
from thinkcheck.strategies.generators.blocks import FEATURE_BUILDERS, BlockFactory, Builder
from thinkcheck.strategies.generators.values import TextTemplate, optional_values
from thinkcheck.wire import betas
from thinkcheck.wire.codec import JSON

# A builder with its drawn arguments. It runs later, so that labels and ids are numbered in conversation order.
type Part = Callable[[BlockFactory], list[JSON]]


class _Turn(NamedTuple):
    reply: Sequence[Part] = ()
    # The content of each tool result, repeated cyclically. An empty list produces a string.
    results: Sequence[Sequence[Part]] = ()
    has_error_result: bool = False
    # The rest of the next user message. If it is empty and there is no tool result, that message is a string.
    user_content: Sequence[Part] = ()
    template: TextTemplate = TextTemplate()
    system_message: Part | None = None
    # The messages that precede the reply in a paused, programmatic or async turn.
    long_turn: Part | None = None


class _ConversationGenerator:
    """The strategies for the parts that `features` permits, and the methods that assemble the drawn parts."""

    def __init__(self, features: frozenset[str], tools: Sequence[JSON] | None) -> None:
        self._features, self._tools = features, tools
        self._templates = values.text_templates(features)
        keys = [key for key in THINKING_FEATURES if key in features]
        self._thinking_parts = [self._parts(*FEATURE_BUILDERS[key], is_plain=key != "thinking_text") for key in keys]

    def _parts(self, *builders: Builder, is_plain: bool = False) -> st.SearchStrategy[Part]:
        pairs = st.tuples(st.sampled_from(builders), st.just(TextTemplate()) if is_plain else self._templates)
        return pairs.map(lambda pair: lambda factory: pair[0](factory, pair[1]))

    def _select_parts(self, *features: str, **builders: Sequence[Builder]) -> list[st.SearchStrategy[Part]]:
        """Return a strategy for each enabled feature in `features`, and for each enabled key of `builders`."""
        builders = {feature: FEATURE_BUILDERS[feature] for feature in features} | builders
        return [self._parts(*builders[feature]) for feature in builders if feature in self._features]

    def _select_subset[T](self, feature: str, items: Sequence[T]) -> st.SearchStrategy[list[T]]:
        """Return a strategy for some of `items`. Most examples, and all unless `feature` is enabled, are empty."""
        choices = [st.lists(st.sampled_from(items), min_size=1, max_size=3)] if feature in self._features else []
        return optional_values(choices).map(lambda subset: subset or [])

    def _tool_calls(self) -> st.SearchStrategy[Part]:
        def create_part(tool: JSON, arguments: JSON) -> Part:
            return lambda factory: factory.create_tool_call(tool, arguments)

        def generate_call(tool: JSON, variant: int, template: TextTemplate) -> Part:
            text = template.render_text("value") if any(template) else ""
            return create_part(tool, tool_selection.generate_arguments(tool, variant, text, None))

        if self._tools is None:
            return values.tool_inputs(self._features).map(partial(create_part, blocks.LOOKUP_TOOL))
        tools = [tool for tool in self._tools if "input_schema" in tool and not tool.get("defer_loading")]
        for tool in tools:
            try:
                generate_call(tool, 0, TextTemplate())
            except UnsatisfiableSchemaError:
                raise ValueError(f"No valid input was found for the tool {tool['name']!r}.") from None
        if not tools:
            return st.nothing()
        return st.builds(generate_call, st.sampled_from(tools), st.integers(0, 7), self._templates)

    def _reply_parts(self) -> st.SearchStrategy[list[Part]]:
        thinking, calls = st.one_of(self._thinking_parts), self._tool_calls()
        choices = [*self._thinking_parts, self._parts(BlockFactory.create_text)]
        choices += [calls, calls] if "tool_use" in self._features else []
        choices += self._select_parts("citations", "server_tools", "mcp")
        if {"blank_text", "several_thinking", "several_texts"} <= self._features:
            sequences = st.tuples(thinking, self._parts(BlockFactory.create_blank_text), thinking)
            choices.append(sequences.map(lambda parts: partial(_build_blocks, parts)))
        return st.lists(st.one_of(choices), max_size=5)

    def _user_parts(self, label: str, *document_builders: Builder) -> st.SearchStrategy[list[Part]]:
        texts = self._parts(partial(BlockFactory.create_text, label=label))
        media = self._select_parts("images", documents=document_builders)
        return st.just([]) | st.lists(st.one_of(texts, *media), min_size=1, max_size=3)

    def conversations(self, model: str, min_turns: int, max_turns: int) -> st.SearchStrategy[Conversation]:
        questions = self._user_parts("Question", *FEATURE_BUILDERS["documents"])
        results = self._user_parts("Result", BlockFactory.create_document)
        if "tool_changes" in self._features:
            results |= self._parts(BlockFactory.create_tool_reference).map(lambda part: [part])
        system_features = SYSTEM_FEATURES if "system_messages" in self._features else ()
        turns = st.tuples(
            self._reply_parts(),
            st.lists(results, min_size=1, max_size=2),
            st.booleans(),
            questions,
            self._templates,
            optional_values(self._select_parts(*system_features)),
            optional_values(self._select_parts(*TURN_FEATURES), one_in=5),
        ).map(_Turn._make)
        return st.tuples(
            # Hypothesis cannot delete an element that `min_size` requires, so an empty list denotes the default turn.
            st.lists(turns, min_size=min_turns if min_turns > 1 else 0, max_size=max_turns),
            st.one_of(self._thinking_parts),
            questions,
            self._templates,
            st.none() | st.lists(self._parts(partial(BlockFactory.create_text, label="System")), max_size=2),
            self._select_subset("cache_control", blocks.CACHE_TARGETS),
            self._select_subset("context_edits", blocks.CONTEXT_EDITS),
            self._select_subset("resumption", [True]).map(bool),
            optional_values(self._select_parts("compaction", "fallback"), one_in=4),
        ).map(partial(self._build_conversation, model))

    def replies(self) -> st.SearchStrategy[list[JSON]]:
        def build_content(parts: list[Part], thinking: Part, compaction: Part | None) -> list[JSON]:
            factory = BlockFactory()
            return (compaction(factory) if compaction else []) + self._build_reply(factory, parts, thinking)

        compactions = optional_values(self._select_parts(compaction=[BlockFactory.create_threshold_compaction]), 8)
        return st.builds(build_content, self._reply_parts(), st.one_of(self._thinking_parts), compactions)

    def _build_reply(self, factory: BlockFactory, parts: Sequence[Part], default_thinking: Part | None) -> list[JSON]:
        """Return a valid reply from `parts`. If they contain no thinking, prepend `default_thinking`."""
        content: list[JSON] = []
        for part in parts:
            new_blocks = part(factory)
            if self._can_append(new_blocks[0], {block["type"] for block in content}):
                content += new_blocks
        if default_thinking and not any(map(is_thinking, content)):
            content = default_thinking(factory) + content
        if not content or content[-1]["type"] not in ("text", "tool_use"):
            content += factory.create_text()
        return content

    def _can_append(self, block: JSON, preceding_types: set[str]) -> bool:
        if "tool_use" in preceding_types and "parallel_calls" not in self._features:
            return False
        if is_thinking(block):
            return "several_thinking" in self._features or not preceding_types
        if block["type"] == "text":
            return "several_texts" in self._features or "text" not in preceding_types
        # A client tool call ends the model's turn, so no server tool runs after one.
        return block["type"] == "tool_use" or "tool_use" not in preceding_types

    def _build_conversation(self, model: str, drawn_values: tuple[Any, ...]) -> Conversation:
        turns, thinking, question, template, system, cache_targets, edits, enables_resumption, leading_part = (
            drawn_values
        )
        turns, factory, has_thinking = turns or [_Turn()], BlockFactory(), False
        for tool in self._tools or ():
            factory.declare_tool(tool)
        messages: list[JSON] = [{"role": "user", "content": _build_content(factory, question, "Question", template)}]
        for turn in turns:
            leading_blocks = []
            if turn.long_turn:
                messages += blocks.insert_thinking(turn.long_turn(factory), partial(thinking, factory))
                leading_blocks = messages.pop()["content"]
            reply = self._build_reply(factory, turn.reply, thinking if turn is turns[-1] and not has_thinking else None)
            has_thinking = has_thinking or any(map(is_thinking, reply))
            messages += [
                {"role": "assistant", "content": leading_blocks + reply},
                _build_user_message(factory, turn, reply),
            ]
            messages += turn.system_message(factory) if turn.system_message else []
        if leading_part:
            _insert_leading_blocks(leading_part(factory), messages)
        factory.add_context_edits(*edits)
        # With resumption, a paused reply needs its token (R11), and a fallback reply has other rules (R18).
        is_paused = any(first["role"] == second["role"] for first, second in pairwise(messages))
        if enables_resumption and not is_paused and betas.FALLBACK not in factory.request_fields["betas"]:
            factory.enable_resumption()
        fields: JSON = {} if system is None else {"system": _build_content(factory, system, "System", template)}
        fields |= factory.request_fields
        blocks.add_cache_markers(messages, fields, cache_targets)
        return Conversation(messages, model=model, **fields)


def _build_blocks(parts: Iterable[Part], factory: BlockFactory) -> list[JSON]:
    return [block for part in parts for block in part(factory)]


def _build_content(
    factory: BlockFactory, parts: Iterable[Part], label: str, template: TextTemplate
) -> str | list[JSON]:
    return _build_blocks(parts, factory) or factory.create_string(label, template)


def _build_user_message(factory: BlockFactory, turn: _Turn, reply: list[JSON]) -> JSON:
    results = blocks.create_tool_results(
        reply, lambda index: _build_content(factory, turn.results[index % len(turn.results)], "Result", turn.template)
    )
    if not results:
        return {"role": "user", "content": _build_content(factory, turn.user_content, "Question", turn.template)}
    if turn.has_error_result and isinstance(results[-1]["content"], str):
        results[-1]["is_error"] = True
    return {"role": "user", "content": results + _build_blocks(turn.user_content, factory)}


def _insert_leading_blocks(content: list[JSON], messages: list[JSON]) -> None:
    """Insert a fallback reply or a compaction block before all thinking. The API ignores thinking before compaction."""
    if content[0]["type"] == "fallback":
        messages[:0] = [{"role": "user", "content": "A refused question"}, {"role": "assistant", "content": content}]
    else:
        # Only threshold compaction has `encrypted_content`, and it belongs to a reply.
        message = messages[1 if "encrypted_content" in content[0] else 0]
        message["content"] = content + get_blocks(message["content"])


def conversations(
    *,
    only: Iterable[str] | None = None,
    without: Iterable[str] = (),
    large_integers: bool = False,
    tools: Sequence[JSON] | None = None,
    model: str = DEFAULT_MODEL,
    min_turns: int = 1,
    max_turns: int = 4,
) -> st.SearchStrategy[Conversation]:
    """Valid, signed conversations with at least one thinking block.

    `only` and `without` take names from `FEATURES`. The definitions in `tools` are declared in the request, and called
    with input that is valid for their schemas.
    """
    if not 1 <= min_turns <= max_turns:
        raise ValueError(f"Expected 1 <= min_turns <= max_turns, got {min_turns=} and {max_turns=}.")
    generator = _ConversationGenerator(select_features(only, without, model, large_integers=large_integers), tools)
    return values.rename_strategy("conversations", generator.conversations(model, min_turns, max_turns))


def replies(
    *,
    only: Iterable[str] | None = None,
    without: Iterable[str] = (),
    large_integers: bool = False,
    tools: Sequence[JSON] | None = None,
) -> st.SearchStrategy[list[JSON]]:
    """The unsigned content of one reply, with at least one thinking block."""
    generator = _ConversationGenerator(select_features(only, without, large_integers=large_integers), tools)
    return values.rename_strategy("replies", generator.replies())
