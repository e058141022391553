"""Calls on warm workers, then on burst workers. Each worker has a thread here, which hands it one call at a time."""

from __future__ import annotations

import contextlib
import enum
import functools
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError
from dataclasses import dataclass
from typing import Any

from . import pickling, run_worker
from .future import Future, T, Work, surviving_callbacks
from .host import Host, Worker
from .threads import Threads

# A worker may have died while it was idle, and then its host may turn out to have died too.
_DELIVERIES = 3


@dataclass(frozen=True)
class PoolSettings:
    warm: int
    burst: int
    calls_per_worker: int | None
    initializer: bytes | None
    learns_imports: bool


class _Stage(enum.Enum):
    WAITING = enum.auto()
    GIVEN = enum.auto()
    """To a slot, whose thread may still be in the last call's callbacks."""
    RUNNING = enum.auto()
    CANCELLING = enum.auto()
    OVER = enum.auto()


class WarmFuture(Future[T]):
    def __init__(self, work: Work, pool_lock: threading.RLock) -> None:
        super().__init__()
        self._work: Work | None = work
        # The pool's lock guards these two.
        self._stage = _Stage.WAITING
        self._worker: Worker | None = None
        self._pool_lock = pool_lock

    def running(self) -> bool:
        return self._stage is not _Stage.WAITING and not self.done()

    def _cancel(self, *, spares_running: bool) -> bool:
        with self._pool_lock:
            stage = self._stage
            if stage is _Stage.OVER or (spares_running and stage is not _Stage.WAITING):
                return self.cancelled()
            has_begun = stage in (_Stage.RUNNING, _Stage.CANCELLING)
            self._stage = _Stage.CANCELLING if has_begun else _Stage.OVER
            if self._worker:
                self._worker.kill()
        if has_begun:
            return self._await_cancelled()
        self._work = None
        self._set_cancelled()
        return True


class WarmPool:
    def __init__(self, settings: PoolSettings, host: Host) -> None:
        self.settings = settings
        self.host = host
        # Reentrant, since the garbage collector may close the pool or a `map` in a thread that holds it.
        self.lock = threading.RLock()
        self._waiting: deque[WarmFuture[Any]] = deque()
        self._slots: set[_Slot] = set()
        self._idle: list[_Slot] = []
        self._warm = 0
        # Slots whose threads may still use the host. One that is ending has left `_slots`, so that its room is free.
        self._serving = 0
        self._threads = Threads("headlet-worker")
        self._is_closed = False
        self._broken: str | None = None

    def submit(self, work: Work) -> Future[Any]:
        call: WarmFuture[Any] = WarmFuture(work, self.lock)
        with self.lock:
            if self._broken:
                raise BrokenExecutor(self._broken)
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self._idle:
                self._idle.pop().give(call)
            elif len(self._slots) < self.settings.warm + self.settings.burst:
                self._add_slot().give(call)
            else:
                self._waiting.append(call)
        return call

    def _add_slot(self) -> _Slot:
        slot = _Slot(self, is_warm=self._warm < self.settings.warm)
        self._threads.start(slot.serve)
        self._slots.add(slot)
        self._serving += 1
        self._warm += slot.is_warm
        return slot

    def refill(self, slot: _Slot) -> None:
        """Gives a slot that has become free the next call, or has it rest or end."""
        with self.lock:
            while self._waiting:
                if (call := self._waiting.popleft())._stage is _Stage.WAITING:
                    slot.give(call)
                    return
            if slot.is_warm and not self._is_closed:
                slot.call = None
                self._idle.append(slot)
            else:
                self._end(slot)

    def _end(self, slot: _Slot) -> None:
        self._slots.discard(slot)
        slot.give(None)

    def note_ended(self) -> None:
        with self.lock:
            self._serving -= 1
            is_last = self._is_closed and not self._serving
        if is_last:
            self.host.close()

    def fail(self, error: BrokenExecutor) -> None:
        """No worker can be had, so no call that waits would ever run."""
        with self.lock:
            self._broken = str(error)
            doomed = [call for call in self._waiting if call._stage is _Stage.WAITING]
            self._waiting.clear()
            for call in doomed:
                call._stage = _Stage.OVER
        for call in doomed:
            call.set_exception(error)
        self.close()

    def unfinished(self) -> list[Future[Any]]:
        with self.lock:
            return [*(slot.call for slot in self._slots if slot.call), *self._waiting]

    def close(self) -> None:
        """The workers end once no call is left."""
        with self.lock:
            self._is_closed = True
            while self._idle:
                self._end(self._idle.pop())
            if not self._serving:
                self.host.let_go()

    def join(self) -> None:
        self._threads.join()
        self.host.close()


