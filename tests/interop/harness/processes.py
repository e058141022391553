"""Looks at and ends processes. The run has a process table of its own, so all of them were started by it."""

import contextlib
import os
import subprocess
import threading
from collections.abc import Iterable
from pathlib import Path

import psutil

from harness.waiting import until

# Processes whose trees outlive a node.
shared: list[psutil.Process] = []


def start(command: list[str], env: dict[str, str], cwd: Path, log: Path) -> subprocess.Popen[bytes]:
    with log.open("ab") as output:
        child = subprocess.Popen(
            command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    # Reaped at once, as a daemon is: a zombie would look alive to whoever killed it.
    threading.Thread(target=child.wait, daemon=True).start()
    return child


def alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def until_gone(*processes: psutil.Process) -> None:
    until(f"{processes} are gone", lambda: not any(map(alive, processes)))


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _belongs_to_a_job(process: psutil.Process) -> bool:
    try:
        return "SKYPILOT_INTERNAL_JOB_ID" in process.environ()
    except psutil.Error:
        return False


def _unshared() -> list[psutil.Process]:
    everything = list(psutil.process_iter())
    spared = {1, os.getpid()}
    for root in shared:
        spared |= {root.pid, *(child.pid for child in root.children(recursive=True) if not _belongs_to_a_job(child))}
    return [process for process in everything if process.pid not in spared]


def of_node() -> list[psutil.Process]:
    """Every live process but the test runner's and the shared ones."""
    return list(filter(alive, _unshared()))


def mentioning(text: str) -> list[psutil.Process]:
    """The node's processes that have this in their name or arguments. Any may end while it is being read."""
    found = []
    for process in of_node():
        with contextlib.suppress(psutil.NoSuchProcess):
            if any(text in word for word in (process.name(), *process.cmdline()[1:])):
                found.append(process)
    return found


def clear_node() -> None:
    def cleared() -> bool:
        # Zombies too: a process looks like one while its other threads still hold its sockets.
        left = _unshared()
        kill(left)
        return not left

    until("the node's processes are gone", cleared)


def listening(port: int) -> dict[str, int | None]:
    """The pid that listens on the port, by address."""
    sockets = psutil.net_connections("tcp")
    return {each.laddr.ip: each.pid for each in sockets if each.status == "LISTEN" and each.laddr.port == port}
