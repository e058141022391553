"""Versions of headlet, which take turns on the machine that `run` makes."""

import contextlib
import functools
import json
import os
import pwd
import shutil
import signal
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

ROOT = Path(__file__).resolve().parents[2]
BUILT = ROOT / "target/released"
RELEASES = os.environ["HEADLET_RELEASES"].split()
FROZEN = ROOT / f"tests/fixtures/state-{RELEASES[-1]}.tar.xz"
# Every user's home, and so all that is stored.
LAB = Path("/run/lab")
# The Python package of the version that is in use.
SITE = Path("/run/site")
PATIENCE = 120


@dataclass(frozen=True)
class Version:
    source: Path
    binary: Path

    def install_package(self) -> None:
        shutil.rmtree(SITE, ignore_errors=True)
        shutil.copytree(self.source / "python", SITE)
        shutil.copytree(Path(cloudpickle.__file__).parent, SITE / "cloudpickle")


@functools.cache
def version(name: str) -> Version:
    """A release, or "today". Its binary is copied, since other users may be unable to reach the checkout."""
    source, target = (ROOT, ROOT / "target") if name == "today" else (BUILT / name / name, BUILT / name)
    folder = Path("/run/versions") / name
    folder.mkdir(parents=True)
    return Version(source, Path(shutil.copy(target / "debug/headlet", folder)))


def eventually(what: str, look: Callable[[], Any]) -> Any:
    give_up = time.monotonic() + PATIENCE
    while not (found := look()):
        assert time.monotonic() < give_up, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


def fetch(url: str) -> str:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=PATIENCE) as answer:
        return str(answer.read().decode())


def program_of(pid: int) -> Path:
    return Path(f"/proc/{pid}/exe").readlink()


def processes() -> set[int]:
    """The living ones. The suite has a process table of its own, so it started them all."""
    assert os.getppid() == 1, "use tests/release/run"
    found = set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if stat.read_text().rpartition(")")[2].split()[0] != "Z":
                found.add(int(stat.parent.name))
    return found - {1, os.getpid()}


def cut_power() -> None:
    """Ends everything at once, so that nothing can record what happened."""
    while left := processes():
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in left:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)


@contextlib.contextmanager
def empty_lab() -> Iterator[None]:
    for user in pwd.getpwall():
        (LAB / user.pw_name / "work").mkdir(parents=True)
        subprocess.run(["chown", "-R", f"{user.pw_name}:", user.pw_dir], check=True)
    try:
        yield
    finally:
        cut_power()
        for folder in (LAB, "/run/headlet"):
            shutil.rmtree(folder, ignore_errors=True)
        Path("/var/lib/headlet-shared").unlink(missing_ok=True)


@dataclass(frozen=True)
class Shell:
    """A user's shell, in which `headlet` is one version."""

    version: Version
    user: str = "alice"
    env: dict[str, str] = field(default_factory=dict)

    @property
    def work(self) -> Path:
        return LAB / self.user / "work"

    def write(self, files: dict[str, str]) -> None:
        for name, text in files.items():
            (self.work / name).parent.mkdir(parents=True, exist_ok=True)
            (self.work / name).write_text(text)
        subprocess.run(["chown", "-R", f"{self.user}:", self.work], check=True)

    def start(self, script: str) -> subprocess.Popen[str]:
        env = {
            "PATH": f"{LAB / self.user}/bin:{self.version.binary.parent}:/usr/bin:/bin",
            "HOME": str(LAB / self.user),
            "PYTHONPATH": str(SITE),
            "HEADLET_CPUS": "16",
            "HEADLET_MEMORY": "64GB",
            "HEADLET_GPUS": "0-3=A100",
            # The frozen jobs get older every day.
            "HEADLET_KEEP_FINISHED": "3650d",
        }
        return subprocess.Popen(
            ["bash", "-ec", script],
            cwd=self.work,
            env=env | self.env,
            user=self.user,
            group=self.user,
            extra_groups=[],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def attempt(self, script: str) -> subprocess.CompletedProcess[str]:
        process = self.start(script)
        stdout, stderr = process.communicate(timeout=PATIENCE)
        return subprocess.CompletedProcess(script, process.returncode, stdout, stderr)

    def run(self, script: str, code: int = 0) -> str:
        done = self.attempt(script)
        assert done.returncode == code, f"`{script}` exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def __call__(self, arguments: str, code: int = 0) -> str:
        return self.run(f"headlet {arguments}", code)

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

    def announced(self, name: str) -> int:
        """The living process that wrote its pid to NAME.pid."""
        file = self.work / f"{name}.pid"
        pid = int(eventually(file.name, lambda: file.exists() and file.read_text()))
        assert pid in processes()
        return pid
