"""Run each faulty implementation through its check at default settings: python benchmarks/faults.py [SEEDS]

With --correct N, run N examples against each correct implementation instead.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from hypothesis import Phase, settings

from support import sdk_parser
from support.faulty import FAULTY, agents, parsers, proxies, serializers, size
from thinkcheck.strategies import CheckFailed, check_agent, check_proxy, check_serializer, check_stream_parser

CORRECT_IMPLEMENTATIONS = {
    "JSON round trip": (check_serializer, serializers.correct, {}),
    "plain stream parser": (check_stream_parser, parsers.correct, {}),
    "the SDK's accumulator": (check_stream_parser, sdk_parser.parse, {}),
    "plain agent": (check_agent, agents.correct, {"tools": ["lookup"]}),
    "byte-for-byte relay": (check_proxy, proxies.byte_for_byte, {}),
    "re-encoding relay": (check_proxy, proxies.re_encoding, {}),
}


def time_check(fault, **options):
    """Run the check of `fault`. Return its `CheckFailed` (None if it passed) and its duration in seconds."""
    start_time = time.perf_counter()
    try:
        fault.run(**options)
    except CheckFailed as failure:
        return failure, time.perf_counter() - start_time
    return None, time.perf_counter() - start_time


def measure_detection(seed_count: int, names: list[str]) -> None:
    """Print the detection rate and times of the faults in `names` (all if empty), over `seed_count` seeds."""
    detection_seconds, shrink_seconds, detected_counts, search_detected_counts = (
        [],
        [],
        [0] * seed_count,
        [0] * seed_count,
    )
    for fault in (fault for fault in FAULTY if fault.name in names or not names):
        sizes, causes = [], set()
        for seed in range(seed_count):
            search_failure, search_seconds = time_check(fault, seed=seed, settings=settings(phases=[Phase.generate]))
            failure, total_seconds = time_check(fault, seed=seed)
            if failure and failure.findings:
                detected_counts[seed] += 1
                search_detected_counts[seed] += bool(search_failure)
                detection_seconds.append(search_seconds if search_failure else total_seconds)
                shrink_seconds.append(total_seconds - search_seconds if search_failure else 0)
                sizes.append(size(failure.case))
                causes.add(failure.findings[0].cause)
        turn_count, block_count = max(sizes, default=(0, 0))
        size_warning = " (too large)" if turn_count > fault.turns + 1 or block_count > fault.blocks + 2 else ""
        size_label = f"{turn_count} turns, {block_count} blocks{size_warning}"
        print(f"{fault.name:<34} {len(sizes)}/{seed_count}  {size_label}  {' '.join(causes)}")
    print(f"detected per seed: {detected_counts}; by the random search alone: {search_detected_counts}")
    for label, seconds in (("first counterexample", detection_seconds), ("shrinking", shrink_seconds)):
        print(f"{label}: median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s")


def check_correct_implementations(example_count: int, names: list[str]) -> None:
    """Run `example_count` examples on each correct implementation that matches `names` (all if empty)."""
    for name, (check, implementation, options) in CORRECT_IMPLEMENTATIONS.items():
        if not names or any(word in name for word in names):
            start_time = time.perf_counter()
            result = check(implementation, max_examples=example_count, seed=0, **options)
            seconds = time.perf_counter() - start_time
            print(f"{name:<22} {result.examples} examples, {result.blocks_checked} blocks, {seconds:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="?", default=10)
    parser.add_argument("--correct", type=int, metavar="N")
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME")
    arguments = parser.parse_args()
    if arguments.correct:
        check_correct_implementations(arguments.correct, arguments.only)
    else:
        measure_detection(arguments.seeds, arguments.only)
