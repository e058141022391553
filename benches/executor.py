"""headlet.Executor beside the standard pool, in turns. It needs the package and numpy, and has an agent of its own."""

from __future__ import annotations

import concurrent.futures
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

ROUNDS = 5
WORKERS = 2
Pool = concurrent.futures.Executor


def small(number: int) -> int:
    return number + 1


def with_numpy(number: int) -> int:
    import numpy

    return int(numpy.add(number, 1))


def calls_a_second(make: Callable[[], Pool], function: Callable[[int], int], calls: int) -> float:
    """From making the pool to the end of its shutdown."""
    began = time.perf_counter()
    with make() as pool:
        results = list(pool.map(function, range(calls)))
    assert results == list(range(1, calls + 1))
    return calls / (time.perf_counter() - began)


def compare(title: str, function: Callable[[int], int], *pools: tuple[Callable[[], Pool], int]) -> None:
    rounds = [[calls_a_second(make, function, calls) for make, calls in pools] for _ in range(ROUNDS)]
    ours, standard = map(statistics.median, zip(*rounds, strict=True))
    print(f"{title}: {ours:,.0f} a second, and the standard pool {standard:,.0f}: {ours / standard:.2f} x")


def import_time() -> float:
    program = (
        "import time; began = time.perf_counter(); import headlet; headlet.Executor; print(time.perf_counter() - began)"
    )
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(ROUNDS))


def main() -> None:
    # Here, since the standard pool's fresh processes run this file's top level again.
    import headlet

    print(f"Import, with Executor: {import_time() * 1000:.0f} ms")
    standard = concurrent.futures.ProcessPoolExecutor
    warm = (lambda: headlet.Executor(WORKERS), 50_000), (lambda: standard(WORKERS), 50_000)
    compare("Small calls", small, *warm)
    fresh = (
        (lambda: headlet.Executor(WORKERS, max_tasks_per_child=1), 500),
        (lambda: standard(WORKERS, max_tasks_per_child=1), 50),
    )
    compare("A fresh process with numpy", with_numpy, *fresh)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["HEADLET_HOME"] = home
        try:
            main()
        finally:
            subprocess.run([os.path.join(os.path.dirname(sys.executable), "headlet"), "shutdown"], check=False)
