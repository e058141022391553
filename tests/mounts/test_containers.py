import json
import os
import pty
import signal
from pathlib import Path

import pytest

from harness import eventually, leftovers, processes

pytestmark = pytest.mark.usefixtures("images")

COUNTS_TERMS = "trap 'echo TERM; told=1' TERM; echo up; until [ $told ]; do sleep 0.1; done; sleep 1; echo saved"


def assert_gone(user):
    assert leftovers() == []
    assert user.shell("podman ps --all --quiet") == ""


def test_setup_and_run_share_a_container_that_has_the_jobs_files_and_variables(alice, s3):
    alice.shell("mkdir code; echo mine > code/main; echo config > settings")
    alice.env["CALLERS_OWN"] = "leaked"
    alice.task("""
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
    done = alice.run(alice.words("run --secret TOKEN=t task.yaml"), code=7)
    assert done.stdout.partition("\n")[2] == "daemon\n/installed\nmine\nmine\nconfig\nit's\n$two yes t alice []\n"
    output = Path(alice.status(1)["cwd"], "output")
    assert (output.read_text(), output.stat().st_uid) == ("out\n", alice.ids["user"])
    assert s3.files() == {"model": "sent\n"}
    assert (alice.state / "storage/kept/file").read_text() == "kept\n"
    assert not (alice.home / ".config/settings").exists()
    assert_gone(alice)


def test_a_command_gets_its_input_and_needs_no_bash_and_none_means_the_host(alice):
    assert alice("run --image tiny --stdin -- cat", input="fed") == "fed"
    alice.task("resources: {image_id: 'docker:tiny'}\nsetup: echo one\nrun: '[ -e /usr/bin/podman ] && echo host; :'")
    assert alice("run task.yaml") == "one"
    assert alice("run --image none task.yaml") == "one\nhost"
    alice("run --image tiny --setup 'exit 3' -- true", code=3)
    assert alice.status(4)["state"] == "failed_setup"
    assert "--image none" in alice("run --image localhost:1/absent -- true", code=1)
    assert_gone(alice)


@pytest.mark.parametrize("mode", ["auto", "tree", "group", "main"])
def test_term_reaches_the_program_once_and_no_secret_is_in_any_arguments(alice, mode):
    (alice.directory / "train").write_text(COUNTS_TERMS)
    alice.task("resources: {image_id: 'docker:tools'}\nrun: sh train 2>/dev/null; sleep 0")
    job = alice(f"submit --kill-mode {mode} --secret TOKEN=hunter2-of-job task.yaml")
    alice.await_log(job, "up")
    assert [line for _, _, line in processes() if "hunter2-of-job" in line] == []
    alice(f"cancel {job}")
    assert alice(f"logs {job}") == "up\nTERM\nsaved"
    assert alice.status(job)["reason"] == "cancelled"
    assert_gone(alice)


def test_a_trainer_saves_through_a_filter_and_its_script_does_not_go_on(alice):
    (alice.directory / "train").write_text(COUNTS_TERMS)
    job = alice("submit --image tools -c 'sh train 2>/dev/null | cat; echo over'")
    alice.await_log(job, "up")
    alice(f"cancel {job}")
    assert alice(f"logs {job}") == "up\nTERM\nsaved"
    assert_gone(alice)


def test_work_that_a_script_only_starts_is_waited_for(alice):
    assert alice("run --image tiny -c '(sleep 1; echo done; exit 3) &'", code=3).startswith("done")
    (alice.directory / "launch.sh").write_text("(sleep 1; echo done) &\n")
    assert alice("run --image tiny -- sh launch.sh") == "done"
    assert_gone(alice)


def test_a_warning_and_then_kill_reach_a_program_that_ignores_term(alice):
    script = "trap '' TERM; trap 'echo warned' USR1; while :; do sleep 0.1; done"
    assert "warned" in alice(f'run --image tiny --timeout 8s --warn USR1@2s --grace 1s -c "{script}"', code=137)
    assert_gone(alice)


def test_leftovers_get_term_or_are_waited_for(alice):
    daemon = "setsid sh -c \\\"trap 'echo ended; exit' TERM; touch /up; sleep 3 & wait; echo done\\\" &"
    script = f'-c "{daemon} until [ -e /up ]; do sleep 0.05; done"'
    assert alice(f"run --image tiny {script.replace('sleep 3', 'sleep 300')}") == "ended"
    assert alice(f"run --image tiny --leftovers wait {script}") == "done"
    assert_gone(alice)


@pytest.mark.parametrize("victims", [["worker"], ["agent", "worker"], ["step"], ["podman"], ["conmon"], ["attendant"]])
def test_the_container_is_gone_when_the_job_is_final_whatever_was_killed(alice, victims):
    job = alice("submit --image tiny --grace 2s -c 'echo up; sleep 300'")
    alice.await_log(job, "up")
    status = alice.status(job)
    pids = {
        "worker": [status["worker_pid"]],
        "agent": [json.loads(alice("info --json"))["pid"]],
        "step": [status["pid"]],
        "podman": [pid for pid, _, line in processes() if line.startswith("podman --cgroup-manager")],
        "conmon": [pid for pid, name, _ in processes() if name == "conmon"],
        "attendant": [pid for pid, name, _ in processes() if name == "headlet-attend"],
    }
    for victim in victims:
        assert pids[victim]
        for pid in pids[victim]:
            os.kill(pid, signal.SIGKILL)
    assert alice.wait(job)["state"] == "failed"
    assert_gone(alice)


def test_a_job_is_not_final_while_its_container_cannot_be_removed(alice):
    alice.shell("""mkdir bin; touch broken; cat > bin/podman <<END; chmod +x bin/podman
#!/bin/sh
[ "\\$2" = rm ] && [ -e $PWD/broken ] && echo away >&2 && exit 1
exec /usr/bin/podman "\\$@"
END""")
    alice.env["PATH"] = f"{alice.directory}/bin:{alice.env['PATH']}"
    job = alice("submit --image tiny -c :")
    eventually(lambda: alice(f"logs {job}").count("cannot remove the container") == 2)
    assert alice.status(job)["ended_at"] is None
    (alice.directory / "broken").unlink()
    assert alice.wait(job)["state"] == "succeeded"
    assert_gone(alice)


def test_one_jobs_end_does_not_disturb_anothers_container(alice):
    alice.shell("podman system migrate")
    jobs = []
    for name in "ab":
        jobs.append(alice(f"submit --image tiny -c 'echo up; until [ -e {name} ]; do sleep 0.05; done; echo over'"))
        alice.await_log(jobs[-1], "up")
    for name, job in zip("ab", jobs, strict=True):
        (alice.directory / name).touch()
        assert (alice.wait(job)["state"], alice(f"logs {job}")) == ("succeeded", "up\nover")
    assert_gone(alice)


def test_it_has_only_its_own_gpus(alice):
    device = {"hostPath": "/dev/null", "options": ["bind"]}
    cards = [
        {"name": str(index), "containerEdits": {"mounts": [{**device, "containerPath": f"/dev/gpu{index}"}]}}
        for index in range(3)
    ]
    Path("/etc/cdi").mkdir(exist_ok=True)
    Path("/etc/cdi/gpus.json").write_text(
        json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": cards})
    )
    alice.env["HEADLET_GPUS"] = "0-2"
    alice.await_log(alice("submit --gpus 1 -c 'echo up; sleep 300'"), "up")
    look = "-c 'echo /dev/gpu* [$CUDA_VISIBLE_DEVICES]'"
    assert alice(f"run --image tiny --gpus 2 {look}") == "/dev/gpu1 /dev/gpu2 [0,1]"
    assert alice(f"run --image tiny {look}") == "/dev/gpu* []"


def test_a_shell_on_a_terminal(alice):
    ours, theirs = pty.openpty()
    job = alice("submit --tty --image tools -- bash")
    attach = alice.start(f"attach {job}", stdin=theirs, stdout=theirs, stderr=theirs)
    alice.await_log(job, "#")
    os.write(ours, b"echo on-$(tty)\n")
    alice.await_log(job, "on-/dev/pts/")
    os.write(ours, b"echo reads-$((1 + 1)); read; read; echo goes-on-$((1 + 1))\n")
    alice.await_log(job, "reads-2")
    # The engine's keys for leaving, and then Ctrl-S.
    for keys, echo in [(b"\x10", "^P"), (b"\x11", "^P"), (b"\n\x13\n", "goes-on-2")]:
        os.write(ours, keys)
        alice.await_log(job, echo)
    alice(f"cancel {job}")
    assert alice.status(job)["reason"] == "cancelled"
    attach.wait(60)
    assert_gone(alice)


def test_on_a_shared_agent_a_container_has_no_right_that_its_user_lacks(shared):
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
    assert_gone(alice)
