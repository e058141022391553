"""A state directory with something of every kind in it."""

from typing import Any

from harness import GATED, Cli

FINISHED = ["done", "failed", "killed", "late", "skipped", "sweep", "pipeline", "task", "pooled"]
QUEUED = ["queued", "queued-task", "queued-sweep", "queued-pipeline", "queued-pooled", "follower"]


def make_history(headlet: Cli) -> None:
    """Leaves the agent paused, with a service, a pool and the job `running` up."""
    headlet("run --name done --key once -c 'echo hello'")
    headlet("run --name failed --retries 1 --retry-delay 1ms -c 'echo try $HEADLET_ATTEMPT; exit 3'", code=3)
    headlet("run --name killed -c 'kill -KILL $$'", code=137)
    headlet("submit --name late --timeout 50ms -- sleep 300")
    headlet("submit --name skipped --after failed -- true")
    headlet("submit --name sweep --array 1-3 -c 'echo $HEADLET_ARRAY_INDEX; [ $HEADLET_ARRAY_INDEX != 2 ]'")
    headlet("run pipeline.yaml")
    headlet("run task.yaml --secret TOKEN=hidden")
    headlet("pool apply pool.yaml")
    headlet("run --name pooled --pool warm -c 'echo $MODEL'")
    headlet("serve up service.yaml")
    headlet("wait " + " ".join(FINISHED), code=1)

    headlet("submit --name retrying --retries 1 --retry-delay 4m -c 'exit 5'")
    headlet.await_job("retrying", "retry_at")
    headlet(f"submit --name running --gpus 1 -c {GATED}")
    headlet.await_job("running", "pid")
    headlet("autostop --idle 24h --stop-command true --hook true")

    headlet("pause")
    headlet("cancel " + headlet("submit --name cancelled -- true"))
    headlet(
        "submit --name queued --priority 5 --env A=plain --secret B=hidden --timeout 1h --grace 5s --kill-mode group"
        " --setup 'echo setup' --cleanup 'echo cleanup' -c 'echo $A $B'"
    )
    headlet("submit --name queued-task task.yaml --secret TOKEN=kept")
    headlet("submit --name queued-sweep --array 1-3%1 -c 'echo $HEADLET_ARRAY_INDEX'")
    headlet("submit --name queued-pipeline pipeline.yaml")
    headlet("submit --name queued-pooled --pool warm -c 'echo $MODEL'")
    headlet("submit --name follower --after queued -- echo followed")


def read_history(headlet: Cli) -> dict[str, Any]:
    """What the JSON commands say of it."""
    commands = [f"status {job}" for job in [*FINISHED, *QUEUED, "retrying", "running", "cancelled"]]
    commands += [f"queue {job} --all" for job in ["sweep", "pipeline", "queued-sweep", "queued-pipeline"]]
    commands += ["queue", "queue --all", "serve status", "serve status web", "pool status", "pool status warm"]
    return {command: headlet.json(command) for command in commands}
