"""The checker, the audit and the streams, against what the real API answered."""

import csv
import json
from collections import Counter
from functools import cache

import anthropic
import httpx2
import pytest

from support.corpus import CORPUS, needs_corpus
from support.pipeline import predict_responses
from support.upstream import get_causes
from thinkcheck import cassettes
from thinkcheck.cassettes.decoding import decode_request, decode_response, restore_headers
from thinkcheck.cassettes.formats import files
from thinkcheck.cassettes.index import get_transformations
from thinkcheck.cassettes.interaction import Interaction
from thinkcheck.cassettes.playback import rebuild_response

pytestmark = needs_corpus

# Every recording in which some part of a request is not checked, with the reason.
NOT_JUDGED = {
    "test_tool_search__test_anthropic_tool_search_replays_every_input_field-False": "dashes and quotes",
}


@cache
def load_traffic():
    return {path: files.read_recording(path).interactions for path in sorted(CORPUS.glob("traffic/*/*.json"))}


def test_checker_predicts_each_response_to_resent_thinking():
    with open(CORPUS / "index.tsv", encoding="utf-8") as index:
        paths = [
            CORPUS / row["file"] for row in csv.DictReader(index, delimiter="\t") if row["thinking_echoed"] == "yes"
        ]
    predicted, skip_reasons = Counter(), {}
    for path in paths:
        # The enforcement mode is given, so that nothing is inferred from the response that is to be predicted.
        results, report = predict_responses(
            load_traffic()[path], "allow" if "legacy_account" in path.name else "enforce"
        )
        for checked in results:
            error, predicted_error = checked.response.error, checked.analysis.error
            assert (predicted_error and (predicted_error.status, predicted_error.message)) == (
                error and (error.status, error.message)
            ), path
            if not predicted_error:
                assert get_transformations(checked.analysis) == checked.response.transformations, path
            if checked.analysis.history.thinking_blocks:
                predicted["refused" if error else "dropped" if checked.response.transformations else "accepted"] += 1
        # Assumed betas do not affect a prediction that matches.
        note_messages = [
            note.message for note in report.notes if note.cause == "not-judged" and "betas" not in note.message
        ]
        skip_reasons |= {path.stem: " ".join(note_messages)} if note_messages else {}
    assert predicted["refused"] >= 3
    assert predicted["dropped"] >= 7
    assert predicted["accepted"] >= 25
    assert skip_reasons.keys() == NOT_JUDGED.keys()
    assert all(NOT_JUDGED[name] in reason for name, reason in skip_reasons.items())


def test_no_rejection_is_predicted_where_the_api_answered_200():
    accepted = 0
    for path, interactions in load_traffic().items():
        for checked in predict_responses(interactions)[0]:
            if checked.response.message:
                assert checked.analysis.error is None, (path, checked.analysis.error.message)
                accepted += 1
    assert accepted >= 900


def test_corpus_has_only_the_expected_findings():
    results = cassettes.audit(CORPUS / "traffic", CORPUS / "dialects")
    assert [result.error for result in results if result.error] == []
    assert len(results) >= 663
    for result in results:
        if causes := set(get_causes(result.report)):
            name, statuses = result.path.stem, {item.status for item in files.read_recording(result.path).interactions}
            if "thinking_block_binding" in name:  # These tests edit the system prompt on purpose.
                assert causes == {("rejected" if 400 in statuses else "stale", "system-changed")}, name
            elif name == "test_anthropic__test_anthropic_web_search_tool":
                assert causes == {("altered", "citations-dropped")}
            elif name.endswith("agui_0_1_10_drops_prefix"):  # This test shows a protocol version that drops thinking.
                assert causes == {("lost", "thinking-dropped")}
            else:
                assert (causes, statuses <= {400, 404}) == ({("rejected", "invalid-request")}, True), name


def test_raw_yaml_recordings_have_no_finding_and_no_predicted_rejection():
    results = cassettes.audit(CORPUS / "recent" / "raw")
    assert [(result.error, result.report.findings) for result in results] == [(None, [])] * 6
    assert not any("the API accepted" in note.message for result in results for note in result.report.notes)


def test_every_recording_replays_its_own_requests():
    replayed = 0
    for path, interactions in load_traffic().items():
        replay_server = cassettes.replay(
            path, account="allow" if "legacy_account" in path.name else "enforce"
        ).workspace
        for item in interactions:
            request = restore_headers(item, decode_request(item), decode_response(item))
            headers = {name: [value] for name, value in request.headers} | {"authorization": ["Bearer dummy"]}
            response = replay_server.responder.replay_interaction(
                Interaction(item.method, item.url, headers, item.request_body)
            )
            assert response.status == item.status, (path, response.body)
            replayed += response.body == item.response_bytes
    assert replayed >= 900


def test_rebuilt_stream_gives_the_sdk_the_same_message():
    bodies = []

    def build_response(request):
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=bodies.pop())

    client = anthropic.Anthropic(http_client=httpx2.Client(transport=httpx2.MockTransport(build_response)))

    def parse_with_sdk(body):
        bodies.append(body)
        with client.beta.messages.stream(model="any", max_tokens=1, messages=[]) as stream:
            return stream.get_final_message().model_dump(warnings=False)

    streams = [
        (path, item) for path in load_traffic() for item in load_traffic()[path] if decode_response(item).streamed
    ]
    for path, interaction in streams:
        rebuilt = rebuild_response(decode_response(interaction).message, streamed=True).body
        assert parse_with_sdk(rebuilt) == parse_with_sdk(interaction.response_bytes), path
    assert len(streams) >= 300


@pytest.mark.parametrize("name", ["vcrpy-plain-sse", "vcrpy-gzip-body", "vcrpy-binary-body", "vcrpy-sse-thinking"])
def test_vcrpy_files_round_trip_through_the_native_format(name):
    from vcr.serialize import deserialize, serialize
    from vcr.serializers import yamlserializer

    def load_cassette(text, serializer):
        requests, responses = deserialize(text, serializer)
        return [request._to_dict() for request in requests], responses

    original = (CORPUS / "dialects" / f"{name}.yaml").read_text("utf-8")
    serialized = serialize(
        dict(zip(("requests", "responses"), deserialize(original, yamlserializer), strict=True)), cassettes.Serializer
    )
    assert json.loads(serialized)["thinkcheck_cassette"] == 1
    assert load_cassette(serialized, cassettes.Serializer) == load_cassette(original, yamlserializer)
