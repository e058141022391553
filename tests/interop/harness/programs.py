"""Driver programs: SkyPilot's own for Ray, and stand-ins that start in milliseconds."""

import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

from harness.runtime import NEW, PAYLOAD


class Job(NamedTuple):
    id: int
    log_dir: str

    @property
    def script_path(self) -> str:
        return f"~/.sky/sky_app/sky_job_{self.id}"


Program = Callable[[Job], str]


def stand_in(body: str) -> Program:
    """Python in which `job` is a `Driver` of payload/stand_in.py."""
    library = (PAYLOAD / "stand_in.py").read_text()
    return lambda job: f"{library}\njob = Driver({job.id})\n{textwrap.dedent(body)}\n"


SUCCEEDS = stand_in("job.start(); job.finish()")


def runs_until(gate: str) -> Program:
    return stand_in(f"job.start(); job.wait_at({gate!r}); job.finish()")


def pends_until(gate: str) -> Program:
    """Like a driver that waits for Ray, this holds back every later job."""
    return stand_in(f"job.announce(); job.wait_at({gate!r}); job.start(); job.finish()")


def generated(
    run: str | None,
    setup: str | None = None,
    cpus: float = 0.5,
    gpus: float = 0,
    env: dict[str, str] | None = None,
    name: str | None = "task",
    addresses: tuple[str, ...] = ("127.0.0.1",),
) -> Program:
    """What `sky exec` would generate for a task on one node."""

    # The generators take `CPU` out of the dictionary they are given, so each call gets its own.
    def resources() -> dict[str, float]:
        return {"CPU": cpus, **({"T4": gpus} if gpus else {})}

    def generate(job: Job) -> str:
        log_dir = f"{job.log_dir}/tasks"
        variables = {**(env or {}), "SKYPILOT_TASK_ID": f"sky-test_test-cluster_{job.id}"}
        if NEW:
            from sky.backends.task_codegen import RayCodeGen

            code = RayCodeGen()
            code.add_prologue(job.id)
            code.add_setup(1, resources(), list(addresses), variables, log_dir, setup)
            code.add_task(1, run, name, resources(), log_dir, variables)
        else:
            from sky.backends.cloud_vm_ray_backend import RayCodeGen

            code = RayCodeGen()
            code.add_prologue(job.id)
            code.add_gang_scheduling_placement_group_and_setup(
                1, resources(), list(addresses), variables, setup, f"{log_dir}/setup.log"
            )
            code.add_ray_task(run, name, resources(), log_dir, variables)
        code.add_epilogue()
        return str(code.build())

    return generate


def on_ray(run: str, **task: Any) -> Program:
    """As a later release might generate it, which headlet does not know and leaves to Ray."""
    return lambda job: f"{generated(run, **task)(job)}\n# One more line.\n"


def shell_wait_at(gate: str) -> str:
    return f"until [ -e ~/gates/{gate} ]; do sleep 0.05; done"


# The ways out of a process tree that SkyPilot's own clean-up misses.
ESCAPES = {
    "setsid": "setsid sh -c '{}' &",
    "double-fork": "(sh -c '{}' &)",
    "deaf": "(setsid sh -c 'trap \"\" TERM; {}' &)",
}


def shell_with_strays(name: str) -> str:
    """Announces itself as `name`, and a child for each escape as `<name>-<escape>`. Then waits at the gate `name`."""
    stray = "echo $$ > ~/{}-{}.pid; exec sleep 600 > /dev/null 2>&1"
    escapes = [template.format(stray.format(name, escape)) for escape, template in ESCAPES.items()]
    # In a shell of its own, because the interactive one that runs the task ignores TERM.
    return "\n".join([*escapes, f"sh -c 'echo $$ > ~/{name}.pid; {shell_wait_at(name)}'"])
