"""Today's agent takes up what a release's agent left: its state, and its running workers."""

import os
import signal
from collections.abc import Iterator
from typing import Any

import pytest

from harness import GATED, LINGERING, PATIENCE, eventually, fetch, program_of
from history import FINISHED, QUEUED, make_history, read_history


def differences(path: str, before: Any, after: Any) -> Iterator[str]:
    """Fields may have been added."""
    if isinstance(before, dict) and isinstance(after, dict):
        for name, value in before.items():
            # Why a job waits is not stored, but worked out anew.
            if not (name == "reason" and before.get("state") == "pending"):
                yield from differences(f"{path}.{name}", value, after.get(name, "(gone)"))
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for index, pair in enumerate(zip(before, after, strict=True)):
            yield from differences(f"{path}[{index}]", *pair)
    elif before != after:
        yield f"{path} was {before!r}, and is {after!r}"


def test_released_state_opens_whole(sandbox, release, today):
    old, new = sandbox.cli(release), sandbox.cli(today)
    make_history(old)
    before = read_history(old)
    logs = {job: old(f"logs {job}") for job in FINISHED}
    rule = old.json("autostop")["rule"]
    old("shutdown")

    new.start_agent()
    new.await_ready("serve", "web")
    new.await_ready("pool", "warm")
    new.await_job("running", "pid")
    assert list(differences("", before, read_history(new))) == []
    assert {job: new(f"logs {job}") for job in FINISHED} == logs
    assert new("logs failed --attempt 2") == "try 2"
    assert list(differences("autostop", rule, new.json("autostop")["rule"])) == []
    assert new.json("info")["load"]["paused"]
    assert int(new("submit --name done --key once -c 'echo hello'")) == before["status done"]["id"]

    new("resume")
    new("wait " + " ".join(QUEUED))
    assert {job: new(f"logs {job}").split() for job in QUEUED} == {
        "queued": ["setup", "plain", "hidden", "cleanup"],
        "queued-task": ["plain", "kept", "prepared", "copied", "copied"],
        "queued-sweep": ["1", "2", "3"],
        "queued-pipeline": ["one", "two"],
        "queued-pooled": ["tiny"],
        "follower": ["followed"],
    }
    again = new("rerun done")
    assert int(again) > max(job["id"] for job in before["queue --all"])
    assert new(f"logs {again} --follow") == "hello"


@pytest.fixture(params=["shutdown", "crash"])
def end_agent(request, sandbox):
    def end(headlet):
        agent = headlet.json("info")["pid"]
        if request.param == "shutdown":
            headlet("shutdown")
        else:
            os.kill(agent, signal.SIGKILL)
        eventually("the agent to end", lambda: agent not in sandbox.processes())

    return end


def test_jobs_under_released_workers_are_adopted(sandbox, release, today, end_agent):
    old, new = sandbox.cli(release), sandbox.cli(today)
    followed = old(f"submit --retries 1 --retry-delay 1ms -c {GATED}")
    cancelled = old(f"submit --cleanup 'echo cleaned' -c {LINGERING}")
    unseen = old("submit -c 'until [ -e end ]; do sleep 0.05; done; echo unseen; exit 7'")
    workers = {job: old.await_job(job, "pid")["worker_pid"] for job in (followed, cancelled, unseen)}
    escaped = sandbox.announced(f"job{cancelled}")
    end_agent(old)
    # Only its worker's record will know how this one ended.
    (sandbox.work / "end").touch()
    eventually("a worker to leave", lambda: workers[unseen] not in sandbox.processes())

    new.start_agent()
    assert (new.await_job(unseen, "ended_at")["exit_code"], new(f"logs {unseen}")) == (7, "unseen")
    for job in (followed, cancelled):
        assert new.await_job(job, "pid")["worker_pid"] == workers[job]
        assert program_of(workers[job]) == release.binary

    new(f"cancel {cancelled}")
    assert escaped not in sandbox.processes()
    assert (new.json(f"status {cancelled}")["state"], new(f"logs {cancelled}")) == ("cancelled", "cleaned")

    follower = new.start(f"logs {followed} --follow")
    assert follower.stdout.readline() == "before\n"
    (sandbox.work / "go").touch()
    assert follower.communicate(timeout=PATIENCE)[0] == "after\nbefore\nafter\n"
    assert [attempt["exit_code"] for attempt in new.json(f"status {followed}")["attempts"]] == [3, 3]


def test_a_service_under_released_workers_is_adopted(sandbox, release, today, end_agent):
    old, new = sandbox.cli(release), sandbox.cli(today)
    endpoint = old("serve up service.yaml")
    [replica] = old.json("serve status web")["replicas"]
    escaped = sandbox.announced("replica1")
    end_agent(old)

    new.start_agent()
    assert [adopted["pid"] for adopted in new.await_ready("serve", "web")["replicas"]] == [replica["pid"]]
    assert fetch(endpoint) == "hello\n"
    assert "hello" in new("serve logs web")
    new("serve scale web 2")
    assert new.json("serve status web")["replicas"][0]["pid"] == replica["pid"]
    new("serve down web")
    assert not {escaped, replica["pid"]} & set(sandbox.processes())


def test_an_interrupt_reaches_released_workers(sandbox, release, today):
    old, new = sandbox.cli(release), sandbox.cli(today)
    job = old("""submit -c 'trap "echo saved; exit" TERM; sleep 300 & echo $! > job.pid; wait'""")
    sleeper = sandbox.announced("job")
    new("shutdown --interrupt")
    assert sleeper not in sandbox.processes()
    assert (new.await_job(job, "ended_at")["state"], new(f"logs {job}")) == ("lost", "saved")
