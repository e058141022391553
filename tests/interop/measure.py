"""Prints what skylet and headlet cost on this machine. Start it with `run --measure`, and a release build."""

import argparse
import contextlib
import os
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import psutil

from harness import processes
from harness.node import Node
from harness.programs import Job, Program, generated, shell_wait_at
from harness.ray_head import CPUS, RayHead
from harness.runtime import PORT, SKYLET_VERSION
from harness.waiting import until

SERVERS = ("skylet", "headlet")
STATUS_CALLS = 300
SHORT_JOBS = 50
# As many as fit at once, at SkyPilot's half a CPU each.
RUNNING_JOBS = 2 * CPUS

# The command reports its own start, so that polling adds nothing to the figure.
REPORT_START = "date +%s.%N > ~/started"

START = "Start until the first reply (ms)"
MEMORY = "Idle PSS (MiB)"
STATUS = "GetJobStatus (ms)"
JOB_START = "AddJob until the user's command starts (ms)"
JOB_MEMORY = "PSS for each running job, its own aside (MiB)"
MANY_JOBS = f"{SHORT_JOBS} short jobs, queued until all are done (ms)"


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


def memory_of_all_but_shells() -> float:
    """Ray's daemons and workers too, since they grow with the jobs on Ray."""
    total = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and "SKYPILOT_INTERNAL_JOB_ID" not in process.environ():
                total += process.memory_full_info().pss
    return total / 2**20


def memory_for_each_job(node: Node) -> float:
    before = memory_of_all_but_shells()
    waits = generated(f"echo running >> ~/journal; {shell_wait_at('end')}")
    ids = [node.grpc.submit(waits) for _ in range(RUNNING_JOBS)]
    until("they all run", lambda: len(node.journal()) == RUNNING_JOBS)
    grown = memory_of_all_but_shells() - before
    node.open_gate("end")
    for job_id in ids:
        until_over(node, job_id)
    return grown / RUNNING_JOBS


def until_over(node: Node, job_id: int) -> None:
    node.grpc.until(job_id, "SUCCEEDED")
    until("its driver is gone", lambda: not node.driver_lives(job_id))


def ready_made(run: str, job_id: int) -> Program:
    """Generating a program is the client's work, and takes longer than a native job's start."""
    text = generated(run)(Job(job_id, f"~/sky_logs/{job_id}-job"))
    return lambda _: text


def one_round(server: str) -> dict[str, float]:
    with Node(server) as node:
        figures = {START: milliseconds(lambda: start_and_call(node, server)), MEMORY: idle_memory()}
        program = ready_made(REPORT_START, 1)
        figures[JOB_START] = time_to_command(node, lambda: node.grpc.submit(program))
        until_over(node, 1)
        figures[STATUS] = statistics.median(
            milliseconds(lambda: node.client.get_job_status(job_ids=[1])) for _ in range(STATUS_CALLS)
        )
        figures[JOB_MEMORY] = memory_for_each_job(node)
        return figures


def many_jobs(server: str) -> float:
    with Node(server) as node:
        start_and_call(node, server)
        programs = [ready_made("true", job_id) for job_id in range(1, SHORT_JOBS + 1)]
        return milliseconds(
            lambda: [node.grpc.until(each, "SUCCEEDED") for each in list(map(node.grpc.submit, programs))]
        )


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
        # Once, since it takes skylet minutes.
        for server in SERVERS:
            samples[MANY_JOBS, server].append(many_jobs(server))

    print(f"Median (range) of {rounds} rounds on {os.cpu_count()} cores, against skylet version {SKYLET_VERSION}\n")
    print(f"| Quantity | {' | '.join(SERVERS)} | Ratio |\n|---|---|---|---|")
    for quantity in (JOB_START, MANY_JOBS, JOB_MEMORY, START, MEMORY, STATUS):
        skylet, headlet = (samples[quantity, server] for server in SERVERS)
        ratio = statistics.median(skylet) / statistics.median(headlet)
        print(f"| {quantity} | {summary(skylet)} | {summary(headlet)} | {ratio:,.1f} |")


if __name__ == "__main__":
    main()
