"""The cloud: it owns the machines, and serves the API that `local_cloud.provisioner` calls from any of them."""

import itertools
import threading
from typing import Any
from xmlrpc.server import SimpleXMLRPCServer

from harness import image, network
from harness.machine import Machine

# As in `local_cloud.provisioner`.
_API_HOST = 1
_API_PORT = 80


class Cloud:
    def __init__(self) -> None:
        self._hosts = itertools.count(_API_HOST + 1)
        self._clusters: dict[str, list[Machine]] = {}
        self._lock = threading.RLock()

    def __enter__(self) -> "Cloud":
        image.build()
        network.create(_API_HOST)
        self._api = SimpleXMLRPCServer((network.address(_API_HOST), _API_PORT), logRequests=False, allow_none=True)
        for call in ("describe", "start", "stop", "delete"):
            self._api.register_function(getattr(self, call))
        threading.Thread(target=self._api.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._api.shutdown()
        self._api.server_close()
        for cluster in list(self._clusters):
            self.delete(cluster)

    def new_machine(self, name: str) -> Machine:
        return Machine(name, next(self._hosts))

    def clusters(self, prefix: str) -> list[str]:
        """SkyPilot adds the user's hash to a cluster's name, and a job's or replica's id."""
        with self._lock:
            return [cluster for cluster in self._clusters if cluster.startswith(prefix)]

    def machines(self, prefix: str) -> list[Machine]:
        """The head comes first."""
        with self._lock:
            return [machine for cluster in self.clusters(prefix) for machine in self._clusters[cluster]]

    def discard(self, prefix: str) -> None:
        """Behind SkyPilot's back."""
        for cluster in self.clusters(prefix):
            self.delete(cluster)

    # The API

    def describe(self, cluster: str) -> list[dict[str, Any]]:
        with self._lock:
            machines = self._clusters.get(cluster, [])
            return [{"name": each.name, "address": each.address, "is_on": each.is_on} for each in machines]

    def start(self, cluster: str, count: int, public_key: str) -> list[str]:
        """Returns the names of the machines that were not on already."""
        with self._lock:
            machines = self._clusters.setdefault(cluster, [])
            machines.extend(self.new_machine(f"{cluster}-{rank}") for rank in range(len(machines), count))
            off = [machine for machine in machines if not machine.is_on]
            for machine in off:
                machine.write(".ssh/authorized_keys", public_key)
                machine.boot()
            return [machine.name for machine in off]

    def stop(self, cluster: str, spare_head: bool = False) -> None:
        with self._lock:
            for machine in self._clusters.get(cluster, [])[int(spare_head) :]:
                machine.halt()

    def delete(self, cluster: str, spare_head: bool = False) -> None:
        """The disks are kept, for a look after a failure."""
        with self._lock:
            self.stop(cluster, spare_head)
            machines = self._clusters.pop(cluster, [])
            if spare_head and machines:
                self._clusters[cluster] = machines[:1]
