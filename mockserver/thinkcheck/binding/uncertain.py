"""Changes that the mock accepts because no source shows whether the API does (B25, B29, B31)."""

from collections.abc import Iterator
from typing import NamedTuple

from thinkcheck.binding.check import PrefixCheckResult
from thinkcheck.binding.history import History, Snapshot
from thinkcheck.binding.signature import SignaturePayload
from thinkcheck.wire.codec import JSON
from thinkcheck.wire.models import checks_prefix, find_model
from thinkcheck.wire.request import Request
from thinkcheck.wire.tool_definitions import get_tool_name


class UncertainChange(NamedTuple):
    path: str
    description: str


def get_newest_accepted_payload(history: History, result: PrefixCheckResult) -> SignaturePayload | None:
    """Return the payload of the last thinking block, if it passed and its model checks prefixes."""
    ref = history.last_thinking_block
    if ref is None or (result.mismatches and result.mismatches[-1].ref is ref):
        return None
    payload = ref.block.payload
    return payload if payload and checks_prefix(payload.model) else None


def find_listing_changes(history: History, result: PrefixCheckResult) -> Iterator[UncertainChange]:
    """Yield each changed MCP tool list that may fail a block which passed (B29)."""
    snapshot = history.snapshot
    failed_ids = {mismatch.payload.id for mismatch in result.mismatches}
    payloads = filter(None, (ref.block.payload for ref in history.thinking_blocks))
    bindings = ((payload.model, payload.unbound_listings) for payload in payloads if payload.id not in failed_ids)
    for model_id, listings in dict.fromkeys(bindings):
        for listing in listings:
            if (server := snapshot.external_content.find_changed_server((listing,))) is None:
                continue
            # The documented exemption covers a list that the API fetches, and not one in the request's `tools`.
            is_in_request = snapshot.tools.by_name.get(f"mcp_toolset:{server}", {}).get("tools") is not None
            if is_in_request or ((model := find_model(model_id)) and model.mcp_list_check == "unknown"):
                description = f"the tool list of the MCP server `{server}` changed before thinking of {model_id}"
                yield UncertainChange("tools", description)


def find_request_changes(
    request: Request, current: Snapshot, previous: Snapshot, *, is_cloud: bool
) -> Iterator[UncertainChange]:
    """Yield the uncertain differences between two prefixes that have the same canonical form."""
    if is_cloud and current.system.attribution != previous.system.attribution:
        yield UncertainChange("system.0", "the attribution block changed on a cloud platform")
    if current.tools is not previous.tools:
        for index, (name, tool) in enumerate(current.tools.by_name.items()):
            is_in_prefix = not tool.get("defer_loading") or name in previous.state.prefix.referenced_tool_names
            if is_in_prefix and _differs_in_eager_streaming(tool, previous.tools.by_name.get(name, tool)):
                yield _describe_eager_streaming_change(f"tools.{index}", name)
    if additions := request.find_blocks("tool_addition"):
        current_definitions = [
            (f"messages.{message_index}.content.{block_index}", block["tool"]["definition"])
            for message_index, block_index, block in additions
            if message_index >= current.state.start and "definition" in block["tool"]
        ]
        previous_definitions = (
            block["tool"]["definition"]
            for message in previous.messages[previous.state.start :]
            if "tool_addition" in message.block_types
            for block in message.blocks
            if "definition" in block.get("tool", ())
        )
        for (path, tool), previous_tool in zip(current_definitions, previous_definitions, strict=False):
            if get_tool_name(tool) == get_tool_name(previous_tool) and _differs_in_eager_streaming(tool, previous_tool):
                yield _describe_eager_streaming_change(path, get_tool_name(tool))


def _differs_in_eager_streaming(tool: JSON, other_tool: JSON) -> bool:
    return (tool.get("eager_input_streaming") is False) != (other_tool.get("eager_input_streaming") is False)


def _describe_eager_streaming_change(path: str, name: str) -> UncertainChange:
    return UncertainChange(path, f"`eager_input_streaming: false` was added to or removed from the tool `{name}`")
