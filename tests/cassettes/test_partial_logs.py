"""Audit of logs that lack responses or their start, interleave conversations, or span several files."""

import gzip
import json
import os
import random
import re
import subprocess
import sys
from itertools import chain
from urllib.parse import quote_plus

import pytest
from click.testing import CliRunner

from support.cli import THINKCHECK
from support.client import assistant_message, system_message, text_block, user_message, without_thinking
from support.logs import (
    audit_one,
    build_error,
    build_exchanges,
    build_requests,
    build_thinking,
    list_causes,
    list_pairs,
    write_lines,
)
from thinkcheck import cassettes
from thinkcheck.cassettes.logs import checking
from thinkcheck.cli import main


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "log.jsonl"


def change_system(request):
    request["system"] = "Today is Tuesday."


def edit_first_message(request):
    request["messages"][0] = user_message("Rewritten")


def edit_last_prompt(request):
    request["messages"][-3]["content"] += " again"


def keep_last_turn(request):
    del request["messages"][:-3]


def drop_first_thinking(request):
    request["messages"][1] = without_thinking(request["messages"][1])


EDITS = {
    change_system: "system-changed",
    edit_first_message: "message-edited",
    edit_last_prompt: "message-edited",
    keep_last_turn: "history-truncated",
    drop_first_thinking: "thinking-dropped",
}


@pytest.mark.parametrize("has_responses", [False, True])
@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("edit", EDITS)
def test_edit_is_found_with_or_without_responses_and_the_start(log_path, edit, start, has_responses):
    exchanges = build_exchanges()[start:]
    entries = list_pairs(exchanges) if has_responses else [request for request, _ in exchanges]
    assert audit_one(write_lines(log_path, entries)).verdict == "intact"
    edit(exchanges[-1][0])
    assert list_causes(audit_one(write_lines(log_path, entries))) == [EDITS[edit]]


@pytest.mark.parametrize("edit", [change_system, edit_first_message, edit_last_prompt])
def test_edit_in_the_second_request_shows_both_values(log_path, edit):
    first, second = build_requests(count=2)
    edit(second)
    (finding,) = audit_one(write_lines(log_path, [first, second])).findings
    assert ("Monday" if edit is change_system else '"Question 0 of a"') in finding.message


def test_recorded_error_for_an_earlier_block_keeps_the_diff(log_path):
    entries = list_pairs(build_exchanges()[2:])
    change_system(entries[1]["request"])
    entries[1]["response"] = build_error()
    (finding,) = audit_one(write_lines(log_path, entries)).findings
    assert (finding.kind, "Monday" in finding.message, "Tuesday" in finding.message) == ("rejected", True, True)


def test_retries_of_one_request_check_nothing(log_path):
    assert audit_one(write_lines(log_path, build_requests()[3:] * 2)).status == "inconclusive"


@pytest.mark.parametrize(
    ("diagnosis", "expected"),
    [
        ("The `system` prompt differs from the one this block was created with.", [("system-changed", "Monday")]),
        (
            "The `system` prompt and the `tools` list both differ from when this block was created.",
            [("system-changed", "Monday"), ("tools-changed", "lookup")],
        ),
        (
            "Content before this block differs from when it was created, first at `messages.0.content.1`.",
            [("system-message-changed", "Be brief")],
        ),
        (
            "Content that preceded this block when it was created is missing from this request, starting at "
            "`messages.0`.",
            [("history-truncated", "Question 0")],
        ),
        (
            "This request has content before this block that was not present when it was created, first at "
            "`messages.2.content.0`.",
            [("content-inserted", "messages.3.content.0")],
        ),
        ("", [("history-edited", "thinkcheck diff")]),
    ],
)
def test_error_alone_gives_the_cause_and_the_current_value(log_path, diagnosis, expected):
    request = build_requests()[2]
    request["messages"].insert(1, system_message("Be brief."))
    error = build_error(diagnosis)
    for entry in ({"response": error}, {"error": f"Error code: 400 - {error}"}):
        findings = audit_one(write_lines(log_path, [{"request": request} | entry])).findings
        assert [finding.cause for finding in findings] == [cause for cause, _ in expected]
        assert all(text in finding.message for finding, (_, text) in zip(findings, expected, strict=True))


