import contextlib
import json
import os
import pwd
import shlex
import socket
import subprocess
import tempfile
import textwrap
import time
from pathlib import Path

LAB = Path(os.environ["LAB"])
PATIENCE = 120
PORT = 9000
KEYS = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "hunter2-of-s3"}


def eventually(holds, describe=lambda: ""):
    give_up = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < give_up, describe()
        time.sleep(0.05)


def processes():
    """Each one's pid, name and arguments."""
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if arguments := (folder / "cmdline").read_text(errors="replace").replace("\0", " "):
                yield int(folder.name), (folder / "comm").read_text().strip(), arguments


def leftovers():
    """What a job with mounts or a container could leave."""
    names = {"headlet-attend", "conmon", "sleep"}
    words = ["rclone mount", "start --attach", "containerd-shim"]
    return [line for _, name, line in processes() if name in names or any(word in line for word in words)]


class User:
    """One who has a new working directory and state directory, and S3's keys."""

    def __init__(self, name):
        account = pwd.getpwnam(name)
        self.name = name
        self.ids = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
        self.home, runtime = LAB / "home" / name, Path(f"/run/user/{account.pw_uid}")
        runtime.mkdir(parents=True, exist_ok=True)
        self.home.mkdir(exist_ok=True)
        self.directory = Path(tempfile.mkdtemp(dir=self.home))
        for folder in (runtime, self.directory):
            os.chown(folder, account.pw_uid, account.pw_gid)
        self.state = self.directory / "state"
        self.env = {
            "PATH": f"{LAB}/bin:/usr/bin:/bin:/usr/sbin",
            "HOME": str(self.home),
            "XDG_RUNTIME_DIR": str(runtime),
            "HEADLET_HOME": str(self.state),
            "HEADLET_CPUS": "8",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{PORT}",
            "AWS_EC2_METADATA_DISABLED": "true",
            **KEYS,
        }

    def words(self, command):
        return [str(LAB / "bin/headlet"), *shlex.split(command)]

    def run(self, words, code=0, **more):
        options = {"cwd": self.directory, "env": self.env, "timeout": PATIENCE, **self.ids, **more}
        done = subprocess.run(words, capture_output=True, text=True, **options)
        assert code in (None, done.returncode), done.stdout + done.stderr
        return done

    def __call__(self, command, code=0, **more):
        done = self.run(self.words(command), code, **more)
        return (done.stdout + done.stderr * bool(code)).strip()

    def start(self, command, **streams):
        return subprocess.Popen(self.words(command), cwd=self.directory, env=self.env, **self.ids, **streams)

    def shell(self, script):
        return self.run(["bash", "-ec", script]).stdout.strip()

    def task(self, text):
        (self.directory / "task.yaml").write_text(textwrap.dedent(text))

    def status(self, job):
        return json.loads(self(f"status {job} --json"))

    def wait(self, job):
        self(f"wait {job}", code=None)
        return self.status(job)

    def await_log(self, job, text):
        def holds():
            is_over = self.status(job)["ended_at"] is not None
            log = self(f"logs {job}")
            assert text in log or not is_over, log
            return text in log

        eventually(holds, lambda: self(f"logs {job}"))


class S3:
    """rclone's own server. Each folder in `root` is a bucket."""

    def __init__(self, root):
        self.root = root
        (root / "bucket").mkdir(parents=True)
        self.start()

    def start(self, is_public=False):
        keys = [] if is_public else ["--auth-key", ",".join(KEYS.values())]
        words = [LAB / "bin/rclone", "serve", "s3", self.root, "--addr", f"127.0.0.1:{PORT}", "--dir-cache-time=0"]
        self.process = subprocess.Popen([*words, *keys], env={"HOME": str(self.root)}, stderr=subprocess.DEVNULL)
        eventually(self.answers)

    def answers(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", PORT)) == 0

    def stop(self):
        self.process.kill()
        self.process.wait()

    def put(self, name, text):
        path = self.root / "bucket" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def files(self):
        bucket = self.root / "bucket"
        return {str(path.relative_to(bucket)): path.read_text() for path in bucket.rglob("*") if path.is_file()}
