"""Audit: each recorder's format, credential notes, and what cannot be checked."""

import gzip
import json
from base64 import b64encode
from compression import zstd

import pytest
import yaml
from click.testing import CliRunner

from support.client import HEADERS, MODEL, assistant_message, build_binding_fields, text_block, user_message
from support.upstream import KEY, ORGANIZATION, get_causes, get_note_messages
from thinkcheck import cassettes
from thinkcheck.cassettes.playback import rebuild_response
from thinkcheck.cli import main

URL = "https://api.anthropic.com/v1/messages"
MISMATCH_MESSAGE = (
    "messages.1.content.0: Invalid `signature` in `thinking` block. The block is bound to a different conversation."
)


def build_thinking(signature="opaque-1"):
    return {"type": "thinking", "thinking": "", "signature": signature}


def build_response(*content, **fields):
    return {"type": "message", "role": "assistant", "content": list(content), **fields}


def build_pairs(returned=None, issued=None, second_response=None, **second):
    """Two exchanges, in which the first reply comes back as `returned`."""
    issued = issued or [build_thinking(), text_block("One")]
    first = {"model": MODEL, "max_tokens": 99, "messages": [user_message("Hi")]}
    messages = [user_message("Hi"), assistant_message(returned or issued), user_message("And?")]
    return [
        (first, build_response(*issued)),
        (first | {"messages": messages} | second, second_response or build_response(text_block("Two"))),
    ]


def compress_json(value):
    return gzip.compress(json.dumps(value).encode())


def build_vcrpy_entries(exchanges, body=json.dumps, headers=HEADERS):
    return [
        {
            "request": {"method": "POST", "uri": URL, "body": json.dumps(request_body), "headers": headers},
            "response": {
                "status": {"code": 200, "message": "OK"},
                "headers": {},
                "body": {"string": body(response_body)},
            },
        }
        for request_body, response_body in exchanges
    ]


def dump_yaml_entries(key, serialize, exchanges):
    return yaml.safe_dump({key: [serialize(request_body, response_body) for request_body, response_body in exchanges]})


def build_har_entry(request_body, response_body):
    content = {
        "mimeType": "application/json",
        "encoding": "base64",
        "text": b64encode(compress_json(response_body)).decode(),
    }
    request = {
        "method": "POST",
        "url": URL,
        "headers": [],
        "postData": {"mimeType": "", "text": json.dumps(request_body)},
    }
    return {"request": request, "response": {"status": 200, "headers": [], "content": content}}


def dump_cassetter(exchanges):
    entries = [
        {
            "request": {"method": "POST", "uri": URL, "body": {"type": "json", "content": request_body}},
            "response": {"status": 200, "body": {"type": "json", "content": response_body}},
            "recorded_at": f"2026-10-28T22:30:1{number}+00:00",
        }
        for number, (request_body, response_body) in enumerate(exchanges)
    ]
    return yaml.safe_dump({"interactions": entries[::-1]})


def dump_json_lines(exchanges):
    return "".join(
        json.dumps({"request": request_body, "response": response_body}) + "\n"
        for request_body, response_body in exchanges
    )


