"""Requests per second of server CPU time, for thinkcheck and aimock. Requires Linux, two cores and npm."""

import argparse
import os
from collections import Counter
from contextlib import ExitStack
from functools import cache
from typing import Literal, NamedTuple

from clients import GROWN_TURN_COUNT, Client, Load, create_growing_clients, create_resending_clients
from servers import CLIENT_CORE, FLOOR, SERVERS, THINKCHECK, Server, install_peers, start_server
from timing import print_table
from workload import build_conversation, edit_first_message, generate_unseen_conversations, sign_conversation

_WARM_UP_SECONDS, _ROUND_SECONDS = 0.6, 0.25
# Node.js optimizes a function only after thousands of calls.
_SMALL_WARM_UP_REQUEST_COUNT = 5000


class Workload(NamedTuple):
    label: str
    turn_count: int
    kind: Literal["resent", "growing", "rejected", "unseen"] = "resent"
    is_streamed: bool = False
    moves_markers: bool = False


WORKLOADS = [
    Workload("1 KB", 0),
    Workload("1 KB, streamed", 0, is_streamed=True),
    Workload("50 turns, new last message", 50),
    Workload("50 turns, streamed", 50, is_streamed=True),
    Workload("50 turns, rejected", 50, "rejected"),
    Workload("50 turns, unseen", 50, "unseen"),
    Workload("500 turns, new last message", 500),
    Workload("500 turns, streamed", 500, is_streamed=True),
    Workload("500 turns, rejected", 500, "rejected"),
    Workload("500 turns, unseen", 500, "unseen"),
    Workload("Growing to 100 turns", GROWN_TURN_COUNT, "growing"),
    Workload("Growing, streamed", GROWN_TURN_COUNT, "growing", is_streamed=True),
    Workload("Growing, moving cache markers", GROWN_TURN_COUNT, "growing", moves_markers=True),
]


@cache
def get_conversation(server: Server, turn_count: int) -> dict:
    """Return a request with the signatures of `server`, or with thinkcheck's if it checks none."""
    if SERVERS[server.name].checks_prefix:
        return build_conversation(turn_count, server.issue_reply)
    return sign_conversation(turn_count, 0)


def create_clients(workload: Workload, server: Server) -> list[Client]:
    if workload.kind == "growing":
        server.script_tool_loop()
        return create_growing_clients(
            resends_replies=SERVERS[server.name].checks_prefix,
            is_streamed=workload.is_streamed,
            moves_markers=workload.moves_markers,
        )
    # The other servers cache nothing, so to them every history is unseen.
    if workload.kind == "unseen" and server.name == THINKCHECK:
        return create_resending_clients(generate_unseen_conversations(workload.turn_count))
    request = get_conversation(server, workload.turn_count) | {"stream": workload.is_streamed}
    return create_resending_clients([edit_first_message(request) if workload.kind == "rejected" else request])


def measure_rates(workload: Workload, servers: list[Server], round_count: int) -> dict[str, float]:
    """Return the requests per CPU second of each server. They alternate, so that other load affects them equally."""
    request_counts, cpu_seconds = Counter(), Counter()
    loads = {}
    for server in servers:
        status = 400 if workload.kind == "rejected" and SERVERS[server.name].checks_prefix else 200
        load = loads[server] = Load(server, create_clients(workload, server), status)
        if workload.kind == "growing":
            load.stagger_clients(workload.turn_count)
        elif not workload.turn_count:
            load.run_until(lambda request_count: request_count >= _SMALL_WARM_UP_REQUEST_COUNT)
        load.run_for(_WARM_UP_SECONDS)
    for _ in range(round_count):
        for server, load in loads.items():
            start_seconds = server.get_cpu_seconds()
            request_counts[server.name] += load.run_for(_ROUND_SECONDS)
            cpu_seconds[server.name] += server.get_cpu_seconds() - start_seconds
    return {name: request_counts[name] / cpu_seconds[name] for name in request_counts}


def measure_row(workload: Workload, servers: list[Server], round_count: int) -> list:
    rates = measure_rates(workload, servers, round_count)
    verdict = servers[0].send_request("/_thinkcheck/report")["verdict"]
    assert (verdict == "broken") == (workload.kind == "rejected"), verdict
    if workload.kind in ("rejected", "growing"):
        servers[0].send_request("/_thinkcheck/reset", b"{}")
    ratios = [rates[THINKCHECK] / rate for name, rate in rates.items() if name not in (THINKCHECK, FLOOR)]
    return [workload.label, *(f"{rate:,.0f}" for rate in rates.values()), *(f"{ratio:.2f}" for ratio in ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", nargs="*", default=[""], help="measure only workloads whose label contains one")
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    install_peers()
    os.sched_setaffinity(0, {CLIENT_CORE})
    workloads = [workload for workload in WORKLOADS if any(label in workload.label for label in arguments.labels)]
    peer_names = [name for name in SERVERS if name not in (THINKCHECK, FLOOR)]
    with ExitStack() as stack:
        servers = [stack.enter_context(start_server(name)) for name in SERVERS]
        rows = (measure_row(workload, servers, arguments.rounds) for workload in workloads)
        print_table(["Workload", *SERVERS, *(f"÷ {name.removeprefix('aimock ')}" for name in peer_names)], rows)


if __name__ == "__main__":
    main()
