"""A SkyPilot head node: its files, and the skylet or headlet that serves it. Only one exists at a time."""

import contextlib
import json
import os
import re
import shlex
import sqlite3
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import psutil

from harness import network, processes
from harness.client import Client
from harness.routes import Grpc, Ssh
from harness.runtime import HEADLET, HOME, NEW, PAYLOAD, PORT, PYTHON, SCRATCH, SITE, SKYLET_VERSION
from harness.waiting import DEADLINE, until


class Node:
    def __init__(self, name: str, runtime_dir: Path | None = None) -> None:
        self.name = re.sub(r"\W+", "-", name)
        self.home = HOME
        self.sky = (runtime_dir or HOME) / ".sky"
        self.env = {**os.environ, "HOME": str(HOME)}
        if runtime_dir:
            self.env["SKY_RUNTIME_DIR"] = str(runtime_dir)
        self.client = Client()
        self.grpc = Grpc(self)
        self.ssh = Ssh(self)

    def __enter__(self) -> "Node":
        network.reset()
        for folder in (self.sky, HOME / ".sky/sky_app", HOME / "sky_workdir", HOME / "gates"):
            folder.mkdir(parents=True, exist_ok=True)
        (self.sky / "python_path").write_text(f"{PYTHON}\n")
        (self.sky / "ray_path").write_text(f"{PAYLOAD / 'ray_recorder.py'}\n")
        # SkyPilot's snippets activate this environment first.
        (self.sky.parent / "skypilot-runtime").symlink_to(Path(PYTHON).parents[1])
        self.describe_cluster("test-cluster")
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()
        try:
            # Lets an agent remove its cgroups, which killing it would leave behind.
            self.run([HEADLET, "shutdown", "--cancel"], check=False)
        finally:
            processes.clear_node()
            for file in self.hook_files():
                file.unlink()
            (SCRATCH / "nodes").mkdir(exist_ok=True)
            HOME.rename(tempfile.mkdtemp(prefix=f"{self.name}.", dir=SCRATCH / "nodes"))

    def describe_cluster(self, name: str, workers: int = 0) -> None:
        (HOME / ".sky/sky_ray.yml").write_text(
            f"cluster_name: {name}\nmax_workers: {workers}\nprovider:\n  module: sky.provision.aws\n  region: nowhere\n"
        )

    def record_cloud_calls(self) -> None:
        """Makes the runtime's Python write the cloud's stop calls to the journal, in place of making them."""
        wrapper = HOME / "python"
        wrapper.write_text(
            f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(PAYLOAD / "cloud_recorder"))} exec {shlex.quote(PYTHON)} "$@"\n'
        )
        wrapper.chmod(0o755)
        (self.sky / "python_path").write_text(f"{wrapper}\n")

    # Servers

    def spawn_skylet(self) -> subprocess.Popen[bytes]:
        """Leaves what `attempt_skylet` would, without its seconds of imports."""
        skylet = processes.start([PYTHON, "-m", "sky.skylet.skylet"], self.env, HOME, self.sky / "skylet.log")
        (self.sky / "skylet_version").write_text(SKYLET_VERSION)
        if NEW:
            (self.sky / "skylet_pid").write_text(f"{skylet.pid}\n")
            (self.sky / "skylet_port").write_text(str(PORT))
        return skylet

    def spawn_headlet(self, *options: str) -> subprocess.Popen[bytes]:
        return processes.start([HEADLET, "skylet", *options], self.env, HOME, HOME / "headlet.log")

    def start_skylet(self) -> subprocess.Popen[bytes]:
        return self._until_serving(self.spawn_skylet(), self.sky / "skylet.log")

    def start_headlet(self, *options: str, grace: str = "2s") -> subprocess.Popen[bytes]:
        server = self._until_serving(self.spawn_headlet("--grace", grace, *options), HOME / "headlet.log")
        # It listens a moment before its hook is in place, and answers only after.
        self.client.get_job_status()
        return server

    def _until_serving(self, server: subprocess.Popen[bytes], log: Path) -> subprocess.Popen[bytes]:
        until("it listens", lambda: server.returncode is not None or server.pid in processes.listening(PORT).values())
        assert server.returncode is None, log.read_text()
        self.client.reconnect()
        return server

    def server(self) -> psutil.Process | None:
        """Whoever listens on skylet's port."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return next((psutil.Process(pid) for pid in processes.listening(PORT).values() if pid), None)
        return None

    def served_by(self) -> str | None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if server := self.server():
                return "skylet" if os.path.realpath(PYTHON) == server.exe() else "headlet"
        return None

    # Commands

    def run(self, command: list[str], check: bool = True) -> subprocess.CompletedProcess[str]:
        done = subprocess.run(
            command, env=self.env, cwd=HOME, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=DEADLINE
        )
        assert done.returncode == 0 or not check, f"{command} gave {done.returncode}:\n{done.stdout}{done.stderr}"
        return done

    def python(self, code: str) -> str:
        return self.run([PYTHON, "-c", code]).stdout

    def attempt_skylet(self) -> str:
        return self.run([PYTHON, "-m", "sky.skylet.attempt_skylet"]).stdout

    def cli(self, *arguments: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        return self.run([HEADLET, *map(str, arguments)], check)

    def submit_native(self, *arguments: object) -> int:
        return int(self.cli("submit", *arguments).stdout)

    def native_jobs(self) -> list[dict[str, Any]]:
        return list(json.loads(self.cli("queue", "--all", "--json").stdout))

    def twin(self, job_id: int) -> dict[str, Any]:
        """The headlet job that stands for a SkyPilot job."""
        return until(
            f"job {job_id} shows in headlet's queue",
            lambda: next(
                (job for job in self.native_jobs() if job["labels"].get("skypilot.job_id") == str(job_id)), None
            ),
        )

    # Files

    def hook_files(self) -> list[Path]:
        return [*SITE.glob("*headlet*"), *SITE.glob("__pycache__/*headlet*")]

    def sql(self, statement: str, *values: object, database: str = "jobs.db") -> list[sqlite3.Row]:
        with contextlib.closing(sqlite3.connect(self.sky / database, timeout=DEADLINE)) as connection, connection:
            connection.row_factory = sqlite3.Row
            return connection.execute(statement, values).fetchall()

    def row(self, job_id: int) -> sqlite3.Row:
        return self.sql("SELECT * FROM jobs WHERE job_id = ?", job_id)[0]

    def driver_lives(self, job_id: int) -> bool:
        """Its driver, or the keeper that runs it natively."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return processes.alive(psutil.Process(self.row(job_id)["pid"]))
        return False

    def expand(self, path: str) -> Path:
        return HOME / path.removeprefix("~/")

    def run_log(self, job_id: int) -> Path:
        return self.expand(self.row(job_id)["log_dir"]) / "run.log"

    def open_gate(self, name: str) -> None:
        """Lets on whichever programs wait at this gate."""
        (HOME / "gates" / name).touch()

    def journal(self) -> list[str]:
        """What programs, hooks and recorders have noted, in order."""
        path = HOME / "journal"
        return path.read_text().splitlines() if path.exists() else []

    def announced(self, name: str) -> psutil.Process:
        """The process that wrote its pid to `<name>.pid`."""
        path = HOME / f"{name}.pid"
        return psutil.Process(int(until(f"{name} has started", lambda: path.read_text() if path.exists() else None)))
