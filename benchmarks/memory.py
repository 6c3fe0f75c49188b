"""The resident memory of `thinkcheck serve`, idle and under each kind of request. Requires Linux."""

import argparse
from collections.abc import Callable, Iterable
from typing import NamedTuple

from clients import Load, create_resending_clients
from servers import THINKCHECK, Server, start_server
from timing import print_table
from workload import build_conversation, edit_first_message, generate_unseen_conversations


class Workload(NamedTuple):
    label: str
    build_requests: Callable[[Server], Iterable[dict]]
    expected_status: int = 200
    # The fraction of `--requests` to send.
    scale: float = 1


WORKLOADS = [
    Workload("1 KB", lambda server: [build_conversation(0, server.issue_reply)]),
    Workload("220 KB, 50 turns", lambda server: [build_conversation(50, server.issue_reply)]),
    Workload(
        "220 KB, rejected",
        lambda server: [edit_first_message(build_conversation(50, server.issue_reply))],
        expected_status=400,
    ),
    # Uncached histories are slower, and fill the memory much sooner.
    Workload("220 KB, unseen", lambda _: generate_unseen_conversations(50), scale=0.05),
]


def measure_row(workload: Workload, request_count: int) -> list:
    """Return the memory in MB when idle, after `request_count` requests, and at the peak."""
    with start_server(THINKCHECK) as server:
        memory_mb = [server.get_memory_mb()]
        load = Load(server, create_resending_clients(workload.build_requests(server)), workload.expected_status)
        load.run_until(lambda sent_count: sent_count >= request_count)
        memory_mb.append(server.get_memory_mb())
        server.send_request("/_thinkcheck/report")
        return [workload.label, f"{request_count:,}", *memory_mb, server.get_memory_mb("VmHWM")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=40_000)
    total = parser.parse_args().requests
    rows = (measure_row(workload, round(total * workload.scale)) for workload in WORKLOADS)
    print_table(["Request", "Count", "Idle", "End", "Peak"], rows)