def interleave_conversations(conversations, seed):
    rng, queues = random.Random(seed), [list(conversation) for conversation in conversations]
    while queues := list(filter(None, queues)):
        yield rng.choice(queues).pop(0)


@pytest.mark.parametrize("prompt", [None, "Hi"])
@pytest.mark.parametrize("seed", range(4))
def test_interleaved_conversations_are_kept_apart(log_path, seed, prompt):
    """They have their own or the same prompts, their own `system`, and any start and length."""
    rng = random.Random(seed)
    conversations = [
        build_requests(f"user{number}", rng.randint(1, 5), prompt=prompt, system=f"Serve customer {number}.")
        for number in range(12)
    ]
    conversations[:4] = [build_requests(f"early{number}", 5, prompt=prompt)[2:] for number in range(4)]
    conversations.append(build_requests("broken", prompt=prompt))
    assert audit_one(write_lines(log_path, interleave_conversations(conversations, seed))).verdict == "intact"
    edit_first_message(conversations[-1][-1])
    entries = list(interleave_conversations(conversations, seed))
    (finding,) = audit_one(write_lines(log_path, entries)).findings
    assert (finding.cause, entries[finding.request - 1]) == ("message-edited", conversations[-1][-1])


def test_greeting_does_not_link_the_prompts_of_two_customers(log_path):
    ann, bob, eve, joe, max_ = (
        build_requests(name, 2, prompt="Hi", system=f"Serve {name} on Monday.")
        for name in ("Ann", "Bob", "Eve", "Joe", "Max")
    )
    entries = [*ann, *bob, eve[0], joe[0], max_[1]]
    assert audit_one(write_lines(log_path, entries)).verdict == "intact"
    entries.append(eve[1] | {"system": "Serve Eve on Tuesday."})
    (finding,) = audit_one(write_lines(log_path, entries)).findings
    assert "Serve Eve on Monday." in finding.message


@pytest.mark.parametrize("seed", range(4))
def test_sampled_log_has_no_finding(log_path, seed):
    rng, conversations = random.Random(seed), [build_requests(f"user{number}", 6) for number in range(20)]
    entries = [entry for entry in interleave_conversations(conversations, seed) if rng.random() < 0.5]
    assert audit_one(write_lines(log_path, entries)).verdict == "intact"


def test_forks_retries_and_auxiliary_requests_have_no_finding(log_path):
    first, second, third, fourth = build_requests()
    title = third | {"system": "Write a title.", "messages": list(map(without_thinking, third["messages"]))}
    fork = third | {"messages": [*third["messages"][:-1], user_message("Something else")]}
    assert audit_one(write_lines(log_path, [first, second, second, third, fork, title, fourth])).verdict == "intact"


def test_conversation_id_links_requests_that_share_nothing(log_path):
    a, b = build_requests("a", 2), build_requests("b", 2)
    edit_first_message(a[1])
    change_system(a[1])
    entries = [{"conversation_id": key, "request": body} for key, body in zip("abba", [a[0], *b, a[1]], strict=True)]
    assert list_causes(audit_one(write_lines(log_path, entries))) == ["system-changed", "message-edited"]


@pytest.mark.parametrize("names", [("1", "2", "10"), ("ok", "later", "failed")])
def test_body_files_of_a_directory_are_one_log(tmp_path, names):
    requests = build_requests()[1:]
    edit_first_message(requests[2])
    for name, request in zip(names, requests, strict=True):
        (tmp_path / f"{name}.json").write_text(json.dumps(request, indent=1))
    (finding,) = audit_one(tmp_path).findings
    assert (finding.cause, finding.message.splitlines()[-1]) == ("message-edited", f"Source: {names[2]}.json")


