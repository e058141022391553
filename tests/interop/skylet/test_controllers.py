"""On a controller node, headlet has SkyPilot's own Python answer for managed jobs and services, and tend them."""

import json

import grpc
import pytest
from sky.schemas.generated import servev1_pb2

from harness import processes
from harness.programs import generated, stand_in
from harness.runtime import NIGHTLY
from harness.waiting import DEADLINE, until, until_equal
from skylet.test_strays import start_stray

MANAGED = "spot_jobs.db"


def add_managed_job(node):
    node.python(
        "from sky.jobs import state\n"
        "job_id = state.set_job_info_without_job_id('managed', 'default', 'sky jobs launch', None, None, 'alice')\n"
        "state.set_pending(job_id, 0, 'task', '1x[CPU:1+]', '{}')"
    )


def add_service(node):
    node.python(
        "from sky.serve import serve_state as state\n"
        "status = state.ServiceStatus.CONTROLLER_INIT\n"
        "assert state.add_service('web', 1, 'fixed', '1x[CPU:1+]', 'round_robin', status, False, False, 1, 'up')\n"
        "state.add_version('web')"
    )


def answer(call):
    """A client that is told UNIMPLEMENTED while Python starts would go over SSH. This one asks again."""

    def attempt():
        try:
            return [call()]
        except grpc.RpcError as error:
            return None if "not ready" in error.details() else [(error.code(), error.details())]

    return until("it answers", attempt)[0]


@pytest.mark.per_release
def test_both_services_answer_as_skylet_does(node):
    add_managed_job(node)
    add_service(node)
    client, tree = node.client, {"job_ids": {"ids": [1]}, "include_tree": True} if NIGHTLY else {}
    unknown = servev1_pb2.TerminateReplicaRequest(service_name="none", replica_id=1)
    calls = [
        lambda: client.get_managed_job_controller_version(),
        lambda: client.get_managed_job_table(accessible_workspaces={"workspaces": ["default"]}, **tree),
        lambda: client.get_all_managed_job_ids_by_name(job_name="managed"),
        lambda: client.cancel_managed_jobs(),
        lambda: client.skylet.terminate_replica(unknown, timeout=DEADLINE),
        lambda: client.skylet.terminate_services(servev1_pb2.TerminateServicesRequest(pool=True), timeout=DEADLINE),
    ]

    def answers():
        return [answer(call) for call in calls]

    node.start_skylet()
    expected = answers()
    assert [job.job_name for job in expected[1].jobs] == ["managed"]
    node.start_headlet()
    node.submit_native("--", "true")
    assert answers() == expected


def test_empty_controller_databases_are_no_sign(node):
    # Skylet's timers make these on every node.
    node.python(
        "from sky.jobs import state; from sky.serve import serve_state\n"
        "state.get_num_alive_jobs(); serve_state.get_services()"
    )
    assert (node.sky / MANAGED).exists()
    assert (node.sky / "serve/services.db").exists()
    node.start_headlet()
    node.grpc.submit(generated("true"), until="SUCCEEDED")


def test_a_controllers_jobs_stay_on_ray_and_what_they_started_is_never_swept(headlet):
    headlet.describe_cluster("sky-jobs-controller-1a2b3c4d-1a2b3c4d")
    job_id = headlet.grpc.submit(stand_in("job.start(); job.wait_at('never')"), until="RUNNING")
    controller = start_stray(headlet, job_id)
    headlet.cli("cancel", headlet.twin(job_id)["id"])
    assert processes.alive(controller)
    headlet.cli("pause")
    assert "controller" in headlet.twin(headlet.grpc.submit(generated("true")))["labels"]["skypilot.why_ray"]


def test_the_events_run_on_the_ticker_and_notice_a_dead_controller(node):
    add_service(node)
    node.sql("UPDATE services SET controller_pid = 999999, status = 'READY'", database="serve/services.db")
    node.env |= {"SKYPILOT_POD_CPU_CORE_LIMIT": "4", "HEADLET_SKYPILOT_EVENTS_EVERY": "1s"}
    node.start_headlet()

    def event():
        events = json.loads(node.cli("info", "--json").stdout)["events"]
        return next(each for each in events if each["name"] == "skypilot-controller")

    until("they have run", lambda: event()["runs"] > 1, interval=0.2)
    assert event()["last_error"] is None
    assert node.sql("SELECT status FROM services", database="serve/services.db")[0][0] == "CONTROLLER_FAILED"
    assert (node.sky / "_internal_k8s_pod_cpu").read_text() == "4"


def test_a_live_managed_job_keeps_the_node_up(node):
    add_managed_job(node)
    node.sql("UPDATE job_info SET schedule_state = 'ALIVE'", database=MANAGED)
    node.record_cloud_calls()
    node.start_headlet()
    node.grpc.set_autostop(0)

    def autostop():
        return json.loads(node.cli("info", "--json").stdout)["autostop"]

    until("the rule is in force", lambda: autostop()["rule"])
    assert autostop()["kept_awake_by"]
    assert not node.grpc.is_autostopping()
    node.sql("UPDATE job_info SET schedule_state = 'DONE'", database=MANAGED)
    until_equal(node.grpc.is_autostopping, True)
