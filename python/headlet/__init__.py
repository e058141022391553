"""Jobs and functions on the headlet agent, which is started if none is running.

    job = headlet.submit(["python", "train.py"], gpus=1)
    with headlet.Executor(max_workers=4) as pool:
        squares = list(pool.map(lambda n: n * n, range(10)))

`headlet.skypilot.Plugin` is for SkyPilot's API server. Installing the package hooks nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from ._errors import (
    Forbidden,
    HeadletError,
    InvalidInput,
    JobFailed,
    NeverFits,
    Overloaded,
    Rejected,
    Unavailable,
    UnknownJob,
    WrongState,
)
from ._jobs import Job, Status, job, jobs, submit
from ._options import CallOptions, JobOptions

if TYPE_CHECKING:
    from ._functions.errors import CallFailed, CallTimedOut, RemoteError, RemoteTraceback, WorkerDied
    from ._functions.executor import Executor
    from ._functions.future import Future
    from ._functions.queued import result

__all__ = [
    "CallFailed",
    "CallOptions",
    "CallTimedOut",
    "Executor",
    "Forbidden",
    "Future",
    "HeadletError",
    "InvalidInput",
    "Job",
    "JobFailed",
    "JobOptions",
    "NeverFits",
    "Overloaded",
    "Rejected",
    "RemoteError",
    "RemoteTraceback",
    "Status",
    "Unavailable",
    "UnknownJob",
    "WorkerDied",
    "WrongState",
    "job",
    "jobs",
    "result",
    "submit",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # These need cloudpickle and multiprocessing, which a program that only submits jobs should not wait for.
        if name not in __all__:
            raise AttributeError(f"module 'headlet' has no attribute {name!r}")
        module = {"Executor": "executor", "Future": "future", "result": "queued"}.get(name, "errors")
        return getattr(importlib.import_module(f"._functions.{module}", __name__), name)

    def __dir__() -> list[str]:
        return __all__
