"""Today's agent adopts the workers that a release's agent left running."""

import os
import signal

import pytest

from harness import PATIENCE, eventually, fetch, processes, program_of
from history import SERVICE

# Quoted scripts. One waits for the file `go`; the other leaves a process outside its session, and stays.
GATED = "'echo before; until [ -e go ]; do sleep 0.05; done; echo after; exit 3'"
LINGERING = "'setsid sleep 300 & echo $! > job$HEADLET_JOB_ID.pid; sleep 300'"


@pytest.fixture(params=["shutdown", "crash"])
def end_agent(request):
    def end(headlet):
        agent = headlet.json("info")["pid"]
        if request.param == "shutdown":
            headlet("shutdown")
        else:
            os.kill(agent, signal.SIGKILL)
        eventually("the agent to end", lambda: agent not in processes())

    return end


def test_jobs_under_released_workers_are_adopted(old, new, end_agent):
    followed = old(f"submit --retries 1 --retry-delay 1ms -c {GATED}")
    cancelled = old(f"submit --cleanup 'echo cleaned' -c {LINGERING}")
    unseen = old("submit -c 'until [ -e end ]; do sleep 0.05; done; echo unseen; exit 7'")
    workers = {job: old.await_job(job, "pid")["worker_pid"] for job in (followed, cancelled, unseen)}
    escaped = old.announced(f"job{cancelled}")
    end_agent(old)
    # Only its worker's record will know how this one ended.
    (old.work / "end").touch()
    eventually("a worker to leave", lambda: workers[unseen] not in processes())

    new.start_agent()
    assert (new.await_job(unseen, "ended_at")["exit_code"], new(f"logs {unseen}")) == (7, "unseen")
    for job in (followed, cancelled):
        assert new.await_job(job, "pid")["worker_pid"] == workers[job]
        assert program_of(workers[job]) == old.version.binary

    new(f"cancel {cancelled}")
    assert escaped not in processes()
    assert (new.json(f"status {cancelled}")["state"], new(f"logs {cancelled}")) == ("cancelled", "cleaned")

    follower = new.start(f"headlet logs {followed} --follow")
    assert follower.stdout.readline() == "before\n"
    (old.work / "go").touch()
    assert follower.communicate(timeout=PATIENCE)[0] == "after\nbefore\nafter\n"
    assert [attempt["exit_code"] for attempt in new.json(f"status {followed}")["attempts"]] == [3, 3]


def test_a_service_under_released_workers_is_adopted(old, new, end_agent):
    old.write({"service.yaml": SERVICE})
    endpoint = old("serve up service.yaml")
    [replica] = old.json("serve status web")["replicas"]
    escaped = old.announced("replica1")
    end_agent(old)

    new.start_agent()
    assert [adopted["pid"] for adopted in new.await_ready("serve", "web")["replicas"]] == [replica["pid"]]
    assert fetch(endpoint) == "hello\n"
    assert "hello" in new("serve logs web")
    new("serve scale web 2")
    assert new.json("serve status web")["replicas"][0]["pid"] == replica["pid"]
    new("serve down web")
    assert not {escaped, replica["pid"]} & processes()


def test_an_interrupt_reaches_released_workers(old, new):
    job = old("""submit -c 'trap "echo saved; exit" TERM; sleep 300 & echo $! > job.pid; wait'""")
    sleeper = old.announced("job")
    new("shutdown --interrupt")
    assert sleeper not in processes()
    assert (new.await_job(job, "ended_at")["state"], new(f"logs {job}")) == ("lost", "saved")
