"""Find and remove the features of a conversation that a client must opt in to, and therefore need not support."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from thinkcheck.strategies.conversation import Conversation, get_blocks, is_thinking, omit_keys
from thinkcheck.strategies.generators.blocks import ADVISOR_BETA, LOOKUP_TOOL
from thinkcheck.wire import betas
from thinkcheck.wire.blocks import is_programmatic
from thinkcheck.wire.codec import JSON


class _Feature(NamedTuple):
    """The parts of a request that belong to one feature."""

    # Matches its content blocks, tools and context edits. The result of a matching call also belongs to it.
    matches: Callable[[JSON], object] = lambda item: False
    # Keys of the request, a message, a block or a tool.
    keys: tuple[str, ...] = ()
    betas: tuple[str, ...] = ()


def _match_types(*prefixes: str) -> Callable[[JSON], bool]:
    return lambda item: str(item.get("type")).startswith(prefixes)


def _is_server_tool(item: JSON) -> bool:
    return _match_types("server_tool_use", "web_", "code_execution", "tool_search", "advisor")(item)


def _is_wait_tool(item: JSON) -> bool:
    return item.get("name") == "wait" and "input_schema" not in item


def _is_tool_change(item: JSON) -> bool:
    return _match_types("tool_reference", "tool_addition", "tool_removal")(item) or "defer_loading" in item


# A feature precedes any that it depends on, since a failure names the first one without which it passes.
_FEATURES = {
    "pause_turn": _Feature(),
    "programmatic_calls": _Feature(keys=("container", "allowed_callers")),
    "async_tools": _Feature(_is_wait_tool, ("status",)),
    "resumption": _Feature(keys=("resumption",), betas=(betas.RESUMPTION,)),
    "context_edits": _Feature(_match_types("clear_"), betas=(betas.CONTEXT_MANAGEMENT,)),
    "cache_control": _Feature(keys=("cache_control",)),
    "citations": _Feature(keys=("citations",)),
    "clear_at": _Feature(keys=("clear_at",), betas=(betas.CLEAR_AT,)),
    "turn_effort": _Feature(keys=("output_config",), betas=(betas.TURN_EFFORT,)),
    "tool_changes": _Feature(_is_tool_change, betas=(betas.TOOL_CHANGES, betas.INLINE_TOOLS)),
    "compaction": _Feature(_match_types("compact"), betas=(betas.COMPACT_ON_DEMAND, betas.COMPACT_THRESHOLD)),
    "fallback": _Feature(_match_types("fallback"), betas=(betas.FALLBACK,)),
    "images": _Feature(_match_types("image")),
    "documents": _Feature(_match_types("document", "search_result", "container_upload")),
    "mcp": _Feature(_match_types("mcp_"), ("mcp_servers",), betas.MCP),
    "server_tools": _Feature(_is_server_tool, ("container", "allowed_callers"), (ADVISOR_BETA,)),
    "system_messages": _Feature(betas=(betas.CLEAR_AT, betas.TURN_EFFORT)),
}


class _FeatureRemover:
    def __init__(self, names: Collection[str]) -> None:
        self._names, self._features = names, [_FEATURES[name] for name in _FEATURES if name in names]
        self._keys = [key for feature in self._features for key in feature.keys]
        self._removed_call_ids: set[str] = set()

    def convert_conversation(self, conversation: Conversation) -> tuple[list[JSON], list[str], JSON]:
        """Return the messages, betas and other fields of `conversation` without the features."""
        fields = omit_keys(conversation.request, "model", "messages", *self._keys)
        if edits := self._filter_items(fields.pop("context_management", {}).get("edits", [])):
            fields["context_management"] = {"edits": edits}
        for key in ("tools", "system"):
            if isinstance(fields.get(key), list):
                fields[key] = self._filter_items(fields[key])
        if fields.get("tools") and all(tool.get("defer_loading") for tool in fields["tools"]):
            fields["tools"].insert(0, LOOKUP_TOOL)  # The API requires one tool that is not deferred.
        removed_betas = [beta for feature in self._features for beta in feature.betas]
        remaining_betas = [beta for beta in conversation.betas if beta not in removed_betas]
        fields = {key: value for key, value in fields.items() if value != []}
        return self._convert_messages(conversation.messages), remaining_betas, fields

    def _convert_messages(self, messages: list[JSON]) -> list[JSON]:
        removes_pauses = "pause_turn" in self._names or "server_tools" in self._names
        if "programmatic_calls" in self._names or "server_tools" in self._names:
            self._remove_programs(messages)
        converted: list[JSON] = []
        for original in messages:
            message, role = omit_keys(original, *self._keys), original["role"]
            if isinstance(original["content"], list):
                message["content"] = self._filter_items(original["content"])
            is_emptied = message != original and not message["content"]
            if role == "system" and (is_emptied or "system_messages" in self._names):
                continue
            if removes_pauses and role == "assistant" and converted and converted[-1]["role"] == "assistant":
                message["content"] = converted.pop()["content"] + message["content"]
            converted.append(message)
        for message in converted:
            blocks = get_blocks(message["content"])
            if message["role"] != "system" and (not blocks or is_thinking(blocks[-1])):
                message["content"] = [*blocks, {"type": "text", "text": "Text"}]
        return converted

    def _remove_programs(self, messages: list[JSON]) -> None:
        """Make each client call from code a direct call, and mark its code execution for removal."""
        for message in messages:
            for block in get_blocks(message["content"]):
                if block["type"] == "tool_use" and is_programmatic(block):
                    self._removed_call_ids.add(block.pop("caller")["tool_id"])

    def _filter_items(self, items: list[JSON]) -> list[JSON]:
        remaining = []
        for item in items:
            call_id = item.get("tool_use_id") or item.get("id")
            if call_id in self._removed_call_ids or any(feature.matches(item) for feature in self._features):
                self._removed_call_ids.update(filter(None, [call_id]))
                continue
            if item.get("status") == "running" and "async_tools" in self._names:
                self._removed_call_ids.add(item["tool_use_id"])  # It becomes the call's only result.
            remaining.append(item := omit_keys(item, *self._keys))
            if item.get("type") == "tool_result" and isinstance(item.get("content"), list):
                item["content"] = self._filter_items(item["content"]) or "Result"
        return remaining


def find_optional_features(conversation: Conversation) -> list[str]:
    """Return the optional features in `conversation`, each before those that it depends on."""
    original = _FeatureRemover(()).convert_conversation(conversation)
    return [name for name in _FEATURES if _FeatureRemover([name]).convert_conversation(conversation) != original]


def remove_features(conversation: Conversation, names: Collection[str]) -> Conversation:
    """Return `conversation` without the optional features `names`. Raise `ValueError` if the result is invalid."""
    messages, remaining_betas, fields = _FeatureRemover(names).convert_conversation(conversation)
    return Conversation(messages, model=conversation.model, betas=remaining_betas, **fields)


def find_failing_features(names: Sequence[str], passes_without: Callable[[Collection[str]], bool]) -> list[str]:
    """Return a minimal subset of `names` without which a failing case passes, or [] if it fails without all of them.

    `passes_without` raises `ValueError` if the case cannot be built without those features.
    """

    def is_sufficient(subset: list[str]) -> bool:
        with suppress(ValueError):
            return bool(subset) and passes_without(subset)
        return False

    if single_name := next((name for name in names if is_sufficient([name])), None):
        return [single_name]
    required = list(names) if len(names) > 1 and is_sufficient(list(names)) else []
    for name in reversed(required):
        subset = [other for other in required if other != name]
        required = subset if is_sufficient(subset) else required
    return required
