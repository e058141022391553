import functools
import http.server
import json
import os
import signal
import threading
from pathlib import Path

import pytest

from harness import KEYS, eventually, leftovers, processes

SAVES_ON_TERM = "trap 'sleep 0.3; echo last > /ckpt/last; exit 0' TERM; echo first > /ckpt/first; echo up; sleep 300"


def mounting(run, mode="MOUNT_CACHED", more=""):
    return f"file_mounts:\n  /ckpt: {{source: 's3://bucket', mode: {mode}{more}}}\nrun: {json.dumps(run)}\n"


def assert_nothing_left(user):
    assert leftovers() == []
    assert "rclone" not in Path("/proc/self/mountinfo").read_text()
    assert list(user.state.glob("storage/.work/job-*")) == []


@pytest.mark.parametrize("mode", ["MOUNT", "MOUNT_CACHED"])
def test_every_kind_of_write_is_in_the_bucket_when_the_job_is_final(alice, s3, mode):
    for name in ["in", "log", "old", "gone"]:
        s3.put(name, f"{name}\n")
    script = (
        "set -e; cd /ckpt; cat in; rm gone; mkdir -p 'a b/c'; echo é > 'a b/c/d:é'; touch empty; echo new > old;"
        "echo whole > tmp; mv tmp final; echo more >> log; echo true > script; ./script; ln -s final latest"
    )
    alice.task(mounting(script, mode))
    assert alice("run task.yaml").splitlines()[-1] == "in"
    written = {"a b/c/d:é": "é\n", "empty": "", "old": "new\n", "final": "whole\n", "log": "log\nmore\n"}
    assert s3.files() == {"in": "in\n", "script": "true\n", "latest.rclonelink": "final", **written}
    assert not Path("/ckpt").exists()
    assert_nothing_left(alice)


def test_a_secret_in_a_buckets_address_is_in_no_argument_and_no_log(alice, s3):
    s3.put("pike-4242/one", "1\n")
    s3.put("set/pike-4242", "2\n")
    alice.task("""
        secrets: {T: pike-4242}
        file_mounts:
          /folder: s3://bucket/$T
          /file: s3://bucket/set/$T
          /mounted: {source: 's3://bucket/$T', mode: MOUNT}
        run: |
          set -e; echo 3 > /mounted/three
          echo $(cat /folder/one /file /mounted/one) $(cat /proc/[0-9]*/cmdline 2>/dev/null | grep -ac 'pike-424[2]')
    """)
    log = alice("run task.yaml")
    assert "1 2 1 0" in log.splitlines()
    assert "pike-4242" not in log
    assert "pike-4242/three" in s3.files()
    assert_nothing_left(alice)


