"""Calls that are jobs. Each has a folder, with the pickled call and, once it has run, the outcome."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import os
import pickle
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from .. import _binary, _jobs
from .._errors import Forbidden, HeadletError, InvalidInput, Overloaded
from .._jobs import Job, Status
from .._watcher import MOST_WATCHED, Watcher
from . import pickling
from .errors import CallFailed, CallTimedOut, WorkerDied
from .future import Future, T, Work, surviving_callbacks
from .threads import Threads

# By its path, since `python -m` would import from the current folder, which may be another user's.
_RUNNER = Path(__file__).with_name("run_call.py")
RAISED = 1
"""The job's exit code if the call raised."""


def calls_folder() -> Path:
    return Path(os.fsdecode(_binary.run("python", "calls")))


def outcome_file(folder: Path, job: Job) -> Path:
    return folder / f"outcome-{job}"


def mark_in_use(folder: Path, job: Job) -> None:
    """`headlet prune` removes the folder once no job that it names is on record."""
    (folder / f"job-{job.id}").touch()


@contextlib.contextmanager
def durable_file(path: Path) -> Iterator[IO[bytes]]:
    """It appears whole or not at all, and lasts through a power cut, as its job does."""
    partial = path.with_name(path.name + ".partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _sync(path.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_call(root: Path, work: Work, initializer: bytes | None, options: Mapping[str, Any]) -> Path:
    folder = Path(tempfile.mkdtemp(dir=root, prefix="call-"))
    try:
        copied = os.path.abspath(options.get("cwd") or ".") if options.get("snapshot") else None
        with durable_file(folder / "call") as file:
            pickle.dump(([os.path.abspath(entry) for entry in sys.path], sys.argv, copied, initializer), file)
            pickling.dump_call(work, file)
        _sync(root)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


def submit_call(folder: Path, options: Mapping[str, Any]) -> Job:
    try:
        job = _jobs.send([sys.executable, _RUNNER, folder], options)
    except (HeadletError, TypeError):
        shutil.rmtree(folder, ignore_errors=True)
        raise
    # The job makes the same mark, and its id must not be lost for this one.
    with contextlib.suppress(OSError):
        mark_in_use(folder, job)
    return job


def collect(folder: Path, status: Status) -> Any:
    """The value of a call whose job is final, or its exception."""
    if status.state == "cancelled":
        raise concurrent.futures.CancelledError(str(status))
    if status.succeeded or (status.state, status.exit_code) == ("failed", RAISED):
        outcome = b""
        with contextlib.suppress(FileNotFoundError):
            outcome = outcome_file(folder, status.job).read_bytes()
        # Arguments can be large, and only a call that failed is worth a `rerun`. An array's elements share theirs.
        if status.succeeded and status.member is None:
            with contextlib.suppress(OSError):
                (folder / "call").unlink()
        if outcome:
            return pickling.load_outcome(outcome)
    kinds = {"timed_out": CallTimedOut, "failed": WorkerDied, "succeeded": WorkerDied}
    message = f"{status}, and its call gave no result; `headlet logs {status.job}` shows its output"
    raise kinds.get(status.state, CallFailed)(message, status.exit_code, status.signal)


def result(job: Job | int | str, timeout: float | None = None) -> Any:
    """Waits for a queued call that any process of this user made, and returns its value or raises its exception."""
    status = _jobs.status_of(str(job))
    found = re.search(rf"/{re.escape(_RUNNER.name)}'? .*/(call-\w+)'?$", status.json["command"])
    if not found:
        raise InvalidInput(f"job {status.job} is not a call of an Executor, so it has no result; see its `logs()`")
    if status.json["kind"] == "array" and status.member is None:
        raise InvalidInput(f"job {status.job} is an array; name one of its elements, such as '{status.job}.0'")
    # Loading a pickle runs its author's code.
    if status.json.get("uid") not in (None, os.geteuid()):
        raise Forbidden(f"job {status.job} is {status.json['user']}'s, and only they can load its result")
    return collect(calls_folder() / found[1], status.job.wait(timeout))


class QueuedFuture(Future[T]):
    def __init__(self, calls: QueuedCalls) -> None:
        super().__init__()
        self._calls = calls

    def running(self) -> bool:
        if self.done() or not self.job:
            return False
        status = self.job.status()
        return status.state != "pending" and not status.is_final

    def _cancel(self, *, spares_running: bool) -> bool:
        if self.done() or not self.job:
            return self.cancelled()
        if spares_running and self.job.status().json["started_at"]:
            return False
        # This may be a callback, in the thread that would otherwise hear of the end.
        self._calls.finish(str(self.job), self.job.cancel())
        return self._await_cancelled()


class QueuedCalls:
    def __init__(self, options: Mapping[str, Any], initializer: bytes | None) -> None:
        self._options = options
        self._initializer = initializer
        self._root = calls_folder()
        self._lock = threading.Lock()
        self._unfinished: dict[str, tuple[QueuedFuture[Any], Path]] = {}
        self._watcher: Watcher | None = None
        self._threads = Threads("headlet-calls")

    def submit(self, work: Work) -> Future[Any]:
        if self._options.get("tied") and len(self._unfinished) >= MOST_WATCHED:
            raise Overloaded(f"an Executor holds at most {MOST_WATCHED} tied calls; wait for some, or leave out `tied`")
        future: QueuedFuture[Any] = QueuedFuture(self)
        try:
            folder = write_call(self._root, work, self._initializer, self._options)
        except Exception as error:
            future.set_exception(error)
            return future
        name = getattr(work[0], "__name__", type(work[0]).__name__).strip("<>")[:60]
        future.job = submit_call(folder, {"name": name, **self._options})
        with _jobs.cancelled_by_ctrl_c(future.job):
            self._watch(future, folder)
        return future

    def _watch(self, future: QueuedFuture[Any], folder: Path) -> None:
        with self._lock:
            if not self._watcher:
                watcher = Watcher(ties=bool(self._options.get("tied")))
                self._threads.start(functools.partial(self._listen, watcher))
                self._watcher = watcher
            self._watcher.add(str(future.job))
            self._unfinished[str(future.job)] = (future, folder)

    def _listen(self, watcher: Watcher) -> None:
        """Lasts while any call is unfinished."""
        with contextlib.closing(watcher):
            try:
                while self._is_needed():
                    job, ended = watcher.next_end()
                    with surviving_callbacks():
                        self.finish(job, ended if isinstance(ended, HeadletError) else Status.from_json(ended))
            except HeadletError as error:
                with self._lock:
                    self._watcher = None
                    unheard = list(self._unfinished)
                for job in unheard:
                    with surviving_callbacks():
                        self.finish(job, error)

    def _is_needed(self) -> bool:
        with self._lock:
            if not self._unfinished:
                self._watcher = None
            return bool(self._unfinished)

    def finish(self, job: str, ended: Status | HeadletError) -> None:
        with self._lock:
            if job not in self._unfinished:
                return
            future, folder = self._unfinished.pop(job)
        if isinstance(ended, HeadletError):
            future.set_exception(ended)
            return
        if ended.state == "cancelled":
            future._set_cancelled()
            return
        try:
            value = collect(folder, ended)
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(value)

    def unfinished(self) -> list[Future[Any]]:
        with self._lock:
            return [future for future, _ in self._unfinished.values()]

    def close(self) -> None:
        """Nothing is kept warm, so there is nothing to let go."""

    def join(self) -> None:
        self._threads.join()
