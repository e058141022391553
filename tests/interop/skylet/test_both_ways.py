"""The same tasks under Python's skylet, on Ray, and natively under headlet."""

import re

import pytest

from harness.node import Node
from harness.programs import generated
from harness.runtime import NEW
from harness.waiting import until

pytestmark = pytest.mark.per_release

AWKWARD = "it's \"$HOME\" `id` \\n\nscript = None\nsky_env_vars_dict['A'] = 'b'\té\u2028\x1b"
# Ray forwards output late, and drops what it has not sent when the driver exits. So a task stays until it is heard.
HEARD = "echo last; until grep -q 'm last$' ~/sky_logs/*-$NAME/run.log; do sleep 0.1; done"
SURROUNDINGS = "env -0 > ~/$NAME.env; pwd; nice; umask; echo $-; sh -c 'yes | true'; readlink /proc/self/fd/0"
# What only names the process that runs the job.
PLUMBING = re.compile(r"_?RAY_.*|HEADLET_.*|SHLVL|_|OLDPWD|SPT_NOENV|PYTHON(PATH|BREAKPOINT|WARNINGS)|LD_PRELOAD")
# headlet gives these to every job that has GPUs.
FOR_GPUS = {"CUDA_DEVICE_ORDER", "PET_MASTER_PORT"}

TASKS = {
    "plain": {
        "setup": f"env -0 > ~/setup.env; echo $AWKWARD; {HEARD}; ".replace("last", "set up") + "true",
        "run": f"{SURROUNDINGS}; echo \"$AWKWARD\"; echo err >&2; printf 'dos\\r\\n\\n\\xff\\na\\rb\\n'; {HEARD}",
        "name": None,
    },
    "gpus": {"run": f"{SURROUNDINGS}; {HEARD}; exit 7", "gpus": 2, "cpus": 2},
    "share": {"run": f"{SURROUNDINGS}; {HEARD}; sh -c 'exit 139'", "gpus": 0.5},
    "signal": {"run": f"{HEARD}; kill -USR1 $$"},
    "setup-fails": {"setup": f"{HEARD}; exit 3", "run": "echo never"},
    "setup-only": {"setup": HEARD, "run": None},
}


def environment(path):
    pairs = (entry.split("=", 1) for entry in path.read_text().split("\0") if entry)
    return {name: value for name, value in pairs if not PLUMBING.fullmatch(name) and name not in FOR_GPUS}


def shown(log):
    """What a client shows of it, less what Ray chose to warn of."""
    lines = log.read_bytes().decode().split("\n")
    first = next(number for number, line in enumerate(lines) if "Waiting for task resources" in line)
    return [re.sub(r"pid=\d+", "pid=N", line) for line in lines[first:] if not re.match(r"\S*\(raylet\)", line)]


def play(server):
    with Node(f"both-ways-{server}") as node:
        # A login's files count, and both environments begin as the raylet's.
        (node.home / ".bashrc").write_text("export FROM_BASHRC=yes\n")
        getattr(node, f"start_{server}")()
        seen = {}
        for name, task in TASKS.items():
            program = generated(**task, env={"NAME": name, "AWKWARD": AWKWARD})
            job_id = node.grpc.submit(program, name=name)
            until(f"{name} has ended", lambda job_id=job_id: node.row(job_id)["end_at"])
            # A driver writes its last line after the row, and leaves its own mark in the process table until then.
            until(f"{name}'s log is whole", lambda job_id=job_id: not node.driver_lives(job_id))
            row, log = node.row(job_id), node.run_log(job_id)
            seen[name, "row"] = row["status"], row["start_at"] is None, NEW and row["exit_codes"]
            seen[name, "log"] = shown(log)
            seen[name, "files"] = {path.name: path.read_bytes() for path in log.parent.glob("tasks/*")}
            if server == "headlet":
                assert node.twin(job_id)["labels"]["skypilot.runs_on"] == "headlet"
        return seen | {(path.stem, "environment"): environment(path) for path in node.home.glob("*.env")}


def apart(one, other):
    return dict(one.items() - other.items()) if isinstance(one, dict) else one


def test_a_native_job_is_the_same_job(ray_head):
    on_ray, native = play("skylet"), play("headlet")
    assert on_ray.keys() == native.keys()
    assert on_ray["gpus", "environment"]["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert on_ray["plain", "environment"]["AWKWARD"] == AWKWARD
    wrong = [
        f"{case}\n  Ray    {apart(on_ray[case], native[case])!r}\n  native {apart(native[case], on_ray[case])!r}"
        for case in on_ray
        if on_ray[case] != native[case]
    ]
    if wrong:
        pytest.fail("\n".join(wrong), pytrace=False)
