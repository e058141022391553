"""The caller's side of a warm pool's job, and of each worker in it."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, CancelledError
from typing import NamedTuple

from .. import _binary, _jobs, _sockets
from .._errors import HeadletError
from .._jobs import Job
from .._watcher import hold
from . import channel
from .errors import WorkerDied
from .pickling import Bytes

_HOST = os.path.join(os.path.dirname(__file__), "run_host.py")
_LOOK_EVERY = 0.25
_TIME_TO_EXIT = 5.0


class WorkerOrder(NamedTuple):
    binary: str
    grace: str
    path: list[str]
    argv: list[str]
    authkey: bytes
    preload: list[str]
    has_initializer: bool


class Worker:
    """`calls` leads to the worker, and `control` to its keeper."""

    def __init__(self, calls: socket.socket, control: socket.socket) -> None:
        self._calls = calls
        self._control = control
        self.calls_done = 0

    def run(self, call: Bytes) -> bytearray:
        """Raises `EOFError` if the worker died in the call, or `ConnectionError` if it died before it had read it."""
        channel.send(self._calls, call)
        return channel.receive(self._calls)

    def kill(self) -> None:
        """Has its tree ended. Any thread may call this."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def close(self) -> WorkerDied:
        """Lets it exit, and returns how it ended once nothing of its tree is left."""
        self._calls.close()
        self._control.settimeout(_TIME_TO_EXIT)
        report = b""
        with self._control, contextlib.suppress(ConnectionError):
            while True:
                try:
                    piece = self._control.recv(256)
                except socket.timeout:
                    self.kill()
                    continue
                if not piece:
                    break
                report += piece
        # Without a report its keeper was killed, and took it along.
        ended = json.loads(report) if report else {"exit_code": None, "signal": None}
        return WorkerDied(f"the call's worker {_describe(**ended)}; the pool goes on", **ended)


def _describe(exit_code: int | None, signal: int | None) -> str:
    if signal:
        return f"was killed by {_SIGNAL_NAMES.get(signal, f'signal {signal}')}"
    return "was killed" if exit_code is None else f"exited with {exit_code}"


_SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}


class Host:
    """The job that all of a pool's workers are forked in. It is started when first needed, and again if it has died."""

    def __init__(self, grace: str, preload: Iterable[str], *, has_initializer: bool) -> None:
        self._grace = grace
        self._preload = list(preload)
        self._has_initializer = has_initializer
        self._lock = threading.Lock()
        self._job: Job | None = None
        self._untie: Callable[[], None] = lambda: None
        self._cancelled: Job | None = None
        self._socket: socket.socket | None = None
        self._to_import: list[str] = []

    def learn(self, modules: list[str]) -> None:
        """Later workers start with these imported."""
        with self._lock:
            self._to_import += modules

    def fork(self, is_wanted: Callable[[], bool]) -> Worker:
        """Raises `CancelledError` if the worker is no longer wanted while the job waits to start."""
        while not self._lock.acquire(timeout=_LOOK_EVERY):
            if not is_wanted():
                raise CancelledError
        try:
            if self._socket:
                with contextlib.suppress(ConnectionError):
                    return self._order(self._socket)
                ended = self._end_job()
                if ended and ended.state == "cancelled":
                    self._cancelled = ended.job
            if self._cancelled:
                raise BrokenExecutor(
                    f"job {self._cancelled}, which held the workers, was cancelled; make a new Executor"
                )
            self._socket = self._start(is_wanted)
            self._to_import = list(self._preload)
            return self._order(self._socket)
        finally:
            self._lock.release()

    def _order(self, host: socket.socket) -> Worker:
        path = [os.path.abspath(entry) for entry in sys.path]
        authkey = bytes(multiprocessing.current_process().authkey)
        order = WorkerOrder(
            _binary.path(), self._grace, path, sys.argv, authkey, self._to_import, self._has_initializer
        )
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            pairs = [_sockets.pair(), _sockets.pair()]
            calls, control = (ours.enter_context(pair[0]) for pair in pairs)
            descriptors = [theirs.enter_context(pair[1]).fileno() for pair in pairs]
            # What a call prints goes where this process's output does.
            for number, stream in enumerate((sys.__stdout__, sys.__stderr__), 1):
                descriptors.append(number if stream else theirs.enter_context(open(os.devnull, "wb")).fileno())
            channel.send(host, pickle.dumps(order), descriptors)
            ours.pop_all()
        self._to_import = []
        return Worker(calls, control)

    def _start(self, is_wanted: Callable[[], bool]) -> socket.socket:
        # An abstract address leaves no file behind, however this process ends.
        address = "headlet-" + os.urandom(16).hex()
        with _sockets.own(socket.socket(socket.AF_UNIX)) as listener:
            listener.bind("\0" + address)
            listener.listen()
            listener.settimeout(_LOOK_EVERY)
            # It reserves nothing, so it starts at once as the standard pool does, also from within a job.
            options = {"name": "python-workers", "cpus": 0, "gpus": 0, "grace": self._grace, "kill_mode": "tree"}
            job = _jobs.send([sys.executable, _HOST, address], {**options, "tied": True})
            self._untie = hold(str(job))
            while is_wanted():
                try:
                    host = _sockets.own(listener.accept()[0])
                except socket.timeout:
                    if (status := job.status()).is_final:
                        raise BrokenExecutor(f"the workers did not start: {status}\n{job.logs(tail=20)}") from None
                    continue
                if channel.is_same_user(host):
                    self._job = job
                    return host
                host.close()
        job.cancel()
        raise CancelledError

    def _end_job(self) -> _jobs.Status | None:
        host, job = self._socket, self._job
        self._socket = self._job = None
        if host and job:
            host.close()
            # The job ends by itself, with or without an agent to say so.
            try:
                return job.wait(_TIME_TO_EXIT)
            except (HeadletError, TimeoutError):
                return None
            finally:
                self._untie()
        return None

    def let_go(self) -> None:
        """Has the job end, without waiting for that."""
        if host := self._socket:
            with contextlib.suppress(OSError):
                host.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        with self._lock:
            self._end_job()
