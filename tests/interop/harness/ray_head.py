"""A real Ray head on loopback."""

import os
import subprocess
from pathlib import Path

import psutil
from sky.skylet import constants

from harness import network, processes
from harness.runtime import HOME, PYTHON, SCRATCH
from harness.waiting import until

CPUS = 2
GPUS = 2


class RayHead:
    def __enter__(self) -> "RayHead":
        network.reset()
        self._env = {**os.environ, "HOME": str(HOME), "RAY_SCHEDULER_EVENTS": "0", "RAY_DEDUP_LOGS": "0"}
        self._cli = [PYTHON, str(Path(PYTHON).with_name("ray"))]
        options = [
            "--head",
            "--block",
            "--disable-usage-stats",
            "--include-dashboard=false",
            f"--port={constants.SKY_REMOTE_RAY_PORT}",
            f"--num-cpus={CPUS}",
            f"--num-gpus={GPUS}",
            f'--resources={{"T4": {GPUS}}}',
            "--object-store-memory=100000000",
            f"--temp-dir={SCRATCH / 'ray_skypilot'}",
        ]
        log = SCRATCH / "ray.log"
        child = processes.start([*self._cli, "start", *options], {**self._env, "PYTHONUNBUFFERED": "1"}, SCRATCH, log)
        self._root = psutil.Process(child.pid)
        processes.shared.append(self._root)
        until("Ray has started", lambda: "Ray runtime started" in log.read_text() or child.returncode is not None)
        assert child.returncode is None, log.read_text()
        self.daemons: list[psutil.Process] = [self._root, *self._root.children()]
        return self

    def __exit__(self, *_: object) -> None:
        # By pid: `ray stop` would search the process table.
        processes.shared.remove(self._root)
        processes.kill([self._root, *self._root.children(recursive=True)])

    def is_healthy(self) -> bool:
        """Every daemon lives, and the check that SkyPilot's status refresh makes passes."""
        status = subprocess.run([*self._cli, "status"], env=self._env, capture_output=True, timeout=60)
        return status.returncode == 0 and all(map(processes.alive, self.daemons))
