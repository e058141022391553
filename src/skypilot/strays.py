"""Ends a job's processes on the cluster's other nodes, where there may be no headlet.

Its arguments are the job's id and the grace period in seconds. A process is the job's if it carries that id,
or descends from one that does, unless it is SkyPilot's Ray.
"""

import contextlib
import sys
import time
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

KILL_PATIENCE = 10


def find(job_id: str, known: set[Any]) -> set[Any]:
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            command = " ".join(process.cmdline())
            is_rays = "/ray_skypilot" in command or command.startswith("ray::")
            if process in known or (process.environ().get("SKYPILOT_INTERNAL_JOB_ID") == job_id and not is_rays):
                found.update(process.children(recursive=True))
                found.add(process)
    return {process for process in found if is_live(process)}


def is_live(process: Any) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def end(job_id: str, grace: float) -> None:
    kill_at = time.monotonic() + grace
    asked: set[Any] = set()
    while (found := find(job_id, asked)) and time.monotonic() < kill_at + KILL_PATIENCE:
        for process in found:
            with contextlib.suppress(psutil.Error):
                if time.monotonic() >= kill_at:
                    process.kill()
                elif process not in asked:
                    process.terminate()
                    process.resume()
        asked |= found
        time.sleep(0.25)


def main() -> None:
    job_id, grace = sys.argv[1], float(sys.argv[2])
    ray.init(address="auto", log_to_driver=False, logging_level="ERROR", _temp_dir="/tmp/ray_skypilot")
    here = ray.get_runtime_context().get_node_id()
    others = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
    task = ray.remote(num_cpus=0)(end)
    places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in others]
    tasks = [task.options(scheduling_strategy=place).remote(job_id, grace) for place in places]
    # A node that is lost must not cut the others short.
    ray.wait(tasks, num_returns=len(tasks), timeout=grace + 2 * KILL_PATIENCE)


main()
