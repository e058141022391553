"""Calls and their outcomes as bytes: cloudpickle, with what a script needs to behave as in the standard pool."""

from __future__ import annotations

import contextlib
import functools
import io
import marshal
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from typing import IO, Any, Union

import cloudpickle

from .errors import RemoteError, RemoteTraceback
from .future import Work

Bytes = Union[bytes, bytearray]

_CACHED_FUNCTION: type = type(functools.cache(abs))
# `from random import random` is a method of this object, and a copy of it would repeat its numbers in every call.
_GLOBAL_GENERATORS = (("random", "_inst"), ("numpy.random.mtrand", "_rand"))

# cloudpickle sends a script's class as an empty class with an id, and then fills it in. Sent back like that, it would
# replace the methods of the caller's own class with copies that see the worker's globals. So each side notes them.
_classes_sent: weakref.WeakSet[type] = weakref.WeakSet()
_classes_received: weakref.WeakSet[type] = weakref.WeakSet()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc, unused-ignore]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is types.CodeType:
            # cloudpickle drops the name of its file, and a traceback would then show none of its lines.
            return marshal.loads, (marshal.dumps(obj),)
        if kind is functools.cached_property:
            return kind, (obj.func,), {"attrname": obj.attrname}
        if kind is _CACHED_FUNCTION and (obj.__module__ == "__main__" or "<locals>" in obj.__qualname__):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if kind.__name__ in ("Random", "RandomState"):
            for module, name in _GLOBAL_GENERATORS:
                if obj is getattr(sys.modules.get(module), name, None):
                    return getattr, (sys.modules[module], name)
        return super().reducer_override(obj)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class _MainGlobals:
    def __reduce__(self) -> tuple[Any, ...]:
        return main_globals, ()


class _CallPickler(_Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        # Left alone, cloudpickle gives a script's function new globals for each call, without what an initializer set.
        self.globals_ref[id(main_globals())] = _MainGlobals()

    def reducer_override(self, obj: Any) -> Any:
        parts = super().reducer_override(obj)
        if not isinstance(obj, type) or parts is NotImplemented or len(parts) < 6:
            return parts
        _classes_sent.add(obj)
        return *parts[:5], functools.partial(_fill_received, parts[5])


def _fill_received(fill: Callable[[type, Any], None], kind: type, state: Any) -> None:
    _classes_received.add(kind)
    fill(kind, state)


def dump_call(work: Work, file: IO[bytes]) -> None:
    try:
        _CallPickler(file).dump(work)
    except (TypeError, pickle.PicklingError) as error:
        if name := _global_at_fault(work[0]):
            error.args = (f"{error}, in the global {name!r}; move that to a module, or make it in an initializer",)
        raise


def _global_at_fault(function: Any) -> str | None:
    if not isinstance(function, types.FunctionType) or function.__globals__ is not main_globals():
        return None
    for name in function.__code__.co_names:
        try:
            _CallPickler(io.BytesIO()).dump(function.__globals__.get(name))
        except Exception:
            return name
    return None


def call_as_bytes(work: Work) -> bytes:
    buffer = io.BytesIO()
    dump_call(work, buffer)
    return buffer.getvalue()


class _ValuePickler(_Pickler):
    is_for_any_process = False

    def reducer_override(self, obj: Any) -> Any:
        parts = super().reducer_override(obj)
        if not isinstance(obj, type) or obj not in _classes_received:
            return parts
        whole = io.BytesIO()
        if self.is_for_any_process:
            try:
                _Pickler(whole).dump(obj)
            except Exception:
                # The caller has the class, and can still load the value.
                whole = io.BytesIO()
        return *parts[:2], whole.getvalue(), None, None, _fill_unless_known


def _fill_unless_known(kind: type, whole: bytes) -> None:
    if whole and kind not in _classes_sent and kind not in _classes_received:
        # It has the same id, so this fills in `kind`.
        pickle.loads(whole)


def dump_value(value: object, *, for_any_process: bool = False) -> bytes:
    """In a worker. Without `for_any_process`, only the caller can load it."""
    buffer = io.BytesIO()
    pickler = _ValuePickler(buffer)
    pickler.is_for_any_process = for_any_process
    pickler.dump(value)
    return buffer.getvalue()


def dump_error(error: BaseException, *, for_any_process: bool) -> bytes:
    # An exception whose `__init__` takes other arguments than its `args` is pickled, but cannot be loaded.
    for form in (error, _WithoutInit(error)):
        with contextlib.suppress(Exception):
            data = dump_value(form, for_any_process=for_any_process)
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
