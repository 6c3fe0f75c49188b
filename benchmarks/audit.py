"""The time and memory of `thinkcheck audit` on large logs, and the time of `thinkcheck diff` on two 2 MB bodies.

    python benchmarks/audit.py [MEGABYTES ...]

Each log is written to a temporary directory. Times are the CPU seconds of the whole command, start-up included.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from base64 import b64encode
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

from timing import print_table

TOOL = {"name": "read_file", "description": "Read a file. " * 100, "input_schema": {"type": "object"}}
WORDS = [f"word{number}" for number in range(1000)]
# Name, turns per conversation, concurrent conversations, and whether responses are logged.
WORKLOADS = (
    ("20 turns, 200 at a time", 20, 200, True),
    ("The same, without responses", 20, 200, False),
    ("One conversation", 10**6, 1, True),
)


def generate_conversation(number: int, turn_count: int) -> Iterator[tuple[str, str]]:
    """Yield the JSON of each request and response of a tool loop with about 4 KB per turn.

    In every tenth conversation, `system` changes at the tenth turn.
    """
    rng = random.Random(number)
    messages = [json.dumps({"role": "user", "content": f"Task {number}"})]
    for turn in range(turn_count):
        system = f"Today is {'Tuesday' if number % 10 == 9 and turn >= 9 else 'Monday'}."
        fields = json.dumps({"model": "claude-opus-5-5", "max_tokens": 4096, "system": system, "tools": [TOOL]})
        call_id = f"toolu_{number}_{turn}"
        content = [
            {"type": "thinking", "thinking": "", "signature": b64encode(rng.randbytes(750)).decode()},
            {"type": "tool_use", "id": call_id, "name": "read_file", "input": {"path": f"{turn}.py"}},
        ]
        response = {"id": f"msg_{number}_{turn}", "type": "message", "content": content, "stop_reason": "tool_use"}
        yield f'{fields[:-1]}, "messages": [{", ".join(messages)}]}}', json.dumps(response)
        result = {"type": "tool_result", "tool_use_id": call_id, "content": " ".join(rng.choices(WORDS, k=350))}
        messages += map(json.dumps, [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}])


def write_log(path: Path, megabytes: int, turn_count: int, concurrency: int, has_responses: bool) -> int:
    """Write a log of interleaved conversations, and return its number of requests."""
    conversations = (generate_conversation(number, turn_count) for number in count())
    active, rng = list(islice(conversations, concurrency)), random.Random(0)
    request_count = size = 0
    with path.open("w") as file:
        while size < megabytes * 10**6:
            index = rng.randrange(concurrency)
            if (exchange := next(active[index], None)) is None:
                active[index] = next(conversations)
                continue
            request, response = exchange
            size += file.write(
                f'{{"request": {request}, "response": {response}}}\n' if has_responses else f"{request}\n"
            )
            request_count += 1
    return request_count


def measure_command(*arguments: object) -> tuple[float, int]:
    """Return the CPU seconds and the peak megabytes of a thinkcheck command, which must reach a verdict."""
    process = subprocess.Popen(
        [sys.executable, "-m", "thinkcheck.cli", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode in (0, 1)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)


def measure_audits(directory: Path, sizes: list[int]) -> Iterator[list]:
    for name, *workload in WORKLOADS:
        for megabytes in sizes:
            request_count = write_log(directory / "log.jsonl", megabytes, *workload)
            seconds, peak_megabytes = measure_command("audit", directory / "log.jsonl")
            yield [name, megabytes, request_count, seconds, megabytes / seconds, peak_megabytes]


def measure_diffs(directory: Path) -> Iterator[list]:
    before, after = (request for request, _ in islice(generate_conversation(0, 502), 500, None))
    for name, text in (
        ("Appended", after),
        ("`system` and a result changed", after.replace("Monday", "Friday").replace("word7 ", "edit ", 1)),
    ):
        (directory / "before.json").write_text(before)
        (directory / "after.json").write_text(text)
        yield [name, len(text) / 1e6, measure_command("diff", directory / "before.json", directory / "after.json")[0]]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        print_table(["`diff`", "Body (MB)", "Time (s)"], measure_diffs(Path(temporary_directory)))
        header = ["`audit`", "Log (MB)", "Requests", "Time (s)", "MB/s", "Peak memory (MB)"]
        print_table(header, measure_audits(Path(temporary_directory), list(map(int, sys.argv[1:] or (100, 1000)))))
