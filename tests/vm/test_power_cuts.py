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


def test_a_cut_during_a_lease_loses_at_most_that_lease(machine):
    elements, most_in_a_lease = 300, 64
    lost = []
    # A cut may fall between two leases on both slots.
    for cut in range(CUTS // 4 + 4):
        if cut >= CUTS // 4 and max(lost, default=0) > 4:
            break
        if machine.qemu:
            machine.root("sync")
            machine.cut_power()
        machine.boot(QUICK_INIT, counts_instructions=True)
        name = f"-{cut}"

        def runs(name=name):
            return Counter(event for (event,) in machine.events("RAN") if event.startswith(f"{name}."))

        script = f"echo RAN {name}.$HEADLET_ARRAY_INDEX END >/dev/ttyS2"
        job = machine.user(f"HEADLET_CPUS=2 headlet submit --array 1-{elements} -- sh -c '{script}'")
        enough = random.Random(cut).randint(30, 100)
        eventually("a lease is under way", lambda enough=enough: len(runs()) >= enough)
        machine.cut_power()
        machine.boot(QUICK_INIT)
        machine.user(f"HEADLET_CPUS=2 headlet wait {job}", code=None)
        states = {f"{name}.{part['member']}": part["state"] for part in machine.json(f"queue {job} --all")}
        assert len(states) == elements
        assert set(states.values()) <= {"succeeded", "lost"}
        assert max(runs().values()) == 1
        assert {element for element, state in states.items() if state == "succeeded"} <= runs().keys()
        lost.append(list(states.values()).count("lost"))
        machine.user("headlet shutdown")
    assert 4 < max(lost) <= 2 * most_in_a_lease, "no lease was open, or more were lost than two can hold"
    print(f"lost at each cut: {lost}")
