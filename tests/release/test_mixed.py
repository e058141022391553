"""One version's commands, with the other's agent."""

import pytest

from harness import GATED, LINGERING, PATIENCE, fetch, program_of


@pytest.fixture(params=["released commands", "released agent"])
def headlet(request, sandbox, release, today):
    commands, agent = (release, today) if request.param == "released commands" else (today, release)
    sandbox.cli(agent).start_agent()
    pid = sandbox.cli(agent).json("info")["pid"]
    yield sandbox.cli(commands)
    # Had it died, the commands would have started one of their own.
    assert program_of(pid) == agent.binary
    sandbox.cli(commands)("shutdown --cancel")


def test_jobs_run(headlet):
    assert headlet("run -c 'echo out; echo err >&2; exit 3'", code=3) == "out\nerr"
    assert headlet("run --env A=plain --secret B=hidden --gpus 1 -c 'echo $A $B $CUDA_VISIBLE_DEVICES'") == (
        "plain hidden 0"
    )
    assert headlet("run --snapshot --cwd project -- cat data") == "copied"
    assert headlet("run task.yaml --secret TOKEN=hidden") == "plain hidden prepared copied copied"
    assert headlet("run pipeline.yaml").split() == ["one", "two"]
    assert sorted(headlet("run --array 1-3 -c 'echo $HEADLET_ARRAY_INDEX'").split()) == ["1", "2", "3"]
    headlet("wait " + headlet("submit --name late --timeout 50ms -- sleep 300"), code=143)
    assert headlet.json("status late")["state"] == "timed_out"


def test_a_job_is_followed_read_and_run_again(headlet, sandbox):
    job = headlet(f"submit --retries 1 --retry-delay 1ms -c {GATED}")
    follower = headlet.start(f"logs {job} --follow")
    assert follower.stdout.readline() == "before\n"
    assert [row["state"] for row in headlet.json("queue")] == ["running"]
    (sandbox.work / "go").touch()
    assert follower.communicate(timeout=PATIENCE)[0] == "after\nbefore\nafter\n"
    assert headlet(f"logs {job} --tail 1") == "after"
    assert headlet(f"logs {job} --attempt 2") == "before\nafter"
    again = headlet(f"rerun {job}")
    headlet(f"wait {again}", code=3)
    assert again != job
    assert headlet.json(f"status {again}")["exit_code"] == 3


def test_a_job_is_cancelled(headlet, sandbox):
    job = headlet(f"submit -c {LINGERING}")
    escaped = sandbox.announced(f"job{job}")
    headlet(f"cancel {job}")
    assert escaped not in sandbox.processes()
    assert "cancelled" in headlet(f"status {job}")


def test_the_agent_is_steered(headlet):
    headlet("pause")
    job = headlet("submit -- true")
    headlet(f"priority {job} 7")
    assert [(row["state"], row["priority"]) for row in headlet.json("queue")] == [("pending", 7)]
    headlet("resume")
    headlet("wait --all")
    headlet("autostop --idle 1h --stop-command true")
    assert headlet.json("info")["autostop"]["rule"]["idle_seconds"] == 3600
    assert headlet.json("requests") == []
    headlet("prune")
    assert headlet.json("queue --all") == []


def test_a_service_is_started_updated_and_taken_down(headlet, sandbox):
    endpoint = headlet("serve up service.yaml")
    assert fetch(endpoint) == "hello\n"
    assert "hello" in headlet("serve logs web")
    headlet("serve update web service.yaml --env GREETING=goodbye")
    assert fetch(endpoint) == "goodbye\n"
    escaped = sandbox.announced("replica2")
    headlet("serve down web")
    assert escaped not in sandbox.processes()
    assert headlet.json("serve status") == []


def test_a_pool_runs_a_job(headlet):
    headlet("pool apply pool.yaml")
    assert headlet("run --pool warm -c 'echo $MODEL'") == "tiny"
    headlet("pool down warm")
    assert headlet.json("pool status") == []
