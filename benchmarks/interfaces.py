"""The duration of commands and checks, at a typical size and ten times that. THINKCHECK_CORPUS adds an audit."""

import os
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from faults import CORRECT_IMPLEMENTATIONS
from replay import generate_interactions
from timing import measure_median_ms, print_table

from thinkcheck.cassettes.formats import files, native

THINKCHECK = [sys.executable, "-m", "thinkcheck.cli"]
TEST_COUNT = 1000
AGENT = [sys.executable, Path(__file__).parents[1] / "tests" / "support" / "command_agent.py"]
MEASURED_IMPLEMENTATIONS = ("JSON round trip", "plain stream parser", "plain agent", "byte-for-byte relay")


def measure_command_ms(command: list, repeat_count: int = 5, expected_statuses: tuple[int, ...] = (0,)) -> float:
    """Return the median wall time of `repeat_count` runs of `command`."""

    def run_command(_: object) -> None:
        process = subprocess.run(command, capture_output=True)
        assert process.returncode in expected_statuses, process

    return measure_median_ms(run_command, range(repeat_count))


def measure_pytest_ms(fixture_name: str) -> float:
    """Return the wall time of `TEST_COUNT` empty tests that request `fixture_name`, which may be empty."""
    with tempfile.TemporaryDirectory() as directory:
        marker = "@pytest.mark.thinkcheck(allow=['no-requests'])\n" if fixture_name == "messages_api" else ""
        decorators = f"{marker}@pytest.mark.parametrize('n', range({TEST_COUNT}))"
        source = f"import pytest\n{decorators}\ndef test_it(n, {fixture_name}): pass\n"
        Path(directory, "test_it.py").write_text(source)
        command = [sys.executable, "-m", "pytest", "-q", "-W", "ignore", "-p", "no:cacheprovider", directory]
        return measure_command_ms(command, 3)


def measure_startup_ms(*arguments: object) -> float:
    """Return the median time from starting thinkcheck with `arguments` to its first HTTP response."""

    def start_and_query(_: object) -> None:
        with subprocess.Popen([*THINKCHECK, *arguments, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
            url = server.stdout.readline().split()[-1]
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/_thinkcheck/report").read()
            server.kill()

    return measure_median_ms(start_and_query, range(5))


def measure_rows(directory: Path) -> Iterator[tuple[str, float]]:
    yield "Starting Python", measure_command_ms([sys.executable, "-c", "pass"])
    yield "The fixture, per test", (measure_pytest_ms("messages_api") - measure_pytest_ms("")) / TEST_COUNT
    yield "`--help`", measure_command_ms([*THINKCHECK, "--help"])
    yield "`serve` to first response", measure_startup_ms("serve")
    for turn_count in (4, 40):
        command = [*THINKCHECK, "run", "--tool", "lookup", "--", *AGENT, "correct", str(turn_count)]
        yield f"`run`, all scenarios, an agent of {turn_count} turns", measure_command_ms(command, 3)
    for name in MEASURED_IMPLEMENTATIONS:
        check, implementation, options = CORRECT_IMPLEMENTATIONS[name]
        for example_count, seed_count in ((100, 3), (1000, 1)):
            run_check = partial(check, implementation, max_examples=example_count, **options)
            duration_ms = measure_median_ms(lambda seed, run_check=run_check: run_check(seed=seed), range(seed_count))
            yield f"`{check.__name__}`, {example_count:,} examples", duration_ms
    for turn_count in (50, 500):
        path = directory / f"{turn_count}.json"
        files.write_atomically(path, native.Writer(generate_interactions(turn_count)).dump())
        yield f"`replay` of {turn_count} turns to first response", measure_startup_ms("replay", path)
        yield f"`audit` of {turn_count} turns", measure_command_ms([*THINKCHECK, "audit", path], 3)
    if corpus := os.environ.get("THINKCHECK_CORPUS"):
        yield "`audit` of the public recordings", measure_command_ms([*THINKCHECK, "audit", corpus], 3, (0, 1, 2))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        # An installed package has its bytecode. The first run of each command writes it, and is not the median.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = os.path.join(temporary_directory, "bytecode")
        rows = (
            [operation, f"{duration_ms:,.{1 if duration_ms < 10 else 0}f}"]
            for operation, duration_ms in measure_rows(Path(temporary_directory))
        )
        print_table(["Operation", "ms"], rows)
