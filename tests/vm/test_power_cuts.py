"""Power is cut while jobs are submitted and started. The host keeps count of both, where no cut reaches."""

import os
import random
from collections import Counter

from machine import eventually

QUICK_INIT = "/usr/local/bin/control"
CUTS = int(os.environ.get("HEADLET_VM_CUTS", "4"))


def work_until_cut(machine, cut):
    # Some cuts come just after an acknowledgement, and some just after a start.
    choose = random.Random(cut)
    kind = ["ACK", "RAN"][cut % 2]
    enough = len(machine.events(kind)) + choose.randint(4, 24)
    machine.root(f"su -l user -c 'HEADLET_CPUS=2 workload {cut}' &")
    eventually(f"more {kind} lines", lambda: len(machine.events(kind)) >= enough)
    machine.cut_power()


def test_no_acknowledged_job_is_lost_or_runs_twice(machine):
    machine.boot(QUICK_INIT)
    for cut in range(CUTS):
        work_until_cut(machine, cut)
        machine.boot(QUICK_INIT)
    machine.user("headlet wait --all", code=None)

    jobs = machine.json("queue --all")
    names = {str(job["id"]): job["name"] for job in jobs}
    acknowledged = machine.events("ACK")
    assert [(name, job) for name, job in acknowledged if names.get(job) != name] == []
    runs = Counter(name for (name,) in machine.events("RAN"))
    assert [name for name, count in runs.items() if count > 1] == []

    states = {}
    for job in jobs:
        for part in machine.json(f"queue {job['id']} --all") if job["members"] else [job]:
            states[f"{job['name']}.{part['member'] if job['members'] else ''}"] = part["state"]
    assert runs.keys() <= states.keys(), "a job that ran has been forgotten"
    assert [name for name, state in states.items() if state == "succeeded" and name not in runs] == []
    counts = Counter(states.values())
    assert counts.keys() <= {"succeeded", "lost"}
    assert counts["lost"] <= 4 * CUTS, "more were lost than two slots can hold"
    print(f"{CUTS} cuts, {len(acknowledged)} acknowledged, {runs.total()} started, {dict(counts)}")
