import json
import os
import pickle
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import headlet
import pytest

from harness import EXAMPLES, agent_pid, cli, helpers, script, start_script, until


def test_a_job_runs_with_its_options():
    code = "import os, sys; print(sys.argv[1:], os.environ['CUDA_VISIBLE_DEVICES'], os.environ['A']); sys.exit(3)"
    job = headlet.submit(
        [sys.executable, "-c", code, Path("a b"), 0.5],
        name="-odd",
        gpus=1,
        memory="1GB",
        priority=-2,
        timeout=timedelta(hours=1),
        env={"A": "x=1, y"},
    )
    status = job.wait()
    assert (status.state, status.exit_code, status.gpus) == ("failed", 3, ["0"])
    assert (status.json["priority"], status.json["timeout_seconds"]) == (-2, 3600)
    assert job.logs() == "['a b', '0.5'] 0 x=1, y\n"
    assert headlet.job("-odd") == job == pickle.loads(pickle.dumps(job))
    with pytest.raises(headlet.JobFailed, match=f"job {job.id} failed") as raised:
        job.wait(0, check=True)
    assert pickle.loads(pickle.dumps(raised.value)).status.exit_code == 3


def test_every_flag_of_submit_is_an_option():
    flags = set(re.findall(r"^ +(?:-\w, )?--([\w-]+)", cli("submit", "--help"), re.MULTILINE)) - {"help"}
    assert {flag.replace("-", "_") for flag in flags} == set(headlet.JobOptions.__annotations__) - {"tied"}


def test_a_secret_is_in_no_argument_and_is_not_given_to_the_agent_that_it_starts(monkeypatch):
    started = []
    real = headlet._binary.start
    monkeypatch.setattr(headlet._binary, "start", lambda words, **rest: started.append(words) or real(words, **rest))
    for secret in ({"TOKEN": "hunter2"}, ["TOKEN=hunter2"]):
        job = headlet.submit("echo $TOKEN", secret=secret)
        job.wait()
        assert job.logs() == "hunter2\n"
    assert "hunter2" not in str(started)
    assert b"hunter2" not in Path(f"/proc/{agent_pid()}/environ").read_bytes()


def test_logs_come_as_they_are_written():
    job = headlet.submit(r"printf 'one \xff\n'; until [ -e go ]; do sleep 0.02; done; printf two")
    lines = job.logs(follow=True)
    assert next(lines) == "one \ufffd\n"
    Path("go").touch()
    assert list(lines) == ["two"]
    assert job.logs(tail=1) == "two"


def test_a_log_that_lacks_a_part_is_an_error(state):
    job = headlet.submit("echo $HEADLET_ARRAY_INDEX", array=range(2))
    job.wait()
    (state / "logs/0" / str(job.id) / "1.log").unlink()
    lines = job.logs(follow=True)
    assert next(lines) == "0\n"
    for read in (job.logs, lambda: next(lines)):
        with pytest.raises(headlet.HeadletError, match="was deleted"):
            read()


def test_a_wait_that_times_out_leaves_the_job_and_cancel_ends_it():
    job = headlet.submit(["sleep", 600])
    after = headlet.submit("true", after=[job])
    with pytest.raises(TimeoutError):
        job.wait(timeout=0.1)
    assert [(each.job, each.state) for each in headlet.jobs()] == [(job, "running"), (after, "pending")]
    assert job.cancel(grace=0).state == "cancelled"
    assert after.wait().state == "skipped"
    assert [each.id for each in headlet.jobs(state=["cancelled", "failed"], since=60)] == [job.id]
    assert helpers() == []


@pytest.mark.parametrize(
    ("options", "printed"),
    [
        ({"each": {"A": ["x,y", ""], "B": range(2)}}, "x,y 0|x,y 1| 0| 1|"),
        ({"each_row": [{"A": 1, "B": 'a"\n'}, {"B": "", "A": ""}], "max_running": 1}, '1 a"\n| |'),
        ({"each_row": Path("rows.csv")}, "1 2|"),
        ({"each_line": ["p", "q"]}, " p| q|"),
        ({"array": range(5, 0, -2)}, " 1| 3| 5|"),
    ],
)
def test_sweeps(options, printed):
    Path("rows.csv").write_text("A,B\n1,2\n")
    job = headlet.submit('printf "%s %s|" "$A" "${B-${HEADLET_ITEM-$HEADLET_ARRAY_INDEX}}"', **options)
    assert job.wait().succeeded
    assert job.logs() == printed == "".join(each.job.logs() for each in job.members())


