"""Hearing of the ends of any number of jobs, from one process that rides through agent restarts."""

from __future__ import annotations

import contextlib
import json
import socket
import threading
from collections.abc import Callable
from typing import Any

from . import _binary, _sockets
from ._errors import HeadletError, from_json

MOST_WATCHED = 5000
"""The binary takes up further jobs only as these end."""


class Watcher:
    """Its process ends with this one, however this one ends."""

    def __init__(self, *, ties: bool = False) -> None:
        self._socket, theirs = _sockets.pair()
        with theirs:
            self._process = _binary.start(["python", "watch", *["--tie"] * ties], stdin=theirs, stdout=theirs)
        self._lines = self._socket.makefile("rb")

    def add(self, job: str) -> None:
        # If the process has gone, `next_end` says why.
        with contextlib.suppress(OSError):
            self._socket.sendall(f"{job}\n".encode(), socket.MSG_NOSIGNAL)

    def next_end(self, timeout: float | None = None) -> tuple[str, dict[str, Any] | HeadletError]:
        """A job's id, with its JSON or why there is none. After an exception, only `close` is of use."""
        if timeout is not None:
            self._socket.settimeout(timeout)
        try:
            line = self._lines.readline()
        except ConnectionError:
            line = b""
        if not line.endswith(b"\n"):
            raise HeadletError("the process that waits for jobs was ended; the jobs go on, and can be waited for again")
        news = json.loads(line)
        if "id" not in news:
            raise from_json(news)
        return news["id"], news["job"] if "job" in news else from_json(news)

    def interrupt(self) -> None:
        """Makes `next_end` raise. Any thread may call this."""
        self._process.kill()

    def close(self) -> None:
        self.interrupt()
        self._process.wait()
        self._lines.close()
        self._socket.close()


def hold(job: str) -> Callable[[], None]:
    """Holds on to a tied job for as long as both it and this process last. The result lets go sooner."""
    watcher = Watcher(ties=True)
    watcher.add(job)

    def await_end() -> None:
        with contextlib.closing(watcher), contextlib.suppress(HeadletError):
            watcher.next_end()

    thread = threading.Thread(target=await_end, name=f"headlet-tie-{job}", daemon=True)
    thread.start()

    def let_go() -> None:
        watcher.interrupt()
        thread.join()

    return let_go