SERIALIZERS = {
    "vcrpy": lambda exchanges: yaml.safe_dump({"interactions": build_vcrpy_entries(exchanges)}),
    "vcrpy-json": lambda exchanges: json.dumps({"interactions": build_vcrpy_entries(exchanges)}),
    "vcrpy-gzipped-body": lambda exchanges: yaml.safe_dump(
        {"interactions": build_vcrpy_entries(exchanges, compress_json)}
    ),
    "vcrpy-zstd-body": lambda exchanges: yaml.safe_dump(
        {
            "interactions": build_vcrpy_entries(
                exchanges, lambda response_body: zstd.compress(json.dumps(response_body).encode())
            )
        }
    ),
    "vcrpy-stream": lambda exchanges: yaml.safe_dump(
        {
            "interactions": build_vcrpy_entries(
                exchanges, lambda response_body: rebuild_response(response_body, streamed=True).body.decode()
            )
        }
    ),
    "pydantic-ai": lambda exchanges: dump_yaml_entries(
        "interactions",
        lambda request_body, response_body: {
            "request": {"method": "POST", "uri": URL, "parsed_body": request_body},
            "response": {"status": {"code": 200}, "parsed_body": response_body},
        },
        exchanges,
    ),
    "cassetter": dump_cassetter,
    "ruby": lambda exchanges: dump_yaml_entries(
        "http_interactions",
        lambda request_body, response_body: {
            "request": {
                "method": "post",
                "uri": URL,
                "body": {"encoding": "UTF-8", "string": json.dumps(request_body)},
            },
            "response": {
                "status": {"code": 200},
                "body": {"base64_string": b64encode(compress_json(response_body)).decode()},
            },
        },
        exchanges,
    ),
    "go": lambda exchanges: dump_yaml_entries(
        "interactions",
        lambda request_body, response_body: {
            "request": {"method": "POST", "url": URL, "body": json.dumps(request_body)},
            "response": {"status": "200 OK", "code": 200, "body": json.dumps(response_body)},
        },
        exchanges,
    ),
    "httpmock": lambda exchanges: yaml.safe_dump_all(
        {
            "when": {"path": "/v1/messages", "body": json.dumps(request_body)},
            "then": {"status": 200, "body": json.dumps(response_body)},
        }
        for request_body, response_body in exchanges
    ),
    "har": lambda exchanges: json.dumps({"log": {"entries": [build_har_entry(*pair) for pair in exchanges]}}),
    "json-lines": dump_json_lines,
    "json-lines-with-envelopes": lambda exchanges: dump_json_lines(
        ({"url": URL, "body": request_body}, {"status_code": 200, "body": response_body})
        for request_body, response_body in exchanges
    ),
}


