"""A real Ray cluster on a bridge.

The head shares the tests' namespaces. Each other node has its own network, process table, host name, HOME and TMPDIR,
and sees an empty folder where the head keeps its files.
"""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import psutil
import ray

from harness import HEADLET, SCRATCH
from harness.processes import Daemon
from harness.waiting import until

# As text it sorts between the others, and as a number after them.
HEAD = "192.0.2.20"
ADDRESS = f"{HEAD}:6379"
BRIDGE = "bridge0"
# Current releases want the same one on every node.
TOKEN = secrets.token_hex(32)

# A closed port is noticed in seconds, a node that is only slow is not given up, and no worker starts unasked.
RAY_SETTINGS = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "60000",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}

# The shell stays as the node's pid 1.
JOIN = """set -e
name=$1 address=$2 heads=$3 own=$4; shift 4
mount --bind "$own" "$heads"
hostname "$name"
until ip link set dev eth0 up 2>/dev/null; do sleep 0.05; done
ip link set dev lo up
ip address add "$address/24" dev eth0
"$@" &
while :; do sleep 1000; done"""


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


def give_token(home: Path) -> None:
    (home / ".ray").mkdir(exist_ok=True)
    (home / ".ray" / "auth_token").write_text(TOKEN)


class Node:
    def __init__(
        self, name: str, address: str, cpus: int, gpus: int = 0, has_headlet: bool = True, gpu_types: str = ""
    ) -> None:
        self.name, self.address, self.folder = name, address, SCRATCH / name
        self.home, self.tmp, self.bin = (self.folder / part for part in ("home", "tmp", "bin"))
        for folder in (self.home, self.tmp, self.bin):
            folder.mkdir(parents=True, exist_ok=True)
        give_token(self.home)
        if has_headlet:
            (self.bin / "headlet").symlink_to(HEADLET)
        own = {"HOME": str(self.home), "TMPDIR": str(self.tmp), "PATH": f"{self.bin}:{os.environ['PATH']}"}
        env = {**os.environ, **RAY_SETTINGS, **own, "NODE_NAME": name, "PYTHONUNBUFFERED": "1"}
        env["PYTHONPATH"] = str(self.bin)
        start = [sys.executable, Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
        start += [f"--node-ip-address={address}", f"--num-cpus={cpus}", f"--num-gpus={gpus}", f"--memory={4 << 30}"]
        start += [
            "--object-store-memory=100000000",
            "--resources",
            json.dumps({f"accelerator_type:{one}": 1 for one in gpu_types.split()}),
        ]
        if address == HEAD:
            self.daemon = Daemon([*start, "--head", "--include-dashboard=false"], env, self.folder / "ray.log")
        else:
            self._join([*start, f"--address={ADDRESS}"], env)

    def _join(self, start: list[str | Path], env: dict[str, str]) -> None:
        (self.folder / "shadow").mkdir()
        unshare = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        place = [self.name, self.address, SCRATCH / "head", self.folder / "shadow"]
        self.daemon = Daemon([*unshare, "bash", "-c", JOIN, "init", *place, *start], env, self.folder / "ray.log")
        self.daemon.until("the node has its namespaces", self.daemon.descendants)
        ip(f"link add name {self.name} type veth peer name eth0 netns {self.daemon.child.pid}")
        ip(f"link set dev {self.name} master {BRIDGE} up")

    def until_started(self) -> None:
        self.daemon.until(f"Ray runs on {self.name}", lambda: "Ray runtime started" in self.daemon.log.read_text())

    def is_in_ray(self) -> bool:
        return any(node["Alive"] and node["NodeManagerAddress"] == self.address for node in ray.nodes())

    def unplug(self) -> None:
        ip(f"link set dev {self.name} nomaster")

    def stall_workers(self) -> None:
        """Ray's workers hang as they start, so the node can be given a gang but cannot begin it."""
        (self.bin / "sitecustomize.py").write_text("import signal; signal.pause()")

    def kill_raylet(self) -> None:
        for raylet in self._matching(lambda command: command[0].endswith("/raylet")):
            raylet.kill()

    def kill_ray_worker(self) -> None:
        def only() -> psutil.Process | None:
            found = self._matching(lambda command: command[0].startswith("ray::Rank"))
            return found[0] if len(found) == 1 else None

        # The last gang's may still be on its way out.
        until("there is just one rank", only).kill()

    def _matching(self, accept) -> list[psutil.Process]:
        def matches(process: psutil.Process) -> bool:
            try:
                return accept(process.cmdline() or [""])
            except psutil.NoSuchProcess:
                return False

        return list(filter(matches, self.daemon.descendants()))

    def leave(self) -> None:
        # Plugged in, so that Ray sees its connections close.
        ip(f"link set dev {self.name} master {BRIDGE}")
        self.kill_raylet()
        until(f"Ray has noticed that {self.name} is gone", lambda: not self.is_in_ray())
        self.daemon.kill()


class Cluster:
    """Only the head and `big` have two CPUs, or GPUs. `small` has no headlet on its PATH."""

    def __init__(self) -> None:
        ip(f"link add name {BRIDGE} address 02:00:00:00:00:01 type bridge")
        ip(f"address add {HEAD}/24 dev {BRIDGE}")
        ip(f"link set dev {BRIDGE} up")
        self.head = Node("head", HEAD, cpus=3, gpus=2, gpu_types="V100 V100-32G")
        self.head.until_started()
        self.big = Node("big", "192.0.2.9", cpus=2, gpus=2, gpu_types="V100")
        self.small = Node("small", "192.0.2.10", cpus=1, has_headlet=False)
        self.nodes = [self.head, self.big, self.small]
        for node in self.nodes:
            node.until_started()
        ray.init(address=ADDRESS, namespace="tests", log_to_driver=False, logging_level="ERROR")
        until("every node has joined", lambda: all(node.is_in_ray() for node in self.nodes))

    def stop(self) -> None:
        ray.shutdown()
        for node in self.nodes:
            node.daemon.kill()

    def groups(self) -> list[str]:
        """The state of each placement group that has not been removed."""
        states = [group["state"] for group in ray.util.placement_group_table().values()]
        return sorted(state for state in states if state != "REMOVED")

    def claims(self) -> list[str]:
        return [actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)]

    def litter(self) -> list[Path]:
        return [path for node in self.nodes for path in node.tmp.glob("headlet-*")]
