"""Refuses to go on outside the namespaces that `run` makes."""

import os
import subprocess
from pathlib import Path


def _fault() -> str | None:
    scratch = os.environ.get("HEADLET_SKY_SCRATCH")
    if not scratch or Path.home() != Path(scratch):
        return "HOME is not temporary"
    if os.getppid() != 1 or f"HEADLET_SKY_SCRATCH={scratch}".encode() not in Path("/proc/1/environ").read_bytes():
        return "the process table is shared"
    if subprocess.check_output(["ip", "link", "show", "up"]):
        return "the network is not a fresh one"
    return None


def require() -> None:
    if fault := _fault():
        raise SystemExit(f"Refusing to run, because {fault}. Use tests/sky/run.")
