"""The API's prompt cache: its entries, the usage that it reports, and `diagnostics` (C1-C24)."""

import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator

from msgspec import Struct

from thinkcheck.binding.cache_keys import CONTENT_OPTIONS, Breakpoint, CacheKey, CachePrompt, CachePromptBuilder, Prefix
from thinkcheck.binding.check import PrefixCheckResult
from thinkcheck.binding.digests import digest_message
from thinkcheck.binding.history import History
from thinkcheck.findings.diagnosis.cache import PromptChange, build_miss_note, find_prompt_change
from thinkcheck.findings.records import CacheMiss, CacheUsage, Exchange
from thinkcheck.pipeline.usage import count_input_tokens
from thinkcheck.wire import betas
from thinkcheck.wire.blocks import is_server_result
from thinkcheck.wire.codec import JSON, encode_sorted_json
from thinkcheck.wire.message import Message
from thinkcheck.wire.request import Request

LIFETIME_SECONDS = {"5m": 300, "1h": 3600}
LOOKBACK_POSITIONS = 20
# For the entries, and again for the requests that `diagnostics` can name. The least recently used are evicted.
MAX_ENTRIES = 10_000
# The prompts of earlier requests share their blocks, but each has its own removed blocks. This limits their sum.
MAX_STORED_REMOVALS = 20_000
# On the Claude API, consecutive blocks of one of these types are one position (C2).
_GROUPED_TYPES = ("tool_use", "tool_result")
# A scenario can force these changes, with an outage, a full context window or a new day.
_FORCED_CATEGORIES = ("model", "scope", "system", "messages")
_MISS_REASONS = {category: f"{category}_changed" for category in ("model", "tools", "system", "messages")}
_LOOKBACK_CHANGE = PromptChange(
    "messages",
    "messages",
    f"no breakpoint is within {LOOKBACK_POSITIONS} blocks after the cached prefix",
    "keep a breakpoint where the previous request had its last one.",
    0,
)


class _Entry(Struct, frozen=True, gc=False):
    ttl: str
    token_count: int
    expires_at: float


class CacheLookup(Struct, frozen=True):
    """What a request reads from the cache, and what it writes once it gets a reply."""

    request: Request
    history: History
    prompt: CachePrompt
    # Those that reach the model's minimum size.
    breakpoints: list[Breakpoint]
    hit: Prefix | None
    usage: CacheUsage
    diagnostics: JSON | None

    def update_message(self, message: JSON, adjusted_count: int | None) -> None:
        """Set `diagnostics` and the cache counts of the response `message` (C20).

        `adjusted_count` is the input that a scenario reports instead of the real one. Any surplus is uncached.
        """
        usage, model_id = self.usage, self.request.body.model
        message["diagnostics"] = self.diagnostics
        total = usage.read_tokens + usage.write_tokens + usage.uncached_tokens
        top_level = [message["usage"]] if message["model"] == model_id else []
        for counts in (*top_level, *message["usage"].get("iterations", ())):
            # Any other count is scripted, or describes a compacted prompt or a fallback model's.
            if counts["input_tokens"] in (total, adjusted_count) and counts.get("model", model_id) == model_id:
                read_count = min(usage.read_tokens, counts["input_tokens"] - 1)
                write_count = min(usage.write_tokens, counts["input_tokens"] - 1 - read_count)
                long_count = min(usage.write_1h_tokens, write_count)
                counts["input_tokens"] -= read_count + write_count
                counts["cache_read_input_tokens"], counts["cache_creation_input_tokens"] = read_count, write_count
                counts["cache_creation"] = {
                    "ephemeral_5m_input_tokens": write_count - long_count,
                    "ephemeral_1h_input_tokens": long_count,
                }


