import json
import os
import pty
import signal
from pathlib import Path

import pytest

from engines import EVERY_ENGINE, assert_gone, engine_user, on
from harness import eventually, processes

COUNTS_TERMS = "trap 'echo TERM; told=1' TERM; echo up; until [ $told ]; do sleep 0.1; done; sleep 1; echo saved"


@on(*EVERY_ENGINE)
def test_setup_and_run_share_a_container_that_has_the_jobs_files_and_variables(user, s3):
    user.shell("mkdir code; echo mine > code/main; echo config > settings")
    user.env["CALLERS_OWN"] = "leaked"
    user.task("""
        resources: {image_id: 'docker:tools'}
        workdir: code
        file_mounts:
          ~/.config/settings: settings
          /ckpt: {source: 's3://bucket'}
        volumes: {/kept: kept}
        envs: {TEXT: "it's\\n$two", PATH: /bin}
        secrets: {TOKEN: null}
        setup: |
          sudo -E touch /installed
          echo 'export FROM_SETUP=yes' >> ~/.bashrc
          (until [ -e /asked ]; do sleep 0.05; done; echo daemon; touch /answered) &
        run: |
          touch /asked; until [ -e /answered ]; do sleep 0.05; done
          ls /installed; cat main ~/sky_workdir/main ~/.config/settings
          echo "$TEXT" $FROM_SETUP $TOKEN $SKYPILOT_USER "[$CALLERS_OWN]"
          echo out > output; echo sent > /ckpt/model; echo kept > /kept/file
          exit 7
    """)
    done = user.run(user.words("run --secret TOKEN=t task.yaml"), code=7)
    assert (
        done.stdout.partition("\n")[2] == f"daemon\n/installed\nmine\nmine\nconfig\nit's\n$two yes t {user.name} []\n"
    )
    output = Path(user.status(1)["cwd"], "output")
    assert (output.read_text(), output.stat().st_uid) == ("out\n", user.ids["user"])
    assert s3.files() == {"model": "sent\n"}
    assert (user.state / "storage/kept/file").read_text() == "kept\n"
    assert not (user.home / ".config/settings").exists()
    assert_gone(user)


def test_a_command_gets_its_input_and_needs_no_bash_and_none_means_the_host(user):
    assert user("run --image tiny --stdin -- cat", input="fed") == "fed"
    user.task("resources: {image_id: 'docker:tiny'}\nsetup: echo one\nrun: '[ -e /usr/bin/podman ] && echo host; :'")
    assert user("run task.yaml") == "one"
    assert user("run --image none task.yaml") == "one\nhost"
    user("run --image tiny --setup 'exit 3' -- true", code=3)
    assert user.status(4)["state"] == "failed_setup"
    assert "--image none" in user("run --image localhost:1/absent -- true", code=1)
    assert_gone(user)


@pytest.mark.parametrize("mode", ["auto", "tree", "group", "main"])
def test_term_reaches_the_program_once_and_no_secret_is_in_any_arguments(user, mode):
    (user.directory / "train").write_text(COUNTS_TERMS)
    user.task("resources: {image_id: 'docker:tools'}\nrun: sh train 2>/dev/null; sleep 0")
    job = user(f"submit --kill-mode {mode} --secret TOKEN=hunter2-of-job task.yaml")
    user.await_log(job, "up")
    assert [line for _, _, line in processes() if "hunter2-of-job" in line] == []
    user(f"cancel {job}")
    assert user(f"logs {job}") == "up\nTERM\nsaved"
    assert user.status(job)["reason"] == "cancelled"
    assert_gone(user)


@on(*EVERY_ENGINE)
def test_a_trainer_saves_through_a_filter_and_its_script_does_not_go_on(user):
    (user.directory / "train").write_text(COUNTS_TERMS)
    job = user("submit --image tools -c 'sh train 2>/dev/null | cat; echo over'")
    user.await_log(job, "up")
    user(f"cancel {job}")
    assert user(f"logs {job}") == "up\nTERM\nsaved"
    assert_gone(user)


