"""The check inside suites that use vcrpy."""

import asyncio
import json

import aiohttp
import anthropic
import pytest
import vcr

from support.client import (
    HEADERS,
    LOOKUP,
    MODEL,
    Chat,
    assistant_message,
    post_messages,
    send_request,
    user_message,
    without_thinking,
)
from support.upstream import COOKIE, KEY, ORGANIZATION, get_causes
from thinkcheck import cassettes
from thinkcheck.mockserver import NotIntact

JSON_HEADERS = {"content-type": "application/json"}


def run_chat(upstream, systems=("Monday", "Monday")):
    client, messages = anthropic.Anthropic(base_url=upstream.url, api_key=KEY), []
    for system in systems:
        messages.append(user_message("Go on"))
        with client.messages.stream(model=MODEL, max_tokens=999, system=system, messages=messages) as stream:
            messages.append(assistant_message([block.to_dict() for block in stream.get_final_message().content]))
    return messages


def test_cassette_recorded_by_plain_vcrpy_is_checked(path, upstream):
    with vcr.use_cassette(path):
        live = run_chat(upstream)
    checked = cassettes.configure(vcr.VCR(record_mode="none"))
    with checked.use_cassette(path) as cassette:
        assert run_chat(upstream) == live
    assert (cassette.all_played, cassette.report().verdict) == (True, "intact")
    with pytest.raises(anthropic.BadRequestError, match="different conversation") as raised, checked.use_cassette(path):
        run_chat(upstream, ["Monday", "Tuesday"])
    assert "rejected  system-changed" in raised.value.__notes__[0]
    assert len(upstream.requests) == 2


@pytest.mark.parametrize("serializer", ["yaml", "json", "thinkcheck"])
def test_credentials_are_removed_regardless_of_the_suite_filters(path, upstream, serializer):
    options = {"serializer": serializer, "filter_headers": ["user-agent"], "redact": "Monday"}
    for _ in range(2):
        with cassettes.use_cassette(path, **options) as cassette:
            run_chat(upstream)
        assert cassette.report().verdict == "intact"
    secrets = [KEY, ORGANIZATION, COOKIE, "Monday", *(item.decode()[:40] for item in upstream.signatures)]
    assert [item for item in secrets if item in path.read_text()] == []
    assert len(upstream.requests) == 2


def lose_thinking(upstream):
    chat = Chat(upstream).add_turns(1)
    chat.send(list(map(without_thinking, chat.messages)))


def test_finding_raises_on_exit_in_record_and_replay(path, upstream):
    for _ in range(2):
        with pytest.raises(NotIntact) as raised:
            cassettes.use_cassette(path)(lose_thinking)(upstream)
        assert get_causes(raised.value.report) == [("lost", "thinking-dropped")]
    with cassettes.use_cassette(path, allow=["lost"]):
        lose_thinking(upstream)
    assert len(upstream.requests) == 2


def test_swallowed_miss_raises_on_exit(path, upstream):
    with pytest.raises(NotIntact, match="there is no cassette"), cassettes.use_cassette(path, record_mode="none"):
        post_messages(upstream, [user_message("Hi")])
    assert upstream.requests == []


def test_other_traffic_is_matched_as_before_and_loses_its_tokens(path, upstream):
    token = json.dumps({"access_token": "abcdef0123456789abcdef", "expires_in": 60}).encode()
    upstream.canned.append((200, JSON_HEADERS, [token]))
    for _ in range(2):
        with cassettes.use_cassette(path, match_on=["method", "uri", "body"]) as cassette:
            reply = send_request(f"{upstream.url}/token", "POST", b"grant_type=x&refresh_token=1//0gSecretSecret")
            Chat(upstream).add_turns(2)
    assert (reply.json, len(upstream.requests)) == ({"access_token": "REDACTED", "expires_in": 60}, 3)
    assert "Secret" not in path.read_text()
    assert cassette.report().notes == []


def test_suite_normalization_still_applies(path, upstream):
    def remove_weekday(request):
        request.body = request.body.replace(b"Tuesday", b"Monday")
        return request

    for day in ("Monday", "Tuesday"):
        with cassettes.use_cassette(path, before_record_request=remove_weekday):
            Chat(upstream, system=day).add_turns(2)
    assert len(upstream.requests) == 2