def audit_content(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    (result,) = cassettes.audit(path)
    assert result.error is None
    return result.report


@pytest.mark.parametrize("serialize", SERIALIZERS.values(), ids=SERIALIZERS)
def test_each_format_is_checked(path, serialize):
    assert audit_content(path, serialize(build_pairs())).verdict == "intact"
    assert get_causes(audit_content(path, gzip.compress(serialize(build_pairs([text_block("One")])).encode()))) == [
        ("lost", "thinking-dropped")
    ]
    utf16_content = serialize(build_pairs(system="New")).replace("\n", "\r\n").encode("utf-16")
    assert get_causes(audit_content(path, utf16_content)) == [("stale", "system-changed")]


def test_other_traffic_is_ignored(path):
    other = build_vcrpy_entries([({"messages": [], "model": "gpt"}, {"choices": []})] * 2)
    other[0]["request"]["uri"] = "https://api.example.com/v1/chat/completions"
    other[1]["request"]["uri"] = "https://mail.example.com/users/me/messages"
    report = audit_content(path, json.dumps({"interactions": other + build_vcrpy_entries(build_pairs())}))
    assert (report.verdict, report.requests, report.notes) == ("intact", 2, [])


@pytest.mark.parametrize(
    ("exchanges", "reason"),
    [
        (build_pairs(system="New")[1:], "origin is not in the recording"),
        (build_pairs([build_thinking("REDACTED"), text_block("One")]), "replaced its signature"),
        (build_pairs(issued=[build_thinking(""), text_block("One")]), "replaced its signature"),
        (build_pairs(system="New", thinking=build_binding_fields("error")["thinking"]), "the API accepted"),
    ],
)
def test_uncheckable_thinking_is_inconclusive_without_a_finding(path, exchanges, reason):
    report = audit_content(path, dump_json_lines(exchanges))
    assert (report.status, report.findings) == ("inconclusive", [])
    assert reason in get_note_messages(report, "not-judged")[0]


def test_shared_placeholder_signature_causes_no_finding(path):
    turn = [build_thinking("REDACTED"), text_block("Same")]
    request = {"model": MODEL, "max_tokens": 99}
    histories = [[user_message("Hi"), *[assistant_message(turn), user_message("And?")] * turns] for turns in range(4)]
    report = audit_content(
        path, dump_json_lines((request | {"messages": item}, build_response(*turn)) for item in histories)
    )
    assert report.findings == []
    assert get_note_messages(report, "not-judged")


@pytest.mark.parametrize(
    ("issued_text", "saved_text"), [("Yes — “so”", 'Yes -- "so"'), ("Mail me@example.com", "Mail <EMAIL>")]
)
def test_recorder_normalization_is_a_finding_only_if_the_body_is_verbatim(path, issued_text, saved_text):
    entries = build_vcrpy_entries(
        build_pairs([build_thinking(), text_block(saved_text)], [build_thinking(), text_block(issued_text)])
    )
    report = audit_content(path, json.dumps({"interactions": entries}))
    assert report.findings == []
    assert "recorder" in get_note_messages(report, "not-judged")[0]
    for item in entries:
        item["request"]["headers"] = HEADERS | {"content-length": len(item["request"]["body"])}
    assert get_causes(audit_content(path, json.dumps({"interactions": entries}))) == [("altered", "text-edited")]


def test_characters_that_a_recorder_kept_are_not_normalized(path):
    report = audit_content(
        path,
        json.dumps({"interactions": build_vcrpy_entries(build_pairs(issued=[build_thinking(), text_block("9 m²")]))}),
    )
    assert (report.verdict, report.notes) == ("intact", [])


def test_recorded_mismatch_is_reported_without_the_issuing_request(path):
    error = {"type": "error", "error": {"type": "invalid_request_error", "message": MISMATCH_MESSAGE}}
    assert get_causes(audit_content(path, dump_json_lines(build_pairs(second_response=error)[1:]))) == [
        ("rejected", "history-edited")
    ]
    dropped = [{"type": "thinking_dropped", "path": "messages.1.content.0", "reason": "prefix_binding_mismatch"}]
    exchanges = build_pairs(second_response=build_response(text_block("Two"), input_transformations=dropped))[1:]
    assert get_causes(audit_content(path, dump_json_lines(exchanges))) == [("stale", "history-edited")]


def test_change_that_the_response_contradicts_is_no_finding(path):
    report = audit_content(
        path,
        dump_json_lines(
            build_pairs(system="New", second_response=build_response(text_block("Two"), input_transformations=[]))
        ),
    )
    assert report.findings == []
    assert "the API found no change" in get_note_messages(report, "not-judged")[0]


def test_credentials_are_reported_without_their_values(path):
    headers = HEADERS | {"authorization": f"Bearer {KEY}", "x-api-key": "<API_KEY>", "cookie": "REDACTED"}
    entries = build_vcrpy_entries(build_pairs(system=f"Use {KEY}"), headers=headers)
    entries[0]["response"]["headers"] = {"anthropic-organization-id": [ORGANIZATION]}
    report = audit_content(path, json.dumps({"interactions": entries}))
    assert get_note_messages(report, "credential-found") == [
        "a credential is in the request header `authorization`, a request's body",
        "an account id is in the response header `anthropic-organization-id`",
    ]
    assert KEY[-12:] not in json.dumps(report.to_dict())


def test_credentials_of_other_traffic_are_not_reported(path):
    other = build_vcrpy_entries(
        [({"query": KEY}, {})], headers={"authorization": f"Bearer {KEY}", "cookie": "id=5a8e61f0b7c3"}
    )
    other[0]["request"]["uri"] = "https://search.example.com/query"
    report = audit_content(path, json.dumps({"interactions": other + build_vcrpy_entries(build_pairs(), headers={})}))
    assert get_note_messages(report, "credential-found") == []


def test_signed_url_is_reported_as_a_credential(path):
    exchanges = build_pairs()
    exchanges[0][0]["system"] = exchanges[1][0]["system"] = "See https://a.example/x.png?sv=1&sig=9f8e7d6c5b4a3210"
    assert get_note_messages(audit_content(path, dump_json_lines(exchanges)), "credential-found") == [
        "a credential is in a request's body"
    ]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Be brief.", "Be brief. <DATE>Tuesday</DATE>"),
        ("Be brief.", "Be brief. <DATE>"),
        ("Day: Monday", "Day: <DATE></DATE>"),
        ("Results are complete.", "Results are filtered."),
        ("Key <KEY>. Monday.", "Key <KEY>. Tuesday."),
        ("Key <KEY>", "Key <KEY> and more"),
        ("Mail a@example.com on Monday", "Mail <EMAIL> on Tuesday"),
    ],
)
def test_change_beside_a_placeholder_is_a_finding(path, before, after):
    exchanges = build_pairs(system=after)
    exchanges[0][0]["system"] = before
    assert get_causes(audit_content(path, dump_json_lines(exchanges))) == [("stale", "system-changed")]


@pytest.mark.parametrize("placeholder", ["<EMAIL>", "[REDACTED]", "[filtered]", "SCRUBBED", "********"])
def test_text_replaced_by_a_placeholder_is_inconclusive_unless_allowed(path, placeholder):
    exchanges = build_pairs(
        [build_thinking(), text_block(f"Mail {placeholder} now")],
        [build_thinking(), text_block("Mail a@example.com now")],
    )
    report = audit_content(path, dump_json_lines(exchanges))
    assert (report.status, report.findings) == ("inconclusive", [])
    assert placeholder in get_note_messages(report, "not-judged")[0]
    assert cassettes.audit(path, allow=["altered"])[0].report.verdict == "intact"