@pytest.mark.parametrize("names", [("monday.jsonl", "tuesday.jsonl"), ("log.jsonl.1.gz", "log.jsonl")])
@pytest.mark.parametrize("has_responses", [False, True])
def test_conversation_continues_in_another_file(tmp_path, names, has_responses):
    exchanges = build_exchanges(count=4)
    for request, _ in exchanges[2:]:
        change_system(request)
    entries = list_pairs(exchanges) if has_responses else [request for request, _ in exchanges]
    for name, part in zip(names, (entries[:2], entries[2:]), strict=True):
        data = write_lines(tmp_path / name, part).read_bytes()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    (finding,) = audit_one(tmp_path).findings
    assert (finding.cause, finding.message.splitlines()[-1]) == ("system-changed", f"Source: {names[1]}, line 1")


@pytest.mark.parametrize("edit", [change_system, edit_first_message])
def test_files_are_linked_across_a_reply_without_thinking(tmp_path, edit):
    (request, response), (failed, _) = build_exchanges()[2:]
    failed["messages"][5] = without_thinking(failed["messages"][5])
    edit(failed)
    write_lines(tmp_path / "a.json", [{"request": request, "response": without_thinking(response)}])
    write_lines(tmp_path / "b.json", [{"request": failed, "response": build_error()}])
    assert list_causes(audit_one(tmp_path)) == [EDITS[edit]]


def test_thinking_that_is_lost_between_two_files_is_found(tmp_path):
    entries = list_pairs(build_exchanges(count=3))
    for entry in entries:
        entry["request"]["messages"] = list(map(without_thinking, entry["request"]["messages"]))
    write_lines(tmp_path / "monday.jsonl", [entries[0], *list_pairs(build_exchanges("other", 2))])
    write_lines(tmp_path / "tuesday.jsonl", entries[1:])
    (finding,) = audit_one(tmp_path).findings
    assert (finding.cause, finding.message.splitlines()[-1]) == ("thinking-dropped", "Source: tuesday.jsonl, line 1")


@pytest.mark.parametrize(
    "build_entries",
    [
        lambda name: list_pairs(build_exchanges(name, 1)),
        lambda name: list_pairs(build_exchanges(name)[2:3]),
        lambda name: list_pairs(build_exchanges("shared")[1:]),
        lambda name: [{"request": build_requests(name)[1], "response": build_error()}],
        lambda name: list_pairs(build_exchanges("shared", thinks=False)[name == "b" :]),
        lambda name: build_requests(name, prompt="Hi", system=name)[name == "b" :],
    ],
)
def test_independent_recordings_have_one_result_each(tmp_path, build_entries):
    paths = [write_lines(tmp_path / f"{name}.jsonl", build_entries(name)) for name in "ab"]
    assert [result.path for result in cassettes.audit(tmp_path)] == paths


def test_edit_is_found_in_a_log_with_the_newest_line_first(log_path):
    requests = build_requests()
    assert audit_one(write_lines(log_path, requests[::-1])).verdict == "intact"
    for request in requests:
        request["messages"][-1]["content"] += " <reminder>Be brief.</reminder>"
    assert set(list_causes(audit_one(write_lines(log_path, requests[::-1])))) == {"reminder-removed"}


@pytest.mark.parametrize("has_responses", [False, True])
def test_shuffled_log_passes_as_another_model(log_path, has_responses):
    exchanges = [exchange for name in "abc" for exchange in build_exchanges(name, thinks=False, prompt="Hi")]
    random.Random(0).shuffle(exchanges)
    write_lines(log_path, list_pairs(exchanges) if has_responses else [request for request, _ in exchanges])
    assert audit_one(log_path, as_model="claude-opus-5-6").verdict == "intact"


@pytest.mark.parametrize(
    ("alter_signature", "expected"),
    [
        (lambda signature: signature[:50], ["signature-altered"]),
        (quote_plus, ["signature-altered"]),
        (lambda _: "[REDACTED]", ["signature-altered"]),
        (lambda _: "", ["signature-missing"]),
    ],
)
def test_damaged_signature_is_found_without_responses(log_path, alter_signature, expected):
    requests = build_requests()
    block = requests[-1]["messages"][1]["content"][0]
    block["signature"] = alter_signature(block["signature"])
    assert list_causes(audit_one(write_lines(log_path, requests))) == expected


