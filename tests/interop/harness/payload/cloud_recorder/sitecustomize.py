"""Replaces the two calls that would reach AWS, once SkyPilot imports them, by notes in the journal."""

import importlib.machinery
import sys
from pathlib import Path


def recorder(action):
    def record(cluster_name_on_cloud, provider_config, worker_only=False):
        outage = Path.home() / "cloud-fails-once"
        fails = outage.exists()
        outage.unlink(missing_ok=True)
        with (Path.home() / "journal").open("a") as journal:
            target = f"workers of {cluster_name_on_cloud}" if worker_only else cluster_name_on_cloud
            journal.write("cloud failed\n" if fails else f"cloud {action} {target}\n")
        if fails:
            raise RuntimeError("the cloud is down")

    return record


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "sky.provision.aws":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_replace(module):
            load(module)
            module.stop_instances = recorder("stop")
            module.terminate_instances = recorder("terminate")

        spec.loader.exec_module = load_and_replace
        return spec


sys.meta_path.insert(0, Finder)
