"""`headlet fit`, through the real kubectl, against a real API server."""

import json

import pytest

from harness.agent import headlet
from harness.kubernetes import GKE_CONTEXT, ApiServer, node

pytestmark = pytest.mark.core

EXIT_CODES = {"fits_now": 0, "fits_after_scaling": 0, "cannot_fit": 1, "unknown": 3}
GKE_LABEL = "cloud.google.com/gke-accelerator"

# Written from the NodePool reference: what is zero or false is absent, and an int64 is a string.
POOLS = [
    {"name": "fixed", "config": {"machineType": "a2-highgpu-8g"}, "autoscaling": {}},
    {
        "name": "v100",
        "config": {
            "machineType": "n1-standard-8",
            "accelerators": [{"acceleratorCount": "1", "acceleratorType": "nvidia-tesla-v100"}],
        },
        "autoscaling": {"enabled": True, "maxNodeCount": 2},
        "locations": ["us-central1-a"],
    },
]


@pytest.fixture(scope="module")
def server():
    server = ApiServer()
    yield server
    server.stop()


def fit(server, *arguments, **env):
    said = headlet("fit", "--json", "--kubernetes", *arguments, env={**server.env, **env})
    assert said.stdout, said.stderr
    answer = json.loads(said.stdout)
    assert said.returncode == EXIT_CODES[answer["verdict"]]
    assert all(place["reason"] for place in [answer, *answer["places"]])
    return answer


def fitting(server, *arguments):
    return {place["name"] for place in fit(server, *arguments)["places"] if place["verdict"] != "cannot_fit"}


def gpu_node(name, label, value, count="2", resource="nvidia.com/gpu"):
    return node(name, has={resource: count}, labels={label: value})


def test_each_family_of_labels_names_its_gpu(server):
    server.hold(
        gpu_node("gke", GKE_LABEL, "nvidia-tesla-v100"),
        gpu_node("gke-l4", GKE_LABEL, "nvidia-l4"),
        gpu_node("karpenter", "karpenter.k8s.aws/instance-gpu-name", "a10g"),
        gpu_node("discovery", "nvidia.com/gpu.product", "NVIDIA-A100-SXM4-80GB"),
        gpu_node("discovery-l40s", "nvidia.com/gpu.product", "NVIDIA-L40S"),
        gpu_node("coreweave", "gpu.nvidia.com/class", "H100_NVLINK_80GB"),
        gpu_node("skypilot", "skypilot.co/accelerator", "t4", count="4"),
        gpu_node("nebius", "nebius.com/gpu-name", "H200"),
        gpu_node("sliced", "nvidia.com/gpu.product", "NVIDIA-H200-MIG-1g.18gb", count="7"),
        gpu_node("amd", "skypilot.co/accelerator", "mi300", resource="amd.com/gpu"),
        gpu_node("no-driver", GKE_LABEL, "nvidia-tesla-v100", count="0"),
        node("plain"),
    )
    expected = {
        "V100:2": {"gke"},
        "V100:3": set(),
        "L4:1": {"gke-l4"},
        "L40S:1": {"discovery-l40s"},
        "A10G:1": {"karpenter"},
        "A10:1": set(),
        "A100-80GB:1": {"discovery"},
        "H100:1": {"coreweave"},
        "H200:1": {"nebius"},
        "1g.18gb:1": {"sliced"},
        "T4:1": {"skypilot"},
        "MI300:1": {"amd"},
        "3": {"skypilot"},
    }
    assert {gpus: fitting(server, "--gpus", gpus) for gpus in expected} == expected


def test_a_size_is_certain_only_if_a_label_gives_it(server):
    def a100(name, **labels):
        labels = {f"karpenter.k8s.aws/instance-gpu-{key}": value for key, value in {"name": "a100", **labels}.items()}
        return node(name, has={"nvidia.com/gpu": "8"}, labels=labels)

    server.hold(a100("large", memory="81920"), a100("small", memory="40960"), a100("untold"))
    verdicts = {place["name"]: place["verdict"] for place in fit(server, "--gpus", "A100-80GB:8")["places"]}
    assert verdicts == {"large": "fits_now", "small": "cannot_fit", "untold": "unknown"}


