"""Jobs that headlet runs itself, with no driver and no Ray."""

import json
import random

import psutil
import pytest

from harness import network, processes
from harness.programs import ESCAPES, generated, on_ray, shell_wait_at, shell_with_strays, stand_in
from harness.runtime import HEADLET, NEW
from harness.waiting import DEADLINE, until, until_equal
from skylet.handover import until_python_serves

ROUTES = pytest.mark.parametrize("route_name", ["grpc", "ssh"])


@pytest.fixture
def headlet(node):
    node.start_headlet("--cpus", "2", "--gpus", "0,1")
    return node


@pytest.fixture(autouse=True)
def once_unless_the_release_matters(request):
    if not NEW and not request.node.get_closest_marker("per_release"):
        pytest.skip("the new version plays it")


def until_final(node, job_id, state):
    until_equal(lambda: node.twin(job_id)["state"], state)


def holds_gpus(name):
    return f"echo {name} $CUDA_VISIBLE_DEVICES >> ~/journal; {shell_wait_at(name)}; echo {name} ends >> ~/journal"


@pytest.mark.per_release
@ROUTES
def test_a_job_runs_once_and_shows_its_own_command(headlet, route_name):
    route = getattr(headlet, route_name)
    headlet.submit_native("--cpus", "0", "--", "true")
    job_id = route.submit(generated(holds_gpus("job"), gpus=1, env={"KEY": "hunter2"}), name="train", until="RUNNING")
    twin = headlet.twin(job_id)
    assert (twin["labels"]["skypilot.runs_on"], twin["command"], twin["gpus"]) == ("headlet", holds_gpus("job"), ["0"])
    assert f"train (sky {job_id})" in headlet.cli("queue").stdout
    assert "--native" in psutil.Process(headlet.row(job_id)["pid"]).cmdline()
    assert processes.mentioning("hunter2") == []

    headlet.open_gate("job")
    until_final(headlet, job_id, "succeeded")
    assert (route.status(job_id), headlet.journal()) == ("SUCCEEDED", ["job 0", "job ends"])
    files = [path for path in headlet.home.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert files == [headlet.sky / f"sky_app/sky_job_{job_id}"]


@pytest.mark.per_release
def test_doctor_says_that_the_release_is_covered(node):
    assert " is covered" in json.loads(node.cli("doctor", "--json").stdout)["skypilot"]["finding"]


@pytest.mark.per_release
def test_any_text_reaches_the_job_exactly(headlet):
    chance = random.Random(16)
    pieces = [*"'\"\\\n\r\t{}$é😀\x7f\u2028", "\nscript = None\n", "', 'B': '", "set_status(1,", "'''", "#!/bin/bash"]
    texts = ["".join(chance.choices(pieces, k=12)) for _ in range(20)]
    write = 'printf %s "$TEXT" > ~/{}-$SKYPILOT_TASK_ID'
    ids = [headlet.grpc.submit(generated(write.format("run"), write.format("setup"), env={"TEXT": it})) for it in texts]
    for job_id, text in zip(ids, texts, strict=True):
        until_final(headlet, job_id, "succeeded")
        for step in ("setup", "run"):
            assert (headlet.home / f"{step}-sky-test_test-cluster_{job_id}").read_bytes().decode() == text


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (on_ray("true"), "not one that this headlet knows"),
        (generated("true", addresses=("10.0.0.1", "10.0.0.2")), "several nodes"),
        (lambda job: generated("true")(job._replace(id=99)), "not one that this headlet knows"),
        (generated("true", gpus=4), "4 GPUs"),
    ],
    ids=["unknown", "two-nodes", "another-id", "too-large"],
)
def test_status_says_why_a_job_is_left_to_ray(headlet, program, reason):
    headlet.cli("pause")
    twin = headlet.twin(headlet.grpc.submit(program))
    assert (twin["labels"]["skypilot.runs_on"], twin["command"]) == ("ray", "true")
    assert reason in headlet.cli("status", twin["id"]).stdout


def test_jobs_start_in_order_and_share_gpus_by_fractions(headlet):
    shares = {"a": 0.5, "b": 0.5, "c": 1, "d": 2, "e": 0}
    ids = {}
    for name, share in shares.items():
        ids[name] = headlet.grpc.submit(generated(holds_gpus(name), gpus=share))
    until_equal(lambda: sorted(headlet.journal()), ["a 0", "b 0", "c 1"])
    # The last one would fit, but waits its turn.
    assert [headlet.grpc.status(ids[name]) for name in "de"] == ["PENDING"] * 2
    for name in "abc":
        headlet.open_gate(name)
    until_equal(lambda: sorted(headlet.journal()[6:]), ["d 0,1", "e"])


