"""The everyday commands give the same text and exit codes under headlet as under Python's skylet, in both modes.

No plugin is loaded here, so it is the hook alone that brings headlet back after a stop.
"""

import pytest

from harness import head, text
from harness.operator import Mode, Operator
from harness.tour import Tour
from harness.waiting import side_by_side, until

AGENTS = ("skylet", "headlet")

# Each step's exit code and a part of its text, so that two equal failures do not pass.
JOB_STEPS = {
    "launch": (0, 'run: it\'s "quoted" on 2 GPUs, 0,1, in /home/sky/sky_workdir'),
    "exec that fails": (100, "failed with return code list: [7]"),
    "logs": (100, "unfinished"),
    "logs --status": (100, "FAILED"),
    "logs of no job": (102, "999"),
    "exec -d": (0, "Job submitted"),
    "exec on a GPU": (0, "GPU 0"),
    "logs --no-follow": (0, "begun"),
    "cancel": (0, "Cancelled job ID"),
    "queue": (0, "CANCELLED"),
}
POWER_STEPS = {
    "autostop": (0, "30 minutes"),
    "status -r": (0, "UP  30m"),
    "autostop --cancel": (0, "done"),
    "stop": (0, "done"),
    "start": (0, "started"),
}


@pytest.fixture(scope="module")
def operator(cloud):
    with Operator(cloud, "tourist") as operator:
        yield operator


@pytest.fixture(scope="module")
def heads(cloud, operator):
    def launch(agent):
        operator.sky(Mode.SSH, f"launch -y -c on-{agent} --gpus T4:2")
        return cloud.machines(f"on-{agent}")[0]

    heads = dict(zip(AGENTS, side_by_side(launch, AGENTS), strict=True))
    heads["headlet"].run("headlet skylet --install")
    assert {agent: head.served_by(machine) for agent, machine in heads.items()} == {agent: agent for agent in AGENTS}
    yield heads
    cloud.discard("on-")


@pytest.fixture(scope="class", params=Mode)
def tours(request, operator, heads):
    tours = {agent: Tour(operator, f"on-{agent}", heads[agent], request.param) for agent in AGENTS}
    side_by_side(Tour.play_jobs, tours.values())
    return tours


@pytest.fixture(scope="class")
def restarted(tours):
    side_by_side(Tour.play_power, tours.values())
    return tours


def compare(tours, step, code, excerpt):
    expected, actual = (tours[agent].outcomes[step] for agent in AGENTS)
    assert (expected.code, excerpt in text.plain(expected.text)) == (code, True), expected.text
    assert actual.text == expected.text
    assert actual.code == expected.code


class TestTour:
    """In order: the second mode's jobs run on machines that the first mode stopped and started."""

    @pytest.mark.parametrize("step", JOB_STEPS)
    def test_a_job_command_answers_as_under_skylet(self, tours, step):
        compare(tours, step, *JOB_STEPS[step])

    def test_only_grpc_mode_opens_tunnels(self, tours, operator):
        assert bool(operator.machine.processes("ssh", "-L")) == (tours["headlet"].mode is Mode.GRPC)

    def test_every_job_ran_without_ray(self, tours):
        tour = tours["headlet"]
        runners = head.runners(tour.head)
        assert {job: runners.get(job) for job in tour.jobs} == dict.fromkeys(tour.jobs, "headlet")

    def test_a_cancel_ends_a_child_that_left_the_session(self, tours):
        [escaped] = tours["headlet"].escaped
        until("the child is gone", lambda: not escaped.is_running())

    @pytest.mark.parametrize("step", POWER_STEPS)
    def test_a_cluster_command_answers_as_under_skylet(self, restarted, step):
        compare(restarted, step, *POWER_STEPS[step])

    def test_headlet_serves_again_after_a_stop(self, restarted):
        assert head.served_by(restarted["headlet"].head) == "headlet"


def test_giving_back_is_quiet_and_leaves_no_trace(operator, heads):
    machine = heads["headlet"]
    said = machine.run("headlet skylet --give-back")

    assert [line for line in said.splitlines() if not line.startswith("headlet: ")] == []
    assert [*machine.runtime_changes.rglob("*headlet_*"), *(machine.home / ".sky").rglob("headlet*")] == []
    until("Python's skylet serves", lambda: head.served_by(machine) == "skylet")
    until("headlet's processes are gone", lambda: not head.headlet_processes(machine))
    assert "answer 42" in operator.sky(Mode.GRPC, "exec on-headlet 'echo answer $((6 * 7))'")
