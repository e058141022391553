"""A real etcd and kube-apiserver on loopback. They hold Node objects, with no kubelet behind them."""

import json
import os
import secrets
import subprocess
from pathlib import Path

from harness import SCRATCH
from harness.processes import Daemon
from harness.waiting import DEADLINE

PROGRAMS = Path(os.environ["HEADLET_CLUSTER_KUBERNETES"])
ETCD = "http://127.0.0.1:2379"
GKE_CONTEXT = "gke_my-project_us-central1-a_my-cluster"


class ApiServer:
    """Its contexts are `main`, a GKE name for the same, `down` (a closed port) and `forbidden` (no rights)."""

    def __init__(self) -> None:
        self.folder = folder = SCRATCH / "kubernetes"
        (folder / "bin").mkdir(parents=True)
        (folder / "bin" / "kubectl").symlink_to(PROGRAMS / "kubectl")
        # Nothing else is on the PATH, so a gcloud that this machine has is never run.
        own = {"PATH": folder / "bin", "KUBECONFIG": folder / "config", "HEADLET_HOME": folder / "state"}
        self.env = {**os.environ, **{name: str(path) for name, path in own.items()}}
        admin, nobody = secrets.token_hex(), secrets.token_hex()
        (folder / "tokens").write_text(f"{admin},admin,1,system:masters\n{nobody},nobody,2\n")
        self._write_config(admin, nobody)
        subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
        etcd = [f"--data-dir={folder / 'etcd'}", f"--listen-client-urls={ETCD}", f"--advertise-client-urls={ETCD}"]
        self.etcd = Daemon([PROGRAMS / "etcd", *etcd], self.env, folder / "etcd.log")
        options = [
            f"--etcd-servers={ETCD}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=198.51.100.0/24",
            "--authorization-mode=RBAC",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder / 'tokens'}",
            "--service-account-issuer=tests",
            f"--service-account-key-file={folder / 'key'}",
            f"--service-account-signing-key-file={folder / 'key'}",
        ]
        self.server = Daemon([PROGRAMS / "kube-apiserver", *options], self.env, folder / "server.log")
        self.server.until("the API server is ready", lambda: self._call("get", "--raw=/readyz").returncode == 0)

    def _write_config(self, admin: str, nobody: str) -> None:
        def listed(kind: str, entries: dict[str, dict]) -> list[dict]:
            return [{"name": name, kind: entry} for name, entry in entries.items()]

        up = {"server": "https://127.0.0.1:6443", "certificate-authority": str(self.folder / "apiserver.crt")}
        main = {"cluster": "up", "user": "admin"}
        others = {"down": {**main, "cluster": "down"}, "forbidden": {**main, "user": "nobody"}}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "main",
            "clusters": listed("cluster", {"up": up, "down": {**up, "server": "https://127.0.0.1:1"}}),
            "users": listed("user", {"admin": {"token": admin}, "nobody": {"token": nobody}}),
            "contexts": listed("context", {"main": main, GKE_CONTEXT: main, **others}),
        }
        (self.folder / "config").write_text(json.dumps(config))

    def _call(self, *arguments: str, given: str = "") -> subprocess.CompletedProcess[str]:
        command = ["kubectl", *arguments]
        return subprocess.run(command, env=self.env, input=given, capture_output=True, text=True, timeout=DEADLINE)

    def kubectl(self, *arguments: str, given: str = "") -> str:
        said = self._call(*arguments, given=given)
        assert said.returncode == 0, said.stderr
        return said.stdout

    def hold(self, *nodes: dict) -> None:
        """Replaces the cluster's nodes."""
        self.kubectl("delete", "--raw=/api/v1/nodes")
        if nodes:
            self.kubectl("create", "-f", "-", given=json.dumps({"apiVersion": "v1", "kind": "List", "items": nodes}))

    def stop(self) -> None:
        self.server.kill()
        self.etcd.kill()


def node(name: str, cpu="8", memory="32Gi", has=None, labels=None, ready="True") -> dict:
    """Its capacity is far above what is allocatable, which is what counts."""
    status = {
        "capacity": {"cpu": "999", "memory": "9Pi", **(has or {})},
        "allocatable": {"cpu": cpu, "memory": memory, **(has or {})},
        "conditions": [{"type": "MemoryPressure", "status": "False"}, {"type": "Ready", "status": ready}],
    }
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels or {}}, "status": status}
