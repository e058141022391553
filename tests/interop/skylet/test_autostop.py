"""Autostop through SkyPilot's own entry point. Only Ray's command line and the cloud's call are recorders."""

import json

import pytest

from harness.programs import shell_wait_at, stand_in
from harness.runtime import NEW
from harness.waiting import DEADLINE, until

STOPPED = ["ray stop", "cloud stop test-cluster"]

needs_hooks = pytest.mark.skipif(not NEW, reason="the old runtime has no hooks")


@pytest.fixture
def node(node):
    node.record_cloud_calls()
    return node


def hook(name, *events, then="true", timeout=60):
    run = f'echo "{name} on $SKYPILOT_HOOK_EVENT" | tee -a ~/journal; {then}'
    return {"run": run, "events": list(events), "timeout": timeout}


def journal_up_to(node, last):
    until(f"the journal has {last!r}", lambda: last in node.journal())
    return node.journal()


@pytest.mark.parametrize("down", [False, True], ids=["stop", "down"])
@pytest.mark.parametrize("route_name", ["grpc", "ssh"])
def test_an_idle_node_runs_its_hooks_once_and_stops(headlet, route_name, down):
    headlet.describe_cluster("test-cluster", workers=1)
    event, action = ("down", "terminate") if down else ("stop", "stop")
    hooks = [hook("first", "stop", "down"), hook("other", "preemption"), hook("second", event)]
    getattr(headlet, route_name).set_autostop(0, down, hooks=hooks if NEW else None)

    hook_lines = [f"first on {event}", f"second on {event}"] if NEW else []
    calls = ["ray stop", f"cloud {action} workers of test-cluster", f"cloud {action} test-cluster"]
    assert journal_up_to(headlet, calls[-1]) == hook_lines + calls
    assert headlet.grpc.is_autostopping()
    if NEW:
        assert (headlet.home / ".sky/hooks/.teardown_claim").read_text() == event
        log = (headlet.home / f".sky/hooks/{event}.log").read_text()
        assert [line for line in log.splitlines() if line in hook_lines] == hook_lines


@pytest.mark.parametrize("kind", ["grpc", "ssh", "native"])
def test_a_job_keeps_the_node_up_until_it_ends(headlet, kind):
    if kind == "native":
        headlet.submit_native("-c", f"{shell_wait_at('end')}; echo job ended >> ~/journal")
    else:
        program = stand_in("job.start(); job.wait_at('end'); job.note('job ended'); job.finish()")
        getattr(headlet, kind).submit(program, until="RUNNING")
    headlet.grpc.set_autostop(0)
    # The snippet takes seconds to start, in which an idle node would have begun to stop.
    assert not headlet.ssh.is_autostopping()
    headlet.open_gate("end")
    assert journal_up_to(headlet, STOPPED[-1]) == ["job ended", *STOPPED]


def test_a_job_that_is_only_added_keeps_the_node_up(headlet):
    job = headlet.ssh.add()
    headlet.grpc.set_autostop(0)
    headlet.ssh.queue(job, stand_in("job.start(); job.note('job ended'); job.finish()"))
    assert journal_up_to(headlet, STOPPED[-1]) == ["job ended", *STOPPED]


def test_waiting_for_nothing_stops_under_a_running_job(headlet):
    headlet.grpc.submit(stand_in("job.start(); job.wait_at('never')"), until="RUNNING")
    headlet.grpc.set_autostop(0, wait_for="none")
    assert journal_up_to(headlet, STOPPED[-1]) == STOPPED
    assert headlet.ssh.is_autostopping()


def test_turning_it_off_from_python_is_honoured(headlet):
    job_id = headlet.grpc.submit(stand_in("job.start(); job.wait_at('end'); job.finish()"), until="RUNNING")
    headlet.grpc.set_autostop(0, down=True)
    headlet.ssh.set_autostop(-1)
    headlet.open_gate("end")
    headlet.grpc.until(job_id, "SUCCEEDED")
    # Had the first setting lived on, it would have fired while this snippet starts, and terminated the node.
    headlet.ssh.set_autostop(0)
    assert journal_up_to(headlet, STOPPED[-1]) == STOPPED


def test_a_setting_from_before_the_take_over_is_honoured(node):
    node.ssh.set_autostop(0)
    node.start_headlet()
    assert journal_up_to(node, STOPPED[-1]) == STOPPED


def test_a_failed_stop_is_tried_again_without_the_hooks(headlet):
    (headlet.home / "cloud-fails-once").touch()
    headlet.grpc.set_autostop(0, hooks=[hook("save", "stop")] if NEW else None)
    hook_lines = ["save on stop"] if NEW else []
    assert journal_up_to(headlet, STOPPED[-1]) == [*hook_lines, "ray stop", "cloud failed", *STOPPED]


def test_python_reads_the_setting_that_headlet_wrote(headlet):
    hooks = [hook("save", "down", timeout=7)] if NEW else []
    headlet.grpc.set_autostop(45, down=True, wait_for="jobs_and_ssh", hooks=hooks)
    output = headlet.python(
        "import json, psutil; from sky.skylet import autostop_lib as lib; c = lib.get_autostop_config()\n"
        "print(json.dumps([c.autostop_idle_minutes, c.boot_time == psutil.boot_time(), c.backend, c.wait_for.name,"
        " c.down, getattr(lib, 'get_hooks', list)()]))"
    )
    assert json.loads(output) == [45, True, "cloudvmray", "JOBS_AND_SSH", True, hooks]


@needs_hooks
def test_hooks_that_fail_or_hang_do_not_hold_back_the_stop(headlet):
    hooks = [hook("fails", "stop", then="exit 1"), hook("hangs", "stop", then="sleep 600", timeout=2)]
    headlet.grpc.set_autostop(0, hooks=[*hooks, hook("last", "stop")])
    assert journal_up_to(headlet, STOPPED[-1]) == ["fails on stop", "hangs on stop", "last on stop", *STOPPED]


@needs_hooks
def test_hooks_are_left_to_whoever_claimed_the_teardown_first(headlet):
    headlet.python("from sky.skylet import hook_executor; assert hook_executor.try_claim_teardown('down')")
    headlet.grpc.set_autostop(0, hooks=[hook("save", "stop", "down")])
    assert journal_up_to(headlet, STOPPED[-1]) == STOPPED


@needs_hooks
@pytest.mark.parametrize("on_kubernetes", [True, False], ids=["kubernetes", "elsewhere"])
def test_sigterm_runs_the_preemption_hooks_on_kubernetes_only(node, on_kubernetes):
    if on_kubernetes:
        node.env["KUBERNETES_SERVICE_HOST"] = "127.0.0.1"
    # A claim from before the start must not count.
    (node.home / ".sky/hooks").mkdir()
    (node.home / ".sky/hooks/.teardown_claim").write_text("stop")
    server = node.start_headlet()
    node.grpc.set_autostop(-1, hooks=[hook("save", "preemption"), hook("other", "stop", "down")])
    server.terminate()
    assert server.wait(DEADLINE) == 0
    assert node.journal() == (["save on preemption"] if on_kubernetes else [])
    if on_kubernetes:
        assert "save on preemption" in (node.home / ".sky/hooks/preemption.log").read_text()
