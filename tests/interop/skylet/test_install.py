"""`headlet skylet --install`, and what SkyPilot does when headlet fails it."""

import shutil

import pytest

from harness import network, processes
from harness.programs import SUCCEEDS
from harness.runtime import HEADLET, NEW, NIGHTLY
from skylet.handover import until_python_serves


@pytest.mark.per_release
def test_it_comes_back_at_each_start_until_it_is_given_back(node):
    network.allow_time_wait()
    node.cli("skylet", "--install", "--cpus", "3")
    first = node.server()
    node.cli("skylet", "--install", "--cpus", "3")
    node.attempt_skylet()
    assert node.server() == first

    # As after `sky stop`, and then with an upgraded runtime.
    node.cli("shutdown")
    node.attempt_skylet()
    assert node.served_by() == "headlet"
    assert "3 CPUs" in node.cli("info").stdout
    node.ssh.submit(SUCCEEDS, until="SUCCEEDED")

    given_back = node.cli("skylet", "--give-back")
    assert (given_back.stdout, given_back.stderr) == ("", "headlet: Python's skylet has the node again\n")
    until_python_serves(node)
    assert (node.hook_files(), (node.sky / "headlet").exists()) == ([], False)
    processes.until_gone(*processes.mentioning("headlet"))


@pytest.mark.skipif(not NEW, reason="the hook is the same for every release")
@pytest.mark.parametrize("replacement", [None, "#!/bin/sh\nexit 0\n", "not a program"], ids=["gone", "mute", "garbage"])
def test_skypilot_works_as_before_if_the_program_fails(node, replacement):
    program = node.home / "headlet"
    shutil.copy(HEADLET, program)
    node.run([str(program), "skylet", "--install", "--later"])
    assert node.server() is None
    if replacement:
        program.write_text(replacement)
    else:
        program.unlink()
    node.attempt_skylet()
    until_python_serves(node)
    node.ssh.submit(SUCCEEDS, until="SUCCEEDED")


@pytest.mark.per_release
@pytest.mark.skipif(not NIGHTLY, reason="older servers assign no port")
def test_an_assigned_port_is_kept_from_hand_to_hand(node):
    network.allow_time_wait()

    def listener():
        return set(processes.listening(47001).values())

    node.run(["env", "SKYPILOT_SKYLET_PORT=47001", HEADLET, "skylet", "--detach"])
    assert listener() == {int((node.sky / "skylet_pid").read_text())}
    # An operator's shell does not have the variable.
    node.cli("skylet", "--give-back")
    assert (node.sky / "skylet_port").read_text() == "47001"
    node.cli("skylet", "--install")
    assert listener() == {int((node.sky / "skylet_pid").read_text())}
