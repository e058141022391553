import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import LAB, S3, User, eventually, leftovers


@pytest.fixture
def s3(tmp_path):
    server = S3(tmp_path / "s3")
    yield server
    server.stop()


@contextlib.contextmanager
def logged_in(name):
    user = User(name)
    try:
        yield user
    finally:
        user("cancel --all --force", code=None)
        user("shutdown", code=None)
    eventually(lambda: not leftovers(), leftovers)
    assert "rclone" not in Path("/proc/self/mountinfo").read_text()


@pytest.fixture
def alice():
    with logged_in("alice") as user:
        yield user


@pytest.fixture
def shared():
    """Alice and Bob, on one agent that is root's."""
    with logged_in("root") as root:
        agent = subprocess.Popen(root.words("agent --shared"), env=root.env, stderr=subprocess.DEVNULL)
        users = [User("alice"), User("bob"), root]
        for user in users:
            del user.env["HEADLET_HOME"]
        eventually(Path("/run/headlet/agent.sock").exists)
        yield users[:2]
    assert agent.wait(60) == 0


@pytest.fixture(scope="session")
def images():
    """`tiny` has only sh, and `tools` has bash and stty too. Both are made of this machine's programs."""
    programs = ["sh", "sleep", "cat", "env", "id", "ls", "touch", "mkdir", "tty", "ln", "setsid"]
    for image, more in [("tiny", []), ("tools", ["stty", "bash"])]:
        root = LAB / image
        for folder in ["bin", "root", "tmp", "etc"]:
            (root / folder).mkdir(parents=True)
        (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
        for program in map(shutil.which, programs + more):
            shutil.copy(program, root / "bin")
            for library in subprocess.check_output(["ldd", program], text=True).split():
                if library.startswith("/"):
                    os.makedirs(f"{root}{os.path.dirname(library)}", exist_ok=True)
                    shutil.copy(library, f"{root}{library}")
        subprocess.run(["tar", "-C", root, "-cf", f"{root}.tar", "."], check=True)
        for user in map(User, ["alice", "bob"]):
            user.shell(f"podman import --quiet {root}.tar {image}")
    yield
    for user in map(User, ["alice", "bob"]):
        user.shell("podman system migrate")