@pytest.mark.parametrize("path", ["task.yaml", Path("task.yaml")])
def test_a_task_file(path):
    Path("task.yaml").write_text("envs:\n  WHO: file\nsecrets:\n  KEY:\nrun: echo $WHO $KEY\n")
    job = headlet.submit(path, env={"WHO": "caller"}, secret={"KEY": "k"})
    assert "".join(job.logs(follow=True)) == "caller k\n"


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: headlet.submit("true", gpus=9), headlet.NeverFits, "this machine has"),
        (lambda: headlet.submit("true", memory="lots"), headlet.InvalidInput, "lots"),
        (lambda: headlet.submit("true", gpu=1), TypeError, "did you mean 'gpus'"),
        (lambda: headlet.submit("true", each={"lr": "0.1"}), headlet.InvalidInput, "must be a list"),
        (lambda: headlet.submit("true", each={"lr": []}), headlet.InvalidInput, "no values"),
        (lambda: headlet.submit("true", env={"A": None}), headlet.InvalidInput, "None"),
        (lambda: headlet.submit("true", array=2), headlet.InvalidInput, "range"),
        (lambda: headlet.submit(print), headlet.InvalidInput, "Executor"),
        (lambda: headlet.submit("true", each={"a": [1]}, array="0-3"), headlet.InvalidInput, "not both"),
        (lambda: headlet.submit([]), headlet.InvalidInput, "empty"),
        (lambda: headlet.submit(["echo", "a\0"]), headlet.InvalidInput, "null"),
        (lambda: headlet.submit("missing.yaml"), headlet.HeadletError, "missing.yaml"),
        (lambda: headlet.submit("true", after=99), headlet.HeadletError, "99"),
        (lambda: headlet.Job(99).status(), headlet.UnknownJob, "no job 99"),
        (lambda: headlet.Job(99).wait(), headlet.UnknownJob, "no job 99"),
        (lambda: list(headlet.Job(99).logs(follow=True)), headlet.UnknownJob, "no job 99"),
        (lambda: headlet.Job(99).cancel(), headlet.UnknownJob, "no job 99"),
    ],
)
def test_errors_have_types_and_queue_nothing(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
    assert headlet.jobs(all=True) == []


def test_waiting_and_following_ride_through_a_killed_agent():
    job = headlet.submit("echo one; until [ -e go ]; do sleep 0.02; done; echo two")
    lines = job.logs(follow=True)
    assert next(lines) == "one\n"
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(job.wait)
        until(lambda: any(b"watch" in command for command in helpers()))
        os.kill(agent_pid(), signal.SIGKILL)
        Path("go").touch()
        cli("queue")
        assert waiting.result().succeeded
    assert list(lines) == ["two\n"]


def test_a_tied_job_ends_with_its_program_though_a_fork_of_that_lives():
    source = """
        import headlet, os, sys, time
        job = headlet.submit(["sleep", 600], tied=True)
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        print(job.id, flush=True)
        time.sleep(600)
    """
    with start_script(source, stdin=-1) as caller:
        job = headlet.Job(int(caller.stdout.readline()))
        caller.kill()
        assert job.wait().state == "cancelled"


def test_importing_loads_nothing_heavy():
    loaded = json.loads(script("import headlet, json, sys; print(json.dumps(list(sys.modules)))"))
    assert {"cloudpickle", "multiprocessing", "importlib.metadata", "hydra"}.isdisjoint(loaded)
    assert all(hasattr(headlet, name) for name in headlet.__all__)


def test_the_example():
    assert script((EXAMPLES / "jobs.py").read_text()) == "hello from job 1\njob 2 gave 5050\n[0, 1, 4, 9, 16]\n"


def test_ctrl_c_in_a_submit_leaves_no_job():
    headlet.jobs()
    agent = agent_pid()

    def connections():
        return Path("/proc/net/unix").read_text().count(os.environ["HEADLET_HOME"] + "/agent.sock") - 1

    until(lambda: not connections())
    os.kill(agent, signal.SIGSTOP)
    source = """
        import signal, headlet
        def interrupt(*_):
            print(flush=True)
            raise KeyboardInterrupt
        signal.signal(signal.SIGINT, interrupt)
        headlet.submit(["sleep", 600])
    """
    with start_script(source) as caller:
        until(connections)
        caller.send_signal(signal.SIGINT)
        caller.stdout.readline()
        os.kill(agent, signal.SIGCONT)
    assert [each.state for each in headlet.jobs(all=True)] == ["cancelled"]
