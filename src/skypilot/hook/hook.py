"""Offers headlet the drivers, the snippets and the start of skylet that SkyPilot runs with this Python.

Installed as `_headlet_hook.py`, and imported by `headlet_hook.pth` at every start of the runtime's Python. So it
imports nothing until a command matches, and any failure leaves Python to go on as usual. A venv reads its .pth files
twice, but a module runs once.
"""

import os
import sys
import time

START_SECONDS = 120
SNIPPET_SECONDS = 30
KILL = 9


def command_line() -> list[str]:
    if arguments := getattr(sys, "orig_argv", None):
        return list(arguments)
    with open("/proc/self/cmdline", "rb") as file:
        return os.fsdecode(file.read()).split("\0")[:-1]


def driver_id(arguments: list[str]) -> str:
    """The job's id, or nothing if this is not a driver."""
    if len(arguments) != 2 or arguments[0] != "-u":
        return ""
    _, found, job_id = f"/{arguments[1]}".rpartition("/.sky/sky_app/sky_job_")
    return job_id if found and job_id.isascii() and job_id.isdigit() else ""


def spawn(program: str, *arguments: str, stdout: int = -1, quiet: bool = True) -> int:
    """`subprocess` would cost every running job memory."""
    actions: list[tuple[object, ...]] = [
        (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0) if stdout < 0 else (os.POSIX_SPAWN_DUP2, stdout, 1),
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
    ]
    if quiet:
        actions.append((os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0))
    return os.posix_spawn(program, [program, "skypilot-hook", *arguments], os.environ, file_actions=actions)


def ask(program: str, *arguments: str, quiet: bool) -> tuple[int, int]:
    """Gives the pid and its output."""
    reader, writer = os.pipe()
    try:
        return spawn(program, *arguments, stdout=writer, quiet=quiet), reader
    except OSError:
        os.close(reader)
        raise
    finally:
        os.close(writer)


def says_taken(output: int) -> bool:
    line = b""
    while b"\n" not in line and (more := os.read(output, 256)):
        line += more
    return line.partition(b"\n")[0] == b"taken"


def ends_within(pid: int, seconds: float) -> bool:
    start = time.monotonic()
    while not os.waitpid(pid, os.WNOHANG)[0]:
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(0.0005 + waited / 20)
    return True


def dismiss(pid: int, output: int) -> None:
    """Leaves no zombie, but does not wait long for a headlet that lingers."""
    os.close(output)
    ends_within(pid, 0.5)


def offer_driver(program: str, job_id: str) -> None:
    pid, output = ask(program, "driver", job_id, quiet=True)
    if says_taken(output):
        try:
            os.waitpid(pid, 0)
        finally:
            os._exit(0)
    dismiss(pid, output)


def offer_start(program: str) -> None:
    import select

    pid, output = ask(program, "start", quiet=False)
    if not select.select([output], [], [], START_SECONDS)[0]:
        os.kill(pid, KILL)
    elif says_taken(output):
        os._exit(0)
    dismiss(pid, output)


def announce_snippet(program: str) -> None:
    """Lets headlet start a killed agent again, for which queued jobs would otherwise wait."""
    try:
        pid = spawn(program, "snippet")
        if not ends_within(pid, SNIPPET_SECONDS):
            os.kill(pid, KILL)
            ends_within(pid, 0.5)
    except OSError:
        pass


def main() -> None:
    arguments = command_line()[1:]
    if arguments[:1] not in (["-u"], ["-m"]):
        return
    folder = os.path.expanduser("~/.sky/headlet")
    program = f"{folder}/program"
    if not os.path.exists(program):
        return
    if job_id := driver_id(arguments):
        offer_driver(program, job_id)
    elif arguments == ["-m", "sky.skylet.attempt_skylet"]:
        offer_start(program)
    elif arguments[:2] == ["-u", "-c"] and len(arguments) > 2 and "sky" in arguments[2]:
        # A job's own Python must stay in the job's tree.
        if "HEADLET_JOB_ID" in os.environ or "SKYPILOT_INTERNAL_JOB_ID" in os.environ:
            return
        announce_snippet(program)
        __import__("_headlet_warm").offer(folder, arguments[2], arguments[3:])


try:
    main()
except KeyboardInterrupt:
    # Raised from here, it would be reported as a fatal error in Python's start.
    import signal

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)
except Exception:
    pass
