"""Whether Ray could ever place a gang, and what is said when Ray is missing."""

import json
import os
import sys
import venv

import pytest

from harness.agent import Agent
from harness.nodes import ADDRESS, HEAD
from harness.processes import Daemon


def fit(agent, *arguments):
    said = agent.call("fit", "--json", *arguments)
    return said.returncode, json.loads(said.stdout)


@pytest.mark.core
def test_fit_gives_the_reason_for_each_node(agent, cluster):
    code, answer = fit(agent, "2CPU--1GB--V100:2", "--nodes", 2)
    assert (code, answer["verdict"], answer["nodes"]) == (0, "fits_now", 2)
    places = {place["name"]: place for place in answer["places"]}
    assert [places[node.address]["verdict"] for node in cluster.nodes] == ["fits_now", "fits_now", "cannot_fit"]
    assert "no GPU" in places[cluster.small.address]["reason"]


@pytest.mark.parametrize(
    "wanted", [("--nodes", 4), ("--nodes", 2, "--gpus", "A100:1"), ("--nodes", 2, "--memory", "5GB")], ids=str
)
def test_submit_refuses_what_cannot_fit_with_the_same_reason(agent, wanted):
    code, answer = fit(agent, *wanted)
    assert (code, answer["verdict"]) == (1, "cannot_fit")
    said = agent.call("submit", *wanted, "-c", "true")
    assert (said.returncode != 0, said.stdout) == (True, "")
    assert answer["reason"] in said.stderr


def test_a_size_that_ray_does_not_tell_is_unknown_and_the_gang_is_placed(agent, cluster):
    wanted = ("--nodes", 2, "--gpus", "V100-32GB:2")
    code, answer = fit(agent, *wanted)
    places = {place["name"]: place["verdict"] for place in answer["places"]}
    assert (code, [places[node.address] for node in cluster.nodes]) == (3, ["fits_now", "unknown", "cannot_fit"])
    said = agent.call("run", *wanted, "-c", "true")
    assert said.returncode == 0
    assert "any GPUs that Ray calls V100" in said.stderr


def test_nodes_count_against_the_type_that_they_resemble_until_the_autoscaler_reports(agent, tmp_path):
    def monitor(port, **most):
        kinds = {name: {"resources": {"CPU": 1}, "max_workers": count} for name, count in most.items()}
        (config := tmp_path / f"{port}.yaml").write_text(json.dumps({"max_workers": 9, "available_node_types": kinds}))
        arguments = ["monitor.py", f"--gcs-address={HEAD}:{port}", f"--autoscaling-config={config}"]
        return Daemon(
            [sys.executable, "-c", "import signal; signal.pause()", *arguments], dict(os.environ), tmp_path / "log"
        )

    monitors = [monitor(6380, of_another_cluster=9), monitor(6379, full=1, empty=1)]
    try:
        code, answer = fit(agent, "--nodes", 5)
    finally:
        for one in monitors:
            one.kill()
    pools = {place["name"]: place["verdict"] for place in answer["places"] if place["kind"] == "pool"}
    assert (code, pools) == (1, {"full": "cannot_fit", "empty": "fits_after_scaling"})


def test_what_just_fits_is_placed(agent):
    wanted = ("--nodes", 3, "--cpus", 0, "--memory", "4GB")
    assert fit(agent, *wanted)[0] == 0
    assert len(agent.submit(*wanted, "-c", "true").finish()["ranks"]) == 3


@pytest.mark.core
def test_auto_finds_the_cluster(cluster):
    with Agent("--ray", "auto") as agent:
        assert len(agent.submit("--nodes", 2, "--cpus", 0.5, "-c", "true").finish()["ranks"]) == 2


def test_without_ray_a_gang_is_told_what_is_missing(cluster):
    with Agent() as agent:
        said = agent.call("submit", "--nodes", 2, "-c", "true")
        assert said.returncode != 0
        assert "--ray" in said.stderr
        assert fit(agent, "--nodes", 2)[0] == 1
        assert fit(agent, "--nodes", 2, "--ray", ADDRESS)[0] == 0


def test_with_ray_down_local_jobs_run_and_gangs_are_refused(cluster):
    closed = f"{HEAD}:1"
    with Agent("--ray", closed, "--gpus", "0") as agent:
        said = agent.call("submit", "--nodes", 2, "-c", "true")
        assert said.returncode != 0
        assert f"cannot reach the Ray cluster at {closed}" in said.stderr
        code, answer = fit(agent, "--nodes", 2)
        assert (code, answer["verdict"]) == (3, "unknown")
        assert agent.submit("--gpus", 1, "-c", "true").finish()["gpus"] == ["0"]


def test_a_python_without_ray_is_named(cluster, tmp_path):
    venv.create(tmp_path)
    with Agent("--ray", ADDRESS, python=str(tmp_path / "bin" / "python")) as agent:
        said = agent.call("submit", "--nodes", 2, "-c", "true")
        assert said.returncode != 0
        assert f"{tmp_path}/bin/python cannot import Ray" in said.stderr
