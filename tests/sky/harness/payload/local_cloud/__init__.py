"""Makes SkyPilot's cloud `do` the suite's own. Every Python of every machine imports it as it starts."""

import sys
from importlib.machinery import PathFinder

from local_cloud.adjustments import AFTER_IMPORT


class _Adjuster:
    """An import finder that adjusts some of SkyPilot's modules as soon as each has run."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name in AFTER_IMPORT else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_adjust(module):
                execute(module)
                AFTER_IMPORT[name](module)

            spec.loader.exec_module = execute_and_adjust
        return spec


# These two of Ray's daemons serve nothing that SkyPilot uses, and take a quarter of the CPU time of a machine's start.
if any(argument.endswith(("ray.util.client.server", "ray/dashboard/agent.py")) for argument in sys.orig_argv[1:3]):
    import signal

    signal.pause()

sys.meta_path.insert(0, _Adjuster)
