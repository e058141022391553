"""Prints how long `sky` commands take under each agent. Start it with `run --measure`, and a release build."""

import argparse
import os
import statistics
import time
from collections import defaultdict

from harness import head
from harness.cloud import Cloud
from harness.machine import Machine
from harness.operator import Mode, Operator
from harness.waiting import side_by_side, until

AGENTS = ("skylet", "headlet")

# The command reports its own start, so that polling adds nothing to the figure.
REPORT_START = "date +%s.%N > ~/started"


def until_idle(machine: Machine) -> None:
    """A Ray job's end would otherwise take CPU time from the next sample."""
    until("the job is over", lambda: not head.has_job_processes(machine))


def time_to_command(operator: Operator, mode: Mode, agent: str, machine: Machine) -> float:
    (machine.home / "started").unlink(missing_ok=True)
    start = time.time()
    operator.sky_from_cold(mode, f"exec on-{agent} -d '{REPORT_START}'")
    started = float(machine.until_written("started"))
    until_idle(machine)
    return started - start


def time_to_queue(operator: Operator, agent: str) -> float:
    start = time.monotonic()
    operator.sky_from_cold(Mode.SSH, f"queue on-{agent}")
    return time.monotonic() - start


def one_round(operator: Operator, agent: str, machine: Machine) -> dict[str, float]:
    return {
        "`sky exec` until the command starts, gRPC mode": time_to_command(operator, Mode.GRPC, agent, machine),
        "`sky exec` until the command starts, SSH mode": time_to_command(operator, Mode.SSH, agent, machine),
        "`sky queue`, SSH mode": time_to_queue(operator, agent),
    }


def collect(rounds: int) -> dict[str, dict[str, list[float]]]:
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with Cloud() as cloud, Operator(cloud, "operator") as operator:
        side_by_side(lambda agent: operator.sky(Mode.SSH, f"launch -y -c on-{agent}"), AGENTS)
        heads = {agent: cloud.machines(f"on-{agent}")[0] for agent in AGENTS}
        heads["headlet"].run("headlet skylet --install")
        # Not counted: it opens the tunnels, and starts the API server's workers and headlet's warm process.
        for agent, machine in heads.items():
            one_round(operator, agent, machine)
        # The agents take turns, so that other load on the host falls on both.
        for _ in range(rounds):
            for agent, machine in heads.items():
                for quantity, seconds in one_round(operator, agent, machine).items():
                    samples[quantity][agent].append(seconds)
        runners = set(head.runners(heads["headlet"]).values())
        assert runners == {"headlet"}, f"not every job ran natively: {runners}"
    return samples


def summary(samples: list[float]) -> str:
    return f"{statistics.median(samples):.2f} ({min(samples):.2f}-{max(samples):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    samples = collect(rounds)

    print(f"Seconds: median (range) of {rounds} rounds on {os.cpu_count()} cores\n")
    print(f"| Quantity | {' | '.join(AGENTS)} | Ratio |\n|---|---|---|---|")
    for quantity, by_agent in samples.items():
        ratio = statistics.median(by_agent["headlet"]) / statistics.median(by_agent["skylet"])
        print(f"| {quantity} | {' | '.join(summary(by_agent[agent]) for agent in AGENTS)} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
