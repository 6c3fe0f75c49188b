"""Message threads: conversations that the server stores, so that a request sends only what is new (T1-T9)."""

import time
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from msgspec.structs import replace

from thinkcheck.common.linked_list import iter_reversed
from thinkcheck.pipeline.cache import ConversationCache
from thinkcheck.pipeline.interfaces import Reply
from thinkcheck.wire import errors, schema
from thinkcheck.wire.blocks import find_last_fallback, is_compaction
from thinkcheck.wire.codec import JSON, encode_json, encode_sorted_json
from thinkcheck.wire.headers import RequestHeaders
from thinkcheck.wire.message import Message
from thinkcheck.wire.request import Request
from thinkcheck.wire.system_and_tools import System, Tools
from thinkcheck.wire.tool_definitions import SERVER_FAMILIES, get_tool_family
from thinkcheck.wire.validation.options import count_cache_markers
from thinkcheck.wire.validation.server_calls import get_pending_calls

LIFETIME_SECONDS = 300
# Beyond either limit, the least recently used threads are evicted early, as the API permits (T9).
MAX_THREADS, MAX_THREAD_BYTES = 10_000, 32 << 20
# The protocol expects a client to answer these by sending its whole history again.
THREAD_ERRORS = (errors.THREAD_NOT_FOUND, errors.THREAD_CONTINUED, errors.THREAD_IN_FLIGHT, errors.THREAD_UNSUPPORTED)
_NO_SYSTEM, _NO_TOOLS = System([]), Tools([])
_State = Literal["streaming", "open", "in flight", "continued"]


@dataclass(slots=True)
class _StoredThread:
    owner: tuple[bytes, str]
    fingerprint: dict[str, bytes]
    system: System
    tools: Tools
    messages: list[Message]
    create_count: int
    size: int
    last_used: float
    state: _State = "streaming"


class ThreadStore:
    def __init__(self, cache: ConversationCache, *, loses_threads: bool) -> None:
        """With `loses_threads`, no thread is ever found, as the API permits (T9)."""
        self.loses_threads, self._cache = loses_threads, cache
        self._threads: dict[str, _StoredThread] = {}
        self.size_bytes = 0

    def clear(self) -> None:
        self._threads, self.size_bytes = {}, 0

    def expand_request(self, request: Request) -> Request:
        """Return `request` with the `system`, `tools` and messages of the thread that it continues, if any."""
        if not isinstance(continuation := request.body.thread, schema.ContinueThread):
            return request
        if request.system.prompt_blocks:  # An attribution block that the platform does not discard (T3).
            raise errors.THREAD_RESENT_FIELD("system")
        self._evict_threads()
        thread = None if self.loses_threads else self._threads.get(continuation.previous_message_id)
        if thread is None or thread.state == "streaming" or thread.owner != _get_owner(request.headers):
            raise errors.THREAD_NOT_FOUND("thread")
        blocks = (block for message in request.messages for block in message.blocks)
        if any(is_compaction(block) and not block.get("signature") for block in blocks):
            raise errors.THREAD_NOT_FOUND("thread")
        if thread.state != "open":
            raise (errors.THREAD_CONTINUED if thread.state == "continued" else errors.THREAD_IN_FLIGHT)("thread")
        fingerprint = _compute_fingerprint(request)
        if changed_fields := [name for name, value in fingerprint.items() if thread.fingerprint[name] != value]:
            raise errors.THREAD_FINGERPRINT("thread", fields=", ".join(changed_fields))
        return replace(
            request,
            system=thread.system,
            tools=thread.tools,
            messages=thread.messages + request.messages,
            thread_message_count=len(thread.messages),
            thread_create_count=thread.create_count,
        )

    def store_reply(self, request: Request, reply: Reply, content: list[JSON]) -> None:
        """Store a reply that is about to be sent, unless it is a fallback, compacts or has a truncated call (T6)."""
        self._set_previous_state(request, "in flight")
        is_fallback = reply.served_by not in (None, request.body.model) or find_last_fallback(content) >= 0
        # With resumption, `content` has only complete blocks (R19).
        ends_in_call = bool(content) and content[-1]["type"].endswith("tool_use") and not request.enables_resumption
        if is_fallback or any(map(is_compaction, content)) or (ends_in_call and reply.stop_reason == "max_tokens"):
            return
        raw_message = encode_json({"role": "assistant", "content": content})
        message = self._cache.parse_message(raw_message, len(request.messages))
        messages, system, tools = [*request.messages, message], request.system, request.tools
        size = system.size + tools.size + sum([message.size for message in messages])
        owner, fingerprint, now = _get_owner(request.headers), _compute_fingerprint(request), time.monotonic()
        count = request.thread_create_count or len(request.messages)
        self._threads[reply.message_id] = _StoredThread(owner, fingerprint, system, tools, messages, count, size, now)
        self.size_bytes += size
        self._evict_threads()

    def finish_reply(self, request: Request, message_id: str, *, is_delivered: bool) -> None:
        self._set_previous_state(request, "continued" if is_delivered else "open")
        if is_delivered:
            self._set_state(message_id, "open")
        elif message_id in self._threads:
            self.size_bytes -= self._threads.pop(message_id).size

    def _set_previous_state(self, request: Request, state: _State) -> None:
        if isinstance(thread := request.body.thread, schema.ContinueThread):
            self._set_state(thread.previous_message_id, state)

    def _set_state(self, message_id: str, state: _State) -> None:
        if thread := self._threads.pop(message_id, None):
            thread.state, thread.last_used = state, time.monotonic()
            if state == "continued":
                # Otherwise a thread's memory would grow with the square of its length.
                self.size_bytes -= thread.size
                thread.system, thread.tools, thread.messages, thread.size = _NO_SYSTEM, _NO_TOOLS, [], 0
            self._threads[message_id] = thread

    def _evict_threads(self) -> None:
        # The dictionary is in order of last use.
        deadline = time.monotonic() - LIFETIME_SECONDS
        while self._threads:
            oldest_id = next(iter(self._threads))
            count = len(self._threads)
            is_full = count > MAX_THREADS or (self.size_bytes > MAX_THREAD_BYTES and count > 2)
            if not is_full and self._threads[oldest_id].last_used >= deadline:
                return
            self.size_bytes -= self._threads.pop(oldest_id).size


