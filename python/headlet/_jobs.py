"""Submitting, following and listing jobs."""

from __future__ import annotations

import contextlib
import io
import json
import os
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, overload

from . import _binary, _options
from ._errors import HeadletError, InvalidInput, JobFailed
from ._watcher import Watcher, hold

if TYPE_CHECKING:
    from typing_extensions import Unpack

_UNFINISHED = ("pending", "setting_up", "running", "cancelling")
# So that even a timeout of 0 finds a job that has ended.
_TIME_TO_ASK = 0.25


@dataclass(frozen=True)
class Status:
    """How a job stood when it was asked. `json` has every field of `headlet status --json`."""

    id: int
    member: int | None
    name: str | None
    state: str
    reason: str | None
    exit_code: int | None
    signal: int | None
    gpus: list[str]
    values: dict[str, str]
    json: dict[str, Any] = field(repr=False)

    @classmethod
    def from_json(cls, job: dict[str, Any]) -> Status:
        names = ("id", "member", "name", "state", "reason", "exit_code", "signal", "gpus")
        return cls(**{name: job[name] for name in names}, values=job.get("values", {}), json=job)

    @property
    def job(self) -> Job:
        return Job(self.id, self.member)

    @property
    def is_final(self) -> bool:
        return self.state not in _UNFINISHED

    @property
    def succeeded(self) -> bool:
        return self.state == "succeeded"

    def __str__(self) -> str:
        return f"job {self.job} {self.state}" + (f": {self.reason}" if self.reason else "")


@dataclass(frozen=True)
class Job:
    """A job, or one member of an array or a pipeline. It is only an id, so any process can make one."""

    id: int
    member: int | None = None

    def __str__(self) -> str:
        return str(self.id) if self.member is None else f"{self.id}.{self.member}"

    def status(self) -> Status:
        return status_of(str(self))

    def members(self) -> list[Status]:
        """An array's elements, or a pipeline's tasks."""
        return _list(str(self.id))

    def wait(self, timeout: float | timedelta | None = None, *, check: bool = False) -> Status:
        """Returns once the job's last process is gone, through agent restarts.

        After `timeout` seconds it raises `TimeoutError`, and the job goes on. With `check`, a job that did not succeed
        raises `JobFailed`.
        """
        if isinstance(timeout, str):
            raise InvalidInput(f"wait takes seconds or a timedelta, and not {timeout!r}")
        if isinstance(timeout, timedelta):
            timeout = timeout.total_seconds()
        with contextlib.closing(Watcher()) as watcher:
            watcher.add(str(self))
            try:
                _, ended = watcher.next_end(None if timeout is None else max(timeout, _TIME_TO_ASK))
            except socket.timeout:
                raise TimeoutError(f"job {self} has not ended within {timeout} s, and goes on") from None
        if isinstance(ended, HeadletError):
            raise ended
        status = Status.from_json(ended)
        if check and not status.succeeded:
            raise JobFailed(status)
        return status

    @overload
    def logs(
        self,
        follow: Literal[False] = False,
        *,
        tail: int | None = ...,
        attempt: int | None = ...,
        rank: int | None = ...,
    ) -> str: ...

    @overload
    def logs(self, follow: Literal[True], *, tail: int | None = ..., rank: int | None = ...) -> Iterator[str]: ...

    def logs(
        self, follow: bool = False, *, tail: int | None = None, attempt: int | None = None, rank: int | None = None
    ) -> str | Iterator[str]:
        """The output so far. With `follow`, its lines and a progress bar's frames as they come, to its end.

        If a full disk or a deleted log has lost a part, it raises `HeadletError`; with `follow`, after the lines that
        are left.
        """
        options = {"follow": bool(follow), "tail": tail, "attempt": attempt, "rank": rank}
        arguments = ["logs", *_options.flags(options), str(self)]
        return _lines(arguments) if follow else _binary.run(*arguments).decode(errors="replace")

    def cancel(self, grace: _options.Duration | None = None) -> Status:
        """Returns once the job's processes are gone. `grace` replaces its time between TERM and KILL."""
        _binary.run("cancel", *_options.flags({"grace": grace}), str(self), logs_notes=False)
        return self.status()


def submit(command: _options.Command, /, **options: Unpack[_options.JobOptions]) -> Job:
    """Queues a job, and returns once it is on disk.

    `command` is a program with its exact arguments as a list, a script for bash, or the path of a task file. The
    options are those of `headlet submit`. With `tied=True` it is cancelled when this process ends in any way.
    """
    queued = send(command, options)
    if options.get("tied"):
        hold(str(queued))
    return queued


def send(command: _options.Command, options: Mapping[str, Any]) -> Job:
    arguments, extras = _options.submission(command, options)
    # An interrupted caller would never learn the id. A key finds the job again, and may name an earlier one.
    undo = None if options.get("key") else lambda printed: Job(int(printed)).cancel()
    return Job(int(_binary.run("python", "submit", *arguments, stdin=extras, undo=undo)))


@contextlib.contextmanager
def cancelled_by_ctrl_c(queued: Job) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        queued.cancel()
        raise


def job(which: int | str) -> Job:
    """The job with this id or name, or a member such as `"7.3"`."""
    return status_of(str(which)).job


def this_job() -> Job:
    """In a job's process: that job, or its element of an array."""
    index = os.environ.get("HEADLET_ARRAY_INDEX")
    return Job(int(os.environ["HEADLET_JOB_ID"]), int(index) if index else None)


def jobs(
    *,
    all: bool = False,
    state: str | Sequence[str] | None = None,
    name: str | None = None,
    since: _options.Duration | None = None,
    last: int | None = None,
    user: str | None = None,
) -> list[Status]:
    """The unfinished jobs, as `headlet queue` lists them. Each option but `user` takes in finished ones too."""
    options = {"all": all, "state": state, "name": name, "since": since, "last": last, "user": user}
    return _list(*_options.flags(options))


def status_of(which: str) -> Status:
    return Status.from_json(json.loads(_binary.run("status", "--json", "--", which)))


def _list(*arguments: str) -> list[Status]:
    return [Status.from_json(each) for each in json.loads(_binary.run("queue", "--json", *arguments))]


def _lines(arguments: list[str]) -> Iterator[str]:
    import tempfile

    # A pipe could fill with notes while nobody reads it.
    with tempfile.TemporaryFile() as notes:
        with _binary.start(arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=notes) as process:
            assert process.stdout
            try:
                yield from io.TextIOWrapper(process.stdout, encoding="utf-8", errors="replace", newline="")
                process.wait()
            finally:
                process.kill()
        notes.seek(0)
        _binary.check(process.returncode, notes.read())
