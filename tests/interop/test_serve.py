"""ServeService over headlet's own services and pools, called and read by SkyPilot's own code."""

import json
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import sky
import yaml
from sky import exceptions
from sky.serve import serve_utils
from sky.serve.serve_rpc_utils import RpcRunner
from sky.serve.serve_state import ServiceStatus
from sky.server.requests.serializers import decoders, encoders

from harness import processes
from harness.programs import shell_wait_at
from harness.runtime import NEW, PYTHON
from harness.waiting import DEADLINE, until_equal

POOL = {"pool": {"workers": 2}, "resources": {"cpus": 0.1}, "setup": "true"}


@pytest.fixture
def handle(headlet):
    """As much of a cluster's handle as `RpcRunner` uses."""
    return SimpleNamespace(is_grpc_enabled_with_flag=True, get_grpc_channel=lambda: headlet.client.channel)


def web_server(page, replicas=1):
    return {
        "service": {"readiness_probe": "/", "replicas": replicas},
        "resources": {"cpus": 0.1},
        "run": f"echo $$ > ~/{page}.pid; cd $(mktemp -d); printf {page} > index.html\n"
        f"exec {PYTHON} -m http.server --bind 127.0.0.1 $HEADLET_PORT",
    }


def deploy(node, name, task, *options):
    (node.home / "task.yaml").write_text(yaml.safe_dump(task))
    verb = ("pool", "apply") if "pool" in task else ("serve", "up")
    return node.cli(*verb, "task.yaml", "--name", name, *options).stdout.strip()


def fetch(url):
    with urllib.request.urlopen(url, timeout=DEADLINE) as reply:
        return reply.read().decode()


def names(handle, patterns=None, pool=False):
    return sorted(record["name"] for record in RpcRunner.get_service_status(handle, patterns, pool))


def record(handle, name, pool=False):
    [found] = RpcRunner.get_service_status(handle, [name], pool)
    return found


def ready(handle, name, key, pool=False):
    replicas = record(handle, name, pool)["replica_info"]
    return sorted(replica[key] for replica in replicas if replica["status"].value == "READY")


def printed(handle, pool, show_all):
    """The table, after the trip through the API server's JSON that the `sky` command's records make."""
    records = RpcRunner.get_service_status(handle, None, pool)
    for each in records:
        each["endpoint"] = None if pool else f"http://localhost:{each['load_balancer_port']}"
    request = "sky.jobs.pool_status" if pool else "sky.serve.status"
    received = decoders.get_decoder(request)(json.loads(json.dumps(encoders.get_encoder(request)(records))))
    return re.sub(r"\x1b\[[0-9;]*m", "", serve_utils.format_service_table(received, show_all, pool))


def assert_has_line(table, pattern):
    assert re.search(rf"^{pattern} *$", table, re.MULTILINE), table


def test_a_service_is_listed_with_its_replicas(headlet, handle):
    endpoint = deploy(headlet, "web", web_server("hello", replicas=2))
    until_equal(lambda: ready(handle, "web", "replica_id"), [1, 2])

    found = record(handle, "web")
    assert (found["status"], found["active_versions"]) == (ServiceStatus.READY, [1])
    assert endpoint.endswith(f":{found['load_balancer_port']}")
    assert [fetch(url) for url in (endpoint, *ready(handle, "web", "endpoint"))] == ["hello"] * 3
    for show_all in (False, True):
        table = printed(handle, False, show_all)
        assert_has_line(table, rf"web +1 .* READY +2/2 +http://localhost:{found['load_balancer_port']}.*")
        for replica_id in (1, 2):
            assert_has_line(table, rf"web +{replica_id} +1 +http://127\.0\.0\.1:\d+ .* READY")


def test_a_service_that_is_not_ready_is_listed_too(headlet, handle):
    deploy(headlet, "slow", web_server("hello") | {"setup": shell_wait_at("never")}, "--no-wait")
    until_equal(lambda: [each["status"].value for each in record(handle, "slow")["replica_info"]], ["PROVISIONING"])
    assert_has_line(printed(handle, False, True), r"slow +- +- +REPLICA_INIT +0/1 .*")


def test_a_pool_is_listed_with_the_job_that_uses_a_worker(headlet, handle):
    deploy(headlet, "workers", POOL)
    job_id = headlet.submit_native("--pool", "workers", "-c", "echo $$ > ~/job.pid; exec sleep 600")
    headlet.announced("job")
    until_equal(lambda: ready(handle, "workers", "replica_id", pool=True), [1, 2])

    users = [worker["used_by"] for worker in record(handle, "workers", pool=True)["replica_info"]]
    assert [user for user in users if user] == [[job_id] if NEW else job_id]
    assert names(handle, pool=False) == []
    for show_all in (False, True):
        table = printed(handle, True, show_all)
        assert_has_line(table, r"workers +1 .* READY +2/2.*")
        assert_has_line(table, rf"workers +[12] +1 .* READY +{job_id}")
        assert_has_line(table, r"workers +[12] +1 .* READY +-")


