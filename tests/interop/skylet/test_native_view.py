"""SkyPilot's jobs as headlet's own commands show them."""

import pytest

from harness.node import Node
from harness.programs import SUCCEEDS, pends_until, stand_in
from harness.runtime import HOME, NEW, PORT, SKYLET_VERSION
from harness.waiting import until_equal


def test_states_and_logs_follow_the_job(headlet):
    headlet.submit_native("--", "true")
    job_id = headlet.grpc.submit(
        stand_in("job.start(); print('hello'); job.wait_at('end'); job.finish()"), name="train"
    )
    until_equal(lambda: headlet.twin(job_id)["state"], "running")
    twin = headlet.twin(job_id)
    assert twin["name"] == "train"
    headlet.open_gate("end")
    assert headlet.cli("logs", twin["id"], "--follow").stdout == headlet.run_log(job_id).read_text()
    assert "hello" in headlet.run_log(job_id).read_text()
    assert headlet.twin(job_id)["state"] == "succeeded"


def test_the_row_decides_the_outcome_and_not_the_drivers_exit_code(headlet):
    job_id = headlet.grpc.submit(stand_in("job.start(); job.finish('FAILED')"), until="FAILED")
    assert headlet.cli("wait", headlet.twin(job_id)["id"], check=False).returncode != 0
    assert headlet.twin(job_id)["state"] == "failed"


def test_cancelling_a_queued_job_natively_keeps_it_from_running(headlet):
    headlet.grpc.submit(pends_until("resources"))
    queued = headlet.grpc.submit(stand_in("job.note('ran')"))
    headlet.cli("cancel", headlet.twin(queued)["id"])
    headlet.grpc.until(queued, "CANCELLED")
    headlet.open_gate("resources")
    headlet.grpc.submit(SUCCEEDS, until="SUCCEEDED")
    assert headlet.journal() == []


def test_a_driver_does_not_wait_for_native_resources(node):
    node.env["HEADLET_CPUS"] = "1"
    node.start_headlet()
    native = node.submit_native("--cpus", "1", "--", "sleep", "600")
    node.grpc.submit(SUCCEEDS, until="SUCCEEDED")
    assert [job["state"] for job in node.native_jobs() if job["id"] == native] == ["running"]


@pytest.mark.skipif(not NEW, reason="the old runtime has no SKY_RUNTIME_DIR")
def test_the_runtime_and_headlets_state_can_be_elsewhere():
    with Node("elsewhere", runtime_dir=HOME / "runtime") as node:
        node.env["HEADLET_HOME"] = str(HOME / "state")
        server = node.start_headlet()
        over_grpc = node.grpc.submit(SUCCEEDS, until="SUCCEEDED")
        over_ssh = node.ssh.submit(SUCCEEDS, until="SUCCEEDED")
        assert (over_grpc, over_ssh) == (1, 2)
        files = [(node.sky / f"skylet_{name}").read_text().strip() for name in ("pid", "port", "version")]
        assert files == [str(server.pid), str(PORT), SKYLET_VERSION]
        assert not (HOME / ".sky/jobs.db").exists()
        assert not (HOME / ".local/state/headlet").exists()
