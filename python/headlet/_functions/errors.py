"""What a call can fail with, besides its own exception."""

from __future__ import annotations

from concurrent.futures.process import BrokenProcessPool

from .._errors import HeadletError


class CallFailed(HeadletError):
    """The call neither returned nor raised."""

    def __init__(self, message: str, exit_code: int | None = None, signal: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code
        self.signal = signal


class WorkerDied(CallFailed, BrokenProcessPool):
    """Its process was killed, crashed or exited. Handlers of the standard pool's error catch it; the pool goes on."""


class CallTimedOut(CallFailed):
    """It reached the executor's `timeout`."""


class RemoteError(HeadletError):
    """Stands for an exception that could not be carried from the worker."""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a worker. Its text is the traceback there."""