def test_work_that_a_script_only_starts_is_waited_for(user):
    assert user("run --image tiny -c '(sleep 1; echo done; exit 3) &'", code=3).startswith("done")
    (user.directory / "launch.sh").write_text("(sleep 1; echo done) &\n")
    assert user("run --image tiny -- sh launch.sh") == "done"
    assert_gone(user)


def test_a_warning_and_then_kill_reach_a_program_that_ignores_term(user):
    script = "trap '' TERM; trap 'echo warned' USR1; while :; do sleep 0.1; done"
    assert "warned" in user(f'run --image tiny --timeout 8s --warn USR1@2s --grace 1s -c "{script}"', code=137)
    assert_gone(user)


def test_leftovers_get_term_or_are_waited_for(user):
    daemon = "setsid sh -c \\\"trap 'echo ended; exit' TERM; touch /up; sleep 3 & wait; echo done\\\" &"
    script = f'-c "{daemon} until [ -e /up ]; do sleep 0.05; done"'
    assert user(f"run --image tiny {script.replace('sleep 3', 'sleep 300')}") == "ended"
    assert user(f"run --image tiny --leftovers wait {script}") == "done"
    assert_gone(user)


@pytest.mark.parametrize("victims", [["worker"], ["agent", "worker"], ["step"], ["client"], ["monitor"], ["attendant"]])
def test_the_container_is_gone_when_the_job_is_final_whatever_was_killed(user, victims):
    job = user("submit --image tiny --grace 2s -c 'echo up; sleep 300'")
    user.await_log(job, "up")
    status = user.status(job)
    pids = {
        "worker": [status["worker_pid"]],
        "agent": [json.loads(user("info --json"))["pid"]],
        "step": [status["pid"]],
        "client": [pid for pid, _, line in processes() if " start --attach " in line or " exec --interactive " in line],
        "monitor": [pid for pid, name, _ in processes() if name in ("conmon", "containerd-shim")],
        "attendant": [pid for pid, name, _ in processes() if name == "headlet-attend"],
    }
    for victim in victims:
        assert pids[victim]
        for pid in pids[victim]:
            os.kill(pid, signal.SIGKILL)
    assert user.wait(job)["state"] == "failed"
    assert_gone(user)


@on("podman")
def test_a_job_is_not_final_while_its_container_cannot_be_removed(user):
    user.shell("""mkdir bin; touch broken; cat > bin/podman <<END; chmod +x bin/podman
#!/bin/sh
[ "\\$2" = rm ] && [ -e $PWD/broken ] && echo away >&2 && exit 1
exec /usr/bin/podman "\\$@"
END""")
    user.env["PATH"] = f"{user.directory}/bin:{user.env['PATH']}"
    job = user("submit --image tiny -c :")
    eventually(lambda: user(f"logs {job}").count("cannot remove the container") == 2)
    assert user.status(job)["ended_at"] is None
    (user.directory / "broken").unlink()
    assert user.wait(job)["state"] == "succeeded"
    assert_gone(user)


@on("podman")
def test_one_jobs_end_does_not_disturb_anothers_container(user):
    user.shell("podman system migrate")
    jobs = []
    for name in "ab":
        jobs.append(user(f"submit --image tiny -c 'echo up; until [ -e {name} ]; do sleep 0.05; done; echo over'"))
        user.await_log(jobs[-1], "up")
    for name, job in zip("ab", jobs, strict=True):
        (user.directory / name).touch()
        assert (user.wait(job)["state"], user(f"logs {job}")) == ("succeeded", "up\nover")
    assert_gone(user)


@on("podman")
def test_it_has_only_its_own_gpus(user):
    device = {"hostPath": "/dev/null", "options": ["bind"]}
    cards = [
        {"name": str(index), "containerEdits": {"mounts": [{**device, "containerPath": f"/dev/gpu{index}"}]}}
        for index in range(3)
    ]
    Path("/etc/cdi").mkdir(exist_ok=True)
    Path("/etc/cdi/gpus.json").write_text(
        json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": cards})
    )
    user.env["HEADLET_GPUS"] = "0-2"
    user.await_log(user("submit --gpus 1 -c 'echo up; sleep 300'"), "up")
    look = "-c 'echo /dev/gpu* [$CUDA_VISIBLE_DEVICES]'"
    assert user(f"run --image tiny --gpus 2 {look}") == "/dev/gpu1 /dev/gpu2 [0,1]"
    assert user(f"run --image tiny {look}") == "/dev/gpu* []"