class _Slot:
    """The place of one worker. A warm one keeps its worker between calls; a burst one has a new worker for each."""

    def __init__(self, pool: WarmPool, *, is_warm: bool) -> None:
        self.is_warm = is_warm
        self.call: WarmFuture[Any] | None = None
        self._pool = pool
        self._inbox: queue.SimpleQueue[WarmFuture[Any] | None] = queue.SimpleQueue()
        self._worker: Worker | None = None

    def give(self, call: WarmFuture[Any] | None) -> None:
        """Under the pool's lock. `None` ends the slot."""
        self.call = call
        if call:
            call._stage = _Stage.GIVEN
        self._inbox.put(call)

    def serve(self) -> None:
        try:
            while call := self._inbox.get():
                self._see_through(call)
                del call
        finally:
            self._drop_worker()
            self._pool.note_ended()

    def _see_through(self, call: WarmFuture[Any]) -> None:
        with self._pool.lock:
            if call._stage is not _Stage.GIVEN:
                self._pool.refill(self)
                return
            call._stage = _Stage.RUNNING
        settle: Callable[[], None]
        try:
            settle = functools.partial(call.set_result, pickling.load_outcome(self._run(call)))
        except BaseException as error:
            settle = functools.partial(call.set_exception, error)
        # Not sooner, since the outcome may name a class that only the call keeps alive.
        call._work = None
        with self._pool.lock:
            is_cancelled = call._stage is _Stage.CANCELLING
            call._stage = _Stage.OVER
            call._worker = None
        if is_cancelled:
            settle = call._set_cancelled
            self._drop_worker()
        else:
            self._retire_if_due()
        # First, so that a caller who submits again on hearing the result finds this worker free.
        self._pool.refill(self)
        with surviving_callbacks():
            settle()

    def _run(self, call: WarmFuture[Any]) -> bytearray:
        assert call._work
        message = pickling.call_as_bytes(call._work)
        for deliveries_left in reversed(range(_DELIVERIES)):
            try:
                worker = self._prepare_worker(call)
                outcome = worker.run(message)
            except (EOFError, ConnectionError) as error:
                died = self._drop_worker() or error
                if isinstance(error, EOFError) or not deliveries_left:
                    raise died from None
            else:
                worker.calls_done += 1
                break
        return outcome

    def _prepare_worker(self, call: WarmFuture[Any]) -> Worker:
        try:
            is_new = self._worker is None
            worker = self._worker = self._worker or self._pool.host.fork(lambda: call._stage is _Stage.RUNNING)
            with self._pool.lock:
                if call._stage is not _Stage.RUNNING:
                    raise CancelledError
                call._worker = worker
            if is_new and self._pool.settings.initializer:
                self._initialize(worker, self._pool.settings.initializer)
        except BrokenExecutor as error:
            self._drop_worker()
            self._pool.fail(error)
            raise
        return worker

    @staticmethod
    def _initialize(worker: Worker, initializer: bytes) -> None:
        outcome = worker.run(initializer)
        try:
            pickling.load_outcome(outcome)
        except BaseException as error:
            logging.getLogger("concurrent.futures").critical("Exception in initializer:", exc_info=True)
            raise BrokenExecutor(f"the initializer raised {error!r}; mend it, and make a new Executor") from error

    def _retire_if_due(self) -> None:
        most = self._pool.settings.calls_per_worker if self.is_warm else 1
        if not self._worker or most is None or (self.is_warm and self._worker.calls_done < most):
            return
        if self._pool.settings.learns_imports:
            # This only saves time, so whatever the last call did to the worker is of no account.
            with contextlib.suppress(Exception):
                outcome = self._worker.run(pickling.call_as_bytes((run_worker.new_libraries, (), {})))
                self._pool.host.learn(pickling.load_outcome(outcome))
        self._drop_worker()

    def _drop_worker(self) -> BaseException | None:
        worker, self._worker = self._worker, None
        if not worker:
            return None
        # Its sockets are about to close, and a cancel must not use them meanwhile.
        with self._pool.lock:
            if self.call:
                self.call._worker = None
        return worker.close()
