"""A gang of two that runs `true`, beside a bare Ray task on each of two nodes, in turns.

    python3 benches/gang.py [--runs N]

    HEADLET              the binary (target/release/headlet)
    HEADLET_CLUSTER_RAY  "new", which is the default, or "old"

tests/cluster/run installs Ray, and gives it namespaces with no route out. That script only starts pytest, so this one
goes in as a plugin, which takes the place of the tests.
"""

import functools
import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent


@functools.cache
def remote_true() -> Any:
    import ray

    # Nested, so that it is sent whole and the workers need not import this file.
    def task() -> str:
        subprocess.run(["true"], check=True)
        return str(ray.util.get_node_ip_address())

    return ray.remote(task)


def bare_tasks(nodes: list[str]) -> None:
    import ray

    assert ray.get([remote_true().options(resources={f"node:{node}": 0.01}).remote() for node in nodes]) == nodes


def fresh_driver(address: str, nodes: list[str]) -> None:
    # Like headlet's driver, it skips Ray's slow shutdown.
    program = f"import gang, os, ray; ray.init({address!r}); gang.bare_tasks({nodes!r}); os._exit(0)"
    said = subprocess.run([sys.executable, "-c", program], cwd=HERE, capture_output=True, text=True, check=False)
    assert said.returncode == 0, said.stderr


def milliseconds(work: Callable[[], object]) -> float:
    # The last turn's workers are still ending.
    time.sleep(1)
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def compare(runs: int, rows: dict[str, Callable[[], object]]) -> None:
    """The first row is divided by each. One more round comes first, to warm up."""
    rounds = [[milliseconds(work) for work in rows.values()] for _ in range(runs + 1)]
    columns = list(zip(*rounds[1:], strict=True))
    print("\n| `true` on 2 nodes, ms | Median | Range | Samples | headlet's ratio to it |\n|---|--:|--:|--:|--:|")
    for name, samples in zip(rows, columns, strict=True):
        middle = statistics.median(samples)
        ratio = statistics.median(columns[0]) / middle
        print(f"| {name} | {middle:,.0f} | {min(samples):,.0f} to {max(samples):,.0f} | {runs} | {ratio:.2f} |")


def measure(runs: int) -> None:
    import ray

    from harness.agent import Agent
    from harness.nodes import ADDRESS, Cluster

    print(f"Ray {ray.__version__}, {os.cpu_count()} cores, runs: {runs}.")
    cluster = Cluster()
    nodes = [cluster.head.address, cluster.big.address]
    with Agent("--ray", ADDRESS) as agent:
        rows: dict[str, Callable[[], object]] = {
            "headlet": lambda: agent.output("run", "--nodes", 2, "--", "true"),
            "Ray, from a fresh driver": lambda: fresh_driver(ADDRESS, nodes),
            "Ray, from a connected driver": lambda: bare_tasks(nodes),
        }
        compare(runs, rows)
        jobs = json.loads(agent.output("queue", "--all", "--json"))
        succeeded_on = [{rank["address"] for rank in job["ranks"] if rank["exit_code"] == 0} for job in jobs]
        assert [len(addresses) for addresses in succeeded_on] == [2] * (runs + 1), jobs
    cluster.stop()


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--runs", type=int, default=9)


def pytest_cmdline_main(config: Any) -> int:
    if config.option.runs < 1:
        sys.exit("--runs needs a number above 0")
    measure(config.option.runs)
    return 0


if __name__ == "__main__":
    os.environ.setdefault("HEADLET", str(HERE.parent / "target/release/headlet"))
    os.environ.setdefault("HEADLET_CLUSTER_RAY", "new")
    # Naming any folder keeps Kubernetes from being installed.
    os.environ["HEADLET_CLUSTER_KUBERNETES"] = "/nonexistent"
    run = str(HERE.parent / "tests/cluster/run")
    os.execv(run, [run, "-s", "-o", f"pythonpath=. {shlex.quote(str(HERE))}", "-p", "gang", *sys.argv[1:]])
