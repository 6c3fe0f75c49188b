"""The stores for uploaded files and Message Batches, and the validation of file and URL sources (A92-A94)."""

import os
from collections import Counter
from collections.abc import Callable, Collection
from typing import Annotated

from msgspec import Meta, Raw

from thinkcheck.binding.digests import compute_digest
from thinkcheck.binding.external_content import Urls
from thinkcheck.pipeline.interfaces import Headers, HttpResponse
from thinkcheck.pipeline.responses import format_timestamp, generate_id
from thinkcheck.wire import errors
from thinkcheck.wire.codec import JSON, decode_json, encode_json
from thinkcheck.wire.errors import ApiError
from thinkcheck.wire.request import Request
from thinkcheck.wire.schema import Closed, Object
from thinkcheck.wire.schema_errors import validate_value

MAX_FILES = 10_000

_CHECKSUM_LENGTH = 8
_MAX_NAME_LENGTH = 255


def append_checksum(stem: str) -> str:
    return stem + compute_digest(stem.encode()).hex()[:_CHECKSUM_LENGTH]


class FileStore:
    """Stores only metadata. An id ends in its own checksum, so it stays valid after a restart."""

    def __init__(self, declared_ids: Collection[str]) -> None:
        self._declared_ids = declared_ids
        self._uploaded: dict[str, JSON] = {}
        self._deleted: dict[str, None] = {}

    def upload(self, filename: str, mime_type: str, size: int) -> JSON:
        if len(self._uploaded) >= MAX_FILES:
            raise errors.STORE_FULL(limit=f"{MAX_FILES:,} files")
        if max(len(filename), len(mime_type)) > _MAX_NAME_LENGTH:
            raise errors.BAD_VALUE("file", reason=f"name and MIME type may have at most {_MAX_NAME_LENGTH} characters")
        file_id = append_checksum(f"file_01{os.urandom(7).hex()}")
        return self._uploaded.setdefault(file_id, _build_file_metadata(file_id, filename, mime_type, size))

    def listing(self) -> list[JSON]:
        return list(reversed(self._uploaded.values()))

    def get(self, file_id: str) -> JSON:
        """Return the metadata of `file_id`, or raise the API's 404."""
        has_checksum = append_checksum(file_id[:-_CHECKSUM_LENGTH]) == file_id
        if file_id in self._deleted or not (has_checksum or file_id in self._declared_ids or "*" in self._declared_ids):
            raise errors.FILE_NOT_FOUND(id=file_id)
        return self._uploaded.get(file_id) or _build_file_metadata(file_id, file_id, "application/octet-stream", 0)

    def delete(self, file_id: str) -> JSON:
        self.get(file_id)
        self._uploaded.pop(file_id, None)
        self._deleted[file_id] = None
        if len(self._deleted) > MAX_FILES:
            del self._deleted[next(iter(self._deleted))]
        return {"id": file_id, "type": "file_deleted"}


def _build_file_metadata(file_id: str, filename: str, mime_type: str, size: int) -> JSON:
    return {
        "id": file_id,
        "type": "file",
        "filename": filename,
        "mime_type": mime_type,
        "size_bytes": size,
        "created_at": format_timestamp(),
        "downloadable": False,
    }


def validate_sources(request: Request, start: int, urls: Urls, files: FileStore | None) -> None:
    """Raise for a source that cannot be loaded, from message index `start` on. Without `files`, any id is valid."""
    for index, message in request.feature_messages:
        for block_index, source_type, name in message.sources if index >= start else ():
            path = f"messages.{index}.content.{block_index}"
            if source_type == "url":
                _validate_url(name, urls, path)
            elif files:
                try:
                    files.get(name)
                except ApiError as error:
                    error.path = path
                    raise error if name.startswith("file_") else errors.BAD_FILE_ID(path) from None


def _validate_url(url: str, urls: Urls, path: str) -> None:
    if not url.lower().startswith("https://"):
        raise errors.NOT_HTTPS(path)
    if urls.get(url, b"") is None:
        error = errors.DOWNLOAD_FAILED(path)
        error.details["paths"] = [path]
        raise error