def test_copies_of_files_folders_and_web_pages(alice, s3):
    s3.put("set/one", "1\n")
    s3.put("set/in/two", "2\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=s3.root / "bucket")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 9001), handler) as web:
        threading.Thread(target=web.serve_forever).start()
        alice.task("""
            file_mounts:
              /data: s3://bucket/set
              here/two: s3://bucket/set/in/two
              /page: http://127.0.0.1:9001/set/one
              /site: {source: 'http://127.0.0.1:9001/set/'}
              /again: {source: 'r2://bucket/set', mode: copy}
            run: set -e; echo changed > /data/new; echo $(cat /data/in/two here/two /page /site/in/two /again/one)
        """)
        try:
            *_, seen, note = alice("run task.yaml").splitlines()
        finally:
            web.shutdown()
    assert seen == "2 2 1 2 1"
    [kept] = alice.state.glob("storage/job-*/data/*")
    assert (kept.read_text(), str(kept.parent) in note) == ("changed\n", True)
    assert not (alice.directory / "here").exists()
    assert sorted(s3.files()) == ["set/in/two", "set/one"]
    assert_nothing_left(alice)


@pytest.mark.parametrize(("flags", "state"), [("", "cancelled"), ("--timeout 5s", "timed_out")])
def test_a_checkpoint_that_is_saved_on_term_arrives(alice, s3, flags, state):
    alice.task(mounting(SAVES_ON_TERM, more=", config: {mount_cached: {vfs_write_back: 1h}}"))
    job = alice(f"submit {flags} task.yaml")
    if not flags:
        alice.await_log(job, "up")
        alice(f"cancel {job}")
    assert alice.wait(job)["state"] == state
    assert s3.files() == {"first": "first\n", "last": "last\n"}
    assert_nothing_left(alice)


def test_status_shows_the_upload_which_outlasts_a_cancel_and_the_agent(alice, s3):
    alice.task(mounting("exec 3> /ckpt/model; echo up; until [ -e go ]; do sleep 0.05; done; echo all >&3"))
    job = alice("submit --grace 0s task.yaml")
    alice.await_log(job, "up")
    s3.process.send_signal(signal.SIGSTOP)
    (alice.directory / "go").touch()
    eventually(lambda: alice.status(job)["reason"] == "uploading its writes to s3://bucket")
    os.kill(json.loads(alice("info --json"))["pid"], signal.SIGKILL)
    eventually(lambda: alice.status(job)["reason"] == "uploading its writes to s3://bucket")
    assert alice.status(job)["ended_at"] is None
    s3.process.send_signal(signal.SIGCONT)
    assert alice.wait(job)["state"] == "succeeded"
    assert s3.files() == {"model": "all\n"}


def test_a_failed_upload_fails_the_job_and_keeps_the_data_with_the_way_to_send_it(alice, s3):
    alice.task(mounting("exec 3> /ckpt/model; echo up; until [ -e go ]; do sleep 0.05; done; echo all >&3"))
    job = alice("submit --retries 1 --env RCLONE_RETRIES=1 task.yaml")
    alice.await_log(job, "up")
    s3.stop()
    (alice.directory / "go").touch()
    ended = alice.wait(job)
    assert (ended["state"], ended["exit_code"]) == ("failed", 1)
    assert "its upload to s3://bucket failed" in ended["reason"]
    assert leftovers() == []
    advice = alice(f"logs {job}").rpartition("run: ")[2]
    alice("prune --yes --snapshots")
    [kept] = json.loads(alice("storage --json"))
    assert kept["unsent"]
    assert kept["path"] in ended["reason"]
    s3.start()
    alice.shell(advice)
    assert s3.files() == {"model": "all\n"}
    alice(f"storage delete {kept['name']}")
    assert_nothing_left(alice)


@pytest.mark.parametrize("victims", [["worker"], ["agent", "worker"], ["rclone"]])
def test_writes_arrive_and_no_mount_is_left_whatever_is_killed(alice, s3, victims):
    alice.task(mounting(SAVES_ON_TERM, more=", config: {mount_cached: {vfs_write_back: 1h}}"))
    job = alice("submit task.yaml")
    alice.await_log(job, "up")
    pids = {
        "worker": alice.status(job)["worker_pid"],
        "agent": json.loads(alice("info --json"))["pid"],
        "rclone": next(pid for pid, _, line in processes() if "rclone mount" in line),
    }
    for victim in victims:
        os.kill(pids[victim], signal.SIGKILL)
    if victims == ["rclone"]:
        alice(f"cancel {job}")
    assert alice.wait(job)["state"] == ("cancelled" if victims == ["rclone"] else "failed")
    assert s3.files() == {"first": "first\n"}
    assert_nothing_left(alice)


def test_a_forced_cancel_cuts_an_upload_short_and_still_unmounts_and_keeps_the_data(alice, s3):
    alice.task(mounting("exec 3> /ckpt/model; echo up; until [ -e go ]; do sleep 0.05; done; echo all >&3"))
    job = alice("submit task.yaml")
    alice.await_log(job, "up")
    s3.process.send_signal(signal.SIGSTOP)
    (alice.directory / "go").touch()
    eventually(lambda: "uploading" in (alice.status(job)["reason"] or ""))
    alice(f"cancel --force {job}", code=None)
    assert alice.status(job)["state"] == "failed"
    assert "rclone" not in Path("/proc/self/mountinfo").read_text()
    [kept] = json.loads(alice("storage --json"))
    assert Path(kept["path"], "0/unsent/model").read_text() == "all\n"


def test_after_a_killed_worker_a_half_written_file_replaces_nothing_and_the_rest_finds_its_path(alice, s3):
    s3.put("team/run/model", "good")
    alice.env.update(RCLONE_CONFIG_LAB_TYPE="alias", RCLONE_CONFIG_LAB_REMOTE=":s3,env_auth,provider=Other:bucket/team")
    alice.env["RCLONE_S3_ENDPOINT"] = alice.env["AWS_ENDPOINT_URL"]
    script = "echo closed > /ckpt/log; exec 3> /ckpt/model; echo half >&3; echo up; sleep 300"
    task = mounting(script, more=", config: {mount_cached: {vfs_write_back: 1h}}")
    alice.task(task.replace("s3://bucket", "lab://run"))
    job = alice("submit task.yaml")
    alice.await_log(job, "up")
    # Otherwise rclone may see the file closed before it is killed itself.
    os.kill(next(pid for pid, _, line in processes() if "rclone mount" in line), signal.SIGKILL)
    os.kill(alice.status(job)["worker_pid"], signal.SIGKILL)
    assert "UNSENT.txt" in alice.wait(job)["reason"]
    assert s3.files() == {"team/run/model": "good", "team/run/log": "closed\n"}
    [kept] = json.loads(alice("storage --json"))
    assert Path(kept["path"], "0/partial/model").read_text() == "half\n"


def test_two_jobs_use_one_mount_point(alice, s3):
    jobs = []
    for name in "ab":
        s3.put(f"{name}/who", name)
        run = f"echo up; until [ -e go-{name} ]; do sleep 0.05; done; cp /ckpt/who /ckpt/seen"
        alice.task(mounting(run).replace("s3://bucket", f"s3://bucket/{name}"))
        jobs.append(alice("submit task.yaml"))
        alice.await_log(jobs[-1], "up")
    assert not any(KEYS["AWS_SECRET_ACCESS_KEY"] in line for _, name, line in processes() if "serve" not in line)
    for name, job in zip("ab", jobs, strict=True):
        (alice.directory / f"go-{name}").touch()
        assert alice.wait(job)["state"] == "succeeded"
    assert s3.files() == {"a/who": "a", "a/seen": "a", "b/who": "b", "b/seen": "b"}


@pytest.mark.parametrize(
    ("mount", "flags", "words"),
    [
        ("{source: 's3://no-such'}", "", "cannot read s3://no-such"),
        ("{source: 's3://bucket'}", "--secret AWS_SECRET_ACCESS_KEY=wrong", "your credentials"),
        ("s3://bucket/no/such", "", "s3://bucket/no/such"),
    ],
)
def test_a_bucket_that_cannot_be_read_fails_the_setup_and_says_why(alice, s3, mount, flags, words):
    alice.task(f"file_mounts:\n  /ckpt: {mount}\nrun: echo it-ran")
    said = alice(f"run {flags} task.yaml", code=1)
    assert words in said
    assert "it-ran" not in said
    assert alice.status(1)["state"] == "failed_setup"
    assert_nothing_left(alice)


def test_a_public_bucket_needs_no_keys_and_a_read_only_one_takes_no_writes(alice, s3):
    s3.stop()
    s3.start(is_public=True)
    s3.put("in", "open\n")
    for name in KEYS:
        del alice.env[name]
    alice.task(mounting("cat /ckpt/in; ! touch /ckpt/new", more=", type: DATASET_RO"))
    assert "open\ntouch: cannot touch '/ckpt/new': Read-only" in alice("run task.yaml")


def test_on_a_shared_agent_each_user_has_their_own_credentials(shared, s3):
    alice, bob = shared
    del bob.env["AWS_SECRET_ACCESS_KEY"]
    for user in shared:
        user.task(mounting(SAVES_ON_TERM))
    job = alice("submit task.yaml")
    alice.await_log(job, "up")
    assert "cannot read s3://bucket" in bob("run task.yaml", code=1)
    [rclone] = [pid for pid, _, line in processes() if "rclone mount" in line]
    assert Path(f"/proc/{rclone}").stat().st_uid == alice.ids["user"]
    alice(f"cancel {job}")
    assert s3.files() == {"first": "first\n", "last": "last\n"}