def test_a_shell_on_a_terminal(user):
    ours, theirs = pty.openpty()
    job = user("submit --tty --image tools -- bash")
    attach = user.start(f"attach {job}", stdin=theirs, stdout=theirs, stderr=theirs)
    user.await_log(job, "#")
    os.write(ours, b"echo on-$(tty)\n")
    user.await_log(job, "on-/dev/pts/")
    os.write(ours, b"echo reads-$((1 + 1)); read; read; echo goes-on-$((1 + 1))\n")
    user.await_log(job, "reads-2")
    # The engine's keys for leaving, and then Ctrl-S.
    for keys, echo in [(b"\x10", "^P"), (b"\x11", "^P"), (b"\n\x13\n", "goes-on-2")]:
        os.write(ours, keys)
        user.await_log(job, echo)
    user(f"cancel {job}")
    assert user.status(job)["reason"] == "cancelled"
    attach.wait(60)
    assert_gone(user)


def test_on_a_shared_agent_a_container_has_no_right_that_its_user_lacks(engines, shared):
    engines("podman")
    alice, bob = shared
    bob.shell("umask 077; echo private > /var/tmp/bobs")
    alice.shell("mkdir -p ~/.local/state/headlet-storage; ln -s /var/tmp ~/.local/state/headlet-storage/outside")
    alice.task(
        "resources: {image_id: 'docker:tiny'}\nvolumes: {/v: outside}\nrun: id -u; cat /v/bobs; echo up; sleep 300"
    )
    job = alice("submit task.yaml")
    alice.await_log(job, "up")
    assert alice(f"logs {job}") == "0\ncat: /v/bobs: Permission denied\nup"
    eventually(lambda: any(line == "sleep 300 " for _, _, line in processes()))
    owners = {Path(f"/proc/{pid}").stat().st_uid for pid, name, _ in processes() if name in ("conmon", "sleep")}
    assert owners == {alice.ids["user"]}
    alice(f"cancel {job}")
    assert_gone(engine_user("podman"))


def test_on_a_shared_agent_docker_serves_its_group_alone(engines, shared):
    engines("docker")
    member, outsider = engine_user("docker"), shared[1]
    del member.env["HEADLET_HOME"]
    outsider.env["PATH"] = member.env["PATH"]
    outsider.shell("mkdir bin; printf '#!/bin/sh\\nexit 125' > bin/podman; chmod +x bin/podman")
    for user in (member, outsider):
        user.env["PATH"] = f"{outsider.directory}/bin:{user.env['PATH']}"
    outsider.directory.chmod(0o755)
    member("run --image tiny -- touch made")
    assert (member.directory / "made").stat().st_uid == member.ids["user"]
    assert "permission denied" in outsider("run --image tiny -- touch made", code=1)
    assert_gone(member)


@on(*EVERY_ENGINE)
def test_every_byte_goes_in_and_comes_out(user):
    data = b"a\x10\x11b\x1e\x00\x1f\x1e\x00\x1f" + os.urandom(1 << 20) * 4
    (user.directory / "given").write_bytes(data)
    user.shell("seq 500000 > text; headlet run --image tiny --stdin -c 'cat > got; cat text' < given | cmp - text")
    assert (user.directory / "got").read_bytes() == data


@on("docker")
@pytest.mark.skipif(":memory:" not in Path("/proc/self/cgroup").read_text(), reason="Docker has no memory controller")
def test_docker_holds_a_job_to_its_memory(user):
    user.env["HEADLET_ENFORCE"] = "true"
    grow = "x=1234567890; for _ in {1..26}; do x=$x$x; done"
    user(f"run --image tools --memory 100M -- bash -c '{grow}'", code=137)
    assert "memory" in user.status(1)["reason"]
    assert_gone(user)
