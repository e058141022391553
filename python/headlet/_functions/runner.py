"""Running calls in this process, whose `__main__` becomes a copy of as much of the caller's as they use."""

from __future__ import annotations

import hashlib
import pickle
import sys
import traceback
import types
from typing import Any

from . import pickling

_UNCHANGING = (type(None), bool, int, float, str, bytes)
_CODE = (types.FunctionType, types.ModuleType, type)


class Runner:
    """Each call brings the caller's values of the globals that it names.

    While the caller's value stays the same, this process keeps its own, as in the standard pool: a cache fills, and a
    generator moves on. Once the caller's has changed, as in a notebook, it replaces this one.
    """

    def __init__(self, *, keeps_outcomes: bool) -> None:
        self._keeps_outcomes = keeps_outcomes
        self._own_main = sys.modules["__main__"]
        sys.modules["__main__"] = types.ModuleType("__main__")
        self._globals = pickling.main_globals()
        self._callers: dict[str, object] = {}
        # Equal tensors need not pickle alike, and a model that the initializer loaded must not be replaced for that.
        self._initialized: set[str] = set()

    def run(self, call: pickling.Bytes, *, is_initializer: bool = False) -> tuple[BaseException | None, bytes]:
        """What it raised, if anything, and the outcome for `load_outcome`."""
        try:
            function, args, kwargs = self._load(call)
            del call
            value = function(*args, **kwargs)
            del function, args, kwargs
            if is_initializer:
                plain = (*_UNCHANGING, *_CODE)
                self._initialized = {name for name, own in self._globals.items() if not isinstance(own, plain)}
                value = None
            return None, pickling.dump_value((None, value), for_any_process=self._keeps_outcomes)
        except BaseException as error:
            # The first frame is this one.
            frames = error.__traceback__.tb_next if error.__traceback__ else None
            text = "".join(traceback.format_exception(type(error), error.with_traceback(frames), frames))
            return error, pickle.dumps((text, pickling.dump_error(error, for_any_process=self._keeps_outcomes)))

    def _load(self, call: pickling.Bytes) -> Any:
        own = dict(self._globals)
        try:
            return pickle.loads(call)
        finally:
            brought = {name: value for name, value in self._globals.items() if own.get(name, self) is not value}
            # First all of these, since one may lead to another.
            marks = {name: _mark(value) for name, value in brought.items() if name not in self._initialized}
            for name in brought.keys() & own.keys():
                if name not in marks or self._callers.get(name, marks[name]) == marks[name]:
                    self._globals[name] = own[name]
            self._callers.update(marks)


def _mark(value: object) -> object:
    """Equal for values that are the same. A function's never is, since it has nothing to keep."""
    if type(value) in _UNCHANGING:
        return type(value), value
    if isinstance(value, _CODE):
        return object()
    try:
        return hashlib.sha256(pickling.dump_value(value)).digest()
    except Exception:
        return object()
