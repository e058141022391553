import concurrent.futures
import os
import time
from pathlib import Path

import headlet
import pytest

from harness import await_file, cli, helpers, script, until


def test_each_call_is_a_job_with_its_own_gpu():
    def train():
        print("training")
        await_file("go")
        return os.environ["CUDA_VISIBLE_DEVICES"]

    with headlet.Executor(gpus=1, memory="1GB") as pool:
        futures = [pool.submit(train) for _ in range(3)]
        until(futures[1].running)
        listed = [(each.id, each.name, each.state) for each in headlet.jobs()]
        assert listed == [(each.id, "train", state) for each, state in zip(futures, ["running", "running", "pending"])]
        Path("go").touch()
    assert [future.result() for future in futures[:2]] == ["0", "1"]
    assert futures[0].job.logs() == "training\n"


@pytest.mark.parametrize("leave", ["", "os.kill(os.getpid(), 9)"])
def test_a_result_is_collected_after_its_caller_has_gone(leave):
    source = f"""
        import os, time, headlet
        def work(n):
            while not os.path.exists("go"):
                time.sleep(0.02)
            return 1 / n
        if os.fork() == 0:
            pool = headlet.Executor(cpus=1)
            print(pool.submit(work, 4).id, pool.submit(work, 0).id, flush=True)
            {leave}
        else:
            os.wait()
    """
    good, bad = map(int, script(source).split())
    with pytest.raises(TimeoutError):
        headlet.result(good, timeout=0)
    Path("go").touch()
    assert headlet.result(good) == headlet.result(good) == 0.25
    with pytest.raises(ZeroDivisionError):
        headlet.result(bad)
    assert helpers() == []


def test_a_call_is_retried_and_only_the_last_attempt_counts():
    def flaky(last):
        if os.environ["HEADLET_ATTEMPT"] == "1":
            raise ValueError
        return last()

    with headlet.Executor(retries=1, retry_delay=0.01) as pool:
        assert pool.submit(flaky, lambda: "second").result() == "second"
        assert isinstance(pool.submit(flaky, lambda: os._exit(1)).exception(), headlet.WorkerDied)


def test_a_time_limit_and_a_cancel_from_outside():
    with headlet.Executor(timeout=0.5) as pool:
        assert isinstance(pool.submit(time.sleep, 600).exception(), headlet.CallTimedOut)
    with headlet.Executor(cpus=1) as pool:
        future = pool.submit(time.sleep, 600)
        cli("cancel", future.id)
    assert future.cancelled()
    with pytest.raises(concurrent.futures.CancelledError):
        headlet.result(future.id)


def test_a_call_that_is_refused_leaves_no_files(state):
    with headlet.Executor(gpus=9) as pool, pytest.raises(headlet.NeverFits):
        pool.submit(abs, 1)
    assert list(state.glob("calls/call-*")) == []


def test_only_a_call_has_a_result():
    with pytest.raises(headlet.InvalidInput, match="not a call"):
        headlet.result(headlet.submit("true"))


def test_prune_removes_the_files_of_pruned_calls_only(state):
    with headlet.Executor(cpus=1) as pool:
        first, second = pool.submit(abs, -1), pool.submit(abs, -2)
    cli("prune", first.id)
    assert len(list(state.glob("calls/call-*"))) == 1
    assert headlet.result(second.id) == 2
    cli("prune", "--yes")
    assert list(state.glob("calls/call-*")) == []


def test_a_failed_call_can_be_rerun():
    with headlet.Executor(cpus=1) as pool:
        future = pool.submit(Path("input").read_text)
    assert isinstance(future.exception(), FileNotFoundError)
    Path("input").write_text("now there")
    assert headlet.result(cli("rerun", future.id).strip()) == "now there"


def test_with_a_snapshot_a_call_imports_the_code_as_it_was(monkeypatch, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "model.py").write_text("VERSION = 'old'")
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(project)
    cli("pause")
    with headlet.Executor(snapshot=True) as pool:
        future = pool.submit(lambda: __import__("model").VERSION)
        (project / "model.py").write_text("VERSION = 'newer'")
        cli("resume")
    assert future.result() == "old"


def test_another_process_gets_an_instance_of_a_scripts_class():
    source = """
        import dataclasses, headlet
        @dataclasses.dataclass
        class Score:
            loss: float
            def doubled(self):
                return 2 * self.loss
        print(headlet.Executor(cpus=1).submit(Score, 0.25).id)
    """
    assert headlet.result(script(source).strip()).doubled() == 0.5
