"""The everyday commands, played on one cluster and kept, so that one agent's can be compared with another's."""

from dataclasses import dataclass, field

import psutil

from harness import text
from harness.journal import Outcome
from harness.machine import Machine
from harness.operator import Mode, Operator

_TASK = {
    "name": "first",
    "resources": {"accelerators": "T4:2"},
    "envs": {"GREETING": 'it\'s "quoted"'},
    "setup": 'echo "setup: $GREETING"',
    "run": 'echo "run: $GREETING on $SKYPILOT_NUM_GPUS_PER_NODE GPUs, $CUDA_VISIBLE_DEVICES, in $PWD"; echo oops >&2',
}

# The argument marks the child in the process table.
_ESCAPED = ("sleep", "7001")


@dataclass
class Tour:
    operator: Operator
    cluster: str
    head: Machine
    mode: Mode
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    jobs: list[int] = field(default_factory=list)
    # As found before the cancel.
    escaped: list[psutil.Process] = field(default_factory=list)

    def _step(self, step: str, arguments: str) -> None:
        outcome = self.operator.attempt(self.mode, arguments)
        self.outcomes[step] = Outcome(outcome.code, text.steady(outcome.text).replace(self.cluster, "CLUSTER"))

    def _submit(self, step: str, arguments: str) -> int:
        self._step(step, arguments)
        self.jobs.append(text.job_id(self.outcomes[step].text))
        return self.jobs[-1]

    def play_jobs(self) -> None:
        cluster = self.cluster
        self.operator.write_yaml(f"{cluster}.yaml", _TASK)
        self._submit("launch", f"launch -y -c {cluster} {cluster}.yaml")
        failed = self._submit("exec that fails", f"exec {cluster} 'printf unfinished; exit 7'")
        self._step("logs", f"logs {cluster} {failed}")
        self._step("logs --status", f"logs {cluster} {failed} --status")
        self._step("logs of no job", f"logs {cluster} 999")

        command = f"echo begun; setsid {' '.join(_ESCAPED)} & echo > ~/{self.mode}; sleep 600"
        running = self._submit("exec -d", f"exec {cluster} -d '{command}'")
        self.head.until_written(self.mode)
        self._submit("exec on a GPU", f"exec {cluster} --gpus T4:1 'echo GPU $CUDA_VISIBLE_DEVICES'")
        self._step("logs --no-follow", f"logs {cluster} {running} --no-follow")
        self.escaped = self.head.processes(*_ESCAPED)
        self._step("cancel", f"cancel -y {cluster} {running}")
        self._step("queue", f"queue {cluster}")

    def play_power(self) -> None:
        self._step("autostop", f"autostop -y {self.cluster} -i 30")
        self._step("status -r", f"status -r {self.cluster}")
        # While a rule is set, every command begins with a refresh, which takes seconds.
        self._step("autostop --cancel", f"autostop -y {self.cluster} --cancel")
        self._step("stop", f"stop -y {self.cluster}")
        self._step("start", f"start -y {self.cluster}")
