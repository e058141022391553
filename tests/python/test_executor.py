"""What holds for both kinds of call."""

import asyncio
import concurrent.futures
import ctypes
import os
import signal
import sys
import threading
from pathlib import Path

import headlet
import pytest

from harness import agent_pid, await_file, helpers, is_alive, make_tree, script, start_script, tree, until

KINDS = {"warm": {"max_workers": 2}, "burst": {"max_workers": 0, "burst_workers": 2}, "queued": {"cpus": 2}}


@pytest.fixture(params=KINDS)
def options(request):
    """Each has room for two calls at once."""
    return {**KINDS[request.param], "grace": 0.2}


@pytest.fixture
def pool(options):
    with headlet.Executor(**options) as pool:
        yield pool
    assert helpers() == []
    assert headlet.jobs() == []


def test_it_is_taken_wherever_an_executor_is(pool):
    assert isinstance(pool, concurrent.futures.Executor)
    assert list(pool.map(lambda a, b: a * b, range(5), range(5), chunksize=2)) == [0, 1, 4, 9, 16]
    futures = [pool.submit(pow, 2, exp=n) for n in range(3)]
    assert {future.result() for future in concurrent.futures.as_completed(futures)} == {1, 2, 4}

    async def in_a_loop():
        return await asyncio.get_running_loop().run_in_executor(pool, abs, -1)

    assert asyncio.run(in_a_loop()) == 1


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")
        self.second = second


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: KeyError("1 and 2"), KeyError),
        (lambda: NeedsTwo(1, 2), NeedsTwo),
        (lambda: ValueError("1 and 2", threading.Lock()), headlet.RemoteError),
    ],
)
def test_an_exception_arrives_with_its_traceback(pool, make, kind):
    def deep_inside():
        raise make()

    with pytest.raises(kind, match="1 and 2") as raised:
        pool.submit(deep_inside).result()
    assert isinstance(raised.value.__cause__, headlet.RemoteTraceback)
    assert "in deep_inside\n    raise make()" in str(raised.value.__cause__)


def test_what_cannot_be_pickled_fails_one_call(pool):
    for future in (pool.submit(id, threading.Lock()), pool.submit(threading.Lock)):
        with pytest.raises(TypeError, match="pickle"):
            future.result()
    assert pool.submit(abs, -1).result() == 1


def test_cancel_ends_a_running_calls_tree_and_no_other(pool):
    doomed, other = pool.submit(make_tree, "pids"), pool.submit(await_file, "go")
    waiting = pool.submit(Path("ran").touch)
    pids = tree("pids")
    assert doomed.running()
    assert not waiting.running()
    assert waiting.cancel()
    assert doomed.cancel()
    assert not any(map(is_alive, pids))
    assert doomed.cancelled()
    assert concurrent.futures.wait([doomed, waiting], timeout=0).done == {doomed, waiting}
    Path("go").touch()
    assert other.result()
    assert not other.cancel()
    assert pool.submit(abs, -1).result() == 1
    assert not Path("ran").exists()


def test_a_callback_can_cancel_another_call(pool):
    slow, quick = pool.submit(make_tree, "pids"), pool.submit(await_file, "pids")
    quick.add_done_callback(lambda _: slow.cancel())
    until(slow.cancelled)


def test_a_killed_worker_fails_one_call_and_leaves_nothing(pool):
    doomed, other = pool.submit(make_tree, "pids"), pool.submit(await_file, "go")
    pids = tree("pids")
    os.kill(pids[0], signal.SIGKILL)
    error = doomed.exception()
    assert isinstance(error, headlet.WorkerDied)
    assert error.signal == signal.SIGKILL
    assert "KILL" in str(error)
    assert not any(map(is_alive, pids))
    Path("go").touch()
    assert other.result()
    assert pool.submit(ctypes.string_at, 0).exception().signal == signal.SIGSEGV
    assert pool.submit(os._exit, 0).exception().exit_code == 0
    assert pool.submit(abs, -1).result() == 1


@pytest.mark.skipif(sys.version_info < (3, 14), reason="buffersize is new in 3.14")
@pytest.mark.parametrize("chunksize", [1, 3])
def test_a_buffered_map_gives_every_result(pool, chunksize):
    assert list(pool.map(abs, range(12), buffersize=2, chunksize=chunksize)) == list(range(12))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="buffersize is new in 3.14")
def test_a_buffered_map_keeps_its_executor():
    assert list(headlet.Executor(2).map(abs, range(12), buffersize=2)) == list(range(12))


def test_a_map_that_fails_lets_started_calls_finish(pool):
    def work(n):
        if n == 0:
            await_file("started")
            raise ValueError
        Path("started").touch()
        await_file("go")
        Path(f"done-{n}").touch()

    with pytest.raises(ValueError):  # noqa: PT011
        list(pool.map(work, range(6)))
    Path("go").touch()
    pool.shutdown()
    assert Path("done-1").exists()
    assert not Path("done-5").exists()


