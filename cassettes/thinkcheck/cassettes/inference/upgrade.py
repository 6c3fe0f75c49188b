"""Check traffic as if another model had answered it, and had started each reply with thinking.

The client is assumed to resend that thinking with the rest of the reply. A block is therefore inserted wherever a
request contains a recorded reply, even a modified one, and the prefix check then finds every change before it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from thinkcheck.binding.digests import Block, build_content_block
from thinkcheck.binding.history import History
from thinkcheck.binding.prefix import PrefixState
from thinkcheck.common.text import escape_text, truncate_text
from thinkcheck.findings import causes
from thinkcheck.pipeline.analysis import RequestAnalysis, RequestAnalyzer
from thinkcheck.wire.blocks import THINKING_TYPES
from thinkcheck.wire.codec import JSON, encode_json, encode_sorted_json
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.message import Message, is_blank
from thinkcheck.wire.models import MODELS, Model, ModelRegistry
from thinkcheck.wire.request import Request, ThinkingOptions
from thinkcheck.wire.validation.options import validate_request

# The options that some model rejects, which would end the validation before the prefix check.
_MODEL_OPTIONS = ("thinking", "tool_choice", "temperature", "top_p", "top_k", "output_config", "speed", "fallbacks")
_TEXT_KEY_LENGTH = 40
_MAX_CANDIDATES = 20
_BLOCK_PATH = re.compile(r"messages\.(\d+)\.content\.(\d+)")


def find_checking_model(name: str, models: ModelRegistry) -> Model:
    model = models.find_model(name) if isinstance(name, str) else None
    if model is None or not model.checks_prefix:
        names = ", ".join(other.name for other in MODELS.values() if other.checks_prefix)
        raise ValueError(escape_text(f"`as_model` must be a model with the prefix check, not {name!r}: {names}."))
    return model


class _Reply(NamedTuple):
    number: int
    # Empty if the reply has thinking of its own.
    signature: str
    state: PrefixState
    digests: frozenset[bytes]
    keys: frozenset[str]

    def contains_block(self, block: Block) -> bool:
        return block.digest in self.digests or not self.keys.isdisjoint(_iter_keys(block))


class UpgradeSimulator:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._reply_count = 0
        self._by_position: dict[tuple[bytes, ...], _Reply] = {}
        self._by_key: defaultdict[str, list[_Reply]] = defaultdict(list)
        self._messages: dict[tuple[Message, tuple[tuple[int, str], ...]], Message] = {}
        # The latest request before its conversion, and the index of each block that was inserted in it.
        self._original: Request | None = None
        self._insertions: dict[int, list[int]] = {}
        self._has_prefill = False

    def add_thinking(self, content: list[JSON], analysis: RequestAnalysis) -> list[JSON]:
        """Return `content`, the reply to the request of `analysis`, with thinking."""
        indexes = [
            index for index, block in enumerate(content) if not is_blank(block) and block["type"] != "compaction"
        ]
        types = {block["type"] for block in content}
        if not (indexes and analysis.history) or "fallback" in types or self._has_prefill:
            return content
        self._reply_count += 1
        signature = f"as-model-{self._reply_count}" if types.isdisjoint(THINKING_TYPES) else ""
        blocks = [
            build_content_block("assistant", index, content[index])
            for index in indexes
            if content[index]["type"] not in THINKING_TYPES
        ]
        keys = frozenset(key for block in blocks for key in _iter_keys(block))
        reply = _Reply(self._reply_count, signature, analysis.history.state, frozenset(b.digest for b in blocks), keys)
        for key in keys:
            self._by_key[key].append(reply)
        if blocks:
            self._by_position[_get_position(reply.state, blocks[0])] = reply
        return _insert_thinking(content, ((indexes[0], signature),)) if signature else content

    def convert_request(self, request: Request, history: History, analyzer: RequestAnalyzer) -> Request:
        """Return `request` for the new model, with the thinking of each recorded reply in its `history`."""
        self._original, self._insertions = request, {}
        self._has_prefill = len(request.messages) > 1 and _is_prefill(request.messages[-1])
        messages = list(request.messages)
        # The messages of a thread were converted before it stored them.
        for index, insertions in self._locate_replies(history, request.thread_message_count).items():
            messages[index] = self._convert_message(messages[index], tuple(insertions), analyzer)
            self._insertions[index] = [position + count for count, (position, _) in enumerate(insertions)]
        if self._has_prefill:
            messages.pop()
        body = replace(request.body, model=self.model.name, max_tokens=1, **dict.fromkeys(_MODEL_OPTIONS))
        thinking = ThinkingOptions(behavior=request.thinking.behavior)
        return replace(request, body=body, model=self.model, thinking=thinking, messages=messages)

    def _locate_replies(self, history: History, start: int) -> dict[int, list[tuple[int, str]]]:
        """Return the block index and signature of each reply in `history`, by the index of its message."""
        turns = [
            (state.parent, blocks, self._by_position.get(_get_position(state.parent, blocks[0])))
            for state, digests in reversed(list(history.state.iter_ancestors(start)))
            if digests.message.role == "assistant" and state.parent
            if (blocks := [block for block in digests.blocks if not block.is_thinking and block.kind != "compaction"])
        ]
        used_numbers, current = {reply.number for _, _, reply in turns if reply}, None
        locations: defaultdict[int, list[tuple[int, str]]] = defaultdict(list)
        for state, blocks, exact_reply in turns:
            if not (state.message and state.message.message.role == "assistant"):
                current = None
            for block in blocks:
                reply = exact_reply if block is blocks[0] else None
                if reply is None and not (current and current.contains_block(block)):
                    reply = self._find_modified_reply(state, block, used_numbers, is_first=current is None)
                if reply:
                    used_numbers.add(reply.number)
                    if reply.signature:
                        locations[state.message_count].append(
                            ((block if current else blocks[0]).index, reply.signature)
                        )
                    current = reply
        return locations

    def _find_modified_reply(
        self, state: PrefixState, block: Block, used: set[int], *, is_first: bool
    ) -> _Reply | None:
        """Return the reply that `block`, which follows `state`, is from, although it or its prefix has changed."""
        ranks = {}
        for key in _iter_keys(block):
            for reply in self._by_key.get(key, ())[-_MAX_CANDIDATES:]:
                previous, other = state.message, reply.state.message
                evidence = (
                    key.startswith("id:"),
                    is_first and reply.state.prefix.messages == state.prefix.messages,
                    is_first and bool(previous and other and previous.content_digests == other.content_digests),
                    is_first and reply.state.message_count == state.message_count,
                    key.startswith(("start:", "end:")) and len(block.data["text"]) >= _TEXT_KEY_LENGTH,
                )
                if any(evidence) and reply.number not in used:
                    ranks[(*evidence, reply.number)] = reply
        return ranks[max(ranks)] if ranks else None

    def _convert_message(
        self, message: Message, insertions: tuple[tuple[int, str], ...], analyzer: RequestAnalyzer
    ) -> Message:
        if (key := (message, insertions)) not in self._messages:
            data = encode_json({"role": "assistant", "content": _insert_thinking(message.blocks, insertions)})
            self._messages[key] = analyzer.cache.parse_message(data, 0)
        return self._messages[key]

    def annotate_analysis(self, analysis: RequestAnalysis) -> None:
        """Make the paths of `analysis` index the recorded request, and note an option that the model rejects."""
        original, request, exchange = self._original, analysis.request, analysis.exchange
        self._original = None
        if original is None or request is None:
            return
        if exchange.observations or exchange.notes or exchange.suspicion:
            exchange.map_paths = _create_path_mapper(self._insertions, exchange.map_paths or str)
        try:
            if not analysis.error:
                body = replace(original.body, model=self.model.name)
                validate_request(replace(request, body=body, thinking=original.thinking))
        except ApiError as error:
            summary = f"{self.model.name} would also reject an option: {truncate_text(error.message, 200)}"
            analysis.add_note(causes.NOT_JUDGED, summary, error.path)
        # The next request of a thread is compared with these options before it is converted.
        thinking = original.thinking._replace(type=original.thinking_type)
        analysis.request = replace(request, body=original.body, thinking=thinking)
        if self._has_prefill:
            analysis.add_note(causes.NOT_JUDGED, f"{self.model.name} would also reject a prefilled reply", "messages")


def _is_prefill(message: Message) -> bool:
    return message.role == "assistant" and message.block_types == {"text"}


def _get_position(state: PrefixState, block: Block) -> tuple[bytes, ...]:
    return state.root.system_digest, state.root.tools_digest, state.prefix.messages, block.digest


def _iter_keys(block: Block) -> Iterator[str]:
    """Yield the parts of `block` that an edit may leave intact."""
    if block.kind == "text":
        text = "".join(block.data["text"].split())
        yield f"start:{text[:_TEXT_KEY_LENGTH]}"
        yield f"end:{text[-_TEXT_KEY_LENGTH:]}"
    elif "id" in block.data:
        yield f"id:{block.data['id']}"
        yield f"call:{block.data.get('name')}{hash(encode_sorted_json(block.data.get('input')))}"
    else:
        yield block.digest.hex()


def _insert_thinking(content: list[JSON], insertions: tuple[tuple[int, str], ...]) -> list[JSON]:
    content = list(content)
    for index, signature in reversed(insertions):
        content.insert(index, {"type": "thinking", "thinking": "", "signature": signature})
    return content


def _create_path_mapper(insertions: dict[int, list[int]], map_paths: Callable[[str], str]) -> Callable[[str], str]:
    def restore_index(match: re.Match[str]) -> str:
        index = int(match[2]) - sum(position < int(match[2]) for position in insertions.get(int(match[1]), ()))
        return f"messages.{match[1]}.content.{index}"

    return lambda text: map_paths(_BLOCK_PATH.sub(restore_index, text))