def test_cpus_are_read_in_each_spelling(server):
    cpus = {"whole": "4", "milli": "3920m", "decimal": "3.5", "micro": "2500000u", "exponent": "1e1", "signed": "+2"}
    server.hold(*(node(name, cpu=cpu) for name, cpu in cpus.items()))
    ascending = {"signed": 2, "micro": 2.5, "decimal": 3.5, "milli": 3.92, "whole": 4, "exponent": 10}
    for index, amount in enumerate(ascending.values()):
        assert fitting(server, "--cpus", amount) == set(list(ascending)[index:])
        assert fitting(server, "--cpus", f"{amount + 0.001:.3f}") == set(list(ascending)[index + 1 :])


def test_memory_is_read_in_each_spelling(server):
    mebibytes = {
        "129e6": 123,
        "512Mi": 512,
        "1000000k": 953,
        "1073741825": 1024,
        "1.5Gi": 1536,
        "2147483648500m": 2048,
        "4000M": 3814,
        "13160356Ki": 12851,
        "16G": 15258,
        "16Gi": 16384,
        "1T": 953674,
        "1Ti": 1 << 20,
        "1Pi": 1 << 30,
    }
    names = [f"node-{index}" for index in range(len(mebibytes))]
    server.hold(*(node(name, memory=memory) for name, memory in zip(names, mebibytes, strict=True)))
    for index, size in enumerate(mebibytes.values()):
        assert fitting(server, "--memory", f"{size}MB") == set(names[index:])
        assert fitting(server, "--memory", f"{size + 1}MB") == set(names[index + 1 :])


def test_nodes_that_take_no_work_do_not_count(server):
    bare = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "bare"}}
    server.hold(node("good"), node("cordoned"), node("down", ready="False"), node("silent", ready="Unknown"), bare)
    assert fit(server, "--nodes", 2)["verdict"] == "fits_now"
    server.kubectl("cordon", "cordoned")
    answer = fit(server, "--nodes", 2)
    reasons = {place["name"]: place["reason"] for place in answer["places"] if place["verdict"] == "cannot_fit"}
    assert (answer["verdict"], set(reasons)) == ("cannot_fit", {"cordoned", "down", "silent", "bare"})
    assert [reasons[name] for name in ("cordoned", "down", "silent")] == ["is cordoned", "is not ready", "is not ready"]


def test_a_tpus_chips_must_match_on_one_host(server):
    def tpu(name, chips, topology):
        labels = {
            "cloud.google.com/gke-tpu-accelerator": "tpu-v6e-slice",
            "cloud.google.com/gke-tpu-topology": topology,
        }
        return node(name, has={"google.com/tpu": chips}, labels=labels)

    server.hold(tpu("four", "4", "2x2"), tpu("eight", "8", "2x4"), tpu("part", "4", "4x4"))
    expected = {"tpu-v6e-4": {"four"}, "tpu-v6e-8": {"eight"}, "tpu-v6e-1": set(), "tpu-v5p-4": set()}
    assert {wanted: fitting(server, "--gpus", wanted) for wanted in expected} == expected


@pytest.mark.parametrize("nodes", [[], [node("plain")]], ids=["no_nodes", "no_labels"])
def test_no_node_with_that_gpu_is_an_answer(server, nodes):
    server.hold(*nodes)
    answer = fit(server, "4CPU--16GB--V100:1")
    assert (answer["verdict"], len(answer["places"])) == ("cannot_fit", len(nodes))
    assert "V100" in answer["reason"]


def test_a_task_file_fits_if_any_of_its_choices_does(server, tmp_path):
    server.hold(*(gpu_node(name, GKE_LABEL, "nvidia-l4") for name in ("one", "two")))
    task = tmp_path / "task.yaml"
    task.write_text("num_nodes: 2\nresources:\n  cpus: 4+\n  accelerators: [A100:1, L4:2]\nrun: train\n")
    said = headlet("fit", task, "--kubernetes", env=server.env)
    assert (said.returncode, said.stdout.split(":")[0]) == (0, "fits now")
    assert [line.split()[:3] for line in said.stdout.splitlines()[-2:]] == [
        ["one", "node", "yes"],
        ["two", "node", "yes"],
    ]
    assert fit(server, task, "--nodes", 3)["verdict"] == "cannot_fit"


