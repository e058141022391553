"""Two versions of headlet, taking turns in one state directory."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 60

FILES = {
    "task.yaml": """
name: task
workdir: project
file_mounts: {~/mounted: project/data}
envs: {WORD: plain}
secrets: {TOKEN: null}
resources:
  cpus: 1
  memory: 1
  accelerators: A100:1
  labels: {team: vision}
  job_recovery: {max_restarts_on_errors: 1}
setup: echo prepared > prepared
run: echo $WORD $TOKEN $(cat prepared data ~/mounted)
""",
    "pipeline.yaml": "name: pipeline\n---\nname: first\nrun: echo one\n---\nname: second\nrun: echo two\n",
    "pool.yaml": "name: warm\npool: {workers: 1}\nenvs: {MODEL: tiny}\nsetup: echo loaded\n",
    "service.yaml": f"""
name: web
service: {{replicas: 1, readiness_probe: /}}
envs: {{GREETING: hello}}
run: |
  mkdir site$HEADLET_REPLICA_ID && cd site$HEADLET_REPLICA_ID
  echo $GREETING | tee index.html
  setsid sleep 300 & echo $! > ../replica$HEADLET_REPLICA_ID.pid
  {sys.executable} -m http.server --bind 127.0.0.1 $HEADLET_PORT
""",
    "project/data": "copied\n",
}
# Quoted scripts. One waits for the file `go`; the other leaves a process outside its session, and stays.
GATED = "'echo before; until [ -e go ]; do sleep 0.05; done; echo after; exit 3'"
LINGERING = "'setsid sleep 300 & echo $! > job$HEADLET_JOB_ID.pid; sleep 300'"


@dataclass(frozen=True)
class Version:
    source: Path
    built: Path

    @property
    def binary(self) -> Path:
        return self.built / "debug/headlet"

    @property
    def api(self) -> Path:
        return self.built / "doc/headlet.json"


def eventually(what: str, look: Callable[[], Any]) -> Any:
    give_up = time.monotonic() + PATIENCE
    while not (found := look()):
        assert time.monotonic() < give_up, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


def fetch(url: str, token: str | None = None, method: str = "GET") -> str:
    request = urllib.request.Request(url, method=method, headers={"Authorization": f"Bearer {token}"} if token else {})
    without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxies.open(request, timeout=PATIENCE) as answer:
        return answer.read().decode()


def program_of(pid: int) -> Path:
    return Path(f"/proc/{pid}/exe").readlink()


class Sandbox:
    """A home, a state directory and a working directory that holds `FILES`. No process may outlive it."""

    def __init__(self, owner: Version) -> None:
        self.owner = owner
        self.root = Path(tempfile.mkdtemp(prefix="headlet-release-"))
        self.work = self.root / "work"
        for name, text in FILES.items():
            (self.work / name).parent.mkdir(parents=True, exist_ok=True)
            (self.work / name).write_text(text)
        self.env = {
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "HOME": str(self.root),
            "HEADLET_HOME": str(self.root / "state"),
            "HEADLET_CPUS": "16",
            "HEADLET_MEMORY": "16GB",
            "HEADLET_GPUS": "0=A100,1=A100",
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.cli(self.owner).attempt("queue")
            self.cli(self.owner)("shutdown --cancel")
            eventually("every process to end", lambda: not self.processes())
        finally:
            for pid in self.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            shutil.rmtree(self.root, ignore_errors=True)

    def cli(self, version: Version) -> "Cli":
        return Cli(self, version)

    def processes(self) -> list[int]:
        """Those that were started from here, by the home that they inherited."""
        found = []
        for environment in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if f"HOME={self.root}".encode() in environment.read_bytes().split(b"\0"):
                    found.append(int(environment.parent.name))
        return found

    def announced(self, name: str) -> int:
        """The living process that wrote its pid to NAME.pid."""
        file = self.work / f"{name}.pid"
        pid = int(eventually(file.name, lambda: file.exists() and file.read_text()))
        eventually(f"process {pid}", lambda: pid in self.processes())
        return pid


@dataclass(frozen=True)
class Cli:
    """One version's command line. Commands are split into words as by a shell."""

    sandbox: Sandbox
    version: Version

    def start(self, command: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [self.version.binary, *shlex.split(command)],
            cwd=self.sandbox.work,
            env=self.sandbox.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def attempt(self, command: str) -> subprocess.CompletedProcess[str]:
        process = self.start(command)
        stdout, stderr = process.communicate(timeout=PATIENCE)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def __call__(self, command: str, code: int = 0) -> str:
        done = self.attempt(command)
        assert done.returncode == code, f"`{self.version.binary} {command}` exited {done.returncode}: {done.stderr}"
        return done.stdout.strip()

    def json(self, command: str) -> Any:
        return json.loads(self(f"{command} --json"))

    def start_agent(self) -> None:
        self("queue")
        assert program_of(self.json("info")["pid"]) == self.version.binary

    def await_job(self, job: str, field: str) -> Any:
        """The job, once that field has a value."""
        eventually(f"the {field} of job {job}", lambda: self.json(f"status {job}")[field])
        return self.json(f"status {job}")

    def await_ready(self, kind: str, name: str) -> Any:
        eventually(f"{name} to be ready", lambda: self.json(f"{kind} status {name}")["ready"])
        return self.json(f"{kind} status {name}")
