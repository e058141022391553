"""A warm worker's own side: it runs the calls that come on its socket, until that closes."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import site
import socket
import sys
import sysconfig
from typing import TYPE_CHECKING

from . import channel
from .runner import Runner

if TYPE_CHECKING:
    from .host import WorkerOrder

_LIBRARIES = tuple({sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()})
_inherited_modules: set[str] = set()


def serve(caller: socket.socket, order: WorkerOrder) -> None:
    _inherited_modules.update(sys.modules)
    sys.argv = order.argv
    # The proxies of a `multiprocessing.Manager` need it.
    multiprocessing.current_process().authkey = order.authkey
    _reseed()
    runner = Runner(keeps_outcomes=False)
    me = os.getpid()
    is_initializer = order.has_initializer
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            outcome = runner.run(channel.receive(caller), is_initializer=is_initializer)[1]
            is_initializer = False
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            # A call may have forked, and returned twice.
            if os.getpid() != me:
                return
            channel.send(caller, outcome)
            del outcome


def _reseed() -> None:
    """Forks of one process would otherwise all draw the same numbers. `random` sees to itself."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def new_libraries() -> list[str]:
    """The installed modules that calls have imported here. Each worker runs the user's own anew."""
    new = [(name, module) for name, module in list(sys.modules.items()) if name not in _inherited_modules]
    files = {name: getattr(module, "__dict__", {}).get("__file__") or "" for name, module in new}
    return [name for name, file in files.items() if file.startswith(_LIBRARIES)]
