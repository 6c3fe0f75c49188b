"""Cassettes, reports and logs all redact what the one table lists."""

import socket
from urllib.parse import urlsplit

import pytest

from support.client import Chat, post_messages, user_message
from thinkcheck.cassettes.redaction.redactor import Redactor
from thinkcheck.cli.output.results import Result, render_html
from thinkcheck.common.secrets import SecretFilter, SecretKind, classify_header
from thinkcheck.mockserver import MockServer

SECRET = "Zq7Lm2" * 7
CREDENTIALS = [
    f"sk-ant-api03-{SECRET}",
    f"ya29.{SECRET}",
    f"AIza{SECRET[:35]}",
    f"Authorization: Bearer {SECRET}",
    f"sk-proj-{SECRET}",
    f"ghp_{SECRET}",
    f"xoxb-1-{SECRET}",
    f"eyJhbGciOiJIUzI1.eyJzdWIiOiIxMjM0.{SECRET}",
    f"AccountName=a;AccountKey={SECRET}==",
    f"postgres://me:{SECRET}@example.com/db",
    f"https://{SECRET}@example.com/repo.git",
    f"https://example.com/a?sv=1&amp;sig={SECRET}",
    f"https://example.com/?next=https://example.org/#access_token={SECRET}",
    f"https://example.com/?next=%2Fa%3Ftoken%3D{SECRET}",
    f'{{"refresh_token": "{SECRET}"}}',
    "-----BEGIN PRIVATE KEY-----\n" + f"{SECRET}\n" * 40 + "-----END PRIVATE KEY-----",
    f"-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\n\n{SECRET}\n{SECRET[:12]}",
]


@pytest.mark.parametrize("credential", CREDENTIALS, ids=range(len(CREDENTIALS)))
def test_credential_reaches_no_cassette_report_journal_or_page(mock, credential):
    chat = Chat(mock, system=credential)
    chat.messages = [user_message(credential)]
    chat.add_turns(1).send(system="Changed")
    redacted = Redactor().text(credential)
    page = render_html([Result("all", mock.report(), workspace=mock.workspace)]).decode()
    for output in (redacted, str(mock.report()), repr(mock.journal()), page):
        assert SECRET[:6] not in output
    assert Redactor().text(redacted) == redacted


@pytest.mark.parametrize(
    "text",
    [
        "https://example.com/?keyword=hippopotamus&page_token=0123456789abcdef0123&sort_key=name&code=NL",
        "https://example.com/?key=${API_KEY}&token=<TOKEN>",
        "A key starts with -----BEGIN PRIVATE KEY----- and is followed by several lines of base64 text.",
        "task-0123456789abcdef0123456789",
    ],
)
def test_ordinary_text_is_unchanged(text):
    assert SecretFilter().redact_text(text) == Redactor().text(text) == text


def test_classify_header_returns_secret_kind():
    expected = dict.fromkeys(["X-Api-Key", "helicone-auth", "x-passphrase", "x-session-token"], SecretKind.CREDENTIAL)
    expected |= {"set-cookie": SecretKind.COOKIE, "x-sessionid": SecretKind.SESSION_ID}
    expected |= {"anthropic-organization-id": SecretKind.ACCOUNT_ID}
    expected |= dict.fromkeys([":authority", "idempotency-key", "www-authenticate", "x-ratelimit-tokens-limit"])
    assert {name: classify_header(name) for name in expected} == expected


def test_filter_redacts_only_the_header_values_that_it_has_seen():
    secret_filter = SecretFilter()
    for index in range(100):
        secret_filter.redact_headers([("x-portkey-auth", SECRET), ("x-signature", f"{index:020}")])
    assert secret_filter.redact_text(f"key {SECRET}") == "key [credential]"
    assert SecretFilter().redact_text(SECRET) == SECRET


def test_report_says_when_only_a_credential_differs(mock):
    Chat(mock, system=f"Use ya29.{SECRET}").add_turns(1).send(system=f"Use ya29.{SECRET}x")
    assert '"Use [credential]" (a credential differs)' in str(mock.report())


def test_malformed_header_is_logged_without_its_value(caplog):
    with MockServer() as mock, socket.create_connection(("127.0.0.1", urlsplit(mock.url).port)) as connection:
        connection.sendall(f"POST /v1/messages HTTP/1.1\r\nHost: a\r\nx-api-key: {SECRET}\r\r\n\r\n".encode())
        assert b" 400 " in connection.recv(4096)
    assert "malformed HTTP" in caplog.text
    assert SECRET not in caplog.text


def test_traceback_of_a_handler_is_logged_without_credentials(mock, monkeypatch, caplog):
    def raise_error(*arguments):
        raise RuntimeError(f"failed with sk-ant-{SECRET}")

    monkeypatch.setattr(mock.workspace, "handle_request", raise_error)
    assert post_messages(mock, [user_message("Hi")]).status == 500
    assert "RuntimeError: failed with [credential]" in caplog.text
    assert SECRET not in caplog.text
