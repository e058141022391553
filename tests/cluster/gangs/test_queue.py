"""Waiting for Ray, and sharing the head's GPUs with it."""

import contextlib
import os
import signal

import psutil
import pytest
import ray

from harness.nodes import HEAD
from harness.scripts import PAIR, after, note
from harness.waiting import DEADLINE

SHOW_GPUS = f'echo "$CUDA_VISIBLE_DEVICES"; {note("up")}; {after("end")}'


@ray.remote(num_cpus=0, resources={f"node:{HEAD}": 0.01})
class Tenant:
    """Somebody else's work on the head."""

    def gpus(self):
        return [str(gpu) for gpu in ray.get_gpu_ids()]


@contextlib.contextmanager
def tenant(**resources):
    actor = Tenant.options(**resources).remote()
    try:
        yield ray.get(actor.gpus.remote(), timeout=DEADLINE)
    finally:
        ray.kill(actor)


def test_gangs_wait_in_order_and_their_time_limit_begins_when_they_are_placed(agent, cluster):
    with tenant(num_cpus=3):
        first = agent.submit(*PAIR, "--timeout", "6s", "-c", note("ran"))
        first.until("it had asked Ray", lambda: cluster.groups() == ["PENDING"])
        # It would fit on the other two nodes.
        second = agent.submit("--nodes", 2, "-c", "true")
        driver = psutil.Process(first.status()["pid"])
        wakes = driver.num_ctx_switches().voluntary
        # A local job is not held up, and this one outlasts the first gang's time limit.
        agent.submit("--timeout", "7s", "-c", "sleep 600").finish("timed_out")
        # A driver that asked Ray without a pause would wake thousands of times each second.
        assert driver.num_ctx_switches().voluntary - wakes < 2000
        first.until_waiting("waiting for Ray")
        assert (second.status()["state"], cluster.groups()) == ("pending", ["PENDING"])
        assert second.status()["reason"]
    assert first.finish()["started_at"] <= second.finish()["started_at"]


def test_a_waiting_gang_gives_up_its_place_when_cancelled_or_when_its_driver_dies(agent, cluster):
    with tenant(num_cpus=3):
        cancelled, killed = (agent.submit(*PAIR, "-c", note("ran")) for _ in range(2))
        cancelled.until("it had asked Ray", cluster.groups)
        (group,) = (key for key, group in ray.util.placement_group_table().items() if group["state"] == "PENDING")
        agent.output("cancel", cancelled.id)
        cancelled.finish("cancelled")
        assert ray.util.placement_group_table()[group]["state"] == "REMOVED"
        killed.until("it had asked Ray", cluster.groups)
        os.kill(killed.status()["pid"], signal.SIGKILL)
        killed.finish("failed")
        assert cluster.groups() == []
    assert not cancelled.noted() | killed.noted()


@pytest.mark.core
def test_a_gang_and_a_local_job_get_different_gpus(agent):
    gang = agent.submit("--nodes", 2, "--gpus", "v100:1", "-c", f"echo $SKYPILOT_NUM_GPUS_PER_NODE; {SHOW_GPUS}")
    gang.until_noted("up-0", "up-1")
    local = agent.submit("--gpus", 1, "-c", SHOW_GPUS)
    local.until_noted("up-")
    for job in (gang, local):
        job.note("end")
    ranks, own = gang.finish()["ranks"], local.finish()["gpus"]
    assert gang.rank_logs() == [f"1\n{rank['gpus'][0]}\n" for rank in ranks]
    assert local.log() == f"{own[0]}\n"
    assert sorted(ranks[0]["gpus"] + own) == ["0", "1"]


def test_a_local_job_waits_for_gpus_that_ray_has_given_to_others(agent, cluster):
    with tenant(num_gpus=1) as taken:
        beside = agent.submit("--gpus", 1, "-c", 'echo "$CUDA_VISIBLE_DEVICES"')
        beside.finish()
        assert sorted([*taken, beside.log().strip()]) == ["0", "1"]
        both = agent.submit("--gpus", 2, "-c", SHOW_GPUS)
        both.until("it had asked Ray", cluster.claims)
        both.until_waiting("waiting for Ray")
    both.note("end")
    assert sorted(both.finish()["gpus"]) == ["0", "1"]


def test_ray_and_gangs_wait_for_a_local_jobs_gpus(agent, cluster):
    local = agent.submit("--gpus", 2, "-c", SHOW_GPUS)
    local.until_noted("up-")
    gang = agent.submit("--nodes", 2, "--gpus", 1, "-c", f'[ -e "{local.notes}/end" ]')
    gang.until("it had asked Ray", cluster.groups)
    end = local.notes / "end"
    began_afterwards = ray.remote(num_gpus=1, resources={f"node:{HEAD}": 0.01})(lambda: end.exists()).remote()
    agent.kill()
    agent.start()
    gang.until_waiting("waiting for Ray")
    local.note("end")
    local.finish()
    assert ray.get(began_afterwards, timeout=DEADLINE)
    gang.finish()


@pytest.mark.core
def test_a_claim_is_given_back_however_the_job_ends(agent, cluster):
    with tenant(num_gpus=2):
        waiting = agent.submit("--gpus", 1, "-c", note("ran"))
        waiting.until("it had asked Ray", cluster.claims)
        agent.output("cancel", waiting.id)
        waiting.finish("cancelled")
        assert not cluster.claims()
    running = agent.submit("--gpus", 2, "-c", SHOW_GPUS)
    running.until_noted("up-")
    os.kill(running.status()["worker_pid"], signal.SIGKILL)
    running.finish("failed")
    assert not cluster.claims()
    assert not waiting.noted()
