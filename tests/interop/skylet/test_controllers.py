"""A controller node needs Python's controllers, so headlet keeps off it."""

import pytest

from harness import network
from harness.programs import stand_in
from skylet.handover import assert_they_finish_once, submit_running_waiting_and_queued, until_python_serves


def mark_as_jobs_controller(node):
    (node.home / ".sky/is_jobs_controller").touch()


def add_managed_job(node):
    node.python(
        "from sky.jobs import state\n"
        "job_id = state.set_job_info_without_job_id('managed', 'default', 'sky jobs launch', None, None, 'alice')\n"
        "state.set_pending(job_id, 0, 'task', '1x[CPU:1+]', '{}')"
    )


def add_service(node):
    node.python(
        "from sky.serve import serve_state as state\n"
        "status = state.ServiceStatus.CONTROLLER_INIT\n"
        "assert state.add_service('web', 1, 'fixed', '1x[CPU:1+]', 'round_robin', status, False, False, 1, 'sky serve')"
    )


def name_as_jobs_controller(node):
    node.describe_cluster("sky-jobs-controller-1a2b3c4d-1a2b3c4d")


def name_as_serve_controller(node):
    node.describe_cluster("sky-serve-controller-1a2b3c4d-1a2b3c4d")


@pytest.mark.parametrize("sign", [add_managed_job, add_service, name_as_jobs_controller, name_as_serve_controller])
def test_a_controller_is_refused(node, sign):
    sign(node)
    refusal = node.cli("skylet", "--detach", check=False)
    assert refusal.returncode == 1
    assert "controller" in refusal.stderr
    assert node.server() is None


def test_a_refusal_leaves_skylet_running(node):
    skylet = node.start_skylet()
    mark_as_jobs_controller(node)
    refusal = node.cli("skylet", check=False)
    assert refusal.returncode == 1
    assert "controller" in refusal.stderr
    assert node.server().pid == skylet.pid


def test_empty_controller_databases_are_no_sign(node):
    # Skylet's timers make these on every node.
    node.python(
        "from sky.jobs import state; from sky.serve import serve_state\n"
        "state.get_num_alive_jobs(); serve_state.get_services()"
    )
    assert (node.sky / "spot_jobs.db").exists()
    assert (node.sky / "serve/services.db").exists()
    node.cli("skylet", "--detach")
    assert node.served_by() == "headlet"


def test_a_node_that_becomes_a_controller_is_handed_back(headlet):
    network.allow_time_wait()
    job_ids = submit_running_waiting_and_queued(headlet, waiting_driver_schedules=True)
    mark_as_jobs_controller(headlet)
    until_python_serves(headlet)
    assert_they_finish_once(headlet, job_ids)


def test_a_node_is_never_stopped_under_a_managed_job(node):
    network.allow_time_wait()
    node.record_cloud_calls()
    node.start_headlet()
    job_id = node.grpc.submit(stand_in("job.start(); job.wait_at('end'); job.finish()"), until="RUNNING")
    node.grpc.set_autostop(0)
    add_managed_job(node)
    node.open_gate("end")
    node.ssh.until(job_id, "SUCCEEDED")
    until_python_serves(node)
    assert not node.grpc.is_autostopping()
    assert node.journal() == []