def test_calls_ride_through_a_killed_agent(pool):
    future = pool.submit(lambda: Path("started").touch() or await_file("go"))
    until(Path("started").exists)
    os.kill(agent_pid(), signal.SIGKILL)
    later = pool.submit(abs, -1)
    Path("go").touch()
    assert future.result()
    assert later.result() == 1


def test_500_megabytes_go_both_ways(pool):
    data = os.urandom(1 << 20) * 500
    assert pool.submit(lambda data: data, data).result() == data


def test_a_scripts_functions_share_globals_with_its_initializer(options):
    source = f"""
        import headlet
        model, cache, scale = None, {{}}, 1

        class Score:
            pass

        def load(name):
            global model
            model = cache["name"] = name

        def predict():
            return model, cache, scale, Score()

        with headlet.Executor(initializer=load, initargs=["big"], **{options}) as pool:
            for scale in 2, 3:
                *seen, score = pool.submit(predict).result()
                print(*seen, isinstance(score, Score))
    """
    assert script(source) == "big {'name': 'big'} 2 True\nbig {'name': 'big'} 3 True\n"


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_nothing_is_left_of_a_caller_that_is_killed(options, ending):
    if "cpus" in options and ending == signal.SIGKILL:
        options["tied"] = True
    source = f"""
        import signal, sys, headlet
        sys.path.append({str(Path(__file__).parent)!r})
        from harness import make_tree
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with headlet.Executor(**{options}) as pool:
            for name in "abc":
                pool.submit(make_tree, name)
            print(flush=True)
    """
    with start_script(source) as caller:
        caller.stdout.readline()
        pids = tree("a") + tree("b")
        caller.send_signal(ending)
    until(lambda: not headlet.jobs())
    assert not any(map(is_alive, pids))
    until(lambda: not helpers())


def test_a_remote_agent_is_refused_at_once(options, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setenv("HEADLET_URL", "http://127.0.0.1:1")
        patched.setenv("HEADLET_TOKEN", "x")
        with pytest.raises(headlet.InvalidInput, match="on this machine"):
            headlet.Executor(**options)


def test_options_of_the_two_kinds_do_not_mix():
    with pytest.raises(headlet.InvalidInput, match="`gpus` makes each call a job"):
        headlet.Executor(2, gpus=1)
    with pytest.raises(TypeError, match="no option 'key'"):
        headlet.Executor(key="same")


def test_a_scripts_class_comes_back_as_itself_and_unchanged(options):
    source = f"""
        import enum, threading, headlet
        scale, lock = 1, None

        class Unit(enum.Enum):
            METRE = 1

        class Length(Exception):
            def scaled(self):
                return scale, lock is None

        def prepare():
            global lock
            lock = threading.Lock()

        def fail():
            raise Length

        with headlet.Executor(initializer=prepare, **{options}) as pool:
            length, unit = pool.submit(lambda: (Length(), Unit.METRE)).result()
            error = pool.submit(fail).exception()
        scale = 2
        print(length.scaled(), error.scaled(), unit is Unit.METRE)
    """
    assert script(source) == "(2, True) (2, True) True\n"


def test_a_callback_can_cancel_the_next_call_and_can_exit(pool):
    first, _, third = (pool.submit(await_file, name) for name in ("go", "end", "end"))
    first.add_done_callback(lambda _: third.cancel())
    first.add_done_callback(lambda _: sys.exit())
    Path("go").touch()
    until(third.cancelled)
    assert pool.submit(abs, -1).result() == 1
    Path("end").touch()


def test_a_cancel_from_asyncio_leaves_its_loop_running(options):
    async def give_up(pool):
        call = asyncio.get_running_loop().run_in_executor(pool, make_tree, "pids")
        pids = await asyncio.to_thread(tree, "pids")
        call.cancel()
        await asyncio.to_thread(until, lambda: not is_alive(pids[0]))
        assert is_alive(pids[-1])
        os.kill(pids[-1], signal.SIGKILL)

    with headlet.Executor(**{**options, "grace": "10m"}) as pool:
        asyncio.run(give_up(pool))


def test_forks_of_the_caller_hold_up_no_call(options):
    source = f"""
        import headlet, multiprocessing
        for _ in range(5):
            with headlet.Executor(**{options}) as pool:
                future = pool.submit(abs, -1)
                with multiprocessing.get_context("fork").Pool(3):
                    print(future.result())
    """
    assert script(source) == "1\n" * 5


def test_nothing_is_imported_from_the_current_folder_unasked(options):
    Path("queue.py").write_text("raise SystemExit('the wrong queue')")
    with headlet.Executor(**options) as pool:
        assert pool.submit(abs, -1).result() == 1


def test_a_second_shutdown_waits_as_the_interrupted_one_did(options):
    source = f"""
        import os, signal, sys, headlet
        sys.path.append({str(Path(__file__).parent)!r})
        from harness import await_file
        pool = headlet.Executor(**{options})
        future = pool.submit(await_file, "go")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            pool.shutdown()
        except KeyboardInterrupt:
            open("go", "w").close()
            pool.shutdown()
        print(future.result(0) > 0)
    """
    assert script(source) == "True\n"
