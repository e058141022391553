"""The program of a warm pool's job. It forks a worker whenever the caller asks, and ends when the caller has gone."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import traceback
from typing import NoReturn

from headlet import _sockets
from headlet._functions import channel, run_worker
from headlet._functions.host import WorkerOrder

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


def _become_keeper(order: WorkerOrder, calls: int, control: int, stdout: int, stderr: int) -> NoReturn:
    """Forks the worker, then turns into headlet's binary, which ends the worker's tree and tells the caller how."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        worker = os.fork()
        # Both make the group, since either may run first.
        with contextlib.suppress(OSError):
            os.setpgid(worker, worker)
        if worker == 0:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
            for descriptor in (control, stdout, stderr):
                os.close(descriptor)
            run_worker.serve(_sockets.own(socket.socket(fileno=calls)), order)
            os._exit(0)
        os.dup2(control, 0)
        os.dup2(control, 1)
        os.execv(order.binary, [order.binary, "python", "keep", str(worker), order.grace])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _reap(*_: object) -> None:
    """If SIGCHLD were ignored instead, the kernel would drop the keepers' and workers' CPU time from the job's."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main(address: str) -> None:
    caller = _sockets.own(socket.socket(socket.AF_UNIX))
    if caller.connect_ex("\0" + address) != 0 or not channel.is_same_user(caller):
        sys.exit("headlet: the Python program that wanted these workers has gone, or is in another network namespace")
    signal.signal(signal.SIGCHLD, _reap)
    while True:
        try:
            message, descriptors = channel.receive_with_descriptors(caller, 4)
        except (EOFError, ConnectionError):
            # What was preloaded may have threads that never end.
            os._exit(0)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        order: WorkerOrder = pickle.loads(message)
        sys.path = order.path
        if order.preload:
            _preload(order.preload)
        # A collection in a worker would otherwise copy every page that holds an object.
        gc.freeze()
        if os.fork() == 0:
            _become_keeper(order, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _preload(modules: list[str]) -> None:
    # An import may run a program, and wait for its exit code.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for name in modules:
        # A call that needs the module meets the same error, where its caller sees it.
        with contextlib.suppress(BaseException):
            importlib.import_module(name)
    signal.signal(signal.SIGCHLD, _reap)
    _reap()


if __name__ == "__main__":
    main(sys.argv[1])