class PromptCache:
    """The cache of one workspace. The workspace's lock guards it."""

    def __init__(self, trigger_tokens: int | None) -> None:
        self._trigger_tokens = trigger_tokens
        self._builder = CachePromptBuilder()
        self._entries: OrderedDict[CacheKey, _Entry] = OrderedDict()
        # By message id, each request that has `diagnostics`, with the fields that make a comparison unavailable.
        self._fingerprints: OrderedDict[tuple[str, str], tuple[Exchange, bytes]] = OrderedDict()
        # The last request for each model, `system` and `tools`, as the prefix check compares them.
        self._by_root: OrderedDict[Hashable, Exchange] = OrderedDict()
        # The requests whose prompt has removed blocks, oldest first, each with their number.
        self._removal_counts: deque[tuple[Exchange, int]] = deque()
        self._removal_total = 0

    def look_up(
        self, request: Request, history: History, result: PrefixCheckResult, platform: str, account: str
    ) -> CacheLookup:
        """Return the cache's result for the accepted `request`, without changing an entry."""
        total, _, _, removals = count_input_tokens(request, history, result, self._trigger_tokens)
        prompt = self._builder.build_prompt(
            request, history.state, removals, {"platform": platform, "account": account}
        )
        breakpoints = [point for point in prompt.breakpoints if _is_cacheable(point.prefix, request)]
        hit = self._find_hit(prompt, breakpoints, groups_blocks=platform == "anthropic")
        # The API always leaves a few tokens after the last block uncached.
        end = min(breakpoints[-1].prefix.token_count, total - 1) if breakpoints else 0
        read_count = min(self._entries[hit.key].token_count, end) if hit else 0
        end = read_count if hit and hit.key == breakpoints[-1].prefix.key else end
        long_end = max([read_count] + [point.prefix.token_count for point in breakpoints if point.ttl == "1h"])
        usage = CacheUsage(
            read_count,
            end - read_count,
            min(long_end, end) - read_count,
            total - end,
            tuple(point.prefix.block.path for point in prompt.breakpoints),
            hit.block.path if hit else None,
        )
        diagnostics = self._compare_fingerprints(request, prompt) if platform == "anthropic" else None
        return CacheLookup(request, history, prompt, breakpoints, hit, usage, diagnostics)

    def _get_entry(self, key: CacheKey) -> _Entry | None:
        entry = self._entries.get(key)
        return entry if entry and entry.expires_at > time.monotonic() else None

    def _find_hit(self, prompt: CachePrompt, breakpoints: list[Breakpoint], *, groups_blocks: bool) -> Prefix | None:
        """Return the longest prefix with an entry that one of `breakpoints` finds (C2, C21)."""
        long_end = max([point.prefix.token_count for point in breakpoints if point.ttl == "1h"], default=0)
        for point in reversed(breakpoints):
            for prefix in _iter_lookback(prompt, point.prefix, groups_blocks=groups_blocks):
                entry = self._get_entry(prefix.key)
                if entry and (entry.ttl == "1h" or prefix.token_count >= long_end):
                    return prefix
        return None

    def _compare_fingerprints(self, request: Request, prompt: CachePrompt) -> JSON | None:
        """Return the response's `diagnostics` (C23, C24)."""
        if not (message_id := request.body.diagnostics and request.body.diagnostics.previous_message_id):
            return None
        exchange, fields = self._fingerprints.get((prompt.options["tools"]["account"], message_id), (None, b""))
        if not (previous := exchange and exchange.cache_prompt):
            return {"cache_miss_reason": {"type": "previous_message_not_found"}}
        if not (previous.breakpoints and prompt.breakpoints):
            return None
        previous_end = previous.breakpoints[-1].prefix
        # An appended message is no difference, even if its content invalidates earlier entries.
        change = find_prompt_change(previous, previous_end, prompt, prompt.breakpoints[-1].prefix, CONTENT_OPTIONS)
        if change and change.category in _MISS_REASONS:
            missed_count = max(0, previous_end.token_count - change.token_offset)
            return {
                "cache_miss_reason": {"type": _MISS_REASONS[change.category], "cache_missed_input_tokens": missed_count}
            }
        if change or fields != _encode_compared_fields(request):
            return {"cache_miss_reason": {"type": "unavailable"}}
        return None

    def store_result(self, lookup: CacheLookup, exchange: Exchange, message_id: str, content: list[JSON]) -> None:
        """Write the entries of `lookup`, whose request got a reply with `content`, and record it on `exchange`."""
        request, prompt, usage, root = lookup.request, lookup.prompt, lookup.usage, lookup.history.state.root
        root_key = (*prompt.options["tools"].values(), root.system_digest, root.tools_digest)
        parent = exchange.parent_reply
        previous = parent.exchange if parent else self._by_root.get(root_key)
        miss = self._explain_miss(lookup, exchange, previous, is_same_conversation=bool(parent)) if previous else None
        exchange.cache, exchange.cache_prompt = usage._replace(miss=miss) if miss else usage, prompt
        if prompt.removals:
            self._limit_removals(exchange, len(prompt.removals))
        end = usage.read_tokens + usage.write_tokens
        for point in [Breakpoint(lookup.hit, "5m"), *lookup.breakpoints] if lookup.hit else lookup.breakpoints:
            self._write_entry(point.prefix.key, point.ttl, min(point.prefix.token_count, end))
        if prompt.breakpoints and any(map(is_server_result, content)):
            self._write_server_results(lookup, content)
        _put_item(self._by_root, root_key, exchange)
        if request.body.diagnostics:
            key = (prompt.options["tools"]["account"], message_id)
            _put_item(self._fingerprints, key, (exchange, _encode_compared_fields(request)))

    def _limit_removals(self, exchange: Exchange, count: int) -> None:
        """Count the removals of `exchange`, and release the prompts of the oldest other requests beyond the limit."""
        while self._removal_counts and self._removal_total + count > MAX_STORED_REMOVALS:
            oldest, oldest_count = self._removal_counts.popleft()
            oldest.cache_prompt, self._removal_total = None, self._removal_total - oldest_count
        self._removal_counts.append((exchange, count))
        self._removal_total += count

    def _write_entry(self, key: CacheKey, ttl: str, token_count: int) -> None:
        """Create an entry, or renew the existing one with its own TTL (C6)."""
        if entry := self._get_entry(key):
            ttl, token_count = entry.ttl, entry.token_count
        _put_item(self._entries, key, _Entry(ttl, token_count, time.monotonic() + LIFETIME_SECONDS[ttl]))

    def _write_server_results(self, lookup: CacheLookup, content: list[JSON]) -> None:
        """Write an entry after each server tool result in the reply's `content` (C22)."""
        state = lookup.history.state.append_message(
            digest_message(Message({"role": "assistant", "content": content}, 0))
        )
        for prefix in lookup.prompt.iter_section(self._builder.get_last_block(state)):
            if prefix.block.message < lookup.history.state.message_count:
                break
            if is_server_result(prefix.block.data) and _is_cacheable(prefix, lookup.request):
                self._write_entry(prefix.key, "5m", prefix.token_count)

    def _explain_miss(
        self, lookup: CacheLookup, exchange: Exchange, previous: Exchange, *, is_same_conversation: bool
    ) -> CacheMiss | None:
        """If a change kept the request from reading the last entry of `previous`, add a note and return the miss."""
        old, new = previous.cache_prompt, lookup.prompt
        if old is None or not lookup.breakpoints:
            return None
        # Another conversation, or one that the API compacted, has only `tools` and `system` in common.
        shares_messages = is_same_conversation and old.epoch == new.epoch
        prefixes = [
            point.prefix for point in old.breakpoints if shares_messages or point.prefix.block.section != "messages"
        ]
        old_end, new_end = prefixes[-1] if prefixes else None, lookup.breakpoints[-1].prefix
        if old_end is None or not (entry := self._get_entry(old_end.key)):
            return None
        token_count = min(entry.token_count - lookup.usage.read_tokens, lookup.usage.write_tokens)
        if token_count <= 0:
            return None
        change = find_prompt_change(old, old_end, new, new_end)
        # Without a change, a reachable entry is ignored only because the TTL was raised (C21).
        is_ttl_raised = entry.ttl == "5m" and lookup.usage.write_1h_tokens > 0
        if change is None and new_end.token_count > old_end.token_count and not is_ttl_raised:
            change = _LOOKBACK_CHANGE._replace(path=new_end.block.path)
        if change is None or not change.fix or (exchange.permits_rewrite and change.category in _FORCED_CATEGORIES):
            return None
        miss = CacheMiss(change.summary, change.path, token_count, previous.number)
        exchange.notes.append(build_miss_note(miss, change, (exchange.map_paths or str)(change.path)))
        return miss


