"""Waits with a deadline. It is generous, because only a failing test ever reaches it."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

DEADLINE = 120.0


def poll(probe: Callable[[], T], accept: Callable[[T], object], interval: float = 0.02) -> T:
    """The first value that is accepted, or the last one seen before the deadline."""
    deadline = time.monotonic() + DEADLINE
    while not accept(value := probe()) and time.monotonic() < deadline:
        time.sleep(interval)
    return value


def until(what: str, probe: Callable[[], T | None], interval: float = 0.02) -> T:
    value = poll(probe, bool, interval)
    if not value:
        raise TimeoutError(f"gave up waiting until {what}")
    return value


def until_equal(probe: Callable[[], T], expected: T) -> None:
    value = poll(probe, lambda value: value == expected)
    if value != expected:
        raise TimeoutError(f"gave up waiting for {expected!r}; last saw {value!r}")
