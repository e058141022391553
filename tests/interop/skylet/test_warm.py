"""The hook in the runtime's Python, and the warm process that runs snippets for it.

A private environment holds both, with a script for headlet. Most tests put a stub before SkyPilot, to import at once.
"""

import os
import pty
import shutil
import signal
import subprocess
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from sky.jobs.utils import ManagedJobCodeGen
from sky.serve.serve_utils import ServeCodeGen
from sky.skylet import log_lib
from sky.skylet.autostop_lib import AutostopCodeGen
from sky.skylet.job_lib import JobLibCodeGen

from harness import processes
from harness.waiting import DEADLINE, until

SOURCES = Path(__file__).parents[3] / "src/skypilot/hook"

STUB = """
import os, pathlib
with open(os.path.expanduser("~/imports"), "a") as file:
    file.write(".")
colour = os.environ.get("COLOUR")
config = pathlib.Path("~/.sky/config.yaml").expanduser()
config = config.exists() and config.read_text()
"""
IS_WARM = "import sky; print('_headlet_warm' in open('/proc/self/cmdline').read().split('\\0')[3][:30])"
WAITS = "import sky, os, time; print(os.getpid()); time.sleep(600)"


class Runtime:
    def __init__(self, node, home):
        self.home = home
        self.env = {**node.env, "HOME": str(home)}
        self.folder = home / ".sky/headlet"
        self.folder.mkdir(parents=True)
        root = home / "skypilot-runtime"
        venv.create(root, symlinks=True)
        self.python = str(root / "bin/python")
        (home / ".sky/python_path").write_text(self.python)
        self.packages = next(root.glob("lib/*/site-packages"))
        (self.packages / "base.pth").write_text(sysconfig.get_path("purelib"))
        (self.packages / "headlet_hook.pth").write_text("import _headlet_hook")
        for name in ("hook", "warm"):
            shutil.copy(SOURCES / f"{name}.py", self.packages / f"_headlet_{name}.py")
        self.headlet_does("")
        self.callers = []

    def headlet_does(self, script):
        (self.folder / "program").write_text(f'#!/bin/sh\necho "$@" >>~/calls\n{script}\n')
        (self.folder / "program").chmod(0o755)

    def stub(self, more=""):
        (self.packages / "sky/skylet").mkdir(parents=True, exist_ok=True)
        (self.packages / "sky/__init__.py").write_text(STUB + more)
        (self.packages / "sky/skylet/attempt_skylet.py").write_text("print('python')")

    def run(self, *command, env=(), **options):
        options = {"cwd": self.home, "input": "", "timeout": DEADLINE, **options}
        done = subprocess.run(command, env={**self.env, **dict(env)}, capture_output=True, text=True, **options)
        return done.returncode, done.stdout, done.stderr

    def snippet(self, code, *arguments, **options):
        return self.run(self.python, "-u", "-c", code, *arguments, **options)

    def says(self, code, **env):
        status, stdout, stderr = self.snippet(code, env=env)
        assert (status, stderr) == (0, "")
        return stdout.strip()

    def start(self, code, *wrapper):
        """The caller, and the process whose pid the snippet prints."""
        command = [*wrapper, self.python, "-u", "-c", code]
        caller = subprocess.Popen(command, env=self.env, cwd=self.home, stdin=-1, stdout=-1, stderr=-1, text=True)
        self.callers.append(caller)
        return caller, psutil.Process(int(caller.stdout.readline()))

    def servers(self):
        return [psutil.Process(int(path.read_text())) for path in self.folder.glob("warm*.pid")]

    def read(self, name):
        return (self.home / name).read_text() if (self.home / name).exists() else ""


# A job's Python is never served, which makes it the cold run to compare with.
COLD = {"HEADLET_JOB_ID": "1"}


@pytest.fixture
def real(node):
    # Too long for a socket's path.
    runtime = Runtime(node, node.home / ("long" * 25))
    yield runtime
    for caller in runtime.callers:
        caller.kill()
        caller.wait()


@pytest.fixture
def runtime(real):
    real.stub()
    return real


@pytest.fixture
def driver(runtime):
    path = runtime.home / ".sky/sky_app/sky_job_12"
    path.parent.mkdir()
    path.write_text("print('python')")
    return lambda: runtime.run(runtime.python, "-u", path)


def test_a_driver_is_replaced_only_if_headlet_takes_it(runtime, driver):
    runtime.headlet_does("echo taken; echo noise >&2; exec >&-; sleep 0.2; echo ended >>~/calls; exit 3")
    assert driver() == (0, "", "")
    assert runtime.read("calls") == "skypilot-hook driver 12\nended\n"
    for script in ("", "echo no; echo taken", "echo taken over", "kill -9 $$"):
        runtime.headlet_does(script)
        assert driver() == (0, "python\n", "")
    (runtime.folder / "program").write_text("not a program")
    assert driver() == (0, "python\n", "")