MAX_BATCHES, MAX_ITEMS = 1000, 20_000

_SECONDS_PER_DAY = 86_400


class _BatchItem(Closed):
    custom_id: Annotated[str, Meta(pattern=r"^[a-zA-Z0-9_-]{1,64}\Z")]
    params: Object


class _BatchBody(Closed):
    requests: Annotated[list[_BatchItem], Meta(min_length=1, max_length=100_000)]


class BatchStore:
    """Processes each batch when it is created, by calling `handle_item` with the headers and body of each item."""

    def __init__(self, handle_item: Callable[[Headers, bytes], HttpResponse]) -> None:
        self._handle_item = handle_item
        self._batches: dict[str, JSON] = {}
        # The JSON Lines body of each batch's results, and the number of results of each type.
        self._results: dict[str, tuple[bytes, Counter[str]]] = {}

    def create(self, headers: Headers, data: bytes) -> JSON:
        """Process the batch in the request body `data`, and return its description."""
        items = validate_value(decode_json(data, as_written=True), _BatchBody, "").requests
        if len({item.custom_id for item in items}) < len(items):
            raise errors.BAD_VALUE("requests", reason="each `custom_id` must be unique")
        stored_count = sum(counts.total() for _, counts in self._results.values())
        if len(self._batches) >= MAX_BATCHES or stored_count + len(items) > MAX_ITEMS:
            raise errors.STORE_FULL(limit=f"{MAX_BATCHES:,} batches, with {MAX_ITEMS:,} requests in total,")
        batch_id = generate_id("msgbatch")
        entries = [{"custom_id": item.custom_id, "result": self._process_item(headers, item.params)} for item in items]
        # The API guarantees no order, so reversing the results exposes a client that depends on one.
        lines = b"".join(encode_json(entry) + b"\n" for entry in reversed(entries))
        self._results[batch_id] = lines, Counter(entry["result"]["type"] for entry in entries)
        batch = self._batches[batch_id] = {
            "id": batch_id,
            "type": "message_batch",
            "processing_status": "in_progress",
            "request_counts": _build_request_counts(processing=len(items)),
            "created_at": format_timestamp(),
            "expires_at": format_timestamp(_SECONDS_PER_DAY),
            **dict.fromkeys(("ended_at", "archived_at", "cancel_initiated_at", "results_url")),
        }
        return dict(batch)

    def _process_item(self, headers: Headers, params: JSON) -> JSON:
        response = self._handle_item(headers, encode_json(params))
        result_type, key = ("succeeded", "message") if response.status == 200 else ("errored", "error")
        return {"type": result_type, key: Raw(response.body)}

    def _get_batch(self, batch_id: str) -> JSON:
        if batch_id not in self._batches:
            raise errors.NOT_FOUND()
        return self._batches[batch_id]

    def get(self, batch_id: str, url: str) -> JSON:
        """Return the batch, which has ended by its first retrieval. `url` is the batches URL that the client used."""
        batch = self._get_batch(batch_id)
        if not batch["ended_at"]:
            counts = _build_request_counts(**self._results[batch_id][1])
            batch |= {"processing_status": "ended", "ended_at": format_timestamp(), "request_counts": counts}
        return batch | {"results_url": f"{url}/{batch_id}/results"}

    def listing(self, url: str) -> list[JSON]:
        return [self.get(batch_id, url) for batch_id in reversed(self._batches)]

    def cancel(self, batch_id: str) -> JSON:
        """Mark the batch as canceling. All its items still complete, as they can in the API."""
        batch = self._get_batch(batch_id)
        if batch["ended_at"]:
            raise errors.BATCH_STATE(state="already ended")
        batch |= {"processing_status": "canceling", "cancel_initiated_at": format_timestamp()}
        return dict(batch)

    def results(self, batch_id: str) -> bytes:
        self._get_batch(batch_id)
        return self._results[batch_id][0]

    def delete(self, batch_id: str) -> JSON:
        self._get_batch(batch_id)
        del self._batches[batch_id], self._results[batch_id]
        return {"id": batch_id, "type": "message_batch_deleted"}


def _build_request_counts(**counts: int) -> JSON:
    return dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0) | counts
