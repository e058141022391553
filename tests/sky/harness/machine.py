"""A machine: a disk that lasts, and while it is on, namespaces with sshd in them."""

import os
import socket
import subprocess
import sys
import time

import psutil

from harness import image, network
from harness.journal import Outcome, recorded
from harness.layout import HEADLET, HOME, PAYLOAD, RUNTIME, SCRATCH, UID, USER
from harness.waiting import DEADLINE, until

_VARIABLES = {
    "LANG": "C.UTF-8",
    "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # SkyPilot sizes its pools of processes by this. It is room for one service and one jobs controller.
    "SKYPILOT_POD_MEMORY_GB_LIMIT": "6",
}
# For the plugin's take-over of a controller. A round of events costs seconds of CPU time, so this is not shorter.
_LOGIN_VARIABLES = {**_VARIABLES, "HEADLET_SKYPILOT_EVENTS_EVERY": "20s"}


class Machine:
    def __init__(self, name: str, host: int) -> None:
        self.name = name
        self.address = network.address(host)
        self._host = host
        self._disk = SCRATCH / "machines" / f"{host}-{name}"
        self.home = self._disk / HOME.relative_to("/")
        # Whatever the machine has added to the runtime, or changed in it.
        self.runtime_changes = self._disk / "runtime"
        self._power: subprocess.Popen[bytes] | None = None
        self._format_disk()

    def _format_disk(self) -> None:
        for folder in ("etc/ssh", "home", "runtime", "tmp"):
            (self._disk / folder).mkdir(parents=True)
        (self._disk / "tmp").chmod(0o1777)
        os.chown(self.runtime_changes, UID, UID)
        subprocess.run(["cp", "-a", image.HOME_LAYER, self.home], check=True)
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self._disk / "etc/ssh/key"], check=True)
        variables = " ".join(f"{name}={value}" for name, value in _LOGIN_VARIABLES.items())
        files = {
            "passwd": f"root:*:0:0::/root:/bin/bash\nsshd:*:1:1::/:/bin/false\n{USER}:*:{UID}:{UID}::{HOME}:/bin/bash",
            "group": f"root:*:0:\n{USER}:*:{UID}:",
            "shadow": "",
            # With no route out, Ray finds its own address by the host's name.
            "hosts": f"127.0.0.1 localhost\n{self.address} {self.name}",
            "resolv.conf": "",
            "ssh/sshd_config": f"HostKey /etc/ssh/key\nLogLevel ERROR\nMaxSessions 100\nSetEnv {variables}",
        }
        for name, content in files.items():
            (self._disk / "etc" / name).write_text(f"{content}\n")

    # Power

    @property
    def is_on(self) -> bool:
        return self._power is not None

    def boot(self) -> None:
        # SkyPilot tells a reboot by the boot time, so the machine's uptime starts again.
        uptime = int(time.clock_gettime(time.CLOCK_BOOTTIME))
        namespaces = ["--net", "--uts", "--ipc", "--pid", "--mount-proc", "--time", f"--boottime=-{uptime}"]
        layers = f"{image.RUNTIME_LAYER}:{image.ENVIRONMENT}"
        boot = [str(PAYLOAD / "boot"), self.name, layers, str(RUNTIME), sys.base_prefix]
        console = self._disk / "console.log"
        with console.open("ab") as log:
            power = subprocess.Popen(
                ["unshare", *namespaces, "--fork", *boot],
                cwd=self._disk,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

        def first_process() -> list[psutil.Process]:
            assert power.poll() is None, console.read_text()
            return list(psutil.Process(power.pid).children())

        self._init = until(f"{self.name} has a process", first_process, interval=0.01)[0]
        network.plug_in(self._host, self._init.pid)
        until(f"{self.name} takes logins", lambda: first_process() and self.listens_on(22))
        self._power = power

    def listens_on(self, port: int) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((self.address, port)) == 0

    def halt(self) -> None:
        """Cuts the power: the kernel ends every process of the machine with its first."""
        if power := self._power:
            self._init.kill()
            power.wait(DEADLINE)
            self._power = None

    # Use

    def write(self, path: str, content: str) -> None:
        """Writes a file as the user. Its folder must exist."""
        file = self.home / path
        file.write_text(content)
        os.chown(file, UID, UID)

    def attempt(self, command: str) -> Outcome:
        """Runs a shell command as the user."""
        path = f"{HEADLET.parent}:{RUNTIME}/bin:{os.environ['PATH']}"
        enter = ["nsenter", "--all", f"--target={self._init.pid}", f"--setuid={UID}", f"--setgid={UID}"]

        def execute() -> tuple[int, bytes]:
            done = subprocess.run(
                [*enter, "env", f"--chdir={HOME}", "timeout", "--signal=KILL", str(DEADLINE), "bash", "-c", command],
                env={"HOME": str(HOME), "USER": USER, "PATH": path, "TERM": "dumb", **_VARIABLES},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            return done.returncode, done.stdout

        return recorded(f"{self.name}: {command}", execute)

    def run(self, command: str) -> str:
        outcome = self.attempt(command)
        assert outcome.code == 0, f"`{command}` gave {outcome.code} on {self.name}:\n{outcome.text}"
        return outcome.text

    def processes(self, *words: str) -> list[psutil.Process]:
        """Those that sshd or a daemon started, and whose command line has all of these words."""
        found = []
        for process in self._init.children(recursive=True):
            try:
                if set(words) <= set(process.cmdline()):
                    found.append(process)
            except psutil.NoSuchProcess:
                continue
        return found

    def until_written(self, path: str) -> str:
        file = self.home / path
        return until(f"{self.name} has {path}", lambda: file.read_text() if file.exists() else None)
