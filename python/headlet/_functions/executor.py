"""The executor that users make."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any

from .. import _options
from .._errors import InvalidInput
from . import pickling
from .future import Future, T
from .host import Host
from .queued import QueuedCalls, calls_folder
from .warm import PoolSettings, WarmPool

if TYPE_CHECKING:
    from typing_extensions import ParamSpec, Unpack

    P = ParamSpec("P")

_WARM_GRACE = "5s"
_warm_pools: weakref.WeakSet[WarmPool] = weakref.WeakSet()
_is_exiting = False


class Executor(concurrent.futures.Executor):
    """Runs functions in other processes, and leaves none of them behind.

    With any option of a job, such as `gpus`, `memory`, `timeout` or `retries`, each call is a queued job. It outlives
    this process unless it is `tied`, and `headlet.result(future.id)` collects it from any other.

    Otherwise calls run on up to `max_workers` warm workers, by default one for each core. When those are busy, up to
    `burst_workers` more run in a fresh process each. All of these end with this process.

    `initializer(*initargs)` runs once in each process. `preload` names the modules to import once for all workers; by
    default those are the installed libraries that earlier fresh processes imported. `grace` goes with either kind.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        burst_workers: int = 0,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        max_tasks_per_child: int | None = None,
        preload: Iterable[str] | None = None,
        **options: Unpack[_options.CallOptions],
    ) -> None:
        _options.check_names(options, _options.CallOptions.__annotations__)
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        prepare = pickling.call_as_bytes((initializer, tuple(initargs), {})) if initializer else None
        given = {name: value for name, value in options.items() if value is not None}
        self._pid = os.getpid()
        self._is_shut_down = False
        self._calls: QueuedCalls | WarmPool
        if of_jobs := sorted(given.keys() - {"grace"}):
            if burst_workers or (max_workers, max_tasks_per_child, preload) != (None, None, None):
                raise InvalidInput(
                    f"`{of_jobs[0]}` makes each call a job, and the queue runs as many at once as there is room for; "
                    "leave out either that, or `max_workers` and the other options of warm workers"
                )
            self._calls = QueuedCalls(given, prepare)
        else:
            warm = len(os.sched_getaffinity(0)) if max_workers is None else max_workers
            _check_sizes(warm, burst_workers, max_tasks_per_child)
            # It starts an agent, or fails now for a remote one.
            calls_folder()
            grace = options.get("grace")
            modules = [preload] if isinstance(preload, str) else preload or ()
            host = Host(
                _WARM_GRACE if grace is None else _options.duration(grace), modules, has_initializer=bool(prepare)
            )
            self._calls = WarmPool(
                PoolSettings(warm, burst_workers, max_tasks_per_child, prepare, preload is None), host
            )
            # Dask reads this to know how many calls to keep going.
            self._max_workers = warm + burst_workers
            _warm_pools.add(self._calls)
        weakref.finalize(self, _close_if_ours, self._calls, self._pid).atexit = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if self._is_shut_down or _is_exiting:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if os.getpid() != self._pid:
            raise RuntimeError("an Executor cannot be used in a fork of the process that made it; make one here")
        return self._calls.submit((fn, args, kwargs))

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **others: Any,
    ) -> Iterator[T]:
        """As the standard pool's. If it is given up, calls that have started run to their end."""
        if chunksize < 1:
            raise InvalidInput("chunksize must be >= 1")
        mapper = _SparingRunningCalls(self)
        if chunksize == 1:
            return mapper.map(fn, *iterables, timeout=timeout, **others)
        rows = zip(*iterables)
        chunks = iter(lambda: tuple(itertools.islice(rows, chunksize)), ())
        results = mapper.map(functools.partial(_run_chunk, fn), chunks, timeout=timeout, **others)
        return itertools.chain.from_iterable(results)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As the standard pool's: `cancel_futures` cancels the calls that have not started."""
        self._is_shut_down = True
        if os.getpid() != self._pid:
            return
        if cancel_futures:
            _cancel_all(self._calls, spares_running=True)
        self._calls.close()
        if wait:
            self._calls.join()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Ctrl-C, in the block or while it waits here, cancels every call: a terminal's signal does not reach them."""
        is_interrupted = isinstance(error, KeyboardInterrupt)
        try:
            if not is_interrupted:
                self.shutdown()
        except KeyboardInterrupt:
            is_interrupted = True
            raise
        finally:
            if is_interrupted and os.getpid() == self._pid:
                _cancel_all(self._calls, spares_running=False)
                self.shutdown()


class _SparingRunningCalls(concurrent.futures.Executor):
    """The standard `map` cancels all its futures after one has failed, and counts on the running ones to refuse."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = self._executor.submit(fn, *args, **kwargs)
        future._spares_running = True
        return future

    def map(self, fn: Callable[..., T], *iterables: Iterable[Any], **options: Any) -> Iterator[T]:
        results = super().map(fn, *iterables, **options)
        return self._staying_alive_for(results) if options.get("buffersize") else results

    def _staying_alive_for(self, results: Iterator[T]) -> Iterator[T]:
        """The standard `map` holds its executor weakly, and without it ends early in silence."""
        yield from results


def _run_chunk(function: Callable[..., T], rows: Iterable[tuple[Any, ...]]) -> list[T]:
    return [function(*row) for row in rows]


def _check_sizes(warm: int, burst: int, calls_per_worker: int | None) -> None:
    if burst < 0:
        raise InvalidInput("burst_workers must be 0 or more")
    if warm < 0 or warm + burst == 0:
        raise InvalidInput("max_workers must be greater than 0, or 0 with some burst_workers")
    if calls_per_worker is not None and calls_per_worker < 1:
        raise InvalidInput("max_tasks_per_child must be 1 or more")


def _cancel_all(calls: QueuedCalls | WarmPool, *, spares_running: bool) -> None:
    # The last first, so that none starts in the room that another leaves.
    for future in reversed(calls.unfinished()):
        future._cancel(spares_running=spares_running)


def _close_if_ours(calls: QueuedCalls | WarmPool, pid: int) -> None:
    if os.getpid() == pid:
        calls.close()


def _finish_warm_calls() -> None:
    """As with the standard pool, a program that ends waits for its calls, unless Ctrl-C ended it."""
    global _is_exiting
    _is_exiting = True
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        return
    for pool in list(_warm_pools):
        pool.close()
        pool.join()


# As the standard pool does: a child of `multiprocessing` skips `atexit`.
threading._register_atexit(_finish_warm_calls)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_warm_pools.clear)