@ROUTES
def test_headlet_and_ray_never_have_gpus_at_once(headlet, route_name):
    route = getattr(headlet, route_name)
    unknown = stand_in(
        "# num_gpus=1\njob.start(); job.note('ray'); job.wait_at('ray'); job.note('ray ends'); job.finish()"
    )
    route.submit(generated(holds_gpus("first"), gpus=1), until="RUNNING")
    second = route.submit(unknown)
    assert "native jobs" in headlet.twin(second)["reason"]
    last = route.submit(generated(holds_gpus("last"), gpus=1))
    headlet.open_gate("first")
    until("the last one waits for Ray", lambda: "ray" in headlet.journal())
    assert headlet.twin(last)["state"] == "pending"
    headlet.open_gate("ray")
    until_equal(headlet.journal, ["first 0", "first ends", "ray", "ray ends", "last 0"])


def test_with_no_agent_a_driver_waits_for_the_gpus_and_the_node_is_not_given_back(headlet):
    headlet.grpc.submit(generated(holds_gpus("native"), gpus=1), until="RUNNING")
    refusal = headlet.cli("skylet", "--give-back", check=False)
    assert (refusal.returncode, headlet.served_by()) == (1, "headlet")
    headlet.cli("shutdown")
    headlet.ssh.submit(stand_in("# num_gpus=1\njob.note('ray'); job.start(); job.finish()"))
    until("its driver waits for the lock", lambda: "-> FLOCK" in open("/proc/locks").read())  # noqa: SIM115
    headlet.open_gate("native")
    until_equal(headlet.journal, ["native 0", "native ends", "ray"])


@pytest.mark.per_release
@pytest.mark.parametrize("canceller", ["grpc", "ssh", "headlet", "ssh with no agent"])
def test_a_cancel_ends_the_whole_tree(headlet, canceller):
    setup = "setsid sh -c 'echo $$ > ~/daemon.pid; exec sleep 600' > /dev/null 2>&1 &"
    job_id = headlet.grpc.submit(generated(f"{shell_with_strays('job')}\necho went on >> ~/journal", setup))
    tree = [headlet.announced(name) for name in ("daemon", "job", *(f"job-{escape}" for escape in ESCAPES))]
    if canceller == "headlet":
        headlet.cli("cancel", headlet.twin(job_id)["id"])
    elif canceller == "ssh with no agent":
        headlet.cli("shutdown")
        headlet.ssh.cancel(job_id)
        processes.until_gone(*tree)
    else:
        getattr(headlet, canceller).cancel(job_id)
        until_final(headlet, job_id, "cancelled")
    assert list(filter(processes.alive, tree)) == []
    assert (headlet.ssh.status(job_id), headlet.journal()) == ("CANCELLED", [])


def test_a_cancelled_program_gets_one_term_and_what_it_says_then_is_logged(headlet):
    saves = "trap 'sleep 0.5 && echo saved; exit' TERM; echo $$ > ~/job.pid; sleep 600 & wait"
    (headlet.home / "train").write_text(saves)
    job_id = headlet.grpc.submit(generated("sh ~/train"))
    headlet.announced("job")
    headlet.ssh.cancel(job_id)
    until_final(headlet, job_id, "cancelled")
    assert " saved\n" in headlet.run_log(job_id).read_text()


def test_a_setup_is_not_saved_as_history(headlet):
    with (headlet.home / ".bashrc").open("a") as bashrc:
        bashrc.write("\nHISTFILE=~/history\n")
    (headlet.home / "history").touch()
    (headlet.home / "setup").write_text("#!/bin/bash\nexport TOKEN=hunter2\necho $TOKEN >> ~/journal\n")
    until_final(headlet, headlet.grpc.submit(generated("true", "/bin/bash -i ~/setup 2>&1")), "succeeded")
    assert headlet.journal() == ["hunter2"]
    assert "hunter2" not in (headlet.home / "history").read_text()


def test_a_cancelled_setup_goes_no_further(headlet):
    (headlet.home / "setup").write_text("sh -c 'echo $$ > ~/setup.pid; exec sleep 600'\necho went on >> ~/journal")
    job_id = headlet.grpc.submit(generated("echo ran >> ~/journal", "/bin/bash -i ~/setup"), until="SETTING_UP")
    headlet.announced("setup")
    headlet.grpc.cancel(job_id)
    until_final(headlet, job_id, "cancelled")
    assert headlet.journal() == []


@pytest.mark.parametrize("flags", [[], ["--end-detached"]], ids=["as-skylet", "flag"])
def test_what_was_detached_outlives_a_normal_end_unless_the_flag_is_given(node, flags):
    node.start_headlet(*flags)
    daemon = "sh -c 'echo $$ > ~/{}.pid; exec sleep 600'"
    quiet = f"{daemon} > /dev/null 2>&1"
    # A child counts as attached once it has been seen twice, a second apart.
    run = f"{daemon.format('child')} &\n({quiet.format('forked')} &)\nsleep 3.5; exit 7"
    job_id = node.grpc.submit(generated(run, f"nohup {quiet.format('server')} &"))
    started = {name: node.announced(name) for name in ("server", "forked", "child")}
    until_final(node, job_id, "failed")
    assert node.twin(job_id)["exit_code"] == 7
    # Another job's cancel is no concern of theirs.
    other = node.grpc.submit(generated("sleep 600"), until="RUNNING")
    node.grpc.cancel(other)
    until_final(node, other, "cancelled")
    alive = [name for name, process in started.items() if processes.alive(process)]
    assert alive == ([] if flags else ["server", "forked"])