@pytest.mark.parametrize("match_on", [["method", "uri"], ["method", "uri", "body"]])
def test_filter_that_normalizes_bodies_hides_no_edit(path, upstream, match_on):
    def remove_date(request):
        request.body = request.body.replace(b"Tuesday", b"Monday")
        return request

    with vcr.use_cassette(path):
        Chat(upstream, system="Monday").add_turns(2)
    options = {"before_record_request": remove_date, "match_on": match_on}
    with pytest.raises(NotIntact, match="system-changed"), cassettes.use_cassette(path, **options):
        assert Chat(upstream, system="Monday").add_turns(1).send(system="Tuesday").status == 400


def test_filters_that_scrub_a_recording_cause_no_finding(path, upstream):
    def remove_body(request):
        request.body = None
        return request

    def scrub_text(response):
        return response | {"body": {"string": response["body"]["string"].replace(b'"text":"', b'"text":"scrubbed ')}}

    for _ in range(2):
        with cassettes.use_cassette(path, before_record_request=remove_body, before_record_response=scrub_text) as used:
            Chat(upstream).add_turns(3)
        assert used.report().verdict == "intact"


@pytest.mark.parametrize("stream", [False, True])
def test_default_matchers_replay_the_same_bytes_for_another_body(path, upstream, stream):
    with vcr.use_cassette(path):
        recorded = Chat(upstream, system="Monday").add_turns(2).send(stream=stream).body
    with cassettes.use_cassette(path) as cassette:
        replayed = Chat(upstream, system="Tuesday", max_tokens=77, tools=[LOOKUP]).add_turns(2).send(stream=stream).body
    assert (replayed, cassette.all_played) == (recorded, True)
    assert (cassette.report().verdict, cassette.report().blocks_checked) == ("intact", 2)


def edit_system(chat):
    chat.send(system="Monday")


def drop_thinking(chat):
    chat.send(list(map(without_thinking, chat.messages)))


def truncate_signature(chat):
    block = chat.messages[1]["content"][0]
    block["signature"] = block["signature"][:255]
    chat.send()


def remove_signature(chat):
    del chat.messages[1]["content"][0]["signature"]
    chat.send()


@pytest.mark.parametrize(
    ("send_damaged", "expected"),
    [
        (edit_system, ("rejected", "system-changed")),
        (drop_thinking, ("lost", "thinking-dropped")),
        (truncate_signature, ("rejected", "signature-altered")),
        (remove_signature, ("rejected", "signature-missing")),
    ],
)
def test_check_compares_live_requests_that_differ_from_the_recording(path, upstream, send_damaged, expected):
    with vcr.use_cassette(path):
        Chat(upstream, system="Monday").add_turns(2)
    with pytest.raises(NotIntact) as raised, cassettes.use_cassette(path):
        send_damaged(Chat(upstream, system="Tuesday").add_turns(1))
    assert get_causes(raised.value.report) == [expected]


@pytest.mark.parametrize("body_matcher", ["body", "raw_body"])
def test_body_matcher_compares_canonical_forms(path, upstream, body_matcher):
    options = {"match_on": ["method", "uri", body_matcher]}
    with vcr.use_cassette(path):
        recorded = [post_messages(upstream, [user_message(prompt)]).content for prompt in ("One", "Two")]
    with cassettes.use_cassette(path, **options):
        replayed = [
            post_messages(upstream, [user_message([{"type": "text", "text": prompt}])]).content
            for prompt in ("Two", "One")
        ]
    assert replayed == recorded[::-1]
    with pytest.raises(NotIntact, match=r"(?s)One.*Three"), cassettes.use_cassette(path, **options):
        post_messages(upstream, [user_message("Three")])


def test_custom_matcher_selects_the_response(path, upstream):
    suite_vcr = vcr.VCR(match_on=["tenant"])
    suite_vcr.register_matcher("tenant", lambda first, second: first.headers["x-tenant"] == second.headers["x-tenant"])
    with suite_vcr.use_cassette(path):
        recorded = [
            post_messages(upstream, [user_message(tenant)], headers={"x-tenant": tenant}).content for tenant in "ab"
        ]
    with cassettes.configure(suite_vcr).use_cassette(path):
        assert post_messages(upstream, [user_message("a")], headers={"x-tenant": "b"}).content == recorded[1]


