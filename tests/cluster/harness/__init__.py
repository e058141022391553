"""Importing any of this refuses to go on outside the namespaces that `run` makes."""

import os
from pathlib import Path


def _is_cut_off() -> bool:
    has_routes = len(Path("/proc/net/route").read_text().splitlines()) > 1
    ipv6 = Path("/proc/net/ipv6_route")
    ipv6_routes = ipv6.read_text().splitlines() if ipv6.exists() else []
    return not has_routes and all(route.split()[-1] == "lo" for route in ipv6_routes)


def _fault() -> str | None:
    scratch = os.environ.get("HEADLET_CLUSTER_SCRATCH")
    if not scratch or not Path.home().is_relative_to(scratch):
        return "HOME is not temporary"
    if not _is_cut_off():
        return "the network has a route out"
    if os.getppid() != 1 or f"HEADLET_CLUSTER_SCRATCH={scratch}".encode() not in Path("/proc/1/environ").read_bytes():
        return "the process table is shared"
    if os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        return "usage reporting is on"
    return None


if fault := _fault():
    raise SystemExit(f"Refusing to run, because {fault}. Use tests/cluster/run.")

SCRATCH = Path(os.environ["HEADLET_CLUSTER_SCRATCH"])
HEADLET = Path(os.environ["HEADLET"])
EXAMPLES = Path(__file__).parents[3] / "examples"
