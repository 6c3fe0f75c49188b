"""Images and documents by URL and by `file_id`."""

import anthropic
import pytest

from support.api import HELLO, get_bad_request_message, get_rejection, tool_result_block, tool_use_block
from support.binding import EDITED, block_path
from support.client import (
    HEADERS,
    assistant_message,
    post_messages,
    send_request,
    text_block,
    user_message,
    without_thinking,
)
from support.features import ON_DEMAND, SUMMARIZE, assert_clean, create_chat, get_dropped_paths, get_error_code
from support.verdicts import get_findings, get_note_causes
from thinkcheck.mockserver import MockServer

OLD_URL, NEW_URL = "https://example.invalid/a.png?sig=1", "https://example.invalid/a.png?sig=2"


def url_image_block(url):
    return {"type": "image", "source": {"type": "url", "url": url}}


def file_document_block(file_id):
    return {"type": "document", "source": {"type": "file", "file_id": file_id}}


def create_chat_with_block(mock, block):
    """Return a chat of three turns, with `block` at `messages.2.content.1`."""
    chat = create_chat(mock, ON_DEMAND).add_turns(1)
    chat.messages[-1] = user_message([text_block("Look."), block])
    return chat.add_turns(2)


@pytest.mark.rule("A93", "B30")
@pytest.mark.parametrize(
    ("url_contents", "expected_paths"),
    [
        ({OLD_URL: b"owl", NEW_URL: b"owl"}, []),
        ({OLD_URL: b"owl", NEW_URL: b"cat"}, [block_path(3), block_path(5)]),
        ({OLD_URL: b"owl"}, []),
        ({NEW_URL: b"cat"}, []),
        ({}, []),
    ],
)
def test_changed_url_fails_only_if_known_contents_differ(url_contents, expected_paths):
    with MockServer(urls=url_contents) as mock:
        chat = create_chat_with_block(mock, url_image_block(OLD_URL))
        chat.messages[2]["content"][1] = url_image_block(NEW_URL)
        assert get_dropped_paths(chat) == expected_paths
    assert get_findings(mock) == ([("stale", "url-content-changed")] if expected_paths else [])


@pytest.mark.rule("A93", "B30")
def test_changed_url_content_fails_unchanged_request():
    url_contents = {OLD_URL: b"owl"}
    with MockServer(urls=url_contents) as mock:
        chat = create_chat_with_block(mock, url_image_block(OLD_URL))
        mock.urls[OLD_URL] = "cat"
        assert get_bad_request_message(chat.send()).endswith(EDITED.format(block_path(2, 1)))
    assert mock.report().findings[0].path == block_path(2, 1)
    assert url_contents == {OLD_URL: b"owl"}


@pytest.mark.rule("B30")
def test_url_content_and_source_type_in_tool_result_are_in_prefix():
    with MockServer(urls={OLD_URL: b"\0\0\0"}) as mock:
        chat = create_chat(mock)
        chat.messages = [
            *HELLO,
            assistant_message([tool_use_block("a")]),
            user_message([tool_result_block("a", content=[url_image_block(OLD_URL)])]),
        ]
        chat.add_turns(1)
        inline_image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
        assert get_dropped_paths(
            chat,
            [*chat.messages[:2], user_message([tool_result_block("a", content=[inline_image])]), *chat.messages[3:]],
        ) == [block_path(3)]
        mock.urls[OLD_URL] = b"cat"
        assert get_dropped_paths(chat) == [block_path(3)]


def test_removing_thinking_after_url_content_change_is_note():
    with MockServer(urls={OLD_URL: b"owl"}) as mock:
        chat = create_chat_with_block(mock, url_image_block(OLD_URL))
        mock.urls[OLD_URL] = b"cat"
        chat.send(chat.messages[:2] + list(map(without_thinking, chat.messages[2:])))
    assert (get_findings(mock), get_note_causes(mock)) == ([], ["thinking-removed-after-edit"])


def test_only_retained_urls_are_in_prefix_after_compaction():
    with MockServer(urls={OLD_URL: b"owl", NEW_URL: b"cat"}) as mock:
        chat = create_chat_with_block(mock, url_image_block(OLD_URL))
        chat.messages[-1] = user_message([url_image_block(NEW_URL)])
        chat.add_turns(1)
        chat.messages[:4] = [assistant_message(chat.send(chat.messages[:4], compaction=SUMMARIZE).content)]
        mock.urls[OLD_URL] = b"other"
        assert get_dropped_paths(chat) == []
        mock.urls[NEW_URL] = b"other"
        assert get_dropped_paths(chat) == [block_path(4)]


@pytest.mark.rule("A93")
def test_unavailable_or_http_url_is_rejected():
    with MockServer(urls={OLD_URL: None}) as mock:
        assert (
            get_bad_request_message(post_messages(mock, [user_message([url_image_block(OLD_URL)])]))
            == "Unable to download the file. Please verify the URL and try again."
        )
        assert (
            get_bad_request_message(post_messages(mock, [user_message([url_image_block("http://example.invalid/a")])]))
            == "Only HTTPS URLs are supported."
        )


@pytest.mark.rule("A92")
def test_file_is_uploaded_listed_referenced_and_deleted(mock):
    files = anthropic.Anthropic(base_url=mock.url, api_key="dummy").files
    first, second, third = (files.upload(file=(f"{name}.txt", b"Owls hoot.", "text/plain")) for name in "abc")
    assert (first.filename, first.mime_type, first.size_bytes) == ("a.txt", "text/plain", 10)
    assert [file.id for file in files.list(limit=2)] == [third.id, second.id, first.id]
    assert files.retrieve_metadata(first.id) == first
    assert (
        get_error_code(send_request(f"{mock.url}/v1/files/{first.id}/content", headers=HEADERS))
        == "file_not_downloadable"
    )
    chat = create_chat_with_block(mock, file_document_block(first.id))
    assert_clean(mock)
    with MockServer() as restarted:
        assert get_rejection(post_messages(restarted, chat.messages)) is None
    assert files.delete(first.id).id == first.id
    response = chat.send()
    assert (response.status, response.error) == (404, f"File `{first.id}` not found.")
    assert get_findings(mock) == [("rejected", "file-unknown")]


@pytest.mark.rule("A92")
@pytest.mark.parametrize(
    ("file_id", "declared_files", "status"),
    [("file_01a", (), 404), ("file_01a", ["file_01a"], 200), ("file_01a", "*", 200), ("owl", (), 400)],
)
def test_file_that_was_not_uploaded_must_be_declared(file_id, declared_files, status):
    with MockServer(files=declared_files) as mock:
        assert post_messages(mock, [user_message([file_document_block(file_id)])]).status == status


@pytest.mark.parametrize(
    ("content_type", "data"),
    [
        ("application/json", b"{}"),
        ("multipart/form-data", b"x"),
        ("multipart/form-data; boundary=b", b"--b\r\nbroken"),
        ("multipart/form-data; boundary=b", b"--b\r\n\r\nx\r\n--b--\r\n"),
        (
            "multipart/form-data; boundary=b",
            b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n\xff\r\n--b--\r\n',
        ),
    ],
)
def test_malformed_upload_is_rejected(mock, content_type, data):
    assert get_bad_request_message(
        send_request(f"{mock.url}/v1/files", "POST", data, HEADERS | {"content-type": content_type})
    )
