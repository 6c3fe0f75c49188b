"""The native format: its size, its version, and its round trip through vcrpy's format."""

import json

import pytest
import vcr
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from support.client import Chat, assistant_message, post_messages, text_block, user_message
from support.upstream import KEY, record_chat
from thinkcheck import cassettes
from thinkcheck.cassettes.formats import native
from thinkcheck.cassettes.interaction import Interaction

# Written by format 1. Later releases must still read it.
VERSION_1_CASSETTE = r"""{"thinkcheck_cassette": 1, "exchanges": [
{"id": 1, "method": "POST", "uri": "https://api.anthropic.com/v1/messages",
 "request": {"json": {"model": "claude-opus-5-5", "max_tokens": 4096, "system": "Be brief.",
                      "messages": [{"role": "user", "content": "Question 1"}]}},
 "status": 200, "reason": "OK",
 "response": {"json": {"content": [{"type": "thinking", "thinking": "", "signature": "opaque"},
                                   {"type": "text", "text": "One"}]}}},
{"id": 2, "method": "POST", "uri": "https://api.anthropic.com/v1/messages",
 "request": {"json": {"model": "claude-opus-5-5", "max_tokens": 4096, "system": "=1", "messages": ["=1[0:1]",
   {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "opaque"},
                                     {"type": "text", "text": "One"}]},
   {"role": "user", "content": "Question 2"}]}},
 "status": 200, "reason": "OK", "response": {"json": {"content": [{"type": "text", "text": "Two"}]}}}
]}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_cassette_replays_in_any_encoding(path, encoding):
    path.write_text(VERSION_1_CASSETTE, encoding, newline="\r\n")
    with cassettes.replay(path) as replay_server:
        assert Chat(replay_server, system="Be brief.").add_turns(2).messages[3] == assistant_message(
            [text_block("Two")]
        )
    assert replay_server.report().verdict == "intact"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (VERSION_1_CASSETTE.replace(": 1,", ": 2,", 1), "format 2.*upgrade"),
        (VERSION_1_CASSETTE[:300], "damaged"),
        (VERSION_1_CASSETTE.replace("=1[0:1]", "=1[0:2]"), "not in the file"),
        (VERSION_1_CASSETTE.replace('"id": 1', '"id": 7'), "not in the file"),
        ("", "empty"),
    ],
)
def test_error_for_an_unusable_file_names_the_cause(path, content, cause):
    path.write_text(content)
    with pytest.raises(cassettes.CassetteError, match=f"cassette.json.*{cause}"):
        cassettes.replay(path)


def build_messages(turns):
    return [user_message(f"{n:04} " * 200) for n in range(turns)]


@pytest.mark.parametrize(
    "history",
    [
        build_messages,
        lambda turns: [user_message(f"It is turn {turns}."), *build_messages(turns)],
        lambda turns: [*build_messages(turns)[:-1], build_messages(turns)[-1] | {"marker": True}],
        lambda turns: build_messages(turns)[turns // 3 :],
    ],
    ids=["appended", "edited-at-the-start", "moving-marker", "sliding-window"],
)
def test_file_size_is_linear_in_the_turn_count(history):
    def measure_size(turns):
        bodies = [json.dumps({"system": "s" * 5000, "messages": history(n)}).encode() for n in range(1, turns + 1)]
        data = native.Writer(Interaction("POST", "/v1/messages", {}, body) for body in bodies).dump()
        assert [bytes(item.request_body) for item in native.load_cassette(data)[0]] == bodies
        return len(data)

    assert measure_size(120) < 4.1 * measure_size(30)


def test_file_size_is_linear_for_indented_json(path, upstream, monkeypatch):
    plain = record_chat(path, 6), path.stat().st_size
    monkeypatch.setattr("support.client.json.dumps", lambda value, **_: json.JSONEncoder(indent=2).encode(value))
    record_chat(other := path.with_name("other.json"), 6)
    assert other.stat().st_size < 1.05 * plain[1]


VALUES = st.recursive(
    st.none()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.sampled_from(["=1", "=1[0:1]", "é"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["messages", "a", "é"]), inner),
    max_leaves=6,
)
JSON_FORMATS = [{}, {"separators": (",", ":")}, {"indent": 1}, {"ensure_ascii": False}]
JSON_BODIES = st.builds(
    lambda messages, other, json_format: json.dumps({"messages": messages, "b": other}, **json_format).encode(),
    st.lists(st.sampled_from([user_message("a"), user_message("é"), [1, 2], "x"]) | VALUES, max_size=4),
    VALUES,
    st.sampled_from(JSON_FORMATS),
)
BODIES = JSON_BODIES | st.binary(max_size=9) | st.sampled_from([b"event: a\ndata: {}\n\ndata", b'{"a":"\xff"}', b"{}"])


@settings(max_examples=150)
@given(st.lists(st.tuples(st.none() | BODIES, st.lists(BODIES.filter(bool), max_size=2)), max_size=4))
def test_native_format_round_trips_every_byte(pairs):
    stored = [
        Interaction("PUT", "u", {"A": ["1", "2"]}, request_data, 201, {"b": ["3"]}, response_body)
        for request_data, response_body in pairs
    ]
    loaded, _ = native.load_cassette(native.Writer(stored).dump())
    assert [(item.request_body and bytes(item.request_body), item.chunks) for item in loaded] == pairs
    assert all((item.request_headers, item.response_headers) == ({"A": ["1", "2"]}, {"b": ["3"]}) for item in loaded)


def test_native_format_round_trips_through_vcrpy_yaml(path, upstream):
    with cassettes.record(path, upstream.url) as recorder:
        post_messages(recorder, Chat(recorder).add_turns(2).messages, stream=True)
    plain, converted = path.with_suffix(".yaml"), path.with_name("again.json")
    assert cassettes.convert(path, plain) == cassettes.convert(plain, converted) == 3
    assert converted.read_text() == path.read_text()
    with vcr.use_cassette(plain, record_mode="none"):
        assert post_messages(upstream, []).body == b"".join(upstream.bodies[0])
    with pytest.raises(cassettes.CassetteError, match="exists"):
        cassettes.convert(plain, converted)


def test_vcrpy_yaml_round_trips_without_its_credentials(path, upstream):
    plain, converted = path.with_suffix(".yaml"), path.with_name("again.yaml")
    with vcr.use_cassette(plain) as cassette:
        cassette.get_metadata("seed", 7)
        Chat(upstream, headers={"x-api-key": KEY}).add_turns(2)
    cassettes.convert(plain, path)
    cassettes.convert(path, converted)
    expected = yaml.safe_load(plain.read_text())
    for item in expected["interactions"]:
        request_data = item["request"]["headers"]
        request_data["content-length"] = [str(request_data["content-length"][0])]
        del request_data["x-api-key"]
        for name in ("set-cookie", "anthropic-organization-id", "anthropic-workspace-id"):
            del item["response"]["headers"][name]
    assert yaml.safe_load(converted.read_text()) == expected


def test_vcrpy_loads_the_native_format_through_the_serializer(path):
    recorded = record_chat(path, 2).messages
    plain = vcr.VCR(serializer="thinkcheck", record_mode="none")
    plain.register_serializer("thinkcheck", cassettes.Serializer)
    with plain.use_cassette(path) as cassette:
        assert json.loads(cassette.requests[1].body)["messages"] == recorded[:3]
        assert json.loads(cassette.responses[1]["body"]["string"])["content"] == recorded[3]["content"]
