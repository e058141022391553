"""However a gang ends, each rank gets its grace period, and nothing is left when the job turns final."""

import os
import signal

import psutil
import pytest

from harness.scripts import LINGERING, PAIR, UNRULY, after, note
from harness.waiting import until

GRACE = ("--grace", "3s")
SAVED = {"saved-0", "saved-1"}


def start(agent, *options, then="sleep 600"):
    job = agent.submit(*PAIR, *options, "-c", UNRULY + then)
    job.until_noted("up-0", "up-1")
    assert len({os.readlink(f"/proc/{pid}/ns/net") for pid, name in job.processes().items() if job.mark in name}) == 2
    return job


def assert_graceful(job, cluster):
    assert cluster.groups() == []
    assert job.noted() >= SAVED
    assert ["saved\n" in log for log in job.rank_logs()] == [True, True]


def codes(status):
    return [rank["exit_code"] for rank in status["ranks"]]


def test_leftovers_of_ranks_that_succeed(agent, cluster):
    job = start(agent, *GRACE, then=after("go"))
    job.note("go")
    assert codes(job.finish()) == [0, 0]
    assert_graceful(job, cluster)


@pytest.mark.core
def test_cancel(agent, cluster):
    job = start(agent, *GRACE)
    agent.output("cancel", job.id)
    assert codes(job.finish("cancelled")) == [143, 143]
    assert_graceful(job, cluster)


def test_cancel_with_a_shorter_grace_period(agent, cluster):
    job = start(agent, "--grace", "1h")
    agent.output("cancel", job.id, *GRACE)
    job.finish("cancelled")
    assert_graceful(job, cluster)


def test_forced_cancel(agent):
    job = start(agent, "--grace", "1h")
    agent.output("cancel", job.id, "--force")
    assert set(codes(job.finish("cancelled"))) in ({143}, {137}, {137, 143})


@pytest.mark.core
def test_time_limit(agent, cluster):
    job = start(agent, *GRACE, "--timeout", "6s")
    job.finish("timed_out")
    assert_graceful(job, cluster)


@pytest.mark.core
def test_failed_rank(agent, cluster):
    job = start(agent, *GRACE, then=f"[ $SKYPILOT_NODE_RANK = 1 ] || sleep 600; {after('go')}; exit 7")
    job.note("go")
    status = job.finish("failed")
    assert (status["exit_code"], codes(status)) == (7, [143, 7])
    assert f"rank 1 on {cluster.big.address}" in status["reason"]
    assert_graceful(job, cluster)


def test_failed_setup(agent, cluster):
    setup = f"{UNRULY}[ $SKYPILOT_SETUP_NODE_RANK = 0 ] || {{ {after('up-0')}; exit 5; }}"
    job = agent.submit(*PAIR, *GRACE, "--setup", setup, "-c", note("ran"))
    status = job.finish("failed_setup")
    assert (status["exit_code"], codes(status)[1]) == (5, 5)
    assert not job.noted() & {"ran-0", "ran-1"}
    assert_graceful(job, cluster)


@pytest.mark.parametrize("victim", ["pid", "worker_pid"], ids=["driver", "headlet_worker"])
@pytest.mark.core
def test_killed(agent, cluster, victim):
    job = start(agent, *GRACE)
    os.kill(job.status()[victim], signal.SIGKILL)
    assert codes(job.finish("failed")) == [143, 143]
    assert_graceful(job, cluster)


@pytest.mark.core
def test_killed_ray_worker(agent, cluster):
    job = start(agent, *GRACE)
    cluster.big.kill_ray_worker()
    assert f"rank 1 on {cluster.big.address}" in job.finish("failed")["reason"]
    assert_graceful(job, cluster)


def test_a_cancel_wakes_a_stopped_driver_and_the_ranks_stopped_workers(agent, cluster):
    job = start(agent, *GRACE)
    workers = [process for process in cluster.big.daemon.descendants() if process.name() == "headlet-worker"]
    assert workers
    for process in [*workers, psutil.Process(job.status()["pid"])]:
        process.suspend()
    agent.output("cancel", job.id)
    job.finish("cancelled")
    assert_graceful(job, cluster)


def test_killed_contain(agent, cluster):
    job = start(agent, *GRACE)
    on_big = [process for process in cluster.big.daemon.descendants() if process.pid in job.processes()]
    next(process for process in on_big if process.parent().cmdline()[0].startswith("ray::Rank")).kill()
    assert job.finish("failed")["exit_code"] == 137
    assert_graceful(job, cluster)


def test_the_nodes_stay_reserved_while_ranks_outlive_their_driver(agent, cluster):
    job = agent.submit(*PAIR, "--grace", "1h", "-c", LINGERING)
    job.until_noted("up-0", "up-1")
    os.kill(job.status()["pid"], signal.SIGKILL)
    job.until_noted("told-0", "told-1")
    following = agent.submit(*PAIR, "-c", f'[ -e "{job.notes}/leave" ]')
    following.until("it had asked Ray", lambda: cluster.groups() == ["CREATED", "PENDING"])
    assert job.status()["ended_at"] is None
    job.note("leave")
    job.finish("failed")
    following.finish()


def test_a_forced_cancel_cuts_short_the_grace_period_of_a_failure(agent, cluster):
    job = agent.submit(*PAIR, "--grace", "1h", "-c", LINGERING)
    job.until_noted("up-0", "up-1")
    cluster.big.kill_ray_worker()
    job.until_noted("told-0", "told-1")
    agent.output("cancel", job.id, "--force")
    job.finish("cancelled")


@pytest.mark.core
def test_a_gang_outlives_the_agent_and_the_next_one_can_cancel_it(agent, cluster):
    job = start(agent, *GRACE, then=f"{after('go')}; echo unattended; {note('went')}; sleep 600")
    driver = psutil.Process(job.status()["pid"])
    agent.kill()
    job.note("go")
    agent.start()
    job.until("both had written", lambda: job.rank_logs() == ["unattended\n"] * 2)
    assert (job.status()["state"], job.status()["pid"]) == ("running", driver.pid)
    agent.output("cancel", job.id)
    assert len(job.finish("cancelled")["attempts"]) == 1
    assert_graceful(job, cluster)


def test_a_gang_fails_and_is_cleared_up_with_no_agent(agent, cluster):
    job = start(agent, *GRACE, then=f"[ $SKYPILOT_NODE_RANK = 0 ] || sleep 600; {after('go')}; exit 3")
    agent.kill()
    job.note("go")
    try:
        until("the gang is gone", lambda: not job.processes() and not cluster.groups())
    finally:
        agent.start()
    status = job.finish("failed")
    assert (status["exit_code"], codes(status)) == (3, [3, 143])
    assert_graceful(job, cluster)
