"""What a test asks a head node about its agent."""

import json
import re

from harness.machine import Machine
from harness.waiting import until


def served_by(head: Machine) -> str:
    """Who listens on skylet's port: "headlet", or Python's "skylet", which `sky launch` does not wait for."""
    ask = 'ss -Hltnp "sport = :$(cat .sky/skylet_port)"'
    listener = until("an agent listens", lambda: re.search(r"pid=(\d+)", head.run(ask)))
    return "skylet" if "python" in head.run(f"readlink /proc/{listener[1]}/exe") else "headlet"


def headlet_processes(head: Machine) -> list[str]:
    """The agent's, and the Python that it keeps warm."""
    commands = head.run("ps -eo args=").splitlines()
    return [command for command in commands if re.search(r"(^|/)headlet(-worker)?( |$)|_headlet_", command)]


def has_job_processes(head: Machine) -> bool:
    return "sky_job_" in head.run("ps -eo args=")


def runners(head: Machine) -> dict[int, str]:
    """What ran each of SkyPilot's jobs, by its id: "headlet", or "ray" and the reason."""
    jobs = [job["labels"] for job in json.loads(head.run("headlet queue --all --json"))]
    return {
        int(job["skypilot.job_id"]): ": ".join(
            job[key] for key in ("skypilot.runs_on", "skypilot.why_ray") if key in job
        )
        for job in jobs
        if "skypilot.job_id" in job
    }
