"""The size, load time and replay time of a long conversation, as a native and as a vcrpy cassette.

    python benchmarks/replay.py [TURNS ...]

Times are CPU seconds without sockets or a client, since those cost the same either way.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import vcr
from timing import print_table, time_call
from vcr.cassette import Cassette
from vcr.request import Request
from workload import HEADERS, issue_conversation

from thinkcheck import cassettes
from thinkcheck.cassettes._replay import get_cassette_responder
from thinkcheck.cassettes.formats import files, native
from thinkcheck.cassettes.interaction import Interaction, SplitBody
from thinkcheck.cassettes.playback import rebuild_response
from thinkcheck.replies.options import Settings
from thinkcheck.replies.responder import create_mock_workspace

URL = "https://api.anthropic.com/v1/messages"
RECORDED_HEADERS = {name: [value] for name, value in HEADERS.items()}
# vcrpy's matching is cubic in the length, so beyond this it would run for hours.
MAX_VCRPY_TURNS = 100
time_cpu = partial(time_call, clock=time.process_time)


def generate_interactions(turn_count: int) -> Iterator[Interaction]:
    """Yield the interactions of a streamed tool loop with about 4 KB per turn."""
    request = issue_conversation(turn_count, create_mock_workspace(Settings())) | {"stream": True}
    messages = [json.dumps(message).encode() for message in request["messages"]]
    fields = {name: json.dumps(value).encode() for name, value in request.items()}
    for turn in range(turn_count):
        reply = {"id": f"msg_{turn}", "type": "message", "model": request["model"], "stop_reason": "tool_use"}
        response = rebuild_response(reply | request["messages"][2 * turn + 1], streamed=True)
        body = SplitBody(fields | {"messages": messages[: 2 * turn + 1]}, spaced=True)
        response_headers = {"content-type": [response.headers["content-type"]]}
        chunks = [chunk for _, chunk in response.chunks]
        yield Interaction("POST", URL, RECORDED_HEADERS, body, 200, response_headers, chunks, "OK")


def measure_native_replay(path: Path, interactions: list[Interaction]) -> tuple[float, float]:
    """Return the CPU seconds to load the cassette at `path`, and to replay `interactions` from it."""
    server, load_seconds = time_cpu(cassettes.replay, path)
    replay_seconds = 0.0
    for interaction in interactions:
        response, seconds = time_cpu(
            get_cassette_responder(server.workspace).replay_interaction,
            Interaction("POST", URL, RECORDED_HEADERS, bytes(interaction.request_body)),
        )
        assert response.body == b"".join(interaction.chunks)
        replay_seconds += seconds
    report = server.report()
    assert (report.verdict, report.blocks_checked) == ("intact", len(interactions) - 1)
    return load_seconds, replay_seconds


def measure_vcrpy_replay(use_cassette, path: Path, interactions: list[Interaction], **options) -> tuple[float, float]:
    """Return the CPU seconds to open `path` with `use_cassette`, and to replay `interactions` from it."""
    context = use_cassette(path, record_mode="none", **options)
    cassette: Cassette
    cassette, load_seconds = time_cpu(context.__enter__)
    replay_seconds = 0.0
    for interaction in interactions:
        request = Request("POST", URL, bytes(interaction.request_body), HEADERS)
        response, seconds = time_cpu(cassette._try_play_response, request)
        assert response["body"]["string"] == b"".join(interaction.chunks)
        replay_seconds += seconds
    context.__exit__(None, None, None)
    return load_seconds, replay_seconds


def measure_rows(turn_count: int, directory: Path) -> Iterator[list]:
    interactions = list(generate_interactions(turn_count))
    sent_mb = sum(len(bytes(interaction.request_body)) for interaction in interactions) / 1e6
    path, vcrpy_path = directory / f"{turn_count}.json", directory / f"{turn_count}.yaml"
    files.write_atomically(path, native.Writer(interactions).dump())

    def build_row(name: str, file: Path, durations: tuple[float, float]) -> list:
        return [name, turn_count, sent_mb, file.stat().st_size / 1e6, *durations, sum(durations)]

    yield build_row("thinkcheck", path, measure_native_replay(path, interactions))
    if turn_count <= MAX_VCRPY_TURNS:
        cassettes.convert(path, vcrpy_path)
        durations = measure_vcrpy_replay(cassettes.use_cassette, vcrpy_path, interactions)
        yield build_row("vcrpy's file, with our check", vcrpy_path, durations)
        durations = measure_vcrpy_replay(vcr.use_cassette, vcrpy_path, interactions, match_on=["method", "uri", "body"])
        yield build_row("vcrpy, matching bodies", vcrpy_path, durations)


if __name__ == "__main__":
    cassettes.replay  # noqa: B018 - exclude the lazy import from the measurement
    with tempfile.TemporaryDirectory() as temporary_directory:
        header = ["Cassette", "Turns", "Sent (MB)", "File (MB)", "Load (s)", "Replay (s)", "Both (s)"]
        turn_counts = map(int, sys.argv[1:] or (100, 1000))
        print_table(header, (row for count in turn_counts for row in measure_rows(count, Path(temporary_directory))))
