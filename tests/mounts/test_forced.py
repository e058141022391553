"""A job whose bucket's server is frozen."""

import json
import os
import signal
from pathlib import Path

import pytest

from harness import eventually
from test_buckets import assert_nothing_left, mounting

GO = "echo up; until [ -e go ]; do sleep 0.05; done"


def frozen_at_go(alice, s3, script):
    alice.task(mounting(script))
    job = alice("submit task.yaml")
    alice.await_log(job, "up")
    s3.process.send_signal(signal.SIGSTOP)
    (alice.directory / "go").touch()
    return job


@pytest.mark.parametrize("how", ["--force", "--grace 1s"])
def test_a_cancel_frees_a_job_that_waits_for_its_mount(alice, s3, how):
    s3.put("data", "x" * 100_000)
    job = frozen_at_go(alice, s3, f"ls /ckpt; {GO}; echo reading; cat /ckpt/data")
    alice.await_log(job, "reading")
    alice(f"cancel {how} {job}")
    assert alice.status(job)["state"] == "cancelled"
    assert_nothing_left(alice)


@pytest.mark.parametrize("kills_worker", [False, True])
def test_one_forced_cancel_ends_a_job_whose_writes_cannot_be_sent_and_keeps_them(alice, s3, kills_worker):
    job = frozen_at_go(alice, s3, f"exec 3> /ckpt/model; {GO}; echo all >&3; exec 3>&-; echo closed; sleep 300")
    alice.await_log(job, "closed")
    if kills_worker:
        os.kill(alice.status(job)["worker_pid"], signal.SIGKILL)
        eventually(lambda: "uploading" in (alice.status(job)["reason"] or ""))
    alice(f"cancel --force {job}")
    assert "UNSENT.txt" in alice.status(job)["reason"]
    assert "rclone" not in Path("/proc/self/mountinfo").read_text()
    [kept] = json.loads(alice("storage --json"))
    assert Path(kept["path"], "0/unsent/model").read_text() == "all\n"
