"""Taking a node over, giving it back, and being killed."""

import json
import socket

import psutil
import pytest

from harness import network, processes
from harness.programs import SUCCEEDS, stand_in
from harness.runtime import PORT, SKYLET_VERSION
from harness.waiting import DEADLINE, until_equal
from skylet.handover import assert_they_finish_once, submit_running_waiting_and_queued, until_python_serves


@pytest.mark.parametrize("detached", [False, True], ids=["foreground", "detached"])
def test_attempt_skylet_leaves_headlet_alone(node, detached):
    if detached:
        node.cli("skylet", "--detach")
    else:
        node.start_headlet()
    server = node.server()
    node.grpc.submit(stand_in("job.start(); job.wait_at('never')"), until="RUNNING")
    files = [(node.sky / f"skylet_{name}").read_text().strip() for name in ("pid", "port", "version")]
    assert files == [str(server.pid), str(PORT), SKYLET_VERSION]

    assert "Skylet is running with the latest version" in node.attempt_skylet()
    assert node.server() == server
    # The old runtime kills whatever carries this mark, so workers must not.
    assert [process for process in processes.of_node() if "sky.skylet.skylet" in str(process.cmdline())] == [server]


def test_attempt_skylet_replaces_headlet_after_an_upgrade_and_jobs_go_on(headlet):
    network.allow_time_wait()
    job_id = headlet.grpc.submit(stand_in("job.start(); job.wait_at('go'); job.finish()"), until="RUNNING")
    (headlet.sky / "skylet_version").write_text("1")
    assert "stale" in headlet.attempt_skylet()
    until_python_serves(headlet)
    headlet.client.update_status()
    assert headlet.grpc.status(job_id) == "RUNNING"
    headlet.open_gate("go")
    headlet.grpc.until(job_id, "SUCCEEDED")


def test_a_take_over_keeps_jobs_and_history(node):
    node.attempt_skylet()
    until_python_serves(node)
    skylet = node.server()
    past = node.grpc.submit(stand_in("job.start(); job.finish('FAILED')"), until="FAILED")
    job_ids = submit_running_waiting_and_queued(node)
    before = node.client.get_job_queue(all_jobs=True), node.client.tail_logs(job_id=past).result()

    node.cli("skylet", "--detach")
    assert not processes.alive(skylet)
    assert node.served_by() == "headlet"
    node.client.reconnect()
    assert (node.client.get_job_queue(all_jobs=True), node.client.tail_logs(job_id=past).result()) == before
    assert_they_finish_once(node, job_ids)
    until_equal(lambda: [node.twin(job_id)["state"] for job_id in job_ids], ["succeeded"] * 3)
    assert node.grpc.submit(SUCCEEDS, until="SUCCEEDED") == job_ids[-1] + 1


def test_a_job_that_skylet_launched_can_be_cancelled_after_a_take_over(node):
    node.start_skylet()
    deaf = stand_in("job.on_term(lambda: None); job.announce(); job.start(); job.wait_at('never')")
    job_id = node.grpc.submit(deaf, until="RUNNING")
    driver = node.announced(f"driver-{job_id}")
    node.start_headlet()
    assert node.grpc.cancel(job_id) == [job_id]
    until_equal(lambda: node.twin(job_id)["state"], "cancelled")
    assert not processes.alive(driver)


def test_giving_back_keeps_jobs_of_both_kinds(headlet):
    network.allow_time_wait()
    native = headlet.submit_native("--", "sleep", "600")
    job_ids = submit_running_waiting_and_queued(headlet, waiting_driver_schedules=True)
    headlet.cli("skylet", "--give-back")
    until_python_serves(headlet)
    assert headlet.sql("SELECT job_id FROM pending_jobs WHERE submit < 0") == []
    assert_they_finish_once(headlet, job_ids)
    assert json.loads(headlet.cli("status", native, "--json").stdout)["state"] == "running"
    assert headlet.served_by() == "skylet"


def test_giving_back_waits_until_the_killed_skylets_connections_free_the_port(node):
    # A connection that stays half closed blocks the port as TIME_WAIT does, but its time can be cut short.
    network.allow_time_wait(half_closed_seconds=10)
    node.start_skylet()
    with socket.create_connection(("127.0.0.1", PORT), DEADLINE) as connection:
        assert connection.recv(1), "skylet has accepted it"
        node.start_headlet()
        # The first state lasts until the kernel's delayed acknowledgement.
        states = {each.status for each in psutil.net_connections("tcp") if each.laddr.port == PORT}
        assert states & {"FIN_WAIT1", "FIN_WAIT2"}
        node.cli("skylet", "--give-back")
    until_python_serves(node)
    assert node.grpc.submit(SUCCEEDS, until="SUCCEEDED") == 1


def test_a_plain_agent_with_a_job_can_start_standing_in(node):
    native = node.submit_native("-c", "echo $$ > ~/native.pid; exec sleep 600")
    process = node.announced("native")
    node.cli("skylet", "--detach")
    node.grpc.submit(SUCCEEDS, until="SUCCEEDED")
    assert processes.alive(process)
    assert json.loads(node.cli("status", native, "--json").stdout)["state"] == "running"


def test_jobs_survive_a_kill_and_a_restart(node):
    server = node.start_headlet()
    job_ids = submit_running_waiting_and_queued(node)
    server.kill()
    server.wait(DEADLINE)
    node.start_headlet()
    assert_they_finish_once(node, job_ids)
    until_equal(lambda: [job["state"] for job in node.native_jobs()], ["succeeded"] * 3)


def test_what_happened_while_headlet_was_dead_is_caught_up_with(node):
    # With the hook, the first job to end would start it again.
    server = node.start_headlet("--no-hook")
    running, waiting, queued = submit_running_waiting_and_queued(node)
    shell = psutil.Process(node.row(running)["pid"])
    server.kill()
    server.wait(DEADLINE)
    crashed = node.announced(f"driver-{waiting}")
    crashed.kill()
    processes.until_gone(crashed)
    node.open_gate("go")
    processes.until_gone(shell)

    node.start_headlet()
    job_ids = running, waiting, queued
    until_equal(lambda: [node.grpc.status(job_id) for job_id in job_ids], ["SUCCEEDED", "FAILED_DRIVER", "SUCCEEDED"])
    until_equal(lambda: [node.twin(job_id)["state"] for job_id in job_ids], ["succeeded", "failed", "succeeded"])
    assert node.journal() == [str(job_id) for job_id in job_ids]
