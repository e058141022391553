"""Sockets whose closing tells another process that this one has gone."""

from __future__ import annotations

import os
import socket
import threading
import weakref

_OPEN: weakref.WeakSet[socket.socket] = weakref.WeakSet()
NO_FORK = threading.RLock()
"""Held while a descriptor is open that a fork in another thread would keep for good."""


def own(end: socket.socket) -> socket.socket:
    """Makes it block whatever the default timeout is, and keeps it from this process's forks."""
    end.settimeout(None)
    _OPEN.add(end)
    return end


def pair() -> tuple[socket.socket, socket.socket]:
    with NO_FORK:
        ours, theirs = socket.socketpair()
        return own(ours), own(theirs)


def _close_all() -> None:
    NO_FORK.release()
    for end in list(_OPEN):
        # `close` would leave it open while a file object uses it.
        if (descriptor := end.detach()) >= 0:
            os.close(descriptor)


os.register_at_fork(before=NO_FORK.acquire, after_in_parent=NO_FORK.release, after_in_child=_close_all)
