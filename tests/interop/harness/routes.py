"""SkyPilot's two ways to work on a node: gRPC, and by default Python snippets that it sends over SSH."""

import abc
import itertools
import re
from typing import TYPE_CHECKING, Any

from sky.skylet import autostop_lib, constants, job_lib
from sky.utils import message_utils

from harness.programs import Job, Program
from harness.runtime import NEW
from harness.waiting import until_equal

if TYPE_CHECKING:
    from harness.node import Node

BACKEND = "cloudvmray"
RESOURCES = "1x[CPU:1+]"

Hooks = list[dict[str, Any]] | None


class Route(abc.ABC):
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._stamps = (f"sky-{type(self).__name__.lower()}-{count}" for count in itertools.count(1))

    @abc.abstractmethod
    def add(self, name: str = "job", user: str = "alice") -> Job: ...

    @abc.abstractmethod
    def queue(self, job: Job, program: Program) -> None: ...

    @abc.abstractmethod
    def status(self, job_id: int) -> str: ...

    @abc.abstractmethod
    def cancel(self, *job_ids: int) -> list[int]: ...

    @abc.abstractmethod
    def set_autostop(self, minutes: int, down: bool = False, wait_for: str = "jobs", hooks: Hooks = None) -> None: ...

    @abc.abstractmethod
    def is_autostopping(self) -> bool: ...

    def submit(self, program: Program, name: str = "job", user: str = "alice", until: str | None = None) -> int:
        job = self.add(name, user)
        self.queue(job, program)
        if until:
            self.until(job.id, until)
        return job.id

    def until(self, job_id: int, status: str) -> None:
        until_equal(lambda: self.status(job_id), status)


class Grpc(Route):
    def add(self, name: str = "job", user: str = "alice") -> Job:
        reply = self._node.client.add_job(
            job_name=name, username=user, run_timestamp=next(self._stamps), resources_str=RESOURCES, metadata="{}"
        )
        return Job(reply.job_id, reply.log_dir)

    def queue(self, job: Job, program: Program | None, **fields: Any) -> None:
        self._node.client.queue_job(
            job_id=job.id,
            codegen=program(job) if program else None,
            script_path=job.script_path,
            remote_log_dir=job.log_dir,
            **fields,
        )

    def status(self, job_id: int) -> str:
        status = job_lib.JobStatus.from_protobuf(
            self._node.client.get_job_status(job_ids=[job_id]).job_statuses[job_id]
        )
        return status.value if status else "UNSPECIFIED"

    def cancel(self, *job_ids: int) -> list[int]:
        return list(self._node.client.cancel_jobs(job_ids=job_ids).cancelled_job_ids)

    def set_autostop(self, minutes: int, down: bool = False, wait_for: str = "jobs", hooks: Hooks = None) -> None:
        self._node.client.set_autostop(
            idle_minutes=minutes,
            backend=BACKEND,
            wait_for=autostop_lib.AutostopWaitFor(wait_for).to_protobuf(),
            down=down,
            **({"hooks": autostop_lib.hooks_to_protobuf(hooks)} if hooks else {}),
        )

    def is_autostopping(self) -> bool:
        return bool(self._node.client.is_autostopping().is_autostopping)


class Ssh(Route):
    """Runs the snippets in a shell of their own, as sshd would. Nothing here talks to the server."""

    def shell(self, snippet: str) -> str:
        return self._node.run(["bash", "-c", snippet]).stdout

    def add(self, name: str = "job", user: str = "alice") -> Job:
        output = self.shell(job_lib.JobLibCodeGen.add_job(name, user, next(self._stamps), RESOURCES, "{}"))
        [(job_id, log_dir)] = re.findall(r"Job ID: (\d+)\nLog Dir: (.*)", output)
        return Job(int(job_id), log_dir)

    def queue(self, job: Job, program: Program) -> None:
        self.shell(job_lib.JobLibCodeGen.queue_job(job.id, self.upload(job, program)))

    def upload(self, job: Job, program: Program) -> str:
        """Puts the program and an empty log in place, and gives the command that runs it."""
        self._node.expand(job.script_path).write_text(program(job))
        self._node.expand(job.log_dir).mkdir(parents=True)
        self._node.expand(f"{job.log_dir}/run.log").touch()
        steps = [
            job_lib.JOB_CMD_IDENTIFIER.format(job.id),
            *([] if NEW else [f"cd {constants.SKY_REMOTE_WORKDIR}"]),
            f"{constants.SKY_PYTHON_CMD} -u {job.script_path}> {job.log_dir}/run.log 2>&1",
        ]
        return " && ".join(steps)

    def status(self, job_id: int) -> str:
        # Straight from the file, because a snippet takes seconds and this is polled.
        return str(self._node.row(job_id)["status"])

    def cancel(self, *job_ids: int) -> list[int]:
        return list(message_utils.decode_payload(self.shell(job_lib.JobLibCodeGen.cancel_jobs(list(job_ids)))))

    def set_autostop(self, minutes: int, down: bool = False, wait_for: str = "jobs", hooks: Hooks = None) -> None:
        mode, extra = autostop_lib.AutostopWaitFor(wait_for), {"hooks": hooks} if hooks else {}
        self.shell(autostop_lib.AutostopCodeGen.set_autostop(minutes, BACKEND, mode, down, **extra))

    def is_autostopping(self) -> bool:
        return bool(message_utils.decode_payload(self.shell(autostop_lib.AutostopCodeGen.is_autostopping())))
