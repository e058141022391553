"""Waits with a deadline. It is generous, because only a failing test ever reaches it."""

import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

S = TypeVar("S")
T = TypeVar("T")

DEADLINE = 300


def until(what: str, probe: Callable[[], T | None], interval: float = 0.1) -> T:
    deadline = time.monotonic() + DEADLINE
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting until {what}")
        time.sleep(interval)
    return value


def side_by_side(action: Callable[[S], T], subjects: Collection[S]) -> list[T]:
    """A `sky` command keeps one core busy at most, so independent ones are worth overlapping."""
    with ThreadPoolExecutor(len(subjects)) as pool:
        return list(pool.map(action, subjects))
