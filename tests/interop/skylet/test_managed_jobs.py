"""ManagedJobsService over headlet's own jobs, read by SkyPilot's decoder and table."""

import json
import re
import time

import grpc
import pytest
from sky.client.cli import table_utils
from sky.jobs.utils import decode_managed_job_protos
from sky.schemas.api.responses import ManagedJobRecord
from sky.utils.ux_utils import finishing_message

from harness.programs import SUCCEEDS, runs_until, shell_wait_at
from harness.runtime import NEW
from harness.waiting import until_equal

PIPELINE = """\
name: pipeline
---
name: prepare
run: echo prepared
---
name: evaluate
run: echo evaluated
"""


def table(node, **fields):
    return node.client.get_managed_job_table(**fields)


def rows(node, **fields):
    return decode_managed_job_protos(table(node, **fields).jobs)


def names(node, **fields):
    return [row["job_name"] for row in rows(node, **fields)]


def status(node, job_id):
    return rows(node, job_ids={"ids": [job_id]})[0]["status"].value


def sleeper(node, name, *options):
    return node.submit_native("--name", name, "--cpus", "0", *options, "--", "sleep", "600")


def cancel(node, workspace="default", **criterion):
    return node.client.cancel_managed_jobs(current_workspace=workspace, **criterion).message


def trailer(state):
    return finishing_message(f"Job finished (status: {state}).") + "\n"


@pytest.fixture
def jobs(headlet):
    """Ids by name, oldest first, of one job of each shape and outcome."""
    (headlet.home / "pipeline.yaml").write_text(PIPELINE)
    submit = headlet.submit_native
    ids = {
        "train-a": submit("--name", "train-a", "-c", "seq 5"),
        "train-b": submit("--name", "train-b", "-c", "echo broke; exit 7"),
        "bad-setup": submit("--name", "bad-setup", "--setup", "exit 3", "-c", "true"),
        "pipeline": submit("pipeline.yaml"),
        "sweep": submit("--name", "sweep", "--array", "0-2", "-c", "true"),
    }
    headlet.cli("wait", *ids.values(), check=False)
    headlet.grpc.submit(SUCCEEDS, name="driver", until="SUCCEEDED")
    ids["live"] = sleeper(headlet, "live")
    ids["waiting"] = sleeper(headlet, "waiting", "--after", ids["live"])
    until_equal(lambda: status(headlet, ids["live"]), "RUNNING")
    return ids


def test_each_task_is_a_row_and_drivers_are_left_out(headlet, jobs):
    listed = rows(headlet)
    assert [(row["job_id"], row["task_id"], row["task_name"], row["status"].value) for row in listed] == [
        (jobs["waiting"], 0, "waiting", "PENDING"),
        (jobs["live"], 0, "live", "RUNNING"),
        (jobs["sweep"], 0, "sweep", "SUCCEEDED"),
        (jobs["pipeline"], 0, "prepare", "SUCCEEDED"),
        (jobs["pipeline"], 1, "evaluate", "SUCCEEDED"),
        (jobs["bad-setup"], 0, "bad-setup", "FAILED_SETUP"),
        (jobs["train-b"], 0, "train-b", "FAILED"),
        (jobs["train-a"], 0, "train-a", "SUCCEEDED"),
    ]
    assert {(row["workspace"], row["user_hash"]) for row in listed} == {("default", None)}
    waiting, live, *_, done = listed
    assert (waiting["start_at"], waiting["end_at"], live["end_at"]) == (None, None, None)
    assert done["submitted_at"] <= done["start_at"] <= done["end_at"] <= live["start_at"] <= time.time()

    reply = table(headlet)
    # As in skylet, the first counts jobs and the second tasks.
    assert (reply.total, reply.total_no_filter) == (7, 8)
    assert dict(reply.status_counts) == {"PENDING": 1, "RUNNING": 1, "SUCCEEDED": 4, "FAILED": 1, "FAILED_SETUP": 1}


@pytest.mark.parametrize("show_all", [False, True])
def test_skypilot_prints_the_table(headlet, jobs, show_all):
    records = [ManagedJobRecord(**row) for row in rows(headlet)]
    printed = table_utils.format_job_table(records, show_all=show_all, show_user=show_all)
    printed = re.sub(r"\x1b\[[0-9;]*m", "", printed)
    assert "In progress tasks: 1 PENDING, 1 RUNNING" in printed
    for name, state in (("waiting", "PENDING"), ("pipeline", "SUCCEEDED"), ("train-b", "FAILED")):
        assert re.search(rf"^{jobs[name]} .* {name} .* {state}\b", printed, re.MULTILINE), printed
    assert re.search(r"↳ +1 .* evaluate ", printed), printed


