"""A cluster of two nodes, whose jobs stay on Ray."""

import pytest

from harness import head, text
from harness.operator import Mode
from harness.waiting import until

ESCAPED = ("sleep", "7002")
JOB = f"setsid {' '.join(ESCAPED)} & echo $SKYPILOT_NODE_RANK > ~/rank; sleep 600"


@pytest.fixture(scope="module")
def job(cloud, operator):
    yield text.job_id(operator.sky(Mode.GRPC, f"launch -y -d -c pair --num-nodes 2 '{JOB}'"))
    cloud.discard("pair-")


@pytest.fixture
def nodes(cloud, job):
    return cloud.machines("pair-")


def test_a_job_runs_on_ray_on_both_nodes(job, nodes):
    assert [node.until_written("rank") for node in nodes] == ["0\n", "1\n"]
    assert head.served_by(nodes[0]) == "headlet"
    assert head.runners(nodes[0])[job].startswith("ray: ")


def test_a_cancel_leaves_no_escaped_child_on_either_node(operator, job, nodes):
    until("both children run", lambda: all(node.processes(*ESCAPED) for node in nodes))
    operator.sky(Mode.GRPC, f"cancel -y pair {job}")
    for node in nodes:
        until(f"the child on {node.name} is gone", lambda node=node: not node.processes(*ESCAPED))


def test_autostop_deletes_both_nodes(cloud, operator, nodes):
    operator.sky(Mode.GRPC, "autostop -y pair -i 0 --down")
    until("the cluster is deleted", lambda: not cloud.clusters("pair-"))
