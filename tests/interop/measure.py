"""Prints what skylet and headlet cost on this machine. Start it with `run --measure`, and a release build."""

import argparse
import os
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import psutil

from harness import processes
from harness.node import Node
from harness.programs import on_ray
from harness.ray_head import RayHead
from harness.runtime import PORT, SKYLET_VERSION
from harness.waiting import until

SERVERS = ("skylet", "headlet")
STATUS_CALLS = 300

# The command reports its own start, so that polling adds nothing to the figure.
REPORT_START = "date +%s.%N > ~/started"

START = "Start until the first reply (ms)"
MEMORY = "Idle PSS (MiB)"
STATUS = "GetJobStatus (ms)"
RAY_JOB = "AddJob until a Ray-driven command starts (ms)"
NATIVE_JOB = "`headlet submit` until its command starts (ms)"


def milliseconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return (time.perf_counter() - start) * 1000


def accepts_connections() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", PORT)) == 0


def start_and_call(node: Node, server: str) -> None:
    if server == "skylet":
        node.spawn_skylet()
    else:
        node.spawn_headlet()
    until("it listens", accepts_connections, interval=0.001)
    node.client.get_job_status()


def idle_memory() -> float:
    """Of everything on the node but Ray: skylet, or headlet's agent, spawner and workers."""
    running: list[psutil.Process] = processes.of_node()
    return float(sum(process.memory_full_info().pss for process in running)) / 2**20


def time_to_command(node: Node, submit: Callable[[], object]) -> float:
    report = node.home / "started"
    report.unlink(missing_ok=True)
    start = time.time()
    submit()
    started = until("the command has started", lambda: report.read_text() if report.exists() else None)
    return (float(started) - start) * 1000


def one_round(server: str) -> dict[str, float]:
    with Node(server) as node:
        figures = {START: milliseconds(lambda: start_and_call(node, server)), MEMORY: idle_memory()}
        figures[RAY_JOB] = time_to_command(node, lambda: node.grpc.submit(on_ray(REPORT_START)))
        node.grpc.until(1, "SUCCEEDED")
        driver = node.row(1)["pid"]
        until("the driver is gone", lambda: not psutil.pid_exists(driver))
        figures[STATUS] = statistics.median(
            milliseconds(lambda: node.client.get_job_status(job_ids=[1])) for _ in range(STATUS_CALLS)
        )
        if server == "headlet":
            figures[NATIVE_JOB] = time_to_command(node, lambda: node.submit_native("-c", REPORT_START))
        return figures


def summary(samples: list[float]) -> str:
    if not samples:
        return "-"
    digits = 0 if min(samples) >= 100 else 1 if min(samples) >= 2 else 2
    return f"{statistics.median(samples):,.{digits}f} ({min(samples):,.{digits}f}-{max(samples):,.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds

    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    with RayHead():
        # Not counted: it fills the page cache and Python's bytecode cache.
        for server in SERVERS:
            one_round(server)
        # The servers take turns, so that other load on the machine falls on both.
        for _ in range(rounds):
            for server in SERVERS:
                for quantity, value in one_round(server).items():
                    samples[quantity, server].append(value)

    print(f"Median (range) of {rounds} rounds on {os.cpu_count()} cores, against skylet version {SKYLET_VERSION}\n")
    print(f"| Quantity | {' | '.join(SERVERS)} |\n|---|---|---|")
    for quantity in (START, MEMORY, STATUS, RAY_JOB, NATIVE_JOB):
        print(f"| {quantity} | {' | '.join(summary(samples[quantity, server]) for server in SERVERS)} |")


if __name__ == "__main__":
    main()