def test_filters(headlet, jobs):
    everything = names(headlet)
    assert names(headlet, name_match="rain-") == ["train-b", "train-a"]
    assert names(headlet, skip_finished=True) == ["waiting", "live"]
    assert names(headlet, job_ids={"ids": [jobs["train-a"], jobs["live"], 999]}) == ["live", "train-a"]
    assert names(headlet, statuses={"statuses": ["FAILED", "PENDING"]}) == ["waiting", "train-b"]
    assert names(headlet, workspace_match="efa", accessible_workspaces={"workspaces": ["default"]}) == everything
    assert names(headlet, user_hashes={"hashes": ["alice"]}, show_jobs_without_user_hash=True) == everything
    for nothing in (
        {"job_ids": {}},
        {"accessible_workspaces": {}},
        {"accessible_workspaces": {"workspaces": ["other"]}},
        {"workspace_match": "other"},
        {"pool_match": "pool"},
        {"user_hashes": {"hashes": ["alice"]}},
    ):
        assert names(headlet, **nothing) == [], nothing

    reply = table(headlet, name_match="train", statuses={"statuses": ["FAILED"]})
    assert (reply.total, reply.total_no_filter) == (1, 8)
    assert dict(reply.status_counts) == {"SUCCEEDED": 1, "FAILED": 1}

    if NEW:
        between = rows(headlet, name_match="live")[0]["submitted_at"]
        assert names(headlet, submitted_after=between) == ["waiting", "live"]
        assert names(headlet, submitted_before=between) == everything[1:]
        reply = table(headlet, infra_match="aws")
        assert (list(reply.jobs), reply.infra_match_applied) == ([], True)


def test_pages_count_jobs_and_keep_a_pipeline_together(headlet, jobs):
    assert [names(headlet, page=page, limit=2) for page in range(1, 6)] == [
        ["waiting", "live"],
        ["sweep", "pipeline", "pipeline"],
        ["bad-setup", "train-b"],
        ["train-a"],
        [],
    ]
    assert table(headlet, page=2, limit=2).total == len(jobs)


def test_ids_by_name(headlet, jobs):
    def ids(**fields):
        return list(headlet.client.get_all_managed_job_ids_by_name(**fields).job_ids)

    assert ids() == sorted(jobs.values(), reverse=True)
    again = sleeper(headlet, "train-a")
    assert ids(job_name="train-a") == [again, jobs["train-a"]]
    assert ids(job_name="train") == ids(job_name="driver") == []


def test_cancel_by_id_by_name_and_all(headlet):
    by_id, by_name, *twins = (sleeper(headlet, name) for name in ("first", "second", "twin", "twin"))
    driver = headlet.grpc.submit(runs_until("never"), until="RUNNING")

    assert f"ID {by_id} " in cancel(headlet, job_ids={"ids": [by_id, 999, headlet.twin(driver)["id"]]})
    assert f"ID {by_name} " in cancel(headlet, job_name="second")
    until_equal(lambda: [status(headlet, job_id) for job_id in (by_id, by_name)], ["CANCELLED"] * 2)

    assert "Multiple" in cancel(headlet, job_name="twin")
    assert "No " in cancel(headlet, job_name="unknown")
    assert "No job to cancel" in cancel(headlet, workspace="other", job_ids={"ids": twins})
    assert "No job to cancel" in cancel(headlet, job_ids={"ids": [by_id]})
    assert "No job to cancel" in cancel(headlet, all_users=False, user_hash="alice")
    assert [status(headlet, job_id) for job_id in twins] == ["RUNNING"] * 2

    cancel(headlet, all_users=True)
    until_equal(lambda: [status(headlet, job_id) for job_id in twins], ["CANCELLED"] * 2)
    assert json.loads(headlet.cli("status", by_id, "--json").stdout)["state"] == "cancelled"
    assert headlet.grpc.status(driver) == "RUNNING"


@pytest.mark.parametrize("criterion", [{}, {"all_users": False}], ids=["none", "own jobs of nobody"])
def test_a_cancel_must_say_what_to_cancel(headlet, criterion):
    job_id = sleeper(headlet, "live")
    with pytest.raises(grpc.RpcError) as failure:
        cancel(headlet, **criterion)
    assert failure.value.code() in (grpc.StatusCode.INTERNAL, grpc.StatusCode.INVALID_ARGUMENT)
    assert failure.value.details()
    until_equal(lambda: status(headlet, job_id), "RUNNING")


def test_logs_of_finished_jobs(headlet, jobs):
    def log(**fields):
        return headlet.client.stream_managed_logs(**fields).result()

    assert log(job_id=jobs["train-a"]) == ("1\n2\n3\n4\n5\n" + trailer("SUCCEEDED"), 0)
    assert log(job_id=jobs["train-a"], tail=2) == ("4\n5\n" + trailer("SUCCEEDED"), 0)
    assert log(job_name="train-b", follow=True) == ("broke\n" + trailer("FAILED"), 100)
    assert log(job_name="pipeline") == ("prepared\nevaluated\n" + trailer("SUCCEEDED"), 0)
    assert log(job_id=999)[1] == log(job_name="unknown")[1] == 102


def test_a_followed_log_ends_with_the_job(headlet):
    job_id = headlet.submit_native("-c", f"echo one; {shell_wait_at('on')}; printf 'a\\377b\\n'; sleep 600")
    stream = headlet.client.stream_managed_logs(job_id=job_id, follow=True)
    stream.until_shown("one\n")
    headlet.open_gate("on")
    stream.until_shown("b\n")
    cancel(headlet, job_ids={"ids": [job_id]})
    assert stream.result() == ("one\na\ufffdb\n" + trailer("CANCELLED"), 103)
