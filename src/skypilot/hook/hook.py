"""Offers headlet the drivers, the snippets and the start of skylet that SkyPilot runs with this Python.

Installed as `_headlet_hook.py`, and imported by `headlet_hook.pth` at every start of the runtime's Python. So it
imports nothing until a command matches, and any failure leaves Python to go on as usual. A venv reads its .pth files
twice, but a module runs once.
"""

import os
import sys
import time

START_SECONDS = 120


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


def spawn(program: str, *arguments: str, quiet: bool) -> tuple[int, int]:
    """Gives the pid and its output. `subprocess` would cost every running job a megabyte."""
    reader, writer = os.pipe()
    actions: list[tuple[object, ...]] = [
        (os.POSIX_SPAWN_DUP2, writer, 1),
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
    ]
    if quiet:
        actions.append((os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0))
    try:
        return os.posix_spawn(program, [program, "skypilot-hook", *arguments], os.environ, file_actions=actions), reader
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


def dismiss(pid: int, output: int) -> None:
    """Leaves no zombie, but does not wait long for a headlet that lingers."""
    os.close(output)
    for _ in range(50):
        if os.waitpid(pid, os.WNOHANG)[0]:
            return
        time.sleep(0.01)


def offer_driver(program: str, job_id: str) -> None:
    pid, output = spawn(program, "driver", job_id, quiet=True)
    if says_taken(output):
        try:
            os.waitpid(pid, 0)
        finally:
            os._exit(0)
    dismiss(pid, output)


def offer_start(program: str) -> None:
    import select
    import signal

    pid, output = spawn(program, "start", quiet=False)
    if not select.select([output], [], [], START_SECONDS)[0]:
        os.kill(pid, signal.SIGKILL)
    elif says_taken(output):
        os._exit(0)
    dismiss(pid, output)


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
