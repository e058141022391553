"""The unit, logouts and reboots, for a user who is not root."""

import pytest

from machine import eventually, is_alive, start_job

UNIT = "systemctl --user --quiet"


@pytest.fixture(scope="module", autouse=True)
def _booted(machine):
    machine.boot()
    machine.root("echo KillUserProcesses=yes >>/etc/systemd/logind.conf; systemctl restart systemd-logind")


@pytest.fixture
def unit(machine):
    machine.root("loginctl enable-linger user")
    machine.user(f"{UNIT} enable --now headlet")
    yield
    machine.user("headlet cancel --all --force")


def main_pid(machine):
    return int(machine.user(f"{UNIT} show --value -p MainPID headlet"))


def test_doctor_warns_of_a_logout_that_really_ends_jobs(machine):
    said = machine.user("headlet submit -c 'exec sleep 3000'; headlet doctor")
    assert "KillUserProcesses" in said
    assert "loginctl enable-linger" in said
    eventually("logind to end it all", lambda: machine.root("pgrep -u user 'headlet|sleep'", code=None) == "")

    said = machine.user(f"{UNIT} start headlet; headlet doctor")
    assert "jobs end with your last login" in said
    assert "loginctl enable-linger" in said


@pytest.mark.usefixtures("unit")
def test_jobs_have_cgroups_and_outlive_logouts_and_restarts(machine):
    assert "jobs go on when you log out" in machine.user("headlet doctor")
    assert machine.json("info")["containment"] == "cgroup"
    job, pid = start_job(machine)
    before = main_pid(machine)

    machine.user(f"{UNIT} restart headlet")

    assert before != main_pid(machine) == machine.json("info")["pid"]
    assert machine.json(f"status {job}")["state"] == "running"
    assert is_alive(machine, pid)
    machine.user(f"headlet cancel {job}")
    assert not is_alive(machine, pid)


@pytest.mark.usefixtures("unit")
def test_a_command_never_takes_the_lock_from_the_unit(machine):
    poll = "until [ -e done ]; do headlet queue >/dev/null || touch failed; touch polled; done"
    await_poll = "rm -f polled; until [ -e polled ]; do sleep 0.1; done"
    kill = f"kill -9 $({UNIT} show --value -p MainPID headlet); {await_poll}; {await_poll}"
    machine.user(f"({poll}) & {await_poll}; for turn in 1 2 3; do {kill}; done; touch done; wait; ! test -e failed")
    assert main_pid(machine) == machine.json("info")["pid"]


@pytest.mark.usefixtures("unit")
@pytest.mark.parametrize("stop", ["headlet shutdown", f"{UNIT} stop headlet"])
def test_a_command_starts_the_unit_again(machine, stop):
    assert machine.user(f"{stop}; env -i HOME=$HOME PATH=$PATH headlet run -- echo ran").endswith("ran")
    assert main_pid(machine) == machine.json("info")["pid"]


@pytest.mark.usefixtures("unit")
def test_a_command_says_why_the_units_agent_cannot_start(machine):
    settings = ".config/headlet/config.toml"
    machine.user(f"headlet shutdown; mkdir -p .config/headlet; echo 'cpus = [' >{settings}")
    said = machine.user("headlet queue 2>&1", code=None)
    machine.user(f"rm {settings}; headlet queue")
    assert "outside systemd's headlet.service" in said
    assert "config.toml" in said
    assert main_pid(machine) == machine.json("info")["pid"]


@pytest.mark.usefixtures("unit")
def test_a_reboot_lets_a_job_save_and_the_queue_go_on(machine):
    saving = 'trap "sleep 3; echo saved >checkpoint; exit" TERM; touch training; sleep 3000 & wait'
    job, _ = start_job(machine, saving, "--grace 60s")
    queued = machine.user(f"headlet submit --after-any {job} -- touch next")
    machine.user("until [ -e training ]; do sleep 0.1; done")

    machine.reboot()

    # Nobody has logged in.
    machine.root("until [ -e ~user/next ]; do sleep 0.1; done")
    assert machine.user("cat checkpoint") == "saved"
    assert machine.json(f"status {job}")["state"] == "lost"
    machine.user(f"headlet wait {queued}")
