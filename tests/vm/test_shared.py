"""The system unit, and the kernel's limits."""

import pytest

from machine import eventually, is_alive, start_job

# It holds all that it reads, since there is no line's end.
HOLD = "(head -c {} /dev/zero; sleep 3000) | tail"


@pytest.fixture(scope="module", autouse=True)
def _booted(machine):
    machine.boot()
    machine.root("useradd --create-home --shell /bin/bash other")
    machine.root("mkdir /etc/headlet; echo 'cpus = 8' >/etc/headlet/config.toml")
    machine.root("systemctl --quiet enable --now headlet-shared")


@pytest.fixture(autouse=True)
def _emptied(machine):
    yield
    machine.root("/usr/local/bin/headlet cancel --everyone --force")


def test_the_kernel_ends_a_job_at_its_memory_and_no_other(machine):
    assert "the kernel limits" in machine.user("headlet doctor")
    neighbour, pid = start_job(machine, HOLD.format("30M"), "--memory 50MB")

    three = f"for turn in 1 2 3; do {HOLD.format('30M')} & done; wait"
    said = machine.user(f"headlet run --memory 50MB --cleanup 'touch cleaned' -c '{three}'", 137, "other")

    assert "memory limit of 50 MiB" in said
    assert machine.root("stat -c %U ~other/cleaned") == "other"
    assert is_alive(machine, pid)
    assert machine.json(f"status {neighbour}")["state"] == "running"


def test_files_that_a_job_reads_and_writes_are_not_held_against_it(machine):
    machine.user("headlet run --memory 20MB -c 'dd if=/dev/zero of=big bs=1M count=60; cat big >/dev/null; rm big'")


def test_many_processes_take_no_more_than_their_jobs_share(machine):
    spin = 'for turn in $(seq {}); do timeout 600 sh -c "while :; do :; done" & done; touch {}; wait'
    pids = [start_job(machine, spin.format(count, count), "--cpus 1")[1] for count in (1, 6)]
    machine.user("until [ -e 1 -a -e 6 ]; do sleep 0.1; done")

    def used():
        read = "awk '/usage_usec/ {{print $2}}' /sys/fs/cgroup$(cut -d: -f3 /proc/{}/cgroup)/cpu.stat"
        return [int(line) for line in machine.root("; ".join(map(read.format, pids))).split()]

    before = used()
    eventually("CPU time to be used", lambda: sum(used()) - sum(before) > 4e6)
    modest, greedy = (now - then for now, then in zip(used(), before, strict=True))
    assert greedy < 2 * modest


def test_a_job_cannot_lift_its_limit_or_leave_its_group(machine):
    own = "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"
    for attempt in (f"echo max >{own}/memory.max", f"echo 0 >{own}/../worker/cgroup.procs"):
        assert "Permission denied" in machine.user(f"headlet run --memory 50MB -c '{attempt}'", 1)


def test_a_process_that_systemd_moves_out_still_counts(machine):
    machine.root("loginctl enable-linger user")
    moved = f'systemd-run --user --scope --quiet sh -c "{HOLD.format("80M")}"'
    assert "memory limit of 50 MiB" in machine.user(f"headlet run --memory 50MB -c '{moved}'", 137)


def test_jobs_and_their_limits_outlive_a_restart_of_the_unit(machine):
    job, pid = start_job(machine, f"until [ -e grow ]; do sleep 0.2; done; {HOLD.format('80M')}", "--memory 50MB")

    machine.root("systemctl restart headlet-shared")

    assert is_alive(machine, pid)
    assert machine.json("info")["enforcement"] == "cgroup"
    assert machine.user("headlet run -- id -un", name="other").endswith("other")
    machine.user(f"touch grow; headlet wait {job}", 137)
    assert "memory limit" in machine.json(f"status {job}")["reason"]


def test_a_reboot_lets_a_job_save_and_the_queue_go_on_as_its_users(machine):
    saving = 'trap "sleep 3; echo saved >checkpoint; exit" TERM; touch training; sleep 3000 & wait'
    job, _ = start_job(machine, saving, "--grace 60s")
    machine.user(f"headlet submit --after-any {job} -- touch next", name="other")
    machine.user("until [ -e training ]; do sleep 0.1; done")

    machine.reboot()

    machine.root("until [ -e ~other/next ]; do sleep 0.1; done")
    assert machine.root("stat -c %U ~other/next; cat ~user/checkpoint").split() == ["other", "saved"]


def test_a_personal_agent_gets_the_kernels_limits_too(machine):
    own = "export HEADLET_HOME=~/own HEADLET_ENFORCE=true"
    machine.root("loginctl enable-linger user")
    said = machine.user(f"{own}; headlet run --memory 50MB -c '{HOLD.format('80M')}'; headlet doctor; headlet shutdown")
    assert "memory limit of 50 MiB" in said
    assert "the kernel limits" in said
