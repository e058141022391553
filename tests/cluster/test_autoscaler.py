"""Gangs under Ray's real autoscaler, whose provider for tests starts each node as processes on this machine."""

import json
import os
import sys
from pathlib import Path

import pytest
import ray

from harness import HEADLET
from harness.agent import Agent
from harness.nodes import RAY_SETTINGS, give_token
from harness.processes import Daemon

pytestmark = pytest.mark.core

HEAD_ID = "f" * 51 + "00000"
# As `ray up` chooses by default.
SECOND_VERSION = {"RAY_enable_autoscaler_v2": "1", "RAY_CLOUD_INSTANCE_ID": HEAD_ID}


def node_type(cpus, most, **resources):
    resources = {"CPU": cpus, "object_store_memory": 100_000_000, **resources}
    return {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": most}


CONFIG = {
    "cluster_name": "tests",
    "provider": {
        # By its own name, it needs a file of defaults that Ray's wheel leaves out.
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": HEAD_ID,
    },
    "auth": {},
    "max_workers": 3,
    "upscaling_speed": 10,
    "idle_timeout_minutes": 60,
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": node_type(0, 0),
        "small": node_type(1, 3),
        "large": node_type(4, 2, GPU=8, **{"accelerator_type:A100": 1}),
    },
    "file_mounts": {},
    "cluster_synced_files": [],
    **{f"{kind}_commands": [] for kind in ("initialization", "setup", "head_setup", "worker_setup")},
    **{f"{kind}_start_ray_commands": [] for kind in ("head", "worker")},
}


@pytest.fixture
def agent(tmp_path):
    give_token(Path.home())
    (Path.home() / "cluster.yaml").write_text(json.dumps(CONFIG))
    (tmp_path / "headlet").symlink_to(HEADLET)
    env = {**os.environ, **RAY_SETTINGS, "PYTHONUNBUFFERED": "1", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    env.update(RAY_FAKE_CLUSTER="1", RAY_OVERRIDE_NODE_ID_FOR_TESTING=HEAD_ID, AUTOSCALER_UPDATE_INTERVAL_S="1")
    env.update({} if ray.__version__.startswith("2.9.") else SECOND_VERSION)
    start = [sys.executable, Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
    start += ["--head", "--include-dashboard=false", "--num-cpus=0", "--object-store-memory=100000000"]
    # No shell expands this `~`, here or under `ray up`.
    head = Daemon([*start, "--autoscaling-config=~/cluster.yaml"], env, tmp_path / "ray.log")
    try:
        head.until("Ray runs", lambda: "Ray runtime started" in head.log.read_text())
        with Agent("--ray", "auto") as agent:
            yield agent
    finally:
        head.kill()


def test_a_gang_may_be_as_large_as_the_autoscalers_limits_and_no_larger(agent):
    def verdict(nodes, *wanted):
        return json.loads(agent.call("fit", "--json", "--nodes", nodes, *wanted).stdout)["verdict"]

    assert len(agent.submit("--nodes", 2, "--gpus", "A100-80GB:8", "-c", "true").finish()["ranks"]) == 2
    # The two that now run are all that their type may have.
    assert "no pool can add" in agent.call("submit", "--nodes", 3, "--gpus", 8, "-c", "true").stderr
    # The types allow five, and the cluster three.
    assert [verdict(3), verdict(4)] == ["fits_after_scaling", "cannot_fit"]