def test_placeholder_does_not_hide_another_change(path):
    exchanges = build_pairs(
        [build_thinking(), text_block("Mail <EMAIL>")],
        [build_thinking(), text_block("Mail a@example.com")],
        system="New",
    )
    assert ("stale", "system-changed") in get_causes(audit_content(path, dump_json_lines(exchanges)))


@pytest.mark.parametrize(
    ("is_streamed", "length_offset", "prompt", "verdict"),
    [
        (True, 1, "Hi", "intact"),
        (True, None, "Hi", "intact"),
        (False, 1, "Hi", "intact"),
        # The length shows that the request was sent without the space.
        (True, 0, "Hi", "broken"),
        # The recorder retained such a space in a request, or in a JSON reply.
        (True, 1, "Hi \nthere", "broken"),
        (False, None, "Hi", "broken"),
    ],
)
def test_missing_line_final_space(path, is_streamed, length_offset, prompt, verdict):
    entries = []
    for request, response in build_pairs(
        [build_thinking(), text_block("One.\nTwo")], [build_thinking(), text_block("One. \nTwo")]
    ):
        request["messages"][0] = user_message(prompt)
        headers = {} if length_offset is None else {"content-length": len(json.dumps(request)) + length_offset}
        body = rebuild_response(response, streamed=is_streamed).body.decode()
        request_body = {"uri": URL, "headers": headers, "parsed_body": request}
        entries.append({"request": request_body, "response": {"status": {"code": 200}, "body": {"string": body}}})
    assert audit_content(path, yaml.safe_dump({"interactions": entries}, sort_keys=False)).verdict == verdict


@pytest.mark.parametrize("scalar", ["12:00", "no", "2027-01-08", "1_000", "007"])
def test_unquoted_yaml_scalar_is_text(path, scalar):
    content = SERIALIZERS["pydantic-ai"](build_pairs(issued=[build_thinking(), text_block("SCALAR")])).replace(
        "SCALAR", scalar
    )
    assert audit_content(path, content).verdict == "intact"


@pytest.mark.parametrize(
    "timestamps",
    [
        ("2026-11-01T01:59:59-04:00", "2026-11-01T01:00:01-05:00"),
        ("2026-11-01T01:00:00Z", "2026-11-01T01:00:00.5Z"),
        (999, 1000.5),
    ],
)
def test_entries_are_ordered_by_time(path, timestamps):
    exchanges = zip(build_pairs([text_block("One")]), timestamps, strict=True)
    entries = [{"request": request, "response": response, "timestamp": time} for (request, response), time in exchanges]
    assert get_causes(audit_content(path, json.dumps(entries[::-1]))) == [("lost", "thinking-dropped")]


def test_request_is_ordered_after_the_response_that_issued_its_signature(path):
    assert get_causes(audit_content(path, dump_json_lines(build_pairs(system="New")[::-1]))) == [
        ("stale", "system-changed")
    ]


BROKEN_LOG, INTACT_LOG = dump_json_lines(build_pairs(system="New")), dump_json_lines(build_pairs())
BROKEN_ENTRIES = list(map(json.loads, BROKEN_LOG.splitlines()))
BROKEN_RECORDINGS = {
    "log.jsonl.zst": zstd.compress(BROKEN_LOG.encode()),
    "log.jsonl.1.gz": gzip.compress(BROKEN_LOG.encode()),
    "traffic.log": BROKEN_LOG.encode(),
    "traffic.gz": gzip.compress(BROKEN_LOG.encode()),
    "header.json": json.dumps([{"version": 1}, *BROKEN_ENTRIES]).encode(),
    "banner.jsonl": f"Proxy started: port 80\n{BROKEN_LOG}".encode(),
    "strings.jsonl": dump_json_lines(map(json.dumps, pair) for pair in build_pairs(system="New")).encode(),
    "truncated.jsonl": f'{BROKEN_LOG}{{"request": {{"system": "é'.encode()[:-1],
    "unclosed.jsonl.gz": gzip.compress(BROKEN_LOG.encode())[:-8],
    "restarted.jsonl": BROKEN_LOG.replace("\n", '\n{"request": {"mo\n', 1).encode(),
}


