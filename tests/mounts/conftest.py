import contextlib
import subprocess
from pathlib import Path

import pytest

from engines import Dockerd, Registry, add_users, engine_user, pack_image
from harness import S3, User, eventually, leftovers


@pytest.fixture
def s3(tmp_path):
    server = S3(tmp_path / "s3")
    yield server
    server.stop()


@contextlib.contextmanager
def logged_in(user):
    try:
        yield user
    finally:
        user("cancel --all --force", code=None)
        user("shutdown", code=None)
    eventually(lambda: not leftovers(), leftovers)
    assert "rclone" not in Path("/proc/self/mountinfo").read_text()


@pytest.fixture
def alice():
    with logged_in(User("alice")) as user:
        yield user


@pytest.fixture
def shared():
    """Alice and Bob, on one agent that is root's."""
    with logged_in(User("root")) as root:
        agent = subprocess.Popen(root.words("agent --shared"), env=root.env, stderr=subprocess.DEVNULL)
        users = [User("alice"), User("bob"), root]
        for user in users:
            del user.env["HEADLET_HOME"]
        eventually(Path("/run/headlet/agent.sock").exists)
        yield users[:2]
    assert agent.wait(60) == 0


@pytest.fixture(scope="session")
def dockerd(archives):
    daemon = Dockerd()
    yield daemon
    daemon.stop()
    daemon.containerd.stop()


@pytest.fixture(scope="session")
def archives():
    """`tiny` has only sh, and `tools` has bash and more."""
    add_users()
    programs = ["sh", "sleep", "cat", "env", "id", "ls", "touch", "mkdir", "tty", "ln", "setsid", "chown"]
    return {"tiny": pack_image("tiny", programs), "tools": pack_image("tools", [*programs, "stty", "bash", "cp"])}


@pytest.fixture(scope="session")
def engines(request, archives):
    """Gives a function that starts an engine, and gives it the images."""
    ready = []

    def prepare(engine):
        if engine == "docker":
            request.getfixturevalue("dockerd")
        if engine not in ready:
            user = engine_user(engine)
            for image, archive in archives.items():
                user.shell(f"{user.program} import {archive} {image}")
            ready.append(engine)

    yield prepare
    for engine in set(ready) - {"docker"}:
        engine_user(engine).shell("podman system migrate")


@pytest.fixture(params=["podman", "docker"])
def user(request, engines):
    """One who is not root, and has the engine. A test names other engines with `on`."""
    engines(request.param)
    with logged_in(engine_user(request.param)) as user:
        yield user


@pytest.fixture(scope="session")
def registry():
    server = Registry()
    yield server
    server.stop()
