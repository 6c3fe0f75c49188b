"""Exceeding a limit in docs/support.md produces an error that names the limit."""

import gzip
import json
import subprocess
import sys
import tracemalloc
from compression import zstd

import anthropic
import brotli
import pytest

from support.api import HELLO, THREADS_BETA, encode_body, get_bad_request_message, tool_result_block, tool_use_block
from support.cli import THINKCHECK
from support.client import HEADERS, MODEL, assistant_message, post_messages, send_request, user_message
from thinkcheck.cassettes.interaction import CassetteError, decompress_body
from thinkcheck.pipeline import resources, threads

requires_memory_limit = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a memory limit")
WITH_MEMORY_LIMIT = ["bash", "-c", 'ulimit -v 1500000 && exec "$@"', "-"]
MB = 1 << 20


def build_nested_messages(depth):
    """Return messages with a tool input that is nested `depth` levels deep."""
    value = {}
    for _ in range(depth - 1):
        value = {"a": value}
    return [*HELLO, assistant_message([tool_use_block("a", input=value)]), user_message([tool_result_block("a")])]


def test_nesting_over_200_levels_is_rejected(mock):
    assert post_messages(mock, build_nested_messages(190)).status == 200
    assert "over 200 levels" in get_bad_request_message(post_messages(mock, build_nested_messages(210)))
    assert mock.report().verdict == "inconclusive"


@requires_memory_limit
def test_oversized_requests_are_rejected_within_memory_limit():
    many_values = encode_body(messages=build_nested_messages(1)).replace(b"{}", b'{"a":[%b0]}' % (b"[]," * 30 * MB))
    with subprocess.Popen(
        [*WITH_MEMORY_LIMIT, *THINKCHECK, "serve", "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stdout.readline().split()[-1] + "/v1/messages"
            for data, headers, status, expected_text in [
                (b"", {"content-length": str(129 * MB)}, 413, "128 MB"),
                (gzip.compress(b" " * 129 * MB, 1), {"content-encoding": "gzip"}, 413, "128 MB"),
                (many_values, {}, 400, "1,000,000 commas and brackets"),
                (encode_body(messages=HELLO * 100_001), {}, 400, "at most 100000 items"),
                (b"[" * 4 * MB, {}, 400, "nested"),
                (encode_body(messages=[user_message("x" * 100 * MB)]), {}, 400, "prompt is too long"),
            ]:
                response = send_request(url, "POST", data, HEADERS | headers)
                assert (response.status, expected_text in response.error) == (status, True), response.error
            assert send_request(url, "POST", encode_body(), HEADERS).status == 200
        finally:
            server.kill()


@requires_memory_limit
@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress], ids=["gzip", "zstd"])
def test_cassette_that_decompresses_to_10_gb_is_rejected(tmp_path, compress):
    # Concatenated members form one valid file, and are faster to create than one large member.
    (tmp_path / "large.json.gz").write_bytes(compress(b" " * 16 * MB) * 640)
    process = subprocess.run(
        [*WITH_MEMORY_LIMIT, *THINKCHECK, "audit", tmp_path / "large.json.gz"], capture_output=True, text=True
    )
    assert process.returncode == 2
    assert "a line of more than 256 MB" in process.stdout + process.stderr


def test_brotli_is_decompressed_only_up_to_the_limit():
    data = brotli.compress(b"x" * 64 * MB, quality=1)
    assert decompress_body(data, "br") == b"x" * 64 * MB
    tracemalloc.start()
    try:
        with pytest.raises(CassetteError, match="more than 2 MB"):
            decompress_body(data, "br", limit=2 * MB)
        assert tracemalloc.get_traced_memory()[1] < 16 * MB
    finally:
        tracemalloc.stop()
    for corrupted in (data[:100], b"\xff" * 20):
        with pytest.raises(CassetteError, match="damaged"):
            decompress_body(corrupted, "br")


def test_cassette_with_exponential_references_is_rejected(tmp_path):
    def build_exchange(number, messages):
        request = {"headers": HEADERS, "json": {"model": MODEL, "max_tokens": 9, "messages": messages}}
        fields = {"request": request, "status": 0, "reason": None, "response": {}}
        return {"id": number, "method": "POST", "uri": "https://api.anthropic.com/v1/messages"} | fields

    exchanges = [
        build_exchange(1, HELLO),
        *(build_exchange(number + 1, [f"={number}[0:{10 ** (number - 1)}]"] * 10) for number in range(1, 10)),
    ]
    (tmp_path / "small.json").write_text(json.dumps({"thinkcheck_cassette": 1, "exchanges": exchanges}))
    process = subprocess.run([*THINKCHECK, "audit", tmp_path / "small.json"], capture_output=True, text=True)
    assert process.returncode == 2
    assert "references of a request expand to more than" in process.stdout + process.stderr


def test_upload_over_file_limit_is_rejected(mock, monkeypatch):
    monkeypatch.setattr(resources, "MAX_FILES", 2)
    files = anthropic.Anthropic(base_url=mock.url).beta.files
    first, _ = (files.upload(file=("a.txt", b"a")) for _ in range(2))
    with pytest.raises(anthropic.BadRequestError, match="at most 2 files"):
        files.upload(file=("a.txt", b"a"))
    files.delete(first.id)
    assert files.upload(file=("b.txt", b"a")).filename == "b.txt"


@pytest.mark.parametrize("limit", ["MAX_BATCHES", "MAX_ITEMS"])
def test_batch_over_limit_is_rejected(mock, monkeypatch, limit):
    monkeypatch.setattr(resources, limit, 1)
    batches = anthropic.Anthropic(base_url=mock.url).messages.batches
    requests = [{"custom_id": "a", "params": json.loads(encode_body())}]
    first = batches.create(requests=requests)
    with pytest.raises(anthropic.BadRequestError, match="thinkcheck holds at most"):
        batches.create(requests=requests)
    assert [entry.result.type for entry in batches.results(first.id)] == ["succeeded"]


@pytest.mark.parametrize(("limit", "value"), [("MAX_THREADS", 3), ("MAX_THREAD_BYTES", 35_000)])
def test_least_recently_used_thread_is_evicted(mock, monkeypatch, limit, value):
    monkeypatch.setattr(threads, limit, value)

    def send_to_thread(**thread):
        return post_messages(mock, [user_message("x" * 9000)], betas=[THREADS_BETA], thread=thread)

    oldest, _, _, newest = (send_to_thread(type="create").json["id"] for _ in range(4))
    assert (
        send_to_thread(type="continue", previous_message_id=oldest).json["error"]["details"]["error_code"]
        == "thread_not_found"
    )
    assert send_to_thread(type="continue", previous_message_id=newest).status == 200
