import concurrent.futures
import json
import os
import signal
import sys
import time
from pathlib import Path

import headlet
import pytest

from harness import await_file, cli, helpers, is_alive, make_tree, script, start_script, tree, until


def note_start():
    with open("starts", "a") as starts:
        starts.write(f"{os.getpid()}\n")


def starts():
    return list(map(int, Path("starts").read_text().split())) if Path("starts").exists() else []


def test_warm_workers_come_first_then_burst_ones_then_the_queue():
    with headlet.Executor(max_workers=2, burst_workers=3, initializer=note_start) as pool:
        assert len({pool.submit(os.getpid).result() for _ in range(10)}) == len(starts()) == 1
        futures = [pool.submit(await_file, "go") for _ in range(6)]
        until(lambda: len(starts()) == 5)
        assert [future.running() for future in futures] == [True] * 5 + [False]
        Path("go").touch()
        pids = [future.result() for future in futures]
        assert [is_alive(pid) for pid in pids[:5]] == [True, True, False, False, False]
        assert pool.submit(os.getpid).result() in pids[:2]
    assert not any(map(is_alive, starts()))


def burn(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass


def test_the_cpu_time_of_workers_that_have_ended_stays_their_jobs():
    with headlet.Executor(1) as pool:
        pool.submit(burn, 1).result()
    cli("wait", "python-workers")
    assert json.loads(cli("status", "python-workers", "--json"))["usage"]["cpu_seconds"] >= 1


def test_a_dead_workers_call_is_collected_quietly():
    source = """
        import gc, os, sys, headlet
        sys.unraisablehook = print
        with headlet.Executor(1) as pool:
            for _ in range(5):
                assert pool.submit(os._exit, 1).exception()
                gc.collect()
            print(pool.submit(abs, -1).result())
    """
    assert script(source) == "1\n"


def test_a_worker_is_replaced_after_so_many_calls():
    with headlet.Executor(1, max_tasks_per_child=2) as pool:
        a, b, c, d = (pool.submit(os.getpid).result() for _ in range(4))
    assert a == b != c == d


def test_fresh_workers_start_with_libraries_but_not_the_users_modules(monkeypatch, tmp_path):
    (tmp_path / "mine.py").write_text("import wave")
    monkeypatch.syspath_prepend(tmp_path)

    def look():
        found = ["wave" in sys.modules, "mine" in sys.modules]
        __import__("mine")
        return found

    for preload, expected in [(None, [False, True]), ([], [False, False]), (["wave"], [True, True])]:
        with headlet.Executor(0, burst_workers=1, preload=preload) as pool:
            assert [pool.submit(look).result() for _ in range(2)] == [[wave, False] for wave in expected]


def test_a_global_that_a_call_assigns_stays_for_the_next():
    source = """
        import headlet
        count = 0
        def step():
            global count
            count += 1
            print("at", count)
        with headlet.Executor(1) as pool:
            for _ in range(3):
                pool.submit(step)
    """
    assert script(source) == "at 1\nat 2\nat 3\n"


def test_a_worker_that_died_while_idle_fails_no_call():
    with headlet.Executor(1) as pool:
        first = pool.submit(os.getpid).result()
        os.kill(first, signal.SIGKILL)
        assert pool.submit(os.getpid).result() != first


def test_the_pool_goes_on_after_its_jobs_program_is_killed():
    with headlet.Executor(1, grace=0.1) as pool:
        future = pool.submit(make_tree, "pids")
        pids = tree("pids")
        os.kill(headlet.jobs()[0].json["pid"], signal.SIGKILL)
        assert isinstance(future.exception(), headlet.WorkerDied)
        assert pool.submit(abs, -1).result() == 1
        assert not any(map(is_alive, pids))


def test_cancelling_its_job_stops_the_pool():
    with headlet.Executor(3) as pool:
        futures = [pool.submit(make_tree, f"pids-{n}") for n in range(6)]
        for n in range(3):
            os.kill(tree(f"pids-{n}")[-1], signal.SIGKILL)
        cli("cancel", "--all")
        assert [future.exception().signal for future in futures[:3]] == [signal.SIGTERM] * 3
        assert all("was cancelled" in str(future.exception()) for future in futures[3:])
        with pytest.raises(concurrent.futures.BrokenExecutor):
            pool.submit(abs, -1)
    assert helpers() == []


def test_calls_can_be_cancelled_while_the_queue_is_paused():
    cli("pause")
    with headlet.Executor(2) as pool:
        futures = [pool.submit(abs, -1) for _ in range(2)]
        until(headlet.jobs)
        assert all(future.cancel() for future in reversed(futures))
    assert headlet.jobs() == []


def test_it_starts_on_a_full_machine_and_within_a_call():
    def nested():
        with headlet.Executor(2) as inner:
            return sum(inner.map(abs, [-1, -2]))

    with headlet.Executor(cpus=4) as pool:
        assert pool.submit(nested).result() == 3


def test_a_call_can_use_multiprocessing_and_subprocesses():
    source = """
        import headlet, multiprocessing, subprocess
        def double(n):
            return 2 * n
        def work():
            with multiprocessing.get_context("fork").Pool(2) as pool:
                return pool.map(double, [1, 2]), subprocess.call("exit 3", shell=True)
        print(headlet.Executor(1).submit(work).result())
    """
    assert script(source) == "([2, 4], 3)\n"
    assert headlet.jobs() == []


def test_a_child_of_multiprocessing_waits_for_its_calls():
    source = """
        import headlet, multiprocessing
        make = headlet.Executor
        child = multiprocessing.get_context("fork").Process(target=lambda: make(1).submit(print, "ran"))
        child.start()
        child.join()
    """
    assert script(source) == "ran\n"


def test_a_worker_keeps_its_globals_until_the_callers_change():
    source = """
        import functools, headlet, random
        from random import getrandbits
        seen, own, rate, loads = [], random.Random(0), 1, []

        @functools.lru_cache
        def model(depth=1):
            loads.append(depth)
            return depth and model(depth - 1)

        class Data:
            @functools.cached_property
            def size(self):
                return 7

        def step():
            seen.append(rate)
            return seen, model(), len(loads), Data().size

        with headlet.Executor(1, initializer=lambda: rate) as pool:
            print(*pool.submit(step).result())
            rate = 2
            print(*pool.submit(step).result())
            seen.append(0)
            print(*pool.submit(step).result())
            print(len({pool.submit(lambda: own.random()).result() for _ in range(3)}))
        with headlet.Executor(0, burst_workers=1) as pool:
            print(len({pool.submit(lambda: getrandbits(64)).result() for _ in range(3)}))
    """
    assert script(source) == "[1] 0 2 7\n[1, 2] 0 2 7\n[0, 2] 0 2 7\n3\n3\n"


def test_a_global_that_cannot_be_sent_is_named():
    source = """
        import headlet, threading
        guard = threading.Lock()
        print(headlet.Executor(1).submit(lambda: guard.locked()).exception())
    """
    assert "in the global 'guard'" in script(source)


def test_a_pool_that_still_waits_to_start_goes_with_its_program():
    cli("pause")
    with start_script("import headlet; headlet.Executor(1).submit(abs, -1).result()") as caller:
        waiting = until(headlet.jobs)[0]
        caller.kill()
        assert waiting.job.wait().state == "cancelled"
