import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

BINARY = str(Path(sys.executable).with_name("headlet"))
EXAMPLES = Path(__file__).parent / "examples"
PATIENCE = 60


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return found


def cli(*arguments):
    done = subprocess.run([BINARY, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def agent_pid():
    return json.loads(cli("info", "--json"))["pid"]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def helpers():
    """The processes that the package has started for this test, and what runs in its jobs."""
    ours = f"HEADLET_HOME={os.environ['HEADLET_HOME']}\0".encode()
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            command, environment = (process / "cmdline").read_bytes(), (process / "environ").read_bytes()
        except OSError:
            continue
        if ours in environment and any(mark in command for mark in (b"\0python\0", b"_functions/run_", b"sleep")):
            found.append(command)
    return found


def start_script(source, *arguments, **options):
    Path("script.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "script.py", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def script(source, *arguments):
    with start_script(source, *arguments) as process:
        printed = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == 0
    return printed


def make_tree(name):
    """Starts processes that try to stay, writes their pids and its own to a file, and waits."""
    escape = "setsid sleep 600 >/dev/null & echo $!; trap '' TERM; setsid sleep 600 >/dev/null & echo $!"
    pids = subprocess.run(escape, shell=True, stdout=subprocess.PIPE, text=True, check=True).stdout
    Path(f"{name}.new").write_text(f"{os.getpid()}\n{pids}")
    Path(f"{name}.new").rename(name)
    time.sleep(600)


def tree(name):
    until(Path(name).exists)
    return [int(pid) for pid in Path(name).read_text().split()]


def await_file(name):
    until(Path(name).exists)
    return os.getpid()