def test_equal_reply_of_another_conversation_is_no_damaged_signature(log_path):
    requests, other = build_requests(), build_requests()[1]
    other["messages"][1]["content"][0] = build_thinking("other")
    assert audit_one(write_lines(log_path, [*requests, other])).verdict == "intact"


def test_redaction_between_two_requests_is_an_edit(log_path):
    requests = build_requests()
    requests[-1]["messages"][0] = user_message("Question [REDACTED] of a")
    assert list_causes(audit_one(write_lines(log_path, requests))) == ["message-edited"]


def test_header_credential_is_redacted_from_a_finding(log_path):
    key, requests = "f3a9c17be04d5a6288c1", build_requests()
    requests[-1]["system"] = f"Use {key}"
    write_lines(log_path, [{"headers": {"x-api-key": key}, "request": request} for request in requests])
    assert '"Use [credential]"' in audit_one(log_path).findings[0].message


def test_complete_logs_with_the_same_signatures_stay_separate(tmp_path):
    requests = build_requests()
    write_lines(tmp_path / "a.jsonl", requests)
    change_system(requests[-1])
    write_lines(tmp_path / "b.jsonl", requests)
    assert [result.report.verdict for result in cassettes.audit(tmp_path)] == ["intact", "broken"]


@pytest.mark.parametrize("has_responses", [False, True])
def test_fields_and_prefix_that_a_logger_adds_are_ignored(log_path, has_responses):
    exchanges = build_exchanges()
    change_system(exchanges[-1][0])
    entries = [
        request | {"level": "info", "max_tokens": "99"} | ({"response": response} if has_responses else {})
        for request, response in exchanges
    ]
    log_path.write_text("".join(f"2027-01-08 10:00:00 INFO {json.dumps(entry)}\r\n" for entry in entries))
    assert list_causes(audit_one(log_path)) == ["system-changed"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudoterminal")
def test_progress_bar_is_shown_only_on_a_terminal(log_path):
    command = [*THINKCHECK, "audit", write_lines(log_path, build_requests())]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    reader, writer = os.openpty()
    with open(reader, "rb", buffering=0) as terminal, open(writer, "wb") as stderr:
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=stderr, check=True)
        assert re.search(rb"reading +\[[#-]+\] +\d+%", terminal.read(4096))


def test_other_vendors_are_skipped(log_path):
    requests = build_requests(thinks=False, model="gpt-6")
    assert audit_one(write_lines(log_path, requests)).reason == "It contains no Messages request."


def build_large_log(has_responses):
    conversations = [build_exchanges(f"user{number}") for number in range(20)]
    for conversation in conversations[:12]:
        change_system(conversation[-1][0])
    for conversation in conversations[12:15]:
        edit_first_message(conversation[-1][0])
    conversations[15][-1][0]["messages"][3] = assistant_message([text_block("Answer 1 for user15")])
    exchanges = list(interleave_conversations(conversations, 0))
    return list_pairs(exchanges) if has_responses else [request for request, _ in exchanges]


@pytest.mark.parametrize("has_responses", [False, True])
def test_batches_give_the_same_report(log_path, monkeypatch, has_responses):
    expected = audit_one(write_lines(log_path, build_large_log(has_responses)))
    monkeypatch.setattr(checking, "MAX_BATCH_RECORDS", 7)
    report = audit_one(log_path)
    assert len(report.findings) == 16
    assert (report.findings, report.requests, report.blocks_checked) == (expected.findings, 80, expected.blocks_checked)


def test_causes_are_ranked_by_conversations(log_path, tmp_path):
    write_lines(log_path, chain([{"started": True}], build_large_log(has_responses=True)))
    result = CliRunner().invoke(main, ["audit", str(log_path), "--json", str(tmp_path / "report.json")])
    ranking = [
        (entry["cause"], entry["conversations"])
        for entry in json.loads((tmp_path / "report.json").read_text())["causes"]
    ]
    assert ranking == [("system-changed", 12), ("message-edited", 3), ("thinking-dropped", 1)]
    assert result.stdout.count("Source: line") == 3
    assert "and 13 more findings" in result.stdout
    assert "           12        12  system-changed" in result.stdout
