import re

import pytest

TORCHRUN = "torchrun --nproc-per-node 2 train.py"


def test_output_shows_while_it_trains_and_outlasts_a_kill(headlet):
    job = headlet("submit -- python train.py")
    headlet.eventually(job, lambda: headlet(f"logs {job}") == "training")
    headlet(f"cancel --force {job}")
    assert headlet(f"logs {job}") == "training"


@pytest.mark.parametrize(
    "work",
    [
        "-- python train.py",
        "-c 'cd . && python train.py; echo over'",
        "task.yaml",
        "-c 'python train.py 2>&1 | tee copy.log'",
        "-- bash launch.sh",
    ],
)
def test_a_trainer_with_loader_workers_saves_on_a_cancel(headlet, work):
    (headlet.root / "task.yaml").write_text("setup: echo ready\nrun: |\n  python train.py\n  echo over\n")
    (headlet.root / "launch.sh").write_text("set -e\npython train.py | tee copy.log\n")
    job = headlet(f"submit --kill-mode main --grace 100s {work}")
    headlet.await_training(job)

    headlet(f"cancel {job}")

    assert "rank 0 saved after SIGTERM\n" in headlet(f"logs {job}") + "\n"
    assert (headlet.root / f"checkpoint.{job}.0.pt").exists()
    assert "KILL" not in headlet.status(job)["reason"]
    assert headlet.job_processes() == []


@pytest.mark.parametrize("work", [f"-- {TORCHRUN}", f"-c '{TORCHRUN} | tee copy.log'"])
def test_the_ranks_of_torchrun_get_one_term_each(headlet, work):
    headlet.env["HEADLET_KILL_MODE"] = "main"
    job = headlet(f"submit --gpus 1 --grace 100s {work}")
    headlet.await_training(job, ranks=2)

    headlet(f"cancel {job}")

    saved = re.findall(r"rank (\d) saved after ((?:SIG[A-Z0-9]+ ?)+)", headlet(f"logs {job}"))
    assert sorted(saved) == [("0", "SIGTERM"), ("1", "SIGTERM")]
    assert headlet.job_processes() == []


def test_a_warning_reaches_the_ranks_of_torchrun(headlet):
    log = headlet(f"run --gpus 1 --timeout 10m --warn USR1@9m40s -- {TORCHRUN}", code=1)
    assert "saved after SIGUSR1" in log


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
    options = "--timeout 10m --warn USR1@9m40s --retries 1 --retry-on 75 --retry-delay 0s"
    log = headlet(f"run {options} -c 'python train.py --finish | tee -a copy.log; exit $PIPESTATUS'")
    assert re.fullmatch(r"training\nrank 0 saved after SIGUSR1\nresumed at step [1-9]\d*", log)


def test_a_time_limit_lets_it_save_and_go_on_in_the_next_attempt(headlet):
    options = "--timeout 20s --kill-mode main --retries 1 --retry-on timeout --retry-delay 0s"
    log = headlet(f"run {options} -- python train.py --finish")
    assert re.fullmatch(r"training\nrank 0 saved after SIGTERM\nresumed at step [1-9]\d*", log)
    assert [attempt["state"] for attempt in headlet.status(1)["attempts"]] == ["timed_out", "succeeded"]
