"""Calls and their outcomes as bytes."""

from __future__ import annotations

import contextlib
import io
import marshal
import pickle
import sys
import traceback
import types
from collections import ChainMap
from typing import IO, Any, Union

import cloudpickle

from .errors import RemoteError, RemoteTraceback
from .future import Work

Bytes = Union[bytes, bytearray, memoryview]


def _main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class _MainGlobals:
    def __reduce__(self) -> tuple[Any, ...]:
        return _main_globals, ()


def _reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    return marshal.loads, (marshal.dumps(code),)


class _CallPickler(cloudpickle.Pickler):  # type: ignore[misc, unused-ignore]
    # cloudpickle drops the name of a function's file, and a traceback would then show none of its lines.
    dispatch_table = ChainMap({types.CodeType: _reduce_code}, cloudpickle.Pickler.dispatch_table)  # noqa: RUF012


def dump_call(work: Work, file: IO[bytes]) -> None:
    pickler = _CallPickler(file, pickle.HIGHEST_PROTOCOL)
    # Left alone, cloudpickle gives a script's function new globals for each call, without what an initializer set.
    pickler.globals_ref[id(_main_globals())] = _MainGlobals()
    pickler.dump(work)


def call_as_bytes(work: Work) -> memoryview:
    buffer = io.BytesIO()
    dump_call(work, buffer)
    return buffer.getbuffer()


class Runner:
    """Runs calls in this process, whose `__main__` becomes a copy of as much of the caller's as they use.

    A call brings the caller's values of the globals that it names. Those that the initializer named, or that a call has
    assigned, keep this process's values instead, as they would in the standard pool.
    """

    def __init__(self) -> None:
        self._own_main = sys.modules["__main__"]
        sys.modules["__main__"] = types.ModuleType("__main__")
        self._globals = _main_globals()
        self._as_loaded = dict(self._globals)
        self._kept: set[str] = set()

    def run(self, call: Bytes, *, is_initializer: bool = False) -> tuple[BaseException | None, bytes]:
        """What it raised, if anything, and the outcome for `load_outcome`."""
        try:
            function, args, kwargs = self._load(call)
            del call
            value = function(*args, **kwargs)
            del function, args, kwargs
            if is_initializer:
                self._kept.update(self._globals)
                value = None
            return None, cloudpickle.dumps((None, value), pickle.HIGHEST_PROTOCOL)
        except BaseException as error:
            # The first frame is this one.
            frames = error.__traceback__.tb_next if error.__traceback__ else None
            text = "".join(traceback.format_exception(type(error), error.with_traceback(frames), frames))
            return error, pickle.dumps((text, _dump_error(error)))

    def _load(self, call: Bytes) -> Any:
        now = self._globals
        self._kept.update(name for name in now if self._as_loaded.get(name, self) is not now[name])
        kept = {name: now[name] for name in self._kept if name in now}
        try:
            return pickle.loads(call)
        finally:
            now.update(kept)
            self._as_loaded = dict(now)


def _dump_error(error: BaseException) -> bytes:
    # An exception whose `__init__` takes other arguments than its `args` is pickled, but cannot be loaded.
    for form in (error, _WithoutInit(error)):
        with contextlib.suppress(Exception):
            data: bytes = cloudpickle.dumps(form)
            if pickle.loads(data).args == error.args or form is not error:
                return data
    return b""


class _WithoutInit:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_error, (type(self._error), self._error.args, vars(self._error))


def _rebuild_error(kind: type[BaseException], args: tuple[Any, ...], fields: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(fields)
    return error


def load_outcome(outcome: Bytes) -> Any:
    """Returns the call's value, or raises its exception."""
    text, value = pickle.loads(outcome)
    if text is None:
        return value
    try:
        error = pickle.loads(value)
    except Exception:
        error = RemoteError(text.strip().rpartition("\n")[2])
    raise error from RemoteTraceback("\n" + text.rstrip())
