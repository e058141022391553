import re
import sys

import pytest

TORCHRUN = "torchrun --nproc-per-node 2 train.py"
ACCELERATE = "accelerate launch --cpu --num_processes 1"
UV = f"uv run --offline --no-project --python {sys.executable}"
CONDA = f"conda run --prefix {sys.prefix}"


def test_output_shows_while_it_trains_and_outlasts_a_kill(headlet):
    job = headlet("submit -- python train.py")
    headlet.eventually(job, lambda: headlet(f"logs {job}") == "training")
    headlet(f"cancel --force {job}")
    assert headlet(f"logs {job}") == "training"


@pytest.mark.parametrize(
    "work",
    [
        "-- python train.py",
        "-- python train.py --spawn",
        "task.yaml",
        "-c 'python train.py 2>&1 | tee copy.log; touch over'",
        "-- bash launch.sh",
        f"-- {ACCELERATE} train.py",
        f"-- {UV} train.py",
        f"-- {CONDA} python train.py",
    ],
)
def test_a_trainer_with_loader_workers_saves_on_a_cancel(headlet, work):
    (headlet.root / "task.yaml").write_text("setup: echo ready\nrun: |\n  python train.py\n  touch over\n")
    (headlet.root / "launch.sh").write_text("nohup python train.py &\n")
    job = headlet(f"submit {work}")
    headlet.await_training(job)

    headlet(f"cancel {job}")

    assert "rank 0 saved after SIGTERM\n" in headlet(f"logs {job}") + "\n"
    assert (headlet.root / "checkpoint.0.pt").exists()
    assert not (headlet.root / "over").exists()
    assert "KILL" not in headlet.status(job)["reason"]
    assert headlet.job_processes() == []


@pytest.mark.parametrize("work", [f"-- {TORCHRUN}", f"-c '{CONDA} {UV} {TORCHRUN} | tee copy.log'"])
@pytest.mark.parametrize("signal", ["SIGTERM", "SIGUSR1"])
def test_the_ranks_of_torchrun_get_one_signal_each(headlet, work, signal):
    job = headlet(f"submit --gpus 1 --timeout 9h --warn USR1@1h {work}")
    headlet.await_training(job, ranks=2)

    headlet(f"cancel {job}" if signal == "SIGTERM" else f"edit {job} --timeout 1h1s")
    headlet(f"wait {job}", code=None)

    saved = re.findall(r"rank (\d) saved after ((?:SIG[A-Z0-9]+ ?)+)", headlet(f"logs {job}"))
    assert sorted(saved) == [("0", signal), ("1", signal)]
    assert headlet.job_processes() == []


def test_a_cancelled_run_is_resumed_by_the_next(headlet):
    job = headlet("submit -- python train.py --finish")
    headlet.await_training(job)
    headlet(f"cancel {job}")
    assert re.fullmatch(r"resumed at step [1-9]\d*", headlet("run -- python train.py --finish"))


def test_a_preempted_trainer_saves_and_resumes(headlet):
    job = headlet(f"submit --preemptible --gpus 2 -- {UV} {ACCELERATE} train.py --finish")
    headlet.await_training(job)
    headlet("run --gpus 1 -- true")
    headlet(f"wait {job}")
    assert re.search(r"saved after SIGTERM\n(.*\n)*resumed at step [1-9]", headlet(f"logs {job}"))


def test_two_torchrun_jobs_have_a_port_each(headlet):
    jobs = [headlet(f"submit --gpus 1 -- {TORCHRUN}") for _ in range(2)]
    ports = []
    for job in jobs:
        headlet.await_training(job, ranks=2)
        ports.append(set(re.findall(rf"job {job} has 2 ranks on port (\d+)", headlet(f"logs {job}"))))
    assert [len(own) for own in ports] == [1, 1]
    assert ports[0] != ports[1]
    assert {"29500"} in ports


def test_a_warning_lets_it_save_and_go_on_in_the_next_attempt(headlet):
    options = "--timeout 9h --warn USR1@1h --retries 1 --retry-on 75 --retry-delay 0s"
    job = headlet(f"submit {options} -c 'python train.py --finish | tee -a copy.log; exit $PIPESTATUS'")
    headlet.await_training(job)
    headlet("pause")
    headlet(f"edit {job} --timeout 1h1s")
    headlet.eventually(job, lambda: headlet.status(job)["state"] == "pending")
    headlet(f"edit {job} --timeout 9h")
    headlet("resume")
    headlet(f"wait {job}")
    assert re.fullmatch(r"training\nrank 0 saved after SIGUSR1\nresumed at step [1-9]\d*", headlet(f"logs {job}"))


def test_a_time_limit_lets_it_save_and_go_on_in_the_next_attempt(headlet):
    job = headlet("submit --retries 1 --retry-on timeout --retry-delay 0s -- python train.py --finish")
    headlet.await_training(job)
    headlet("pause")
    headlet(f"edit {job} --timeout 1s")
    headlet.eventually(job, lambda: headlet.status(job)["state"] == "pending")
    headlet(f"edit {job} --timeout none")
    headlet("resume")
    headlet(f"wait {job}")
    assert re.fullmatch(r"training\nrank 0 saved after SIGTERM\nresumed at step [1-9]\d*", headlet(f"logs {job}"))
    assert [attempt["state"] for attempt in headlet.status(job)["attempts"]] == ["timed_out", "succeeded"]
