"""SkyPilot's provisioner interface, over the API of `harness.cloud`."""

from sky.provision import common
from sky.utils.status_lib import ClusterStatus


def _api():
    # Imported late, so that it adds nothing to the commands that are measured.
    from xmlrpc.client import ServerProxy

    return ServerProxy("http://10.0.0.1:80")


def bootstrap_instances(region, cluster_name_on_cloud, config):
    return config


def run_instances(region, cluster_name, cluster_name_on_cloud, config):
    booted = _api().start(cluster_name_on_cloud, config.count, config.authentication_config["ssh_public_key"])
    return common.ProvisionRecord(
        provider_name="do",
        region=region,
        zone=None,
        cluster_name=cluster_name_on_cloud,
        head_instance_id=_api().describe(cluster_name_on_cloud)[0]["name"],
        resumed_instance_ids=[],
        created_instance_ids=booted,
    )


def wait_instances(region, cluster_name_on_cloud, state):
    """`run_instances` has waited."""


def get_cluster_info(region, cluster_name_on_cloud, provider_config=None):
    instances = {
        machine["name"]: [common.InstanceInfo(machine["name"], machine["address"], machine["address"], tags={})]
        for machine in _api().describe(cluster_name_on_cloud)
        if machine["is_on"]
    }
    # The machines share one host's cores and memory. Workers get the same options, and refuse the dashboard's.
    ray_options = {"object-store-memory": 100_000_000}
    if len(instances) == 1:
        ray_options["include-dashboard"] = "false"
    return common.ClusterInfo(
        instances, next(iter(instances), None), "do", provider_config, custom_ray_options=ray_options
    )


def query_instances(cluster_name, cluster_name_on_cloud, *_, **__):
    return {
        machine["name"]: (ClusterStatus.UP if machine["is_on"] else ClusterStatus.STOPPED, None)
        for machine in _api().describe(cluster_name_on_cloud)
    }


def stop_instances(cluster_name_on_cloud, provider_config=None, worker_only=False):
    _api().stop(cluster_name_on_cloud, worker_only)


def terminate_instances(cluster_name_on_cloud, provider_config=None, worker_only=False):
    _api().delete(cluster_name_on_cloud, worker_only)


def open_ports(cluster_name_on_cloud, ports, provider_config=None):
    """There is no firewall."""


def cleanup_ports(cluster_name_on_cloud, ports, provider_config=None):
    """There is no firewall."""