def _get_owner(headers: RequestHeaders) -> tuple[bytes, str]:
    return headers.key_digest, headers.passthrough_profile_id


def _compute_fingerprint(request: Request) -> dict[str, bytes]:
    """Return the encoded fields that a thread cannot change (T4). An explicit default equals an omitted one."""
    body = request.body
    fields = {
        "model": body.model,
        "tool_choice": body.tool_choice or schema.AutoChoice(),
        # `display` and `block_binding` may change.
        "thinking": (request.thinking_type, request.thinking.budget),
        "mcp_servers": request.mcp_servers_without_tokens,
        "context_management": request.edits,
        "output_config": body.output_config or schema.OutputConfig(),
        "container.skills": request.skills,
        "cache_control": body.cache_control and (body.cache_control.ttl or "5m"),
        "betas": sorted(request.headers.betas),
        "fallbacks": body.fallbacks is not None,
    }
    return {name: encode_sorted_json(value) for name, value in fields.items()}


def validate_thread_support(request: Request) -> None:
    """Raise if `request` uses a feature that threads do not support (T7)."""
    is_compacted = any(block.get("signature") for _, _, block in request.find_blocks("compaction"))
    has_edits = request.body.compaction is not None or is_compacted or not all(map(_is_supported_edit, request.edits))
    if has_edits or count_cache_markers(request) > 4:
        error = errors.THREAD_UNSUPPORTED("context_management" if has_edits else "cache_control")
        error.details["unsupported"] = [error.path]
        raise error
    if request.state.async_calls.results and request.thread_message_count and _needs_full_history(request):
        raise errors.THREAD_NOT_FOUND("thread")


def _needs_full_history(request: Request) -> bool:
    """Return True if a continuation has a running or late result that a thread cannot take (Y20)."""
    count = request.thread_message_count
    results = list(takewhile(lambda result: result.message >= count, iter_reversed(request.state.async_calls.results)))
    if not results:
        return False
    if get_pending_calls(request) or any(
        result.call and result.call["name"] not in request.tools.by_name for result in results
    ):
        return True
    has_server_tool = any(get_tool_family(tool) in SERVER_FAMILIES for tool in request.tools.definitions)
    follows_end_turn = not request.messages[count - 1].calls
    is_compacted = any(map(is_compaction, request.messages[0].blocks[:1]))
    return any(result.is_late for result in results) and (is_compacted or (follows_end_turn and has_server_tool))


def _is_supported_edit(edit: JSON) -> bool:
    if edit.get("type") == "compact_20260112":
        return edit.get("pause_after_compaction") is True and edit.get("instructions") is None
    return edit.get("type") == "clear_thinking_20251015" and edit.get("keep") in ("all", {"type": "all"})
