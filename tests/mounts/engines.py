"""The engines that the container tests run on, each with a user of its own, and a registry."""

import contextlib
import grp
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from harness import LAB, User, eventually, leftovers

ENGINES = LAB / "engines"
DEBIAN = f"{ENGINES}/docker/usr/bin:{ENGINES}/docker/usr/sbin"
# Debian's podman, Docker, and the oldest and newest podman. Two versions cannot share a user's store.
USERS = {"podman": "alice", "docker": "dana", "podman-3": "olga", "podman-5": "nina"}
EVERY_ENGINE = list(USERS)
# A group that all of them are in.
TEAM = 4200

# Docker sees the mounts that jobs make, and they see none of its own. It gets the machine's version of cgroups.
DOCKERS_MOUNTS = """
mount --bind -o ro /proc/sys /proc/sys
mount -t tmpfs tmpfs /var/lib
if grep -q :memory: /proc/self/cgroup; then
  while umount --recursive --lazy /sys/fs/cgroup 2>/dev/null; do :; done
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for controller in memory devices freezer; do
    mount --mkdir -t cgroup -o $controller cgroup /sys/fs/cgroup/$controller
  done
fi
"""


def on(*engines):
    """Runs a test that takes `user` on these."""
    return pytest.mark.parametrize("user", engines, indirect=True)


def engine_user(engine):
    """One who has that engine alone."""
    user = User(USERS[engine])
    user.engine, user.program = engine, engine.partition("-")[0]
    user.ids["extra_groups"] = os.getgrouplist(user.name, user.ids["group"])
    user.env["HEADLET_CONTAINER_ENGINE"] = user.program
    if engine != "podman":
        user.env["PATH"] = f"{ENGINES}/{engine}/{'usr/bin' if engine == 'docker' else 'bin'}:{user.env['PATH']}"
    if engine.startswith("podman-"):
        # conda-forge's own settings suit only the newest version, and name folders that only root may write.
        settings = user.home / "containers.conf"
        crun = shutil.which("crun", path=user.env["PATH"])
        settings.write_text(
            f'[network]\nnetwork_config_dir = "{user.home}/cni"\n[engine.runtimes]\ncrun = ["{crun}"]\n'
        )
        user.env.update(CONTAINERS_CONF=str(settings), STORAGE_DRIVER="vfs")
    return user


def assert_gone(user):
    assert user.shell(f"{user.program} ps --all --quiet") == "", user.shell(f"{user.program} ps --all")
    # Docker ends its monitor a moment after the container.
    assert [line for line in leftovers() if "containerd-shim" not in line] == []


def add_users():
    subprocess.run(["groupadd", "--force", "docker"], check=True)
    subprocess.run(["groupadd", "--gid", str(TEAM), "team"], check=True)
    for name in USERS.values():
        if not (LAB / "home" / name).exists():
            options = ["--no-log-init", "--home-dir", LAB / "home" / name, "--create-home", "--skel", "/nonexistent"]
            subprocess.run(["useradd", *options, name], check=True, stderr=subprocess.DEVNULL)
        subprocess.run(["usermod", "--append", "--groups", "team", name], check=True)
    subprocess.run(["usermod", "--append", "--groups", "docker", USERS["docker"]], check=True)


def pack_image(name, programs):
    """Makes an image's files of this machine's programs, and returns their archive."""
    root = LAB / name
    for folder in ["bin", "root", "tmp", "etc"]:
        (root / folder).mkdir(parents=True)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    for program in map(shutil.which, programs):
        shutil.copy(program, root / "bin")
        for library in subprocess.check_output(["ldd", program], text=True).split():
            if library.startswith("/"):
                os.makedirs(f"{root}{os.path.dirname(library)}", exist_ok=True)
                shutil.copy(library, f"{root}{library}")
    subprocess.run(["tar", "-C", root, "-cf", f"{root}.tar", "."], check=True)
    return f"{root}.tar"


class Daemon:
    def launch(self, name, words, **more):
        # With `container` set, Docker loads no AppArmor profile into the kernel.
        env = {"PATH": f"{DEBIAN}:/usr/bin:/usr/sbin", "HOME": str(LAB / "home"), "container": "test", **more}
        with open(LAB / f"{name}.log", "a") as log:
            self.process = subprocess.Popen(words, env=env, stdout=log, stderr=log)

        def is_ready():
            assert self.process.poll() is None, (LAB / f"{name}.log").read_text()
            return self.answers()

        eventually(is_ready)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        self.process.wait(60)

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


class Containerd(Daemon):
    def __init__(self):
        settings = LAB / "containerd.toml"
        unused = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
        settings.write_text(f"version = 2\ndisabled_plugins = {unused}\n")
        script = f"{DOCKERS_MOUNTS}exec containerd --config {settings}"
        self.launch("containerd", ["unshare", "--mount", "--propagation=slave", "sh", "-ec", script])

    def answers(self):
        return Path("/run/containerd/containerd.sock").exists()


class Dockerd(Daemon):
    def __init__(self):
        self.containerd = Containerd()
        Path("/etc/docker").mkdir(exist_ok=True)
        Path("/etc/docker/daemon.json").write_text("{}")
        # Otherwise its daemon may not look into a bucket.
        Path("/etc/fuse.conf").write_text("user_allow_other\n")
        self.start()

    def start(self):
        options = f"""
            --containerd=/run/containerd/containerd.sock --data-root={LAB}/docker --storage-driver=vfs
            --exec-opt=native.cgroupdriver=cgroupfs --group={grp.getgrnam("docker").gr_gid}
            --bridge=none --iptables=false --ip-forward=false --ip-masq=false
        """
        Path("/run/docker.pid").unlink(missing_ok=True)
        beside_containerd = ["nsenter", "--mount", f"--target={self.containerd.process.pid}"]
        self.launch("dockerd", [*beside_containerd, "dockerd", *options.split()])

    def answers(self):
        env = {"PATH": DEBIAN, "HOME": str(LAB / "home")}
        return subprocess.run(["docker", "version"], env=env, capture_output=True).returncode == 0


class Registry(Daemon):
    """It serves only those who log in."""

    HOST = "127.0.0.1:5000"
    USER, PASSWORD = "me", "hunter2-of-registry"

    def __init__(self):
        # It reads only bcrypt, which Python lacks.
        hashed = ["perl", "-e", "print crypt($ARGV[0], '$2b$04$' . '.' x 22)", self.PASSWORD]
        (LAB / "logins").write_text(f"{self.USER}:{subprocess.check_output(hashed, text=True)}\n")
        (LAB / "registry.yaml").write_text(f"""
            version: 0.1
            storage: {{filesystem: {{rootdirectory: {LAB}/registry}}}}
            http: {{addr: '{self.HOST}'}}
            auth: {{htpasswd: {{realm: tests, path: {LAB}/logins}}}}
        """)
        Path("/etc/containers/registries.conf").write_text(f'[[registry]]\nlocation = "{self.HOST}"\ninsecure = true\n')
        self.launch("registry", ["docker-registry", "serve", LAB / "registry.yaml"])

    def answers(self):
        host, port = self.HOST.split(":")
        with socket.socket() as client:
            return client.connect_ex((host, int(port))) == 0

    def requests_for(self, name):
        return (LAB / "registry.log").read_text().count(f" /v2/{name}/manifests/")
