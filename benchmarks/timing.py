"""Timing and tables, shared by the benchmarks."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any


def time_call(function: Callable, *arguments: object, clock: Callable = time.perf_counter) -> tuple[Any, float]:
    """Return the result of `function(*arguments)`, and its duration in seconds of `clock`."""
    start_time = clock()
    return function(*arguments), clock() - start_time


def measure_median_ms(function: Callable, inputs: Iterable, clock: Callable = time.perf_counter) -> float:
    """Return the median duration, in milliseconds of `clock`, of calling `function` with each of `inputs`."""
    return statistics.median(time_call(function, value, clock=clock)[1] for value in inputs) * 1000


def print_table(header: list[str], rows: Iterable[list]) -> None:
    """Print a Markdown table, ready for docs/performance.md."""
    print("\n| " + " | ".join(header) + " |\n|---" + "|--:" * (len(header) - 1) + "|")
    for row in rows:
        cells = [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row]
        print(f"| {' | '.join(cells)} |", flush=True)
