import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

PATIENCE = 120


class Sandbox:
    """A home, a state directory and a working directory with the trainer in it."""

    def __init__(self, root):
        self.root = root
        shutil.copy(Path(__file__).with_name("train.py"), root)
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "HOME": str(root),
            "HEADLET_HOME": str(root / "state"),
            "HEADLET_CPUS": "4",
            "HEADLET_GPUS": "0,1",
            "OMP_NUM_THREADS": "1",
        }

    def __call__(self, command, code=0):
        words = [os.environ["HEADLET"], *shlex.split(command)]
        done = subprocess.run(words, cwd=self.root, env=self.env, capture_output=True, text=True, timeout=PATIENCE)
        assert code in (None, done.returncode), done.stdout + done.stderr
        return done.stdout.strip()

    def status(self, job):
        return json.loads(self(f"status {job} --json"))

    def eventually(self, job, holds):
        give_up = time.monotonic() + PATIENCE
        while not holds():
            is_over = self.status(job)["ended_at"] is not None
            assert holds() or not (is_over or time.monotonic() > give_up), self(f"logs {job}")
            time.sleep(0.1)

    def await_training(self, job, ranks=1):
        self.eventually(job, lambda: all((self.root / f"ready.{job}.1.{rank}").exists() for rank in range(ranks)))

    def job_processes(self):
        found = []
        for environment in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                variables = environment.read_bytes().split(b"\0")
                if f"HOME={self.root}".encode() in variables and b"HEADLET_ATTEMPT=1" in variables:
                    found.append(environment.parent.name)
        return found


@pytest.fixture
def headlet():
    with tempfile.TemporaryDirectory(prefix="headlet-pytorch-") as root:
        sandbox = Sandbox(Path(root))
        yield sandbox
        sandbox("cancel --all --force", code=None)
        sandbox("shutdown")
        assert sandbox.job_processes() == []
