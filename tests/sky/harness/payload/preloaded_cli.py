"""Runs each `sky` command in a fork of a process that has imported the CLI, since the import is most of its time."""

import gc
import os
import signal
import socket
import socketserver
import sys
import tempfile
import traceback
from xmlrpc.server import SimpleXMLRPCServer

import filelock
from sky.client.cli.command import cli
from sky.utils.lock_events import FileLockEvent

PORT, DEADLINE = map(int, sys.argv[1:])
# Decorators made these during the import, and filelock refuses a lock that came through a fork.
LOCKS = [each for each in gc.get_objects() if type(each) is FileLockEvent]


class Server(socketserver.ForkingMixIn, SimpleXMLRPCServer):
    pass


def exit_code() -> int:
    try:
        cli()
    except SystemExit as end:
        return int(end.code or 0)
    except Exception:
        traceback.print_exc()
    return 1


def sky(arguments: list[str], variables: dict[str, str]) -> tuple[int, bytes]:
    signal.alarm(DEADLINE)
    for lock in LOCKS:
        lock._lock = filelock.FileLock(lock._lock.lock_file, lock._lock.timeout)
    os.environ.update(variables)
    sys.argv[:] = ["sky", *arguments]
    with tempfile.TemporaryFile() as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
        code = exit_code()
        sys.stdout.flush()
        output.seek(0)
        return code, output.read()


with Server((socket.gethostname(), PORT), logRequests=False) as server:
    server.register_function(sky)
    server.serve_forever()
