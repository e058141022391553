"""A cancel ends the processes that left a Ray-driven job's tree, and no others."""

import pytest

from harness import processes
from harness.programs import ESCAPES, on_ray, shell_with_strays, stand_in
from harness.runtime import NEW
from harness.waiting import until_equal


def processes_of(node, name):
    return [node.announced(name), *(node.announced(f"{name}-{escape}") for escape in ESCAPES)]


def until_final(node, job_id, state):
    until_equal(lambda: node.twin(job_id)["state"], state)


def start_stray(node, job_id):
    """Like a command under a Ray worker: marked with the job's id, and no descendant of its driver."""
    env = node.env | {"SKYPILOT_INTERNAL_JOB_ID": str(job_id), "SKYPILOT_TASK_ID": f"sky-test_test-cluster_{job_id}"}
    script = f"trap '' TERM; echo $$ > stray-{job_id}.pid; exec sleep 600"
    processes.start(["sh", "-c", script], env, node.home, node.home / "strays.log")
    return node.announced(f"stray-{job_id}")


@pytest.mark.parametrize("route_name", ["grpc", "ssh"] if NEW else ["ssh"])
def test_a_cancel_ends_the_strays_of_that_job_only(ray_head, headlet, route_name):
    route = getattr(headlet, route_name)
    doomed = route.submit(on_ray(shell_with_strays("doomed")))
    spared = route.submit(on_ray(shell_with_strays("spared")))
    doomed_processes, spared_processes = processes_of(headlet, "doomed"), processes_of(headlet, "spared")

    assert route.cancel(doomed) == [doomed]
    until_final(headlet, doomed, "cancelled")
    assert [process for process in doomed_processes if processes.alive(process)] == []
    assert all(map(processes.alive, spared_processes))
    assert ray_head.is_healthy()

    headlet.open_gate("spared")
    route.until(spared, "SUCCEEDED")
    assert route.status(doomed) == "CANCELLED"


def test_a_crash_ends_the_strays_but_not_those_of_a_job_with_a_similar_id(headlet):
    job_id = headlet.grpc.submit(stand_in("job.start(); job.wait_at('crash'); job.crash()"), until="RUNNING")
    own, foreign = start_stray(headlet, job_id), start_stray(headlet, f"{job_id}0")
    headlet.open_gate("crash")
    until_final(headlet, job_id, "failed")
    assert headlet.grpc.status(job_id) == "FAILED_DRIVER"
    assert not processes.alive(own)
    assert processes.alive(foreign)


def test_a_job_that_succeeds_keeps_what_it_detached(headlet):
    job_id = headlet.grpc.submit(stand_in("job.start(); job.wait_at('end'); job.finish()"), until="RUNNING")
    daemon = start_stray(headlet, job_id)
    headlet.open_gate("end")
    until_final(headlet, job_id, "succeeded")
    assert processes.alive(daemon)


def test_headlets_own_cancel_ends_driver_and_strays(headlet):
    job_id = headlet.grpc.submit(stand_in("job.announce(); job.start(); job.wait_at('never')"), until="RUNNING")
    driver, stray = headlet.announced(f"driver-{job_id}"), start_stray(headlet, job_id)
    headlet.cli("cancel", headlet.twin(job_id)["id"])
    assert not processes.alive(driver)
    assert not processes.alive(stray)
    headlet.grpc.until(job_id, "CANCELLED")