def test_signature_from_outside_the_cassette_is_no_finding(path, upstream):
    first, second = Chat(upstream, system="First").add_turns(1), Chat(upstream, system="Second").add_turns(1)
    with vcr.use_cassette(path):
        first.add_turns(2)
    with cassettes.use_cassette(path) as cassette:
        second.add_turns(2)
    assert (cassette.report().findings, cassette.report().blocks_checked) == ([], 1)


@pytest.mark.parametrize("replay_system", ["Monday", "Tuesday"])
@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 0.5},
        {"no_such_field": 1},
        {"model": "no-such-model"},
        {"messages": [user_message([{"type": "tool_result", "tool_use_id": "toolu_1", "content": "orphan"}])]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_recorded_error_unrelated_to_thinking_is_replayed_and_passes(path, upstream, fields, replay_system):
    responses = []
    for system in ("Monday", replay_system):
        with cassettes.use_cassette(path):
            responses.append(Chat(upstream, system=system).add_turns(1).send(**fields))
    assert responses[0].status in (400, 404)
    assert (responses[1].body, len(upstream.requests)) == (responses[0].body, 2)


def test_recorded_error_that_the_mock_does_not_predict_passes(path, upstream):
    error = {"type": "error", "error": {"type": "invalid_request_error", "message": "Your credit balance is too low."}}
    for is_recording in (True, False):
        with cassettes.use_cassette(path):
            chat = Chat(upstream).add_turns(1)
            upstream.canned += [(400, JSON_HEADERS, [json.dumps(error).encode()])] if is_recording else []
            assert chat.send().json == error


def test_recorded_prefix_mismatch_fails(path, upstream):
    for _ in range(2):
        with pytest.raises(NotIntact, match="system-changed"), cassettes.use_cassette(path):
            assert Chat(upstream).add_turns(1).send(system="New").status == 400
    assert len(upstream.requests) == 2


def test_recorded_status_overrides_a_validation_rule(path, upstream):
    message = post_messages(upstream, [user_message("Hi")]).body
    upstream.canned.append((200, JSON_HEADERS, [message]))
    for prompt in ("Recorded", "Recorded", "Changed"):
        with cassettes.use_cassette(path):
            assert post_messages(upstream, [user_message(prompt)], future_field=1).body == message


@pytest.mark.parametrize(("mode", "sent", "kept"), [("new_episodes", 3, 3), ("all", 5, 3)])
def test_record_modes(path, upstream, mode, sent, kept):
    for turns in (2, 3):
        with cassettes.use_cassette(path, record_mode=mode):
            Chat(upstream).add_turns(turns)
    assert (len(upstream.requests), cassettes.audit(path)[0].report.requests) == (sent, kept)


def test_unused_requests_can_still_be_dropped(path, upstream):
    for turns in (3, 2):
        with cassettes.use_cassette(path, drop_unused_requests=True):
            Chat(upstream).add_turns(turns)
    assert cassettes.audit(path)[0].report.requests == 2


def test_parameter_with_a_secret_like_name_still_distinguishes_requests(path, upstream):
    upstream.canned += [(200, JSON_HEADERS, [b'"cats"']), (200, JSON_HEADERS, [b'"dogs"'])]
    for words, key in ((["cats", "dogs"], "first-key-123456"), (["dogs", "cats"], "other-key-654321")):
        with cassettes.use_cassette(path):
            assert [send_request(f"{upstream.url}/?keyword={word}&api_key={key}").json for word in words] == words
    assert "first-key" not in path.read_text()


def test_async_aiohttp_client_is_checked(path, upstream):
    async def run_chat(systems):
        messages = []
        async with aiohttp.ClientSession() as session:
            for system in systems:
                messages.append(user_message("Go on"))
                body = {"model": MODEL, "max_tokens": 99, "system": system, "messages": messages}
                async with session.post(f"{upstream.url}/v1/messages", json=body, headers=HEADERS) as response:
                    messages.append(assistant_message((await response.json()).get("content")))
        return response.status

    for systems, status in (("aa", 200), ("aa", 200), ("ab", 400)):
        with cassettes.use_cassette(path, allow=["rejected"]):
            assert asyncio.run(run_chat(systems)) == status
    assert len(upstream.requests) == 2