def test_the_start_of_skylet_is_replaced_only_if_headlet_takes_it(runtime):
    command = (runtime.python, "-m", "sky.skylet.attempt_skylet")
    runtime.headlet_does("echo taken")
    assert runtime.run(*command) == (0, "", "")
    runtime.headlet_does("echo refused >&2; exit 1")
    assert runtime.run(*command) == (0, "python\n", "refused\n")
    assert runtime.read("calls") == "skypilot-hook start\n" * 2


def test_headlet_hears_of_a_snippet_first_and_cannot_spoil_it(runtime):
    runtime.headlet_does("echo noise; echo noise >&2; sleep 600 & sleep 0.1; echo ended >>~/calls; exit 1")
    assert runtime.says("import sky; print(open('calls').read())") == "skypilot-hook snippet\nended"
    (runtime.folder / "program").write_text("not a program")
    assert runtime.says(IS_WARM) == "True"


def test_other_commands_are_left_alone(runtime):
    assert runtime.says(IS_WARM, HEADLET_JOB_ID="1") == "False"
    assert runtime.says(IS_WARM, SKYPILOT_INTERNAL_JOB_ID="1") == "False"
    assert runtime.says(f"import os; os.environ['COLOUR'] = 'red'; {IS_WARM}") == "False"
    assert runtime.run(runtime.python, "-c", IS_WARM) == (0, "False\n", "")
    (runtime.folder / "program").unlink()
    assert runtime.says(IS_WARM) == "False"
    assert not list(runtime.folder.iterdir())


def test_a_snippet_ends_as_it_would_cold(runtime):
    runtime.stub("import sys; print('out'); print('err', file=sys.stderr); os.environ['SET'] = 'yes'")
    for code in (
        "print(sys.argv, sys.path, sorted(globals()), __name__, sys.stdin.read(), sys.stdout, sys.stdout.seekable())",
        "print(os.getcwd(), os.umask(0), os.getppid(), os.listdir('/proc/self/fd')); os.system('echo $SET $OWN')",
        "sys.exit(259)",
        "sys.exit('why')",
        "\ndef f(): raise ValueError('é') from KeyError()\nf()",
        "\n)",
        "raise KeyboardInterrupt",
        "os.kill(os.getpid(), 9)",
        "os.kill(os.getpid(), 15)",
        "import atexit, threading; atexit.register(print, 2); threading.Timer(0.05, print, [1]).start()",
        "file = open(1, 'w', closefd=False); file.write('unflushed')",
    ):
        options = {"input": "typed", "umask": len(code) % 0o100}
        arguments = (f"import os, sys; import sky; {code}", "argument")
        warm = runtime.snippet(*arguments, env={"OWN": code}, **options)
        assert warm == runtime.snippet(*arguments, env={"OWN": code, **COLD}, **options)
    assert len(runtime.read("imports")) == 10 + 1, "once for each cold run that compiles, and once for all warm ones"


def test_first_callers_share_one_import_and_run_once_side_by_side(runtime):
    runtime.stub("import time; time.sleep(0.3)")
    code = "import sky, os, time\nopen('runs', 'a').write('.')\nwhile os.path.getsize('runs') < 8: time.sleep(0.01)"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(runtime.says, [code] * 8))
    assert (runtime.read("runs"), runtime.read("imports")) == ("." * 8, ".")
    assert runtime.folder.stat().st_mode & 0o777 == 0o700


def test_what_the_import_read_is_never_stale(runtime):
    code = "import sky; print(sky.colour, sky.config)"
    assert runtime.says(code) == "None False"
    assert runtime.says(code, SSH_CONNECTION="another") == "None False"
    assert runtime.read("imports") == "."
    assert runtime.says(code, COLOUR="red") == "red False"
    (runtime.home / ".sky/config.yaml").write_text("one")
    assert runtime.says(code, COLOUR="red") == "red one"
    runtime.stub("colour = 'upgraded'")
    assert runtime.says(code, COLOUR="red") == "upgraded one"
    assert runtime.read("imports") == "...."


def test_only_a_few_processes_stay_warm(runtime):
    assert [runtime.says(IS_WARM, SKYPILOT_USER_ID=user) for user in "abcda"] == ["True"] * 3 + ["False", "True"]
    killed = runtime.servers()[0]
    killed.kill()
    processes.until_gone(killed)
    assert runtime.says(IS_WARM, SKYPILOT_USER_ID="d") == "True"
    assert len(runtime.servers()) == 3


@pytest.mark.parametrize(
    "more",
    [
        "raise ValueError",
        "import sqlite3; database = sqlite3.connect('db')",
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
    ],
    ids=["failure", "connection", "thread"],
)
def test_an_import_that_cannot_be_forked_is_left_to_the_caller(runtime, more):
    runtime.stub(more)
    cold = runtime.snippet(IS_WARM, env=COLD)
    assert [runtime.snippet(IS_WARM), runtime.snippet(IS_WARM)] == [cold] * 2
    assert runtime.read("imports") == "...."


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_caller_ends_the_snippet(runtime, number):
    caller, runner = runtime.start(WAITS, "env", "--default-signal")
    assert runner.pid != caller.pid
    caller.send_signal(number)
    assert caller.wait(DEADLINE) == -number
    processes.until_gone(runner)


