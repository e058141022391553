"""Running the wheel's binary. It finds or starts the agent, and repeats a call that an agent's end cut short."""

from __future__ import annotations

import functools
import json
import logging
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from typing import Any

from . import _sockets
from ._errors import HeadletError, InvalidInput, Unavailable, from_json

_WRONG_USAGE = 2


@functools.cache
def path() -> str:
    import importlib.metadata  # It takes longer than all the other imports together.

    try:
        files = importlib.metadata.files("headlet") or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    # PATH may have another version, so it is only for a source tree, or an install that moved the binary.
    for place in [*(str(file.locate()) for file in files if file.name == "headlet"), "headlet"]:
        if found := shutil.which(place):
            return os.path.realpath(found)
    raise Unavailable("the headlet binary is missing; install the package again")


def start(arguments: Sequence[str], **streams: Any) -> subprocess.Popen[bytes]:
    try:
        command = [path(), "--json-errors", *arguments]
        with _sockets.NO_FORK:
            # In a session of its own, since Ctrl-C is for Python to act on.
            return subprocess.Popen(command, start_new_session=True, **streams)
    except ValueError as error:
        raise InvalidInput(f"an argument cannot be given to a program: {error}") from None
    except OSError as error:
        raise HeadletError(f"cannot run {path()}: {error.strerror}") from None


def run(
    *arguments: str, stdin: bytes = b"", logs_notes: bool = True, undo: Callable[[bytes], object] | None = None
) -> bytes:
    """After Ctrl-C, a command with an `undo` runs to its end, and `undo` gets what it printed."""
    with start(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            stdout, stderr = process.communicate(stdin)
        except KeyboardInterrupt:
            if undo and (stdout := process.communicate()[0]):
                undo(stdout)
            raise
        finally:
            process.kill()
    if logs_notes or process.returncode != 0:
        check(process.returncode, stderr)
    return stdout


def check(code: int, stderr: bytes) -> None:
    """Raises what a command failed with, or logs its notes."""
    text = stderr.decode(errors="replace").strip()
    if code == 0:
        for note in text.splitlines():
            _log_once(note)
    elif code == _WRONG_USAGE:
        raise InvalidInput(text.partition("\n\n")[0].removeprefix("error: "))
    elif (last := text.rpartition("\n")[2]).startswith("{"):
        raise from_json(json.loads(last))
    else:
        raise HeadletError(text.removeprefix("headlet: ") or f"{path()} ended with {code}")


@functools.lru_cache(maxsize=256)
def _log_once(note: str) -> None:
    logging.getLogger("headlet").warning("%s", note)
