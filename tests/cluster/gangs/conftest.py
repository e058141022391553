import pytest

from harness.agent import Agent
from harness.nodes import ADDRESS, Cluster
from harness.waiting import until


@pytest.fixture(scope="package")
def cluster():
    cluster = Cluster()
    yield cluster
    cluster.stop()


@pytest.fixture(scope="package")
def shared_agent(cluster):
    with Agent("--ray", ADDRESS, "--gpus", "0,1") as agent:
        yield agent


@pytest.fixture
def agent(shared_agent, cluster):
    """After each test, Ray must have got everything back."""
    earlier = set(cluster.litter())
    yield shared_agent
    shared_agent.call("cancel", "--all", "--force")
    assert cluster.groups() == []
    until("no GPU is claimed", lambda: not cluster.claims())
    assert set(cluster.litter()) <= earlier
