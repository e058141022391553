"""Messages on a Unix socket: a length, then that many bytes."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Sequence

from .pickling import Bytes

_LENGTH = struct.Struct("Q")
_WORTH_COPYING = 1 << 16


def send(end: socket.socket, message: Bytes, descriptors: Sequence[int] = ()) -> None:
    length = _LENGTH.pack(len(message))
    if descriptors:
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(descriptors)}i", *descriptors))
        end.sendmsg([length], [rights], socket.MSG_NOSIGNAL)
    elif len(message) > _WORTH_COPYING:
        end.sendall(length, socket.MSG_NOSIGNAL)
    else:
        message = length + message
    end.sendall(message, socket.MSG_NOSIGNAL)


def receive(end: socket.socket) -> bytearray:
    """Raises `EOFError` if the other end has closed, or `ConnectionError` if it did so without reading all."""
    return _read(end, *_LENGTH.unpack(_read(end, _LENGTH.size)))


def receive_with_descriptors(end: socket.socket, most: int) -> tuple[bytearray, list[int]]:
    length, descriptors, _, _ = socket.recv_fds(end, _LENGTH.size, most)
    if not length:
        raise EOFError
    return _read(end, *_LENGTH.unpack(length)), descriptors


def _read(end: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    done = 0
    while done < count:
        got = end.recv_into(memoryview(data)[done:], 0, socket.MSG_WAITALL)
        if not got:
            raise EOFError
        done += got
    return data


def is_same_user(end: socket.socket) -> bool:
    """Anyone on the machine can bind or reach an abstract address, and what comes from it is unpickled."""
    _, uid, _ = struct.unpack("iII", end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII")))
    return bool(uid == os.geteuid())
