"""An engine that hangs, restarts or drops output neither keeps a job's resources nor misleads its user."""

import os
import signal

import pytest

from engines import EVERY_ENGINE, assert_gone, on
from harness import eventually, processes

STUBBORN = "submit --image tiny --grace 1s -c \"trap '' TERM; echo up; sleep 300\""


def send(how, words):
    pids = [pid for pid, name, line in processes() if any(word in f"{name} {line}" for word in words)]
    assert pids
    for pid in pids:
        os.kill(pid, how)


def sleepers():
    return [line for _, _, line in processes() if line == "sleep 300 "]


def start(user, command):
    job = user(command)
    user.await_log(job, "up")
    return job


@on("podman", "podman-3", "podman-5")
@pytest.mark.parametrize("cancel", ["cancel", "cancel --force"])
def test_a_stopped_monitor_does_not_keep_a_job(user, cancel):
    job = start(user, STUBBORN)
    send(signal.SIGSTOP, ["conmon"])
    user(f"{cancel} {job}")
    assert user.status(job)["state"] == "cancelled"
    assert_gone(user)


@on("docker")
def test_a_forced_cancel_kills_a_container_whose_daemon_is_frozen(user, dockerd):
    job = start(user, STUBBORN)
    eventually(sleepers)
    with dockerd.frozen():
        user(f"cancel --force {job}", code=None)
        assert user.status(job)["ended_at"] is not None
        assert sleepers() == []
        assert "cannot remove the container" in user(f"logs {job}")
    eventually(lambda: user.shell("docker ps --all --quiet") == "")


@on("docker")
def test_a_job_that_waits_for_a_frozen_daemon_can_be_cancelled_or_goes_on_later(user, dockerd):
    with dockerd.frozen():
        cancelled, patient = user("submit --image tiny -c :"), user("submit --image tools -c :")
        eventually(lambda: sum("image inspect" in line for _, _, line in processes()) == 2)
        user(f"cancel {cancelled}")
        assert user.status(cancelled)["state"] == "cancelled"
    assert user.wait(patient)["state"] == "succeeded"
    assert_gone(user)


@on("docker")
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_job_that_a_restart_of_the_daemon_cuts_short_has_failed(user, dockerd, how):
    job = start(user, "submit --image tiny --grace 1s -c \"trap 'exit 0' TERM; touch made; echo up; sleep 300 & wait\"")
    dockerd.stop(how)
    eventually(lambda: not sleepers())
    dockerd.start()
    assert user.wait(job)["state"] == "failed"
    assert (user.directory / "made").stat().st_uid == user.ids["user"]
    assert_gone(user)


def test_a_job_whose_container_is_stopped_from_outside_has_failed_whatever_its_code(user):
    job = start(user, "submit --image tiny -c \"trap 'exit 0' TERM; echo up; sleep 300 & wait\"")
    user.shell(f"{user.program} kill --signal TERM $({user.program} ps --quiet)")
    assert user.wait(job)["state"] == "failed"
    assert "stopped from outside" in user(f"logs {job}")


@on(*EVERY_ENGINE)
def test_output_goes_on_after_its_client_is_killed_and_the_log_marks_the_gap(user):
    job = start(user, "submit --image tiny -c 'echo up; until [ -e end ]; do [ -e go ] && echo more; sleep 0.1; done'")
    send(signal.SIGKILL, [" start --attach "])
    user.await_log(job, "may be missing")
    (user.directory / "go").touch()
    user.await_log(job, "more")
    (user.directory / "end").touch()
    assert user.wait(job)["state"] == "succeeded"
    assert_gone(user)


def test_the_log_says_so_when_nothing_is_left_to_carry_output(user):
    job = start(user, "submit --image tiny -c 'echo up; until [ -e end ]; do sleep 0.1; done; echo result'")
    send(signal.SIGKILL, ["container-output"])
    send(signal.SIGKILL, [" start --attach "])
    (user.directory / "end").touch()
    user.wait(job)
    assert "may be missing" in user(f"logs {job}")