def _is_cacheable(prefix: Prefix, request: Request) -> bool:
    return prefix.token_count + request.tools.implicit_token_count >= request.model.min_cache_tokens


def _iter_lookback(prompt: CachePrompt, start: Prefix, *, groups_blocks: bool) -> Iterator[Prefix]:
    position_count, later_type = 0, None
    for prefix in prompt.iter_prefixes(start.block, start.block.section):
        block_type = prefix.block.data.get("type")
        position_count += not (groups_blocks and block_type == later_type and block_type in _GROUPED_TYPES)
        if position_count > LOOKBACK_POSITIONS:
            return
        yield prefix
        later_type = block_type


def _encode_compared_fields(request: Request) -> bytes:
    """Return the fields that are in no cache key, but for which `diagnostics` reports `unavailable`."""
    budget = request.body.output_config and request.body.output_config.task_budget
    # In a recording, the threads beta and two others differ without that result.
    beta_names = sorted(request.headers.betas & betas.MODELED - {betas.THREADS})
    return encode_sorted_json((request.edits, request.output_format, budget, beta_names))


def _put_item[K, V](items: OrderedDict[K, V], key: K, value: V) -> None:
    items[key] = value
    items.move_to_end(key)
    if len(items) > MAX_ENTRIES:
        items.popitem(last=False)
