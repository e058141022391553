"""Buckets that two jobs write, that are slow or frozen, or that rclone cannot serve."""

import contextlib
import http.client
import http.server
import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest

from harness import LAB, PORT, eventually, processes
from test_buckets import assert_nothing_left, mounting

RELAY = "http://127.0.0.1:9002"


def after(mark):
    return f"until [ -e {mark} ]; do sleep 0.05; done"


def kept_files(user):
    folders = [Path(kept["path"], "0") for kept in json.loads(user("storage --json"))]
    kinds = [folder / kind for folder in folders for kind in ("unsent", "partial", "conflicting")]
    return {f"{kind.name}/{file.name}": file.read_text() for kind in kinds for file in kind.rglob("*")}


def start(user, script, flags="", **options):
    user.task(mounting(script, **options))
    job = user(f"submit {flags} task.yaml")
    user.await_log(job, "up")
    return job


@contextlib.contextmanager
def serving(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 9002), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield
        finally:
            server.shutdown()


def relaying(take_upload):
    """Stands before the S3 server. `take_upload` reads an upload's body, which goes on even if its sender has left."""

    class Relay(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            size = int(self.headers.get("Content-Length", 0))
            body = take_upload(self, size) if self.command == "PUT" else self.rfile.read(size)
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", PORT)) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                answer = server.getresponse()
                text = answer.read()
            headers = {"Content-Length": len(text), **dict(answer.getheaders())}
            headers.pop("Transfer-Encoding", None)
            with contextlib.suppress(OSError):
                self.send_response_only(answer.status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(text)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    return serving(Relay)


@pytest.mark.parametrize(
    ("before", "write"),
    [
        ("head\n", "exec 3>> /ckpt/scores; echo $ME >&3; echo up; {turn}"),
        ("", "exec 3>> /ckpt/scores; echo $ME >&3; echo up; {turn}"),
        ("", "echo up; {turn}; echo $ME > /ckpt/scores"),
        ("", "echo up; {turn}; echo $ME > /ckpt/$ME; mv /ckpt/$ME /ckpt/scores"),
    ],
)
def test_of_two_jobs_that_write_one_file_the_second_fails_and_both_versions_survive(alice, s3, before, write):
    if before:
        s3.put("scores", before)
    first, second = (start(alice, write.format(turn=after(me)), f"--env ME={me}") for me in "ab")
    (alice.directory / "a").touch()
    assert alice.wait(first)["state"] == "succeeded"
    (alice.directory / "b").touch()
    assert alice.wait(second)["state"] == "failed"
    assert "scores did not reach s3://bucket" in alice(f"logs {second}")
    assert (s3.files(), kept_files(alice)) == ({"scores": f"{before}a\n"}, {"conflicting/scores": f"{before}b\n"})


@pytest.mark.parametrize("first_writes", ["echo a > scores", "mv a scores"])
@pytest.mark.parametrize("victim", [None, "deliver"])
def test_renaming_a_sent_file_over_another_jobs_write_fails_the_job(alice, s3, first_writes, victim):
    second = start(alice, f"echo b > /ckpt/b; echo up; {after('b')}; mv /ckpt/b /ckpt/scores")
    courier = next(pid for pid, _, line in processes() if "deliver" in line)
    first = start(alice, f"echo a > /ckpt/a; echo up; {after('a')}; cd /ckpt; {first_writes}")
    eventually(lambda: [json.loads(n.read_text() or "{}").get("Dirty") for n in notes(alice, "[ab]")] == [False] * 2)
    (alice.directory / "a").touch()
    assert alice.wait(first)["state"] == "succeeded"
    if victim:
        os.kill(courier, signal.SIGKILL)
    (alice.directory / "b").touch()
    assert alice.wait(second)["state"] == "failed"
    assert "renamed a file to scores in s3://bucket" in alice(f"logs {second}")


@pytest.mark.parametrize("mode", ["MOUNT", "MOUNT_CACHED"])
@pytest.mark.parametrize(
    ("then", "state", "stored", "kept"),
    [
        ("true", "succeeded", "best\n", {}),
        ("echo last > tmp; mv tmp model", "succeeded", "last\n", {}),
        ("rm model; echo last > model", "succeeded", "last\n", {}),
        ("echo more >> model", "failed", "best\n", {"conflicting/model": "draft\nmore\n"}),
    ],
)
def test_a_file_that_waits_for_its_upload_does_not_undo_a_rename_onto_it(alice, s3, mode, then, state, stored, kept):
    s3.put("best", "best\n")
    script = f"echo draft > /ckpt/model; echo up; {after('go')}; cd /ckpt; mv best model; {then}"
    job = start(alice, script, mode=mode, more=f", config: {{{mode.lower()}: {{vfs_write_back: 1h}}}}")
    eventually(lambda: [json.loads(n.read_text() or "{}").get("Size") for n in notes(alice, "model")] == [6])
    (alice.directory / "go").touch()
    assert (alice.wait(job)["state"], s3.files(), kept_files(alice)) == (state, {"model": stored}, kept)


def test_runs_that_append_at_the_same_moment_lose_no_line(alice, s3):
    s3.put("scores", "")
    together = "touch $n.ready; until [ $(ls *.ready | wc -l) = 4 ]; do sleep 0.01; done"
    alice.task(mounting(f"exec 3>> /ckpt/scores; echo $n >&3; {together}"))
    alice("run --each n=1,2,3,4 task.yaml", code=1)
    kept = [file.read_text() for file in alice.state.glob("storage/.work/*/0/conflicting/scores")]
    assert sorted([s3.files()["scores"], *kept]) == ["1\n", "2\n", "3\n", "4\n"]


@pytest.mark.parametrize("victim", [None, "rclone mount", "deliver"])
def test_a_write_from_another_machine_is_not_replaced_whatever_has_died(alice, s3, victim):
    s3.put("model", "old")
    script = f"echo mine | tee /ckpt/model > /ckpt/other; echo up; {after('go')}"
    job = start(alice, script, more=", config: {mount_cached: {vfs_write_back: 1h}}")
    # Its note says that it is whole once rclone has seen it closed.
    eventually(lambda: [json.loads(n.read_text() or "{}").get("Size") for n in notes(alice, "model")] == [5])
    s3.put("model", "theirs")
    if victim:
        os.kill(next(pid for pid, _, line in processes() if victim in line), signal.SIGKILL)
    (alice.directory / "go").touch()
    assert alice.wait(job)["state"] == "failed"
    assert (s3.files(), kept_files(alice)) == ({"model": "theirs", "other": "mine\n"}, {"conflicting/model": "mine\n"})


def notes(user, name):
    return user.state.glob(f"storage/.work/*/0/cache/vfsMeta/**/{name}")


@pytest.mark.parametrize("mode", ["MOUNT", "MOUNT_CACHED"])
def test_a_job_rewrites_its_own_checkpoint_in_every_way(alice, s3, mode):
    s3.put("model", "earlier job\n")
    steps = [
        ("echo 1 > tmp; mv tmp model", {"model": "1\n"}),
        ("echo 2 > tmp; mv tmp model", {"model": "2\n"}),
        ("echo 3 > model", {"model": "3\n"}),
        ("echo 4 > tmp", {"model": "3\n", "tmp": "4\n"}),
        ("mv tmp model", {"model": "4\n"}),
        ("echo 5 > tmp; mv tmp model", {"model": "5\n"}),
        ("echo 6 >> model", {"model": "5\n6\n"}),
    ]
    script = "".join(f"(cd /ckpt; {step}); {after(number)}; " for number, (step, _) in enumerate(steps))
    job = start(alice, f"echo up; {script} echo last > /ckpt/model", mode=mode)

    def holds(files):
        with contextlib.suppress(FileNotFoundError):
            return s3.files() == files

    for number, (_, files) in enumerate(steps):
        eventually(lambda files=files: holds(files), lambda: alice(f"logs {job}"))
        (alice.directory / str(number)).touch()
    assert (alice.wait(job)["state"], s3.files()) == ("succeeded", {"model": "last\n"})
    assert_nothing_left(alice)


def test_a_sweep_may_write_its_own_files_and_the_same_text_to_one(alice, s3):
    together = "touch $n.ready; until [ $(ls *.ready | wc -l) = 3 ]; do sleep 0.05; done"
    alice.task(mounting(f"{together}; cd /ckpt; echo $n > $n; echo same > config; touch lock"))
    alice("run --each n=1,2,3 task.yaml")
    assert s3.files() == {"1": "1\n", "2": "2\n", "3": "3\n", "config": "same\n", "lock": ""}
    assert_nothing_left(alice)
    assert list(alice.state.glob("storage/.work/.uploads*")) == []


@pytest.mark.parametrize(("change", "left"), [("rm part", {}), ("mv part whole", {"whole": "data\n"})])
def test_a_file_that_goes_during_its_upload_does_not_stay_in_the_bucket(alice, s3, change, left):
    was_taken = threading.Event()

    def take_upload(request, size):
        body = request.rfile.read(size)
        if "/part" in request.path:
            (alice.directory / "sending").touch()
            eventually((alice.directory / "changed").exists)
            was_taken.set()
        return body

    with relaying(take_upload):
        script = f"echo data > /ckpt/part; {after('sending')}; (cd /ckpt; {change}); touch changed"
        alice.task(mounting(script))
        alice(f"run --env AWS_ENDPOINT_URL={RELAY} task.yaml")
    assert (was_taken.is_set(), s3.files()) == (True, left)


def test_an_upload_that_undoes_a_rename_fails_the_job(alice, s3):
    s3.put("best", "best\n")

    def take_upload(request, size):
        body = request.rfile.read(size)
        if b"draft" in body:
            (alice.directory / "sending").touch()
            eventually((alice.directory / "changed").exists)
        return body

    with relaying(take_upload):
        alice.task(mounting(f"echo draft > /ckpt/model; {after('sending')}; mv /ckpt/best /ckpt/model; touch changed"))
        assert "renamed a file to model" in alice(f"run --env AWS_ENDPOINT_URL={RELAY} task.yaml", code=1)


def test_an_upload_that_is_slower_than_the_deadline_and_moves_is_not_cut(alice, s3):
    def take_upload(request, size):
        body = bytearray()
        while len(body) < size and (piece := request.rfile.read(min(1 << 20, size - len(body)))):
            body += piece
            time.sleep(0.1)
        return body

    with relaying(take_upload):
        alice.task(mounting("head -c 120M /dev/zero > /ckpt/model"))
        log = alice(f"run --env AWS_ENDPOINT_URL={RELAY} --env RCLONE_TIMEOUT=16s task.yaml")
    assert "stands still" not in log
    assert (s3.root / "bucket/model").stat().st_size == 120 << 20


@pytest.mark.parametrize("frozen", ["serve s3", "rclone mount", "deliver"])
def test_a_cancel_ends_with_every_write_sent_or_kept_whatever_is_frozen(alice, s3, frozen):
    script = "echo last > /ckpt/model; echo up; sleep 300"
    job = start(alice, script, "--env RCLONE_TIMEOUT=8s", more=", config: {mount_cached: {vfs_write_back: 1h}}")
    os.kill(next(pid for pid, _, line in processes() if frozen in line), signal.SIGSTOP)
    alice(f"cancel {job}", code=None)
    ended = alice.wait(job)["state"]
    if frozen == "serve s3":
        assert (ended, kept_files(alice)) == ("failed", {"unsent/model": "last\n"})
        assert "model did not reach s3://bucket" in alice(f"logs {job}")
    else:
        assert (ended, s3.files()) == ("cancelled", {"model": "last\n"})
    assert "rclone" not in Path("/proc/self/mountinfo").read_text()


def test_a_time_limit_ends_a_job_that_is_stuck_in_a_read_and_keeps_its_writes(alice, s3):
    s3.put("data", "never read")
    script = f"ls /ckpt; echo last > /ckpt/model; echo up; {after('go')}; touch reading; cat /ckpt/data"
    job = start(alice, script, "--grace 1s --env RCLONE_TIMEOUT=40s", more=", config: {mount: {vfs_write_back: 1h}}")
    s3.process.send_signal(signal.SIGSTOP)
    (alice.directory / "go").touch()
    eventually((alice.directory / "reading").exists)
    alice(f"edit {job} --timeout 1s")
    assert (alice.wait(job)["state"], kept_files(alice)) == ("failed", {"unsent/model": "last\n"})
    assert "rclone" not in Path("/proc/self/mountinfo").read_text()


@pytest.mark.parametrize("mount", ["{source: 's3://bucket'}", "s3://bucket", "http://127.0.0.1:9000/file"])
def test_a_frozen_server_fails_the_setup(alice, s3, mount):
    s3.process.send_signal(signal.SIGSTOP)
    alice.task(f"file_mounts:\n  /ckpt: {mount}\nrun: 'true'")
    said = alice("run --env RCLONE_TIMEOUT=4s task.yaml", code=1)
    assert "did not answer" in said or "timeout" in said
    assert alice.status(1)["state"] == "failed_setup"
    assert_nothing_left(alice)


def test_a_cache_keeps_within_a_small_disk(alice, s3):
    for number in range(12):
        s3.put(str(number), "x" * (4 << 20))
    disk = alice.directory / "disk"
    disk.mkdir()
    assert os.system(f"mount -t tmpfs -o size=40m,uid={alice.ids['user']} tmpfs {disk}") == 0
    alice.env["HEADLET_STORAGE"] = str(disk)
    # So that only the cap can make room.
    alice.env["RCLONE_VFS_CACHE_MIN_FREE_SPACE"] = "off"
    shrinks = f"until [ $(df --output=used -m {disk} | tail -n1) -le 11 ]; do sleep 0.05; done"
    alice.task(mounting(f"set -e; for file in /ckpt/*; do cat $file > /dev/null; {shrinks}; done"))
    try:
        assert "was full" not in alice("run task.yaml")
    finally:
        os.system(f"umount -l {disk}")


@pytest.mark.parametrize(
    ("url", "home", "host", "region"),
    [
        ("cw://data", {".coreweave/cw.config": "[profile cw]\n{at}"}, "data.store.test", "auto"),
        ("oci://data@uk-1", {".oci/s3.config": "[profile oci]\n{at}\nregion = uk-1"}, "store.test", "uk-1"),
        ("nebius://data", {".aws/config": "[profile nebius]\n{at}\nregion = eu-north1"}, "store.test", "eu-north1"),
        ("vastdata://data", {".vastdata/vastdata.config": "[profile vastdata]\n{at}"}, "store.test", "auto"),
        ("s3://data", {".aws/config": "[default]\n{at}\nregion = eu-west-3"}, "store.test", "eu-west-3"),
        ("r2://data", {}, "store.test", "auto"),
        ("cos://jp-tok/data", {}, "store.test", "jp-tok"),
    ],
)
def test_each_store_is_addressed_and_signed_in_its_own_way(alice, url, home, host, region):
    requests = set()

    class Store(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.add((self.headers["Host"], self.headers["Authorization"].split("/")[2]))
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(b"<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>")

    with Path("/etc/hosts").open("a") as hosts:
        hosts.write("\n127.0.0.1 store.test data.store.test\n")
    alice.env.update(HOME=str(alice.directory), AWS_ENDPOINT_URL="" if home else "http://store.test:9002")
    for path, text in home.items():
        (alice.directory / path).parent.mkdir()
        (alice.directory / path).write_text(text.format(at="endpoint_url = http://store.test:9002"))
    alice.task(f"file_mounts:\n  /data: {url}\nrun: 'true'")
    with serving(Store):
        alice("run task.yaml")
    assert requests == {(f"{host}:9002", region)}


@pytest.mark.parametrize(
    ("url", "words"), [("hf://datasets/a/b", "hf download"), ("nowhere://b", "rclone config"), ("memory://b", "memory")]
)
def test_a_scheme_that_cannot_work_is_refused_at_submit(shared, url, words):
    alice, _ = shared
    alice.task(f"file_mounts:\n  /data: {url}\nrun: 'true'")
    refusal = alice.run(alice.words("submit task.yaml"), code=None)
    assert (refusal.returncode != 0, refusal.stdout, words in refusal.stderr) == (True, "", True)


def test_a_region_that_is_not_the_endpoints_is_refused_at_submit(shared):
    alice, _ = shared
    (alice.directory / ".oci").mkdir()
    (alice.directory / ".oci/s3.config").write_text(f"[profile oci]\nendpoint_url = {RELAY}\nregion = uk-1\n")
    alice.task(f"envs: {{HOME: {alice.directory}}}\nfile_mounts:\n  /data: oci://data@us-2\nrun: 'true'")
    refusal = alice.run(alice.words("submit task.yaml"), code=None)
    assert (refusal.stdout, "your endpoint is in uk-1" in refusal.stderr) == ("", True)


def test_an_old_rclone_is_refused_only_for_what_it_cannot_do(alice, s3):
    s3.put("in", "read\n")
    old = f'#!/bin/sh\n[ "$1" = version ] && exec echo rclone v1.60.1-DEV\nexec {LAB}/bin/rclone "$@"\n'
    (alice.directory / "rclone").write_text(old)
    (alice.directory / "rclone").chmod(0o755)
    alice.env["PATH"] = f"{alice.directory}:{alice.env['PATH']}"
    for mode, more in [("MOUNT", ""), ("MOUNT_CACHED", ", type: DATASET_RO")]:
        alice.task(mounting("true", mode, more))
        said = alice.run(alice.words("submit task.yaml"), code=None).stderr
        assert "rclone 1.60" in said
        assert "conda-forge" in said
    for mode, more in [("COPY", ""), ("MOUNT", ", type: DATASET_RO")]:
        alice.task(mounting("cat /ckpt/in", mode, more))
        assert alice("run task.yaml").endswith("read")
