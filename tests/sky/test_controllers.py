"""Managed jobs and services, with headlet put on the controllers and on their workers by the plugin."""

import re

import pytest

from harness import head, text
from harness.operator import Mode
from harness.waiting import until

MODE = Mode.GRPC

# It ends when the test lets it.
WAITING_JOB = "echo began on $(hostname) | tee ~/began; until [ -e ~/release ]; do sleep 0.1; done"

SERVICE = {
    "service": {"readiness_probe": "/", "replicas": 1},
    "resources": {"ports": 8080},
    "run": "echo hello from a replica > index.html; exec ~/skypilot-runtime/bin/python -m http.server 8080",
}


def worker_of(cloud, job):
    """Once the job's command runs on it."""
    [worker] = until(f"{job} has a worker", lambda: cloud.machines(f"{job}-"))
    worker.until_written("began")
    return worker


def until_state(operator, job, state):
    """Returns the job's row."""

    def row_in_state():
        row = text.row(operator.sky(MODE, "jobs queue"), job)
        return row if state in row else None

    return until(f"{job} is {state}", row_in_state, interval=1)


def assert_ran_natively(worker):
    assert head.served_by(worker) == "headlet"
    assert head.runners(worker) == {1: "headlet"}


class TestManagedJobs:
    """In order: the jobs share a controller, which the last test kills."""

    @pytest.fixture(scope="class")
    @staticmethod
    def jobs(cloud, operator):
        names = ("recovered", "cancelled", "orphaned")
        yield {name: text.job_id(operator.sky(MODE, f"jobs launch -y -d -n {name} '{WAITING_JOB}'")) for name in names}
        cloud.discard("sky-jobs-controller")

    @pytest.fixture
    def controller(self, cloud, jobs):
        return cloud.machines("sky-jobs-controller")[0]

    def test_headlet_serves_the_controller_and_its_workers(self, cloud, jobs, controller):
        assert head.served_by(controller) == "headlet"
        for job in jobs:
            assert_ran_natively(worker_of(cloud, job))

    def test_the_queue_lists_the_jobs_in_both_modes(self, operator, jobs):
        for job in jobs:
            until_state(operator, job, "RUNNING")
        listing = operator.sky(Mode.SSH, "jobs queue")
        assert [job for job in jobs if "RUNNING" not in text.row(listing, job)] == [], listing

    def test_a_running_job_has_logs(self, cloud, operator, jobs):
        logs = operator.sky(MODE, f"jobs logs --no-follow {jobs['cancelled']}")
        assert f"began on {worker_of(cloud, 'cancelled').name}" in logs

    def test_a_cancel_deletes_the_worker(self, cloud, operator, jobs):
        operator.sky(MODE, f"jobs cancel -y {jobs['cancelled']}")
        until("its worker is deleted", lambda: not cloud.clusters("cancelled-"))
        until_state(operator, "cancelled", "CANCELLED")

    def test_a_job_whose_worker_is_lost_succeeds_on_another(self, cloud, operator, jobs):
        worker_of(cloud, "recovered")
        cloud.discard("recovered-")

        replacement = worker_of(cloud, "recovered")
        assert_ran_natively(replacement)
        until_state(operator, "recovered", "RUNNING")
        replacement.write("release", "")
        until("its worker is deleted", lambda: not cloud.clusters("recovered-"))
        # The count of recoveries proves nothing: SkyPilot leaves out one that began with a tunnel's timeout.
        until_state(operator, "recovered", "SUCCEEDED")

    def test_a_killed_controller_fails_its_job(self, cloud, operator, controller):
        worker_of(cloud, "orphaned")
        processes = controller.processes("-msky.jobs.controller")
        assert processes
        for process in processes:
            process.kill()

        # No command is given meanwhile, so only headlet's timer can have noticed.
        until("its worker is deleted", lambda: not cloud.clusters("orphaned-"))
        until_state(operator, "orphaned", "FAILED_CONTROLLER")
        assert head.served_by(controller) == "headlet"


def test_a_service_comes_up_answers_and_goes_down(cloud, operator):
    operator.write_yaml("service.yaml", SERVICE)
    endpoint = re.search(r"Endpoint URL: (\S+)", text.plain(operator.sky(MODE, "serve up -y -n web service.yaml")))[1]
    [controller] = cloud.machines("sky-serve-controller")

    # The limit is for SkyPilot's load balancer, which never answers a request that it retried as the replica came up.
    ask = f"curl -sS --max-time 2 {endpoint}"
    until("it answers", lambda: "a replica" in operator.machine.attempt(ask).text, interval=1)
    assert "READY" in text.row(operator.sky(MODE, "serve status"), "web")
    assert head.served_by(controller) == "headlet"
    assert_ran_natively(*cloud.machines("web-"))

    operator.sky(MODE, "serve down -y web")
    until("its replica is deleted", lambda: not cloud.clusters("web-"))
    until("it is not listed", lambda: "No existing services" in operator.sky(MODE, "serve status"), interval=1)
    cloud.discard("sky-serve-controller")