@pytest.mark.parametrize(("context", "why"), [("down", "refused"), ("forbidden", "Forbidden"), ("absent", "absent")])
def test_a_cluster_that_cannot_be_asked_is_unknown(server, context, why):
    answer = fit(server, "--context", context, "--autoscaler", "generic")
    assert (answer["verdict"], answer["places"]) == ("unknown", [])
    assert why in answer["reason"]


def test_saved_files_give_the_same_answer_without_kubectl(server, tmp_path):
    server.hold(gpu_node("only", GKE_LABEL, "nvidia-l4"))
    live, saved = fit(server, "--gpus", "L4:2"), tmp_path / "nodes.json"
    assert live["verdict"] == "fits_now"
    for command in ("get nodes -o json", "get node only -o json", "get --raw=/api/v1/nodes"):
        saved.write_text(server.kubectl(*command.split()))
        assert fit(server, "--gpus", "L4:2", "--nodes-file", saved, PATH=str(tmp_path)) == live
    assert "kubectl cannot be run" in fit(server, PATH=str(tmp_path))["reason"]


@pytest.mark.parametrize("command", ["get nodes -o yaml", "get namespaces -o json", "get --raw=/api/v1/namespaces"])
def test_a_file_of_something_else_is_an_error(server, tmp_path, command):
    (saved := tmp_path / "wrong").write_text(server.kubectl(*command.split()))
    said = headlet("fit", "--nodes-file", saved, env=server.env)
    assert (said.returncode != 0, said.stdout) == (True, "")
    assert str(saved) in said.stderr


@pytest.mark.parametrize("autoscaler", ["karpenter", "coreweave", "nebius", "generic"])
def test_an_autoscaler_that_cannot_be_asked_is_trusted(server, autoscaler):
    server.hold(node("plain"))
    assert fit(server, "--autoscaler", autoscaler)["verdict"] == "fits_now"
    answer = fit(server, "--gpus", "H100:8", "--autoscaler", autoscaler)
    assert answer["verdict"] == "fits_after_scaling"
    assert "optimistic" in answer["reason"]


def test_a_gke_pool_adds_only_as_many_nodes_as_it_has_room_for(server, tmp_path):
    (pools := tmp_path / "pools.json").write_text(json.dumps(POOLS))
    labels = {GKE_LABEL: "nvidia-tesla-v100", "cloud.google.com/gke-nodepool": "v100"}
    server.hold(node("member", has={"nvidia.com/gpu": "1"}, labels=labels))
    verdicts = [fit(server, "4CPU--16GB--V100:1", "--nodes", n, "--pools-file", pools)["verdict"] for n in (1, 2, 3)]
    assert verdicts == ["fits_now", "fits_after_scaling", "cannot_fit"]
    assert fitting(server, "--gpus", "A100:1", "--pools-file", pools) == set()


def test_gcloud_is_asked_about_the_cluster_in_the_contexts_name(server, tmp_path):
    server.hold(node("plain"))
    wanted = ("4CPU--16GB--V100:1", "--autoscaler", "gke")

    def with_gcloud(script, *arguments):
        (tmp_path / "gcloud").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "gcloud").chmod(0o755)
        return fit(server, *wanted, *arguments, PATH=f"{tmp_path}:{server.env['PATH']}")

    listing = f"echo \"$*\" >{tmp_path}/asked; echo '{json.dumps(POOLS)}'"
    assert with_gcloud(listing, "--context", GKE_CONTEXT)["verdict"] == "fits_after_scaling"
    place = "--project my-project --location us-central1-a --cluster my-cluster"
    assert (tmp_path / "asked").read_text() == f"container node-pools list {place} --format json\n"
    unknown = {
        "gke_PROJECT_LOCATION_CLUSTER": with_gcloud(listing),
        "code=403": with_gcloud("echo 'ERROR: ResponseError: code=403' >&2; exit 1", "--context", GKE_CONTEXT),
        "gcloud cannot be run": fit(server, *wanted, "--context", GKE_CONTEXT),
    }
    for why, answer in unknown.items():
        assert answer["verdict"] == "unknown"
        assert why in answer["reason"]
