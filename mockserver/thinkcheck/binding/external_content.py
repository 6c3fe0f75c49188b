"""The parts of a prefix that are not in the request: the content of URLs, and MCP tool lists (B29, B30).

The mock fetches nothing. It reads both from its options, and treats unknown content as unchanged.
"""

import zlib
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from thinkcheck.binding.canonical import canonicalize_tool
from thinkcheck.binding.digests import Canonicalizer
from thinkcheck.binding.prefix import IndexedBlock, PrefixState
from thinkcheck.common.linked_list import to_list
from thinkcheck.wire.codec import encode_sorted_json
from thinkcheck.wire.models import find_model
from thinkcheck.wire.request import Request
from thinkcheck.wire.validation.tool_set import McpToolLists, get_mcp_connections

# The content of each URL, or None if its download fails.
Urls = Mapping[str, bytes | str | None]
# The checksum of each MCP server's tool list, after the server's name.
Listings = tuple[tuple[str, int], ...]


class Download(NamedTuple):
    # The offset after its block.
    offset: int
    source: IndexedBlock
    checksum: int


class ExternalContent(NamedTuple):
    downloads: Sequence[Download] = ()
    listings: Listings = ()
    # The checksums of the downloads, unless none is known.
    urls: tuple[int, ...] = ()

    def find_changed_download(self, urls: tuple[int, ...], offset: int) -> Download | None:
        """Return the first download before `offset` whose checksum differs from the one in `urls`."""
        end = bisect_left(self.downloads, (offset + 1,))
        # The lists are aligned at their ends, since a compaction may have removed the earliest downloads.
        count = min(end, len(urls))
        old_checksums = urls[len(urls) - count :]
        if self.urls[end - count : end] == old_checksums:
            return None
        pairs = zip(self.downloads[end - count : end], old_checksums, strict=True)
        return next((download for download, old in pairs if old and download.checksum not in (0, old)), None)

    def find_changed_server(self, listings: Listings) -> str | None:
        """Return the name of the first MCP server whose checksum differs from the one in `listings`."""
        checksums = dict(self.listings)
        return next((server for server, checksum in listings if checksums.get(server, checksum) != checksum), None)

    def has_changed(self, urls: tuple[int, ...], listings: Listings, offset: int) -> bool:
        if listings and self.find_changed_server(listings) is not None:
            return True
        return bool(urls) and self.find_changed_download(urls, offset) is not None


_NO_EXTERNAL_CONTENT = ExternalContent()


def build_external_content(state: PrefixState, urls: Urls, listings: Listings) -> ExternalContent:
    if not (listings or (urls and state.urls)):
        return _NO_EXTERNAL_CONTENT
    sources = to_list(state.urls) if urls else ()
    downloads = [Download(offset, block, compute_checksum(urls.get(url))) for offset, block, url in sources]
    checksums = tuple([download.checksum for download in downloads])
    return ExternalContent(downloads, listings, checksums if any(checksums) else ())


def compute_checksum(data: bytes | str | None) -> int:
    """Return a non-zero checksum of `data`, or 0 if it is unknown."""
    return 0 if data is None else zlib.crc32(data.encode() if isinstance(data, str) else data) or 1


def binds_listings(model_id: str) -> bool:
    """Return True if a changed MCP tool list fails the thinking of `model_id` (B29)."""
    model = find_model(model_id)
    return model is None or model.mcp_list_check == "checked"


def compute_listing_checksums(
    request: Request, tool_lists: McpToolLists, canonicalize: Canonicalizer = canonicalize_tool
) -> Listings:
    """Return the checksum of each MCP server's tool list. Like `tools`, a list is compared as a set."""
    listings = []
    for connection in get_mcp_connections(request, tool_lists):
        if connection.tools:
            definitions = sorted(encode_sorted_json(canonicalize(tool)) for tool in connection.loaded)
            listings.append((connection.server, compute_checksum(b"".join(definitions))))
    return tuple(listings)
