"""Pasted at the top of each stand-in driver. It writes to jobs.db as a real one does, without importing SkyPilot."""

import contextlib
import fcntl
import os
import signal
import sqlite3
import sys
import time
from pathlib import Path


class Driver:
    def __init__(self, job_id):
        self.id = job_id

    @contextlib.contextmanager
    def _database(self):
        lock_path = Path.home() / f".sky/locks/.job_{self.id}.lock"
        lock_path.parent.mkdir(exist_ok=True)
        path = Path(os.environ.get("SKY_RUNTIME_DIR", Path.home()), ".sky/jobs.db")
        with lock_path.open("a") as lock, contextlib.closing(sqlite3.connect(path, timeout=60)) as database:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with database:
                yield database

    def set(self, **columns):
        with self._database() as database:
            assignments = ", ".join(f"{column} = ?" for column in columns)
            database.execute(f"UPDATE jobs SET {assignments} WHERE job_id = ?", (*columns.values(), self.id))
            # A real driver's scheduler step drops this row. It would also launch the next job; see `schedule`.
            database.execute("DELETE FROM pending_jobs WHERE job_id = ?", (self.id,))

    def start(self, marker=True):
        if marker:
            self.write(b"Waiting for task resources on 1 node.\n")
        self.set(status="RUNNING", start_at=time.time(), end_at=None)

    def finish(self, status="SUCCEEDED", **columns):
        self.set(status=status, end_at=time.time(), **columns)

    def schedule(self):
        from sky.skylet import job_lib

        job_lib.scheduler.schedule_step()

    def write(self, output):
        sys.stdout.buffer.write(output)
        sys.stdout.buffer.flush()

    def note(self, line):
        with (Path.home() / "journal").open("a") as journal:
            journal.write(f"{line}\n")

    def announce(self):
        (Path.home() / f"driver-{self.id}.pid").write_text(str(os.getpid()))

    def wait_at(self, gate):
        while not (Path.home() / "gates" / gate).exists():
            time.sleep(0.02)

    def on_term(self, action):
        signal.signal(signal.SIGTERM, lambda *_: action())

    def crash(self):
        os.kill(os.getpid(), signal.SIGKILL)