def test_a_killed_keeper_leaves_nothing(headlet):
    job_id = headlet.grpc.submit(generated(shell_with_strays("job").replace('trap "" TERM; ', "")))
    tree = [headlet.announced(name) for name in ("job", *(f"job-{escape}" for escape in ESCAPES))]
    psutil.Process(headlet.row(job_id)["pid"]).kill()
    until_final(headlet, job_id, "failed")
    assert list(filter(processes.alive, tree)) == []
    headlet.grpc.until(job_id, "FAILED_DRIVER")


@ROUTES
def test_jobs_that_run_or_wait_come_through_a_killed_agent(headlet, route_name):
    route = getattr(headlet, route_name)
    ids = [route.submit(generated(holds_gpus(name), gpus=2)) for name in "abc"]
    until_equal(headlet.journal, ["a 0,1"])
    for name in "abc":
        agent = headlet.server()
        agent.kill()
        processes.until_gone(agent)
        headlet.open_gate(name)
        until("the job's end has started it again", lambda: headlet.served_by() == "headlet")
        if name != "c":
            until("the next job runs", lambda name=name: f"{chr(ord(name) + 1)} 0,1" in headlet.journal())
    assert [headlet.ssh.status(job_id) for job_id in ids] == ["SUCCEEDED"] * 3
    assert headlet.journal() == [line for name in "abc" for line in (f"{name} 0,1", f"{name} ends")]


def test_the_next_command_over_ssh_starts_a_killed_agent_and_a_supervisor_may_replace_that(node):
    server = node.start_headlet()
    server.kill()
    server.wait(DEADLINE)
    job_id = node.ssh.submit(generated("true"), until="SUCCEEDED")
    assert node.twin(job_id)["labels"]["skypilot.runs_on"] == "headlet"
    assert node.start_headlet().pid == node.server().pid


def test_a_job_without_gpus_goes_on_after_a_give_back(headlet):
    network.allow_time_wait()
    job_id = headlet.grpc.submit(generated(f"{shell_wait_at('go')}; exit 5"), until="RUNNING")
    headlet.cli("skylet", "--give-back")
    until_python_serves(headlet)
    headlet.client.update_status()
    headlet.open_gate("go")
    headlet.grpc.until(job_id, "FAILED")
    assert headlet.row(job_id)["exit_codes"] == "5"
    assert not (headlet.sky / "headlet").exists()


def test_a_scripts_own_term_is_no_cancel(headlet):
    job_id = headlet.grpc.submit(generated("kill $$; echo went on >> ~/journal"), until="SUCCEEDED")
    assert (headlet.twin(job_id)["labels"]["skypilot.runs_on"], headlet.journal()) == ("headlet", ["went on"])


def test_an_agent_that_a_setup_installs_outlives_that_job_and_keeps_none_of_its_secrets(ray_head, node):
    node.cli("skylet", "--install")
    before = node.server()
    setup = f"{HEADLET} skylet --install --grace 1s && echo $$ > ~/setup.pid; sleep 600"
    job_id = node.ssh.submit(generated("true", setup, env={"KEY": "hunter2"}))
    node.announced("setup")
    after = node.server()
    assert after != before
    node.ssh.cancel(job_id)
    until_final(node, job_id, "cancelled")
    assert node.server() == after
    assert "KEY" not in after.environ()


def test_after_a_shutdown_python_starts_the_job_that_waited(headlet):
    headlet.grpc.submit(generated(holds_gpus("native"), gpus=1), until="RUNNING")
    waiting = headlet.grpc.submit(stand_in("# num_gpus=1\njob.start(); job.finish()"))
    headlet.cli("shutdown")
    headlet.open_gate("native")
    headlet.ssh.until(waiting, "SUCCEEDED")


def test_python_gets_the_queue_if_a_killed_agent_cannot_start_again(headlet):
    headlet.cli("pause")
    waiting = headlet.grpc.submit(stand_in("job.start(); job.finish()"))
    agent = headlet.server()
    agent.kill()
    processes.until_gone(agent)
    (headlet.sky / ".sky_slurm_cluster").touch()
    headlet.ssh.is_autostopping()
    headlet.ssh.until(waiting, "SUCCEEDED")


def test_a_job_that_waited_on_ray_at_the_take_over_keeps_native_jobs_from_its_gpu(ray_head, node):
    node.start_skylet()
    first, second = (node.grpc.submit(generated(holds_gpus(name), gpus=gpus)) for name, gpus in (("a", 2), ("b", 1)))
    until("the second waits for Ray", lambda: "Waiting for" in node.run_log(second).read_text())
    node.start_headlet()
    node.open_gate("a")
    until_final(node, first, "succeeded")
    node.grpc.until(second, "RUNNING")
    last = node.grpc.submit(generated("true", gpus=1))
    assert "on Ray" in node.twin(last)["reason"]
    node.open_gate("b")
    node.grpc.until(last, "SUCCEEDED")