@pytest.mark.parametrize("name", BROKEN_RECORDINGS)
def test_recording_in_a_directory_is_found_and_checked(tmp_path, name):
    (tmp_path / name).write_bytes(BROKEN_RECORDINGS[name])
    (result,) = cassettes.audit(tmp_path)
    assert get_causes(result.report) == [("stale", "system-changed")]


def test_linked_directory_is_searched_once(tmp_path):
    (root := tmp_path / "root").mkdir()
    (tmp_path / "log.jsonl").write_text(BROKEN_LOG)
    (root / "link").symlink_to(tmp_path)
    assert [result.report.verdict for result in cassettes.audit(root)] == ["broken"]


def test_truncated_last_line_is_a_note_and_another_damaged_line_is_inconclusive(path):
    report = audit_content(path, INTACT_LOG + '{"request": {"mo')
    assert report.verdict == "intact"
    assert "the file is truncated, so its last record was skipped" in get_note_messages(report, "not-judged")
    assert audit_content(path, INTACT_LOG + '{"request": {},}\n').status == "inconclusive"
    report = audit_content(path, '{"request": {"mo\n' + INTACT_LOG)
    assert (report.status, report.reason) == ("inconclusive", "1 record could not be read: line 1 is not valid JSON.")
    with pytest.raises(cassettes.CassetteError, match="not valid JSON"):
        cassettes.replay(path)


def test_thinking_in_an_unsupported_format_or_route_is_inconclusive(tmp_path):
    (tmp_path / "export.json").write_text(json.dumps({"calls": BROKEN_ENTRIES}))
    (tmp_path / "gateway.json").write_text(SERIALIZERS["vcrpy-json"](build_pairs()).replace("/v1/messages", "/chat"))
    export, gateway = (result.report for result in cassettes.audit(tmp_path))
    assert (export.status, gateway.status) == ("inconclusive", "inconclusive")
    assert "unsupported format" in export.reason
    assert "/chat" in get_note_messages(gateway, "not-judged")[0]


UNRELATED_FILES = {
    "package.json": b'{"name": "app"}',
    "tsconfig.json": b'{\n// comment\n"a": 1}',
    "markets.json": b'{"exchanges": ["NYSE"]}',
    "empty.json": b"",
    "chart.yaml": b"name: {{ .Values.name }}: x\n",
    "mkdocs.yml": b"emoji: !!python/name:material.emoji\n",
    "latin.yaml": b"caf\xe9: 1",
    "log.jsonl.bak": BROKEN_LOG.encode(),
}


def test_unrelated_files_are_listed_and_do_not_fail_an_audit(tmp_path):
    for name, content in (UNRELATED_FILES | {"log.jsonl": INTACT_LOG.encode()}).items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / ".hidden").mkdir()
    result = CliRunner().invoke(main, ["audit", "-v", str(tmp_path)])
    assert result.exit_code == 0
    assert [name for name in [*UNRELATED_FILES, ".hidden"] if name not in result.stdout] == []
    assert "Ignored 9 paths" in CliRunner().invoke(main, ["audit", str(tmp_path)]).stdout
    assert "contains no requests" in cassettes.audit(tmp_path / "package.json")[0].error


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [ *a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
UNREADABLE = {
    b'{"interactions": [': "not valid JSON",
    b"interactions:\n- request: {a: b\n": "line 3",
    b"interactions: [request: {headers: 7}]": "exchange 1 is malformed",
    b"interactions:\n- caf\xe9": "not UTF-8",
    gzip.compress(b"a: 1")[:-6]: "compressed data is damaged",
    zstd.compress(b"a: 1")[:-2]: "compressed data is damaged",
    b"interactions: " + b"[" * 50_000: "nest",
    f"{BOMB}interactions: []".encode(): "aliases",
    b"version https://git-lfs.github.com/spec/v1\n": "Git LFS",
}


def test_unreadable_recordings_are_named_and_the_rest_are_checked(tmp_path):
    marker = tmp_path / "ran"
    unreadable = UNREADABLE | {f"interactions:\n- !!python/object/apply:os.mkdir ['{marker}']".encode(): "safe to load"}
    for number, content in enumerate(unreadable):
        (tmp_path / f"{number}.yaml").write_bytes(content)
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "good.jsonl").write_text(INTACT_LOG)
    *unreadable_results, readable_result = cassettes.audit(tmp_path)
    for result, cause in zip(unreadable_results, unreadable.values(), strict=True):
        assert str(result.path) in result.error
        assert cause in result.error
    assert (readable_result.report.verdict, marker.exists()) == ("intact", False)
