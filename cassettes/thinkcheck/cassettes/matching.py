"""The keys by which a request matches a recorded one, and the comparison with the nearest one after a miss."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from yarl import URL

from thinkcheck.binding.canonical import canonicalize_block, canonicalize_system, canonicalize_tool
from thinkcheck.binding.diff import count_common_blocks, get_content_blocks
from thinkcheck.binding.digests import DIGEST_SIZE, compute_digest
from thinkcheck.binding.history import History, Snapshot
from thinkcheck.cassettes.interaction import Interaction, find_boundary
from thinkcheck.cassettes.volatile import VolatileMask
from thinkcheck.wire import schema
from thinkcheck.wire.codec import JSON, decode_json, encode_sorted_json
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.message import Message
from thinkcheck.wire.request import Request

# Fields that are compared in their canonical form, or that do not affect what the model writes.
_EXCLUDED_FIELDS = (
    *("model", "messages", "system", "tools", "thinking", "tool_choice", "mcp_servers", "output_format"),
    *("stream", "metadata", "cache_control", "service_tier", "thread", "speed", "inference_geo", "diagnostics"),
    *("server_timeout_minutes", "billing_policy", "fallback_credit_token"),
)
_OPTION_FIELDS = tuple(name for name in schema.Body.__struct_fields__ if name not in _EXCLUDED_FIELDS)
_API_PATH = re.compile(r"/(?:messages|models?|files|projects)\b.*")


class RequestOutline(NamedTuple):
    """The parts of a request that decide a match."""

    options: JSON
    snapshot: Snapshot


def build_outline(request: Request, history: History) -> RequestOutline:
    return RequestOutline(_get_match_options(request), history.snapshot)


def _get_match_options(request: Request) -> JSON:
    """Return the options of `request` that affect the reply. An explicit default equals an omitted one."""
    body, thinking = request.body, request.thinking
    values = {name: getattr(body, name) for name in _OPTION_FIELDS} | {
        "model": request.model.name,
        "thinking": {
            "type": request.thinking_type,
            "display": thinking.display or request.model.default_display,
            "budget_tokens": thinking.budget,
        },
        "tool_choice": body.tool_choice or schema.AutoChoice(),
        "output_format": request.output_format,
        "mcp_servers": [server | {"authorization_token": None} for server in body.mcp_servers or ()],
    }
    options = _remove_nulls(msgspec.to_builtins(values))
    options.get("output_config", {}).pop("format", None)
    if not options["tool_choice"].get("disable_parallel_tool_use"):
        options["tool_choice"].pop("disable_parallel_tool_use", None)
    return {name: value for name, value in options.items() if value not in ([], {})}


def _remove_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    return value


def compute_conversation_key(request: Request, history: History) -> bytes:
    """Return a digest of the options and the canonical content. It omits thinking, which the prefix check covers."""
    root = history.state.root
    digests = [root.system_digest, root.tools_digest, history.state.prefix.messages]
    digests += sorted(root.deferred_tools.values())
    urls = _get_source_urls(message for _, message in request.feature_messages)
    return compute_digest(b"".join(digests) + encode_sorted_json([urls, _get_match_options(request)]))


def compute_masked_key(outline: RequestOutline, mask: VolatileMask) -> bytes:
    """Like `compute_conversation_key`, but equal for requests that differ only in the matches of `mask`."""
    options = mask.mask_value([_get_source_urls(outline.snapshot.messages), outline.options])
    return compute_digest(mask.compute_key(outline.snapshot) + encode_sorted_json(options))


def _get_source_urls(messages: Iterable[Message]) -> list[str]:
    """Return the image and document URLs. The prefix check cannot see their content, but it affects the reply."""
    return [name for message in messages for _, source_type, name in message.sources if source_type == "url"]


def compute_suffix_key(request: Request, history: History, last_block_id: bytes) -> bytes:
    """Return a digest of the options, the last thinking block's recorded id, and the content after that block."""
    ref = history.last_thinking_block
    ancestors = history.state.iter_ancestors(ref.message if ref else history.state.start)
    digests = b"".join([message.content_digests for _, message in ancestors][::-1])
    suffix = digests[len(digests) - (history.state.offset - (ref.offset if ref else 0)) :]
    return compute_digest(last_block_id + suffix + encode_sorted_json(_get_match_options(request)))


def compute_literal_key(interaction: Interaction, mask: VolatileMask | None = None) -> bytes:
    """Return a digest of the method, route, query and body, for a request that has no conversation key."""
    data = interaction.request_bytes
    try:
        data = encode_sorted_json(mask.mask_value(decode_json(data)) if mask else decode_json(data))
    except ApiError, RecursionError:
        if boundary := find_boundary(data):  # Each upload has a random boundary.
            data = data.replace(boundary, b"--")
    query = sorted((name, value) for name, value in _parse_url(interaction).query.items() if value and name != "beta")
    return compute_digest(repr([interaction.method, get_route(interaction), query]).encode() + data)


def get_route(interaction: Interaction) -> str:
    """Return the path of the URL, without a gateway's prefix."""
    path = _parse_url(interaction).raw_path
    return match[0] if (match := _API_PATH.search(path)) else path


def _parse_url(interaction: Interaction) -> URL:
    try:
        return URL(interaction.url, encoded=True)
    except ValueError:  # A recorder may have replaced the host with a placeholder such as `[HOST]`.
        path, _, query = interaction.url.partition("?")
        return URL.build(path=path, query_string=query, encoded=True)


def is_api_route(interaction: Interaction) -> bool:
    route = get_route(interaction)
    return bool(_API_PATH.match(route)) or "/v1/" in route


def compute_similarity(recorded: RequestOutline, live: RequestOutline) -> tuple[int, bool, bool]:
    """Return a sort key that is greatest for the `recorded` request with the fewest blocks that differ from `live`."""
    first, second = recorded.snapshot.content_digests, live.snapshot.content_digests
    common_count = count_common_blocks(first, second) + count_common_blocks(first[::-1], second[::-1])
    block_counts = len(first) // DIGEST_SIZE, len(second) // DIGEST_SIZE
    score = min(common_count, *block_counts) - max(block_counts)
    return score, recorded.snapshot.has_same_system_and_tools(live.snapshot), recorded.options == live.options


def build_diff_values(recorded: RequestOutline, live: RequestOutline) -> tuple[JSON, JSON]:
    """Return both requests in canonical form, with only the first block that differs in place of their messages."""
    index = count_common_blocks(recorded.snapshot.content_digests, live.snapshot.content_digests)
    differing_blocks = [get_content_blocks(snapshot)[index : index + 1] for _, snapshot in (recorded, live)]
    path = next((blocks[0].path for blocks in reversed(differing_blocks) if blocks), "")
    values = []
    for (options, snapshot), blocks in zip((recorded, live), differing_blocks, strict=True):
        value: JSON = {path: canonicalize_block(blocks[0].block.data)} if blocks else {}
        value["system"] = canonicalize_system(snapshot.system)
        value["tools"] = {name: canonicalize_tool(tool) for name, tool in snapshot.tools.by_name.items()}
        value["urls"] = [] if any(differing_blocks) else _get_source_urls(snapshot.messages)
        values.append(value | options)
    return values[0], values[1]