def test_a_snippet_may_handle_or_ignore_a_signal(runtime):
    code = "import sky, os, signal; signal.signal(15, lambda *_: os._exit(7)); print(os.getpid()); signal.pause()"
    caller, runner = runtime.start(code, "nohup")
    for process in (caller, runner):
        process.send_signal(signal.SIGHUP)
    caller.terminate()
    assert caller.wait(DEADLINE) == 7


def test_a_terminals_hang_up_ends_the_snippet(runtime):
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", runtime.python, "-u", "-c", f"import sky, sys; assert sys.stdout.isatty(); {WAITS}"]
    caller = subprocess.Popen(command, env=runtime.env, stdin=theirs, stdout=theirs, stderr=theirs)
    runtime.callers.append(caller)
    os.close(theirs)
    with open(ours) as terminal:
        runner = psutil.Process(int(terminal.readline()))
    assert caller.wait(DEADLINE) == -signal.SIGHUP
    processes.until_gone(runner)


def test_a_snippet_sees_its_callers_parent_go(runtime):
    code = "import sky, os\nfirst = os.getppid(); print(os.getpid())\nwhile os.getppid() == first: pass"
    shell, runner = runtime.start(code, "sh", "-c", '"$@"; true', "sh")
    shell.kill()
    processes.until_gone(runner)


def test_a_snippet_whose_monitor_is_killed_does_not_run_again(runtime):
    caller, runner = runtime.start(WAITS)
    runner.parent().kill()
    assert caller.communicate(timeout=DEADLINE) == ("", "")
    assert caller.returncode == -signal.SIGKILL
    processes.until_gone(runner)


@pytest.mark.parametrize("cause", ["idle", "term", "socket", "folder", "upgrade"])
def test_the_warm_process_exits_and_leaves_what_runs(runtime, cause):
    runtime.env["HEADLET_WARM_SECONDS"] = "1" if cause == "idle" else "600"
    caller, _ = runtime.start(
        "import sky, os, subprocess; print(os.getpid()); input()\n"
        "print(subprocess.Popen(['sleep', '600'], stdout=-3, stderr=-3, start_new_session=True).pid)"
    )
    servers = runtime.servers()
    if cause == "term":
        servers[0].terminate()
    elif cause == "socket":
        next(runtime.folder.glob("warm*.sock")).unlink()
    elif cause == "folder":
        shutil.rmtree(runtime.folder)
    elif cause == "upgrade":
        (runtime.packages / "skypilot-99.dist-info").mkdir()
    processes.until_gone(*servers)
    until("its files are gone", lambda: not list(runtime.folder.glob("warm*")))
    detached, _ = caller.communicate("\n", DEADLINE)
    assert caller.returncode == 0
    assert processes.alive(psutil.Process(int(detached)))


@pytest.mark.per_release
def test_skypilots_own_snippets_share_imports_and_answer_as_they_would_cold(real):
    def shell(command, **env):
        return real.run("bash", "-c", command, env=env)

    assert real.says(IS_WARM) == "True"
    (server,) = real.servers()
    assert shell(JobLibCodeGen.add_job("train", "user", "sky-1", "1x[CPU:1]", "{}"))[1].startswith("Job ID: 1\n")
    (real.home / "job").write_text("echo $PPID >~/job.pid; sleep 600")
    assert shell(JobLibCodeGen.queue_job(1, 'echo "SKYPILOT_JOB_ID <1>"; sh ~/job; true')) == (0, "", "")
    launched = psutil.Process(int(until("the driver starts", lambda: real.read("job.pid"))))
    assert "train" in shell(JobLibCodeGen.get_job_queue(None, True))[1]
    unknown = JobLibCodeGen.tail_logs(9, None)
    assert shell(unknown) == shell(unknown, **COLD)
    assert "false" in shell(AutostopCodeGen.is_autostopping())[1]
    assert real.servers() == [server]

    # These export the user's id, which the import reads.
    for command in (ManagedJobCodeGen.get_job_table(), ServeCodeGen.get_service_status(None, pool=False)):
        status, stdout, _ = shell(command)
        assert (status, "<sky-payload" in stdout) == (0, True)
    assert len(real.servers()) == 2

    server.terminate()
    processes.until_gone(server)
    assert processes.alive(launched)


@pytest.mark.per_release
@pytest.mark.skipif(not hasattr(log_lib, "start_orphan_watchdog"), reason="it has no such watchdog")
def test_a_follower_ends_when_kubectl_closes_its_input(real):
    caller, runner = real.start(f"from sky.skylet import log_lib; log_lib.start_orphan_watchdog(); {WAITS}")
    assert runner.pid != caller.pid
    caller.communicate(timeout=DEADLINE)
    assert caller.returncode == -signal.SIGTERM
