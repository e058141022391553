"""Refuses to go on outside the namespaces that `run` makes."""

import os
from pathlib import Path


def _is_cut_off() -> bool:
    ipv4_routes = Path("/proc/net/route").read_text().splitlines()[1:]
    ipv6 = Path("/proc/net/ipv6_route")
    ipv6_routes = ipv6.read_text().splitlines() if ipv6.exists() else []
    return not ipv4_routes and all(route.split()[-1] == "lo" for route in ipv6_routes)


def _fault() -> str | None:
    scratch = os.environ.get("HEADLET_INTEROP_SCRATCH")
    if not scratch or not Path.home().is_relative_to(scratch):
        return "HOME is not temporary"
    if not _is_cut_off():
        return "the network has a route out"
    if os.getppid() != 1 or f"HEADLET_INTEROP_SCRATCH={scratch}".encode() not in Path("/proc/1/environ").read_bytes():
        return "the process table is shared"
    if (os.environ.get("SKYPILOT_DISABLE_USAGE_COLLECTION"), os.environ.get("RAY_USAGE_STATS_ENABLED")) != ("1", "0"):
        return "usage reporting is on"
    return None


def require() -> None:
    if fault := _fault():
        raise SystemExit(f"Refusing to run, because {fault}. Use tests/interop/run.")
