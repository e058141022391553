"""Keeps every command's output and duration, for a look after a failure."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from harness.layout import SCRATCH


@dataclass(frozen=True)
class Outcome:
    code: int
    text: str


def recorded(label: str, command: Callable[[], tuple[int, bytes]]) -> Outcome:
    started = time.monotonic()
    code, output = command()
    text = output.decode(errors="replace")
    with (SCRATCH / "commands.log").open("a") as log:
        log.write(f"== {time.strftime('%T')}, {time.monotonic() - started:.1f} s, exit {code}: {label}\n{text}\n")
    return Outcome(code, text)
