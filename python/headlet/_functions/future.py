"""A future whose call can be cancelled while it runs."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .._jobs import Job

T = TypeVar("T")
Work = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
_LOOP_PATIENCE = 0.2


class Future(concurrent.futures.Future[T]):
    """To its base class it stays pending until it is done, since that class cannot go from running to cancelled."""

    job: Job | None = None
    """The job of a queued call."""

    _spares_running = False

    @property
    def id(self) -> int | None:
        """The id of a queued call's job, for `headlet.result`."""
        return self.job.id if self.job else None

    def cancel(self) -> bool:
        """Ends the call even if it is running, and returns once all of its processes are gone."""
        if not _is_in_a_loops_callback():
            return self._cancel(spares_running=self._spares_running)
        # asyncio passes a cancel on from there, and its loop must not stand still for a whole grace period.
        ending = threading.Thread(target=self._cancel, kwargs={"spares_running": self._spares_running}, daemon=True)
        ending.start()
        ending.join(_LOOP_PATIENCE)
        return ending.is_alive() or self.cancelled()

    def _cancel(self, *, spares_running: bool) -> bool:
        raise NotImplementedError

    def _set_cancelled(self) -> None:
        super().cancel()
        # Only this tells `wait` and `as_completed`.
        self.set_running_or_notify_cancel()

    def _await_cancelled(self) -> bool:
        concurrent.futures.wait([self])
        return self.cancelled()

    def __repr__(self) -> str:
        shown = super().__repr__()
        return shown if self.done() else shown.replace("state=pending", "state=unfinished")


def _is_in_a_loops_callback() -> bool:
    """A notebook's cells have a running loop too, but they are tasks."""
    try:
        return "asyncio" in sys.modules and sys.modules["asyncio"].current_task() is None
    except RuntimeError:
        return False


@contextlib.contextmanager
def surviving_callbacks() -> Iterator[None]:
    """The standard future lets `SystemExit` out of a callback, which would end the thread that other calls need."""
    try:
        yield
    except BaseException:
        logging.getLogger("concurrent.futures").exception("exception calling a future's callback")
