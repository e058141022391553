"""A node that is lost in the middle of a gang, or before it begins."""

import itertools

import pytest

from harness.agent import Agent
from harness.nodes import ADDRESS, Node
from harness.scripts import UNRULY
from harness.waiting import until

NUMBERS = itertools.count(101)


@pytest.fixture
def spare(cluster):
    """The only node beside the head with three CPUs."""
    number = next(NUMBERS)
    node = Node(f"spare{number}", f"192.0.2.{number}", cpus=3)
    node.until_started()
    until("the node has joined", node.is_in_ray)
    yield node
    node.leave()


@pytest.fixture
def job(agent, spare):
    job = agent.submit("--nodes", 2, "--cpus", 3, "--grace", "3s", "-c", f"{UNRULY}sleep 600")
    job.until_noted("up-0", "up-1")
    return job


@pytest.mark.core
def test_when_ray_dies_on_a_node_its_rank_is_ended_all_the_same(job, spare):
    spare.kill_raylet()
    assert f"cannot reach {spare.address}" in job.finish("failed")["reason"]
    assert job.noted() >= {"saved-0", "saved-1"}


def test_a_cancel_names_the_node_that_it_cannot_reach(agent, job, spare):
    spare.unplug()
    agent.call("cancel", job.id)
    left, status = job.processes(), job.status()
    assert status["state"] == "cancelled"
    assert f"cannot reach {spare.address}" in status["reason"]
    assert set(left) <= {process.pid for process in spare.daemon.descendants()}
    assert "saved-0" in job.noted()


def test_a_forced_cancel_does_not_wait_for_a_node_that_is_silent(agent, cluster, job, spare):
    spare.unplug()
    agent.output("cancel", "--force", job.id)
    assert f"did not wait for {spare.address}" in job.status()["reason"]
    assert cluster.groups() == []


def test_gangs_that_lose_a_node_before_they_begin_fail_and_let_others_pass(agent, cluster, spare):
    wanted = ("--nodes", 2, "--cpus", 3, "-c", "true")
    spare.stall_workers()
    placed = agent.submit(*wanted)
    placed.until("Ray had placed it", lambda: cluster.groups() == ["CREATED"])
    later = agent.submit("--nodes", 2, "-c", "true")
    # An agent has only one gang before Ray at a time.
    with Agent("--ray", ADDRESS) as other:
        waiting = other.submit(*wanted)
        waiting.until("it had asked Ray", lambda: cluster.groups() == ["CREATED", "PENDING"])
        spare.kill_raylet()
        for job in (placed, waiting):
            assert f"Ray has lost {spare.address}" in job.finish("failed")["reason"]
    later.finish()