@pytest.mark.parametrize("mode", list(serve_utils.UpdateMode), ids=lambda mode: mode.value)
def test_an_update_runs_the_task_file_that_skypilot_uploaded(headlet, handle, mode):
    endpoint = deploy(headlet, "my-web", web_server("old"))
    old_replica = headlet.announced("old")
    version = RpcRunner.add_version(handle, "my-web")
    assert version == 2

    upload = headlet.expand(serve_utils.generate_task_yaml_file_name("my-web", version, expand_user=False))
    upload.parent.mkdir(parents=True)
    upload.write_text(yaml.safe_dump(sky.Task.from_yaml_config(web_server("new")).to_yaml_config()))
    # The client repeats a call whose reply it missed.
    for _ in range(2):
        RpcRunner.update_service(handle, "my-web", version, mode, False)

    processes.until_gone(old_replica)
    until_equal(lambda: record(handle, "my-web")["active_versions"], [version])
    assert fetch(endpoint) == "new"
    assert RpcRunner.add_version(handle, "my-web") == version + 1


def test_a_failed_update_says_why_and_changes_nothing(headlet, handle):
    endpoint = deploy(headlet, "web", web_server("old"))
    with pytest.raises(exceptions.SkyletInternalError, match="unknown"):
        RpcRunner.update_service(handle, "unknown", 2, serve_utils.UpdateMode.ROLLING, False)
    with pytest.raises(exceptions.SkyletInternalError, match=r"task_v2\.yaml"):
        RpcRunner.update_service(
            handle, "web", RpcRunner.add_version(handle, "web"), serve_utils.UpdateMode.ROLLING, False
        )
    assert (record(handle, "web")["active_versions"], fetch(endpoint)) == ([1], "old")
    assert RpcRunner.add_version(handle, "unknown") == 1


def test_waiting_for_registration_gives_the_balancers_port(headlet, handle):
    with ThreadPoolExecutor(1) as background:
        port = background.submit(RpcRunner.wait_service_registration, handle, "web", 1, False)
        deploy(headlet, "web", web_server("hello"))
        assert fetch(f"http://127.0.0.1:{port.result(DEADLINE)}") == "hello"


def test_a_terminated_replica_is_replaced(headlet, handle):
    deploy(headlet, "web", web_server("hello"))
    first = headlet.announced("hello")
    assert "Replica 1 of service 'web'" in RpcRunner.terminate_replica(handle, "web", 1, False)
    processes.until_gone(first)
    until_equal(lambda: ready(handle, "web", "replica_id"), [2])
    for name, replica_id in (("web", 9), ("unknown", 1)):
        with pytest.raises(exceptions.SkyletInternalError, match=name):
            RpcRunner.terminate_replica(handle, name, replica_id, False)


def test_services_are_chosen_by_patterns(headlet, handle):
    for name in ("web-a", "web-b", "other"):
        deploy(headlet, name, web_server(name))
    deploy(headlet, "web-pool", POOL)
    replicas = [headlet.announced(name) for name in ("web-a", "web-b")]
    assert names(handle, ["web-?"]) == ["web-a", "web-b"]
    assert names(handle, ["web", "other"]) == ["other"]

    assert RpcRunner.terminate_services(handle, ["unknown"], False, False) == "No service to terminate."
    assert "'web-a', 'web-b'" in RpcRunner.terminate_services(handle, ["web-*"], False, False)
    until_equal(lambda: names(handle), ["other"])
    assert not any(map(processes.alive, replicas))

    assert "'other'" in RpcRunner.terminate_services(handle, None, False, False)
    until_equal(lambda: names(handle), [])
    assert names(handle, pool=True) == ["web-pool"]


def test_a_pool_with_an_unfinished_job_is_not_terminated(headlet, handle):
    for name in ("busy", "idle"):
        deploy(headlet, name, POOL)
    job_id = headlet.submit_native("--pool", "busy", "-c", shell_wait_at("end"))
    *refusals, outcome = RpcRunner.terminate_services(handle, None, False, True).splitlines()
    assert "busy" in "".join(refusals)
    assert outcome == "Pool 'idle' is scheduled to be terminated."
    until_equal(lambda: names(handle, pool=True), ["busy"])

    headlet.open_gate("end")
    headlet.cli("wait", job_id)
    assert "'busy' is scheduled" in RpcRunner.terminate_services(handle, ["busy"], False, True)
    until_equal(lambda: names(handle, pool=True), [])
