"""A pool's threads. `Thread.join` would not do: once Ctrl-C has interrupted it, it takes the thread for ended."""

from __future__ import annotations

import threading
from collections.abc import Callable


class Threads:
    def __init__(self, name: str) -> None:
        self._name = name
        self._changed = threading.Condition()
        self._running: set[threading.Thread] = set()

    def start(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=self._run, args=(work,), name=self._name, daemon=True)
        with self._changed:
            thread.start()
            self._running.add(thread)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            with self._changed:
                self._running.discard(threading.current_thread())
                self._changed.notify_all()

    def join(self) -> None:
        with self._changed:
            if threading.current_thread() in self._running:
                raise RuntimeError("a future's callback cannot wait for its own pool; use shutdown(wait=False)")
            self._changed.wait_for(lambda: not self._running)
