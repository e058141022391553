"""Starts, finds and ends processes. The run has a process table of its own, so all of them were started by it."""

import contextlib
import subprocess
from pathlib import Path

import psutil

from harness.waiting import until


class Daemon:
    def __init__(self, command: list[str | Path], env: dict[str, str], log: Path) -> None:
        self.log = log
        with log.open("wb") as output:
            self.child = subprocess.Popen(
                command, env=env, cwd="/", stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
            )

    def until(self, what: str, probe) -> None:
        until(what, lambda: self.child.poll() is not None or probe())
        assert self.child.poll() is None, self.log.read_text()

    def descendants(self) -> list[psutil.Process]:
        return psutil.Process(self.child.pid).children(recursive=True) if self.child.poll() is None else []

    def kill(self) -> None:
        for process in [self.child, *self.descendants()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.child.wait()


def marked(mark: str) -> dict[int, str]:
    """The command line of each process, on any node, that has the mark there or in its environment."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            command = (folder / "cmdline").read_bytes()
            if mark.encode() in command + (folder / "environ").read_bytes():
                found[int(folder.name)] = command.replace(b"\0", b" ").decode(errors="replace")[:200]
    return found
