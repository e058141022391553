"""A future whose call can be cancelled while it runs."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable
from typing import Any, TypeVar

from .._jobs import Job

T = TypeVar("T")
Work = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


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
        return self._cancel(spares_running=self._spares_running)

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
