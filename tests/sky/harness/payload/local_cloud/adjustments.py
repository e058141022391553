"""All that is changed in SkyPilot: the cloud, what needs the internet, and how long its controllers sleep."""

import os
import sys


def _setting(**values):
    def adjust(module):
        for name, value in values.items():
            # A name that a release has dropped would otherwise be set in vain.
            getattr(module, name)
            setattr(module, name, value)

    return adjust


def _use_local_cloud(sky):
    from local_cloud import provisioner

    # A stock template reconfigures the system and kills apt.
    template = sky.provision.TemplateSpec(os.path.join(os.path.dirname(__file__), "cluster.yml.j2"))
    sky.provision.register_provisioner("do", provisioner, template_override=lambda *_, **__: template)
    _setting(
        _check_compute_credentials=classmethod(lambda _: (True, None)),
        get_credential_file_mounts=lambda _: {},
    )(sky.clouds.DO)


async def _is_online():
    pass


def _skip_wheel_build(wheel_utils):
    """The runtime is in the image, so the template uploads no wheel."""
    wheel_utils.build_sky_wheel = lambda: (wheel_utils.WHEEL_DIR, "preinstalled")


def _drop_daemons(daemons):
    """Each costs a process, and the status refresh would take a cluster's lock at any point of a test."""
    daemons.INTERNAL_REQUEST_DAEMONS.clear()


def _hurry_managed_jobs(utils):
    _setting(
        JOB_STATUS_CHECK_GAP_SECONDS=3,
        JOB_STARTED_STATUS_CHECK_GAP_SECONDS=1,
        _LOG_STREAM_CHECK_CONTROLLER_GAP_SECONDS=1,
    )(utils)
    if any(argument.endswith("sky.jobs.controller") for argument in sys.orig_argv):
        import asyncio

        # Its looks for new jobs and for cancels are 10 and 15 s apart, and the gaps have no names.
        sleep = asyncio.sleep
        asyncio.sleep = lambda delay, *rest: sleep(1 if delay in (10, 15) else delay, *rest)


AFTER_IMPORT = {
    "sky": _use_local_cloud,
    "sky.backends.backend_utils": _setting(
        check_network_connection=lambda: None, async_check_network_connection=_is_online
    ),
    "sky.backends.wheel_utils": _skip_wheel_build,
    "sky.server.daemons": _drop_daemons,
    "sky.jobs.utils": _hurry_managed_jobs,
    "sky.serve.constants": _setting(
        LB_CONTROLLER_SYNC_INTERVAL_SECONDS=1,
        DEFAULT_ENDPOINT_PROBE_INTERVAL_SECONDS=1,
        AUTOSCALER_NO_REPLICA_DECISION_INTERVAL_SECONDS=1,
    ),
    "sky.serve.replica_managers": _setting(_PROCESS_POOL_REFRESH_INTERVAL=1, _DEFAULT_DRAIN_SECONDS=0),
}
