"""SkyPilot's default mode, in which Python works on the node's files and never calls the server."""

import pytest
from sky.skylet.job_lib import JobLibCodeGen
from sky.utils import message_utils

from harness import processes
from harness.programs import SUCCEEDS, pends_until, stand_in
from harness.waiting import until_equal


def test_a_job_runs_and_shows_in_headlets_queue(headlet):
    program = stand_in("job.note('ran'); job.start(); print('hello'); job.wait_at('end'); job.finish()")
    job_id = headlet.ssh.submit(program, name="train", until="RUNNING")
    until_equal(lambda: headlet.twin(job_id)["state"], "running")
    assert headlet.twin(job_id)["name"] == "train"
    headlet.open_gate("end")
    assert "hello" in headlet.cli("logs", headlet.twin(job_id)["id"], "--follow").stdout
    assert headlet.twin(job_id)["state"] == "succeeded"
    assert headlet.journal() == ["ran"]


def test_a_crashed_driver_is_swept_and_the_next_job_is_launched(headlet):
    crashing = headlet.ssh.submit(stand_in("job.wait_at('crash'); job.crash()"))
    behind = headlet.ssh.submit(SUCCEEDS)
    assert headlet.row(behind)["pid"] == 0
    headlet.open_gate("crash")
    headlet.ssh.until(behind, "SUCCEEDED")
    assert headlet.ssh.status(crashing) == "FAILED_DRIVER"


def test_python_lists_tails_and_cancels_what_headlet_launched(headlet):
    running = headlet.grpc.submit(stand_in("job.announce(); job.start(); job.wait_at('never')"), until="RUNNING")
    waiting = headlet.grpc.submit(pends_until("never"))
    queued = headlet.grpc.submit(SUCCEEDS)
    drivers = [headlet.announced(f"driver-{job_id}") for job_id in (running, waiting)]

    # A tail sweeps its job first, so this also shows that Python takes the driver for alive.
    assert "Waiting for task resources" in headlet.ssh.shell(JobLibCodeGen.tail_logs(running, None, follow=False))
    listed = message_utils.decode_payload(headlet.ssh.shell(JobLibCodeGen.get_job_queue(None, True)))
    assert [job["status"] for job in listed] == ["PENDING", "PENDING", "RUNNING"]

    assert headlet.ssh.cancel(running, waiting) == [waiting, running]
    processes.until_gone(*drivers)
    headlet.ssh.until(queued, "SUCCEEDED")
    until_equal(lambda: [headlet.twin(job_id)["state"] for job_id in (running, waiting)], ["cancelled"] * 2)


@pytest.mark.parametrize("ending", ["succeeded", "cancelled"])
def test_a_driver_outlives_the_one_that_launched_it(headlet, ending):
    # It queues the second job itself, so that headlet cannot be the first to see and launch it.
    launcher = stand_in("""
        from sky.skylet import job_lib
        job.announce(); job.start(); job.wait_at("launch")
        job_lib.scheduler.queue(2, (Path.home() / "command").read_text())
        job.wait_at("first"); job.finish()
    """)
    first = headlet.grpc.submit(launcher, until="RUNNING")
    second = headlet.grpc.add()
    program = stand_in("job.note('ran'); job.announce(); job.start(); job.wait_at('second'); job.finish()")
    (headlet.home / "command").write_text(headlet.ssh.upload(second, program))
    headlet.open_gate("launch")
    headlet.ssh.until(second.id, "RUNNING")
    first_driver, second_driver = headlet.announced("driver-1"), headlet.announced("driver-2")

    if ending == "cancelled":
        headlet.grpc.cancel(first)
    else:
        headlet.open_gate("first")
    until_equal(lambda: headlet.twin(first)["state"], ending)
    assert not processes.alive(first_driver)
    assert processes.alive(second_driver)

    headlet.open_gate("second")
    until_equal(lambda: headlet.twin(second.id)["state"], "succeeded")
    assert headlet.journal() == ["ran"]
