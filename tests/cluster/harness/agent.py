"""An agent on the head, and its jobs, driven through the command line."""

import json
import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from harness import HEADLET, SCRATCH, processes
from harness.waiting import DEADLINE, until


def headlet(*arguments: object, env: dict[str, str], cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
    command = [HEADLET, *map(str, arguments)]
    said = subprocess.run(command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, timeout=DEADLINE)
    # Not `text=True`, which would rewrite line ends.
    said.stdout, said.stderr = os.fsdecode(said.stdout), os.fsdecode(said.stderr)
    return said


class Agent:
    def __init__(self, *options: str, python: str = sys.executable) -> None:
        self.folder, self.options = Path(tempfile.mkdtemp(dir=SCRATCH / "head", prefix="a")), options
        self.env = {**os.environ, "HEADLET_HOME": str(self.folder / "state"), "HEADLET_RAY_PYTHON": python}
        self.start()

    def start(self) -> None:
        command = [HEADLET, "agent", "--cpus", "8", *self.options]
        self.daemon = processes.Daemon(command, self.env, self.folder / "agent.log")
        self.daemon.until("the agent answers", lambda: self.call("info").returncode == 0)

    def kill(self) -> None:
        self.daemon.child.kill()
        self.daemon.child.wait()

    def __enter__(self) -> "Agent":
        return self

    def __exit__(self, *_: object) -> None:
        self.call("cancel", "--all", "--force")
        self.call("shutdown")
        self.daemon.child.wait(DEADLINE)

    def call(self, *arguments: object, cwd: Path | None = None, **env: str) -> subprocess.CompletedProcess[str]:
        return headlet(*arguments, env={**self.env, **env}, cwd=cwd or self.folder)

    def output(self, *arguments: object, **how) -> str:
        said = self.call(*arguments, **how)
        assert said.returncode == 0, said.stderr
        return said.stdout

    def submit(self, *arguments: object, **how) -> "Job":
        return Job(self, arguments, how)


class Job:
    """Its scripts get `$MARK`, by which its processes are found, and `$NOTES`, a folder that every node sees."""

    def __init__(self, agent: Agent, arguments: tuple[object, ...], how: dict) -> None:
        self.agent, self.mark = agent, uuid.uuid4().hex
        self.notes = Path(tempfile.mkdtemp(dir=SCRATCH, prefix="notes-"))
        self.id = agent.output("submit", *arguments, MARK=self.mark, NOTES=str(self.notes), **how).strip()

    def status(self) -> dict:
        return json.loads(self.agent.output("status", self.id, "--json"))

    def log(self, *options: object) -> str:
        return self.agent.output("logs", self.id, *options)

    def rank_logs(self) -> list[str]:
        return [self.log("--rank", rank["rank"]) for rank in self.status()["ranks"]]

    def processes(self) -> dict[int, str]:
        return processes.marked(self.mark)

    def noted(self) -> set[str]:
        return {note.name for note in self.notes.iterdir()}

    def note(self, name: str) -> None:
        (self.notes / name).touch()

    def until(self, what: str, probe) -> None:
        until(what, lambda: probe() or self.status()["ended_at"])
        assert probe(), f"it ended before {what}: {self.status()}\n{self.log()}"

    def until_noted(self, *names: str) -> None:
        self.until(f"{names} were noted", lambda: self.noted() >= set(names))

    def until_waiting(self, words: str) -> None:
        self.until(f"it waited with {words!r}", lambda: words in (self.status()["reason"] or ""))
        assert self.status()["state"] == "pending"

    def finish(self, state: str = "succeeded") -> dict:
        """Waits for it to turn final, by which time no process of it may be left on any node."""
        self.agent.call("wait", self.id)
        left, status = self.processes(), self.status()
        print(status, self.log()[-2000:].encode(errors="replace").decode(), sep="\n")
        assert status["state"] == state, status["reason"]
        assert not left
        return status
